"""The control's own process. It copies a commit's files, and runs the cases that it is sent.

Messages are pickled, on stdin and stdout. The first is a `Start`, answered by a `Ready`. Each later
one is a `Round`, answered by a SuiteResult. A text in place of an answer says what went wrong.
"""

import atexit
import os
import pickle
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from evalship.core import runtime
from evalship.core.errors import EvalshipError, UsageError
from evalship.core.secrets import remember_environment, scrub
from evalship.core.store import home
from evalship.core.usercode import describe
from evalship.evals import Budget, Options, Runner
from evalship.gating.baseline import Fingerprint
from evalship.gating.commit import Commit
from evalship.gating.footprint import Footprint, edited_setup, footprint
from evalship.gating.inventory import Inventory
from evalship.suite import ModelName, load_suite

STOP_SECONDS = 2  # To end the programs that it has started.
IS_APP = "an app's old version may be running new code"


class Start(NamedTuple):
    base: Commit
    suite: Path
    files: list[Path] | None  # Those that it reads today. None if it runs code, which may read any.
    models: list[ModelName]  # From --model.
    columns: list[str]  # Those that today's digests cover.
    concurrency: int | None
    has_budget: bool


class Ready(NamedTuple):
    digests: dict[str, set[str]]  # Of each case: by the columns that it reads, and by today's.
    fingerprint: Fingerprint
    python_checks: set[str]
    doubt: str  # Why its failures may be the change's doing too, if they may.


class Round(NamedTuple):
    ids: list[str]
    money: float  # What is left of --max-cost.


def serve(scratch: str) -> None:
    """`scratch` is an empty folder, for the copy and any temporary files."""
    # The user's code may print, or read from stdin.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for descriptor in 0, 1:
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    os.environ["TMPDIR"] = scratch
    messages: SimpleQueue[Any] = SimpleQueue()

    def end() -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        if hasattr(os, "killpg"):  # This process, and those that the app has left running.
            os.killpg(os.getpid(), signal.SIGKILL)

    def listen() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                messages.put(pickle.load(requests))
        # The gate has been killed, so nothing else will stop the calls or remove the copy.
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(STOP_SECONDS)
        end()

    atexit.register(end)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(BrokenPipeError, KeyboardInterrupt):
        threading.Thread(target=listen, daemon=True).start()
        for answer in _answers(messages.get, Path(scratch)):
            pickle.dump(answer, answers)
            answers.flush()


def _answers(receive: Callable[[], Any], scratch: Path) -> Iterator[object]:
    try:
        runner, ready = _load(receive(), scratch)
        yield ready
        cases = {case.id: case for case in runner.cases}
        while True:
            batch: Round = receive()
            if budget := runner.options.budget:
                budget.limit = budget.spent + batch.money
            before = budget.spent if budget else 0.0
            result = runtime.run(runner.run([cases[id] for id in batch.ids]))
            result.cases = list(result.cases)
            yield result, budget.spent - before if budget else 0.0
    except Exception as error:
        remember_environment()
        yield scrub(str(error) if isinstance(error, EvalshipError) else describe(error))


def _load(start: Start, scratch: Path) -> tuple[Runner, Ready]:
    base = start.base
    root = base.check_out(scratch, start.files)
    path = root / base.name(start.suite)
    if start.files is not None and not _is_complete(path):
        base.check_out(scratch)
    _move_into(root, base)
    suite = load_suite(os.path.relpath(path))
    if (target := suite.settings.target) and target.http:
        raise UsageError("its target is an HTTP app, which only runs today's code.")
    budget = Budget(0) if start.has_budget else None
    options = Options(fresh=True, concurrency=start.concurrency, budget=budget)
    runner = Runner(suite.with_model(start.models) if start.models else suite, options)
    runner.prepare()
    inventory, read = Inventory(runner), footprint(path)
    digests = {
        case.id: {inventory.digests[case.id], inventory.digest(case, start.columns)}
        for case in runner.cases
    }
    functions = {check.name for check in read.functions}
    doubt = IS_APP if target else _doubt(read, root, base)
    return runner, Ready(digests, inventory.fingerprint, functions, doubt)


def _is_complete(path: Path) -> bool:
    """Whether a copy of the files that the suite reads today has all that it read before."""
    with suppress(UsageError):
        return not (load_suite(path).settings.target or footprint(path).runs_code)
    return False


def _doubt(read: Footprint, root: Path, base: Commit) -> str:
    """How the change could reach the old version of a suite that has no target."""
    for file in read.files:
        if not file.is_relative_to(root):
            return f"it reads {file}, which is not part of that commit"
    for check in read.functions:
        if check.is_guard:  # It chooses which reply the other checks are shown.
            return f'its guard "{check.name}" may be running new code'
    for model in read.models:
        if model.id.lower().startswith("local:"):
            return f"{model.id} runs on today's weights and packages"
    own = [file.relative_to(root).as_posix() for file in read.files]
    edited = edited_setup(read.models, own, base)
    return edited and f"the change edits {edited}, which both versions use"


def _move_into(root: Path, base: Commit) -> None:
    """Work in the copy as the gate does in the checkout, and import from it where it can."""

    def moved(entry: str) -> str:
        path = Path(entry).resolve()
        copy = root / base.name(path) if path.is_relative_to(base.root) else path
        return str(copy if copy.exists() else path)

    os.environ["EVALSHIP_HOME"] = str(home())
    if entries := os.environ.get("PYTHONPATH"):
        os.environ["PYTHONPATH"] = os.pathsep.join(map(moved, entries.split(os.pathsep)))
    sys.path[:] = map(moved, sys.path)
    here = Path(moved("."))
    os.chdir(here if here.is_relative_to(root) else root)
