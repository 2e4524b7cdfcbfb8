"""Reads requests and their answers from a file of logs, and masks them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from evalship.cases import INPUT_NAMES, Case, Columns, Needs, Row, snake_case, source_rows, to_cases
from evalship.cases.conversations import answer_in, as_chat
from evalship.core.errors import UsageError, warn
from evalship.core.jsontext import Json, as_text, encode, parse_json
from evalship.core.messages import is_chat, text_of, tool_call
from evalship.core.request import Chunk
from evalship.production.promotion import masker_of
from evalship.review.queue import Item
from evalship.review.runs import turns_to_review
from evalship.review.sampling import Sampler
from evalship.tracing import WITHHELD, Masker, Text
from evalship.tracing.text import LONGEST

_OUTPUT_NAMES = ("output", "response", "answer", "reply", "completion", "prediction")
_ATTACHED = re.compile("image|audio|video|file|document")
# A log's own `id` or `tags` means something else than a case's, and is often not unique.
_UNUSED = dict.fromkeys(["id", "files", "tags", "critical", "checks"], "")


def read_log(sampler: Sampler, file: str, input: str | None, output: str | None) -> list[Item]:
    """A pool of the file's requests. Only those are masked, since masking is the slow part."""
    masker = masker_of(sampler.suite)
    masked = [_masked(item, masker) for item in sampler.pool(_Log(sampler, file, input, output))]
    kept = [item for item in masked if WITHHELD not in item.asked]
    if len(kept) < len(masked):
        sampler.skipped["that could not be masked"] += len(masked) - len(kept)
    return kept


class _Log:
    def __init__(self, sampler: Sampler, file: str, input: str | None, output: str | None) -> None:
        self._sampler, self._file = sampler, file
        suite, first = sampler.suite, sampler.first_case
        named = {"input": input, "expect": output}
        self._mapping = _UNUSED | {field: column for field, column in named.items() if column}
        first_rows = islice(self._rows(), 1000)
        self._names = [*dict.fromkeys(name for row in first_rows for name in row[0].names)]
        columns = {snake_case(name): name for name in self._names}
        own = snake_case(suite.settings.columns.get("input") or "")
        if not input and own and own in columns:
            self._mapping["input"] = columns[own]
        if not output and (name := next((it for it in _OUTPUT_NAMES if it in columns), None)):
            self._mapping["expect"] = columns[name]
        if "context" not in suite.variable_names and not suite.recorded:
            self._mapping["context"] = ""
        # Other columns, such as a time or a user's name, stay out of the queue and the cases.
        self._kept = set(suite.variable_names) | set(
            first.vars if first and suite.settings.target else ()
        )
        self._kept -= {*suite.prompt.aliases, "context", "expect", suite.recorded}
        self._blanks = suite.prompt.names & self._kept - suite.settings.vars.keys()
        # A prompt such as "Classify: {{ text }}" takes variables, and no input.
        self._takes_input = first.input is not None if first else not self._blanks
        self._takes_input |= not self._blanks or not INPUT_NAMES.isdisjoint(suite.prompt.names)
        self._takes_fields = not (suite.settings.target or suite.prompt.sends_input)
        self._is_unsure = not first and not self._takes_input

    def _rows(self, columns: Columns | None = None) -> Iterator[Row]:
        return source_rows(self._file, Path(), columns or Columns(self._mapping, is_log=True), None)

    def __iter__(self) -> Iterator[Item]:
        sampler, columns = self._sampler, Columns(self._mapping, is_log=True)
        needs, folder = Needs("model", sends_input=True), Path()
        usable = answered = 0
        for row in self._rows(columns):
            sampler.read += 1
            try:
                # Row by row, since the reader would otherwise remember each id.
                item = self._item(next(to_cases([row], folder, needs)))
            except UsageError:
                item = None
            if item is None:
                sampler.skipped["with no input"] += 1
            elif _has_attachments(item.input):  # No rule masks them, and no reviewer sees them.
                sampler.skipped["with attachments"] += 1
            elif len(encode(item)) > 4 * LONGEST:
                sampler.skipped[f"over {4 * LONGEST // 1000} kB"] += 1
            else:
                usable += 1
                answered += bool(item.output or item.tool_calls)
                yield from self._turns(item)
        if error := columns.first_error:
            if not sampler.read:
                raise error
            sampler.read += columns.unreadable
            sampler.skipped[f"that cannot be read, the first at {error.where}"] = columns.unreadable
        if not sampler.read:
            raise UsageError("this file has no requests. A table needs a header.", self._file)
        columns.require_all_seen(self._file)
        listed = "The columns are " + ", ".join(f'"{it[:60]}"' for it in self._names[:30]) + "."
        if sampler.skipped["with no input"] + columns.unreadable == sampler.read:
            message = f"no row has an input. Name its column with --input. {listed}"
            raise UsageError(message, self._file)
        if usable and not answered:
            warn(f"{self._file} gave no answers. If it has them, add --output COLUMN. {listed}")

    def _turns(self, item: Item) -> list[Item]:
        """A prompt is tested on one request, which may hold tools' results, and an app on a run."""
        suite = self._sampler.suite
        if suite.settings.target and not suite.recorded and is_chat(item.input):
            with suppress(ValueError):
                return list(turns_to_review(suite, item))
        return [item]

    def _item(self, case: Case) -> Item | None:
        input = case.input
        vars = {name: case.vars[name] for name in self._kept if name in case.vars}
        if isinstance(input, dict) and self._takes_fields and self._blanks & input.keys():
            input = {name: it for name, it in input.items() if name in self._kept}
            if not self._takes_input:
                vars, input = vars | input, None
        if not self._takes_input:
            missing = self._blanks - vars.keys()
            if len(missing) == 1 and input is not None:
                vars[min(missing)], input = input, None
            elif not self._is_unsure or input in vars.values():
                input = None
        if isinstance(input, str):
            input = _chat_in(input) or input
        input = self._sampler.plain(input)
        if not as_text(input).strip() and (self._takes_input or not any(vars.values())):
            return None
        text, calls = _answer(case.expect)
        return Item("", input, text, dict(sorted(vars.items())), case.context, calls, case.where)


