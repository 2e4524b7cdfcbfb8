"""A Python function as the system under test."""

import asyncio
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from evalship.cases import Case, chunks_as_data
from evalship.core import traffic
from evalship.core.errors import CannotMeasure, UsageError, unknown
from evalship.core.jsontext import Json
from evalship.core.request import listed
from evalship.core.scope import InScope, Scope
from evalship.core.secrets import is_secret_name
from evalship.core.transcript import Transcript
from evalship.core.usercode import (
    Crashed,
    call,
    forgetting_imports,
    load_function,
    prefer_folder_of,
)
from evalship.evals.result import Output
from evalship.evals.targets import local_spans
from evalship.evals.targets.app import AppCall, offered_fields, warn_once
from evalship.evals.targets.exceptions import classify
from evalship.evals.targets.target import ChecksFor, Target, no_answer
from evalship.pipeline import production_requests
from evalship.providers import PRESETS
from evalship.suite import Suite

_REQUIRED = inspect.Parameter.empty
_PLACEHOLDER = "placeholder"
# Azure's client needs more than a key.
_SETTINGS = {"AZURE_OPENAI_ENDPOINT": "https://example.invalid", "OPENAI_API_VERSION": _PLACEHOLDER}
_KNOWN = {key: _PLACEHOLDER for preset in PRESETS.values() for key in preset.keys} | _SETTINGS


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


def python_target(suite: Suite, reference: object, checks_for: ChecksFor) -> Target:
    function, missing = _load(reference, suite.sources.folder("target"))
    source = Path(getattr(inspect.getmodule(function), "__file__", None) or "")
    home = (suite.sources.folder("target") / str(reference).rpartition(":")[0]).resolve()
    wanted = _named_parameters(function)
    timeout = suite.settings.timeout

    @cache  # From the first case on, since other suites may run before this one.
    def start_watching() -> int:
        local_spans.install()
        traffic.install()
        return traffic.shared.other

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
            "context": chunks_as_data(case.context),
            **offered_fields(suite, wanted, case),
        }
        default = wanted.get("session")
        if not (default is _REQUIRED or isinstance(default, str | None)):
            del fields["session"]  # It means another kind, such as a database's.
        fields |= suite.variables(case.input, case.vars)
        if wanted.get("model") is _REQUIRED and "model" not in fields:
            if not (ladder := listed(suite.settings.model)):
                raise UsageError('the target takes a "model". Give it with --model, or a default.')
            fields["model"] = suite.model_settings(ladder[0]).id
        for name, default in wanted.items():
            if default is _REQUIRED and name not in fields:
                raise UsageError(f"the target takes an {unknown('field', name, fields)}")
        return {name: _own_copy(fields[name]) for name in wanted if name in fields}

    async def run(app: AppCall, case: Case) -> Transcript:
        try:
            async with asyncio.timeout(timeout):
                try:
                    with InScope(app.scope):
                        returned = await call(function, _own_copy(case.given), **arguments(case))
                    return _read(app, returned)
                except Crashed as crash:
                    return await classify(crash)
        except TimeoutError:
            return no_answer("timeout", f"the target did not return within {timeout:g} s")
        except RecursionError:
            return no_answer("crashed", "the input is nested too deeply")

    async def answer(case: Case) -> Transcript:
        if not callable(reference):
            prefer_folder_of(home)
        other_since, unscoped = start_watching(), production_requests()
        app = AppCall(suite, case, checks_for(case))
        spans = local_spans.LocalSpans(app.steps)
        watch = traffic.OutboundCounter(app.steps, other_since)
        try:
            app.end(result := await run(app, case))
            if needed := app.needs_spans(result):
                await spans.wait()
        finally:
            gap, steps, sent = spans.gap(), spans.close(), watch.stop()
        is_blind = needed and all(step.kind == "app" for step in (*steps, *app.steps))
        for remedy in local_spans.remedies if is_blind else ():
            warn_once(f"the app's framework made no spans. {remedy}")
        # A Client's call from a thread that has no scope.
        sent.model_calls += production_requests() - unscoped
        return app.finish(result, steps, gap, sent)

    version = sha256(source.read_bytes()).hexdigest() if source.is_file() else ""
    return Target(
        answer, arguments, require_keys, version, reads=frozenset(wanted), takes_input=True
    )


def _load(reference: object, folder: Path) -> tuple[Callable[..., Any], str]:
    """The function, and the error that its import raises for want of a key, if any.

    An app that makes an SDK's client on import is imported again with placeholders for them, so
    that a dry run can validate it. An import that still fails is a mistake in the app.
    """
    scope = InScope(Scope("eval"))  # Or a gated client would refuse the edit that is under test.
    try:
        with scope:
            return load_function(reference, folder), ""
    except UsageError as error:
        if error.__cause__ is None:
            raise
        cause = error.message
    with placeholder_keys() as used, forgetting_imports(), scope:
        function = load_function(reference, folder)
    return function, cause if used else ""


def _named_parameters(function: Callable[..., Any]) -> Json:
    """The parameters after the input, and their defaults."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        return {}
    if not parameters or parameters[0].kind is parameters[0].KEYWORD_ONLY:
        raise UsageError("the target takes no positional argument. Give it one, for the input.")
    wanted = {
        parameter.name: parameter.default
        for parameter in parameters[1:]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    if wanted.pop("expect", None) is _REQUIRED:
        raise UsageError('a target never sees "expect", the right answer. Remove that parameter.')
    return wanted


def _own_copy(value: Any) -> Any:
    """A copy of lists and mappings, so that an app which appends to its input changes no case."""
    if type(value) is dict:
        return {key: _own_copy(item) for key, item in value.items()}
    return [_own_copy(item) for item in value] if type(value) is list else value


def _read(app: AppCall, returned: Any) -> Transcript:
    try:
        return app.read(returned if isinstance(returned, Output) else Output(returned))
    except Exception as error:
        return no_answer("crashed", f"cannot read what the target returned: {error}")
