"""Two gateways with nothing in common but a real Redis."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from redis_server import RedisServer
from scripted import chat

pytestmark = pytest.mark.real


@pytest.fixture
def redis(program, free_port):
    with RedisServer(program("redis-server"), free_port()) as redis:
        yield redis


@pytest.fixture
def replicas(serve, redis, write):
    write("evals/a.eval.yaml", "model: {id: 'openai:m', limits: {concurrency: 2}}")
    shared = {"EVALSHIP_CACHE_URL": redis.url}
    return [
        serve("--workers", workers, env={**shared, "EVALSHIP_HOME": f"home-{workers}"})
        for workers in "12"
    ]


def test_replicas_share_the_cache_and_outlive_redis(replicas, redis, until):
    one, other = replicas
    questions = map(str, count())

    def shares():
        question = next(questions)
        assert one.ask(question, "a").text == "ok"
        return other.ask(question, "a")["cache"] == "hit"

    until(shares)
    redis.kill()
    assert [shares() for _ in range(3)] == [False] * 3
    redis.start()
    until(shares)


def test_a_flag_on_one_replica_clears_the_reply_for_all(replicas, redis, server, until):
    one, other = replicas
    id = one.ask("?", "a")["request-id"]
    until(lambda: other.ask("?", "a")["cache"] == "hit")
    server.reply = "better"
    assert one.post("/v1/flag", {"request_id": id}).status == 200
    assert other.ask("?", "a").text == "better"


def test_replicas_share_a_limit(replicas, server):
    server.reply = chat("ok", delay=0.05)
    with ThreadPoolExecutor(12) as pool:
        answers = pool.map(lambda n: replicas[n % 2].ask(str(n), "a").text, range(12))
        assert list(answers) == ["ok"] * 12
    assert server.most_at_once <= 2
