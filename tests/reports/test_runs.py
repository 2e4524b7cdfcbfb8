"""Every report shows the run: its turns, its calls, and where it first went wrong."""

import json
import random
import re
import shutil
import subprocess
import sys
from html import unescape
from pathlib import Path
from xml.etree import ElementTree

import pytest

from agent_runs import AGENT, call, history, refunding
from evalship.core.linking import link
from evalship.core.steps import Step
from evalship.reports.html.steps import folds
from evalship.reports.marks import changed_lines
from evalship.reports.timeline import timeline
from evalship.spans import read_body
from scripted import chat

TEXT_FORMATS = ("terminal", "markdown", "junit", "github")
NASTY = "</td><script>x</script> \x1b[2J \x00 ]]> ```\n::error::x\n##[error]y @all"


@pytest.fixture
def reports(cli, project, monkeypatch):
    """Runs a command, and gives what a reader of each format would see."""
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)

    def reports(*command):
        files = ("--markdown", "r.md", "--junit", "r.xml", "--html", "r.html", "--json", "r.json")
        ran = cli(*command, *files)
        assert ran.code != 2, ran.err
        rows, page = ran.out.splitlines(), (project / "r.html").read_text()
        return {
            "terminal": "\n".join(row for row in rows if not row.startswith("::")),
            "github": "\n".join(row for row in rows if row.startswith("::")).replace("%0A", "\n"),
            "markdown": (project / "r.md").read_text(),
            "junit": "".join(ElementTree.parse(project / "r.xml").getroot().itertext()),
            "html": unescape(re.sub("<[^>]*>", "", page.partition("<main>")[2])),
            "json": (project / "r.json").read_text(),
        }

    return reports


@pytest.fixture
def agent(write, server):
    """Writes a suite for an agent that refunds 50, and whose refund of order A-9 raises."""

    def agent(*cases, **keys):
        write("evals/agent.py", AGENT)
        server.reply = refunding(50)
        suite = {"target": {"python": "agent.py:handle"}, "checks": ["tool_calls"], **keys}
        write("evals/a.eval.yaml", {**suite, "cases": cases})

    return agent


@pytest.fixture
def recorded(write):
    def recorded(*rows, checks=({"actions": None, "tools": ["refund"]},)):
        write("evals/runs.jsonl", list(rows))
        suite = {"target": {"transcript": "messages"}, "cases": "runs.jsonl", "checks": checks}
        write("evals/a.eval.yaml", suite)

    return recorded


def refund_of(amount, order="A-1"):
    return ["find_order", {"name": "refund", "arguments": {"order": order, "amount": amount}}]


def rows_of(text):
    """The sign, role and first word of each row of the runs in a report."""
    return re.findall(r"(?m)^ +([✗!]?) ?(user|assistant|tool|missing) +(\w+)", text)


def test_each_format_draws_the_run_and_marks_only_the_wrong_call(agent, reports):
    agent({"input": "Refund A-1", "expect": refund_of(5)})
    shown = reports("run")
    for format in TEXT_FORMATS:
        assert rows_of(shown[format]) == [
            ("", "user", "Refund"),
            ("", "tool", "find_order"),
            ("✗", "tool", "refund"),
            ("", "assistant", "I"),
        ], format
    for format in (*TEXT_FORMATS, "html"):
        assert re.search(r"3 model calls · 2 tool calls · [\d.]+ m?s · \$0\.0", shown[format])
        for part in ('"status": "lost"', "refunded 50", "first wrong step"):
            assert part in shown[format], format
    (case,) = json.loads(shown["json"])["suites"][0]["cases"]
    wrong = next(step for step in case["steps"] if step["id"] == case["wrong_step"])
    assert {
        name: wrong[name] for name in ("parent", "kind", "name", "input", "output", "outcome")
    } == {
        "parent": case["steps"][0]["id"],
        "kind": "tool",
        "name": "refund",
        "input": {"order": "A-1", "amount": 50},
        "output": "refunded 50",
        "outcome": "ok",
    }


