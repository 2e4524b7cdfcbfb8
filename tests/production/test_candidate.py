"""A canary and a shadow, through the clients."""

import asyncio
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import evalship
from evalship.core.runtime import flush_all
from evalship.tracing.store import open_store
from scripted import chat, error

SHADOW = {"shadow": True}
JUDGES = [{"name": "right", "question": "Is it right?", "model": "openai:judge", "sample": 1}]


def by_model(call):
    return "PASS" if call.body["model"] == "judge" else f"{call.body['model']}: {call.text}"


@pytest.fixture
def trying(server, write):
    """Writes a suite and its candidate, which extends it, and gives a client."""
    server.reply = by_model

    def trying(terms=None, next=None, kind=evalship.Client, **keys):
        changes = {"model": "openai:new", "prompt": "B {{ input }}", **(next or {})}
        write("evals/next.eval.yaml", {"extends": "help.eval.yaml", **changes})
        candidate = {"suite": "next.eval.yaml", "share": 1, **(terms or {})}
        suite = {"model": "openai:old", "prompt": "A {{ input }}", "cache": "off", "retries": 0}
        write("evals/help.eval.yaml", {**suite, "candidate": candidate, **keys})
        return kind.from_suite("evals/help.eval.yaml")

    return trying


def stored(columns, where="source != 'judge'"):
    flush_all()
    with open_store() as db:
        return db.execute(f"SELECT {columns} FROM traces WHERE {where} ORDER BY side").fetchall()


def asked(server, model):
    return [call for call in server.calls if call.body["model"] == model]


def test_a_canary_answers_in_its_own_prompt_under_the_present_name(engine, trying):
    replies = [trying({"share": share}).ask("hi") for share in (0, 1)]

    assert [reply.text for reply in replies] == ["old: A hi", "new: B hi"]
    assert replies[0].version != replies[1].version
    rows = [("help", reply.version, side, None) for side, reply in enumerate(replies)]
    assert stored("suite, version, side, pair") == rows
    [(trial, digest)] = set(stored("trial, digest"))
    assert trial and digest


def test_streams_and_the_async_client_are_split_too(trying, server):
    async def ask(client):
        replies = [(await client.ask("hi")).text, "".join([it async for it in client.stream("hi")])]
        await client.flush()
        return replies

    assert "".join(trying().stream("hi")) == "new: B hi"
    assert asyncio.run(ask(trying(kind=evalship.AsyncClient))) == ["new: B hi"] * 2
    server.calls.clear()
    assert asyncio.run(ask(trying(SHADOW, kind=evalship.AsyncClient))) == ["old: A hi"] * 2
    assert [call.text for call in asked(server, "new")] == ["B hi"] * 2


@pytest.mark.parametrize("unit", ["user", "session"])
def test_one_person_stays_on_one_side_and_a_larger_share_moves_nobody_back(trying, unit):
    def on_canary(share):
        client, found = trying({"share": share}), set()
        for number in range(60):
            with evalship.step("run", **{unit: f"u-{number}"}):
                if client.ask("hi").model == "openai:new":
                    found.add(number)
        return found

    few, many = on_canary(0.2), on_canary(0.6)
    assert few == on_canary(0.2) and few < many
    assert 4 <= len(few) <= 22 and 25 <= len(many) <= 47


def test_a_lone_request_is_a_unit_and_so_is_a_whole_run(trying):
    client = trying({"share": 0.5})
    assert len({client.ask("hi").model for _ in range(40)}) == 2
    for _ in range(8):
        with evalship.step("run"):
            [model] = {client.ask("hi").model for _ in range(4)}
            id = client.ask("hi").request_id
        run = f"id IN (SELECT trace FROM steps WHERE id = '{id}') AND trial IS NOT NULL"
        assert stored("side", run) == [(model == "openai:new",)]


@pytest.mark.parametrize("terms", [None, SHADOW])
def test_a_new_variable_fails_nobody(trying, server, caplog, terms):
    client = trying(terms, {"prompt": "{{ tone }} {{ input }}"})

    assert [client.ask("hi").text for _ in range(2)] == ["old: A hi"] * 2
    assert caplog.text.count("skips requests that it cannot take") == 1
    assert stored("trial") == [(None,)] * 2
    client.ask("hi", tone="kindly")
    client.flush()
    assert [call.text for call in asked(server, "new")] == ["kindly hi"]
    with pytest.raises(evalship.UsageError, match="unknown variable"):
        client.ask("hi", tonne="kindly")


def test_the_present_guards_judges_and_masks_hold_for_a_canary(trying, server, fail, disk):
    loose = {"checks": [], "judges": [], "trace": {}, "vars": {"banned": "nothing"}}
    client = trying(
        next=loose,
        vars={"banned": "secret"},
        checks=[{"forbid": "{{ banned }}"}],
        judges=JUDGES,
        trace={"redact": [r"ORD-\d+"]},
    )

    fail(client, "a secret")
    assert client.ask("ORD-4417").model == "openai:new"
    client.flush()
    assert set(stored("side, judged")) == {(1, None), (1, 1)}
    assert b"ORD-4417" not in disk()


