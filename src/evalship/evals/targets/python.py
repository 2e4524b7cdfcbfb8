"""A Python function as the system under test."""

import asyncio
import gc
import inspect
import os
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from evalship.cases import Case, plain_chunks, to_chunks
from evalship.core.errors import CannotMeasure, UsageError, unknown
from evalship.core.jsontext import Json, as_text
from evalship.core.reply import Reply
from evalship.core.secrets import is_secret_name
from evalship.core.usercode import (
    Crashed,
    call,
    forgetting_imports,
    load_function,
    prefer_folder_of,
)
from evalship.evals.result import Output
from evalship.evals.targets.exceptions import classify
from evalship.evals.targets.target import Answer, Target, to_tool_calls
from evalship.pipeline import Tally, counted, strays, tally
from evalship.providers import PRESETS
from evalship.suite import Suite

_PLACEHOLDER = "placeholder"
# Azure's client needs more than a key.
_SETTINGS = {"AZURE_OPENAI_ENDPOINT": "https://example.invalid", "OPENAI_API_VERSION": _PLACEHOLDER}
_KNOWN = {key: _PLACEHOLDER for preset in PRESETS.values() for key in preset.keys} | _SETTINGS


_EVENTS = frozenset(
    ("socket.connect", "http.client.send", "subprocess.Popen", "os.system", "os.fork")
)
_POOLED = ("HTTP11Connection", "AsyncHTTP11Connection", "HTTP2Connection", "AsyncHTTP2Connection")
_seen = 0  # How many of those events were not evalship's own.


@contextmanager
def placeholder_keys() -> Iterator[dict[str, str]]:
    """Inside, `os.environ` has a placeholder for any key that is not set. Yields those read."""
    used: dict[str, str] = {}
    real: Any = type(os.environ)

    # A subclass answers for names that no list could foresee, and leaves nothing in the real
    # environment for a child process to inherit.
    class Placeholders(real):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            if not (name in _KNOWN or is_secret_name(name) or name.endswith("API_KEY")):
                return super().__getitem__(name)
            try:
                if value := super().__getitem__(name):
                    return value
            except KeyError:
                pass
            return used.setdefault(name, _KNOWN.get(name, _PLACEHOLDER))

        def __iter__(self) -> Iterator[str]:  # Settings libraries copy the whole environment.
            return iter(dict.fromkeys([*super().__iter__(), *_KNOWN]))

    os.environ.__class__ = Placeholders
    try:
        yield used
    finally:
        os.environ.__class__ = real


class Traffic:
    """All of the process is watched, since an app's own threads cannot be tied to a case, and a
    connection that one case opens may be used by all that follow."""

    def __init__(self) -> None:
        _watch()
        self._pooled = _pooled_connections()
        self._start = self._activity()

    def has_uncounted(self) -> bool:
        # gRPC connects where no hook can see it.
        return "grpc" in sys.modules or self._activity() != self._start

    def _activity(self) -> object:
        request_counts = [each.info().rpartition(",")[2] for each in self._pooled]
        return _seen, strays[-1].request_id if strays else None, request_counts


@cache
def _watch() -> None:
    sys.addaudithook(_notice)


def _notice(event: str, arguments: tuple[Any, ...]) -> None:
    global _seen
    if event not in _EVENTS or counted.get():
        return
    if event == "socket.connect" and arguments[0].type != socket.SOCK_STREAM:
        return  # Logs and metrics.
    frame: Any = sys._getframe(1)
    while frame:  # Traces are exported from a thread of their own.
        if frame.f_globals.get("__package__") == "evalship.tracing":
            return
        frame = frame.f_back
    _seen += 1


def _pooled_connections() -> list[Any]:
    """Those on which httpx, which the SDKs use, could make a request without connecting."""
    if not any(name.startswith("httpcore") for name in list(sys.modules)):
        return []
    return [each for each in gc.get_objects() if type(each).__name__ in _POOLED]


