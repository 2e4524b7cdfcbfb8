"""Checks a person's verdict on an item, and writes the case and the label that follow from it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from time import time
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from evalship.cases import Case, chunks_as_data
from evalship.checks import cell_json, relabel
from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, as_text
from evalship.core.messages import is_chat
from evalship.core.reasoning import split_reasoning
from evalship.core.request import listed
from evalship.evals.judges.labels import FORMAT, Grade, Label, labels_path, read_labels, save_labels
from evalship.evals.new_cases import NewCases
from evalship.production.promotion import PLACEHOLDER
from evalship.review.queue import VERDICTS, Item, Queue
from evalship.suite.append import append_cases, write_the_rest
from evalship.tracing import CUT

_GRADES: dict[str | None, Grade] = {"ok": "PASS", "wrong": "FAIL"}
_checker = lru_cache(maxsize=1)(NewCases)


class Decision(Struct):
    id: str
    verdict: str | None  # None takes an earlier one back.
    expect: Any = None
    note: str = ""
    loaded: tuple[str, str, str] | None = None  # As in Item, if a sheet gave it.


def decide(queue: Queue, id: str, verdict: str | None, expect: Any = None, note: str = "") -> Item:
    """Give or change a verdict: `decide(queue, item.id, "wrong", "5 days")`.

    If it is refused, with a UsageError, nothing was written.
    """
    [result] = decide_all(queue, [Decision(id, verdict, expect, note)])
    if isinstance(result, UsageError):
        raise result
    return result


def decide_all(queue: Queue, decisions: Sequence[Decision]) -> list[Item | UsageError]:
    """Each item as it now is, or why its verdict was refused, which does not stop the others."""
    results: list[Item | UsageError] = []
    with queue.writing():
        changes: dict[int, tuple[Item, Item]] = {}
        seen = set()
        for at, decision in enumerate(decisions):
            try:
                if not (old := queue.get(decision.id)):
                    raise UsageError(f'the queue has no item "{decision.id[:40]}".')
                if old.id in seen:
                    raise UsageError(f"item {old.id} has two verdicts. Keep one.")
                seen.add(old.id)
                results.append(new := _decided(queue, old, decision))
                if new != old:
                    changes[at] = old, new
            except UsageError as error:
                results.append(error)
        for at, refusal in write_the_rest(
            lambda places: _write(queue, [changes[at] for at in places]), [*changes]
        ):
            results[at] = refusal
    return results


def why_not_ok(queue: Queue, item: Item) -> str:
    """Why this answer cannot be approved as it is. Blank if it can."""
    try:
        _approved(queue, item)
    except UsageError as error:
        return error.message
    return ""


def _decided(queue: Queue, old: Item, decision: Decision) -> Item:
    word, expect = (decision.verdict or "").strip().lower(), decision.expect
    verdict = next((it for it in VERDICTS if it == word), None)
    if word and not verdict:
        raise UsageError(f'"{word[:40]}" is not a verdict. Write ok, wrong or drop.')
    if isinstance(expect, str):
        expect = cell_json(expect.replace("\r\n", "\n").strip() or None)
    if verdict == "ok" and expect is not None and expect != cell_json(old.output.strip()):
        raise UsageError("the verdict is ok, but there is a correction. Write wrong, or remove it.")
    expect = expect if verdict == "wrong" else None
    old = replace(old, note=decision.note.strip(), loaded=decision.loaded or old.loaded)
    if (verdict, expect) == (old.verdict, old.expect):
        return old
    case = None
    if verdict == "ok":
        case = _case(queue, old, _approved(queue, old))
    elif verdict == "wrong":
        case = _case(queue, old, _corrected(queue, old, expect))
    labels = int(verdict in _GRADES and not queue.needs_expect and bool(old.output.strip()))
    return replace(old, verdict=verdict, decided=time(), expect=expect, case=case, labels=labels)


def _approved(queue: Queue, item: Item) -> Any:
    """The `expect` that an approved answer stands for, which that answer must pass."""
    checker = _checker(queue.suite)
    if not item.output.strip() and not item.tool_calls:
        raise UsageError("there is no answer to approve. Correct it, or drop it.")
    if not queue.needs_expect:
        checker.validate(_as_case(item, None))
        return None
    compared = [check for check in queue.suite.checks if "expect" in check.variables]
    problems = []
    for expect in _readings(queue, item):
        try:
            case = _as_case(item, _corrected(queue, item, expect))
        except UsageError as error:
            problems.append(error.message.rstrip("."))
            continue
        if not (failed := checker.failures(case, compared, item.output)):
            return case.expect
        problems.append(f'this answer does not show what "{failed[0].name}" should expect')
    raise UsageError(f"{problems[0]}. Correct the answer, or drop it.")


def _readings(queue: Queue, item: Item) -> Iterator[Any]:
    """What `expect` could be, the likeliest first."""
    text = split_reasoning(item.output)[1].strip()
    for check in queue.suite.checks:
        if "expect" not in check.variables:
            continue
        if "tool_calls" in check.kind.needs and (item.tool_calls or queue.shows_calls(item)):
            yield _expected_calls(item, check.fingerprint)
            return
        if "text" not in check.kind.needs:
            raise UsageError(f'an answer does not show what "{check.name}" expects. Correct it.')
        if check.selectors and not check.at:
            with suppress(Exception):  # The answer lacks what `extract` looks for.
                yield str(check.selectors[0](text))
    yield cell_json(text.removeprefix("```json").strip("`\n") if text[:7] == "```json" else text)


def _expected_calls(item: Item, options: Json) -> list[Json]:
    """The calls that a check reads. No run could repeat a masked argument, so it is left open."""
    expected = []
    for call in (call["function"] for call in item.tool_calls):
        given = cell_json(call["arguments"])
        if isinstance(given, dict) and not options.get("exact"):
            given = {key: it for key, it in given.items() if not PLACEHOLDER.search(as_text(it))}
        if call["name"] in listed(options.get("tools") or call["name"]):
            expected.append({"name": call["name"], "arguments": given})
    return expected


def _corrected(queue: Queue, item: Item, expect: Any) -> Any:
    if mask := PLACEHOLDER.search(text := as_text(expect)):
        raise UsageError(f"the answer holds the mask {mask[0]}, so no reply could match it.")
    if CUT in text:
        raise UsageError("the answer was too long to keep, and was cut.")
    if isinstance(expect, str):
        expect = relabel(queue.suite.checks, expect)
    # A file of cases for free text may have no column for a correction.
    expect = expect if queue.needs_expect else None
    _checker(queue.suite).validate(_as_case(item, expect))
    return expect


def _as_case(item: Item, expect: Any) -> Case:
    return Case(item.id, item.input, expect, item.vars, item.context)


def _case(queue: Queue, item: Item, expect: Any) -> Json:
    suite, target = queue.suite, queue.suite.settings.target
    case: Json = {"id": item.id, "input": item.input, "expect": expect, "vars": item.vars}
    if suite.recorded or not target:  # An app retrieves its own.
        case["context"] = chunks_as_data(item.context)
    if target and target.transcript:
        said = item.input if is_chat(item.input) else [{"role": "user", "content": item.asked}]
        calls = {"tool_calls": item.tool_calls} if item.tool_calls else {}
        case["output"] = [*said, {"role": "assistant", "content": item.output, **calls}]
    elif suite.recorded:
        case["output"] = item.output
    return case


def _write(queue: Queue, changes: list[tuple[Item, Item]]) -> None:
    judged = [(old, new) for old, new in changes if old.verdict != new.verdict]
    labels = [_label(new) for old, new in judged if old.labels or new.labels]
    if path := labels_path(queue.suite) if labels else None:
        # `audit` copies a label to each judge that it scores, and those copies are now out of date.
        ids = {label.id for label in labels}
        stale = (it for it in read_labels(path) if it.source == "review" and it.id in ids)
        labels = [*(replace(label, label=None) for label in stale), *labels]
    edits = [(old, new) for old, new in changes if old.case != new.case]
    gone = [old.case for old, _ in edits if old.case]
    cases = [new.case for _, new in edits if new.case]
    found = append_cases(queue.suite, cases, removing=gone, strict=True) if edits else []
    for _, new in edits:
        new.where = ""
    for new, appended in zip((new for _, new in edits if new.case), found, strict=True):
        new.where = appended.case.where
        if not appended.is_new and appended.case.id != new.id:
            new.case = None  # It is the user's own, so no later verdict may remove it.
    if path:
        save_labels(path, labels)
    for _, new in changes:
        queue.save(new)


def _label(item: Item) -> Label:
    """One for any judge. It has no `expect`, since a correction would give the grade away."""
    return Label(
        format=FORMAT,
        judge="",
        id=item.id,
        label=_GRADES.get(item.verdict) if item.labels else None,
        input=item.input,
        output=item.output,
        vars=item.vars,
        context=item.context,
        tool_calls=item.tool_calls,
        source="review",
    )
