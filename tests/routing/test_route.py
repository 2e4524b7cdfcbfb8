import json
import random
import runpy
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalship.evals.runner import Options
from evalship.routing.strategies import difference_interval
from evalship.routing.study import Study
from evalship.routing.survey import CaseTrial, Survey
from evalship.suite.load import make_suite
from scripted import chat, error

MODELS = {
    "cheap": {"id": "openai:cheap", "price": {"input": 1, "output": 1}},
    "dear": {"id": "openai:dear", "price": {"input": 10, "output": 10}},
}
SUITE = {
    "models": MODELS,
    "model": ["cheap", "dear"],
    "checks": [{"one_of": ["yes", "no"]}, "equals"],
}


def cases(hard="refund", count=80, **columns):
    """Every fourth is hard."""
    return [
        {"input": f"{'parcel' if n % 4 else hard or 'parcel'} ticket {n}", "expect": "yes"}
        | {name: values[n % 4 == 0] for name, values in columns.items()}
        for n in range(count)
    ]


def cheap_says(wrong):
    def reply(call):
        hard = int(call.text.split()[-1]) % 4 == 0
        return wrong if hard and call.body["model"] == "cheap" else "yes"

    return reply


@pytest.fixture
def route(server, cli, write):
    def route(*options, **keys):
        write("a.eval.yaml", {**SUITE, "cases": cases(), **keys})
        ran = cli("route", "a.eval.yaml", "--json", "-", *options)
        if ran.out:
            ran.by = {one["kind"]: one for one in ran.json.get("strategies", ())}
        return ran

    return route


def test_escalation_pays_when_a_guard_catches_the_small_models_mistakes(server, route):
    server.reply = cheap_says("no idea")
    ran = route()
    assert (ran.code, ran.json["verdict"], ran.json["winner"]) == (0, "pays", "escalation")
    assert {kind: (one["score"], one["large_share"]) for kind, one in ran.by.items()} == {
        "small": (0.75, 0),
        "large": (1, 1),
        "escalation": (1, 0.25),
        "best": (1, 0.25),
    }
    # Escalation pays for the small model's failed try, and hindsight does not.
    assert ran.by["escalation"]["cost_usd"] == pytest.approx(12e-6 + 0.25 * 120e-6)
    assert ran.by["best"]["cost_usd"] == pytest.approx(0.75 * 12e-6 + 0.25 * 120e-6)
    assert len(server.calls) == 160
    assert "Routing pays: keep escalation." in ran.err


def test_what_is_worked_out_is_what_a_run_then_does(server, route, cli):
    server.reply = lambda call: random.Random(call.text + call.body["model"]).choice(
        ["yes", "no", "no idea", chat("ye", "length")]
    )
    routes = [{"name": "r", "when": {"matches": "refund"}, "use": "dear"}]
    rules = route(routes=routes).by["rules"]
    ran = cli("run", "a.eval.yaml", "--json", "-").suite
    assert (rules["current"], rules["passed"]) == (True, ran["passed"])
    assert rules["cost_usd"] * 80 == pytest.approx(ran["cost_usd"])


def test_a_check_that_reads_the_right_answer_never_escalates(server, route):
    server.reply = cheap_says("no")
    assert route().by["escalation"]["large_share"] == 0


@pytest.mark.parametrize(
    ("keys", "condition"),
    [
        ({}, "matches"),
        ({"cases": cases("a " * 200 + "parcel")}, "tokens_over"),
        ({"cases": cases("", tier=["no", "007"]), "prompt": "{{ tier[:0] }}{{ input }}"}, "vars"),
    ],
)
def test_a_proposed_rule_can_be_pasted_into_the_suite(server, route, cli, write, keys, condition):
    server.reply = cheap_says("no")
    ran = route(**keys)
    assert list(ran.json["proposal"]["route"]["when"]) == [condition]
    pasted = ran.err.partition("`routes`:\n")[2].split("\n\n")[0]
    write("b.eval.yaml", f"  extends: a.eval.yaml\n{pasted}\n")
    suite = cli("run", "b.eval.yaml", "--json", "-").suite
    assert suite["score"] == 1
    assert sum(case["model"] == "openai:dear" for case in suite["cases"]) == 20
    assert "keep the suite's routes" in cli("route", "b.eval.yaml").out


def test_a_column_that_production_never_sees_is_not_routed_on(server, route):
    server.reply = cheap_says("no")
    ran = route(cases=cases("", cheap_was_right=["yes", "no"]))
    assert (ran.json["verdict"], ran.json["proposal"]) == ("does_not_pay", None)
    assert "Routing does not pay" in ran.err
    assert "dear scores 25 points more than cheap" in ran.err


