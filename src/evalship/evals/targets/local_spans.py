"""The OpenTelemetry spans that a Python target makes, in this process.

An app may make its provider at any time, keep it to itself, or have none. So spans are noted where
the SDK starts them, and the global provider, which can be set only once, is left to the app.
"""

import asyncio
import os
import time
from collections.abc import Iterator
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from evalship.core.errors import install_command
from evalship.core.imports import after_import
from evalship.core.scope import current_scope
from evalship.core.steps import MOST_STEPS, NO_RESULT, Step
from evalship.core.usercode import describe
from evalship.evals.targets.app import without

_WAIT_SECONDS = 2  # For spans that a background task has yet to end.
_ADDED = "evalship.added"  # The tracer of the instrumentation that was switched on here.
_FRAMEWORKS = (_ADDED, "openinference.instrumentation.", "pydantic-ai")

_by_run: dict[int, "LocalSpans"] = {}
_by_span: dict[int, "LocalSpans"] = {}
remedies: list[str] = []  # What the user can do if a run shows no steps.


class LocalSpans:
    """Collects the spans of one run, until `close`. `steps` is the list in its scope."""

    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps
        self._spans: list[tuple[Any, str]] = []  # Each with the step that it began in.
        self.errors: dict[int, str] = {}  # By span, what a framework caught and left out of it.
        _by_run[id(steps)] = self

    def add(self, span: Any) -> None:
        if len(self._spans) < MOST_STEPS:
            scope = current_scope()
            step = scope.step if scope.steps is self._steps and scope.step else self._steps[0]
            self._spans.append((span, step.id))
            _by_span[span.context.span_id] = self

    def gap(self) -> str:
        """Why some of the run may be missing, if it may."""
        if len(self._spans) >= MOST_STEPS:
            return f"it made {MOST_STEPS:,} spans or more"
        unended = (span.name for span, _ in self._spans if span.end_time is None)
        return next((f'its span "{name}" never ended' for name in unended), "")

    async def wait(self) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while self.gap() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    def close(self) -> list[Step]:
        del _by_run[id(self._steps)]
        spans = list(self._spans)
        if not spans:
            return []
        from evalship.spans import read_span

        known = {f"{span.context.span_id:016x}": began_in for span, began_in in spans}
        root = self._steps[0].id
        own: list[Step] = []
        added: list[Step] = []
        for span, began_in in spans:
            _by_span.pop(span.context.span_id, None)
            step = read_span(span).step
            # The parent is the nearer of its own span and the `evalship.step` that it began in.
            if step.parent not in known or began_in not in (known[step.parent], root):
                step.parent = began_in
            if step.kind == "tool" and (error := self.errors.get(span.context.span_id)):
                step.outcome, step.reason = "crashed", error
            elif step.kind == "tool" and step.outcome == "ok" and _may_be_paused(span, step):
                step.outcome, step.reason = "cancelled", NO_RESULT
            if span.end_time is None:
                step.outcome = "cancelled"
            (added if span.instrumentation_scope.name == _ADDED else own).append(step)
        return without(own + added, _seen_twice(added, own))


def _may_be_paused(span: Any, tool: Step) -> bool:
    """Frameworks end the span of a tool that waits for approval as a success with no result."""
    is_from_framework = span.instrumentation_scope.name.startswith(_FRAMEWORKS)
    return is_from_framework and tool.input is not None and tool.output is None


def _seen_twice(added: list[Step], own: list[Step]) -> Iterator[Step]:
    """The added spans whose calls the app's own tracing shows too."""

    def likeness(step: Step) -> tuple[str, str]:
        return step.kind, step.name if step.kind == "tool" else ""

    waiting = sorted(own, key=lambda step: -step.started)
    busy_until: dict[tuple[str, str], float] = {}
    for step in sorted(added, key=lambda step: step.ended):
        while waiting and waiting[-1].started <= step.ended:
            other = waiting.pop()
            busy_until[likeness(other)] = max(busy_until.get(likeness(other), 0), other.ended)
        if step.kind != "app" and busy_until.get(likeness(step), 0) >= step.started:
            yield step


@cache
def install() -> None:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        remedies.append("Unset OTEL_SDK_DISABLED.")
        return
    after_import("opentelemetry.sdk.trace", _watch_sdk)
    after_import("opentelemetry.trace", _stand_in_for_provider)
    after_import("pydantic_ai", _instrument_pydantic_ai)
    after_import("agents", _instrument_openai_agents)
    after_import("langchain_core", lambda _: _instrument("langchain", "LangChainInstrumentor"))


def _run_of(context: Any = None) -> LocalSpans | None:
    """A parent comes first, since an app's worker may keep the scope of the case that began it."""
    from opentelemetry.trace import get_current_span

    parent = get_current_span(context).get_span_context().span_id
    return _by_span.get(parent) or _by_run.get(id(current_scope().steps))


