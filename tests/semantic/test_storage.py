import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from redis_server import RedisServer

pytestmark = pytest.mark.real

ASKED = "ship 3 crates to Oslo"
AGAIN = "please ship three crates to Oslo"


def elsewhere(text, **environment):
    """Ask in a process that exits at once."""
    client = "evalship.Client('openai:m', cache={'semantic': True})"
    code = f"import evalship; print({client}.ask({text!r}).cache)"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def redis(program, free_port, monkeypatch):
    with RedisServer(program("redis-server"), free_port()) as redis:
        monkeypatch.setenv("EVALSHIP_CACHE_URL", redis.url)
        yield redis


def test_a_running_process_finds_what_another_stored_before_it_exited(client):
    shop = client()
    shop.ask("How do I pay?")
    shop.ask("Where is my order?")
    assert elsewhere(ASKED).stdout == "miss\n"
    assert shop.ask(AGAIN).matched == ASKED


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_it_works_after_a_fork(client, settle):
    shop = client()
    shop.ask(ASKED)
    assert shop.ask(AGAIN).cache == "semantic"
    settle()
    if not (child := os.fork()):
        try:
            os._exit(shop.ask(f"can you {ASKED}").cache != "semantic")
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_an_expired_question_leaves_the_disk_with_no_further_request(client, on_disk, until):
    client().ask("How do I pay?")  # The models are loaded before the clock starts.
    shop = client(cache={"ttl": 3})
    shop.ask(ASKED)
    until(lambda: on_disk(ASKED))
    until(lambda: not on_disk(ASKED))
    assert shop.ask(AGAIN).cache == "miss"
    assert on_disk("How do I pay?")


def test_clearing_the_cache_erases_the_questions(client, cli, on_disk, settle):
    shop = client()
    shop.ask(ASKED)
    assert shop.ask(AGAIN).cache == "semantic"
    settle()
    assert cli("cache", "clear").code == 0
    assert not on_disk("crates")
    assert shop.ask(AGAIN).cache == "miss"
    assert shop.ask(ASKED).matched == AGAIN


def test_only_the_newest_questions_are_kept(client, monkeypatch, settle, project):
    for module in ("store", "index"):
        monkeypatch.setattr(f"evalship.semantic.{module}.MAX_QUESTIONS", 2)
    shop = client()
    for number in (3, 4, 5):
        shop.ask(f"ship {number} crates to Oslo")
    settle()
    with closing(sqlite3.connect(project / ".evalship/questions.db")) as db:
        assert db.execute("SELECT count(*) FROM questions").fetchone() == (2,)
    assert shop.ask("please ship five crates to Oslo").cache == "semantic"
    assert shop.ask(AGAIN).cache == "miss"


def test_a_question_that_holds_a_key_is_not_stored(client, monkeypatch, on_disk, settle):
    monkeypatch.setenv("OPENAI_API_KEY", "my-own-fake-key")
    client().ask("Is my-own-fake-key valid?")
    settle()
    assert not on_disk("fake-key")


def test_a_damaged_file_is_one_warning_and_a_miss_until_cleared(client, cli, write, caplog, settle):
    write(".evalship/questions.db", "garbage " * 500)
    shop = client()
    assert [shop.ask(text).cache for text in (ASKED, AGAIN)] == ["miss", "miss"]
    assert caplog.text.count("going on without the semantic cache") == 1
    settle()
    assert cli("cache", "clear").code == 0
    shop.ask(ASKED)
    assert shop.ask(AGAIN).cache == "semantic"


def test_models_that_cannot_be_downloaded_fail_no_request(client, project):
    done = elsewhere(ASKED, HF_HUB_CACHE=str(project / "empty"), HF_HUB_OFFLINE="1")
    assert done.stdout == "miss\n"
    assert done.stderr.count("cannot download") == 1
    assert "Traceback" not in done.stderr


def test_replicas_share_questions_and_flags_through_redis(redis, client, project, on_disk, cli):
    shop = client()
    shop.ask("How do I pay?")
    elsewhere(ASKED, EVALSHIP_HOME=str(project / "replica"))
    reply = shop.ask(AGAIN)
    assert reply.matched == ASKED
    assert not on_disk("crates")
    assert all(0 < redis.client.ttl(name) <= 86400 for name in redis.client.scan_iter())
    shop.flag(reply.request_id)
    assert shop.ask(AGAIN).cache == "miss"


def test_clearing_empties_redis(redis, client, cli, settle):
    client().ask(ASKED)
    settle()
    assert redis.client.keys("*question*")
    cli("cache", "clear")
    assert redis.client.keys() == []


def test_requests_go_on_when_redis_is_down(redis, client, settle):
    shop = client()
    shop.ask(ASKED)
    settle()
    redis.kill()
    assert shop.ask(AGAIN).text == "answer 2"
