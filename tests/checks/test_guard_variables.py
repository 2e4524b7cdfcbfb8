"""A request cannot turn off a guard by sending its own value for the suite's variable."""

import pytest

import evalship

VARS = {"banned": ["SAVE50"], "tone": "kind"}
JUDGE = {"name": "j", "question": "Does it avoid {{ banned }}?", "model": "openai:j", "sample": 1}


def required(output, banned):
    return not any(word in output for word in banned)


def optional(output, banned=()):
    return required(output, banned)


@pytest.mark.parametrize(
    "reader",
    [
        {"checks": [{"forbid": "{{ banned }}"}]},
        {"checks": [{"forbid": ["{{ banned | first }}"], "enforce": False}]},
        {"checks": [required]},
        {"checks": [optional]},
        {"judges": [JUDGE]},
    ],
)
@pytest.mark.parametrize(
    "sent",
    [
        {"input": "hi", "vars": {"banned": ["x"]}},
        {"input": "hi", "banned": ["x"]},
        {"input": {"question": "hi", "banned": ["x"]}},
    ],
)
def test_a_request_cannot_replace_what_a_guard_reads(server, reader, sent):
    client = evalship.Client("openai:m", vars=VARS, **reader)
    with pytest.raises(evalship.UsageError, match='cannot replace the suite\'s "banned"'):
        client.ask(**sent)
    assert not server.calls


def test_a_request_may_repeat_it_and_replace_any_other(server):
    keys = {"prompt": "{{ tone }}: {{ input }}", "checks": [{"forbid": "{{ banned }}"}]}
    evalship.Client("openai:m", vars=VARS, **keys).ask("hi", tone="curt", banned=["SAVE50"])
    assert server.calls[0].text == "curt: hi"


def test_a_golden_case_may_replace_it(server, write, cli):
    server.reply = "Use SAVE50."
    cases = [{"input": "a", "banned": ["SAVE90"]}, {"input": "b"}]
    keys = {"model": "openai:m", "vars": VARS, "checks": [{"forbid": "{{ banned }}"}]}
    ran = cli("run", write("a.eval.yaml", keys | {"cases": cases}), "--json", "-")
    assert {case["input"]: case["passed"] for case in ran.suite["cases"]} == {"a": True, "b": False}
