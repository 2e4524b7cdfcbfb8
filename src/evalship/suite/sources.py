"""A suite's keys, through `extends`: where each was written, and whether it is valid."""

from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from evalship.core.documents import Document, as_setting, read_document, require_shallow
from evalship.core.errors import UsageError, unknown
from evalship.core.jsontext import Json, as_text
from evalship.core.settings import CacheSettings, Settings

T = TypeVar("T", bound=Settings)
Keys = tuple[str | int, ...]

_WORDS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_BELONGS_UNDER = {
    **dict.fromkeys(("temperature", "max_tokens", "tools", "response_format", "seed"), "params"),
    **dict.fromkeys(("base_url", "api_key_env", "token_function", "headers"), "models"),
    **dict.fromkeys(("price", "limits"), "models"),
    "system": "prompt",
}
_EXAMPLES = {"target": '{python: "app.py:answer"}', "command": "[node, app.js]"}
_TYPE_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


def key_name(key: object) -> str:
    """A key as the settings spell it, however it was capitalised or joined."""
    return str(key).strip().lower().replace("-", "_").replace(" ", "_")


def validate(data: object, kind: type[T], where: Callable[..., str]) -> T:
    """`where(*keys)` gives the file and line of a key."""
    settings: T = _SettingsReader(where).read(data, kind, ())
    return settings


class _SettingsReader:
    def __init__(self, where: Callable[..., str]) -> None:
        self._where = where

    def read(self, value: Any, hint: Any, keys: Keys) -> Any:
        options = _options(hint)
        if Any in options or (value is None and NoneType in options):
            return value
        for option in options:
            origin, inner = get_origin(option), get_args(option)
            if isinstance(option, type) and issubclass(option, Settings):
                if option is CacheSettings and isinstance(value, bool):
                    value = "auto" if value else "off"
                if option is CacheSettings and isinstance(value, str):
                    value = {"mode": value}
                if isinstance(value, Mapping):
                    return self._settings(value, option, keys)
            elif origin is dict and isinstance(value, Mapping):
                return {
                    self.read(key, inner[0], (*keys, key)): self.read(item, inner[1], (*keys, key))
                    for key, item in value.items()
                }
            elif origin is list and isinstance(value, list | tuple):
                return [self.read(item, inner[0], (*keys, at)) for at, item in enumerate(value)]
        if get_origin(options[0]) is list and len(options) == 1:  # One item, without its dash.
            return [self.read(value, get_args(options[0])[0], keys)]
        return self._scalar(value, options, keys)

    def _settings(self, data: Mapping[Any, Any], kind: type[Settings], keys: Keys) -> Settings:
        hints, values, seen = kind.__annotations__, {}, set()
        for key, value in data.items():
            name, where = key_name(key), self._where(*keys, key)
            if name not in hints:
                place = _BELONGS_UNDER.get(name) if not keys else None
                hint = f'"{key}" belongs under "{place}".' if place else unknown("key", key, hints)
                raise UsageError(hint, where)
            if name in seen:
                raise UsageError(f'"{name}" is given twice. Remove one.', where)
            seen.add(name)
            if value is not None:  # A key with nothing after it has its default.
                values[name] = self.read(value, hints[name], (*keys, key))
        fields = kind.__struct_fields__
        for name in fields[: len(fields) - len(kind.__struct_defaults__)]:
            if name not in values:
                meaning = get_args(hints[name])[-1].description
                raise UsageError(f'{_name(keys)} needs "{name}". {meaning}', self._where(*keys))
        return kind(**values)

    def _scalar(self, value: Any, options: list[Any], keys: Keys) -> Any:
        for option in options:
            if option is str and isinstance(value, int | float | PurePath):
                return as_text(value)
            if option is bool and str(value).lower() in _WORDS:
                return _WORDS[str(value).lower()]
            if get_origin(option) is Literal and key_name(value) in get_args(option):
                return key_name(value)
            if _bare(option) in _TYPE_NAMES and (option is bool or not isinstance(value, bool)):
                try:
                    return msgspec.convert(value, option, strict=False)
                except msgspec.ValidationError:
                    continue
        wanted = dict.fromkeys(_describe(option) for option in options if option is not NoneType)
        shown = _describe(type(value)) if isinstance(value, dict | list) else f'"{str(value)[:40]}"'
        message = f"{_name(keys)} must be {' or '.join(wanted)}, not {shown}."
        if example := _EXAMPLES.get(str(keys[-1])):
            message += f" Write it as {example}."
        raise UsageError(message, self._where(*keys))


