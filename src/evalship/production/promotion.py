"""Turns traces into golden cases, and says what the user still has to do to each."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from evalship.cases import Case, to_chunks
from evalship.checks import grade
from evalship.core import runtime
from evalship.core.errors import UsageError
from evalship.core.files import read_text, refuse_newer
from evalship.core.jsontext import Json, as_text
from evalship.core.messages import is_chat, text_of
from evalship.core.reply import Reply
from evalship.core.request import Request
from evalship.core.transcript import Transcript
from evalship.evals.missing_chunks import PROMOTED_TAG
from evalship.evals.new_cases import NewCases
from evalship.production.replay import Replay, replay
from evalship.reports.report import Sentence
from evalship.reports.text import line
from evalship.suite import Suite
from evalship.suite.append import Appended, append_cases, find_cases, write_the_rest
from evalship.tracing import ATTACHMENT, CUT, WITHHELD, Masker, Text, chunk_mark, snapshot
from evalship.tracing.queries import FORMAT, Trace, get_trace

# What masking leaves in place of the text that it removed.
PLACEHOLDER = re.compile(
    r"\[(?:secret|email|phone|card|iban|bank|id|ip|date|address|name|redacted|chunk [^\]]{1,80})\]|"
    + re.escape(WITHHELD)
)
_NO_VARIABLE = "Give it a default under the suite's `vars`, or write the case by hand."


class Promoted(Struct):
    """What became of one trace."""

    request_id: str
    case_id: str
    where: str  # "file:line".
    added: bool  # If not, the suite already had this case, and keeps any expect that it had.
    notes: list[str]  # What the user must still do, or know.


class Refused(Struct):
    request_id: str
    reason: str
    needs_answer: bool  # Another `expect` would mend it.


class _NeedsAnswer(UsageError):
    pass


class _Export(Struct):
    traces: list[Trace]


def read_traces(path: Path) -> list[Trace]:
    """The traces in the output of `evalship traces --json`."""
    text = read_text(path)
    try:
        refuse_newer(text, FORMAT, "these traces", str(path))
        traces = {it.request_id: it for it in msgspec.json.decode(text, type=_Export).traces}
    except (msgspec.DecodeError, RecursionError) as error:
        message = f"this is not what `evalship traces --json PATH` writes: {error}."
        raise UsageError(message, str(path)) from error
    if not traces:
        raise UsageError("this file has no traces. Export them again.", str(path))
    return list(traces.values())


def named_traces(
    suite: str, ids: Sequence[str], export: Path | None
) -> tuple[list[Trace], list[Refused]]:
    """The traces with these ids, from the store or an export. An id that finds none is refused."""
    exported = read_traces(export) if export else []
    if not ids:
        return exported, []
    named = {step.id: it for it in exported for step in it.steps if step.kind == "model"}
    named |= {it.trace_id: it for it in exported if it.trace_id}
    named |= {it.request_id: it for it in exported}
    traces, refused = [], []
    for id in ids:
        try:
            if export and id not in named:
                raise UsageError(f"{export} has no trace with the id given. Export them again.")
            traces.append(named[id] if export else get_trace(id, suite))
        except UsageError as error:
            refused.append(Refused(id, str(error), needs_answer=False))
    return traces, refused


def promote(
    suite: Suite, traces: Sequence[Trace], expect: Any = None, turn: int | None = None
) -> tuple[list[Promoted], list[Refused]]:
    """Add a case for each trace: `promote(suite, [trace], expect="5 days")`.

    It has the conversation up to the user's turn number `turn`, which is by default the last.
    A trace that cannot become a case that runs is refused, and does not stop the others. A trace's
    reply never becomes `expect`, since it is usually what went wrong.
    """
    defaults, chunks = masked_defaults(suite), _known_chunks(suite, traces)
    cases: dict[int, Json] = {}
    errors: dict[int, UsageError] = {}
    for at, trace in enumerate(traces):
        try:
            asked = replay(suite, trace, turn)
            cases[at] = _case(suite, trace, asked, defaults.vars, chunks) | {"expect": expect}
        except UsageError as error:
            errors[at] = error
    checker = NewCases(suite)
    for at, (case, found) in zip(cases, find_cases(suite, [*cases.values()]), strict=True):
        try:
            if not found or (found.expect is None and expect is not None):
                _validate(checker, case)
        except UsageError as error:
            errors[at] = error
    promoted: list[Promoted] = []

    def add(places: list[int]) -> None:
        results = append_cases(suite, [cases[at] for at in places])
        for at, result in zip(places, results, strict=True):
            trace, found = traces[at], result.case
            notes = _result_notes(suite, trace, cases[at], result)
            if result.is_new:
                notes += _input_notes(suite, trace, cases[at], trace.masked and not defaults.masked)
            promoted.append(Promoted(trace.request_id, found.id, found.where, result.is_new, notes))

    errors |= dict(write_the_rest(add, [at for at in cases if at not in errors]))
    return promoted, [
        Refused(traces[at].request_id, str(errors[at]), isinstance(errors[at], _NeedsAnswer))
        for at in sorted(errors)
    ]


def masker_of(suite: Suite) -> Masker:
    return Masker(suite.settings.trace.redact, suite.sources.folder("trace"))


def masked_defaults(suite: Suite) -> Text:
    """The suite's default variables as a trace holds them, so that they can be recognised."""
    shared = snapshot(Request({}, vars=suite.settings.vars), Reply.begin())
    return msgspec.json.decode(masker_of(suite).snapshot(shared), type=Text)


