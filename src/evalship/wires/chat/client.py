"""OpenAI's Chat Completions, as spoken by OpenAI and the many compatible servers."""

from typing import Annotated, Any

from msgspec import UNSET, DecodeError, Meta, Struct, UnsetType
from msgspec.json import Decoder, decode

from evalship.core.jsontext import Json, as_text, encode
from evalship.core.messages import tool_call
from evalship.core.outcomes import Outcome
from evalship.core.reply import Completion, Delta, Usage
from evalship.wires.client import (
    WireClient,
    finish_outcome,
    optional_text,
    require_text,
    stated_cost,
)
from evalship.wires.errors import broken_reply, error_from_json
from evalship.wires.sse import Event

FINISHES: dict[str, Outcome] = {
    "stop": "ok",
    "tool_calls": "ok",
    "function_call": "ok",
    "eos": "ok",
    "length": "truncated",
    "model_length": "truncated",
    "content_filter": "filtered",
}
_OTHER_TEXT = ("refusal", "reasoning", "reasoning_content")
_DETAIL_TEXT = {"reasoning.text": "text", "reasoning.summary": "summary"}
# Fields that show a fee beyond the tokens: for a search, for Groq's tools or for an image.
_PAID_FOR = frozenset({"annotations", "executed_tools", "images"})

_TokenCount = Annotated[int, Meta(ge=0, le=2**40)] | None


class _Details(Struct, gc=False):
    cached_tokens: _TokenCount = None
    cache_write_tokens: _TokenCount = None
    reasoning_tokens: _TokenCount = None
    audio_tokens: _TokenCount = None
    image_tokens: _TokenCount = None


class _Usage(Struct, gc=False):
    prompt_tokens: _TokenCount = None
    completion_tokens: _TokenCount = None
    total_tokens: _TokenCount = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    prompt_cache_hit_tokens: _TokenCount = None  # DeepSeek.
    num_sources_used: Any = None  # xAI's searches.
    cost: Any = None  # OpenRouter, as are the next two.
    is_byok: Any = None
    cost_details: Any = None


class _Choice(Struct, gc=False):
    index: int | None = None
    message: Json | None = None
    delta: Json | None = None
    finish_reason: str | UnsetType | None = UNSET
    error: Any = None


class _Groq(Struct, gc=False):
    usage: _Usage | None = None
    error: Any = None


class _ChatBody(Struct, gc=False):
    id: Any = None
    model: Any = None
    service_tier: Any = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    x_groq: _Groq | None = None


_decode = Decoder(_ChatBody, strict=False).decode
_NO_DETAILS = _Details()


def _path(model: str, streams: bool) -> str:
    return "/chat/completions"


def _translate(body: Json, model: str, streams: bool) -> Json:
    body["model"] = model
    if streams:
        body["stream"] = True
    elif "stream" in body:
        del body["stream"]
    return body


def _parse(raw: bytes) -> Completion:
    body = _decode(raw)
    if body.error:
        raise error_from_json(body.error)
    if not body.choices:
        raise ValueError("no choices")
    choice = body.choices[0]
    if choice.error:
        raise error_from_json(choice.error)
    message = choice.message
    if message is None:
        if choice.finish_reason != "content_filter":
            raise ValueError("no message")
        message = {"role": "assistant"}
    if not isinstance(content := message.get("content"), str):
        message["content"] = _text(content) or None
    reason = None if choice.finish_reason is UNSET else choice.finish_reason
    return _completion(message, reason, body, raw, _has_fees(message))


