"""Calling Anthropic's Messages API."""

from typing import Any

from msgspec.json import decode

from evalship.core.errors import CallFailed
from evalship.core.jsontext import Json, as_text
from evalship.core.messages import (
    assistant_message,
    content_parts,
    parse_arguments,
    pop_stops,
    pop_token_cap,
    split_data_url,
    tool_call,
    without_defaults,
    without_nulls,
)
from evalship.core.outcomes import Outcome
from evalship.core.reply import Completion, Delta, Usage
from evalship.wires.client import (
    WireClient,
    cost_in,
    finish_outcome,
    in_order,
    inline_file,
    optional_text,
    passthrough_params,
    require_text,
    token_count,
    unsupported,
    with_order,
)
from evalship.wires.errors import error_from_json
from evalship.wires.sse import Event

_TARGET = "Anthropic's API"
_DEFAULT_MAX_TOKENS = 8192  # The API needs a cap, and thinking counts against it.
_FINISHES: dict[str, Outcome] = {
    "end_turn": "ok",
    "stop_sequence": "ok",
    "tool_use": "ok",
    "max_tokens": "truncated",
    "model_context_window_exceeded": "truncated",
    "pause_turn": "truncated",
    "refusal": "filtered",
    "schema_enforcement_failed": "invalid_output",
}
_THOUGHTS = ("thinking", "redacted_thinking")
_SCHEMA_KEYS = {"type", "enum", "const", "required", "description", "title", "$ref", "default"}
_OTHER_PROPERTIES = ("additionalProperties", "unevaluatedProperties", "patternProperties")
_COMPOSED = {"$ref", "anyOf", "allOf"}
_STRING_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "uuid")


def _path(model: str, streams: bool) -> str:
    return "/messages"


def _translate(body: Json, model: str, streams: bool) -> Json:
    rest = without_defaults(body)
    system, turns = _turns(rest.pop("messages"))
    user = rest.pop("safety_identifier", rest.pop("user", None))
    sent = without_nulls(
        model=model,
        stream=streams or None,
        max_tokens=pop_token_cap(rest) or _DEFAULT_MAX_TOKENS,
        system=_plain(system) or None,
        messages=turns,
        stop_sequences=pop_stops(rest),
        tools=[_tool(tool) for tool in rest.pop("tools", ())] or None,
        tool_choice=_tool_choice(rest) if body.get("tools") else None,
        output_config=_output_config(rest) or None,
        metadata={"user_id": user} if user else None,
    )
    rest.pop("parallel_tool_calls", None)
    rest.pop("tool_choice", None)  # With no tools there is nothing to choose.
    return sent | passthrough_params(rest, _TARGET)


def _turns(messages: list[Json]) -> tuple[list[Json], list[Json]]:
    system: list[Json] = []
    turns: list[Json] = []
    present = _current_turn(messages)
    for at, message in enumerate(messages):
        role, blocks = message["role"], [_block(part) for part in content_parts(message)]
        if role in ("system", "developer"):
            system += blocks
            continue
        if role == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"]}
            role, blocks = "user", [result | without_nulls(content=_plain(blocks) or None)]
        elif role == "assistant":
            calls = [_tool_use(call) for call in message.get("tool_calls") or ()]
            thoughts = (at > present and message.get("thinking_blocks")) or []
            if thoughts and "order" in thoughts[0]:
                text = "".join(block["text"] for block in blocks)
                blocks = in_order(thoughts, text, calls, _text_block)
            else:
                blocks = [*thoughts, *blocks, *calls]
        elif role != "user":
            raise unsupported(f'the role "{role}"', _TARGET)
        if turns and turns[-1]["role"] == role:  # The results of parallel calls share a turn.
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": role, "content": blocks})
    return system, [turn | {"content": _plain(turn["content"])} for turn in turns]


def _current_turn(messages: list[Json]) -> int:
    """Where the turn starts that Claude is still working on. Only its thinking is sent back.

    Claude refuses a thinking block if anything before it has changed, or if one between two others
    is missing. Both happen to earlier turns, whose thinking it does not need.
    """
    for at in range(len(messages) - 1, 0, -1):
        role = messages[at]["role"]
        # A user's message right after a tool's result belongs to the same turn.
        if role in ("system", "developer") or (
            role == "user" and messages[at - 1]["role"] != "tool"
        ):
            return at
    return -1


def _text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def _plain(blocks: list[Json]) -> Any:
    """A lone text block as a string, and any other blocks as they are."""
    bare = len(blocks) == 1 and blocks[0].keys() == {"type", "text"}
    return blocks[0]["text"] if bare else blocks


def _block(part: Json) -> Json:
    block: Json
    if part["type"] == "text":
        block = _text_block(part["text"])
    elif part["type"] == "image_url":
        url = part["image_url"]["url"]
        data = split_data_url(url)
        block = {"type": "image", "source": _source(*data) if data else {"type": "url", "url": url}}
    elif part["type"] == "file":
        block = {"type": "document", "source": _source(*inline_file(part, _TARGET))}
    else:
        raise unsupported(f'"{part["type"]}" content', _TARGET)
    return block | without_nulls(cache_control=part.get("cache_control"))


