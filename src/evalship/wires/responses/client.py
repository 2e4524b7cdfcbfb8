"""Calling OpenAI's Responses API."""

import re
from typing import Any

from msgspec.json import decode

from evalship.core.jsontext import Json, encode
from evalship.core.messages import (
    assistant_message,
    content_parts,
    pop_token_cap,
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
    only_text,
    optional_text,
    passthrough_params,
    require_text,
    token_count,
    unsupported,
    with_order,
)
from evalship.wires.errors import error_from_json
from evalship.wires.sse import Event

_TARGET = "OpenAI's Responses API"
_PAID_TOOLS = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "shell_call",
)
_MODELS_OWN = ("reasoning", "_call")  # The suffixes of the item types that a model writes.
# Models that can encrypt their reasoning. Others refuse a request that asks for it.
_REASONS = re.compile(r"\b(gpt-[5-9]|o[1-9]\b)(?!.*-chat)")
_FINISHES: dict[str, Outcome] = {
    "completed": "ok",
    "max_output_tokens": "truncated",
    "max_messages": "truncated",
    "reasoning_deadline_exceeded": "truncated",
    "content_filter": "filtered",
}


def _path(model: str, streams: bool) -> str:
    return "/responses"


def _translate(body: Json, model: str, streams: bool) -> Json:
    rest = without_defaults(body, bookkeeping=())
    messages = rest.pop("messages")
    opens = bool(messages) and messages[0]["role"] == "system"
    text = without_nulls(
        format=_flat(rest.pop("response_format", None)), verbosity=rest.pop("verbosity", None)
    )
    reasoning = without_nulls(effort=rest.pop("reasoning_effort", None))
    wants_reasoning = "tools" in rest and _REASONS.search(model)
    sent = without_nulls(
        model=model,
        stream=streams or None,
        store=False,  # As in Chat. Responses would keep the conversation.
        instructions=only_text(messages[0], _TARGET) if opens else None,
        input=[item for message in messages[opens:] for item in _items(message)],
        max_output_tokens=pop_token_cap(rest),
        tools=[_tool(tool) for tool in rest.pop("tools", ())] or None,
        include=["reasoning.encrypted_content"] if wants_reasoning else None,
        tool_choice=_flat(rest.pop("tool_choice", None)),
        text=text | rest.pop("text", {}) or None,
        reasoning=reasoning | rest.pop("reasoning", {}) or None,
    )
    return sent | passthrough_params(rest, _TARGET, has=("parallel_tool_calls",))


def _flat(value: Any) -> Any:
    """Lift the fields that Chat nests under the type's name, as in `function: {name: ...}`."""
    if isinstance(value, dict) and isinstance(value.get(value["type"]), dict):
        return {"type": value["type"], **value[value["type"]]}
    return value


def _tool(tool: Json) -> Any:
    # Tools are strict by default in Responses, but not in Chat.
    return {"strict": False} | _flat(tool) if tool["type"] == "function" else _flat(tool)


def _items(message: Json) -> list[Json]:
    role, content = message["role"], message.get("content")
    if role == "assistant":
        calls = [
            {"type": "function_call", "call_id": call["id"], **call["function"]}
            for call in message.get("tool_calls") or ()
        ]
        thoughts, text = message.get("reasoning_items") or [], only_text(message, _TARGET)
        items = in_order(thoughts, text, calls, lambda t: {"role": role, "content": t})
        # The reasoning comes from the caller, who must not be able to slip instructions in with it.
        return [i for i in items if i.get("role") == role or i["type"].endswith(_MODELS_OWN)]
    if not isinstance(content, str):
        content = [_part(part) for part in content_parts(message)]
    if role == "tool":
        id = message["tool_call_id"]
        return [{"type": "function_call_output", "call_id": id, "output": content}]
    return [{"role": role, "content": content}]


def _part(part: Json) -> Json:
    if part["type"] == "text":
        return {"type": "input_text", "text": part["text"]}
    if part["type"] == "image_url":
        url, detail = part["image_url"]["url"], part["image_url"].get("detail", "auto")
        return {"type": "input_image", "image_url": url, "detail": detail}
    if part["type"] == "file":
        return {"type": "input_file", **part["file"]}
    raise unsupported(f'"{part["type"]}" content', _TARGET)


