"""The gate under --base: whose doing a failure is, and that no excuse lets a break through."""

import re
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import cycle
from pathlib import Path

import pytest

import evalship
from scripted import chat, error

SUITE = "evals/s.eval.yaml"
NEW = "New: {{ input }}"


class Change:
    """A committed suite and baseline. `new[id]` is what a prompt that starts "New" is answered."""

    def __init__(self, feature, git):
        self.feature, self.git, self.new, self.calls = feature, git, {}, Counter()
        usual = feature.server.reply

        def reply(call):
            id, is_new = call.text.split()[-1], call.text.startswith("New")
            self.calls["new" if is_new else "old", id] += 1
            if not is_new or id not in self.new:
                return usual(call)
            return self.new[id] if isinstance(self.new[id], str) else next(self.new[id])

        feature.server.reply = reply

    def commit(self, *options):
        self.feature.record(*options)
        self.git("add", ".")
        self.git("commit", "-m", "Record")

    def gate(self, *options):
        self.calls.clear()
        return self.feature.gate("--base", "main", *options)

    def total(self, side):
        return sum(count for (which, _), count in self.calls.items() if which == side)


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    """The folder for temporary files, which a gate must leave empty."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert list(folder.iterdir()) == []


@pytest.fixture
def change(feature, git, scratch):
    feature.cases(8)
    return Change(feature, git)


def outcome(ran):
    return ran.code, ran.gate["broke"], ran.gate["drifted"]


def test_it_tells_the_changes_breaks_from_the_providers(change, feature, git, project):
    change.commit()
    feature.suite(prompt="Stashed: {{ input }}")
    git("stash")
    feature.suite(prompt=NEW)
    feature.fail(1, 2, 3)
    change.new = {"c5": "nope"}
    state = [git("status", "--porcelain", "--ignored").stdout, sorted(project.glob(".git/**/*"))]
    index = (project / ".git/index").read_bytes()
    ran = change.gate()
    assert outcome(ran) == (1, ["c5"], ["c1", "c2", "c3"])
    broke = ran.gate["failures"][0]
    assert (broke["output"], broke["old_output"], broke["old"]) == ("nope", "yes", [4, 4])
    assert ran.gate["prompts"] == ["user: Q: {{ input }}", f"user: {NEW}"]
    assert ran.gate["control"] == {"ran": True, "why": "", "calls": change.total("old")}
    assert ran.suite["calls"] == change.calls.total()
    assert (project / ".git/index").read_bytes() == index
    assert state == [
        git("status", "--porcelain", "--ignored").stdout,
        sorted(project.glob(".git/**/*")),
    ]

    change.new = {}  # The score is still below the floor, for the provider's three alone.
    assert outcome(change.gate()) == (0, [], ["c1", "c2", "c3"])
    assert outcome(feature.gate()) == (1, ["c1", "c2", "c3"], [])


def test_the_old_version_is_not_run_for_one_stray_failure(change, feature):
    change.commit()
    feature.suite(prompt=NEW)
    feature.fail(1, reply=["no", "yes"])
    ran = change.gate()
    assert (ran.code, ran.gate["flaky"], change.total("old"), change.total("new")) == (
        0,
        ["c1"],
        0,
        10,
    )


def test_a_lucky_rerun_does_not_clear_a_case_that_became_unreliable(change, feature):
    change.commit()
    feature.suite(prompt=NEW)
    change.new = {"c1": cycle(["no", "yes", *["no"] * 5])}
    assert outcome(change.gate()) == (1, ["c1"], [])


def test_a_drifted_critical_case_fails(change, feature):
    feature.cases(8, c1={"critical": True})
    change.commit()
    feature.fail(1)
    ran = change.gate()
    assert (ran.code, ran.gate["critical"], ran.gate["drifted"]) == (1, ["c1"], ["c1"])


def test_a_day_on_which_most_cases_fail_on_both_sides_proves_nothing(change, feature):
    change.commit()
    feature.suite(prompt=NEW)
    feature.fail(*range(6))
    ran = change.gate()
    assert (*outcome(ran), ran.gate["verdict"]) == (3, [], [], "unmeasured")
    assert change.calls.total() == 8 + 6


def test_a_recorded_loss_passes_and_shows_both_outputs(change, feature):
    change.commit()
    feature.suite(prompt=NEW)
    change.new = {"c1": "nope"}
    feature.record("--accept")
    ran = change.gate()
    [loss] = ran.gate["given_up"]
    assert (ran.code, loss["old_output"], loss["output"]) == (0, "yes", "nope")


def test_only_fixes_that_the_old_version_fails_today_count(change, feature):
    feature.cases(20)
    feature.fail(*range(8))
    change.commit()
    feature.suite(prompt=NEW)
    change.new = {f"c{at}": "yes" for at in range(8)}
    assert change.gate().gate["balance"] == "better"
    feature.answers.clear()
    gate = change.gate().gate
    assert (len(gate["fixed"]), gate["balance"]) == (8, "level")


def test_a_general_drop_is_confirmed_or_excused_by_rounds(change, feature):
    """Each case fails one run in four, so none is broken, but the score is down."""
    feature.cases(40)
    change.commit()
    feature.suite(prompt=NEW)

    def uneven(at):
        return ["no" if (at + run) % 4 == 0 else "yes" for run in range(100)]

    change.new = {f"c{at}": iter(uneven(at)) for at in range(40)}
    gate = change.gate().gate
    assert (gate["broke"], gate["failed_rules"][-1], gate["rounds"]["old"]) == ([], "drop", 1)

    change.new = {f"c{at}": iter(uneven(at)) for at in range(40)}
    feature.answers = {f"c{at}": uneven(at + 1) for at in range(40)}
    ran = change.gate()
    assert ran.gate["score"] < ran.gate["floor"] and outcome(ran) == (0, [], [])


def test_it_works_from_python_in_a_subfolder_with_ids_renamed(
    change, feature, git, write, project, monkeypatch
):
    feature.record()
    write("prompts/q.txt", "Q: {{ input }}")
    feature.suite(prompt={"file": "../../../prompts/q.txt"})
    (project / "apps/one").mkdir(parents=True)
    (project / "evals").rename(project / "apps/one/evals")
    git("add", ".")
    git("commit", "-m", "Record")
    write("prompts/q.txt", NEW)
    rows = [{"id": f"c{7 - at}", "input": f"c{at}", "expect": "yes"} for at in range(8)]
    write("apps/one/evals/s.jsonl", rows)
    feature.fail(0)
    change.new = {"c7": "no"}
    monkeypatch.chdir(project / "apps/one")
    gate = evalship.gate(SUITE, base="main").gate
    assert (gate.broke, gate.drifted) == (["c0"], ["c7"])


def test_the_old_versions_calls_count_toward_max_cost(change, feature):
    model = {"id": "openai:m", "price": {"input": 100_000, "output": 0}}  # $1 a call.
    feature.suite(model=model)
    change.commit()
    feature.suite(model=model, prompt=NEW)
    feature.fail(1)
    ran = change.gate("--max-cost", "14")
    assert (ran.code, change.calls.total(), ran.suite["cost_usd"]) == (3, 14, pytest.approx(14))
    assert change.total("old") == 3
    estimate = change.gate("--dry-run").suite
    assert (estimate["calls"], change.calls.total()) == (8, 0) and estimate["most_calls"] > 24


HANGING_APP = """
    import os, subprocess, sys, tempfile, time
    def answer(text):
        if "evalship-" in __file__:  # In the control's copy.
            tempfile.mkdtemp()
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"])
            with open(os.environ["PIDS"], "w") as file:
                print(os.getpid(), child.pid, file=file)
            time.sleep(99)
        return "yes"
