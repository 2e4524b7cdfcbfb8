import json
import re
import signal
import subprocess
from math import inf
from pathlib import Path

import pytest

from evalship.tracing.load_errors import failed_reloads
from scripted import as_json, chat, error

DOCS = (Path(__file__).parents[2] / "docs/reference/monitoring.md").read_text(encoding="utf-8")
REGIONS = """
    models:
      eu: {id: "openai:m", headers: {region: eu}}
      us: {id: "openai:m", headers: {region: us}, price: {input: 100000, output: 0}}
      judge: openai:judge
    model: [eu, us]
    retries: 0
"""
JUDGED = (
    REGIONS + '    judges: [{name: "right", question: "Is it right?", model: judge, sample: 1}]'
)


def eu_is_down(call):
    if call.headers.get("region") == "eu":
        return error(503)
    return "FAIL" if "bad" in json.dumps(call.body["messages"]).split("!") else "PASS"


def served_by(name):
    return as_json(json.loads(chat("ok").parts[-1]) | {"model": name})


def test_a_sampled_judges_spend_is_counted_but_not_as_a_request(serve, server, write, until):
    server.reply = "PASS"
    suite = """
        model: {id: "openai:small", price: {input: 100000, output: 0}}
        models: {judge: {id: "openai:judge", price: {input: 300000, output: 0}}}
        judges: [{name: "right", question: "Is it right?", model: judge, sample: 1}]
    """
    write("evals/help.eval.yaml", suite)
    door = serve("--workers", "2")
    assert door.ask(model="help").status == 200

    until(lambda: door.metric("cost_usd_total", suite="help") == 4)
    assert door.metric("calls_total") == 2
    assert door.metric("requests_total") == door.metric("request_seconds_count") == 1


@pytest.mark.parametrize("stream", [False, True])
def test_failovers_and_skips_are_counted_by_alias(gateway, server, stream):
    server.reply = eu_is_down
    door = gateway(a=REGIONS)
    last = [door.ask(model="a", stream=stream) for _ in range(8)][-1]
    assert (last["model"], last["alias"], last["fallback"]) == ("openai:m", "us", "1")
    assert door.metric("failovers_total", alias="eu", outcome="provider_error") == 8
    assert door.metric("skips_total", alias="eu") == 3
    assert door.metric("requests_total", model="openai:m", alias="us") == 8
    assert door.metric("calls_total") == len(server.calls) == 13


def test_a_failed_guard_is_no_failover_and_a_model_may_have_no_alias(gateway, server):
    server.script("no")
    door = gateway(a="model: [openai:a, openai:b]\nchecks: [{one_of: [ok]}]")
    assert door.ask(model="a")["alias"] is None
    assert door.metric("failovers_total") == 0
    assert "alias" not in door.metrics()


def test_served_models_are_counted_within_a_bound_and_not_from_the_cache(gateway, server):
    server.reply = lambda call: served_by(f'm-"{call.text}')
    door = gateway(a="model: openai:m")
    for number in [0, *range(20)]:
        door.ask(str(number), model="a")
    assert door.metric("served_model_total") == 20
    assert door.metric("served_model_total", served_model=r"m-\"0") == 1
    assert door.metric("served_model_total", served_model="other") == 4


def test_past_the_last_row_everything_is_still_counted(gateway, server, monkeypatch):
    monkeypatch.setattr("evalship.gateway.metrics._ROWS", 128 + 4)
    door = gateway()
    for number in range(10):
        door.ask(model=f"m{number}")
    assert door.metric("requests_total") == door.metric("served_model_total") == 10
    assert door.metric("requests_total", model="other") == 8


def test_flags_verdicts_and_spend_add_up_over_workers(serve, server, write, until):
    server.reply = eu_is_down
    write("evals/a.eval.yaml", JUDGED)
    door = serve("--workers", "2", env={"EVALSHIP_KEY_SHOP": "k-shop", "EVALSHIP_KEY_OPS": "k-ops"})
    shop, ops = ({"x-api-key": key} for key in ("k-shop", "k-ops"))
    door.metrics = lambda: door.get("/metrics", ops).raw.decode()
    assert 'evalship_flags_total{suite="a"} 0' in door.metrics()
    answers = [door.ask(text, "a", shop) for text in ("!bad!", "one", "two", "three")]
    door.ask("four", "a", ops)
    for answer in answers[:2]:
        assert door.post("/v1/flag", {"request_id": answer["request-id"]}, shop).status == 200

    praise = {"request_id": answers[2]["request-id"], "good": True}
    assert door.post("/v1/flag", praise, shop).status == 200

    until(lambda: door.metric("verdicts_total", judge="right") == 5)
    assert door.metric("verdicts_total", outcome="judge_failed") == 1
    assert {door.metric("flags_total", suite="a") for _ in range(9)} == {2}
    assert [door.metric("cost_usd_total", key=key) for key in ("shop", "ops")] == [4, 1]


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_failed_reload_shows_until_one_works(serve, write, until, cli, workers):
    write("evals/a.eval.yaml", "model: openai:m")
    door = serve("--workers", workers)
    door.ask(model="a")
    write("evals/a.eval.yaml", "model: [")
    door.process.send_signal(signal.SIGHUP)
    door.wait_for("Not reloaded")
    assert {door.metric("reload_failed") for _ in range(9)} == {1}
    until(lambda: "a.eval.yaml" in cli("failures").out)
    assert failed_reloads(0, inf)[0].fixed is None

    write("evals/a.eval.yaml", "model: openai:m")
    door.process.send_signal(signal.SIGHUP)
    until(lambda: door.metric("reload_failed") == 0 and failed_reloads(0, inf)[0].fixed)


