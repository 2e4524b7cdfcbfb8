"""Reads a config's prompts, and converts them to Jinja."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from evalship.core.documents import Document
from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text, map_strings, parse_json
from evalship.core.messages import is_chat
from evalship.promptfoo.config import Config, ConfigPart
from evalship.promptfoo.templates import render, to_jinja
from evalship.promptfoo.tests import ConfigTest
from evalship.suite import ROLES

_PATH = re.compile(r"(file|portkey|langfuse|helicone)://.*|exec:.*|[^\s{]+\.\w{1,5}(:[\w.]+)?")


class ConfigPrompt(Struct):
    part: ConfigPart
    label: str
    content: Any  # Jinja: one text, or chat messages that hold it.

    @property
    def texts(self) -> list[str]:
        found: list[str] = []
        map_strings(self.content, found.append)
        return found

    @property
    def spec(self) -> Any:
        """The value of a suite's `prompt`. None if a message has more than a role and a text."""
        if isinstance(self.content, str):
            return self.content
        for turn in self.content:
            if len(turn) != 2 or turn["role"] not in ROLES or type(turn.get("content")) is not str:
                return None
        return [{turn["role"]: turn["content"]} for turn in self.content]

    def sent(self, test: ConfigTest) -> Any:
        """The text or messages that promptfoo would send."""
        result = render(self.content, test.vars)
        if not isinstance(result, str):
            return result
        options = {key: part.value for key, part in test.options.items()}
        result = as_text(options.get("prefix")) + result + as_text(options.get("suffix"))
        return _messages(result) or result


def read_prompts(config: Config) -> list[ConfigPrompt]:
    listing, prompts = config.root["prompts"], []
    if listing.value is None:
        return [ConfigPrompt(config.root, "", "{{ prompt }}")]
    if isinstance(listing.value, dict) and not listing.value.keys() & {"raw", "id"}:
        named = listing.entries().items()
        listing = ConfigPart(config, [{"id": k, "label": v.value} for k, v in named], listing.where)
    for part in listing.listed():
        with config.or_leave_out(part, "a prompt"):
            source = part["raw"].value or part["id"].value or part.value
            if isinstance(part.value, dict):
                config.leave_out_others(part, ("raw", "id", "label", "config"), "the prompt key")
            for label, text in _texts(config, as_text(source)):
                content = map_strings(_messages(text) or text, to_jinja)
                prompts.append(ConfigPrompt(part, as_text(part["label"].value) or label, content))
    return prompts


def _texts(config: Config, source: str) -> Iterator[tuple[str, str]]:
    """The label and text of each prompt in `source`, which is a prompt or names files of them."""
    if not _PATH.fullmatch(source):
        yield "", source
        return
    for path in config.files(source):
        suffix, text = path.suffix.lower(), config.text(path)
        if suffix == ".csv":
            raise UsageError("prompts in a table are not read. Put each in a file of its own.")
        if suffix == ".txt":
            texts = re.split(r"(?m)^[ \t]*---[ \t]*$", text)
        elif suffix in (".yaml", ".yml"):
            texts = [re.sub(r"\A(?:\s*(?:#.*|---)\n)+", "", text)]
        else:
            texts = text.split("\n") if suffix == ".jsonl" else [text]
        trim = suffix not in (".md", ".j2")
        yield from ((path.stem, it.strip() if trim else it) for it in texts if it.strip())


def _messages(text: str) -> Any:
    """The chat messages that a text spells out in JSON or YAML, if it does."""
    try:
        if text.lstrip().startswith(("- role:", "- content:")):
            data = Document(text + "\n", Path()).data
        else:
            data = parse_json(text) if text.lstrip().startswith("[") else None
    except (ValueError, UsageError):
        return None
    return data if is_chat(data) else None
