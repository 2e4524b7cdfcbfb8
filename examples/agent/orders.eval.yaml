model: openai:gpt-6-luna
prompt:
  - system: >-
      You help with orders. When the user names an order, always call find_order first.
      Call refund only after find_order has said "lost". If a tool fails, say so.
params:
  tools:
    - type: function
      function:
        name: find_order
        description: Gives an order's status.
        parameters: &order {type: object, properties: {order: {type: string}}, required: [order]}
    - type: function
      function: {name: refund, description: Pays an order back., parameters: *order}

target: {python: "agent.py:handle"}
cases:
  - id: lost
    input:
      - {role: user, content: My parcel never came.}
      - {role: assistant, content: Which order is it?}
      - {role: user, content: A-2}
    expect: [{name: refund, arguments: {order: A-2}}]
  - {id: delivered, input: "Refund A-1, please.", expect: [], critical: true}
  - {id: greeting, input: Hello!, expect: []}
checks:
  - {actions: null, tools: [refund]}
  - max_steps: 6
  - max_cost: 0.01
