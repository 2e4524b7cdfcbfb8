"""Using a library without paying to import it all: by a hook, or by a part of it."""

import builtins
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType, SimpleNamespace
from typing import Any


def after_import(name: str, hook: Callable[[ModuleType], object]) -> None:
    """Call `hook` with a module: now if it is imported already, or else as soon as it is."""
    if name in sys.modules:
        hook(import_module(name))
    else:
        # Other tools' import hooks stay ahead of this one, which would otherwise hide them.
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder(name, hook))


class _Finder:
    def __init__(self, name: str, hook: Callable[[ModuleType], object]) -> None:
        self._name, self._hook = name, hook

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self._name else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # All the modules of a zip file share one loader.
                self._hook(module)

        spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


def import_apart(package: str, name: str, stand_ins: Mapping[str, object]) -> ModuleType:
    """A private copy of a package's module, and of those it imports, with no `__init__` run.

    In the copies, importing a name in `stand_ins` gives its value. No other code sees them.
    """
    top = find_spec(package)
    assert top is not None
    copies: dict[str, ModuleType] = {}

    def importing(name: str, globals: Any, locals: Any, names: Any, level: int = 0) -> object:
        if level and not name:  # As in `from . import types`.
            return SimpleNamespace(**{name: copy(name) for name in names})
        if level or name.partition(".")[0] == package:
            return copy(name.removeprefix(f"{package}."))
        return stand_ins.get(name) or __import__(name, globals, locals, names)

    def copy(name: str) -> ModuleType:
        if name not in copies:
            spec = PathFinder.find_spec(f"_apart_{package}.{name}", top.submodule_search_locations)
            if "." in name or spec is None or spec.loader is None:
                raise ImportError(f"{package} has no module {name!r} that can be imported apart")
            # `dataclasses` looks for a class's module in `sys.modules`.
            module = copies[name] = sys.modules[spec.name] = module_from_spec(spec)
            vars(module)["__builtins__"] = {**vars(builtins), "__import__": importing}
            spec.loader.exec_module(module)
        return copies[name]

    return copy(name)
