"""The pure verdict: a seeded part of benchmarks/gate.py, and properties of any evidence."""

import json
import runpy
from collections import Counter
from math import sqrt
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalship.gating.baseline import Baseline, Fingerprint
from evalship.gating.noise import MOST_ROUNDS, Scores, allowance, failures_to_confirm
from evalship.gating.pairs import MOST_PAIRS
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


@pytest.mark.parametrize(
    ("cases", "name", "trials"),
    [
        (20, "none", 2000),
        (200, "none", 150),
        (200, "none; drift of 1", 60),
        (200, "none; a different 1% wrong each day", 50),
        (200, "one case broken", 30),
        (20, "one case falls to 15%", 200),
        (200, "5 points, diffuse", 60),
        (50, "agent; 10 points", 60),
        (50, "agent, detect 0.1; none", 200),
        (50, "agent, detect 0.1; 10 points", 60),
    ],
)
def test_the_targets_under_base_are_met_within_the_error_of_a_few_trials(cases, name, trials):
    [(keys, target)] = [row[2:4] for row in bench.TARGETS if row[:2] == (cases, name)]
    got, bound = bench.simulate(cases, trials, base=True, **keys), target.least or target.most
    error = 2 * sqrt(bound * (1 - bound) / trials)
    assert target.least - error <= got.fails <= target.most + error and got.calls <= target.calls


def noisy_beside_steady():
    """A baseline of 25 runs: 40 cases that always passed, and 60 that are a coin toss."""
    return bench.baseline_of([25] * 40 + [12, 13] * 30, 25)


def test_a_long_baseline_does_not_make_a_bad_day_dear():
    rng = Random(0)

    def run(at):
        return at < 40 or rng.random() < 0.25

    results = [bench.gate(noisy_beside_steady(), run, run) for _ in range(5)]
    assert {result.verdict for result in results} == {"pass"}
    assert 0 < max(result.rounds.rounds for result in results if result.rounds) <= 26


def test_flips_are_not_excused_for_being_few_beside_the_noise():
    """Four steady cases fail every other run, which is too seldom for a break."""
    runs, old_runs = Counter(), Counter()

    def run(at):
        runs[at] += 1
        return runs[at] % 2 == 0 if at < 4 else passes(at, runs)

    def run_old(at):
        old_runs[at] += 1
        return passes(at, old_runs)

    def passes(at, made):
        return at < 40 or (at + made[at]) % 2 == 0

    result = bench.gate(noisy_beside_steady(), run, run_old)
    assert "flips" in result.failed_rules


def test_real_runs_of_an_unchanged_prompt_raise_no_alarm(data):
    matrices = json.loads((data / "noise/pass_matrices.json").read_bytes())
    assert {r.verdict for real in matrices for r in bench.replayed(real["cases"], 20)} == {"pass"}


def test_the_figures_in_the_docs_are_the_codes():
    assert [round(allowance(variance), 1) for variance in (0, 1, 5, 25)] == [2, 3.7, 7.1, 14.8]
    needed = [[failures_to_confirm(k, 5, flaky) for flaky in (0, 10, 100, 1000)] for k in (5, 4)]
    assert needed == [[5, 10, 17, 30], [10, 23, 48, 102]]
    assert (MOST_PAIRS, MOST_ROUNDS) == (31, 200)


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


@given(counts, st.randoms(use_true_random=True), st.booleans(), st.sampled_from([None, 0.5]))
def test_the_control_ends_and_never_excuses_what_it_passes(passes, rng, has_target, detect):
    new, old = ([rng.choice([0, 0.5, 1]) for _ in passes] for _ in range(2))
    calls = Counter()

    def runner(rates):
        def run(at):
            calls[at] += 1
            assert calls[at] < 500
            return rng.random() < rates[at]

        return run

    records = bench.baseline_of(passes, 5)
    result = bench.gate(records, runner(new), runner(old), has_target, detect)
    assert not any(has_target or old[int(id)] == 1 for id in result.drifted)
    if (5, 1, 0) in zip(passes, old, new, strict=True):
        assert result.verdict != "pass"


@given(counts)
def test_the_least_detect_is_the_least_that_fits_the_rounds(passes):
    scores = Scores([(case.passed, 0) for case in bench.baseline_of(passes, 5)], None)
    least = scores.least_detect()
    assert scores.most_rounds(least * len(passes)) <= MOST_ROUNDS
    assert scores.most_rounds((least - 0.001) * len(passes)) > MOST_ROUNDS
