"""Reads a promptfoo config and the files that it names, keeping each value's line for notes."""

import glob
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from evalship.core.documents import MAX_BYTES, Document, Node, read_document
from evalship.core.errors import UsageError
from evalship.core.files import check_size, display_path, read_text
from evalship.core.secrets import scrub

DATA_SUFFIXES = (".json", ".yaml", ".yml")
_CODE = re.compile(r"(?i)\.(py|[cm]?[jt]s|rb|go|sh)(:[\w.:]+)?$|^(package|exec|python):")
_MAX_REFERENCES = 20


class Note(Struct, frozen=True):
    """Something that was left out, or converted with a difference."""

    where: str
    what: str
    why: str


class ConfigPart(Struct):
    """A value in the config, with its "file:line".

    Indexing follows `$ref` and never fails, so `part["options"]["prefix"].value` is None if
    either key is missing. A missing value has its parent's line.
    """

    config: "Config"
    value: Any
    where: str
    node: Node | None = None
    document: Document | None = None

    def __getitem__(self, key: str | int) -> "ConfigPart":
        return self.config.follow(self.child(key))

    def child(self, key: Any) -> "ConfigPart":
        """Like indexing, but it does not follow `$ref`."""
        try:
            value = self.value[key] if isinstance(self.value, dict | list) else None
            if self.node is None or self.document is None:
                return ConfigPart(self.config, value, self.where)
            node = self.node.parts[key]  # type: ignore[index]
        except (LookupError, TypeError):
            return ConfigPart(self.config, None, self.where)
        return ConfigPart(
            self.config, value, f"{self.document.name}:{node.line}", node, self.document
        )

    def listed(self) -> list["ConfigPart"]:
        """The items of a list, or this one value."""
        if isinstance(self.value, list):
            return [self[index] for index in range(len(self.value))]
        return [] if self.value is None else [self]

    def entries(self) -> dict[str, "ConfigPart"]:
        if not isinstance(self.value, dict | None):
            raise UsageError(f"it should be a mapping, and is {self.value!r:.40}.", self.where)
        return {key: self[key] for key in self.value or ()}

    def names_file(self) -> bool:
        return isinstance(self.value, str) and self.value.startswith("file://")

    def loaded(self) -> "ConfigPart":
        """The content of the file, if this is a file:// reference. Otherwise this part itself."""
        if not self.names_file():
            return self
        first, *more = self.config.files(self.value)
        if more:
            raise UsageError(f"{self.value} matches several files.")
        return self.config.read(first)


class Config:
    """A config, and the notes made while converting it. Notes are dict keys, so none repeats."""

    def __init__(self, path: Path) -> None:
        if _CODE.search(path.name):
            raise UsageError("this config is code, which is never run. Save it as YAML.", str(path))
        self.folder = path.parent
        self.left_out: dict[Note, None] = {}
        self.changed: dict[Note, None] = {}
        self.read = cache(self._read)
        self.root = self._data(path)
        known = {"prompts", "providers", "targets", "tests", "scenarios"}
        if not isinstance(self.root.value, dict) or not known & self.root.value.keys():
            raise UsageError(
                "this is not a promptfoo config: it has no prompts, providers or tests.", str(path)
            )

    def leave_out(self, part: ConfigPart, what: str, why: str) -> None:
        self.left_out[Note(part.where, scrub(what), scrub(why))] = None

    def note_change(self, part: ConfigPart, what: str, why: str) -> None:
        self.changed[Note(part.where, what, why)] = None

    @contextmanager
    def or_leave_out(self, part: ConfigPart, what: str) -> Iterator[None]:
        """A UsageError raised inside becomes a note, and the import goes on."""
        try:
            yield
        except UsageError as error:
            self.leave_out(part, what, error.message if error.where == part.where else str(error))

    def leave_out_others(self, part: ConfigPart, handled: Collection[str], kind: str) -> None:
        """Note each key of a mapping that is not in `handled` and is not empty."""
        for key, entry in part.entries().items():
            if key not in handled and entry.value not in (None, [], {}):
                self.leave_out(entry, f"{kind} {key}", "it has no counterpart.")

    def files(self, reference: str) -> list[Path]:
        """The files that a path or glob names. It refuses code, and any outside the project."""
        name = reference.removeprefix("file://").replace("\\", "/")
        if _CODE.search(name):
            raise UsageError("it is code, which is never run.")
        if "://" in name or "\0" in name:
            raise UsageError("it is not a local file. Download it, and import again.")
        matches = glob.glob(name, root_dir=self.folder, recursive=True)  # noqa: PTH207
        paths = [path for match in sorted(matches) if (path := self.folder / match).is_file()]
        if not paths:
            raise UsageError(f"there is no file {display_path(self.folder / name)}.")
        # What is read gets copied into suites, which are committed and sent to models.
        roots = (self.folder.resolve(), Path.cwd())
        if not all(any(map(path.resolve().is_relative_to, roots)) for path in paths):
            raise UsageError(f"{name} is outside the project. Import from a folder above it.")
        if any(_CODE.search(path.name) for path in paths):
            raise UsageError("it matches code, which is never run.")
        return paths

    def follow(self, part: ConfigPart) -> ConfigPart:
        """What a `$ref` points to, or the part itself if it has none."""
        start = part
        for _ in range(_MAX_REFERENCES):
            if not isinstance(part.value, dict) or not isinstance(part.value.get("$ref"), str):
                return part
            beside = {key: value for key, value in part.value.items() if key != "$ref"}
            name, _, pointer = part.value["$ref"].partition("#")
            part = self.read(self.files(name)[0]) if name else self.root
            for key in filter(None, pointer.split("/")):
                key = key.replace("~1", "/").replace("~0", "~")
                part = part.child(
                    int(key) if isinstance(part.value, list) and key.isdecimal() else key
                )
            if part.value is None:
                break
            if beside and isinstance(part.value, dict):
                part = ConfigPart(self, part.value | beside, start.where)
        raise UsageError(f'$ref "{start.value["$ref"]}" leads nowhere. Correct it.', start.where)

    def _read(self, path: Path) -> ConfigPart:
        if path.suffix.lower() in DATA_SUFFIXES:
            return self._data(path)
        return ConfigPart(self, self.text(path), str(path))

    def _data(self, path: Path) -> ConfigPart:
        document = read_document(path)
        return ConfigPart(self, document.data, document.where(), document.root, document)

    def text(self, path: Path) -> str:
        check_size(path, MAX_BYTES, "Shorten it.")
        return read_text(path)
