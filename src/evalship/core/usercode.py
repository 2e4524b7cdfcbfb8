"""Users' functions: finding one by name, and calling it where it cannot stall the pipeline."""

import asyncio
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from evalship.core.errors import UsageError, unknown
from evalship.core.runtime import LoopThread, in_daemon_thread

_roots: list[Path] = []  # The folders that users' files are imported from, the preferred one first.

# All of a user's async functions share one loop, because the clients they keep are bound to it.
_user_loop = LoopThread(asyncio.new_event_loop)


def load_function(reference: object, folder: Path) -> Callable[..., Any]:
    """The function that "file.py:name" or "package.module:name" names, or a callable as it is."""
    if callable(reference):
        return reference
    source, _, name = str(reference).rpartition(":")
    if not source or not name:
        raise UsageError(f'"{reference}" names no function. Write it as "file.py:function".')
    is_file = source.endswith(".py")
    path = (folder / source).resolve()
    if is_file and not path.is_file():
        raise UsageError(f"{folder / source} does not exist. Paths are relative to the suite.")
    prefer_folder_of(path)
    try:
        found: Any = _import_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(f"importing {source} raised {describe(error)}") from error
    for part in name.split("."):
        if not hasattr(found, part):
            known = (key for key in dir(found) if not key.startswith("_"))
            raise UsageError(f"{source}: {unknown('function', part, known)}")
        found = getattr(found, part)
    if not callable(found):
        raise UsageError(f'"{reference}" is not a function.')
    return found  # type: ignore[no-any-return]


def prefer_folder_of(file: Path) -> None:
    """Make imports find this file's neighbours, and not another suite's of the same name."""
    root = _root(file)
    if _roots[:1] == [root]:
        return
    for name, module in list(sys.modules.items()):
        top, origin = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        elsewhere = origin and (home := _root(Path(origin))) != root and home in _roots
        if elsewhere and ((root / f"{top}.py").exists() or (root / top / "__init__.py").exists()):
            del sys.modules[name]
    _roots[:] = dict.fromkeys([root, *_roots, Path.cwd()])
    # They go after the standard library, so that a user's html.py cannot shadow the real one.
    rest = [entry for entry in sys.path if Path(entry) not in _roots]
    at = next((at for at, entry in enumerate(rest) if "-packages" in entry), len(rest))
    sys.path[:] = [*rest[:at], *map(str, _roots), *rest[at:]]


@contextmanager
def forgetting_imports() -> Iterator[None]:
    """Unload the user's modules that the block imports, so the next import runs them again."""
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - before:
            origin = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if origin and _root(Path(origin)) in _roots:
                del sys.modules[name]


@cache
def _root(file: Path) -> Path:
    """The folder that a file is imported from: above its package, if it is in one."""
    return next((up for up in file.parents if not (up / "__init__.py").exists()), file.parent)


def _import_file(path: Path) -> ModuleType:
    parts = path.with_suffix("").relative_to(_root(path)).parts
    if len(parts) > 1:
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    # Use the file's own name if it is free, so that the app's own imports get the same module.
    own = [] if path.stem in sys.stdlib_module_names else [path.stem]
    for name in (*own, f"{path.stem}_{os.fsencode(path.parent).hex()}"):
        if name not in sys.modules:
            break
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def describe(error: BaseException) -> str:
    """An exception in one line, with the place where it was raised."""
    trace, place = error.__traceback__, ""
    while trace is not None:
        file = trace.tb_frame.f_code.co_filename
        if not place or "site-packages" not in file:
            place = f" ({Path(file).name}:{trace.tb_lineno})"
        trace = trace.tb_next
    try:
        return f"{type(error).__name__}: {error}{place}"
    except Exception:  # Its __str__ raised too.
        return f"{type(error).__name__}{place}"


class Crashed(Exception):
    """Wraps what a user's function raised, since an error like SystemExit would stop our loop."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(describe(error))
        self.error = error


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's sync or async function on another thread, with the caller's context variables.

    Raises Crashed if the function raises. A call that hangs can be cancelled, and is left behind.
    """
    future: Future[Any] = Future()
    context = copy_context()

    def job() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(context.run(function, *args, **kwargs))
            except BaseException as error:
                future.set_exception(Crashed(error))

    in_daemon_thread(job)
    result = await asyncio.wrap_future(future)
    return await _on_user_loop(result) if inspect.isawaitable(result) else result


async def _on_user_loop(awaitable: Awaitable[Any]) -> Any:
    global _user_loop
    thread = _user_loop

    async def guarded() -> Any:
        try:
            return await awaitable
        except BaseException as error:
            return Crashed(error)

    try:
        result = await asyncio.wrap_future(thread.submit(guarded()))
    except asyncio.CancelledError:
        # If the function is stuck in blocking code, so is its loop. Later calls get a new one.
        answered = threading.Event()
        thread.loop.call_soon_threadsafe(answered.set)
        await asyncio.sleep(0.1)
        if not answered.is_set() and thread is _user_loop:
            _user_loop = LoopThread(asyncio.new_event_loop)
        raise
    if isinstance(result, Crashed):
        raise result
    return result
