"""How often the gate fails, on simulated suites and on recorded runs of real models.

    python benchmarks/gate.py [NOISE_FOLDER] [--trials N] [--table NAME]

Every verdict comes from evalship's own gate, reruns included. The figures are seeded, so they
are the same on every machine. Exits 1 if a target is missed.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import exp, inf, log
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from msgspec.structs import replace

from evalship.evals import GateResult
from evalship.gating.baseline import Baseline, Fingerprint, Record, pooled, record
from evalship.gating.pairs import OldVersion
from evalship.gating.rules import GateRules
from evalship.gating.tally import CaseRun
from evalship.suite.settings import GateSettings

RUNS = CaseRun(False, {"equals": False}), CaseRun(True, {"equals": True})
Rates = list[float]  # Each case's chance of passing.
Change = Callable[[Random, Rates], Rates]


def mixed(flaky: float) -> Callable[[Random], float]:
    """Steady cases, 66 in 100 of them passing, and this share of flaky ones."""
    return lambda rng: rng.betavariate(0.6, 0.5) if rng.random() < flaky else rng.random() < 0.66


USUAL = mixed(0.22)


def agent(rng: Random) -> float:
    """The pass rates of gpt-4o on tau-bench's airline tasks: pass^1 is 0.420, and pass^2 0.273."""
    return rng.betavariate(0.635, 0.877)


def unchanged(rng: Random, rates: Rates) -> Rates:
    return rates


def flaky_broken(rng: Random, rates: Rates) -> Rates:
    return [rate if rate == 1 else 0 for rate in rates]


def one_falls(to: float) -> Change:
    def change(rng: Random, rates: Rates) -> Rates:
        fallen = rng.choice([at for at, rate in enumerate(rates) if rate == 1])
        return [to if at == fallen else rate for at, rate in enumerate(rates)]

    return change


one_broken = one_falls(0)


def diffuse(points: float) -> Change:
    def change(rng: Random, rates: Rates) -> Rates:
        scale = 1 - points / 100 * len(rates) / sum(rates)
        return [rate * scale for rate in rates]

    return change


def drift(spread: float) -> Change:
    """The odds of every flaky case move together, by a factor of e^Normal(0, spread)."""

    def day(rng: Random, rates: Rates) -> Rates:
        shift = rng.gauss(0, spread)
        return [1 / (1 + exp(log((1 - p) / p) - shift)) if 0 < p < 1 else p for p in rates]

    return day


