"""The sequential test: its error holds under peeking, and it stops real regressions early."""

import json
from collections import Counter
from random import Random
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalship.core.sequential import (
    Sample,
    exceeds,
    falls_short,
    needed,
    pair_up,
    paired,
    rate,
)


def chance_of_stopping(values, chances, stops, looks):
    """The exact chance that `stops` is ever true, if it is asked after every observation."""
    going, stopped = {(0,) * len(values): 1.0}, 0.0
    for look in range(looks):
        after = Counter()
        for counts, reached in going.items():
            for at, chance in enumerate(chances(look)):
                after[*counts[:at], counts[at] + 1, *counts[at + 1 :]] += reached * chance
        going = {counts: p for counts, p in after.items() if not stops(Sample(values, counts))}
        stopped += sum(p for counts, p in after.items() if counts not in going)
    return stopped


shares = st.floats(0.01, 0.99)
errors = st.sampled_from([0.01, 0.05, 0.3])


@given(shares, errors, st.sampled_from([exceeds, falls_short]))
def test_a_true_rate_is_rarely_rejected_however_often_it_is_looked_at(true, error, test):
    def stops(sample):
        return test(sample, true, error)

    values = rate(0, 0).values
    assert chance_of_stopping(values, lambda _: (true, 1 - true), stops, 25) <= error


@pytest.mark.parametrize("old", [0.05, 0.5])
@pytest.mark.parametrize("rise", [0, 0.3])
@pytest.mark.parametrize("test", [exceeds, falls_short])
def test_nor_is_a_true_rise_in_paired_failures(old, rise, test):
    new = old + rise
    values, chances = paired(0, 0, 0).values, (new * (1 - old), old * (1 - new))
    chances = *chances, 1 - sum(chances)
    assert chance_of_stopping(values, lambda _: chances, lambda s: test(s, rise, 0.2), 20) <= 0.2


@given(st.lists(shares, min_size=2, max_size=4))
def test_cases_may_differ_if_it_is_asked_after_whole_rounds(rates):
    def stops(sample):
        return sum(sample.counts) % len(rates) == 0 and exceeds(sample, mean, 0.2)

    def chances(look):
        return rates[look % len(rates)], 1 - rates[look % len(rates)]

    mean = sum(rates) / len(rates)
    assert chance_of_stopping(rate(0, 0).values, chances, stops, 24) <= 0.2


counts = st.integers(0, 10**7) | st.integers(0, 30)


@given(counts, counts, counts, st.floats(-1, 1), errors)
def test_it_sides_with_the_sample_and_more_evidence_never_undoes_it(
    worse, better, level, mean, error
):
    sample = paired(worse, better, level)
    if exceeds(sample, mean, error):
        assert sample.mean > mean and not falls_short(sample, mean, error)
        assert exceeds(paired(worse + 1, better, level), mean, error)


@pytest.mark.parametrize("mean", [-1, 0, 0.5, 1])
def test_an_empty_sample_shows_nothing(mean):
    assert not exceeds(pair_up([]), mean, 0.5) and not falls_short(pair_up([]), mean, 0.5)


@pytest.mark.parametrize(("rise", "miss"), [(0.5, 0.1), (0.4, 0.2)])
def test_the_number_that_it_says_it_needs_is_about_right(rise, miss):
    def stops(sample):
        return exceeds(paired(*sample.counts, 0), 0, 0.005)

    looks, worse = needed(rise, 1 - rise**2, 0.005, miss), (1 + rise) / 2
    power = chance_of_stopping((1, -1), lambda _: (worse, 1 - worse), stops, looks)
    assert power == pytest.approx(1 - miss, abs=0.1)


def pairs_until_worse(rises, rng, most):
    """How many pairs, drawn from these rises in failure, show that the new version is worse."""
    seen = Counter()
    for rise in rng.choices(rises, k=most):
        seen[rise] += 1
        if rise > 0 and seen[1] > seen[-1] and exceeds(paired(seen[1], seen[-1], 0), 0, 0.01):
            return seen.total()
    return None


def test_a_models_real_regressions_are_stopped_early_and_its_improvements_are_not(data):
    rng, lines = Random(0), (data / "drift/llmdrift.jsonl").read_bytes().splitlines()
    medians = []
    for task in map(json.loads, lines):
        rises = [int(old) - int(new) for old, new in zip(task["old"], task["new"], strict=True)]
        stops = [pairs_until_worse(rises, rng, 500) for _ in range(200)]
        if sum(rises) > 0:
            medians.append(median(stops))
        else:
            assert stops.count(None) >= 198
    assert len(medians) == 4 and max(medians) <= 70
