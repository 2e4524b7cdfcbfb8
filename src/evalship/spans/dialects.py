"""What a span's attributes mean, as a step.

The dialects are GenAI, OpenInference, Langfuse and Vercel's `ai.*`. Emitters mix them, so no
dialect is detected: each fact has a list of the attributes that may state it, the surest first.
"""

import re
import time
from typing import Any, Literal

from msgspec import Struct

from evalship.core.jsontext import Json, as_text
from evalship.core.messages import without_nulls
from evalship.core.outcomes import OUTCOMES, UNANSWERED, Outcome
from evalship.core.request import Chunk, listed
from evalship.core.steps import SpanStep, Step, StepKind
from evalship.spans import messages as shapes
from evalship.spans.costs import is_amount, model_id, spend
from evalship.spans.messages import messages_in, messages_or_text, parsed, unflatten
from evalship.wires import brief, error_from_json

_OK, _ERROR = 1, 2
# LangSmith gives a retriever the GenAI operation `embeddings`, so its own attribute comes first.
_KIND = (
    *("langsmith.span.kind", "openinference.span.kind", "gen_ai.operation.name"),
    *("ai.operationId", "traceloop.span.kind", "llm.request.type", "langfuse.observation.type"),
)
_KINDS: dict[str, StepKind] = {
    **dict.fromkeys(("chat", "text_completion", "generate_content", "completion"), "model"),
    **dict.fromkeys(
        ("llm", "generation", "dogenerate", "dostream", "acompletion", "responses"), "model"
    ),
    **dict.fromkeys(("embedding", "embeddings", "doembed"), "model"),
    **dict.fromkeys(("tool", "execute_tool", "toolcall"), "tool"),
    **dict.fromkeys(("retriever", "retrieval", "vector_db_retrieve", "reranker"), "retrieval"),
}
_MODEL = (
    *("gen_ai.request.model", "llm.model_name", "embedding.model_name", "ai.model.id"),
    *("langfuse.observation.model.name", "gen_ai.response.model"),
)
_SERVED_MODEL = ("gen_ai.response.model", "ai.response.model")
_MODEL_NAME = re.compile(r"[A-Za-z][\w.:/-]{0,199}", re.ASCII)  # It is stored without masking.
_PROVIDER = ("gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system")
_TOOL = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name")
_TOOL_CALL_ID = ("gen_ai.tool.call.id", "ai.toolCall.id", "tool.id", "tool_call.id")
_INPUT = (
    *("gen_ai.tool.call.arguments", "ai.toolCall.args", "ai.toolCall.input", "tool_arguments"),
    *("gcp.vertex.agent.tool_call_args", "gen_ai.retrieval.query.text", "gen_ai.input.messages"),
    *("ai.prompt.messages", "ai.prompt", "langfuse.observation.input", "input.value"),
    *("traceloop.entity.input", "gen_ai.prompt", "gcp.vertex.agent.llm_request", "request_data"),
    "langfuse.trace.input",
)
_OUTPUT = (
    *("gen_ai.tool.call.result", "ai.toolCall.result", "ai.toolCall.output", "tool_response"),
    *("gcp.vertex.agent.tool_response", "gen_ai.retrieval.documents", "gen_ai.output.messages"),
    *("ai.response.object", "ai.response.text", "langfuse.observation.output", "output.value"),
    *("traceloop.entity.output", "gen_ai.completion", "gcp.vertex.agent.llm_response"),
    *("response_data", "final_result", "langfuse.trace.output"),
)
_FINISH = ("gen_ai.response.finish_reasons", "llm.finish_reason", "ai.response.finishReason")
_USER = (
    *("user.id", "langfuse.user.id", "enduser.id", "ai.telemetry.metadata.userId"),
    *("traceloop.association.properties.user_id", "langsmith.metadata.user_id", "gen_ai.user"),
)
_SESSION = (
    *("session.id", "langfuse.session.id", "ai.telemetry.metadata.sessionId"),
    *("traceloop.association.properties.session_id", "langsmith.metadata.session_id"),
    *("gen_ai.conversation.id", "langsmith.metadata.thread_id"),
)
_OWN_ID = re.compile(r"[0-9a-f]{24}")
_HTTP_STATUS = re.compile(r"(?i)(?:code|status|http)[ :=]+([45]\d\d)\b|(?:^|: )([45]\d\d) ")
# For an error that states no HTTP status. Most are the names of the SDKs' exceptions.
_OUTAGES: dict[Outcome, re.Pattern[str]] = {
    "rate_limited": re.compile(r"(?i)rate.?limit|too.?many.?requests|throttl|resource.?exhausted"),
    "timeout": re.compile(r"(?i)time.?out|timed out|deadline.?exceeded"),
    "auth": re.compile(r"(?i)authentication|permission.?denied|unauthori[sz]ed|api.?key"),
    "provider_error": re.compile(r"(?i)connect|internal.?server|overloaded|unavailable|gateway"),
}


