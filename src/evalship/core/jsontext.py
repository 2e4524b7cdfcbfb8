"""Converting between JSON data and the text that models read and write."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

Json = dict[str, Any]

_PYTHON_TEXT = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"|(?P<unclosed>['"].*)""", re.S)
# NumPy puts no commas between texts, and from version 2 writes one in a list as np.str_('a').
_ONLY_TEXTS = re.compile(r"\[(?:[\s,]|'|np\.str_\('\))*+\]")


def _to_builtin(value: Any) -> Any:
    """JSON data for any object that a user's function takes or returns, or else its `str`."""
    if hasattr(value, "model_dump"):  # Pydantic's models, and so the SDKs' messages.
        return value.model_dump(mode="json")
    return value.tolist() if hasattr(value, "tolist") else str(value)


encode = msgspec.json.Encoder(enc_hook=_to_builtin, decimal_format="number").encode
canonical = msgspec.json.Encoder(
    enc_hook=_to_builtin, decimal_format="number", order="sorted"
).encode


def to_data(value: object) -> Any:
    """A copy as the data that `encode` would write. It shares its strings with the value."""
    try:
        return msgspec.to_builtins(value, enc_hook=_to_builtin, str_keys=True)
    except TypeError:  # Only `encode` takes a key such as None or True.
        return msgspec.json.decode(encode(value))


def parse_json(text: str) -> Any:
    """The JSON in a reply, bare or in one code fence. Raises ValueError for anything else."""
    text = text.strip()
    if text.startswith(("```", "~~~")) and text.endswith(text[:3]):
        text = text.strip(text[0]).lstrip(" ")
        if text[:4].lower() == "json":
            text = text[4:]
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def parse_list(text: str) -> list[Any] | None:
    """The list in a table's cell, as JSON, Python or NumPy writes it. None if it is not one."""
    text = text.strip()
    if not (text.startswith("[") and text.endswith("]")):
        return None
    with suppress(ValueError):
        return list(parse_json(text))
    from ast import literal_eval

    if _ONLY_TEXTS.fullmatch(_PYTHON_TEXT.sub(lambda it: "?" if it["unclosed"] else "'", text)):
        # Python would join texts that have no comma between them.
        text = f"[{','.join(item[0] for item in _PYTHON_TEXT.finditer(text))}]"
    with (
        suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError),
        warnings.catch_warnings(action="ignore"),  # About a backslash that escapes nothing.
    ):
        items = literal_eval(text)
        if isinstance(items, list) and ... not in items:
            return items
    return None


def as_text(value: object) -> str:
    """Any value as text: a string is kept, None is blank, and other data becomes JSON."""
    if type(value) is str:
        return value
    if value is None or isinstance(value, bytes):
        return (value or b"").decode(errors="replace")
    data = encode(value)
    if data.startswith(b'"'):  # An enum's member, a date or a path.
        return msgspec.json.decode(data, type=str)
    return msgspec.json.format(data, indent=0).decode()


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def map_strings(data: Any, convert: Callable[[str], Any]) -> Any:
    """A copy of the data, with every string but the keys converted."""
    if isinstance(data, dict):
        return {key: map_strings(value, convert) for key, value in data.items()}
    if isinstance(data, list):
        return [map_strings(item, convert) for item in data]
    return convert(data) if isinstance(data, str) else data
