"""Picking cases, spending limits, interruptions and resuming."""

import json
import signal
import subprocess
import sys
import time

import pytest

from scripted import chat, error

PRICED = (
    "models: {m: {id: 'openai:x', price: {input: 1000, output: 0}}}\nmodel: m"  # 1 cent a call.
)


@pytest.fixture
def suite(write, server):
    server.reply = lambda call: call.text

    def suite(cases=6, model=PRICED, more=""):
        rows = [
            {"id": f"c{n}", "input": str(n), "expect": str(n), "tags": ["odd" if n % 2 else "even"]}
            for n in range(cases)
        ]
        write("evals/cases.jsonl", rows)
        write("evals/a.eval.yaml", f"{model}\ncases: cases.jsonl\ncache: off\n{more}")

    return suite


def ids(ran):
    return [case["id"] for case in ran.suite["cases"]]


def test_only_limit_and_failed_pick_cases(suite, server, cli):
    suite()
    assert ids(cli("run", "--only", "odd", "--only", "c0", "--json", "-")) == [
        "c0",
        "c1",
        "c3",
        "c5",
    ]
    assert ids(cli("run", "--only", "odd", "--limit", "2", "--json", "-")) == ["c1", "c3"]
    server.reply = lambda call: "wrong" if call.text == "4" else call.text
    cli("run")
    server.reply = lambda call: call.text
    assert ids(cli("run", "--failed", "--json", "-")) == ["c4"]
    assert "Nothing to run" in cli("run", "--failed").out


def test_failed_needs_an_earlier_run(suite, cli):
    suite()
    assert cli("run", "--failed").code == 2


def test_a_dry_run_needs_no_key_and_estimates_calls_and_cost(suite, cli):
    suite(model="model: anthropic:claude-haiku-5-5")
    ran = cli("run", "--dry-run", "--repeat", "2", "--json", "-")
    assert (ran.code, ran.suite["calls"]) == (0, 12)
    assert ran.suite["cost_usd"] > 0
    assert "ANTHROPIC_API_KEY" in ran.err


def test_max_cost_stops_before_the_limit_and_resume_finishes(suite, server, cli):
    suite(60)
    ran = cli("run", "--max-cost", "0.105", "--json", "-")
    assert (ran.code, ran.suite["complete"], len(server.calls)) == (3, False, 10)
    ran = cli("run", "--resume", "--json", "-")
    assert (ran.code, ran.suite["passed"], len(server.calls)) == (0, 60, 60)


def test_max_cost_refuses_a_model_with_no_price(suite, server, cli):
    suite(model="model: openai:homemade")
    ran = cli("run", "--max-cost", "1")
    assert (ran.code, server.calls) == (2, [])
    assert "price:" in ran.err