@pytest.mark.real
def test_a_store_that_is_down_shows_until_it_is_back(postgres, serve, until):
    door = serve("--workers", "2")
    postgres.stop()
    assert door.ask().status == 200
    until(lambda: door.metric("trace_store_down") == door.metric("traces_waiting") == 1)
    postgres.start()
    until(lambda: door.metric("trace_store_down") == door.metric("traces_waiting") == 0)


@pytest.fixture
def promtool(program, write):
    """Runs promtool beside the files that the docs give."""
    for name, text in re.findall(r"^```yaml file=(\S+)\n(.*?)^```$", DOCS, re.M | re.S):
        write(name, text)

    def promtool(*arguments, text=""):
        command = [program("promtool"), *arguments]
        done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stdout + done.stderr

    return promtool


@pytest.mark.real
def test_promtool_accepts_the_metrics_and_the_rules_name_only_those(
    promtool, serve, server, write, until
):
    server.reply = eu_is_down
    write("evals/a.eval.yaml", JUDGED + "\n    candidate: {suite: gone.eval.yaml, share: 1}")
    door = serve()
    for _ in range(6):
        door.ask(model="a")
    door.get("/nowhere")
    until(lambda: door.metric("verdicts_total"))
    promtool("check", "metrics", text=door.metrics())
    write("gateway.key", "key")
    promtool("check", "config", "prometheus.yml")

    rules = Path("alerts.yml").read_text()
    assert set(re.findall(r"evalship_\w+", rules)) <= set(re.findall(r"(?m)^\w+", door.metrics()))
    grouped = re.findall(r"\w+", " ".join(re.findall(r"(?:by|on) \((.*?)\)", rules)))
    assert set(grouped) - {"key"} <= set(re.findall(r'(\w+)="', door.metrics()))
    for name in re.findall(r"# TYPE evalship_(\w+)", door.metrics()):
        assert f"`{name}`" in DOCS


def rising(step):
    """A counter, by the minute, that stands still for an hour and then rises for one."""
    return f"0x60 {step}+{step}x59"


EU = 'suite="a",model="m",alias="eu"'
JUDGE = 'suite="a",judge="j"'
HEALTHY = {
    'requests_total{suite="a",outcome="ok"}': "0+100x120",
    'requests_total{suite="a",outcome="timeout"}': "0+1x120",
    f'failovers_total{{{EU},outcome="timeout"}}': "0+1x120",
    f"skips_total{{{EU}}}": "0x120",
    f'served_model_total{{{EU},served_model="v1",instance="one"}}': "0+100x120",
    # Neither a new replica nor a new suite is a change of model.
    f'served_model_total{{{EU},served_model="v1",instance="two"}}': "_x100 1+1x20",
    'served_model_total{suite="new",model="m",served_model="v2"}': "_x100 1+1x20",
    'flags_total{suite="a"}': "0x100 1x20",
    f'verdicts_total{{{JUDGE},outcome="ok"}}': "0+20x120",
    f'verdicts_total{{{JUDGE},outcome="judge_failed"}}': "0+1x120",
    f'verdicts_total{{{JUDGE},outcome="judge_error"}}': "0+1x120",
    "trace_store_down": "0x119 1",
    "traces_dropped_total": "3x120",
    "reload_failed": "0x120",
    'candidate_stopped{suite="a"}': "0x120",
    'candidate_failed{suite="a"}': "0x120",
    'cost_usd_total{key="shop"}': "0+0.1x120",
}
INCIDENTS = {
    "RequestsFailing": ('requests_total{suite="a",outcome="timeout"}', rising(10)),
    "FailingOver": (f'failovers_total{{{EU},outcome="timeout"}}', rising(10)),
    "ModelSkipped": (f"skips_total{{{EU}}}", rising(1)),
    "ServedModelChanged": (f'served_model_total{{{EU},served_model="v2"}}', "_x110 1x10"),
    "RepliesFlagged": ('flags_total{suite="a"}', rising(1)),
    "JudgeFailsReplies": (f'verdicts_total{{{JUDGE},outcome="judge_failed"}}', rising(5)),
    "JudgeBroken": (f'verdicts_total{{{JUDGE},outcome="judge_error"}}', rising(90)),
    "TraceStoreDown": ("trace_store_down", "0x110 1x10"),
    "TracesDropped": ("traces_dropped_total", rising(1)),
    "ReloadFailed": ("reload_failed", "0x110 1x10"),
    "CandidateStopped": ('candidate_stopped{suite="a"}', "0x110 1x10"),
    "CandidateFailed": ('candidate_failed{suite="a"}', "0x110 1x10"),
    "SpendHigh": ('cost_usd_total{key="shop"}', rising(1)),
}


@pytest.mark.real
def test_each_alert_fires_for_its_own_incident_and_no_other(promtool, write):
    def case(changed, alerts):
        series = (HEALTHY | changed).items()
        firing = [{"labels": f'{{alertname="Evalship{name}"}}', "value": 1} for name in alerts]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": f"evalship_{name}", "values": it} for name, it in series],
            "promql_expr_test": [{"expr": query, "eval_time": "2h", "exp_samples": firing}],
        }

    assert re.findall(r"alert: Evalship(\w+)", DOCS) == list(INCIDENTS)
    cases = [case({}, []), *(case(dict([it]), [name]) for name, it in INCIDENTS.items())]
    write("tests.json", {"rule_files": ["alerts.yml"], "tests": cases})
    promtool("test", "rules", "tests.json")
