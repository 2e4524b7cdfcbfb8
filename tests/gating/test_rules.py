"""The pure verdict: a seeded part of benchmarks/gate.py, and properties of any evidence."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalship.gating.baseline import Baseline, Fingerprint
from evalship.gating.noise import allowance, failures_to_confirm
from evalship.gating.rules import GateRules
from evalship.gating.tally import CaseRun
from evalship.suite.settings import GateSettings

bench = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/gate.py")))


@pytest.mark.parametrize(
    ("cases", "flaky", "calls"), [(20, 0.22, 1.05), (200, 0.22, 1.05), (100, 0.5, 1.07)]
)
def test_an_unchanged_suite_rarely_fails_and_costs_few_reruns(cases, flaky, calls):
    got = bench.simulate(cases, 400, shape=bench.mixed(flaky))
    assert got.fails <= 0.01 and got.calls <= calls and got.fixes <= 0.01


@pytest.mark.parametrize("cases", [20, 1000])
def test_one_broken_case_is_caught(cases):
    assert bench.simulate(cases, 30, bench.one_broken).fails == 1


def test_a_diffuse_drop_is_caught():
    assert bench.simulate(200, 500, bench.diffuse(5)).fails >= 0.85


def test_more_days_quieten_false_alarms_from_drift():
    one, three = (bench.simulate(200, 150, day=bench.drift(1), days=days).fails for days in (1, 3))
    assert three < one / 3


def test_real_runs_of_an_unchanged_prompt_raise_no_alarm(data):
    matrices = json.loads((data / "noise/pass_matrices.json").read_bytes())
    assert {r.verdict for real in matrices for r in bench.replayed(real["cases"], 20)} == {"pass"}


def test_the_figures_in_the_docs_are_the_codes():
    assert [round(allowance(variance), 1) for variance in (0, 1, 5, 25)] == [2, 3.7, 7.1, 14.8]
    needed = [[failures_to_confirm(k, 5, flaky) for flaky in (0, 10, 100, 1000)] for k in (5, 4)]
    assert needed == [[5, 10, 17, 30], [10, 23, 48, 102]]


counts = st.lists(st.integers(0, 5), min_size=1, max_size=30)


@given(counts)
def test_one_flaky_case_alone_never_fails(passes):
    records, first = bench.baseline_of([*passes, 5], 5), iter([False])
    result = bench.gate(
        records, lambda at: next(first, True) if at == len(passes) else passes[at] > 0
    )
    assert (result.verdict, result.flaky) == ("pass", [str(len(passes))])


@given(counts, st.randoms(use_true_random=True), st.integers(0, 2))
def test_reruns_end_and_only_answered_failures_make_a_regression(passes, rng, max_broke):
    records = {case.id: case for case in bench.baseline_of(passes, 5)}
    kinds = [*bench.RUNS, CaseRun(False, answered=False)]
    chances = {id: rng.sample(kinds, rng.randint(1, 3)) for id in records}
    first = {id: rng.choice(runs) for id, runs in chances.items()}
    settings = GateSettings(max_broke=max_broke)
    gate = GateRules(
        Baseline(Fingerprint(), records), dict.fromkeys(first, ""), first, settings, ["0"]
    )
    reruns = {}
    while wanted := gate.next_runs(reruns).new:
        for id in wanted:
            reruns.setdefault(id, []).append(rng.choice(chances[id]))
            assert len(reruns[id]) < 200
    result = gate.verdict(reruns)
    runs = {id: [first[id], *reruns.get(id, [])] for id in first}
    assert not any(run.passed for id in result.broke for run in runs[id])
    if result.verdict == "regression":
        assert any(run.answered and not run.passed for made in runs.values() for run in made)
    if result.verdict == "pass":
        assert result.score >= result.floor and len(result.broke) <= max_broke
        assert sum(run.passed for run in runs["0"]) >= 5
