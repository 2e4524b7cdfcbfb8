"""Suite files: every mistake gets its file, line and remedy before any call."""

import subprocess
import sys

import pytest

START = "model: openai:m\ncases: [{input: a, expect: ok}]\n"


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("promt: hi", 3, 'unknown key "promt". Did you mean "prompt"?'),
        ("gate:\n  runs: 5\n  tolerence: 0.1", 5, 'Did you mean "tolerance"?'),
        ("gate:\n  tolerance: 2", 4, '"gate.tolerance" must be a number from 0 to 1, not "2"'),
        ("timeout: soon", 3, '"timeout" must be a number above 0, not "soon"'),
        ("concurrency: 0", 3, "a whole number from 1"),
        ("retries: true", 3, "a whole number from 0"),
        ("cache: {mode: never}", 3, '"auto" or "always" or "off"'),
        ("models:\n  big:\n    base_url: http://localhost", 4, '"models.big" needs "id"'),
        ("models:\n  big: opnai:x", 4, 'Did you mean "openai"?'),
        ("models:\n  big: gpt-6-luna", 4, "provider:name"),
        ("routes:\n  - {name: a, when: {matches: '('}, use: 'openai:x'}", 4, "not a regular"),
        ("routes:\n  - {name: a, when: {}, use: big}", 4, "provider:name"),
        ("checks:\n  - equals\n  - one_off: [a]", 5, 'Did you mean "one_of"?'),
        ("prompt:\n  - sytem: hi", 4, 'Did you mean "system"?'),
        ("prompt:\n  - system: a\n  - user: '{% if %}'", 5, "not valid Jinja"),
        ("prompt: {file: gone.txt}", 3, "cannot read gone.txt"),
        ("target: {recorded: a, python: 'b.py:f'}", 3, "exactly one"),
        ("trace: {redact: ['(']}", 3, "not a regular"),
        ("extends: gone.yaml", 3, "cannot read gone.yaml"),
        ("extends: a.eval.yaml", 3, "leads back to this suite"),
        ("candidate: b.eval.yaml", 3, "Write it as {suite: next.eval.yaml, share: 0.05}"),
        ("candidate: {suite: b.eval.yaml}", 3, '"candidate" needs "share"'),
        ("candidate: {suite: b, share: 5}", 3, '"candidate.share" must be a number from 0 to 1'),
        ("Model: openai:n", 3, "given twice"),
    ],
)
def test_a_mistake_is_named_with_its_line(write, cli, server, text, line, message):
    write("a.eval.yaml", START + text)
    ran = cli("run", "a.eval.yaml")
    assert (ran.code, server.calls) == (2, [])
    assert ran.err.startswith(f"a.eval.yaml:{line}: ")
    assert message in ran.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a suite is a mapping"),
        ("- a", "a suite is a mapping"),
        ("model: openai:m", 'no "cases"'),
        ("cases: [{input: a, expect: b}]", 'no "model"'),
        ("model: openai:m\ncases: []", "no cases"),
    ],
)
def test_a_suite_that_lacks_a_part_says_which(write, cli, text, message):
    write("a.eval.yaml", text)
    ran = cli("run", "a.eval.yaml")
    assert ran.code == 2
    assert ran.err.startswith("a.eval.yaml")
    assert message in ran.err


def test_keys_may_be_typed_loosely(write, cli, server):
    text = "Model: openai:m\nCases: [{input: a, expect: ok}]\nchecks: equals\nCache: off\nparams:\n"
    write("a.eval.yaml", text + "Gate: {max-broke: '1'}")
    assert [cli("run", "a.eval.yaml").code for _ in range(2)] == [0, 0]
    assert len(server.calls) == 2


def test_extends_overrides_keys_and_keeps_each_files_paths(write, cli, server):
    write("base/prompt.txt", "Base: {{ input }}")
    write("base/cases.csv", "input,expect\na,ok\n")
    write("base/a.eval.yaml", "model: openai:m\nprompt: {file: prompt.txt}\ncases: cases.csv")
    write("evals/b.eval.yaml", "extends: ../base/a.eval.yaml\nmodel: openai:other")
    assert cli("run", "--json", "-").suite["name"] == "b"
    assert (server.calls[0].body["model"], server.calls[0].text) == ("other", "Base: a")


def test_a_mistake_in_an_extended_suite_names_that_file(write, cli):
    write("base.yaml", START + "retires: 1")
    write("b.eval.yaml", "extends: base.yaml")
    assert cli("run", "b.eval.yaml").err.startswith("base.yaml:3: ")


def test_temperature_is_0_unless_given_or_null(write, cli, server):
    for params in ("{}", "{temperature: 0.7}", "{temperature: null}"):
        cli("run", write("a.eval.yaml", f"{START}params: {params}"))
    assert [call.body.get("temperature") for call in server.calls] == [0, 0.7, None]


def test_pytest_skips_a_suite_that_is_only_there_to_be_extended(write, server):
    write("base.eval.yaml", "model: openai:m")
    write("a.eval.yaml", "extends: base.eval.yaml\ncases: [{input: a, expect: ok}]")
    write("lost.eval.yaml", "model: openai:m")
    ran = subprocess.run([sys.executable, "-m", "pytest", "--evals"], capture_output=True)
    assert b"1 failed, 1 passed, 1 skipped" in ran.stdout
