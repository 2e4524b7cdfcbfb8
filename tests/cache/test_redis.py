import itertools
import logging

import pytest

import evalship
from evalship.cache import redis_for
from evalship.core.settings import CacheSettings
from scripted import chat

real = pytest.mark.real

CROWD = """
    from concurrent.futures import ThreadPoolExecutor
    client.ask(f"{sys.argv[1]} warms up")
    print("ready", flush=True), input()
    list(ThreadPoolExecutor(8).map(client.ask, [f"{sys.argv[1]} {n}" for n in range(8)]))
"""


def run_replicas(python, server, limits):
    keys = f"models={{'openai:m': {{'id': 'openai:m', 'limits': {limits}}}}}"
    replicas = [python(CROWD, name, keys=keys) for name in "ab"]
    assert [replica.stdout.readline() for replica in replicas] == ["ready\n"] * 2
    server.calls.clear()
    for replica in replicas:
        print(file=replica.stdin, flush=True)
    assert [replica.wait() for replica in replicas] == [0, 0]


@real
def test_a_replica_that_exits_at_once_has_shared_its_reply(server, redis, python, project):
    assert python("client.ask('a private question')").wait() == 0
    assert evalship.Client("openai:m").ask("a private question").cached
    assert not (project / ".evalship/cache.db").exists()
    [name] = redis.client.keys()
    assert 0 < redis.client.ttl(name) <= 86400
    assert b"private question" not in name + redis.client.get(name)


@real
def test_replicas_share_a_limit_on_concurrency(server, redis, python):
    server.reply = chat("ok", delay=0.05)
    run_replicas(python, server, {"concurrency": 3})
    assert (len(server.calls), server.most_at_once <= 3) == (16, True)
    assert redis.client.keys("*leases") == []


@real
def test_replicas_share_a_limit_on_requests(server, redis, python):
    run_replicas(python, server, {"requests_per_minute": 600})
    # Each alone would take 0.7 s, and both together take 1.5 s.
    assert server.calls[-1].time - server.calls[0].time > 1.1


@real
@pytest.mark.parametrize(("stop", "start"), [("kill", "start"), ("freeze", "thaw")])
def test_requests_go_on_without_redis_and_use_it_again(server, redis, caplog, until, stop, start):
    caplog.set_level(logging.DEBUG)
    client = evalship.Client({"id": "openai:m", "limits": {"concurrency": 2}})
    client.ask("before")
    getattr(redis, stop)()
    assert [client.ask(f"during {number}").text for number in range(50)] == ["ok"] * 50
    assert caplog.text.count("going on without Redis") == 1
    assert "correct-horse" not in caplog.text
    getattr(redis, start)()
    until(lambda: redis_for(CacheSettings()).up)
    stored, numbers = len(redis.client.keys("*reply*")), itertools.count()
    until(
        lambda: client.ask(f"after {next(numbers)}") and len(redis.client.keys("*reply*")) > stored
    )


@real
def test_a_reply_flagged_during_an_outage_stays_gone(server, redis, until):
    client = evalship.Client("openai:m")
    reply = client.ask("hello")
    until(redis.client.keys)
    redis.freeze()
    client.ask("this one finds it down")
    client.flag(reply.request_id)
    redis.thaw()
    until(lambda: redis_for(CacheSettings()).up)
    assert not client.ask("hello").cached


@real
def test_a_child_forked_during_a_write_obeys_a_later_flag(server, redis, python):
    script = """
        import multiprocessing, os, redis
        forks = multiprocessing.get_context("fork")
        flagged = forks.Event()

        def ask_again():
            flagged.wait()
            print(client.ask("hello").cached, flush=True)

        client.ask("warms up"), client.flush()
        redis.from_url(os.environ["EVALSHIP_CACHE_URL"]).client_pause(400, all=False)
        reply = client.ask("hello")
        child = forks.Process(target=ask_again)
        child.start()
        client.flag(reply.request_id)
        flagged.set(), child.join()
    """
    assert python(script).communicate()[0] == "False\n"


@real
def test_a_full_redis_still_serves_hits(server, redis, until, caplog):
    client = evalship.Client("openai:m")
    client.ask("kept")
    until(redis.client.keys)
    redis.client.config_set("maxmemory", 1)
    client.ask("not kept")
    until(lambda: "maxmemory" in caplog.text)
    assert client.ask("kept").cached


@real
def test_a_suite_names_redis_and_clear_leaves_other_keys(server, redis, cli, write, monkeypatch):
    monkeypatch.delenv("EVALSHIP_CACHE_URL")
    monkeypatch.setenv("TEAM_REDIS", redis.url)
    cases = [{"input": "hi", "expect": "ok"}]
    write("a.eval.yaml", {"model": "openai:m", "cache": {"url": "${TEAM_REDIS}"}, "cases": cases})
    redis.client.set("session", "someone else's")
    assert cli("run", "a.eval.yaml").code == 0
    cleared = cli("cache", "clear", "a.eval.yaml")
    assert cleared.out.startswith("Removed 1 reply")
    assert "correct-horse" not in cleared.out
    assert redis.client.keys() == [b"session"]


@real
def test_a_wrong_password_is_reported_and_never_shown(server, redis, cli, caplog, monkeypatch):
    monkeypatch.setenv("EVALSHIP_CACHE_URL", redis.url.replace("correct-horse-battery", "s3cr"))
    assert evalship.Client("openai:m").ask("hello").text == "ok"
    stats = cli("cache", "stats")
    assert (stats.code, "password" in stats.err, "password" in caplog.text) == (2, True, True)
    assert "s3cr" not in stats.err + caplog.text


@pytest.mark.parametrize(
    "url", ["http://:s3cr@127.0.0.1", "redis://:s3cr/et@127.0.0.1", "redis://:s3cr@127.0.0.1:port"]
)
def test_a_malformed_url_is_refused_without_being_shown(cli, monkeypatch, url):
    monkeypatch.setenv("EVALSHIP_CACHE_URL", url)
    refused = cli("cache", "stats")
    assert (refused.code, "not a Redis URL" in refused.err) == (2, True)
    assert "s3cr" not in refused.err


def test_a_suite_whose_redis_is_not_set_uses_the_local_cache(server, caplog):
    client = evalship.Client("openai:m", cache={"url": "${ONLY_SET_IN_PRODUCTION}"})
    assert [client.ask("hello").cached for _ in range(2)] == [False, True]
    assert caplog.text.count("ONLY_SET_IN_PRODUCTION is not set") == 1
