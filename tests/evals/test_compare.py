"""`evalship compare`."""

import pytest

from scripted import error

# Fixed, broken and McNemar's exact p, from direct answers to chain of thought.
PUBLISHED = {
    "boolean_expressions": (20, 9, 0.0614),
    "causal_judgement": (28, 46, 0.0474),
    "date_understanding": (69, 10, 5.54e-12),
    "dyck_languages": (65, 40, 0.0187),
    "multistep_arithmetic_two": (117, 1, 7.16e-34),
    "object_counting": (122, 2, 7.29e-34),
    "penguins_in_a_table": (40, 21, 0.0204),
    "ruin_names": (25, 42, 0.0498),
    "sports_understanding": (67, 5, 6.39e-15),
    "word_sorting": (19, 44, 0.00223),
}
ANSWER = r"(?s)^(?:.*the answer is )?\s*(.*?)\.?\s*$"


@pytest.mark.parametrize("task", PUBLISHED)
def test_big_bench_hard_reproduces(data, write, cli, task):
    for way in ("direct", "cot"):
        keys = {"target": {"recorded": "output"}, "cases": str(data / f"bbh/{task}.{way}.jsonl")}
        check = {"equals": None, "exact": True, "extract": ANSWER}
        write(f"{way}.eval.yaml", {**keys, "checks": [check]})
    (found,) = cli("compare", "direct.eval.yaml", "cot.eval.yaml", "--json", "-").json[
        "comparisons"
    ]
    assert (len(found["fixed"]), len(found["broke"]), float(f"{found['p']:.3g}")) == PUBLISHED[task]


@pytest.fixture
def suite(write, server):
    cases = [{"id": f"c{n}", "input": f"q{n}", "expect": "ok"} for n in range(10)]
    return write("a.eval.yaml", {"model": "openai:a", "cases": cases, "retries": 0})


def test_two_models_are_shown_case_by_case_with_cost_and_latency(suite, server, cli):
    server.reply = lambda call: "no" if call.body["model"] == "b" and call.text < "q7" else "ok"
    ran = cli("compare", suite, "--model", "openai:a", "--model", "openai:b")
    assert ran.code == 0
    assert "q0  [c0]\n    expected  ok\n    A         ok\n    B         no" in ran.out
    assert "B is worse than A, by more than noise: 0 fixed, 7 broke, p = 0.0156." in ran.out
    assert "cost" in ran.out
    assert "p95" in ran.out


def test_result_files_compare_without_a_call_and_an_outage_is_no_difference(suite, server, cli):
    cli("run", suite, "--json", "a.json")
    server.reply = lambda call: {"q0": "no", "q1": "ok"}.get(call.text, error(503))
    cli("run", suite, "--json", "b.json", "--no-cache")
    ran = cli("compare", "a.json", "b.json")
    assert "Noise could explain the difference: 0 fixed, 1 broke, p = 1." in ran.out
    assert "Not compared: 8 unanswered" in ran.out
    assert len(server.calls) == 20


def test_what_cannot_be_compared_is_refused(suite, write, cli):
    other = write("b.eval.yaml", "model: openai:a\ncases: [{input: other, expect: ok}]")
    assert "two --model" in cli("compare", suite).err
    assert "not a result file" in cli("compare", write("x.json", "[1]"), suite).err
    assert "no case in common" in cli("compare", suite, other).err


def test_repeats_are_compared_by_pass_rate(write, server, cli):
    cases = [{"id": f"c{at}", "input": f"c{at}", "expect": "ok"} for at in range(10)]
    write("evals/r.eval.yaml", {"model": "openai:m", "cases": cases})
    for name, passes in ("a", [1, 2, 3, 4] + [5] * 6), ("b", [5, 3, 4, 3] + [5] * 6):
        left = {f"c{at}": ["ok"] * n + ["no"] * (5 - n) for at, n in enumerate(passes)}
        server.reply = lambda call, left=left: left[call.text].pop()
        cli("run", "evals/r.eval.yaml", "--repeat", 5, "--no-cache", "--json", f"{name}.json")
    ran = cli("compare", "a.json", "b.json", "--json", "-")
    [found] = ran.json["comparisons"]
    assert found["difference"] == pytest.approx(found["b"]["score"] - found["a"]["score"])
    assert (found["fixed"], found["broke"], found["p"]) == (["c0", "c1", "c2"], ["c3"], 0.5)
    assert found["counts"]["c0"] == {"a": [1, 5], "b": [5, 5]}
    assert "B − A = 10 points" in ran.err
    assert "[c1] passed 2/5 → 3/5\n    expected  ok\n    A         no\n    B         ok" in ran.err


def test_a_side_from_the_cache_costs_what_its_calls_did(write, cli, server):
    model = {"id": "openai:m", "price": {"input": 1000, "output": 0}}
    for name in "a", "b":
        keys = {"model": model, "prompt": name + "{{ input }}"}
        write(f"{name}.eval.yaml", {**keys, "cases": [{"input": "x", "expect": "ok"}]})
    cli("run", "a.eval.yaml")
    ran = cli("compare", "a.eval.yaml", "b.eval.yaml", "--json", "-")
    [found] = ran.json["comparisons"]
    assert len(server.calls) == 2 and ran.err.count("$0.010") == 2
    assert found["a"]["cost_usd"] == found["b"]["cost_usd"] == pytest.approx(0.01)


def test_a_note_beside_a_case_leaves_it_in_the_comparison(write, cli, server):
    for name, note in ("a", {}), ("b", {"note": "look"}):
        cases = [{"input": "x", "expect": "ok", **note}, {"input": "y", "expect": "ok"}]
        write(f"{name}.eval.yaml", {"model": "openai:m", "cases": cases})
    ran = cli("compare", "a.eval.yaml", "b.eval.yaml", "--json", "-")
    assert ran.json["comparisons"][0]["paired"] == 2
