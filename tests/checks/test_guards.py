"""The checks that need no right answer."""

import asyncio
import json
from pathlib import Path
from unicodedata import normalize

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalship import Client, UsageError
from evalship.checks import build_check, grade, relabel, stream_guard
from evalship.core.patterns import LIMIT
from evalship.core.request import Chunk
from evalship.core.transcript import Transcript
from scripted import chat

CHUNKS = (Chunk("Refunds take five\ndays, at most.", "refunds"), Chunk("It’s free.", "faq-2"))
TOOL_CALL = [{"function": {"name": "find", "arguments": "{}"}}]


def built(*specs):
    return [build_check(spec, folder=Path()) for spec in specs]


@pytest.mark.parametrize(
    ("spec", "good", "bad", "reason"),
    [
        ("json", "```json\n[1]\n```", "Sure: [1]", "not valid JSON: invalid character (byte 0)"),
        ("json", "null", "NaN", "not valid JSON: invalid character (byte 0)"),
        ({"fields": ["a", "b.c"]}, '{"a":0,"b":{"c":1}}', '{"b":1}', 'has no field "a", "b.c"'),
        ({"fields": "a"}, '{"a": null}', '["a"]', '["a"] is not a JSON object'),
        ({"one_of": ["yes", 2]}, "YES.", "yes and no", '"yes and no" is not one of "yes", "2"'),
        ({"one_of": ["a"], "exact": True}, "a", "A", '"A" is not one of "a"'),
        ({"forbid": "I'm sorry"}, "I am", "i’m\n SORRY", 'says "I\'m sorry", which is forbidden'),
        ({"forbid": "é"}, "e", normalize("NFD", "É"), 'says "é", which is forbidden'),
        ({"forbid": "key"}, "ke y", "ｋe\u200by", 'says "key", which is forbidden'),
        ({"forbid": " ai "}, "said", "AI", 'says " ai ", which is forbidden'),
        ({"regex": r"\d{3}"}, "a123b", "12", r"does not match /\d{3}/"),
        ({"max_words": 2}, "a\nb", "a b c", "3 words, limit 2"),
        ({"max_chars": 2}, "żó", "abc", "3 characters, limit 2"),
        ({"max_chars": 1, "at": "a"}, '{"a": "x"}', '{"b": "x"}', 'has nothing at "a"'),
        (
            {"schema": {"items": {"properties": {"n": {"type": "integer"}}}}},
            '[{"n": 1}]',
            '[{"n": true}]',
            "[0].n: True is not of type 'integer'",
        ),
    ],
)
def test_a_guard_passes_the_good_and_explains_the_bad(verdict, spec, good, bad, reason):
    assert verdict(spec, good).passed
    found = verdict(spec, bad)
    assert (found.outcome, found.reason) == ("invalid_output", reason)


@pytest.mark.parametrize("spec", [{"forbid": ["x"]}, {"max_words": 5}, "quotes", "json"])
def test_a_blank_reply_fails_unless_it_calls_a_tool(verdict, server, spec):
    assert verdict(spec, " \n").reason == "the reply is blank"
    server.reply = chat(None, "tool_calls", tool_calls=[{"id": "1", **TOOL_CALL[0]}])
    assert Client("openai:m", checks=[spec]).ask("Find it").tool_calls


def test_a_tool_call_is_no_right_answer(verdict):
    assert not verdict("equals", "", expect="a", tool_calls=TOOL_CALL).passed


@pytest.mark.parametrize(
    ("output", "passes"),
    [
        ("Five days [1].", True),
        ("Free [1, 2][2] [1-2] [^1] 【2】 [Source 2]", True),
        ("Free [faq-2; refunds].", True),
        ("Free [2] [sic], see [the site](https://example.org) and `a[0]`.", True),
        ('{"answer": "Free", "sources": ["faq-2"]}', True),
        ("Five days.", False),
        ("Five days [].", False),
        ("Five days [0].", False),
        ("Five days [3].", False),
        ("Five days [1][3].", False),
        ("Five days [1, 3].", False),
        ("Five days [1 and 3] [1].", False),
        ("Five days [1-3].", False),
        ("Five days [1] [Source 3].", False),
        ("Five days [1] [faq-9].", False),
        ("Five days [1] [returns].", False),
        ("Five days [1] [3](https://example.org).", False),
        ("Use `a[1]`.", False),
        ("refunds", False),
    ],
)
def test_citations(verdict, output, passes):
    assert verdict("citations", output, context=CHUNKS).outcome == (
        "ok" if passes else "ungrounded"
    )


