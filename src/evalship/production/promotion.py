"""Turns traces into golden cases, and says what the user still has to do to each."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from evalship.cases import Case, to_chunks
from evalship.core.errors import UsageError
from evalship.core.files import read_text, refuse_newer
from evalship.core.jsontext import Json, as_text
from evalship.core.messages import is_chat
from evalship.core.reply import Reply
from evalship.core.request import Chunk, Request
from evalship.core.transcript import Transcript
from evalship.evals.missing_chunks import PROMOTED_TAG
from evalship.reports.report import Sentence
from evalship.reports.text import line
from evalship.suite import INSTRUCTIONS, Suite
from evalship.suite.append import append_cases
from evalship.tracing import ATTACHMENT, CUT, WITHHELD, Masker, Text, snapshot
from evalship.tracing.queries import FORMAT, Trace

# What masking leaves in place of the text that it removed.
_PLACEHOLDER = re.compile(
    r"\[(?:secret|email|phone|card|iban|bank|id|ip|date|address|name|redacted|chunk [^\]]{1,80})\]|"
    + re.escape(WITHHELD)
)


class Promoted(Struct):
    """What became of one trace."""

    request_id: str
    case_id: str
    where: str  # "file:line".
    added: bool  # If not, the suite already had this case, and keeps any expect that it had.
    notes: list[str]  # What the user must still do, or know.


class _Export(Struct):
    traces: list[Trace]


def read_traces(path: Path, ids: Sequence[str] = ()) -> list[Trace]:
    """The traces in the output of `evalship traces --json`: those with these ids, or all."""
    text = read_text(path)
    try:
        refuse_newer(text, FORMAT, "these traces", str(path))
        traces = {it.request_id: it for it in msgspec.json.decode(text, type=_Export).traces}
    except (msgspec.DecodeError, RecursionError) as error:
        message = f"this is not what `evalship traces --json PATH` writes: {error}."
        raise UsageError(message, str(path)) from error
    missing = [id for id in ids if id not in traces]
    if missing or not traces:
        which = f'no trace with the id "{missing[0]}"' if missing else "no traces"
        raise UsageError(f"this file has {which}. Export them again.", str(path))
    return [traces[id] for id in ids or traces]


def promote(suite: Suite, traces: Sequence[Trace], expect: Any = None) -> list[Promoted]:
    """Add a case for each trace: `promote(suite, [trace], expect="5 days")`.

    If any trace cannot become a case, none is added. A trace's reply never becomes `expect`,
    since it is usually what went wrong.
    """
    masker = Masker(suite.settings.trace.redact, suite.sources.folder("trace"))
    # A trace also holds the suite's default variables, masked. Mask the defaults in the same way,
    # so that they can be recognised and left out of the case.
    shared = snapshot(Request({}, vars=suite.settings.vars), Reply.begin())
    defaults = msgspec.json.decode(masker.snapshot(shared), type=Text)
    chunks = _known_chunks(suite, traces)
    cases = [_case(suite, trace, defaults.vars, chunks) | {"expect": expect} for trace in traces]
    promoted = []
    for trace, case, result in zip(traces, cases, append_cases(suite, cases), strict=True):
        notes = list(_expect_notes(suite, result.case, expect))
        if result.is_filled:
            notes.append("Its expect was blank, and is now filled in.")
        if result.is_new:
            notes += _input_notes(suite, trace, case, trace.masked and not defaults.masked)
        found = result.case
        promoted.append(Promoted(trace.request_id, found.id, found.where, result.is_new, notes))
    return promoted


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


def _case(suite: Suite, trace: Trace, defaults: Json, chunks: dict[str | None, Chunk]) -> Json:
    name, target = f"trace {trace.request_id}", suite.settings.target
    if trace.source == "judge":
        raise UsageError(f"{name} is a judge's call. Promote the request that it judged.")
    transcript = Transcript(trace.output or "", input=trace.input, vars=trace.vars)
    input = _input(suite, transcript, trace.messages)
    if input in (CUT, WITHHELD) or (input is None and not transcript.vars):
        raise UsageError(
            f"{name} has no input to make a case of. The text of a success goes after 3 days "
            "unless it is flagged, and the suite's `trace` settings may keep none."
        )
    own = {k: v for k, v in transcript.vars.items() if k not in defaults or defaults[k] != v}
    case = {"id": trace.request_id, "input": input, "vars": own, "tags": [PROMOTED_TAG]}
    if suite.recorded:
        case["output"] = transcript.text
    # A placeholder outside `context` would later be taken for the user's own words, because some
    # cases files have no column for the id or tag that marks a case as promoted.
    text = as_text(case)
    if held := next((id for id in trace.chunk_ids if f"[chunk {id}]" in text), None):
        raise UsageError(
            f"{name} quotes a chunk outside its context, and traces keep only [chunk {held}] in "
            "its place. Write this case by hand, with the chunk's text."
        )
    if _needs_chunks(suite):
        case["context"] = [
            {"id": id, "text": chunks[id].text if id in chunks else f"[chunk {id}]"}
            for id in trace.chunk_ids
        ]
    if not target:
        try:
            suite.request(input, own, to_chunks(case.get("context")), is_case=True)
        except UsageError as error:
            message = f"{name} does not fit the prompt of {suite.name}: {error.message}"
            raise UsageError(message) from error
    return case


def _input(suite: Suite, transcript: Transcript, sent: list[Json]) -> Any:
    """What the caller gave. A request that went through no suite has only the messages `sent`."""
    input = transcript.input
    if input is None and not transcript.vars:
        input = sent or None
    if not is_chat(input):
        return input
    if suite.prompt.instructs:
        input = [turn for turn in input if turn["role"] not in INSTRUCTIONS] or input
    only = input[0].get("content") if len(input) == 1 and input[0]["role"] == "user" else None
    return only if isinstance(only, str) else input


def _needs_chunks(suite: Suite) -> bool:
    """A target runs its own retriever, but a prompt must be handed the chunks."""
    return "context" in suite.prompt.names and not suite.settings.target


def _known_chunks(suite: Suite, traces: Sequence[Trace]) -> dict[str | None, Chunk]:
    """The text of the traces' chunks, where the suite's cases have it under the same id.

    Numeric ids are skipped, since they may be only a position in one request's list.
    """
    wanted = {id for trace in traces for id in trace.chunk_ids if not id.isdecimal()}
    if not wanted or not _needs_chunks(suite):
        return {}
    try:
        chunks = (it for case in suite.cases() for it in case.context if it.id in wanted)
        return {it.id: it for it in chunks if it.text != f"[chunk {it.id}]"}
    except UsageError:  # There may be no cases yet. Appending reports any other fault.
        return {}


def _expect_notes(suite: Suite, case: Case, expect: Any) -> Iterator[str]:
    if expect is not None and as_text(case.expect) != as_text(expect):
        yield f"It expects {as_text(case.expect) or 'nothing'}. Edit it there if that is wrong."
        return
    transcript = Transcript("", context=case.context, input=case.input, expect=case.expect)
    transcript.vars = suite.variables(case.input, case.vars)
    try:
        for check in suite.checks:
            check.validate(transcript)
    except UsageError as error:
        why = "It has no right answer yet: fill in expect." if not case.expect else error.message
        yield f"{why} The suite will not run until then."


def _input_notes(suite: Suite, trace: Trace, case: Json, masked: bool) -> Iterator[str]:
    text = as_text([case["input"], case["vars"]])
    marks = ", ".join(dict.fromkeys(_PLACEHOLDER.findall(text)))
    # A user's own redaction function may have changed the input without leaving a placeholder.
    if (trace.masked and marks) or (masked and CUT not in text):
        held = f", and holds {marks}" if marks else ""
        yield f"Its input was redacted{held}. Put in made-up values if they matter."
    if CUT in text:
        yield f"Its input was too long to keep, and was cut at {CUT}. Paste in the rest."
    if f"[{ATTACHMENT}]" in as_text([trace.input, trace.messages]):
        yield "Its attachments are missing, as traces keep none. List them under files."
    found = {it["id"] for it in case.get("context", ()) if it["text"] != f"[chunk {it['id']}]"}
    if missing := ", ".join(id for id in trace.chunk_ids if id not in found):
        remedy = "The target retrieves its own." if suite.settings.target else "Fill in context."
        if case.get("context"):
            remedy += " The suite will not run until then."
        yield f"Its chunks are missing, as traces keep only their ids: {missing}. {remedy}"
    if pinned := ", ".join(name for name in case["vars"] if name in suite.settings.vars):
        yield f"It has its own {pinned}, which differed from the suite's."
    if trace.suite and trace.suite != suite.name:
        yield f'It was served by "{trace.suite}", not by this suite.'
