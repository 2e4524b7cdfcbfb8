"""`baseline --update` after a gate: what it reuses, what it accepts, and merges."""

import json
import re
import shutil
import time

import pytest

from scripted import as_json, chat, error

NEW = "Think: {{ input }}"


def edit(feature, fixed=(), broke=(), prompt=NEW):
    """A new prompt that changes these cases. The old one keeps its answers."""
    old, word = feature.server.reply, prompt.split()[0]
    answers = {f"c{at}": "yes" for at in fixed} | {f"c{at}": "nope" for at in broke}

    def reply(call):
        usual = old(call)
        return answers.get(call.text.split()[-1], usual) if word in call.text else usual

    feature.server.reply = reply
    feature.suite(prompt=prompt)


@pytest.fixture
def recorded(feature):
    """Forty cases, of which the first twenty fail."""
    feature.cases(40)
    feature.fail(*range(20))
    feature.record()
    return feature


@pytest.fixture
def commit(git):
    def commit():
        git("add", "evals")
        git("commit", "-m", "Record")

    return commit


@pytest.mark.parametrize("gated", [True, False])
def test_a_better_change_needs_no_accept_and_names_each_case_given_up(recorded, gated):
    edit(recorded, range(20), range(20, 26))
    if gated:
        ran = recorded.gate()
        assert ran.code == 1 and "evalship baseline evals/s.eval.yaml --update\n" in ran.err
    assert recorded.command("baseline").code == 1
    ran = recorded.record("--update")
    assert all(f"[c{at}] passed 5/5 → 0/5" in ran.err for at in range(20, 26))
    assert "Better overall. It gains 20 cases and gives up 6" in ran.err
    assert (recorded.calls["c39"], ran.suite["calls"]) == (not gated, recorded.calls.total())
    assert [recorded.recorded[id]["passed"] for id in ("c0", "c20", "c39")] == ["5/5", "0/5", "5/5"]
    assert recorded.gate().code == 0


def test_any_other_loss_is_refused_at_no_cost_and_then_accepted_cheaply(recorded):
    edit(recorded, [0, 1], [20, 21])
    before = recorded.file.read_bytes()
    recorded.gate()
    ran = recorded.command("baseline", "--update")
    assert (ran.code, recorded.calls.total(), recorded.file.read_bytes()) == (1, 0, before)
    assert ran.suite["gate"]["broke"] == ["c20", "c21"]
    recorded.record("--update", "--accept")
    assert set(recorded.calls) <= {"c0", "c1", "c20", "c21"}
    assert recorded.gate().code == 0


def test_a_better_change_that_costs_too_much_still_needs_accept(feature):
    def priced(price):
        model = {"id": "openai:m", "price": {"input": price, "output": 0}}
        feature.suite(model=model, gate={"max_cost_increase": 0.1})

    priced(1)
    feature.fail(*range(15))
    feature.record()
    feature.answers.clear()
    priced(2)
    assert feature.gate().gate["balance"] == "better"
    assert feature.command("baseline", "--update").code == 1


def test_a_better_change_that_is_too_slow_still_needs_accept(feature):
    feature.suite(gate={"max_latency_increase": 0})
    feature.fail(*range(15))
    feature.record()
    baseline = json.loads(feature.file.read_text())
    for case in baseline["cases"]:  # Leave nothing to the speed of this machine.
        case["latency"] = [0.001, 0]
    feature.file.write_text(json.dumps(baseline))
    feature.server.reply = lambda call: chat("no" if "c19" in call.text else "yes", delay=0.06)
    assert feature.gate().gate["balance"] == "better"
    assert feature.command("baseline", "--update").code == 1


def test_reusing_a_gate_leaves_its_stored_run_as_it_was(recorded, project):
    edit(recorded, range(20), [20])
    recorded.gate()
    stored = {path: path.read_bytes() for path in project.rglob("runs/*/*")}
    recorded.record("--update")
    assert stored and {path: path.read_bytes() for path in project.rglob("runs/*/*")} == stored