def test_it_says_so_when_the_small_model_is_as_good(server, route):
    server.reply = "yes"
    assert "dear is not measurably better than cheap" in route().err


def test_noise_seldom_passes_for_a_rule():
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=5)) for _ in range(60)]
    rows = [
        {"input": " ".join(rng.sample(words, rng.randint(3, 20))), "expect": "yes"}
        for _ in range(120)
    ]
    survey = Survey(make_suite({**SUITE, "cases": rows}), [], Options())
    fooled = 0
    for _ in range(60):
        survey.trials = {
            name: [CaseTrial(rng.random() < rate, cost, 0.1) for _ in rows]
            for name, rate, cost in (("cheap", 0.6, 1), ("dear", 0.9, 10))
        }
        fooled += Study(survey).conclude().verdict == "pays"
    assert fooled <= 2


@given(st.lists(st.sampled_from([-1, 0, 1]), min_size=1))
def test_a_difference_is_never_certain_and_favours_neither_side(differences):
    low, high = difference_interval(differences)
    assert low < sum(differences) / len(differences) < high
    assert difference_interval([-d for d in differences]) == pytest.approx((-high, -low))


def test_unknown_prices_stay_unknown(server, route):
    server.reply = cheap_says("no idea")
    ran = route(models={"cheap": "openai:cheap", "dear": "openai:dear"})
    assert [one["cost_usd"] for one in ran.by.values()] == [None] * 4
    assert ran.json["winner"] == "escalation"


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ([], {"model": ["dear", "cheap"]}),
        ([], {"model": "dear"}),
        ([], {"model": list(MODELS.values()), "models": {}}),
        (["--model", "cheap"], {"model": "dear"}),
        (["--model", "dear", "--model", "cheap"], {"model": "openai:other"}),
    ],
)
def test_the_small_model_is_the_one_that_cost_less(server, route, options, keys):
    found = route("--limit", 1, *options, **keys).json
    assert (found["small"][-5:], found["large"][-4:], len(server.calls)) == ("cheap", "dear", 2)


def test_a_warm_cache_does_not_make_a_model_look_free(server, route, cli):
    before = route("--limit", 4).by["small"]["cost_usd"]
    cli("run", "a.eval.yaml", "--model", "cheap", "--limit", 4)
    assert route("--limit", 4).by["small"]["cost_usd"] == before > 0


def test_an_outage_is_not_taken_for_a_weak_model(server, route):
    server.reply = cheap_says(error(500))
    ran = route(retries=0)
    assert (ran.code, ran.json["verdict"], ran.json["winner"]) == (3, "unmeasured", None)
    assert "cheap left 20 cases unanswered" in ran.err


@pytest.mark.parametrize(
    ("options", "keys", "code", "message"),
    [
        ([], {"model": "openai:m", "models": {}}, 2, "routing needs two models"),
        ([], {"target": {"recorded": "expect"}}, 2, "picks its own model"),
        (["--only", "typo"], {}, 2, "unknown tag or id"),
        ([], {"model": ["cheap", "anthropic:claude-haiku-5-5"]}, 3, "ANTHROPIC_API_KEY"),
        (["--dry-run"], {}, 0, "80 calls"),
    ],
)
def test_nothing_is_spent_on_a_study_that_cannot_be_made(
    server, route, options, keys, code, message
):
    ran = route(*options, **keys)
    assert (ran.code, server.calls) == (code, [])
    assert message in ran.err


def test_max_cost_stops_the_study(server, route):
    ran = route("--max-cost", "0.0001")
    assert (ran.code, "--max-cost" in ran.err, len(server.calls)) == (3, True, 8)


def test_recorded_models_reproduce_and_escalation_beats_a_learned_router(server, route, data):
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/routing.py"))
    lines = (data / "routing/gsm8k_small_large.jsonl").read_bytes().splitlines()
    rows = [json.loads(line) for line in lines]
    server.reply = benchmark["replay"](rows)
    published = {"python": f"{benchmark['__file__']}:as_published"}
    whole = route(**benchmark["suite"](rows, server.url, published)).by
    assert [whole[kind]["passed"] for kind in ("small", "large", "best")] == [833, 1121, 1215]

    guards, held_out = benchmark["choose"](rows[0::2])[0], rows[1::2]
    found = route(**benchmark["suite"](held_out, server.url, published, guards)).by["escalation"]
    small, large = (sum(row[f"{m}_correct"] for row in held_out) for m in ("small", "large"))
    assert (found["passed"] - small) / (large - small) > 0.5
    assert found["large_share"] < 0.2
