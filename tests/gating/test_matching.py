"""Which case is which: an edit that leaves a case's requests and checks alone keeps it gated."""

import csv
import io
import json
import random
import shutil
from hashlib import sha256

import pytest

SUITE = "evals/s.eval.yaml"


class Sheet:
    """Twenty cases that a test edits and saves. The model fails those in `broken`."""

    def __init__(self, write, server, cli):
        self.write, self.cli = write, cli
        self.rows = [{"input": f"q{at}", "expect": 7, "plan": f"p{at % 3}"} for at in range(20)]
        self.prompt, self.file, self.checks = "{{ plan }}: {{ input }}", "s.csv", ["equals"]
        self.broken = set()
        server.reply = lambda call: "0" if call.text.split()[-1] in self.broken else "7"

    def run(self, command, *options):
        if self.file.endswith(".csv"):
            text = io.StringIO()
            writer = csv.DictWriter(text, list({key: 0 for row in self.rows for key in row}))
            writer.writeheader()
            writer.writerows(self.rows)
            self.write(f"evals/{self.file}", text.getvalue().encode())
        else:
            self.write(f"evals/{self.file}", self.rows)
        keys = {"model": "openai:m", "prompt": self.prompt, "cases": self.file}
        self.write(SUITE, {**keys, "checks": self.checks})
        return self.cli(command, SUITE, "--json", "-", *options)

    def break_half(self):
        self.broken = {f"q{at}" for at in range(10)}

    def assert_half_broke(self):
        ran = self.run("gate")
        gate = ran.suite["gate"]
        assert (ran.code, gate["compared"], len(gate["broke"])) == (1, 20, 10)
        assert gate["added"] == gate["edited"] == gate["removed"] == []


@pytest.fixture
def sheet(write, server, cli):
    return Sheet(write, server, cli)


def type_notes(sheet, rng):
    for row in rng.sample(sheet.rows, 10):
        row[rng.choice(["note", "Checked by", "context"])] = f"look at this {rng.random()}"


def drop_notes(sheet, rng):
    for row in sheet.rows:
        row.pop("note", None)


def give_ids(sheet, rng):
    for row, number in zip(sheet.rows, rng.sample(range(30), 20), strict=True):
        row["id"] = f"c{number}"


def drop_ids(sheet, rng):
    for row in sheet.rows:
        row.pop("id", None)


def shuffle(sheet, rng):
    rng.shuffle(sheet.rows)


def tag(sheet, rng):
    rng.choice(sheet.rows)["tags"] = "new"


def save_as(sheet, rng):
    sheet.file = "s.jsonl" if sheet.file == "s.csv" else "s.csv"


def rename_a_column(sheet, rng):
    sheet.rows = [{k.replace("plan", "tier"): v for k, v in row.items()} for row in sheet.rows]
    sheet.prompt = sheet.prompt.replace("plan", "tier")


def read_the_notes(sheet, rng):
    sheet.prompt = "{{ note | default('') }} " + sheet.prompt


def stop_reading_a_column(sheet, rng):
    sheet.prompt = "{{ input }}"
    if rng.random() < 0.5:
        sheet.rows = [{k: v for k, v in row.items() if k != "plan"} for row in sheet.rows]


def add_a_check(sheet, rng):
    sheet.checks = ["equals", {"max_words": 5}]


EDITS = [type_notes, drop_notes, give_ids, drop_ids, shuffle, tag, save_as, rename_a_column]
EDITS += [read_the_notes, stop_reading_a_column, add_a_check]


@pytest.mark.parametrize("seed", range(30))
def test_no_edit_that_leaves_a_case_alone_takes_it_out_of_the_gate(sheet, seed):
    rng = random.Random(seed)
    for edit in rng.sample([type_notes, give_ids, save_as], rng.randint(0, 2)):
        edit(sheet, rng)
    assert sheet.run("baseline").code == 0
    for edit in [EDITS[seed % len(EDITS)], *rng.sample(EDITS, rng.randint(0, 4))]:
        edit(sheet, rng)
    sheet.break_half()
    sheet.assert_half_broke()


@pytest.mark.parametrize("ids", [True, False])
def test_an_update_does_not_take_a_loss_beside_a_note(sheet, ids):
    if ids:
        give_ids(sheet, random.Random(0))
    sheet.run("baseline")
    for row in sheet.rows[:10]:
        row["note"] = "check this"
    sheet.break_half()
    assert sheet.run("baseline", "--update").code == 1
    sheet.assert_half_broke()


def test_a_column_that_is_read_is_part_of_the_case(sheet):
    give_ids(sheet, random.Random(0))
    sheet.run("baseline")
    sheet.rows[0]["plan"], sheet.rows[1]["expect"] = "other", 8
    gate = sheet.run("gate").suite["gate"]
    assert gate["edited"] == [row["id"] for row in sheet.rows[:2]]
    assert gate["failing"] == [sheet.rows[1]["id"]]


def test_equal_inputs_keep_their_own_records_when_their_rows_swap(sheet):
    sheet.rows[:2] = [{"input": "twin", "expect": expect, "plan": "p"} for expect in (7, 8)]
    sheet.run("baseline")
    sheet.rows[:2] = sheet.rows[1::-1]
    gate = sheet.run("gate").suite["gate"]
    assert (gate["verdict"], gate["compared"], gate["fixed"]) == ("pass", 20, [])


