"""The HTTP front door: OpenAI's and Anthropic's APIs over the suites' own pipeline.

Starting: `workers.start` binds a socket and runs one `server`, or forks several.

A request: `callers` checks its key, and `app` routes it. `calls` turns its body into a request for
a suite or model in the `catalog`. `relay` sends the reply, or one of the `errors`, in the caller's
API. `ids`, `metrics` and `logs` record what was served. `intake` takes the spans that apps post.
"""
