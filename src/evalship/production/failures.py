"""Show how production requests fail, what to do about it, and what has changed.

  evalship failures
  evalship failures --since 2h --by model
  evalship failures --since 2027-01-01 --until 2027-02-01 --by key

Exit: 0 shown, whatever has failed; 2 bad usage, or the trace store is down.
"""

from argparse import ArgumentParser, Namespace

from evalship.production.filters import filter_arguments, filter_from, period_from


def arguments(parser: ArgumentParser) -> None:
    filter_arguments(parser, "7d", "html")


def main(args: Namespace) -> int:
    from evalship.commands.output import Reports
    from evalship.core.store import StoreUnavailable
    from evalship.production.failures_report import failures_report
    from evalship.production.no_match import nothing_found
    from evalship.production.summary import summarise

    with Reports(args) as reports:
        chosen, period = filter_from(args), period_from(args).phrase
        try:
            summary = summarise(chosen, args.by)
        except StoreUnavailable as error:
            raise StoreUnavailable(
                f"{error} While the trace store is down there are no figures. Requests are still "
                "answered, and each gateway's /metrics counts them."
            ) from None
        empty = [] if summary.requests else nothing_found(chosen, period)
        reports.show(empty + failures_report(summary, period))
        reports.json(summary)
        reports.html("production.failures_page:failures_page", summary, chosen, period, empty)
        return 0
