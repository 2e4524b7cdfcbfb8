"""Files as Windows, spreadsheets, other tools and people write them."""

import csv
import io
import json
import re
import zipfile
from contextlib import suppress
from datetime import date, datetime, time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from evalship.cases import read_cases, workbook
from evalship.core import files
from evalship.core.errors import UsageError

CLEAN = 'input,expect\n"Café, late",bad\nfine,good\n'
LATE, FINE = '{"input": "Café, late", "expect": "bad"}', '{"input": "fine", "expect": "good"}'
SAME = {
    "bom.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "double-spaced.csv": CLEAN.replace("\n", "\r\r\n"),
    "UPPER.CSV": CLEAN.rstrip(),
    "semicolons.csv": "input;expect\nCafé, late;bad\nfine;good\n",
    "tabs.csv": "input\texpect\nCafé, late\tbad\nfine\tgood\n",
    "pipes.txt": "input|expect\nCafé, late|bad\nfine|good\n",
    "markdown.txt": "|input|expect|\n|---|:-:|\n|Café, late|bad|\n|fine|good|\n",
    "hint.csv": "sep=~\ninput~expect\nCafé, late~bad\nfine~good\n",
    "title.csv": "Reviews, by hand;\nExported;1 May\n;\ninput;expect\nCafé, late;bad\nfine;good\n",
    "blank-rows.csv": '\n\ninput,expect\n,\n"Café, late",bad\n  \nfine,good\n,\n\n',
    "headers.csv": 'Expected Output ,USER INPUT\nbad,"Café, late"\ngood,fine\n',
    "spaced.csv": 'input, expect\n"Café, late", bad\nfine, good\n',
    "lined-up.csv": "input      ; expect\nCafé, late ; bad\nfine       ; good\n",
    "padded.csv": 'input,expect,,\n"Café, late",bad,,\nfine,good,,\n',
    "trailing.csv": 'input,expect\n"Café, late",bad,\nfine,good,\n',
    "short.csv": 'input,expect,notes\n"Café, late",bad\nfine,good\n',
    "pandas.csv": ',input,expect\n0,"Café, late",bad\n1,fine,good\n',
    "joined.csv": 'input,expect\n"Café, late",bad\ninput,expect\nfine,good\n',
    "fenced.csv": f"```csv\n{CLEAN}```\n",
    "a.tsv": "question\tideal\nCafé, late\tbad\nfine\tgood\n",
    "a.jsonl": f"\ufeff{LATE}\r\n\r\n// note\r\n\ufeff{FINE}",
    "array.jsonl": f"[\n{LATE},\n{FINE}\n]",
    "a.json": f"```json\n[{LATE},\n{FINE},\n]\n```",
    "lines.json": f"{LATE}\n{FINE}\n",
    "wrapped.json": f'{{"name": "x", "examples": [{LATE}, {FINE}]}}',
    "a.yaml": "- Input: Café, late\n  Expected: bad\n-\n- {input: fine, expect: good, n: ''}\n",
    "wrapped.yml": f"name: x\ncases: [{LATE}, {FINE}]",
}


def essence(cases):
    return [(case.id, case.input, case.expect) for case in cases]


@pytest.mark.parametrize("name", SAME)
def test_the_same_cases_have_the_same_ids_however_they_were_saved(load, name):
    assert essence(load(name, SAME[name])) == essence(load("clean.csv", CLEAN))