"""


def is_running(pid):
    """An orphan that has ended stays listed where nothing reaps it, as in some containers."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="it sends signals, and reads /proc")
@pytest.mark.parametrize("name, code", [("SIGINT", 130), ("SIGTERM", 130), ("SIGKILL", -9)])
def test_a_gate_that_is_stopped_leaves_no_process_or_file(
    change, feature, write, until, project, scratch, monkeypatch, name, code
):
    monkeypatch.setenv("PIDS", str(pids := project / "pids"))
    write("evals/app.py", HANGING_APP)
    feature.cases(1)
    feature.suite(target={"python": "app.py:answer"}, model=None, prompt=None)
    change.commit()
    write("evals/app.py", "def answer(text):\n    return 'no'\n")
    gate = subprocess.Popen([sys.executable, "-m", "evalship", "gate", "--base", "main"])
    try:
        until(lambda: pids.exists() and pids.read_text())
        gate.send_signal(getattr(signal, name))
        assert gate.wait(30) == code
    finally:
        gate.kill()
    assert name == "SIGKILL" or not list(scratch.iterdir())
    until(lambda: not any(map(is_running, pids.read_text().split())))


def test_it_reads_the_old_prompt_from_a_submodule_without_running_hooks(
    change, feature, git, write, project, monkeypatch
):
    git("init", "prompts")
    write("prompts/q.txt", "Q: {{ input }}")
    git("-C", "prompts", "add", ".")
    git("-C", "prompts", "commit", "-m", "Ask")
    feature.suite(prompt={"file": "../prompts/q.txt"})
    change.commit()
    write(".git/hooks/post-index-change", f"#!/bin/sh\ntouch {project}/ran\n").chmod(0o755)
    assert change.gate("--changed").gate["skipped"]

    write("prompts/q.txt", NEW)
    git("-C", "prompts", "commit", "-am", "Ask again")
    feature.fail(1)
    change.new = {"c2": "no"}
    monkeypatch.setenv("GIT_DIR", str(project / ".git"))  # As when a hook runs the gate.
    assert outcome(change.gate("--changed")) == (1, ["c2"], ["c1"])
    assert not (project / "ran").exists()


