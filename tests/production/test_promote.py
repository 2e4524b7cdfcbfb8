import json
import runpy
from contextlib import nullcontext
from pathlib import Path

import pytest

import evalship
from evalship.core import runtime
from evalship.core.request import Request
from evalship.core.runtime import flush_all
from evalship.service import Service
from scripted import chat

FILES = {
    "cases.csv": b'\xef\xbb\xbfinput;expect\r\n"old; one";ok',
    "cases.tsv": b"question\tideal\nold\tok\n",
    "cases.jsonl": b'{"input":   "old", "expect": "ok"}\n',
    "cases.yaml": b"# Ours.\n- input: old  # The first.\n  expect: ok\n",
}
QUESTION = 'Is "007", {{ 7*7 }}\nlate?'


@pytest.fixture
def suite(server, write):
    def suite(cases="cases.jsonl", **keys):
        write(cases, FILES[cases])
        write("a.eval.yaml", {"model": "openai:small", "cases": cases, **keys})
        return evalship.Client.from_suite("a.eval.yaml")

    return suite


@pytest.fixture
def promote(cli):
    def promote(*arguments):
        flush_all()
        return cli("promote", *arguments, "--to", "a.eval.yaml")

    return promote


def last_case(project):
    return json.loads((project / "cases.jsonl").read_text().splitlines()[-1])


@pytest.mark.parametrize("name", FILES)
def test_an_incident_becomes_a_failing_case_once(suite, promote, cli, project, name):
    app = suite(name, prompt="Answer: {{ input }}", vars={"desk": "help@example.org"})
    first, second = (app.ask(QUESTION).request_id for _ in range(2))

    ran = promote(first, "--expect", "yes")
    assert ran.code == 0 and "Added" in ran.out and "redacted" not in ran.out
    after = (project / name).read_bytes()
    assert after.startswith(FILES[name])
    assert promote(first, second, "--expect", "yes").out.count("Already there") == 2
    assert (project / name).read_bytes() == after

    old, new = cli("run", "a.eval.yaml", "--json", "-").suite["cases"]
    assert old["passed"] and (new["input"], new["expect"], new["passed"]) == (
        QUESTION,
        "yes",
        False,
    )


def test_the_reply_never_becomes_the_right_answer(suite, promote, project):
    ran = promote(suite().ask("hello").request_id)

    assert ran.code == 2 and "Give it with --expect" in ran.err
    assert last_case(project)["input"] == "old"


@pytest.mark.parametrize(
    ("checks", "expect", "why"),
    [
        (["equals"], " ", "it is blank"),
        (["equals", {"one_of": ["ok", "no"], "enforce": False}], "maybe", '"maybe" is not one of'),
        (["equals", {"json": None, "enforce": False}], "plain words", 'fails "json"'),
        (["number"], "several", 'check "number"'),
        ([{"equals": None, "at": "a"}], '{"b": 1}', 'check "'),
        ([{"contains": "{{ city }}"}], "ok", "city"),
    ],
)
def test_nothing_is_written_that_would_stop_the_suite(suite, promote, project, checks, expect, why):
    ran = promote(suite(checks=checks).ask("hello").request_id, "--expect", expect)

    assert ran.code == 2 and why in ran.err
    assert (project / "cases.jsonl").read_bytes() == FILES["cases.jsonl"]


def test_a_case_replays_the_request_that_was_served(server, suite, promote, cli):
    app = suite(prompt=[{"system": "Be {{ tone }}."}], vars={"tone": "kind"}, cache={"mode": "off"})
    turns = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello"},
        {"role": "user", "content": "Help"},
    ]
    request_id = app.ask(turns, tone="brief").request_id
    promote(request_id, "--expect", '{"a": 1}')

    [case] = cli("run", "a.eval.yaml", "--only", "promoted", "--json", "-").suite["cases"]
    assert case["expect"] == {"a": 1}
    assert server.calls[-1].body == server.calls[0].body


@pytest.mark.parametrize(
    ("input", "said"),
    [("I am pat@example.org", "redacted, and holds [email]"), ("word " * 9_000, "was cut")],
    ids=["masked", "long"],
)
def test_it_says_when_the_input_is_not_what_was_sent(suite, promote, input, said):
    assert said in promote(suite().ask(input).request_id, "--expect", "ok").out


