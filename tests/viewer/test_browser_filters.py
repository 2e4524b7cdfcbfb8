"""Finding cases on a page, reading it on a phone, and choosing runs to compare, in Chromium."""

import json
import re

import pytest

pytestmark = pytest.mark.real

PHONE = {"width": 390, "height": 800}


def titles(within):
    return within.locator(".case:visible > summary b").all_inner_texts()


def chips(page):
    return dict(text.split() for text in page.locator(".chips label").all_inner_texts())


def out_of_sight(page):
    """The cells of tables that are hidden, or beyond the edge of a phone."""
    page.set_viewport_size(PHONE)
    return page.locator("td").evaluate_all(
        """cells => cells.filter(cell => cell.textContent.trim() && !cell.closest("details")
            && !(cell.checkVisibility() && cell.getBoundingClientRect().right <= innerWidth))
            .map(cell => cell.textContent)"""
    )


@pytest.fixture
def mixed(server, write):
    """Of twelve cases, a third pass, a third are wrong and a third are no label."""
    rows = [{"input": f"q{n}", "expect": "yes", "tags": ["ab"[n // 9]]} for n in range(12)]
    rows[4]["input"] = "q4 when do you open"
    checks = [{"one_of": ["yes", "no"]}, "equals"]
    write("evals/openings.eval.yaml", {"model": "openai:small", "cases": rows, "checks": checks})
    server.reply = lambda call: ["yes", "no", "maybe"][int(call.text.split()[0][1:]) % 3]


def test_one_tags_failures_are_found_and_every_count_follows_the_other_filters(mixed, report):
    page = report("run")
    page.click(".chips label:has([value=failed])")
    assert page.locator("[name=tag] option").all_inner_texts() == ["Any tag", "a (6)", "b (2)"]
    page.select_option("[name=tag]", "b")
    assert sorted(titles(page)) == ["q10", "q11"]
    counts = {"all": "3", "failed": "2", "wrong_answer": "1", "invalid_output": "1", "passed": "1"}
    assert chips(page) == counts
    page.fill("[name=q]", "maybe")
    assert chips(page) == counts | {"all": "1", "failed": "1", "wrong_answer": "0", "passed": "0"}


def test_a_search_reads_the_cases_and_not_what_the_page_writes_around_them(mixed, report):
    page = report("run")
    page.fill("[name=q]", "ＯＰＥＮ")
    assert titles(page) == ["q4 when do you open"]
    for word in ("small", "passed", "wrong_answer", "eval.yaml", "checks"):
        page.fill("[name=q]", word)
        assert titles(page) == [], word


def test_a_shared_link_opens_on_its_suite_even_if_the_order_has_changed(recorded, report, project):
    def suite(name, output):
        rows = [{"input": f"{name} {n};", "expect": "a", "output": output} for n in range(30)]
        recorded(rows, name)

    for name in ("first", "second & co", "third"):
        suite(name, "b")
    page = report("run")
    page.locator("[name=q]").nth(1).fill("17;")
    link = page.evaluate("location.href")
    suite("first", "a")
    suite("third", "a")
    recorded([{"input": "q", "expect": "a", "output": "b"}], "added")
    recorded([{"input": "q", "expect": "a", "output": "b"}], "another")
    report("run").goto("about:blank")
    page.goto(link)
    assert len(titles(page)) == 1 + 1 + 1 + 25 + 25
    assert 0 < page.locator("summary:has-text('second & co 17;')").bounding_box()["y"] < 300


def test_what_a_table_leaves_out_is_counted_and_unfolds(recorded, report):
    rows = [
        {"input": f"q{n}", "expect": f"l{n}", "output": f"l{(n + 1) % 30}", "tags": [f"t{n}"]}
        for n in range(30)
    ]
    recorded(rows, checks=[{"one_of": [row["expect"] for row in rows]}, "equals"])
    page = report("run")
    folds = page.locator("aside summary")
    assert folds.all_inner_texts() == ["18 more confusions", "18 more tags"]
    folds.last.click()
    page.click("aside a:text-is('t29')")
    page.wait_for_selector("[role=status]:text-is('1 case')")
    assert titles(page) == ["q29"]
    expect = {f"f{n}": 1 for n in range(23)}
    recorded([{"input": "q", "expect": expect, "output": json.dumps(dict.fromkeys(expect, 2))}])
    assert "… and 3 more fields" in report("run").inner_text(".case")


def test_no_figure_is_out_of_sight_on_a_phone(reviews, write, report, view, project):
    models = {
        name: {"id": f"openai:{name}", "price": {"input": price, "output": price}}
        for name, price in (("small", 1), ("large", 10))
    }
    path = "evals/reviews.eval.yaml"
    write(path, json.loads((project / path).read_text()) | {"models": models, "model": [*models]})
    page = report("route", path)
    assert out_of_sight(page) == []
    assert page.locator("td[data-head='cost of 1,000']").first.inner_text() == "$0.012"
    assert out_of_sight(report("compare", path, "--model", "small", "--model", "large")) == []
    view().open(page)
    assert out_of_sight(page) == []


def test_a_partial_run_is_marked_and_never_the_default(reviews, cli, view, page):
    reviews.add(3)
    oldest = cli("run", "--json", "-").suite["run_id"]
    only = cli("run", "--only", "c1", "--json", "-").suite["run_id"]
    viewer = view()
    viewer.open(page, "/compare")
    assert "It takes two whole runs" in page.inner_text("main")
    reviews.add(4)
    newer = cli("run", "--json", "-").suite["run_id"]
    cli("run", "--only", "c1")

    viewer.open(page)
    assert page.inner_text("h1") == "10 of 12 cases passed: 83.3%"
    assert "bad" in page.get_attribute("h1", "class")
    assert page.inner_text("table").count("partial, 1/1") == 2
    assert "100%" not in page.inner_text("table")
    viewer.open(page, f"/runs/{oldest}")
    link = page.get_attribute("text=Compare with a later run", "href")
    for path in ("/compare", link):
        viewer.open(page, path)
        assert [page.input_value(f"[name={side}]") for side in "ab"] == [oldest, newer]
        assert "0 fixed, 1 broke" in page.inner_text("header")

    viewer.open(page, f"/runs/{only}")
    assert "This run is partial: --only c1" in page.inner_text("header")
    viewer.open(page, f"/compare?b={only}")
    assert "B is partial: --only c1" in page.inner_text("header")
    assert "100%" not in page.inner_text("main")


def test_both_outputs_show_when_ids_differ_and_all_cases_open_at_once(recorded, report):
    for side in "ab":
        rows = [
            {"id": f"{side}{n}", "input": f"q{n}", "expect": "yes", "output": f"yes, says {side}"}
            for n in range(30)
        ]
        recorded(rows, side, checks=["contains"])
    page = report("compare", "evals/a.eval.yaml", "evals/b.eval.yaml")
    page.click("text=Open all")
    page.click(".more")
    for side in "ab":
        shown = page.locator(f".{side} .text:visible").all_inner_texts()
        assert shown == [f"yes, says {side}"] * 30
    page.click("text=Close all")
    assert not page.locator(".case[open]").count()


def test_a_time_is_in_the_local_zone_and_names_it(reviews, cli, view, page, monkeypatch):
    run = cli("run", "--json", "-").suite
    monkeypatch.setenv("TZ", "JST-9")
    hour = int(run["started"] // 3600 + 9) % 24
    viewer = view()
    for path in ("/", f"/runs/{run['run_id']}"):
        viewer.open(page, path)
        assert re.search(rf" {hour:02}:[\d:]+ JST", page.inner_text("main"))
