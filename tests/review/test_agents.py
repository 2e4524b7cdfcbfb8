"""An agent's logs become cases that it must work for, and that it passes while it is unchanged."""

import json

import pytest

from evalship.review.queue import Queue
from evalship.review.sampling import existing_cases
from evalship.review.verdicts import decide, why_not_ok
from evalship.suite import one_suite

SYSTEM = {"role": "system", "content": "Be kind."}
REFUND = {"name": "refund", "arguments": {"order": "A-2"}}


def said(role, text):
    return [{"role": role, "content": text}]


def in_openai(name, arguments, result="Done."):
    function = {"name": name, "arguments": json.dumps(arguments)}
    calls = [{"id": name, "type": "function", "function": function}]
    return [
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": name, "content": result},
    ]


def in_anthropic(name, arguments, result="Done."):
    use = {"type": "tool_use", "id": name, "name": name, "input": arguments}
    answer = {"type": "tool_result", "tool_use_id": name, "content": result}
    return said("assistant", [use]) + said("user", [answer])


@pytest.fixture
def fill(write, cli):
    write("app.py", "def answer(request):\n    return 'ok'")
    check = {"actions": None, "tools": ["refund", "mail"], "failed": "^Error"}
    write("a.eval.yaml", f"target: {{python: app.py:answer}}\nchecks: [{json.dumps(check)}]\n")

    def fill(*chats):
        write("logs.jsonl", [{"messages": [SYSTEM, *chat]} for chat in chats])
        assert cli("review", "a.eval.yaml", "--from", "logs.jsonl").code == 0
        return Queue(one_suite("a.eval.yaml"))

    return fill


@pytest.mark.parametrize("called", [in_openai, in_anthropic])
def test_approving_a_run_expects_what_it_changed(fill, called):
    done = said("assistant", "It is done.")
    refunded = [
        *said("user", "A-2 is lost"),
        *called("find", {"order": "A-2"}),
        *called(**REFUND, result="Error: busy"),
        *called(**REFUND),
        *done,
        *said("user", "Thanks"),
    ]
    queue = fill(
        refunded + said("assistant", "Welcome."),
        said("user", "Where is A-1?") + called("find", {"order": "A-1"}) + done,
        said("user", "Write to me") + called("mail", {"to": "jo@example.com", "n": 1}) + done,
    )

    for item in queue.items():
        decide(queue, item.id, "ok")

    found = [(case.input, case.expect) for case in existing_cases(one_suite("a.eval.yaml"))]
    assert sorted(found, key=lambda case: str(case[0])) == [
        ("A-2 is lost", [REFUND]),
        ("Where is A-1?", []),
        ("Write to me", [{"name": "mail", "arguments": {"n": 1}}]),
        (refunded, []),
    ]


def test_a_log_that_has_no_calls_does_not_show_that_none_was_made(fill):
    queue = fill(said("user", "A-2 is lost") + said("assistant", "I have refunded it."))

    assert "does not show" in why_not_ok(queue, queue.items()[0])


def test_a_reviewer_sees_the_calls_of_earlier_turns(fill):
    earlier = said("user", "A-2 is lost") + in_openai(**REFUND) + said("assistant", "Done.")
    queue = fill(earlier + said("user", "Thanks") + said("assistant", "Welcome."))

    assert any('assistant: calls {"name": "refund"' in item.asked for item in queue.items())
