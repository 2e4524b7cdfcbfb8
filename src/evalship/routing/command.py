"""See whether a smaller model could take some requests.

Asks each of the suite's models every case once, never from the cache. From that it works out
the score, cost and latency of always-small, always-large, the suite's routes, escalation and the
best possible choice. It proposes a rule only if that wins on cases that it was not fitted to.

  evalship route evals/support.eval.yaml
  evalship route evals/support.eval.yaml --model small --model large

Exit: 0 measured, whether or not routing pays, 2 bad usage, 3 could not measure, 130 interrupted.
"""

from argparse import ArgumentParser, Namespace

from evalship.commands import options


def arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    help = "a suite with a prompt and two or more models (default: the one under evals/)"
    add("suite", nargs="?", metavar="SUITE", help=help)
    add("--only", action="append", default=[], metavar="TAG-OR-ID", help="just these cases")
    add("--limit", type=options.positive, metavar="N", help="just the first N cases")
    options.call_arguments(parser)
    options.report_arguments(parser, "html")


def main(args: Namespace) -> int:
    from msgspec.structs import asdict

    from evalship.commands.output import Reports
    from evalship.core import runtime
    from evalship.reports.jsonfile import FORMAT
    from evalship.routing.report import route_report
    from evalship.routing.study import Study
    from evalship.routing.survey import Survey
    from evalship.suite import one_suite

    with Reports(args) as reports:
        run_options = options.run_options(args, only=args.only, limit=args.limit)
        survey = Survey(one_suite(args.suite), args.model, run_options)
        if args.dry_run:
            return reports.estimates(survey.runners, lambda runner: 1)
        runtime.run(survey.run())
        routing = Study(survey).conclude()
        reports.show(route_report(routing))
        reports.json({"format": FORMAT, **asdict(routing)})
        reports.html("routing.page:routing_page", routing)
        return 3 if routing.verdict == "unmeasured" else 0
