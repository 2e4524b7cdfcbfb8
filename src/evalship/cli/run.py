"""Run suites, and list the inputs that fail.

  evalship run evals/refunds.eval.yaml
  evalship run --model openai:gpt-6-luna --model anthropic:claude-haiku-5-5

Exit: 0 every case passed, 1 an answered case failed, 2 bad usage, 3 could not measure,
130 interrupted.
"""

from argparse import ArgumentParser, Namespace

from evalship.commands import options
from evalship.reports import FORMATS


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
    options.report_arguments(parser, *FORMATS)


def main(args: Namespace) -> int:
    from evalship.commands.loop import Job, run_jobs
    from evalship.core import runtime
    from evalship.evals import Runner, check_names
    from evalship.reports.builders.run import run_report, runs_table

    def plan() -> list[Job]:
        picks = {"only": args.only, "failed": args.failed, "limit": args.limit}
        runners = options.runners(
            args, args.suites, fresh=args.no_cache, resume=args.resume, **picks
        )
        check_names(args.only, [runner.cases for runner in runners])
        return [job(runner) for runner in runners if runner.cases]

    def job(runner: Runner) -> Job:
        return Job(
            [runner],
            lambda: [run_report(runtime.run(runner.run(repeats=args.repeat)))],
            if_interrupted=run_report,
            repeats=args.repeat,
        )

    nothing = "Nothing to run: each of these cases passed when it was last run."
    return run_jobs(args, plan, overview=runs_table, if_empty=nothing)