def _options(hint: Any) -> list[Any]:
    """The alternatives of a type. Numbers keep their bounds."""
    if get_origin(hint) is Annotated and _bare(hint) not in (int, float):
        return _options(_bare(hint))
    if get_origin(hint) in (Union, UnionType):
        return [option for part in get_args(hint) for option in _options(part)]
    return [hint]


def _bare(hint: Any) -> Any:
    return get_args(hint)[0] if get_origin(hint) is Annotated else hint


def _describe(option: Any) -> str:
    if get_origin(option) is Literal:
        return " or ".join(f'"{word}"' for word in get_args(option))
    if _bare(option) not in _TYPE_NAMES:
        return "a list" if list in (option, get_origin(option)) else "a mapping"
    text = _TYPE_NAMES[_bare(option)]
    for meta in get_args(option)[1:]:
        for bound, words in ((meta.ge, "from"), (meta.gt, "above"), (meta.le, "to")):
            text += "" if bound is None else f" {words} {bound}"
    return text


def _name(keys: Keys) -> str:
    names = [key for key in keys if isinstance(key, str)]
    return f'"{".".join(names)}"' if names else "a suite"


class Sources:
    """A suite's keys, each with the file that it came from, for paths and for messages."""

    def __init__(self, path: Path | None, overrides: Json) -> None:
        self.data: Json = {}
        self.files: list[Path] = []  # The suite's own, then those that it extends.
        self._path = path
        self._origins: dict[str, tuple[Path, Document, Any]] = {}
        if path is not None:
            self._read(path, ())
        elif overrides.get("extends"):
            self._read(Path(overrides["extends"]), ())
        for key, value in overrides.items():
            if key_name(key) != "cases":  # Each of those is looked at as it is read.
                require_shallow(value, key)
            self.data[key_name(key)] = value
            self._origins.pop(key_name(key), None)

    def _read(self, path: Path, children: tuple[Path, ...]) -> None:
        document = read_document(path)
        self.files.append(path.resolve())
        if not isinstance(document.data, dict):
            raise UsageError(
                'a suite is a mapping with keys such as "model", "prompt" and "cases". '
                "`evalship init` writes one to start from.",
                document.where(),
            )
        keys: dict[str, Any] = {}
        for key in document.data:
            if keys.setdefault(key_name(key), key) != key:
                raise UsageError(f'"{key}" is given twice. Remove one.', document.where(key))
        if "extends" in keys and isinstance(name := document.data[keys["extends"]], str):
            children += (path.resolve(),)
            try:
                if not name.isprintable():
                    raise UsageError(f"{name!r} is not a path.")
                if (path.parent / name).resolve() in children:
                    raise UsageError(f'"{name}" leads back to this suite. Remove one "extends".')
                self._read(path.parent / name, children)
            except UsageError as error:
                raise error.at(document.where(keys["extends"])) from None
        for name, key in keys.items():
            self.data[name] = as_setting(document.node(key), name)
            self._origins[name] = (path, document, key)

    def where(self, *keys: Any) -> str:
        """The "file:line" of a key, or of an item below it."""
        if not keys or keys[0] not in self._origins:
            return str(self._path or "")
        _, document, written = self._origins[keys[0]]
        return document.where(written, *keys[1:])

    def document(self, key: str) -> Document | None:
        return self._origins[key][1] if key in self._origins else None

    def folder(self, key: str) -> Path:
        """What the paths under a key are relative to."""
        path = self._origins[key][0] if key in self._origins else self._path
        return path.parent if path else Path()
