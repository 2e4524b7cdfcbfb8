model: openai:gpt-6-luna
prompt:
  - system: You help with orders. Look an order up first, and refund it only if it is lost.
params:
  tools:
    - type: function
      function:
        name: find_order
        parameters: &order {type: object, properties: {order: {type: string}}, required: [order]}
    - type: function
      function: {name: refund, parameters: *order}

target: {python: "agent.py:handle"}
cases:
  - id: lost
    input:
      - {role: user, content: My parcel never came.}
      - {role: assistant, content: Which order is it?}
      - {role: user, content: A-2}
    expect: [find_order, {name: refund, arguments: {order: A-2}}]
  - id: delivered
    input: Refund A-1, please.
    expect: [{name: find_order, arguments: {order: A-1}}]
    critical: true
  - {id: greeting, input: Hello!, expect: []}
checks:
  - {tool_calls: null, exact: true}
  - max_cost: 0.01