@pytest.mark.parametrize("command", ["run", "gate"])
def test_a_tool_that_raised_shows_although_every_case_passed(agent, reports, cli, command):
    agent({"input": "Refund A-9", "expect": ["refund"]}, {"input": "Hello", "expect": []})
    if command == "gate":
        assert cli("baseline").code == 0
    shown = reports(command)
    assert shown["github"].startswith("::warning file=evals/a.eval.yaml")
    for format, text in shown.items():
        assert "RuntimeError: the bank is down" in text, format
    for format in TEXT_FORMATS:
        assert ("!", "tool", "refund") in rows_of(shown[format]), format
    assert 'The tool "refund" failed in 1 case, of which 1 passed' in shown["terminal"]
    assert "first wrong step" not in "".join(shown.values())


def test_pytest_shows_a_failed_run_and_a_failed_tool_in_a_suite_that_passed(agent, write):
    agent({"input": "Refund A-9", "expect": ["refund"]})
    failing = {"input": "Refund A-1", "expect": refund_of(5)}
    write("evals/b.eval.yaml", {"extends": "a.eval.yaml", "cases": [failing]})
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--evals", "evals"]
    out = subprocess.run(command, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in out
    assert {("✗", "tool", "refund"), ("!", "tool", "refund")} <= set(rows_of(out))


def test_a_comparison_and_a_gate_show_the_run_that_broke(agent, server, cli, reports):
    agent({"input": "Refund A-1", "expect": refund_of(50)})
    cli("run", "--json", "a.json")
    assert cli("baseline").code == 0
    server.reply = refunding(7)
    cli("run", "--no-cache", "--json", "b.json")
    compared, gated = reports("compare", "a.json", "b.json"), reports("gate")
    for format in ("terminal", "html"):
        assert re.findall(r"refunded (\d+)", compared[format]) == ["50", "7"]
    for text in (compared["markdown"], compared["junit"], *(gated[one] for one in TEXT_FORMATS)):
        assert [row for row in rows_of(text) if row[0]] == [("✗", "tool", "refund")]
        assert "refunded 7" in text


def test_an_input_that_is_a_conversation_is_drawn_with_its_calls(write, server, reports):
    earlier = history(("find_order", {"order": "A-1"}, "lost"), answer="It is lost.")
    case = {"input": [*earlier, {"role": "user", "content": "Refund it"}], "expect": ["refund"]}
    write("evals/a.eval.yaml", {"model": "openai:m", "cases": [case], "checks": ["tool_calls"]})
    server.reply = chat(None, "tool_calls", tool_calls=[call("cancel", order="A-1")])
    shown = reports("run")
    for format in TEXT_FORMATS:
        assert [row[1:] for row in rows_of(shown[format])] == [
            ("user", "Help"),
            ("tool", "find_order"),
            ("assistant", "It"),
            ("user", "Refund"),
            ("tool", "cancel"),
            ("missing", "refund"),
        ]
    assert 'find_order({"order": "A-1"})' in shown["html"]
    assert "assistant:" not in shown["html"]


def test_an_input_that_ends_in_a_result_is_drawn_once(write, server, reports):
    asked = history(("find_order", {"order": "A-1"}, "lost"), answer="It is lost.")[:-1]
    write("evals/a.eval.yaml", {"model": "openai:m", "cases": [{"input": asked, "expect": "no"}]})
    server.reply = "Yes"
    assert [row[1:] for row in rows_of(reports("run")["terminal"])] == [
        ("user", "Help"),
        ("tool", "find_order"),
        ("assistant", "Yes"),
    ]


def test_a_script_shows_each_turn_and_marks_the_answer_that_failed(agent, reports):
    turns = ["Hello", {"user": "Refund A-1", "expect": "sorry"}, "Thanks"]
    agent({"turns": turns}, conversation="scripted", checks=["contains"])
    shown = reports("run")
    for format in TEXT_FORMATS:
        rows = rows_of(shown[format])
        assert [word for _, role, word in rows if role == "user"] == ["Hello", "Refund", "Thanks"]
        assert [row for row in rows if row[0]] == [("✗", "assistant", "I")]
        assert "agent.py:handle(" not in shown[format]


def test_a_simulated_users_cost_is_shown_apart(agent, server, reports):
    case = {"input": "Get a refund", "expect": refund_of(5)}
    agent(case, conversation={"user": "openai:gpt-4o-mini"})
    answer, said = server.reply, iter(["Refund A-1", "[done]"])
    server.reply = lambda call: next(said) if "mini" in call.body["model"] else answer(call)
    shown = reports("run")
    for format in ("terminal", "markdown", "html"):
        assert (
            "5 calls · cost $0.00014 · simulated user's share: 2 calls, cost $0.0000"
            in shown[format]
        )
    assert "$0.00014 · simulated user: 2 calls, $0.0000" in shown["junit"]


def test_a_rejected_rag_answer_shows_with_its_sources_and_variables(project, server, reports):
    suite = shutil.copytree(Path(__file__).parents[2] / "examples/rag", project / "evals")
    text = (suite / "help.eval.yaml").read_text()
    (suite / "help.eval.yaml").write_text(text.replace("five days,", "five days, plan: gold,"))
    server.reply = "Within a week [2]."
    for format, text in reports("run").items():
        for part in ("Within a week [2].", "A refund reaches your card", "gold"):
            assert part in text, format
        assert format == "json" or "[1] (refunds)" in text


def test_of_many_sources_those_that_are_cited_stay_under_their_numbers(write, server, reports):
    chunks = [{"id": f"doc-{n}", "text": f"Fact {n}."} for n in range(1, 41)]
    case = {"input": "Why?", "expect": "No", "context": chunks}
    prompt = "{{ context }} {{ input }}"
    write("evals/a.eval.yaml", {"model": "openai:m", "prompt": prompt, "cases": [case]})
    server.reply = "Because [2, 37] and [doc-33]."
    shown = reports("run")
    for format in TEXT_FORMATS:
        kept = re.findall(r"\[(\d+)\] \(doc-\1\) Fact \1\.", shown[format])
        assert (kept, "36 more sources" in shown[format]) == (["1", "2", "33", "37"], True)
    assert "[37] (doc-37)Fact 37." in shown["html"]
    assert "Sources (20 of 40)" in shown["html"]


def test_a_long_run_keeps_the_wrong_step_and_counts_the_rest(recorded, reports):
    calls = [("search", {"page": n}, f"page {n}") for n in range(400)]
    calls[250] = ("refund", {"order": "A-1"}, "x" * 2_000_000)
    calls[249] = ("search", {"query": "y" * 1_000_000}, "z" * 1_000_000)
    recorded({"input": "Help me", "expect": [], "messages": history(*calls)})
    shown = reports("run")
    for format in TEXT_FORMATS:
        rows = rows_of(shown[format])
        hidden = sum(map(int, re.findall(r"… (\d+) more steps", shown[format])))
        assert (len(rows), len(rows) + hidden) == (12, 402)
        assert [rows[0][1], rows[-1][1]] == ["user", "assistant"]
        assert ("✗", "tool", "refund") in rows
        assert "page 251" in shown[format]
        assert len(shown[format]) < 4000
    assert "left out of this page" in shown["html"]
    assert len(shown["html"]) < 40_000


def test_what_users_tools_and_models_wrote_stays_text(recorded, reports, project):
    messages = history((NASTY, {NASTY: NASTY}, NASTY), asked=NASTY, answer=NASTY)
    messages[2]["is_error"] = True
    row = {"input": "a", "expect": [{"name": "refund", "arguments": {"to": NASTY}}], NASTY: NASTY}
    recorded({**row, "messages": messages, "context": [{"id": NASTY, "text": NASTY}]})
    shown = reports("run")
    for format in (*TEXT_FORMATS, "html"):
        assert "<script>x</script> \\x1b[2J \\x00" in shown[format]
        assert not re.search("[\x1b\x00]", shown[format])
    assert not re.search(r"(?m)^\s*::error::x|##\[", shown["terminal"] + shown["github"])
    assert re.findall("`{3,}.*", shown["markdown"]) == ["```text", "```"] * 2
    assert (project / "r.html").read_text().count("<script>") == 1


def test_real_runs_each_have_one_first_wrong_step(data, write, reports):
    writes = ["book_reservation", "cancel_reservation", "update_reservation_flights"]
    checks = [{"actions": None, "tools": writes, "failed": "^Error"}]
    cases = str(data / "agents/tau_airline.jsonl")
    write(
        "evals/a.eval.yaml",
        {"target": {"transcript": "messages"}, "cases": cases, "checks": checks},
    )
    shown = reports("run")
    suite = json.loads(shown["json"])["suites"][0]
    assert shown["junit"].count("first wrong step") == suite["total"] - suite["passed"] > 50
    assert shown["html"].count("first wrong step") == suite["total"] - suite["passed"]
    assert len(shown["markdown"].encode()) < 60_000


@pytest.mark.parametrize(
    "name",
    [
        *("genai.pb", "langfuse.pb", "openai-agents.pb", "openinference.pb", "pydantic-ai.pb"),
        *("vercel.json", "vercel-legacy.json"),
    ],
)
def test_one_run_has_the_same_rows_whichever_framework_sent_its_spans(data, name):
    spans = read_body((data / "otlp" / name).read_bytes())
    rows = timeline(link(span.step for span in spans)).rows
    assert [(row.role, row.depth) for row in rows] == [
        (role, 0) for role in ("user", "model", "tool", "assistant")
    ]
    assert (rows[2].text, rows[2].result) == ('weather({"city": "Oslo"})', "sunny")


def test_repeats_give_pass_k_in_each_summary(write, server, reports):
    keys = {"model": "openai:m", "concurrency": 1, "cases": [{"input": "a", "expect": "yes"}]}
    write("evals/a.eval.yaml", keys)
    server.script("yes", "no", "yes")
    shown = reports("run", "--repeat", 3)
    for format in ("terminal", "markdown", "html"):
        assert "pass^1 66.7%, pass^2 33.3%, pass^3 0%" in shown[format]
    assert "pass_k" not in reports("run")["json"]


@pytest.mark.parametrize("seed", range(40))
def test_any_tree_of_steps_shows_its_first_failure_and_counts_what_it_cuts(seed):
    chance, steps = random.Random(seed), []
    values = [None, "text", {"a": 1}, [1], history(("find", {}, "found"))]
    for at in range(chance.randint(2, 300)):
        kind = chance.choice(["model", "tool", "tool", "retrieval", "app"])
        step = Step(f"s{at}", 1.0 + at, kind, chance.choice(["turn", "work"]), latency=0.5)
        step.parent = f"s{chance.randrange(at + 3)}"  # It may come later, or never.
        step.input, step.output = chance.choices(values, k=2)
        step.outcome = chance.choices(["ok", "crashed", "cancelled"], [30, 1, 1])[0]
        steps.append(step)
    block = timeline(link(steps))
    crashed = {step.id for step in steps if step.kind == "tool" and step.outcome == "crashed"}
    assert crashed <= {row.step.id for row in block.rows if row.mark}
    shown = [row for _, row in block.shown(12) if not isinstance(row, str)]
    assert len(shown) <= 12
    assert sum(row.is_first_wrong for row in shown) == any(row.mark for row in block.rows)
    assert len(block.lines(12, 100)) <= 3 * 12 + 1
    assert sum(len(fold.rows) for fold in folds(block, 8)) <= 2 * 150 + 1


def test_a_diff_shows_the_changed_lines_and_an_edit_deep_in_a_long_one():
    old = "\n".join(["one", "two", "three", "four", "five", "six", "word " * 500 + "always"])
    rows = changed_lines(old, old.replace("two", "2").replace("always", "never"))
    assert rows[:6] == ["  one", "- two", "+ 2", "  three", "  …", "  six"]
    assert [(row[0], row.split()[-1]) for row in rows[6:]] == [("-", "always"), ("+", "never")]
    assert changed_lines("", "new\n" * 10_000)[-1] == "  … and 9,976 more changed lines"
