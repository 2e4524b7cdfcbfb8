"""A gate's runs, kept for an hour so that `baseline --update` does not pay for them again."""

import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec import Struct

from evalship.core.errors import EvalshipError
from evalship.core.files import replacing
from evalship.core.jsontext import encode
from evalship.core.store import home, make_private
from evalship.evals import Runner, SuiteResult, runs
from evalship.gating.baseline import Baseline, encode_baseline
from evalship.gating.inventory import Inventory
from evalship.gating.tally import CaseRun

FRESH_SECONDS = 3600

Runs = dict[str, list[CaseRun]]


class _Gate(Struct, forbid_unknown_fields=True):
    run_id: str  # The stored run has the verdict, and each case's first output.
    runs: Runs


def save_gate(
    runner: Runner, inventory: Inventory, baseline: Baseline, result: SuiteResult, made: Runs
) -> None:
    """Keep a gate's runs, if they can stand in for new ones."""
    if runner.suite.settings.target:  # An app can change without any sign of it in the suite.
        return
    gate, path = result.gate, _path(runner, inventory, baseline)
    with suppress(OSError, EvalshipError):  # Without the file, `baseline` runs the cases itself.
        if not gate or gate.verdict == "unmeasured" or gate.unanswered or not runner.options.fresh:
            path.unlink(missing_ok=True)  # This gate may have seen what an earlier one did not.
            return
        make_private(path.parent)
        with replacing(path) as file:
            file.write(encode(_Gate(result.run_id, made)))
        for old in path.parent.glob("*.json"):
            if old.stat().st_mtime < time.time() - FRESH_SECONDS:
                old.unlink()


def recent_gate(
    runner: Runner, inventory: Inventory, baseline: Baseline, base: str | None
) -> tuple[SuiteResult, Runs] | None:
    """The last hour's latest gate of this feature and these cases, under `base` if given."""
    with suppress(OSError, EvalshipError, msgspec.DecodeError):
        saved = msgspec.json.decode(_path(runner, inventory, baseline).read_bytes(), type=_Gate)
        result = runs.load(saved.run_id)
        if not result or not result.gate or base not in (None, result.gate.base):
            return None
        if (
            len(result.cases) == len(saved.runs)
            and 0 <= time.time() - result.started < FRESH_SECONDS
        ):
            return result, saved.runs
    return None


def _path(runner: Runner, inventory: Inventory, baseline: Baseline) -> Path:
    """A name that changes with anything that the runs or the verdict depend on."""
    suite, addresses = runner.suite, [model.base_url for model in runner.models()]
    place = str(suite.path.resolve()) if suite.path else ""
    parts = ascii(place), inventory.fingerprint, addresses, runner.cases.digest, suite.settings.gate
    return (
        home() / "gates" / f"{sha256(encode(parts) + encode_baseline(baseline)).hexdigest()}.json"
    )
