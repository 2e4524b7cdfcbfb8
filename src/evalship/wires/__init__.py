"""Each API's requests, replies and errors, to and from OpenAI's Chat JSON.

This package offers what a provider's errors mean (`errors`). The rest is imported by name, so that
a program loads only the APIs that it uses:

- `client` has what a provider needs to call an API, and `sse` parses the streams.
- `server` has what the gateway needs to answer in one. `bodies` checks what callers send, and
  `state` carries a provider's own fields through them.
- `chat`, `responses`, `messages`, `gemini` and `embeddings` are the APIs.

To add an API, write a module here with a `CLIENT`, add its name to `Wire` in core/request.py, and
name it in a preset in providers/presets.py.
"""

from evalship.wires.errors import (
    ApiError,
    ModelMissing,
    StaleConnection,
    blames_the_input,
    brief,
    broken_reply,
    cache_hit,
    error_from_http,
    error_from_json,
)

__all__ = [
    "ApiError",
    "ModelMissing",
    "StaleConnection",
    "blames_the_input",
    "brief",
    "broken_reply",
    "cache_hit",
    "error_from_http",
    "error_from_json",
]
