"""A suite's keys, merged through `extends`, and the file and line that each came from."""

import re
from pathlib import Path
from typing import Any

from evalship.core.documents import Document, as_setting, read_document, require_shallow
from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, as_text
from evalship.suite.settings import key_name


class Sources:
    """Paths in a key are relative to the file that it came from, and errors name that file."""

    def __init__(self, path: Path | None, overrides: Json) -> None:
        self.data: Json = {}
        self.files: list[Path] = []  # The suite's own, then those that it extends.
        self.overridden = set(map(key_name, overrides))
        self._path = path
        self._origins: dict[str, tuple[Path, Document, Any]] = {}
        if path is not None:
            self._read(path, ())
        elif overrides.get("extends"):
            self._read_base(Path(overrides["extends"]), ())
        for key, value in overrides.items():
            if key_name(key) != "cases":  # Cases are checked one at a time, as they are read.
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
                self._read_base(path.parent / name, children)
            except UsageError as error:
                raise error.at(document.where(keys["extends"])) from None
        for name, key in keys.items():
            self.data[name] = as_setting(document.node(key), name)
            self._origins[name] = (path, document, key)

    def _read_base(self, path: Path, children: tuple[Path, ...]) -> None:
        self._read(path, children)
        # A candidate usually extends the suite that names it, and would then name itself.
        self.data.pop("candidate", None)
        self._origins.pop("candidate", None)

    def set_over(self, base: Path) -> set[str]:
        """The keys that come from files which extend `base`. Empty if this suite does not."""
        above = self.files[: self.files.index(base)] if base in self.files else []
        return {key for key, origin in self._origins.items() if origin[0].resolve() in above}

    def set_over_target(self) -> set[str]:
        """The keys that are set over the file that a `target` is inherited from."""
        origin = self._origins.get("target")
        return self.set_over(origin[0].resolve()) if origin else set()

    def where(self, *keys: Any) -> str:
        """The "file:line" of a key, or of an item below it."""
        if not keys or keys[0] not in self._origins:
            return str(self._path or "")
        _, document, written = self._origins[keys[0]]
        return document.where(written, *keys[1:])

    @property
    def trace_url(self) -> str | None:
        """For those who need no more of the suite, since building one may run its code."""
        return self._text("trace", "url") or None

    @property
    def cache_url(self) -> str | None:
        return self._text("cache", "url") or None

    @property
    def candidate(self) -> Path | None:
        """The file that `candidate` names, if that can be a path."""
        name = self._text("candidate", "suite")
        return self.folder("candidate") / name if name and name.isprintable() else None

    def _text(self, key: str, inner: str) -> str:
        """A value under a key, before validation. Blank if it is not there."""
        match self.data.get(key):
            case {**keys}:
                return as_text({key_name(name): it for name, it in keys.items()}.get(inner))
        return ""

    def needs(self, *models: Any) -> tuple[set[str], set[str]]:
        """What an eval of this suite, or of these models, names: each word that could be the
        provider in `provider:name`, and each variable of the environment."""
        keys = [it for key, it in self.data.items() if key not in ("cases", "trace")]
        text = as_text([keys, models])
        variables = re.findall(r'(?:\$\{|"api_key_env": ")(\w+)', text)
        return set(re.findall(r'"(\w+):\S', text)), set(variables)

    def document(self, key: str) -> Document | None:
        return self._origins[key][1] if key in self._origins else None

    def folder(self, key: str) -> Path:
        """What the paths under a key are relative to."""
        path = self._origins[key][0] if key in self._origins else self._path
        return path.parent if path else Path()
