"""The checks that compare with a right answer, and the ways they could pass a wrong one."""

import json
import re
import time
from unicodedata import normalize

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalship
from evalship import UsageError
from evalship.checks.amounts import last_amount
from evalship.checks.values import differences
from evalship.core.request import Chunk
from evalship.providers import embedder


@pytest.mark.parametrize(
    ("expect", "output", "passes"),
    [
        ("Lisbon", "  lisbon.\n", True),
        ("Lisbon", "Lisbon, Portugal", False),
        ("Lisbon", "", False),
        ("Lisbon", ".", False),
        ("Straße", "STRASSE", True),
        ("café", normalize("NFD", "CAFÉ"), True),
        ("café", "cafe", False),
        ("x²", "x2", False),
        ("a", "\ud83d", False),
        ("1.10", "1.1", False),
        ("007", "7", False),
        (8, "8.0", True),
        (8, "128", False),
        (0, "0", True),
        (1, "true", False),
        (True, "1", False),
        (False, "False", True),
        (["NYC", "New York"], "new york", True),
        (["NYC", "New York"], "York", False),
        ('["NYC", "New York"]', "NYC", True),
        (["a", "b"], '["a", "b"]', True),
        (["a", "b"], '["b", "a"]', False),
        (["a", "b"], '["a"]', False),
        ([{"a": 1}, {"b": 2}], '{"a": 1}', False),
        ([], "[]", True),
        ([], "none", False),
        ({"a": 1, "b": [2]}, '```json\n{"b":[2.0],"a":1}\n```', True),
        ('{"a": 1, "b": 2}', '{"b":2,"a":1}', True),
        ({"a": 1}, '{"a": true}', False),
        ({"a": 1}, '{"a": "1"}', False),
        ({"a": None}, "{}", False),
        ('{"a": 1}', '{"A": 1}', False),
        ({"a": 1}, '{"a": 1, "b": null}', False),
        ({"a": 1}, 'Here: {"a": 1}', False),
        ((1, 2), "[1, 2]", True),
    ],
)
def test_equals(verdict, expect, output, passes):
    found = verdict("equals", output, expect=expect)
    assert found.outcome == ("ok" if passes else "wrong_answer")


@pytest.mark.parametrize("output", ["lisbon", "Lisbon.", " Lisbon"])
def test_exact_ignores_nothing(verdict, output):
    assert not verdict({"equals": "Lisbon", "exact": True}, output).passed


def test_unequal_json_is_explained_field_by_field(verdict):
    expect = {"total": 12.5, "lines": [{"sku": "A"}], "paid": True}
    output = '{"total": 125, "lines": [{"sku": "B"}], "paid": true, "note": ""}'
    assert verdict("equals", output, expect=expect).reason == (
        'total: expected 12.5, got 125; lines[0].sku: expected "A", got "B"; '
        'note: not expected, got ""'
    )


@pytest.mark.parametrize(
    ("expect", "output", "passes"),
    [
        ({"v": "Paris", "other": 1}, '{"v": "paris"}', True),
        ('{"v": "Paris"}', '{"v": "Paris"}', True),
        ("12.50", '{"v": 12.5}', True),
        ("1", '{"v": true}', False),
        (["NYC", "New York"], '{"v": "NYC"}', True),
        ({"v": ["a", "b"]}, '{"v": "a"}', False),
        ({"v": None}, '{"v": null}', True),
        ({"v": None}, "{}", False),
        ({"v": ""}, '{"v": null}', False),
        ({"v": False}, '{"v": 0}', False),
        ("Paris", "Paris", False),
    ],
)
def test_at_compares_one_field(verdict, expect, output, passes):
    found = verdict({"equals": None, "at": "v"}, output, expect=expect)
    assert found.outcome == ("ok" if passes else "wrong_answer")


def test_a_mistyped_path_is_refused_though_both_sides_lack_it(verdict):
    with pytest.raises(UsageError, match='"expect" has nothing at "ctiy"'):
        verdict({"equals": None, "at": "ctiy"}, '{"city": "Oslo"}', expect={"city": "Rome"})


