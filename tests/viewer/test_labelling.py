"""The labelling tool that an audit and a review share, in the viewer and in a terminal."""

import json
import re
import sys

import pexpect
import pytest

from judged import POLITE
from scripted import error

AUDIT = "/audit?suite=evals/answers.eval.yaml"
MARKUP = "</textarea><img src=x onerror=alert(1)>\x1b[2J"
CALL = {"type": "tool_use", "id": "t", "name": "track", "input": {"order": "B-9"}}
RESULT = {"type": "tool_result", "tool_use_id": "t", "is_error": True, "content": "timed out"}
CHAT = [
    {"role": "user", "content": MARKUP},
    {"role": "assistant", "content": [CALL]},
    {"role": "user", "content": [RESULT, {"type": "text", "text": "Well?"}]},
]


def key_of(got):
    return re.search(r'name="key" value="(\w+)', got.text)[1]


def press(page, key):
    page.wait_for_selector(".paused", state="detached")
    with page.expect_navigation():
        page.keyboard.press(key)


@pytest.fixture
def labels(project):
    def labels():
        lines = (project / "evals/answers.audit.jsonl").read_text().splitlines()
        return [(row["output"], row["label"]) for row in map(json.loads, lines)]

    return labels


@pytest.mark.parametrize("later", ["only", "judge_error", "outage", "going", "new outputs"])
def test_an_audit_goes_on_after_any_later_run(later, judged, cli, view, server, labels, project):
    cli("run")
    viewer = view()
    shown = viewer.post(AUDIT, key=key_of(viewer.get(AUDIT)), grade="PASS")
    if later == "only":
        first = cli("run", "--json", "-").suite["cases"][0]["id"]
        assert cli("run", "--only", first).code != 2
    elif later == "going":
        header = next((project / ".evalship/runs").glob("*/*.json"))
        run = json.loads(header.read_text())
        run["summary"] |= {"run_id": "f" * 24, "complete": False}
        header.with_stem("f" * 24).write_text(json.dumps(run | {"trust": None}))
    else:
        cases = project / "evals/answers.jsonl"
        cases.write_text(cases.read_text().replace("reply", "newer"))
        down = {"judge_error": "newer 1", "outage": "newer"}.get(later, "never")
        server.reply = lambda call: error(400) if down in call.text else "PASS"
        assert ("judge_error" in cli("run").out) == (later != "new outputs")
    assert ("2 of 5" if later == "new outputs" else "2 of 4") in viewer.get(AUDIT).text
    assert "3 of " in viewer.post(AUDIT, key=key_of(shown), grade="FAIL").text
    assert [(text[:5], grade) for text, grade in labels()] == [("reply", "PASS"), ("reply", "FAIL")]


def test_a_first_run_with_one_judge_error_can_be_audited(judged, cli, view, server):
    server.reply = lambda call: error(400) if "reply 1" in call.text else "PASS"
    cli("run")
    assert "1 of 3" in view().get(AUDIT).text


@pytest.mark.real
def test_a_double_click_gives_one_label_and_any_label_can_be_changed(
    judged, cli, view, page, labels
):
    cli("run")
    view().open(page, AUDIT)
    # Timers stand still, so the second click is a quick one however slow this machine is.
    page.clock.install(time=0)
    page.clock.pause_at(1000)
    with page.expect_navigation():
        page.click("text=Pass: yes")
    page.clock.run_for(400)
    page.click("text=Pass: yes")
    page.keyboard.press("p")
    page.clock.resume()
    press(page, "f")
    assert [grade for _, grade in labels()] == ["PASS", "FAIL"]
    (first, _), second = labels()

    view().open(page, AUDIT)
    press(page, "l")
    assert not re.search(r"Too curt|Kind\.", page.content())
    with page.expect_navigation():
        page.locator(".labels a").first.click()
    press(page, "f")
    assert labels() == [(first, "FAIL"), second]
    view().open(page, AUDIT)
    press(page, "u")
    assert (labels(), page.locator(".text").last.inner_text()) == ([(first, "FAIL")], second[0])


@pytest.fixture
def queued(cli, write, project):
    """Queues logs for a suite, and returns a function that gives its cases' right answers."""

    def queued(logs, checks):
        write("evals/a.jsonl", [{"input": "Hello", "expect": "late"}])
        keys = {"model": "openai:small", "prompt": "{{ input }}", "cases": "a.jsonl"}
        write("evals/a.eval.yaml", {**keys, "checks": checks})
        assert cli("review", "--from", write("logs.jsonl", logs)).code == 0
        cases = project / "evals/a.jsonl"
        return lambda: [json.loads(row).get("expect") for row in cases.read_text().splitlines()][1:]

    return queued


