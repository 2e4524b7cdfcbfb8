"""Reading a judge's reply. Whatever could be read two ways is not read at all."""

import json
import re
from typing import Any, NamedTuple

_HEADING = "verdict|answer|result|judge?ment|decision|grade|conclusion|evaluation|assessment"
_LEAD_IN = rf"(?:(?:final|my|overall) )?(?:{_HEADING}) ?[:–—-]"
_VERDICT = re.compile(rf"(?:{_LEAD_IN} ?)?(pass|fail)[.!]?", re.IGNORECASE | re.ASCII)
_REASON_HEADING = re.compile(r"(?i)^\**reason\**:\**")
_SAYS_NO = re.compile(r"(?i)no[,.]")
_EMPHASIS = str.maketrans("", "", "*_`#")
_CONTRADICTS = {
    True: re.compile(r"(?i)\bfail|(?:not|n['’]t|\bnever|\bno)\W+(?:\w+\W+){0,2}pass(?!age|word)"),
    False: re.compile(r"(?i)\bpass(?:e[sd])?\b"),
}


class Ruling(NamedTuple):
    passed: bool
    reason: str


def read_ruling(reply: str, output: str) -> Ruling | None:
    """None if it is unclear. `output` is the graded text, from which the judge may be quoting."""
    text = reply.strip()
    if text.startswith("```") and text.endswith("\n```") and text.count("```") == 2:
        text = text.partition("\n")[2].removesuffix("```").strip()
    body, _, last = text.rpartition("\n")
    passed = _verdict(last)
    if passed and _in_doubt(body, last, output):
        return None
    if passed is None:
        ruling = _from_json(text, output)
    else:
        ruling = Ruling(passed, _REASON_HEADING.sub("", body).strip())
    # A small model may answer the question with no, and then write PASS.
    return None if ruling and ruling.passed and _SAYS_NO.match(ruling.reason) else ruling


def _plain(line: str) -> str:
    return " ".join(line.translate(_EMPHASIS).split())


def _verdict(line: str) -> bool | None:
    match = _VERDICT.fullmatch(_plain(line))
    return match[1].lower() == "pass" if match else None


def _in_doubt(body: str, last: str, output: str) -> bool:
    """Whether a closing PASS ends a sentence, follows the judge's own FAIL, or is a quotation."""
    lines = [line for line in map(_plain, body.split("\n")) if line]
    if lines and re.search(r"(?i)(?:(?<!\bor )not|n['’]t|\bor|\bnever)$", lines[-1]):
        return True
    graded = set(map(_plain, output.split("\n")))
    for line in lines:
        rules_fail = _verdict(line) is False or re.match(rf"(?i:{_LEAD_IN} ?)?FAIL\b", line)
        if rules_fail and (line not in graded or _plain(last) in graded):
            return True
    if (earlier := _from_json(body, output)) and not earlier.passed and "verdict" not in output:
        return True
    introduced = (
        lines and lines[-1].endswith(":") and not re.fullmatch(f"(?i){_LEAD_IN}", lines[-1])
    )
    return bool(introduced or body.count("```") % 2) and _plain(last) in _plain(output)


def _from_json(text: str, output: str) -> Ruling | None:
    opening = re.search(r"(?m)^[ \t]*\{", text)
    start, end = opening.end() - 1 if opening else text.find("{"), text.rfind("}") + 1
    if not 0 <= start < end:
        return None
    try:  # As pairs, so that a second "verdict" cannot hide the first.
        pairs: list[tuple[str, Any]] = json.loads(text[start:end], object_pairs_hook=list)
    except (ValueError, RecursionError):
        return None
    said = {_verdict(str(value)) for key, value in pairs if key.lower() == "verdict"}
    around = text[:start] + text[end:]
    if said not in ({True}, {False}) or _CONTRADICTS[said == {True}].search(around):
        return None
    if said == {True} and around.strip() and re.search(r"(?i)verdict\W{1,20}pass", output):
        return None
    reasons = (v for k, v in pairs if k.lower() in ("reason", "reasoning", "explanation"))
    # An escape in JSON can spell half a character, which no report could write.
    reason = str(next(reasons, None) or "").encode(errors="replace").decode()
    return Ruling(said == {True}, reason)