def _source(media_type: str, data: str) -> Json:
    return {"type": "base64", "media_type": media_type, "data": data}


def _tool_use(call: Json) -> Json:
    name = call["function"]["name"]
    return {"type": "tool_use", "id": call["id"], "name": name, "input": parse_arguments(call)}


def _tool(tool: Json) -> Json:
    if "function" not in tool:
        return tool  # One of Anthropic's own, such as web search.
    function = tool["function"]
    return without_nulls(
        name=function["name"],
        description=function.get("description"),
        input_schema=function.get("parameters") or {"type": "object", "properties": {}},
        strict=function.get("strict") or None,
        cache_control=tool.get("cache_control"),
    )


def _tool_choice(rest: Json) -> Json | None:
    choice = rest.pop("tool_choice", None)
    single = rest.get("parallel_tool_calls") is False and choice != "none"
    if choice is None and not single:
        return None
    if not isinstance(choice, dict):
        choice = {"type": "any" if choice == "required" else choice or "auto"}
    elif "function" in choice:
        choice = {"type": "tool", "name": choice["function"]["name"]}
    return choice | without_nulls(disable_parallel_tool_use=single or None)


def _output_config(rest: Json) -> Json:
    config = dict(rest.pop("output_config", {}))
    effort = rest.pop("reasoning_effort", None)
    if effort == "none":
        rest.setdefault("thinking", {"type": "disabled"})
    elif effort:
        config["effort"] = "low" if effort == "minimal" else effort
    wanted = rest.pop("response_format", {"type": "text"})
    if wanted["type"] == "json_schema":
        schema = _narrowed(wanted["json_schema"]["schema"])
        config["format"] = {"type": "json_schema", "schema": schema}
    elif wanted["type"] != "text":
        raise unsupported(f'response_format "{wanted["type"]}" (it takes json_schema)', _TARGET)
    return config


def _narrowed(schema: Any) -> Any:
    """A schema in the subset that Anthropic enforces. The rest goes in the descriptions."""
    if not isinstance(schema, dict):
        return schema
    kept: Json = {}
    told: Json = {}
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions"):
            kept[key] = {name: _narrowed(inner) for name, inner in value.items()}
        elif key in ("anyOf", "oneOf", "allOf"):
            kept["anyOf" if key == "oneOf" else key] = [_narrowed(inner) for inner in value]
        elif key == "items":
            kept[key] = _narrowed(value)
        elif key in _OTHER_PROPERTIES and value is not False:
            raise _open_object(f"`{key}: true`" if value is True else f"`{key}`")
        elif (
            key in _SCHEMA_KEYS
            or (key == "format" and value in _STRING_FORMATS)
            or (key == "minItems" and value in (0, 1))
        ):
            kept[key] = value
        elif key not in ("additionalProperties", "$schema"):
            told[key] = value
    if "properties" not in kept and kept.get("type") == "object" and kept.keys() & _COMPOSED:
        del kept["type"]  # Its subschemas list the properties, and closing it would ban them.
    elif "properties" in kept or "object" in kept.get("type", ()):
        if not kept.get("properties") and "additionalProperties" not in schema:
            raise _open_object("an object with no `properties`")
        kept["additionalProperties"] = False
    if told:
        bounds = ", ".join(f"{key}: {as_text(value)}" for key, value in told.items())
        kept["description"] = f"{kept.get('description', '')}\n\n{{{bounds}}}".lstrip()
    return kept


def _open_object(what: str) -> CallFailed:
    return CallFailed(
        "bad_request",
        f"{what} in response_format cannot be sent to {_TARGET}, which takes only closed objects. "
        "List the object's properties, and set `additionalProperties: false`.",
    )


def _parse(raw: bytes) -> Completion:
    body = decode(raw)
    if body.get("error"):
        raise error_from_json(body)
    return _completion(body, raw)


