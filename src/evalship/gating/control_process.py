"""The control's own process. It copies a commit's files, and runs the cases that it is sent.

Messages are pickled, on stdin and stdout. The first is a `Start`, answered by a `Ready`. Each later
one is a `Batch`, answered by a SuiteResult. A text in place of an answer says what went wrong.
"""

import os
import pickle
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from evalship.core import runtime
from evalship.core.errors import EvalshipError, UsageError
from evalship.core.secrets import remember_environment, scrub
from evalship.core.store import home
from evalship.core.usercode import describe
from evalship.evals import Budget, Options, Runner
from evalship.gating.baseline import Fingerprint
from evalship.gating.commit import Commit
from evalship.gating.footprint import footprint
from evalship.gating.inventory import Inventory
from evalship.suite import ModelName, load_suite


class Start(NamedTuple):
    base: Commit
    scratch: Path  # An empty folder, which the gate removes.
    suite: Path
    models: list[ModelName]  # From --model.
    columns: list[str]  # Those that today's digests cover.
    concurrency: int | None
    has_budget: bool


class Ready(NamedTuple):
    digests: dict[str, set[str]]  # Of each case: by the columns that it reads, and by today's.
    fingerprint: Fingerprint
    python_checks: set[str]
    has_target: bool
    outside: list[Path]  # Files that it read, but that are not the commit's.


class Batch(NamedTuple):
    ids: list[str]
    money: float  # What is left of --max-cost.


def serve() -> None:
    # The user's code may print, or read from stdin.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for descriptor in 0, 1:
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        for answer in _answers(requests):
            pickle.dump(answer, answers)
            answers.flush()


def _answers(requests: BinaryIO) -> Iterator[object]:
    start: Start = pickle.load(requests)
    try:
        runner, ready = _load(start)
        yield ready
        cases = {case.id: case for case in runner.cases}
        while requests.peek(1):  # type: ignore[attr-defined]
            batch: Batch = pickle.load(requests)
            if budget := runner.options.budget:
                budget.limit = budget.spent + batch.money
            before = budget.spent if budget else 0.0
            result = runtime.run(runner.run([cases[id] for id in batch.ids]))
            result.cases = list(result.cases)
            yield result, budget.spent - before if budget else 0.0
    except Exception as error:
        remember_environment()
        yield scrub(str(error) if isinstance(error, EvalshipError) else describe(error))


def _load(start: Start) -> tuple[Runner, Ready]:
    base = start.base
    root = base.check_out(start.scratch)
    path = root / base.name(start.suite)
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
    outside = [file for file in read.files if not file.is_relative_to(root)]
    return runner, Ready(digests, inventory.fingerprint, read.python_checks, bool(target), outside)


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