class _ChatReader:
    def __init__(self) -> None:
        self.finished = self.closed = False
        self._text: list[str] = []
        self._other: dict[str, list[str]] = {}
        self._details: list[Json] = []
        self._calls: list[Json] = []
        self._arguments: list[list[str]] = []
        # Each call's place in `_calls`, by the server's index and id. None means the latest.
        self._places: dict[tuple[int | None, str | None], int] = {}
        self._renumbered = False  # The server's indexes for the calls differ from ours.
        self._has_fees = False
        self._sent_null_reason = False  # If so, a real finish reason must follow.
        self._ended_with_usage = False  # The latest chunk had the usage and no choices.
        self._reason = ""
        self._whole = _ChatBody()  # What the chunks have said about the reply as a whole.

    def feed(self, event: Event) -> Delta:
        delta = Delta(raw=event.raw)
        if not event.data:
            return delta
        if event.data.startswith(b"[DONE]"):
            # Snowflake never states a finish reason, not even null. It ends with the usage.
            if not self.finished and (self._sent_null_reason or not self._ended_with_usage):
                raise broken_reply("the stream ended before the model had finished.")
            self.finished = self.closed = True
            return delta
        body = _decode(event.data)
        groq = body.x_groq
        if error := body.error or (groq and groq.error):
            raise error_from_json(error)
        if event.name == b"error":
            raise broken_reply(event.data.decode(errors="replace"))
        whole = self._whole
        whole.id = body.id or whole.id
        whole.model = body.model or whole.model
        whole.service_tier = body.service_tier or whole.service_tier
        # Take the last usage and do not add them up: some servers repeat it in every chunk.
        whole.usage = body.usage or (groq.usage if groq else None) or whole.usage
        if not body.choices:
            self._ended_with_usage = bool(body.usage and (self._text or self._calls))
            return delta
        self._ended_with_usage = False
        for choice in body.choices:
            if choice.error:
                raise error_from_json(choice.error)
            if choice.index:
                continue
            if choice.delta:
                self._add(choice.delta, delta)
            if choice.finish_reason is None:
                self._sent_null_reason = True
            elif choice.finish_reason is not UNSET and choice.finish_reason:
                finish_outcome(choice.finish_reason, FINISHES)
                # A later chunk that only carries usage must not turn "length" into "stop".
                if FINISHES[self._reason or "stop"] == "ok":
                    self._reason = choice.finish_reason
                self.finished = True
        if self._renumbered and delta.tool_calls:
            delta.raw = _with_calls(event.data, delta.tool_calls)
        return delta

    def _add(self, change: Json, delta: Delta) -> None:
        if content := change.get("content"):
            delta.text = content if isinstance(content, str) else _text(content)
            self._text.append(delta.text)
            if len(change) == 1:
                return
        for name in _OTHER_TEXT:
            if isinstance(change.get(name), str):
                self._other.setdefault(name, []).append(change[name])
                if name != "refusal":
                    delta.reasoning = change[name]
        if details := change.get("reasoning_details"):
            self._details += details
            delta.reasoning = delta.reasoning or "".join(map(_detail_text, details))
        self._has_fees = self._has_fees or _has_fees(change)
        if parts := change.get("tool_calls"):
            delta.tool_calls = [self._add_call(part) for part in parts]

    def _add_call(self, part: Json) -> Json:
        function, index, id = part.get("function") or {}, part.get("index"), part.get("id") or None
        place = self._places.get((index, id), self._places.get((index, None)))
        if place is None or self._starts_another(place, index, id, function):
            place = len(self._calls)
            self._calls.append({"id": "", "type": "function", "function": {}})
            self._arguments.append([])
        self._places[index, id] = self._places[index, None] = self._places[None, None] = place
        self._renumbered = self._renumbered or place != index
        call = self._calls[place]
        call.update((k, v) for k, v in part.items() if v and k not in ("index", "function"))
        if function.get("name"):
            call["function"]["name"] = require_text(function["name"])
        if text := as_text(function.get("arguments")):
            self._arguments[place].append(text)
        return {**part, "index": place}

    def _starts_another(self, place: int, index: object, id: object, function: Json) -> bool:
        """Whether a piece is a new call, though its index is that of the call at `place`."""
        call, pieces, name = self._calls[place], self._arguments[place], function.get("name")
        if id and call["id"] and (id != call["id"] or not name):
            # Some servers give a new id to each piece of the arguments.
            return id != call["id"] and bool(name or "arguments" not in function)
        if not name:
            return False
        if (index is None and not id) or name != call["function"].get("name", name):
            return True
        # Others repeat the name in each piece. Then a new call shows as a second JSON object.
        if not (pieces and pieces[-1][-1] == "}" and as_text(function.get("arguments"))[:1] == "{"):
            return False
        try:
            decode("".join(pieces))
        except DecodeError:
            return False
        return True

    def result(self) -> Completion:
        message: Json = {"role": "assistant", "content": "".join(self._text) or None}
        message.update((name, "".join(parts)) for name, parts in self._other.items() if any(parts))
        if self._details:
            message["reasoning_details"] = _joined(self._details)
        for call, pieces in zip(self._calls, self._arguments, strict=True):
            call["function"]["arguments"] = "".join(pieces)
            message.setdefault("tool_calls", []).append(call)
        return _completion(message, self._reason, self._whole, b"", self._has_fees)


