"""Test an LLM feature, gate it in CI, and ship the file that you tested."""

import os
from importlib import import_module

__version__ = "0.2.0"

TYPE_CHECKING = False  # Importing `typing` for this would double the time that `--help` takes.
if TYPE_CHECKING:
    from evalship.api import evaluate, gate, run
    from evalship.client import AsyncClient, Client
    from evalship.core.errors import CannotMeasure, EvalshipError, RequestFailed, UsageError
    from evalship.core.reply import Reply
    from evalship.evals import CaseResult, Output, SuiteResult
    from evalship.instrument import step

__all__ = [
    "AsyncClient",
    "CannotMeasure",
    "CaseResult",
    "Client",
    "EvalshipError",
    "Output",
    "Reply",
    "RequestFailed",
    "SuiteResult",
    "UsageError",
    "evaluate",
    "gate",
    "run",
    "step",
]

_EXPORTS = {
    "api": ("evaluate", "gate", "run"),
    "client": ("AsyncClient", "Client"),
    "core.errors": ("CannotMeasure", "EvalshipError", "RequestFailed", "UsageError"),
    "core.reply": ("Reply",),
    "evals.result": ("CaseResult", "Output", "SuiteResult"),
    "instrument": ("step",),
}

if "EVALSHIP_EVAL_REPORT" in os.environ:  # This process is an eval's `command` target.
    import_module("evalship.core.program").report_at_exit()


def __getattr__(name: str) -> object:
    for module, names in _EXPORTS.items():
        if name in names:
            globals()[name] = getattr(import_module(f"evalship.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'evalship' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
