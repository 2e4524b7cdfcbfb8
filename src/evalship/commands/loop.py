"""The steps that `run`, `gate`, `baseline` and `compare` share."""

from argparse import Namespace
from collections.abc import Callable, Sequence

from msgspec import Struct

from evalship.commands.output import Reports
from evalship.evals import Runner, SuiteResult, worst_exit_code
from evalship.reports.report import Report, TextTable
from evalship.reports.terminal import report_lines, table_lines


class Job(Struct):
    """Work whose reports are printed as soon as it ends. It is usually one suite."""

    runners: Sequence[Runner]
    work: Callable[[], list[Report]]
    # Reports on the cases that had finished at Ctrl-C. Without it, the command just stops.
    if_interrupted: Callable[[SuiteResult], Report] | None = None
    repeats: int = 1  # Of each case, for the estimate of --dry-run.
    most_runs: Callable[[], float] | None = None  # Of the suite, if a gate takes every round.
    skipped: str = ""  # What --dry-run says first, as of a job that calls nothing.


def run_jobs(
    args: Namespace,
    plan: Callable[[], list[Job]],
    *,
    overview: Callable[[list[SuiteResult]], TextTable] | None = None,
    if_empty: str = "Nothing to run.",
) -> int:
    """Run a command's jobs, print and write their reports, and return its exit code.

    `plan` validates every suite and calls no model, so a mistake in the last suite costs nothing.
    `overview` makes the table that is printed after several suites.
    """
    with Reports(args) as output:
        jobs = plan()
        repeats = {runner: job.repeats for job in jobs for runner in job.runners}
        if args.dry_run:
            if skipped := [job.skipped for job in jobs if job.skipped]:
                output.show(skipped)
            most = {job.runners[0]: job.most_runs() for job in jobs if job.most_runs}
            return output.estimates(list(repeats), repeats.__getitem__, most)
        for runner in repeats:
            runner.prepare()

        reports: list[Report] = []
        for job in jobs:
            found = _run(job)
            for report in found:
                lines = report_lines(report, everything=getattr(args, "all", False))
                output.show([*lines, ""] if len(jobs) > 1 else lines)
            reports += found
            if any(report.exit_code == 130 for report in found):
                break

        if not jobs:
            output.show([if_empty])
        elif overview and len(reports) > 1:
            output.show(table_lines(overview([report.run for report in reports])))
        output.write_all(reports)
        return worst_exit_code(report.exit_code for report in reports)


def _run(job: Job) -> list[Report]:
    try:
        return job.work()
    except KeyboardInterrupt:
        if not job.if_interrupted or not (result := job.runners[0].last):
            raise
        report = job.if_interrupted(result)
        report.exit_code = 130  # Even if its last case had just finished.
        return [report]
