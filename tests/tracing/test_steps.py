"""Traces with several steps: from `evalship.step`, as spans, and as requests with a trace id."""

import json
import os
import random
import sqlite3
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

import evalship
from evalship.core import runtime
from evalship.core.request import Chunk, Request
from evalship.core.runtime import flush_all
from evalship.core.scope import Scope
from evalship.core.settings import TraceSettings
from evalship.core.steps import Step, Usage
from evalship.service import Service
from evalship.tracing import Tracer
from evalship.tracing.store import open_store
from scripted import chat, error

pytestmark = pytest.mark.usefixtures("engine")

TRACE = "ab" * 16
CALL = {
    "id": "toolu_vrtx_01Ab3dEf5Gh7JkLm9NpQ2rSt",
    "type": "function",
    "function": {"name": "refund", "arguments": '{"order": "A-2"}'},
}
POLICY = 'Refunds "always" take five days,\nsays the café.'


@evalship.step(kind="tool")
def refund(order):
    raise LookupError(f"no order {order}")


def agent(app):
    @evalship.step("support", user="u-17", session="s-3")
    def answer(question):
        history = [{"role": "user", "content": question}]
        history.append(app.ask(history).message)
        with suppress(LookupError):
            refund("A-2")
        history.append({"role": "tool", "tool_call_id": CALL["id"], "content": "failed"})
        return app.ask(history)

    return answer


@pytest.fixture
def refunding(server):
    def reply(call):
        is_first = call.body["messages"][-1]["role"] == "user"
        return chat(None, "tool_calls", tool_calls=[CALL]) if is_first else "I have refunded."

    server.reply = reply


def span(number, kind="app", parent=1, at=0.0, **fields):
    fields = {"outcome": "ok", "latency": 1.0, "name": kind, **fields}
    parent = parent and f"{parent:016x}"
    return Step(f"{number:016x}", time.time() - 0.5 + at, kind, parent=parent, **fields)


def said(role, content):
    return {"role": role, "content": content}


def send(*steps, text="all", **scope):
    """As a process of its own would, which knows nothing of the steps before."""
    tracer = Tracer("", TraceSettings(text=text), Path())
    assert tracer.record_steps(steps, Scope(**{"trace": TRACE, **scope}))
    flush_all()


def request(text="hi", parent=2, **scope):
    scope = Scope(**{"trace": TRACE, "step": span(parent), **scope})
    sending = Service.passthrough("openai:gpt-6-luna").send
    reply = runtime.run(sending(Request({"messages": [said("user", text)]}, scope=scope)))
    flush_all()
    return reply


def shape(trace):
    return [(step["kind"], step["outcome"]) for step in trace["steps"]]


def test_a_run_is_one_trace_and_its_failed_tool_is_counted(
    refunding, client, traces, failures, cli
):
    app = client("openai:gpt-6-luna")
    replies = [agent(app)("Refund A-2") for _ in range(2)]
    lone = app.ask("hi")

    alone, trace, _ = traces()
    assert shape(trace) == [("app", "ok"), ("model", "ok"), ("tool", "crashed"), ("model", "ok")]
    root, first, tool, last = trace["steps"]
    assert {first["parent"], tool["parent"], last["parent"]} == {root["id"], trace["request_id"]}
    assert (tool["input"], tool["output"]) == ({"order": "A-2"}, "failed")
    assert (trace["input"], trace["output"]) == ("Refund A-2", "I have refunded.")
    assert (trace["user"], trace["session"], trace["served_model"]) == ("u-17", "s-3", "scripted")
    assert trace["cost_usd"] == pytest.approx(2 * lone.cost_usd)
    assert traces(replies[1].request_id) == traces(first["id"]) == [trace]
    assert [step["id"] for step in alone["steps"]] == [lone.request_id]
    assert len(traces("--search", "no order")) == len(traces("--session", "s-3")) == 2

    ran = failures()
    assert (ran.json["requests"], ran.json["failures"]) == (3, 0)
    assert [(it["name"], it["failures"], it["calls"]) for it in ran.json["tools"]] == [
        ("refund", 2, 2)
    ]
    assert "refund: 2 of 2 calls" in ran.err and "no order A-2" in ran.err
    assert "no order A-2" in cli("traces", last["id"]).out


@pytest.mark.parametrize("text", ["all", "failures"])
@pytest.mark.parametrize("ending", ["flagged", "crashed", "ok"])
def test_only_a_failed_or_flagged_run_keeps_all_its_text(
    refunding, client, traces, wait_days, disk, text, ending
):
    app = client(trace={"text": text}, cache={"mode": "always"})
    with suppress(KeyError), evalship.step("outer"):
        reply = agent(app)("Refund zebra")
        flush_all()
        if ending == "crashed":
            raise KeyError("late")
    if ending == "flagged":
        app.flag(reply.request_id, "It was not refunded.")
        assert not app.ask([said("user", "Refund zebra")]).cached

    wait_days(4)
    trace = traces(reply.request_id)[0]
    assert trace["outcome"] == ending.replace("flagged", "wrong_answer")
    kept = [step["input"] is not None for step in trace["steps"][1:]]
    assert kept == [ending != "ok"] * 4
    assert (b"zebra" in disk()) == (ending != "ok")
    wait_days(31)
    assert traces() == [] and b"A-2" not in disk()
    with open_store() as db:
        assert db.execute("SELECT * FROM steps").fetchall() == []


