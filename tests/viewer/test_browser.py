"""Each page and action, in Chromium."""

import json

import pytest

import evalship
from evalship.core.runtime import flush_all
from scripted import Response

pytestmark = pytest.mark.real

MARKUP = (
    "</td></noscript></script></title></textarea>\"'><script>alert(1)</script>"
    "<img src=x onerror=alert(2)>{{ 6*9 }}[/red]\x1b[31m\0\u202e&lt;"
)
SHOWN = MARKUP.replace("\x1b", "\\x1b").replace("\0", "\\x00").replace("\u202e", "\\u202e")


def titles(page):
    return page.locator(".case:visible > summary b").all_inner_texts()


def follow(page, key):
    page.wait_for_selector(".paused", state="detached")
    with page.expect_navigation():
        page.keyboard.press(key)


def fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    return page.evaluate("document.documentElement.scrollWidth") <= 360


def is_inert(page):
    return page.locator("script").count() == 1 and not page.locator("img").count()


def test_a_gate_report_leads_with_the_verdict_and_what_broke(reviews, cli, report):
    reviews.update({1, 2})
    cli("baseline")
    reviews.symmetric_difference_update({1, 7, 9})
    page = report("gate")
    assert page.inner_text("h1") == "Level overall, but the gate fails: 2 broke, 1 fixed"
    assert page.locator(".stats dd").all_inner_texts()[::2] == ["75%", "83.3%"]
    assert titles(page)[:4] == ["review 7", "review 9", "review 1", "review 2"]
    first = page.locator(".case").first
    assert "broke · passed 5/5 → 0/" in first.inner_text()
    assert first.locator("mark").all_inner_texts() == ["positive", "negative"]
    assert page.locator(".case[open]").count() == 2
    assert page.locator(".matrix td").all_inner_texts() == ["5", "1", "2", "4"]
    page.click("code:has-text('baseline evals')")  # One click selects a command, ready to copy.
    selected = page.evaluate("getSelection().toString().trim()")
    assert selected == "evalship baseline evals/reviews.eval.yaml --update --accept"
    assert fits_a_phone(page)


def test_failures_show_words_fields_and_each_reason(judged, recorded, report):
    rows = [
        {"input": "a", "expect": "due in five days", "output": "due in ten days"},
        {
            "input": "b",
            "expect": {"to": {"city": "Łódź"}, "n": 1},
            "output": '{"to":{"city":"東京"}}',
        },
        {"input": "c", "expect": "reply 0", "output": "reply 0"},
    ]
    recorded(rows, checks=["equals"], judges=json.loads(judged.read_text())["judges"])
    words, fields, ruled = report("run").locator(".case").all()
    assert words.locator("mark").all_inner_texts() == ["five", "ten"]
    cells = ["to.city", '"Łódź"', '"東京"', "n", "1", "missing"]
    assert fields.locator("td").all_inner_texts() == cells
    assert ruled.locator(".why li").all_inner_texts() == ["judge polite  Too curt.", "equals"]


def test_filters_reach_every_case_and_live_in_the_address(recorded, report):
    rows = [
        {"input": f"R&D's q{n};", "expect": "a", "output": "ab"[n % 2], "tags": [f"t {n % 3}"]}
        for n in range(200)
    ]
    recorded(rows)
    page = report("run")
    assert page.inner_text("[role=status]") == "The first 25 of 200 cases"
    page.click(".more")
    assert len(titles(page)) == 125
    page.click(".chips label:has([value=passed])")
    page.select_option("[name=tag]", "t 0")
    page.fill("[name=q]", "r&d's Q19")
    assert titles(page) == ["R&D's q192;", "R&D's q198;"]
    page.reload()
    assert titles(page) == ["R&D's q192;", "R&D's q198;"]
    page.fill("[name=q]", "summary")
    assert page.inner_text("[role=status]") == "No case matches."


def test_the_keyboard_moves_opens_and_searches(reviews, report):
    page = report("run")
    for key in ("j", "j", "j", "k", "Enter"):
        page.keyboard.press(key)
    assert page.locator(".case[open] b").first.inner_text() == "review 1"
    page.keyboard.type("/c11")
    assert titles(page) == ["review 11"]


