"""A chat's traces share their messages, and each still reads as if it had its own."""

import json
import random
import sqlite3
import subprocess
import sys
import time
from base64 import b64encode
from contextlib import closing
from pathlib import Path

import pytest

from evalship.core import secrets
from evalship.core.runtime import flush_all
from evalship.tracing.pieces import PieceSearch, join_pieces, rewrite_pieces, store_pieces
from evalship.tracing.store import open_store

pytestmark = pytest.mark.usefixtures("engine")

TEMPLATED = [
    {"role": "system", "content": "Answer as the shop would. " * 40},
    {"role": "user", "content": "Question: {{ input }} Be brief."},
]


def prose(label):
    return f'<{label}> She said "wait" in Łódź.\n'.ljust(1000, ".")


def converse(app, server, turns, name="a"):
    """Returns each request's id, and what its trace should hold."""
    history, expected = [], {}
    for turn in range(turns):
        history.append({"role": "user", "content": prose(f"{name} asks {turn}")})
        server.reply = prose(f"{name} hears {turn}")
        reply = app.ask(history)
        expected[reply.request_id] = [list(history), server.calls[-1].body["messages"], reply.text]
        history.append(reply.message)
    return expected


def texts(found):
    return {it["request_id"]: [it["input"], it["messages"], it["output"]] for it in found}


def bytes_stored():
    """All values in all tables. The file is larger, as each table takes whole pages."""
    flush_all()
    with closing(sqlite3.connect(".evalship/traces.db")) as db:
        tables = db.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall()
        rows = [row for (table,) in tables for row in db.execute(f"SELECT * FROM {table}")]
    return sum(len(value) if isinstance(value, str | bytes) else 4 for row in rows for value in row)


@pytest.mark.parametrize("keys", [{}, {"prompt": TEMPLATED}], ids=["bare", "templated"])
@pytest.mark.sqlite
def test_a_chat_stores_each_message_once_and_reads_back_whole(server, client, traces, keys):
    expected = converse(client(**keys), server, 60)

    assert texts(traces("--limit", 60)) == expected
    assert 120_000 < bytes_stored() < 160_000


@pytest.mark.parametrize("question", ["Where is parcel {}?", "Parcel {} is late. " * 9])
@pytest.mark.sqlite
def test_a_long_template_is_stored_once(server, client, traces, question):
    rules = "Answer as the shop would. " * 400
    app = client(prompt=rules + "Question: {{ input }} Be brief.")
    asked = [question.replace("{}", str(number)) for number in range(40)]
    for one in asked:
        app.ask(one)

    sent = {it["messages"][0]["content"] for it in traces("--limit", 40)}
    assert sent == {f"{rules}Question: {one} Be brief." for one in asked}
    assert bytes_stored() < 60_000


def test_a_long_chat_is_traced_as_it_was_sent_though_its_caller_changes_it(client, traces):
    history = [{"role": "user", "content": prose(turn)} for turn in range(30)]
    sent = [dict(turn) for turn in history]
    client().ask(history)
    history.pop()["content"] = history[0]["content"] = "Changed."

    [trace] = traces()
    assert trace["input"] == trace["messages"] == sent


def test_a_search_finds_any_turn_and_runs_across_a_templates_edge(server, client, traces):
    app = client(prompt=TEMPLATED)
    ids = list(converse(app, server, 6))
    converse(app, server, 3, "b")
    app.flag(ids[3], "Not POLITE")

    def found(phrase):
        return sorted(it["request_id"] for it in traces("--search", phrase))

    assert found('<A hears 2> she said "wait"') == sorted(ids[2:])
    assert found('"Question: <a asks 4>"') == [ids[4]]
    assert found("polite") == [ids[3]]
    assert found("<a asks 6>") == []


def test_a_message_lasts_as_long_as_the_last_trace_that_uses_it(
    server, client, traces, disk, wait_days
):
    app = client()
    expected = converse(app, server, 6)
    flagged = list(expected)[3]
    wait_days(2)
    app.flag(flagged)
    later = converse(app, server, 2)

    wait_days(1.1)
    kept = [it for it in traces() if it["has_text"]]
    assert texts(kept) == {flagged: expected[flagged], **later}
    assert b"<a asks 4>" not in disk() and b"<a hears 5>" not in disk()
    wait_days(30)
    assert traces() == [] and b"<a " not in disk()


def test_each_suite_masks_the_same_chat_by_its_own_rules_once(server, client, traces):
    seen = []

    def mask(text):
        seen.append(text)
        return text.replace("Łódź", "[town]")

    plain = converse(client(name="plain"), server, 3)
    converse(client(name="strict", trace={"redact": [{"python": mask}]}), server, 70)

    assert texts(traces("--suite", "plain")) == plain
    assert "Łódź" not in str(traces("--suite", "strict"))
    assert len(seen) == len(set(seen)) == 140


def test_a_flag_keeps_a_chat_whose_successes_have_no_text(server, client, traces, disk):
    app = client(trace={"text": "failures"})
    expected = converse(app, server, 4)
    flagged = list(expected)[2]
    assert b"<a " not in disk()
    app.flag(flagged)

    assert texts(traces(flagged)) == {flagged: expected[flagged]}
    assert b"<a asks 3>" not in disk()


