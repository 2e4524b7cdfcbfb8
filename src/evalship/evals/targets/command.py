"""A program that reads the input on stdin and answers on stdout."""

import asyncio
import os
import shutil
import signal
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from evalship.cases import Case, to_chunks
from evalship.core.errors import UsageError, unknown
from evalship.core.jsontext import as_text
from evalship.core.program import ProgramReport
from evalship.core.scope import (
    EVAL_VARIABLE,
    MODEL_VARIABLE,
    REPORT_VARIABLE,
    SESSION_VARIABLE,
    SUITE_VARIABLE,
)
from evalship.core.store import home
from evalship.core.traffic import Outbound
from evalship.core.transcript import Transcript
from evalship.evals.result import Output
from evalship.evals.targets.app import AppCall
from evalship.evals.targets.receiver import RemoteSpans, SpanSource
from evalship.evals.targets.target import ChecksFor, Target, no_answer
from evalship.suite import Suite
from evalship.wires import brief

LARGEST_OUTPUT = 64 * 2**20
TRY_AGAIN_LATER = 75  # EX_TEMPFAIL in sysexits.h.
_OTLP = "OTEL_EXPORTER_OTLP_"


def command_target(suite: Suite, command: list[str], checks_for: ChecksFor) -> Target:
    folder, timeout = suite.sources.folder("target").absolute(), suite.settings.timeout
    name = command[0]
    program = shutil.which(folder / name if "/" in name or os.sep in name else name)
    if program is None:
        raise UsageError(
            f'cannot run "{name}": there is no such program, or it is not executable. '
            "Give the program and each argument as an item, as in [node, app.js]."
        )

    source = SpanSource()

    async def run(app: AppCall, case: Case, environment: dict[str, str]) -> Transcript:
        try:
            process = await asyncio.create_subprocess_exec(
                program,
                *command[1:],
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                cwd=folder,
                env={"PYTHONUTF8": "1", **os.environ, **environment},
                start_new_session=True,
            )
        except OSError as error:
            return no_answer("crashed", f'cannot run "{name}": {error.strerror}')
        try:
            async with asyncio.timeout(timeout):
                return await _talk(process, case.given)
        except TimeoutError:
            return no_answer("timeout", f"the command did not end within {timeout:g} s")
        finally:
            _kill(process)

    async def answer(case: Case) -> Transcript:
        app = AppCall(suite, case, checks_for(case))
        with TemporaryDirectory(prefix="evalship-", ignore_cleanup_errors=True) as temporary:
            report, output = Path(temporary, "steps.jsonl"), Path(temporary, "output.json")
            async with source.collect(app.root, _collector()) as spans:
                environment = {
                    **_span_variables(spans),
                    EVAL_VARIABLE: "fresh" if app.scope.fresh else "cached",
                    MODEL_VARIABLE: app.scope.model or "",
                    SUITE_VARIABLE: app.scope.suite or "",
                    "EVALSHIP_HOME": str(home()),  # Since the program starts in another folder.
                    "EVALSHIP_OUTPUT": str(output),
                    SESSION_VARIABLE: app.session,
                    REPORT_VARIABLE: str(report),
                }
                result = await run(app, case, environment)
            sent = None
            try:
                sent = _read_report(report, app)
                if result.messages and output.exists():
                    result = app.read(_read_output(output, result.written))
            except (UsageError, LookupError, TypeError, ValueError, RecursionError) as error:
                result = no_answer("crashed", f"cannot read what the program reported: {error}")
        app.end(result)
        return app.finish(result, spans.steps, spans.gap(), sent)

    return Target(answer, takes_input=True)


def _collector() -> str:
    """Where the program would send its spans outside an eval, if the environment says."""
    base = os.environ.get(f"{_OTLP}ENDPOINT", "").rstrip("/")
    return os.environ.get(f"{_OTLP}TRACES_ENDPOINT") or (base and f"{base}/v1/traces")


def _span_variables(spans: RemoteSpans) -> dict[str, str]:
    variables = {"TRACEPARENT": spans.traceparent}
    protocol = os.environ.get(f"{_OTLP}TRACES_PROTOCOL") or os.environ.get(f"{_OTLP}PROTOCOL")
    if spans.collector and protocol == "grpc":  # Those could not be passed on.
        return variables
    variables[f"{_OTLP}TRACES_ENDPOINT"] = f"{spans.own_url}/v1/traces"
    if not spans.collector:
        # A Client reports its steps by itself, so it has nobody to export to.
        variables |= {f"{_OTLP}ENDPOINT": spans.own_url, "EVALSHIP_EVAL_EXPORT": "off"}
        if protocol != "http/json":
            variables[f"{_OTLP}TRACES_PROTOCOL"] = "http/protobuf"
    return variables


def _read_report(path: Path, app: AppCall) -> Outbound | None:
    """Add the program's steps from `Client` and `step`, and return what else it sent."""
    if not path.exists():
        return None
    reports = msgspec.json.Decoder(ProgramReport).decode_lines(path.read_bytes())
    steps = [step for report in reports for step in (*report.steps, *report.replies)]
    for step in sorted(steps, key=lambda step: step.started):
        step.parent = step.parent or app.root.id
        if step.kind == "retrieval" and step.output is not None:
            step.output = to_chunks(step.output)
        app.steps.append(step)
    sent = [msgspec.structs.astuple(report.traffic) for report in reports]
    return Outbound(*map(sum, zip(*sent, strict=True)))


def _read_output(path: Path, answer: str) -> Output:
    if path.stat().st_size > LARGEST_OUTPUT:
        raise ValueError(f"it is over {LARGEST_OUTPUT >> 20} MiB")
    fields = msgspec.json.decode(path.read_bytes(), type=dict)
    known = Output.__struct_fields__[1:]
    for name in fields:
        if name not in known:
            raise ValueError(unknown("key", name, known))
    return Output(answer, **fields)


async def _talk(process: Process, input: object) -> Transcript:
    assert process.stdin and process.stdout and process.stderr
    with suppress(OSError, RuntimeError):  # It may end without reading.
        process.stdin.write(as_text(input).encode())
        process.stdin.close()
    stderr = bytearray()
    complaints = asyncio.create_task(_keep_tail(process.stderr, stderr))
    # What it left running would keep its pipes open.
    ended = asyncio.create_task(process.wait())
    ended.add_done_callback(lambda _: _kill(process))
    try:
        output = bytearray()
        while chunk := await process.stdout.read(2**16):
            output += chunk
            if len(output) > LARGEST_OUTPUT:
                return no_answer("crashed", f"it printed over {LARGEST_OUTPUT >> 20} MiB")
        code = await ended
        # A daemon that it started in a session of its own may never close stderr.
        await asyncio.wait([complaints], timeout=1)
    finally:
        complaints.cancel()
    if not code:
        return Transcript.of_answer(output.decode(errors="replace").rstrip("\r\n"))
    lines = stderr.decode(errors="replace").strip().splitlines()
    reason = brief(f"exit code {code}: {' '.join(lines[-3:])}".strip(": "))
    return no_answer("provider_error" if code == TRY_AGAIN_LATER else "crashed", reason)


async def _keep_tail(stream: asyncio.StreamReader, kept: bytearray) -> None:
    while chunk := await stream.read(2**16):
        kept[:] = (kept + chunk)[-(2**16) :]


def _kill(process: Process) -> None:
    """End the program and, where there are process groups, all that it started."""
    with suppress(ProcessLookupError, PermissionError):
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