def test_extract_takes_the_last_match_and_fails_without_one(verdict):
    spec = {"equals": "b", "extract": r"answer is (\w)"}
    assert verdict(spec, "The answer is a. No, the answer is b.").passed
    assert verdict(spec, "b").reason == r"nothing matches /answer is (\w)/"
    assert verdict({"equals": "b", "extract": "(.*)"}, "a\nb\n").passed


@pytest.mark.parametrize(
    ("expect", "output", "passes"),
    [
        (8, "128", False),
        (8, "-8", False),
        (8, r"$\frac{1}{8}$", False),
        (-0.125, r"\boxed{-\dfrac{1}{8}}", True),
        (8, "−8", False),
        (8, "-$8", False),
        (8, "$-8", False),
        (8, "0.8", False),
        (8, ".8", False),
        (8, "1/8", False),
        (8, "1e8", False),
        (8, "1,8", False),
        (8, "version 1.2.8", False),
        (8, "8, or maybe 9", False),
        (8, "Total: (8.0).", True),
        (8, "It is **8**", True),
        (8, "16-8", False),
        (8, "- 8", True),
        (8, "2,4,8", True),
        (8, "８", True),
        (-8, "x = -8.", True),
        (0, "", False),
        (0, "none", False),
        (1, "true", False),
        (200, "1,200", False),
        (200, "1 200", False),
        ("1,200", "$1,200.00", True),
        ("1,200", "1.2", False),
        ("1\u202f200", "1200", True),
        ("1.200,50 €", "1200.5", True),
        ("1,5", "1.5", True),
        ("1,5", "15", False),
        ("1,5", "5", False),
        ("0,125", "1/8", True),
        (120000, "₹1,20,000", True),
        (1e-7, "0.0000001", True),
        ("9007199254740993", "9007199254740992", False),
        ("6 + 2 = 8\n#### 8", "8", True),
        ([7, 8], "8", True),
    ],
)
def test_number(verdict, expect, output, passes):
    assert verdict("number", output, expect=expect).outcome == ("ok" if passes else "wrong_answer")


@pytest.mark.parametrize(
    ("within", "output", "passes"),
    [(0.1, "1.1", True), (0.1, "0.89", False), ("5%", "1.05", True), ("5%", "1.06", False)],
)
def test_number_within(verdict, within, output, passes):
    assert verdict({"number": 1, "within": within}, output).passed is passes


@pytest.mark.parametrize("expect", ["3 or 4", "12:30", "2024-01-05", "eight", True, "1,2,3"])
def test_an_answer_that_is_not_one_number_is_refused(verdict, expect):
    with pytest.raises(UsageError, match="not one number"):
        verdict("number", "5", expect=expect)


@given(
    st.decimals(-(10**12), 10**12, places=2),
    st.sampled_from(["{:,}", "It is {}.", "Lunch (${:,})"]),
)
def test_a_written_amount_reads_back(amount, form):
    assert last_amount(form.format(amount)).figure == amount


@pytest.mark.parametrize(
    ("expect", "output", "passes"),
    [
        ("30 days", "Within 30\nDays.", True),
        ("30 days", "Within 130 days.", False),
        ("don't", "I don’t.", True),
        ("8", "It is 8.", True),
        ("8", "128, -8, 8.5, 0.8 or 8,000", False),
        (["a cat", "a dog"], "It is a dog", True),
    ],
)
def test_contains(verdict, expect, output, passes):
    assert verdict("contains", output, expect=expect).passed is passes


def test_a_list_written_in_contains_must_all_appear(verdict):
    found = verdict({"contains": ["refund", "30 days"]}, "A refund.")
    assert found.reason == 'does not contain "30 days"'


@pytest.mark.parametrize("kind", ["equals", "contains", "number", "tool_calls", "retrieved"])
@pytest.mark.parametrize("blank", [None, "", " \n"])
def test_a_blank_answer_is_a_fault_in_the_cases(verdict, kind, blank):
    with pytest.raises(UsageError, match='"expect" is blank'):
        verdict(kind, "anything", expect=blank)


