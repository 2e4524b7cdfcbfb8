"""How often the intervals of a 50-label audit hold the truth.

    python benchmarks/audit.py JUDGE_FOLDER/nq301_gpt4.jsonl [--trials N]

The file has GPT-4's verdicts and people's labels for 1,489 answers (Kamalloo et al., 2023). Each
trial labels 25 of the judge's passes and 25 of its fails, as `evalship audit` does. The figures
are seeded. Exits 1 if the audited run's corrected pass rate is held in under 95% of trials.
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from random import Random
from statistics import fmean

from msgspec.structs import replace

from evalship.evals.judges.agreement import ErrorRates
from evalship.evals.judges.labels import FORMAT, Drawn, Label


def read(path):
    for row in map(json.loads, path.read_bytes().splitlines()):
        verdict = "PASS" if re.match(r"(?i)yes\b", row["judge_raw"]) else "FAIL"
        label = "PASS" if row["human"] else "FAIL"
        yield Label(format=FORMAT, judge="", id="", output="", label=label, verdict=verdict)


def audit(run, rng):
    pools = {side: [x for x in run if x.verdict == side] for side in ("PASS", "FAIL")}
    return ErrorRates(
        [
            replace(label, drawn=Drawn(side, len(pool) / len(run)))
            for side, pool in pools.items()
            for label in rng.sample(pool, 25)
        ]
    )


def thinned(run, grade):
    """The run less three in four of the answers that people gave this grade."""
    return [label for at, label in enumerate(run) if label.label != grade or at % 4 == 0]


def rates(run):
    return fmean(x.verdict == "PASS" for x in run), fmean(x.label == "PASS" for x in run)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--trials", type=int, default=1000)
    args = parser.parse_args()
    run, rng = list(read(args.file)), Random(0)
    truth = ErrorRates(run).agreement()
    later = {"audited": run, "better": thinned(run, "FAIL"), "worse": thinned(run, "PASS")}
    shares = {name: rates(labels) for name, labels in later.items()}
    trials = defaultdict(list)
    for _ in range(args.trials):
        estimate = audit(run, rng)
        for name, (judged, true) in shares.items():
            trials[f"pass rate, {name} run", true].append(estimate.corrected(judged)[1])
        found = estimate.agreement()
        trials["agreement", truth.agreement].append(found.agreement_interval)
        trials["kappa", truth.kappa].append(found.kappa_interval)
        trials["false passes", truth.false_pass_rate].append(found.false_pass_interval)
        trials["false fails", truth.false_fail_rate].append(found.false_fail_interval)
    print(f"{'':<24}{'truth':>7}{'held':>8}{'width':>7}")
    held = {}
    for (name, true), intervals in trials.items():
        held[name] = fmean(low <= true <= high for low, high in intervals)
        width = fmean(high - low for low, high in intervals)
        print(f"{name:<24}{true:>7.3f}{held[name]:>8.1%}{width:>7.2f}")
    return held["pass rate, audited run"] < 0.95


if __name__ == "__main__":
    sys.exit(main())
