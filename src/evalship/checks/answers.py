"""Checks that compare a reply with the right answer, or with the shape that it should have."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import hypot
from typing import Any

from evalship.checks.text import composed, normalise, unemphasised
from evalship.checks.values import (
    Excerpt,
    Test,
    as_texts,
    cell_json,
    differences,
    join_first,
    preview,
    reply_json,
    summarise,
)
from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text, is_blank, parse_json
from evalship.core.patterns import LIMIT, compile_pattern
from evalship.core.transcript import Transcript

Embed = Callable[[list[str]], Sequence[Sequence[float]]]

SIMILAR_ENOUGH = 0.75  # Passes nine paraphrases in ten, and almost no unrelated text.


def equals(argument: Any, exact: bool = False) -> Test:
    prepare: Callable[[str], str] = str if exact else normalise
    answer = cell_json(argument)
    if isinstance(answer, list | dict):
        return _equals_json(answer, argument, prepare)
    if is_blank(answer):
        raise UsageError("is blank. Fill it in.")

    def test(value: Any, _: Transcript) -> str | None:
        if _same(answer, value, prepare):
            return None
        return f"expected {preview(answer)}, got {preview(value)}"

    return test


def equals_field(argument: Any, exact: bool = False) -> Test:
    """`equals` for a field of a JSON `expect`, where null, blank text and lists are plain data."""
    prepare: Callable[[str], str] = str if exact else normalise
    return lambda value, _: summarise(differences(argument, value, prepare=prepare))


def _equals_json(answer: Any, written: Any, prepare: Callable[[str], str]) -> Test:
    """`answer` is `written`, parsed. A flat list may also be a choice of right answers."""
    is_choice = isinstance(answer, list) and not any(isinstance(x, list | dict) for x in answer)
    if is_choice and isinstance(written, str):
        # A cell such as [1, 2, 3] is the answer itself, and 2 is not that answer.
        is_choice = prepare is normalise and all(isinstance(item, str) for item in answer)

    def test(value: Any, _: Transcript) -> str | None:
        got = value
        if isinstance(value, str):
            with suppress(ValueError):
                got = parse_json(value)
        # Two pieces of JSON are compared as data, where the letter case of a key matters.
        if isinstance(got, str) and isinstance(written, str) and _same(written, got, prepare):
            return None
        if is_choice and answer and not isinstance(got, list | dict):
            choices = [choice for choice in answer if as_text(choice).strip()]
            if any(_same(choice, value, prepare) for choice in choices):
                return None
            expected = join_first(list(map(preview, answer)), between=" or ")
            return f"expected {expected}, got {preview(value)}"
        return summarise(differences(answer, reply_json(got), prepare=prepare))

    return test


def _same(answer: Any, value: Any, prepare: Callable[[str], str]) -> bool:
    if isinstance(answer, str) and isinstance(value, str):
        if isinstance(value, Excerpt) and prepare is normalise:
            # `extract` took the marks off the reply, even those of a name such as __init__.
            answer = unemphasised(answer)
        return answer == value or prepare(answer) == prepare(value)
    left, right = prepare(as_text(answer)), prepare(as_text(value))
    if left == right:
        return True
    # One side is a number or other data, so 12.5 equals 12.50. As two texts, they would differ.
    try:
        return not any(differences(parse_json(left), parse_json(right)))
    except ValueError:
        return False


def similar(argument: Any, embed: Embed, threshold: float = SIMILAR_ENOUGH) -> Test:
    answers = as_texts(argument)

    def test(value: Any, _: Transcript) -> str | None:
        if not as_text(value).strip():
            return "the text is blank"
        got, *wanted = embed([as_text(value), *answers])
        score = max(_cosine(got, vector) for vector in wanted)
        if round(score, 5) >= threshold:
            return None
        return f"similarity to {preview(answers[0])} is {score:.2f}, needs {threshold:g}"

    return test


def _cosine(left: Sequence[float], right: Sequence[float]) -> float:
    lengths = hypot(*left) * hypot(*right)
    return float(sum(a * b for a, b in zip(left, right, strict=True))) / lengths if lengths else 0.0


def one_of(argument: Any, exact: bool = False) -> Test:
    labels = as_texts(argument)
    allowed = set(labels if exact else map(normalise, labels))
    choices = join_first([preview(label, 30) for label in labels], most=6)

    def test(value: Any, _: Transcript) -> str | None:
        text = as_text(value)
        if (text if exact else normalise(text)) in allowed:
            return None
        return f"{preview(value)} is not one of {choices}"

    return test


def regex(argument: Any) -> Test:
    if isinstance(argument, list | dict) or not as_text(argument):
        raise UsageError(f"is {preview(argument)}. Give one regular expression, in single quotes.")
    source = composed("NFC", as_text(argument))
    pattern = compile_pattern(source)

    def test(value: Any, _: Transcript) -> str | None:
        if pattern.search(composed("NFC", as_text(value)), **LIMIT):
            return None
        return f"does not match /{source}/"

    return test


def is_json(value: Any, _: Transcript) -> None:
    reply_json(value)


def fields(argument: Any) -> Test:
    names = [name.strip() for name in as_texts(argument, names=True)]

    def test(value: Any, _: Transcript) -> str | None:
        data = reply_json(value)
        if not isinstance(data, dict):
            return f"{preview(data)} is not a JSON object"
        absent = [preview(name) for name in names if not _has(data, name)]
        return f"has no field {join_first(absent, most=6)}" if absent else None

    return test


def _has(data: Any, name: str) -> bool:
    if not isinstance(data, dict):
        return False
    head, _, rest = name.partition(".")
    return name in data or _has(data.get(head), rest)


def schema(argument: Any) -> Test:
    from evalship.checks.jsonschemas import schema_errors, validator_for

    validator = validator_for(argument)

    def test(value: Any, transcript: Transcript) -> str | None:
        is_text = value is transcript.text or isinstance(value, Excerpt)
        return schema_errors(validator, reply_json(value) if is_text else value)

    return test
