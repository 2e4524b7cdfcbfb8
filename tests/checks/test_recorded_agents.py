"""Recorded runs of an agent on tau-bench's airline tasks, whose true results are published."""

import json
import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs/reference/checks.md"


def test_the_suite_in_the_docs_agrees_with_the_true_reward(data, cli, write):
    runs = data / "agents/tau_airline.jsonl"
    suite = re.search(r"(?s)```yaml\n(target: \{transcript[^`]*)```", DOCS.read_text("utf-8"))[1]
    path = write("tau.eval.yaml", suite.replace(runs.name, json.dumps(str(runs))))
    found = cli("run", path, "--json", "-").suite
    truth = {row["id"]: row["reward"] for row in map(json.loads, runs.read_bytes().splitlines())}
    assert (found["total"], found["unanswered"]) == (200, 0)
    assert sum(case["passed"] == truth[case["id"]] for case in found["cases"]) == 198


def test_repeats_give_the_published_pass_k(data, cli, write):
    rewards = {}
    for row in map(json.loads, (data / "agents/tau_airline.jsonl").read_bytes().splitlines()):
        rewards.setdefault(f"task {row['task']}", []).append(row["reward"])
    write("trials.py", f"REWARDS = {rewards}\ndef replay(task):\n    return REWARDS[task].pop()\n")
    cases = [{"input": task, "expect": 1} for task in rewards]
    suite = write("a.eval.yaml", {"target": {"python": "trials.py:replay"}, "cases": cases})
    found = cli("run", suite, "--repeat", 4, "--json", "-").suite
    assert found["pass_k"] == [0.42, 82 / 300, 0.22, 0.2]