def test_a_suites_settings_hold_for_the_steps_around_its_calls(client, traces, disk):
    masking, silent = client(trace={"redact": [r"EMP-\d+"]}), client(trace={"text": "none"})
    note = evalship.step("note", kind="tool")(lambda text, full_name="": f"Dear {full_name}")

    with evalship.step("masked") as run:
        run.output = note("EMP-123 at pat@example.org", full_name="Pat Quill")
        masking.ask("hi")
    with evalship.step("silent"):
        note("zebra")
        masking.ask("hi"), silent.ask("zebra")
    note("zebra, before any call")

    assert traces(run.id)[0]["steps"][1]["input"]["text"] == "[redacted] at [email]"
    assert not [word for word in (b"EMP-1", b"pat@", b"Quill", b"zebra") if word in disk()]


def test_a_retrievals_text_is_kept_nowhere(client, traces, disk):
    search = evalship.step("search", kind="retrieval")(lambda _: [{"id": "faq", "text": POLICY}])
    tool = evalship.step("look", kind="tool")(lambda question: json.dumps(search(question)))

    with evalship.step("rag"):
        client().ask(f"{tool('When?')} or {search('When?')} or {POLICY}")

    [trace] = traces()
    assert (
        trace["chunk_ids"] == ["faq"] and trace["messages"][0]["content"].count("[chunk faq]") == 3
    )
    assert b"five days" not in disk()


