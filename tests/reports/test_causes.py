"""The causes of failures and doubtful cases, in a run, a gate and production."""

import json
import random
import re
from xml.etree import ElementTree

import pytest

import evalship
from scripted import chat, error

TEAMS = ["billing", "delivery", "returns"]
LABELS = [{"one_of": TEAMS}, "equals"]


@pytest.fixture
def suite(write):
    """A suite of (expect, recorded output) pairs."""

    def suite(pairs, checks=("equals",)):
        rows = [
            {"id": f"c{at}", "input": f"Ticket {at}", "expect": expect, "output": output}
            for at, (expect, output) in enumerate(pairs)
        ]
        write("evals/cases.jsonl", rows)
        settings = {"target": {"recorded": "output"}, "cases": "cases.jsonl", "checks": checks}
        write("evals/a.eval.yaml", json.dumps(settings))

    return suite


def counts(ran):
    return {one["cause"]: one["count"] for one in ran.suite["causes"]}


@pytest.mark.parametrize(
    ("form", "wrapping"),
    [
        ("**{}**", "the ** around it"),
        ("**{}**.", "the ** around it"),
        ("_{}_", "the * or _ around it"),
        ("“{}”", "the quotes around it"),
        ("'{}'", "the quotes around it"),
        ("`{}`", "the backticks around it"),
        ("```text\n{}\n```", "the code fence around it"),
        ("Sure!\n```\n{}\n```\nAnything else?", "the text around its code fence"),
        ("Team: {}", "a lead-in that ends in a colon"),
        ("It is not late. So the answer is {}.", 'a lead-in such as "the answer is"'),
        ("**Team:** `{}`", "a lead-in that ends in a colon and the backticks around it"),
    ],
)
def test_a_wrapping_is_named_and_the_next_step_mends_it(suite, cli, form, wrapping):
    pairs = [(team, form.format(team)) for team in TEAMS]
    pairs += [("billing", "billing"), ("billing", form.format("returns"))]
    suite(pairs, LABELS)
    [cause] = cli("run", "--json", "-").suite["causes"]
    assert (cause["cause"], cause["cases"]) == (f"right but for {wrapping}", ["c0", "c1", "c2"])
    pattern = re.search("give one_of and equals the option extract: '([^']*)'$", cause["advice"])[1]
    suite(pairs, [{"one_of": TEAMS, "extract": pattern}, {"equals": None, "extract": pattern}])
    assert cli("run", "--json", "-").suite["passed"] == 4


def test_a_full_stop_is_a_wrapping_only_where_it_fails_a_check(suite, cli):
    suite([("a", "a."), ("b", "b.")], [{"equals": None, "exact": True}])
    assert counts(cli("run", "--json", "-")) == {"right but for a final full stop": 2}


def test_a_field_can_be_wrapped_too(suite, cli):
    pairs = [(team, json.dumps({"team": f"**{team}**"})) for team in TEAMS]
    suite(pairs, [{"equals": None, "at": "team"}])
    [cause] = cli("run", "--json", "-").suite["causes"]
    assert cause["cause"] == "right but for the ** around it"
    assert "extract" not in cause["advice"]


@pytest.mark.parametrize(
    ("form", "checks"),
    [
        ("I don't think the answer is {}", ["equals"]),
        ("Not this: {}", ["equals"]),
        ("We are sorry that the parcel is with {}", [{"max_words": 3}]),
        ("**{}**", ["equals", {"regex": r"\*"}]),
        ("**{}**", ["equals", {"python": "checks.py:never"}]),
    ],
)
def test_nothing_is_called_right_without_proof(suite, write, project, cli, form, checks):
    write(
        "evals/checks.py",
        "def never(output):\n    print('.', file=open('calls', 'a'))\n    return False",
    )
    suite([(team, form.format(team)) for team in TEAMS], checks)
    assert not any("but for" in cause for cause in counts(cli("run", "--json", "-")))
    if "python" in checks[-1]:
        assert (project / "calls").read_text().count(".") == 3


def test_a_field_that_is_wrong_is_told_from_a_reply_that_is_not_json(suite, cli):
    pairs = [({"total": n, "name": "a"}, json.dumps({"total": -1, "name": "a"})) for n in range(3)]
    suite([*pairs, ({"total": 1}, "Sorry"), ({"total": 2}, "No")])
    assert counts(cli("run", "--json", "-")) == {
        'the field "total" is wrong': 3,
        "not valid JSON": 2,
    }


