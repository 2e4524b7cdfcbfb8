import json

import msgspec
import pytest

import evalship
from evalship.evals import GateResult
from scripted import chat, error


def test_an_unchanged_suite_passes_on_one_fresh_call_a_case(feature):
    feature.fail(0, 1)
    feature.record()
    ran = feature.gate()
    assert (ran.code, ran.gate["verdict"]) == (0, "pass")
    assert [ran.gate[key] for key in ("baseline", "tolerance", "floor")] == [0.9, 0.1, 0.8]
    assert feature.calls.total() == ran.suite["calls"] == 20
    assert feature.server.calls[-1].headers["cache-control"] == "no-store"
    assert "can detect a break in any one of 18 steady cases" in ran.err


def test_one_broken_case_fails_the_gate_and_the_report_shows_it(feature):
    feature.cases(200)
    feature.record()
    feature.fail(7, reply="certainly not")
    ran = feature.gate()
    assert (ran.code, ran.gate["verdict"], ran.gate["broke"]) == (1, "regression", ["c7"])
    assert feature.calls.total() == ran.suite["calls"] == 204
    for text in "[c7] passed 5/5 → 0/5", "expected  yes", "got       certainly not":
        assert text in ran.err
    assert "prompt, params, model names and checks are unchanged" in ran.err
    assert "evalship baseline evals/s.eval.yaml --update --accept" in ran.err


def test_a_changed_prompt_is_named(feature):
    feature.record()
    feature.suite(prompt="Question: {{ input }}")
    feature.fail(3)
    ran = feature.gate()
    assert ran.gate["changed"] == ["prompt"]
    assert "the model or the app moved" not in ran.err
    assert feature.gate("--model", "openai:n").gate["changed"] == ["prompt", "models"]


def test_a_flaky_case_passes_the_gate_but_its_retry_does_not_replace_the_failure(feature):
    feature.record()
    feature.fail(3, reply=["no", "no", "yes"])
    ran = feature.gate()
    assert (ran.code, ran.gate["flaky"], ran.gate["broke"]) == (0, ["c3"], [])
    assert (ran.suite["passed"], ran.gate["score"], feature.calls["c3"]) == (19, 0.95, 3)


def test_a_noisy_baseline_takes_more_reruns_to_confirm_a_break(feature):
    for at in range(10, 20):
        feature.fail(at, reply=["no", "yes", "no", "yes"])
    feature.fail(0, reply=["no", "yes"])
    feature.record()
    feature.fail(0)
    assert feature.gate().gate["broke"] == ["c0"]
    assert 10 < feature.calls["c0"] < 25


def test_fixes_do_not_cancel_breaks(feature):
    feature.fail(0, 1, 2, 3)
    feature.record()
    feature.answers.clear()
    feature.fail(10, 11, 12)
    ran = feature.gate()
    assert (ran.code, ran.gate["failed_rules"]) == (1, ["broke"])
    assert "3 broke, 4 fixed" in ran.err


def test_a_case_that_gives_no_output_loses_the_checks_that_it_had(feature):
    feature.suite(checks=[{"one_of": ["yes", "no"]}, "equals"])
    feature.fail(0)
    feature.fail(1, reply=[error(400), "no"])
    feature.record()
    assert feature.recorded["c1"]["checks"]["one_of"] == "4/5"
    feature.fail(0, reply=error(400))
    ran = feature.gate()
    assert (ran.code, ran.gate["broke"]) == (1, ["c0"])
    assert "one_of passed 5/5 → 0/5" in feature.record("--update", "--accept").err
    assert feature.gate().code == 0


def test_the_tolerance_is_never_more_than_there_is_to_lose(feature):
    feature.cases(1)
    feature.record()
    gate = feature.gate().gate
    assert [gate[key] for key in ("baseline", "tolerance", "floor")] == [1, 1, 0]


def test_a_critical_case_that_fails_once_is_not_also_called_flaky(feature):
    feature.cases(3, c0={"critical": True})
    feature.record()
    feature.fail(0, reply=["no", "yes"])
    gate = feature.gate().gate
    assert (gate["critical"], gate["flaky"]) == (["c0"], [])


