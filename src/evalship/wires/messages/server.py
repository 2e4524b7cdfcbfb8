"""Answering in Anthropic's Messages API."""

import re
from typing import Any

from evalship.core.jsontext import Json, as_text, encode, parse_json
from evalship.core.messages import tool_call
from evalship.core.reply import Delta, Reply, Usage
from evalship.core.request import listed
from evalship.wires.bodies import check_link
from evalship.wires.messages.client import thinking_blocks
from evalship.wires.server import (
    GatewayError,
    Untranslated,
    WireServer,
    named_event,
    pick,
    text_or_parts,
)
from evalship.wires.state import is_state, pack_state, restore_state

_SAME = ("max_tokens", "temperature", "top_p", "top_k")
# These affect only billing and records, so they can be dropped.
_HINTS = ("cache_control", "metadata", "service_tier", "speed", "diagnostics")
_STOP_REASONS = {"truncated": "max_tokens", "filtered": "refusal"}


def _to_chat(body: Json, lost: Untranslated) -> Json:
    messages = _turn("system", body["system"], lost) if body.get("system") else []
    for message in listed(body.get("messages")):
        match message:
            case {"role": "user" | "assistant" | "system" as role, "content": content}:
                messages += _turn(role, content, lost)
            case _:
                lost.kind("message", message)
    chat: Json = {"messages": messages}
    for key, value in body.items():
        match key, value:
            case ("system" | "messages", _) | (_, None) | ("thinking", {"type": "disabled"}):
                pass
            case "stop_sequences", _:
                chat["stop"] = value
            case "tools", list():
                chat["tools"] = [_tool(tool, lost) for tool in value]
            case "tool_choice", {"type": "auto" | "none" | "any" | "tool" as kind}:
                named = {"type": "function", "function": {"name": value.get("name")}}
                chat["tool_choice"] = {"any": "required", "tool": named}.get(kind, kind)
                if value.get("disable_parallel_tool_use"):
                    chat["parallel_tool_calls"] = False
            case "output_config", dict():
                chat |= _output(value, lost)
            case _ if key in _SAME:
                chat[key] = value
            case _ if key not in _HINTS:
                lost.append(f"`{key}`")
    return chat


def _turn(role: str, content: object, lost: Untranslated) -> list[Json]:
    """One message as Chat's, where each tool result is a message of its own."""
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    results, parts, calls, thoughts, states = [], [], [], [], []
    for block in listed(content):
        # A history has many blocks, so the commonest come first. `str(id)` is a slower pattern.
        match block:
            case {"type": "text"}:
                parts.append(_part(block, lost))
            case {"type": "tool_use", "id": str() as id, "name": str() as name, "input": dict()}:
                calls.append(tool_call(id, name, as_text(block["input"])))
            case {"type": "tool_result", "tool_use_id": str() as id}:
                text = _result(block.get("content"), lost)
                if not isinstance(text, str):
                    lost.append("an image or document in a tool result")
                elif block.get("is_error"):
                    text = f"Error: {text}"
                results.append({"role": "tool", "tool_call_id": id, "content": text})
            case {"type": "redacted_thinking", "data": state} if is_state(state):
                states.append(state)
            case {"type": "thinking" | "redacted_thinking"}:
                thoughts.append(block)
            case _:
                parts.append(_part(block, lost))
    if not calls:  # A model needs its thinking back only for a turn with tool calls.
        return [*results, {"role": role, "content": text_or_parts(parts)}] if parts else results
    message: Json = {"role": role, "content": text_or_parts(parts) or None, "tool_calls": calls}
    if thoughts:
        # Claude wants its blocks back in their original order. A guarded stream sends the text
        # first, so there the `order` that `_render` left on the first thought is what counts.
        blocks = [block for block in listed(content) if isinstance(block, dict)]
        if "order" not in thoughts[0] and blocks[0] is thoughts[0] and not (states or lost):
            thoughts = thinking_blocks(blocks)
        if "order" in thoughts[0]:
            message["content"] = "".join(part.get("text", "") for part in parts) or None
        message["thinking_blocks"] = thoughts
    if states:
        restore_state([message], states)
    return [*results, message]


def _result(content: object, lost: Untranslated) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return text_or_parts([_part(part, lost) for part in listed(content)])


def _part(block: object, lost: Untranslated) -> Json:
    match block:
        case {"type": "text", "text": str() as text} | (str() as text):
            return {"type": "text", "text": text}
        case {"type": "document", "citations": {"enabled": True}}:
            lost.append("citations from a document")
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return {"type": "text", "text": text}
        case {"type": "image" | "document" as kind, "source": {"url": url}}:
            check_link(url)
            if kind == "image":
                return {"type": "image_url", "image_url": {"url": url}}
            lost.append("a document given by URL")
        case {"type": kind, "source": {"media_type": str(media), "data": str(data)}}:
            url = f"data:{media};base64,{data}"
            if kind == "image":
                return {"type": "image_url", "image_url": {"url": url}}
            return {"type": "file", "file": {"filename": "document.pdf", "file_data": url}}
        case _:
            lost.kind("content block", block)
    return {"type": "text", "text": ""}


