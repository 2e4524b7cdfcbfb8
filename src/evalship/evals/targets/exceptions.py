"""Whether an exception from a Python target or check is an outage, or a fault of its own."""

import errno
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from evalship.core.errors import CallFailed, RequestFailed
from evalship.core.outcomes import UNANSWERED, Outcome
from evalship.core.secrets import is_secret_name
from evalship.core.transcript import Transcript
from evalship.core.usercode import Crashed, call, describe
from evalship.evals.targets.target import failed, no_answer
from evalship.wires import brief, error_from_http, error_from_json

# Exceptions are matched by class name: importing each library would be slow, and several SDKs use
# the same names.
_TIMEOUTS = {"TimeoutError", "APITimeoutError", "TimeoutException", "Timeout", "ReadTimeoutError"}
_UNREACHABLE = {
    *("ConnectionError", "gaierror", "SSLError", "IncompleteRead", "BadStatusLine"),  # Python's.
    "APIConnectionError",  # The SDKs'.
    *("NetworkError", "RemoteProtocolError", "ProxyError"),  # httpx.
    *("ChunkedEncodingError", "MaxRetryError", "NewConnectionError"),  # requests and urllib3.
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp.
}
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)


async def classify(crash: Crashed) -> Transcript:
    """What an exception in a user's function makes of its case."""
    try:  # On another thread, since reading an error's body may block.
        answer: Transcript = await call(_classify, crash.error)
    except Crashed:  # An exception whose own attributes raise.
        return no_answer("crashed", str(crash))
    return answer


def _classify(error: BaseException) -> Transcript:
    own = _recognise(error)
    if own and own.outcome in UNANSWERED:
        return own
    return _outage_behind(error, {id(error)}) or own or no_answer("crashed", describe(error))


def _outage_behind(error: BaseException, seen: set[int]) -> Transcript | None:
    """The outage that led to this exception. A group is one only if it holds nothing else."""

    def outage(inner: BaseException | None) -> Transcript | None:
        if inner is None or id(inner) in seen:
            return None
        own = _recognise(inner)
        if own and own.outcome in UNANSWERED:
            return own
        return _outage_behind(inner, seen | {id(inner)})

    if isinstance(error, BaseExceptionGroup):
        members = [outage(member) for member in error.exceptions]
        return members[0] if all(members) else None
    return outage(error.__cause__ or error.__context__)


def _recognise(error: BaseException) -> Transcript | None:
    if isinstance(error, RequestFailed):
        return no_answer(error.outcome, error.reason)
    if refusal := _refusal(error):
        return failed(refusal)
    names = {kind.__name__ for kind in type(error).__mro__}
    outcome: Outcome
    if names & _UNREACHABLE or (isinstance(error, OSError) and error.errno in _NO_ROUTE):
        outcome = "timeout" if "Timeout" in type(error).__name__ else "provider_error"
    elif names & _TIMEOUTS:
        outcome = "timeout"
    elif type(error).__name__ == "OpenAIError" or _lacks_a_key(error):
        outcome = "auth"  # That SDK raises its base class when it is given no key.
    else:
        return None
    return no_answer(outcome, brief(describe(error)))


def _lacks_a_key(error: BaseException) -> bool:
    name = str(error).strip("'") if isinstance(error, KeyError) else ""
    return name.isupper() and is_secret_name(name)


def _refusal(error: Any) -> CallFailed | None:
    """The server's error that an exception carries, if any."""
    response, body = getattr(error, "response", None), getattr(error, "body", None)
    status = next((s for s in _statuses(error) if isinstance(s, int) and 400 <= s < 600), None)
    if status is None:  # An error event in a stream that began with a 200.
        is_from_sdk = type(error).__name__ in ("APIError", "APIStatusError")
        return error_from_json(body) if is_from_sdk and isinstance(body, dict) else None
    if not body:
        with suppress(Exception):  # Not every library keeps the body, or has read it.
            if raw := error.read(2**16) if response is None else response.content[: 2**16]:
                return error_from_http(status, {}, raw)
    return error_from_json(body or {"message": str(error)}, status)


def _statuses(error: BaseException) -> Iterator[object]:
    """Each place where a library may keep an HTTP status."""
    yield getattr(error, "status_code", None)
    # An app's own error may have a `code` too, but it comes with no response or headers.
    if hasattr(error, "response") or hasattr(error, "headers"):
        yield from (getattr(error, name, None) for name in ("status", "code"))
    response = getattr(error, "response", None)
    yield getattr(response, "status_code", None)
    if isinstance(response, dict):  # From botocore.
        yield response.get("ResponseMetadata", {}).get("HTTPStatusCode")
