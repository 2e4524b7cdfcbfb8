"""The statistics, on simulated traffic, with a look after every few requests."""

import json
import random
from statistics import median

import pytest

from evalship.rollout.evidence import Answer, Evidence, Terms
from evalship.rollout.verdict import FALSE_STOPS, decide, reason_to_stop

BAD = "invalid_output"


def answer(side, failed=False, **facts):
    return Answer("", side, **{"outcome": BAD if failed else "ok", **facts})


def served(requests, make, *, shadow=False, share=0.5, seed=0, **terms):
    """The verdict, or `worse` if it ever was. `make(number, side, rng)` gives an Answer."""
    rng, evidence = random.Random(seed), Evidence(shadow, Terms(True, **terms))
    for number in range(requests):
        chance = share(number) if callable(share) else share
        sides = (0, 1) if shadow else (int(rng.random() < chance),)
        answers = [make(number, side, rng) for side in sides]
        for one in answers:
            evidence.count(one)
        evidence.add(*answers)
        if number % 5 == 0 and reason_to_stop(evidence):
            break
    return decide(evidence), evidence


def verdict(*arguments, **options):
    finding, _ = served(*arguments, **options)
    return finding.verdict, finding.measure


def rates(old, new):
    return lambda number, side, rng: answer(side, rng.random() < (new if side else old))


both_modes = pytest.mark.parametrize("shadow", [True, False], ids=["shadow", "canary"])


def test_all_reasons_to_stop_share_one_percent():
    assert sum(FALSE_STOPS.values()) < 0.01


def test_real_regressions_stop_within_70_pairs_and_real_improvements_are_better(data):
    for row in map(json.loads, (data / "drift/llmdrift.jsonl").read_text().splitlines()):
        cases, found = list(zip(row["old"], row["new"], strict=True)), []
        is_worse = row["new"].count("1") < row["old"].count("1")
        for seed in range(101 if is_worse else 3):
            evidence, rng = Evidence(True, Terms()), random.Random(seed)
            for pairs in range(1, 800):  # noqa: B007
                old, new = rng.choice(cases)
                evidence.add(answer(0, old == "0"), answer(1, new == "0"))
                if new < old and reason_to_stop(evidence):
                    break
            found.append(pairs)
            assert decide(evidence).verdict == ("worse" if is_worse else "better")
        assert not is_worse or median(found) <= 70


@both_modes
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [(0, 0, "no_worse"), (0.1, 0.3, "worse"), (0.3, 0.1, "better"), (0.3, 0.3, "too_early")],
)
def test_each_verdict(shadow, old, new, expected):
    assert verdict(1000, rates(old, new), shadow=shadow)[0] == expected


def test_a_rise_of_two_points_is_seldom_called_no_worse():
    passes = 0
    for seed in range(60):
        evidence, rng = Evidence(True, Terms()), random.Random(seed)
        for number in range(1000):
            evidence.add(answer(0), answer(1, rng.random() < 0.02))
            if number % 20 == 0 and decide(evidence).verdict == "no_worse":
                passes += 1
                break
    assert passes <= 3


def test_a_share_that_changes_as_traffic_gets_harder_stops_nothing():
    def make(number, side, rng):
        return answer(side, rng.random() < (0.05 if number < 1000 else 0.5))

    for seed in range(5):
        found = verdict(2000, make, share=lambda number: 0.05 if number < 1000 else 0.9, seed=seed)
        assert found[0] != "worse"


@both_modes
def test_the_estimate_of_more_requests_is_about_right(shadow):
    early, evidence = served(60, rates(0, 0), shadow=shadow)
    enough = (evidence.sides[1].requests + early.more_requests) * (1 if shadow else 2)
    assert verdict(int(enough * 1.2), rates(0, 0), shadow=shadow)[0] == "no_worse"
    assert verdict(int(enough * 0.7), rates(0, 0), shadow=shadow)[0] == "too_early"


@both_modes
@pytest.mark.parametrize("outcome", [BAD, "timeout"])
@pytest.mark.parametrize("same", [{"unit": "busy"}, {"digest": 7}], ids=["user", "request"])
def test_one_user_or_one_request_counts_once(shadow, outcome, same):
    def make(number, side, rng):
        if number % 4:
            return answer(side, outcome=outcome if side else "ok", **same)
        return answer(side, unit=str(number), digest=-number)

    assert verdict(400, make, shadow=shadow)[0] == "too_early"


def chatted(users, make, *, shadow=False, share=0.5, seed=0):
    """The verdict on users who each make three requests. `make(turn, side, rng)` gives facts."""
    rng, evidence = random.Random(seed), Evidence(shadow, Terms(True))
    for user in range(users):
        sides = (0, 1) if shadow else (int(rng.random() < share),)
        for turn in range(3):
            answers = [answer(side, unit=f"u{user}", **make(turn, side, rng)) for side in sides]
            for one in answers:
                evidence.count(one)
            evidence.add(*answers)
        if user % 5 == 0 and reason_to_stop(evidence):
            break
    return decide(evidence).verdict


