"""Compare two suites, two result files or two models, case by case.

  evalship compare evals/old.eval.yaml evals/new.eval.yaml
  evalship compare evals/refunds.eval.yaml --model small --model large
  evalship compare before.json after.json
  evalship compare evals/support.eval.yaml evals/support-next.eval.yaml --traces 1d

It says whether the difference is more than noise. To fail a build, use `gate`.

Exit: 0 compared, 2 bad usage, 3 could not measure, 130 interrupted.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from evalship.commands import options
from evalship.production.filters import parse_moment, period_since
from evalship.reports import FORMATS

if TYPE_CHECKING:
    from evalship.commands.loop import Job

_REQUESTS, _MOST_REQUESTS = 200, 10_000


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a suite, or the --json of a run")
    parser.add_argument("b", metavar="B", nargs="?", help="another, unless --model is given twice")
    parser.add_argument("--no-cache", action="store_true", help="ask the models again")
    parser.add_argument("--all", action="store_true", help="print every change, in full")
    help = "ask A's real requests since then, not its cases: 2h, 1d, or a date and time"
    parser.add_argument("--traces", type=parse_moment, metavar="WHEN", help=help)
    help = f"with --traces, this many requests (default: {_REQUESTS})"
    parser.add_argument("--limit", type=options.positive, metavar="N", help=help)
    help = "with --traces, also those that hold a mask such as [email]"
    parser.add_argument("--include-masked", action="store_true", help=help)
    options.call_arguments(parser)
    options.report_arguments(parser, *FORMATS)


def main(args: Namespace) -> int:
    from evalship.commands.loop import Job, run_jobs
    from evalship.core import runtime
    from evalship.core.errors import UsageError
    from evalship.evals.compare import compare, pair_runs
    from evalship.reports.builders.compare import comparison_report
    from evalship.reports.jsonfile import read_results
    from evalship.reports.report import Report

    if len(args.model) not in ((0, 1) if args.b else (2,)):
        raise UsageError("compare takes two suites or result files, or one suite and two --model.")

    if args.traces:
        return run_jobs(args, lambda: [_on_traffic(args)])
    if args.limit or args.include_masked:
        raise UsageError("--limit and --include-masked pick real requests. Add --traces 1d.")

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
            pairs = pair_runs(*sides) if args.b else zip(sides[0][::2], sides[0][1::2], strict=True)
            return [comparison_report(compare(a, b)) for a, b in pairs]

        return [Job([runner for side in runners for runner in side], work)]

    return run_jobs(args, plan)


def _on_traffic(args: Namespace) -> "Job":
    from evalship.commands.loop import Job
    from evalship.core import runtime
    from evalship.core.errors import UsageError
    from evalship.core.scope import InScope, Scope
    from evalship.production.comparison import TrafficComparison
    from evalship.reports.builders.compare import comparison_report, traffic_lines
    from evalship.reports.text import harmless
    from evalship.suite import one_suite

    paths, limit = [args.a, args.b] if args.b else [args.a], args.limit or _REQUESTS
    if any(path.endswith(".json") for path in paths):
        raise UsageError("a result file cannot be asked anything. With --traces, name suites.")
    if args.ray:
        raise UsageError("--traces does not send users' text to a cluster. Leave out --ray.")
    if limit > _MOST_REQUESTS:
        raise UsageError(f"--limit takes at most {_MOST_REQUESTS:,} requests.")
    with InScope(Scope("eval")):  # A check's file may make a client for the suite, on import.
        suites = list(map(one_suite, paths))
    a, b = [suite.with_model(model) for suite in suites for model in args.model] or suites
    period = period_since(args.traces)
    shared = options.run_options(args)
    both = TrafficComparison(a, b, period, limit, shared, masked=args.include_masked)
    return Job(
        both.runners,
        lambda: [comparison_report(runtime.run(both.run()))],
        skipped="\n".join(map(harmless, traffic_lines(both.traffic))) + "\n",
    )
