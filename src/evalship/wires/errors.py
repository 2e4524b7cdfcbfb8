"""What a provider's error means: its outcome, and whether and when to try again.

Error codes and HTTP statuses decide. The message is read only where a provider gives neither.
"""

import re
import time
from collections.abc import Mapping
from datetime import UTC
from typing import Any

import msgspec

from evalship.core.errors import CallFailed
from evalship.core.jsontext import Json, as_text
from evalship.core.outcomes import Outcome
from evalship.core.secrets import scrub

_MAX_REASON_CHARS = 500

_STATUSES: dict[int, Outcome] = {
    401: "auth",
    402: "quota",
    403: "auth",
    407: "auth",
    408: "timeout",
    409: "provider_error",
    429: "rate_limited",
    504: "timeout",
}
_CODES: dict[str, Outcome] = {
    "insufficient_quota": "quota",
    "credit_balance_exhausted": "quota",
    "organization_usage_limit_exceeded": "quota",
    "organization_spend_limit_exceeded": "quota",
    "project_spend_limit_exceeded": "quota",
    "api_key_spend_limit_exceeded": "quota",
    "enforced_spend_limit_reached": "quota",
    "contract_spend_limit_reached": "quota",
    "billing_hard_limit_reached": "quota",
    "billing_error": "quota",
    "budget_exceeded": "quota",
    "content_filter": "filtered",
    "content_policy_violation": "filtered",
    "image_content_policy_violation": "filtered",
    "invalid_prompt": "filtered",
    "bio_policy": "filtered",
    "tool_use_failed": "invalid_output",
    "json_validate_failed": "invalid_output",
    "context_length_exceeded": "bad_request",
    "exceed_context_size_error": "bad_request",
}
# An error in the body of a 200, as in a stream, has no HTTP status. These codes imply one.
_IMPLIED = {
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "permission_error": 403,
    "timeout_error": 504,
    "not_found_error": 404,
    "request_too_large": 413,
}
_BAD_REQUEST_PREFIXES = ("invalid_", "unsupported_", "image_")
_NO_CREDIT = re.compile(r"You have reached your specified|credit balance is too low")
_INPUT = re.compile(r"(?i)context|too (long|large|many)|exceed|image|vision|file|pdf|audio|tool")
_NOT_ALLOWED = re.compile("API key (not valid|expired)|location is not supported")
_DAILY = re.compile(r"PerDay|per day")
_NO_MODEL_CODES = {
    *("model_not_found", "model_decommissioned", "model_deprecated", "model_not_available"),
    *("model_retired", "invalid_model", "unknown_model", "DeploymentNotFound", "ModelDeprecated"),
}
_NO_MODEL = r"""(?ix) \bmodels?\b [ :/]* (\S+[ ])? ((is|was|has[ ]been|has)[ ])?
        ( not[ ]found | (does[ ])?not[ ]exist | decommissioned | deprecated | retired
        | discontinued | no[ ]longer[ ](available|supported) | reached[ ](its|the)[ ]end[ ]of )
    | (unknown|invalid|no[ ]such)[ ]model ([ ]id|[ ]name)? ([:.]|$|[ ]passed|[ ]['"`])
    | model[ ]identifier[ ]is[ ]invalid | not[ ]a[ ]valid[ ]model | no[ ]model[ ]found
    | no[ ]endpoints[ ]found[ ]for | deployment[ ]for[ ]this[ ]resource | 404:[ ]model:[ ]"""
_FROM_A_CACHE = re.compile(r"(?i)hit\b|^(stale|updating|revalidated|semantic)\b")


class ApiError(CallFailed):
    """An error that the server stated, with the parameter that it blamed."""

    param = ""


class ModelMissing(ApiError):
    """The server says that it has no such model, or has retired it."""


class StaleConnection(CallFailed):
    """A reused connection closed with no reply. The server may or may not have read the request."""


def error_from_http(status: int, headers: Mapping[str, str], body: bytes) -> CallFailed:
    """The failure that an HTTP error stands for. Header names are looked up in lower case."""
    try:
        data = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        data = re.sub(r"<[^<>]*>", " ", scrub(body.decode(errors="replace")))
        if status == 404 and b"<html" in body[:1000].lower():  # From a proxy or a dead tunnel.
            return ApiError("provider_error", brief(f"HTTP 404: {data}"), status=status)
    return error_from_json(data, status, headers)