def test_chunks_come_from_other_cases_or_are_said_to_be_missing(suite, promote, write, project):
    known, new = (
        {"id": "faq", "text": "Refunds take five days."},
        {"id": "law", "text": "Section 9."},
    )
    app = suite(prompt="{{ context }} {{ input }}")
    write("cases.jsonl", [{"input": "old", "expect": "ok", "context": [known]}])

    ran = promote(app.ask("new", context=[known, new]).request_id, "--expect", "ok")
    assert "chunks are missing, as traces keep only their ids: law." in ran.err
    assert (ran.code, last_case(project)["input"]) == (2, "old")
    assert promote(app.ask("new", context=[known]).request_id, "--expect", "ok").code == 0
    assert last_case(project)["context"] == [known]


@pytest.mark.parametrize(
    "case",
    [
        {"input": "new", "context": [{"id": "law", "text": "[chunk law]"}]},
        {"input": "new", "context": ["Known.", "[chunk law]"]},
        {"input": "Read [chunk law] to me", "context": ["Known."], "tags": ["promoted"]},
    ],
)
def test_no_case_is_run_on_a_placeholder(suite, cli, write, server, case):
    suite(prompt="{{ context }} {{ input }}")
    labelled = {"input": "[chunk 1] Text of my own", "expect": "ok", "context": ["Known."]}
    write("cases.jsonl", [labelled, case | {"expect": "ok"}])
    ran = cli("run", *map(str, Path().glob("*.eval.yaml")))
    assert (ran.code, server.calls) == (2, [])
    assert "cases.jsonl:2" in ran.err and "[chunk law] is a placeholder" in ran.err


@pytest.mark.parametrize("in_a_step", [False, True])
def test_kept_chunks_are_masked_and_make_a_case_that_runs(
    suite, promote, cli, traces, server, project, in_a_step
):
    app = suite(prompt="{{ context }} {{ input }}", trace={"chunks": True})
    chunks = [{"id": "law", "text": "Section 9 applies."}, {"text": "Write to pat@example.org."}]
    if in_a_step:
        with evalship.step("rag"):
            search = evalship.step(kind="retrieval")(lambda query: chunks)
            id = app.ask("Which law?", context=search("law")).request_id
    else:
        id = app.ask("Which law?", context=chunks).request_id

    [trace] = traces()
    assert trace["chunks"] == {"law": "Section 9 applies.", "2": "Write to [email]."}
    assert trace["vars"] == {} and "[chunk" not in json.dumps(trace)
    ran = promote(id, "--expect", "ok")
    assert "holds [email]" in ran.out and "missing" not in ran.out
    assert cli("run", "a.eval.yaml", "--no-cache").code == 0
    assert any("[email]" in call.text and "Section 9" in call.text for call in server.calls)


def test_a_run_keeps_its_retrievals_chunks_only_if_every_suite_does(client, traces):
    keeps, drops = client(trace={"chunks": True}), client()
    with evalship.step("rag"):
        evalship.step(kind="retrieval")(lambda: [{"id": "law", "text": "Section 9 applies."}])()
        keeps.ask("hi"), drops.ask("ho")

    assert "Section 9" not in json.dumps(traces())


def test_a_trace_whose_input_lost_a_chunk_is_not_promoted(suite, promote):
    law = {"id": "law", "text": "Section 9."}
    ran = promote(suite().ask("Explain: Section 9.", context=[law]).request_id, "--expect", "ok")
    assert (ran.code, "keep only [chunk law]" in ran.err) == (2, True)


def test_traces_from_another_machine_can_be_promoted(suite, promote, cli, project, monkeypatch):
    app = suite()
    app.ask("fine")
    app.flag(app.ask("wrong").request_id)
    cli("traces", "--flagged", "--json", "flagged.json")
    monkeypatch.setenv("EVALSHIP_HOME", "laptop")

    assert promote("--from", "flagged.json", "--expect", "right").code == 0
    assert last_case(project)["input"] == "wrong"
    assert "no trace with the id" in promote("abc", "--from", "flagged.json").err


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"suites": []}', "traces --json"), ("[", "traces --json"), ('{"format": 9}', "newer")],
)
def test_a_file_that_is_not_an_export_is_refused(suite, promote, write, content, message):
    suite()
    ran = promote("--from", write("export.json", content))
    assert ran.code == 2 and message in ran.err


