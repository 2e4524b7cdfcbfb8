"""JUnit, Markdown, GitHub's summary and annotations, and `pytest --evals`."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest
import xmlschema

from scripted import error

NASTY = (
    "</td><script>x</script> \x1b[2J \x00 \uffff ]]> ```\n::error::x\n@all ![i](http://a/b) 100%"
)


@pytest.fixture
def suite(write, server):
    """Three cases, of which "known" always fails."""
    rows = [{"id": "a<&>\x1b", "input": "a " + NASTY}, {"id": "b", "input": "b"}]
    rows = [{**row, "expect": "ok"} for row in rows] + [
        {"id": "known", "input": "c", "expect": "x"}
    ]
    write("evals/cases.jsonl", rows)
    return write("evals/a.eval.yaml", "model: openai:m\ncases: cases.jsonl\nretries: 0\ncache: off")


@pytest.fixture
def regressed(suite, server, cli):
    cli("baseline")
    server.reply = lambda call: NASTY if call.text.startswith("a") else "ok"


@pytest.fixture
def junit(data, cli, project):
    """Runs a command, validates its report, and gives what each test holds."""
    schema = xmlschema.XMLSchema(data / "formats/junit/junit-10.xsd")

    def junit(*command):
        cli(*command, "--junit", "junit.xml")
        schema.validate(project / "junit.xml")
        (root,) = ElementTree.parse(project / "junit.xml").getroot()
        kinds = [test[0].tag if len(test) else "pass" for test in root]
        assert int(root.get("tests")) == len(kinds)
        assert int(root.get("failures")) == kinds.count("failure")
        return kinds

    return junit


def test_junit_tells_a_failure_from_an_error(suite, server, junit):
    server.reply = lambda call: {"b": error(503), "c": "x"}.get(call.text, NASTY)
    assert junit("run") == ["failure", "error", "pass"]


def test_junit_of_a_gate_fails_only_on_what_the_gate_does(regressed, server, junit):
    assert junit("gate") == ["failure", "failure", "pass", "skipped"]
    server.reply = "ok"
    assert junit("gate") == ["pass", "pass", "pass", "skipped"]
    server.reply = error(503)
    assert set(junit("gate")) == {"error"}


def test_junit_of_a_comparison_fails_on_what_broke(suite, server, junit):
    server.reply = lambda call: "no" if (call.body["model"], call.text) == ("n", "b") else "ok"
    kinds = junit("compare", suite, "--model", "openai:m", "--model", "openai:n")
    assert kinds == ["failure", "pass", "failure", "skipped"]


def test_markdown_keeps_what_a_model_wrote_inside_code(regressed, cli):
    ran = cli("gate", "--markdown", "-")
    assert ran.out.startswith("<!-- evalship -->\n\n### ❌ `a` Regression: 1 broke\n")
    prose, code = ("".join(ran.out.split("```")[start::2]) for start in (0, 1))
    assert "<script>" in code
    assert "evalship baseline evals/a.eval.yaml --update --accept" in code
    assert not any(live in prose for live in ("<script>", "@all", "![i]"))
    assert not set(ran.out) & set("\x1b\x00")


def test_markdown_fits_a_comment_however_much_fails(write, cli):
    write(
        "c.jsonl",
        [{"input": f"{n}" + "東" * 900, "expect": "é" * 900, "o": "🚢" * 900} for n in range(40)],
    )
    for number in range(120):
        write(f"evals/s{number}.eval.yaml", "target: {recorded: o}\ncases: ../c.jsonl")
    text = cli("run", "--markdown", "-").out
    assert len(text.encode()) < 65_536
    assert text.count("### ❌") > 100


def test_github_gets_a_summary_and_annotations_on_the_cases_line(
    regressed, cli, project, monkeypatch
):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project / "summary.md"))
    verdict, case = [row for row in cli("gate").out.splitlines() if row.lstrip().startswith("::")]
    assert verdict.startswith("::error file=evals/a.eval.yaml,line=1,title=a%3A Regression")
    assert case.startswith("::error file=evals/cases.jsonl,line=1,")
    assert "100%25" in case
    assert "Regression: 1 broke" in (project / "summary.md").read_text()
    assert cli("gate", "--json", "-").suite["gate"]["verdict"] == "regression"


def run_pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_pytest_gates_suites_with_a_baseline_and_runs_the_others(suite, write, cli):
    cli("baseline")
    write("evals/b.eval.yaml", "extends: a.eval.yaml")
    write("evals/c.eval.yaml", "modle: x")
    write("pytest.ini", "[pytest]\ntestpaths = tests")
    write("tests/test_other.py", "def test_it(): pass")
    out = run_pytest("--evals").stdout
    assert "2 failed, 2 passed" in out
    assert "✗ c  [known]" in out
    assert 'Did you mean "model"?' in out


def test_the_plugin_does_nothing_unless_asked(suite, write, server, project):
    write("test_other.py", "import sys\ndef test_it(): assert 'evalship.core' not in sys.modules")
    assert "1 passed" in run_pytest().stdout
    assert (server.calls, (project / ".evalship").exists()) == ([], False)
