"""The blind audit. It samples a stored run, and never calls a model."""

from shlex import quote
from typing import Any
from urllib.parse import urlencode

from evalship.audit import report as words
from evalship.audit.session import Audit
from evalship.core.errors import EvalshipError, UsageError
from evalship.evals.judges.labels import Grade, Label
from evalship.viewer.pages import Answer, PageRequest, page

_GRADES: dict[str, Grade] = {"PASS": "PASS", "FAIL": "FAIL"}


def show(visit: PageRequest) -> Answer:
    if "suite" not in visit.query:
        return _suites(visit)
    audit, here = _open(visit)
    queue, labels = _queue(audit), audit.labels()
    values: dict[str, Any] = {"name": audit.suite.name, "path": audit.path, "here": here}
    values["last"] = visit.query.get("last")
    if "stop" in visit.query or here["skip"] >= len(queue):
        return _scores(audit, labels, left=len(queue), **values)
    label = queue[here["skip"]]
    question, evidence = audit.question(label)
    values |= {"done": len(labels) + here["skip"], "total": len(labels) + len(queue)}
    return page("audit_grade.html", label=label, question=question, evidence=evidence, **values)


def grade(visit: PageRequest) -> Answer:
    audit, here = _open(visit)
    undo = visit.form.get("undo")
    key, given = undo or visit.form.get("key"), _GRADES.get(visit.form.get("grade", ""))
    label = next((one for one in audit.labels() + _queue(audit) if one.key == key), None)
    if label is None or not (given or undo):
        raise UsageError("Nothing was saved: that output is no longer in the sample.")
    audit.save(label, None if undo else given)
    # Undo steps back through the grades, which the file keeps in the order given.
    here["last"] = next((one.key for one in reversed(audit.labels()) if one.drawn), "")
    return Answer(status=303, location=f"/audit?{urlencode(here)}")


def _open(visit: PageRequest) -> tuple[Audit, dict[str, Any]]:
    name, skip = visit.query.get("suite", ""), visit.query.get("skip", "")[:6]
    here = {"suite": name, "skip": int(skip) if skip.isdecimal() else 0}
    return Audit(visit.project.load(name)), here


def _queue(audit: Audit) -> list[Label]:
    run = audit.last_run()
    return audit.sample(run) if run else []


def _scores(audit: Audit, labels: list[Label], **values: Any) -> Answer:
    outdated = {label.judge for label in audit.stale(labels)}
    scores = audit.agreements([label for label in labels if label.judge not in outdated])
    values |= {"outdated": outdated, "quoted": quote(str(audit.suite.path)), "words": words}
    return page("audit_scores.html", scores=scores, labels=labels, **values)


def _suites(visit: PageRequest) -> Answer:
    audits, errors = {}, []
    for name in visit.project.suites():
        try:
            suite = visit.project.load(name)
            if suite.settings.judges:
                audit = Audit(suite)
                audits[name] = audit.names, len(audit.labels())
        except EvalshipError as error:
            errors.append(str(error))
    return page("audit_suites.html", audits=audits, errors=errors)
