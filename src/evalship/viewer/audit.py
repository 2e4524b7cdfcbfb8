"""The pages of a blind audit. They sample a stored run, and never call a model."""

from shlex import quote
from typing import Any
from urllib.parse import urlencode

from evalship.audit import report
from evalship.audit.session import Audit
from evalship.core.errors import EvalshipError, UsageError
from evalship.evals.judges.labels import Grade
from evalship.reports.report import Sentence
from evalship.viewer.pages import Page, PageRequest, page

_GRADES: dict[str, Grade] = {"PASS": "PASS", "FAIL": "FAIL"}


def audit_page(request: PageRequest) -> Page:
    """The list of suites, the next output to grade, or the scores once the user stops."""
    if "suite" not in request.query:
        return _suites_page(request)
    audit, here = _open(request)
    queue, labels = audit.queue(), audit.labels()
    last = request.query.get("last")
    shared: dict[str, Any] = {
        "name": audit.suite.name,
        "path": audit.path,
        "here": here,
        "last": last,
    }
    if "stop" in request.query or here["skip"] >= len(queue):
        scores, outdated = audit.stored_scores(labels)
        return page(
            "audit_scores.html",
            scores=scores,
            outdated=outdated,
            labels=labels,
            left=len(queue),
            suite_argument=quote(str(audit.suite.path)),
            report=report,
            **shared,
        )
    label = queue[here["skip"]]
    question, evidence = audit.question(label)
    return page(
        "audit_grade.html",
        label=label,
        question=question,
        evidence=evidence,
        done=len(labels) + here["skip"],
        total=len(labels) + len(queue),
        **shared,
    )


def save_grade(request: PageRequest) -> Page:
    """Save a grade or undo one, and redirect to the next output."""
    audit, here = _open(request)
    undo = request.form.get("undo")
    key, grade = undo or request.form.get("key"), _GRADES.get(request.form.get("grade", ""))
    label = next((one for one in audit.labels() + audit.queue() if one.key == key), None)
    if label is None or not (grade or undo):
        raise UsageError("Nothing was saved: that output is no longer in the sample.")
    audit.save(label, None if undo else grade)
    last = audit.last_graded()
    here["last"] = last.key if last else ""
    return Page(status=303, location=f"/audit?{urlencode(here)}")


def _open(request: PageRequest) -> tuple[Audit, dict[str, Any]]:
    """The audit that the address names, and the query that leads back to this place in it."""
    name, skip = request.query.get("suite", ""), request.query.get("skip", "")[:6]
    here = {"suite": name, "skip": int(skip) if skip.isdecimal() else 0}
    return Audit(request.project.load(name)), here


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