def test_exceptions_are_grouped_by_type_and_place(write, cli):
    write(
        "evals/app.py", "def answer(text):\n    if text < 'c':\n        return {}[text]\n    1 / 0"
    )
    cases = [{"input": text, "expect": "x"} for text in "abcde"]
    write("evals/a.eval.yaml", json.dumps({"target": {"python": "app.py:answer"}, "cases": cases}))
    assert counts(cli("run", "--json", "-")) == {
        "crashed: ZeroDivisionError: division by zero (app.py:4)": 3,
        "crashed: KeyError (app.py:3)": 2,
    }


def test_a_tools_error_is_one_cause_whatever_its_particulars(write, cli):
    def case(order):
        call = {"id": "a", "function": {"name": "refund", "arguments": "{}"}}
        messages = [
            {"role": "user", "content": order},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": f"Error: no order {order}"},
            {"role": "assistant", "content": "Done."},
        ]
        return {"input": order, "expect": ["refund"], "messages": messages}

    settings = {
        "target": {"transcript": "messages"},
        "checks": [{"actions": None, "failed": "^Error"}],
        "cases": [case("A-1"), case("B-22")],
    }
    write("evals/a.eval.yaml", json.dumps(settings))
    assert counts(cli("run", "--json", "-")) == {'the tool "refund" failed: Error: no order …': 2}


@pytest.fixture
def asked(write, server):
    """A hundred cases that a scripted model gets right, until a test gives it other replies."""
    write("evals/cases.jsonl", [{"input": str(at), "expect": TEAMS[at % 3]} for at in range(100)])
    settings = {"model": "openai:gpt-6-luna", "prompt": "{{ input }}", "cases": "cases.jsonl"}
    write("evals/a.eval.yaml", json.dumps(settings | {"checks": LABELS, "retries": 0}))
    replies = {}
    server.reply = lambda call: replies.get(int(call.text)) or TEAMS[int(call.text) % 3]
    return replies


def test_a_gate_says_how_many_of_those_that_broke_were_only_wrapped(asked, cli, project):
    asked[99] = "**billing**"  # It never passed, so it did not break.
    assert cli("baseline").code == 0
    asked |= {at: f"**{TEAMS[at % 3]}**" for at in range(73)}
    asked |= {at: TEAMS[(at + 1) % 3] for at in range(73, 87)}
    ran = cli("gate", "--json", "-", "--markdown", "gate.md", "--junit", "gate.xml")
    assert [one["count"] for one in ran.suite["causes"]] == [73, 5, 5, 4]
    for text in ran.err, *((project / name).read_text() for name in ("gate.md", "gate.xml")):
        assert "Causes of the 87 that broke\n  73  right but for the ** around it\n" in text
        assert text.index("Causes of") < text.index("✗")


def test_causes_lead_each_format_and_repeats_do_not_inflate_them(asked, cli, project, monkeypatch):
    asked |= {0: chat("bill", "length"), 1: chat("del", "length"), 2: "billing"}
    asked |= {3: error(400, "too long: 9001 tokens"), 4: error(400, "too long: 9500 tokens")}
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    ran = cli("run", "--repeat", 3, "--limit", 6, "--markdown", "run.md", "--junit", "run.xml")
    junit = ElementTree.parse(project / "run.xml").findtext(".//system-out")
    for text in ran.out, (project / "run.md").read_text(), junit:
        assert "Causes of 5 failing cases\n  2  truncated: the reply was cut off" in text
        assert "2  bad_request: HTTP 400: too long: … tokens" in text
        assert "… and 1 with no shared cause" in text
        assert text.partition("::error")[0].count("raise max_tokens") == 1
    assert "::Causes of 5 failing cases%0A" in ran.out


@pytest.mark.parametrize("outputs", [["a", "a"], ["a", "**a**"]])
def test_a_pass_and_a_lone_failure_have_no_causes(suite, cli, outputs):
    suite([("a", output) for output in outputs])
    ran = cli("run", "--json", "-")
    assert ran.suite["causes"] == []
    assert "Causes" not in ran.err and "failure" not in ran.err


