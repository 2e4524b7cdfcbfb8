"""The job of each page about production, at a desk and on a phone, far from UTC."""

import json
import os
import re
import sys
import time
from html import unescape

import pytest
from markupsafe import escape

import evalship
from evalship.core.runtime import flush_all
from scripted import as_json
from wires.vendors import VENDORS

# How each vendor refuses a request that it has no room for.
REFUSALS = {
    "chat": (
        429,
        {
            "error": {
                "message": "Rate limit reached",
                "type": "requests",
                "param": None,
                "code": "rate_limit_exceeded",
            }
        },
    ),
    "responses": (
        500,
        {
            "error": {
                "message": "The server had an error",
                "type": "server_error",
                "param": None,
                "code": None,
            }
        },
    ),
    "messages": (
        529,
        {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}},
    ),
    "gemini": (
        429,
        {
            "error": {
                "code": 429,
                "message": "Resource has been exhausted",
                "status": "RESOURCE_EXHAUSTED",
            }
        },
    ),
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
PHONE = {"width": 390, "height": 800}


@pytest.fixture(autouse=True)
def far_west(monkeypatch):
    """For the viewer's process. At any hour, its clock and UTC's show different times."""
    monkeypatch.setenv("TZ", "PST8")


@pytest.fixture
def vendors(server, write):
    """For each vendor, a chat whose tool fails, and a refused request. It returns their ids."""
    ids = {}
    for vendor in VENDORS.values():
        model = vendor.settings | {"base_url": server.url, "price": {"input": 3, "output": 15}}
        suite = {"model": model, "params": {"tools": TOOLS}, "retries": 0, "cases": "chats.jsonl"}
        path = write(f"evals/{vendor.wire}.eval.yaml", suite | {"checks": [{"contains": "Oslo"}]})
        client = evalship.Client.from_suite(path, checks=[])
        server.reply = vendor.reply()
        chat = [{"role": "user", "content": f"Wetter in Oslo, über {vendor.wire}?"}]
        first = client.ask(chat)
        chat += [
            {"role": "assistant", "content": first.text, "tool_calls": first.tool_calls},
            {"role": "tool", "tool_call_id": "call_1", "content": "no such city", "is_error": True},
            {"role": "assistant", "content": "I could not find it."},
            {"role": "user", "content": "Try Norway"},
        ]
        answered = client.ask(chat).request_id
        status, body = REFUSALS[vendor.wire]
        server.reply = as_json(body, status)
        with pytest.raises(evalship.RequestFailed) as failure:
            client.ask("And tomorrow?")
        ids[vendor.wire] = answered, failure.value.request_id
    write("evals/chats.jsonl", [{"input": "Oslo?"}])
    flush_all()
    return ids


def is_in_sight(locator):
    box = locator.bounding_box()
    return bool(box) and box["x"] >= 0 and box["x"] + box["width"] <= PHONE["width"]


@pytest.mark.real
def test_each_vendors_calls_and_errors_are_drawn(vendors, view, page):
    viewer = view()
    page.set_viewport_size(PHONE)
    for wire, (answered, refused) in vendors.items():
        viewer.open(page, f"/traces/{answered}")
        text = page.inner_text("main")
        assert "weather(" in text and "no such city" in text and "c2ln" not in text
        assert page.input_value("[name=suite]") == f"evals/{wire}.eval.yaml"
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        viewer.open(page, f"/traces/{refused}")
        assert REFUSALS[wire][1]["error"]["message"] in page.inner_text("header.bad")


@pytest.mark.real
def test_on_a_phone_from_the_failures_to_a_case_up_to_a_turn(vendors, view, page, project):
    page.set_viewport_size(PHONE)
    view().open(page, "/failures?by=suite")
    assert is_in_sight(page.locator("td:has-text('$')").first)
    assert (
        time.strftime("%b %d", time.gmtime()) in page.locator(".date:visible").first.text_content()
    )
    page.click("nav >> text=Traces")
    page.fill("[name=q]", "NORWAY ÜBER gemini")
    page.press("[name=q]", "Enter")
    page.wait_for_selector("text=1 trace for the search “NORWAY ÜBER gemini”")
    assert is_in_sight(page.locator("tbody tr"))
    assert is_in_sight(page.locator("tbody small:has-text('UTC · cost $')"))
    page.click("tbody a")
    page.select_option("[name=turn]", label="1. Wetter in Oslo, über gemini?")
    page.click("text=Promote")
    assert "Added case" in page.inner_text("[role=status]")
    case = json.loads((project / "evals/chats.jsonl").read_text().splitlines()[-1])
    assert "über gemini" in str(case["input"]) and "Norway" not in str(case["input"])


def test_every_page_is_in_utc(traffic, view, cli):
    viewer = view()
    clock = cli("traces", traffic[0], "--json", "-").json["traces"][0]["time"][11:19]
    listed, one = viewer.get("/traces").text, viewer.get(f"/traces/{traffic[0]}").text
    assert "Time (UTC)" in listed and clock in listed and f"{clock} UTC" in one
    assert "PST" not in listed + one + viewer.get("/failures").text


def test_a_filter_is_named_refused_or_left_out_but_never_hidden(traffic, view):
    viewer = view()
    for path in ("/failures?suite=review", "/traces?suite=review"):
        text = viewer.get(path).text
        assert "Did you mean &#34;reviews&#34;?" in text and '"review" selected' in text
        assert "evalship serve" not in text
    assert "1 of 3 requests failed" in viewer.get("/failures?q=live+1&show=flagged").text
    assert "1 trace for failed requests" in viewer.get("/traces?show=failed").text
    for query in ("show=timeot", "since=2h", "source=eval"):
        assert viewer.get(f"/traces?{query}").status == 400


