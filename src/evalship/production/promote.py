"""Turn traces into golden cases, in the suite's own cases file.

  evalship promote 01a3f09c27d4e81b5c90f2aa --to evals/refunds.eval.yaml --expect "5 days"
  evalship promote --from flagged.json --to evals/refunds.eval.yaml

Exit: 0 the suite has the cases; 2 bad usage, or a trace was refused, which does not stop the rest.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from evalship.commands import options

if TYPE_CHECKING:
    from evalship.production.promotion import Refused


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
    from evalship.core.errors import UsageError
    from evalship.production.promotion import describe, named_traces, promote
    from evalship.reports.text import harmless, paint
    from evalship.suite import one_suite
    from evalship.tracing.queries import FORMAT

    with Reports(args) as reports:
        suite = one_suite(args.to)
        if not (args.ids or args.source):
            raise UsageError("name the traces to promote. `evalship traces --failed` lists some.")
        traces, unknown = named_traces(suite.name, args.ids, args.source and Path(args.source))
        promoted, refused = promote(suite, traces, cell_json(args.expect), args.turn)
        refused = unknown + refused
        reports.show(
            paint(f"  {one}", "yellow") if one.tone == "warn" else str(one)
            for one in describe(promoted, str(suite.path))
        )
        for message in _refusals(refused, args, str(suite.path)):
            print(harmless(message), file=sys.stderr)
        reports.json({"format": FORMAT, "cases": promoted, "refused": refused})
        return 2 if refused else 0


def _refusals(refused: "list[Refused]", args: Namespace, suite: str) -> Iterator[str]:
    """One message for each reason."""
    import shlex

    from evalship.checks import join_first

    groups: dict[tuple[str, bool], list[str]] = {}
    for one in refused:
        groups.setdefault((one.reason, one.needs_answer), []).append(one.request_id)
    for (reason, needs_answer), ids in groups.items():
        listed = join_first(ids, 5)
        which = f"traces {listed} were" if ids[1:] else f"trace {listed} was"
        remedy = " Give it with --expect." if args.expect is None else " Give another --expect."
        if ids[1:]:
            remedy += " If the answers differ, name one trace at a time."
        if ids[1:] and args.source:
            command = shlex.join(["evalship", "review", suite, "--from", args.source])
            remedy += f" Or correct each in turn: {command}"
        yield f"{which} not added: {reason}{remedy * needs_answer}"