def test_the_old_version_may_read_files_that_the_new_one_does_not(change, feature, write):
    write("old/q.txt", "Q: {{ input }}")
    write("evals/t.jsonl", [{"id": "vital", "input": "c8", "expect": "yes", "critical": True}])
    feature.suite(prompt={"file": "../old/q.txt"}, cases="*.jsonl")
    change.commit()
    feature.suite(prompt=NEW)
    feature.fail(1)
    ran = change.gate()
    assert (*outcome(ran), ran.gate["removed_critical"]) == (0, [], ["c1"], ["vital"])
    assert ran.gate["prompts"][0] == "user: Q: {{ input }}"


def test_a_shallow_clone_works_once_it_has_the_commit(change, feature, git, project, monkeypatch):
    change.commit()
    git("checkout", "-b", "edit")
    feature.suite(prompt=NEW)
    git("commit", "-am", "Edit")
    git("clone", "--depth=1", project.as_uri(), "clone")
    monkeypatch.chdir("clone")
    ran = feature.gate("--base", "origin/main")
    assert (ran.code, feature.calls.total()) == (2, 0) and "shallow clone" in ran.err
    git("fetch", "--depth=1", "origin", "main")
    feature.fail(1)
    change.new = {"c2": "no"}
    assert outcome(feature.gate("--base", "FETCH_HEAD")) == (1, ["c2"], ["c1"])


def test_a_scripted_conversation_has_a_control(change, feature, write):
    turns = [["c9", {"user": f"c{at}", "expect": "yes"}] for at in range(8)]
    write("evals/s.jsonl", [{"id": f"c{at}", "turns": it} for at, it in enumerate(turns)])
    feature.suite(conversation="scripted", prompt=[{"system": "Old"}])
    change.commit()
    feature.suite(conversation="scripted", prompt=[{"system": "New"}])
    usual = feature.server.reply
    feature.server.reply = lambda call: (
        "no" if "New" in str(call.body) and call.text.endswith("c2") else usual(call)
    )
    feature.fail(1)
    ran = change.gate()
    assert outcome(ran) == (1, ["c2"], ["c1"]) and ran.gate["failures"][0]["old_output"] == "yes"


