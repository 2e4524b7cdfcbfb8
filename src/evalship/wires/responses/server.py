"""Answering in OpenAI's Responses API."""

import re
from typing import Any

from evalship.core.jsontext import Json
from evalship.core.messages import tool_call
from evalship.core.reply import Delta, Reply, Usage
from evalship.core.request import listed
from evalship.wires.bodies import check_link
from evalship.wires.chat.server import error
from evalship.wires.server import (
    GatewayError,
    Untranslated,
    WireServer,
    named_event,
    pick,
    text_or_parts,
)
from evalship.wires.state import is_state, pack_items, pack_state, restore_items, restore_state

_SAME = ("temperature", "top_p", "parallel_tool_calls")
# These affect only billing and records, so they can be dropped.
_HINTS = (
    *("metadata", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("safety_identifier", "service_tier", "store", "user"),
)
_INCOMPLETE = {"truncated": "max_output_tokens", "filtered": "content_filter"}


def _to_chat(body: Json, lost: Untranslated) -> Json:
    messages: list[Json] = []
    if body.get("instructions"):
        _add({"role": "system", "content": body["instructions"]}, messages, lost)
    states = []
    for item in restore_items(listed(body.get("input"))):
        match item:
            case str():
                _add({"role": "user", "content": item}, messages, lost)
            case {"type": "reasoning", "encrypted_content": state} if is_state(state):
                states.append(state)
            case _:
                _add(item, messages, lost)
    if states:
        restore_state(messages, states)
    chat: Json = {"messages": messages}
    for key, value in body.items():
        match key, value:
            case ("instructions" | "input", _) | (_, None | []) | ("background", False):
                pass
            case ("truncation", "disabled") | ("include", ["reasoning.encrypted_content"]):
                pass
            case "max_output_tokens", _:
                chat["max_tokens"] = value
            case "tools", list():
                chat["tools"] = [_tool(tool, lost) for tool in value]
            case "tool_choice", str():
                chat["tool_choice"] = value
            case "tool_choice", {"type": "function", "name": name}:
                chat["tool_choice"] = {"type": "function", "function": {"name": name}}
            case "reasoning", dict():
                # Any model may leave a summary out, so a caller cannot rely on one.
                lost.fields(value, ("effort", "summary", "generate_summary"), "reasoning.")
                if value.get("effort"):
                    chat["reasoning_effort"] = value["effort"]
            case "text", dict():
                chat |= _output(value, lost)
            case _ if key in _SAME:
                chat[key] = value
            case _ if key not in _HINTS:
                lost.append(f"`{key}`")
    return chat


def _add(item: Any, messages: list[Json], lost: Untranslated) -> None:
    match item:
        case {"role": "user" | "assistant" | "system" | "developer" as role, "content": content}:
            role = "system" if role == "developer" else role
            messages.append({"role": role, "content": _content(content, lost)})
        case {"type": "function_call", "call_id": str(), "name": str(), "arguments": str()}:
            call = tool_call(item["call_id"], item["name"], item["arguments"])
            # Chat has all of one turn's calls in one message.
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            messages[-1].setdefault("tool_calls", []).append(call)
        case {"type": "function_call_output", "call_id": str() as id, "output": output}:
            text = _content(output, lost)
            if not isinstance(text, str):
                lost.append("an image or file in a tool's output")
            messages.append({"role": "tool", "tool_call_id": id, "content": text})
        case {"type": "reasoning"}:
            pass  # Only the model that wrote it can read it.
        case _:
            lost.kind("input item", item)


def _content(content: object, lost: Untranslated) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts: list[Json] = []
    for part in listed(content):
        match part:
            case (
                {"type": "input_text" | "output_text", "text": str() as text}
                | {"type": "refusal", "refusal": str() as text}
                | (str() as text)
            ):
                parts.append({"type": "text", "text": text})
            case {"type": "input_image", "image_url": url} if url:
                image = {"url": url, **pick(part, "detail")}
                parts.append({"type": "image_url", "image_url": image})
            case {"type": "input_file", "file_url": url} if url:
                check_link(url)
                lost.append("a file given by URL")
            case {"type": "input_file"}:
                file = pick(part, "filename", "file_data", "file_id")
                parts.append({"type": "file", "file": file})
            case _:
                lost.kind("content part", part)
    return text_or_parts(parts)


def _tool(tool: Any, lost: Untranslated) -> Json:
    match tool:
        case {"type": "function", "name": str()}:
            function = pick(tool, "name", "description", "parameters", "strict")
            lost.fields(tool, {*function, "type"})
            return {"type": "function", "function": function}
    lost.kind("tool", tool)
    return {}


def _output(text: Json, lost: Untranslated) -> Json:
    lost.fields(text, ("format", "verbosity"), "text.")
    chat = pick(text, "verbosity")
    match text.get("format"):
        case {"type": "json_schema", **spec}:
            chat["response_format"] = {"type": "json_schema", "json_schema": spec}
        case {"type": "json_object"}:
            chat["response_format"] = {"type": "json_object"}
        case None | {"type": "text"}:
            pass
        case other:
            lost.kind("text format", other)
    return chat


def _render(reply: Reply) -> Json:
    reason = _INCOMPLETE.get(reply.outcome)
    status = "incomplete" if reason else "completed"
    content = [_text(reply.text)] if reply.text else []
    if reply.completion and (refusal := reply.completion.message.get("refusal")):
        content.append({"type": "refusal", "refusal": refusal})
    output = [{**_message(reply), "status": status, "content": content}] if content else []
    if reply.completion and (state := pack_state(reply.completion.message)):
        item = {"type": "reasoning", "id": f"rs_{reply.request_id}", "summary": []}
        output.append({**item, "encrypted_content": state})
    for index, call in enumerate(reply.tool_calls):
        ids = {"id": f"fc_{reply.request_id}_{index}", "call_id": call["id"]}
        function = pick(call["function"], "name", "arguments")
        output.append({"type": "function_call", **ids, **function, "status": status})
    return {
        **_empty(reply),
        "status": status,
        "incomplete_details": reason and {"reason": reason},
        "output": output,
        "usage": reply.usage and _usage(reply.usage),
    }


def _render_by_reference(reply: Reply) -> Json:
    whole = _render(reply)
    # A message's id is streamed before its text is known, so the packed items go in an extra one.
    whole["output"].append({"type": "reasoning", "id": pack_items(whole["output"]), "summary": []})
    return whole


def _empty(reply: Reply) -> Json:
    return {
        "id": f"resp_{reply.request_id}",
        "object": "response",
        "created_at": int(reply.started),
        "model": reply.model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": None,
    }


def _message(reply: Reply) -> Json:
    return {"type": "message", "id": f"msg_{reply.request_id}", "role": "assistant"}


def _text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }


