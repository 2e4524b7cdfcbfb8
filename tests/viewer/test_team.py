"""`evalship view --host`: production's pages, read-only, behind a key of their own."""

import shutil
from base64 import b64encode

import pytest

import evalship

KEY = "view-0123456789"
SIGNED = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture
def team(view, monkeypatch):
    monkeypatch.setenv("EVALSHIP_VIEW_KEY", KEY)
    monkeypatch.setenv("EVALSHIP_KEY_WEB", "gateway-0123456789")
    return lambda: view("--host", "127.0.0.1")


def basic(login):
    return "Basic " + b64encode(login.encode()).decode()


@pytest.mark.parametrize(
    ("variables", "arguments", "message"),
    [
        ({}, [], "Set EVALSHIP_VIEW_KEY"),
        ({"EVALSHIP_VIEW_KEY": " ", "EVALSHIP_API_KEYS": "k"}, [], "Set EVALSHIP_VIEW_KEY"),
        ({"EVALSHIP_VIEW_KEY": KEY, "EVALSHIP_API_KEYS": f"k,{KEY}"}, [], "same key"),
        ({"EVALSHIP_VIEW_KEY": KEY}, ["--any-user"], "Leave out --any-user"),
    ],
)
def test_it_needs_a_key_of_its_own(cli, monkeypatch, variables, arguments, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    ran = cli("view", "--host", "127.0.0.1", "--port", "0", *arguments)
    assert (ran.code, message in ran.err, KEY in ran.err) == (2, True, False)


def test_only_its_key_opens_it(team, traffic):
    viewer = team()
    refused = ["", "Bearer gateway-0123456789", basic("pm:gateway-0123456789"), "Basic é", KEY]
    for header in refused:
        for path in ("/", "/traces", f"/traces/{traffic[0]}", "/nowhere"):
            got = viewer.get(path, Authorization=header)
            assert (got.status, "live 1" in got.text) == (401, False)
    for header in (SIGNED["Authorization"], basic(f"pm:{KEY}")):
        got = viewer.get("/traces", Authorization=header, Host="llm.example.org")
        assert "live 1" in got.text and KEY not in got.text + str(got.headers) + viewer.printed


def test_it_changes_nothing_and_shows_nothing_of_the_project(team, traffic, cli, project):
    cli("run")
    viewer, cases = team(), (project / "evals/reviews.jsonl").read_bytes()
    form = {"suite": "evals/reviews.eval.yaml", "expect": "positive"}
    for path in (f"/traces/{traffic[0]}", "/audit", "/review"):
        assert viewer.get(path, form, Origin=viewer.url, **SIGNED).status == 405
    assert (project / "evals/reviews.jsonl").read_bytes() == cases
    pages = {
        "/": 200,
        f"/traces/{traffic[0]}": 200,
        "/traces/00": 404,
        "/audit": 404,
        "/review": 404,
    }
    for path, status in pages.items():
        got = viewer.get(path, **SIGNED)
        assert got.status == status
        assert not [it for it in ('method="post"', '"/audit"', str(project)) if it in got.text]


@pytest.mark.real
def test_a_fleet_needs_no_project_and_says_when_its_store_is_down(
    postgres, team, traffic, project, browser
):
    client = evalship.Client.from_suite("evals/reviews.eval.yaml")
    with evalship.step("support", user="u-17"):
        client.ask("live 5")
    client.flush()
    shutil.rmtree(project / "evals")
    viewer = team()

    with browser.new_context(http_credentials={"username": "pm", "password": KEY}) as context:
        page = context.new_page()
        page.goto(viewer.url)
        assert "1 of 4 requests failed" in page.inner_text("h1")
        page.click("nav >> text=Traces")
        page.click("text=u-17")
        assert page.locator("tbody tr").count() == 1
    postgres.stop()
    try:
        got = viewer.get("/traces", **SIGNED)
    finally:
        postgres.start()
    assert (got.status, "not answering" in got.text) == (503, True)
    assert viewer.get("/traces", **SIGNED).status == 200
