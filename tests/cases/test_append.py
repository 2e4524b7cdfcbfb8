import csv
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from evalship.core.errors import UsageError
from evalship.core.request import Chunk
from evalship.suite import load_suite
from evalship.suite.append import append_cases

SUITE = Path("a.eval.yaml")
NEW = {"input": "it broke", "expect": "bad"}
CHAT = [{"role": "user", "content": "hi"}, {"role": "user", "content": "well?"}]


def suite_with(name, content, more=""):
    Path(name).write_bytes(content.encode())
    if name != SUITE.name:
        SUITE.write_text(f"model: openai:m\ncases: {name}\n{more}")
    return load_suite(SUITE)


# fmt: off
STYLES = [
    ("c.csv", "input,expect\nfine,good\n", "it broke,bad\n", ""),
    ("c.csv", "\ufeffExpected;Notes;Question\r\ngood;é;fine", "\r\nbad;;it broke\r\n", ""),
    ("c.csv", '"input","expect"\n"fine","good"\n', '"it broke","bad"\n', ""),
    ("c.csv", "sep=;\nMy cases\n\ninput;expect\n", "it broke;bad\n", ""),
    ("c.csv", "", "input,expect\nit broke,bad\n", ""),
    ("c.tsv", "input\texpect\nfine\tgood\n", "it broke\tbad\n", ""),
    ("c.jsonl", '{"question":"fine","ideal":"good"}',
     '\n{"question": "it broke", "ideal": "bad"}\n', ""),
    ("c.jsonl", "", '{"input": "it broke", "expect": "bad"}\n', ""),
    ("c.json", '[\r\n  {\r\n    "input": "fine"\r\n  }',
     ',\r\n  {\r\n    "input": "it broke",\r\n    "expect": "bad"\r\n  }', "\r\n]\r\n"),
    ("c.json", '{"v": 1, "examples": [{"input": "é"}',
     ', {"input": "it broke", "expect": "bad"}', '], "by": "me"}'),
    ("c.json", "[", '{"input": "it broke", "expect": "bad"}', "]"),
    ("c.yaml", "# Mine\r\n- input: fine  # why\r\n",
     "- input: it broke\r\n  expect: bad\r\n", "# End\r\n"),
    ("c.yaml", "cases:\n- input: |\n    fine\n\n", "- input: it broke\n  expect: bad\n", "v: 1\n"),
    ("c.yaml", "# None yet\n", "- input: it broke\n  expect: bad\n", ""),
    ("a.eval.yaml", "model: openai:m\ncases:\n    - {input: 東京, expect: 1.10}\n",
     "    - input: it broke\n      expect: bad\n", "\n# Checks\nchecks: [equals]\n"),
    ("a.eval.yaml", "model: openai:m\ncases: [", "{input: it broke, expect: bad}", "]\n"),
    ("a.eval.yaml", "model: openai:m\nCases: [{input: a}", ", {input: it broke, expect: bad}", "]"),
]
# fmt: on


@pytest.mark.parametrize(("name", "before", "added", "after"), STYLES)
def test_a_case_is_added_once_in_the_style_of_its_file(name, before, added, after):
    suite = suite_with(name, before + after)
    first, repeat = append_cases(suite, [NEW, NEW])
    [again] = append_cases(suite, [{**NEW, "expect": "other"}])
    assert Path(name).read_bytes() == (before + added + after).encode()
    assert [first.is_new, repeat.is_new, again.is_new] == [True, False, False]
    assert first.case == again.case == list(load_suite(SUITE).cases())[-1]
    assert again.case.expect == "bad"


@pytest.mark.parametrize(("name", "before", "added", "after"), STYLES)
def test_a_case_added_with_no_expect_takes_one_later(name, before, added, after):
    suite = suite_with(name, before + after)
    append_cases(suite, [{"input": NEW["input"]}])
    [again] = append_cases(suite, [NEW])
    assert (again.is_new, again.is_filled, again.case.expect) == (False, True, "bad")
    [third] = append_cases(suite, [{**NEW, "expect": "other"}])
    assert (third.is_filled, third.case.expect) == (False, "bad")
    text = Path(name).read_bytes().decode()
    assert text.startswith(before) and text.endswith(after) and text.count("it broke") == 1


def test_filling_in_an_expect_changes_no_other_case():
    content = "input,expect\nit broke,\nso it broke,\n"
    [result] = append_cases(suite_with("c.csv", content), [NEW])
    assert [case.expect for case in load_suite(SUITE).cases()] == [result.case.expect, None]


def test_the_suites_columns_name_the_new_values():
    columns = "columns: {input: in.text, expect: category}"
    suite = suite_with("c.jsonl", '{"in": {"text": "fine"}, "category": "good"}\n', columns)
    append_cases(suite, [NEW])
    last = Path("c.jsonl").read_text().splitlines()[-1]
    assert json.loads(last) == {"in": {"text": "it broke"}, "category": "bad"}


