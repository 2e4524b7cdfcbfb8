"""Each API's requests, replies and errors, to and from OpenAI's Chat JSON.

This file exports only `errors`, which classifies a provider's errors. Import the other modules
directly, so that a program loads only the APIs that it uses:

- `client` has what a provider needs to call an API, and `sse` parses the streams.
- `server` has what the gateway needs to answer in one. `bodies` checks what callers send, and
  `state` lets a provider's own fields survive the round trip through a caller.
- `chat`, `responses`, `messages`, `gemini` and `embeddings` are the APIs.

To add an API, write a module or package here with a `CLIENT`, add its name to `Wire` in
core/request.py, and name it in a preset in providers/presets.py.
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
