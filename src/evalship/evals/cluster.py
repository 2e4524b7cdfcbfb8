"""`--ray`: workers on a cluster run the cases. All else stays on this machine."""

import asyncio
import logging
import os
import socket
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from evalship.cases import Case
from evalship.core import runtime
from evalship.core.environment import references
from evalship.core.errors import CannotMeasure, EvalshipError, UsageError, require
from evalship.core.jsontext import encode
from evalship.core.store import home
from evalship.evals.case_runner import CaseRunner
from evalship.evals.result import CaseResult
from evalship.pipeline import Lease
from evalship.providers import PRESETS
from evalship.suite import ModelName, Suite, load_suite

_LEFT_BEHIND = [".git", ".venv", "venv", "node_modules", ".evalship", ".env", ".env.*"]
_RETRIES = 3  # Of a case whose worker died.


class _Job(Struct, frozen=True):
    """What a worker needs to stand in for this process."""

    path: str
    model: bytes  # As JSON, if the suite's own is overridden.
    fresh: bool
    environment: tuple[tuple[str, str], ...]
    home: Path
    host: str


class Cluster:
    def __init__(self, case_runner: CaseRunner, address: str) -> None:
        self._ray = require("ray", "ray")
        self._address = address
        self._task = self._ray.remote(max_retries=_RETRIES)(_run_case)
        suite = case_runner.suite
        assert suite.path is not None
        if (target := suite.settings.target) and target.http and target.http.otlp_port:
            raise UsageError(
                'workers cannot share one "otlp_port". Leave out --ray, or have the app send its '
                "spans where the header x-evalship-otlp-endpoint says.",
                suite.where("target"),
            )
        environment = {name: os.environ.get(name, "") for name in _variables(suite)}
        self._job = _Job(
            _portable(suite.path),
            encode(suite.chosen),
            case_runner.fresh,
            tuple(environment.items()),
            home(),
            socket.gethostname(),
        )

    def connect(self) -> None:
        ray = self._ray
        if not ray.is_initialized():
            os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
            files = {"working_dir": str(Path.cwd()), "excludes": _LEFT_BEHIND}
            own = {"include_dashboard": False} if self._address == "local" else {}
            try:
                ray.init(self._address, runtime_env=files, logging_level=logging.ERROR, **own)
            except Exception as error:
                cause = str(error).strip().partition("\n")[0]
                raise CannotMeasure(f"cannot use Ray at {self._address}: {cause}") from error

    async def run(self, case: Case, repeat: int) -> CaseResult:
        files = tuple(replace(file, path=_portable(Path(file.path))) for file in case.files)
        task = self._task.remote(self._job, replace(case, files=files), repeat)
        try:
            found: CaseResult | EvalshipError = await task
        except asyncio.CancelledError:
            self._ray.cancel(task)
            raise
        except self._ray.exceptions.WorkerCrashedError:
            return CaseResult(
                id=case.id,
                input=case.given,
                expect=case.expect,
                output=None,
                passed=False,
                outcome="crashed",
                reason=f"its worker died {_RETRIES + 1} times",
                tags=case.tags,
                critical=case.critical,
                repeat=repeat,
                where=case.where,
            )
        except self._ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise CannotMeasure(f"the cluster failed: {cause}. --resume goes on.") from error
        if isinstance(found, EvalshipError):
            raise found
        return found


def _variables(suite: Suite) -> set[str]:
    """The variables that decide where the suite's calls go, and the keys that they need.

    A worker that lacked a base URL would send the cases to the provider's public address.
    """
    providers, names = suite.sources.needs(*suite.chosen)
    names.add("EVALSHIP_CACHE_URL")
    for provider, preset in PRESETS.items():
        names.add(preset.url_env)
        if provider in providers:
            names.update(preset.keys, references(preset.url))
    return {name for name in names if name in os.environ}


def _portable(path: Path) -> str:
    """Workers start in a copy of the working directory. Anything outside it must be shared."""
    path = path.resolve()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


@cache
def _case_runner(job: _Job) -> CaseRunner:
    # The home may be on a shared disk, and SQLite's log is only safe within one machine.
    host = socket.gethostname()
    own_home = job.home if host == job.host else job.home / "hosts" / host
    os.environ.update(job.environment, EVALSHIP_HOME=str(own_home))
    suite = load_suite(job.path)
    models = msgspec.json.decode(job.model, type=list[ModelName])
    return CaseRunner(suite.with_model(models) if models else suite, fresh=job.fresh)


def _run_case(job: _Job, case: Case, repeat: int) -> CaseResult | EvalshipError:
    try:
        with Lease().hold() if job.fresh else nullcontext():
            return runtime.run(_case_runner(job).run(case, repeat))
    except EvalshipError as error:
        return error
