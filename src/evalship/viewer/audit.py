"""The pages of a blind audit. They sample a stored run, and never call a model."""

from evalship.audit import report
from evalship.audit.blind import BlindAudit
from evalship.audit.session import LABELS_PER_JUDGE, Audit
from evalship.reports.numbers import count
from evalship.suite import Suite
from evalship.viewer.labelling import LabellingPages, suites_page
from evalship.viewer.pages import Page, PageRequest


def audit_page(request: PageRequest) -> Page:
    """The list of suites, an output to grade, or the scores once the user stops."""
    if "suite" not in request.query:
        return suites_page(request, "Audit", _row)
    audit = Audit(request.project.load(request.query["suite"]))
    pages = LabellingPages(request, "Audit", audit.suite, BlindAudit(audit, audit.queue()))
    if shown := pages.answer():
        return shown
    labels = audit.labels()
    scores, unscored = audit.stored_scores(labels)
    return pages.page(
        "audit_scores.html",
        scores=scores,
        unscored=unscored,
        labels=labels,
        unused=audit.unused_reviews(labels),
        is_short=bool(audit.lacking(LABELS_PER_JUDGE)),
        path=audit.path,
        report=report,
    )


def _row(suite: Suite) -> tuple[str, str] | None:
    if not suite.settings.judges:
        return None
    audit = Audit(suite)
    return ", ".join(audit.names), count(len(audit.labels()), "label")
