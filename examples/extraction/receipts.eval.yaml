model: openai:gpt-6-luna
prompt:
  - system: >-
      Read the receipt. Answer with JSON only: "shop", "date" as YYYY-MM-DD, and "total" as a number.
  - user: "{{ input }}"
params:
  response_format: {type: json_object}
cases: receipts.jsonl
checks:
  - schema:
      type: object
      required: [shop, date, total]
      properties:
        date: {type: string, pattern: '^\d{4}-\d\d-\d\d$'}
        total: {type: number}
  # A check for each field, so that the gate sees one break while another was always wrong.
  - {equals: null, at: shop}
  - {equals: null, at: date}
  - {number: null, at: total, within: 0.005}
