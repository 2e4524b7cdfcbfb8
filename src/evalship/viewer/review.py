"""The pages on which the requests in a suite's review queue get their verdicts."""

from collections import Counter

from evalship.reports.numbers import count
from evalship.review.queue import Queue, cases_by_file
from evalship.review.screen import Review
from evalship.suite import Suite
from evalship.viewer.labelling import LabellingPages, suites_page
from evalship.viewer.pages import Page, PageRequest


def review_page(request: PageRequest) -> Page:
    """The list of suites, an answer to review, or what came of it once the user stops."""
    if "suite" not in request.query:
        return suites_page(request, "Review", _row)
    queue = Queue(request.project.load(request.query["suite"]))
    pages = LabellingPages(request, "Review", queue.suite, Review(queue))
    if shown := pages.answer():
        return shown
    items = queue.items()
    return pages.page(
        "review_outcome.html",
        tally=Counter(item.verdict for item in items),
        files=cases_by_file(items),
        labels=sum(item.labels for item in items),
    )


def _row(suite: Suite) -> tuple[str, str] | None:
    items = Queue(suite).items()
    waiting = sum(not item.verdict for item in items)
    return (count(len(items), "request"), f"{waiting:,} waiting") if items else None
