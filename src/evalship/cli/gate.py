"""Fail if this run is worse than the committed baseline by more than the measured noise.

  evalship gate evals/refunds.eval.yaml
  evalship gate --base origin/main --markdown report.md

Each case runs once. One that was steady and now fails is run again, until it passes (flaky)
or has failed too often for noise to explain (broke).

Exit: 0 passed, 1 regressed, 2 bad usage or no baseline, 3 could not measure, 130 interrupted.
"""

from argparse import ArgumentParser, Namespace
from contextlib import suppress

from evalship.commands import options


def arguments(parser: ArgumentParser) -> None:
    options.suite_arguments(parser)
    add = parser.add_argument
    add("--base", metavar="GIT-REF", help="also list what was given up since this commit")
    add("--cache", action="store_true", help="reuse cached replies, except to confirm a break")
    add("--all", action="store_true", help="print every case that changed, in full")
    options.call_arguments(parser)
    options.report_arguments(parser, "junit", "markdown", "html")


def main(args: Namespace) -> int:
    from evalship.commands.output import Reports
    from evalship.core import runtime
    from evalship.evals import exit_code
    from evalship.gating import gates
    from evalship.reports.terminal.gate import gate_report, gates_table

    with Reports(args) as reports:
        runners = options.runners(args, args.suites, fresh=not args.cache)
        checks = gates(runners, args.suites, args.base)
        if args.dry_run:
            return reports.estimates(runners, lambda runner: 1)
        for runner in runners:
            runner.prepare()
        results = []
        for check in checks:
            with suppress(KeyboardInterrupt):
                runtime.run(check.run())
            result = check.runner.last
            if result is None or (result.gate is None and result.stopped != "interrupted"):
                raise KeyboardInterrupt
            results.append(result)
            reports.show([*gate_report(result, everything=args.all), *[""] * (len(checks) > 1)])
            if result.stopped == "interrupted":
                break
        if len(results) > 1:
            reports.show(gates_table(results))
        reports.suites(results)
        return exit_code(results)
