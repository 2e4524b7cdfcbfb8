"""Fit the local verifier's regressions on pairs/development*.jsonl, and write weights.json.

    python benchmarks/fit_verifier.py

Never fit on pairs/held-out*.jsonl, or choose a setting by them: their figures are worth something
only while that is so.
"""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from evalship.semantic import verifier
from evalship.semantic.differences import difference

PAIRS = Path(__file__).with_name("pairs")

# Chosen by cross-validation over the development set's domains, on pairs/validation-messy.jsonl,
# and on Banking77 questions that `semantic.py traffic` does not ask.
PENALTY = 300
REWORDED_WEIGHT = 0.4  # Less gives more hits, but a larger share of them is false.


def read(name):
    lines = (PAIRS / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def reworded(rows):
    """Each near miss, against a paraphrase of its question.

    A near miss changes a word or two and a paraphrase changes many, so without these a
    regression learns that whatever is reworded is the same.
    """
    paraphrases = defaultdict(list)
    for row in rows:
        if row["same"] and row["kind"] != "small_edit":
            paraphrases[row["domain"], row["a"]].append(row["b"])
    misses = (row for row in rows if not row["same"])
    return [{**row, "a": a} for row in misses for a in paraphrases[row["domain"], row["a"]]]


def regress(features, labels, weights):
    """Penalised logistic regression by Newton's method. Returns the bias, then the slopes."""
    mean, spread = features.mean(axis=0), features.std(axis=0)
    scaled = (features - mean) / spread
    # There are fewer pairs than features, so it solves for a coefficient for each pair.
    kernel, dual = scaled @ scaled.T + scaled.shape[1], np.zeros(len(labels))
    for _ in range(10):
        odds = kernel @ dual
        chance = 1 / (1 + np.exp(-odds))
        curve = chance * (1 - chance) + 1e-5
        damped = kernel + np.diag(PENALTY / (curve * weights))
        dual = np.linalg.solve(damped, odds + (labels - chance) / curve)
    slopes = scaled.T @ dual / spread
    return dual.sum() * scaled.shape[1] - slopes @ mean, slopes


def fit(model):
    rows, english = read("development"), model is verifier.ENGLISH
    if english:
        rows = [row for row in rows if row["language"] in ("en", "cross")]
        rows += read("development-informal")
    else:
        rows = [row for row in rows if row["language"] != "cross"]
    weighted = [(row, 1) for row in rows]
    weighted += [(it, 1 if it["kind"] == "related" else REWORDED_WEIGHT) for it in reworded(rows)]
    examples = []
    for row, weight in weighted:
        pair = verifier.correct_pair(row["a"], row["b"]) if english else (row["a"], row["b"])
        seen = None if difference(row["a"], row["b"]) else verifier.features(model, *pair)
        if seen is not None:
            examples.append((seen, row["same"], weight))
    bias, slopes = regress(*(np.array(column, float) for column in zip(*examples, strict=True)))
    return [float(f"{number:.5g}") for number in (bias, *slopes)]


def main():
    models = (verifier.ENGLISH, verifier.MULTILINGUAL)
    fitted = {f"{model.name}@{model.revision}": fit(model) for model in models}
    verifier.WEIGHTS.write_text(json.dumps(fitted, separators=(",", ":")) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