def _parse(raw: bytes) -> Completion:
    return _completion(decode(raw), raw)


class _ResponsesReader:
    def __init__(self) -> None:
        self.finished = self.closed = False
        self._calls: dict[int, int] = {}  # From an item's index to its place among the calls.
        self._call_count = 0  # Some servers give every item the same index.
        self._items: list[Json] = []
        self._in_commentary = False

    def feed(self, event: Event) -> Delta:
        delta = Delta(wire="responses", raw=event.raw)
        if not event.data or event.data == b"[DONE]":
            return delta
        data = decode(event.data)
        kind = data.get("type", "").removeprefix("response.")
        if kind == "output_text.delta":
            delta.text = require_text(data["delta"])
            delta.answer = "" if self._in_commentary else None
        elif kind in ("reasoning_text.delta", "reasoning_summary_text.delta"):
            delta.reasoning = require_text(data["delta"])
        elif kind == "function_call_arguments.delta":
            function = {"arguments": require_text(data["delta"])}
            delta.tool_calls = [{"index": self._calls[data["output_index"]], "function": function}]
        elif kind == "output_item.added" and data["item"]["type"] == "function_call":
            index = self._calls[data["output_index"]] = self._call_count
            self._call_count += 1
            delta.tool_calls = [{"index": index, **_call(data["item"])}]
        elif kind == "output_item.added" and data["item"]["type"] == "message":
            self._in_commentary = data["item"].get("phase") == "commentary"
        elif kind == "output_item.done":
            self._items.append(data["item"])
        elif kind in ("completed", "incomplete", "failed"):
            # The last event holds the whole reply, though some servers leave out its items.
            body = data["response"] | {"output": data["response"].get("output") or self._items}
            self._result = _completion(body, encode(body))
            self.finished = self.closed = True
        elif kind == "error" or data.get("error"):
            raise error_from_json(data)
        return delta

    def result(self) -> Completion:
        return self._result


def _call(item: Json) -> Json:
    return tool_call(item["call_id"], item["name"], item.get("arguments", ""))


def _reasoning_items(items: list[Json]) -> list[Json]:
    """The reasoning items that the model needs back with a tool's result, to continue."""
    thoughts: list[Json] = []
    order: list[str | int | Json] = []
    for item in items:
        if item["type"] == "message":
            order.append(sum(len(part.get("text", "")) for part in item["content"]))
        elif item["type"] != "reasoning":
            order.append("call" if item["type"] == "function_call" else item)
        # An id alone would be refused, since the provider is told to store nothing.
        elif item.get("encrypted_content") or item.get("content"):
            thoughts.append(without_nulls(**item))
            order.append("thought")
    return with_order(thoughts, order) if "call" in order else []


def _completion(body: Json, raw: bytes) -> Completion:
    if body.get("error"):
        raise error_from_json(body["error"])
    items, usage = body["output"], body.get("usage")
    reason = (body.get("incomplete_details") or {}).get("reason") or body.get("status")
    outcome = finish_outcome(reason, _FINISHES)
    parts = [part for item in items if item["type"] == "message" for part in item["content"]]
    refusal = "".join(part["refusal"] for part in parts if part["type"] == "refusal")
    message = assistant_message(
        (part["text"] for part in parts if part["type"] == "output_text"),
        [_call(item) for item in items if item["type"] == "function_call"],
        refusal=refusal or None,
        reasoning_items=_reasoning_items(items) or None,
    )
    return Completion(
        message,
        "filtered" if refusal else outcome,
        require_text(reason),
        Usage(
            token_count(usage, "input_tokens"),
            token_count(usage, "output_tokens"),
            token_count(usage.get("input_tokens_details"), "cached_tokens"),
            token_count(usage.get("input_tokens_details"), "cache_write_tokens"),
            token_count(usage.get("output_tokens_details"), "reasoning_tokens"),
        )
        if usage
        else None,
        cost_usd=cost_in(usage, any(item["type"] in _PAID_TOOLS for item in items)),
        provider_request_id=optional_text(body.get("id")),
        wire="responses",
        raw=raw,
        served_model=optional_text(body.get("model")),
        tier=optional_text(body.get("service_tier")),
    )


CLIENT = WireClient(_path, _translate, _parse, _ResponsesReader)
