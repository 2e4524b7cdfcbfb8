import json
import signal
import subprocess
import sys
import threading

import pytest

from scripted import chat, error


def test_its_json_gives_the_limits_that_gates_will_have(feature):
    feature.fail(0, 1)
    gate = feature.record().suite["gate"]
    assert [gate[key] for key in ("baseline", "tolerance", "floor", "broke")] == [0.9, 0.1, 0.8, []]


def test_it_counts_five_fresh_runs_of_each_case_and_check(feature):
    feature.suite(checks=[{"one_of": ["yes", "no"]}, "equals"])
    feature.command("run")
    feature.fail(1, reply=["no", "yes"])
    feature.record()
    assert set(feature.calls.values()) == {5}
    case = feature.recorded["c1"]
    assert (case["passed"], case["checks"]) == ("4/5", {"equals": "4/5", "one_of": "5/5"})


def test_the_same_results_give_the_same_bytes_and_a_change_one_line(feature, project):
    feature.fail(3, reply="a private output")
    feature.record()
    before = feature.file.read_text()
    assert "private" not in before
    rows = project / "evals/s.jsonl"
    rows.write_text("\n".join(reversed(rows.read_text().splitlines())))
    feature.record()
    assert feature.file.read_text() == before
    feature.answers.clear()
    feature.record()
    pairs = zip(before.splitlines(), feature.file.read_text().splitlines(), strict=True)
    assert [new[:10] for old, new in pairs if old != new] == ['{"id":"c3"']


def test_two_branches_that_each_record_a_change_conflict_and_the_gate_says_so(feature, git):
    def commit(**keys):
        feature.suite(**keys)
        feature.record()
        git("add", "evals/s.baseline.json")
        git("commit", "-m", "record")

    commit()
    git("branch", "other")
    commit(prompt="Say: {{ input }}")
    git("checkout", "other")
    commit(model="openai:n")
    assert git("merge", "main", check=False).returncode
    ran = feature.gate()
    assert (ran.code, feature.calls.total()) == (2, 0)
    assert "s.baseline.json:2: this baseline has a merge conflict" in ran.err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            '"passed":"5/5"',
            '"passed":"7/5"',
            ':4: this is not a baseline as evalship wrote it: "7/5"',
        ),
        ('"passed":"5/5"', '"passed":5', ":4: "),
        ('"passed"', '"pased"', "pased"),
        ('"id":"c1",', '"id":"c1" ', ":5: "),
        ('"id":"c1",', '"id":"c0",', ':5: this is not a baseline as evalship wrote it: case "c0"'),
        ("]}", "", "Restore it from git"),
    ],
)
def test_a_hand_edit_gets_its_place_and_a_way_out(feature, old, new, message):
    feature.cases(3)
    feature.record()
    feature.file.write_text(feature.file.read_text().replace(old, new, 1))
    for ran in feature.gate(), feature.command("baseline"):
        assert (ran.code, feature.calls.total()) == (2, 0)
        assert message in ran.err
    feature.record("--accept")
    assert feature.gate().code == 0


def test_a_newer_format_is_refused_and_never_overwritten(feature):
    feature.file.write_text('{"format": 99, "cases": "anything"}')
    for ran in feature.gate(), feature.command("baseline", "--accept"):
        assert ran.code == 2 and "Upgrade evalship" in ran.err


def test_a_windows_checkout_or_a_formatter_changes_nothing(feature, write):
    files = {"evals/p.txt": "Answer.\nQ: {{ input }}\n", "evals/no.txt": "maybe\nperhaps\n"}
    for name, text in files.items():
        write(name, text)
    feature.suite(prompt={"file": "p.txt"}, checks=["equals", {"forbid": {"file": "no.txt"}}])
    feature.record()
    files["evals/s.baseline.json"] = json.dumps(json.loads(feature.file.read_text()), indent=2)
    for name, text in files.items():
        write(name, text.replace("\n", "\r\n").encode("utf-8-sig"))
    ran = feature.gate()
    assert (ran.code, ran.gate["changed"], ran.gate["changed_checks"]) == (0, [], {})


def test_an_unanswered_run_is_tried_again_and_not_counted(feature):
    feature.fail(0, reply=[error(503), error(503), "yes"])
    feature.record()
    assert (feature.recorded["c0"]["passed"], feature.calls["c0"]) == ("5/5", 7)


def test_cases_that_stay_unanswered_write_nothing(feature):
    feature.fail(0, reply=error(503))
    ran = feature.command("baseline", "--accept")
    assert (ran.code, feature.file.exists(), feature.calls["c0"]) == (3, False, 10)
    assert "1 case stayed unanswered" in ran.err


