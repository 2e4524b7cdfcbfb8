"""Whatever mix of sources saw a run, it comes out as the same steps."""

import json
import random
from itertools import count

import pytest

from evalship.core.dialogue import lines
from evalship.core.linking import link, steps_of, tool_steps
from evalship.core.steps import Step, Usage


def random_run(rng):
    """Chat messages, in which call ids, arguments and the user's words all repeat."""
    chat = []
    for turn in range(rng.randint(1, 3)):
        chat.append({"role": "user", "content": "yes"})
        for _ in range(rng.randint(0, 3)):
            calls, results = [], []
            for number in range(rng.randint(1, 3)):
                arguments = json.dumps({"order": rng.randint(1, 2)})
                function = {"name": rng.choice(["find", "refund"]), "arguments": arguments}
                calls.append({"id": f"c{number}", "type": "function", "function": function})
                result = f"result {len(chat)}.{number}"
                results.append({"role": "tool", "tool_call_id": f"c{number}", "content": result})
            chat += [{"role": "assistant", "content": None, "tool_calls": calls}, *results]
        chat.append({"role": "assistant", "content": f"answer {turn}"})
    return chat


def true_calls(chat):
    calls = [call["function"] for message in chat for call in message.get("tool_calls", ())]
    results = [message["content"] for message in chat if message["role"] == "tool"]
    pairs = zip(calls, results, strict=True)
    return [(call["name"], json.loads(call["arguments"]), result) for call, result in pairs]


def seen_by(chat, sources):
    """The raw steps that these sources would record."""
    steps, ids, calls = [], count(), iter(true_calls(chat))

    def add(digits, *arguments, **fields):
        steps.append(Step(f"{next(ids):0{digits}x}", *arguments, outcome="ok", **fields))
        return steps[-1].id

    for at, message in enumerate(chat):
        if message["role"] == "assistant":
            fields = {"usage": Usage(5, 3), "cost_usd": 1.0}
            text = {"input": chat[:at], "output": message}
            span = None
            if "span" in sources:
                span = add(16, at, latency=0.9, **fields, **({} if "mute" in sources else text))
            if "inner span" in sources:
                span = add(16, at + 0.1, parent=span, latency=0.7, **fields, **text)
            if "client" in sources:
                parent = span if "traceparent" in sources else None
                add(24, at + 0.2, parent=parent, latency=0.5, **fields, **text)
        elif message["role"] == "tool":
            name, arguments, result = next(calls)
            if "tools" in sources:
                add(24, at, "tool", name, input=arguments, output=result, latency=0.5)
    return steps + (steps_of(chat) if "history" in sources else [])


def test_each_call_counts_once():
    for seed in range(300):
        check_run(seed)


def check_run(seed):
    rng = random.Random(seed)
    chat = random_run(rng)
    sources = {rng.choice(["client", "history", "inner span"])}
    every = ["client", "history", "span", "inner span", "mute", "tools", "traceparent"]
    sources |= {source for source in every if rng.random() < 0.4}
    raw = seen_by(chat, sources)
    steps = link(raw + [step for step in raw if rng.random() < 0.1])

    models = [step for step in steps if step.kind == "model"]
    assert len(models) == sum(message["role"] == "assistant" for message in chat)
    assert [(it.name, it.input, it.output) for it in tool_steps(steps)] == true_calls(chat)
    assert {step.outcome for step in tool_steps(steps)} <= {"ok"}
    assert {step.parent for step in steps} <= {None, *(step.id for step in steps)}
    assert [step.started for step in steps] == sorted(step.started for step in steps)
    assert link(steps) == steps
    if sources & {"client", "span", "inner span"}:
        assert sum(step.cost_usd for step in steps) == len(models)
    spoken = [(one["role"], one["content"]) for one in chat if one["role"] != "tool"]
    said = [(line.role, line.text) for line in lines(steps) if line.text]
    assert said == [pair for pair in spoken if pair[1]]


CALL = {"name": "refund", "arguments": '{"order": 7}'}
USER = {"role": "user", "content": "Refund 7"}
HISTORIES = {
    "chat": [
        USER,
        {"role": "assistant", "tool_calls": [{"id": "a", "function": CALL}]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "done"}]},
        {"role": "assistant", "content": "Refunded."},
    ],
    "chat's functions": [
        USER,
        {"role": "assistant", "content": None, "function_call": CALL},
        {"role": "function", "name": "refund", "content": "done"},
        {"role": "assistant", "content": "Refunded."},
    ],
    "responses": [
        {"role": "user", "content": [{"type": "input_text", "text": "Refund 7"}]},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "id": "fc_1", "call_id": "a", **CALL},
        {"type": "function_call_output", "call_id": "a", "output": "done"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Refunded."}]},
    ],
    "anthropic": [
        USER,
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "tool_use", "id": "a", "name": "refund", "input": {"order": 7}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": "done"}],
        },
        {"role": "assistant", "content": [{"type": "text", "text": "Refunded."}]},
    ],
}


@pytest.mark.parametrize("history", HISTORIES.values(), ids=HISTORIES)
def test_every_format_gives_the_same_run(history):
    steps = link(steps_of(history))
    assert [step.kind for step in steps] == ["model", "tool", "model"]
    assert (steps[1].name, steps[1].input, steps[1].output) == ("refund", {"order": 7}, "done")
    assert [line.text for line in lines(steps)] == ["Refund 7", "", "Refunded."]


def test_a_call_with_no_result_is_a_call_but_no_step():
    steps = link(steps_of(HISTORIES["chat"][:2]))
    assert [step.kind for step in steps] == ["model"]
    assert [(call.name, call.outcome) for call in tool_steps(steps)] == [("refund", "cancelled")]


def test_a_tool_steps_outcome_wins_over_its_result_in_the_history():
    raised = Step("1" * 24, 5.0, "tool", "refund", outcome="crashed", reason="KeyError: 7")
    [call] = tool_steps(link([raised, *steps_of(HISTORIES["chat"])]))
    assert (call.outcome, call.reason, call.input) == ("crashed", "KeyError: 7", {"order": 7})


def test_a_message_of_an_unknown_format_is_refused():
    with pytest.raises(ValueError, match="message 2 is not in"):
        steps_of([USER, {"kind": "response", "parts": [{"tool_name": "refund"}]}])