def own_variables(traced: Json, defaults: Json) -> Json:
    return {k: v for k, v in traced.items() if k not in defaults or defaults[k] != v}


def describe(promoted: Sequence[Promoted], suite_path: str) -> list[Sentence]:
    """What was added, each case's notes as warnings, and the command to run next."""
    sentences = []
    for one in promoted:
        did = f"Added case {one.case_id}" if one.added else f"Already there as case {one.case_id}"
        sentences.append(Sentence(line(f"{did}, at {one.where}.", 2000)))
        sentences += [Sentence(line(note, 2000), "warn") for note in one.notes]
    if added := [f"--only {shlex.quote(one.case_id)}" for one in promoted if one.added]:
        only = f" {' '.join(added)}" if len(added) <= 3 else ""
        command = line(f"evalship run {shlex.quote(suite_path)}{only}", 2000)
        sentences.append(Sentence("Next", command=command))
    return sentences


def _case(
    suite: Suite, trace: Trace, asked: Replay, defaults: Json, chunks: dict[str, str]
) -> Json:
    target, input = suite.settings.target, asked.input
    if trace.source == "judge":
        raise UsageError("it is a judge's call. Promote the request that it judged.")
    if input in (CUT, WITHHELD) or (input is None and not asked.vars):
        raise UsageError(
            "it has no input to make a case of. A success keeps its text for "
            "`trace.keep_text` days unless it is flagged, and `trace.text` may keep none."
            + (" Spans have text only if their emitter records it." * bool(trace.trace_id))
        )
    own = own_variables(asked.vars, defaults)
    id = trace.request_id + (f"-{asked.earlier_turn}" if asked.earlier_turn else "")
    case: Json = {"id": id, "input": input, "vars": own, "tags": [PROMOTED_TAG]}
    if target and target.transcript:
        said = input if is_chat(input) else [{"role": "user", "content": as_text(input)}]
        case["output"] = said + asked.after
    elif suite.recorded:
        answers = (it["content"] for it in reversed(asked.after) if it["role"] == "assistant")
        case["output"] = text_of(next(answers, "")) if asked.earlier_turn else trace.output or ""
    # A placeholder outside `context` would later be taken for the user's own words, because some
    # cases files have no column for the id or tag that marks a case as promoted.
    text = as_text(case)
    if held := next((id for id in trace.chunk_ids if chunk_mark(id) in text), None):
        raise UsageError(
            f"it quotes a chunk outside its context, and traces keep only [chunk {held}] in "
            "its place. Write this case by hand, with the chunk's text."
        )
    if _needs_chunks(suite):
        known = chunks | trace.chunks
        case["context"] = [
            {"id": id, "text": known.get(id, chunk_mark(id))} for id in asked.chunk_ids
        ]
    if not target:
        try:
            suite.request(input, own, to_chunks(case.get("context")), is_case=True)
        except UsageError as error:
            message = f"it does not fit the prompt of {suite.name}: {error.message}"
            remedy = f" {_NO_VARIABLE}" * ("unknown variable" in message)
            raise UsageError(message + remedy) from error
    return case


def _needs_chunks(suite: Suite) -> bool:
    """A target runs its own retriever, but a prompt must be handed the chunks."""
    return "context" in suite.prompt.names and not suite.settings.target