def test_citations_in_a_field(verdict):
    def outcome(output):
        return verdict({"citations": None, "at": "from"}, output, context=CHUNKS).outcome

    assert outcome('{"from": [1, "faq-2"]}') == outcome('{"from": "refunds"}') == "ok"
    assert outcome('{"from": []}') == outcome('{"from": [3]}') == outcome("{}") == "ungrounded"
    assert outcome('{"from": [1') == "invalid_output"


def test_unless_excuses_a_reply(verdict):
    spec = {"citations": None, "unless": "I don't know"}
    assert verdict(spec, "I don't know.", context=CHUNKS).passed
    assert not verdict(spec, "Five days.", context=CHUNKS).passed


@given(st.lists(st.integers(0, 4), min_size=1), st.sampled_from([", ", "][", "] and [", ";"]))
def test_citations_pass_exactly_when_every_number_is_a_chunk(numbers, between):
    subject = Transcript(f"So [{between.join(map(str, numbers))}].", context=CHUNKS)
    (found,) = asyncio.run(grade(built("citations"), subject, 1))
    assert found.passed is (set(numbers) <= {1, 2})


@given(
    st.text(st.sampled_from('[]【】()`"“”«>.,-^ \n12²٣a')), st.sampled_from(["citations", "quotes"])
)
def test_no_text_crashes_a_grounding_check(text, kind):
    (found,) = asyncio.run(grade(built(kind), Transcript(text, context=CHUNKS), 1))
    assert found.outcome in ("ok", "ungrounded")


@pytest.mark.parametrize(
    ("output", "passes"),
    [
        ('It says "refunds take five days."', True),
        ("It says “Refunds … at most” and «It's free».", True),
        ('A 5" or 7" screen.', True),
        ('{"answer": "It says \\"five days\\""}', True),
        ('{"answer": "It says \\"six days\\""}', False),
        ('It says "five days" and "refunds are instant".', False),
        ("It says „at most … Refunds“.", False),
        ('It says "at most. It’s free".', False),
        ("It says:\n> Refunds are instant.", False),
        ("It says 'refunds are instant'.", False),
        ("It says 'five days', and that's the users' view.", True),
    ],
)
def test_quotes(verdict, output, passes):
    assert verdict("quotes", output, context=CHUNKS).outcome == ("ok" if passes else "ungrounded")


def test_quotes_in_a_field_need_no_quotation_marks(verdict):
    spec = {"quotes": None, "at": "q"}
    assert verdict(spec, '{"q": ["five days"]}', context=CHUNKS).passed
    assert not verdict(spec, '{"q": "six days"}', context=CHUNKS).passed


def test_the_json_schema_suite_passes(tmp_path, data):
    folder = data / "formats/json-schema"
    remote = json.loads(next(folder.rglob("needs_remote.json")).read_text(encoding="utf-8"))
    skipped = {(Path(entry["file"]).name, entry["group"]) for entry in remote}
    wrong, total = [], 0

    async def run_group(group):
        # From a file, since to a suite a bare `true` is not an argument.
        (tmp_path / "s.json").write_text(json.dumps(group["schema"]))
        check = build_check({"schema": "s.json"}, folder=tmp_path)
        for test in group["tests"]:
            (found,) = await grade([check], Transcript(json.dumps(test["data"])), 1)
            if found.outcome != ("ok" if test["valid"] else "invalid_output"):
                wrong.append((group["description"], test["description"], found.reason))

    for path in sorted((folder / "draft2020-12").glob("*.json")):
        for at, group in enumerate(json.loads(path.read_text(encoding="utf-8"))):
            if path.name != "needs_remote.json" and (path.name, at) not in skipped:
                asyncio.run(run_group(group))
                total += len(group["tests"])
    assert (wrong, total) == ([], 1250)


