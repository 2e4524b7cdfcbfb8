"""Show how production requests fail, what to do about it, and what has changed.

  evalship failures
  evalship failures --since 2h --by model

Exit: 0 shown, whatever has failed; 2 bad usage.
"""

from argparse import ArgumentParser, Namespace

from evalship.production.traces import filter_arguments, filter_from, nothing_found


def arguments(parser: ArgumentParser) -> None:
    filter_arguments(parser, "7d", "html")


def main(args: Namespace) -> int:
    from evalship.commands.output import Reports
    from evalship.production.failures_report import failures_report
    from evalship.production.summary import summarise

    with Reports(args) as reports:
        chosen = filter_from(args)
        found = summarise(chosen, args.by)
        opening = [] if found.requests else [nothing_found(args)]
        reports.show(opening + failures_report(found, args.since.words))
        reports.json(found)
        reports.html("production.page:failures_page", found, chosen, args.since.words)
        return 0