def test_a_flag_clears_a_canarys_cached_reply(trying, server, traces):
    client = trying(next={"cache": "auto"})
    first, again = client.ask("hi"), client.ask("hi")
    assert again.cached

    client.flag(first.request_id)
    assert not client.ask("hi").cached
    assert traces(first.request_id)[0]["flagged"]


@pytest.mark.parametrize(
    ("terms", "next", "cause"),
    [
        ({"suite": "gone.eval.yaml"}, {}, "cannot read"),
        ({"suite": "../evals/help.eval.yaml"}, {}, "its own candidate"),
        ({"suite": "a\0b"}, {}, "not a path"),
        ({"suite": "."}, {}, "evals"),
        ({}, {"promt": "x"}, 'Did you mean "prompt"'),
        ({}, {"model": "anthropic:claude-x"}, "ANTHROPIC_API_KEY"),
        ({}, {"model": None}, 'no "model"'),
    ],
)
def test_a_candidate_that_cannot_be_loaded_leaves_the_present_suite(
    trying, caplog, failures, cli, terms, next, cause
):
    client = trying(terms, next)

    assert client.ask("hi", tone="for the candidate").text == "old: A hi"
    assert caplog.text.count("serves without its candidate") == 1 and cause in caplog.text
    [found] = failures().json["failed_candidates"]
    assert found["suite"] == "help" and cause in found["error"]
    assert "help serves without its candidate" in cli("failures").out
    trying()
    assert failures().json["failed_candidates"] == []


@pytest.mark.real
def test_failures_finds_the_database_past_a_broken_candidate(
    postgres, trying, write, failures, monkeypatch
):
    monkeypatch.delenv("EVALSHIP_TRACES_URL")
    trying(trace={"url": postgres.url}).flush()  # Or its word that all is well may come last.
    write("evals/next.eval.yaml", "extends: help.eval.yaml\nmodel: [")
    evalship.Client.from_suite("evals/help.eval.yaml").ask("hi")

    found = failures().json
    assert (found["requests"], len(found["failed_candidates"])) == (1, 1)


def test_a_canary_whose_model_will_not_load_fails_no_request(trying, write, caplog):
    write("evals/model.gguf", "This is no model.")
    client = trying(next={"model": "local:evals/model.gguf"})

    assert client.ask("hi").text == "old: A hi"
    assert "serves without its candidate" in caplog.text


@pytest.mark.parametrize("terms", [None, SHADOW])
def test_evals_ignore_the_candidate(trying, server, write, cli, caplog, terms):
    client = trying(terms, cases=[{"input": "hi", "expect": "old: A hi"}])
    caplog.clear()
    app = "import evalship\nclient = evalship.Client.from_suite('evals/help.eval.yaml')\n"
    write("evals/tried_app.py", f"{app}def answer(text): return client.ask(text).text")
    target = {"python": "tried_app.py:answer"}
    write("evals/app.eval.yaml", {"extends": "help.eval.yaml", "target": target})

    def on_a_thread(text):
        with ThreadPoolExecutor() as pool:
            return pool.submit(client.ask, text).result().text

    assert cli("run", "evals/help.eval.yaml", "evals/app.eval.yaml").code == 0
    assert evalship.evaluate(on_a_thread, [{"input": "hi", "expect": "old: A hi"}]).score == 1
    client.flush()
    assert not asked(server, "new") and "shadow" not in caplog.text


def test_extends_does_not_inherit_the_candidate(trying):
    trying()
    assert evalship.Client(extends="evals/help.eval.yaml").ask("hi").text == "old: A hi"
    assert evalship.Client.from_suite("evals/next.eval.yaml").ask("hi").text == "new: B hi"
    assert stored("trial") == [(None,)] * 2


def test_a_shadow_is_announced_paired_and_paid_for(engine, trying, caplog, failures, cli):
    def priced(name, input):
        return {"id": f"openai:{name}", "price": {"input": input, "output": 0}}

    client = trying(SHADOW, {"model": priced("new", 300_000)}, model=priced("old", 100_000))
    assert "costs money, and sends their text to openai:new" in caplog.text
    reply = client.ask("hi")
    client.flush()

    assert reply.text == "old: A hi"
    assert stored("source, side, pair") == [("production", 0, None), ("shadow", 1, reply.id)]
    found = failures("--by", "model").json
    assert (found["requests"], found["cost_usd"], found["shadow_cost_usd"]) == (1, 4, 3)
    assert [(it["requests"], it["cost_usd"]) for it in found["slices"]] == [(1, 1), (0, 3)]
    assert "of which shadows $3" in cli("failures", "--by", "model").out


