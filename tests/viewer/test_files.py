"""What a report's file holds, read without a browser."""

import re
import subprocess
import time
import tracemalloc
from contextlib import suppress
from html import unescape

from hypothesis import given
from hypothesis import strategies as st

import evalship
from evalship.core.runtime import flush_all
from evalship.reports.html import cases
from evalship.reports.html.charts import Axis
from evalship.reports.marks import MOST_CHARS, common, marked
from scripted import chat, error

WORDS = st.lists(st.sampled_from("abc"), max_size=12)


def listed(html):
    return re.findall(r'data-kinds="(\w+)', html)


def test_a_report_names_nothing_to_load_and_forbids_loading(reviews, cli):
    html = cli("run", "--html", "-").out
    assert "default-src &#39;none&#39;" in html
    assert "unsafe-" not in html
    assert re.findall(r'(?:src|href)="[^"#][^"]*"|url\(|@import', html) == ['href="data:,"']


def test_a_huge_suite_keeps_failures_first_and_every_kind_of_them(recorded, cli, monkeypatch):
    monkeypatch.setattr(cases, "MOST_CASES", 10)
    outputs = ["yes"] * 20 + ["no"] * 20 + ["maybe"]
    rows = [{"input": str(n), "expect": "yes", "output": text} for n, text in enumerate(outputs)]
    recorded(rows, checks=[{"one_of": ["yes", "no"]}, "equals"])
    html = cli("run", "--html", "-").out
    assert listed(html) == ["wrong_answer"] * 9 + ["invalid_output"]
    assert "keeps 10 of 41 cases" in html
    assert "20 of 41 cases passed" in html


def test_huge_outputs_show_where_they_differ_in_a_small_file(recorded, cli):
    same = "ha " * 200_000
    recorded([{"input": "q", "expect": f"{same}tea {same}", "output": f"{same}coffee {same}"}])
    html = cli("run", "--html", "-").out
    assert {"tea", "coffee"} <= set(re.findall("<mark>(.*?)</mark>", html))
    assert "characters left out" in html
    assert len(html) < 60_000


def test_many_long_outputs_stop_at_the_limit_of_size(recorded, cli, monkeypatch):
    monkeypatch.setattr(cases, "MOST_BYTES", 50_000)
    recorded([{"input": str(n), "expect": "a", "output": "b" * 9000} for n in range(20)])
    assert "keeps 5 of 20 cases" in cli("run", "--html", "-").out


def test_the_work_on_a_text_does_not_grow_with_it():
    left, right = "a b " * 500_000, "b a a " * 500_000
    tracemalloc.start()
    pieces = marked(left, right)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12e6
    assert all(sum(len(text) for _, text in side) < MOST_CHARS + 100 for side in pieces)


def test_a_run_that_nothing_answered_says_so(reviews, server, cli):
    server.reply = error(401, "bad key")
    ran = cli("run", "--html", "-")
    assert ran.code == 3
    assert listed(ran.out) == ["auth"] * 12
    assert "12 cases went unanswered" in ran.out
    assert "bad key" in ran.out


def test_a_run_with_nothing_to_run_says_what_to_type(reviews, cli):
    cli("run")
    assert "Nothing was run" in cli("run", "--failed", "--html", "-").out


def test_suites_that_fail_come_first(recorded, cli):
    recorded([{"input": "q", "expect": "a", "output": "a"}], "fine")
    recorded([{"input": "q", "expect": "a", "output": "b"}], "poor")
    html = cli("run", "--html", "-").out
    assert "1 of 2 suites passed" in html
    assert listed(html) == ["wrong_answer", "passed"]


def test_a_pattern_in_a_next_step_keeps_its_backticks(recorded, cli):
    recorded([{"input": f"q{n}", "expect": "a", "output": "```\na\n```"} for n in range(3)])
    advice = cli("run", "--json", "-").suite["causes"][0]["advice"]
    assert advice.count("`") == 2
    assert advice in unescape(cli("run", "--html", "-").out)


def test_result_files_can_be_compared(reviews, cli):
    cli("run", "--json", "a.json")
    reviews.add(4)
    cli("run", "--json", "b.json")
    html = cli("compare", "a.json", "b.json", "--html", "-").out
    assert listed(html) == ["broke"] + ["passed"] * 11


def test_a_gate_shows_what_the_baseline_itself_gave_up(reviews, cli, program):
    cli("baseline")
    git = [program("git"), "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "evals"], ["commit", "-m", "Baseline"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    reviews.add(4)
    cli("baseline", "--accept")
    html = cli("gate", "--base", "HEAD", "--html", "-").out
    assert "gives up 1 case" in html
    assert "<b>review 4</b><small><em>given-up</em> · passed 5/5 → 0/5" in html


def test_a_proposed_route_is_shown_ready_to_paste(server, write, cli):
    rows = [{"input": f"{'very long ' * 40 * (n % 3 == 0)}{n}", "expect": "a"} for n in range(150)]
    write("a.eval.yaml", {"model": ["openai:small", "openai:large"], "cases": rows})
    server.reply = lambda call: "ab"[call.body["model"] == "small" and "long" in call.text]
    html = cli("route", "a.eval.yaml", "--html", "-").out
    assert re.search(r'<pre class="command">model: .*\nroutes:\n  - name', html)
    assert html.count('aria-label="Score against cost"') == 2
    assert "the share of requests that go to the large model" in html


def test_failures_are_drawn_by_the_day_beside_the_period_before(server, cli, monkeypatch):
    client, now = evalship.Client("openai:m", retries=0, cache={"mode": "off"}), time.time
    for days, reply in ((10, "fine"), (5, chat("cut", "length")), (0, chat("cut", "length"))):
        monkeypatch.setattr(time, "time", lambda days=days: now() - days * 86400)
        server.reply = reply
        for _ in range(10):
            with suppress(evalship.RequestFailed):
                client.ask("hello")
    flush_all()
    html = cli("failures", "--html", "-").out
    assert "by the day" in html
    assert html.count("10 of 10, 10 truncated") == 2
    assert "0% → <b>100%</b>" in html


@given(WORDS, WORDS)
def test_the_words_left_unmarked_are_a_longest_common_subsequence(a, b):
    row = [0] * (len(b) + 1)
    for word in a:
        above, row = row, [0]
        for at, other in enumerate(b):
            row.append(above[at] + 1 if word == other else max(row[-1], above[at + 1]))
    in_a, in_b = common(a, b)
    assert [a[at] for at in sorted(in_a)] == [b[at] for at in sorted(in_b)]
    assert len(in_a) == row[-1]


@given(st.text("ab \n.東<"), st.text())
def test_marking_loses_no_character(left, right):
    assert ["".join(text for _, text in side) for side in marked(left, right)] == [left, right]


@given(st.lists(st.integers(0, 1000), min_size=1), st.sampled_from([0.01, 0.1]))
def test_an_axis_of_shares_holds_them_all_and_never_passes_100_percent(thousandths, least):
    shares = [n / 1000 for n in thousandths]
    axis = Axis(shares, least)
    assert 0 <= axis.low <= min(shares) <= max(shares) <= axis.high <= 1
    assert 2 <= len(axis.ticks) <= 6
