"""The client in hosts that patch threads, fork for each job, or freeze."""

import json
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.request import urlopen

import pytest

import evalship
from redis_server import RedisServer
from scripted import chat

JUDGE = {"name": "true", "question": "Is it true?", "model": "openai:judge", "sample": 1}
PATCH = "from gevent import monkey; monkey.patch_all()"
APP = f"""
import asyncio, time
import evalship

def slow_guard(output):
    time.sleep(0.05)
    return "bad" not in output

async def async_guard(output):
    await asyncio.sleep(0.01)
    return True

client = evalship.Client(
    "openai:small",
    checks=[{{"python": guard, "enforce": True}} for guard in (slow_guard, async_guard)],
    judges=[{JUDGE}],
    trace={{"redact": [{{"python": lambda text: text.replace("Kim", "[name]")}}]}},
)

def use(name):
    reply = client.ask(f"ask Kim {{name}}")
    assert reply.text == f"ask Kim {{name}}" and client.ask(reply.text).cached
    assert "".join(client.stream(f"stream {{name}}")) == f"stream {{name}}"
    client.flag(reply.request_id)
    assert asyncio._get_running_loop() is None  # Or Django would refuse its queries.
    try:
        client.ask(f"bad {{name}}")
    except evalship.RequestFailed:
        return reply.request_id

def app(environ, start_response):
    body = use(environ["PATH_INFO"]).encode()
    start_response("200 OK", [])
    return [body]
"""


def run(*parts):
    script = "\n".join(map(textwrap.dedent, parts))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return done.stdout.decode()


@pytest.fixture
def traces(cli):
    return lambda *arguments: cli("traces", *arguments, "--json", "-").json["traces"]


@pytest.fixture
def echo(server):
    def answer(call):
        if call.body["model"] == "judge":
            return chat("PASS", delay=0.2)
        return chat(call.text, delay=0.2) if call.text.startswith("ask") else call.text

    server.reply = answer
    return server


@pytest.mark.parametrize("start", [f"{PATCH}; import app", f"import app; {PATCH}"])
def test_greenlets_overlap_under_gevent(echo, write, traces, start):
    write("app.py", APP)
    ids = run(
        "import warnings; warnings.filterwarnings('ignore', 'Monkey-patching ssl')",
        start,
        "import gevent.pool; print(*gevent.pool.Pool(10).map(app.use, range(10)))",
    ).split()

    assert echo.most_at_once >= 5
    assert sorted(it["request_id"] for it in traces("--flagged")) == sorted(ids)
    found = traces()
    assert len(found) == 40 and sum(bool(it["judges"]) for it in found) == 30
    assert "Kim" not in json.dumps(found)


def test_a_forked_child_does_not_repeat_its_parents_ids():
    script = """
        import os
        from evalship.core.steps import new_id
        new_id(0)
        is_child = not os.fork()
        os.write(1, f"{new_id(0)} ".encode())
        os._exit(0) if is_child else os.wait()
    """
    assert len(set(run("", script).split())) == 2


def test_a_fork_under_gevent_leaves_its_parent_the_replies(echo, traces):
    script = """
        import evalship, gevent, os
        client = evalship.Client("openai:small")
        client.ask("warm")
        client.flush()
        asking = gevent.spawn(client.ask, "ask parent")
        gevent.sleep(0.05)
        if not os.fork():
            client.ask("ask child")
            os._exit(0)
        print(asking.get().text, os.wait()[1])
    """
    assert run(PATCH, script) == "ask parent 0\n"
    assert sorted(it["input"] for it in traces()) == ["ask child", "ask parent", "warm"]


@pytest.mark.real
@pytest.mark.parametrize("options", [[], ["--preload"]])
def test_gunicorns_gevent_worker(echo, write, traces, free_port, until, options):
    write("app.py", APP)
    address = f"127.0.0.1:{free_port()}"

    def get(path):
        with urlopen(f"http://{address}/{path}", timeout=30) as response:
            return response.read().decode()

    def is_up():
        with suppress(OSError):
            return get("first")

    command = [sys.executable, "-m", "gunicorn", "-k", "gevent", "--no-control-socket"]
    with subprocess.Popen([*command, "-b", address, *options, "app:app"]) as gunicorn:
        try:
            until(is_up)
            with ThreadPoolExecutor(20) as pool:
                ids = set(pool.map(get, range(20)))
        finally:
            gunicorn.terminate()

    assert echo.most_at_once >= 10
    assert len(ids) == 20 and ids < {it["request_id"] for it in traces("--flagged")}
    assert len(traces()) == 4 * 21


ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of an earlier fork")
CLIENT = "import evalship; client = evalship.Client('openai:small')"
MASKING = "trace={'redact': [{'python': lambda text: text}]}"


