"""Compare a suite's candidate with the present version, on the traffic that both have had.

  evalship rollout evals/support.eval.yaml
  evalship rollout evals/support.eval.yaml --restart

It reads traces, and calls no model. The verdict stays valid however often you look. A candidate
that is worse gets no more traffic, until its version changes or you restart it.

Exit: 0 better or no worse (or restarted), 1 worse, 2 bad usage, 3 too early.
"""

from argparse import ArgumentParser, Namespace

from evalship.commands.options import report_arguments

_EXIT = {"better": 0, "no_worse": 0, "worse": 1, "too_early": 3}


def arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", metavar="SUITE", help="the suite file that has the `candidate` key")
    add("--restart", action="store_true", help="lift a stop, and set the evidence so far aside")
    report_arguments(parser, "html")


def main(args: Namespace) -> int:
    from evalship.commands.output import Reports
    from evalship.core.errors import UsageError, warn
    from evalship.rollout import state
    from evalship.rollout.report import terminal_report
    from evalship.rollout.status import trial_status
    from evalship.rollout.trial import Trial, load_candidate
    from evalship.rollout.verdict import terms_of
    from evalship.suite import load_suite
    from evalship.tracing.store import open_store, read_from

    with Reports(args) as reports:
        suite = load_suite(args.suite)
        if suite.settings.candidate is None:
            raise UsageError(
                "this suite has no candidate. Name the suite that is served, and give it one: "
                f"candidate: {{suite: {suite.name}-next.eval.yaml, share: 0.05, shadow: true}}",
                args.suite,
            )
        candidate = load_candidate(suite)
        trial = Trial.of(suite, candidate)
        if suite.version_parts()["guards"] != candidate.version_parts()["guards"]:
            warn(
                "the candidate has other guards than this suite. They are not tried: both sides "
                "are held to this suite's, until the release."
            )
        read_from(suite.settings.trace.url)
        if args.restart:
            state.restart(open_store(), trial)
        status = trial_status(trial, terms_of(suite), may_stop=True)
        restarted = (
            "Restarted. The candidate gets traffic again, and earlier requests do not count."
        )
        reports.show([restarted] if args.restart else terminal_report(status, args.suite))
        reports.json(status)
        reports.html("rollout.report:rollout_page", status, args.suite)
        return 0 if args.restart else _EXIT[status.verdict]