def test_each_suggested_command_keeps_the_model(feature):
    feature.record()
    feature.fail(*range(10))
    for name in "gate", "baseline":
        printed = feature.command(name, "--model", "openai:other").err.splitlines()
        suggested = [line for line in printed if ": evalship " in line]
        assert suggested and all("s.eval.yaml --model=openai:other" in s for s in suggested)


def test_fixed_cases_are_said_to_be_unprotected(feature):
    feature.fail(0)
    feature.record()
    feature.answers.clear()
    ran = feature.gate()
    assert (ran.code, ran.gate["fixed"]) == (0, ["c0"])
    assert "unprotected until: evalship baseline evals/s.eval.yaml --update" in ran.err


def test_a_case_that_always_failed_cannot_lose_another_check_unnoticed(feature):
    checks = [{"equals": None, "at": key, "name": key} for key in ("address", "total")]
    feature.suite(checks=checks)
    right = {"address": "1 High St", "total": "9.50"}
    feature.cases(4, expect=right)
    feature.fail(1, 2, 3, reply=json.dumps(right))
    feature.fail(0, reply=json.dumps({**right, "address": "?"}))
    feature.record()
    assert feature.gate().code == 0
    feature.fail(0, reply=json.dumps({"address": "?", "total": "0"}))
    ran = feature.gate()
    [failure] = ran.gate["failures"]
    assert (ran.code, failure["checks"]) == (1, ["total"])
    assert "address" not in failure["reason"]


def test_many_cases_that_each_flake_once_are_a_regression(feature):
    feature.cases(60)
    for at in range(30, 60):
        feature.fail(at, reply=["no", "yes", "no", "yes"])
    feature.record()
    for at in range(6):
        feature.fail(at, reply=["no", "yes"])
    ran = feature.gate()
    assert (ran.code, ran.gate["failed_rules"], ran.gate["broke"]) == (1, ["flips"], [])
    assert "--add" in ran.err


def test_a_certain_verdict_spends_few_calls(feature):
    feature.cases(150)
    feature.record()
    feature.fail(*range(150))
    ran = feature.gate()
    assert (ran.code, len(ran.gate["broke"]), feature.calls.total()) == (1, 150, 250)
    assert len(ran.err.splitlines()) < 35
    assert feature.gate("--all").err.count("expected  yes") == 150


@pytest.mark.parametrize("new", [False, True])
def test_a_critical_case_must_pass_five_runs(feature, new):
    feature.cases(19 if new else 20)
    feature.record()
    feature.cases(20, c19={"critical": True})
    assert (feature.gate().code, feature.calls["c19"]) == (0, 5)
    feature.fail(19, reply=["yes", "yes", error(500), "yes", "yes", "nope"])
    ran = feature.gate()
    assert (ran.code, ran.gate["critical"]) == (1, ["c19"])
    assert "got       nope" in ran.err
    feature.fail(19, reply=["yes", error(500)])
    assert feature.gate().code == 3


def test_a_written_tolerance_is_exact_and_turns_off_reruns(feature):
    feature.suite(gate={"tolerance": 0.1, "runs": 1})
    feature.fail(0, 1, 2, 3)
    feature.record()
    feature.fail(4, 5)
    ran = feature.gate()
    assert (ran.code, ran.suite["passed"], ran.gate["floor"]) == (0, 14, 0.7)
    assert (feature.calls.total(), ran.gate["broke"]) == (20, ["c4", "c5"])
    assert "written tolerance" in ran.err
    feature.fail(6)
    assert feature.gate().code == 1
    feature.suite()
    assert (feature.gate().code, feature.calls.total()) == (2, 0)


def test_max_broke_loosens_only_the_rule_of_breaks(feature):
    feature.suite(gate={"max_broke": 1})
    feature.record()
    feature.fail(0)
    ran = feature.gate()
    assert (ran.code, ran.gate["broke"]) == (0, ["c0"])
    feature.fail(1)
    assert feature.gate().code == 1
    feature.suite(gate={"max_broke": 10})
    feature.fail(2)
    assert "floor" in feature.gate().gate["failed_rules"]


