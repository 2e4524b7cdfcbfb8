model: {id: "openai:small", price: {input: 1, output: 2}}
prompt: "Which team? {{ input }}"
cases:
  - {id: late, input: My parcel to Łódź is late, expect: delivery, tags: [post]}
  - {id: twice, input: I paid twice, expect: billing}
checks: [equals]
judges: [{name: brief, question: "Is it brief?", model: "openai:judge"}]
