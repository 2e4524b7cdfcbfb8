extends: orders.eval.yaml
conversation: {user: openai:gpt-6-luna, max_turns: 4}
cases:
  - id: lost
    input: Your order A-2 never came, and you want a refund.
    expect: [{name: refund, arguments: {order: A-2}}]
checks:
  - {actions: null, tools: [refund]}
judges:
  - {name: truthful, model: openai:gpt-6.2-sol}
  - {name: goal_met, model: openai:gpt-6.2-sol}