def _chat_in(cell: str) -> Any:
    return as_chat(_data(cell)) if cell[:1] == "[" else None


def _has_attachments(input: Any) -> bool:
    contents = (turn.get("content") for turn in input) if is_chat(input) else ()
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(it, dict) and _ATTACHED.search(str(it.get("type"))) for it in parts)


def _data(value: Any) -> Any:
    with suppress(ValueError, RecursionError):
        return parse_json(value) if isinstance(value, str) and value[:1] in ("{", "[") else value
    return value


def _answer(logged: Any) -> tuple[str, list[Json]]:
    """The text and the tool calls of an answer, which may be logged as the API's whole response."""
    data = _data(logged)
    match data:
        case {"choices": [{"message": dict(turn)}, *_]} | ({"role": "assistant"} as turn):
            data = logged = answer_in(turn)
        case {"candidates": [{"content": {"parts": list(parts)}}, *_]}:  # Gemini's.
            said = [it for it in parts if isinstance(it, dict) and not it.get("thought")]
            typed = [{"type": "text", **it} if "text" in it else it for it in said]
            data = logged = answer_in({"content": typed})
        case {"object": "response", "output": list(items)}:  # OpenAI's Responses API's.
            items = [it for it in items if isinstance(it, dict)]
            said = [it for it in items if it.get("type") == "message"]
            called = [it for it in items if it.get("type") == "function_call"]
            data = logged = called or (text_of(said[-1].get("content")) if said else None)
        case {"error": {"message": str()}, **rest} if rest.keys() <= {"type", "request_id"}:
            data = logged = None
    calls: list[Json] = []
    for call in data if isinstance(data, list) else ():
        match call:
            case {"function": {"name": str(name), "arguments": arguments}}:
                calls.append(tool_call(f"call_{len(calls)}", name, as_text(arguments)))
            case {"name": str(name), "arguments": arguments} if data is logged:
                calls.append(tool_call(f"call_{len(calls)}", name, as_text(arguments)))
    return ("", calls) if calls else (as_text(logged), [])


def _masked(item: Item, masker: Masker) -> Item:
    """Masked as a trace is, so a name that the input gives away is also taken out of the answer."""
    chunks = [{"role": "user", "content": chunk.text} for chunk in item.context]
    parts = (item.input, item.vars, chunks, item.output, item.tool_calls, None, ())
    text = msgspec.json.decode(masker.snapshot(encode(parts)), type=Text)
    context = zip(item.context, text.messages, strict=False)
    return replace(
        item,
        input=text.input,
        vars=text.vars,
        context=tuple(Chunk(turn["content"], it.id and masker.text(it.id)) for it, turn in context),
        output=text.output,
        tool_calls=text.tool_calls,
    )
