"""A sheet goes to an expert, and comes back however they saved it."""

import csv
import json
import subprocess
from pathlib import Path

import openpyxl
import pytest

from evalship.review.queue import Queue
from evalship.review.verdicts import decide
from evalship.suite import one_suite

SUITE = "s.eval.yaml"
COLUMNS = ["id", "input", "output", "verdict", "expect", "note"]
LOGS = {
    "Where is my parcel?": "shipping",
    "I was charged twice": "shipping",
    "Buy cheap watches": "billing",
    "Can I change the colour?": "other",
}
AWKWARD = [
    '=HYPERLINK("http://localhost/","click")',
    "+1 for this idea",
    "-5 degrees outside",
    "@here is anyone home",
    "007",
    "2026-01-02",
    "1e5",
    "TRUE",
    "http://localhost/help",
    "<r>tags & _x0041_</r>",
    'two\nlines, "quoted"; café 😀',
]


@pytest.fixture
def sheet(cli, write):
    """Queues some logs and writes r.xlsx."""

    def sheet(logs=LOGS, checks="[equals]"):
        write(
            SUITE, f"model: openai:m\nprompt: '{{{{ input }}}}'\ncases: c.jsonl\nchecks: {checks}"
        )
        write("c.jsonl", [{"id": "first", "input": "Hello", "expect": "other"}])
        pairs = logs.items() if isinstance(logs, dict) else logs
        write("logs.jsonl", [{"input": asked, "output": answer} for asked, answer in pairs])
        ran = cli("review", SUITE, "--from", "logs.jsonl", "--sheet", "r.xlsx")
        assert ran.code == 0, ran.err

    return sheet


def table(name="r.xlsx"):
    page = openpyxl.load_workbook(name).worksheets[0]
    return [["" if cell is None else cell for cell in row] for row in page.values]


def mark(marks, name="r.xlsx"):
    """Types in the rows with these inputs, and returns their numbers."""
    book, numbers = openpyxl.load_workbook(name), {}
    for row in book.worksheets[0].iter_rows(min_row=2):
        for column, value in marks.get(row[1].value, {}).items():
            row[COLUMNS.index(column)].value = value
            numbers[row[1].value] = row[0].row
    book.save(name)
    return numbers


def cases():
    rows = map(json.loads, Path("c.jsonl").read_text(encoding="utf-8").splitlines()[1:])
    return {str(row["input"]): row["expect"] for row in rows}


def save_csv(rows, encoding="utf-8", separator=","):
    with Path("r.csv").open("w", encoding=encoding, errors="replace", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)


HALF = {
    "Where is my parcel?": {"verdict": "OK "},
    "I was charged twice": {"verdict": "Wrong", "expect": "billing", "note": "about money"},
    "Buy cheap watches": {"verdict": "drop."},
}
HALF_CASES = {"Where is my parcel?": "shipping", "I was charged twice": "billing"}


def test_the_sheet_is_ready_for_an_expert(sheet):
    sheet(checks='[equals, one_of: [shipping, billing, other, "late, lost"]]')
    page, instructions = openpyxl.load_workbook("r.xlsx").worksheets
    assert table()[0] == COLUMNS
    assert {row[1]: row[2] for row in table()[1:]} == LOGS
    lists = {str(it.sqref): it.formula1 for it in page.data_validations.dataValidation}
    assert lists == {"D2:D5": '"ok,wrong,drop"', "E2:E5": "Instructions!$D$2:$D$5"}
    assert [row[0].value for row in instructions["D2:D5"]][2:] == ["other", "late, lost"]
    assert page.freeze_panes == "A2"
    assert page["B2"].alignment.wrap_text
    assert instructions.row_dimensions[1].height >= 30  # LibreOffice would show only one line.
    assert page["E2"].number_format == "@"


def test_text_stays_text(sheet, cli):
    sheet({text: text for text in AWKWARD})
    cells = [cell for row in openpyxl.load_workbook("r.xlsx").active["A2:C12"] for cell in row]
    assert {(cell.data_type, cell.hyperlink) for cell in cells} == {("s", None)}
    save_csv([COLUMNS] + [[*row[:3], "ok", "", ""] for row in table()[1:]])
    assert cli("review", SUITE, "--load", "r.csv").code == 0
    assert cases() == {text: text for text in AWKWARD}


def test_what_a_cell_cannot_hold_reaches_the_case_whole(sheet, cli):
    chat = [{"role": it, "content": f"{it} speaks"} for it in ("user", "assistant", "user")]
    long = "😀" * 4000 + " word" * 3200
    sheet([(long, long + "end"), ("bell \a nul \0", "esc \x1b here"), (chat, '{"a": [1, "b"]}')])
    assert sum("characters left out" in cell for row in table() for cell in row) == 2
    mark({row[1]: {"verdict": "ok"} for row in table()[1:]})
    assert cli("review", SUITE, "--load", "r.xlsx").code == 0
    found = cases()
    assert found[long] == long + "end"
    assert found["bell \a nul \0"] == "esc \x1b here"
    assert found[str(chat)] == {"a": [1, "b"]}


