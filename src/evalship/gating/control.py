"""The control: the feature as it is at `--base`, run today in a process of its own."""

import asyncio
import json
import os
import pickle
import signal
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from evalship.evals import CaseResult, ControlUse, Runner, SuiteResult
from evalship.gating.baseline import Baseline
from evalship.gating.commit import Commit, scratch_folder
from evalship.gating.control_process import IS_APP, STOP_SECONDS, Ready, Round, Start
from evalship.gating.footprint import Footprint
from evalship.gating.inventory import Inventory, edits
from evalship.gating.pairs import OldVersion

if TYPE_CHECKING:
    from subprocess import Popen

_START_SECONDS = 300  # To copy a large repository, and import the app.
# It takes this process's import path, so that it runs the same evalship.
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from evalship.gating.control_process import serve; serve(sys.argv[2])"
)


class _Failed(Exception):
    """The old version cannot be run, or not any more."""


class Control(ExitStack):
    """`with control:` around a gate. Its process starts only when a case is first run.

    `earlier` is the commit's baseline, matched to today's cases.
    """

    def __init__(
        self,
        base: Commit,
        runner: Runner,
        inventory: Inventory,
        earlier: Baseline | None,
        today: Footprint,
    ) -> None:
        super().__init__()
        self._base, self._runner, self._inventory = base, runner, inventory
        self._process: Popen[bytes] | None = None
        self._ids: dict[str, str] = {}  # Each case's id at the commit, by its id today.
        self.use = ControlUse()
        self.old = OldVersion()
        self.examples: dict[tuple[str, bool], CaseResult] = {}  # A case's first pass, and failure.
        target = runner.suite.settings.target
        self._files = None if target or today.runs_code else today.files
        if target and target.http:
            self._give_up("an HTTP target only runs today's code.")
        elif earlier is None:
            self._give_up("this suite is new, or had no usable baseline.")
        else:
            records = {case.id: case for case in earlier.shared(inventory.digests)}
            self.old = OldVersion(records, may_excuse=not target and not runner.suite.chosen)

    async def run(self, ids: Sequence[str]) -> SuiteResult | None:
        """Run each case once, and give the results today's ids. None if nothing could be run."""
        try:
            if self.old.records and not self._process:
                await self._start()
            todays = {self._ids[id]: id for id in ids if id in self.old.records}
            if not todays:
                return None
            budget = self._runner.options.budget
            money = budget.limit - budget.spent if budget else 0.0
            answer: tuple[SuiteResult, float] = await self._ask(Round(list(todays), money))
        except _Failed as error:
            self._give_up(str(error))
            return None
        result, spent = answer
        self.use.calls += result.calls
        for case in result.cases:
            case.id = todays[case.id]
            if case.answered:
                self.use.ran = True
                self.examples.setdefault((case.id, case.passed), case)
        if budget:
            budget.spent += spent
        if result.stopped == "model_not_found":  # The change may be the one that replaces it.
            self._give_up("its model is missing or retired.")
            result.complete, result.stopped = True, None
        elif budget and result.stopped:
            result.notes = [f"Stopped by --max-cost {budget.limit:g}. Raise it to go on."]
        return result

    async def _start(self) -> None:
        from subprocess import DEVNULL, PIPE, Popen

        suite, options = self._runner.suite, self._runner.options
        assert suite.path is not None
        self._scratch = scratch = self.enter_context(scratch_folder())
        command = [sys.executable, "-B", "-P", "-c", _PROGRAM, json.dumps(list(map(str, sys.path)))]
        try:
            self._process = Popen(
                [*command, scratch], stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True
            )
        except OSError as error:
            raise _Failed(f"{error.strerror}.") from error
        self.callback(self._stop, self._process)
        columns, limits = self._inventory.columns, (options.concurrency, bool(options.budget))
        try:
            async with asyncio.timeout(_START_SECONDS):
                ready = await self._ask(
                    Start(self._base, suite.path, self._files, suite.chosen, columns, *limits)
                )
        except TimeoutError:
            raise _Failed(f"it did not start within {_START_SECONDS} s.") from None
        self._learn(ready)

    def _learn(self, ready: Ready) -> None:
        """Find which cases the old version has, and what its failures can be trusted to mean."""
        old, now, was = self.old, self._inventory.fingerprint, ready.fingerprint
        digests = self._inventory.digests
        self._ids = _matched({id: digests[id] for id in old.records}, ready.digests)
        old.records = {id: old.records[id] for id in self._ids}
        edited = edits(was.checks | was.judges, now.checks | now.judges)
        old.doubted = {*edited, *ready.python_checks}
        suite, doubt = self._runner.suite, ready.doubt
        if suite.settings.target or suite.chosen:
            doubt = IS_APP if suite.settings.target else "--model is in use"
        if doubt:
            old.may_excuse = False
            self.use.why = f"The version at {self._base.ref} can excuse no failure, since {doubt}."

    async def _ask(self, message: Start | Round) -> Any:
        process = self._process
        assert process is not None

        def exchange() -> Any:
            assert process.stdin and process.stdout
            pickle.dump(message, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        try:
            answer = await asyncio.to_thread(exchange)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise _Failed("its process died.") from None
        if isinstance(answer, str):
            raise _Failed(answer.replace(f"{self._scratch / 'files'}{os.sep}", ""))
        return answer

    def _give_up(self, cause: str) -> None:
        self.old.records, self.old.may_excuse = {}, False
        self.use.why = (
            f"The version at {self._base.ref} could not be run, so the baseline alone decides: "
            f"{cause}"
        )

    @staticmethod
    def _stop(process: "Popen[bytes]") -> None:
        from subprocess import TimeoutExpired

        process.terminate()
        with suppress(TimeoutExpired):
            process.wait(STOP_SECONDS)
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
        with suppress(OSError), process:  # Closes its pipes, and waits for it.
            pass


def _matched(todays: Mapping[str, str], olds: Mapping[str, set[str]]) -> dict[str, str]:
    """For each of today's cases, the old one with its digest: that of its own id, if it can be."""
    ids = {id: id for id, digest in todays.items() if digest in olds.get(id, ())}
    free = defaultdict(list)
    for id in olds.keys() - ids.keys():
        for digest in olds[id]:
            free[digest].append(id)
    taken = set()
    for id in todays.keys() - ids.keys():
        while (others := free[todays[id]]) and id not in ids:
            if (other := others.pop()) not in taken:
                ids[id] = other
                taken.add(other)
    return ids
