"""Show how production requests fail, what to do about it, and what has changed.

  evalship failures
  evalship failures --since 2h --by model

Exit: 0 shown, whatever has failed; 2 bad usage.
"""

from argparse import ArgumentParser, Namespace

from evalship.production.filters import filter_arguments, filter_from, nothing_found


def arguments(parser: ArgumentParser) -> None:
    filter_arguments(parser, "7d", "html")


def main(args: Namespace) -> int:
    from evalship.commands.output import Reports
    from evalship.production.failures_report import failures_report
    from evalship.production.summary import summarise

    with Reports(args) as reports:
        chosen = filter_from(args)
        summary = summarise(chosen, args.by)
        opening = [] if summary.requests else [nothing_found(args)]
        reports.show(opening + failures_report(summary, args.since.phrase))
        reports.json(summary)
        reports.html("production.failures_page:failures_page", summary, chosen, args.since.phrase)
        return 0
