"""A new user's install, outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.real
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_init_run_and_the_reports_work_with_no_extra(source, project, server):
    def call(*command):
        env = {**os.environ, "OPENAI_API_KEY": "scripted", "PYTHONPATH": ""}
        done = subprocess.run(command, capture_output=True, text=True, env=env)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
        (wanted,) = project.glob("dist/*.whl")
    call(sys.executable, "-m", "venv", "venv")
    call("venv/bin/pip", "install", wanted)
    assert list(project.glob("venv/lib/*/site-packages/evalship/py.typed"))

    server.reply = '{"sentiment": "positive"}'
    call("venv/bin/evalship", "init")
    assert "1 of 1 case passed" in call(
        "venv/bin/evalship", "run", "--limit", "1", "--html", "r.html"
    )
    assert "sentiment" in (project / "r.html").read_text()
