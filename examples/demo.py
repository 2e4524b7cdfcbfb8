"""`make demo`: a small local model, a harmless-looking prompt edit, and the gate that catches it.

It works in a temporary folder, and every answer comes from the model.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "local:HuggingFaceTB/SmolLM2-135M-Instruct"
BEFORE = 'user: "{{ input }}"'
AFTER = r'user: "{{ input }}\n\nPlease stay positive."'


def evalship(command, allowed=(0,)):
    print(f"$ evalship {command}", flush=True)
    if subprocess.run(["evalship", *command.split()]).returncode not in allowed:
        sys.exit("\nThat step did not end as the demo expects.")


def commit():
    settings = ["user.name=demo", "user.email=demo@example.org", "commit.gpgsign=false"]
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for command in "init --initial-branch=main", "add evals", "commit --no-verify -m Baseline":
        subprocess.run([*git, *command.split()], check=True, stdout=subprocess.DEVNULL)


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    os.environ["EVALSHIP_HOME"] = ".evalship"
    subprocess.run(["evalship", "init", "--model", MODEL], check=True, stdout=subprocess.DEVNULL)

    print("\n1. Run 20 reviews through a sentiment prompt. The first run downloads 272 MB.\n")
    evalship("run", allowed=(0, 1))

    print("\n2. Run them five times, to learn which cases are steady, and commit that.\n")
    evalship("baseline")
    commit()

    print("\n3. Ask for a friendlier tone. The gate runs the old prompt beside the new one.\n")
    suite = Path("evals/sentiment.eval.yaml")
    suite.write_text(suite.read_text().replace(BEFORE, AFTER))
    evalship("gate --base main", allowed=(1,))

    print("\nThe gate exited with 1, so CI would have stopped that edit.")
    print("To start on your own feature: `. .venv/bin/activate`, then `evalship init DIR`.")
