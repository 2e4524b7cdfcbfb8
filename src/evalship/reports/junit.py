"""JUnit XML: a test for each case, and one for the verdict unless the cases alone give it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from html import escape

from evalship.reports.example import title_of
from evalship.reports.report import Report, Status
from evalship.reports.text import harmless, line

_ELEMENTS = {"failed": "failure", "error": "error", "excused": "skipped"}


def render(reports: Iterable[Report]) -> Iterator[str]:
    yield '<?xml version="1.0" encoding="UTF-8"?>\n<testsuites name="evalship">\n'
    for report in reports:
        run, suite = report.run, escape(line(report.run.name, 200))
        counts = Counter(entry.status for entry in report.entries())
        has_verdict = report.kind != "run" or not run.complete
        if has_verdict:
            counts[report.status] += 1
        yield (
            f'<testsuite name="{suite}" tests="{counts.total()}" failures="{counts["failed"]}" '
            f'errors="{counts["error"]}" skipped="{counts["excused"]}" time="{run.seconds:.3f}">\n'
        )
        if has_verdict:
            diffs = [str(row) for diff in report.diffs for row in (diff.title, *diff.rows())]
            text = "\n".join([*report.summary(), *diffs])
            yield _test(suite, "verdict", 0, report.status, report.headline.text, text)
        elif lead := "\n".join(report.lead()):
            yield f"<system-out>{escape(harmless(lead))}</system-out>\n"
        for entry in report.entries():
            case = entry.case
            repeat = f" #{case.repeat + 1}" if run.repeats > 1 else ""
            name = line(f"{case.id}{repeat}: {title_of(case)[:200]}", 120)
            seconds = case.latency if entry.seconds is None else entry.seconds
            if entry.status == "passed":
                text = entry.text if entry.hides_failure or entry.kind == "changed" else ""
                yield _test(suite, name, seconds, "passed", "", text)
            else:
                message = line(f"{entry.label}: {case.reason}", 400)
                yield _test(suite, name, seconds, entry.status, message, entry.text)
        yield "</testsuite>\n"
    yield "</testsuites>\n"


def _test(suite: str, name: str, seconds: float, status: Status, message: str, text: str) -> str:
    head = f'<testcase classname="{suite}" name="{escape(name)}" time="{seconds:.3f}"'
    if status == "passed":
        if text and not message:
            return f"{head}><system-out>{escape(harmless(text))}</system-out></testcase>\n"
        return f"{head}/>\n"
    tag = _ELEMENTS[status]
    return (
        f'{head}><{tag} message="{escape(message)}">{escape(harmless(text))}</{tag}></testcase>\n'
    )
