"""The options that `evalship traces` and `evalship failures` use to choose traces."""

import re
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING, NamedTuple

from evalship.commands import options

if TYPE_CHECKING:
    from evalship.tracing.queries import Filter

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPAN = r"(\d+(?:\.\d+)?) ?(s|sec(?:ond)?s?|m|min(?:ute)?s?|h|hours?|d|days?|w|weeks?)"


class _Since(NamedTuple):
    time: float
    phrase: str  # For a report, as in "in the last 2h".


def filter_arguments(parser: ArgumentParser, default_since: str | None, *formats: str) -> None:
    """Add the options, and one for each of these report formats besides JSON."""
    add = parser.add_argument
    help = f"30m, 2h, 7d, or a date and time (default: {default_since or 'all that is kept'})"
    add("--since", type=_parse_since, default=default_since, metavar="WHEN", help=help)
    add("--outcome", action="append", default=[], help="just this outcome; may be repeated")
    add("--by", choices=("model", "route", "suite", "hour", "day"), help="group by this")
    add("--suite", metavar="NAME", help="just this suite")
    add("--model", help="just this provider:name")
    add("--route", metavar="NAME", help="just this route")
    add("--user", metavar="ID", help="just this user's: the id, or the hash that traces show")
    add("--session", metavar="ID", help="just this session's")
    add("--evals", action="store_true", help="the calls of evals and judges, not production's")
    options.report_arguments(parser, *formats)


def filter_from(args: Namespace) -> "Filter":
    """The filter that the options describe. `--suite` may be a suite's name or its file."""
    from pathlib import Path

    from evalship.core.errors import UsageError, unknown
    from evalship.core.outcomes import OUTCOMES
    from evalship.tracing.queries import Filter

    outcomes = tuple(name.strip() for names in args.outcome for name in names.split(","))
    for name in outcomes:
        if name not in OUTCOMES:
            raise UsageError(unknown("outcome", name, OUTCOMES))
    is_file = args.suite and args.suite.endswith((".yaml", ".yml"))
    return Filter(
        evals=args.evals,
        since=args.since and args.since.time,
        suite=Path(args.suite).name.partition(".")[0] if is_file else args.suite,
        model=args.model,
        route=args.route,
        user=args.user,
        session=args.session,
        outcomes=outcomes,
    )


def nothing_found(args: Namespace) -> str:
    """What to print when no trace matches: where we looked, and where else they may be."""
    from evalship.core.store import home
    from evalship.reports.text import harmless
    from evalship.tracing.queries import Filter, find_traces

    if next(find_traces(Filter(evals=args.evals)), None):
        return f"No trace matches{f' {args.since.phrase}' if args.since else ''}."
    kind = "eval" if args.evals else "production"
    hint = "If the app keeps its state elsewhere, set EVALSHIP_HOME to that folder."
    if next(find_traces(Filter(evals=not args.evals)), None):
        hint = (
            "Leave out --evals for production's." if args.evals else "--evals shows those of evals."
        )
    return harmless(f"There are no {kind} traces in {home()}. {hint}")


def _parse_since(text: str) -> _Since:
    from datetime import datetime

    if span := re.fullmatch(_SPAN, text.strip().lower()):
        return _Since(
            max(0, time.time() - float(span[1]) * _UNITS[span[2][0]]), f"in the last {text}"
        )
    try:
        return _Since(datetime.fromisoformat(text).timestamp(), f"since {text}")
    except (ValueError, OverflowError):
        message = (
            f"{text!r} is not a span such as 30m, 2h or 7d, or a time such as 2027-01-31T09:00"
        )
        raise ArgumentTypeError(message) from None
