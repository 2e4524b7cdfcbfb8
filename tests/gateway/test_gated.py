"""The version on the gateway's replies, and `serve --gated`."""

import signal

import pytest

from evalship.core.runtime import flush_all
from evalship.suite import load_suite
from scripted import error

FILE = "evals/m.eval.yaml"
SUITE = {
    "model": "openai:m",
    "prompt": "Q: {{ input }}",
    "cases": [{"input": "a", "expect": "yes"}],
}


@pytest.fixture
def recorded(server, write, cli):
    server.reply = "yes"
    write(FILE, SUITE)
    assert cli("baseline").code == 0


def test_every_reply_and_trace_of_a_suite_has_its_version(engine, gateway, server, cli):
    door = gateway(m=SUITE | {"retries": 0}, allow=["openai:plain"])
    version = load_suite(FILE).version
    run = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    answers = [door.ask(), door.ask(), door.ask("b", stream=True), door.ask("c", headers=run)]
    assert door.ask(model="openai:plain")["version"] is None
    server.reply = error(500)
    answers += [door.ask("d"), door.ask("e", stream=True)]
    assert (answers[1]["cache"], answers[-1].status) == ("hit", 502)
    assert [answer["version"] for answer in answers] == [version] * 6
    flush_all()
    traces = cli("traces", "--json", "-").json["traces"]
    assert sorted(trace["version"] or "" for trace in traces) == ["", *[version] * 6]


def test_start_up_names_the_suites_that_are_not_gated(recorded, serve, write):
    write("evals/new.eval.yaml", SUITE)
    write(FILE, SUITE | {"vars": {"a": 1}})
    door = serve()
    assert "m.eval.yaml: this suite differs from its baseline in its vars" in door.wait_for("Not g")
    assert "new.eval.yaml: this suite has no baseline" in door.wait_for("Not gated")
    assert f"m ({door.ask()['version']})" in door.printed


def test_gated_refuses_an_edit_and_anything_that_would_pass_through(recorded, cli, write, project):
    def refusal(*options):
        ran = cli("serve", "--port", "0", "--gated", *options)
        assert ran.code == 2
        return ran.err

    assert "Leave out --allow-model" in refusal("--allow-model", "*")
    write(FILE, SUITE | {"model": "openai:n"})
    assert "in its models" in refusal()
    (project / FILE).unlink()
    assert "there is no suite here" in refusal()


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_gated_reload_keeps_the_old_suite_until_the_edit_is_recorded(
    recorded, serve, write, cli, until, workers
):
    door = serve("--gated", "--workers", workers)
    old = door.ask()["version"]
    write(FILE, SUITE | {"prompt": "New: {{ input }}"})
    door.process.send_signal(signal.SIGHUP)
    assert "in its prompt" in door.wait_for("Not reloaded")
    assert door.ask()["version"] == old
    assert cli("baseline", "--update").code == 0
    door.process.send_signal(signal.SIGHUP)
    until(lambda: door.ask()["version"] == load_suite(FILE).version != old)
    assert "Not gated" not in door.printed


def test_gated_holds_a_canary_to_its_baseline_and_never_serves_an_ungated_shadow(
    recorded, serve, write, cli
):
    write("evals/next.eval.yaml", SUITE | {"prompt": "New: {{ input }}"})
    candidate = {"suite": "next.eval.yaml", "share": 1}
    write(FILE, SUITE | {"candidate": candidate})
    ran = cli("serve", "--port", "0", "--gated")
    assert ran.code == 2 and "a canary answers users" in ran.err
    write(FILE, SUITE | {"candidate": candidate | {"shadow": True}})
    door = serve("--gated")
    assert door.ask()["version"] == load_suite(FILE).version
    assert door.ask(model="next").status == 404
    write(FILE, SUITE | {"candidate": candidate})
    assert cli("baseline", "evals/next.eval.yaml").code == 0
    door.process.send_signal(signal.SIGHUP)
    door.wait_for("Reloaded")
    assert door.ask()["version"] == load_suite("evals/next.eval.yaml").version


def test_a_shadow_that_was_copied_with_its_candidate_key_is_still_a_shadow(recorded, serve, write):
    present = SUITE | {"candidate": {"suite": "next.eval.yaml", "share": 1, "shadow": True}}
    write(FILE, present)
    write("evals/next.eval.yaml", present | {"prompt": "New: {{ input }}"})
    door = serve("--gated")

    assert door.ask().status == 200 and door.wait_for("has a shadow")
    refused = door.ask(model="next")
    assert refused.status == 404 and "match their baselines" in refused.error["message"]
