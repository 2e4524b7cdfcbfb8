"""A model that is called over HTTP, whether at a vendor or on the user's own server."""

import re
from collections.abc import Mapping
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from evalship.core.errors import CallFailed, EvalshipError
from evalship.core.jsontext import Json, encode
from evalship.core.messages import text_of
from evalship.core.reply import Completion, Emit, Usage
from evalship.core.request import Request, Wire
from evalship.core.scope import EVAL_HEADER
from evalship.core.settings import ModelSettings
from evalship.core.usercode import load_function
from evalship.providers.access import TokenSource, find_access
from evalship.providers.model import Model
from evalship.providers.presets import PRESETS, Preset
from evalship.providers.prices import ModelPrices
from evalship.providers.quirks import Quirks
from evalship.wires import ApiError, broken_reply, error_from_json
from evalship.wires.client import SHAPE_ERRORS, UNKNOWN_COST, WireClient, as_delta, client_for
from evalship.wires.sse import Parser

if TYPE_CHECKING:
    from evalship.providers import http

_REQUEST_IDS = ("x-request-id", "request-id", "apim-request-id", "x-amzn-requestid")
# Gemini, proxies and llama.cpp may write an error into a stream, outside any event.
# These are the prefixes of such errors.
_BARE_ERRORS = (b"{", b"[", b"<", b"error:")
# Pieces of text that take at least one token each. It is slow to compile, and rarely needed.
_PIECE = r"[\u3040-\ud7af]{1,4}|[^\W\d_]{1,16}|\d{1,3}"


class HostedModel(Model):
    def __init__(self, settings: ModelSettings, preset: Preset, folder: Path) -> None:
        super().__init__(settings)
        self._folder = folder
        self._access = access = find_access(settings, preset)
        self._vendor = vendor = access.vendor or preset
        if vendor is PRESETS["openai"] and not access.vendor:  # Any compatible server.
            self._vendor = replace(vendor, fields=None)
        self._prices = ModelPrices(settings.price, vendor.prices, self.name, vendor.deployments)
        self._tokens: TokenSource | None = None
        self._endpoints: dict[tuple[Wire, bool], http.Endpoint] = {}
        self.missing = access.missing
        self.enforces_schema = preset.enforces_schema
        self.wire = settings.api if settings.api and access.wire == "chat" else access.wire
        self._native_wires: set[Wire] = {self.wire}
        if access.wire == "chat":
            self._native_wires.add("embeddings")
        at_openai = access.wire == "chat" and access.vendor in (PRESETS["openai"], PRESETS["azure"])
        if at_openai and not settings.api:
            self._native_wires.add("responses")
        address = access.address
        headers = address.headers if address else {}
        self._quirks = Quirks(
            self.name, self.wire, self._vendor, headers, at_openai, bool(settings.api)
        )
        self.base_url = address.origin + address.path if address else ""
        facts: list[object] = [self.wire, self.base_url, address and address.query, headers]
        if (function := settings.token_function) is not None:  # Not its tokens, which change.
            named = function if hasattr(function, "__qualname__") else type(function)
            facts.append(function if isinstance(function, str) else named.__qualname__)
        self._identify(*facts)

    def _load(self) -> None:
        global http
        from evalship.providers import http

        if not self.missing:
            self._endpoint(self.wire, False)
        if self.settings.token_function is not None:
            self._tokens = TokenSource(load_function(self.settings.token_function, self._folder))
        self.cost(Usage())

    def cost(self, usage: Usage) -> float | None:
        return self._prices.cost(usage)

    async def complete(
        self, request: Request, emit: Emit | None = None, reuse: bool = True
    ) -> Completion:
        if self.missing:
            raise CallFailed("auth", self.missing)
        if not self.ready:
            try:
                await self.prepare()
            except EvalshipError as error:
                raise CallFailed("bad_request", str(error)) from None
        streams = emit is not None
        headers = {"cache-control": "no-store"} if request.scope.fresh else None
        if request.scope.source == "eval":
            headers = {EVAL_HEADER: "1", **(headers or {})}
        native = request.native
        if native is not None and native.wire not in self._native_wires:
            if native.wire == "embeddings":
                raise CallFailed("bad_request", f"{self.id} has no embeddings in OpenAI's format.")
            native = None

        quirks = self._quirks
        while True:
            try:
                if native is not None:
                    wire, headers = native.wire, native.headers | (headers or {})
                    body: Json = native.body | {"model": self.name, "stream": True}
                    if not streams:
                        body.pop("stream")
                        body.pop("stream_options", None)
                    if wire == "chat" and self._vendor.fields is not None:
                        quirks.drop_foreign_fields(body)
                else:
                    body = self._body(request)
                    wire = quirks.apply(body, streams)
                client = client_for(wire)
                payload = encode(body if native else client.translate(body, self.name, streams))
            except SHAPE_ERRORS as error:
                reason = f"the request is malformed ({type(error).__name__}: {error})"
                raise CallFailed("bad_request", reason) from None
            endpoint = self._endpoints.get((wire, streams)) or self._endpoint(wire, streams)
            try:
                if self._tokens:
                    response = await _post_signed(endpoint, self._tokens, payload, headers, reuse)
                else:
                    response = await endpoint.post(payload, headers, reuse=reuse)
                break
            except ApiError as refusal:
                adapted = None if native else quirks.adapted_to(refusal, body, wire)
                if adapted is None:
                    raise self._with_advice(refusal) from None
                quirks = adapted
        if request.scope.fresh and not request.scope.is_live:
            http.refuse_cached(response)
        if quirks.changed:  # The server accepted the change, so keep it for later calls.
            self._quirks = quirks.confirmed()

        if emit is not None and "json" not in response.headers.get("content-type", ""):
            completion = await _stream(client, response, emit)
        else:
            completion = _parse(client, await http.read(response))
            if emit is not None:  # The server ignored `stream`.
                await emit(as_delta(completion))
        if remedy := self._vendor.cuts_prompts:
            _refuse_cut_prompt(completion, body, remedy)
        self._fill_in(completion, body, response.headers)
        return completion

    def _fill_in(self, completion: Completion, body: Json, headers: Mapping[str, str]) -> None:
        """Add the temperature, request id and cost, which the reply's body may not state."""
        if isinstance(temperature := body.get("temperature"), (int, float)):
            completion.temperature = temperature
        for name in _REQUEST_IDS:
            if name in headers:
                completion.provider_request_id = headers[name]
                break
        if completion.usage and (completion.cost_usd is None or self.settings.price):
            completion.cost_usd = self._prices.cost_of(completion, body)
        elif completion.cost_usd == UNKNOWN_COST:
            completion.cost_usd = None

    def _endpoint(self, wire: Wire, streams: bool) -> "http.Endpoint":
        assert self._access.address is not None
        endpoint = http.Endpoint(self._access.address, client_for(wire).path(self.name, streams))
        self._endpoints[wire, streams] = endpoint
        return endpoint

    def _with_advice(self, refusal: CallFailed) -> CallFailed:
        advice = self._access.advice if refusal.outcome == "auth" else ""
        if refusal.status == 404:
            advice = f"Check the model's name, and that {self.base_url} is the right address."
        if not advice:
            return refusal
        reason = f"{refusal.reason.rstrip('.')}. {advice}"
        return CallFailed(refusal.outcome, reason, status=refusal.status)


