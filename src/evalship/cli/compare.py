"""Compare two suites, two result files or two models, case by case.

  evalship compare evals/old.eval.yaml evals/new.eval.yaml
  evalship compare evals/refunds.eval.yaml --model small --model large
  evalship compare before.json after.json

It says whether the difference is more than noise. To fail a build, use `gate`.

Exit: 0 compared, 2 bad usage, 3 could not measure, 130 interrupted.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from evalship.commands import options
from evalship.reports import FORMATS


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a suite, or the --json of a run")
    parser.add_argument("b", metavar="B", nargs="?", help="another, unless --model is given twice")
    parser.add_argument("--no-cache", action="store_true", help="ask the models again")
    parser.add_argument("--all", action="store_true", help="print every change, in full")
    options.call_arguments(parser)
    options.report_arguments(parser, *FORMATS)


def main(args: Namespace) -> int:
    from evalship.commands.loop import Job, run_jobs
    from evalship.core import runtime
    from evalship.core.errors import UsageError
    from evalship.evals.compare import compare, pair_up
    from evalship.reports.builders.compare import comparison_report
    from evalship.reports.jsonfile import read_results
    from evalship.reports.report import Report

    if len(args.model) not in ((0, 1) if args.b else (2,)):
        raise UsageError("compare takes two suites or result files, or one suite and two --model.")

    def plan() -> list[Job]:
        paths = [args.a, args.b] if args.b else [args.a]
        stored = {path: read_results(Path(path)) for path in paths if path.endswith(".json")}
        if stored and not args.b:
            raise UsageError("a result file cannot be run with --model. Name a suite.")
        runners = [
            [] if path in stored else options.runners(args, [path], fresh=args.no_cache)
            for path in paths
        ]

        def work() -> list[Report]:
            sides = [
                stored.get(path) or [runtime.run(runner.run()) for runner in side]
                for path, side in zip(paths, runners, strict=True)
            ]
            pairs = pair_up(*sides) if args.b else zip(sides[0][::2], sides[0][1::2], strict=True)
            return [comparison_report(compare(a, b)) for a, b in pairs]

        return [Job([runner for side in runners for runner in side], work)]

    return run_jobs(args, plan)