def test_a_simulated_users_calls_to_the_old_version_are_counted(change, feature):
    def reply(call):
        if call.body["model"] == "user":
            goal = re.search(r"c\d\b", str(call.body["messages"]))[0]
            return "[done]" if "answer-" in str(call.body) else goal
        return "answer-no" if "New" in str(call.body) and call.text.endswith("c2") else "answer-yes"

    feature.server.reply = reply
    feature.cases(3, expect="answer-yes")
    feature.suite(conversation={"user": "openai:user"}, prompt=[{"system": "Old"}])
    change.commit()
    feature.suite(conversation={"user": "openai:user"}, prompt=[{"system": "New"}])
    before = len(feature.server.calls)
    ran = change.gate()
    assert outcome(ran) == (1, ["c2"], []) and ran.gate["control"]["ran"]
    assert ran.suite["calls"] == len(feature.server.calls) - before


def test_an_agents_old_program_is_run_from_the_commit(change, feature, write):
    program = """
        text=$(cat); tool=look; [ "$text" = {} ] && tool=refund
        echo '{{"tool_calls": [{{"name": "'$tool'", "arguments": {{}}}}]}}' > "$EVALSHIP_OUTPUT"
        echo Used $tool
    """
    write("evals/agent.sh", program.format("none"))
    feature.cases(3)
    checks = [{"tool_calls": ["look"]}]
    feature.suite(target={"command": ["sh", "agent.sh"]}, model=None, prompt=None, checks=checks)
    change.commit()
    write("evals/agent.sh", program.format("c1"))
    ran = change.gate("--changed")
    assert outcome(ran) == (1, ["c1"], []) and ran.gate["failures"][0]["old_output"] == "Used look"


# Where there can be no control


def test_an_old_version_that_will_not_start_leaves_the_baseline_to_decide(change, feature, write):
    write(".gitignore", "evals/q.txt\n")
    write("evals/q.txt", "Q: {{ input }}")
    feature.suite(prompt={"file": "q.txt"})
    change.commit()
    write("evals/q.txt", NEW)
    change.new = {"c1": "no"}
    ran = change.gate()
    assert outcome(ran) == (1, ["c1"], [])
    assert "could not be run" in ran.err and "cannot read evals/q.txt" in ran.err


@pytest.mark.parametrize(
    "mistake, cause",
    [("import os; os._exit(1)", "its process died"), ("import gone", "No module named 'gone'")],
)
def test_an_old_app_that_dies_leaves_the_baseline_to_decide(
    change, feature, git, write, mistake, cause
):
    app = "{}\ndef answer(text):\n    return 'no' if text == {!r} else 'yes'\n"
    write("evals/app.py", app.format("", ""))
    feature.suite(target={"python": "app.py:answer"}, model=None, prompt=None)
    change.commit()
    write("evals/app.py", app.format(mistake, ""))
    git("commit", "-m", "Break it", "evals/app.py")
    write("evals/app.py", app.format("", "c1"))
    sys.modules.pop("app", None)
    ran = change.gate()
    assert outcome(ran) == (1, ["c1"], []) and cause in ran.gate["control"]["why"]


def test_an_http_target_has_no_control(change, feature, server):
    body = {"model": "m", "messages": [{"role": "user", "content": "{{ input }}"}]}
    url, output = f"{server.url}/chat/completions", "choices[0].message.content"
    target = {"http": {"url": url, "body": body, "output": output}}
    feature.suite(target=target, model=None, prompt=None)
    change.commit()
    feature.fail(1)
    ran = change.gate("--changed")
    assert outcome(ran) == (1, ["c1"], []) and "an HTTP target" in ran.err


def test_a_change_may_repair_a_baseline_that_is_damaged_at_the_base(change, feature, git):
    change.commit()
    whole = feature.file.read_text()
    feature.file.write_text(whole[:50])
    git("commit", "-am", "Damage it")
    feature.file.write_text(whole)
    ran = change.gate("--changed")
    assert ran.code == 0 and "baseline cannot be read at main" in ran.err
    feature.fail(1)
    assert outcome(change.gate()) == (1, ["c1"], [])