@pytest.mark.parametrize("padding", ["", "Read this. " * 300], ids=["short", "long"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_chunk_is_taken_out_whichever_span_comes_first(traces, disk, order, padding):
    found = span(2, "retrieval", output=[Chunk(f"{POLICY} Ask pat@example.org.", "faq")])
    prompt = [said("user", f"{padding}{POLICY} Ask pat@example.org. When?")]
    for step in [found, span(3, "model", at=1, input=prompt)][::order]:
        send(step)

    assert traces()[0]["messages"] == [said("user", f"{padding}[chunk faq] When?")]
    if not open_store().is_shared:
        with open_store() as db:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert b"five days" not in disk()


def test_a_late_chunk_is_taken_out_though_the_reply_quotes_it(traces, disk, cli):
    quote = "A kettle can be returned for thirty days, if it has never been used."
    chunk, padding = f"Kettles: {quote} Toasters cannot.", "and so on " * 300
    prompt = [said("user", f"{padding}{chunk} When?")]
    send(span(3, "model", at=1, input=prompt, output=said("assistant", quote)), user="u-17")
    send(span(2, "retrieval", output=[Chunk(chunk, "faq")]), user="u-17")

    [trace] = traces()
    assert trace["messages"] == [said("user", f"{padding}[chunk faq] When?")]
    assert trace["output"] == quote
    assert cli("traces", "--user", "u-17", "--erase").code == 0
    assert b"and so on" not in disk() and b"Toasters" not in disk()


def test_late_repeated_and_shuffled_spans_make_the_same_trace(traces, failures):
    chance = random.Random(0)
    spans = [
        span(1, parent=None, latency=9, outcome="crashed", input="hi"),
        span(2, "model", at=1, cost_usd=0.25, outcome="timeout"),
        span(3, "tool", at=2, outcome="crashed"),
        span(4, "model", at=3, cost_usd=0.5),
    ]
    for number in range(8):
        whole = number % 2 == 0
        sent = (spans if whole else spans[1:]) * 2
        chance.shuffle(sent)
        while sent:
            count = chance.randint(1, 3)
            send(*sent[:count], trace=f"{number + 1:032x}", user=chance.choice([None, "u"]))
            del sent[:count]
        [trace] = traces(f"{number + 1:032x}")
        assert [it["id"] for it in trace["steps"]] == [it.id for it in spans[not whole :]]
        assert (trace["outcome"], trace["cost_usd"]) == ("crashed" if whole else "ok", 0.75)

    found = failures().json
    assert (found["requests"], found["failures"], found["tools"][0]["failures"]) == (8, 4, 8)


def test_requests_join_by_trace_id_but_never_across_keys_or_users(server, traces):
    first = request(key="a", user="x")
    server.script(error(400))
    second = request("again", key="a", user="x")
    apart = [request(key="b", user="x"), request(key="a", user="y"), request(key="a")]

    found = {it["request_id"]: [step["id"] for step in it["steps"]] for it in traces()}
    assert found == {first.id: [first.id, second.id], **{it.id: [it.id] for it in apart}}
    assert traces(first.id)[0]["outcome"] == "bad_request"


def test_a_reply_that_never_reached_its_caller_is_cancelled_in_its_own_trace(server, traces):
    replies = [request(user=user) for user in "xxy"]
    (tracer := Tracer("", TraceSettings(), Path())).cancelled(replies[1].id)

    assert [shape(trace) for trace in traces()] == [
        [("model", "ok")],
        [("model", "ok"), ("model", "cancelled")],
    ]
    assert not tracer.dropped


def test_of_the_users_that_share_a_trace_id_only_the_latest_hundred_are_joined(traces):
    tracer = Tracer("", TraceSettings(), Path())
    for n in range(101):
        step = span(1000 + n, "tool", at=n - 200)
        assert tracer.record_steps([step], Scope(trace=TRACE, user=f"u{n}"))
    flush_all()
    send(span(2, "tool"), user="u1")
    send(span(3, "tool"), user="u0")

    assert [len(trace["steps"]) for trace in traces("--user", "u1")] == [2]
    assert [len(trace["steps"]) for trace in traces("--user", "u0")] == [1, 1]


@pytest.mark.parametrize("has_traceparent", [True, False])
def test_a_call_seen_at_the_gateway_and_as_a_span_counts_once(
    server, client, traces, failures, has_traceparent
):
    reply = request() if has_traceparent else request(trace=None, step=None)
    client().flag(reply.id, "wrong")
    call = span(2, "model", cost_usd=1.0, usage=Usage(10, 2))
    for _ in range(2):
        send(span(1, parent=None, at=-1), call, user="u")

    [trace] = traces()
    assert [step["id"] for step in trace["steps"]] == [span(1).id, reply.id]
    assert (trace["outcome"], trace["note"], trace["output"]) == ("wrong_answer", "wrong", "ok")
    assert failures().json["cost_usd"] == trace["cost_usd"] == reply.cost_usd
    assert traces(reply.id) == traces(call.id) == traces("--user", "u") == [trace]


def test_spans_that_have_nothing_to_do_with_a_model_are_not_listed(traces):
    send(span(1, parent=None, name="GET /health"))
    assert traces() == []
    send(span(2, "model"))
    assert shape(traces()[0]) == [("app", "ok"), ("model", "ok")]


def test_a_full_trace_still_takes_its_root_and_loses_no_request(server, traces, monkeypatch):
    monkeypatch.setattr("evalship.tracing.trees.MOST_STEPS", 5)
    send(*(span(number, "tool") for number in range(2, 12)))
    reply = request()
    send(span(1, parent=None, at=-1, outcome="crashed"))

    lone, full = traces(reply.id)[0], traces(TRACE)[0]
    assert (len(lone["steps"]), len(full["steps"]), full["outcome"]) == (1, 6, "crashed")


def test_an_id_that_is_personal_is_kept_as_a_hash(client, traces, disk):
    for user in ("Pat@example.org", "u-17"):
        with evalship.step("support", user=user, session=f"{user}/1"):
            client().ask("hi")

    plain, personal = traces()
    assert plain["user"] == "u-17" and b"example.org" not in disk()
    assert traces("--user", "pat@example.org") == traces("--user", personal["user"]) == [personal]


@pytest.mark.parametrize("format", ["1", "2"])
@pytest.mark.sqlite
def test_an_older_store_keeps_its_traces_and_takes_steps(project, traces, wait_days, format):
    sample = Path(__file__).parents[1] / "formats/samples" / format
    then = json.loads((sample / "traces.json").read_bytes())["traces"]
    wait_days((then[0]["started"] - time.time()) / 86400 + 0.001)
    (project / ".evalship").mkdir()
    with closing(sqlite3.connect(".evalship/traces.db")) as db:
        db.executescript((sample / "home/traces.sql").read_text(encoding="utf-8"))

    send(span(1, parent=None), span(2, "tool"), user="pat@example.org")
    new, *old = traces()
    assert traces("--user", "pat@example.org") == [new] and len(new["steps"]) == 2
    assert [{key: now[key] for key in then[0]} for now in old] == then


def test_a_judges_verdict_on_one_call_fails_its_run(server, client, traces, wait_days):
    server.reply = lambda call: "FAIL" if call.body["model"] == "judge" else "ok"
    judge = {"name": "kind", "question": "Is it kind?", "model": "openai:judge", "sample": 1}
    app = client(judges=[judge])
    with evalship.step("support") as run:
        run.input = threading.Lock()
        app.ask("hi")
        app.flush()

    wait_days(4)
    [trace] = traces()
    assert (trace["outcome"], trace["input"], len(trace["steps"])) == ("judge_failed", "<lock>", 2)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_exits_at_once_loses_no_step(refunding, client, traces):
    app = client()
    if not (child := os.fork()):
        try:
            agent(app)("Refund A-2")
        finally:
            os._exit(0)
    os.waitpid(child, 0)

    assert [len(trace["steps"]) for trace in traces()] == [4]