def test_without_scripts_every_case_is_there(recorded, cli, browser, project):
    recorded([{"input": f"q{n}", "expect": "a", "output": "a"} for n in range(40)])
    cli("run", "--html", "report.html")
    with browser.new_page(java_script_enabled=False) as page:
        page.goto((project / "report.html").as_uri())
        assert len(titles(page)) == 40


def test_it_follows_the_dark_setting_and_loads_nothing(reviews, report, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    colour = "getComputedStyle(document.body).backgroundColor"
    light = report("run").evaluate(colour)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(colour) != light
    assert requests == [page.url]


def test_markup_stays_text_in_every_report(server, write, report):
    row = {"input": MARKUP, "expect": f"{MARKUP} a", "tags": [MARKUP], "context": [MARKUP]}
    rows = [row | {"id": f"{n}<img src=x>"} for n in range(30)]
    write("evals/<img>.eval.yaml", {"model": "openai:<img>", "cases": "rows.jsonl"})
    write("evals/rows.jsonl", rows)
    server.reply = lambda call: f"{MARKUP} {'a' if call.body['model'] == 'large' else 'b'}"
    two = ["evals/<img>.eval.yaml", "--model", "openai:large", "--model", "openai:<img>"]
    for command in (["run"], ["compare", *two]):
        page = report(*command)
        page.click(".more")
        assert titles(page) == [SHOWN] * 30
        assert page.locator(".case dl > div > .text").last.text_content() == f"{SHOWN} b"
        assert is_inert(page)
        assert fits_a_phone(page)
    for command in (["route", *two], ["failures", "--evals", "--by", "model"]):
        page = report(*command)
        assert "<img>" in page.inner_text("main")
        assert is_inert(page)


def test_a_route_report_plots_each_strategy_against_its_cost(reviews, write, report, project):
    models = {
        name: {"id": f"openai:{name}", "price": {"input": price, "output": price}}
        for name, price in (("small", 1), ("large", 10))
    }
    suite = json.loads((project / "evals/reviews.eval.yaml").read_text())
    write("evals/reviews.eval.yaml", suite | {"models": models, "model": list(models)})
    page = report("route", "evals/reviews.eval.yaml")
    assert page.inner_text("h1").startswith("Routing does not pay")
    assert "the cost of 1,000 requests" in page.inner_text("figcaption")
    places = [dot.bounding_box()["x"] for dot in page.locator(".plot circle").all()]
    assert len(places) == 2
    assert places[0] < places[1]
    assert fits_a_phone(page)


def test_a_failures_report_gives_the_shares_and_what_to_do(traffic, report):
    page = report("failures")
    assert page.inner_text("h1") == "1 of 3 requests failed (33.3%), and 1 failed over"
    assert "raise max_tokens" in page.inner_text(".shares")
    assert not page.locator("a").count()


def test_from_the_history_to_a_run_to_two_side_by_side(reviews, cli, view, page):
    first = cli("run", "--json", "-").suite["run_id"]
    reviews.add(3)
    cli("run")
    reviews.add(4)
    cli("run")
    page.goto(view().printed)
    assert page.locator(".plot circle").count() == 3
    assert fits_a_phone(page)
    page.keyboard.press("j")
    follow(page, "Enter")
    assert page.inner_text("h1") == "10 of 12 cases passed: 83.3%"
    with page.expect_navigation():
        page.click("text=Compare with an earlier run")
    assert "0 fixed, 1 broke" in page.inner_text("header")
    texts = page.locator(".case").first.locator(".text").all_inner_texts()
    assert texts == ["negative", "negative", "positive"]
    page.select_option("[name=a]", first)
    with page.expect_navigation():
        page.click("button:text('Compare')")
    assert "0 fixed, 2 broke" in page.inner_text("header")
    assert f"a={first}" in page.url
    with page.expect_navigation():
        page.locator(".case footer a").first.click()
    assert "review 3" in page.inner_text("main")


def test_from_a_share_of_failures_to_a_golden_case(traffic, view, page, project):
    view().open(page, "/failures")
    assert page.locator(".plot .bad").count() >= 1
    assert fits_a_phone(page)
    for link in ("truncated", "live 3"):
        with page.expect_navigation():
            page.click(f"a:text('{link}')")
    assert page.url.endswith(traffic[2])
    first, second = (bar.bounding_box()["x"] for bar in page.locator(".timeline .fill").all())
    assert first < second
    assert fits_a_phone(page)
    for said in ("Added case", "Already there"):
        page.fill("[name=expect]", "positive")
        with page.expect_navigation():
            page.click("text=Promote")
        assert said in page.inner_text("[role=status]")
    *earlier, case = map(json.loads, (project / "evals/reviews.jsonl").read_text().splitlines())
    assert (len(earlier), case["input"], case["expect"]) == (12, "live 3", "positive")


def test_traces_can_be_searched_and_filtered(traffic, view, page):
    view().open(page, "/traces")
    assert page.locator("tbody tr").count() == 3
    page.keyboard.type("/live 2")
    follow(page, "Enter")
    assert page.locator("tbody a").all_inner_texts() == ["live 2"]
    page.dispatch_event("[name=show]", "pointerdown")
    with page.expect_navigation():
        page.select_option("[name=show]", "failed")
    assert page.inner_text("h1").startswith("No trace matches for failed requests and the search")


def test_the_audit_is_blind_and_needs_only_keys(judged, cli, view, page, project):
    def saved():
        lines = (project / "evals/answers.audit.jsonl").read_text().splitlines()
        return [(row["output"], row["label"]) for row in map(json.loads, lines)]

    def output():
        assert not any(word in page.content() for word in ("Too curt", "Kind."))
        return page.locator(".text").last.inner_text()

    cli("run")
    view().open(page, "/audit")
    page.keyboard.press("j")
    follow(page, "Enter")
    skipped = output()
    follow(page, "s")
    second = output()
    follow(page, "f")
    assert saved() == [(second, "FAIL")]
    follow(page, "u")
    assert (saved(), output()) == ([], second)
    for _ in range(3):
        follow(page, "p")
    assert skipped not in dict(saved())
    with page.expect_navigation():
        page.click("text=Grade 1 more")
    assert output() == skipped
    assert fits_a_phone(page)
    follow(page, "p")
    assert page.inner_text("h1") == "75% agreement"
    assert "False fail" in page.inner_text("main")
    assert "Too curt." in page.inner_text("main")
    assert cli("audit", "--json", "-").json["judges"][0]["labelled"] == 4


def test_markup_stays_text_in_the_viewer(judged, recorded, server, cli, view, page):
    recorded([{"input": MARKUP, "output": MARKUP}], judges=json.loads(judged.read_text())["judges"])
    server.reply = f"{MARKUP}\nFAIL"
    run = cli("run", "--json", "-").suite["run_id"]
    client = evalship.Client("openai:<img>")
    trace = client.ask(MARKUP).request_id
    client.flag(trace, note=MARKUP)
    flush_all()
    viewer = view()
    paths = [f"/runs/{run}", "/failures", '/traces?q="><img>', "/traces", f"/traces/{trace}"]
    for path in [*paths, "/audit?suite=evals/answers.eval.yaml"]:
        viewer.open(page, path)
        assert "?q=" in path or SHOWN in page.text_content("main"), path
        assert is_inert(page)
    follow(page, "p")
    assert SHOWN in page.text_content("main")
    assert is_inert(page)


def test_a_file_that_leads_to_the_printed_address_opens_it(traffic, view, page, write):
    viewer = view()
    opener = write("open.html", f'<meta http-equiv="refresh" content="0;url={viewer.printed}">')
    page.goto(opener.absolute().as_uri())
    page.click("a[href='/traces']")
    page.wait_for_selector("text=live 3")
    page.reload()
    assert page.locator("tbody tr").count() == 3


def test_another_site_cannot_read_frame_or_post(traffic, server, view, browser, project):
    viewer = view()
    target = f"{viewer.url}/traces/{traffic[2]}"
    cases = (project / "evals/reviews.jsonl").read_text()
    site = f"""<iframe src="{target}"></iframe><form method="post" action="{target}">
        <input name="suite" value="evals/reviews.eval.yaml"><button>Send</button></form>"""
    server.reply = Response([site.encode()], headers={"content-type": "text/html"})
    with browser.new_page() as page:
        viewer.open(page)
        page.goto(server.origin)
        assert "live 3" not in page.frames[1].content()
        assert page.evaluate("url => fetch(url).then(() => 'read', () => 'no')", target) == "no"
        with page.expect_navigation():
            page.click("button")
        assert "Refused" in page.content()
    assert (project / "evals/reviews.jsonl").read_text() == cases