def test_loading_twice_adds_nothing_and_a_changed_verdict_counts(sheet, cli):
    sheet()
    mark(HALF)
    assert cli("review", SUITE, "--load", "r.xlsx").code == 0
    assert cases() == HALF_CASES
    before = Path("c.jsonl").read_bytes()
    assert "3 already loaded" in cli("review", SUITE, "--load", "r.xlsx").out
    assert Path("c.jsonl").read_bytes() == before
    mark({"Where is my parcel?": {"verdict": "drop"}, "Can I change the colour?": {"expect": "x"}})
    assert "1 changed" in cli("review", SUITE, "--load", "r.xlsx").out
    assert cases() == {"I was charged twice": "billing", "Can I change the colour?": "x"}


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_rearranged_csv_loads(sheet, cli, encoding, separator):
    sheet()
    mark(HALF | {"Can I change the colour?": {"expect": "£5 café; it’s, free"}})
    header, *rows = table()
    rows = [["Mine", *map(str.title, header[::-1])]] + [["x", *row[::-1]] for row in rows[::-1]]
    save_csv([["Week 3"], *rows], encoding, separator)
    assert cli("review", SUITE, "--load", "r.csv").code == 0
    assert cases() == HALF_CASES | {"Can I change the colour?": "£5 café; it’s, free"}


@pytest.mark.parametrize(
    ("encoding", "asked", "right"),
    [("cp1251", "Где посылка 😀", "доставка"), ("cp1250", "Gdzie przesyłka", "już"),
     ("cp932", "荷物はどこ", "配送"), ("mac_roman", "Où est le colis", "expédié")],
)  # fmt: skip
def test_a_code_page_is_known_by_the_inputs_and_never_guessed(sheet, cli, encoding, asked, right):
    sheet({asked: "other", "Where is it?": "other"})
    mark({asked: {"expect": right}, "Where is it?": {"expect": right}})
    save_csv([row for row in table() if row[1] != asked], encoding)
    ran = cli("review", SUITE, "--load", "r.csv")
    assert (ran.code, cases()) == (2, {})
    assert "r.csv:2: " in ran.err
    assert "CSV UTF-8" in ran.err
    save_csv(table(), encoding)
    assert cli("review", SUITE, "--load", "r.csv").code == 0
    assert cases() == {asked: right, "Where is it?": right}


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ({"verdict": "maybe"}, "Write ok, wrong or drop"),
        ({"verdict": "wrong"}, "expect"),
        ({"verdict": "wrong", "expect": "=billing"}, "formula"),
        ({"verdict": "wrong", "expect": "#NAME?"}, "formula"),
        ({"verdict": "ok", "output": "billing"}, "output was edited"),
        ({"verdict": "ok", "input": "Where is my parcel?"}, "only some columns"),
        ({"verdict": "ok", "id": None}, "no id"),
        ({"verdict": "ok", "id": "r123"}, "not in the queue"),
    ],
)
def test_a_bad_row_is_named_and_the_others_load(sheet, cli, typed, said):
    sheet()
    number = 1 + [row[1] for row in table()].index("Can I change the colour?")
    mark(HALF | {"Can I change the colour?": typed})
    ran = cli("review", SUITE, "--load", "r.xlsx")
    assert (ran.code, cases()) == (2, HALF_CASES)
    assert f"r.xlsx:{number}: " in ran.err
    assert said in ran.err


def test_broken_and_contradicting_csv_rows_cost_only_themselves(sheet, cli, write):
    sheet()
    ids = {row[1]: row[0] for row in table()}
    parcel, charged, watches, colour = map(ids.get, LOGS)
    lines = [f'{watches},wrong,"open', f"{parcel},ok,", f"{colour},wrong,a, b"]
    write("r.csv", "\n".join(["id,verdict,expect", *lines, f"{charged},ok", f"{charged},drop"]))
    ran = cli("review", SUITE, "--load", "r.csv")
    assert cases() == {"Where is my parcel?": "shipping"}
    for said in ("2: a quote", "4: this row has 4 cells", "5: row 6 has the same id"):
        assert f"r.csv:{said}" in ran.err


def test_another_spelling_of_the_same_sheet_loads(sheet, cli):
    sheet({"Is the café open?": "yes", "Is it free?": "yes"})
    ids = {row[1]: row[0] for row in table()}
    first = [ids["Is the café open?"], "Is the cafe\u0301 open?", "ＯＫ", ""]
    save_csv([["ID", "Input", "Verdict", "Expected"], first, [ids["Is it free?"], "", "", "no"]])
    assert cli("review", SUITE, "--load", "r.csv").code == 0
    assert cases() == {"Is the café open?": "yes", "Is it free?": "no"}


