"""An app behind HTTP, which answers with JSON, plain text or server-sent events."""

import asyncio
import re
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import cache
from typing import Any
from uuid import uuid4

import jmespath
import msgspec
from msgspec.structs import replace

from evalship.cases import Case, chunks_as_data
from evalship.core.errors import CallFailed, UsageError
from evalship.core.jsontext import Json, as_text, encode
from evalship.core.messages import is_chat, last_user_text
from evalship.core.outcomes import Outcome
from evalship.core.scope import EVAL_HEADER, FALLBACK_HEADER, InScope, current_scope
from evalship.core.steps import Step
from evalship.core.template import Template
from evalship.core.transcript import Transcript
from evalship.evals.result import Output
from evalship.evals.targets.app import AppCall, offered_fields, warn_once
from evalship.evals.targets.receiver import RemoteSpans, SpanSource
from evalship.evals.targets.target import ChecksFor, Target, failed, no_answer
from evalship.providers import http
from evalship.providers.access import Address
from evalship.suite import Context, HttpTarget, Suite
from evalship.wires import brief, broken_reply, error_from_json

_ONE_VARIABLE = re.compile(r"\{\{\s*(\w+)\s*\}\}")
_LISTS = ("context", "tool_calls", "messages")
_VALUES = ("state", "cost_usd")  # In a stream, the last one counts.
_NO_SPANS = (
    'the app sent no spans. Set "target.http.otlp_port" to the port that it exports to on this '
    'machine, and have it continue the header "traceparent". Or set "target.http.messages".'
)
_UNFINISHED: dict[str, Outcome] = {"length": "truncated", "content_filter": "filtered"}


def http_target(suite: Suite, settings: HttpTarget, checks_for: ChecksFor) -> Target:
    names: set[str] = set()
    fill = None if settings.body is None else _filler(settings.body, names)
    paths = {name: _path(getattr(settings, name)) for name in ("output", *_LISTS, *_VALUES)}
    source = SpanSource(settings.otlp_port)
    if suite.chosen and "model" not in names:
        raise UsageError(
            '--model would not reach this app. Put {{ model }} in its "body", or leave it out.'
        )
    timeout = suite.settings.timeout

    @cache  # Made late, so that a dry run needs none of the variables in it.
    def endpoint() -> http.Endpoint:
        with suite.errors_at("target"):
            return http.Endpoint(Address(settings.url, settings.headers))

    def prepare() -> None:
        endpoint()
        if settings.otlp_port:
            source.listen()

    def body(case: Case) -> Any:
        if fill is None:
            return {"input": case.given}
        chat = is_chat(case.input)
        return fill(
            {
                "uuid": str(uuid4()),
                "id": case.id,
                "context": Context(case.context),
                "messages": case.input if chat else [{"role": "user", "content": case.input}],
                **offered_fields(suite, names, case),
                **suite.variables(case.input, case.vars),
                "input": last_user_text(case.input) if chat else case.input,
            }
        )

    async def post(app: AppCall, case: Case, spans: RemoteSpans) -> Transcript:
        fresh = app.scope.fresh
        offered = {"traceparent": spans.traceparent, "x-session-id": app.session}
        headers = {
            EVAL_HEADER: "1",
            "x-evalship-otlp-endpoint": f"{source.listen().url}/v1/traces",
            **{name: offered[name] for name in offered.keys() - map(str.lower, settings.headers)},
            **({"cache-control": "no-store"} if fresh else {}),
        }
        reading = _Reading(paths)
        try:
            async with asyncio.timeout(timeout) as deadline:
                with InScope(replace(current_scope(), session=app.session)):
                    sent = encode(body(case))
                response = await endpoint().post(sent, headers)
                if fresh:
                    http.refuse_cached(response)
                if response.content_type == "text/event-stream":
                    await reading.stream(response, deadline, timeout)
                else:
                    reading.take(await http.read(response))
            result = reading.answer(app)
            if FALLBACK_HEADER in response.headers:
                app.steps.append(Step.begin(outcome="ok", fallback=True))
        except TimeoutError:
            result = no_answer("timeout", f"no whole reply within {timeout:g} s")
        except CallFailed as failure:
            result = failed(failure)
        except (UsageError, LookupError, TypeError, ValueError, RecursionError) as error:
            result = no_answer("crashed", f"cannot read what the app returned: {error}")
        return result

    async def answer(case: Case) -> Transcript:
        app = AppCall(suite, case, checks_for(case))
        async with source.collect(app.root) as spans:
            app.end(result := await post(app, case, spans))
            needed = app.needs_spans(result)
            if result.messages:
                await source.wait(spans, needed=needed)
        if needed and not source.sends:
            warn_once(_NO_SPANS)
        return app.finish(result, spans.steps, spans.gap())

    return Target(answer, body, prepare, reads=frozenset(names), takes_input=fill is None)