def _with_calls(data: bytes, calls: list[Json]) -> bytes:
    """The event with our indexes. With the server's, a gateway caller's SDK would merge calls."""
    chunk = decode(data)
    for choice in chunk["choices"]:
        if not choice.get("index") and choice.get("delta"):
            choice["delta"]["tool_calls"] = calls
    return b"data: %b\n\n" % encode(chunk)


def _detail_text(detail: Json) -> str:
    return require_text(detail.get("text") or detail.get("summary") or "")


def _joined(pieces: list[Json]) -> list[Json]:
    """Join streamed pieces of `reasoning_details`, since a signature covers a whole text."""
    details: list[tuple[Json, list[str]]] = []
    growing: dict[tuple[str, object], tuple[Json, list[str]]] = {}
    for piece in pieces:
        key = piece.get("type", ""), piece.get("index")
        if key[0] not in _DETAIL_TEXT:  # Encrypted reasoning comes whole.
            details.append((piece, []))
            growing.clear()
            continue
        text = _detail_text(piece)
        if key not in growing or (text and growing[key][0].get("signature")):
            growing[key] = dict(piece), []
            details.append(growing[key])
        detail, texts = growing[key]
        detail.update((name, value) for name, value in piece.items() if value)
        texts.append(text)
    return [d | {_DETAIL_TEXT[d["type"]]: "".join(texts)} if texts else d for d, texts in details]


def _has_fees(message: Json) -> bool:
    return not _PAID_FOR.isdisjoint(message) and any(map(message.get, _PAID_FOR))


def _text(content: Any) -> str:
    """Mistral sends a list of parts, its reasoning among them."""
    return "".join(part["text"] for part in content or () if part["type"] == "text")


def _completion(
    message: Json, reason: str | None, body: _ChatBody, raw: bytes, has_fees: bool
) -> Completion:
    # Snowflake leaves the finish reason empty for Claude.
    outcome, counts = finish_outcome("stop" if reason == "" else reason, FINISHES), body.usage
    for call in message.get("tool_calls") or ():
        if call.get("type") != "custom":
            function = call["function"]
            call |= tool_call(call.get("id"), function["name"], function.get("arguments"))
    completion = Completion(
        message,
        "filtered" if message.get("refusal") else outcome,
        reason or "",
        provider_request_id=optional_text(body.id),
        raw=raw,
        served_model=optional_text(body.model),
        tier=optional_text(body.service_tier),
    )
    if counts is not None and (prompt := counts.prompt_tokens or 0) + (counts.total_tokens or 0):
        details = counts.prompt_tokens_details or _NO_DETAILS
        written = counts.completion_tokens_details or _NO_DETAILS
        completion.usage = Usage(
            prompt,
            # Gemini's copy of this API leaves thinking out of completion_tokens.
            max(counts.completion_tokens or 0, (counts.total_tokens or 0) - prompt),
            details.cached_tokens or counts.prompt_cache_hit_tokens or 0,
            details.cache_write_tokens or 0,
            written.reasoning_tokens or 0,
        )
        media = details.audio_tokens or written.audio_tokens or written.image_tokens
        fees = has_fees or media or counts.num_sources_used
        completion.cost_usd = stated_cost(counts.cost, counts.is_byok, counts.cost_details, fees)
    return completion


CLIENT = WireClient(_path, _translate, _parse, _ChatReader)
