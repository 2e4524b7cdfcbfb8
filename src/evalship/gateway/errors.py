"""What a caller is told when no model could serve its request, without our servers' addresses."""

import re
from collections.abc import Iterable
from math import ceil
from urllib.parse import urlsplit

from evalship.core.outcomes import Outcome
from evalship.core.reply import Reply
from evalship.wires.server import GatewayError

# Any other outcome is a 502. That includes `auth`, which is about the gateway's key for the
# provider: a 401 would blame the caller's own key.
_STATUSES: dict[Outcome, int] = {
    "rate_limited": 429,
    "quota": 429,
    "timeout": 504,
    "model_not_found": 404,
    "bad_request": 400,
    "filtered": 422,
    "truncated": 422,
    "ungrounded": 422,
    "invalid_output": 422,
}
_HIDDEN = "[address]"
# A provider, or a proxy in front of it, may name servers that no suite does.
_ADDRESS = re.compile(
    r"""(?ix) (?<![\w.-]) (
        [a-z]{2,8} : \\?/ \\?/ [^\s"'<>]* [^\s"'<>.,:;)]
      | \[ [\da-f]* : [\da-f]* : [\da-f:.]* \] (:\d+)?
      | [\da-f]{1,4} (:[\da-f]{1,4}){0,6} :: [\da-f:]+
      | \d{1,3} (\.\d{1,3}){3} (:\d+)?
      | [a-z][\w.-]* : \d{2,5}
      | [\w.-]+ \. (internal|local|localhost|lan|corp|svc|com|net|org|io|ai|cloud|dev|app)
      | port [ =:]+ \d{2,5}
    ) (?!\w)"""
)
_NO_STATE = "The gateway keeps no conversations, so send the earlier turns in `input`."
_REMEDIES = {
    "`previous_response_id`": _NO_STATE,
    "`conversation`": _NO_STATE,
    'input item of type "item_reference"': (
        f"{_NO_STATE} In the AI SDK, set providerOptions: {{openai: {{store: false}}}}."
    ),
}


def remedy(feature: str) -> str:
    """What a caller should do about a feature that cannot be translated."""
    return _REMEDIES.get(feature, "Remove it.")


def without_addresses(message: str, base_urls: Iterable[str] = ()) -> str:
    """A message with no URL, IP address or server's name, and no part of these base URLs."""
    for url in map(urlsplit, base_urls):
        for part in (url.hostname, url.port, url.path.rstrip("/").removesuffix("/v1")):
            if part:
                message = re.sub(rf"(?i)(?<!\w){re.escape(str(part))}(?!\w)", _HIDDEN, message)
    return _ADDRESS.sub(_HIDDEN, message)


def error_for(reply: Reply, base_urls: Iterable[str], untranslatable: str) -> GatewayError:
    """The error for a request that no model could serve."""
    last = reply.attempts[-1] if reply.attempts else None
    status = _STATUSES.get(reply.outcome, 502)
    if reply.outcome == "bad_request" and last and last.status in (404, 413, 422):
        status = last.status
    # A guard's reason quotes the text that it blocked, so only the trace gets to keep it.
    guards = [verdict.name for verdict in reply.verdicts if verdict.outcome == reply.outcome]
    see_trace = f"See why with: evalship traces {reply.request_id}"
    if guards:
        message = f"The model's reply failed the suite's guards ({', '.join(guards)}). {see_trace}"
    elif untranslatable and reply.reason.startswith(untranslatable):
        message = f"{reply.reason} {remedy(untranslatable)}"
    elif (message := without_addresses(reply.reason, base_urls)) != reply.reason:
        message = f"{message.rstrip('.')}. {see_trace}"
    refusal = GatewayError(message, status, reply.outcome)
    if reply.outcome == "rate_limited":
        refusal.headers["Retry-After"] = str(ceil((last and last.retry_after) or 1))
    return refusal
