"""The suite that CI gates, called from production code."""

import asyncio
import queue
from collections.abc import (
    AsyncGenerator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import suppress
from copy import copy
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import msgspec

from evalship.cache import flush_replies
from evalship.cases import Attachment, attach, to_chunks
from evalship.core import runtime
from evalship.core.documents import require_shallow
from evalship.core.errors import RequestFailed, UsageError, unknown, warn
from evalship.core.jsontext import Json
from evalship.core.reply import Delta, Reply
from evalship.core.request import Request
from evalship.core.runtime import flush_all, in_child, is_child, runs_jobs
from evalship.core.scope import current_scope
from evalship.core.settings import ModelSettings
from evalship.service import Service
from evalship.suite import Suite, load_suite, make_suite

Models = str | Json | Sequence[str | Json]
Files = str | PathLike[str] | Iterable[str | PathLike[str]]

# A forked child waits for its first cached replies to be saved. Later ones are batched as usual.
_MISSES_SAVED_AT_ONCE = 20
_CACHE_SECONDS = 0.5
_CANCEL_SECONDS = 0.5

_misses: set[str] = set()
in_child(_misses.clear)


class SuiteKeys(TypedDict, total=False):
    """The keys of a suite that production reads. docs/reference/keys.md describes each."""

    models: Mapping[str, str | Json]
    routes: Sequence[Json]
    prompt: str | Sequence[Json] | Json
    params: Json
    vars: Json
    checks: Sequence[str | Json | Callable[..., Any]]
    judges: Sequence[Json]
    cache: str | bool | Json
    trace: Json
    timeout: float
    retries: int
    extends: str


class _Overrides(SuiteKeys, total=False):
    model: Models


class _Base:
    _headers: Mapping[str, str] = {}

    def __init__(
        self, model: Models | None = None, *, name: str = "client", **keys: Unpack[SuiteKeys]
    ) -> None:
        """A client for a model, or a ladder of them. Any key of a suite is a keyword.

        Example:
            evalship.Client("openai:gpt-6-luna", prompt="Translate: {{ input }}")
        """
        self._serve(make_suite({**keys} if model is None else {"model": model, **keys}, name))

    @classmethod
    def from_suite(
        cls, path: str | PathLike[str], *, gated: bool = False, **keys: Unpack[_Overrides]
    ) -> Self:
        """A client for a suite file. Keywords override its keys.

        With `gated=True`, it raises UsageError if the suite differs from its baseline.
        """
        suite = load_suite(path, {**keys})
        if gated and current_scope().source != "eval":  # An edit must run before it can pass.
            from evalship.rollout.gated import require_gated

            require_gated(suite)
        client = cls.__new__(cls)
        client._serve(suite)
        return client

    def for_request(self, headers: Mapping[str, str]) -> Self:
        """This client, obeying the headers of the HTTP request that your app is serving.

        `client.for_request(request.headers).ask(question)` skips the cache on
        `Cache-Control: no-store`, and is traced as an eval if an eval sent the request.
        """
        client = copy(self)
        client._headers = {name.lower(): value for name, value in headers.items()}
        return client

    def _serve(self, suite: Suite) -> None:
        self._suite = suite
        self._service = Service(suite, tell=warn)
        self._service.pipeline.tracer.spools = True
        self._has_judges = any(judge.sample for judge in suite.settings.judges)
        self._edits: dict[str, Suite] = {}
        self._for_evals: dict[tuple[Suite, str | None], Service] = {}

    def _suite_for(self, tested: str | None) -> Suite:
        """An eval of a suite that extends this one must try that suite's prompt and models."""
        if not (tested and self._suite.path):
            return self._suite
        if tested not in self._edits:
            self._edits[tested] = self._suite.as_edited_by(load_suite(tested))
        return self._edits[tested]

    def _service_for(self, request: Request) -> Service:
        """The client's own, unless an eval is trying an edit of its suite, or `--model`."""
        suite, model = key = self._suite_for(request.scope.suite), request.scope.model
        if suite is self._suite and not model:
            return self._service
        if key not in self._for_evals:
            if model:
                suite = suite.with_model(msgspec.json.decode(model, type=list[ModelSettings]))
            self._for_evals[key] = Service(suite)
        return self._for_evals[key]

    def _flush_with_shadows(self) -> None:
        if self._service.candidate:
            from evalship.rollout.shadow import shadows

            with runtime.Blocking():
                shadows.wait(self._suite.settings.timeout)
        self._flush()

    def _flush(self) -> None:
        if self._has_judges:
            from evalship.evals.judges.sampling import wait_for_judges

            with runtime.Blocking():
                wait_for_judges(self._suite.settings.timeout)
        flush_all()

    def _unsaved(self, reply: Reply) -> Iterator[Callable[[], None]]:
        """Blocking calls to make before a child process returns a reply, since it may then exit."""
        if self._has_judges and runs_jobs():  # A web server's reply must not wait for a judge.
            yield self._flush
        if (tracer := self._service.pipeline.tracer).has_unsaved:
            yield tracer.save
        if reply.cache == "miss" and len(_misses) < _MISSES_SAVED_AT_ONCE:
            _misses.add(reply.request_id)
            yield partial(flush_replies, _CACHE_SECONDS)

    def _request(
        self, input: Any, context: Any, files: Files, vars: Json | None, more: Json
    ) -> Request:
        suite = self._suite_for(current_scope().suite)
        known, candidate = suite.variable_names, self._service.candidate
        for name in more:
            is_known = name in known or name in self._suite.variable_names
            if not (is_known or (candidate and candidate.may_read(name))):
                raise UsageError(
                    f"{unknown('variable', name, known)} A setting of the "
                    'model goes to the client, as in Client(MODEL, params={"temperature": 1}).'
                )
        variables = {**vars, **more} if vars else more
        if variables:
            require_shallow(variables)
        if type(input) is not str:
            require_shallow(input)
            if isinstance(input, list | tuple):
                input = _turns(input)
        attached = _attachments(files) if files else ()
        chunks = None if context is None else to_chunks(context)
        request = suite.request(input, variables, chunks, attached)
        if self._headers:
            request.scope = request.scope.with_headers(self._headers)
        if candidate:
            candidate.assign(request, lambda it: it.request(input, variables, chunks, attached))
        return request


def _attachments(files: Files) -> list[Attachment]:
    paths = map(Path, [files] if isinstance(files, str | PathLike) else files)
    return [attach(path.name, path.parent) for path in paths]


def _turns(items: Iterable[Any]) -> list[Any]:
    """A conversation may hold the message objects that an SDK returned."""
    return [
        item.model_dump(exclude_none=True) if hasattr(item, "model_dump") else item
        for item in items
    ]


class AsyncClient(_Base):
    """`Client` for async code. It runs on your own event loop.

    Example:
        client = evalship.AsyncClient.from_suite("evals/refunds.eval.yaml")
        reply = await client.ask("When is my refund due?")
    """

    async def ask(
        self,
        input: Any = None,
        *,
        context: Any = None,
        files: Files = (),
        vars: Json | None = None,
        **more: Any,
    ) -> Reply:
        """The first reply that passes the guards. Raises RequestFailed if there is none.

        `input` is text, chat messages or a mapping. `vars`, and any other keyword, are variables.
        """
        request = self._request(input, context, files, vars, more)
        reply = await self._service_for(request).send(request)
        if is_child():
            await self._save(reply)
        return _passed(reply)

    def stream(
        self,
        input: Any = None,
        *,
        context: Any = None,
        files: Files = (),
        vars: Json | None = None,
        **more: Any,
    ) -> "AsyncStream":
        """The reply's text as it comes, for `async for`. Its `reply` is whole at the end."""
        return AsyncStream(self, self._request(input, context, files, vars, more))

    async def flag(self, request_id: str, note: str = "", *, good: bool = False) -> None:
        """Mark a reply as wrong, for `evalship promote`, and drop it from the cache.

        `good=True` is a thumbs-up instead. The last word stands, so it also undoes a flag.
        """
        await self._service.flag(request_id, note, good)

    async def flush(self) -> None:
        """Wait until sampled judges and shadows have finished, and all is saved."""
        await asyncio.to_thread(self._flush_with_shadows)

    async def _save(self, reply: Reply) -> None:
        for save in self._unsaved(reply):
            await asyncio.to_thread(save)


class Client(_Base):
    """Calls a suite from production code. Make one and keep it: threads may share it.

    Example:
        client = evalship.Client.from_suite("evals/refunds.eval.yaml")
        print(client.ask("When is my refund due?").text)
    """

    def ask(
        self,
        input: Any = None,
        *,
        context: Any = None,
        files: Files = (),
        vars: Json | None = None,
        **more: Any,
    ) -> Reply:
        """The first reply that passes the guards. Raises RequestFailed if there is none."""
        request = self._request(input, context, files, vars, more)
        return self._finish(runtime.run(self._service_for(request).send(request)))

    def stream(
        self,
        input: Any = None,
        *,
        context: Any = None,
        files: Files = (),
        vars: Json | None = None,
        **more: Any,
    ) -> "Stream":
        """The reply's text as it comes, for `for`. Its `reply` is whole at the end."""
        return Stream(self, self._request(input, context, files, vars, more))

    def flag(self, request_id: str, note: str = "", *, good: bool = False) -> None:
        """Mark a reply as wrong, for `evalship promote`, and drop it from the cache.

        `good=True` is a thumbs-up instead. The last word stands, so it also undoes a flag.
        """
        runtime.run(self._service.flag(request_id, note, good))

    def flush(self) -> None:
        """Wait until sampled judges and shadows have finished, and all is saved.

        Call it before a host freezes the process, as AWS Lambda does when a handler returns.
        """
        self._flush_with_shadows()

    def _finish(self, reply: Reply) -> Reply:
        for save in self._unsaved(reply) if is_child() else ():
            save()
        return _passed(reply)


def _passed(reply: Reply) -> Reply:
    if reply.outcome != "ok":
        raise RequestFailed(reply)
    return reply


class AsyncStream:
    """Pieces of text. Dropping it, or `aclose()`, cancels the call."""

    def __init__(self, client: AsyncClient, request: Request) -> None:
        self.reply = Reply.begin()
        self._pieces = _pieces(client, request, self.reply)
        self.aclose = self._pieces.aclose

    def __aiter__(self) -> AsyncGenerator[str, None]:
        return self._pieces

    async def __anext__(self) -> str:
        return await anext(self._pieces)


async def _pieces(client: AsyncClient, request: Request, reply: Reply) -> AsyncGenerator[str, None]:
    pieces: asyncio.Queue[str | None] = asyncio.Queue()
    service = client._service_for(request)
    sending = asyncio.create_task(_send(service, request, reply, pieces.put_nowait))
    try:
        while (piece := await pieces.get()) is not None:
            yield piece
        await sending
        if is_child():
            await client._save(reply)
        _passed(reply)
    finally:
        if sending.cancel() and is_child():  # It has no trace until it has ended.
            await asyncio.wait([sending], timeout=_CANCEL_SECONDS)


class Stream:
    """Pieces of text. Dropping it, or `close()`, cancels the call."""

    def __init__(self, client: Client, request: Request) -> None:
        self.reply = Reply.begin()
        self._pieces = _pieces_across_threads(client, request, self.reply)
        self.close = self._pieces.close

    def __iter__(self) -> Generator[str, None, None]:
        return self._pieces

    def __next__(self) -> str:
        return next(self._pieces)


def _pieces_across_threads(
    client: Client, request: Request, reply: Reply
) -> Generator[str, None, None]:
    # The class is looked up now, since gevent may have replaced it after this import.
    pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    sending = runtime.submit(_send(client._service_for(request), request, reply, pieces.put))
    try:
        with runtime.Blocking():  # Only the first piece waits for a turn under the limits.
            piece = pieces.get()
        while piece is not None:
            yield piece
            piece = pieces.get()
        sending.result()
        client._finish(reply)
    finally:
        if sending.cancel() and is_child():  # It has no trace until the loop has ended the call.
            with suppress(queue.Empty):
                while pieces.get(timeout=_CANCEL_SECONDS) is not None:
                    pass


async def _send(
    service: Service, request: Request, reply: Reply, put: Callable[[str | None], None]
) -> None:
    """Hand each piece of text to `put`, and then None."""

    async def emit(delta: Delta) -> None:
        if delta.text:
            put(delta.text)

    try:
        await service.send(request, emit, reply)
    finally:
        put(None)
