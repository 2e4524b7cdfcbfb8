"""Whether a change is better, level or worse, and what the report says of it."""

import json
from random import Random

import pytest

from evalship.cases import Case
from evalship.gating.balance import balance


def trade(feature, fixed, broke, **fields):
    """A baseline, and then a prompt that fixes the first cases and breaks the next."""
    feature.cases(40, **fields)
    feature.fail(*range(fixed))
    feature.record()
    feature.answers.clear()
    feature.fail(*range(fixed, fixed + broke))
    feature.suite(prompt="Think: {{ input }}")


@pytest.mark.parametrize(
    ("fixed", "broke", "expected", "code", "headline"),
    [
        (0, 0, "level", 0, "Pass: nothing broke"),
        (5, 0, "level", 0, "Level overall, and the gate passes: 5 fixed"),
        (6, 0, "better", 0, "Better overall, and the gate passes: 6 fixed"),
        (12, 1, "better", 1, "Better overall, but the gate fails: 12 fixed, 1 broke"),
        (4, 3, "level", 1, "Level overall, but the gate fails: 3 broke, 4 fixed"),
        (0, 3, "level", 1, "Regression: 3 broke"),
        (1, 12, "worse", 1, "Worse overall, and the gate fails: 12 broke, 1 fixed"),
    ],
)
def test_the_headline_leads_with_the_balance(feature, fixed, broke, expected, code, headline):
    trade(feature, fixed, broke)
    ran = feature.gate()
    assert (ran.gate["balance"], ran.code, ran.err.splitlines()[2]) == (expected, code, headline)


def test_a_critical_break_is_never_better(feature):
    trade(feature, 20, 1, c20={"critical": True})
    assert feature.gate().gate["balance"] == "level"
    assert feature.command("baseline", "--update").code == 1


def test_a_gain_that_one_tag_pays_for_is_not_better(feature):
    trade(feature, 25, 5, **{f"c{at}": {"tags": ["french"]} for at in range(25, 35)})
    ran = feature.gate()
    assert ran.gate["balance"] == "level"
    assert 'The cases tagged "french" got worse: 5 broke, 0 fixed.' in ran.err
    assert feature.command("baseline", "--update").code == 1


def test_a_model_that_only_gives_the_common_label_is_not_better(feature):
    trade(feature, 25, 0, **{f"c{at}": {"expect": "no"} for at in range(35, 40)})
    feature.fail(*range(25), *range(35, 40))
    feature.record("--accept")
    feature.answers.clear()
    ran = feature.gate()
    assert (len(ran.gate["fixed"]), len(ran.gate["broke"]), ran.gate["balance"]) == (25, 5, "level")
    assert 'The cases that expect "no" got worse' in ran.err


@pytest.mark.parametrize(
    ("checks", "expected"), [(["contains"], "level"), (["equals", {"max_words": 9}], "better")]
)
def test_fixes_count_under_an_added_check_but_not_under_a_softer_one(feature, checks, expected):
    trade(feature, 20, 1)
    feature.suite(checks=checks)
    assert feature.gate().gate["balance"] == expected


def test_one_more_fix_never_lowers_the_balance_and_one_more_break_never_raises_it():
    rng, rank = Random(0), ["worse", "level", "better"].index

    def cases(number):
        return [Case(id="", input="", expect=rng.choice("abc")) for _ in range(number)]

    for _ in range(300):
        fixed, broke = cases(rng.randrange(40)), cases(rng.randrange(15))
        found = [balance(fixed, broke + cases(1)), balance(fixed, broke)]
        found.append(balance(fixed + cases(1), broke))
        assert [rank(one) for one, _ in found] == sorted(rank(one) for one, _ in found)


# What McNemar's exact test says of each step from direct answers to a chain of thought, with the
# published numbers of cases fixed and broken. Then the labels that clearly got worse.
BIG_BENCH_HARD = {
    "boolean_expressions": ("level", 20, 9, []),
    "causal_judgement": ("worse", 28, 46, ["Yes"]),
    "date_understanding": ("better", 69, 10, []),
    "dyck_languages": ("better", 65, 40, []),
    "multistep_arithmetic_two": ("better", 117, 1, []),
    "object_counting": ("better", 122, 2, []),
    "penguins_in_a_table": ("better", 40, 21, []),
    "ruin_names": ("worse", 25, 42, ["(B)", "(C)"]),
    "sports_understanding": ("better", 67, 5, []),
    "word_sorting": ("worse", 19, 44, []),
}


@pytest.mark.parametrize("task", BIG_BENCH_HARD)
def test_on_real_edits_it_agrees_with_the_exact_test(feature, data, write, task):
    def answer(style):
        lines = (data / f"bbh/{task}.{style}.jsonl").read_text(encoding="utf-8").splitlines()
        rows = list(map(json.loads, lines))
        for row in rows:
            _, marker, last = row["output"].rpartition("the answer is ")
            row["output"] = last.strip().removesuffix("." if marker else "")
        write("evals/s.jsonl", rows)

    checks = [{"equals": None, "exact": True}]
    feature.suite(target={"recorded": "output"}, model=None, prompt=None, checks=checks)
    answer("direct")
    feature.record()
    answer("cot")
    gate = feature.gate().gate
    labels = [group["name"] for group in gate["worse_groups"]]
    assert (gate["balance"], len(gate["fixed"]), len(gate["broke"]), labels) == BIG_BENCH_HARD[task]
