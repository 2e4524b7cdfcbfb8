"""What the page of a run, a gate and a comparison says, in Chromium."""

import json
import re
import subprocess

import pytest

from scripted import as_json, chat

pytestmark = pytest.mark.real


def words(text):
    return re.findall(r"[^\W_]+", text.lower())


def unsaid(ran, page):
    """The lines of the terminal that have a word or a figure which the page lacks."""
    said = {*words(page.text_content("main").replace("\n", " ")), *words(page.inner_text("main"))}
    # A page names the parts of a case by headings, and has every case without being asked.
    said |= {"why", "got", "vars", "suite", "model"}
    lines = [row for row in ran.out.splitlines() if not re.search("--all|… and|→ got", row)]
    return [row for row in lines if {*words(re.sub(r"\w*…", "", row))} - said]


@pytest.fixture
def both(cli, page, project):
    """Runs a command once, and gives what it printed with its page open."""

    def both(*arguments):
        ran = cli(*arguments, "--html", "report.html")
        page.goto((project / "report.html").as_uri())
        page.click("text=Open all")
        return ran

    return both


@pytest.mark.parametrize("options", [(), ("--repeat", 2), ("--limit", 4)])
def test_a_runs_page_says_all_that_the_terminal_does(reviews, both, page, options):
    reviews.update({1, 2, 3, 5, 8})
    ran = both("run", *options)
    assert "95% interval" in ran.out
    assert unsaid(ran, page) == []


