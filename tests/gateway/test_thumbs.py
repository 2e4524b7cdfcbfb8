"""A thumbs-up, and how it undoes a flag."""

import pytest

import evalship
from redis_server import RedisServer
from traced import client, fail, traces

__all__ = ["client", "fail", "traces"]
JUDGE = {"name": "true", "question": "Is it true?", "model": "openai:judge", "sample": 1}


@pytest.mark.parametrize("in_step", [False, True])
def test_the_last_word_stands(engine, client, traces, in_step):
    shop = client()
    id = (evalship.step(shop.ask) if in_step else shop.ask)("?").request_id
    for good, note in [(True, "Fine."), (False, ""), (False, "No."), (True, ""), (True, "Yes.")]:
        shop.flag(id, note, good=good)
        [trace] = traces()
        assert trace["outcome"] == ("ok" if good else "wrong_answer")
        assert (trace["flagged"], trace["note"]) == (not good, note)
    with pytest.raises(evalship.UsageError, match="True or False"):
        shop.flag(id, good="false")


def test_it_overrules_no_guard_or_judge(engine, client, server, fail, traces):
    server.reply = lambda call: "FAIL" if call.body["model"] == "judge" else "ok"
    shop, guarded = client(judges=[JUDGE], cache={}), client(checks=["json"])
    ids = [shop.ask("?").request_id, fail(guarded, "?")]
    shop.flush()
    before = [trace["outcome"] for trace in traces()]
    assert "ok" not in before
    for id in ids:
        shop.flag(id)
        shop.flag(id, good=True)
    assert [trace["outcome"] for trace in traces()] == before
    assert not shop.ask("?").cached
    assert not shop.ask("?").cached
    shop.flush()


def undo(one, other, until):
    def is_cached(door):
        return door.ask("?", "a")["cache"] == "hit"

    id = one.ask("?", "a")["request-id"]
    assert one.post("/v1/flag", {"request_id": id}).json["flagged"]
    assert [is_cached(one), is_cached(one)] == [False, False]
    assert other.post("/v1/flag", {"request_id": id, "good": "yes"}).status == 400
    assert other.post("/v1/flag", {"request_id": id, "good": True}).json["flagged"] is False
    until(lambda: is_cached(one))


def test_the_answer_is_cached_again(gateway, until):
    door = gateway(a="model: openai:m")
    undo(door, door, until)


@pytest.mark.real
def test_the_answer_is_cached_again_in_redis(gateway, until, program, free_port, monkeypatch):
    with RedisServer(program("redis-server"), free_port()) as redis:
        monkeypatch.setenv("EVALSHIP_CACHE_URL", redis.url)
        test_the_answer_is_cached_again(gateway, until)


@pytest.mark.real
def test_it_reaches_another_replicas_own_cache(postgres, serve, write, until):
    write("evals/a.eval.yaml", "model: openai:m")
    undo(*(serve("--workers", "1", env={"EVALSHIP_HOME": home}) for home in "ab"), until)
