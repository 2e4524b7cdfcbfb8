"""A canary and a shadow, through the gateway."""

import json
import signal

import pytest

from evalship.core.runtime import flush_all
from scripted import error

MESSAGES = [{"role": "user", "content": "hi"}]
NEXT = "extends: help.eval.yaml\nmodel: openai:new\nprompt: B {{ input }}\n"


def suite(shadow=False, share=1, **keys):
    candidate = {"suite": "next.eval.yaml", "share": share, "shadow": shadow}
    present = {"model": "openai:old", "prompt": "A {{ input }}", "cache": "off", "retries": 0}
    return json.dumps(present | {"candidate": candidate} | keys)


@pytest.fixture(autouse=True)
def echo(server):
    server.reply = lambda call: f"{call.body['model']}:{call.text.replace(' ', '')}"


@pytest.mark.parametrize("shadow", [False, True])
def test_every_api_is_split_whole_or_streamed(gateway, server, until, shadow):
    door = gateway(help=suite(shadow), next=NEXT)
    version = door.ask(model="next")["version"]
    server.calls.clear()
    bodies = {
        "chat/completions": {"messages": MESSAGES},
        "messages": {"messages": MESSAGES, "max_tokens": 9},
        "responses": {"input": "hi"},
    }
    for path, body in bodies.items():
        for stream in (False, True):
            answer = door.post(f"/v1/{path}", {"model": "help", "stream": stream, **body})
            assert (b"old:Ahi" if shadow else b"new:Bhi") in answer.raw
            assert (answer["version"] == version) != shadow
    door.post("/v1/messages/count_tokens", {"model": "help", "messages": MESSAGES})

    until(lambda: [call.text for call in server.calls].count("B hi") == 6)
    assert door.metric("requests_total", suite="help") == 6


def test_replicas_agree_on_each_users_side(gateway):
    doors = [gateway(help=suite(share=0.5), next=NEXT) for _ in range(2)]

    def sides(door):
        users = [door.ask(model="help", user=f"u-{n}") for n in range(20)]
        sessions = [door.ask(model="help", headers={"x-session-id": f"s-{n}"}) for n in range(20)]
        return [answer.text for answer in users + sessions]

    first = sides(doors[0])
    assert first == sides(doors[1]) and len(set(first[:20])) == len(set(first[20:])) == 2


@pytest.mark.parametrize("shadow", [False, True])
def test_requests_under_a_traceparent_are_evidence_too(gateway, cli, until, shadow):
    door = gateway(help=suite(shadow, share=1 if shadow else 0.5), next=NEXT)
    for run in range(1, 25):
        headers = {"traceparent": f"00-{run:032x}-{run:016x}-01"}
        assert len({door.ask(f"{run} {n}", "help", headers)["model"] for n in range(2)}) == 1

    def counts():
        flush_all()
        found = cli("rollout", "evals/help.eval.yaml", "--json", "-").json
        return [found[side]["requests"] for side in ("present", "candidate")]

    until(lambda: sum(counts()) == (96 if shadow else 24))
    assert all(counts())


def test_a_candidate_that_calls_the_gateway_itself_is_not_tried(serve, write, free_port):
    port = free_port()
    write("evals/help.eval.yaml", suite())
    model = {"id": "openai:new", "base_url": f"http://127.0.0.1:{port}/v1"}
    write("evals/next.eval.yaml", {"model": model})
    door = serve("--port", str(port))

    assert "would call itself" in door.wait_for("serves without its candidate")
    assert door.ask(model="help").text == "old:Ahi"


def test_a_canary_has_its_own_params_and_hides_its_address(gateway, server):
    other = server.url.replace("127.0.0.1", "localhost")
    changes = {"model": {"id": "openai:new", "base_url": other}, "params": {"top_p": 0.5}}
    door = gateway(help=suite(params={"seed": 1}), next=json.dumps(changes))

    answer = door.ask(model="help", top_p=1, seed=7)
    assert (server.calls[0].body["top_p"], server.calls[0].body["seed"]) == (0.5, 7)
    assert answer["overridden"] == "top_p"
    server.reply = error(400, f"{other} is unhappy")
    assert other.encode() not in door.ask(model="help").raw


def test_a_flag_clears_a_canarys_reply_and_an_eval_never_gets_one(gateway):
    door = gateway(help=suite(cache="auto"), next=NEXT)
    first = door.ask(model="help")
    assert (first.text, door.ask(model="help")["cache"]) == ("new:Bhi", "hit")

    assert door.post("/v1/flag", {"request_id": first.json["id"]}).status == 200
    assert door.ask(model="help")["cache"] == "miss"
    assert door.ask(model="help", headers={"x-evalship-eval": "1"}).text == "old:Ahi"


@pytest.mark.parametrize(
    "broken",
    [
        "model: [",
        "model: anthropic:claude-x",
        "model: openai:new\ntarget: {python: 'app.py:f'}\npromt: x",
        "model: openai:new\ntrace: {url: 'postgresql://'}\nprompt: '{% if %}'",
    ],
)
def test_a_broken_candidate_does_not_stop_the_gateway(gateway, broken):
    door = gateway(help=suite(), next=broken)

    assert door.ask(model="help").text == "old:Ahi"
    assert door.ask(model="next").status == 404
    assert door.metric("candidate_failed", suite="help") == 1


def test_workers_announce_once_count_a_shadows_spend_and_follow_reloads(serve, write, until, cli):
    priced = "{id: 'openai:new', price: {input: 100000, output: 0}}"
    write("evals/help.eval.yaml", suite(shadow=True))
    write("evals/next.eval.yaml", f"model: {priced}\nprompt: '{{{{ tone }}}} {{{{ input }}}}'")
    door = serve("--workers", "2")
    assert "costs money, and sends their text to openai:new" in door.wait_for("has a shadow")

    assert door.ask(model="help").text == "old:Ahi"
    door.ask(model="help", evalship={"vars": {"tone": "kindly"}})
    until(lambda: door.metric("cost_usd_total", suite="help", model="openai:new") == 1)
    assert door.metric("requests_total") == 2
    assert door.metric("candidate_skips_total", suite="help", reason="cannot_render") == 1

    write("evals/next.eval.yaml", "model: [")
    door.process.send_signal(signal.SIGHUP)
    assert "next.eval.yaml:" in door.wait_for("serves without its candidate")
    until(lambda: door.metric("candidate_failed") == 1)
    assert door.stop() == 0
    assert door.printed.count("has a shadow") == door.printed.count("without its candidate") == 1
    assert len(cli("failures", "--json", "-").json["failed_candidates"]) == 1


def test_a_worse_canary_is_stopped_and_stays_so(serve, server, write, until):
    write("evals/help.eval.yaml", suite(share=0.5, checks=[{"forbid": "new"}]))
    write("evals/next.eval.yaml", NEXT)
    door, numbers = serve("--workers", "2"), iter(range(10**6))
    assert 'candidate_stopped{suite="help"} 0' in door.metrics()

    def has_stopped():
        for _ in range(10):
            door.ask(str(next(numbers)), model="help")
        return "has stopped its candidate" in door.printed

    until(has_stopped)
    until(lambda: all(door.metric("candidate_stopped") for _ in range(8)))
    assert door.stop() == 0 and door.printed.count("has stopped") == 1
    flush_all()
    again = serve()
    assert {again.ask(model="help").text for _ in range(20)} == {"old:Ahi"}
