"""`serve --gated` and `gated=True`: everything that would answer users must have been gated."""

from evalship.core.errors import UsageError
from evalship.gating import require_recorded
from evalship.rollout.trial import load_candidate
from evalship.suite import Suite


def require_gated(suite: Suite) -> None:
    """Raise UsageError if this suite differs from its baseline, or its canary from its own."""
    require_recorded(suite)
    if not suite.settings.candidate or suite.settings.candidate.shadow:
        return
    try:
        canary = load_candidate(suite)
    except UsageError:  # It will answer nobody, and the service says why.
        return
    try:
        require_recorded(canary)
    except UsageError as error:
        message = f"a canary answers users, so it must be gated too. {error}"
        raise UsageError(message, suite.where("candidate")) from None
