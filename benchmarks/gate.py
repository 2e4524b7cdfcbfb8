"""How often the gate fails, on simulated suites and on recorded runs of real models.

    python benchmarks/gate.py [NOISE_FOLDER] [--trials N]

Every verdict comes from evalship's own gate, reruns included. The figures are seeded, so they
are the same on every machine. Exits 1 if a target is missed.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import exp, log
from pathlib import Path
from random import Random
from typing import Any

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


# Cases, the change, its name, and the least share of gates that must fail.
CAUGHT = [
    (20, one_broken, "1 broken", 0.99),
    (200, one_broken, "1 broken", 0.99),
    (1000, one_broken, "1 broken", 0.99),
    (200, diffuse(5), "5 points diffuse", 0.85),
    (1000, diffuse(2), "2 points diffuse", 0.88),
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("noise", nargs="?", type=Path, help="the folder of recorded runs")
    parser.add_argument("--trials", type=int, default=4000, help="for each row up to 1,000 cases")
    args = parser.parse_args()
    met = []

    def report(cases: int, name: str, target: str, holds: Callable[[Measured], bool], **keys):
        trials = args.trials * 1000 // max(1000, cases)
        got = simulate(cases, trials, **keys)
        met.append(holds(got))
        mark = "" if met[-1] else " MISSED"
        row(
            cases,
            name,
            trials,
            f"{got.fails:.2%}",
            f"{got.calls:.3f}",
            f"{got.fixes:.2%}",
            target + mark,
        )

    columns = "trials", "gates that fail", "calls a case", "list a fix", "target"
    table("Targets", "cases", "change", *columns)
    for cases in (20, 50, 200, 1000):
        report(cases, "none", "≤ 1%, ≤ 1.05 calls", lambda m: m.fails <= 0.01 and m.calls <= 1.05)
    for cases, change, name, least in CAUGHT:
        report(
            cases, name, f"≥ {least:.0%}", lambda m, least=least: m.fails >= least, change=change
        )

    for cases in (20, 50):
        report(cases, "every flaky case broken", "none", lambda m: True, change=flaky_broken)

    table("Other shapes of noise, nothing changed", "cases", "noise", *columns)
    for cases, name, shape in SHAPES:
        report(cases, name, "≤ 1%", lambda m: m.fails <= 0.01, shape=shape)

    trials = args.trials // 4
    table("The drop that the report says it catches 4 times in 5", "cases", "drop", "caught")
    for cases in (20, 200, 1000):
        points = 100 * simulate(cases, 100).detectable
        row(cases, f"{points:.1f} points", f"{simulate(cases, trials, diffuse(points)).fails:.0%}")

    spans = (1, 2, 3, 5)
    table("False alarms when days differ", "cases", "drift", *[f"{n}-day baseline" for n in spans])
    for cases, drift in (200, 0.5), (200, 1), (1000, 0.5):
        got = [simulate(cases, trials, drift=drift, days=days) for days in spans]
        row(cases, drift, *[f"{each.fails:.1%}" for each in got])

    if args.noise:
        table("Real runs, nothing changed", "model", "task", "cases × runs", "gates", "that fail")
        for real in json.loads((args.noise / "pass_matrices.json").read_bytes()):
            fails = [result.verdict != "pass" for result in replayed(real["cases"])]
            size = f"{len(real['cases'])} × {len(real['cases'][0])}"
            row(real["model"], real["task"], size, len(fails), sum(fails))
            met.append(sum(fails) <= len(fails) / 100)
        rng, lines = Random(0), (args.noise / "run_summaries.jsonl").read_bytes().splitlines()
        matrices = [from_totals(json.loads(line), rng) for line in lines for _ in range(10)]
        fails = [result.verdict != "pass" for each in matrices for result in replayed(each, 10)]
        row("totals only", f"{len(lines)} tasks", "10 runs each", len(fails), sum(fails))
        met.append(sum(fails) <= len(fails) / 100)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
