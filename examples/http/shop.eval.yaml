target:
  http:
    url: ${APP_URL}/chat
    body: {message: "{{ input }}", session: "{{ session }}"}
    output: delta
cases:
  - {input: When do you open?, expect: "9"}
  - {input: Where can I park?, expect: behind the shop}
checks:
  - contains
  - max_words: 30
  - max_latency: 5
