"""Finding messages, tool results and chunks in the values that emitters record.

An emitter records whatever its framework had at hand: a provider's request, its own classes as
JSON, or one attribute for each field. Each is rewritten here as a shape that core/history.py reads.
"""

from contextlib import suppress
from typing import Any

import msgspec

from evalship.core.history import to_chat
from evalship.core.jsontext import Json, as_text
from evalship.core.messages import text_of
from evalship.core.request import Chunk, listed

# The keys under which a request, a response or a framework's state holds its messages.
_HOLDERS = (
    *("messages", "message", "choices", "candidates", "generations", "contents"),
    *("output", "outputs", "input", "inputs", "prompt", "update", "kwargs", "data"),
)
_SAID = frozenset(("content", "contents", "parts", "tool_calls", "function_call", "refusal"))
_LANGCHAIN_TYPES = ("human", "ai", "system", "tool", "AIMessageChunk")
_ROLES = {"model": "assistant", "AIMessageChunk": "assistant"}
_CALL_TYPES = ("tool_call", "tool-call")
_RESULT_TYPES = ("tool_call_response", "tool-result")
_MAX_VALUES = 200_000
_MAX_KEY_PARTS = 12


def parsed(value: Any) -> Any:
    """The data in an attribute that holds JSON. Any other value is unchanged, as is a huge one."""
    if type(value) is str and value.startswith(("{", "[", '"')):
        if len(value) > _MAX_VALUES and value.count(",") > _MAX_VALUES:
            return value
        try:
            return msgspec.json.decode(value)
        except (ValueError, RecursionError):
            pass
    return value


def unflatten(attributes: Json, prefix: str) -> list[Any]:
    """The list that attributes such as `PREFIX.0.message.role` spell out."""
    tree: Json = {}
    for key, value in attributes.items():
        if key.startswith(prefix):
            *path, last = key[len(prefix) :].split(".", _MAX_KEY_PARTS)
            branch = tree
            for name in path:
                if type(branch.get(name)) is not dict:
                    branch[name] = {}
                branch = branch[name]
            branch[last] = value
    return _in_order(tree)


def _in_order(items: Any) -> list[Any]:
    """A list, given as one or as a mapping from positions."""
    if not isinstance(items, dict):
        return listed(items)
    return [items[at] for at in sorted(filter(str.isdecimal, items), key=lambda at: (len(at), at))]


def messages_in(value: Any) -> list[Json]:
    """The Chat messages in a value, which has none if it is of no known shape."""
    items: list[Json] = []
    if value:
        _collect(value, items)
    try:
        return to_chat(items) if items else items
    except ValueError:
        chat: list[Json] = []
        for item in items:  # A span cannot be sent again, so keep what can be read.
            with suppress(ValueError):
                chat += to_chat([item])
        return chat


def messages_or_text(value: Any, role: str) -> list[Json]:
    """As `messages_in`, where the value may also be what one role said."""
    if found := messages_in(value):
        return found
    if isinstance(value, dict):
        keys = ("prompt", "input", "contents", "text", "choices", "generations")
        value = next((value[key] for key in keys if value.get(key)), value)
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict) and not {"text", "type"} & value.keys():
        value = as_text(value or None)  # A structured answer, or a template's variables.
    elif isinstance(value, str) and value.startswith(("[{", '{"', "__REDACTED__")):
        return []  # JSON that the SDK's limit on length has cut short, or hidden text.
    return messages_in({"role": role, "content": value}) if value else []


def system_prompt_in(request: Any) -> Any:
    """The instructions that a provider's request holds apart from its messages."""
    if not isinstance(request, dict):
        return None
    config = request.get("config")
    gemini = config.get("system_instruction") if isinstance(config, dict) else None
    return request.get("system") or request.get("instructions") or gemini


def _collect(value: Any, items: list[Json]) -> None:
    if isinstance(value, list):
        for item in value:
            _collect(item, items)
    elif isinstance(value, dict):
        kind = value.get("type")
        if ("role" in value or kind in _LANGCHAIN_TYPES) and not _SAID.isdisjoint(value):
            _add_message(value, items)
        elif isinstance(kind, str) and kind.endswith(("_call", "_call_output")):
            items.append(value)
        elif isinstance(content := value.get("content"), dict) and "parts" in content:
            _add_message({"role": "assistant"} | content, items)
        else:
            before = len(items)
            for key in _HOLDERS:
                if held := value.get(key):
                    # A second choice is another answer to the same request.
                    is_choice = key in ("choices", "candidates") and isinstance(held, list)
                    _collect(held[0] if is_choice else held, items)
                    if len(items) > before:
                        return


