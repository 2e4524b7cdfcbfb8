"""Anthropic's Messages API."""

from typing import Any

from msgspec.json import decode

from evalship.core.jsontext import as_text
from evalship.core.outcomes import Outcome
from evalship.core.reply import Completion, Delta, Usage
from evalship.core.request import Json
from evalship.providers.failures import reported
from evalship.providers.sse import Event
from evalship.providers.wires import cannot, chatjson, meaning
from evalship.providers.wires.chatjson import UNLISTED, count, given, label, string

TARGET = "Anthropic's API"
DEFAULT_MAX_TOKENS = 8192  # The API needs a cap, and thinking counts against it.
FINISHES: dict[str, Outcome] = {
    "end_turn": "ok",
    "stop_sequence": "ok",
    "tool_use": "ok",
    "max_tokens": "truncated",
    "model_context_window_exceeded": "truncated",
    "pause_turn": "truncated",
    "refusal": "filtered",
    "schema_enforcement_failed": "invalid_output",
}
_SCHEMA_KEYS = {"type", "enum", "const", "required", "description", "title", "$ref", "default"}
_STRING_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "uuid")


def path(model: str, streams: bool) -> str:
    return "/messages"


def translate(body: Json, model: str, streams: bool) -> Json:
    rest = chatjson.without_defaults(body)
    system, turns = _turns(rest.pop("messages"))
    user = rest.pop("safety_identifier", rest.pop("user", None))
    sent = given(
        model=model,
        stream=streams or None,
        max_tokens=chatjson.take_cap(rest) or DEFAULT_MAX_TOKENS,
        system=_plain(system) or None,
        messages=turns,
        stop_sequences=chatjson.take_stops(rest),
        tools=[_tool(tool) for tool in rest.pop("tools", ())] or None,
        tool_choice=_tool_choice(rest) if body.get("tools") else None,
        output_config=_output_config(rest) or None,
        metadata={"user_id": user} if user else None,
    )
    rest.pop("parallel_tool_calls", None)
    rest.pop("tool_choice", None)  # With no tools there is nothing to choose.
    return sent | chatjson.own_parameters(rest, TARGET)


def _turns(messages: list[Json]) -> tuple[list[Json], list[Json]]:
    system: list[Json] = []
    turns: list[Json] = []
    for message in messages:
        role, blocks = message["role"], [_block(part) for part in chatjson.parts(message)]
        if role in ("system", "developer"):
            system += blocks
            continue
        if role == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"]}
            role, blocks = "user", [result | given(content=_plain(blocks) or None)]
        elif role == "assistant":
            calls = [_tool_use(call) for call in message.get("tool_calls") or ()]
            blocks = [*(message.get("thinking_blocks") or ()), *blocks, *calls]
        elif role != "user":
            raise cannot(f'the role "{role}"', TARGET)
        if turns and turns[-1]["role"] == role:  # The results of parallel calls share a turn.
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": role, "content": blocks})
    return system, [turn | {"content": _plain(turn["content"])} for turn in turns]


def _plain(blocks: list[Json]) -> Any:
    bare = len(blocks) == 1 and blocks[0].keys() == {"type", "text"}
    return blocks[0]["text"] if bare else blocks


def _block(part: Json) -> Json:
    block: Json
    if part["type"] == "text":
        block = {"type": "text", "text": part["text"]}
    elif part["type"] == "image_url":
        url = part["image_url"]["url"]
        data = chatjson.inline(url)
        block = {"type": "image", "source": _source(*data) if data else {"type": "url", "url": url}}
    elif part["type"] == "file":
        block = {"type": "document", "source": _source(*chatjson.inline_file(part, TARGET))}
    else:
        raise cannot(f'"{part["type"]}" content', TARGET)
    return block | given(cache_control=part.get("cache_control"))


def _source(media_type: str, data: str) -> Json:
    return {"type": "base64", "media_type": media_type, "data": data}


def _tool_use(call: Json) -> Json:
    name = call["function"]["name"]
    return {"type": "tool_use", "id": call["id"], "name": name, "input": chatjson.arguments(call)}