def in_terminal(arguments, *steps):
    """Waits for each text and then sends its keys. Returns the exit code and all that was shown."""
    command = ["-m", "evalship", "review", *arguments]
    terminal, shown = pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=60), ""
    for text, keys in steps:
        terminal.expect_exact(text)
        shown += terminal.before
        terminal.send(keys)
    terminal.expect(pexpect.EOF)
    return terminal.wait(), shown + terminal.before


KEYS, BACK = "[q] stop ", "go back: "


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_review_in_a_terminal_keeps_what_was_typed(queued, cli):
    expects = queued([{"input": CHAT, "output": "Write to a@example.com"}], ["equals"])
    code, shown = in_terminal([], (KEYS, "a"), ("Note: ", "ask Legal\r"), (KEYS, "\x03"))
    assert (code, "\x1b[2J" in shown, "\\x1b[2J" in shown) == (130, False, True)
    assert re.search(r'tool call.*track\(.*"B-9".*\n.*tool failed.*timed out', shown)
    refused = [(KEYS, "f"), (BACK, "Mail [email]\r"), ("Not saved: the answer holds the mask", "")]
    in_terminal([], *refused, (KEYS, "f"), (BACK, "\x7f" * 7 + "us.\r"))
    assert expects() == ["Mail us."]
    in_terminal(["--change"], ("to change", "1\r"), (KEYS, "d"))
    (item,) = cli("review", "--json", "-").json["items"]
    assert (item["verdict"], item["note"], expects()) == ("drop", "ask Legal", [])


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(
    ("allowed", "typed", "meant"),
    [
        (["late", "lost"], "2", "lost"),
        (["late", "lost"], "OS", "lost"),
        (["late", "5", "2"], "2", "2"),
    ],
)
def test_a_label_is_picked_by_its_number_or_a_part(queued, allowed, typed, meant):
    expects = queued([{"input": "Where is it?", "output": "late"}], [{"one_of": allowed}, "equals"])
    in_terminal([], (KEYS, "f"), (BACK, f"{typed}\r"))
    assert expects() == [meant]


def test_verdicts_on_free_text_score_a_judge_that_is_added_later(
    queued, cli, view, server, project
):
    rows = [("Where is my parcel?", "Sorry."), ("Can I pay by card?", "Go away.")]
    queued([{"input": asked, "output": said} for asked, said in rows], [{"max_words": 9}])
    viewer, path = view(), "/review?suite=evals/a.eval.yaml"
    keys = [item["id"] for item in cli("review", "--json", "-").json["items"]]
    viewer.post(path, key=keys[0], grade="ok")
    assert "on the 2 labels" in viewer.post(path, key=keys[1], grade="wrong").text
    suite, server.reply = project / "evals/a.eval.yaml", "PASS"
    suite.write_text(json.dumps(json.loads(suite.read_text()) | {"judges": [POLITE]}))
    assert cli("audit", "--json", "-").json["judges"][0]["agreement"] == 0.5
    viewer.post(path, key=keys[1], grade="ok")
    assert cli("audit", "--json", "-").json["judges"][0]["agreement"] == 1


@pytest.mark.real
def test_a_review_in_a_browser_needs_only_keys_and_keeps_a_refused_correction(
    queued, cli, view, page
):
    expects = queued([{"input": CHAT, "output": MARKUP}], ["equals"])
    view().open(page, "/review")
    page.keyboard.press("j")
    press(page, "Enter")
    assert page.locator(".step b").all_inner_texts() == ["user", "tool call", "tool failed", "user"]
    page.keyboard.type("a</textarea>pdq")
    page.keyboard.press("Escape")
    page.keyboard.press("f")
    page.wait_for_selector("[name=expect]:focus")
    page.keyboard.type("<img> [email]")
    press(page, "Enter")
    assert "holds the mask [email]" in page.inner_text("[role=alert]")
    typed = [page.input_value(f"[name={name}]") for name in ("expect", "note")]
    assert (typed, expects()) == (["<img> [email]", "</textarea>pdq"], [])
    assert not page.locator("img").count()
    page.fill("[name=expect]", "It is late.")
    page.keyboard.press("Escape")
    press(page, "p")
    assert ("there is a correction" in page.inner_text("[role=alert]"), expects()) == (True, [])
    page.focus("[name=expect]")
    press(page, "Enter")
    assert (page.inner_text("h1"), expects()) == ("1 of 1 request reviewed", ["It is late."])
    press(page, "u")
    assert (page.input_value("[name=expect]"), expects()) == ("It is late.", [])
    page.fill("[name=note]", "Ask Legal.")
    page.keyboard.press("Escape")
    press(page, "q")
    assert cli("review", "--json", "-").json["items"][0]["note"] == "Ask Legal."