@pytest.mark.parametrize(
    ("before", "job"),
    [
        (CLIENT, "client.ask(text)"),
        (CLIENT, "list(client.stream(text))"),
        (CLIENT, "stream = client.stream(text); next(stream); stream.close()"),
        ("import evalship", "asyncio.run(evalship.AsyncClient('openai:small').ask(text))"),
        ("import evalship", f"evalship.Client('openai:small', {MASKING}).ask(text)"),
        pytest.param("", f"{CLIENT}; client.ask(text)", marks=ON_LINUX),
    ],
)
def test_a_child_that_exits_at_once_loses_no_trace(server, project, traces, before, job):
    script = f"""
        import asyncio, os
        for number in range(2):
            if not os.fork():
                text = f"job {{number}} for pat@example.org"
                {job}
                os._exit(0)
            assert os.wait()[1] == 0
    """
    run(before, script)

    files = list(project.glob(".evalship/traces.*"))
    assert not any(b"pat@" in file.read_bytes() or file.stat().st_mode & 0o77 for file in files)
    for _ in range(2):
        assert [it["input"] for it in traces()] == ["job 1 for [email]", "job 0 for [email]"]


def test_a_childs_reply_is_cached_and_can_be_flagged(server, cli):
    script = """
        import os
        if not os.fork():
            print(client.ask("hello").request_id, flush=True)
            client.ask("other")
            os._exit(0)
        os.wait()
    """
    request_id = run(CLIENT, script).strip()
    client = evalship.Client("openai:small")

    client.flag(request_id)
    assert cli("failures", "--json", "-").json["outcomes"] == {"wrong_answer": 1}
    assert client.ask("other").cached and len(server.calls) == 2


def test_no_trace_is_lost_or_doubled_while_others_drain(server, project, traces):
    (project / ".evalship").mkdir()
    (project / ".evalship/traces.spool").write_text('\n[["half a line')
    script = """
        import os
        from evalship.tracing.queries import Filter, find_traces
        children = set()
        for child in range(3):
            if not (pid := os.fork()):
                for number in range(60):
                    client.ask(f"{child} {number}")
                os._exit(0)
            children.add(pid)
        while children:
            next(find_traces(Filter(failed=True)), None)
            children.discard(os.waitpid(-1, os.WNOHANG)[0])
    """
    run(CLIENT, script)

    assert sorted(it["input"] for it in traces()) == sorted(
        f"{child} {number}" for child in range(3) for number in range(60)
    )
    assert not list(project.glob(".evalship/traces.spool*"))


def test_jobs_drain_an_old_spool_that_nobody_reads(server, project):
    script = """
        import os, time
        for hours_ago in (2, 0):
            if not os.fork():
                time.time = lambda clock=time.time: clock() - hours_ago * 3600
                client.ask("hello")
                os._exit(0)
            os.wait()
    """
    run(CLIENT, script)

    assert not list(project.glob(".evalship/traces.spool*"))


JOBS = f"""
import evalship

def job(text):
    return evalship.Client("openai:small", judges=[{JUDGE}]).ask(text).text
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_loses_no_trace_or_verdict(echo, write, traces, method):
    write("jobs.py", JOBS)
    script = f"""
        import jobs, multiprocessing
        with multiprocessing.get_context({method!r}).Pool(2) as pool:
            pool.map(jobs.job, "abcd")
    """
    run(script)

    assert sorted((it["input"], len(it["judges"])) for it in traces()) == [(x, 1) for x in "abcd"]


@pytest.mark.real
def test_rq_loses_no_trace_verdict_or_cached_reply(echo, write, traces, program, free_port):
    import rq

    write("jobs.py", JOBS)
    with RedisServer(program("redis-server"), free_port()) as redis:
        jobs = [rq.Queue(connection=redis.client).enqueue("jobs.job", text) for text in "aba"]
        worker = [sys.executable, "-m", "rq.cli", "worker", "--burst", "--url", redis.url]
        subprocess.run(worker, check=True, timeout=120)
        assert [job.return_value() for job in jobs] == list("aba")

    found = [(it["input"], it["cache"], len(it["judges"])) for it in traces()]
    assert found == [("a", "hit", 1), ("b", "miss", 1), ("a", "miss", 1)]


@pytest.mark.parametrize(
    "job",
    [
        "client = evalship.Client(**keys); client.ask('hello'); client.flush()",
        "client = evalship.AsyncClient(**keys)\n"
        "asyncio.run(client.ask('hello')); asyncio.run(client.flush())",
    ],
)
def test_after_flush_a_process_may_freeze(echo, traces, job):
    keys = {"model": "openai:small", "judges": [JUDGE]}
    run(f"import asyncio, evalship, os; keys = {keys}", job, "os._exit(0)")

    assert [len(it["judges"]) for it in traces()] == [1]
    assert evalship.Client("openai:small").ask("hello").cached


def test_a_home_that_is_deleted_while_running_is_made_again(server, project):
    client = evalship.Client("openai:small")
    client.ask("before")
    client.flush()
    shutil.rmtree(project / ".evalship")

    assert not client.ask("before").cached
    client.flag(client.ask("after").request_id)
    listed = subprocess.check_output([sys.executable, "-m", "evalship", "traces", "--json", "-"])
    assert [it["input"] for it in json.loads(listed)["traces"]] == ["after", "before"]
