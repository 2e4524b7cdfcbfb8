"""Patterns, templates and data whose work has no bound unless we set one."""

import json
import threading
import tracemalloc

import pytest

import evalship
from evalship.core.patterns import LIMIT
from scripted import Response, chat

SUITE = "evals/a.eval.yaml"
BACKTRACKS, BAIT = "(a|a)+$", "a" * 60 + "!"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"
REPORTS = ["--json", "r.json", "--html", "r.html", "--junit", "r.xml", "--markdown", "r.md"]


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setitem(LIMIT, "timeout", 0.01)
    monkeypatch.setattr("evalship.core.template._MAX_SECONDS", 0.2)


def graded(schema, data):
    cases = [{"input": json.dumps(data)}]
    return evalship.evaluate(lambda text: text, cases, checks=[{"schema": schema}]).cases[0]


@pytest.mark.parametrize(
    "schema",
    [
        {"patternProperties": {BACKTRACKS: {}}},
        {"additionalProperties": False, "patternProperties": {BACKTRACKS: {}}},
        {"unevaluatedProperties": False, "allOf": [{"patternProperties": {BACKTRACKS: {}}}]},
        {"propertyNames": {"$schema": DRAFT_7, "pattern": BACKTRACKS}},
    ],
)
def test_a_schemas_pattern_is_stopped_wherever_it_stands(schema):
    case = graded(schema, {BAIT: 1})
    assert (case.outcome, "ran out of time" in case.reason) == ("crashed", True)


def test_older_drafts_keep_their_own_rules_for_other_properties():
    closed = {"unevaluatedProperties": False}
    child = {"$recursiveRef": "#", **closed}
    tree = {"$schema": DRAFT_2019, "properties": {"name": {}, "child": child}}
    assert graded(tree, {"child": {"name": "a"}}).passed
    assert not graded(tree, {"child": {"nmae": "a"}}).passed
    assert graded({"$schema": DRAFT_7, "type": "object", **closed}, {"any": 1}).passed


def test_a_route_that_cannot_be_decided_sends_the_text_to_no_model(write, server, cli):
    routes = [{"name": "private", "when": {"matches": BACKTRACKS}, "use": "openai:ours"}]
    cases = [{"input": text, "expect": "ok"} for text in (BAIT, "hello")]
    write(SUITE, {"model": "openai:theirs", "routes": routes, "cases": cases})
    with pytest.raises(evalship.RequestFailed, match=r"crashed: .* ran out of time"):
        evalship.Client.from_suite(SUITE).ask(BAIT)
    ran = cli("run", "--json", "-")
    assert [case["outcome"] for case in ran.suite["cases"]] == ["crashed", "ok"]
    assert [call.text for call in server.calls] == ["hello"]
    assert cli("failures", "--json", "-").json["shares"] == {"crashed": 1}
    assert "ran out of time" in cli("run", "--dry-run").err


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("{{ '-' * n * n }}", "over 64 million characters"),
        ("{% for _ in range(n) %}{{ '-' * n }}{% endfor %}", "over 64 million characters"),
        ("{{ n ** (n * n) }}", "range error"),
        ("{% for _ in range(n) %}{% for _ in range(n) %}{% endfor %}{% endfor %}", "ran for over"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{{ " + "(" * 500 + "n" + ")" * 500 + " }}", "nested too deeply"),
        ("{% for _ in [n] %}" * 30 + "{% endfor %}" * 30, "nested too deeply"),
    ],
    ids=range(7),
)
def test_a_template_that_explodes_is_refused_before_any_call(write, server, cli, prompt, cause):
    case = {"input": "a", "expect": "ok", "n": 99_999}
    write(SUITE, {"model": "openai:m", "prompt": prompt, "cases": [case]})
    ran = cli("run")
    assert (ran.code, server.calls) == (2, [])
    assert "a.eval.yaml:" in ran.err
    assert cause in ran.err


def test_a_template_may_still_repeat_and_count(server):
    evalship.Client("openai:m", prompt="{{ '-' * n }} {{ n * 0.5 }} {{ 2 ** n }}").ask("", n=3)
    assert server.calls[0].text == "--- 1.5 8"


def test_a_long_reply_is_checked_in_a_few_times_its_memory():
    text = "ab \n cd " * 250_000
    checks = [{"max_words": 499_999}, {"contains": "ab cd " * 249_999}]
    evalship.evaluate(lambda _: "warm", [{"input": ""}], checks=checks[:1])
    tracemalloc.start()
    [case] = evalship.evaluate(lambda _: text, [{"input": ""}], checks=checks).cases
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [check.passed for check in case.checks] == [False, True]
    assert peak < 10 * len(text)


@pytest.mark.parametrize("depth", [300, 950, 100_000])
@pytest.mark.parametrize("place", ["text", "arguments", "body", "app"])
def test_a_deeply_nested_reply_fails_only_its_case(write, server, cli, place, depth):
    deep = '{"a":' * depth + "1" + "}" * depth
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": deep}}
    odd = {"text": deep, "arguments": chat(None, "tool_calls", tool_calls=[call])}
    odd = odd.get(place, Response([deep.encode()]))
    server.reply = lambda call: odd if "odd" in str(call.body) else '{"a": 1}'
    target = {"target": {"http": {"url": server.url, "output": "a || choices[0].message.content"}}}
    suite = {
        "cases": [{"input": text, "expect": {"a": 1}} for text in ("odd", "plain")],
        "checks": ["equals", {"schema": {"additionalProperties": {"$ref": "#"}}}],
        **(target if place == "app" else {"model": "openai:m", "retries": 0}),
    }
    write(SUITE, suite)
    assert "1 of 2 cases passed" in cli("run", *REPORTS).out
    assert cli("compare", "r.json", "r.json").code == 0
    assert cli("traces", "--evals", "--json", "-").code == 0


@pytest.mark.parametrize("name", ["a.eval.yaml", "cases.yaml", "cases.json", "cases.jsonl"])
@pytest.mark.parametrize(("depth", "code"), [(95, 0), (101, 2), (100_000, 2)])
def test_files_may_nest_a_hundred_deep(write, server, cli, name, depth, code):
    case = '{"input": "a", "expect": "ok", "deep": ' + "[" * depth + "]" * depth + "}"
    write(SUITE, {"model": "openai:m", "cases": name})
    forms = {"a.eval.yaml": f"model: openai:m\ncases: [{case}]", "cases.jsonl": case}
    write(f"evals/{name}", forms.get(name, f"[{case}]"))
    ran = cli("run", *REPORTS)
    assert ran.code == code
    assert code == 0 or (name in ran.err and "nested" in ran.err)


def test_a_quick_pattern_is_not_charged_for_the_work_of_other_threads(monkeypatch):
    monkeypatch.setitem(LIMIT, "timeout", 0.004)  # Less than a busy thread's turn.
    is_over = threading.Event()

    def work():
        while not is_over.is_set():
            pass

    threading.Thread(target=work, daemon=True).start()
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "refund"}}]}
    log = [call, {"role": "tool", "tool_call_id": "1", "content": "Error: " + "no " * 500}] * 2000
    check = {"actions": [], "failed": "^Error.*no $"}
    try:
        answer = evalship.Output("No.", messages=log)
        result = evalship.evaluate(lambda _: answer, [{"input": "a"}], [check])
    finally:
        is_over.set()
    assert result.cases[0].reason == ""
