import asyncio
import os
import sqlite3
from contextlib import closing

import pytest

import evalship
from evalship.cache import sqlite
from evalship.cache.sqlite import SqliteCache
from evalship.core.reply import Completion
from evalship.core.runtime import flush_all
from scripted import as_json


@pytest.fixture
def file(project):
    (project / ".evalship").mkdir()
    return project / ".evalship/cache.db"


def on_disk(file):
    flush_all()
    return b"".join(path.read_bytes() for path in file.parent.glob("cache.db*"))


def test_stats_and_clear_create_nothing(cli, project):
    assert cli("cache", "stats").out.startswith("0 replies")
    assert cli("cache", "clear").code == 0
    assert list(project.iterdir()) == []


def test_the_file_is_private_and_holds_no_request_and_no_key(server, file, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-never-stored")
    server.script("a plain answer", "your key is sk-never-stored")
    client = evalship.Client("openai:m")
    client.ask("a private question"), client.ask("what is my key?")
    stored = on_disk(file)
    assert b"a plain answer" in stored
    assert b"private question" not in stored
    assert b"sk-never-stored" not in stored
    assert file.stat().st_mode & 0o077 == 0


def test_a_key_beside_the_answer_is_masked_and_the_answer_is_kept(server, file, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-never-stored")
    choice = {"message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}
    server.reply = as_json({"choices": [choice], "billed_to": "sk-never-stored"})
    client = evalship.Client("openai:m")
    assert [client.ask("hello").cached for _ in range(2)] == [False, True]
    assert b"sk-never-stored" not in on_disk(file)


def test_a_provider_that_echoes_the_prompt_does_not_get_it_stored(server, file):
    text = {"type": "output_text", "text": "a plain answer"}
    output = [{"type": "message", "role": "assistant", "content": [text]}]
    server.reply = as_json(
        {"status": "completed", "instructions": "Be secretive", "output": output}
    )
    client = evalship.Client({"id": "openai:m", "api": "responses"})
    assert [client.ask("hello").cached for _ in range(2)] == [False, True]
    assert b"secretive" not in on_disk(file)


def test_clear_leaves_no_reply_in_the_file(server, cli, file):
    server.reply = "a private answer"
    evalship.Client("openai:m").ask("hello")
    cli("cache", "clear")
    assert b"a private answer" not in on_disk(file)


def garbage(file):
    file.write_bytes(b"not a database, " * 500)


def newer(file):
    with closing(sqlite3.connect(file)) as db:
        db.execute("PRAGMA user_version = 99")


def locked(file):
    db = sqlite3.connect(file, isolation_level=None)
    db.execute("BEGIN EXCLUSIVE")
    return db


def unwritable(file):
    file.mkdir()  # Permissions would not stop root.


@pytest.mark.parametrize("spoil", [garbage, newer, locked, unwritable])
def test_an_unusable_file_is_one_warning_and_a_miss(server, file, caplog, spoil):
    holder = spoil(file)
    client = evalship.Client("openai:m")
    assert [client.ask(text).text for text in "abca"] == ["ok"] * 4
    flush_all()
    assert len(server.calls) == 4
    assert caplog.text.count("going on without the cache") == 1
    if holder:
        holder.close()


def test_clear_replaces_a_damaged_file_but_not_a_newer_one(server, cli, file):
    garbage(file)
    assert cli("cache", "stats").code == 2
    assert cli("cache", "clear").code == 0
    newer(file)
    refused = cli("cache", "clear")
    assert (refused.code, "newer evalship" in refused.err, file.exists()) == (2, True, True)


def test_a_damaged_entry_is_a_miss(server, file):
    client = evalship.Client("openai:m")
    client.ask("hello")
    flush_all()
    with closing(sqlite3.connect(file)) as db, db:
        db.execute("UPDATE replies SET value = substr(value, 1, 20)")
    assert [client.ask("hello").cached for _ in range(2)] == [False, True]


def test_a_full_cache_forgets_its_oldest_replies(server, cli, monkeypatch):
    monkeypatch.setattr(sqlite, "MAX_BYTES", 2**20)
    server.reply = lambda call: call.text * 5000
    client = evalship.Client("openai:m")
    for number in range(100, 200):
        client.ask(str(number))
    assert 2**15 < cli("cache", "stats", "--json", "-").json["bytes"] <= 2**20
    assert client.ask("199").cached
    assert not client.ask("100").cached


def test_an_expired_reply_is_erased_with_no_further_request(server, file, until):
    server.script("a lasting answer", "a private answer" * 900)
    evalship.Client("openai:m").ask("one")
    evalship.Client("openai:m", cache={"ttl": 0.3}).ask("two")
    until(lambda: b"private answer" not in on_disk(file))
    assert b"a lasting answer" in on_disk(file)


def test_what_expired_while_no_process_ran_is_erased_by_the_next(server, file, python):
    server.script("a private answer")
    python("client.ask('one'), client.ask('two')").communicate()
    with closing(sqlite3.connect(file)) as db, db:
        db.execute("UPDATE replies SET expires = 1 WHERE rowid = 1")
    assert b"private answer" in on_disk(file)
    assert python("print(client.ask('two').cached)").communicate() == ("True\n", "")
    assert b"private answer" not in on_disk(file)


def test_a_drop_beats_a_write_that_another_process_has_queued(file):
    writer, dropper = SqliteCache(file.parent), SqliteCache(file.parent)
    writer.put(b"key", Completion({"content": "wrong"}), 100)
    asyncio.run(dropper.drop(b"key", b"a digest"))
    flush_all()
    assert asyncio.run(writer.get(b"key")).completion is None


def test_processes_share_the_file_and_one_may_be_killed(server, python, cli, until):
    server.reply = lambda call: f"answer to {call.text}"
    script = """
        for number in range(int(sys.argv[2])):
            question = f"{sys.argv[1]} {number}"
            assert client.ask(question).text == f"answer to {question}"
    """
    victim = python(script, "victim", 10**6)
    others = [python(script, name, 40) for name in "abcde"]
    until(lambda: sum(call.text.startswith("victim") for call in server.calls) > 200)
    victim.kill()
    assert [(*other.communicate(), other.returncode) for other in others] == [("", "", 0)] * 5
    client = evalship.Client("openai:m")
    questions = [f"{name} {number}" for name in "abcde" for number in range(40)]
    assert all(client.ask(question).cached for question in questions)
    assert all(client.ask(f"victim {n}").text == f"answer to victim {n}" for n in range(200))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_uses_the_cache(server, python, either_store):
    script = """
        import multiprocessing
        client.ask("parent")
        child = multiprocessing.get_context("fork").Process(target=client.ask, args=["child"])
        child.start(), child.join()
        print(client.ask("child").cached, client.ask("parent").cached)
    """
    assert python(script).communicate()[0] == "True True\n"