class RawSpan(Struct, gc=False):
    """A span as it was sent, whatever the encoding."""

    trace: str
    id: str
    parent: str | None
    name: str
    start: int  # Nanoseconds.
    end: int
    attributes: Json
    events: list[tuple[str, Json]]
    status: Any
    status_message: str
    service: Any


class Span(Struct, gc=False):
    """A step that came as a span, and whose it is."""

    trace: str
    step: Step
    user: str = ""
    session: str = ""
    service: str = ""
    # Only evalship's own export states these.
    source: Literal["eval", "judge", "shadow"] | None = None
    store: str = ""  # The id of the trace store that has the step already.


def interpret(raw: RawSpan) -> Span:
    """The step that a span stands for. Attributes of an unexpected shape are left out."""
    facts = raw.attributes
    for name, fields in raw.events:
        if name.startswith(("gen_ai.client.", "gen_ai.content.")):  # These hold attributes.
            facts = fields | facts
    word = as_text(_first(facts, _KIND)).rpartition(".")[2].lower()
    start = raw.start or raw.end or time.time_ns()
    step = SpanStep(raw.id, start / 1e9, _kind(word, raw, facts), raw.name, outcome="ok")
    step.parent = None if raw.parent == raw.id else raw.parent
    step.latency = max(raw.end - start, 0) / 1e9
    try:
        if step.kind == "model":
            _read_model(step, facts, raw.events, embeds="embed" in (word or raw.name.lower()))
        elif step.kind == "tool":
            _read_tool(step, facts, raw.events)
        elif step.kind == "retrieval":
            _read_retrieval(step, facts)
        else:
            _read_app(step, facts, raw.events)
    except RecursionError:
        step.input = step.output = None
    _read_error(step, raw)
    user, session = as_text(_first(facts, _USER)), as_text(_first(facts, _SESSION))
    span = Span(raw.trace, step, user, session)
    if not (service := as_text(raw.service)).startswith("unknown_service"):  # The SDKs' default.
        span.service = service
    if "evalship.outcome" in facts:
        _read_own(span, facts)
    return span


def _first(facts: Json, names: tuple[str, ...]) -> Any:
    for name in names:
        # Google's ADK writes "{}" and OpenInference "__REDACTED__" for what they leave out.
        if name in facts and facts[name] not in (None, "", "{}", "__REDACTED__"):
            return facts[name]
    return None


def _kind(word: str, raw: RawSpan, facts: Json) -> StepKind:
    # LlamaIndex gives a kind to its private helpers, and ADK to a summary of parallel calls.
    if "._" in raw.name or raw.name == "execute_tool (merged)":
        return "app"
    if "request_data" in facts and (form := facts.get("logfire.span_type")):
        # Logfire's span for a stream ends at the first byte. A log entry then has the whole call.
        is_whole = raw.status == _ERROR or "gen_ai.usage.input_tokens" in facts
        return "model" if is_whole or form == "log" or _first(facts, _OUTPUT) else "app"
    if word not in ("", "span"):
        return _KINDS.get(word, "app")
    # Before the conventions asked for an operation, a span was known by what it named.
    if "gen_ai.tool.name" in facts:
        return "tool"
    names_model = "gen_ai.request.model" in facts or "langfuse.observation.model.name" in facts
    return "model" if names_model else "app"


