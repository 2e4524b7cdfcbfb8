"""A baseline records the suite's version, and `gated` serves no other."""

import json
import shutil
import sys

import pytest

import evalship

SUITE = "evals/s.eval.yaml"
UPDATE = f"evalship baseline {SUITE} --update"
GUARDS = ["equals", {"max_words": 5}]


@pytest.fixture
def recorded(feature):
    feature.cases(4)
    feature.suite(checks=GUARDS)
    feature.record()
    return feature


def gated(**keys):
    return evalship.Client.from_suite(SUITE, gated=True, **keys)


def refusal(**keys):
    with pytest.raises(evalship.UsageError) as raised:
        gated(**keys)
    return str(raised.value)


def as_released(feature, format=2):
    data = json.loads(feature.file.read_text())
    del data["fingerprint"]["version"], data["fingerprint"]["version_parts"], data["served_models"]
    feature.file.write_text(json.dumps(data | {"format": format}))


def test_a_gated_client_needs_only_the_suite_and_its_baseline(recorded, project):
    (project / "evals/s.jsonl").unlink()
    version = json.loads(recorded.file.read_text())["fingerprint"]["version"]
    assert gated(cache="off", timeout=5).ask("c0").version == version


@pytest.mark.parametrize("kind", ["Client", "AsyncClient"])
def test_an_edit_is_refused_until_an_update_that_costs_nothing(recorded, kind):
    assert "--update" not in recorded.gate().err
    recorded.suite(checks=GUARDS, prompt="Think: {{ input }}", params={"seed": 1})
    ran = recorded.gate()
    assert ran.code == 0 and ran.gate["needs_update"]
    assert f"Before serving this version: {UPDATE}" in ran.err
    with pytest.raises(evalship.UsageError, match=f"in its prompt and params. Run: .*{UPDATE}"):
        getattr(evalship, kind).from_suite(SUITE, gated=True)
    recorded.record("--update")
    assert not recorded.calls
    getattr(evalship, kind).from_suite(SUITE, gated=True)


def test_an_edit_that_fails_its_gate_cannot_be_served(recorded):
    recorded.suite(checks=GUARDS, prompt="Worse: {{ input }}")
    recorded.fail(0, 1)
    assert recorded.gate().code == 1
    for options in [], ["--update"]:
        assert recorded.command("baseline", *options).code == 1
    assert recorded.command("baseline", "--add").code == 2
    assert "in its prompt" in refusal()


def test_a_failing_critical_case_is_refused_even_if_it_was_accepted(recorded):
    recorded.cases(4, c0={"critical": True})
    recorded.fail(0, reply=["no", "yes"])
    recorded.record("--accept")
    assert "the critical case 'c0' fails" in refusal()
    assert recorded.gate().gate["needs_update"]
    recorded.record("--update")
    assert gated().ask("c0").text == "yes"


def test_keywords_count(recorded):
    assert "in its params. Keywords count (params)" in refusal(params={"temperature": 1})
    assert "in its guards" in refusal(checks=["equals"])


def test_a_baseline_of_another_model_or_suite_is_refused(recorded, write, project):
    recorded.record("--model", "openai:other")
    assert "in its models" in refusal()
    assert "Before serving" not in recorded.gate("--model", "openai:third").err
    write("evals/t.eval.yaml", {"extends": "s.eval.yaml", "prompt": "T: {{ input }}"})
    assert recorded.cli("baseline", "evals/t.eval.yaml").code == 0
    shutil.copy(project / "evals/t.baseline.json", recorded.file)
    assert "in its prompt" in refusal()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:-20], "Restore it from git"),
        (lambda text: "", "Restore it from git"),
        (lambda text: f"<<<<<<< a\n{text}=======\n{text}>>>>>>> b\n", "merge conflict"),
        (lambda text: text.replace('"format":3', '"format":99'), "newer"),
    ],
)
def test_a_damaged_baseline_is_refused(recorded, spoil, cause):
    recorded.file.write_text(spoil(recorded.file.read_text()))
    assert cause in refusal()
    recorded.file.unlink()
    assert f"Record one: evalship baseline {SUITE}" in refusal()


def test_a_released_baseline_is_honoured_as_far_as_its_fingerprint_goes(recorded):
    as_released(recorded)
    recorded.suite(checks=[{"equals": None, "exact": True}, GUARDS[1]])
    gated()
    for part, keys in [
        ("prompt", {"checks": GUARDS, "vars": {"a": 1}}),
        ("models", {"checks": GUARDS, "model": "openai:n"}),
        ("guards", {"checks": ["equals", {"max_words": 6}]}),
        ("guards", {"checks": ["equals"]}),
    ]:
        recorded.suite(**keys)
        assert f"in its {part}." in refusal()
    recorded.suite(checks=GUARDS)
    assert not recorded.gate().gate.get("needs_update")
    recorded.record("--add")
    assert '"version"' in recorded.file.read_text()


def test_the_gate_names_a_guard_whose_helper_has_changed(recorded, write):
    write("evals/rule.py", "MOST = 9\ndef short(output): return len(output) < MOST\n")
    recorded.suite(checks=["equals", {"python": "rule.py:short"}])
    recorded.record()
    write("evals/rule.py", "MOST = 10\ndef short(output): return len(output) < MOST\n")
    assert "in its guards" in refusal()
    ran = recorded.gate()
    assert "Changed since the baseline: the guards." in ran.err and "Before serving" in ran.err


def test_a_canary_needs_a_baseline_of_its_own_and_a_shadow_does_not(recorded, write):
    write("evals/next.eval.yaml", {"extends": "s.eval.yaml", "prompt": "N: {{ input }}"})
    candidate = {"suite": "next.eval.yaml", "share": 0.5}
    recorded.suite(checks=GUARDS, candidate=candidate | {"shadow": True})
    gated()
    recorded.suite(checks=GUARDS, candidate=candidate)
    assert "a canary answers users" in refusal() and "baseline evals/next.eval.yaml" in refusal()
    assert recorded.cli("baseline", "evals/next.eval.yaml").code == 0
    gated()
    write("evals/next.eval.yaml", "prompt: [")
    assert gated().ask("c0").text == "yes"


@pytest.mark.parametrize(
    "target", [{"python": "app.py:answer"}, {"command": [sys.executable, "app.py"]}]
)
def test_an_app_with_a_gated_client_can_be_gated(feature, write, target):
    app = """
        import pathlib, evalship
        suite = pathlib.Path(__file__).with_name("s.eval.yaml")
        client = evalship.Client.from_suite(suite, gated=True)
        def answer(input): return client.ask(input).text
        if __name__ == "__main__": print(answer(input()))
    """
    write("evals/app.py", app)
    feature.cases(1)
    feature.suite(target=target, gate={"runs": 1, "tolerance": 0})
    feature.record()
    assert gated().ask("c0").text == "yes"
