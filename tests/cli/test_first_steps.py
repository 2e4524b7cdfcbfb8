"""What a new user reads first: the help, the Makefile's refusals and the editor's schema."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from evalship.cli.main import COMMANDS, parser_for
from evalship.core.documents import read_document

ROOT = Path(__file__).parents[2]
SCHEMA = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/suite.schema.json").read_bytes()))
# A whole suite, or a piece of one.
SUITE_BLOCK = re.compile(r"^```yaml(?: file=\S+\.eval\.yaml[^\n]*)?\n(.*?)^```$", re.M | re.S)


@pytest.mark.parametrize("command", [*COMMANDS, "cache stats", "cache clear", "cache audit"])
def test_help_gives_a_purpose_examples_that_parse_and_exit_codes(cli, command):
    text = cli(*command.split(), "--help").out
    assert cli("help", *command.split()).out == text
    assert re.search(r"\n\n[A-Z].*\n\n  evalship .*\nExit: 0 ", text, re.S)
    for example in re.findall(r"^  evalship (.*)", text, re.M):
        name, *arguments = shlex.split(example, comments=True)
        parser_for(name).parse_args(arguments)


def test_help_groups_the_commands_by_job_as_the_concepts_do(cli):
    groups = re.findall(r"^(\w.*)\n((?:  .*\n)+)", cli("--help").out, re.M)
    shown = {job.lower(): re.findall(r"^  (\w+)", rows, re.M) for job, rows in groups}
    page = (ROOT / "docs/concepts.md").read_text("utf-8").partition("## The commands")[2]
    table = re.findall(r"^\| (.*) \| (`.*)", page, re.M)
    assert shown == {job.lower(): re.findall(r"`(\w+)`", cell) for job, cell in table}
    assert sorted(name for names in shown.values() for name in names) == sorted(COMMANDS)


def test_the_schema_accepts_every_suite_in_the_docs_and_examples(write):
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    files = [*ROOT.glob("examples/*/*.eval.yaml"), *ROOT.glob("src/**/*.eval.yaml")]
    blocks = [(p, text) for p in pages for text in SUITE_BLOCK.findall(p.read_text("utf-8"))]
    assert len(blocks) > 20 and len(files) > 4
    for path, text in [*blocks, *((file, file.read_text("utf-8")) for file in files)]:
        suite = read_document(write("suite.yaml", text)).data
        assert [error.message for error in SCHEMA.iter_errors(suite)] == [], path


@pytest.mark.parametrize(
    "mistake", ["modle: a", "checks: [equal]", "checks: [one_of]", "gate: {runs: many}"]
)
def test_the_schema_refuses_a_mistake(mistake):
    assert not SCHEMA.is_valid(yaml.safe_load(mistake))


@pytest.mark.parametrize(
    ("lack", "remedy"),
    [
        ("sys.version_info = (3, 10)", "make PYTHON="),
        ("sys.modules['ensurepip'] = None", "apt install python3-venv"),
    ],
)
def test_make_says_what_a_python_lacks_and_leaves_nothing(project, write, program, lack, remedy):
    shutil.copy(ROOT / "Makefile", project)
    write("pyproject.toml", "")
    write("python.py", f"import sys; {lack}; exec(sys.argv[2])")
    command = [program("make"), "test", f"PYTHON={sys.executable} python.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0 and remedy in done.stderr
    assert not (project / ".venv").exists()
