"""Searching traces, and what a list or report says when its filters leave nothing."""

import random
import re
import time

import pytest

import evalship
from evalship.tracing.words import fold, outline_of, pattern_of

pytestmark = pytest.mark.usefixtures("engine")

TEXTS = [
    "Die Überweisung in die Hauptstraße",
    "ВОЗВРАТ за заказ",
    "ΟΔΟΣ İSTANBUL ﬁle",
    'a refund of 100% for "order_7" in C:\\temp (really)',
    "order of a refund",
]
FOUND = {
    "überweisung": [0],
    "ÜBERWEISUNG  HAUPTSTRASSE": [0],
    "возврат ЗАКАЗ": [1],
    "οδος istanbul FILE": [2],
    "order refund": [3, 4],
    '"a refund of"': [3],
    "100% c:\\TEMP (really) order_7": [3],
    "r_fund": [],
    "re%nd": [],
    "ubermorgen überweisung": [],
    "refund order of absent": [],
}


@pytest.mark.parametrize("padding", ["", " so long" * 1500], ids=["short", "in pieces"])
def test_words_are_found_apart_and_in_any_case_of_any_script(client, traces, padding):
    app = client()
    ids = [app.ask(text + padding).request_id for text in TEXTS]
    for search, numbers in FOUND.items():
        found = traces("--search", search)
        assert sorted(ids.index(it["request_id"]) for it in found) == numbers, search


def test_any_id_of_a_trace_finds_it_and_so_does_its_start(client, traces):
    app = client()
    lone = app.ask("alone").request_id
    with evalship.step("agent"):
        call = app.ask("first").request_id
        app.ask("zebra")
    [run] = traces(call)
    for search in (run["request_id"], call, call[:20].upper(), f" {call} zebra", "first zebra"):
        assert traces("--search", search) == [run], search
    assert [it["input"] for it in traces("--search", lone[:20])] == ["alone"]
    assert traces("--search", f"{lone} zebra") == []


@pytest.mark.sqlite
def test_what_narrows_a_search_never_loses_a_match():
    chance = random.Random(0)
    letters = [*"aAsStTfFlLiIkK.%_([ßẞüÜσΣςвВİıſﬁﬂﬃﬆ東", "i\u0307"]
    for _ in range(3000):
        text = "".join(chance.choices(letters, k=chance.randrange(1, 6)))
        word = fold(text.encode()).decode()
        assert re.search(pattern_of(word), text), text
        outline = ".*".join(map(re.escape, outline_of(word).split("%")))
        assert re.fullmatch(outline, text.encode().lower().decode()), text


def test_an_empty_report_names_its_filters_and_its_cause(server, write, cli, traces, wait_days):
    def says(*options):
        pages = [cli("traces", "--since", "7d", *options).out]
        if "--search" not in options and "--failed" not in options:
            pages += [cli("failures", *options).out, cli("failures", *options, "--html", "-").out]
        return [page.replace("&#34;", '"') for page in pages]

    assert all("There are no production traces in" in it for it in says("--suite", "refunds"))
    suite = write("refunds.eval.yaml", {"model": "openai:small"})
    id = evalship.Client.from_suite(suite).ask("hello").request_id
    with evalship.step("other", user="u-1"):
        evalship.Client("openai:large").ask("hello")
    traces()
    causes = {
        ("--suite", "refund"): ["7d for suite refund", 'Did you mean "refunds"?'],
        ("--model", "small"): ["Known: openai:large, openai:small"],
        ("--user", "u-2"): ["for one user", "No trace has this user."],
        ("--user", "u-1", "--model", "openai:small"): ["but none of them together"],
        ("--evals",): ["for evals", "Leave out --evals"],
        ("--failed",): ["for failed requests", "none of them ended that way"],
        ("--search", "bye"): ["for the search “bye”", "none has all of these words"],
        ("--search", id, "--failed"): ["The filters leave out the trace with this id"],
    }
    for options, said in causes.items():
        for page in says(*options):
            assert [it for it in said if it not in page] == [], options
            assert "gateway" not in page and "verdict good" not in page
    wait_days(10)
    assert all("outside this period, the latest at" in it for it in says("--suite", "refunds"))


def test_a_list_counts_what_it_leaves_out(client, cli, traces):
    app = client()
    for number in range(5):
        app.ask(f"question {number}")
    traces()
    assert "… and 3 older traces. --limit N" in cli("traces", "--limit", 2).out
    assert "… and older traces that match." in cli("traces", "--limit", 2, "--search", "quest").out


@pytest.fixture
def far_west(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "PST8")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.sqlite
def test_every_time_is_written_in_utc_and_can_be_pasted_back(far_west, client, cli, traces):
    id = client().ask("hello").request_id
    [trace] = traces()
    day, clock = trace["time"][:10], trace["time"][11:19]
    listed = cli("traces", "--by", "day").out
    assert "time (UTC)" in listed and f"{day} UTC" in listed and clock in listed
    assert f"{day} {clock} UTC" in cli("traces", id).out
    assert traces("--since", f"{day} {clock} UTC") == [trace]
    assert traces("--since", f"{day} {clock}") == []
    assert "since 2020-01-01 08:00 UTC" in cli("failures", "--since", "2020-01-01").out
