"""How soon a rollout stops a real regression, and how seldom it stops anything else.

    python benchmarks/rollout.py [TRIALS]

The data is LLMDrift's (Chen, Zaharia and Zou): which cases two snapshots of a model got right. Each
request is a case drawn at random, from a user of its own, and the verdict is looked at after every
request that could change it. An unchanged candidate fails as often as the present version, and
independently of it, which is the noisiest that it can be. In the last row users come back, so that
comparisons change after they are made.
"""

import json
import os
import random
import sys
from functools import partial
from operator import mul
from pathlib import Path
from statistics import median

from evalship.rollout.evidence import Answer, Evidence, Terms
from evalship.rollout.verdict import reason_to_stop

DATA = Path(os.environ.get("EVALSHIP_TEST_DATA", "../shared/data")) / "drift/llmdrift.jsonl"
MODES = {"shadow": None, "canary at 50%": 0.5, "canary at 5%": 0.05}
LONG = 20_000
# For each side, an answer that fails and one that passes.
ANSWERS = [[Answer("", side, outcome) for outcome in ("invalid_output", "ok")] for side in (0, 1)]


def trial(cases, share, most, rng):
    """How many requests the candidate had when it was stopped, or None after `most` in all.

    A case is whether the present version is right on it, and whether the candidate is.
    """
    evidence, asked, rises = Evidence(share is None, Terms(True)), 0, 0.0
    for old, new in rng.choices(cases, k=most):
        if share is None:
            answers = ANSWERS[0][old], ANSWERS[1][new]
        else:
            answers = (ANSWERS[1][new] if rng.random() < share else ANSWERS[0][old],)
        evidence.add(*answers)
        asked += answers[-1].side
        before, rises = rises, sum(map(mul, *evidence.sample("failures")))
        # Only a comparison that the candidate lost can stop it, and only while it is behind.
        if rises > max(0, before) and reason_to_stop(evidence):
            return asked
    return None


def unchanged(rate):
    """Cases on which each version fails with this chance, whatever the other does."""
    marks = [at >= round(100 * rate) for at in range(100)]
    return [(old, new) for old in marks for new in marks]


def stops_on_returning_users(rate, share, rng):
    """Whether an unchanged candidate is stopped, with 200 users at a time who ask 10 times each.

    That is their mean. Each fails at a rate of their own, and a few are far busier than the rest.
    """

    def arrive(number):
        sides = (0, 1) if share is None else (int(rng.random() < share),)
        return str(number), sides, rng.betavariate(rate, 1 - rate)

    evidence, users = Evidence(share is None, Terms(True)), [arrive(-at) for at in range(200)]
    for number in range(1, LONG + 1):
        at = int(len(users) * rng.random() ** 2)
        unit, sides, chance = users[at]
        outcomes = ("invalid_output" if rng.random() < chance else "ok" for _ in sides)
        evidence.add(*(Answer("", *it, unit=unit) for it in zip(sides, outcomes, strict=True)))
        if rng.random() < 0.1:
            users[at] = arrive(number)
        if number % 100 == 0 and reason_to_stop(evidence):
            return True
    return False


def middle(found):
    value = median(float("inf") if one is None else one for one in found)
    return "never" if value == float("inf") else f"{value:,.0f}"


def main(trials):
    rng = random.Random(1)
    print("| change | right | " + " | ".join(MODES) + " |\n|---|---|---|---|---|")
    for row in map(json.loads, DATA.read_text().splitlines()):
        cases = [(a == "1", b == "1") for a, b in zip(row["old"], row["new"], strict=True)]
        old, new = (sum(side) / len(cases) for side in zip(*cases, strict=True))
        cells = []
        for share in MODES.values():
            found = [trial(cases, share, LONG if new < old else 1000, rng) for _ in range(trials)]
            stops = sum(one is not None for one in found)
            cells.append(f"after {middle(found)}" if new < old else f"{stops} of {trials} stopped")
        name = f"{row['task']}, {row['old_model']}"
        print(f"| {name} | {old:.0%} → {new:.0%} | {' | '.join(cells)} |", flush=True)
    # The four present versions that regressed, in turn.
    rates = [(0.16, 0.164, 0.48, 0.78)[at % 4] for at in range(trials)]
    rows = {
        f"none, {LONG:,} requests": lambda rate, share: trial(unchanged(rate), share, LONG, rng),
        "the same, from users who return": partial(stops_on_returning_users, rng=rng),
    }
    for name, run in rows.items():
        stops = (sum(bool(run(rate, share)) for rate in rates) for share in MODES.values())
        cells = [f"{count} of {trials} stopped" for count in stops]
        print(f"| {name} | | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 400)