async def _post_signed(
    endpoint: "http.Endpoint",
    tokens: TokenSource,
    payload: bytes,
    headers: dict[str, str] | None,
    reuse: bool,
) -> "http.Response":
    """Post with the current token, and once more if it is refused and there is a newer one."""

    async def post(token: str) -> "http.Response":
        signed = {**(headers or {}), "authorization": f"Bearer {token}"}
        return await endpoint.post(payload, signed, reuse=reuse)

    token = await tokens.get()
    try:
        return await post(token)
    except CallFailed as failure:
        if failure.outcome != "auth" or (newer := await tokens.get(refused=token)) == token:
            raise
    return await post(newer)


def _refuse_cut_prompt(completion: Completion, body: Json, remedy: str) -> None:
    """Fail if the server counted fewer tokens than the prompt has words: it cut the prompt."""
    read = completion.usage.input_tokens if completion.usage else 0
    if read < 1000:  # No server cuts a prompt down to this little.
        return
    # Chat templates may leave out the reasoning in earlier replies.
    asked = (turn for turn in body.get("messages", ()) if turn.get("role") != "assistant")
    least = sum(len(re.findall(_PIECE, text_of(turn.get("content")))) for turn in asked)
    if read < least:
        raise CallFailed(
            "bad_request",
            f"the prompt has at least {least} tokens, and the server cut it to {read} "
            f"to fit its context. {remedy}",
        )


def _parse(client: WireClient, raw: bytes) -> Completion:
    try:
        return client.parse(raw)
    except SHAPE_ERRORS:
        raise _unreadable(raw) from None


async def _stream(client: WireClient, response: "http.Response", emit: Emit) -> Completion:
    stream, parser = client.stream_reader(), Parser()
    async with aclosing(http.events(response, parser)) as batches:
        while not stream.closed:
            try:
                batch = await anext(batches, None)
            except CallFailed as error:
                if stream.finished and error.retry:  # Only the usage is lost.
                    break
                raise
            if batch is None:
                break
            for event in batch:
                if not event.data and event.raw.startswith(_BARE_ERRORS):
                    raise _unreadable(event.raw)
                try:
                    delta = stream.feed(event)
                except SHAPE_ERRORS:
                    raise _unreadable(event.data) from None
                delta.more = event is not batch[-1]
                await emit(delta)
                parser.joins = delta.forwarded
                if stream.closed:
                    await http.drain(response)
                    break
    if not stream.finished:
        raise broken_reply("the stream ended before the model had finished.")
    try:
        return stream.result()
    except SHAPE_ERRORS as error:
        raise broken_reply(f"the stream is not in this provider's format ({error!r}).") from None


def _unreadable(raw: bytes) -> CallFailed:
    """The failure for a body that did not parse, which may be an error in another format."""
    try:
        data = msgspec.json.decode(raw)
        first: Json = data[0] if isinstance(data, list) else data
        if first.get("error"):
            return error_from_json(first)
    except SHAPE_ERRORS:
        pass
    shown = raw[:8192].decode(errors="replace").strip() or "it is empty"
    return broken_reply(f"the reply is not in this provider's format: {shown}")
