"""Record how often each case passes, in NAME.baseline.json beside the suite. Commit that file.

  evalship baseline evals/refunds.eval.yaml
  evalship baseline --update      # after a change; also resolves a merge conflict
  evalship baseline --update --accept --reason "Refunds go to billing"
  evalship baseline --add         # on another day, if the gate fails with nothing changed

No run comes from the cache. Without --accept, it refuses a score of zero, and a result that the
gate would fail, except that --update takes one that is better overall.

Exit: 0 written, 1 refused, 2 bad usage, 3 could not measure, 130 interrupted.
"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from evalship.commands import options

_MOST_REASON = 300


def arguments(parser: ArgumentParser) -> None:
    options.suite_arguments(parser)
    add = parser.add_argument
    add("--runs", type=options.positive, metavar="N", help="runs of each case (default: 5)")
    add("--accept", action="store_true", help="write it even if it is worse")
    add("--reason", type=_reason, metavar="TEXT", help="why, kept in the file for the reviewer")
    add("--base", metavar="GIT-REF", help="with --update: keep the cases that fail there today too")
    modes = parser.add_mutually_exclusive_group()
    for mode, help in {
        "update": "reuse the last hour's gate, or run once; measure in full only what changed",
        "add": "pool more runs, from another day, into the baseline",
    }.items():
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode, help=help)
    parser.set_defaults(mode="record")
    options.call_arguments(parser)
    options.report_arguments(parser)


def _reason(text: str) -> str:
    text = " ".join(text.encode(errors="replace").decode().split())
    if not 0 < len(text) <= _MOST_REASON:
        raise ArgumentTypeError(f"say why in 1 to {_MOST_REASON} characters")
    return text


def main(args: Namespace) -> int:
    from evalship.commands.loop import Job, run_jobs
    from evalship.core import runtime
    from evalship.core.errors import UsageError
    from evalship.gating import Recorder
    from evalship.reports.builders.baseline import baseline_report, interrupted_report

    if args.base and args.mode != "update":
        raise UsageError("--base needs --update, since only that keeps a case's old record.")

    def plan() -> list[Job]:
        how = {name: getattr(args, name) for name in ("runs", "mode", "accept", "reason", "base")}
        recorders = [Recorder(one, **how) for one in options.runners(args, args.suites, fresh=True)]
        paths = [recorder.path for recorder in recorders]
        if twice := [path for path in paths if paths.count(path) > 1]:
            raise UsageError(f"{twice[0]} would be written twice. Name one suite and one --model.")
        return list(map(job, recorders))

    def job(recorder: Recorder) -> Job:
        return Job(
            [recorder.runner],
            lambda: [baseline_report(runtime.run(recorder.run()))],
            if_interrupted=lambda result: interrupted_report(recorder.path, result),
            repeats=recorder.first_runs,
            most_runs=recorder.gate.most_runs if recorder.gate else None,
        )

    return run_jobs(args, plan)
