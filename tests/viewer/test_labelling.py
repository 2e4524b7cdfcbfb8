"""The pages that an audit and a review share."""

import json
import re

import pytest

from scripted import error

AUDIT = "/audit?suite=evals/answers.eval.yaml"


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
