"""The examples in the docs run, and the generated pages are fresh.

Each page is walked from the top in an empty folder, against a scripted model. After a block's
language, `file=NAME` saves it, `exit=N` is what a shell block must end with, `reply="TEXT"` is
what the model says from there on, and `skip` marks what cannot run, such as an install.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from evalship.core.documents import read_document
from evalship.suite import SuiteSettings, validate

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w[^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, marks=[pytest.mark.real] * (p.stem == "semantic-cache")) for p in PAGES],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, server, write, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-the-docs")
    monkeypatch.setenv("CLONE", str(ROOT))
    for info, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        language, *words = shlex.split(info)
        options = dict(word.partition("=")[::2] for word in words)
        server.reply = options.get("reply", server.reply)
        if "file" in options:
            write(options["file"], text.encode())
        elif "skip" in options:
            continue
        elif language == "yaml":
            document = read_document(write("piece.yaml", text))
            validate(document.data, SuiteSettings, document.where)
        elif language in ("sh", "python"):
            command = ["bash", "-ec", text] if language == "sh" else [sys.executable, "-c", text]
            done = subprocess.run(command, capture_output=True, text=True, timeout=900)
            assert done.returncode == int(options.get("exit", 0)), text + done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_generated_files_are_fresh(project):
    subprocess.run([sys.executable, ROOT / "docs/generate.py", project], check=True)
    for name in ("reference.md", "suite.schema.json"):
        fresh = (project / name).read_bytes() == (ROOT / "docs" / name).read_bytes()
        assert fresh, f"run `make reference` to write {name} again"