def _tool(tool: Any, lost: Untranslated) -> Json:
    match tool:
        case {"name": str(), "input_schema": dict() as schema}:
            same = pick(tool, "name", "description", "strict")
            lost.fields(tool, {*same, "type", "input_schema", "eager_input_streaming", *_HINTS})
            return {"type": "function", "function": {**same, "parameters": schema}}
    lost.kind("tool", tool)
    return {}


def _output(config: Json, lost: Untranslated) -> Json:
    lost.fields(config, ("effort", "format"), "output_config.")
    chat = {"reasoning_effort": config["effort"]} if config.get("effort") else {}
    match config.get("format"):
        case {"type": "json_schema", "schema": dict(schema)}:
            spec = {"name": "output", "schema": schema}
            chat["response_format"] = {"type": "json_schema", "json_schema": spec}
        case None:
            pass
        case other:
            lost.kind("output format", other)
    return chat


def _render(reply: Reply) -> Json:
    assert reply.completion is not None
    own = dict(reply.completion.message)
    content: list[Json] = list(own.pop("thinking_blocks", ()))
    if reply.text:
        content.append({"type": "text", "text": reply.text})
    if state := pack_state(own):
        content.append({"type": "redacted_thinking", "data": state})
    for call in reply.tool_calls:
        function = call["function"]
        try:
            arguments = parse_json(function["arguments"] or "{}")
        except ValueError:
            arguments = None
        if isinstance(arguments, dict):
            block = {"type": "tool_use", "id": call["id"], "name": function["name"]}
            content.append({**block, "input": arguments})
        elif reply.outcome == "ok":  # Otherwise the stop reason says that it was cut off.
            message = "The model called a tool with arguments that are not a JSON object."
            raise GatewayError(message, 422, "invalid_output")
    stop = _STOP_REASONS.get(reply.outcome, "tool_use" if reply.tool_calls else "end_turn")
    return {**_empty(reply), "content": content, "stop_reason": stop, "usage": _usage(reply.usage)}


def _empty(reply: Reply) -> Json:
    return {
        "id": f"msg_{reply.request_id}",
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(None),
    }


def _usage(usage: Usage | None) -> Json:
    usage = usage or Usage()
    return {
        "input_tokens": usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "output_tokens": usage.output_tokens,
    }


def _error(refusal: GatewayError) -> Json:
    fields = {"type": refusal.kind, "message": refusal.message, "code": refusal.code}
    return {"type": "error", "error": fields}


class _MessagesWriter:
    """Streams text as it arrives. Tool calls are sent whole after it: blocks cannot overlap."""

    closing = re.compile(rb'"type":\s*"message_(?:delta|stop)"')
    ending = b""

    def __init__(self, reply: Reply, options: Json) -> None:
        self._reply = reply
        self._in_text = False

    def forward(self, raw: bytes) -> bytes:
        return raw

    def delta(self, delta: Delta) -> bytes:
        if not delta.text:
            return b""
        piece = _block("delta", 0, delta={"type": "text_delta", "text": delta.text})
        if self._in_text:
            return piece
        self._in_text = True
        opening = _block("start", 0, content_block={"type": "text", "text": ""})
        return named_event("message_start", message=_empty(self._reply)) + opening + piece

    def finish(self, whole: Json) -> bytes:
        stop = {key: value for key, value in whole.items() if key.startswith("stop_")}
        blocks = whole["content"]
        if self._in_text:
            events = [_block("stop", 0)]
            blocks = [block for block in blocks if block["type"] != "text"]
        else:
            message = {**whole, **dict.fromkeys(stop), "content": []}
            events = [named_event("message_start", message=message)]
        events += [_whole_block(*each) for each in enumerate(blocks, int(self._in_text))]
        events.append(named_event("message_delta", delta=stop, usage=whole.get("usage")))
        return b"".join(events) + named_event("message_stop")

    def fail(self, refusal: GatewayError) -> bytes:
        return named_event("error", error=_error(refusal)["error"])


def _whole_block(index: int, block: Json) -> bytes:
    delta = None
    match block:
        case {"type": "text" | "thinking" as kind}:
            block, delta = {**block, kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
        case {"input": arguments}:
            delta = {"type": "input_json_delta", "partial_json": encode(arguments).decode()}
            block = {**block, "input": {}}
    middle = _block("delta", index, delta=delta) if delta else b""
    return _block("start", index, content_block=block) + middle + _block("stop", index)


def _block(step: str, index: int, **fields: object) -> bytes:
    return named_event(f"content_block_{step}", index=index, **fields)


MESSAGES = WireServer("messages", _to_chat, _render, _MessagesWriter, _error)