def test_a_score_of_zero_needs_accept(feature):
    feature.fail(*range(20))
    assert (feature.command("baseline").code, feature.file.exists()) == (1, False)
    feature.record("--accept")


@pytest.mark.parametrize("mode", [[], ["--update"], ["--add"]])
def test_a_loss_is_taken_on_purpose_or_not_at_all(feature, mode):
    feature.record()
    before = feature.file.read_bytes()
    feature.fail(2)
    ran = feature.command("baseline", *mode)
    assert (ran.code, ran.suite["gate"]["broke"], feature.file.read_bytes()) == (1, ["c2"], before)
    assert "Given up" in feature.record("--accept", *mode).err
    assert feature.gate().code == 0


def test_update_measures_in_full_only_new_edited_and_flipped_cases(feature):
    feature.fail(0, 1)
    feature.fail(2, reply=["no", "yes", "no", "yes"])
    feature.record()
    feature.fail(0, reply="yes")
    feature.cases(21, c5={"input": "again c5"}, c19={"id": "renamed"})
    feature.record("--update")
    full = {id for id, calls in feature.calls.items() if calls > 1}
    assert (full, feature.calls.total()) == ({"c0", "c5", "c20"}, 21 + 3 * 4)
    passed = {id: case["passed"] for id, case in feature.recorded.items()}
    assert (passed["c0"], passed["c2"], "c19" in passed) == ("5/5", "3/5", False)


def test_update_measures_a_new_check_and_forgets_a_removed_one(feature):
    feature.record()
    feature.suite(checks=["equals", {"max_words": 2}])
    feature.record("--update")
    assert feature.recorded["c0"]["checks"] == {"equals": "5/5", "max_words": "5/5"}
    feature.suite()
    feature.record("--update")
    assert (feature.recorded["c0"]["checks"], feature.calls.total()) == ({"equals": "5/5"}, 20)


def test_add_widens_the_tolerance_by_what_differs_between_days(feature):
    def two_days(*second):
        feature.file.unlink(missing_ok=True)
        for day, options in (["yes"] * 4 + ["no"], []), (list(second), ["--add", "--accept"]):
            feature.fail(*range(20), reply=day)
            feature.record(*options)
        return feature.gate().gate

    alike, unlike = two_days(*["yes"] * 4, "no"), two_days("yes", "yes", "no")
    assert feature.recorded["c0"]["passed"] == "4/5 2/5"
    assert (unlike["days"], unlike["runs"], unlike["baseline"]) == (2, 10, 0.6)
    assert unlike["tolerance"] > 1.5 * alike["tolerance"]


def test_what_cannot_be_recorded_is_refused_before_any_call(feature):
    def refused(*options):
        return (feature.command("baseline", *options).code, feature.calls.total()) == (2, 0)

    assert refused("--runs", "4") and refused("--add") and refused("--update")
    assert refused("--model", "openai:a", "--model", "openai:b")
    feature.record()
    feature.suite(prompt="Other: {{ input }}")
    assert refused("--add")


def test_a_dry_run_counts_the_calls_and_makes_none(feature):
    ran = feature.command("baseline", "--dry-run")
    assert (ran.suite["calls"], feature.calls.total(), feature.file.exists()) == (100, 0, False)


@pytest.mark.parametrize(("command", "answered"), [("baseline", 3), ("gate", 3), ("gate", 21)])
def test_an_interrupted_run_never_passes_or_becomes_the_baseline(feature, command, answered):
    feature.record()
    before, stuck = feature.file.read_bytes(), threading.Event()
    feature.server.script(*["no", *["yes"] * 19, "no"][:answered])
    feature.server.reply = lambda call: stuck.set() or chat("yes", delay=60)
    code = "from evalship.cli.main import script; script()"
    arguments = [sys.executable, "-c", code, command, "--concurrency", "1", "--json", "-"]
    summary = feature.file.with_name("summary.md")
    arguments += ["--markdown", summary] if command == "gate" else []
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as process:
        assert stuck.wait(60)
        process.send_signal(signal.SIGINT)
        [suite] = json.loads(process.communicate(timeout=30)[0])["suites"]
    assert (process.returncode, suite["complete"], "gate" in suite) == (130, False, False)
    assert (len(suite["cases"]), feature.file.read_bytes()) == (min(answered, 20), before)
    if command == "gate":
        assert "a partial run never passes" in summary.read_text()