@pytest.mark.parametrize("seed", range(3))
def test_each_failure_is_in_one_cause_at_most_and_the_counts_add_up(suite, cli, seed):
    pick = random.Random(seed).choice
    forms = ["{}", "{}", "**{}**", '"{}"', "Team: {}", "", "{} or so"]
    suite([(pick(TEAMS), pick(forms).format(pick(TEAMS))) for _ in range(60)], LABELS)
    ran = cli("run", "--json", "-", "--all")
    causes, cases = ran.suite["causes"], {one["id"]: one for one in ran.suite["cases"]}
    ids = [id for one in causes for id in one["cases"]]
    assert len(ids) == len(set(ids)) and not any(cases[id]["passed"] for id in ids)
    assert [one["count"] for one in causes] == sorted(len(it["cases"]) for it in causes)[::-1]
    left = re.search(r"(\d+) with no shared cause", ran.err)
    assert len(ids) + int(left[1] if left else 0) == 60 - ran.suite["passed"]
    for one in causes:
        if one["cause"].startswith("right"):
            assert all(cases[id]["expect"] in cases[id]["output"] for id in one["cases"])


@pytest.mark.parametrize(
    ("task", "check", "cause"),
    [
        ("date_understanding", "equals", {'right but for a lead-in such as "the answer is"': 218}),
        (
            "word_sorting",
            {"equals": None, "extract": "the answer is (.*)"},
            {"no answer in the reply: nothing matches /the answer is (.*)/": 146},
        ),
    ],
)
def test_causes_agree_with_published_counts(write, data, cli, task, check, cause):
    cases = str(data / "bbh" / f"{task}.cot.jsonl")
    settings = {"target": {"recorded": "output"}, "cases": cases, "checks": [check]}
    write("evals/a.eval.yaml", json.dumps(settings))
    assert counts(cli("run", "--json", "-")) == cause


@pytest.mark.parametrize(
    ("checks", "bad", "good"),
    [
        (LABELS, "refunds", "Billing."),
        (LABELS, ["refunds", "sales"], ["refunds", "billing"]),
        ([{"one_of": ["late parcel"]}, "contains"], "lost", "late"),
        ([{"one_of": TEAMS, "at": "team"}, {"equals": None, "at": "team"}], "refunds", "billing"),
        ([{"one_of": TEAMS, "at": "team"}, "equals"], {"team": "refunds"}, {"team": "billing"}),
        ([{"forbid": ["guaranteed"]}, "contains"], "It is guaranteed", "It is likely"),
        ([{"max_words": 2}, "equals"], "one two three", ["one two three", "one"]),
        ([{"schema": {"properties": {"n": {"enum": ["A"]}}}}, "equals"], {"n": "b"}, {"n": "a"}),
    ],
)
def test_an_expect_that_cannot_pass_is_pointed_out(suite, cli, checks, bad, good):
    suite([(bad, "?"), (good, "?")], checks)
    for options in [], ["--dry-run"]:
        [note] = [row for row in cli("run", *options).out.splitlines() if "never pass" in row]
        assert note.startswith("1 case can never pass") and "[c0]" in note


def test_equal_inputs_with_different_answers_are_pointed_out(write, server, cli):
    cases = [
        {"id": "a", "input": "Hi", "expect": "yes", "lang": "en", "author": "x"},
        {"id": "b", "input": "Hi", "expect": "Yes.", "lang": "en", "author": "y"},
        {"id": "c", "input": "Hi", "expect": "no", "lang": "en", "author": "z"},
        {"id": "d", "input": "Hi", "expect": "ja", "lang": "de", "author": "x"},
    ]
    settings = {"model": "openai:gpt-6-luna", "prompt": "{{ lang }} {{ input }}", "cases": cases}
    write("evals/a.eval.yaml", json.dumps(settings))
    server.reply = "yes"
    note = '1 input has different expected answers: [a] expects "yes" but [c] expects "no". '
    assert note in cli("run", "--dry-run").out
    assert note in cli("run").out


def test_production_has_the_same_causes_from_a_sample_of_many(asked, cli):
    asked |= {0: "**billing**", 1: chat("del", "length")}

    client = evalship.Client.from_suite("evals/a.eval.yaml")

    def ask(*inputs):
        for text in inputs:
            with pytest.raises(evalship.RequestFailed):
                client.ask(text)
        client.flush()

    ask(*"00011")
    ran = cli("failures", "--json", "-")
    assert "Causes of 5 failures\n  3  valid but for the ** around it\n" in ran.err
    assert [len(one["cases"]) for one in ran.json["causes"]] == [3, 2]
    ask(*"0" * 300)
    ran = cli("failures", "--json", "-")
    assert "Causes of a random sample of 300 of the 305 failures" in ran.err
    assert sum(one["count"] for one in ran.json["causes"]) >= 299
