"""A suite's version: hashes of just what decides its replies, the same on every machine."""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from hashlib import sha256
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import asdict

from evalship.checks import Check
from evalship.core.errors import warn
from evalship.core.jsontext import Json, as_text, canonical
from evalship.core.request import listed
from evalship.core.settings import ModelSettings, When

_FEATURE_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")  # Others may be keys.
_first_code: WeakKeyDictionary[object, list[str]] = WeakKeyDictionary()  # By function.


def digest(data: object) -> str:
    return sha256(stable_bytes(data)).hexdigest()[:8]


def stable_bytes(data: object) -> bytes:
    try:
        text = canonical(data)
    except (TypeError, UnicodeError):  # Keys that are not all text cannot be sorted.
        text = ascii(data).encode()
    # A checkout on Windows changes the line ends inside a text, which edits nothing.
    return text.replace(rb"\r\n", rb"\n")


def of_vars(variables: Json) -> Any:
    """A template prints a mapping in its order, so the order inside a variable counts."""
    return {name: _plain(value, ordered=True) for name, value in variables.items()}


def of_params(params: Any) -> Any:
    """A model writes the `properties` of a schema in their order, so that order counts."""
    if isinstance(params, dict):
        items = {str(key): of_params(value) for key, value in params.items()}
        if isinstance(properties := items.get("properties"), dict):
            items["properties"] = list(properties.items())
        return items
    if isinstance(params, list | tuple):
        return [of_params(item) for item in params]
    return int(params) if isinstance(params, float) and params.is_integer() else _plain(params)


def of_model(model: ModelSettings) -> Any:
    headers = {name.lower(): value for name, value in model.headers.items()}
    return model.id, of_params(model.params), model.api, [*map(headers.get, _FEATURE_HEADERS)]


def of_condition(when: When) -> Any:
    given = asdict(when) | {"has": sorted(listed(when.has))}
    return _plain({key: value for key, value in given.items() if value not in (None, [], {})})


def of_guard(guard: Check) -> Any:
    written = {key: value for key, value in guard.fingerprint.items() if key != "name"}
    if guard.function:
        written["python"] = _of_function(guard.function, guard.reference, guard.folder)
    return _plain(written)


def _plain(value: Any, *, ordered: bool = False) -> Any:
    """JSON data, without the memory address that an object's default text has."""
    if isinstance(value, dict):
        items = {as_text(key): _plain(item, ordered=ordered) for key, item in value.items()}
        return {"": list(items.items())} if ordered else items
    if isinstance(value, set | frozenset):
        return sorted(map(digest, map(_plain, value)))
    if isinstance(value, list | tuple):
        return [_plain(item, ordered=ordered) for item in value]
    return type(value).__qualname__ if " at 0x" in str(value) and type(value) is not str else value


def _of_function(function: Callable[..., Any], reference: Any, folder: Path) -> Any:
    """Its name, the values bound to it, and the code of its file and of the files that it uses."""
    source, _, name = reference.rpartition(":") if isinstance(reference, str) else ("", "", "")
    bound: list[Any] = []
    while isinstance(function := inspect.unwrap(function), partial):
        bound += [function.args, function.keywords]
        function = function.func
    owner = function if inspect.isroutine(function) else type(function)
    files = [folder / source] if source.endswith(".py") else []
    with suppress(TypeError):  # A built-in function has no file.
        files = files or [Path(inspect.getfile(sys.modules.get(source, owner)))]
    if not name:  # It was passed from Python, and may be one of many that a factory has made.
        name = getattr(owner, "__qualname__", "")
        with suppress(OSError, TypeError):
            bound.append(inspect.getsource(owner) if "<lambda>" in name else None)
        with suppress(TypeError, ValueError):
            closed = inspect.getclosurevars(function).nonlocals.values()
            bound += [value for value in closed if isinstance(value, str | int | float | tuple)]
    code = _of_code([file.resolve() for file in files], folder.resolve())
    with suppress(TypeError):  # A built-in function takes no weak reference.
        # Python imports a file once, so what runs after an edit is not the new version.
        if (first := _first_code.setdefault(owner, code)) != code:
            warn(f"the code of the guard {name}() was edited after its import. Restart to use it.")
            bound.append(first)
    return name, bound, code


def _of_code(files: list[Path], folder: Path) -> list[str]:
    seen: dict[Path, str] = {}
    while files:
        if (file := files.pop()) not in seen:
            with suppress(OSError, SyntaxError, ValueError, RecursionError):
                seen[file], imports = _parse(file.read_bytes())
                files += (found for it in imports for found in _imported(*it, file, folder))
    return sorted(seen.values())


@lru_cache(maxsize=256)
def _parse(source: bytes) -> tuple[str, list[tuple[int, str]]]:
    """A hash that ignores comments and layout, and each import with its number of leading dots."""
    tree = ast.parse(source)
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, f"{node.module or ''}.{alias.name}") for alias in node.names]
    return digest(_syntax(tree)), imports


def _syntax(node: Any) -> Any:
    """`ast.dump`, without the empty fields and pieces of f-strings that vary between Pythons."""
    if isinstance(node, list):
        return [_syntax(item) for item in node]
    if not isinstance(node, ast.AST):
        return ascii(node)  # What `repr` escapes depends on the version of Unicode.
    fields = {name: value for name, value in ast.iter_fields(node) if value not in (None, [])}
    if isinstance(node, ast.JoinedStr):
        fields["values"] = [it for it in node.values if getattr(it, "value", None) != ""]
    return type(node).__name__, {name: _syntax(value) for name, value in fields.items()}


def _imported(level: int, name: str, file: Path, folder: Path) -> Iterator[Path]:
    """The files that an import runs: in this file's package, beside it, or in the project."""
    parts = name.strip(".").split(".")
    top = file.parent
    while (top.parent / "__init__.py").is_file() and top != top.parent:
        top = top.parent
    project = [folder, *(above for above in folder.parents if str(above) in sys.path)]
    if level:
        roots = [*file.parents[level - 1 : level]]
    elif (file.parent / "__init__.py").is_file():  # Beside a package there may be libraries.
        roots = [top.parent] if parts[0] == top.name else project
    else:
        roots = project if file.parent.name.endswith("-packages") else [file.parent, *project]
    for root in roots:
        for end in range(0 if level else 1, len(parts) + 1):
            path = root.joinpath(*parts[:end])
            yield from filter(Path.is_file, (Path(f"{path}.py"), path / "__init__.py"))
