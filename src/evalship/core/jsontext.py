"""Between JSON data and the text that models read and write."""

from typing import Any

import msgspec


def _plain(value: Any) -> Any:
    """A user's function may take or return any object. Its `str` is the last resort."""
    if hasattr(value, "model_dump"):  # Pydantic's models, and so the SDKs' messages.
        return value.model_dump(mode="json")
    return value.tolist() if hasattr(value, "tolist") else str(value)


encode = msgspec.json.Encoder(enc_hook=_plain, decimal_format="number").encode
canonical = msgspec.json.Encoder(enc_hook=_plain, decimal_format="number", order="sorted").encode


def parse_json(text: str) -> Any:
    """The JSON in a reply, bare or in one code fence. Raises ValueError for anything else."""
    text = text.strip()
    if text.startswith("```") and text.endswith("```"):
        text = text[3:-3]
        if text[:4].lower() == "json":
            text = text[4:]
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def as_text(value: object) -> str:
    """Text as it is, nothing as blank, and other data as JSON."""
    if type(value) is str:
        return value
    if value is None or isinstance(value, bytes):
        return (value or b"").decode(errors="replace")
    data = encode(value)
    if data.startswith(b'"'):  # An enum's member, a date or a path.
        return msgspec.json.decode(data, type=str)
    return msgspec.json.format(data, indent=0).decode()
