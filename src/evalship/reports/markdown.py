"""Markdown for a pull-request comment or a job's summary.

Whatever users or models wrote is inside code, where no link, image, tag or @mention is live.
"""

import re
from collections.abc import Sequence

from evalship.reports.findings import Finding
from evalship.reports.text import line

MARK = "<!-- evalship -->"  # How a workflow finds its own comment again.
MOST_BYTES = 60_000  # A GitHub comment holds 65,536 characters.
_MOST_CASES = 25
_SIGNS = {"passed": "✅", "failed": "❌", "error": "⚠️", "excused": ""}


def markdown(findings: Sequence[Finding]) -> str:
    """Suites that did not pass come first, and share the room."""
    ranked = sorted(findings, key=lambda finding: finding.status == "passed")
    parts, room = [MARK], MOST_BYTES
    for at, finding in enumerate(ranked):
        failing = sum(later.status != "passed" for later in ranked[at:]) or len(ranked) - at
        section = _section(finding, room // max(failing, 1) // 2)
        room -= len(section.encode()) + 2
        if room < 0:
            parts.append(f"… and {len(ranked) - at:,} more suites. The log has them all.")
            break
        parts.append(section)
    return "\n\n".join(parts) + "\n"


def _section(finding: Finding, room: int) -> str:
    name = line(finding.run.name, 80).replace("`", "'")
    parts = [f"### {_SIGNS[finding.status]} `{name}` {finding.headline}"]
    if finding.table:
        parts.append(_code(finding.table))
    shown: list[str] = []
    more = 0
    for entry in finding.to_review():
        if not more and len(shown) < _MOST_CASES and len(entry.text.encode()) < room:
            shown.append(entry.text)
            room -= len(shown[-1].encode())
        else:
            more += 1
    if more:
        shown.append(f"… and {more:,} more")
    if shown:
        parts.append(_code(shown))
    parts.append(_code([line(sentence, 400) for sentence in finding.sentences[:50]]))
    return "\n\n".join(parts)


def _code(lines: list[str]) -> str:
    # A shorter run of backticks cannot end the block.
    text = re.sub("`{3,}", "``", "\n".join(lines))
    return f"```text\n{text}\n```"
