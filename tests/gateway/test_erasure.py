"""`traces --user U --erase`, checked against every byte that is stored."""

import json
import sqlite3
from contextlib import closing
from hashlib import sha256

import pytest

import evalship
from evalship.core.runtime import flush_all
from evalship.core.store import Store
from evalship.semantic.matching import worker
from evalship.tracing import Tracer, tracer
from redis_server import RedisServer
from traced import client, disk, traces, wait_days

__all__ = ["client", "disk", "traces", "wait_days"]
ANN, BOB = "ann@example.com", "bob@example.com"
JUDGE = {"name": "true", "question": "Is it true?", "model": "openai:judge", "sample": 1}
PROMPT = "Be kind to all of our customers. " * 100


@pytest.fixture(autouse=True)
def echo(server):
    def reply(call):
        is_judge = call.body["model"] == "judge"
        return f"{call.text[-300:]}\nPASS" if is_judge else f"You said {call.text[:40]}"

    server.reply = reply


@pytest.fixture(params=["file", pytest.param("redis", marks=pytest.mark.real)])
def stored(request, project, disk, program, free_port, monkeypatch):
    """Every byte in the home, the trace store and Redis."""

    def files():
        paths = project.glob(".evalship/**/*")
        return disk() + b"".join(path.read_bytes() for path in paths if path.is_file())

    if request.param == "file":
        yield files
        return
    with RedisServer(program("redis-server"), free_port()) as redis:
        monkeypatch.setenv("EVALSHIP_CACHE_URL", redis.url)
        db = redis.client

        def value(key):
            return db.get(key) if db.type(key) == b"string" else repr(db.xrange(key)).encode()

        yield lambda: files() + b"".join(key + value(key) for key in db.scan_iter())


@pytest.fixture
def erase(cli):
    def erase(user, *more):
        ran = cli("traces", "--user", user, "--erase", "--json", "-", *more)
        assert ran.code == 0, ran.err
        return ran.json["erased"]

    return erase


def ask(shop, user, text):
    with evalship.step("chat", user=user):
        return shop.ask(text)


@pytest.mark.parametrize("by_hash", [False, True])
def test_all_of_theirs_goes_and_nothing_else(engine, stored, client, traces, erase, by_hash):
    shop = client(cache={}, judges=[JUDGE], prompt={"system": PROMPT})
    for n in range(25):
        for user, word in [(ANN, "quokka"), (BOB, "wombat")]:
            reply = ask(shop, user, f"{word} {n} " * (1 + n % 3 * 150))
            if n % 5 == 0:
                shop.flush()
                shop.flag(reply.request_id, f"no {word}")
    shop.flush()
    others = [traces("--user", BOB, *more) for more in ([], ["--evals"])]
    assert [len(found) for found in others] == [25, 25]
    assert b"quokka" in stored()
    user = traces("--user", ANN)[0]["user"] if by_hash else ANN.title()

    assert erase(user, "--limit", 1) == {"traces": 50, "replies": 45, "questions": 0}
    assert b"quokka" not in stored()
    assert [traces(), traces("--evals")] == others
    assert ask(shop, BOB, "wombat 3 ").cached
    assert not ask(shop, ANN, "quokka 3 ").cached
    shop.flush()


@pytest.mark.parametrize("by_hash", [False, True])
def test_a_reply_goes_without_its_trace(
    engine, stored, client, traces, erase, wait_days, monkeypatch, by_hash
):
    shop = client(cache={"ttl": 10 * 86400}, trace={"keep": 1})
    ask(shop, ANN, "quokka expired")
    user = traces()[0]["user"] if by_hash else ANN
    wait_days(2)
    assert traces() == []
    with monkeypatch.context() as patch:
        patch.setattr(Tracer, "record", lambda *_: None)
        shop = client(cache={})
        ask(shop, ANN, "quokka dropped")
    assert erase(user)["replies"] == 2
    assert b"quokka" not in stored()


def test_a_reply_that_they_got_from_the_cache_goes(engine, stored, client, erase, traces):
    shop = client(cache={})
    ask(shop, BOB, "quokka")
    assert ask(shop, ANN, "quokka").cached
    assert erase(ANN) == {"traces": 1, "replies": 1, "questions": 0}
    assert len(traces("--user", BOB)) == 1


def test_a_step_inside_anothers_trace_and_the_spool(engine, client, erase, disk, monkeypatch):
    shop = client()
    with evalship.step("batch", user="job"):
        ask(shop, "job", "first")
        ask(shop, "u-1", "quokka inside")
    flush_all()
    monkeypatch.setattr(tracer, "is_child", lambda: True)
    monkeypatch.setattr(shop._service.pipeline.tracer, "spools", True)
    ask(shop, "u-1", "quokka spooled")
    assert erase("u-1")["traces"] == 2
    assert b"quokka" not in disk()