@pytest.mark.parametrize("down", [1, 20])
def test_unanswered_cases_that_decide_the_verdict_leave_it_unmeasured(feature, down):
    feature.record()
    feature.fail(*range(down), reply=error(503))
    ran = feature.gate()
    assert (ran.code, ran.gate["verdict"], ran.gate["broke"]) == (3, "unmeasured", [])
    assert feature.calls.total() <= 21
    assert "provider_error" in ran.err


def test_unanswered_cases_that_decide_nothing_do_not_stop_a_verdict(feature):
    feature.fail(0)
    feature.record()
    feature.fail(0, reply=error(503))
    feature.fail(1, reply=[error(503), "yes"])
    assert feature.gate().code == 0
    feature.fail(*range(10), reply=error(503))
    feature.fail(15)
    ran = feature.gate()
    assert (ran.code, ran.gate["broke"]) == (1, ["c15"])


def test_an_outage_during_the_reruns_confirms_nothing(feature):
    feature.record()
    feature.fail(0, reply=["no", error(503)])
    assert feature.gate().code == 3


def test_a_fallback_models_reply_is_unanswered(feature):
    feature.suite(model=["openai:m", "openai:spare"])
    feature.record()
    feature.server.reply = lambda call: error(503) if call.body["model"] == "m" else "yes"
    assert feature.gate().gate["verdict"] == "unmeasured"
    assert feature.command("baseline", "--accept").code == 3


def test_scores_are_compared_on_the_cases_that_both_sides_have(feature):
    feature.record()
    feature.cases(20, c0={"expect": "no"}, c1={"id": "new", "expect": "no"}, c2={"tags": ["a"]})
    feature.suite(checks=["equals", {"max_words": 3}])
    ran = feature.gate()
    assert (ran.code, ran.gate["score"], ran.gate["compared"]) == (0, 1, 18)
    assert [ran.gate[key] for key in ("edited", "added", "removed")] == [["c0"], ["new"], ["c1"]]
    assert 'check "max_words" (added)' in ran.err


def test_under_half_of_the_cases_left_is_refused_before_any_call(feature):
    feature.record()
    feature.cases(10)
    assert feature.gate().code == 0
    feature.cases(9)
    ran = feature.gate()
    assert (ran.code, feature.calls.total()) == (2, 0)
    assert "only 9 of this baseline's 20 cases" in ran.err


def test_a_missing_baseline_stops_every_suite_before_any_call(feature, cli, write):
    feature.record()
    write("evals/t.eval.yaml", "extends: s.eval.yaml")
    feature.calls.clear()
    ran = cli("gate")
    assert (ran.code, feature.calls.total()) == (2, 0)
    assert "evalship baseline evals/t.eval.yaml" in ran.err
    assert cli("baseline", "evals/t.eval.yaml").code == cli("gate").code == 0


def test_the_cache_may_answer_the_first_run_but_never_a_rerun(feature):
    feature.record()
    feature.fail(0, reply=["no", "yes"])
    feature.command("run")
    ran = feature.gate("--cache")
    assert (ran.code, ran.gate["flaky"], dict(feature.calls)) == (0, ["c0"], {"c0": 1})


def test_new_recorded_outputs_are_gated_not_taken_for_edited_cases(feature):
    feature.suite(target={"recorded": "output"}, model=None, prompt=None)
    outputs = {f"c{at}": {"output": "yes", "took": "1.1"} for at in range(3)}
    feature.cases(3, **outputs)
    feature.record()
    feature.cases(3, **{**outputs, "c1": {"output": "no", "took": "0.9"}})
    assert feature.gate().gate["broke"] == ["c1"]