class _ResponsesWriter:
    """Streams text as it arrives. Tool calls are sent whole after it."""

    closing = re.compile(rb'"type":\s*"response\.(?:completed|incomplete)"')
    ending = b""

    def __init__(self, reply: Reply, options: Json) -> None:
        self._reply = reply
        self._count = 0
        self._in_text = False

    def forward(self, raw: bytes) -> bytes:
        self._count += 1
        return raw

    def delta(self, delta: Delta) -> bytes:
        if not delta.text:
            return b""
        message = _message(self._reply)
        place = {"item_id": message["id"], "output_index": 0, "content_index": 0}
        opening = b""
        if not self._in_text:
            self._in_text = True
            opening = self._start(_empty(self._reply)) + self._add(0, message)
            opening += self._event("content_part.added", **place, part=_text(""))
        return opening + self._event("output_text.delta", **place, delta=delta.text, logprobs=[])

    def finish(self, whole: Json) -> bytes:
        events = [] if self._in_text else [self._start(whole)]
        for index, item in enumerate(whole["output"]):
            is_open = self._in_text and index == 0
            place = {"item_id": item.get("id"), "output_index": index}
            if not is_open:
                events.append(self._add(index, item))
            if item.get("type") == "message":
                for n, part in enumerate(item["content"]):
                    events += self._part({**place, "content_index": n}, part, is_open and n == 0)
            elif item.get("type") == "function_call":
                text, kind = item["arguments"], "function_call_arguments"
                events.append(self._event(f"{kind}.delta", **place, delta=text))
                events.append(self._event(f"{kind}.done", **place, arguments=text))
            events.append(self._event("output_item.done", output_index=index, item=item))
        return b"".join(events) + self._event(whole["status"], response=whole)

    def fail(self, refusal: GatewayError) -> bytes:
        # The flat fields are the documented event. The SDKs raise only if there is an `error`.
        body = error(refusal)
        flat = {"code": refusal.code, "message": refusal.message, "param": None}
        return named_event("error", sequence_number=self._count, **flat, **body)

    def _start(self, whole: Json) -> bytes:
        blank = {"status": "in_progress", "output": (), "usage": None, "incomplete_details": None}
        steps = ("created", "in_progress")
        return b"".join(self._event(step, response=whole | blank) for step in steps)

    def _add(self, index: int, item: Json) -> bytes:
        if item.get("type") in ("message", "function_call"):
            blank: Json = {"content": []} if item["type"] == "message" else {"arguments": ""}
            item = {**item, **blank, "status": "in_progress"}
        return self._event("output_item.added", output_index=index, item=item)

    def _part(self, place: Json, part: Json, is_open: bool) -> list[bytes]:
        kind = part["type"]
        field, more = ("refusal", {}) if kind == "refusal" else ("text", {"logprobs": ()})
        events = []
        if not is_open:
            events.append(self._event("content_part.added", **place, part={**part, field: ""}))
            events.append(self._event(f"{kind}.delta", **place, **more, delta=part[field]))
        events.append(self._event(f"{kind}.done", **place, **more, **{field: part[field]}))
        return [*events, self._event("content_part.done", **place, part=part)]

    def _event(self, kind: str, **fields: object) -> bytes:
        self._count += 1
        return named_event(f"response.{kind}", sequence_number=self._count - 1, **fields)


RESPONSES = WireServer("responses", _to_chat, _render, _ResponsesWriter, error)
# For a caller that will send back `item_reference`s in place of the output.
RESPONSES_BY_REFERENCE = WireServer(
    "responses", _to_chat, _render_by_reference, _ResponsesWriter, error
)
