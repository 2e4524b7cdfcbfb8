"""Users' functions: finding one by name, and calling it where it cannot stall the pipeline."""

import asyncio
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import copy_context
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any

from evalship.core.errors import UsageError, unknown
from evalship.core.loop import LoopThread


def load_function(reference: object, folder: Path) -> Callable[..., Any]:
    """The function that "file.py:name" or "package.module:name" names. A function is itself."""
    if callable(reference):
        return reference
    source, _, name = str(reference).rpartition(":")
    if not source or not name:
        raise UsageError(f'"{reference}" names no function. Write it as "file.py:function".')
    is_file = source.endswith(".py")
    path = (folder / source).resolve()
    if is_file and not path.is_file():
        raise UsageError(f"{folder / source} does not exist. Paths are relative to the suite.")
    for root in (Path.cwd(), path.parent):
        if str(root) not in sys.path:
            sys.path.insert(0, str(root))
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


def _import_file(path: Path) -> ModuleType:
    # Under its own name where that is free, so that the app's other files share this one copy.
    for name in (path.stem, f"{path.stem}_{os.fsencode(path.parent).hex()}"):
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
    return f"{type(error).__name__}: {error}{place}"


class Crashed(Exception):
    """A user's function raised `error`, which may be one, like SystemExit, that stops a loop."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(describe(error))
        self.error = error


_idle: list[SimpleQueue[Callable[[], None]]] = []
_user_loop = LoopThread(asyncio.new_event_loop)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a sync or async function off this loop, in this context. Raises Crashed.

    The threads are daemons, unlike an executor's, so a call that hangs is simply left behind.
    """
    future: Future[Any] = Future()
    context = copy_context()

    def job() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(context.run(function, *args, **kwargs))
            except BaseException as error:
                future.set_exception(Crashed(error))

    try:
        jobs = _idle.pop()
    except IndexError:
        jobs = SimpleQueue()
        threading.Thread(target=_work, args=(jobs,), name="evalship", daemon=True).start()
    jobs.put(job)
    result = await asyncio.wrap_future(future)
    return await _on_user_loop(result) if inspect.isawaitable(result) else result


def _work(jobs: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        jobs.get()()
        _idle.append(jobs)


async def _on_user_loop(awaitable: Awaitable[Any]) -> Any:
    # All async functions share one loop, because the clients that they keep are tied to it.
    global _user_loop
    thread = _user_loop

    async def guarded() -> Any:
        try:
            return await awaitable
        except BaseException as error:
            return Crashed(error)

    try:
        result = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(guarded(), thread.loop))
    except asyncio.CancelledError:
        answered = threading.Event()
        thread.loop.call_soon_threadsafe(answered.set)
        await asyncio.sleep(0.1)
        if not answered.is_set() and thread is _user_loop:  # It hangs in blocking code.
            _user_loop = LoopThread(asyncio.new_event_loop)
        raise
    if isinstance(result, Crashed):
        raise result
    return result
