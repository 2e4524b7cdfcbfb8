"""The tracer for steps that fall under the `trace` settings of several suites."""

from collections.abc import Iterable
from pathlib import Path

from evalship.core.settings import TraceSettings
from evalship.core.store import home
from evalship.tracing.registry import living
from evalship.tracing.tracer import Tracer

_STRICTEST_FIRST = ("none", "failures", "all")

_joined: dict[tuple[Path, frozenset[str]], Tracer] = {}


def strictest(tracers: Iterable[Tracer] | None = None) -> Tracer:
    """A tracer that keeps no more than any of these would, and masks all that each would.

    By default they are those of all the suites that this process serves.
    """
    if tracers is None:
        tracers = (tracer for tracer in living() if tracer not in _joined.values())
    distinct = {tracer.policy.identity: tracer for tracer in tracers}
    others = list(distinct.values())
    if len(others) == 1:
        return others[0]
    key = (home(), frozenset(distinct))
    if key not in _joined:
        settings = [other.policy.settings for other in others] or [TraceSettings()]
        text = min((one.text for one in settings), key=_STRICTEST_FIRST.index)
        url = next((one.url for one in settings if one.url), None)
        joined = TraceSettings(
            text=text,
            keep=min(one.keep for one in settings),
            keep_text=min(one.keep_text for one in settings),
            chunks=all(one.chunks for one in settings),
            url=url,
        )
        _joined[key] = Tracer("", joined, Path(), others)
    return _joined[key]