def test_similar_has_a_default_that_fails_an_unrelated_answer(verdict, monkeypatch):
    vectors = {"It ships today": [3, 0], "Out today": [4, 0.5], "I like owls": [1, 4], "?": [0, 0]}
    monkeypatch.setattr(embedder, "embed", lambda texts: [vectors[text] for text in texts])
    for loads_the_model in "require_embedder", "load":
        monkeypatch.setattr(embedder, loads_the_model, lambda: None)

    def similar(output, **options):
        return verdict({"similar": "It ships today", **options}, output)

    assert similar("Out today").passed
    assert not similar("Out today", threshold=0.999).passed
    assert "is 0.24, needs" in similar("I like owls").reason
    assert similar("?").outcome == similar("").outcome == "wrong_answer"
    with pytest.raises(UsageError, match='"threshold" cannot be 0'):
        similar("I like owls", threshold=0)


def called(*calls):
    return [
        {"type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for name, arguments in calls
    ]


FIND, REFUND = ("find", {"order": 7, "verbose": True}), ("refund", {})


@pytest.mark.parametrize(
    ("expect", "calls", "reason"),
    [
        ("find", [FIND], ""),
        (["find", "refund"], [FIND, ("log", {}), REFUND], ""),
        ('[{"name": "find", "arguments": {"order": 7}}]', [("find", {"order": 6}), FIND], ""),
        (called(FIND), [FIND], ""),
        ([], [], ""),
        ([], [FIND], "called find; expected no tool"),
        ("find", [], "did not call find; called no tool"),
        (["find", "find"], [FIND], "did not call find in that order; called find"),
        (
            ["find", "refund"],
            [REFUND, FIND],
            "did not call refund in that order; called refund, find",
        ),
        ({"name": "find", "arguments": {"order": 8}}, [FIND], "find: order: expected 8, got 7"),
        (
            {"name": "find", "arguments": {"verbose": 1}},
            [FIND],
            "find: verbose: expected 1, got true",
        ),
    ],
)
def test_tool_calls(verdict, expect, calls, reason):
    assert verdict("tool_calls", "", expect=expect, tool_calls=called(*calls)).reason == reason


def test_exact_tool_calls_allow_no_other_call_or_argument(verdict):
    spec = {"tool_calls": [{"name": "find", "arguments": {"order": 7}}], "exact": True}
    plain = ("find", {"order": 7})
    assert verdict(spec, "", tool_calls=called(plain)).passed
    assert not verdict(spec, "", tool_calls=called(FIND)).passed
    assert not verdict(spec, "", tool_calls=called(plain, REFUND)).passed


def test_an_exact_call_that_names_no_arguments_takes_any(verdict):
    assert verdict({"tool_calls": ["find"], "exact": True}, "", tool_calls=called(FIND)).passed


def test_misnamed_arguments_are_refused_and_not_ignored(verdict):
    with pytest.raises(UsageError, match="arguments"):
        verdict("tool_calls", "", expect={"name": "find", "args": {"order": 8}})


def test_retrieved_needs_every_id(verdict):
    context = (Chunk("…", "faq-12"), Chunk("…", "7"))
    assert verdict("retrieved", "", expect=["faq-12", 7], context=context).passed
    assert verdict("retrieved", "", expect="faq-12, 7", context=context).passed
    found = verdict("retrieved", "", expect=["faq-1", 7], context=context)
    assert found.reason == 'did not retrieve "faq-1"; got "faq-12", "7"'


def test_budgets_fail_when_passed_or_unknown(server):
    def result(check, app):
        return evalship.evaluate(app, [{"input": "a"}], [check]).cases[0]

    def slow(text):
        time.sleep(0.02)
        return text

    def asking(**model):
        client = evalship.Client({"id": "openai:m", **model}, cache="off")
        return lambda text: client.ask(text).text

    assert result({"max_latency": 600}, slow).passed
    assert re.search(r"[\d.]+ seconds, limit 0.01$", result({"max_latency": 0.01}, slow).reason)
    assert result({"max_cost": 0.01}, asking(price={"input": 0, "output": 0})).passed
    dear = asking(price={"input": 2000, "output": 0})
    assert result({"max_cost": "$0.01"}, dear).reason == "max_cost: 0.02 USD, limit 0.01"
    assert "unknown" in result({"max_cost": 0.01}, asking()).reason


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(0, 1) | st.sampled_from(["", "1", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@given(JSON, JSON)
def test_json_differs_exactly_when_its_canonical_text_does(left, right):
    same = json.dumps(left, sort_keys=True) == json.dumps(right, sort_keys=True)
    assert any(differences(left, right)) is not same
    assert not any(differences(left, left))