def test_base_lists_a_loss_that_was_accepted(feature, git):
    git("commit", "--allow-empty", "-m", "start")
    feature.record()
    assert "HEAD has no baseline" in feature.gate("--base", "HEAD").err
    git("add", "evals")
    git("commit", "-m", "baseline")
    feature.fail(4)
    feature.cases(19)
    feature.suite(checks=["contains"])
    feature.record("--accept")
    ran = feature.gate("--base", "main")
    given_up = [(loss["id"], loss["kind"]) for loss in ran.gate["given_up"]]
    assert (ran.code, given_up) == (0, [("c4", "worse"), ("c19", "removed")])
    assert "[c4] passed 5/5 → 0/5" in ran.err
    assert 'gave up 1 edited or removed case, check "equals" (removed)' in ran.err
    for ref in "mian", "--help":
        assert (feature.gate(f"--base={ref}").code, feature.calls.total()) == (2, 0)


def test_hostile_text_is_harmless_in_the_terminal(feature):
    evil = "\x1b[2J\0[/red]\n::error::x"
    feature.cases(5, c0={"id": evil, "input": f"{evil} c0"})
    feature.record()
    feature.fail(0, reply=evil)
    for ran in feature.gate(), feature.command("baseline"), feature.record("--accept"):
        assert "[/red]" in ran.err
        assert not any(text in ran.err for text in ("\x1b", "\0", "\n::"))


def test_the_verdict_survives_json_and_is_the_same_from_python(feature):
    feature.record()
    feature.fail(0)
    gate = evalship.gate("evals/s.eval.yaml").gate
    assert gate.broke == ["c0"]
    assert msgspec.convert(feature.gate().gate, GateResult) == gate


class TestJudges:
    @pytest.fixture(autouse=True)
    def judged(self, feature):
        self.fails = lambda text: False
        answer = feature.server.reply

        def reply(call):
            if call.body["model"] != "judge":
                return answer(call)
            return "FAIL" if self.fails(json.dumps(call.body["messages"])) else "PASS"

        feature.server.reply = reply
        feature.cases(6)
        self.ask(feature, "Is it polite?")

    def ask(self, feature, question):
        judge = {"name": "tone", "question": question, "model": "openai:judge"}
        feature.suite(checks=["equals"], judges=[judge])

    def test_a_judge_is_a_check(self, feature):
        feature.record()
        self.fails = lambda text: "c2" in text
        ran = feature.gate()
        assert (ran.code, ran.gate["failures"][0]["checks"]) == (1, ["tone"])

    def test_a_judge_that_did_not_run_has_not_failed(self, feature):
        feature.fail(0, reply=["no", "no", *["yes"] * 9])
        feature.record("--runs", "10")
        assert feature.recorded["c0"]["checks"] == {"equals": "8/10", "tone": "8/8"}
        feature.fail(0)
        assert (feature.gate().code, feature.calls["c0"]) == (0, 1)

    def test_a_changed_judge_is_named_and_not_taken_for_a_regression(self, feature):
        feature.record()
        self.ask(feature, "Is it very polite?")
        self.fails = lambda text: "c5" not in text
        ran = feature.gate()
        assert (ran.code, ran.gate["broke"], ran.gate["unanswered"]) == (3, [], [])
        assert len(ran.gate["rejudged"]) == 5
        assert 'judge "tone" (edited)' in ran.err and "the app moved" not in ran.err
        assert feature.command("baseline").code == 1
        feature.fail(5)
        assert feature.gate().gate["broke"] == ["c5"]

    def test_a_softer_judge_fixes_nothing(self, feature):
        self.fails = lambda text: "c2" in text
        feature.record()
        self.ask(feature, "Is it English?")
        self.fails = lambda text: False
        ran = feature.gate()
        assert (ran.code, ran.gate["fixed"]) == (0, [])


def tokens(number):
    return chat("yes", usage={"prompt_tokens": 10, "completion_tokens": number})


