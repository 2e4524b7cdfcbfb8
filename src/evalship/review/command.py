"""Turn real traffic into golden cases: sample it, then approve, correct or drop each answer.

  evalship review evals/support.eval.yaml --from logs.csv --input question --output reply
  evalship review evals/support.eval.yaml --traces 7d --sample 100
  evalship review evals/support.eval.yaml
  evalship review evals/support.eval.yaml --sheet review.xlsx
  evalship review evals/support.eval.yaml --load review.xlsx

The sample is masked, distinct and varied, and waits in a queue in $EVALSHIP_HOME. Each verdict is
saved at once. Stop when you like, and run the command again to go on. No model is called.

Exit: 0 done, 2 bad usage or a row that --load refused, 130 interrupted.
"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from evalship.commands import options
from evalship.production.filters import parse_moment, period_since

if TYPE_CHECKING:
    from evalship.commands.output import Reports
    from evalship.review.queue import Queue

FORMAT = 1
_SAMPLE = 50


def arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", nargs="?", metavar="SUITE", help="a suite file (default: the one under evals/)")
    help = "queue requests from these logs: any file that can hold cases"
    add("--from", dest="logs", metavar="FILE", help=help)
    add("--input", metavar="COLUMN", help="the column or dotted path of what was asked")
    add("--output", metavar="COLUMN", help="the column or dotted path of what was answered")
    help = "queue production's requests since then: 2h, 7d, or a date and time"
    add("--traces", type=parse_moment, metavar="WHEN", help=help)
    help = f"how many to add to the queue (default: {_SAMPLE})"
    add("--sample", type=options.positive, metavar="N", help=help)
    help = "write the waiting requests as a workbook, for an expert to fill in"
    add("--sheet", type=Path, metavar="FILE.xlsx", help=help)
    help = "read the verdicts in such a sheet: .xlsx, .ods or .csv, finished or not"
    add("--load", type=Path, metavar="FILE", help=help)
    add("--change", action="store_true", help="list your verdicts, to change any")
    options.report_arguments(parser)


def main(args: Namespace) -> int:
    from evalship.audit.terminal import label_in_terminal
    from evalship.commands.output import Reports
    from evalship.reports.text import harmless
    from evalship.review.queue import Queue
    from evalship.review.screen import Review
    from evalship.suite import one_suite

    _check(args)
    with Reports(args) as reports:
        queue = Queue(one_suite(args.suite))
        if args.logs or args.traces:
            reports.show(map(harmless, _fill(queue, args)))
        refused = _load(queue, args.load, reports) if args.load else 0
        has_other_job = args.logs or args.traces or args.load or args.sheet or args.json
        if args.change or (sys.stdin.isatty() and not has_other_job and queue.waiting()):
            label_in_terminal(Review(queue), from_list=args.change)
        if args.sheet:
            reports.show(map(harmless, _send(queue, args.sheet)))
        else:
            reports.show(map(harmless, _state(queue)))
        shown: tuple[str, ...] = ("id", "input", "vars", "output", "tool_calls")
        shown += ("source", "verdict", "expect", "note", "where")
        items = [{name: getattr(item, name) for name in shown} for item in queue.items()]
        reports.json({"format": FORMAT, "items": items})
        return 2 if refused else 0


def _check(args: Namespace) -> None:
    from evalship.core.errors import UsageError
    from evalship.review.sampling import MAX_SAMPLE

    if args.logs and args.traces:
        raise UsageError("take --from or --traces, one at a time.")
    if (args.input or args.output) and not args.logs:
        raise UsageError("--input and --output name the columns of a file. Add --from FILE.")
    if args.sample and not (args.logs or args.traces):
        raise UsageError("--sample needs requests to pick from. Add --from FILE or --traces 7d.")
    if args.sheet and args.sheet.suffix.lower() != ".xlsx":
        raise UsageError(f"--sheet writes a workbook, not {args.sheet}. End its name with .xlsx.")
    if (args.sample or 0) > MAX_SAMPLE:
        raise UsageError(f"--sample takes at most {MAX_SAMPLE:,} at a time.")


def _fill(queue: "Queue", args: Namespace) -> list[str]:
    from evalship.core.errors import UsageError
    from evalship.reports.numbers import count
    from evalship.review.logs import read_log
    from evalship.review.sampling import Sampler
    from evalship.review.traffic import add_owners, is_export, read_export, read_traffic
    from evalship.tracing.store import read_from

    sampler, wanted = Sampler(queue), args.sample or _SAMPLE
    if args.logs and not (args.input or args.output) and is_export(Path(args.logs)):
        items = sampler.sample(read_export(sampler, Path(args.logs)), wanted)
        read = f"{count(sampler.read, 'trace')} of {args.logs}"
    elif args.logs:
        items = sampler.sample(read_log(sampler, args.logs, args.input, args.output), wanted)
        read = f"{count(sampler.read, 'row')} of {args.logs}"
    else:
        read_from(queue.suite.settings.trace.url)
        period = period_since(args.traces)
        items = sampler.sample(
            read_traffic(sampler, args.traces.time, period.phrase, wanted), wanted
        )
        add_owners(items)
        read = f"{count(sampler.read, 'request')} {period.phrase}"
    skipped = [f"{n:,} {reason}" for reason, n in (+sampler.skipped).most_common(5)]
    left_out = [f"Left out: {'; '.join(skipped)}."] if skipped else []
    if not items and not any(reason.startswith("already") for reason in sampler.skipped):
        raise UsageError(" ".join([f"there is nothing to review in {read}.", *left_out]))
    return [f"Queued {count(queue.add(items), 'distinct request')} from {read}.", *left_out]


def _load(queue: "Queue", path: Path, reports: "Reports") -> int:
    """Returns how many rows were refused."""
    from evalship.reports.text import harmless
    from evalship.review.returned import Returned

    sheet = Returned(queue, path)
    reports.show(map(harmless, sheet.load()))
    for error in (refused := sheet.refused()):
        print(harmless(str(error)), file=sys.stderr)
    return len(refused)


def _send(queue: "Queue", path: Path) -> list[str]:
    import shlex

    from evalship.reports.numbers import count
    from evalship.review.returned import set_aside
    from evalship.review.sheet import write_sheet

    if not (items := queue.waiting()):
        return [f"Nothing is waiting, so {path} was not written.", *_state(queue)]
    copy = set_aside(queue, path)
    write_sheet(queue, items, path)
    command = shlex.join(["evalship", "review", str(queue.suite.path), "--load", str(path)])
    return [
        f"Wrote {count(len(items), 'request')} to {path}, with instructions on its second sheet.",
        *([f"The earlier sheet is kept as {copy}."] if copy else []),
        f"When it comes back: {command}",
    ]


def _state(queue: "Queue") -> list[str]:
    import shlex
    from collections import Counter

    from evalship.reports.numbers import count
    from evalship.review.queue import cases_by_file

    items, path = queue.items(), shlex.quote(str(queue.suite.path))
    if not items:
        return [
            f"The queue of {queue.suite.name} is empty.",
            f"Next: evalship review {path} --from logs.csv, or --traces 7d",
        ]
    tally = Counter(item.verdict for item in items)
    lines = [
        f"{queue.suite.name}: {tally[None]:,} waiting, {tally['ok']:,} approved, "
        f"{tally['wrong']:,} wrong, {tally['drop']:,} dropped."
    ]
    files = cases_by_file(items)
    lines += [f"Review has put {count(n, 'case')} in {file}." for file, n in files.items()]
    if labels := sum(item.labels for item in items):
        lines.append(f"`evalship audit {path}` scores a judge on its {count(labels, 'label')}.")
    if tally[None]:
        return [
            *lines,
            f"Next, in a terminal: evalship review {path}",
            f"Or for an expert:    evalship review {path} --sheet review.xlsx",
        ]
    return [*lines, f"Next: evalship run {path}"] if files else lines
