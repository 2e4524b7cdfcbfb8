"""Reading a recorded conversation as Chat messages, whichever API or SDK wrote it.

Unlike the translations in `wires`, this is for reading a run and not for sending it, so it keeps
only text, tool calls and their results. A result that reports an error has `is_error`.
"""

import re
from typing import Any

import msgspec

from evalship.core.jsontext import Json, as_text, encode
from evalship.core.messages import function_of, text_of, without_nulls
from evalship.core.request import listed
from evalship.core.steps import MOST_STEPS

# The second of each pair is LangChain's word.
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
_NOT_SAID = ("reasoning", "item_reference", "mcp_list_tools", "compaction")
_NAMES_A_CALL = re.compile(r"(?i)(tool|function).?(call|use|invocation)s?$|^tool-")


def to_chat(history: Any) -> list[Json]:
    """A history in OpenAI's Chat or Responses format, or Anthropic's, as data or an SDK's objects.

    Raises ValueError for an item that is none of those, since to skip it could hide a tool call.
    """
    items = msgspec.json.decode(encode(history))
    if not isinstance(items, list):
        raise ValueError("a history is a list of messages")
    if len(items) > MOST_STEPS:
        raise ValueError(f"it has {len(items):,} messages, and the most is {MOST_STEPS:,}")
    chat: list[Json] = []
    for number, item in enumerate(items, 1):
        if not (isinstance(item, dict) and _add(item, chat)):
            raise ValueError(
                f"message {number} is not in OpenAI's Chat or Responses format, or Anthropic's"
            )
    return chat


def _add(item: Json, chat: list[Json]) -> bool:
    kind = str(item.get("type"))
    role = _ROLES.get(str(item.get("role") or kind).lower())
    if role == "tool":
        failed = item.get("is_error") or item.get("status") == "error"
        chat.append(_result(item.get("tool_call_id"), item.get("content"), failed, item))
    elif role and not item.keys().isdisjoint(("content", "tool_calls", "function_call")):
        _add_message(role, item, chat)
        return role != "assistant" or not _hides_a_call(item)
    elif kind.endswith("_call_output"):
        chat.append(_result(item.get("call_id"), item.get("output"), item.get("is_error"), item))
    elif kind.endswith("_call"):
        _add_call(kind, item, chat)
    else:
        return kind in _NOT_SAID
    return True


def _hides_a_call(item: Json) -> bool:
    """Whether an answer has a tool call in some other format, such as Bedrock's or Vercel's."""
    if item.get("tool_calls") or item.get("function_call"):
        return False
    parts = [item, item.get("additional_kwargs"), *listed(item.get("content"))]
    for part in (part for part in parts if isinstance(part, dict)):
        kind = str(part.get("type"))
        names = [kind * (not kind.endswith("tool_use")), *filter(part.get, part)]
        if any(map(_NAMES_A_CALL.search, names)):
            return True
    return False


def _add_message(role: str, item: Json, chat: list[Json]) -> None:
    """In Anthropic's format, calls and results are blocks of the content."""
    said, results = [], []
    calls = [_call(call) for call in listed(item.get("tool_calls") or item.get("function_call"))]
    is_listed = bool(calls)  # LangChain has each call in both places.
    for block in listed(item.get("content") or item.get("refusal")):
        kind = str(block.get("type")) if isinstance(block, dict) else ""
        if kind.endswith("tool_use"):
            calls += [] if is_listed else [_call(block)]
        elif kind.endswith("tool_result"):
            id, failed = block.get("tool_use_id"), block.get("is_error")
            results.append(_result(id, block.get("content"), failed, block))
        elif kind not in ("thinking", "redacted_thinking", "reasoning"):
            said.append(text_of([block]) or block.get("refusal") or "" if kind else as_text(block))
    message: Json = {"role": role, "content": "\n".join(filter(None, map(as_text, said)))}
    if role == "assistant":
        chat += [message | without_nulls(tool_calls=calls or None), *results]
    else:
        chat += results + [message] * (bool(said) or not results)


def _add_call(kind: str, item: Json, chat: list[Json]) -> None:
    """In the Responses format, each call is an item. A provider's own tool has no later result."""
    id = item.get("call_id") or item.get("id")
    call = _call({"name": kind.removesuffix("_call"), "input": item.get("action")} | item)
    if not chat or chat[-1]["role"] != "assistant":
        chat.append({"role": "assistant", "content": ""})
    chat[-1].setdefault("tool_calls", []).append(call | {"id": id and str(id)})
    if not item.get("call_id") and kind != "function_call":
        failed = item.get("error") or item.get("status") == "failed"
        chat.append(_result(id, item.get("error") or item.get("output"), failed, {}))


def _call(call: Any) -> Json:
    function = call.get("custom") or function_of(call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call has no name")
    given = (function[key] for key in ("arguments", "args", "input") if function.get(key))
    named = {"name": function["name"], "arguments": as_text(next(given, {}))}
    id = call.get("id")
    return {"id": id and str(id), "type": "function", "function": named}


def _result(id: Any, content: Any, failed: object, item: Json) -> Json:
    message = {"role": "tool", "content": text_of(content) or as_text(content or None)}
    if isinstance(content, int | float):  # Zero and false are results too.
        message["content"] = as_text(content)
    more = without_nulls(tool_call_id=id and str(id), name=item.get("name"))
    return message | more | ({"is_error": True} if failed else {})