@pytest.mark.parametrize(
    "since",
    ["prompt", "check", "case", "model", "setting", "hour", "cache", "outage", "damage", "pruned"],
)
def test_a_gate_is_not_reused_if_its_runs_may_be_out_of_date(recorded, project, monkeypatch, since):
    if since == "outage":
        recorded.fail(0, reply=[error(503), "no"])
    recorded.gate(*["--cache"] * (since == "cache"))
    later = time.time() + 3601
    changes = {
        "prompt": lambda: recorded.suite(prompt=NEW),
        "check": lambda: recorded.suite(checks=["contains"]),
        "case": lambda: recorded.cases(40, c30={"critical": True}),
        "setting": lambda: recorded.suite(gate={"max_broke": 1}),
        "hour": lambda: monkeypatch.setattr(time, "time", lambda: later),
        "damage": lambda: next(project.rglob("gates/*.json")).write_text("{"),
        "pruned": lambda: [path.unlink() for path in project.rglob("runs/*/*.jsonl")],
    }
    changes.get(since, list)()
    recorded.record("--update", *["--model=openai:n"] * (since == "model"))
    assert len(recorded.calls) == 40


def test_an_earlier_gate_is_not_reused_after_one_that_proved_nothing(recorded):
    assert recorded.gate().code == 0
    recorded.fail(30, reply=["no", error(503)])
    assert recorded.gate().code == 3
    recorded.fail(30)
    assert recorded.command("baseline", "--update").code == 1


def test_an_apps_gate_is_never_reused(feature, write):
    write("evals/app.py", "def answer(text):\n    return open('evals/answer.txt').read()")
    write("evals/answer.txt", "yes")
    feature.suite(target={"python": "app.py:answer"})
    feature.record()
    assert feature.gate().code == 0
    write("evals/answer.txt", "no")
    assert feature.command("baseline", "--update").code == 1


def test_a_drifted_case_keeps_its_record(recorded, commit):
    commit()
    recorded.fail(38, 39)
    edit(recorded, range(20), [20, 21, 22])
    ran = recorded.gate("--base", "main")
    assert (ran.gate["drifted"], ran.gate["balance"]) == (["c38", "c39"], "better")
    top = ran.err.partition("\nBroke (3)")[0]
    assert "Your change broke 3 cases" in top and "The provider broke 2 cases: [c38], [c39]" in top
    assert "--update" in top
    assert "old       yes\n    new       nope" in ran.err and "+ user: Think: " in ran.err
    recorded.record("--update")
    assert [recorded.recorded[id]["passed"] for id in ("c20", "c38")] == ["0/5", "5/5"]


@pytest.mark.parametrize("before", ["nothing", "a plain gate", "the same gate"])
def test_the_step_that_ci_prints_spares_a_drifted_case_on_any_machine(
    recorded, commit, cli, project, before
):
    commit()
    recorded.fail(38, 39)
    edit(recorded, range(20), [20])
    [step] = re.findall(r"evalship (baseline .*)", recorded.gate("--base", "main").err)
    if before != "the same gate":
        shutil.rmtree(next(project.rglob("gates")))
    if before == "a plain gate":
        recorded.gate()
    recorded.calls.clear()
    ran = cli(*step.split(), "--json", "-")
    assert (ran.code, ran.suite["calls"]) == (0, recorded.calls.total())
    assert recorded.calls["c30"] == (before != "the same gate")
    assert [recorded.recorded[id]["passed"] for id in ("c20", "c38")] == ["0/5", "5/5"]


def test_the_headline_credits_a_change_with_none_of_the_providers_fixes(recorded, commit):
    commit()
    recorded.answers.clear()
    edit(recorded, broke=[20])
    ran = recorded.gate("--base=main")
    assert (
        ran.err.splitlines()[2] == "Regression: 1 broke" and "Not counted as a gain: 20" in ran.err
    )


def test_the_breaks_that_the_old_version_passes_are_shown_first(recorded, commit):
    commit()
    recorded.fail(20, 21, 22)
    edit(recorded, broke=[23])
    ran = recorded.gate("--base=main", "--model=openai:m")
    assert "Your change broke 1 case" in ran.err
    assert "[c23]" in ran.err.partition("Broke (4)\n")[2].splitlines()[0]
    assert "can excuse no failure" in ran.err
    recorded.fail(20, 21, 22, reply="yes")
    assert "can excuse no failure" not in recorded.gate("--base=main", "--model=openai:m").err


def test_a_critical_case_that_drifted_is_put_down_to_the_provider(feature, commit):
    feature.cases(20, c1={"critical": True})
    feature.record()
    commit()
    feature.fail(1)
    ran = feature.gate("--base=main")
    assert ran.code == 1 and "The provider is the likely cause for 1" in ran.err


