"""Run suites, and list the inputs that fail.

  evalship run evals/refunds.eval.yaml
  evalship run --model openai:gpt-6-luna --model anthropic:claude-haiku-5-5

Exit: 0 every case passed, 1 an answered case failed, 2 bad usage, 3 could not measure,
130 interrupted.
"""

from argparse import ArgumentParser, Namespace
from contextlib import suppress

from evalship.commands import options


def arguments(parser: ArgumentParser) -> None:
    options.suite_arguments(parser)
    add = parser.add_argument
    add("--only", action="append", default=[], metavar="TAG-OR-ID", help="just these cases")
    add("--failed", action="store_true", help="leave out the cases that passed when last run")
    add("--limit", type=options.positive, metavar="N", help="just the first N cases")
    add("--repeat", type=options.positive, default=1, metavar="N", help="run each case N times")
    add("--no-cache", action="store_true", help="ask the model again")
    add("--resume", action="store_true", help="finish the last run, if it was cut short")
    add("--all", action="store_true", help="print every failure, in full")
    options.call_arguments(parser)
    options.report_arguments(parser, "junit", "markdown", "html")


def main(args: Namespace) -> int:
    from evalship.commands.output import Reports
    from evalship.core import runtime
    from evalship.evals import check_names, exit_code
    from evalship.reports.terminal.run import run_report, runs_table

    with Reports(args) as reports:
        picks = {"only": args.only, "failed": args.failed, "limit": args.limit}
        runners = options.runners(
            args, args.suites, fresh=args.no_cache, resume=args.resume, **picks
        )
        check_names(args.only, [runner.cases for runner in runners])
        runners = [runner for runner in runners if runner.cases]
        if args.dry_run:
            return reports.estimates(runners, lambda runner: args.repeat)
        for runner in runners:
            runner.prepare()
        results = []
        for runner in runners:
            with suppress(KeyboardInterrupt):
                runtime.run(runner.run(repeats=args.repeat))
            if runner.last is None:
                raise KeyboardInterrupt
            results.append(runner.last)
            reports.show(
                [*run_report(runner.last, everything=args.all), *[""] * (len(runners) > 1)]
            )
            if runner.last.stopped == "interrupted":
                break
        if len(results) > 1:
            reports.show(runs_table(results))
        elif not results:
            reports.show(["Nothing to run: each of these cases passed when it was last run."])
        reports.suites(results)
        return exit_code(results)