def test_a_schema_never_fetches_a_reference(verdict, server):
    with pytest.raises(UsageError, match="Nothing is fetched"):
        verdict({"schema": {"properties": {"a": {"$ref": f"{server.url}/a.json"}}}}, '{"a": 1}')
    assert verdict({"schema": {"$dynamicRef": f"{server.url}/a.json"}}, "1").outcome == "crashed"
    assert server.calls == []


@pytest.mark.parametrize(
    "spec",
    [
        {"regex": "(a|a)+$"},
        {"max_words": 1, "extract": "(a|a)+$"},
        {"max_words": 1, "unless": "(a|a)+$"},
        {"schema": {"pattern": "(a|a)+$"}},
    ],
)
def test_a_pattern_that_backtracks_is_stopped(verdict, spec, monkeypatch):
    monkeypatch.setitem(LIMIT, "timeout", 0.01)
    found = verdict(spec, f'"{"a" * 60}!"')
    assert (found.outcome, "ran out of time" in found.reason) == ("crashed", True)


@pytest.mark.parametrize("spec", ["json", {"schema": {"items": {"$ref": "#"}}}, {"equals": [[]]}])
def test_endless_nesting_fails_the_check(verdict, spec):
    assert verdict(spec, "[" * 100_000 + "]" * 100_000).outcome == built(spec)[0].outcome


def test_production_gets_the_label_as_the_suite_spells_it():
    labels = ["Refund_Due", "card?"]
    assert relabel(built({"one_of": labels}), " refund_due.\n") == "Refund_Due"
    assert relabel(built({"one_of": labels}), "other") == "other"
    assert relabel(built({"one_of": labels, "enforce": False}), "CARD?") == "CARD?"
    assert relabel(built({"one_of": labels, "extract": ".+"}), "CARD?") == "CARD?"


def test_a_stream_waits_only_for_the_guards_that_need_it_whole():
    assert stream_guard(built({"json": None, "enforce": False}, "equals")).feed("a") == "a"
    assert stream_guard(built({"forbid": "x"}, "json")) is None
    assert stream_guard(built({"forbid": "{{ rival }}"})) is None
    guard = stream_guard(built({"forbid": "secret"}))
    assert guard.feed("It is an open sec") == "It is an o"
    assert guard.feed("tion") + guard.rest() == "pen section"


PIECES = ["to", "P", "TOP", " ", "\n ", "\u200b", "s", "ß", "e", "é", "\u0301", "x", "p sse"]


@given(st.lists(st.sampled_from(PIECES), max_size=30), st.sampled_from(["top ssé", "p s", " s"]))
def test_however_a_stream_is_cut_no_part_of_a_forbidden_phrase_shows(pieces, phrase):
    checks = built({"forbid": phrase})

    def passes(text):
        return asyncio.run(grade(checks, Transcript(text), 1))[0].passed or not text.strip()

    guard = stream_guard(checks)
    shown = "".join(map(guard.feed, pieces))
    held = guard.rest()
    assert shown + held == "".join(pieces)
    assert passes(shown)
    assert passes(shown + held) or not passes(held)


@given(st.integers(0, 40), st.integers(1, 9), st.sampled_from([" ", "\n" * 30]))
def test_a_forbidden_phrase_in_json_escapes_is_caught_and_never_streamed(before, size, space):
    checks = built({"forbid": "Łódź 🚢"})
    start = '{"a": "' + "x\\n" * before
    text = start + json.dumps(f"Łódź{space}🚢 {'y' * 99}")[1:] + "}"
    assert not asyncio.run(grade(checks, Transcript(text), 1))[0].passed
    guard = stream_guard(checks)
    shown = "".join(guard.feed(text[at : at + size]) for at in range(0, len(text), size))
    assert start.startswith(shown)
