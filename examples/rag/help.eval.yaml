model: openai:gpt-6-luna
prompt:
  - system: |
      Answer from these notes alone, and cite each one that you use, like [1].
      If they do not say, answer "I don't know".

      {{ context }}
  - user: "{{ input }}"

target: {python: "bot.py:answer"}
cases:
  - {input: When does my refund arrive?, expect: five days, checks: [retrieved: [refunds]]}
  - {input: How long is the warranty?, expect: two years, checks: [retrieved: [warranty]]}
  - {input: Do you sell bicycles?, expect: I don't know, critical: true}
checks:
  - {citations: null, unless: "I don't know"}
  - quotes
  - contains