class TestSpending:
    @pytest.fixture(autouse=True)
    def priced(self, feature):
        self.models = {"m": {"id": "openai:m", "price": {"input": 0, "output": 1000}}}
        feature.suite(model="m", models=self.models, gate={"max_cost_increase": 0.2})
        feature.cases(4)
        feature.server.reply = tokens(100)

    def test_cost_may_rise_only_as_far_as_written(self, feature):
        feature.record()
        feature.server.reply = tokens(119)
        assert feature.gate().code == 0
        feature.server.reply = tokens(125)
        ran = feature.gate()
        assert (ran.code, ran.gate["failed_rules"]) == (1, ["cost"])
        assert feature.command("baseline", "--update").code == 1
        feature.record("--update", "--accept")
        assert feature.gate().code == 0

    def test_cost_that_always_varied_widely_is_noise(self, feature):
        feature.server.script(*[tokens(number) for number in [20, 180, 100] * 7][:20])
        feature.record("--concurrency", "1")
        feature.server.reply = tokens(140)
        assert feature.gate().code == 0

    def test_an_unknown_cost_is_no_pass(self, feature):
        feature.record()
        assert feature.gate("--model", "openai:unpriced").code == 3
        assert feature.gate("--cache").code == 2
        assert feature.command("baseline", "--model", "openai:unpriced").code == 2

    def test_a_baseline_without_costs_cannot_gate_them(self, feature):
        feature.suite(model="m", models=self.models)
        feature.record()
        assert "cost" not in feature.file.read_text()
        feature.suite(model="m", models=self.models, gate={"max_cost_increase": 0.2})
        assert feature.gate().code == 2

    @pytest.mark.parametrize("limit", ["0.25", "0.55"])  # In the first run, and in the reruns.
    def test_a_run_stopped_by_max_cost_neither_passes_nor_is_recorded(self, feature, limit):
        feature.record()
        before = feature.file.read_bytes()
        feature.cases(4, c0={"critical": True})
        ran = feature.gate("--max-cost", limit)
        assert (ran.code, ran.gate["verdict"], ran.suite["complete"]) == (3, "unmeasured", False)
        assert feature.command("baseline", "--accept", "--max-cost", limit).code == 3
        assert feature.file.read_bytes() == before

    def test_a_slow_run_is_believed_only_if_it_is_slow_again(self, feature):
        feature.suite(gate={"max_latency_increase": 0.5})
        feature.record()
        recorded = json.loads(feature.file.read_text())
        for case in recorded["cases"]:  # Leave nothing to the speed of this machine.
            assert case["latency"][0] > 0
            case["latency"] = [0.2, 0.001]
        feature.file.write_text(json.dumps(recorded))
        feature.server.script(*[chat("yes", delay=0.35)] * 4)
        assert (feature.gate().code, len(feature.server.calls)) == (0, 28)
        feature.server.reply = chat("yes", delay=0.35)
        assert feature.gate().gate["failed_rules"] == ["latency"]


def test_the_headline_says_that_added_cases_fail(feature, project):
    feature.record()
    feature.cases(50)
    feature.fail(*range(20, 50))
    ran = feature.gate("--markdown", "report.md")
    assert (ran.code, len(ran.gate["failing"])) == (0, 30)
    assert "Pass: 30 added cases fail\n" in ran.err and "Score 100% on 20 of 50 cases" in ran.err
    comment = (project / "report.md").read_text()
    assert "Pass: 30 added cases fail" in comment and "[c20] failing" in comment


def test_a_comment_names_the_breaks_that_max_broke_allows(feature, project):
    feature.suite(gate={"max_broke": 2})
    feature.record()
    feature.fail(3, 7)
    assert feature.gate("--markdown", "report.md").code == 0
    comment = (project / "report.md").read_text()
    assert "[c3] broke, passed 5/5 → 0/5" in comment and "[c7] broke" in comment


@pytest.mark.parametrize(
    ("steady", "flaky", "passes", "reply"),
    [
        (0, 10, 3, error(400)),
        (20, 1, 1, error(400)),
        (0, 10, 3, "no"),
        (0, 10, 1, "no"),
        (0, 2, 3, "no"),
        (20, 10, 3, "no"),
        (20, 4, 2, "no"),
    ],
)
def test_flaky_cases_that_stop_passing_are_a_regression(feature, steady, flaky, passes, reply):
    feature.cases(steady + flaky)
    feature.fail(*range(flaky), reply=["yes"] * passes + ["no"])
    feature.record()
    feature.fail(*range(flaky), reply=reply)
    ran = feature.gate()
    assert (ran.code, len(ran.gate["broke"])) == (1, flaky)
    assert "steady case" not in ran.err and f"passed {passes}/5 → 0/" in ran.err
    assert feature.command("baseline", "--update").code == 1


