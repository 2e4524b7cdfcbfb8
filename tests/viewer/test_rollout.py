from base64 import b64encode
from contextlib import suppress

import pytest

import evalship
from evalship.core.runtime import flush_all

KEY = "view-0123456789abcdef"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def stopped(server, write, cli, until):
    """A canary whose replies are markup, and fail."""
    server.reply = lambda call: MARKUP if call.text.startswith("new") else "yes"
    suite = {"model": "openai:m", "prompt": "{{ input }}", "checks": [{"one_of": ["yes"]}]}
    write("evals/next.eval.yaml", {**suite, "prompt": "new {{ input }}"})
    candidate = {"suite": "next.eval.yaml", "share": 0.5}
    client = evalship.Client.from_suite(
        write("evals/a.eval.yaml", {**suite, "candidate": candidate})
    )
    for number in range(80):
        with suppress(evalship.RequestFailed):
            client.ask(f"question {number}")
    flush_all()
    until(lambda: "was stopped" in cli("failures").out)


def test_with_no_trial_it_says_how_to_start_one(view):
    viewer = view()
    assert "No candidate has been served" in viewer.get("/rollout").text
    assert viewer.get("/rollout?suite=other").status == 404


def test_a_team_sees_a_rollout_without_the_suites_files(stopped, view, project, monkeypatch):
    for path in project.glob("evals/*"):
        path.unlink()
    monkeypatch.setenv("EVALSHIP_VIEW_KEY", KEY)
    login = "Basic " + b64encode(f"any:{KEY}".encode()).decode()
    text = view("--host", "127.0.0.1").get("/rollout", Authorization=login).text
    assert "The candidate is worse, and was stopped" in text
    assert ("&lt;img src=x" in text, MARKUP in text) == (True, False)


@pytest.mark.real
def test_the_page_fits_a_phone_and_leads_to_a_mistakes_trace(stopped, view, page):
    page.set_viewport_size({"width": 360, "height": 700})
    view().open(page, "/failures")
    page.click("nav >> text=Rollout")
    assert "evalship rollout evals/a.eval.yaml --restart" in page.inner_text("header")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.click("main >> text=Trace")
    assert MARKUP in page.inner_text("main")
