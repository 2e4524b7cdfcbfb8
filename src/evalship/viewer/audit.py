"""The pages of a blind audit. They sample a stored run, and never call a model."""

from evalship.audit import report
from evalship.audit.blind import BlindAudit
from evalship.audit.session import LABELS_PER_JUDGE, Audit
from evalship.core.errors import EvalshipError
from evalship.reports.report import Sentence
from evalship.viewer.labelling import LabellingPages
from evalship.viewer.pages import Page, PageRequest, page


def audit_page(request: PageRequest) -> Page:
    """The list of suites, an output to grade, or the scores once the user stops."""
    if "suite" not in request.query:
        return _suites_page(request)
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


def _suites_page(request: PageRequest) -> Page:
    audits, errors = {}, []
    for name in request.project.suites():
        try:
            suite = request.project.load(name)
            if suite.settings.judges:
                audit = Audit(suite)
                audits[name] = audit.names, len(audit.labels())
        except EvalshipError as error:
            errors.append(Sentence(str(error)))
    return page("audit_suites.html", audits=audits, errors=errors)