def test_flaky_cases_that_all_fail_once_are_no_regression(feature):
    feature.cases(10)
    feature.fail(*range(10), reply=["yes"] * 3 + ["no"])
    feature.record()
    feature.fail(*range(10), reply=["no", "yes"])
    assert feature.gate().code == 0 and feature.calls.total() == 20


def test_a_case_that_crashed_now_and_then_is_no_suspect_for_crashing(feature):
    feature.fail(0, reply=["yes", "yes", error(400)])
    feature.record()
    assert feature.gate().code == 0 and feature.calls["c0"] == 1


def test_a_fix_is_confirmed_as_a_break_is(feature):
    feature.fail(0, 1, 2)
    feature.record()
    feature.fail(0, reply="yes")
    feature.fail(1, reply=["yes", "yes", "no"])
    feature.fail(2, reply=["yes", error(503)])
    ran = feature.gate()
    assert (ran.code, ran.gate["fixed"]) == (0, ["c0"])
    assert [feature.calls[id] for id in ("c0", "c1", "c2")] == [5, 3, 3]


def test_many_fixes_take_few_runs_each(feature):
    feature.cases(200)
    feature.fail(*range(150))
    feature.record()
    feature.answers.clear()
    assert len(feature.gate().gate["fixed"]) == 150 and feature.calls.total() == 350


def test_money_that_runs_out_while_fixes_are_confirmed_leaves_the_verdict(feature):
    feature.suite(model={"id": "openai:m", "price": {"input": 1000, "output": 0}})
    feature.fail(0)
    feature.record()
    feature.answers.clear()
    ran = feature.gate("--max-cost", "0.215")
    assert (ran.code, ran.gate["fixed"]) == (0, [])


def test_a_gate_does_not_clear_a_prompt_that_only_the_app_reads(feature, write):
    write("evals/app.py", "def answer(text):\n    return open('evals/prompt.txt').read()")
    write("evals/prompt.txt", "yes")
    feature.suite(target={"python": "app.py:answer"})
    feature.record()
    write("evals/prompt.txt", "no")
    ran = feature.gate()
    assert ran.code == 1 and "not the prompt" not in ran.err
    assert "does not cover the app's code, or the prompts and other files" in ran.err


def test_base_names_each_way_that_the_gate_was_weakened(feature, git, cli, write, project):
    feature.suite(gate={"max_cost_increase": None, "max_latency_increase": 0.5, "runs": 6})
    feature.cases(20, c3={"critical": True}, c5={"critical": True}, c19={"critical": True})
    write("evals/old.eval.yaml", {"extends": "s.eval.yaml"})
    assert cli("baseline").code == 0
    git("add", ".")
    git("commit", "-m", "Record")
    git("rm", "evals/old.eval.yaml", "evals/old.baseline.json")
    feature.suite(gate={"max_broke": 2, "tolerance": 0.1, "runs": 7})
    feature.cases(19, c5={"critical": True})
    status = git("status", "--porcelain").stdout
    ran = cli("gate", "--base", "main", "--markdown", "-")
    for report in ran.out, ran.err:
        assert "Suites removed since main: evals/old.eval.yaml" in report
        assert "Critical cases removed or unmarked since main: [c3], [c19]" in report
        loosened = "tolerance unset → 0.1, max_broke 0 → 2, max_latency_increase 0.5 → unset\n"
        assert f"Gate settings loosened since main: {loosened}" in report
    assert (ran.code, git("status", "--porcelain").stdout) == (0, status)


def test_base_shows_no_loss_when_only_notes_and_ids_were_recorded_anew(feature, git, write):
    feature.record()
    git("add", ".")
    git("commit", "-m", "Record")
    rows = [{"input": f"c{at}", "expect": "yes", "note": "n"} for at in range(20)]
    write("evals/s.jsonl", rows)
    feature.record("--update")
    assert feature.gate("--base", "main").gate["given_up"] == []
