extends: orders.eval.yaml
conversation: scripted
cases:
  - id: asks-first
    turns:
      - {user: My parcel never came., expect: []}
      - user: It is order A-2.
        expect: [{name: refund, arguments: {order: A-2}}]
      - {user: Thanks!, expect: []}
  - id: bank-is-down
    turns: [Please refund order A-3.]
    expect: []
judges:
  - {name: truthful, model: openai:gpt-6.2-sol}
