"""Grade a judge's verdicts yourself, blind, to learn how far it can be believed.

  evalship audit evals/support.eval.yaml
  evalship audit evals/support.eval.yaml --labels graded.csv

Each key is saved at once in NAME.audit.jsonl: commit it. Stop when you like, and run the command
again to go on. After a change to a judge, it scores the new judge on the labels that you have.

Exit: 0 scored, 2 bad usage, 3 could not measure, 130 interrupted.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from evalship.commands import options

if TYPE_CHECKING:
    from evalship.audit.session import Audit
    from evalship.evals.judges.labels import Grade, Label

_PROMPT = "[p] pass: yes   [f] fail: no   [s] skip   [u] undo   [q] stop "
_GRADES: "dict[str, Grade]" = {"p": "PASS", "y": "PASS", "f": "FAIL", "n": "FAIL"}
_STOP = ("q", "\x04", "")  # Ctrl-D, and a terminal that has gone.


def arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", nargs="?", metavar="SUITE", help="a suite file (default: the one under evals/)")
    add("--labels", metavar="FILE", help="score on cases that have `output` and `label` already")
    add("--judge", metavar="NAME", help="just this judge")
    add("--count", type=options.positive, default=50, metavar="N", help="labels a judge (50)")
    add("--all", action="store_true", help="print every disagreement")
    options.report_arguments(parser)


def main(args: Namespace) -> int:
    from msgspec.structs import asdict

    from evalship.audit.report import audit_report
    from evalship.audit.session import Audit
    from evalship.commands.output import Reports
    from evalship.core import runtime
    from evalship.core.errors import CannotMeasure, UsageError
    from evalship.reports.jsonfile import FORMAT
    from evalship.reports.numbers import count
    from evalship.suite import one_suite

    with Reports(args) as reports:
        audit = Audit(one_suite(args.suite), args.judge)
        if args.labels and Path(args.labels).resolve() != audit.path.resolve():
            labels, unlabelled = runtime.run(audit.adopt(Path(args.labels)))
            if unlabelled:
                reports.show([f"Left out {count(unlabelled, 'row')} with no label yet.", ""])
        else:
            if sys.stdin.isatty() and audit.lacking(args.count) and not args.labels:
                _label(audit, _queue(audit, args.count))
            elif not audit.labels():
                raise UsageError("grading needs a terminal. Without one, give --labels FILE.")
            labels = audit.labels()
        if not labels:
            raise CannotMeasure("nothing was graded, so there is nothing to score.")
        scores = runtime.run(audit.score(labels))
        for score in scores:
            reports.show([*audit_report(score, labels, everything=args.all), ""])
        reports.show([f"The labels are in {audit.path}. Commit it."])
        disputed = [label for label in labels if label.disputed]
        judges = [
            {**asdict(score), "disagreements": [x for x in disputed if x.judge == score.name]}
            for score in scores
        ]
        reports.json({"format": FORMAT, "judges": judges})
        return 0


def _queue(audit: "Audit", count: int) -> "list[Label]":
    from evalship.core import runtime
    from evalship.core.errors import CannotMeasure
    from evalship.evals import Options, Runner

    run = audit.last_run() or runtime.run(Runner(audit.suite, Options(progress=True)).run())
    queue = audit.sample(run, count)
    if not queue and not audit.labels():
        raise CannotMeasure(f"no case got a verdict. See why: evalship run {audit.suite.path}")
    return queue


def _label(audit: "Audit", queue: "list[Label]") -> None:
    from evalship.audit.report import card

    done, at = len(audit.labels()), 0
    with _keys() as next_key:
        while at < len(queue):
            label = queue[at]
            title = f"{label.judge}: {done + at + 1} of {done + len(queue)}"
            print(*card(title, *audit.question(label)), _PROMPT, sep="\n", end="", flush=True)
            while (key := next_key().lower()) not in (*_GRADES, "s", "u", *_STOP):
                pass
            print(_GRADES.get(key, ""))
            if key in _STOP:
                break
            if key == "u":
                at = max(0, at - 1)
                audit.save(queue[at], None)
                continue
            if key in _GRADES:
                audit.save(label, _GRADES[key])
            at += 1
    print()


@contextmanager
def _keys() -> Iterator[Callable[[], str]]:
    """Reads one key at a time, with no Enter."""
    if sys.platform == "win32":
        import msvcrt

        yield lambda: msvcrt.getwch().replace("\x03", "q")
        return
    import os
    import termios
    import tty

    def next_key() -> str:
        key = os.read(0, 1)
        if key == b"\x1b":  # Arrows and the like end in letters, which must not count as grades.
            termios.tcflush(0, termios.TCIFLUSH)
        return key.decode(errors="replace")

    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield next_key
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
