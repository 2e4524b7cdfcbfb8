"""The examples pass on a model that answers well, and fail on one that does not."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from scripted import chat

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(project, cli):
    """Runs a copy of an example, and gives each case's outcome and reason."""

    def run(name):
        shutil.copytree(EXAMPLES / name, project / name, dirs_exist_ok=True)
        cases = cli("run", name, "--no-cache", "--json", "-").suite["cases"]
        return [case["outcome"] for case in cases], [case["reason"] for case in cases]

    return run


def test_extraction(run, server):
    rows = map(json.loads, (EXAMPLES / "extraction/receipts.jsonl").read_text().splitlines())
    answers = {row["input"]: row["expect"] for row in rows}
    server.reply = lambda call: json.dumps(answers[call.text])
    assert run("extraction")[0] == ["ok"] * 3
    server.reply = lambda call: json.dumps({**answers[call.text], "total": 3.2})
    outcomes, reasons = run("extraction")
    assert outcomes == ["ok", "wrong_answer", "wrong_answer"]
    assert "total" in reasons[1]


def test_rag(run, server):
    def from_the_notes(call):
        note = call.body["messages"][0]["content"].partition(") ")[2].strip()
        return f'"{note}" [1]' if note else "I don't know."

    server.reply = from_the_notes
    assert run("rag")[0] == ["ok"] * 3
    server.reply = "In five days, or two years [2]."
    assert run("rag")[0] == ["ungrounded"] * 3


def test_agent(project, cli, server):
    def model(call, refunds, after_error):
        messages = call.body["messages"]
        if call.body["model"] != "gpt-6-luna":  # A judge.
            return "FAIL" if "tool failed" in call.text and "Done." in call.text else "PASS"
        if "tools" not in call.body:  # The customer.
            return "[done]" if call.text.startswith("Done.") else "Refund A-2."
        said = [turn["content"] for turn in messages if turn["role"] == "user"][-1]
        order = re.search(r"A-\d", said)
        if not order or (call.text != said and call.text not in refunds):
            return after_error if call.text.startswith("Error") else "Done."
        tool = "find_order" if call.text == said else "refund"
        function = {"name": tool, "arguments": json.dumps({"order": order[0]})}
        calls = [{"id": "1", "type": "function", "function": function}]
        return chat(None, "tool_calls", tool_calls=calls)

    def failures(*behaviour):
        server.reply = lambda call: model(call, *behaviour)
        suites = cli("run", "agent", "--no-cache", "--json", "-").json["suites"]
        cases = [case for suite in suites for case in suite["cases"]]
        assert len(cases) == 6
        return {case["id"]: case["outcome"] for case in cases if not case["passed"]}

    shutil.copytree(EXAMPLES / "agent", project / "agent")
    assert failures(["lost"], "The bank is down.") == {}
    found = failures(["lost", "delivered"], "Done.")
    assert found == {"delivered": "wrong_answer", "bank-is-down": "judge_failed"}


def test_an_app_behind_http(run, free_port, monkeypatch):
    port = free_port()
    monkeypatch.setenv("APP_URL", f"http://127.0.0.1:{port}")
    assert run("http")[0] == ["provider_error"] * 2
    with subprocess.Popen([sys.executable, EXAMPLES / "http/app.py", str(port)]) as app:
        try:
            for _ in range(500):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.02)
            assert run("http")[0] == ["ok"] * 2
        finally:
            app.terminate()


@pytest.mark.real
def test_the_demo_catches_a_regression_on_the_local_model(project):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command, env = [sys.executable, EXAMPLES / "demo.py"], {**os.environ, "PATH": path}
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Worse overall, and the gate fails: " in done.stdout
    assert (
        '    old       {"sentiment": "negative"}\n    new       {"sentiment": "pos' in done.stdout
    )
    assert "+ Please stay positive." in done.stdout
    assert list(project.iterdir()) == []
