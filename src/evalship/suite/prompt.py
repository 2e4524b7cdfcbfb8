"""A suite's prompt, and the messages that it makes of an input."""

from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from evalship.cases import Attachment
from evalship.core.documents import read_document
from evalship.core.errors import UsageError, unknown
from evalship.core.files import read_text, reading
from evalship.core.jsontext import Json, as_text
from evalship.core.messages import is_chat, text_of
from evalship.core.request import Chunk
from evalship.core.template import Template

INSTRUCTIONS = ("system", "developer")
ROLES = (*INSTRUCTIONS, "user", "assistant")


class Context(list[Chunk]):
    """The value of `{{ context }}`. It prints as numbered chunks, and a template can loop on it."""

    def __str__(self) -> str:
        return "\n\n".join(
            f"[{number}] {f'({chunk.id}) ' if chunk.id else ''}{chunk.text}"
            for number, chunk in enumerate(self, 1)
        )


class Prompt:
    """The templates of a suite's `prompt`. `names` are the variables that they read."""

    def __init__(
        self, spec: Any, folder: Path, where: Callable[..., str], aliases: Iterable[str] = ()
    ) -> None:
        """`aliases` are the input's column names, such as `question`, for use in production."""
        self.turns = _read_turns(spec, folder, where)
        self.names = frozenset[str]().union(*(template.names for _, template in self.turns))
        self.is_plain = all(template.is_plain for _, template in self.turns)
        self.aliases = self.names.intersection(aliases)
        self.instructs = any(role in INSTRUCTIONS for role, _ in self.turns)
        self._user = _turn_for_input(self.turns)
        self.places_input = self._user is not None
        self.sends_input = not self.places_input or "input" in self.names or bool(self.aliases)

    def render(self, input: Any, variables: Json, files: Sequence[Attachment] = ()) -> list[Json]:
        """The messages for an input. This adds the input to `variables`, so pass a copy."""
        before: list[Json] = []
        after: list[Json] = []
        last: Json = {"role": "user"}
        parts = [_part(file) for file in files] if files else []
        if is_chat(input):
            before, last, after = self._split(input)
            if self.names or self.places_input:
                before = [_without_thinking(turn) if len(turn) > 2 else turn for turn in before]
            content = last.get("content")
            if self._user is not None and isinstance(content, list):
                parts += [part for part in content if not text_of([part])]
            input = text_of(content)
        if input is not None and not (isinstance(input, dict) and "input" in input):
            variables["input"] = input
            for name in self.aliases:
                variables.setdefault(name, input)
        messages: list[Json] = [
            {"role": role, "content": text.render(variables)} for role, text in self.turns
        ]
        at = self._user
        if at is None:
            if input is None and not parts and not self.turns:
                raise UsageError('there is no "input" to send. Add one, or a "prompt".')
            if input is None and not parts:
                return messages
            at = len(messages)
            messages.append({"content": as_text(input), **last})
        if parts:
            messages[at]["content"] = [*_as_parts(messages[at]["content"]), *parts]
        if before or after:
            leading = list(takewhile(lambda turn: turn["role"] in INSTRUCTIONS, before))
            messages[at : at + 1] = [*before[len(leading) :], messages[at], *after]
            messages[:0] = leading
        return messages

    def _split(self, chat: list[Json]) -> tuple[list[Json], Json, list[Json]]:
        """The turns before the user's last, that turn, and any tool calls and results after it."""
        at = len(chat) - 1
        if chat[at]["role"] != "user":
            at = max((at for at, turn in enumerate(chat) if turn["role"] == "user"), default=at)
        before, after = chat[:at], chat[at + 1 :]
        if self.instructs:  # A caller must not add to the ones that were tested.
            before = [turn for turn in before if turn["role"] not in INSTRUCTIONS]
            after = [turn for turn in after if turn["role"] not in INSTRUCTIONS]
            if chat[at]["role"] in INSTRUCTIONS:
                return before, {**chat[at], "role": "user"}, after
        return before, chat[at], after


def _without_thinking(turn: Json) -> Json:
    """An earlier turn without Claude's thinking, in Anthropic's field or in OpenRouter's.

    Claude signs its thinking together with all that came before it. The templates were filled in
    differently for that turn, so Claude would refuse it.
    """
    turn = {key: value for key, value in turn.items() if key != "thinking_blocks"}
    match turn.get("reasoning_details"):
        case [{"format": str(format)}, *_] if format.startswith("anthropic"):
            del turn["reasoning_details"]
            turn.pop("reasoning", None)
    return turn


def _turn_for_input(turns: list[tuple[str, Template]]) -> int | None:
    """The template that replaces the user's last message. If None, the input is sent after them."""
    users = {at: text.names for at, (role, text) in enumerate(turns) if role == "user"}
    if reading_input := [at for at, names in users.items() if "input" in names]:
        return reading_input[-1]
    last = len(turns) - 1
    if last in users and any(text.names for _, text in turns):
        return last
    return max((at for at, names in users.items() if names), default=None)


def _read_turns(spec: Any, folder: Path, where: Callable[..., str]) -> list[tuple[str, Template]]:
    if spec is None:
        return []
    if isinstance(spec, dict) and str(spec.get("file")).lower().endswith((".yaml", ".yml")):
        document = read_document(folder / spec["file"])
        if isinstance(document.data, list):
            spec, where = document.data, document.where
    turns = []
    for at, item in enumerate(spec if isinstance(spec, list) else [spec]):
        place = where(at)
        try:
            turns += [(role, _template(text, folder)) for role, text in _roles(item)]
        except UsageError as error:
            raise error.at(place) from None
    return turns


def _roles(item: Any) -> list[tuple[str, Any]]:
    if not isinstance(item, dict) or "file" in item:
        return [("user", item)]
    if item.keys() == {"role", "content"}:
        item = {str(item["role"]): item["content"]}
    for role in item:
        if str(role).lower() not in ROLES:
            raise UsageError(unknown("role", role, ROLES))
    return [(role.lower(), text) for role, text in item.items()]


def _template(text: Any, folder: Path) -> Template:
    if isinstance(text, dict) and text.keys() == {"file"}:
        return Template(read_text(folder / str(text["file"])))
    if text is None or isinstance(text, dict | list):
        raise UsageError(
            "a message is text or {file: PATH}. Put quotes around text that has {{ }}."
        )
    return Template(as_text(text))


def _as_parts(content: Any) -> list[Json]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _part(file: Attachment) -> Json:
    path = Path(file.path)
    with reading(path):
        url = f"data:{file.media_type};base64,{b64encode(path.read_bytes()).decode()}"
    if file.media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"filename": path.name, "file_data": url}}
