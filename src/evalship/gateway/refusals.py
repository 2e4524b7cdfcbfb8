"""Every answer of the gateway that is not a model's reply."""

from math import ceil

from evalship.core.outcomes import Outcome
from evalship.core.reply import Reply
from evalship.core.secrets import scrub

# `auth` is about the gateway's key for the provider. A 401 would blame the caller's own.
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
_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}
_LONGEST = 2000


class Refusal(Exception):
    """An error for the caller. `code` is an outcome, or says why no model was asked."""

    def __init__(self, message: str, status: int = 400, code: str = "bad_request") -> None:
        super().__init__(message)
        self.message = scrub(message)[:_LONGEST]
        self.status = status
        self.code = code
        # The pipeline has done the retrying, and an SDK's would multiply it.
        self.headers = {"x-should-retry": "false"}

    @property
    def kind(self) -> str:
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        return _KINDS.get(self.status, usual)


def failure(reply: Reply) -> Refusal:
    """The error for a request that no model could serve."""
    last = reply.attempts[-1] if reply.attempts else None
    status = _STATUSES.get(reply.outcome, 502)
    if reply.outcome == "bad_request" and last and last.status in (404, 413, 422):
        status = last.status
    # A guard's reason quotes the text that it blocked, so only the trace gets to keep it.
    guards = [verdict.name for verdict in reply.verdicts if verdict.outcome == reply.outcome]
    message = reply.reason
    if guards:
        message = (
            f"The model's reply failed the suite's guards ({', '.join(guards)}). "
            f"See why with: evalship traces {reply.request_id}"
        )
    refusal = Refusal(message, status, reply.outcome)
    if reply.outcome == "rate_limited":
        refusal.headers["Retry-After"] = str(ceil((last and last.retry_after) or 1))
    return refusal