def some_wrong(rng: Random, rates: Rates) -> Rates:
    """A different 1% of the cases is wrong all day."""
    wrong = set(rng.sample(range(len(rates)), len(rates) // 100))
    return [0 if at in wrong else rate for at, rate in enumerate(rates)]


@cache
def counted(passes: int, runs: int) -> Record:
    seen = [RUNS[at < passes] for at in range(runs)]
    return record("", "", seen, cost=False, latency=False)


def baseline_of(passes: Sequence[int], runs: int) -> list[Record]:
    return [replace(counted(count, runs), id=str(at)) for at, count in enumerate(passes)]


def gate(
    records: list[Record],
    run: Callable[[int], bool],
    run_old: Callable[[int], bool] | None = None,
    has_target: bool = False,
    detect: float | None = None,
) -> GateResult:
    """One whole gate, where `run` runs the case at an index, and `run_old` is the control."""
    first = {case.id: RUNS[run(at)] for at, case in enumerate(records)}
    baseline = Baseline(Fingerprint(), {case.id: case for case in records})
    old = OldVersion(baseline.cases, may_excuse=not has_target) if run_old else OldVersion()
    settings = GateSettings(detect=detect)
    rules = GateRules(baseline, dict.fromkeys(first, ""), first, settings, old=old)
    reruns: dict[str, list[CaseRun]] = {}
    while any(wanted := rules.next_runs(reruns)) or any(wanted := rules.fixes_to_rerun(reruns)):
        for id in wanted.new:
            reruns.setdefault(id, []).append(RUNS[run(int(id))])
        for id in wanted.old:
            old.runs.setdefault(id, []).append(RUNS[run_old(int(id))])
    result = rules.verdict(reruns)
    result.reruns += sum(map(len, old.runs.values()))
    return result


@dataclass
class Measured:
    fails: float  # The share of gates.
    calls: float  # For each case.
    detectable: float  # The mean of what the reports said.
    fixes: float  # The share of gates that list a fixed case.


def simulate(
    cases: int,
    trials: int,
    change: Change = unchanged,
    shape: Callable[[Random], float] = USUAL,
    day: Change = unchanged,
    days: int = 1,
    base: bool = False,
    **keys: Any,
) -> Measured:
    """Each trial draws a new suite, records five runs on each day, and gates it on another."""
    rng = Random(cases)
    draw = rng.random

    def recorded(rates: Rates) -> list[Record]:
        passes = [
            int(5 * p) if p in (0, 1) else sum([draw() < p for _ in range(5)])
            for p in day(rng, rates)
        ]
        return baseline_of(passes, 5)

    def trial() -> GateResult:
        rates = [shape(rng) for _ in range(cases)]
        records = recorded(rates)
        for _ in range(days - 1):
            records = list(map(pooled, records, recorded(rates)))
        today = day(rng, rates)
        now = change(rng, today)
        control = (lambda at: draw() < today[at]) if base else None
        return gate(records, lambda at: draw() < now[at], control, **keys)

    fails = reruns = detectable = fixes = 0.0
    for _ in range(trials):
        result = trial()
        fails += result.verdict != "pass"
        reruns += result.reruns
        detectable += result.detectable or 0
        fixes += bool(result.fixed)
    calls = 1 + reruns / trials / cases
    return Measured(fails / trials, calls, detectable / trials, fixes / trials)


def replayed(matrix: list[str], splits: int = 200) -> Iterator[GateResult]:
    """Gates on real runs: each run in turn is gated against five others, or the other four.

    Reruns draw on the runs left over. Past those, they draw on all of the case's runs at random.
    """
    rng, runs = Random(0), len(matrix[0])
    if runs <= 6:
        orders = [[*range(at), *range(at + 1, runs), at] for at in range(runs)]
    else:
        orders = [rng.sample(range(runs), runs) for _ in range(splits)]
    for order in orders:
        size = min(5, runs - 1)
        passes = [sum(case[at] == "1" for at in order[:size]) for case in matrix]
        left = [[case[at] for at in order[size:]] for case in matrix]

        def run(at: int, left: list[list[str]] = left) -> bool:
            return (left[at].pop() if left[at] else rng.choice(matrix[at])) == "1"

        yield gate(baseline_of(passes, size), run)


def from_totals(real: dict, rng: Random) -> list[str]:
    """A matrix with a row's published totals. Which flaky cases passed in a run is drawn."""
    flaky, runs = range(real["flaky"]), len(real["passed_per_run"])
    ease = [rng.random() for _ in flaky]
    passing = []
    for total in real["passed_per_run"]:
        ranked = sorted(flaky, key=lambda at: rng.random() - ease[at])
        passing.append(set(ranked[: total - real["always_pass"]]))
    cases = ["".join("01"[at in run] for run in passing) for at in flaky]
    return cases + ["1" * runs] * real["always_pass"] + ["0" * runs] * real["always_fail"]


class Target(NamedTuple):
    """Bounds on the share of gates that fail, and on the calls for each case."""

    least: float = 0
    most: float = 1
    calls: float = inf

    def __str__(self) -> str:
        share = f"≥ {self.least:.0%}" if self.least else f"≤ {self.most:.0%}"
        return share + f" at ≤ {self.calls:g}" * (self.calls < inf)

    def is_met(self, got: Measured) -> bool:
        return self.least <= got.fails <= self.most and got.calls <= self.calls


QUIET, CAUGHT = Target(most=0.01), Target(0.99)
CHEAP, ONE_RUN = Target(most=0.01, calls=1.35), Target(most=0.01, calls=1.05)
AGENT = {"shape": agent, "has_target": True}
DETECT = AGENT | {"detect": 0.1}

# Cases, a name, what to simulate, and the targets with --base and without it.
Scenario = tuple[int, str, dict[str, Any], Target | None, Target | None]
TARGETS: list[Scenario] = [
    *[(cases, "none", {}, CHEAP, ONE_RUN) for cases in (20, 50, 200, 1000)],
    *[
        (cases, f"none; drift of {spread}", {"day": drift(spread)}, QUIET, None)
        for cases in (200, 1000)
        for spread in (0.5, 1)
    ],
    (200, "none; a different 1% wrong each day", {"day": some_wrong}, QUIET, None),
    *[(n, "one case broken", {"change": one_broken}, CAUGHT, CAUGHT) for n in (20, 200, 1000)],
    *[
        (cases, "one case falls to 15%", {"change": one_falls(0.15)}, Target(0.75), None)
        for cases in (20, 200, 1000)
    ],
    *[(n, "every flaky case broken", {"change": flaky_broken}, None, None) for n in (20, 50)],
    (200, "5 points, diffuse", {"change": diffuse(5)}, Target(0.95), Target(0.85)),
    (1000, "2 points, diffuse", {"change": diffuse(2)}, Target(0.92), Target(0.88)),
    (50, "agent; none", AGENT, QUIET, QUIET),
    (50, "agent; 10 points", AGENT | {"change": diffuse(10)}, Target(0.55), None),
    (50, "agent, detect 0.1; none", DETECT, Target(most=0.01, calls=5), QUIET),
    (50, "agent, detect 0.1; 10 points", DETECT | {"change": diffuse(10)}, Target(0.85), None),
]
SHAPES = [
    (200, "no flaky cases", mixed(0)),
    (20, "half flaky", mixed(0.5)),
    (200, "half flaky", mixed(0.5)),
    (1000, "half flaky", mixed(0.5)),
    (200, "every case a coin toss", lambda rng: 0.5),
    (200, "every case passes 1 in 4", lambda rng: 0.25),
    (50, "every case passes 98 in 100", lambda rng: 0.98),
    (10000, "22% flaky", USUAL),
]


def table(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print(
        "|", " | ".join(f"{c:,}" if isinstance(c, int) else str(c) for c in cells), "|", flush=True
    )


def trials_for(cases: int, trials: int) -> int:
    return max(1, trials if cases <= 200 else trials // 2 if cases <= 1000 else trials // 10)


def report(title: str, scenarios: Sequence[Scenario], trials: int) -> bool:
    """Print a table of scenarios, and return whether each met its targets."""
    columns = "calls a case", "target"
    table(title, "cases", "change", "gates", "fail with --base", *columns, "without", *columns)
    met, fixes = True, 0.0
    for cases, name, keys, *targets in scenarios:
        gates, cells = trials_for(cases, trials), []
        for base, target in zip((True, False), targets, strict=True):
            got = simulate(cases, gates, base=base, **keys)
            is_met = not target or target.is_met(got)
            met &= is_met
            fixes = max(fixes, 0 if keys.keys() & {"change", "day"} else got.fixes)
            mark = "" if is_met else " MISSED"
            cells += [f"{got.fails:.2%}", f"{got.calls:.2f}", f"{target or ''}{mark}"]
        row(cases, name, gates, *cells)
    print(f"\nAt most {fixes:.2%} of the unchanged suites in a row had a case listed as fixed.")
    return met


def targets(args: argparse.Namespace) -> bool:
    return report("Targets", TARGETS, args.trials)


def shapes(args: argparse.Namespace) -> bool:
    # With a target the control excuses nothing, so it can only add false alarms.
    scenarios = [
        (cases, f"none; {name}", {"shape": shape, "has_target": True}, QUIET, QUIET)
        for cases, name, shape in SHAPES
    ]
    return report("Other shapes of noise, in a suite with a target", scenarios, 2 * args.trials)


def stated(args: argparse.Namespace) -> bool:
    table("The drop that the report says it catches 4 times in 5", "cases", "drop", "caught")
    for cases in (20, 200, 1000):
        points = 100 * simulate(cases, 100).detectable
        got = simulate(cases, max(1, args.trials // 2), diffuse(points))
        row(cases, f"{points:.1f} points", f"{got.fails:.0%}")
    return True


def days(args: argparse.Namespace) -> bool:
    spans, trials = (2, 3, 5), max(1, args.trials // 2)
    table("False alarms after --add", "cases", "drift", *[f"{n}-day baseline" for n in spans])
    for cases, spread in (200, 0.5), (200, 1), (1000, 0.5):
        got = [simulate(cases, trials, day=drift(spread), days=span) for span in spans]
        row(cases, spread, *[f"{each.fails:.1%}" for each in got])
    return True


def real(args: argparse.Namespace) -> bool:
    if not args.noise:
        return True
    table("Real runs, nothing changed", "model", "task", "cases × runs", "gates", "that fail")

    def is_quiet(results: Iterable[GateResult], *names: str) -> bool:
        fails = [result.verdict != "pass" for result in results]
        row(*names, len(fails), sum(fails))
        return sum(fails) <= len(fails) / 100

    met = True
    for task in json.loads((args.noise / "pass_matrices.json").read_bytes()):
        size = f"{len(task['cases'])} × {len(task['cases'][0])}"
        met &= is_quiet(replayed(task["cases"]), task["model"], task["task"], size)
    rng, lines = Random(0), (args.noise / "run_summaries.jsonl").read_bytes().splitlines()
    matrices = [from_totals(json.loads(line), rng) for line in lines for _ in range(10)]
    results = (result for each in matrices for result in replayed(each, 10))
    return is_quiet(results, "totals only", f"{len(lines)} tasks", "10 runs each") and met


def main() -> int:
    tables = {each.__name__: each for each in (targets, shapes, stated, days, real)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("noise", nargs="?", type=Path, help="the folder of recorded runs")
    parser.add_argument("--trials", type=int, default=2000, help="for each row up to 200 cases")
    parser.add_argument("--table", action="append", choices=tables, help="print only this one")
    args = parser.parse_args()
    met = [tables[name](args) for name in args.table or tables]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