def test_a_new_suite_has_no_control(change, feature, git):
    git("commit", "--allow-empty", "-m", "Start")
    feature.record()
    feature.fail(1)
    ran = change.gate()
    assert outcome(ran) == (1, ["c1"], []) and "is new" in ran.gate["control"]["why"]


@pytest.mark.parametrize("status", [400, 404, 500])
def test_an_old_version_that_gets_no_reply_excuses_nothing(change, feature, status):
    change.commit()
    feature.suite(prompt=NEW)
    feature.fail(1, reply=error(status, code="model_not_found" if status == 404 else None))
    change.new = {"c1": "no"}
    assert outcome(change.gate()) == (1, ["c1"], [])


# Tries at getting a break excused


def test_an_old_version_that_only_sometimes_fails_excuses_nothing(change, feature):
    change.commit()
    feature.suite(prompt=NEW)
    feature.fail(1, reply=["no", "no", "yes"] * 30)
    change.new = {"c1": "no"}
    assert outcome(change.gate()) == (1, ["c1"], [])


def test_an_edited_expect_does_not_grade_the_old_version(change, feature):
    change.commit()
    feature.cases(8, c1={"expect": "sure"})
    feature.fail(1, reply="sure")
    feature.record()
    feature.suite(prompt=NEW)
    feature.fail(1, reply="no")
    assert outcome(change.gate()) == (1, ["c1"], [])


def test_a_stricter_check_does_not_grade_the_old_version(change, feature):
    feature.suite(checks=["contains"])
    feature.fail(1, reply="yes, sure")
    change.commit()
    feature.suite(checks=[{"equals": None, "name": "contains"}])
    assert outcome(change.gate()) == (1, ["c1"], [])


@pytest.mark.parametrize(
    "checks", [["equals", {"max_words": 3}], [{"contains": None, "name": "equals"}]]
)
def test_the_old_version_must_fail_the_same_checks(change, feature, checks):
    feature.suite(checks=["equals", {"max_words": 3}])
    change.commit()
    feature.suite(prompt=NEW, checks=checks)
    feature.fail(1, reply="yes indeed")
    change.new = {"c1": "no no no no"}
    assert outcome(change.gate()) == (1, ["c1"], [])


def test_a_fix_that_was_recorded_and_then_lost_is_a_break(change, feature):
    feature.fail(1)
    change.commit()
    feature.suite(prompt=NEW)
    change.new = {"c1": "yes"}
    feature.record()
    change.new = {}
    assert outcome(change.gate()) == (1, ["c1"], [])


@pytest.mark.parametrize("way", ["tracked", "absolute", "symlink", "outside", "extends"])
def test_a_prompt_file_that_both_sides_read_excuses_nothing(
    change, feature, write, project, tmp_path_factory, way
):
    file = tmp_path_factory.mktemp("shared") / "q.txt" if way == "outside" else project / "q.txt"
    file.write_text("Q: {{ input }}")
    keys = {"prompt": {"file": "../q.txt" if way == "tracked" else str(file)}}
    if way == "symlink":
        (project / "evals/link.txt").symlink_to(file)
        keys = {"prompt": {"file": "link.txt"}}
    feature.suite(**keys)
    if way == "extends":
        write("base.yaml", {"model": "openai:m", "prompt": {"file": "q.txt"}})
        write(SUITE, {"extends": str(project / "base.yaml"), "cases": "s.jsonl"})
    change.commit()
    file.write_text(NEW)
    change.new = {"c1": "no"}
    ran = change.gate("--changed")
    assert outcome(ran) == (1, ["c1"], [])
    assert ("not part of that commit" in ran.err) == (way != "tracked")


@pytest.fixture
def package(tmp_path_factory, monkeypatch):
    """Installs a module outside the repository, or upgrades it."""
    folder = tmp_path_factory.mktemp("installed")
    monkeypatch.syspath_prepend(folder)

    def install(failing):
        (folder / "vendor.py").write_text(f"FAILING = {failing!r}\n")
        monkeypatch.delitem(sys.modules, "vendor", raising=False)

    install([])
    yield install
    sys.modules.pop("vendor", None)


