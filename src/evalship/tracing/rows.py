"""The facts that a trace keeps of a request or a step: all but its text."""

import time
from typing import Any
from zlib import crc32

import msgspec
from msgspec.structs import replace

from evalship.core.jsontext import as_text, encode
from evalship.core.messages import is_chat
from evalship.core.outcomes import UNANSWERED
from evalship.core.reply import Attempt, Reply
from evalship.core.request import Request, listed
from evalship.core.scope import Scope
from evalship.core.secrets import scrub
from evalship.core.settings import TraceSettings
from evalship.core.steps import SpanStep, Step
from evalship.tracing.chunks import chunk_ids
from evalship.tracing.retention import Lifetime
from evalship.tracing.store import NO_DETAIL, ToolResult, TraceRow
from evalship.tracing.text import max_tokens_of, messages_of

_LONGEST_NAME = 200
_MOST_CHUNK_IDS = 1_000
_MOST_RESULTS = 256
_NO_ANSWER = UNANSWERED | {"cancelled", "bad_request"}
_pack = msgspec.msgpack.Encoder().encode


class RowMaker:
    def __init__(self, suite: str, settings: TraceSettings) -> None:
        self._suite = suite
        self._keep = Lifetime(settings.keep)
        self._keep_ok_text = Lifetime(min(settings.keep, settings.keep_text))

    def of_request(self, request: Request, reply: Reply, receipt: bytes | None) -> TraceRow:
        attempts, verdicts, started = reply.attempts, reply.verdicts, reply.started
        ok, max_tokens, scope = reply.outcome == "ok", None, request.scope
        failovers = None
        if ok and len(attempts) == 1:
            escalated, cost = False, attempts[0].cost_usd
        else:
            escalated = any(attempt.model != reply.model for attempt in attempts)
            failovers = _failovers(attempts)
            cost, max_tokens = reply.cost_usd, max_tokens_of(request)
            attempts = [replace(one, model=scrub(one.model), reason="") for one in attempts]
        if verdicts:
            verdicts = [replace(one, reason="") if one.reason else one for one in verdicts]
        chunks = chunk_ids(request.context) if request.context else ()
        detail = (attempts, verdicts, chunks, receipt, max_tokens, request.caller_params)
        row = TraceRow(
            reply.id,
            started,
            scope.source,
            reply.outcome,
            int(reply.latency * 1e6),
            None if reply.first_word is None else int(reply.first_word * 1e6),
            cost,
            reply.cache,
            1 if escalated else 0,
            self._suite,
            reply.name if ok else scrub(reply.model),
            reply.route,
            self._keep.end(started),
            (self._keep_ok_text if ok else self._keep).end(started),
            bytearray(_pack(detail)),
            "model",
            reply.parent,
            scope.user or None,
            scope.session or None,
            scope.key or None,
            (attempts and attempts[-1].served_model) or None,
            failovers or None,
        )
        row.version = reply.version or None
        if assigned := request.assignment:
            row.trial, row.side = assigned.trial, assigned.side
            row.pair, row.digest = assigned.pair, assigned.digest
        if scope.trace:
            row.trace, row.is_request = scope.trace, True
            row.call_id, row.usage = reply.call_id, reply.usage
            row.results = _results(messages_of(request))
        return row

    def of_step(self, step: Step, scope: Scope, suite: str) -> TraceRow:
        """Its names are not masked yet."""
        now = time.time()
        started = step.started or now
        moment = min(started, now)  # A wrong clock must not make it last longer.
        detail = NO_DETAIL
        if step.kind == "retrieval" and step.output:
            names = [_name(name) for name in chunk_ids(step.output[:_MOST_CHUNK_IDS])]
            detail = bytearray(_pack(((), (), names, None, None)))
        return TraceRow(
            step.id,
            started,
            scope.source,
            step.outcome,
            max(0, int(step.latency * 1e6)),
            None,
            step.cost_usd,
            "off",
            0,
            _name(suite),
            _name(step.name),
            "default",
            self._keep.end(moment),
            self._keep_ok_text.end(moment),  # Until its trace fails.
            detail,
            step.kind,
            step.parent,
            scope.user or None,
            scope.session or None,
            scope.key or None,
            _name(step.served_model) if type(step) is SpanStep and step.served_model else None,
            trace=scope.trace or step.id,
            has_content=step.input is not None or step.output is not None,
            call_id=step.call_id and _name(step.call_id),
            usage=step.usage,
            results=_results(step.input) if step.kind == "model" else (),
        )


def _failovers(attempts: list[Attempt]) -> str:
    """A line of JSON for each model that could not be reached, and that another followed.

    It has the model, its last outcome, whether it was skipped, and the model that answered.
    """
    lasts = {one.alias or one.model: one for one in attempts}
    if len(lasts) < 2:
        return ""
    end = attempts[-1].alias or attempts[-1].model
    answerer = None if attempts[-1].outcome in _NO_ANSWER else _name(end)
    return "".join(
        encode((_name(name), one.outcome, one.skipped, answerer)).decode() + "\n"
        for name, one in lasts.items()
        if name != end and one.outcome in UNANSWERED
    )


def _results(chat: Any) -> tuple[ToolResult, ...]:
    """The tools' results that follow a chat's last answer."""
    if not (isinstance(chat, list) and is_chat(chat[-_MOST_RESULTS:])):
        return ()
    results = []
    for at in range(len(chat) - 1, max(len(chat) - _MOST_RESULTS, 0) - 1, -1):
        message = chat[at]
        if message["role"] == "tool":
            results.append((at, as_text(message.get("tool_call_id")), message.get("is_error")))
        elif message["role"] == "assistant":
            names = {}
            for call in listed(message.get("tool_calls")):
                match call:
                    case {"id": str(id), "function": {"name": str(name)}}:
                        names[id] = _name(name)
            return tuple(
                ToolResult(names[id], bool(failed), crc32(ascii((place, id)).encode()))
                for place, id, failed in results
                if id in names
            )
    return ()


def _name(text: str) -> str:
    text = scrub(text)[:_LONGEST_NAME]
    return text if text.isascii() else text.encode(errors="replace").decode()
