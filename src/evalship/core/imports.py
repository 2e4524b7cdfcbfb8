"""Hooking into a library that an app may import at any time, without paying to import it."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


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