def test_a_row_with_notes_is_the_same_case_but_other_variables_are_not():
    suite = suite_with("c.csv", "input,plan,notes\nhi,free,from May\n", "vars: {shop: Acme}")
    cases = [{"input": "hi", "vars": {"plan": plan, "shop": "Acme"}} for plan in ("free", "pro")]
    assert [it.is_new for it in append_cases(suite, cases)] == [False, True]
    assert Path("c.csv").read_text().endswith("from May\nhi,pro,\n")


def test_a_mapping_is_spread_over_the_columns_of_a_table():
    suite = suite_with("c.csv", "city,days,expect\n")
    append_cases(suite, [{"input": {"city": "Oslo", "days": 3}, "expect": {"ok": True}}])
    assert Path("c.csv").read_text().endswith('Oslo,3,"{""ok"": true}"\n')


@pytest.mark.parametrize("name", ["c.jsonl", "c.json", "c.yaml"])
def test_a_conversation_keeps_its_variables_chunks_and_tags(name):
    variables = {"target": "French", "sizes": ["1e3", 2.5, None]}
    context = (Chunk("Five days.", "faq-1"), Chunk("No id."))
    case = {"input": CHAT, "vars": variables, "context": context, "tags": ["a,b"], "id": "007"}
    [added] = append_cases(suite_with(name, ""), [case])
    got = added.case
    assert (got.id, got.input, got.expect, got.vars) == ("007", CHAT, None, variables)
    assert (got.context, got.tags) == (context, ("a,b",))


@pytest.mark.parametrize("text", ["=SUM(A1)", "+cmd", "-2+3", "@x", "\t=1", " =1", "\u2060=1"])
def test_a_formula_is_not_live_in_a_spreadsheet_and_reads_back_unchanged(text):
    [added] = append_cases(suite_with("c.csv", "input,expect\n"), [{"input": text, "expect": -5}])
    with Path("c.csv").open(encoding="utf-8", newline="") as file:
        cell, number = list(csv.reader(file))[-1]
    assert cell.lstrip()[0] not in "=+-@"
    assert (added.case.input, number) == (text, "-5")


@pytest.mark.parametrize(
    ("name", "content", "case", "cause"),
    [
        ("c.csv", "input,expect\n", {"input": CHAT}, "a cell holds only text"),
        ("c.csv", "input,expect\n", {**NEW, "context": ["a"]}, 'no column for "context"'),
        ("c.csv", "input,expect\n", {**NEW, "vars": {"plan": "a"}}, 'no column for "plan"'),
        ("c.csv", 'input,expect\n"open,good\n', NEW, "opens with a quote"),
        ("c.yaml", "- input: |\n    no line end", NEW, "would not read back"),
        ("c.yaml", "input: alone\n", NEW, "one case, not a list"),
        ("c.xlsx", "PK", NEW, "a workbook cannot be changed"),
    ],
)
def test_what_a_file_cannot_hold_is_refused_and_nothing_is_added(name, content, case, cause):
    with pytest.raises(UsageError, match=f"{name}.*{cause}"):
        append_cases(suite_with(name, content), [{"input": "fits"}, case])
    assert Path(name).read_text() == content
    assert {path.name for path in Path().iterdir()} == {name, SUITE.name}


def test_the_last_file_takes_the_case_unless_an_earlier_one_has_it():
    Path("old.csv").write_text("input,expect\nit broke,bad\n")
    Path("new.jsonl").touch()
    suite = suite_with(SUITE.name, "model: openai:m\ncases: [old.csv, new.jsonl]\n")
    results = append_cases(suite, [NEW, {"input": "late"}])
    assert [it.case.where for it in results] == ["old.csv:2", "new.jsonl:1"]


def test_writers_at_the_same_moment_lose_no_case():
    suite = suite_with("c.csv", "input\n")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: append_cases(suite, [{"input": f"n{n}"}]), range(8)))
    assert sorted(case.input for case in suite.cases()) == [f"n{n}" for n in range(8)]


TEXT = st.text(st.sampled_from("ab1.,;|\t\r\n \"'\\#:-={[\u2028\x85é🚢\0"), min_size=1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.csv", "input;expect\r\nfine;good\r\n"),
        ("c.jsonl", '{"input": "fine"}\n'),
        ("c.json", '[\n {\n  "input": "fine"\n }\n]'),
        ("c.yaml", "- input: fine\r\n"),
        ("a.eval.yaml", "cases:\n  - input: fine\nmodel: openai:m\n"),
        ("a.eval.yaml", "cases: [{input: fine}]\nmodel: openai:m\n"),
    ],
)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(input=TEXT.filter(str.strip), expect=TEXT)
@example(input='Łódź, "東京" | 🚢\nnext\u2028line', expect="1.10")
def test_any_text_is_unchanged_by_saving_and_loading(name, content, input, expect):
    append_cases(suite_with(name, content), [{"input": input, "expect": expect}])
    old, new = load_suite(SUITE).cases()
    assert (old.input, new.input, new.expect) == ("fine", input, expect)
