"""What the fields of a case mean, and what reaches the model."""

import json
import os
import subprocess
import sys
from itertools import count, islice
from pathlib import Path

import pytest

from evalship.cases import attach, case_files, read_cases
from evalship.cases import case as attachments
from evalship.core.errors import UsageError
from evalship.core.request import Chunk

PNG = b"\x89PNG\r\n\x1a\n"


def read(source, recorded=None, **columns):
    return list(read_cases(source, folder=Path(), columns=columns, recorded=recorded))


def ids(*rows, **options):
    return [case.id for case in read(rows, **options)]


def test_an_id_follows_what_is_asked_and_nothing_else():
    row = {"input": "a", "plan": "pro", "n": 7}
    same = {"n": "7", "Plan": "pro", "question": "a", "expect": "x", "tags": "t", "note": ""}
    assert ids(row) == ids(same)
    others = [{**row, "input": "b"}, {**row, "plan": "free"}, {**row, "context": ["c"]}]
    assert ids(row, *others) == ids(*reversed(others), row)[::-1]
    assert not any("-" in name for name in ids(row, *others))


def test_ids_do_not_change_between_versions():
    assert ids({"input": "a"}, {"input": "a", "n": 1, "context": "c"}) == [
        "5153fd05f520",
        "3e6a9867798c",
    ]


def test_repeated_rows_stay_separate_cases():
    first, *rest = ids(*[{"input": "a"}] * 3)
    assert rest == [f"{first}-2", f"{first}-3"]


def test_recorded_outputs_are_no_part_of_an_id():
    plain = ids({"input": "a"})
    assert ids({"input": "a", "reply": "x"}, recorded="reply") == plain
    assert ids({"input": "a", "old_output": "x", "new_output": "y"}, recorded="old_output") == plain
    [case] = read([{"input": "a", "old": {"text": "x"}, "new": {"text": "y"}}], "old.text")
    assert ([case.id], case.vars["old.text"]) == (plain, "x")


def test_a_recorded_column_is_never_taken_for_the_right_answer():
    [case] = read([{"input": "a", "Reference": "x"}], recorded="reference")
    assert (case.expect, case.vars["reference"]) == (None, "x")


def test_any_python_object_has_a_stable_id():
    class Order:
        def __init__(self, number):
            self.number = number

    first, second, other = Order(1), Order(1), Order(2)
    assert ids({"input": first}) == ids({"input": second}) != ids({"input": other})
    assert read([{"input": first}])[0].input is first


def test_cases_stream():
    endless = ({"input": n} for n in count())
    cases = islice(read_cases(endless, folder=Path(), columns={}), 3)
    assert [case.input for case in cases] == [0, 1, 2]


def test_a_column_is_a_variable_as_typed_and_by_its_plain_name(load):
    [case] = load("a.csv", " Customer Name ,Question,Expected,_id\nAda,why?,x,9\n")
    assert (case.vars["customer_name"], case.vars["question"]) == ("Ada", "why?")
    assert "x" not in case.vars.values()
    assert case.id != "9"


def test_columns_reach_into_objects_and_rename_variables():
    row = {"in": {"text": "a"}, "out": {"label": "x"}, "Kunde": "Ada", "target": "French"}
    [case] = read([row], input="in.text", expected="out.label", customer="kunde")
    assert (case.input, case.expect) == ("a", "x")
    assert case.vars == {"in": {"text": "a"}, "customer": "Ada", "target": "French"}


def test_a_blank_name_in_columns_turns_a_field_off():
    cases = read([{"id": 1, "target": "French"}] * 2, expect="", id="")
    assert [(it.expect, it.vars) for it in cases] == [(None, {"id": 1, "target": "French"})] * 2


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_slip_in_columns_is_refused(refusal, name):
    content = "input,topic\na,b\n" if name == "a.csv" else '{"input": "a", "topic": "b"}'
    assert 'Did you mean "topic"' in refusal(name, content, tags="topics")


@pytest.mark.parametrize(
    ("field", "cell", "value"),
    [
        ("tags", "a, b;c|a", ("a", "b", "c")),
        ("tags", '["a,b", 7]', ("a,b", "7")),
        ("tags", "[a, b]", ("a", "b")),
        ("context", "[1] One, or | two.", (Chunk("[1] One, or | two."),)),
        ("context", '[{"id": 7, "text": "a"}, "b"]', (Chunk("a", "7"), Chunk("b"))),
        ("context", r"""['it\'s', "b\n"]""", (Chunk("it's"), Chunk("b\n"))),
        ("context", "['a'\n 'b']", (Chunk("a"), Chunk("b"))),
        ("context", "[]", ()),
        ("checks", "json, equals", ("json", "equals")),
        ("checks", "contains: a, b", ({"contains": "a, b"},)),
        ("checks", "[json, {max_words: 5}]", ("json", {"max_words": 5})),
        *(("critical", word, True) for word in ("TRUE", " yes", "x", "1", "1.0")),
        *(("critical", word, False) for word in ("", "No", "0", "0.0", "FALSE")),
    ],
)
def test_a_cell_holds_lists_and_flags_as_people_write_them(load, field, cell, value):
    quoted = cell.replace('"', '""')
    assert getattr(load("a.csv", f'input,{field}\na,"{quoted}"\n')[0], field) == value


