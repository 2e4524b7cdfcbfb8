"""The HTTP front door: OpenAI's and Anthropic's APIs over the suites' own pipeline.

A process: `start` binds a `listener`, and runs one `service` or several `workers`.
A request: `app` checks its `keys` and reads its body (`bodies`). `calls` makes a request of that,
for what the `catalog` serves, and `relay` returns the reply in the caller's API (`formats/`), or
one of the `refusals`.
"""
