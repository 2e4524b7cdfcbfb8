"""A program that reads the input on stdin and answers on stdout."""

import asyncio
import os
import shutil
import signal
import time
from asyncio.subprocess import PIPE, Process
from contextlib import suppress

from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text
from evalship.evals.targets.answer import Answer, Target
from evalship.pipeline.attribution import EVAL_VARIABLE
from evalship.providers.failures import brief
from evalship.suite.case import Case
from evalship.suite.suite import Suite

LARGEST_OUTPUT = 64 * 2**20


def command_target(suite: Suite, command: list[str]) -> Target:
    folder, timeout = suite.sources.folder("target").absolute(), suite.settings.timeout
    name = command[0]
    program = shutil.which(folder / name if "/" in name or os.sep in name else name)
    if program is None:
        raise UsageError(
            f'cannot run "{name}": there is no such program, or it is not executable. '
            "Give the program and each argument as an item, as in [node, app.js]."
        )

    async def answer(case: Case, repeat: int, fresh: bool) -> Answer:
        began, mode = time.perf_counter(), "fresh" if fresh else "cached"
        try:
            process = await asyncio.create_subprocess_exec(
                program,
                *command[1:],
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                cwd=folder,
                env={"PYTHONUTF8": "1", **os.environ, EVAL_VARIABLE: mode},
                start_new_session=True,
            )
        except OSError as error:
            return Answer(None, "crashed", f'cannot run "{name}": {error.strerror}')
        try:
            async with asyncio.timeout(timeout):
                result = await _talk(process, case.given)
        except TimeoutError:
            result = Answer(None, "timeout", f"the command did not end within {timeout:g} s")
        finally:
            _kill(process)
        result.latency = time.perf_counter() - began
        return result

    return Target(answer, takes_input=True)


async def _talk(process: Process, input: object) -> Answer:
    assert process.stdin and process.stdout and process.stderr
    with suppress(OSError, RuntimeError):  # It may end without reading.
        process.stdin.write(as_text(input).encode())
        process.stdin.close()
    complaints = asyncio.create_task(_tail(process.stderr))
    # What it left running would keep its pipes open.
    ended = asyncio.create_task(process.wait())
    ended.add_done_callback(lambda _: _kill(process))
    try:
        output = bytearray()
        while chunk := await process.stdout.read(2**16):
            output += chunk
            if len(output) > LARGEST_OUTPUT:
                return Answer(None, "crashed", f"it printed over {LARGEST_OUTPUT >> 20} MiB")
        if code := await ended:
            return Answer(
                None, "crashed", brief(f"exit code {code}: {await complaints}".strip(": "))
            )
    finally:
        complaints.cancel()
    return Answer(output.decode(errors="replace").rstrip("\r\n"))


async def _tail(stream: asyncio.StreamReader) -> str:
    kept = b""
    while chunk := await stream.read(2**16):
        kept = (kept + chunk)[-(2**16) :]
    return "\n".join(kept.decode(errors="replace").strip().splitlines()[-3:])


def _kill(process: Process) -> None:
    """End the program and, where there are process groups, all that it started."""
    with suppress(ProcessLookupError, PermissionError):
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
