"""Checks that compare a reply with the chunks that were retrieved for it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from evalship.checks.phrases import find_phrase
from evalship.checks.text import fold, unemphasised, unify_characters
from evalship.checks.values import Reason, Test, as_texts, join_first, preview
from evalship.core.jsontext import as_text, parse_json
from evalship.core.transcript import Transcript

_CODE = re.compile(r"(?s)```(?!json).*?```|(?<!`)`[^`\n]+`")
_BRACKETS = re.compile(r"[\[【]([^\[\]【】]{1,400})[\]】](\()?")
# The lines after a dagger, as in 【1†L1-L3】, are a place inside the chunk.
_AROUND_MARK = (
    r"(?i)^(?:(?:sources?|chunks?|doc(?:ument)?s?|passages?|cit(?:e|ation)|ref|id)[ :]+)?[#^]?|†.*"
)
_POSITIONS = re.compile(r"(\d{1,9})(?: ?- ?(\d{1,9}))?")
_ASIDES = frozenset(("sic", "x"))  # An editor's mark and a ticked box.

_QUOTED = r"""(?mx)
    (?<![0-9A-Za-z]) "([^"]+)"    # Not the inches in 5".
    | “([^“”]+)” | „([^„“”]+)[“”] | «([^«»]+)» | 「([^「」]+)」 | 『([^『』]+)』
    | (?<![\w'’]) ['‘] ( [^\W\d] (?: [^'‘’\n] | (?<=\w)['’](?=\w) )*+ ) ['’] (?!\w)
    | ^ [ ]{0,3} > (.+)
"""
_OMISSION = re.compile(r"\[(?!(?:no|not|never)\])[^\[\]]{0,40}\]|【[^【】]{0,40}】|\.\.\.")
_CHANGED_INITIAL = re.compile(r"\[([^\W\d])\](?=\w)")  # As in "[r]efunds take five days".


def citations(value: Any, transcript: Transcript) -> str | None:
    count = len(transcript.context)
    ids = {fold(chunk.id) for chunk in transcript.context if chunk.id}

    def exists(mark: str) -> bool:
        if fold(mark) in ids:
            return True
        span = _POSITIONS.fullmatch(mark)
        return span is not None and 1 <= int(span[1]) <= int(span[2] or span[1]) <= count

    if value is transcript.text or (isinstance(value, str) and _BRACKETS.search(value)):
        cited = list(_cited(value, ids))
    else:  # `at` selected the citations themselves.
        items = value if isinstance(value, list) else [value]
        cited = [
            unify_characters(as_text(item)).strip("[]【】 ") for item in items if item is not None
        ]
    if not cited:
        return "cites no chunk"
    invented = [f"[{mark[:40]}]" for mark in dict.fromkeys(cited) if not exists(mark)]
    if invented:
        return (
            f"cites {join_first(invented)}, not in the context of {count} chunk{'s' * (count != 1)}"
        )
    return None


def _cited(text: str, ids: set[str]) -> Iterator[str]:
    """The citations in a text: whatever in square brackets looks like a chunk's number or id."""
    ids_have_spaces = any(" " in name for name in ids)
    for inside, is_link in _BRACKETS.findall(unify_characters(_CODE.sub(" ", text))):
        for part in [inside] if fold(inside) in ids else re.split("[,;、]| and ", inside):
            part = part.strip().strip("\"'")
            mark = part if fold(part) in ids else re.sub(_AROUND_MARK, "", part)
            if fold(mark) in ids or _POSITIONS.fullmatch(mark):
                yield mark
            elif is_link or mark.lower() in _ASIDES or (" " in mark and not ids_have_spaces):
                continue
            elif any(map(str.isalnum if ids else str.isdigit, mark)):
                yield mark


def quotes(value: Any, transcript: Transcript) -> str | None:
    passages: list[str] = []
    is_selected = value is not transcript.text
    if not is_selected and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            value = parse_json(value)
    for text in _strings(value):
        quoted = ["".join(groups) for groups in re.findall(_QUOTED, text)]
        # What `at` selects is a passage itself, if it holds no quotation.
        passages += quoted or ([text] if is_selected else [])
    chunks = [fold(unemphasised(chunk.text)) for chunk in transcript.context] if passages else []
    invented = [
        preview(passage.strip())
        for passage in dict.fromkeys(passages)
        if passage.strip() and not any(_is_from(chunk, passage) for chunk in chunks)
    ]
    return f"quotes {join_first(invented, most=2)}, not in the context" if invented else None


def _strings(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, list | dict):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _strings(item)


def _is_from(chunk: str, passage: str) -> bool:
    """Whether the pieces between a passage's omissions are in the chunk, in order."""
    position = 0
    for piece in _OMISSION.split(_CHANGED_INITIAL.sub(r"\1", fold(unemphasised(passage)))):
        piece = piece.strip(" .,;:!?\"'。")  # Punctuation moves inside the quotation marks.
        position = find_phrase(chunk, piece, position) if piece else position
        if position < 0:
            return False
        position += len(piece)
    return True


def retrieved(argument: Any, top: int | None = None) -> Test:
    wanted = [name.strip() for name in as_texts(argument, names=True)]

    def test(_: Any, transcript: Transcript) -> str | None:
        ids = [chunk.id for chunk in transcript.context[:top] if chunk.id is not None]
        absent = [preview(name) for name in wanted if name not in ids]
        if not absent:
            return None
        got = join_first([preview(name) for name in ids], most=5) or "no chunk with an id"
        among = f" in the top {top}" if top else ""
        steps = (step.id for step in reversed(transcript.linked) if step.kind == "retrieval")
        return Reason(f"did not retrieve {join_first(absent)}{among}; got {got}", next(steps, None))

    return test
