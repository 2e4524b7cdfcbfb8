"""A program that reads the input on stdin and answers on stdout."""

import asyncio
import os
import shutil
import signal
import time
from asyncio.subprocess import PIPE, Process
from contextlib import suppress

from evalship.cases import Case
from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text
from evalship.core.outcomes import OUTCOMES
from evalship.core.scope import EVAL_VARIABLE, OUTAGE_PREFIX, current_scope
from evalship.core.steps import Step
from evalship.core.store import home
from evalship.core.transcript import Transcript
from evalship.evals.targets.target import ChecksFor, Target, no_answer
from evalship.suite import Suite
from evalship.wires import brief

LARGEST_OUTPUT = 64 * 2**20
TRY_AGAIN_LATER = 75  # EX_TEMPFAIL in sysexits.h.


def command_target(suite: Suite, command: list[str], checks_for: ChecksFor) -> Target:
    folder, timeout = suite.sources.folder("target").absolute(), suite.settings.timeout
    name = command[0]
    program = shutil.which(folder / name if "/" in name or os.sep in name else name)
    if program is None:
        raise UsageError(
            f'cannot run "{name}": there is no such program, or it is not executable. '
            "Give the program and each argument as an item, as in [node, app.js]."
        )

    async def answer(case: Case) -> Transcript:
        began, mode = time.perf_counter(), "fresh" if current_scope().fresh else "cached"
        # The home is passed on because the program starts in another folder.
        ours = {EVAL_VARIABLE: mode, "EVALSHIP_HOME": str(home())}
        try:
            process = await asyncio.create_subprocess_exec(
                program,
                *command[1:],
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                cwd=folder,
                env={"PYTHONUTF8": "1", **os.environ, **ours},
                start_new_session=True,
            )
        except OSError as error:
            return no_answer("crashed", f'cannot run "{name}": {error.strerror}')
        try:
            async with asyncio.timeout(timeout):
                result = await _talk(process, case.given)
        except TimeoutError:
            result = no_answer("timeout", f"the command did not end within {timeout:g} s")
        finally:
            _kill(process)
        result.latency = time.perf_counter() - began
        return result

    return Target(answer, takes_input=True)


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
    lines = stderr.decode(errors="replace").strip().splitlines()
    outages = _outages(lines)
    if not code:
        return Transcript.of_answer(output.decode(errors="replace").rstrip("\r\n"), steps=outages)
    reason = brief(f"exit code {code}: {' '.join(lines[-3:])}".strip(": "))
    if outages or code != TRY_AGAIN_LATER:
        return Transcript(steps=outages, outcome="crashed", reason=reason)
    return no_answer("provider_error", reason)


def _outages(stderr: list[str]) -> list[Step]:
    """The outage that a Client in the program reported as it exited."""
    for line in stderr:
        for outcome in OUTCOMES if line.startswith(OUTAGE_PREFIX) else ():
            if reported := line.partition(f"{OUTAGE_PREFIX}{outcome}:")[1]:
                reason = brief(line.removeprefix(reported))
                return [Step.begin(outcome=outcome, reason=reason, fallback=True)]
    return []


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