def test_nothing_is_recorded_on_a_day_when_the_old_version_fails_too(recorded, commit):
    commit()
    before = recorded.file.read_bytes()
    recorded.fail(*range(20, 38))
    assert "evalship gate evals/s.eval.yaml --base=main\n" in recorded.gate("--base=main").err
    ran = recorded.command("baseline", "--update", "--accept", "--base=main")
    assert (ran.code, recorded.file.read_bytes()) == (3, before)
    assert "Try again: evalship baseline evals/s.eval.yaml --update --base=main" in ran.err
    assert recorded.command("baseline", "--base=main").code == 2


def test_a_low_score_that_is_the_providers_is_not_recorded(feature, commit):
    feature.cases(40)
    feature.fail(*range(30), reply=["no", *["yes"] * 2, "no", "yes"])
    feature.record()
    commit()
    before = feature.recorded
    feature.fail(*range(30))
    feature.suite(prompt=NEW)
    ran = feature.gate("--base=main")
    assert ran.code == 0 and "--update --base=main" in ran.err
    assert "The provider's breaks do not count." in ran.err
    feature.record("--update")
    assert feature.recorded == before


@pytest.mark.parametrize("flaky_fell", [False, True])
def test_flaky_cases_are_measured_again_only_if_the_breaks_do_not_explain_the_fall(
    feature, flaky_fell
):
    feature.cases(60)
    feature.fail(*range(30), reply=["no", "no", "yes"])
    feature.record()
    feature.fail(*range(30 if flaky_fell else 12), *range(30, 55))
    feature.record("--update", "--accept")
    assert (feature.calls["c0"], feature.calls["c30"]) == (5 if flaky_fell else 1, 5)
    assert feature.gate().code == 0


def test_the_reviewer_sees_the_gain_the_reason_and_both_answers(recorded, commit, project):
    recorded.record("--update", "--reason", "An older reason")
    commit()
    edit(recorded, range(20), [20])
    for _ in range(2):
        recorded.record("--update", "--reason", "Reasoning\nhelps ``` <b>")
    assert json.loads(recorded.file.read_text())["reasons"][1:] == ["Reasoning helps ``` <b>"]
    ran = recorded.gate("--base", "main", "--markdown", "r.md", "--html", "r.html")
    comment, page = ((project / name).read_text() for name in ("r.md", "r.html"))
    assert (ran.code, ran.gate["balance"], ran.gate["base_score"]) == (0, "better", 0.5)
    for report in ran.err, comment, page:
        assert "Better overall, and the gate passes: 20 fixed, 1 given up" in report
        assert "gains 20 cases and gives up 1: the score goes from 50% to 97.5%" in report
        assert "Reason given: Reasoning helps" in report and "An older" not in report
    assert (
        "[c20] given up, passed 5/5 → 0/5\n  expected  yes\n  old       yes\n  new       nope"
        in comment
    )
    assert comment.count("[c20]") == ran.err.count("[c20]") == 1
    assert "helps ```" not in comment and "&lt;b&gt;" in page


def test_a_recorded_gain_does_not_pay_for_a_later_break(recorded, commit):
    commit()
    edit(recorded, range(20))
    recorded.record("--update")
    edit(recorded, broke=[30], prompt="Really Think: {{ input }}")
    assert recorded.gate("--base", "main").gate["balance"] == "level"
    assert recorded.command("baseline", "--update").code == 1


@pytest.mark.parametrize("reason", [" ", "why " * 100])
def test_a_reason_that_is_blank_or_too_long_is_refused(feature, reason):
    ran = feature.command("baseline", "--reason", reason)
    assert (ran.code, feature.calls.total()) == (2, 0) and "--reason" in ran.err