def _read_model(
    step: SpanStep, facts: Json, events: list[tuple[str, Json]], *, embeds: bool
) -> None:
    provider = as_text(_first(facts, _PROVIDER) or facts.get("ai.model.provider"))
    given, answer = parsed(_first(facts, _INPUT)), parsed(_first(facts, _OUTPUT))
    asked = given.get("model") if isinstance(given, dict) else None
    step.name = model_id(provider, as_text(_first(facts, _MODEL) or asked)) or step.name
    step.usage, step.cost_usd = spend(step.name, facts, answer)
    served = as_text(_first(facts, _SERVED_MODEL))
    step.served_model = served if _MODEL_NAME.fullmatch(served) else None
    id = facts.get("gen_ai.response.id") or facts.get("ai.response.id")
    if not id and isinstance(answer, dict) and "model" in answer:  # A provider's whole response.
        id = answer.get("id")
    step.call_id = as_text(id) or None
    if facts.get("logfire.span_type") == "log" and type(took := facts.get("duration")) is float:
        step.started, step.latency = step.started - took, took
    if embeds:  # Its input is usually chunks, whose text a trace does not keep.
        return
    sent, chosen = _in_events(events + _listed_events(facts))
    step.output = _answer(facts, answer)
    if not (chosen or step.output):  # Logfire lists the answer as further messages.
        while sent and sent[-1]["role"] == "assistant":
            chosen.insert(0, sent.pop())
    step.input = _request(facts, given) or messages_in(sent) or None
    step.output = step.output or _joined(messages_in(chosen))
    finish = str(_first(facts, _FINISH)).lower()
    if "length" in finish or "max_" in finish:
        step.outcome, step.reason = "truncated", "the reply was cut off at the limit of tokens"
    elif "filter" in finish or "safety" in finish:
        step.outcome, step.reason = "filtered", "the provider's filter stopped the reply"


def _request(facts: Json, given: Any) -> list[Json]:
    system = facts.get("gen_ai.system_instructions")
    chat: list[Json] = []
    # A provider's own request says more than its flattened copy, such as which results are errors.
    if "gen_ai.input.messages" not in facts and not (isinstance(given, dict) and "model" in given):
        flat = unflatten(facts, "llm.input_messages.") or unflatten(facts, "gen_ai.prompt.")
        chat = messages_in(flat)
    if not chat and not (isinstance(given, dict) and given.keys() <= {"model", "stream"}):
        chat = messages_or_text(given, "user")
    if chat and chat[0]["role"] != "system":
        return messages_or_text(parsed(system) or shapes.system_prompt_in(given), "system") + chat
    return chat


def _answer(facts: Json, given: Any) -> Json | None:
    if "gen_ai.output.messages" in facts:  # Each of these is a choice.
        return _joined(messages_in(given[:1] if isinstance(given, list) else given))
    if "ai.operationId" in facts:
        calls = parsed(facts.get("ai.response.toolCalls"))
        parts: list[Any] = [
            as_text(facts.get("ai.response.object") or facts.get("ai.response.text"))
        ]
        for call in listed(calls):
            parts += [call | {"type": "tool-call"}] if isinstance(call, dict) else []
        return _joined(messages_in({"role": "assistant", "parts": parts})) if any(parts) else None
    flat = unflatten(facts, "llm.output_messages.") or [
        {"role": "assistant"} | one
        for one in unflatten(facts, "gen_ai.completion.")
        if isinstance(one, dict)
    ]
    return _joined(messages_in(flat) or messages_or_text(given, "assistant"))


def _joined(chat: list[Json]) -> Json | None:
    """One assistant message for a reply, which the Responses API gives as several."""
    said = [message for message in chat if message["role"] == "assistant"]
    if len(said) < 2:
        return said[0] if said else None
    text = "\n".join(message["content"] for message in said if message["content"])
    calls = [call for message in said for call in message.get("tool_calls", ())]
    return {"role": "assistant", "content": text} | without_nulls(tool_calls=calls or None)


def _listed_events(facts: Json) -> list[tuple[str, Json]]:
    """The events that Logfire and older pydantic-ai put in one attribute."""
    events = listed(parsed(facts.get("events")))
    return [(as_text(one.get("event.name")), one) for one in events if isinstance(one, dict)]


def _in_events(events: list[tuple[str, Json]]) -> tuple[list[Json], list[Json]]:
    """The messages sent and the answer, in the conventions that had an event for each."""
    sent: list[Json] = []
    chosen: list[Json] = []
    for name, fields in events:
        if isinstance(body := parsed(fields.get("gen_ai.event.content")), dict):
            fields = body
        if name == "gen_ai.choice" and not chosen:
            message = fields.get("message") or fields.get("content")
            whole = parsed(message)
            is_whole = isinstance(whole, dict) and {"role", "content", "tool_calls"} & whole.keys()
            chosen.append({"role": "assistant"} | (whole if is_whole else {"content": message}))
        elif name.startswith("gen_ai.") and name.endswith(".message"):
            sent.append({"role": name.split(".")[1]} | fields)
    return sent, chosen