def _tool(tool: Json) -> Json:
    if "function" not in tool:
        return tool  # One of Anthropic's own, such as web search.
    function = tool["function"]
    return given(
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
    return choice | given(disable_parallel_tool_use=single or None)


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
        raise cannot(f'response_format "{wanted["type"]}" (it takes json_schema)', TARGET)
    return config


def _narrowed(schema: Any) -> Any:
    """A schema in the subset that Anthropic enforces. The model is told the rest in words."""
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
        elif key == "additionalProperties" and isinstance(value, dict):
            raise cannot("a schema for additionalProperties", TARGET)
        elif (
            key in _SCHEMA_KEYS
            or (key == "format" and value in _STRING_FORMATS)
            or (key == "minItems" and value in (0, 1))
        ):
            kept[key] = value
        elif key not in ("additionalProperties", "$schema"):
            told[key] = value
    if "properties" in kept or "object" in kept.get("type", ()):
        kept["additionalProperties"] = False
    if told:
        bounds = ", ".join(f"{key}: {as_text(value)}" for key, value in told.items())
        kept["description"] = f"{kept.get('description', '')}\n\n{{{bounds}}}".lstrip()
    return kept


def parse(raw: bytes) -> Completion:
    body = decode(raw)
    if body.get("error"):
        raise reported(body)
    return _completion(body, raw)


class Stream:
    """Puts together the message that a plain call would have returned."""

    def __init__(self) -> None:
        self.finished = self.closed = False
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}
        self._calls: dict[int, int] = {}  # From a block's index to its place among the calls.

    def feed(self, event: Event) -> Delta:
        delta = Delta(wire="messages", raw=event.raw)
        if not event.data:
            return delta
        data = decode(event.data)
        kind = data.get("type")
        if kind == "content_block_delta":
            self._grow(data["index"], data["delta"], delta)
        elif kind == "content_block_start":
            self._start(data["index"], data["content_block"], delta)
        elif kind == "content_block_stop":
            index = data["index"]
            if index in self._calls and not any(self._pieces.get((index, "partial_json"), ())):
                whole = as_text(self._blocks[index].get("input") or {})
                self._grow(index, {"partial_json": whole}, delta)
        elif kind == "message_start":
            self._message = data["message"]
        elif kind == "message_delta":
            usage = (self._message.get("usage") or {}) | given(**data.get("usage") or {})
            self._message |= given(**data["delta"], usage=usage)
        elif kind == "message_stop":
            meaning(self._message.get("stop_reason"), FINISHES)
            self.finished = self.closed = True
        elif kind == "error" or data.get("error"):
            raise reported(data)
        return delta

    def _start(self, index: int, block: Json, delta: Delta) -> None:
        self._blocks[index] = block
        if block["type"] == "tool_use":
            self._calls[index] = len(self._calls)
            call = chatjson.tool_call(block["id"], block["name"], "")
            delta.tool_calls = [{"index": self._calls[index], **call}]
        elif block["type"] == "text":
            self._grow(index, block, delta)

    def _grow(self, index: int, change: Json, delta: Delta) -> None:
        for field in ("text", "partial_json", "thinking", "signature"):
            if field in change:
                self._pieces.setdefault((index, field), []).append(string(change[field]))
        delta.text, delta.reasoning = change.get("text", ""), change.get("thinking", "")
        if index in self._calls and change.get("partial_json"):
            function = {"arguments": change["partial_json"]}
            delta.tool_calls = [{"index": self._calls[index], "function": function}]

    def result(self) -> Completion:
        for (index, field), pieces in self._pieces.items():
            self._blocks[index]["input" if field == "partial_json" else field] = "".join(pieces)
        return _completion(self._message | {"content": list(self._blocks.values())}, b"")


def _completion(body: Json, raw: bytes) -> Completion:
    # By type, never by place: the first block may be thinking.
    blocks, usage = body["content"], body.get("usage")
    text = [block["text"] for block in blocks if block["type"] == "text"]
    uses = [block for block in blocks if block["type"] == "tool_use"]
    calls = [chatjson.tool_call(use["id"], use["name"], use["input"]) for use in uses]
    # The turn after a tool's result is refused unless these come back with the call.
    thoughts = [block for block in blocks if block["type"] in ("thinking", "redacted_thinking")]
    read = count(usage, "cache_read_input_tokens")
    written = count(usage, "cache_creation_input_tokens")
    searches = usage and count(usage.get("server_tool_use"), "web_search_requests")
    for_an_hour = usage and count(usage.get("cache_creation"), "ephemeral_1h_input_tokens")
    return Completion(
        chatjson.assistant(text, calls, thinking_blocks=thoughts if calls and thoughts else None),
        meaning(body.get("stop_reason"), FINISHES),
        body["stop_reason"],
        Usage(
            count(usage, "input_tokens") + read + written,
            count(usage, "output_tokens"),
            read,
            written,
            count(usage.get("output_tokens_details"), "thinking_tokens"),
        )
        if usage
        else None,
        cost_usd=UNLISTED if searches or for_an_hour else None,
        provider_request_id=label(body.get("id")),
        wire="messages",
        raw=raw,
        served_model=label(body.get("model")),
        tier=_tier(usage or {}),
    )


def _tier(usage: Json) -> str | None:
    speed = label(usage.get("speed"))
    return speed if speed not in (None, "standard") else label(usage.get("service_tier")) or speed