def error_from_json(
    data: object, status: int | None = None, headers: Mapping[str, str] | None = None
) -> CallFailed:
    """The failure in an error's JSON. Without a status, it came inside a 200."""
    error, headers = _unwrap(data), headers or {}
    message = as_text(error.get("message") or error.get("detail") or error or None)
    if cause := _field(error.get("metadata"), "raw"):  # Where OpenRouter puts the real cause.
        message += f": {as_text(cause)}"
    details = error.get("details")
    codes = [error.get("code"), error.get("type"), _field(details, "error_code")]
    names = [code for code in codes if isinstance(code, str)]
    meant = status or _implied_status(error.get("code"), names)
    wait = _retry_after(headers, details)
    outcome = _outcome(meant, names, message, error, wait)
    retry = outcome in ("rate_limited", "timeout", "provider_error")
    reason = brief(f"HTTP {status}: {message}".removesuffix(": ") if status else message)
    missing = _NO_MODEL_CODES.intersection(names) or (not retry and re.search(_NO_MODEL, reason))
    found = (ModelMissing if missing else ApiError)(
        outcome,
        reason or "an error",
        status=status,
        retry=retry and headers.get("x-should-retry") != "false",
        retry_after=wait,
        billed=status is None,
    )
    found.param = as_text(error.get("param"))
    return found


def cache_hit(headers: Mapping[str, str]) -> str | None:
    """The header, if any, by which a gateway or a CDN says that it answered from its cache."""
    for header, value in headers.items():
        name = header.lower()
        if name == "age" or name.endswith(("-cache-hit", "-cache-hits")):
            hit = value.lower() == "true" or bool(re.search("[1-9]", value))
        else:
            # A hit in a provider's prompt cache still gives a fresh reply.
            is_status = "cache" in name and "prompt" not in name and "control" not in name
            hit = name == "x-litellm-cache-key" or (is_status and bool(_FROM_A_CACHE.search(value)))
        if hit:
            return brief(f"{name}: {value}")
    return None


def blames_the_input(reason: str) -> bool:
    """Whether an error is about one request's input, and not a setting that all requests share."""
    return bool(_INPUT.search(reason))


def broken_reply(reason: str, kind: type[CallFailed] = CallFailed) -> CallFailed:
    """The failure for a reply that is cut short or unreadable. It is retried, and may be billed."""
    return kind("provider_error", brief(reason), retry=True, billed=True)


def brief(text: str) -> str:
    """The text as one short line. Keys are masked first, since half a key would be missed."""
    line = " ".join(scrub(text)[: _MAX_REASON_CHARS * 20].split())
    return line if len(line) <= _MAX_REASON_CHARS else f"{line[: _MAX_REASON_CHARS - 1]}…"


def _unwrap(data: Any) -> Json:
    if isinstance(data, list) and data:
        data = data[0]
    if isinstance(data, dict) and data.get("error"):
        data = data["error"]
    if isinstance(data, dict):
        return data
    return {"message": data} if data else {}


def _field(data: object, name: str) -> Any:
    return data.get(name) if isinstance(data, dict) else None


def _implied_status(code: object, names: list[str]) -> int:
    if re.fullmatch(r"[45]\d\d", str(code)):
        return int(str(code))
    otherwise = 400 if any(name.startswith(_BAD_REQUEST_PREFIXES) for name in names) else 500
    return next((_IMPLIED[name] for name in names if name in _IMPLIED), otherwise)


def _outcome(
    status: int, names: list[str], message: str, error: Json, wait: float | None
) -> Outcome:
    for name in names:
        if name in _CODES:
            return _CODES[name]
    # The word "quota" proves nothing: Gemini also uses it for per-minute limits.
    if status == 429 and _DAILY.search(f"{message} {error.get('details')}"):
        return "quota"
    if status == 400 and _NO_CREDIT.search(message):
        return "quota"
    if status == 400 and _NOT_ALLOWED.search(message):
        return "auth"
    if status == 402 and wait is not None:  # OpenRouter, while other calls hold the credit.
        return "rate_limited"
    if status == 403 and _field(error.get("metadata"), "reasons"):  # OpenRouter's moderation.
        return "filtered"
    return _STATUSES.get(status, "provider_error" if status >= 500 else "bad_request")


def _retry_after(headers: Mapping[str, str], details: object) -> float | None:
    if (milliseconds := _number(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    if hint := headers.get("retry-after"):
        seconds = _number(hint)
        return _seconds_until(hint) if seconds is None else seconds
    for detail in details if isinstance(details, list) else ():
        if delay := _field(detail, "retryDelay"):
            return _number(str(delay).removesuffix("s"))
    return None


def _number(text: str | None) -> float | None:
    return float(text) if text and re.fullmatch(r"\d{1,12}(\.\d+)?", text.strip()) else None


def _seconds_until(date: str) -> float | None:
    from email.utils import parsedate_to_datetime

    try:
        moment = parsedate_to_datetime(date)
    except (ValueError, OverflowError):
        return None
    return max(0.0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time())