def _read_tool(step: Step, facts: Json, events: list[tuple[str, Json]]) -> None:
    step.name = as_text(_first(facts, _TOOL)) or step.name.removeprefix("execute_tool ")
    step.call_id = as_text(_first(facts, _TOOL_CALL_ID)) or None
    given, result = _first(facts, _INPUT), _first(facts, _OUTPUT)
    for name, fields in events:
        if name == "gen_ai.tool.message":
            given = given or fields.get("content")
        elif name == "gen_ai.choice":
            result = result or fields.get("message")
    step.input = shapes.tool_arguments(parsed(given))
    step.output, failed = shapes.tool_result(parsed(result))
    if failed or facts.get("gen_ai.tool.status") == "error":
        step.outcome, step.reason = "crashed", brief(as_text(step.output))


def _read_retrieval(step: Step, facts: Json) -> None:
    step.name = step.name.removeprefix("retrieval ")
    query = facts.get("reranker.query") or parsed(_first(facts, _INPUT))
    step.input = query.get("query", query) if isinstance(query, dict) else query
    flat = unflatten(facts, "retrieval.documents.") or unflatten(
        facts, "reranker.output_documents."
    )
    step.output = shapes.chunks_in(flat or parsed(_first(facts, _OUTPUT)))


def _read_app(step: Step, facts: Json, events: list[tuple[str, Json]]) -> None:
    given = parsed(_first(facts, _INPUT))
    # These hold a framework's inner workings, or repeat the values of a call.
    is_workflow = isinstance(given, dict) and ("init_state" in given or {*given} == {"ctx", "ev"})
    if is_workflow or "._" in step.name or "request_data" in facts:
        return
    step.input, step.output = shapes.app_arguments(given), parsed(_first(facts, _OUTPUT))
    if events and step.input is None:
        step.input, step.output = (found or None for found in _in_events(events))
    # An agent's every part is given the whole conversation, which its model steps have already.
    if chat := messages_in(step.input):
        step.input = None if step.parent else chat
    if chat := messages_in(step.output):
        said = (one["content"] for one in reversed(chat) if one["role"] == "assistant")
        step.output = next(said, None) or None


def _read_error(step: Step, raw: RawSpan) -> None:
    facts = raw.attributes
    thrown = next((fields for name, fields in reversed(raw.events) if name == "exception"), None)
    # A span that was marked OK after an exception has recovered from it.
    raised = raw.status != _OK and (thrown is not None or "error.type" in facts)
    if not (raised or raw.status == _ERROR or facts.get("langfuse.observation.level") == "ERROR"):
        return
    thrown = thrown or {}
    kind = as_text(thrown.get("exception.type") or facts.get("error.type")).rpartition(".")[2]
    message = as_text(
        thrown.get("exception.message")
        or raw.status_message
        or facts.get("langfuse.observation.status_message")
    ).partition("Traceback (most recent call last)")[0]
    reason = message if kind in ("Exception", "_OTHER") else f"{kind}: {message}"
    step.outcome, step.reason = "crashed", brief(reason.strip(": ")) or step.reason or "an error"
    if step.kind == "model":
        status = facts.get("http.response.status_code") or facts.get("error.type")
        step.outcome = _outage(f"HTTP {status} {step.reason}") or "crashed"
        if not step.usage and step.outcome in ("rate_limited", "auth", "quota"):
            step.cost_usd = 0.0  # The provider refused it before any work.


def _outage(error: str) -> Outcome | None:
    """The outcome of a model's error, if it means that the model could not be reached."""
    if stated := _HTTP_STATUS.search(error):
        code = "insufficient_quota" if "insufficient_quota" in error else None
        found = error_from_json({"message": error, "code": code}, int(stated[1] or stated[2]))
        return found.outcome if found.outcome in UNANSWERED else None
    return next((outcome for outcome, words in _OUTAGES.items() if words.search(error)), None)


def _read_own(span: Span, facts: Json) -> None:
    """Read a span that evalship exported. It gets its step's id back, to be seen as a repeat."""
    step = span.step
    id = as_text(facts.get("evalship.step_id") or facts.get("evalship.request_id"))
    if not _OWN_ID.fullmatch(id) or facts["evalship.outcome"] not in OUTCOMES:
        return
    step.id, step.outcome = id, facts["evalship.outcome"]
    if _OWN_ID.fullmatch(parent := as_text(facts.get("evalship.parent_id"))):
        step.parent = parent
    if step.kind == "model":
        cost = facts.get("evalship.cost_usd")
        step.cost_usd = cost if is_amount(cost) else None
    elif step.kind == "retrieval":
        step.output = [Chunk("", as_text(id)) for id in listed(facts.get("evalship.chunk_ids"))]
    span.store = as_text(facts.get("evalship.store_id"))
    span.service = as_text(facts.get("evalship.suite")) or span.service
    if facts.get("evalship.source") in ("eval", "judge", "shadow"):
        span.source = facts["evalship.source"]
