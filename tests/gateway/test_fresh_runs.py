"""No cache in the app under test may answer a baseline or a gate."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import evalship
from evalship.core.runtime import flush_all
from scripted import Server, as_json

CASES = [{"id": f"c{at}", "input": f"c{at}", "expect": "ok"} for at in range(3)]


def test_a_gate_sees_through_a_running_gateways_cache(serve, server, write, cli):
    door = serve("--allow-model", "openai:*")
    app = f"""
        import openai
        client = openai.OpenAI(base_url="{door.url}", api_key="x")

        def f(text):
            asked = {{"model": "openai:m", "messages": [{{"role": "user", "content": text}}]}}
            return client.chat.completions.create(**asked, temperature=0).choices[0].message.content
    """
    write("app.py", app)
    suite = write("a.eval.yaml", {"target": {"python": "app.py:f"}, "cases": CASES})
    assert [cli(command, suite).code for command in ("run", "run", "baseline")] == [0, 0, 0]
    assert len(server.calls) == 3 + 15
    server.reply = "wrong"
    assert cli("gate", suite).code == 1
    assert cli("run", suite).code == 0  # The lease has ended, and nothing wrong was cached.


def test_a_lease_is_renewed_shared_and_lapses_after_a_kill(server, write, cli, project, until):
    write("app.py", "import time\nasync def f(text):\n    time.sleep(600)")
    write("a.eval.yaml", {"target": {"python": "app.py:f"}, "cases": CASES})
    other = write("b.eval.yaml", {"model": "openai:m", "cases": CASES})
    client = evalship.Client("openai:m")
    client.ask("hi")
    command = [sys.executable, "-m", "evalship", "run", "--no-cache", "a.eval.yaml"]
    with subprocess.Popen(command) as blocked:
        try:
            until(lambda: list(project.glob(".evalship/leases/*")))
            [lease] = project.glob(".evalship/leases/*")
            assert cli("run", "--no-cache", other).code == 0
            os.utime(lease, (0, 0))
            until(lambda: lease.stat().st_mtime > 0)
            with ThreadPoolExecutor(4) as pool:
                assert not any(reply.cached for reply in pool.map(client.ask, ["hi"] * 4))
        finally:
            blocked.kill()
    assert not client.ask("hi").cached
    os.utime(lease, (time.time() - 10,) * 2)
    assert client.ask("hi").cached


def test_an_app_elsewhere_obeys_the_headers_that_a_gate_sends(server, write, cli):
    app = Server()
    target = {"http": {"url": app.origin, "output": "a"}}
    app.reply = as_json({"a": "ok"})
    cli("run", "--no-cache", write("a.eval.yaml", {"target": target, "cases": CASES}))
    app.close()
    headers = {name.title(): value for name, value in app.calls[0].headers.items()}
    client = evalship.Client("openai:m")
    client.ask("hi")
    reply = client.for_request(headers).ask("hi")
    assert not reply.cached
    assert client.ask("hi").cached and client.for_request({}).ask("hi").cached
    flush_all()
    assert "(eval)" in cli("traces", reply.request_id).out


def test_the_gateway_traces_only_marked_calls_as_evals(gateway, cli):
    door = gateway(m="model: openai:m")
    marked = door.ask(headers={"X-Evalship-Eval": "1"})["request-id"]
    fresh = door.ask(headers={"Cache-Control": "no-store"})["request-id"]
    flush_all()
    assert ["(eval)" in cli("traces", id).out for id in (marked, fresh)] == [True, False]


@pytest.mark.parametrize(
    ("header", "cached"),
    [
        ("x-evalship-cache: hit", True),
        ("x-evalship-cache: semantic", True),
        ("Age: 12", True),
        ("X-Cache: RefreshHit from cloudfront", True),
        ("X-Cache: MISS, HIT", True),
        ("CF-Cache-Status: STALE", True),
        ("Cache-Status: edge; hit; ttl=30", True),
        ("Helicone-Cache: HIT", True),
        ("x-litellm-cache-key: 5f2", True),
        ("x-evalship-cache: off", False),
        ("Age: 0", False),
        ("X-Cache-Hits: 0, 0", False),
        ("X-Cache-Hit: false", False),
        ("Cache-Status: edge; fwd=stale", False),
        ("Cache-Control: stale-while-revalidate=5", False),
    ],
)
def test_a_reply_that_says_it_was_cached_is_unanswered(server, write, cli, header, cached):
    server.reply = as_json({"a": "ok"}, headers=dict([header.split(": ")]))
    target = {"http": {"url": server.origin, "output": "a"}}
    suite = write("a.eval.yaml", {"target": target, "cases": CASES[:1]})
    assert (cli("run", suite).code, cli("baseline", suite).code) == (0, 3 if cached else 0)