@pytest.mark.parametrize("word", ["WAHR", "oui", "✓", "-"])
def test_an_undocumented_word_for_critical_is_refused(refusal, word):
    message = refusal("a.csv", f"input,critical\na,{word}\n")
    assert message == f'a.csv:2: `critical` is "{word}". Write yes or no, or leave it blank.'


def test_files_patterns_and_inline_cases_mix_and_each_file_is_read_once(write):
    write("d/b.csv", "input\nb\n")
    write("d/a.jsonl", [{"input": "a"}])
    write("d/x.eval.yaml", "model: m")
    write("d/~$b.xlsx", "locked")
    source = ["d\\b.csv", {"input": "inline"}, "d/*"]
    assert [case.input for case in read(source)] == ["b", "inline", "a"]
    assert case_files(source, Path()) == [Path("d/b.csv"), Path("d/a.jsonl")]


@pytest.mark.parametrize(
    ("source", "cause"),
    [("cases.cvs", 'Did you mean "cases.csv"'), ("*.json", "no file matches"), (".", "a folder")],
)
def test_a_path_that_names_no_file_is_refused(write, source, cause):
    write("cases.csv", "input\na\n")
    with pytest.raises(UsageError, match=cause):
        read(["cases.csv", source])


def test_files_are_known_by_content(write, load):
    write("img/a, b.png", PNG)
    write("img/really-png.jpg", PNG)
    write("c.pdf", b"%PDF-1.7")
    one, same, two = load("a.csv", 'files\n"img/a, b.png"\nimg\\really-png.jpg\nc.pdf; c.pdf\n')
    assert same.id == f"{one.id}-2"
    assert [it.files[0].media_type for it in (same, two)] == ["image/png", "application/pdf"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("../outside.png", "outside the suite's folder"),
        ("link.png", "outside the suite's folder"),
        ("{project}/outside.png", "outside the suite's folder"),
        ("absent.png", "there is no file"),
        ("file://a.png", "not a path"),
        ("notes.txt", "not a PNG"),
        ("big.png", "empty or over"),
    ],
)
def test_only_images_and_pdfs_below_the_suites_folder_attach(write, monkeypatch, name, cause):
    monkeypatch.setattr(attachments, "MAX_BYTES", 50)
    outside = write("outside.png", PNG)
    write("evals/notes.txt", "text")
    write("evals/big.png", PNG * 10)
    Path("evals/link.png").symlink_to(outside)
    with pytest.raises(UsageError, match=cause):
        attach(name.format(project=outside.parent), Path("evals"))


def test_two_cases_with_one_id_are_refused_before_any_call(write, cli, server):
    write("c.jsonl", [{"id": name, "input": "a", "expect": "b"} for name in (12, 13, "12")])
    ran = cli("run", write("a.eval.yaml", "model: openai:m\ncases: c.jsonl"))
    assert (ran.code, server.calls) == (2, [])
    assert 'c.jsonl:3: case id "12" is already used at c.jsonl:1' in ran.err


def test_case_data_reaches_the_model_and_the_checks_as_typed(write, cli, server):
    typed = ["00420", "1.10", "NA", "null", "{{ 6*9 }}", "{%", "${HOME}", "file://x", 'a "b" \\\nc']
    quoted = [text.replace('"', '""') for text in typed]
    write("c.csv", "v,expect\n" + "".join(f'"{text}","<{text}>"\n' for text in quoted))
    suite = """
        model: openai:m
        prompt: [system: Repeat., user: "<{{ v }}>"]
        cases: c.csv
        checks: [{equals: null, exact: true}]
    """
    server.reply = lambda call: call.text
    assert cli("run", write("a.eval.yaml", suite)).code == 0
    assert {call.text for call in server.calls} == {f"<{text}>" for text in typed}
    assert {len(call.body["messages"]) for call in server.calls} == {2}


def test_a_list_in_a_variable_is_one_case(write, cli, server):
    write("c.jsonl", [{"items": ["a", "b", "c"], "expect": "ok"}])
    suite = "model: openai:m\nprompt: \"{{ items | join('+') }}\"\ncases: c.jsonl"
    assert cli("run", write("a.eval.yaml", suite)).code == 0
    assert [call.text for call in server.calls] == ["a+b+c"]


def test_files_are_utf8_whatever_the_locale(write):
    write("c.csv", "input,expect,output\nŁódź 東京 🚢,a,b\n")
    write("a.eval.yaml", "# Łódź\ntarget: {recorded: output}\ncases: c.csv")
    legacy = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", "from evalship.cli.main import script; script()"]
    ran = subprocess.run(
        [*command, "run", "a.eval.yaml", "--json", "out.json"],
        env={**os.environ, **legacy, "PYTHONIOENCODING": "cp1252"},
        capture_output=True,
    )
    assert (ran.returncode, b"Traceback" in ran.stderr) == (1, False)
    [case] = json.loads(Path("out.json").read_bytes())["suites"][0]["cases"]
    assert case["input"] == "Łódź 東京 🚢"