def test_a_trace_that_cannot_be_a_case_does_not_stop_the_others(suite, client, promote, project):
    app = suite("cases.csv", prompt="{{ input }}")
    first, last = (app.ask(text).request_id for text in ("first", "last"))
    textless = client(trace={"text": "none"}).ask("hello").request_id
    talk = app.ask(SAID).request_id  # A table takes no conversation.

    ran = promote(first, textless, talk, last, "--expect", "ok", "--json", "out.json")
    report = json.loads((project / "out.json").read_text())
    assert ran.code == 2 and f"{textless} was not added: it has no input" in ran.err
    assert [it["request_id"] for it in report["refused"]] == [textless, talk]
    assert [it["request_id"] for it in report["cases"]] == [first, last]
    assert (project / "cases.csv").read_bytes().endswith(b"first;ok\r\nlast;ok\r\n")


@pytest.mark.parametrize("source", [(), ("--from", "export.json")])
def test_a_mistyped_id_does_not_stop_the_others(suite, promote, cli, project, source):
    real = suite().ask("first").request_id
    flush_all()
    cli("traces", real, "--json", "export.json")
    ran = promote("f" * 24, real, *source, "--expect", "ok", "--json", "out.json")
    report = json.loads((project / "out.json").read_text())
    assert ran.code == 2 and f"{'f' * 24} was not added" in ran.err and "no trace" in ran.err
    assert [it["request_id"] for it in report["refused"]] == ["f" * 24]
    assert last_case(project)["id"] == real


@pytest.mark.parametrize(
    "keys", [{"prompt": "{{ tone }} {{ input }}"}, {"checks": [{"contains": "{{ tone }}"}]}]
)
def test_the_remedy_for_a_missing_variable_works(suite, client, promote, keys):
    suite(**keys)
    id = client().ask("hello").request_id
    ran = promote(id, "--expect", "ok")
    assert ran.code == 2 and "`vars`" in ran.err and "--expect" not in ran.err
    suite(**keys, vars={"tone": "kind"})
    assert promote(id, "--expect", "ok").code == 0


@pytest.mark.parametrize(
    "keys",
    [
        {"checks": [{"max_words": 9}]},
        {"checks": [{"contains": "ok"}]},
        {"judges": [{"name": "kind", "question": "Is it kind?", "model": "openai:small"}]},
    ],
)
def test_a_suite_that_needs_no_answer_is_given_none(suite, promote, project, cli, keys):
    assert promote(suite(**keys).ask("hello").request_id).code == 0
    assert "expect" not in last_case(project)
    assert cli("run", "a.eval.yaml", "--dry-run").code == 0


def test_the_remedy_for_many_blank_answers_works(suite, promote, cli, write, project, monkeypatch):
    app = suite(prompt="{{ context }} {{ tone }} {{ input }}", trace={"chunks": True})
    write("cases.jsonl", "")
    law = [{"id": "law", "text": "Section 9."}]
    for text in ("one", "two", "word " * 9_000):
        app.ask(text, tone="kind", context=law)
    flush_all()
    cli("traces", "--json", "all.json")
    monkeypatch.setenv("EVALSHIP_HOME", "laptop")

    [message] = promote("--from", "all.json").err.splitlines()
    ran = cli(*message.partition(": evalship ")[2].split(), "--json", "queue.json")
    assert "1 with text that was cut" in ran.out
    items = json.loads((project / "queue.json").read_text())["items"]
    write("back.csv", "id,verdict,expect\n" + "".join(f"{it['id']},wrong,ok\n" for it in items))
    assert cli("review", "a.eval.yaml", "--load", "back.csv").code == 0
    assert last_case(project)["context"] == law
    assert cli("run", "a.eval.yaml", "--json", "-").suite["cases"][1]["passed"]


def test_a_request_that_passed_through_the_gateway_is_promoted_by_its_messages(
    suite, promote, project
):
    suite(prompt=[{"system": "Be kind."}])
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Help"}]
    reply = runtime.run(Service.passthrough("openai:small").send(Request({"messages": messages})))

    assert promote(reply.request_id, "--expect", "ok").code == 0
    assert last_case(project)["input"] == "Help"


