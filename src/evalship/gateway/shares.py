"""A suite's `limits` among workers that have no Redis to keep them together."""

from typing import Any

from msgspec.structs import asdict, replace

from evalship.cache.link import link_for
from evalship.core.errors import UsageError
from evalship.core.request import listed
from evalship.core.settings import Limits, ModelSettings
from evalship.suite.suite import Suite


def share_limits(suite: Suite, workers: int) -> None:
    """Cut each limit to one worker's share, rounded down so that the total holds."""
    settings = suite.settings

    def share(model: Any, *keys: str) -> Any:
        if not isinstance(model, ModelSettings) or model.limits is None:
            return model
        if link_for(settings.cache) and not model.id.startswith("local:"):
            return model
        limits = {name: most for name, most in asdict(model.limits).items() if most}
        for name, most in limits.items():
            if most < workers:
                raise UsageError(
                    f"{workers} workers cannot each have a share of {name}: {most}. Use "
                    f"--workers {most}, raise the limit, or share it through Redis with "
                    "EVALSHIP_CACHE_URL.",
                    suite.where(*keys, "limits", name),
                )
        return replace(model, limits=Limits(**{name: limits[name] // workers for name in limits}))

    suite.settings = replace(
        settings,
        model=[share(model, "model") for model in listed(settings.model)],
        models={alias: share(model, "models", alias) for alias, model in settings.models.items()},
    )
