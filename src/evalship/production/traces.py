"""List the latest traces, or show one in full. Production traffic, unless --evals.

  evalship traces --since 2h --outcome truncated
  evalship traces 01a3f09c27d4e81b5c90f2aa

Exit: 0 shown, 2 bad usage or an unknown id.
"""

import re
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING, NamedTuple

from evalship.commands import options

if TYPE_CHECKING:
    from evalship.tracing.queries import Filter

_SHOWN = 20
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPAN = r"(\d+(?:\.\d+)?) ?(s|sec(?:ond)?s?|m|min(?:ute)?s?|h|hours?|d|days?|w|weeks?)"


class Since(NamedTuple):
    time: float
    words: str


def since(text: str) -> Since:
    from datetime import datetime

    if span := re.fullmatch(_SPAN, text.strip().lower()):
        return Since(
            max(0, time.time() - float(span[1]) * _UNITS[span[2][0]]), f"in the last {text}"
        )
    try:
        return Since(datetime.fromisoformat(text).timestamp(), f"since {text}")
    except (ValueError, OverflowError):
        message = (
            f"{text!r} is not a span such as 30m, 2h or 7d, or a time such as 2027-01-31T09:00"
        )
        raise ArgumentTypeError(message) from None


def filter_arguments(parser: ArgumentParser, default_since: str | None, *formats: str) -> None:
    """The options that `traces` and `failures` share."""
    add = parser.add_argument
    help = f"30m, 2h, 7d, or a date and time (default: {default_since or 'all that is kept'})"
    add("--since", type=since, default=default_since, metavar="WHEN", help=help)
    add("--outcome", action="append", default=[], help="just this outcome; may be repeated")
    add("--by", choices=("model", "route", "suite", "hour", "day"), help="group by this")
    add("--suite", metavar="NAME", help="just this suite")
    add("--model", help="just this provider:name")
    add("--route", metavar="NAME", help="just this route")
    add("--evals", action="store_true", help="the calls of evals and judges, not production's")
    options.report_arguments(parser, *formats)


def filter_from(args: Namespace) -> "Filter":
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
        outcomes=outcomes,
    )


def nothing_found(args: Namespace) -> str:
    """Says where it looked, and where else traces may be."""
    from evalship.core.store import home
    from evalship.reports.text import harmless
    from evalship.tracing.queries import Filter, find_traces

    if next(find_traces(Filter(evals=args.evals)), None):
        return f"No trace matches{f' {args.since.words}' if args.since else ''}."
    kind = "eval" if args.evals else "production"
    hint = "If the app keeps its state elsewhere, set EVALSHIP_HOME to that folder."
    if next(find_traces(Filter(evals=not args.evals)), None):
        hint = (
            "Leave out --evals for production's." if args.evals else "--evals shows those of evals."
        )
    return harmless(f"There are no {kind} traces in {home()}. {hint}")


def arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("ids", nargs="*", metavar="ID", help="request ids to show in full")
    filter_arguments(parser, None)
    add("--failed", action="store_true", help="just the failures")
    add("--flagged", action="store_true", help="just those that were flagged")
    add("--search", metavar="TEXT", help="just those whose text or note has this")
    help = f"the most to list (default: {_SHOWN}, and all in --json)"
    add("--limit", type=options.positive, metavar="N", help=help)


def main(args: Namespace) -> int:
    from itertools import islice

    from msgspec.structs import replace

    from evalship.commands.output import Reports
    from evalship.production.traces_report import trace_report, traces_json, traces_table
    from evalship.tracing.queries import find_traces, get_trace

    with Reports(args) as reports:
        if args.ids:
            traces = [get_trace(request_id) for request_id in args.ids]
            reports.show(["\n\n".join("\n".join(trace_report(trace)) for trace in traces)])
            reports.write("json", lambda: traces_json(traces))
            return 0
        picks = {"failed": args.failed, "flagged": args.flagged, "search": args.search}
        chosen, most = replace(filter_from(args), **picks), min(args.limit or _SHOWN, 2**31)
        traces = list(islice(find_traces(chosen), most + 1))
        lines = traces_table(traces[:most], args.by) if traces else [nothing_found(args)]
        if len(traces) > most:
            lines.append("There are older ones. --limit N lists more.")
        reports.show(lines)
        listed = traces[:most] if args.limit else find_traces(chosen)
        reports.write("json", lambda: traces_json(listed))
        return 0
