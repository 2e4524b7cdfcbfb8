"""Runs that an app reports as messages, and runs that were recorded."""

import json
from itertools import repeat

import pytest

import evalship
from evalship import Output


def user(text):
    return {"role": "user", "content": text}


def said(text):
    return {"role": "assistant", "content": text}


def called(name, result="done"):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": '{"n": 1}'}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": result},
    ]


def one_case(function, input="hi", checks=({"forbid": ["zzz"]},)):
    return evalship.evaluate(function, [{"input": input}], checks).cases[0]


def tools(case):
    return [(step.name, step.output) for step in case.steps if step.kind == "tool"]


EARLIER = [user("yes"), *called("cancel"), said("Cancelled."), user("yes")]
NOW = [*called("refund"), said("Refunded.")]
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("input", "history"),
    [
        (EARLIER, EARLIER + NOW),
        (EARLIER, [SYSTEM, *EARLIER, *NOW]),
        (EARLIER, NOW),
        (EARLIER, EARLIER[-1:] + NOW),
        ([user("yes"), said("Cancelled."), user("yes")], EARLIER + NOW),
        (EARLIER, [*EARLIER[:-1], user("Customer: yes"), *NOW]),
        (EARLIER, [*EARLIER[:-1], user("oui"), *NOW]),
        (EARLIER[:3], EARLIER[:3] + NOW),
        ("refund", [user("an example"), *called("cancel"), user("refund"), *NOW]),
        ("refund", [user("refund"), *NOW, user("refund"), said("Refunded.")]),
    ],
)
def test_a_history_counts_only_the_calls_of_this_run(input, history):
    assert tools(one_case(lambda _: Output("Refunded.", messages=history), input)) == [
        ("refund", "done")
    ]


def test_a_history_may_hold_an_sdks_objects():
    from openai.types.chat import ChatCompletionMessage

    history = [user("hi"), ChatCompletionMessage(**NOW[0]), *NOW[1:]]
    assert tools(one_case(lambda _: Output("a", messages=history))) == [("refund", "done")]


def test_a_set_in_the_state_is_read_in_order():
    names = list("abcdefghij")
    case = one_case(
        lambda _: Output("a", state={"n": set(names)}), checks=[{"state": {"n": names}}]
    )
    assert case.passed


@pytest.mark.parametrize("more", [{}, {"messages": NOW}])
def test_a_call_that_the_app_reports_is_one_step(more):
    calls = [{"name": "refund", "arguments": {"n": 1}}]
    case = one_case(lambda _: Output("a", tool_calls=calls, **more))
    steps = [(step.name, step.input, step.outcome) for step in case.steps if step.kind == "tool"]
    assert steps == [("refund", {"n": 1}, "ok")]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"parts": []}]}, "message 1 is not in OpenAI's"),
        ({"messages": "hello"}, "a history is a list"),
        ({"tool_calls": repeat("search")}, '"tool_calls" has over 20,000 calls'),
        ({"state": {"log": ["x" * 2**20] * 64}}, '"state" is over 64 MiB'),
        ({"messages": [user("x" * 2**20)] * 64}, '"messages" is over 64 MiB'),
        ({"cost_usd": -1}, "cost_usd must be a number from 0"),
        ({"cost_usd": float("nan")}, "cost_usd must be a number from 0"),
    ],
)
def test_what_cannot_be_read_fails_its_case(fields, cause):
    case = one_case(lambda _: Output("a", **fields))
    assert case.outcome == "crashed"
    assert cause in case.reason


@pytest.mark.parametrize("column", ["messages", "run"])
@pytest.mark.parametrize("cell", [list, json.dumps])
def test_a_recorded_run_answers_with_its_last_text(write, cli, column, cell):
    history = [user("hi"), said("Hello."), user("refund"), *NOW, user("bye"), *called("close")]
    write("runs.jsonl", [{"input": "Get a refund.", "expect": "Refunded.", column: cell(history)}])
    keys = {"target": {"transcript": column}, "cases": "runs.jsonl"}
    (case,) = cli("run", write("a.eval.yaml", keys), "--json", "-").suite["cases"]
    assert (case["output"], case["outcome"]) == ("Refunded.", "ok")
    assert [step["name"] for step in case["steps"] if step["kind"] == "tool"] == ["refund", "close"]


def test_a_recorded_run_that_cannot_be_read_is_refused_with_its_line(write, cli):
    write("runs.jsonl", [{"input": "a", "expect": "a", "run": run} for run in (NOW, "It broke")])
    ran = cli("run", write("a.eval.yaml", {"target": {"transcript": "run"}, "cases": "runs.jsonl"}))
    assert ran.code == 2
    assert "runs.jsonl:2" in ran.err
    assert 'cannot read "run" as a list of messages' in ran.err


@pytest.mark.parametrize(
    "answer",
    [
        {"content": [{"toolUse": {"name": "refund", "toolUseId": "1", "input": {}}}]},
        {"content": [{"type": "tool-call", "toolName": "refund", "toolCallId": "1"}]},
        {"content": [{"type": "tool_call", "name": "refund", "args": {}}]},
        {"content": "", "toolCalls": [{"name": "refund"}]},
        {"content": "", "additional_kwargs": {"tool_calls": [{"name": "refund"}]}},
    ],
)
def test_a_call_in_another_format_is_not_skipped(answer):
    history = [user("hi"), {"role": "assistant", **answer}, said("Done.")]
    case = one_case(lambda _: Output("Done.", messages=history))
    assert case.outcome == "crashed"
    assert "message 2 is not in" in case.reason


@pytest.mark.parametrize(
    "history",
    [
        [user("Greet them"), *called("refund"), user("They said: hi")],
        [user("hi"), said("ACTION refund"), {"role": "tool", "name": "refund", "content": "done"}],
    ],
)
def test_no_call_of_the_run_is_lost(history):
    case = one_case(lambda _: Output("Done.", messages=[*history, said("Done.")]))
    assert tools(case) == [("refund", "done")]


def test_each_of_hundreds_of_parallel_calls_gets_its_result():
    names = [f"tool{n}" for n in range(300)]
    calls = [{"id": name, "function": {"name": name}} for name in names]
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in names]
    history = [user("hi"), {"role": "assistant", "tool_calls": calls}, *results]
    case = one_case(lambda _: Output("Done.", messages=history))
    assert tools(case) == [(name, name) for name in names]


def test_a_history_of_too_many_messages_is_refused():
    history = [user("hi")] * 20_001
    case = one_case(lambda _: Output("Done.", messages=history))
    assert (case.outcome, "the most is 20,000" in case.reason) == ("crashed", True)
    case = {"input": "hi", "expect": "Done.", "log": history}
    with pytest.raises(evalship.UsageError, match="20,001 messages, and the most is 20,000"):
        evalship.evaluate(str, [case], target={"transcript": "log"})