def _add_message(message: Json, items: list[Json]) -> None:
    role = str(message.get("role") or message.get("type"))
    role = _ROLES.get(role, role)
    content = message.get("parts") or message.get("contents") or message.get("content")
    if "contents" in message:
        content = [_field(part, "message_content") for part in _in_order(content)]
    elif type(content) is str and content.startswith('[{"'):
        content = _blocks_in(content)
    if role == "tool" and _field(content, "type") == "function":
        return  # Langfuse lists the tools on offer as messages.
    item = {**message, "role": role}
    item["content"] = blocks = content if type(content) is str else [*map(_block, listed(content))]
    if role == "tool":
        item.setdefault("tool_call_id", message.get("id"))
        if any(_field(block, "type") == "tool_result" for block in listed(blocks)):
            item["role"] = "user"
        elif not isinstance(content, str | None):
            item["content"] = text_of(blocks) or content
    if calls := message.get("tool_calls"):
        item["tool_calls"] = [_field(one, "tool_call") or one for one in _in_order(parsed(calls))]
    item.pop("parts", None)
    items.append(item)


def _blocks_in(text: str) -> Any:
    """Some emitters write a message's parts as JSON text. A user's own JSON stays text."""
    parts = parsed(text)
    known = ("text", "image_url", "tool_use", "tool_result")
    is_parts = isinstance(parts, list) and all(
        isinstance(part, dict)
        and (part.get("type") in known or ({*part} <= {"text", "toolUse", "toolResult"}))
        for part in parts
    )
    return parts if is_parts else text


def _block(part: Any) -> Any:
    """A part of a message as Anthropic would have it."""
    if not isinstance(part, dict):
        return part or ""
    kind = part.get("type")
    if kind == "text":
        return {"type": "text", "text": as_text(part.get("text") or part.get("content"))}
    if kind in _CALL_TYPES:
        call, result = part, None
    elif kind in _RESULT_TYPES:
        call, result = None, part
    elif kind == "tool_use" and "name" not in part:
        return ""  # OpenInference marks the place of a call that it lists apart.
    elif kind:
        return part
    else:  # Gemini's and Bedrock's parts have no type.
        call = _first(part, "function_call", "functionCall", "toolUse")
        result = _first(part, "function_response", "functionResponse", "toolResult")
    if not isinstance(found := call or result, dict):
        return "" if part.get("thought") else as_text(part.get("text"))
    id, name = _first(found, "id", "toolCallId", "toolUseId"), _first(found, "name", "toolName")
    if call:
        arguments = _first(found, "arguments", "args", "input")
        return {"type": "tool_use", "id": id, "name": name, "input": arguments}
    value, failed = tool_result(_first(found, "response", "result", "output", "content"))
    failed = failed or found.get("status") == "error" or bool(found.get("isError"))
    block = {"type": "tool_result", "tool_use_id": id, "name": name, "is_error": failed}
    return block | {"content": as_text(value)}


def tool_result(value: Any) -> tuple[Any, bool]:
    """What a tool returned, out of its framework's wrapping, and whether that reports an error."""
    if type(value) not in (dict, list):
        return value, False
    match value:
        case {"type": "tool" | "ToolMessage", "content": content}:  # LangChain.
            return tool_result(content)[0], value.get("status") == "error"
        case {"type": "tool", "data": dict(inner)} | {"lc": 1, "kwargs": dict(inner)}:
            return tool_result({"type": "tool"} | inner)
        case {"output": {"type": "tool"} | {"lc": 1} as inner}:
            return tool_result(inner)
        case {"raw_output": output, "tool_name": _}:  # LlamaIndex.
            return output, bool(value.get("is_error"))
        case {"content": list(parts), "isError": failed}:  # MCP.
            return tool_result(parts)[0], bool(failed)
        case {"type": "text" | "json" | "error-text" | "error-json" as kind, "value": output}:
            return output, kind.startswith("error")  # Vercel.
        case [{"role": "tool", "parts": [{"response": response}]}]:  # Strands.
            return tool_result(response)
        case [{"text": str(text), **rest}] if rest in ({}, {"type": "text"}):
            return text, False
    return value, False


def tool_arguments(value: Any) -> Any:
    """A tool's arguments, out of its framework's wrapping."""
    match value:
        case {"input_str": _, "inputs": dict(named)}:
            return named
        case {"kwargs": dict(named), **rest} if not any(rest.values()):
            return named
    return value


def app_arguments(value: Any) -> Any:
    """A function's arguments as a decorator recorded them. A lone one stands for itself."""
    match value:
        case {"args": list(given), "kwargs": dict(named)} if len(given) + len(named) < 2:
            return next(iter(given or named.values()), None)
    return value


def chunks_in(value: Any) -> list[Chunk] | None:
    """The documents that a retriever returned. None if they were not recorded."""
    if isinstance(value, dict):
        keys = ("documents", "output", "results", "chunks")
        value = next((value[key] for key in keys if key in value), value)
    return None if value is None else [_chunk(item) for item in listed(value)]


def _chunk(item: Any) -> Chunk:
    item = _field(item, "document") or _field(item, "kwargs") or _field(item, "node") or item
    if not isinstance(item, dict):
        return Chunk(as_text(item))
    id = _first(item, "id", "id_")
    if id is None and isinstance(metadata := parsed(item.get("metadata")), dict):
        id = _first(metadata, "id", "chunk_id")
    text = _first(item, "content", "page_content", "pageContent", "text")
    return Chunk(as_text(text), as_text(id) or None)


def _first(fields: Json, *names: str) -> Any:
    for name in names:
        if (value := fields.get(name)) is not None:
            return value
    return None


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None