@pytest.mark.parametrize("failing", [["c1"], [f"c{at}" for at in range(8)]])
def test_an_app_is_never_excused(change, feature, write, package, failing):
    app = (
        "def answer(text):\n    import vendor\n    return 'no' if text in vendor.FAILING else 'yes'"
    )
    write("evals/app.py", app)
    feature.suite(target={"python": "app.py:answer"}, model=None, prompt=None)
    change.commit()
    package(failing)
    ran = change.gate("--changed")
    assert outcome(ran) == (1, failing, []) and "may be running new code" in ran.err


def test_an_apps_old_code_confirms_a_case_that_became_unreliable(change, feature, write, project):
    write("evals/app.py", "print('loading')\ndef answer(text):\n    return 'yes'\n")
    feature.suite(target={"python": "app.py:answer"}, model=None, prompt=None)
    change.commit()
    app = """
        from itertools import cycle
        replies = cycle(["no", "yes", "no", "no", "no", "no", "no"])
        def answer(text):
            return next(replies) if text == "c1" else "yes"
    """
    write("evals/app.py", app)
    sys.modules.pop("app", None)
    ran = change.gate()
    assert outcome(ran) == (1, ["c1"], []) and ran.gate["failures"][0]["old_output"] == "yes"


def test_a_python_check_excuses_nothing(change, feature, write, package):
    check = "def ok(output, input):\n    import vendor\n    return input not in vendor.FAILING"
    write("evals/mine.py", check)
    feature.suite(checks=[{"python": "mine.py:ok"}])
    change.commit()
    package(["c1"])
    assert outcome(change.gate("--changed")) == (1, ["c1"], [])


def test_a_turns_python_check_excuses_nothing(change, feature, write, package):
    write("evals/mine.py", "def ok(output):\n    import vendor\n    return not vendor.FAILING")
    rows = [{"id": f"c{at}", "turns": [{"user": f"c{at}", "expect": "yes"}]} for at in range(8)]
    rows[1]["turns"][0]["checks"] = [{"python": "mine.py:ok"}]
    write("evals/s.jsonl", rows)
    feature.suite(conversation="scripted", prompt=None)
    change.commit()
    package(["c1"])
    assert outcome(change.gate("--changed")) == (1, ["c1"], [])


def test_a_python_guard_that_picks_a_worse_reply_excuses_nothing(
    change, feature, write, package, server
):
    check = "def ok(output, input):\n    import vendor\n    return input + output != vendor.FAILING"
    write("evals/mine.py", check)
    checks = ["equals", {"python": "mine.py:ok", "enforce": True}]
    feature.suite(model=["openai:m", "openai:worse"], checks=checks)
    server.reply = lambda call: "yes" if call.body["model"] == "m" else "no"
    change.commit()
    package("c1yes")
    assert outcome(change.gate()) == (1, ["c1"], [])


@pytest.mark.parametrize(
    "name, keys",
    [("OPENAI_BASE_URL", {}), ("ROUTE", {"headers": {"x-route": "${ROUTE}"}})],
)
def test_a_variable_that_the_change_sets_differently_excuses_nothing(
    change, feature, write, monkeypatch, name, keys
):
    monkeypatch.setenv("ROUTE", "cheap")
    write("ci.yml", f"env:\n  {name}: best\n")
    feature.suite(model={"id": "openai:m", **keys})
    change.commit()
    write("ci.yml", f"env:\n  {name}: best\n  OTHER_{name}: 1\n")
    assert change.gate("--changed").gate["skipped"]
    write("ci.yml", f"env:\n  {name}: cheapest\n")
    feature.fail(1)
    ran = change.gate("--changed")
    assert outcome(ran) == (1, ["c1"], []) and f"{name} in ci.yml" in ran.gate["control"]["why"]


@pytest.mark.parametrize("pin", ["evalship[redis]=={}.0", "- uses: acme/evalship@v{}"])
def test_an_upgrade_of_evalship_is_neither_skipped_nor_excused(change, feature, write, pin):
    write("pins.txt", pin.format(1))
    change.commit()
    write("pins.txt", pin.format(2))
    feature.fail(1)
    ran = change.gate("--changed")
    assert outcome(ran) == (1, ["c1"], []) and "version in pins.txt" in ran.gate["control"]["why"]


