"""What a judge is shown of a case, under headings: its input, its conversation and its output."""

from contextlib import suppress

from evalship.checks import evidence
from evalship.checks.evidence import NoEvidence
from evalship.core.dialogue import Line, lines
from evalship.core.jsontext import Json, as_text, encode
from evalship.core.linking import link, steps_of
from evalship.core.messages import function_of, is_chat, last_user_text, text_of
from evalship.core.secrets import scrub_data
from evalship.core.steps import TURN, Step
from evalship.core.transcript import Transcript
from evalship.suite import Context

MOST_CHARACTERS = 60_000
MOST_LINES = 600


def context_of(transcript: Transcript) -> str:
    """The chunks, or else a variable named `context`, which a prompt reads in their place."""
    if any(chunk.text.strip() for chunk in transcript.context):
        return str(Context(transcript.context))
    return as_text(transcript.vars.get("context") or "").strip()


def material(
    transcript: Transcript, variables: Json, context: str, conversation: str
) -> dict[str, str]:
    """The parts of a case by their headings. `variables` are its inputs besides `input`."""
    shown = {"input": _input(transcript.input, conversation)}
    if variables:
        shown["variables"] = "\n".join(f"{k}: {as_text(v)}" for k, v in sorted(variables.items()))
    shown["context"] = context
    expect = transcript.expect
    if isinstance(expect, list) and expect and all(isinstance(item, str) for item in expect):
        expect = expect[0] if len(expect) == 1 else "\n- ".join(["Any one of:", *expect])
    shown["expected answer"] = as_text(expect)
    if conversation:
        shown["conversation"] = conversation
    else:
        calls = map(function_of, transcript.tool_calls)
        shown["tool calls"] = "\n".join(
            f"{c.get('name')}({as_text(c.get('arguments'))})" for c in calls
        )
    return {**{heading: text for heading, text in shown.items() if text}, "output": transcript.text}


def _input(value: object, conversation: str) -> str:
    """An input as text. Of turns that the conversation has too, it is only the user's last."""
    if not (isinstance(value, list) and value):
        return as_text(value)
    if conversation and all(isinstance(turn, dict) for turn in value):
        return last_user_text(value) or as_text(value)
    if isinstance(value[-1], str) and f"user: {_quoted(value[-1])}" in conversation:
        return value[-1]
    if is_chat(value):
        return "\n".join(f"{turn['role']}: {text_of(turn.get('content'))}" for turn in value)
    return as_text(value)


def conversation_of(transcript: Transcript, *, with_history: bool, whole: bool) -> str:
    """The run's turns, tool calls and results, a line each. It is blank for a lone request.

    With `with_history`, a request is not lone if its input has tool calls. With `whole`, the judge
    grades the run itself, so this raises NoEvidence if too little of it could be shown.
    """
    steps = transcript.linked
    if len(steps) < 2 and not (whole or with_history):
        return ""
    earlier = _history(transcript.input)
    own = [line for line in lines(steps) if not line.earlier]
    if earlier and own and own[0].role == "user":
        del own[0]
    found = [line for line in earlier + own if line.role in ("user", "assistant", "tool")]
    calls = [line.step for line in (found if whole or with_history else own) if line.role == "tool"]
    has_results = any(map(_has_result, calls))
    if not (whole or has_results or any(it.kind == "app" and it.name == TURN for it in steps)):
        return ""
    rows = [row for line in found for row in _rows(line)]
    if whole:
        evidence.calls(transcript)
        if calls and not has_results:
            raise NoEvidence(
                "no tool's result was seen. Return evalship.Output(answer, messages=history), "
                "or mark the tools with evalship.step"
            )
        if len(rows) > MOST_LINES:
            raise NoEvidence(
                f"the run has {len(rows):,} lines, and a judge reads {MOST_LINES}. "
                "Check so long a run with `actions` or `state`, or split the task"
            )
    return _bounded(rows) + ("\n(no tool was called)" if whole and not calls else "")


def _history(input: object) -> list[Line]:
    """The lines of an input that is a conversation under way."""
    with suppress(ValueError):
        return lines(link(steps_of(input))) if isinstance(input, list) else []
    return []


def _has_result(call: Step) -> bool:
    return call.output is not None or call.outcome not in ("ok", "cancelled")


def _rows(line: Line) -> list[tuple[str, str]]:
    """Labels and values. Each value is JSON, so no text can start a line and pose as another."""
    step = line.step
    if line.role != "tool":
        return [(f"{line.role}:", _quoted(line.text))]
    call = ("tool call:", f"{_quoted(step.name)} {_quoted(step.input or {})}")
    if not _has_result(step):
        return [call, ("tool result:", "(none was seen)")]
    if step.outcome in ("ok", "cancelled"):
        return [call, ("tool result:", _quoted(step.output))]
    return [call, ("tool failed:", _quoted(step.reason or step.output or step.outcome))]


def _quoted(value: object) -> str:
    return " ".join(encode(scrub_data(value)).decode().splitlines())  # JSON leaves in U+2028.


def _bounded(rows: list[tuple[str, str]]) -> str:
    """The rows as text, of which the longest lose their middles until all fit."""
    if (extra := len(rows) - MOST_LINES) > 0:
        half = MOST_LINES // 2
        rows = [*rows[:half], (f"({extra:,} lines are left out)", ""), *rows[-half:]]
    room = MOST_CHARACTERS
    for at, size in enumerate(sorted(len(value) for _, value in rows)):
        if size > (limit := room // (len(rows) - at)):
            rows = [(label, _shortened(value, limit)) for label, value in rows]
            break
        room -= size
    return "\n".join(f"{label} {value}" for label, value in rows)


def _shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}({len(text) - limit:,} characters left out){text[-limit // 2 :]}"
