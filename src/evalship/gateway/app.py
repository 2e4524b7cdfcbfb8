"""The gateway's routes."""

import asyncio
import traceback

from aiohttp import web
from msgspec import Struct

from evalship.core.browsers import foreign_page
from evalship.core.errors import EvalshipError, UsageError
from evalship.core.jsontext import Json, encode
from evalship.core.messages import estimate_tokens
from evalship.core.store import StoreUnavailable
from evalship.gateway.callers import ApiKeys, Caller
from evalship.gateway.calls import Call, read_body, read_call
from evalship.gateway.catalog import Catalog
from evalship.gateway.errors import without_addresses
from evalship.gateway.ids import find_request
from evalship.gateway.intake import SPAN_PATHS, SpanIntake
from evalship.gateway.logs import log_request, notify
from evalship.gateway.metrics import WorkerMetrics, exposition
from evalship.gateway.relay import StreamRelay, error_response, send_whole
from evalship.rollout.candidate import Candidate
from evalship.wires.bodies import validate
from evalship.wires.chat.server import CHAT
from evalship.wires.embeddings import EMBEDDINGS
from evalship.wires.messages.server import MESSAGES
from evalship.wires.responses.server import RESPONSES
from evalship.wires.server import GatewayError

_APIS = {
    "/v1/chat/completions": CHAT,
    "/v1/responses": RESPONSES,
    "/v1/messages": MESSAGES,
    "/v1/embeddings": EMBEDDINGS,
}
_TOKEN_COUNTS = {"/v1/messages/count_tokens": MESSAGES, "/v1/responses/input_tokens": RESPONSES}
_POSTS = (*_APIS, *_TOKEN_COUNTS, "/v1/flag", SPAN_PATHS[0])


class _Flag(Struct, forbid_unknown_fields=True):
    request_id: str
    note: str | None = None
    good: bool = False


