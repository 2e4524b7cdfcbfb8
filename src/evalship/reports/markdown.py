"""Markdown for a pull-request comment or a job's summary.

Whatever users or models wrote is inside code, where no link, image, tag or @mention is live.
"""

import re
from collections.abc import Sequence

from evalship.reports.report import Report
from evalship.reports.text import line, more, table

_MARK = "<!-- evalship -->"  # How a workflow finds its own comment again.
_MOST_BYTES = 60_000  # A GitHub comment holds 65,536 characters.
_MOST_CASES = 25
_MOST_BESIDE_CAUSES = 8
_MOST_DIFFS = 3
_SIGNS = {"passed": "✅", "failed": "❌", "error": "⚠️"}


def render(reports: Sequence[Report]) -> str:
    """Suites that did not pass come first. Each lists the cases that fit in its share of bytes."""
    ranked = sorted(reports, key=lambda report: report.status == "passed")
    parts, room = [_MARK], _MOST_BYTES
    for at, report in enumerate(ranked):
        failing = sum(later.status != "passed" for later in ranked[at:]) or len(ranked) - at
        section = _section(report, room // max(failing, 1) // 2)
        room -= len(section.encode()) + 2
        if room < 0:
            parts.append(more(len(ranked) - at, " suites. The log has them all."))
            break
        parts.append(section)
    return "\n\n".join(parts) + "\n"


def _section(report: Report, room: int) -> str:
    name = line(report.run.name, 80).replace("`", "'")
    parts = [f"### {_SIGNS[report.status]} `{name}` {report.headline.text}"]
    if lead := report.lead():
        parts.append(_code([_indented(sentence) for sentence in lead]))
    if report.table:
        rows = [report.table.header, *([*map(str, row)] for row in report.table.rows)]
        parts.append(_code(table(rows, report.table.align, indent="")))
    shown: list[str] = []
    hidden, most = 0, _MOST_BESIDE_CAUSES if report.causes().found else _MOST_CASES
    for entry in report.to_review():
        if not hidden and len(shown) < most and len((text := entry.text).encode()) < room:
            shown.append(text)
            room -= len(shown[-1].encode())
        else:
            hidden += 1
    if hidden:
        shown.append(more(hidden))
    if shown:
        parts.append(_code(shown))
    for diff in report.diffs[:_MOST_DIFFS]:
        parts.append(_code([line(diff.title, 200), *map(str, diff.rows())], "diff"))
    if rest := report.summary()[len(lead) :]:
        parts.append(_code([line(sentence, 400) for sentence in rest[:50]]))
    return "\n\n".join(parts)


def _indented(sentence: str) -> str:
    return " " * (len(sentence) - len(sentence.lstrip(" "))) + line(sentence, 400)


def _code(lines: list[str], language: str = "text") -> str:
    # A shorter run of backticks cannot end the block.
    text = re.sub("`{3,}", "``", "\n".join(lines))
    return f"```{language}\n{text}\n```"