def test_a_gates_page_says_all_that_the_terminal_does(reviews, cli, both, page, project, program):
    reviews.update({1})
    cli("baseline")
    git = [program("git"), "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "evals"], ["commit", "-m", "Baseline"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    assert unsaid(both("gate"), page) == []
    suite, cases = project / "evals/reviews.eval.yaml", project / "evals/reviews.jsonl"
    suite.write_text(suite.read_text().replace("{{ input }}", "Kindly {{ input }}"))
    cases.write_text(cases.read_text().replace('"c11"', '"new"').replace("review 11", "review 13"))
    reviews.symmetric_difference_update({1, 7, 9})
    for options in ((), ("--base", "HEAD")):
        ran = both("gate", *options)
        assert "Removed (1)" in ran.out
        assert unsaid(ran, page) == []


def test_a_comparisons_page_says_all_that_the_terminal_does(reviews, cli, both, page):
    reviews.update({1})
    cli("run", "--json", "a.json")
    reviews.symmetric_difference_update({1, 7, 9})
    cli("run", "--json", "b.json")
    ran = both("compare", "a.json", "b.json")
    assert "1 fixed, 2 broke" in ran.out
    assert unsaid(ran, page) == []


def test_why_a_gate_failed_is_on_a_phones_first_screen(write, cli, report):
    write("evals/app.py", "def answer(text):\n    return open('evals/reply.txt').read()")
    write("evals/reply.txt", "yes")
    cases = [{"input": f"q{n}", "expect": "yes"} for n in range(30)]
    write("evals/a.eval.yaml", {"target": {"python": "app.py:answer"}, "cases": cases})
    cli("baseline")
    write("evals/reply.txt", "no")
    page = report("gate")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator("li:has-text('does not cover the app')").bounding_box()["y"] < 400


def test_causes_lead_the_page_and_choosing_one_shows_its_cases(recorded, cli, report):
    def answers(outputs):
        rows = [{"input": f"q{n}", "expect": "yes", "output": it} for n, it in enumerate(outputs)]
        recorded(rows, checks=[{"equals": None}])

    answers(["yes"] * 9)
    cli("baseline")
    answers(["**yes**"] * 4 + [""] * 3 + ["yes"] * 2)
    for command in ("run", "gate"):
        found = cli(command, "--json", "-").suite["causes"]
        page = report(command)
        assert page.locator("header .causes .count").all_inner_texts() == ["4", "3"]
        assert page.locator(".causes a").all_inner_texts() == [one["cause"] for one in found]
        assert "**yes**" in page.locator(".causes code").first.inner_text()
        assert all(page.locator(".causes p").all_inner_texts())
        page.locator(".causes a").last.click()
        page.wait_for_selector("[role=status]:text-is('3 cases')")
        assert page.locator(".case:visible > summary b").all_inner_texts() == ["q4", "q5", "q6"]


ARGUMENTS = {"order": "A-2", "amount": 50}
CALL = {"name": "refund", "arguments": json.dumps(ARGUMENTS)}
REFUSAL = "The prompt is not allowed <here>."
OPENAI_ERROR = {
    "error": {"message": REFUSAL, "type": "invalid_request_error", "param": None, "code": None}
}
# For each API: the model, a reply that calls a tool, and the body of a 400.
VENDORS = {
    "chat": (
        {"id": "openai:m", "api": "chat"},
        chat(None, "tool_calls", tool_calls=[{"id": "c", "type": "function", "function": CALL}]),
        OPENAI_ERROR,
    ),
    "responses": (
        {"id": "openai:m", "api": "responses"},
        as_json(
            {
                "id": "resp_1",
                "object": "response",
                "status": "completed",
                "error": None,
                "output": [
                    {"id": "rs_1", "type": "reasoning", "summary": []},
                    {"id": "fc_1", "type": "function_call", "call_id": "call_1", **CALL},
                ],
                "usage": {"input_tokens": 10, "output_tokens": 2, "total_tokens": 12},
            }
        ),
        OPENAI_ERROR,
    ),
    "anthropic": (
        {"id": "anthropic:m"},
        as_json(
            {
                "id": "msg_1",
                "type": "message",
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "It is lost.", "signature": "c2ln"},
                    {"type": "tool_use", "id": "toolu_1", "name": "refund", "input": ARGUMENTS},
                ],
                "stop_reason": "tool_use",
                "usage": {"input_tokens": 10, "output_tokens": 2},
            }
        ),
        {"type": "error", "error": {"type": "invalid_request_error", "message": REFUSAL}},
    ),
    "gemini": (
        {"id": "gemini:m"},
        as_json(
            {
                "candidates": [
                    {
                        "content": {
                            "role": "model",
                            "parts": [
                                {
                                    "functionCall": {"name": "refund", "args": ARGUMENTS},
                                    "thoughtSignature": "c2ln",
                                }
                            ],
                        },
                        "finishReason": "STOP",
                    }
                ],
                "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 2},
            }
        ),
        {"error": {"code": 400, "message": REFUSAL, "status": "INVALID_ARGUMENT"}},
    ),
}


@pytest.mark.parametrize("vendor", VENDORS)
def test_each_vendors_calls_and_errors_read_alike(vendor, server, write, both, page, monkeypatch):
    for name in ("ANTHROPIC", "GEMINI"):
        monkeypatch.setenv(f"{name}_BASE_URL", server.origin)
    model, calling, refusal = VENDORS[vendor]
    server.reply = lambda call: as_json(refusal, 400) if "Rude" in str(call.body) else calling
    cases = [
        {"input": text, "expect": [{"name": "refund", "arguments": ARGUMENTS | {"amount": amount}}]}
        for text, amount in (("Too much", 5), ("Right", 50), ("Rude", 5))
    ]
    tool = {"type": "function", "function": {"name": "refund", "parameters": {"type": "object"}}}
    suite = {"models": {"m": model}, "model": "m", "params": {"tools": [tool]}}
    write("evals/a.eval.yaml", suite | {"cases": cases, "checks": ["tool_calls"]})
    ran = both("run")
    assert page.inner_text("h1") == "1 of 3 cases passed: 33.3%"
    assert page.inner_text(".tool.bad .call") == 'refund({"order": "A-2", "amount": 50})'
    assert page.locator("mark").all_inner_texts() == ["50"]
    assert REFUSAL in page.inner_text(".case:has-text('Rude') .why")
    assert "c2ln" not in page.inner_text("main")
    assert unsaid(ran, page) == []