def python_target(suite: Suite, reference: object) -> Target:
    function, missing = _load(reference, suite.sources.folder("target"))
    source = Path(getattr(inspect.getmodule(function), "__file__", None) or "")
    home = (suite.sources.folder("target") / str(reference).rpartition(":")[0]).resolve()
    wanted = _named_parameters(function)
    timeout = suite.settings.timeout
    watch = cache(Traffic)  # From the first case on, since other suites may run before this one.

    def require_keys() -> None:
        if missing:
            raise CannotMeasure(missing)

    def arguments(case: Case) -> Json:
        if not wanted:
            return {}
        fields = {
            "id": case.id,
            "tags": list(case.tags),
            "files": [file.path for file in case.files],
            "context": plain_chunks(case.context),
            **suite.variables(case.input, case.vars),
        }
        for name, required in wanted.items():
            if required and name not in fields:
                raise UsageError(f"the target takes an {unknown('field', name, fields)}")
        return {name: _own_copy(fields[name]) for name in wanted if name in fields}

    async def answer(case: Case, repeat: int, fresh: bool) -> Answer:
        made, traffic = Tally(repeat), watch()
        token = tally.set(made)
        if not callable(reference):
            prefer_folder_of(home)
        began = time.perf_counter()
        try:
            async with asyncio.timeout(timeout):
                try:
                    result = _read(await call(function, _own_copy(case.given), **arguments(case)))
                except Crashed as crash:
                    result = await classify(crash)
        except TimeoutError:
            result = Answer(None, "timeout", f"the target did not return within {timeout:g} s")
        except RecursionError:
            result = Answer(None, "crashed", "the input is nested too deeply")
        finally:
            tally.reset(token)
        result.latency = time.perf_counter() - began
        result.replies = list(made.replies)
        result.uncounted = traffic.has_uncounted()
        return result

    version = sha256(source.read_bytes()).hexdigest() if source.is_file() else ""
    return Target(
        answer, arguments, require_keys, version, reads=frozenset(wanted), takes_input=True
    )


def _load(reference: object, folder: Path) -> tuple[Callable[..., Any], str]:
    """The function, and the error that its import raises for want of a key, if any.

    An app that makes an SDK's client on import is imported again with placeholders for them, so
    that a dry run can validate it. An import that still fails is a mistake in the app.
    """
    try:
        return load_function(reference, folder), ""
    except UsageError as error:
        if error.__cause__ is None:
            raise
        cause = error.message
    with placeholder_keys() as used, forgetting_imports():
        function = load_function(reference, folder)
    return function, cause if used else ""


def _named_parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """The parameters after the input, and whether each is required."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        return {}
    if not parameters or parameters[0].kind is parameters[0].KEYWORD_ONLY:
        raise UsageError("the target takes no positional argument. Give it one, for the input.")
    wanted = {
        parameter.name: parameter.default is parameter.empty
        for parameter in parameters[1:]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    if wanted.pop("expect", False):
        raise UsageError('a target never sees "expect", the right answer. Remove that parameter.')
    return wanted


def _own_copy(value: Any) -> Any:
    """Lists and mappings anew, so that an app that appends to its messages changes no case."""
    if type(value) is dict:
        return {key: _own_copy(item) for key, item in value.items()}
    return [_own_copy(item) for item in value] if type(value) is list else value


def _read(returned: Any) -> Answer:
    answer = Answer()
    try:
        if isinstance(returned, Output):
            answer.tool_calls = to_tool_calls(returned.tool_calls)
            answer.context = None if returned.context is None else to_chunks(returned.context)
            returned = returned.value
        if isinstance(returned, Reply):
            answer.tool_calls = answer.tool_calls or returned.tool_calls
            returned = returned.text
        if isinstance(returned, Iterator | AsyncIterator):
            raise TypeError("an iterator is no answer: join its pieces and return the text")
        answer.text = as_text(returned).encode(errors="replace").decode()
    except Exception as error:
        return Answer(None, "crashed", f"cannot read what the target returned: {error}")
    return answer
