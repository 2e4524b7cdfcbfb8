"""Record what this version stores, for later versions to open.

    PYTHONPATH=tests python tests/formats/record.py tests/formats/samples/NUMBER

Run it when a format changes, and keep the earlier samples. It needs the `semantic` extra.
"""

import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import chdir, closing
from pathlib import Path

from scripted import Server

FILES = {
    "evals/shop.eval.yaml": """\
model: {id: "openai:small", price: {input: 1, output: 2}}
prompt: "Which team? {{ input }}"
cases:
  - {id: late, input: My parcel to Łódź is late, expect: delivery, tags: [post]}
  - {id: twice, input: I paid twice, expect: billing}
checks: [equals]
judges: [{name: brief, question: "Is it brief?", model: "openai:judge"}]
""",
    "logs.csv": "input,output\nMy card was declined,billing\n",
    "labels.csv": "input,output,label\nWho?,delivery,PASS\nWho else?,It depends on much,FAIL\n",
}
STEPS = [
    "-m evalship baseline",
    "-m evalship audit evals/shop.eval.yaml --labels labels.csv",
    "-m evalship gate --json results.json",
    "production.py",
    "-m evalship traces --json traces.json",
    "-m evalship review evals/shop.eval.yaml --from logs.csv",
]
PRODUCTION = """
import evalship
client = evalship.Client.from_suite("evals/shop.eval.yaml", cache={"semantic": True})
client.flag(client.ask("Refund pat@example.org").request_id, note="It is billing.")
client.ask("Where is my parcel?")
"""


def record(samples):
    for name, text in {**FILES, "production.py": PRODUCTION}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
    with closing(Server()) as server:
        server.reply = lambda call: "PASS" if call.body["model"] == "judge" else "delivery"
        environment = {**os.environ, "OPENAI_BASE_URL": server.url, "EVALSHIP_HOME": "home"}
        for step in STEPS:
            if "gate" in step:  # So that its run is the only one.
                shutil.rmtree("home")
            subprocess.run([sys.executable, *step.split()], env=environment, check=True)
    for path in Path("home").glob("*.db"):
        with closing(sqlite3.connect(path)) as db:
            [version] = db.execute("PRAGMA user_version").fetchone()
            lines = [*db.iterdump(), f"PRAGMA user_version = {version};\n"]
        path.with_suffix(".sql").write_text("\n".join(lines), encoding="utf-8")
    left_out = shutil.ignore_patterns("*.db*", ".gitignore", "*.py", "*.csv", "prices.json")
    shutil.copytree(".", samples, ignore=left_out)


if __name__ == "__main__":
    samples = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        record(samples)
