"""The program's exit code and reports, when its output is closed or it meets a bug."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = [sys.executable, "-m", "evalship"]


@pytest.fixture(autouse=True)
def suite(write):
    write("evals/app.py", "def answer(input):\n    print('noise', flush=True)\n    return 'yes'")
    cases = [{"input": "a", "expect": "yes"}, {"input": "b", "expect": "no"}]
    write("evals/a.eval.yaml", {"target": {"python": "app.py:answer"}, "cases": cases})


@pytest.mark.parametrize(
    ("command", "code", "file"),
    [
        ("run --html f.html", 1, "f.html"),
        ("run --json - --junit f.xml", 1, "f.xml"),
        ("baseline", 0, "evals/a.baseline.json"),
        ("compare evals evals --markdown f.md", 0, "f.md"),
        ("init", 0, ".github/workflows/evals.yml"),
    ],
)
def test_a_reader_that_has_gone_changes_neither_files_nor_exit_code(command, code, file):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PROGRAM, *command.split()], stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == code
    assert "BrokenPipe" not in Path(file).read_text()


def test_stdout_may_be_closed_from_the_start():
    done = subprocess.run(["sh", "-c", '"$@" >&-', "sh", *PROGRAM, "run", "--junit", "f.xml"])
    assert done.returncode == 1
    assert Path("f.xml").read_text().count("<failure") == 1


@pytest.mark.parametrize("debug", ["", "1"])
def test_a_bug_is_one_line_that_leads_to_a_traceback_without_keys(debug):
    script = (
        "import os; from evalship.cli import main, run\n"
        "run.main = lambda args: int(os.environ['OPENAI_API_KEY'])\n"
        "main.script()"
    )
    env = os.environ | {"EVALSHIP_DEBUG": debug, "OPENAI_API_KEY": "sk-0123456789abcdefghijklmn"}
    command = [sys.executable, "-c", script, "run"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, "0123456789" in done.stderr) == (3, False)
    if debug:
        assert done.stderr.startswith("Traceback")
    else:
        [line] = done.stderr.splitlines()
        assert "EVALSHIP_DEBUG=1" in line