AGENT = """
import evalship
from contextlib import suppress

client = evalship.Client("openai:small", prompt=[{"system": "Be kind."}], cache="off")
sessions = {}

@evalship.step(kind="tool")
def refund(order):
    raise LookupError("no such order")

@evalship.step
def answer(said, session=None):
    history = sessions.setdefault(session, []) if isinstance(said, str) else list(said)
    history += [{"role": "user", "content": said}] if isinstance(said, str) else []
    while (reply := client.ask(history)).tool_calls:
        with suppress(LookupError):
            refund("A-2")
        history += [reply.message, {"role": "tool", "tool_call_id": "c1", "content": "error"}]
    history.append(reply.message)
    return reply.text
"""
CALL = {"id": "c1", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
SAID = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Refund A-2"},
]


@pytest.fixture
def agent(server, write):
    def reply(call):
        if call.text == "Refund A-2":
            return chat(None, "tool_calls", tool_calls=[CALL])
        return "Hello" if call.text == "Hi" else "I have refunded."

    server.reply = reply
    write("cases.jsonl", "")
    keys = {"target": {"python": "agent.py:answer"}, "checks": ["contains"], "cases": "cases.jsonl"}
    write("a.eval.yaml", keys)
    return runpy.run_path(write("agent.py", AGENT))


@pytest.mark.parametrize("source", ["one turn", "whole chat", "gateway", "export"])
def test_a_conversation_is_promoted_up_to_the_users_turn(
    agent, promote, traces, cli, project, source
):
    if source == "gateway":
        result = {"role": "tool", "tool_call_id": "c1", "content": "error"}
        after = [{"role": "assistant", "content": None, "tool_calls": [CALL]}, result]
        messages = [{"role": "system", "content": "Be kind."}, *SAID, *after]
        runtime.run(Service.passthrough("openai:small").send(Request({"messages": messages})))
    else:
        with evalship.step("chat") if source == "whole chat" else nullcontext():
            agent["answer"]("Hi"), agent["answer"]("Refund A-2")
    named = [traces()[0]["steps"][-1]["id"]]
    if source == "export":
        named += ["--from", "all.json"]
        cli("traces", "--json", "all.json")

    assert "has 2 turns" in promote(*named, "--turn", 3).err
    assert promote(*named, "--turn", 1, "--expect", "Hello").code == 0
    assert last_case(project)["input"] == "Hi"
    assert "nothing fixed" not in promote(*named, "--expect", "could not").out
    assert last_case(project)["input"] == SAID

    first, last = cli("run", "a.eval.yaml", "--json", "-").suite["cases"]
    assert first["passed"] and not last["passed"]
    assert [it["outcome"] for it in last["steps"] if it["kind"] == "tool"] == ["crashed"]


def test_turns_that_were_sent_one_at_a_time_can_be_chosen(agent, client, promote, project):
    with evalship.step("chat") as run:
        client().ask("Hi"), client().ask("And again"), client().ask("Bye")

    assert promote(run.id, "--turn", 2, "--expect", "ok").code == 0
    assert last_case(project)["input"] == [*SAID[:2], {"role": "user", "content": "And again"}]


def test_it_says_when_the_failure_would_pass(agent, promote, traces, project):
    agent["answer"]("Refund A-2", session="s-3")

    assert "nothing fixed" in promote(traces()[0]["request_id"], "--expect", "refunded").out
    assert (last_case(project)["input"], last_case(project)["session"]) == ("Refund A-2", "s-3")


def test_a_prompt_gets_what_its_own_call_was_given(suite, client, promote, project):
    app = suite(prompt="{{ tone }}: {{ input }}")
    with evalship.step("handler") as run:
        run.input = {"body": "raw"}
        app.ask("Help", tone="kind")
        client().ask("Give this chat a title")

    assert promote(run.id, "--expect", "ok").code == 0
    assert (last_case(project)["input"], last_case(project)["tone"]) == ("Help", "kind")


def test_a_recorded_run_is_promoted_with_its_calls(agent, promote, traces, write, cli):
    agent["answer"]("Refund A-2")
    checks = [{"never_calls": ["refund"]}]
    write(
        "a.eval.yaml", {"target": {"transcript": "run"}, "checks": checks, "cases": "cases.jsonl"}
    )

    assert promote(traces()[0]["request_id"]).code == 0
    [case] = cli("run", "a.eval.yaml", "--json", "-").suite["cases"]
    assert (case["output"], case["passed"]) == ("I have refunded.", False)
