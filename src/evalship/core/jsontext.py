"""Between JSON data and the text that models read and write."""

from typing import Any

import msgspec

# A user's function may take or return any object; its `str` stands in where JSON has no form.
encode = msgspec.json.Encoder(enc_hook=str).encode
canonical = msgspec.json.Encoder(enc_hook=str, order="sorted").encode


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
    if isinstance(value, str):
        return value
    return "" if value is None else msgspec.json.format(encode(value), indent=0).decode()
