"""Grade a judge's verdicts yourself, blind, to learn how far it can be believed.

  evalship audit evals/support.eval.yaml
  evalship audit evals/support.eval.yaml --labels graded.csv

Each key is saved at once in NAME.audit.jsonl: commit it. Stop when you like, and run the command
again to go on. After a change to a judge, it scores the new judge on the labels that you have,
which include those from `evalship review`.

Exit: 0 scored, 2 bad usage, 3 could not measure, 130 interrupted.
"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from evalship.commands import options


def arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", nargs="?", metavar="SUITE", help="a suite file (default: the one under evals/)")
    add("--labels", metavar="FILE", help="score on cases that have `output` and `label` already")
    add("--judge", metavar="NAME", help="just this judge")
    add("--count", type=options.positive, default=50, metavar="N", help="labels a judge (50)")
    add("--change", action="store_true", help="list your labels, to change any")
    add("--all", action="store_true", help="print every disagreement")
    options.report_arguments(parser)


def main(args: Namespace) -> int:
    from evalship.audit.blind import BlindAudit
    from evalship.audit.report import audit_json, audit_report
    from evalship.audit.session import Audit
    from evalship.audit.terminal import label_in_terminal
    from evalship.commands.output import Reports
    from evalship.core import runtime
    from evalship.core.errors import CannotMeasure, UsageError
    from evalship.reports.numbers import count
    from evalship.suite import one_suite

    with Reports(args) as reports:
        audit = Audit(one_suite(args.suite), args.judge)
        if args.labels and Path(args.labels).resolve() != audit.path.resolve():
            labels, unlabelled = runtime.run(audit.import_file(Path(args.labels)))
            if unlabelled:
                reports.show([f"Left out {count(unlabelled, 'row')} with no label yet.", ""])
        else:
            if args.change:
                label_in_terminal(BlindAudit(audit, audit.queue(args.count)), from_list=True)
            elif sys.stdin.isatty() and audit.lacking(args.count) and not args.labels:
                label_in_terminal(BlindAudit(audit, audit.queue_or_run(args.count)))
            elif not audit.labels():
                no_terminal = "grading needs a terminal. Without one, give --labels FILE."
                raise UsageError(audit.unused_reviews([]) or no_terminal)
            labels = audit.labels()
            if unused := audit.unused_reviews(labels):
                reports.show([unused, ""])
        if not labels:
            raise CannotMeasure("nothing was graded, so there is nothing to score.")
        scores = runtime.run(audit.score(labels))
        for score in scores:
            reports.show([*audit_report(score, labels, everything=args.all), ""])
        reports.show([f"The labels are in {audit.path}. Commit it."])
        reports.json(audit_json(scores, labels))
        return 0
