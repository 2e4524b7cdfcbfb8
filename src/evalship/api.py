"""`run` and `gate` from Python, and `evaluate` for a function with no suite file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

from evalship.core import runtime
from evalship.core.errors import UsageError
from evalship.evals import Budget, Options, Runner, SuiteResult, check_names
from evalship.suite import Suite, load_suite, make_suite


def evaluate(
    function: Callable[..., Any],
    cases: Iterable[Any] | str | PathLike[str],
    checks: Sequence[Any] = (),
    *,
    name: str | None = None,
    repeat: int = 1,
    **keys: Any,
) -> SuiteResult:
    """Call a function, sync or async, on each case, and grade what it returns.

    Example:
        result = evalship.evaluate(classify, [{"input": "It broke", "expect": "negative"}])

    `cases` is a list of dicts, a file or a DataFrame. `checks` and the other keywords are a suite's
    keys. A check may also be a function.
    """
    if not callable(function) or not isinstance(cases, Iterable | PathLike):
        raise UsageError("evaluate takes a function, and then a list of cases.")
    keys = {"target": {"python": function}, "cases": _listed(cases), "checks": checks, **keys}
    suite = make_suite(keys, name or getattr(function, "__name__", "evaluate"))
    return _held(runtime.run(Runner(suite, Options(hold=True)).run(repeats=repeat)))


def run(
    suite: str | PathLike[str],
    *,
    model: str | list[str] | None = None,
    only: str | Sequence[str] = (),
    limit: int | None = None,
    repeat: int = 1,
    concurrency: int | None = None,
    cache: bool = True,
    max_cost: float | None = None,
) -> SuiteResult:
    """Run one suite, as `evalship run` does.

    Example:
        assert evalship.run("evals/refunds.eval.yaml", only="urgent").score > 0.9
    """
    only = [only] if isinstance(only, str) else only
    options = _options(concurrency, cache, max_cost, only=only, limit=limit)
    runner = Runner(_load(suite, model), options)
    check_names(only, [runner.cases])
    return _held(runtime.run(runner.run(repeats=repeat)))


def gate(
    suite: str | PathLike[str],
    *,
    model: str | list[str] | None = None,
    concurrency: int | None = None,
    base: str | None = None,
    cache: bool = False,
    max_cost: float | None = None,
) -> SuiteResult:
    """Compare one suite with its baseline, as `evalship gate` does.

    Example:
        assert evalship.gate("evals/refunds.eval.yaml").gate.verdict == "pass"

    With a git ref as `base`, it judges the change since that commit, as `--base` does.
    """
    from evalship.gating import GateRunner

    runner = Runner(_load(suite, model), _options(concurrency, cache, max_cost))
    return _held(runtime.run(GateRunner(runner, base=base).run()))


def _listed(cases: Any) -> Any:
    """Cases that can be read more than once. A DataFrame would iterate over its columns."""
    if hasattr(cases, "to_dicts"):  # Polars.
        return cases.to_dicts()
    if hasattr(cases, "itertuples"):  # pandas, whose blanks are NaN, NA or NaT.
        rows = cases.astype(object).where(cases.notna(), None).to_dict("records")
        # A list that has been through Parquet is an array.
        return [{k: v.tolist() if hasattr(v, "tolist") else v for k, v in r.items()} for r in rows]
    return cases if isinstance(cases, str | PathLike | Mapping) else list(cases)


def _load(path: str | PathLike[str], model: str | list[str] | None) -> Suite:
    suite = load_suite(path)
    return suite.with_model(model) if model else suite


def _options(concurrency: int | None, cache: bool, max_cost: float | None, **more: Any) -> Options:
    budget = None if max_cost is None else Budget(max_cost)
    return Options(fresh=not cache, concurrency=concurrency, budget=budget, hold=True, **more)


def _held(result: SuiteResult) -> SuiteResult:
    result.cases = list(result.cases)
    return result
