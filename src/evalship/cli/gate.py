"""Fail if this run is worse than the committed baseline by more than the measured noise.

  evalship gate evals/refunds.eval.yaml
  evalship gate --base origin/main --changed --markdown report.md

Each case runs once. One that was steady and now fails is run again, until it passes (flaky)
or has failed too often for noise to explain (broke). With --base it runs in turn with the old
version, and a case that fails in both (drifted) is not held against the change.

Exit: 0 passed, 1 regressed, 2 bad usage or no baseline, 3 could not measure, 130 interrupted.
"""

from argparse import ArgumentParser, Namespace

from evalship.commands import options
from evalship.reports import FORMATS


def arguments(parser: ArgumentParser) -> None:
    options.suite_arguments(parser)
    add = parser.add_argument
    add("--base", metavar="GIT-REF", help="judge the change since this commit, by running both")
    add("--changed", action="store_true", help="skip suites whose files are as they are at --base")
    add("--cache", action="store_true", help="reuse cached replies, except to confirm a break")
    add("--all", action="store_true", help="print every case that changed, in full")
    options.call_arguments(parser)
    options.report_arguments(parser, *FORMATS)


def main(args: Namespace) -> int:
    from evalship.commands.loop import Job, run_jobs
    from evalship.core import runtime
    from evalship.core.errors import UsageError
    from evalship.gating import GateRunner, gates
    from evalship.reports.builders.gate import gate_report, gates_table
    from evalship.reports.text import line

    if args.changed and not args.base:
        raise UsageError("--changed needs a commit to compare with, as in --base origin/main.")

    def plan() -> list[Job]:
        runners = options.runners(args, args.suites, fresh=not args.cache)
        return [job(check) for check in gates(runners, args.suites, args.base, args.changed)]

    def job(check: GateRunner) -> Job:
        if result := check.skipped:
            text = f"{line(result.name)} is unchanged, and would be skipped."
            return Job([], lambda: [gate_report(result)], skipped=text)
        return Job(
            [check.runner],
            lambda: [gate_report(runtime.run(check.run()))],
            if_interrupted=gate_report,
            most_runs=check.most_runs,
        )

    return run_jobs(args, plan, overview=gates_table)
