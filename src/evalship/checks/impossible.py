"""Whether a guard rejects every reply that would match a case's `expect`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from evalship.checks.check import Check, passes
from evalship.checks.kinds import KINDS
from evalship.checks.text import normalise
from evalship.checks.values import cell_json
from evalship.core.jsontext import as_text, map_strings
from evalship.core.transcript import Transcript

# What fails one of these fails it inside any longer reply too.
LIMITS = KINDS["forbid"], KINDS["max_words"], KINDS["max_chars"]


def rejecting_guard(checks: Sequence[Check], case: Transcript) -> Check | None:
    """`case` has the case's variables and `expect`, and no reply."""
    plain = [it for it in checks if it.is_pure and not (it.unless or it.reads_conversation)]
    answers = [it for it in plain if it.kind.argument == "expect" and "expect" in it.variables]
    for guard in plain:
        if guard.is_guard and any(_rejects(guard, answer, case) for answer in answers):
            return guard
    return None


def _rejects(guard: Check, answer: Check, case: Transcript) -> bool:
    expect = cell_json(case.expect)
    is_equals = answer.kind is KINDS["equals"]
    is_same_part = all(
        guard.fingerprint.get(key) == answer.fingerprint.get(key) for key in ("at", "extract")
    )
    if isinstance(expect, dict):
        # With `at`, the reply's other fields are free.
        is_bound = is_equals and (is_same_part or not answer.selectors)
    elif is_same_part:
        guard, answer = replace(guard, selectors=()), replace(answer, selectors=())
        if guard.labels:
            replies = (replace(case, text=text) for text in (as_text(expect), *guard.labels))
            return not any(passes(answer, one) and passes(guard, one) for one in replies)
        # What `at` selects is data, which a check on JSON would not parse as it does a reply.
        is_bound = is_equals and not guard.at
    else:
        is_bound = is_equals and not answer.selectors
    holds_it = is_equals or answer.kind is KINDS["contains"]
    if holds_it and guard.kind in LIMITS and not (guard.selectors or isinstance(expect, dict)):
        is_bound = True
    # Some other spelling of the answer may well match a regex.
    if not is_bound or (guard.kind is KINDS["regex"] and not answer.fingerprint.get("exact")):
        return False
    return not any(passes(guard, replace(case, text=text)) for text in _spellings(expect, answer))


def _spellings(expect: Any, answer: Check) -> Iterator[str]:
    """Replies that match `expect`. A list may be the answer, or a choice of answers."""
    cases: list[Callable[[str], str]] = [str]
    if not answer.fingerprint.get("exact"):
        cases += normalise, str.upper, str.title, str.capitalize
    for value in (expect, *(expect if isinstance(expect, list) else ())):
        yield from (as_text(map_strings(value, change)) for change in cases)