def test_a_shadow_follows_a_failure_and_its_own_reaches_nobody(trying, server, fail):
    client = trying(SHADOW)
    server.reply = lambda call: error(500) if call.text in ("A 1", "B 2") else "ok"

    fail(client, "1")
    assert client.ask("2").text == "ok"
    client.flush()
    assert sorted(stored("side, outcome")) == [
        (side, outcome) for side in (0, 1) for outcome in ("ok", "provider_error")
    ]


def test_a_pair_is_judged_on_both_sides_or_neither(trying):
    client = trying(SHADOW, {"judges": []}, judges=[JUDGES[0] | {"sample": 0.5}])
    for number in range(40):
        client.ask(str(number))
    client.flush()

    present = dict(stored("id, judged", "side = 0"))
    assert present == dict(stored("pair, judged", "side = 1"))
    assert set(present.values()) == {None, 1}


def test_a_shadow_has_its_own_limits_and_a_bounded_queue(trying, server, caplog, monkeypatch):
    monkeypatch.setattr("evalship.rollout.shadow.shadows._most", 3)
    model = {"id": "openai:old", "limits": {"concurrency": 1}}
    server.reply = lambda call: chat("late", delay=1) if call.text == "B 0" else "ok"
    client = trying(SHADOW, {"model": model}, model=model)
    for number in range(6):
        client.ask(str(number))

    # The first shadow still has the model's one slot, and two more wait for it.
    assert [call.text for call in server.calls if call.text[0] == "B"] == ["B 0"]
    client.flush()
    assert len(stored("id", "side = 1")) == 3
    assert caplog.text.count("shadows are in progress") == 1


def test_a_failing_shadow_does_not_trip_the_present_breaker(trying, server):
    ladder = ["openai:old", "openai:spare"]
    client = trying(SHADOW, {"model": ladder}, model=ladder)
    server.reply = lambda call: error(500) if call.text[0] == "B" else "ok"
    for _ in range(8):
        assert [it.model for it in client.ask("hi").attempts] == ["openai:old"]
        client.flush()


def test_a_shadow_stays_out_of_the_cache_and_obeys_no_store(trying, server):
    client = trying(SHADOW, {"model": "openai:old", "prompt": "A {{ input }}"}, cache="auto")
    server.script("present", "shadow", "fresh", "shadow")

    client.ask("hi")
    client.flush()
    assert client.for_request({"Cache-Control": "no-store"}).ask("hi").text == "fresh"
    client.flush()
    assert client.ask("hi").text == "present"
    client.flush()
    sent = [call.headers.get("cache-control") for call in server.calls]
    assert sent == [None, None, "no-store", "no-store"]


def test_a_shadow_skips_requests_that_let_the_provider_act(trying, server, caplog):
    client = trying(SHADOW, params={"tools": [{"type": "mcp", "server_label": "shop"}]})
    client.ask("refund it")
    client.flush()
    assert not asked(server, "new") and "let the provider run tools" in caplog.text


def test_a_shadow_keeps_what_was_asked_and_survives_what_cannot_be_copied(trying, traces):
    client, messages = trying(SHADOW, judges=JUDGES), [{"role": "user", "content": "first"}]
    client.ask(messages)
    messages[0]["content"] = "changed"
    assert client.ask("hi", vars={"lock": threading.Lock()}).text == "old: A hi"
    client.flush()
    assert [it["input"] for it in traces("--evals") if it["source"] == "shadow"] == [
        [{"role": "user", "content": "first"}]
    ]


def test_a_shadow_of_a_step_is_apart_from_the_run_and_erased_with_it(
    engine, trying, server, cli, disk
):
    client = trying(SHADOW)
    server.reply = lambda call: error(500) if call.text[0] == "B" else "ok"
    with evalship.step("run"):
        reply = client.ask("hi")
        with evalship.step("look up", user="u-1"):
            pass
    client.flush()

    rows = [("production", "ok", None), ("shadow", "provider_error", reply.id)]
    assert stored("source, outcome, pair") == rows
    assert b"B hi" not in disk()
    assert cli("traces", "--user", "u-1", "--erase").code == 0
    assert stored("id") == []


def test_a_hung_shadow_holds_neither_a_child_nor_the_exit(trying, server, write):
    trying(SHADOW, judges=JUDGES, timeout=600)
    server.reply = lambda call: chat("late", delay=600) if call.text == "B slow" else "PASS"
    script = """
        import multiprocessing, evalship
        client = evalship.Client.from_suite("evals/help.eval.yaml")
        def ask(text): return client.ask(text).text
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(ask, ["slow"]))
        print(ask("slow"), ask("last"))
    """
    program = [sys.executable, "-c", textwrap.dedent(script)]
    ran = subprocess.run(program, capture_output=True, text=True, timeout=60, check=True)

    assert ran.stdout.split() == ["PASS"] * 3 and len(ran.stderr.splitlines()) == 1
    assert stored("judged", "side = 1 AND outcome = 'ok'") == [(1,)]