@pytest.mark.real
@pytest.mark.parametrize("system", ["Be kind.", PROMPT], ids=["whole", "split"])
def test_their_question_goes_from_others_matches(
    engine, stored, client, server, erase, traces, system
):
    server.reply = "It is on its way."
    shop = client(cache={"semantic": True}, prompt={"system": system})
    ask(shop, ANN, "ship 3 crates to Oslo")
    ask(shop, BOB, "How do I pay?")
    worker().start("write", flush_all).result()
    assert ask(shop, BOB, "please ship three crates to Oslo").cache == "semantic"
    assert erase(ANN) == {"traces": 1, "replies": 1, "questions": 1}
    assert b"3 crates" not in stored()
    assert "please ship three crates to Oslo" in json.dumps(traces("--user", BOB))
    assert ask(shop, BOB, "please ship three crates to Oslo").cache == "miss"
    assert ask(shop, BOB, "how do I pay").cache == "semantic"
    worker().start("write", flush_all).result()


@pytest.mark.real
def test_a_verifiers_trace_is_the_askers_alone(client, server, erase, traces, disk):
    server.reply = "NO"
    shop = client(cache={"semantic": {"verifier": "openai:verifier"}})
    for user, text in [(ANN, "ship 3 crates to Oslo"), (BOB, "please ship three crates to Oslo")]:
        ask(shop, user, text)
        worker().start("write", flush_all).result()
    assert len(traces("--evals", "--user", BOB)) == 1
    erase(ANN)
    assert b"3 crates" not in disk()
    erase(BOB)
    assert b"crates" not in disk()


def test_a_running_gateway_hashes_ids_and_forgets(engine, stored, serve, write, cli, traces, until):
    write("evals/a.eval.yaml", "model: openai:m")
    door = serve("--workers", "1")
    ways = [{"user": ANN}, {"safety_identifier": ANN}, {"metadata": {"user_id": ANN}}]
    for n, way in enumerate(ways):
        assert door.ask(f"quokka {n}", "a", {"x-session-id": BOB}, **way).status == 200
    until(lambda: len(traces("--user", ANN, "--session", BOB)) == 3)
    until(lambda: cli("cache", "stats", "--json", "-").json["entries"] == 3)
    [ids] = {(trace["user"], trace["session"]) for trace in traces()}
    assert all(id.startswith("h-") for id in ids)
    seen = stored() + door.metrics().encode() + door.printed.encode()
    plain = sha256(ANN.encode())
    assert not any(
        it in seen for it in (b"example.com", plain.digest(), plain.hexdigest().encode())
    )

    ran = cli("traces", "--user", ANN, "--erase")
    assert "Erased 3 traces, 3 cached replies and 0 cached questions in" in ran.out
    assert all(words in ran.out for words in ("other machines' caches", "promoted", "exports"))
    assert ("write-ahead log" in ran.out) == (engine == "postgres")
    assert b"quokka" not in stored()
    assert door.ask("quokka 0", "a", user=ANN)["cache"] == "miss"


def test_it_needs_a_user_and_takes_no_filter(client, cli, traces, project):
    assert "Found nothing" in cli("traces", "--user", "u-1", "--erase").out
    assert not (project / ".evalship").exists()
    ask(client(), "u-1", "?")
    for more in ([], ["--user", ""], ["--session", "s"]):
        assert "needs --user" in cli("traces", "--erase", *more).err
    for more in (
        "--since=1h",
        "--failed",
        "--evals",
        "--suite=a",
        "--search=",
        "--outcome=ok",
        "a",
    ):
        ran = cli("traces", "--user", "u-1", "--erase", more)
        assert (ran.code, "Nothing was erased" in ran.err) == (2, True)
    assert len(traces()) == 1


def test_a_cache_out_of_reach_is_never_passed_over(client, cli, write, free_port, traces):
    ask(client(), "u-1", "?")
    write("evals/a.eval.yaml", f"cache: {{url: 'redis://127.0.0.1:{free_port()}'}}")
    ran = cli("traces", "--user", "u-1", "--erase")
    assert (ran.code, "not complete" in ran.err, len(traces())) == (2, True, 1)
    write("evals/a.eval.yaml", "cache: {url: '${SHOP_REDIS}'}")
    assert "SHOP_REDIS" in cli("traces", "--user", "u-1", "--erase").out
    write("evals/a.eval.yaml", "Cache: {URL: '${TILL_REDIS}'}")
    assert "TILL_REDIS" in cli("traces", "--user", "u-1", "--erase").out


def test_a_log_that_still_holds_text_is_an_error(client, cli, disk, monkeypatch):
    monkeypatch.setattr("evalship.core.store._LOG_SECONDS", 0)
    monkeypatch.setitem(Store.__init__.__kwdefaults__, "wait", 0.1)
    ask(client(), "u-1", "quokka")
    flush_all()
    with closing(sqlite3.connect(".evalship/traces.db")) as reader:
        reader.executescript("BEGIN; SELECT * FROM traces")
        assert "not complete" in cli("traces", "--user", "u-1", "--erase").err
    assert cli("traces", "--user", "u-1", "--erase").code == 0
    assert b"quokka" not in disk()