@both_modes
@pytest.mark.parametrize("outcome", [BAD, "timeout"])
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [(0, 0, "no_worse"), (0, 0.2, "worse"), (0.3, 0.05, "better"), (0.5, 0.9, "worse")],
)
def test_a_failure_after_a_users_first_request_counts(shadow, outcome, old, new, expected):
    def make(turn, side, rng):
        return {"outcome": outcome if turn and rng.random() < (new if side else old) else "ok"}

    assert chatted(800, make, shadow=shadow) == expected


@pytest.mark.parametrize(("new", "never"), [(0.2, ["worse"]), (0.26, ["no_worse", "better"])])
def test_a_cache_of_first_turns_misleads_neither_way(new, never):
    def make(turn, side, rng):
        if not (turn or side) and rng.random() < 0.7:
            return {"cached": True}
        return {"failed": turn and rng.random() < (new if side else 0.2)}

    assert chatted(3000, make) not in never


@both_modes
def test_cached_replies_prove_nothing(shadow):
    found = verdict(2000, lambda number, side, rng: answer(side, cached=True), shadow=shadow)
    assert found[0] == "too_early"


def test_a_warm_cache_does_not_stop_an_equal_candidate():
    def make(number, side, rng):
        if not side and rng.random() < 0.7:
            return answer(0, cached=True)
        return answer(side, rng.random() < 0.3)

    assert verdict(4000, make)[0] == "too_early"


def test_a_warm_cache_does_not_pass_a_worse_candidate():
    """Every pass of the present version's is cached, so its fresh replies all fail."""

    def make(number, side, rng):
        failed = rng.random() < (0.3 if side else 0.1)
        return answer(side, failed, cached=not (side or failed))

    assert verdict(4000, make) == ("too_early", "cache")


@pytest.mark.parametrize("warm_side", [0, 1])
@pytest.mark.parametrize("measure", ["failures", "judges"])
def test_a_cache_that_left_one_side_the_hard_requests_decides_nothing(warm_side, measure):
    def make(number, side, rng):
        wrong = rng.random() < 0.2
        facts = {"judged": int(not wrong)} if measure == "judges" else {"failed": wrong}
        return answer(side, cached=side == warm_side and not wrong, **facts)

    for seed in range(10):
        assert verdict(600, make, seed=seed, has_judges=measure == "judges")[0] == "too_early"


def test_a_partly_warm_cache_leaves_clear_verdicts_standing():
    def make(old, new):
        def one(number, side, rng):
            failed = rng.random() < (new if side else old)
            return answer(side, failed, cached=not (side or failed) and rng.random() < 0.3)

        return one

    rates = (0, 0), (0.4, 0.05), (0.05, 0.4)
    assert [verdict(1500, make(*it))[0] for it in rates] == ["no_worse", "better", "worse"]


@both_modes
@pytest.mark.parametrize("chances", [(1, 1), (0.5, 0.5), (0.6, 0.9)])
def test_an_outage_of_both_sides_neither_stops_nor_passes(shadow, chances):
    def make(number, side, rng):
        is_down = number > 50 and rng.random() < chances[side]
        return answer(side, outcome="provider_error" if is_down else "ok")

    assert verdict(2000, make, shadow=shadow)[0] == "too_early"


@both_modes
def test_an_outage_of_the_candidate_stops_it_after_every_user_has_been_counted(shadow):
    def make(number, side, rng):
        is_down = side and number > 1000
        return answer(side, outcome="timeout" if is_down else "ok", unit=str(number % 100))

    assert verdict(1100, make, shadow=shadow) == ("worse", "errors")


def judged(old, new, sample=0.1):
    def make(number, side, rng):
        passed = int(rng.random() >= (new if side else old))
        return answer(side, judged=passed if rng.random() < sample else None)

    return make


@both_modes
def test_sampled_verdicts_decide_and_are_waited_for(shadow):
    options = {"shadow": shadow, "has_judges": True}
    assert verdict(3000, judged(0.1, 0.6), **options) == ("worse", "judges")
    assert verdict(3000, judged(0.6, 0.1), **options) == ("better", "judges")
    assert verdict(1000, judged(0, 0), **options) == ("too_early", "judges")
    assert verdict(1000, judged(0, 0, sample=1), **options)[0] == "no_worse"


def test_flags_stop_a_canary_and_not_a_shadow():
    def make(number, side, rng):
        flagged = bool(side) and rng.random() < 0.2
        return answer(side, flagged=flagged, unit_flagged=flagged)

    assert verdict(600, make) == ("worse", "flags")
    assert verdict(600, make, shadow=True)[0] == "no_worse"


@both_modes
@pytest.mark.parametrize("measure", ["cost", "latency"])
def test_cost_and_latency_decide_only_past_the_gates_limit(shadow, measure):
    def make(number, side, rng):
        return answer(side, **{measure: rng.uniform(1, 2) * (2 if side else 1)})

    limit = f"max_{measure}_increase"
    assert verdict(800, make, shadow=shadow)[0] == "no_worse"
    assert verdict(800, make, shadow=shadow, **{limit: 1.5})[0] == "no_worse"
    assert verdict(800, make, shadow=shadow, **{limit: 0.2}) == ("worse", measure)


def test_cost_goes_by_the_mean():
    """The present side is usually cheaper, but escalates often enough to cost more."""

    def make(number, side, rng):
        return answer(side, cost=2 if side else 20 if rng.random() < 0.1 else 1)

    assert verdict(1500, make, shadow=True, max_cost_increase=0)[0] == "no_worse"