def test_children_that_chat_at_once_share_one_store(server, traces):
    script = """
import evalship, multiprocessing
def chat(name):
    client, history = evalship.Client("openai:small", cache={"mode": "off"}), []
    for turn in range(15):
        history.append({"role": "user", "content": f"{name} {turn} " + "and so on " * 200})
        history.append(client.ask(history).message)
for name in "abc":
    multiprocessing.get_context("fork").Process(target=chat, args=[name]).start()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)

    found = [it["messages"] for it in traces("--limit", 45)]
    assert [call.text for call in server.calls if call.body["messages"] not in found] == []
    assert len(found) == 45 and bytes_stored() < 140_000


@pytest.mark.sqlite
def test_a_damaged_message_costs_only_the_text_that_uses_it(server, client, traces):
    first, second = converse(client(), server, 2)
    flush_all()
    with closing(sqlite3.connect(".evalship/traces.db")) as db, db:
        [(table,)] = db.execute("SELECT name FROM sqlite_schema WHERE name GLOB 'pieces_*'")
        db.execute(f"DELETE FROM {table} WHERE instr(piece, CAST('asks 1' AS BLOB))")

    assert {it["request_id"]: it["has_text"] for it in traces()} == {first: True, second: False}


def test_pieces_join_and_match_as_their_text_does():
    chance = random.Random(0)
    words = ['"', "\\", "role", "\0", "é", "A" * 70, "b c " * 20, "\n", "x"]
    with open_store() as db:
        for _ in range(300):
            strings = ["".join(chance.choices(words, k=chance.randrange(5))) for _ in range(6)]
            data = [strings, [{"role": one, "content": f"<{one}>"} for one in strings]]
            text = json.dumps(data, ensure_ascii=False)
            [packed] = store_pieces(db, 1, [text])
            assert join_pieces(db, 1, packed) == text
            start = chance.randrange(len(text))
            phrase = text[start : start + chance.randrange(1, 150)] + chance.choice(("", "x"))
            assert PieceSearch(phrase).contains(db, 1, packed) == (phrase.lower() in text.lower())


@pytest.mark.parametrize("messages", [[], [{"role": "user", "content": "Question: refunds"}]])
def test_a_chunk_that_has_the_inputs_words_stays_in_one_piece(messages):
    chunk = 'We give "full" refunds for thirty days, if the kettle has not been used at all.'
    text = json.dumps(["refunds", {}, messages, chunk], separators=(",", ":"))
    stored = json.dumps(chunk)[1:-1]
    with open_store() as db:
        [packed] = store_pieces(db, 1, [text])
        rewrite_pieces(db, 1, packed, lambda piece: piece.replace(stored.encode(), b"[chunk 1]"))
        assert join_pieces(db, 1, packed) == text.replace(stored, "[chunk 1]")


@pytest.mark.sqlite
def test_a_store_and_a_spool_of_format_1_open_whole(project, client, traces, wait_days):
    sample = Path(__file__).parents[1] / "formats/samples/1"
    then = json.loads((sample / "traces.json").read_bytes())["traces"]
    wait_days((then[0]["started"] - time.time()) / 86400 + 0.001)
    long = [{"role": "user", "content": prose(turn)} for turn in range(40)]
    (project / ".evalship").mkdir()
    with closing(sqlite3.connect(".evalship/traces.db")) as db, db:
        db.executescript((sample / "home/traces.sql").read_text(encoding="utf-8"))
        id, *facts, shelf, detail = db.execute("SELECT * FROM traces ORDER BY id DESC").fetchone()[
            :15
        ]
        text = json.dumps([long, {}, long, "delivery", [], None, []])
        db.execute(f"UPDATE shelf_{shelf} SET text = ? WHERE id = ?", (text, id))
    spooled = [id[:12] + "f" * 12, *facts, shelf, b64encode(detail).decode()]
    (project / ".evalship/traces.spool").write_text(json.dumps([spooled, text]))

    client().flag(id)
    wait_days(2)
    assert [it["messages"] for it in traces()] == [long, long, then[1]["messages"]]
    assert [(it["kind"], it["parent"]) for it in traces(id)[0]["steps"]] == [("model", None)]
    wait_days(2)
    assert [it["messages"] for it in traces()] == [[], long, then[1]["messages"]]


def exchange(arguments, result):
    function = {"name": "find", "arguments": json.dumps(arguments)}
    return [
        {
            "role": "assistant",
            "tool_calls": [{"id": "c1", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "c1", "content": result},
    ]


def test_an_earlier_message_is_masked_by_what_is_learnt_later(client, traces, monkeypatch):
    monkeypatch.setattr(secrets, "_known", secrets.known_secrets())
    app, password = client(), 'tr"é\\ss'
    history = [{"role": "user", "content": prose(n)} for n in range(3)]
    history += exchange({}, f"The words are moonbeam and {password} today.")

    def result_stored():
        app.ask(history)
        return traces()[0]["messages"][4]["content"]

    assert result_stored() == history[4]["content"]
    secrets.remember("moonbeam")
    assert result_stored() == f"The words are [secret] and {password} today."
    history += exchange({"password": password}, "Signed in.")
    assert result_stored() == result_stored() == "The words are [secret] and [secret] today."


def test_a_rule_that_failed_on_a_message_is_tried_again(client, traces):
    def rule(text):
        if text == "Found it." and is_down:
            raise OSError
        return text

    app = client(trace={"redact": [{"python": rule}]})
    history = [{"role": "user", "content": "hi"}, *exchange({}, "Found it.")]
    is_down = True
    app.ask(history)
    flush_all()
    is_down = False
    app.ask(history)

    assert [it["messages"][2]["content"] for it in traces()] == ["Found it.", "[withheld]"]