@pytest.mark.parametrize(
    ("name", "content", "where", "cause"),
    [
        ("a.csv", "input,expect\na,b\nHello, world,good\n", ":3", "3 cells"),
        ("a.csv", "input,expect,tags\nHello, world,good,\n", ":2", "4 cells"),
        ("a.csv", "input,expect\na,1\nHow much?,3,5\n", ":3", "text or number"),
        ("a.csv", "input,expect,\nHello, world,good\n", ":2", "has no name"),
        ("a.csv", 'input,expect\n"a\nb",c\n"open,good\nnext,bad\n', ":4", "opens with a quote"),
        ("a.csv", 'input,expect\n"open,good\n"next",bad\n', ":2", "opens with a quote"),
        ("a.csv", "input,expect,Expect\na,b,c\n", ":1", '2 columns are named "expect"'),
        ("a.csv", "input,expected,reference\na,b,c\n", ":1", "columns: {expect: expected}"),
        ("a.csv", "input,critical\na,maybe\n", ":2", "yes or no"),
        ("a.csv", 'input,context\na,"[""open"\n', ":2", "starts like a list"),
        ("a.csv", "input\ncafé\n".encode("cp1252"), "", "not UTF-8"),
        ("a.csv", "input\na\n".encode("utf-16"), "", "not UTF-8"),
        ("a.csv", "input\na\n".encode("utf-16-le"), "", "not UTF-8"),
        ("a.jsonl", '{"input": "a"}\n\n{"input": "b\n', ":3", "not valid JSON"),
        ("a.jsonl", "{'input': 'a'}\n", ":1", "double quotes"),
        ("a.jsonl", '{"input": "a", "input": "b"}\n', ":1", "set twice"),
        ("a.jsonl", '{"input": "a"}\n7\n', ":2", "a case is a mapping"),
        ("a.jsonl", '{"input": "\\ud83d"}\n', ":1", "half of a Unicode"),
        ("a.jsonl", '{"id": "x", "input": "\\ud83d"}\n', ":1", "half of a Unicode"),
        ("a.jsonl", '{"expect": "a"}\n', ":1", "no input"),
        ("a.jsonl", '{"input": %s}' % ("[" * 150 + "]" * 150), ":1", "100 levels"),
        ("a.json", "[" * 5000 + "]" * 5000, ":1", "100 levels"),
        ("a.json", '[\n{"input": "a"}\n{"input": "b"}\n]', ":3", "comma"),
        ("a.json", '[\n{"input": "a"},\n', ":3", "ends too early"),
        ("a.json", '{"a": [{"x": 1}], "b": [{"x": 2}]}', ":1", "could hold the cases"),
        ("a.yaml", "- input: a\n  check: [json]\n", ":1", 'Did you mean "checks"'),
        ("a.yaml", "late: {input: a}\nlost: {input: b}\n", ":1", "List them"),
        ("a.yaml", "just text\n", ":1", "not a list of cases"),
        ("a.xlsx", "input,expect\n", "", "cannot read this workbook"),
        ("a.parquet", "PAR1", "", "Save this one"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_malformed_file_is_refused_by_line_and_cause(refusal, name, content, where, cause):
    message = refusal(name, content)
    assert message.startswith(f"{name}{where}: ")
    assert cause in message


@pytest.mark.parametrize(("name", "content"), [("a.csv", "input,expect\n,\n"), ("a.json", " ")])
def test_a_file_with_no_cases_is_an_error(refusal, name, content):
    assert f"no cases in {name}" in refusal(name, content)


def test_cells_stay_text_as_typed(load):
    typed = ["00420", "1.10", "NA", "null", "3,5", "1.234,50", "01/02/2026", "'=1", " a ", "[1]"]
    cases = load("a.csv", "input;expect\n" + "".join(f"{it};{it}\n" for it in typed))
    assert [(case.input, case.expect) for case in cases] == [(it, it) for it in typed]


def test_yaml_keeps_the_spelling_of_a_field_but_not_inside_json(load):
    text = (
        "- {input: 007, expect: 1.10, v: no, n: 3, tags: [2.0, 2.10]}\n- {v: 1, expect: {a: 1.10}}"
    )
    first, second = load("a.yaml", text)
    assert (first.input, first.expect, first.vars) == ("007", "1.10", {"v": "no", "n": 3})
    assert (first.tags, second.expect) == (("2.0", "2.10"), {"a": 1.1})


def test_line_breaks_inside_a_text_are_kept_and_do_not_change_its_id(load):
    [windows] = load("a.csv", '\ufeffinput\r\n"a, b | c\r\nd\u2028é"\r\n')
    [unix] = load("a.jsonl", '{"input": "a, b | c\\nd\u2028e\u0301"}\n')
    assert (windows.input, unix.input) == ("a, b | c\r\nd\u2028é", "a, b | c\nd\u2028e\u0301")
    assert windows.id == unix.id


def test_one_column_needs_no_quotes_around_commas(load):
    cases = load("a.csv", 'input\nHello, world\na; b\n"x, y"\n')
    assert [case.input for case in cases] == ["Hello, world", "a; b", "x, y"]


def test_a_label_that_is_a_field_name_is_not_taken_for_the_header(load):
    cases = load("a.csv", "text,label\nhi,greeting\nwhy?,question\n")
    assert [case.vars["label"] for case in cases] == ["greeting", "question"]


def test_a_long_cell_is_read_and_a_line_past_the_limit_is_refused(load, refusal, monkeypatch):
    content = f"input,expect\n{'a' * 300_000},b\n"
    assert len(load("a.csv", content)[0].input) == 300_000
    monkeypatch.setattr(files, "MAX_LINE", 1000)
    assert "a line is over" in refusal("a.csv", content)


def excel(sheets, *merges):
    from openpyxl import Workbook

    book, saved = Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    for merge in merges:
        sheet.merge_cells(merge)
    book.save(saved)
    return saved.getvalue()


def test_a_workbook_gives_numbers_and_dates_as_they_were_typed(load):
    values = [7, 0.1 + 0.2, 1e-7, 123456789012345, "007", True, date(2026, 3, 14), time(9, 30)]
    rows = [["Title"], [], [None, "Input"], *([None, it] for it in values)]
    cases = load("a.xlsx", excel({"S": [*rows, [None, datetime(2026, 3, 14, 9, 30, 5)]]}))
    assert [case.input for case in cases] == [
        *("7", "0.3", "0.0000001", "123456789012345", "007", "TRUE"),
        *("2026-03-14", "09:30", "2026-03-14 09:30:05"),
    ]
    assert cases[0].where == "a.xlsx:4"


def test_the_sheet_with_cases_is_found_and_merged_cells_fill_their_rows(load):
    sheets = {"Notes": [["Read me"], ["first"]], "S": [["input", "expect"], ["a", "x"], ["b"]]}
    cases = load("a.xlsx", excel(sheets, "B2:B3"))
    assert essence(cases) == essence(load("a.csv", "input,expect\na,x\nb,x\n"))


def test_merged_titles_headers_headings_and_tall_rows_are_no_cases(load):
    rows = [["Golden"], ["input", "expect", "Meta"], [None, None, "lang"], ["Refunds"]]
    rows += [["a", "x", "en"], [], ["b", "y", "de"]]
    merges = ["A1:C1", "A2:A3", "B2:B3", "A4:C4", "A5:A6", "B5:B6", "C5:C6"]
    cases = load("a.xlsx", excel({"S": rows}, *merges))
    assert essence(cases) == essence(load("a.csv", "input,expect,lang\na,x,en\nb,y,de\n"))


def test_of_two_sheets_with_cases_one_must_be_named(refusal):
    content = excel({"May": [["input"], ["a"]], "June": [["input"], ["b"]]})
    assert 'cases: "a.xlsx#May"' in refusal("a.xlsx", content)
    assert [it.input for it in read_cases("a.xlsx#June", folder=Path(), columns={})] == ["b"]


def test_a_broken_formula_is_refused(refusal):
    content = excel({"S": [["input", "expect"], ["a", "#DIV/0!"]]})
    assert refusal("a.xlsx", content).startswith("a.xlsx:2: a cell shows #DIV/0!")


def edited(content, pattern, replacement):
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(saved := io.BytesIO(), "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, re.sub(pattern, replacement, old.read(name).decode()))
    return saved.getvalue()


FORMULA_CELL = r'<c r="B3".*?</c>'


@pytest.mark.parametrize("value", ["", "<v/>", "<v>0</v>"])
def test_a_formula_that_was_never_calculated_is_refused_by_its_cell(refusal, value):
    rows = [["input", "expect"], ["a", "b"], ["c", "=1+1"]]
    content = edited(excel({"S": rows}), FORMULA_CELL, f'<c r="B3"><f>1+1</f>{value}</c>')
    assert refusal("a.xlsx", content).startswith("a.xlsx:3: cell B3 holds a formula that was never")


@pytest.mark.parametrize(
    ("keys", "code"),
    [
        ({}, 0),
        ({"prompt": "{{ input }} {{ note }}"}, 2),
        ({"checks": [{"max_chars": "{{ note }}"}]}, 2),
        ({"columns": {"tags": "Note"}}, 2),
    ],
)
def test_such_a_formula_matters_only_in_a_column_that_is_read(
    project, write, cli, server, keys, code
):
    server.reply = "b"
    rows = [["input", "expect", "Note"], ["a", "b", "=LEN(A2)"]]
    (project / "a.xlsx").write_bytes(excel({"S": rows}))
    ran = cli("run", write("a.eval.yaml", {"model": "openai:m", "cases": "a.xlsx", **keys}))
    assert (ran.code, "cell C2 holds a formula" in ran.err) == (code, bool(code))


def test_such_a_formula_in_a_title_is_no_matter(load):
    rows = [["=TODAY()"], ["input", "expect"], ["a", "b"]]
    assert [case.input for case in load("a.xlsx", excel({"S": rows}))] == ["a"]


def test_a_sheet_of_such_formulas_is_not_passed_over(refusal):
    sheets = {"Notes": [["Read me"], ["first"]], "S": [["input"], ["=Notes!A2"]]}
    assert "cell A2 holds a formula" in refusal("a.xlsx", excel(sheets))


@pytest.mark.parametrize(("kind", "value", "expect"), [("n", "2", "2"), ("str", "", None)])
def test_a_calculated_formula_gives_its_value_whatever_other_sheets_hold(load, kind, value, expect):
    sheets = {"S": [["input", "expect"], ["a", "b"], ["c", "=1+1"]], "Sums": [["n"], ["=1+1"]]}
    cell = f'<c r="B3" t="{kind}"><f>1+1</f><v>{value}</v></c>'
    assert load("a.xlsx", edited(excel(sheets), FORMULA_CELL, cell))[1].expect == expect


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ('<R><C table:formula="of:=1+1"/></R>', "cell A2 holds a formula"),
        (
            '<R table:number-rows-repeated="1000000"><C/></R><R>'
            '<C table:number-columns-repeated="78"/><C office:value-type="string"/></R>',
            'cell CA1000002 of sheet "S"',
        ),
    ],
)
def test_opendocument_is_held_to_the_same(refusal, rows, cause):
    header = '<R><C office:value-type="string"><text:p>input</text:p></C></R>'
    sheet = f'<table:table table:name="S">{header}{rows}</table:table>'
    sheet = re.sub(
        r"(</?)C\b", r"\1table:table-cell", re.sub(r"(</?)R", r"\1table:table-row", sheet)
    )
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f"<office:body>{sheet}</office:body>")
    assert cause in refusal("a.ods", saved.getvalue())


def test_a_workbook_that_would_fill_memory_is_refused(refusal, monkeypatch):
    far = excel({"S": [["input"], ["a"]]})
    for place in ("CA1048576", "XFD1048576"):
        cell = f'<row r="1048576"><c r="{place}"><v>1</v></c></row></sheetData>'
        message = refusal("far.xlsx", edited(far, "</sheetData>", cell))
        assert message.startswith(f'far.xlsx: cell {place} of sheet "S" is far from the rest')
    monkeypatch.setattr(workbook, "MAX_UNPACKED", 1000)
    assert "unpacks to over" in refusal("a.xlsx", far)


@pytest.mark.parametrize(
    ("name", "count", "columns"),
    [
        ("formats/golden/openai_evals_logic.jsonl", 10, {}),
        ("formats/golden/openai_evals_mendelian_inheritance.jsonl", 16, {}),
        ("formats/golden/inspect_theory_of_mind.jsonl", 100, {}),
        ("formats/golden/inspect_samples.csv", 1, {}),
        ("formats/golden/deepeval_goldens.json", 15, {}),
        ("formats/golden/deepeval_goldens.csv", 15, {}),
        ("formats/golden/ragas_testset.csv", 12, {}),
        ("formats/golden/langsmith_extract.jsonl", 20, {}),
        ("formats/golden/pydantic_evals_time_range.yaml", 10, {}),
        (
            "formats/golden/ragas_discount_benchmark.csv",
            10,
            {"input": "customer_profile", "expect": "expected_discount"},
        ),
        ("banking77/test.csv", 3080, {"input": "text", "expect": "category"}),
    ],
)
def test_other_tools_files_load_as_they_are(data, name, count, columns):
    cases = list(read_cases(name, folder=data, columns=columns))
    assert len({case.id for case in cases}) == len(cases) == count
    assert all(case.input and case.expect for case in cases)


def test_csv_spectrum_parses_to_its_json(data):
    paths = sorted((data / "formats/csv-spectrum/csvs").glob("*.csv"))
    assert len(paths) == 11
    for path in paths:
        right = json.loads((path.parents[1] / f"json/{path.stem}.json").read_bytes())
        assert [case.vars for case in read_cases(path, folder=data, columns={})] == right


REUSING_FILES = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
CELL = st.text("ab1,;|\t\r\n \"'\\#é🚢\u2028", min_size=1).filter(str.strip)


@REUSING_FILES
@given(
    rows=st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_table_reads_back_and_agrees_with_json(load, rows, separator, quoting):
    table = io.StringIO(newline="")
    csv.writer(table, delimiter=separator, quoting=quoting).writerows([("input", "expect"), *rows])
    cases = load("a.csv", table.getvalue())
    assert [(case.input, case.expect) for case in cases] == rows
    records = json.dumps([{"expect": expect, "input": input} for input, expect in rows])
    assert essence(load("a.json", records)) == essence(cases)


PIECES = [*"{}[]\",;:-'\\ \n\r\0", "input", "tags", "checks", "context", "files", "vars", "a", "1"]


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl", "a.yaml"])
@REUSING_FILES
@given(pieces=st.lists(st.sampled_from(PIECES), max_size=25))
def test_any_file_gives_cases_or_a_message(load, name, pieces):
    with suppress(UsageError):
        assert all(case.id for case in load(name, "".join(pieces)))