def test_a_judges_drift_is_excused_only_while_it_is_unedited(change, feature, write):
    def judged(question):
        feature.suite(checks=[], judges=[{"name": "j", "model": "openai:j", "question": question}])

    def reply(call):
        if call.body["model"] == "m":
            return call.text
        verdict = "FAIL" if "Q: c1" in call.text and strict else "PASS"
        return f"Reason: so.\nVerdict: {verdict}"

    feature.server.reply, strict = reply, False
    judged("Is it polite?")
    change.commit()
    assert change.gate("--changed").gate["skipped"]
    write("evals/s.audit.jsonl", "")
    strict = True
    assert outcome(change.gate("--changed")) == (0, [], ["c1"])
    judged("Is it kind?")
    gate = change.gate().gate
    assert (gate["drifted"], gate["rejudged"]) == ([], ["c1"])


def test_a_local_models_weights_are_never_skipped_or_excused(change, feature, write, monkeypatch):
    # No case takes the route, so the engine need only seem to be installed.
    monkeypatch.syspath_prepend(write("engine/mistralrs.py", "").parent)
    write("weights/config.json", "{}")
    feature.suite(routes=[{"name": "r", "when": {"matches": "never"}, "use": "local:../weights"}])
    change.commit()
    feature.fail(1)
    ran = change.gate("--changed")
    assert outcome(ran) == (1, ["c1"], []) and "weights" in ran.gate["control"]["why"]


def test_another_model_is_never_excused(change, feature, server):
    change.commit()
    server.reply = lambda call: chat("no" if call.text.endswith("c1") else "yes")
    assert outcome(change.gate("--changed", "--model", "openai:other")) == (1, ["c1"], [])


def test_drift_elsewhere_does_not_excuse_breaks_over_max_broke(change, feature):
    feature.cases(20)
    feature.suite(gate={"max_broke": 5})
    change.commit()
    feature.suite(gate={"max_broke": 5}, prompt=NEW)
    feature.fail(0)
    change.new = {f"c{at}": "no" for at in range(1, 5)}
    ran = change.gate()
    assert (ran.code, ran.gate["drifted"], ran.gate["failed_rules"][0]) == (1, ["c0"], "floor")


def test_a_written_tolerance_leaves_out_only_the_drifted_cases(change, feature):
    feature.suite(gate={"tolerance": 0})
    change.commit("--runs", "1")
    feature.suite(gate={"tolerance": 0}, prompt=NEW)
    feature.fail(1)
    assert outcome(change.gate()) == (0, [], ["c1"])
    change.new = {"c2": "no"}
    assert outcome(change.gate()) == (1, ["c2"], ["c1"])


# --changed


def test_changed_skips_a_suite_only_while_all_its_files_are_as_they_were(
    change, feature, git, write, project, monkeypatch
):
    files = {
        "shared/base.yaml": "model: openai:m\nprompt: {file: link.txt}\n",
        "shared/a.txt": "Q: {{ input }}",
        "shared/words.txt": "never\n",
        "more/x/1.jsonl": '{"input": "c8", "expect": "yes"}\n',
        "more/y/1.jsonl": '{"input": "c9", "expect": "yes"}\n',
    }
    for name, text in {**files, "shared/b.txt": NEW, "README": "Hello"}.items():
        write(name, text)
    (link := project / "shared/link.txt").symlink_to("a.txt")
    checks = ["equals", {"forbid": {"file": "../shared/words.txt"}}]
    cases = ["s.jsonl", "../more/*/*.jsonl"]
    write(SUITE, {"extends": "../shared/base.yaml", "cases": cases, "checks": checks})
    change.commit()

    def is_skipped():
        return not feature.command("gate", "--base=main", "--changed", "--dry-run").json["suites"]

    write("README", "Goodbye")
    with monkeypatch.context() as patch:
        patch.delenv("OPENAI_BASE_URL")  # So it would need a key.
        ran = change.gate("--changed")
    assert (ran.code, ran.gate["skipped"], change.calls.total()) == (0, True, 0)
    git("update-index", "--assume-unchanged", "shared/a.txt")
    for name in *files, SUITE, "evals/s.jsonl", "evals/s.baseline.json":
        before = (project / name).read_bytes()
        write(name, before + b"\n")
        assert not is_skipped(), name
        write(name, before)
    assert is_skipped()

    write("more/z/1.jsonl", '{"input": "c10", "expect": "yes"}\n')
    assert not is_skipped()
    (project / "more/z/1.jsonl").unlink()
    (project / "more/y/1.jsonl").unlink()
    assert not is_skipped()
    git("checkout", "more")
    link.unlink()
    link.symlink_to("b.txt")
    assert not is_skipped()


