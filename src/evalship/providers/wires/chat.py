"""OpenAI's Chat Completions, as OpenAI and the many servers that copy it speak it."""

from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.json import Decoder

from evalship.core.jsontext import as_text
from evalship.core.outcomes import Outcome
from evalship.core.reply import Completion, Delta, Usage
from evalship.core.request import Json
from evalship.providers.failures import broken, reported
from evalship.providers.sse import Event
from evalship.providers.wires import meaning
from evalship.providers.wires.chatjson import UNLISTED, label, string, tool_call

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

Tokens = Annotated[int, Meta(ge=0, le=2**40)] | None


class _Details(Struct, gc=False):
    cached_tokens: Tokens = None
    cache_write_tokens: Tokens = None
    reasoning_tokens: Tokens = None
    audio_tokens: Tokens = None


class _Usage(Struct, gc=False):
    prompt_tokens: Tokens = None
    completion_tokens: Tokens = None
    total_tokens: Tokens = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    prompt_cache_hit_tokens: Tokens = None  # DeepSeek.
    cost: Any = None  # OpenRouter.


class _Choice(Struct, gc=False):
    index: int | None = None
    message: Json | None = None
    delta: Json | None = None
    finish_reason: str | None = None
    error: Any = None


class _Groq(Struct, gc=False):
    usage: _Usage | None = None
    error: Any = None


class _Body(Struct, gc=False):
    id: Any = None
    model: Any = None
    service_tier: Any = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    x_groq: _Groq | None = None


_decode = Decoder(_Body, strict=False).decode
_NO_DETAILS = _Details()


def path(model: str, streams: bool) -> str:
    return "/chat/completions"


def translate(body: Json, model: str, streams: bool) -> Json:
    body["model"] = model
    if streams:
        body["stream"] = True
    elif "stream" in body:
        del body["stream"]
    return body


def parse(raw: bytes) -> Completion:
    body = _decode(raw)
    if body.error:
        raise reported(body.error)
    if not body.choices:
        raise ValueError("no choices")
    choice = body.choices[0]
    if choice.error:
        raise reported(choice.error)
    message = choice.message
    if message is None:
        if choice.finish_reason != "content_filter":
            raise ValueError("no message")
        message = {"role": "assistant"}
    if not isinstance(content := message.get("content"), str):
        message["content"] = _text(content) or None
    return _completion(message, choice.finish_reason, body, raw)


class Stream:
    def __init__(self) -> None:
        self.finished = self.closed = False
        self._text: list[str] = []
        self._other: dict[str, list[str]] = {}
        self._calls: dict[int, Json] = {}
        self._arguments: dict[int, list[str]] = {}
        self._reason: str | None = None
        self._whole = _Body()  # What the chunks have said about the reply as a whole.

    def feed(self, event: Event) -> Delta:
        delta = Delta(raw=event.raw)
        if not event.data:
            return delta
        if event.data.startswith(b"[DONE]"):
            if not self.finished:
                raise broken("the stream ended before the model had finished.")
            self.closed = True
            return delta
        body = _decode(event.data)
        groq = body.x_groq
        if error := body.error or (groq and groq.error):
            raise reported(error)
        if event.name == b"error":
            raise broken(event.data.decode(errors="replace"))
        whole = self._whole
        whole.id = body.id or whole.id
        whole.model = body.model or whole.model
        whole.service_tier = body.service_tier or whole.service_tier
        # The last, never the sum: some servers repeat it in every chunk.
        whole.usage = body.usage or (groq.usage if groq else None) or whole.usage
        for choice in body.choices or ():
            if choice.error:
                raise reported(choice.error)
            if choice.index:
                continue
            if choice.delta:
                self._add(choice.delta, delta)
            if choice.finish_reason:
                meaning(choice.finish_reason, FINISHES)
                # A later chunk that only carries usage must not turn "length" into "stop".
                if FINISHES[self._reason or "stop"] == "ok":
                    self._reason = choice.finish_reason
                self.finished = True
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
        if parts := change.get("tool_calls"):
            delta.tool_calls = [self._add_call(part) for part in parts]

    def _add_call(self, part: Json) -> Json:
        index = part.get("index")
        if not isinstance(index, int):  # Then a new id, or a name without one, starts a call.
            last = max(self._calls, default=-1)
            if last >= 0 and part.get("id"):
                starts = part["id"] != self._calls[last]["id"]
            else:
                starts = last < 0 or bool((part.get("function") or {}).get("name"))
            index = last + starts
        call = self._calls.setdefault(index, {"id": "", "type": "function", "function": {}})
        function = part.get("function") or {}
        call.update((k, v) for k, v in part.items() if v and k not in ("index", "function"))
        if function.get("name"):
            call["function"]["name"] = string(function["name"])
        self._arguments.setdefault(index, []).append(as_text(function.get("arguments")))
        return {**part, "index": index}

    def result(self) -> Completion:
        message: Json = {"role": "assistant", "content": "".join(self._text) or None}
        message.update((name, "".join(parts)) for name, parts in self._other.items() if any(parts))
        for index, call in sorted(self._calls.items()):
            call["function"]["arguments"] = "".join(self._arguments[index])
            message.setdefault("tool_calls", []).append(call)
        return _completion(message, self._reason, self._whole, b"")


def _text(content: Any) -> str:
    """Mistral sends a list of parts, its reasoning among them."""
    return "".join(part["text"] for part in content or () if part["type"] == "text")


def _completion(message: Json, reason: str | None, body: _Body, raw: bytes) -> Completion:
    outcome, counts = meaning(reason, FINISHES), body.usage
    for call in message.get("tool_calls") or ():
        if call.get("type") != "custom":
            function = call["function"]
            call |= tool_call(call.get("id"), function["name"], function.get("arguments"))
    completion = Completion(
        message,
        "filtered" if message.get("refusal") else outcome,
        reason or "",
        provider_request_id=label(body.id),
        raw=raw,
        served_model=label(body.model),
        tier=label(body.service_tier),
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
        if isinstance(counts.cost, (int, float)) and counts.cost >= 0:
            completion.cost_usd = float(counts.cost)
        elif details.audio_tokens or written.audio_tokens:
            completion.cost_usd = UNLISTED
    return completion
