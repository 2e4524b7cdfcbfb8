"""Turn traces into golden cases, in the suite's own cases file.

  evalship promote 01a3f09c27d4e81b5c90f2aa --to evals/refunds.eval.yaml --expect "5 days"
  evalship promote --from flagged.json --to evals/refunds.eval.yaml

Exit: 0 the suite has the cases; 2 bad usage, and nothing was changed.
"""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from evalship.commands import options

if TYPE_CHECKING:
    from evalship.tracing.queries import Trace


def arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("ids", nargs="*", metavar="ID", help="of traces or calls (default with --from: all in it)")
    add("--to", required=True, metavar="SUITE", help="the suite that gets the cases")
    add("--expect", metavar="ANSWER", help="the right answer: text, or a JSON object or list")
    help = "take a conversation up to this turn of the user's, from 1 (default: the last)"
    add("--turn", type=options.positive, metavar="N", help=help)
    help = "read the traces from the output of `traces --json` on another machine"
    add("--from", dest="source", metavar="FILE", help=help)
    options.report_arguments(parser)


def main(args: Namespace) -> int:
    from evalship.checks import cell_json
    from evalship.commands.output import Reports
    from evalship.production.promotion import describe, promote
    from evalship.reports.text import paint
    from evalship.suite import one_suite
    from evalship.tracing.queries import FORMAT

    with Reports(args) as reports:
        suite = one_suite(args.to)
        promoted = promote(suite, _traces(args, suite.name), cell_json(args.expect), args.turn)
        reports.show(
            paint(f"  {one}", "yellow") if one.tone == "warn" else str(one)
            for one in describe(promoted, str(suite.path))
        )
        reports.json({"format": FORMAT, "cases": promoted})
        return 0


def _traces(args: Namespace, suite: str) -> "list[Trace]":
    from pathlib import Path

    from evalship.core.errors import UsageError
    from evalship.production.promotion import read_traces
    from evalship.tracing.queries import get_trace

    if args.source:
        return read_traces(Path(args.source), args.ids)
    if not args.ids:
        raise UsageError("name the traces to promote. `evalship traces --failed` lists some.")
    return [get_trace(request_id, suite) for request_id in args.ids]
