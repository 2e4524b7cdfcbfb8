"""A run's steps on a page, in Chromium."""

import pytest

import evalship
from agent_runs import AGENT, history, refunding
from evalship.core.runtime import flush_all

pytestmark = pytest.mark.real

MARKUP = "</p></noscript></details>\"'><script>alert(1)</script><img src=x onerror=alert(2)>"


def steps(within):
    """Each step in view: its role, and its tone if it has one."""
    return within.locator(".step:visible").evaluate_all(
        """rows => rows.map(row =>
            [...row.classList].filter(name => !/^(step|depth.)$/.test(name)).join(" "))"""
    )


def width_on_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    return page.evaluate("document.documentElement.scrollWidth")


@pytest.fixture
def runs(write):
    def runs(*rows):
        write("evals/runs.jsonl", list(rows))
        checks = [{"actions": None, "tools": ["refund"]}]
        suite = {"target": {"transcript": "messages"}, "cases": "runs.jsonl", "checks": checks}
        write("evals/a.eval.yaml", suite)

    return runs


def test_only_the_wrong_argument_of_the_wrong_call_is_marked(runs, report):
    def refund(order, cents):
        return {"order": order, "to": [{"card": "visa", "cents": cents}]}

    made = [("refund", refund("A-1", 5) | {"note": "x"}, "ok"), ("refund", refund("A-2", 70), "ok")]
    expect = [{"name": "refund", "arguments": refund(*one)} for one in [("A-1", 5), ("A-2", 7)]]
    runs({"input": "Help me", "expect": expect, "messages": history(*made)})
    page = report("run")
    assert [step for step in steps(page) if "missing" not in step] == [
        "user",
        "tool",
        "tool bad",
        "assistant",
    ]
    assert page.locator("mark").all_inner_texts() == ["70"]
    written = 'refund({"order": "A-2", "to": [{"card": "visa", "cents": 70}]})'
    assert page.inner_text(".tool.bad .call") == written


def test_a_field_that_no_check_reads_is_not_marked(recorded, report):
    row = {
        "input": "a",
        "expect": {"team": "billing", "why": "a charge"},
        "output": '{"team": "returns", "why": "a parcel", "extra": 1}',
    }
    recorded([row], checks=[{"equals": None, "at": "team"}])
    assert report("run").locator("mark").all_inner_texts() == ['"billing"', '"returns"']


def test_a_long_run_opens_at_its_wrong_step_and_the_rest_unfolds(runs, report):
    calls = [("search", {"page": n}, f"result {n} " + "long " * 99 + "end") for n in range(60)]
    calls[40] = ("refund", {"order": "A" * 500}, MARKUP)
    runs(
        {"input": "Help me", "expect": [], "messages": history(*calls, asked=MARKUP, answer=MARKUP)}
    )
    page = report("run")
    assert steps(page) == ["user", *["tool"] * 3, "tool bad", *["tool"] * 2, "assistant"]
    assert page.locator(".gap summary:visible").all_inner_texts() == [
        "37 more steps",
        "17 more steps",
    ]
    page.click("text=37 more steps")
    assert len(steps(page)) == 8 + 37
    page.click("summary:has-text('result 3 ')")
    assert page.inner_text(".result[open] p").endswith("long end")
    assert page.inner_text("main").count(MARKUP) == 3
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert width_on_a_phone(page) <= 360


def test_a_failed_tool_looks_the_same_in_a_case_and_in_a_trace(write, server, cli, view, page):
    source = write("evals/agent.py", AGENT).read_text()
    cases = [{"input": "Hello", "expect": []}, {"input": "Refund A-9", "expect": ["refund"]}]
    suite = {"target": {"python": "agent.py:handle"}, "cases": cases, "checks": ["tool_calls"]}
    write("evals/a.eval.yaml", suite)
    server.reply = refunding(50)
    run = cli("run", "--json", "-").suite["run_id"]
    exec(source, app := {})
    evalship.step("support")(app["handle"])("Refund A-9")
    flush_all()

    viewer = view()
    viewer.open(page, f"/runs/{run}")
    assert "passed · a tool failed" in page.locator(".case[open] > summary").inner_text()
    assert steps(page) == ["user", "model", "tool", "model", "tool warn", "assistant"]
    in_case = page.locator(".step > div").all_inner_texts()
    assert "RuntimeError: the bank is down" in in_case[4]
    page.click("label:has-text('tool_failed')")
    assert page.locator(".case:visible > summary b").all_inner_texts() == ["Refund A-9"]

    viewer.open(page, "/traces")
    with page.expect_navigation():
        page.click("tbody a")
    in_trace = page.locator(".step > div").all_inner_texts()
    assert [text.partition(" (")[0] for text in in_trace] == [t.partition(" (")[0] for t in in_case]
    assert "first wrong step" in page.inner_text(".tool.bad")
    assert width_on_a_phone(page) <= 360