def test_an_app_that_gets_all_the_variables_is_still_gated_after_a_note(write, cli):
    write("evals/app.py", "def answer(row):\n    return row['a']")
    keys = {"target": {"python": "app.py:answer"}, "cases": "s.jsonl"}
    write(SUITE, keys)
    rows = [{"a": f"x{at}", "expect": f"x{at}"} for at in range(4)]
    write("evals/s.jsonl", rows)
    cli("baseline")
    write("evals/s.jsonl", [{**row, "note": "hm"} for row in rows])
    assert cli("gate", "--json", "-").suite["gate"]["compared"] == 4


def as_format_1(sheet, project):
    """Record a baseline as format 1 did: its digest covered every column."""
    cases = sheet.run("baseline").suite["cases"]
    rows = {row["input"]: row for row in sheet.rows}
    path = project / "evals/s.baseline.json"
    file = json.loads(path.read_text())
    for record in file["cases"]:
        row = dict(rows[next(case["input"] for case in cases if case["id"] == record["id"])])
        row.pop("id", None)
        parts = [row.pop("input"), str(row.pop("expect")), row, [], [], []]
        text = json.dumps(parts, separators=(",", ":"), sort_keys=True)
        record["digest"] = sha256(text.encode()).hexdigest()[:8]
    path.write_text(json.dumps({"format": 1, "fingerprint": {}, "cases": file["cases"]}))


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("column", ["note", "new"])
def test_a_format_1_baseline_matches_cases_with_a_new_note(sheet, project, ids, column):
    if ids:
        give_ids(sheet, random.Random(0))
    for row in sheet.rows:
        row |= {"note": "", "author": "support"}
    as_format_1(sheet, project)
    for row in sheet.rows[:10]:
        row[column] = "check this"
    sheet.break_half()
    sheet.assert_half_broke()


def test_a_format_1_baseline_never_passes_a_case_whose_note_was_rewritten(sheet, project):
    for row in sheet.rows:
        row["note"] = "old"
    as_format_1(sheet, project)
    for row in sheet.rows[:10]:
        row["note"] = "new"
    assert sheet.run("gate").code == 0
    sheet.break_half()
    ran = sheet.run("gate")
    assert ran.code == 3 and "cannot tell an edited case from an edited note" in ran.err
    assert sheet.run("baseline", "--update").code == 1


@pytest.fixture
def languages(write, server):
    for language in "en", "fr":
        cases = [{"id": f"c{at}", "input": f"q{at}", "expect": "ok"} for at in range(6)]
        keys = {"model": "openai:m", "prompt": language + " {{ input }}", "cases": cases}
        write(f"evals/support.{language}.eval.yaml", keys)


def test_suites_whose_names_differ_after_a_dot_have_a_baseline_each(languages, server, cli):
    server.reply = lambda call: "no" if call.text in ("fr q0", "fr q1", "fr q2") else "ok"
    assert cli("baseline").code == 0
    server.reply = lambda call: "no" if call.text[-1] in "012" else "ok"
    gates = [suite["gate"] for suite in cli("gate", "--json", "-").json["suites"]]
    assert [gate["verdict"] for gate in gates] == ["regression", "pass"]


@pytest.fixture
def released(project, server, request):
    """The suite and baseline that the first release recorded, with the suite as shop.en."""
    shutil.copytree(request.config.rootpath / "tests/formats/samples/1/evals", project / "evals")
    server.reply = lambda call: "PASS" if call.body["model"] == "judge" else "delivery"
    return (project / "evals/shop.eval.yaml").rename(project / "evals/shop.en.eval.yaml")


def test_a_baseline_under_its_short_name_is_used_and_then_moved(released, cli, project):
    assert cli("gate").code == 0
    assert cli("baseline", "--update").code == 0
    assert [path.name for path in project.glob("evals/*.json")] == ["shop.en.baseline.json"]
    assert cli("gate").code == 0


@pytest.mark.parametrize("other", ["shop.fr.eval.yaml", "shop.eval.yaml"])
def test_a_baseline_that_two_suites_shared_is_not_guessed_at(released, cli, other):
    released.with_name(other).write_text(released.read_text().replace("Which team", "Quelle"))
    for name in "shop.en.eval.yaml", other:
        ran = cli("gate", f"evals/{name}")
        assert ran.code == 2 and "shop.baseline.json" in ran.err


def test_two_files_with_one_name_are_refused(feature, project):
    feature.record()
    shutil.copy(project / SUITE, project / "evals/s.eval.yml")
    assert "would share evals/s.baseline.json" in feature.gate().err


@pytest.mark.parametrize(
    "name", ["support.en.evals.yaml", "support.en.yaml", "support.en-eval.yml"]
)
def test_a_baseline_with_no_suite_stops_the_gate(languages, cli, project, name):
    cli("baseline")
    (project / "evals/support.en.eval.yaml").rename(project / "evals" / name)
    for options in (), ("--dry-run",), ("evals",):
        ran = cli("gate", *options)
        assert ran.code == 2 and f"Rename {name} to support.en.eval.yaml" in ran.err
    assert cli("gate", "evals/support.fr.eval.yaml").code == 0