class _Reading:
    """Gathers an answer from one body, or from each event of a stream."""

    def __init__(self, paths: dict[str, Any]) -> None:
        self._paths = paths
        self._found: dict[str, list[Any]] = {name: [] for name in paths}
        self._last = b""
        self._finished: Outcome = "ok"

    def take(self, raw: bytes, *, streamed: bool = False) -> bool:
        """Whether it brought any of the output."""
        self._last = raw
        text = raw.decode(errors="replace")
        try:
            data = msgspec.json.decode(text)
        except msgspec.DecodeError:
            if streamed and self._paths["output"] and text.startswith("{"):
                raise broken_reply("the stream broke off in the middle of an event") from None
            data = text
        if isinstance(data, dict):
            if data.get("error") and (streamed or not self._paths["output"]):
                raise error_from_json(data)
            with suppress(LookupError, TypeError):  # An app that speaks OpenAI's format.
                self._finished = _UNFINISHED[data["choices"][0]["finish_reason"]]
        had = len(self._found["output"])
        for name, path in self._paths.items():
            if path is not None and (value := path.search(data)) is not None:
                self._found[name].append(value)
        if self._paths["output"] is None:
            self._found["output"].append(data if isinstance(data, str) else text)
        return any(self._found["output"][had:])

    async def stream(self, response: http.Response, deadline: asyncio.Timeout, wait: float) -> None:
        async with aclosing(http.events(response)) as batches:
            async for batch in batches:
                for event in batch:
                    if event.name == b"error":
                        raise error_from_json(event.data.decode(errors="replace"))
                    if event.data.strip() == b"[DONE]":
                        return
                    is_content = event.data and event.name != b"ping"
                    if is_content and self.take(event.data, streamed=True):
                        deadline.reschedule(asyncio.get_running_loop().time() + wait)

    def answer(self, app: AppCall) -> Transcript:
        found = self._found
        if not found["output"] and not found["tool_calls"]:
            path = self._paths["output"]
            place = f' at "{path.expression}"' if path else ""
            shown = self._last[:2000].decode(errors="replace")
            return no_answer("invalid_output", brief(f"the reply has nothing{place}: {shown}"))
        more: Json = {name: _joined(found[name]) for name in _LISTS if self._paths[name]}
        more |= {name: found[name][-1] for name in _VALUES if found[name]}
        if not found["messages"]:
            more.pop("messages", None)
        result = app.read(Output("".join(map(as_text, found["output"])), **more))
        if self._finished != "ok":
            result.outcome = self._finished
            result.reason = f"the app says that it was {self._finished}"
        return result


def _joined(values: list[Any]) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def _path(expression: str | None) -> Any:
    try:
        return jmespath.compile(expression) if expression else None
    except jmespath.exceptions.JMESPathError as error:
        raise UsageError(
            f'"{expression}" is not a JMESPath. Write one as choices[0].message.content.'
        ) from error


def _filler(spec: Any, names: set[str]) -> Callable[[Json], Any]:
    """Fills in the strings of JSON data, so that no value can change its shape.

    The variables that it reads are added to `names`.
    """
    if isinstance(spec, dict):
        fields = {key: _filler(value, names) for key, value in spec.items()}
        return lambda variables: {key: fill(variables) for key, fill in fields.items()}
    if isinstance(spec, list):
        items = [_filler(item, names) for item in spec]
        return lambda variables: [fill(variables) for fill in items]
    if not isinstance(spec, str):
        return lambda variables: spec
    template, whole = Template(spec), _ONE_VARIABLE.fullmatch(spec)
    names.update(template.names)

    def fill(variables: Json) -> Any:
        if whole and whole[1] in variables:  # A lone variable keeps its type.
            value = variables[whole[1]]
            return chunks_as_data(value) if isinstance(value, Context) else value
        return template.render(variables)

    return fill
