"""JUnit XML: a test for each case, and one for the verdict that the exit code gives."""

from collections import Counter
from collections.abc import Iterable, Iterator
from html import escape

from evalship.reports.findings import Finding, Status
from evalship.reports.text import harmless, input_text, line

_ELEMENTS = {"failed": "failure", "error": "error", "excused": "skipped"}


def junit(findings: Iterable[Finding]) -> Iterator[str]:
    yield '<?xml version="1.0" encoding="UTF-8"?>\n<testsuites name="evalship">\n'
    for finding in findings:
        run, suite = finding.run, escape(line(finding.run.name, 200))
        counts = Counter(entry.status for entry in finding.entries())
        overall = run.gate is not None or not run.complete or bool(finding.table)
        if overall:
            counts[finding.status] += 1
        yield (
            f'<testsuite name="{suite}" tests="{counts.total()}" failures="{counts["failed"]}" '
            f'errors="{counts["error"]}" skipped="{counts["excused"]}" time="{run.seconds:.3f}">\n'
        )
        if overall:
            text = "\n".join(finding.sentences)
            yield _test(suite, "verdict", 0, finding.status, finding.headline, text)
        for entry in finding.entries():
            case = entry.case
            repeat = f" #{case.repeat + 1}" if run.repeats > 1 else ""
            name = line(f"{case.id}{repeat}: {input_text(case.input)[:200]}", 120)
            if entry.status == "passed":
                yield _test(suite, name, case.latency, "passed", "", "")
            else:
                message = line(f"{entry.label}: {case.reason}", 400)
                yield _test(suite, name, case.latency, entry.status, message, entry.text)
        yield "</testsuite>\n"
    yield "</testsuites>\n"


def _test(suite: str, name: str, seconds: float, status: Status, message: str, text: str) -> str:
    head = f'<testcase classname="{suite}" name="{escape(name)}" time="{seconds:.3f}"'
    if status == "passed":
        return f"{head}/>\n"
    tag = _ELEMENTS[status]
    return (
        f'{head}><{tag} message="{escape(message)}">{escape(harmless(text))}</{tag}></testcase>\n'
    )
