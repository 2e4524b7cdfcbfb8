"""A trace as it is shown, exported and promoted, put together from what is stored."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from evalship.core.jsontext import Json, as_text
from evalship.core.linking import link
from evalship.core.messages import is_chat, without_nulls
from evalship.core.outcomes import Outcome
from evalship.core.reply import Attempt, Verdict
from evalship.core.steps import Step, Usage
from evalship.tracing.chunks import chunk_mark
from evalship.tracing.store import Detail, TraceRow, read_detail
from evalship.tracing.text import CHUNKS, Text
from evalship.tracing.trees import as_step, deciding_step, last_call

_ROW = msgspec.json.Decoder(TraceRow)
_STORED_TEXT = msgspec.json.Decoder(tuple[Text | None, str | None, list[Verdict]])
_DAMAGE = (TypeError, ValueError, RecursionError)  # One damaged trace must not hide the rest.


class CallInput(Struct):
    """What a request was given, before any prompt was put around it."""

    input: Any
    vars: Json
    chunk_ids: list[str]


class Trace(Struct, kw_only=True):
    """One run, or one lone request. Its text is masked, and is there only if `has_text`.

    Its fields are what `evalship traces --json` writes. Of a run with several calls to a model,
    `usage` and `cost_usd` are the sums, and the other facts of a call are the last one's.
    """

    request_id: str
    trace_id: str | None = None  # OpenTelemetry's.
    time: str = ""  # ISO 8601, in UTC.
    started: float = 0.0  # Unix time.
    source: str = "production"
    suite: str = ""
    version: str | None = None
    user: str | None = None
    session: str | None = None
    key: str | None = None  # Which of the gateway's keys it came with.
    outcome: Outcome
    reason: str = ""
    model: str = ""
    served_model: str | None = None  # As the provider's reply names it.
    route: str = "default"
    cache: str = "off"
    temperature: float | None = None
    max_tokens: int | None = None
    caller_params: bool = False  # A gateway's caller added tools or params to the suite's.
    finish_reason: str | None = None
    usage: Usage | None = None
    cost_usd: float | None = None
    judge_cost_usd: float | None = 0.0  # What sampled judges spent on it, besides `cost_usd`.
    latency: float = 0.0
    first_word: float | None = None
    chunk_ids: list[str] = []
    chunks: dict[str, str] = {}  # Their texts by id, under `trace.chunks`.
    attempts: list[Attempt] = []
    guards: list[Verdict] = []
    judges: list[Verdict] = []
    flagged: bool = False
    good: bool = False  # It was given a thumbs-up.
    note: str = ""
    has_text: bool = False
    masked: bool = False  # Whether `input` or `vars` differ from what was sent.
    input: Any = None
    vars: Json = {}
    messages: list[Any] = []
    output: str | None = None
    tool_calls: list[Json] = []
    matched: str | None = None
    call: CallInput | None = None  # Of its main call, if `input` is the app's own.
    steps: list[Step] = []


class StoredStep(Struct):
    row: TraceRow
    detail: Detail
    text: Text | None
    note: str | None = None
    judges: list[Verdict] = []
    chunks: dict[str, str] = {}

    def __post_init__(self) -> None:
        if self.text and isinstance(texts := self.text.vars.pop(CHUNKS, None), list):
            self.chunks = dict(zip(self.detail.chunk_ids, map(as_text, texts), strict=False))


def read_step(facts: str, text: str | None) -> StoredStep | None:
    with suppress(*_DAMAGE):
        return _stored(_ROW.decode(facts), text)
    return None


def _stored(row: TraceRow, text: str | None) -> StoredStep:
    with suppress(*_DAMAGE):
        detail = read_detail(row.detail)
        return StoredStep(row, detail, *(_STORED_TEXT.decode(text) if text else (None, None, [])))
    return StoredStep(row, Detail([], [], [], None, None), None)


def read_trace(
    row: TraceRow, text: str | None, stored: list[StoredStep], suite: str | None = None
) -> Trace:
    """The trace of a row, its text and its steps. A lone request is its own step."""
    own = _stored(row, text)
    by_id = {one.row.id: one for one in stored or [own]}
    steps = link(map(_step, by_id.values()))
    recorded = [step for step in steps if step.id in by_id]
    deciding = deciding_step(recorded)
    last = by_id[(last_call(recorded) or deciding).id]
    reasons = iter(last.text.reasons[1:] if last.text else ())
    attempts = [replace(one, reason=next(reasons, "")) for one in last.detail.attempts]
    guards = [replace(one, reason=next(reasons, "")) for one in last.detail.verdicts]
    attempt = attempts[-1] if attempts else Attempt(row.model, row.outcome)
    objections = (judge.reason for judge in own.judges if judge.outcome == row.outcome)
    complaint = own.note if row.outcome != "ok" else None  # A thumbs-up may have a note too.
    used = [astuple(step.usage) for step in recorded if step.usage]
    chunk_ids = [id for step in recorded for id in by_id[step.id].detail.chunk_ids]
    trace = Trace(
        request_id=row.id,
        trace_id=row.trace if row.trace and not row.is_ours else None,
        time=datetime.fromtimestamp(row.started, UTC).isoformat(timespec="milliseconds"),
        started=row.started,
        source=row.source,
        suite=row.suite,
        version=row.version,
        user=row.user,
        session=row.session,
        key=row.key,
        outcome=row.outcome,
        reason=deciding.reason or complaint or next(objections, ""),
        model=row.model,
        served_model=attempt.served_model or last.row.served_model,
        route=row.route,
        cache=row.cache,
        temperature=attempt.temperature,
        max_tokens=last.detail.max_tokens,
        caller_params=last.detail.caller_params,
        finish_reason=attempt.finish_reason,
        usage=Usage(*map(sum, zip(*used, strict=True))) if used else None,
        cost_usd=row.cost,
        latency=row.latency / 1e6,
        first_word=row.first_word and row.first_word / 1e6,
        chunk_ids=list(dict.fromkeys(chunk_ids)) if stored else chunk_ids,
        attempts=attempts,
        guards=guards,
        judges=own.judges,
        note=own.note or "",
        has_text=any(one.text for one in by_id.values()),
        steps=steps,
    )
    if trace.has_text:
        main = _main_call(recorded, by_id, suite) if stored else own
        _add_text(trace, main, last, by_id[deciding.id])
        # An id may be only a position in one call's list, so the main call has the last word.
        for one in [*by_id.values(), main or last]:
            trace.chunks |= one.chunks
    return trace


def _add_text(trace: Trace, main: StoredStep | None, last: StoredStep, root: StoredStep) -> None:
    asked = (main and main.text) or Text()
    trace.input, trace.vars, trace.masked = asked.input, asked.vars, asked.masked
    trace.messages = asked.messages
    if last.text:
        trace.output, trace.matched = as_text(last.text.output), last.text.matched
        trace.tool_calls = last.text.tool_calls
    if root.row.kind == "model" or not root.text:
        return
    if root.text.output is not None:
        trace.output = as_text(root.text.output)
    given = root.text.input
    # A span's input is whatever the framework passed around, unless it is plainly the user's.
    is_said = isinstance(given, str) or is_chat(given)
    if is_said or (root.row.is_ours and (given is not None or root.text.vars)):
        trace.call = CallInput(asked.input, asked.vars, main.detail.chunk_ids if main else [])
        trace.input, trace.vars = given, dict(root.text.vars)
        trace.masked |= root.text.masked
        if trace.vars:  # As for a target, a function's first argument is its input.
            trace.input = trace.vars.pop(next(iter(trace.vars)))


def _main_call(
    steps: list[Step], by_id: dict[str, StoredStep], suite: str | None
) -> StoredStep | None:
    """The call that holds the user's conversation. Others may route, summarise or serve a tool."""
    aside: set[str | None] = set()
    calls = []
    for step in steps:
        if step.kind == "model":
            calls.append((step, by_id[step.id]))
        if step.kind in ("model", "tool") or step.parent in aside:
            aside.add(step.id)

    def rank(call: tuple[Step, StoredStep]) -> tuple[object, ...]:
        step, one = call
        text = one.text or Text()
        messages = text.messages if text.input is None else text.input
        roles = [it["role"] for it in messages] if is_chat(messages) else ["user"] * bool(messages)
        uses_tools = bool(text.tool_calls) or "tool" in roles
        is_suites = one.row.is_request and one.row.suite == suite
        return is_suites, step.parent not in aside, roles.count("user"), uses_tools, step.started

    return max(calls, key=rank)[1] if calls else None


def _step(stored: StoredStep) -> Step:
    step, text, attempts = as_step(stored.row), stored.text, stored.detail.attempts
    if attempts:
        step.usage = attempts[-1].usage
    if step.kind == "retrieval":
        ids, kept = stored.detail.chunk_ids, stored.chunks
        step.output = [{"id": id, "text": kept.get(id, chunk_mark(id))} for id in ids]
    if text is None:
        return step
    step.reason = text.reasons[0] if text.reasons else ""
    step.input = text.messages or (text.vars or None if text.input is None else text.input)
    if step.kind in ("app", "tool"):
        step.output = text.output
    elif step.kind == "model" and (text.output or text.tool_calls):
        calls = without_nulls(tool_calls=text.tool_calls or None)
        step.output = {"role": "assistant", "content": text.output or None, **calls}
    return step