class TestMerge:
    @pytest.fixture(autouse=True, params=["merge", "diff3"])
    def conflict(self, request, feature, git, commit):
        """Two branches that each gave up a case, and one that added a case and fixed another."""

        def record(prompt, failing, cases, *reason):
            feature.answers.clear()
            feature.fail(*failing)
            feature.cases(cases)
            feature.suite(prompt=prompt + "{{ input }}")
            feature.record("--accept", *reason)
            commit()

        record("Q: ", [15], 20)
        git("branch", "other")
        record("Say: ", [2], 21, "--reason", "Ours")
        git("checkout", "other")
        record("Tell: ", [3, 15], 20, "--reason", "Theirs")
        assert git(
            "-c", f"merge.conflictStyle={request.param}", "merge", "main", check=False
        ).returncode
        feature.suite(prompt="Say and tell: {{ input }}")
        feature.answers.clear()
        feature.fail(2, 3)

    def test_it_keeps_the_losses_that_either_side_accepted(self, feature):
        assert "`evalship baseline --update` resolves it" in feature.gate().err
        assert "git add" in feature.record("--update").err
        passed = {id: case["passed"] for id, case in feature.recorded.items()}
        assert {id for id in passed if passed[id] != "5/5"} == {"c2", "c3"} and len(passed) == 21
        assert feature.calls.total() == 21
        assert json.loads(feature.file.read_text())["reasons"] == ["Theirs", "Ours"]
        assert feature.gate().code == 0

    @pytest.mark.parametrize("case", [4, 15, 20])
    def test_it_refuses_a_new_loss(self, feature, case):
        before = feature.file.read_bytes()
        feature.fail(case)
        ran = feature.command("baseline", "--update")
        assert (ran.code, ran.suite["gate"]["broke"]) == (1, [f"c{case}"])
        assert feature.file.read_bytes() == before
        feature.record("--update", "--accept")

    def test_a_side_that_is_damaged_is_refused_at_its_line(self, feature):
        lines = feature.file.read_text().split("\n")
        at = next(at for at, line in enumerate(lines) if '"c7"' in line)
        lines[at] = lines[at].replace("5/5", "7/5")
        feature.file.write_text("\n".join(lines))
        ran = feature.command("baseline", "--update")
        assert (ran.code, feature.calls.total()) == (2, 0)
        assert "this is not a baseline as evalship wrote it" in ran.err


@pytest.mark.parametrize("has_ancestor", [True, False])
def test_one_sides_fixes_in_a_conflict_pay_for_no_loss(recorded, git, commit, has_ancestor):
    def branch(name, failing):
        git("checkout", "-b", name, "main")
        recorded.answers.clear()
        recorded.fail(*failing)
        recorded.suite(prompt=name + " {{ input }}")
        recorded.record("--update")
        commit()

    commit()
    branch("most", range(10))
    branch("one", range(1, 20))
    assert git("merge", "most", check=False).returncode
    # Git would merge some of these lines itself, so put each side's whole file in the conflict.
    ours, theirs = (git("show", f":{n}:evals/s.baseline.json").stdout for n in (2, 3))
    recorded.file.write_bytes(b"<<<<<<< a\n%b=======\n%b>>>>>>> b\n" % (ours, theirs))
    if not has_ancestor:
        git("add", "evals")
    recorded.suite(prompt=NEW)
    for loss in [30, 15] if has_ancestor else [30]:
        recorded.answers.clear()
        recorded.fail(*range(1, 10), loss)
        ran = recorded.command("baseline", "--update")
        assert (ran.code, ran.suite["gate"]["broke"]) == (1, [f"c{loss}"])
    recorded.fail(loss, reply="yes")
    recorded.record("--update")
    assert sum(case["passed"] == "5/5" for case in recorded.recorded.values()) == 31


def test_the_night_still_names_a_new_served_model_after_its_breaks_were_spared(feature, commit):
    def serve(name, failing):
        def reply(call):
            message = {"role": "assistant", "content": "no" if failing in call.text else "yes"}
            choice = {"message": message, "finish_reason": "stop"}
            return as_json({"model": name, "choices": [choice]})

        feature.server.reply = reply

    serve("m-march", "none")
    feature.record()
    commit()
    serve("m-june", "c7")
    feature.suite(prompt=NEW)
    feature.record("--update", "--base=main")
    ran = feature.gate()
    assert ran.gate["broke"] == ["c7"] and "from m-march to m-june" in ran.err


def test_a_gate_names_a_served_model_that_has_changed(feature):
    def serve(name, text):
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        feature.server.reply = as_json({"model": name, "choices": [choice]})

    serve("m-march", "yes")
    feature.record()
    assert feature.gate().gate["served_models"] == {}
    serve("m-june", "no")
    ran = feature.gate()
    assert ran.code == 1 and "the model behind openai:m, from m-march to m-june" in ran.err
    assert feature.gate("--model", "openai:n").gate["served_models"] == {}
    feature.record("--update", "--accept")
    assert feature.gate().gate["served_models"] == {}