def test_an_answer_with_a_mask_is_flagged_and_cannot_be_approved(sheet, cli):
    sheet({"Who do I write to?": "Write to help@example.com"})
    assert "[email]" in openpyxl.load_workbook("r.xlsx").active["C2"].comment.text
    mark({"Who do I write to?": {"verdict": "ok"}})
    assert (cli("review", SUITE, "--load", "r.xlsx").code, cases()) == (2, {})


def test_on_another_machine_it_loads_once_the_queue_is_filled(sheet, cli, monkeypatch, project):
    sheet()
    mark(HALF)
    monkeypatch.setenv("EVALSHIP_HOME", str(project / "elsewhere"))
    ran = cli("review", SUITE, "--load", "r.xlsx")
    assert (ran.code, ran.err.count("EVALSHIP_HOME")) == (2, 1)
    assert cli("review", SUITE, "--from", "logs.jsonl", "--load", "r.xlsx").code == 0
    assert cases() == HALF_CASES


@pytest.mark.parametrize(
    "typed", [{"verdict": "ok"}, {"expect": "x"}, {"note": "ask legal"}, {"output": "edited"}]
)
def test_unloaded_work_is_never_overwritten(sheet, cli, typed):
    sheet()
    mark({"Where is my parcel?": typed})
    before = Path("r.xlsx").read_bytes()
    ran = cli("review", SUITE, "--sheet", "r.xlsx")
    assert (ran.code, Path("r.xlsx").read_bytes()) == (2, before)
    assert "--load" in ran.err


def test_a_loaded_sheet_is_replaced_by_what_still_waits(sheet, cli):
    sheet()
    mark(HALF)
    assert cli("review", SUITE, "--load", "r.xlsx", "--sheet", "r.xlsx").code == 0
    assert [row[1] for row in table()] == ["input", "Can I change the colour?"]


def test_a_replaced_sheet_is_kept_with_its_comments(sheet, cli):
    sheet()
    book = openpyxl.load_workbook("r.xlsx")
    book.worksheets[0]["B2"].comment = openpyxl.comments.Comment("Ask legal", "")
    book.save("r.xlsx")
    before = Path("r.xlsx").read_bytes()
    for name in ("r.1.xlsx", "r.2.xlsx"):
        assert name in cli("review", SUITE, "--sheet", "r.xlsx").out
    assert Path("r.1.xlsx").read_bytes() == before


def test_a_note_with_no_verdict_goes_on_to_the_next_sheet(sheet, cli):
    sheet()
    mark({"Where is my parcel?": {"note": "ask legal"}})
    ran = cli("review", SUITE, "--load", "r.xlsx", "--sheet", "r.xlsx")
    assert ran.code == 0 and "ask legal" in ran.out
    assert {row[1]: row[5] for row in table()[1:] if row[5]} == {"Where is my parcel?": "ask legal"}


def test_a_verdict_changed_since_stands_until_its_row_is_edited(sheet, cli):
    sheet()
    mark(HALF)
    cli("review", SUITE, "--load", "r.xlsx")
    queue = Queue(one_suite(SUITE))
    [item] = (it for it in queue.items() if it.verdict == "ok")
    decide(queue, item.id, "wrong", "other", "mine")

    assert "stays wrong" in cli("review", SUITE, "--load", "r.xlsx").out
    assert (cases()[item.input], queue.get(item.id).note) == ("other", "mine")
    mark({item.input: {"verdict": "wrong", "expect": "billing"}})
    cli("review", SUITE, "--load", "r.xlsx")
    assert cases()[item.input] == "billing"


@pytest.mark.parametrize("name", ["mine.xlsx", "mine.csv", "mine.pdf"])
def test_other_files_are_neither_loaded_nor_overwritten(sheet, cli, write, name):
    sheet()
    path = write(name, "a,b\n1,2\n")
    for option in ("--load", "--sheet"):
        ran = cli("review", SUITE, option, name)
        assert (ran.code, path.read_text()) == (2, "a,b\n1,2\n")
        assert name in ran.err


@pytest.mark.real
@pytest.mark.parametrize("formats", [["xlsx"], ["ods"], ["xls"], ["csv"], ["csv", "xlsx", "csv"]])
def test_it_loads_after_libreoffice_has_saved_it(sheet, cli, program, project, formats):
    sheet(LOGS | {text: text for text in AWKWARD if "_x" not in text})
    approved = {text: text for text in AWKWARD if "_x" not in text}
    mark(HALF | {text: {"verdict": "ok"} for text in approved})
    path = Path("r.xlsx")
    for step, suffix in enumerate(formats):
        profile = f"-env:UserInstallation={(project / 'profile').as_uri()}"
        convert = ["--headless", "--convert-to", suffix, "--outdir", str(step), path]
        subprocess.run([program("libreoffice"), profile, *convert], check=True, timeout=120)
        path = Path(str(step), f"r.{suffix}")
    ran = cli("review", SUITE, "--load", path)
    assert (ran.err, cases()) == ("", HALF_CASES | approved)
