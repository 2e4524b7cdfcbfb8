import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import evalship
from evalship.core.runtime import flush_all

SUITE = "evals/a.eval.yaml"


@pytest.fixture
def feature(write, server, cli):
    """A judged suite with a baseline, a run, labels, a report and a flagged trace."""
    server.reply = "PASS"
    judge = {"name": "polite", "question": "Is it polite?", "model": "openai:judge"}
    write("evals/cases.csv", "input,expect\nq0,PASS\nq1,PASS\nq2,PASS\n")
    write(SUITE, {"model": "openai:m", "cases": "cases.csv", "judges": [judge]})
    write("labels.csv", "input,output,label\na,b,PASS\nc,d,FAIL\n")
    client = evalship.Client.from_suite(SUITE)
    client.flag(client.ask("new").request_id)
    flush_all()
    for command in (
        "baseline",
        "run --json report.json",
        f"audit {SUITE} --labels labels.csv",
        "traces --json traces.json",
    ):
        assert cli(*command.split()).code == 0
    server.calls.clear()


@pytest.fixture
def start():
    """Starts the command line as a process, after the Python statements in `first`."""
    started = []

    def start(command, first="", through=(), stdout=subprocess.PIPE):
        code = f"import os, resource, sys\n{first}\nfrom evalship.cli.main import script; script()"
        arguments = [*through, sys.executable, "-c", code, *command.split()]
        started.append(
            subprocess.Popen(arguments, stdout=stdout, stderr=subprocess.PIPE, errors="replace")
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def finish(start):
    """Runs a command in a process to its end, which is never a traceback."""

    def finish(command, *more, **keys):
        process = start(command, *more, **keys) if isinstance(command, str) else command
        process.out, process.err = process.communicate(timeout=120)
        assert "Traceback" not in process.err
        assert "Exception ignored" not in process.err
        return process

    return finish


@pytest.fixture
def unprivileged(program):
    """The start of a command whose process must obey permissions, even if its user is root."""
    if os.geteuid():
        return ()
    return program("setpriv"), "--bounding-set=-dac_override,-dac_read_search", "--inh-caps=-all"


@pytest.fixture
def home(feature, project, monkeypatch):
    """The feature's state, in files that no connection of this process has open."""
    monkeypatch.setenv("EVALSHIP_HOME", "home")
    home = shutil.copytree(project / ".evalship", project / "home")
    for path in home.glob("*.db"):
        with closing(sqlite3.connect(path)) as db:
            db.execute("PRAGMA wal_checkpoint")
    return home
