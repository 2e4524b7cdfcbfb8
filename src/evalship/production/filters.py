"""The options that `evalship traces` and `evalship failures` use to choose traces."""

import re
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from evalship.commands import options
from evalship.reports.numbers import utc

if TYPE_CHECKING:
    from evalship.tracing.queries import Filter

By = Literal["model", "route", "suite", "user", "key", "version", "hour", "day"]

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPAN = r"(\d+(?:\.\d+)?) ?(s|sec(?:ond)?s?|m|min(?:ute)?s?|h|hours?|d|days?|w|weeks?)"


class _Moment(NamedTuple):
    text: str
    time: float
    ago: float | None = None  # In seconds, if it was given as a span.


class Period(NamedTuple):
    since: float | None
    until: float | None
    phrase: str  # For a report, as in "in the last 2h".


def filter_arguments(parser: ArgumentParser, default_since: str | None, *formats: str) -> None:
    """Add the options, and one for each of these report formats besides JSON."""
    add = parser.add_argument
    help = f"30m, 2h, 7d, or a local date and time (default: {default_since or 'all that is kept'})"
    add("--since", type=parse_moment, metavar="WHEN", help=help)
    add("--until", type=parse_moment, metavar="WHEN", help="just those from before this")
    parser.set_defaults(default_since=default_since)
    add("--outcome", action="append", default=[], help="just this outcome; may be repeated")
    add("--by", choices=get_args(By), help="group by this")
    add("--suite", metavar="NAME", help="just this suite")
    add("--model", help="just this provider:name")
    add("--route", metavar="NAME", help="just this route")
    add("--user", metavar="ID", help="just this user's: the id, or the hash that traces show")
    add("--session", metavar="ID", help="just this session's")
    add("--evals", action="store_true", help="the calls of evals, judges and shadows instead")
    options.report_arguments(parser, *formats)


def period_from(args: Namespace) -> Period:
    """The period that the options describe. The default length counts back from `--until`."""
    from evalship.core.errors import UsageError

    since, until = args.since, args.until
    default = args.default_since and parse_moment(args.default_since)
    if not until:
        return period_since(since or default) if since or default else Period(None, None, "")
    if not since:
        if not default:
            return Period(None, until.time, f"before {_named(until)}")
        end = min(until.time, time.time())
        return Period(
            max(0, end - (default.ago or 0)), end, f"in the {default.text} before {_named(until)}"
        )
    if since.time >= until.time or (since.ago is not None and since.ago == until.ago):
        raise UsageError(
            f"--since {since.text} is not earlier than --until {until.text}, so the period is "
            "empty. A span such as 2h means that long ago, and a date means its start."
        )
    return Period(since.time, until.time, f"from {_named(since)} to {_named(until)}")


def period_since(since: _Moment) -> Period:
    phrase = f"since {_named(since)}" if since.ago is None else f"in the last {since.text}"
    return Period(since.time, None, phrase)


def filter_from(args: Namespace) -> "Filter":
    """The filter that the options describe. `--suite` may be a suite's name or its file."""
    from pathlib import Path

    from evalship.core.errors import UsageError, unknown
    from evalship.core.files import suite_name
    from evalship.core.outcomes import OUTCOMES
    from evalship.tracing.queries import Filter

    outcomes = tuple(name.strip() for names in args.outcome for name in names.split(","))
    for name in outcomes:
        if name not in OUTCOMES:
            raise UsageError(unknown("outcome", name, OUTCOMES))
    is_file = args.suite and args.suite.endswith((".yaml", ".yml"))
    period = period_from(args)
    return Filter(
        evals=args.evals,
        since=period.since,
        until=period.until,
        suite=suite_name(Path(args.suite)) if is_file else args.suite,
        model=args.model,
        route=args.route,
        user=args.user,
        session=args.session,
        outcomes=outcomes,
    )


def _named(moment: _Moment) -> str:
    """A time is read as local, but is named in UTC, like every other time in these reports."""
    if moment.ago is not None:
        return f"{moment.text} ago"
    at = utc(max(0, moment.time), "%Y-%m-%d %H:%M:%S")
    return f"{at.removesuffix(':00').removesuffix(' 00:00')} UTC"


def parse_moment(text: str) -> _Moment:
    from datetime import UTC, datetime

    if span := re.fullmatch(_SPAN, text.strip().lower()):
        ago = float(span[1]) * _UNITS[span[2][0]]
        return _Moment(text, max(0, time.time() - ago), ago)
    try:
        if text.upper().endswith("UTC"):  # As the reports write it.
            return _Moment(
                text, datetime.fromisoformat(text[:-3].strip()).replace(tzinfo=UTC).timestamp()
            )
        return _Moment(text, datetime.fromisoformat(text).timestamp())
    except (ValueError, OverflowError):
        message = (
            f"{text!r} is not a span such as 30m, 2h or 7d, or a time such as 2027-01-31T09:00"
        )
        raise ArgumentTypeError(message) from None
