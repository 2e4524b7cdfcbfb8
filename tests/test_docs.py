"""The examples in the docs run, and the generated pages are fresh.

Each page is walked from the top in an empty folder, against a scripted model. These words may
follow a block's language:

    file=NAME          saves the block
    exit=N             what the block must end with
    background         starts a gateway, which is stopped at the end of the page
    output             the block before printed these lines, in this order; `…` is any text
    reply="TEXT"       what the model says from here on
    when="TEXT=REPLY"  for this block, what it says to a last message that has the text. The first
                       that fits wins, and a reply such as `refund({"order": 1})` calls that tool
    skip               marks what cannot run, such as an install
"""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest

from evalship.core.documents import read_document
from evalship.suite import SuiteSettings, validate
from scripted import chat

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "examples/README.md"]
PAGES += sorted(ROOT.glob("docs/**/*.md"))
ON_REAL_MODELS = ("tutorial", "semantic-cache")
BLOCK = re.compile(r"^```(\w[^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
WORDS_A_MINUTE = 200


def name_of(page):
    return str(page.relative_to(ROOT))


def answer(rules, otherwise, call):
    reply = next((reply for text, reply in rules if text in str(call.text)), otherwise)
    if tool := re.fullmatch(r"(\w+)\((\{.*\})\)", reply):
        function = {"name": tool[1], "arguments": tool[2]}
        calls = [{"id": f"c{call.time}", "type": "function", "function": function}]
        return chat(None, "tool_calls", tool_calls=calls)
    return reply


@contextmanager
def serving(command):
    """Starts a gateway on a free port, and gives that port."""
    words = [*shlex.split(command), "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as gateway:
        try:
            addresses = (re.search(rb"Serving on \S+:(\d+)", line) for line in gateway.stdout)
            yield next(filter(None, addresses))[1].decode()
        finally:
            gateway.send_signal(signal.SIGTERM)


def shows(printed, sample):
    lines = (".*".join(map(re.escape, line.split("…"))) for line in sample.splitlines())
    rest = iter(printed.splitlines())
    return all(
        any(re.fullmatch(line, one) for one in rest) for line in lines if line.strip("\\ .*")
    )


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, marks=[pytest.mark.real] * (p.stem in ON_REAL_MODELS)) for p in PAGES],
    ids=name_of,
)
def test_the_examples_run(page, server, write, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-the-docs")
    monkeypatch.setenv("CLONE", str(ROOT))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(write(".gitconfig", "[user]\nname=a\nemail=a@b")))
    reply, port, printed = "ok", "8787", ""
    with ExitStack() as gateways:
        for info, text in BLOCK.findall(page.read_text(encoding="utf-8")):
            language, *words = shlex.split(info)
            pairs = [word.partition("=")[::2] for word in words]
            options = dict(pairs)
            reply = options.get("reply", reply)
            rules = [rule.partition("=")[::2] for name, rule in pairs if name == "when"]
            server.reply = partial(answer, rules, reply)
            text = text.replace("127.0.0.1:8787", f"127.0.0.1:{port}")
            if "file" in options:
                write(options["file"], text.encode())
            elif "skip" in options:
                continue
            elif "background" in options:
                port = gateways.enter_context(serving(text))
            elif "output" in options:
                assert shows(printed, text), printed
            elif language == "yaml":
                document = read_document(write("piece.yaml", text))
                validate(document.data, SuiteSettings, document.where)
            elif language in ("sh", "python"):
                runner = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
                done = subprocess.run([*runner, text], capture_output=True, text=True, timeout=900)
                printed = done.stdout + done.stderr
                assert done.returncode == int(options.get("exit", 0)), text + printed


@pytest.mark.parametrize(
    ("pages", "minutes"), [(["tutorial.md", "concepts.md"], 10), (["install.md", "guides/*"], 50)]
)
def test_a_newcomer_can_read_the_manual_in_an_hour(pages, minutes):
    texts = [page.read_text(encoding="utf-8") for it in pages for page in ROOT.glob(f"docs/{it}")]
    assert 0 < len(" ".join(texts).split()) <= minutes * WORDS_A_MINUTE


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_generated_files_are_fresh(project):
    (folder := project / "docs").mkdir()
    subprocess.run([sys.executable, ROOT / "docs/generate.py", folder], check=True)
    names = [path.relative_to(folder) for path in folder.rglob("*.*")]
    stale = [it for it in names if (folder / it).read_bytes() != (ROOT / "docs" / it).read_bytes()]
    assert names and not stale, "run `make reference`"


@pytest.mark.parametrize(
    ("folder", "index"),
    [("docs/guides", "README.md"), ("docs/reference", "docs/reference/README.md")],
)
def test_every_page_is_in_an_index(folder, index):
    linked = re.findall(r"\]\(([^)#]+)", (ROOT / index).read_text(encoding="utf-8"))
    pages = {((ROOT / index).parent / target).resolve() for target in linked} | {ROOT / index}
    assert set((ROOT / folder).glob("*.md")) <= pages