def test_a_team_is_told_the_cause_but_not_where_the_store_is(server, view, project, monkeypatch):
    monkeypatch.setenv("EVALSHIP_VIEW_KEY", key := "view-0123456789")
    viewer = view("--host", "127.0.0.1")

    def text(path):
        return viewer.get(path, Authorization=f"Bearer {key}").text

    assert "no production traces yet" in text("/") and str(project) not in text("/")
    id = evalship.Client("openai:m").ask("Straße").request_id
    flush_all()
    assert "No trace has this user" in text("/?user=u-1")
    assert all(f'href="/traces/{id}"' in text(f"/traces?q={it}") for it in ("STRASSE", id[:10]))


def test_a_filter_never_makes_a_verdict_green(traffic, write, view, cli):
    evalship.Client.from_suite(write("calm.eval.yaml", {"model": "openai:m"})).ask("live 1")
    flush_all()
    pages = [view().get("/failures?suite=calm").text]
    for options in (["--suite", "calm"], ["--outcome", "timeout"]):
        pages.append(cli("failures", *options, "--html", "-").out)
    for text, named in zip(
        pages, ("for suite calm", "for suite calm", "with timeout"), strict=True
    ):
        assert named in text and "verdict good" not in text


def test_causes_lead_the_failures_page(server, reviews, view, cli):
    client = evalship.Client.from_suite("evals/reviews.eval.yaml", retries=0)
    server.reply = "<b>positive</b>"
    for number in range(3):
        with pytest.raises(evalship.RequestFailed) as failure:
            client.ask(f"live {number}")
    flush_all()
    [cause] = cli("failures", "--json", "-").json["causes"]
    for text in (view().get("/failures").text, cli("failures", "--html", "-").out):
        lead = text[text.index("Causes of 3 failures") : text.index("By outcome")]
        assert escape(cause["cause"]) in lead and failure.value.request_id in lead
        assert "<b>positive" not in text


@pytest.mark.parametrize("names", [("a/main", "b/main"), ("support.en", "support.fr")])
def test_the_suite_that_served_is_chosen_or_else_none(server, write, view, names):
    def suite(name, prompt):
        keys = {"model": "openai:m", "prompt": prompt + " {{ input }}", "cases": [{"input": "a"}]}
        return write(f"evals/{name}.eval.yaml", keys)

    suite(names[0], "Hello")
    id = evalship.Client.from_suite(suite(names[1], "Salut")).ask("hi").request_id
    flush_all()
    viewer = view()
    assert f'selected value="evals/{names[1]}.eval.yaml"' in viewer.get(f"/traces/{id}").text
    for prompts in (("Salut", "Salut"), ("Hello", "Edited since")):
        for name, prompt in zip(names, prompts, strict=True):
            suite(name, prompt)
        text = viewer.get(f"/traces/{id}").text
        assert "<option selected" not in text and '<option value="">Choose a suite' in text
    refused = viewer.post(f"/traces/{id}", suite="", expect="x")
    assert refused.status == 400 and "Choose the suite that gets" in refused.text


def test_an_answer_that_was_not_taken_gets_no_green_tick(traffic, view):
    viewer, form = view(), {"suite": "evals/reviews.eval.yaml"}
    path = f"/traces/{traffic[0]}"
    assert '<h2 class="good' in viewer.post(path, expect="positive", **form).text
    assert '<h2 class="good' not in viewer.post(path, expect="negative", **form).text
    assert '<h2 class="good' not in viewer.post(f"/traces/{traffic[1]}", expect="", **form).text


@pytest.fixture
def lower(write, monkeypatch):
    """Lowers a limit in the viewer's process, so that a few traces pass it."""

    def lower(limit, value):
        code = f"import evalship.viewer.traces as page; page.{limit} = {value}"
        write("lowered/sitecustomize.py", code)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(["lowered", *sys.path]))

    return lower


def test_failures_open_on_a_shorter_period_when_a_week_holds_too_many(
    engine, server, view, lower, monkeypatch
):
    lower("_QUICK_TRACES", 3)
    viewer, client, clock = view(), evalship.Client("openai:m", cache={"mode": "off"}), time.time

    def period_after(requests, hours_ago, query=""):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: clock() - hours_ago * 3600)
            for _ in range(requests):
                client.ask("Hello")
            flush_all()
        return re.search("Requests in the last ([^·]+) ·", viewer.get(f"/failures{query}").text)[1]

    assert period_after(3, 48) == "7 days"
    assert period_after(1, 48) == "7 days"  # The last day has none.
    assert period_after(3, 5) == "24 hours"
    assert period_after(1, 0) == "hour"
    assert period_after(0, 0, "?since=7d") == "7 days"


def test_a_slow_search_pauses_and_its_link_goes_on_from_there(engine, server, view, lower):
    lower("_SEARCH_SECONDS", 0)
    client = evalship.Client("openai:m")
    ids = [
        client.ask(f"{n} {'zebra' if n in (0, 249) else 'horse'}").request_id for n in range(250)
    ]
    flush_all()
    viewer = view()

    def follow(text):
        assert "The search has gone back to" in text
        return viewer.get(unescape(re.search('href="([^"]+)">Older traces', text)[1])).text

    first = viewer.get("/traces?q=zebra").text
    rest = follow(first)
    assert [[id for id in ids if f'/traces/{id}"' in it] for it in (first, rest)] == [
        ids[-1:],
        ids[:1],
    ]
    assert "Older traces" not in rest
    first = viewer.get("/traces?q=%220+zebra%22").text
    assert "No trace matches so far" in first and "Older traces have not been searched" in first
    assert f'/traces/{ids[0]}"' in viewer.get(f"/traces?q={ids[0]}").text