def _known_chunks(suite: Suite, traces: Sequence[Trace]) -> dict[str, str]:
    """The text of the traces' chunks, where the suite's cases have it under the same id.

    Numeric ids are skipped, since they may be only a position in one request's list.
    """
    wanted = {id for trace in traces for id in trace.chunk_ids if not id.isdecimal()}
    if not wanted or not _needs_chunks(suite):
        return {}
    try:
        chunks = (it for case in suite.cases() for it in case.context if it.id in wanted)
        return {str(it.id): it.text for it in chunks if it.text != chunk_mark(it.id)}
    except UsageError:  # There may be no cases yet. Appending reports any other fault.
        return {}


def _validate(checker: NewCases, case: Case) -> None:
    if lost := ", ".join(str(it.id) for it in case.context if it.text == chunk_mark(it.id)):
        raise UsageError(
            f"its chunks are missing, as traces keep only their ids: {lost}. Write the case by "
            "hand. With `trace: {chunks: true}`, later traces keep them."
        )
    try:
        checker.validate(case)
    except UsageError as error:
        if "unknown variable" in error.message:
            raise UsageError(f"{error.message} {_NO_VARIABLE}") from error
        is_answer = "expect" in error.message or "right answer" in error.message
        raise (_NeedsAnswer if is_answer else UsageError)(error.message) from error


def _result_notes(suite: Suite, trace: Trace, case: Json, result: Appended) -> list[str]:
    notes, has = [], as_text(result.case.expect)
    if case["expect"] is not None and has != as_text(case["expect"]):
        notes.append(f"It expects {has or 'nothing'}. Edit it there if that is wrong.")
    elif case["id"] == trace.request_id and _would_pass(suite, result.case, trace):
        notes.append(
            "The run in this trace passes the suite's checks, so the case may pass with "
            "nothing fixed. Give it an expect or a check that this run fails."
        )
    if result.is_filled:
        notes.append("Its expect was blank, and is now filled in.")
    return notes


def _would_pass(suite: Suite, case: Case, trace: Trace) -> bool:
    """Whether what went wrong in a trace escapes the checks. No model or user's code is run."""
    went_wrong = trace.flagged or any(step.outcome == "crashed" for step in trace.steps)
    is_quick = all(it.kind.make and "embedder" not in it.kind.needs for it in suite.checks)
    if not (went_wrong and trace.output and is_quick) or suite.settings.judges or case.checks:
        return False
    run = Transcript.of_answer(trace.output, trace.tool_calls, steps=trace.steps)
    run.input, run.expect, run.context = case.input, case.expect, case.context
    run.vars = suite.variables(case.input, case.vars)
    verdicts = runtime.run(grade(suite.checks, run, suite.settings.timeout))
    return all(verdict.passed for verdict in verdicts)


def _input_notes(suite: Suite, trace: Trace, case: Json, masked: bool) -> Iterator[str]:
    text = as_text([case["input"], case["vars"], case.get("context") if trace.chunks else ""])
    marks = ", ".join(dict.fromkeys(PLACEHOLDER.findall(text)))
    # A user's own redaction function may have changed the input without leaving a placeholder.
    is_masked = trace.masked or trace.input is None  # Of messages, a trace does not say.
    if (is_masked and marks) or (masked and CUT not in text):
        held = f", and holds {marks}" if marks else ""
        yield f"Its input was redacted{held}. Put in made-up values if they matter."
    if CUT in text:
        yield f"Its input was too long to keep, and was cut at {CUT}. Paste in the rest."
    if f"[{ATTACHMENT}]" in as_text([trace.input, trace.messages]):
        yield "Its attachments are missing, as traces keep none. List them under files."
    found = {it["id"] for it in case.get("context", ()) if it["text"] != chunk_mark(it["id"])}
    if missing := ", ".join(id for id in trace.chunk_ids if id not in found | {*trace.chunks}):
        remedy = "The target retrieves its own." if suite.settings.target else "Fill in context."
        yield f"Its chunks are missing, as traces keep only their ids: {missing}. {remedy}"
    if suite.user:
        yield "Its input is what the user said. Rewrite it as the user's goal."
    if pinned := ", ".join(name for name in case["vars"] if name in suite.settings.vars):
        yield f"It has its own {pinned}, which differed from the suite's."
    if trace.suite not in ("", suite.name) and not (suite.settings.target and trace.steps[1:]):
        yield f'It was served by "{trace.suite}", not by this suite.'
