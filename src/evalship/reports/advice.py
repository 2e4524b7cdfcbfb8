"""What to do about each way of failing."""

from evalship.core.outcomes import Outcome

_ADVICE: dict[Outcome, str] = {
    "rate_limited": "set the model's limits, or lower the concurrency",
    "timeout": "raise timeout, or ask for a shorter reply",
    "auth": "check the key, and that it may use this model",
    "quota": "add credit to the account, or raise its spending limit",
    "model_not_found": "the model is missing or retired: check its name, or choose another",
    "bad_request": "check the model's name and params, and the prompt's length",
    "provider_error": "check base_url and the provider's status, or add a second model",
    "cached_reply": "make the app, and any proxy before it, obey Cache-Control: no-store",
    "no_steps": "give evalship the run's steps or state, which a check needs",
    "cancelled": "the caller gave up: check its timeout",
    "crashed": "fix the exception in the target or the check",
    "filtered": "the provider refused: reword the prompt, or try another model",
    "truncated": "raise max_tokens",
    "ungrounded": "check what was retrieved, and that the prompt asks for citations",
    "invalid_output": "state the format in the prompt, or set response_format",
    "wrong_answer": "",  # It depends on the cause.
    "over_budget": "use a smaller model or a shorter prompt, or raise the limit",
    "judge_error": "the judge could not be reached: check its key and provider",
    "judge_unreadable": "give the judge a stronger model, or a simpler question",
    "judge_failed": "read the judge's reasons; if it is wrong, run evalship audit",
    "ok": "",
}


def advice(outcome: Outcome, max_tokens: int | None = None) -> str:
    now = f" (now {max_tokens})" if outcome == "truncated" and max_tokens else ""
    return _ADVICE[outcome] + now
