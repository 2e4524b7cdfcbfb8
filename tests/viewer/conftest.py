import signal
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import dataclass
from http.cookiejar import CookieJar

import pytest

import evalship
from chromium import launched
from evalship.core.runtime import flush_all
from scripted import chat, error


@pytest.fixture
def reviews(server, write):
    """A suite of twelve labelled cases. The model gets wrong those whose number is in the set."""
    labels, wrong = ["negative", "positive"], set()
    rows = [
        {"id": f"c{n}", "input": f"review {n}", "expect": labels[n % 2], "tags": ["ab"[n // 6]]}
        for n in range(12)
    ]
    write("evals/reviews.jsonl", rows)
    keys = {"model": "openai:small", "prompt": "{{ input }}", "cases": "reviews.jsonl"}
    checks = [{"one_of": labels}, "equals"]
    write("evals/reviews.eval.yaml", {**keys, "checks": checks, "cache": {"mode": "off"}})

    def reply(call):
        number = int(call.text.split()[-1])
        return labels[(number + (number in wrong)) % 2]

    server.reply = reply
    return wrong


@pytest.fixture
def recorded(write):
    """Writes a suite whose outputs are in its cases."""

    def recorded(rows, name="answers", **keys):
        write(f"evals/{name}.jsonl", rows)
        suite = {"target": {"recorded": "output"}, "cases": f"{name}.jsonl", **keys}
        return write(f"evals/{name}.eval.yaml", suite)

    return recorded


@pytest.fixture
def judged(server, recorded):
    """A suite of four cases, whose judge passes all but one."""
    server.reply = lambda call: "Too curt.\nFAIL" if "reply 0" in call.text else "Kind.\nPASS"
    judge = {"name": "polite", "question": "Is it polite?", "model": "openai:judge"}
    return recorded(
        [{"input": f"ask {n}", "output": f"reply {n}"} for n in range(4)], judges=[judge]
    )


@pytest.fixture
def traffic(server, reviews):
    """The ids of three production requests: a success, one that escalated, and a failure."""
    ladder = ["openai:small", "openai:large"]
    client = evalship.Client.from_suite("evals/reviews.eval.yaml", model=ladder, retries=0)
    ids = [client.ask("live 1").request_id]
    server.script(error(500, "it is down"))
    ids.append(client.ask("live 2").request_id)
    server.script(chat("posi", "length"), chat("posi", "length"))
    with pytest.raises(evalship.RequestFailed) as failure:
        client.ask("live 3")
    flush_all()
    return [*ids, failure.value.request_id]


@dataclass
class Got:
    status: int
    text: str
    headers: dict


@dataclass
class View:
    url: str
    process: subprocess.Popen
    printed: str
    cookies: CookieJar

    def open(self, page, path=""):
        page.goto(self.printed)
        page.goto(self.url + path)

    def get(self, path, form=None, **headers):
        data = form and urllib.parse.urlencode(form).encode()
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        jar = urllib.request.HTTPCookieProcessor(self.cookies)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), jar)
        try:
            reply = opener.open(urllib.request.Request(self.url + path, data, headers))
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            return Got(reply.status, reply.read().decode(), reply.headers)

    def post(self, path, **form):
        return self.get(path, form, Origin=self.url)


@pytest.fixture
def view(project):
    """Starts `evalship view` in the project. It must end cleanly, with no traceback."""
    started = []

    def view(*arguments):
        command = [sys.executable, "-m", "evalship", "view", "--port", "0", *arguments]
        pipe = subprocess.PIPE
        started.append(process := subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True))
        printed = process.stdout.readline().strip()
        url, _, query = printed.rpartition("/")
        viewer = View(url, process, printed, CookieJar())
        viewer.get(f"/{query}")
        return viewer

    yield view
    for process in started:
        process.send_signal(signal.SIGTERM)
        _, errors = process.communicate()
        assert "Traceback" not in errors, errors


@pytest.fixture(scope="module")
def browser(program):
    with launched(program("chromium")) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A tab in which no script may fail, open a dialog or break the page's policy."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
        yield page
    assert not faults


@pytest.fixture
def report(cli, page, project):
    """Runs a command with --html, and opens the file."""

    def report(*arguments):
        ran = cli(*arguments, "--html", "report.html")
        assert ran.code != 2, ran.err
        page.goto((project / "report.html").as_uri())
        return page

    return report
