"""`--ray`, on a real cluster on this machine."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.real

APP = """
    import os, signal
    from pathlib import Path
    import evalship

    client = evalship.Client("openai:m")

    def answer(text, note):
        with Path(note).open("a") as file:
            print(os.getpid(), file=file)
        if text == "7" and Path(note + ".kill").exists():
            Path(note + ".kill").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return client.ask(text).text
"""


def evalship(*arguments):
    command = [sys.executable, "-m", "evalship", *arguments, "--json", "-"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)["suites"][0]


def test_a_cluster_gives_the_same_results_and_gate_though_a_worker_is_killed(
    write, server, project
):
    note = project / "pids"
    write("evals/app.py", APP)
    cases = [{"id": f"c{n}", "input": str(n), "expect": str(n)} for n in range(20)]
    keys = {"target": {"python": "app.py:answer"}, "vars": {"note": str(note)}, "cases": cases}
    write("evals/a.eval.yaml", keys)
    server.reply = lambda call: call.text
    evalship("baseline")
    server.reply = lambda call: "wrong" if call.text == "3" else call.text
    here = evalship("gate")

    note.write_text("")
    killer = write("pids.kill", "")
    there = evalship("gate", "--ray", "local")
    assert not killer.exists()
    assert len(set(note.read_text().split())) > 1
    for gate in (there["gate"], here["gate"]):  # Steps have ids and times of their own.
        for failure in gate["failures"]:
            failure.update(latency=0, steps=[step["kind"] for step in failure["steps"]])
    assert there["gate"] == here["gate"]
    assert there["gate"]["broke"] == ["c3"]
    for field in ("id", "output", "outcome", "calls"):
        assert [case[field] for case in there["cases"]] == [case[field] for case in here["cases"]]