@pytest.mark.parametrize("concurrency", [1, 8])
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_finished_case_is_lost_or_paid_for_twice(suite, server, cli, project, how, concurrency):
    suite(60, more=f"concurrency: {concurrency}")
    server.reply = lambda call: chat(call.text, delay=60 * (int(call.text) >= 15))
    command = [sys.executable, "-m", "evalship", "run", "--json", "partial.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while len(server.calls) < 15 + concurrency and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(how)
        out, _ = process.communicate(timeout=30)
    if how != signal.SIGKILL:
        partial = json.loads((project / "partial.json").read_text())["suites"][0]
        assert (process.returncode, partial["complete"], len(partial["cases"])) == (130, False, 15)
        assert b"--resume" in out

    server.calls.clear()
    server.reply = lambda call: call.text
    ran = cli("run", "--resume", "--json", "-")
    assert ids(ran) == [f"c{n}" for n in range(60)]
    assert sorted(int(call.text) for call in server.calls) == list(range(15, 60))


def test_resume_refuses_a_suite_that_has_changed(suite, server, cli):
    suite()
    cli("run", "--max-cost", "0.025")
    suite(more="prompt: 'Say {{ input }}'")
    ran = cli("run", "--resume")
    assert (ran.code, len(server.calls)) == (2, 2)
    assert "have changed" in ran.err


def test_a_line_cut_short_by_a_crash_is_run_again(suite, server, cli, project):
    suite()
    cli("run", "--max-cost", "0.035")
    (journal,) = project.glob(".evalship/runs/*/*.jsonl")
    journal.write_bytes(journal.read_bytes()[:-20])
    assert cli("run", "--resume", "--json", "-").suite["passed"] == 6
    assert len(server.calls) == 7


def test_a_home_that_cannot_be_made_costs_no_result(suite, write, cli, monkeypatch, caplog):
    suite()
    monkeypatch.setenv("EVALSHIP_HOME", str(write("file", "not a folder") / "home"))
    ran = cli("run", "--json", "-")
    assert (ran.code, len(ran.suite["cases"])) == (0, 6)
    assert "not being saved" in caplog.text


def test_a_disk_that_fills_midway_costs_no_result(suite):
    suite(200)
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    code = f"{full}; from evalship.cli.main import script; script()"
    done = subprocess.run([sys.executable, "-c", code, "run", "--json", "-"], capture_output=True)
    assert done.returncode == 0
    assert len(json.loads(done.stdout)["suites"][0]["cases"]) == 200
    assert b"not being saved" in done.stderr
    assert b"Traceback" not in done.stderr


def test_state_is_private_ignored_by_git_and_bounded(suite, cli, project, monkeypatch):
    suite(1)
    monkeypatch.setattr("evalship.evals.runs.KEPT_RUNS", 3)
    for _ in range(5):
        cli("run")
    assert len(list(project.glob(".evalship/runs/*/*.jsonl"))) == 3
    assert (project / ".evalship").stat().st_mode & 0o077 == 0
    assert (project / ".evalship/.gitignore").read_text() == "*\n"


def test_a_run_from_a_newer_version_is_refused_by_name(suite, cli, project):
    suite(1)
    cli("run")
    (header,) = project.glob(".evalship/runs/*/*.json")
    header.write_text('{"format": 99}')
    assert "newer evalship" in cli("run", "--failed").err


def test_resume_never_replays_a_command_that_had_finished(suite, server, cli):
    suite()
    cli("run")
    server.reply = "broken"
    assert cli("run", "--resume").code == 1


def test_resume_goes_on_with_the_second_model_and_asks_unanswered_cases_again(suite, server, cli):
    priced = {"price": {"input": 1000, "output": 0}}
    models = {name: {"id": f"openai:{name}", **priced} for name in "ab"}
    suite(model=f"models: {json.dumps(models)}\nretries: 0\nconcurrency: 1")
    both = ("run", "--model", "a", "--model", "b")
    server.script(*[server.reply] * 6, error(503))
    assert cli(*both, "--max-cost", "0.085").code == 3
    server.calls.clear()
    assert cli(*both, "--resume").code == 0
    assert [call.body["model"] + call.text for call in server.calls] == ["b0", "b3", "b4", "b5"]


def test_failed_goes_by_each_cases_latest_result_on_the_same_model(suite, server, cli):
    suite()
    server.reply = lambda call: "wrong" if call.text in "345" else call.text
    cli("run")
    cli("run", "--limit", "1")
    cli("run", "--model", "openai:other", "--only", "c0")
    assert cli("run", "--failed", "--max-cost", "0.015").code == 3
    assert ids(cli("run", "--failed", "--resume", "--json", "-")) == ["c3", "c4", "c5"]


def test_max_cost_counts_calls_that_may_have_been_billed(suite, server, cli):
    suite(60, more="timeout: 0.05\nretries: 0")
    server.reply = chat("late", delay=60)
    assert cli("run", "--max-cost", "0.0035").code == 3
    assert len(server.calls) <= 3
    assert cli("run", "--max-cost", "0", "--json", "-").suite["calls"] == 0
