"""What it costs to gate a prompt edit and record it, in calls to the model.

    python benchmarks/edit.py [--trials N]

It runs the real commands, in a git repository, against the tests' scripted model, which counts the
calls. The edit flips 20 of 462 cases. Exits 1 if a mean is over the target.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random
from statistics import fmean

from gate import mixed, row, table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from scripted import Server

CASES, FLIPS, TARGET = 462, 20, 700
GIT = ["git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.org"]


def trial(server: Server, seed: int, flaky: float, fixed: int) -> tuple[int, int]:
    """The calls of `gate --base`, and of the `baseline --update` after it."""
    rng = Random(seed)
    old = [mixed(flaky)(rng) for _ in range(CASES)]
    new = list(old)
    for rate, number in (0, fixed), (1, FLIPS - fixed):
        for at in rng.sample([at for at in range(CASES) if old[at] == rate], number):
            new[at] = 1 - rate
    # Each case has its own dice, so that the order in which calls arrive changes nothing.
    dice = {(side, at): Random(rng.random()) for side in ("old", "new") for at in range(CASES)}

    def reply(call) -> str:
        side, at = call.text.split()[0], int(call.text.split()[1])
        return "yes" if dice[side, at].random() < (new if side == "new" else old)[at] else "no"

    def evalship(side: str, command: str, code: int) -> int:
        cases = [{"id": f"c{at}", "input": str(at), "expect": "yes"} for at in range(CASES)]
        suite = {"model": "openai:m", "prompt": side + " {{ input }}", "cases": cases}
        Path(folder, "s.eval.yaml").write_text(json.dumps(suite))
        server.calls.clear()
        arguments = [sys.executable, "-m", "evalship", *command.split(), "s.eval.yaml"]
        done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return len(server.calls)

    server.reply = reply
    with tempfile.TemporaryDirectory() as folder:
        evalship("old", "baseline", 0)
        for command in "init", "add .", "commit -m Baseline":
            subprocess.run([*GIT, *command.split()], cwd=folder, check=True, capture_output=True)
        gate = evalship("new", "gate --base HEAD", 1)
        return gate, evalship("new", "baseline --update --accept", 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5, help="for each row with flaky cases")
    trials, server, met = parser.parse_args().trials, Server(), []
    os.environ.update(OPENAI_BASE_URL=server.url, OPENAI_API_KEY="none", EVALSHIP_HOME=".evalship")
    table(f"{CASES} cases", "flaky cases", "fixed, broke", "gate", "update", "both", "most")
    for flaky in 0, 0.22:
        for fixed in 18, 10, 0:
            found = [trial(server, seed, flaky, fixed) for seed in range(trials if flaky else 1)]
            gate, update = (round(fmean(calls)) for calls in zip(*found, strict=True))
            met.append(gate + update <= TARGET)
            both = f"{gate + update:,}{'' if met[-1] else ' MISSED'}"
            row(
                f"{flaky:.0%}",
                f"{fixed}, {FLIPS - fixed}",
                gate,
                update,
                both,
                max(map(sum, found)),
            )
    server.close()
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