class _MessagesReader:
    """Puts together the message that a plain call would have returned."""

    def __init__(self) -> None:
        self.finished = self.closed = False
        self._message: Json = {}
        self._blocks: list[Json] = []
        self._places: dict[int, int] = {}  # Some servers use a block's index again for the next.
        self._pieces: dict[tuple[int, str], list[str]] = {}
        self._calls: dict[int, int] = {}  # From a block's place to its place among the calls.

    def feed(self, event: Event) -> Delta:
        delta = Delta(wire="messages", raw=event.raw)
        if not event.data:
            return delta
        data = decode(event.data)
        kind = data.get("type")
        if kind == "content_block_delta":
            self._grow(self._places[data["index"]], data["delta"], delta)
        elif kind == "content_block_start":
            index = self._places[data["index"]] = len(self._blocks)
            self._start(index, data["content_block"], delta)
        elif kind == "content_block_stop":
            index = self._places.get(data["index"], -1)
            if index in self._calls and not any(self._pieces.get((index, "partial_json"), ())):
                whole = as_text(self._blocks[index].get("input") or {})
                self._grow(index, {"partial_json": whole}, delta)
        elif kind == "message_start":
            self._message = data["message"]
        elif kind == "message_delta":
            usage = (self._message.get("usage") or {}) | without_nulls(**data.get("usage") or {})
            self._message |= without_nulls(**data["delta"], usage=usage)
        elif kind == "message_stop":
            finish_outcome(self._message.get("stop_reason"), _FINISHES)
            self.finished = self.closed = True
        elif kind == "error" or data.get("error"):
            raise error_from_json(data)
        return delta

    def _start(self, index: int, block: Json, delta: Delta) -> None:
        self._blocks.append(block)
        if block["type"] == "tool_use":
            self._calls[index] = len(self._calls)
            call = tool_call(block["id"], block["name"], "")
            delta.tool_calls = [{"index": self._calls[index], **call}]
        elif block["type"] == "text":
            self._grow(index, block, delta)

    def _grow(self, index: int, change: Json, delta: Delta) -> None:
        for field in ("text", "partial_json", "thinking", "signature"):
            if field in change:
                self._pieces.setdefault((index, field), []).append(require_text(change[field]))
        delta.text, delta.reasoning = change.get("text", ""), change.get("thinking", "")
        if index in self._calls and change.get("partial_json"):
            function = {"arguments": change["partial_json"]}
            delta.tool_calls = [{"index": self._calls[index], "function": function}]

    def result(self) -> Completion:
        for (index, field), pieces in self._pieces.items():
            block, text = self._blocks[index], "".join(pieces)
            if field != "partial_json":
                block[field] = text
            elif index in self._calls:
                block["input"] = text
            elif text and self._message["stop_reason"] == "tool_use":
                block["input"] = decode(text)  # A server tool's block, which goes back whole.
        return _completion(self._message | {"content": self._blocks}, b"")


def thinking_blocks(blocks: list[Json]) -> list[Json]:
    """A turn's thinking blocks, which Claude needs back along with a tool's result."""
    thoughts = [block for block in blocks if block["type"] in _THOUGHTS]
    steps: dict[str, str] = dict.fromkeys(_THOUGHTS, "thought") | {"tool_use": "call"}
    order = [len(b["text"]) if b["type"] == "text" else steps.get(b["type"], b) for b in blocks]
    return with_order(thoughts, order)


def _completion(body: Json, raw: bytes) -> Completion:
    # Blocks are found by their type, since the first one may be thinking and not text.
    blocks, usage = body["content"], body.get("usage")
    text = [block["text"] for block in blocks if block["type"] == "text"]
    uses = [block for block in blocks if block["type"] == "tool_use"]
    calls = [tool_call(use["id"], use["name"], use["input"]) for use in uses]
    thoughts = thinking_blocks(blocks) if calls else None
    return Completion(
        assistant_message(text, calls, thinking_blocks=thoughts or None),
        finish_outcome(body.get("stop_reason"), _FINISHES),
        body["stop_reason"],
        _usage(usage) if usage else None,
        cost_usd=cost_in(usage, body.get("container") or (usage and _has_fees(usage))),
        provider_request_id=optional_text(body.get("id")),
        wire="messages",
        raw=raw,
        served_model=optional_text(body.get("model")),
        tier=_tier(usage or {}),
    )


def _usage(usage: Json) -> Usage:
    # The totals leave out what compaction and advisors used.
    steps = usage.get("iterations") or ()
    parts = [usage, *(step for step in steps if step["type"] in ("compaction", "advisor_message"))]
    fresh = output = read = written = 0
    for part in parts:
        fresh += token_count(part, "input_tokens")
        output += token_count(part, "output_tokens")
        read += token_count(part, "cache_read_input_tokens")
        written += token_count(part, "cache_creation_input_tokens")
    thinking = token_count(usage.get("output_tokens_details"), "thinking_tokens")
    return Usage(fresh + read + written, output, read, written, thinking)


def _has_fees(usage: Json) -> bool:
    """Whether the tokens, at one model's listed rates, would give the wrong cost."""
    return bool(
        token_count(usage.get("server_tool_use"), "web_search_requests")
        or token_count(usage.get("cache_creation"), "ephemeral_1h_input_tokens")
        or usage.get("inference_geo") not in (None, "", "global", "not_available")
        or any(step["type"] != "message" for step in usage.get("iterations") or ())
    )


def _tier(usage: Json) -> str | None:
    speed = optional_text(usage.get("speed"))
    if speed in (None, "standard"):
        return optional_text(usage.get("service_tier")) or speed
    return speed


CLIENT = WireClient(_path, _translate, _parse, _MessagesReader)