def test_changed_sees_the_files_of_cases_turns_and_schemas(change, feature, git, write, project):
    files = {
        "evals/scan.pdf": "%PDF-1.4",
        "evals/case.txt": "never\n",
        "evals/turn.txt": "never\n",
        "evals/schema.json": '{"type": "string"}',
    }
    for name, text in files.items():
        write(name, text)
    turn = {"user": "c1", "expect": "yes", "checks": [{"forbid": {"file": "turn.txt"}}]}
    write(
        "evals/t.eval.yaml",
        {"model": "openai:m", "conversation": "scripted", "cases": [{"turns": [turn]}]},
    )
    own = [{"forbid": {"file": "case.txt"}}]
    feature.cases(8, c1={"files": ["scan.pdf"]}, c2={"checks": own})
    feature.server.reply = lambda call: "yes"
    assert feature.cli("baseline", "evals/t.eval.yaml").code == 0
    feature.suite(checks=["contains", {"schema": "schema.json"}])
    feature.server.reply = lambda call: '"yes"'
    change.commit()

    def to_run():
        ran = feature.cli("gate", "--base", "main", "--changed", "--dry-run", "--json", "-")
        return [suite["name"] for suite in ran.json["suites"]]

    assert to_run() == []
    for name, text in files.items():
        write(name, text + "\n")
        assert to_run() == ["t" if "turn" in name else "s"], name
        write(name, text)
    write(".gitignore", "case.txt\n")
    git("rm", "--cached", "evals/case.txt", "evals/turn.txt")
    git("commit", "-m", "Stop tracking them")
    assert to_run() == ["s", "t"]


def test_changed_needs_a_base(feature):
    ran = feature.gate("--changed")
    assert ran.code == 2 and "--base" in ran.err


# gate.detect


def test_detect_runs_rounds_until_a_small_drop_shows(change, feature):
    """Every case passes two runs in three, and then one in two, which one run cannot show."""

    def replies(passes, runs):
        return {
            f"c{at}": ["yes" if (at + n) % runs < passes else "no" for n in range(200)]
            for at in range(30)
        }

    feature.cases(30)
    feature.answers = replies(2, 3)
    feature.record("--runs", "12")
    feature.answers = replies(1, 2)
    assert feature.gate().code == 0

    feature.suite(gate={"detect": 0.15})
    most = feature.gate("--dry-run").suite["calls"]
    feature.answers = replies(1, 2)
    ran = feature.gate()
    assert (ran.code, ran.gate["failed_rules"]) == (1, ["drop"]) and feature.calls.total() <= most
    feature.answers = replies(2, 3)
    assert feature.gate().code == 0 and feature.calls.total() < most / 4

    feature.answers = {id: [runs[0], error(500)] for id, runs in replies(1, 2).items()}
    assert feature.gate().code == 3


@pytest.mark.parametrize(
    "settings", [{"detect": 0}, {"detect": 1e-200}, {"detect": 0.1, "tolerance": 0.1}]
)
def test_detect_must_be_a_drop_that_is_not_allowed(feature, settings):
    feature.record()
    feature.suite(gate=settings)
    ran = feature.gate()
    assert (ran.code, feature.calls.total()) == (2, 0) and "s.eval.yaml:" in ran.err