class Gateway:
    """One worker's request handler. It writes `metrics`, and `/metrics` adds up `all_metrics`."""

    def __init__(
        self,
        catalog: Catalog,
        keys: ApiKeys,
        metrics: WorkerMetrics,
        all_metrics: list[WorkerMetrics],
        logs: bool,
    ) -> None:
        self.catalog = catalog
        self.metrics = metrics
        self._keys = keys
        self.all_metrics = all_metrics
        self._logs = logs
        self._intake = SpanIntake()
        self._statuses: dict[str, str] = {}

    def watch_candidates(self) -> None:
        """Report on each, also while no request comes. One worker logs each change, for all."""
        before, self._statuses = self._statuses, {}
        for name, candidate in self._candidates().items():
            candidate.report()
            if self.metrics is self.all_metrics[0]:
                self._statuses[name] = status = candidate.status
                if status != before.get(name):
                    notify(status)

    def _candidates(self) -> dict[str, Candidate]:
        suites = self.catalog.suites.items()
        return {name: it.service.candidate for name, it in suites if it.service.candidate}

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        path, headers = http.path, http.headers
        api = _APIS.get(path)
        try:
            if reason := foreign_page(headers, any_host=self._keys.required):
                raise GatewayError(f"This request is refused because {reason}.", 403, "forbidden")
            if path == "/healthz":
                return _json({"status": "ok"})
            caller = self._keys.caller(headers)
            if api is None or http.method != "POST":
                return await self._other(http, caller)
            call = read_call(api, await read_body(http), headers, caller, self.catalog)
            return await self._answer(http, call)
        except GatewayError as error:
            refusal = error
        except StoreUnavailable:  # The tracer has logged the cause, once.
            refusal = GatewayError("The trace store is down. Try again.", 503, "unavailable")
        except EvalshipError as error:  # A local model that will not load, or a broken store.
            notify(str(error))
            refusal = GatewayError(without_addresses(str(error)), 503, "unavailable")
        except ConnectionError:
            raise
        except Exception:
            notify(traceback.format_exc())
            if http.writer.output_size:
                raise
            refusal = GatewayError("The gateway failed. Its log has the cause.", 500, "crashed")
        self.metrics.count("refused_total", refusal.code)
        if self._logs:
            log_request(path=path if api else None, status=refusal.status, refused=refusal.code)
        return error_response(
            api or (MESSAGES if "anthropic-version" in headers else CHAT), refusal
        )

    async def _answer(self, http: web.BaseRequest, call: Call) -> web.StreamResponse:
        send, tracer = call.entry.service.send, call.entry.service.pipeline.tracer
        if (candidate := call.entry.service.candidate) and call.render:
            candidate.assign(call.request, call.render)
        self.metrics.opened(1)
        try:
            if not call.stream:
                await send(call.request, None, call.reply)
                return await send_whole(http, call)
            stream = StreamRelay(http, call)
            await send(call.request, stream.emit, call.reply)
            return await stream.finish()
        except (asyncio.CancelledError, ConnectionError):
            if call.reply.outcome == "ok":  # The model had finished, but the caller had not.
                call.reply.outcome = "cancelled"
                tracer.cancelled(call.reply.request_id)
            raise
        finally:  # A caller that hangs up is counted too.
            if call.provider_id and not call.entry.suite:
                tracer.replied_as(call.reply.request_id, call.provider_id)
            self.metrics.opened(-1)
            self._count(http, call)

    def _count(self, http: web.BaseRequest, call: Call) -> None:
        entry, reply = call.entry, call.reply
        suite = entry.suite.name if entry.suite else ""
        # Callers can invent names, so a model gets its own label only once it has answered.
        entry.exists = entry.exists or reply.completion is not None
        self.metrics.served(
            suite, reply.model if entry.exists else "other", call.caller.name, reply
        )
        if self._logs:
            log_request(
                path=http.path,
                request_id=reply.request_id,
                suite=suite or None,
                version=reply.version or None,
                model=reply.model,
                alias=reply.alias,
                route=reply.route,
                outcome=reply.outcome,
                cache=reply.cache,
                attempts=len(reply.attempts),
                seconds=round(reply.latency, 4),
                cost_usd=reply.cost_usd,
            )

    async def _other(self, http: web.BaseRequest, caller: Caller) -> web.Response:
        """The routes that call no model."""
        match http.method, http.path.strip("/").split("/", 2):
            case "GET", ["metrics"]:
                self.metrics.read_store()
                for name in self.catalog.suites:  # Prometheus sees a first flag only as a rise.
                    self.metrics.count("flags_total", name, by=0)
                kind = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
                text = exposition(self.all_metrics, self._candidates())
                return web.Response(body=text.encode(), headers=kind)
            case "GET", ["v1", "models"]:
                models = [_model(name) for name in self.catalog.names()]
                return _json({"object": "list", "data": models, "has_more": False})
            case "GET", ["v1", "models", name]:
                self.catalog.find(name, "chat")
                return _json(_model(name))
            case "POST", ["v1", "flag"]:
                hint = " A flag marks a reply as wrong, and takes `request_id`, `note` and `good`."
                flag = validate(await read_body(http), _Flag, hint)
                request_id = await self._flag(flag, caller)
                return _json({"request_id": request_id, "flagged": not flag.good})
            case "POST", _ if http.path in SPAN_PATHS:
                return await self._intake.post(http, caller, self.catalog)
            case "POST", _ if api := _TOKEN_COUNTS.get(http.path):
                call = read_call(api, await read_body(http), http.headers, caller, self.catalog)
                count: Json = {"input_tokens": estimate_tokens(call.request.body)}
                kind = {"object": "response.input_tokens"} if api is RESPONSES else {}
                return _json(kind | count | {"estimated": True})
        if http.path in _POSTS:
            refusal = GatewayError("This path takes POST.", 405, "method_not_allowed")
            refusal.headers["Allow"] = "POST"
            raise refusal
        paths = ", ".join([*_POSTS, "/v1/models", "/healthz", "/metrics"])
        raise GatewayError(f"No such path. The gateway serves {paths}.", 404, "not_found")

    async def _flag(self, flag: _Flag, caller: Caller) -> str:
        # The suite that served it has the cache to clear, and the patterns to mask in the note.
        service = self.catalog.plain
        try:
            request_id, name = await asyncio.to_thread(
                find_request, service.pipeline.tracer, flag.request_id, caller.label
            )
            entry = self.catalog.suites.get(name)
            await (entry.service if entry else service).flag(request_id, flag.note or "", flag.good)
            if not flag.good:
                self.metrics.count("flags_total", name)
            return request_id
        except UsageError as error:
            raise GatewayError(error.message, 404, "not_found") from None


def _model(name: str) -> Json:
    """An entry that both OpenAI's and Anthropic's SDKs can read."""
    openai = {"object": "model", "created": 0, "owned_by": "evalship"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return {"id": name, **openai, **anthropic}


def _json(data: Json) -> web.Response:
    return web.Response(body=encode(data), content_type="application/json")