def _watch_sdk(sdk: ModuleType) -> None:
    start = sdk.Tracer.start_span

    @wraps(start)
    def start_span(tracer: Any, name: str, context: Any = None, *args: Any, **kwargs: Any) -> Any:
        span = start(tracer, name, context, *args, **kwargs)
        if run := _by_run and _run_of(context):
            if not span.is_recording():  # The app's sampler dropped it, so it is still not sent.
                span = start(_tracer("app", sampled=False), name, context, *args, **kwargs)
            # The spans that Client exports are steps already.
            if span.is_recording() and "evalship.outcome" not in span.attributes:
                run.add(span)
        return span

    sdk.Tracer.start_span = start_span


@cache
def _tracer(name: str, *, sampled: bool = True) -> Any:
    """A tracer whose spans go to no exporter."""
    from opentelemetry.sdk.trace import SpanLimits, TracerProvider, sampling

    quiet = sampling.StaticSampler(sampling.Decision.RECORD_ONLY)
    # The app's sampler may follow a parent's flag, so these spans must pass theirs on unchanged.
    inheriting = sampling.ParentBased(
        sampling.ALWAYS_ON, remote_parent_not_sampled=quiet, local_parent_not_sampled=quiet
    )
    # OpenInference writes several attributes for each message.
    limits = SpanLimits(max_span_attributes=SpanLimits.UNSET)
    sampler = inheriting if sampled else quiet
    return TracerProvider(sampler, shutdown_on_exit=False, span_limits=limits).get_tracer(name)


@cache
def _has_sdk() -> bool:
    if find_spec("opentelemetry") and find_spec("opentelemetry.sdk"):
        return True
    remedies.append(f"Run: {install_command('otel')}")
    return False


def _stand_in_for_provider(api: ModuleType) -> None:
    """Until the app sets a provider, its tracers are proxies that record nothing."""
    real = api.ProxyTracer._tracer.fget

    def tracer(proxy: Any) -> Any:
        found = real(proxy)
        is_needed = isinstance(found, api.NoOpTracer) and _run_of() and _has_sdk()
        return _tracer("app") if is_needed else found

    api.ProxyTracer._tracer = property(tracer)


def _private_provider() -> Any:
    """It records only within a run, so that nothing new reaches the app's own collector."""
    from opentelemetry import trace

    class RunTracer(trace.ProxyTracer):
        @property
        def _tracer(self) -> Any:
            return _tracer(_ADDED) if _run_of() else trace.NoOpTracer()

    class RunProvider(trace.NoOpTracerProvider):
        def get_tracer(self, *args: Any, **kwargs: Any) -> Any:
            return RunTracer(_ADDED)

    return RunProvider()


def _instrument_pydantic_ai(module: ModuleType) -> None:
    if _has_sdk() and not getattr(module.Agent, "_instrument_default", True):
        from opentelemetry.metrics import NoOpMeterProvider

        providers = {"tracer_provider": _private_provider(), "meter_provider": NoOpMeterProvider()}
        module.Agent.instrument_all(module.InstrumentationSettings(**providers))


def _instrument_openai_agents(module: ModuleType) -> None:
    is_the_sdk = hasattr(module, "set_trace_processors")  # Many apps have an agents.py.
    # Without this option, the instrumentor would remove the SDK's own export.
    if is_the_sdk and _instrument(
        "openai_agents", "OpenAIAgentsInstrumentor", exclusive_processor=False
    ):
        remedies.append(
            "Leave the Agents SDK's tracing on. To stop its export to OpenAI, call "
            "agents.set_trace_processors([]) on import."
        )
        _watch_tool_errors(module.tool)


def _watch_tool_errors(tool: ModuleType) -> None:
    """The SDK keeps a tool's exception out of its span. It is noted for the case alone."""
    from opentelemetry.trace import get_current_span

    name = "maybe_invoke_function_tool_failure_error_function"
    if handle := getattr(tool, name, None):

        @wraps(handle)
        def noting(*args: Any, **kwargs: Any) -> Any:
            if isinstance(error := kwargs.get("error"), Exception) and (run := _run_of()):
                run.errors[get_current_span().get_span_context().span_id] = describe(error)
            return handle(*args, **kwargs)

        setattr(tool, name, noting)


def _instrument(package: str, kind: str, **options: Any) -> bool:
    """Switch on an OpenInference instrumentor, unless the app has. False if it is missing."""
    try:
        instrumentor = getattr(import_module(f"openinference.instrumentation.{package}"), kind)()
        if not _has_sdk() or instrumentor.is_instrumented_by_opentelemetry:
            return _has_sdk()
        instrumentor.instrument(tracer_provider=_private_provider(), **options)
    except Exception:  # It may also be too old for the framework. The app must still run.
        name = package.replace("_", "-")
        remedies.append(f"Run: pip install -U openinference-instrumentation-{name}")
        return False

    def give_way(**own: Any) -> Any:
        """There is one instrumentor, and it would ignore the app's own, later call."""
        del instrumentor.instrument
        instrumentor.uninstrument()
        return instrumentor.instrument(**own)

    instrumentor.instrument = give_way
    return True
