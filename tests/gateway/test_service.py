"""The real program: how it starts, reloads, logs and stops."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead
from pathlib import Path

import pytest

from scripted import chat, end, error, stream

PLAIN = "model: openai:m\n"
HI = [{"role": "user", "content": "hi"}]
WAITS = {"Expect": "100-continue"}
SOAK = Path(__file__).parents[2] / "benchmarks/soak.py"


def workers_of(door, pgrep):
    found = subprocess.run([pgrep, "-P", str(door.process.pid)], capture_output=True, text=True)
    return [int(pid) for pid in found.stdout.split()]


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.parametrize(
    ("suite", "arguments", "code", "message"),
    [
        (PLAIN, ["--host", "0.0.0.0"], 2, "Set EVALSHIP_API_KEYS"),
        (PLAIN, ["--host", ""], 2, "Set EVALSHIP_API_KEYS"),
        (PLAIN, ["--port", "99999"], 2, "cannot listen"),
        (PLAIN + "promt: x", [], 2, "a.eval.yaml:2"),
        ("target: {recorded: output}", ["evals/a.eval.yaml"], 2, '"model"'),
        ("model: groq:m", [], 3, "GROQ_API_KEY"),
        ("model: {id: 'openai:m', limits: {concurrency: 1}}", ["--workers", "2"], 2, "Redis"),
    ],
)
def test_it_does_not_start_unsafe_or_broken(cli, server, write, suite, arguments, code, message):
    write("evals/a.eval.yaml", suite)
    ran = cli("serve", "--port", "0", *arguments)
    assert ran.code == code
    assert message in ran.err


def test_two_suites_cannot_share_a_name(cli, server, write):
    write("evals/x/a.eval.yaml", PLAIN)
    write("evals/y/a.eval.yaml", PLAIN)
    assert "same name" in cli("serve", "--port", "0").err


def test_a_port_in_use_is_one_clear_line(cli, server):
    ran = cli("serve", "--port", server.origin.rpartition(":")[2])
    assert (ran.code, ran.err.count("\n")) == (2, 1)
    assert "already in use" in ran.err


@pytest.mark.parametrize("with_suite", [False, True])
@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_it_will_not_call_itself(cli, write, monkeypatch, free_port, host, with_suite):
    port = free_port()
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://{host}:{port}/v1")
    if with_suite:
        write("evals/a.eval.yaml", PLAIN)
    ran = cli("serve", "--port", port)
    assert ran.code == 2
    assert "would call itself" in ran.err


def test_nor_when_it_listens_on_every_address(cli, monkeypatch, free_port):
    port = free_port()
    monkeypatch.setenv("EVALSHIP_API_KEYS", "a-key-for-this-test")
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{port}/v1")
    assert "would call itself" in cli("serve", "--host", "0.0.0.0", "--port", port).err


@pytest.mark.parametrize("workers", ["1", "2"])
def test_it_reloads_and_then_finishes_its_streams(serve, server, write, until, cli, workers):
    def prompts():
        with ThreadPoolExecutor(4) as pool:
            return set(pool.map(lambda _: door.ask("x", "a").text, range(8)))

    server.reply = lambda call: call.text
    write("evals/a.eval.yaml", PLAIN + "prompt: old {{ input }}")
    door = serve("--workers", workers)
    assert door.get("/healthz").status == 200
    write("evals/a.eval.yaml", PLAIN + "prompt: [")
    door.process.send_signal(signal.SIGHUP)
    assert "a.eval.yaml" in door.wait_for("Not reloaded")
    assert prompts() == {"old x"}
    write("evals/a.eval.yaml", PLAIN + "prompt: new {{ input }}")
    door.process.send_signal(signal.SIGHUP)
    door.wait_for("Reloaded")
    until(lambda: prompts() == {"new x"})

    server.reply = stream("One", 0.5, " two", end())
    body = {"model": "a", "messages": HI, "stream": True, "seed": 1}
    response = door.begin("POST", "/v1/chat/completions", body).getresponse()
    late = json.dumps(body).encode()
    upload = door.begin(
        "POST", "/v1/chat/completions", None, {**WAITS, "Content-Length": len(late)}
    )
    assert b"100 Continue" in upload.sock.recv(99)
    door.process.terminate()
    until(lambda: is_closed(door.port))
    upload.send(late)
    assert upload.getresponse().read().endswith(b"data: [DONE]\n\n")
    assert response.read().endswith(b"data: [DONE]\n\n")
    door.wait_for(None)
    assert door.process.wait(60) == 0
    assert "Traceback" not in door.printed
    assert cli("traces", response.headers["x-evalship-request-id"]).code == 0


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_second_ctrl_c_does_not_wait(serve, server, until, workers):
    server.reply = stream("One", 600)
    door = serve("--workers", workers)
    body = {"model": "m", "messages": HI, "stream": True}
    response = door.begin("POST", "/v1/chat/completions", body).getresponse()
    door.process.send_signal(signal.SIGINT)
    until(lambda: is_closed(door.port))
    assert door.process.poll() is None
    door.process.send_signal(signal.SIGINT)
    door.wait_for(None)
    assert (door.process.wait(60), "Traceback" in door.printed) == (130, False)
    with pytest.raises(IncompleteRead):
        response.read()


def test_metrics_count_all_workers_even_those_that_died(serve, server, until, program):
    server.reply = chat("ok", delay=0.01)
    door = serve("--workers", "3")

    def ask_many():
        with ThreadPoolExecutor(10) as pool:
            assert set(pool.map(lambda _: door.ask().status, range(30))) == {200}

    ask_many()
    assert {door.metric("requests_total", model="openai:m", outcome="ok") for _ in range(9)} == {30}
    for pid in workers_of(door, program("pgrep")):
        os.kill(pid, signal.SIGKILL)
        door.wait_for("Starting another")
    ask_many()
    assert door.metric("requests_total") == door.metric("request_seconds_bucket", le="+Inf") == 60
    assert door.metric("input_tokens_total") == 600
    assert door.metric("unpriced_calls_total") == 60

    door.process.kill()  # Workers do not outlive their supervisor.
    until(lambda: is_closed(door.port))


def test_the_log_has_a_line_a_request_and_no_secret_or_text(serve, server, write, project):
    secrets = ["provider-key-123", "query-key-456", "header-key-789", "caller-key-000"]
    model = f"base_url: '{server.url}?key=${{QUERY}}', headers: {{x-team: '${{HEADER}}'}}"
    write("evals/a.eval.yaml", f"model: {{id: 'openai:m', {model}}}")
    names = ["OPENAI_API_KEY", "QUERY", "HEADER", "EVALSHIP_API_KEYS"]
    door = serve("--log", env=dict(zip(names, secrets, strict=True)))
    key = {"Authorization": f"Bearer {secrets[3]}"}
    server.script(lambda call: error(401, f"Bad key: {call.path} {call.headers}"))
    answers = [door.ask("private words", "a", key) for _ in range(2)]
    answers += [door.ask("private words", "a"), door.get("/metrics", key)]
    with socket.create_connection(("127.0.0.1", door.port), 30) as connection:
        connection.sendall(f"GET / HTTP/1.1\r\nAuthorization : {secrets[3]}\r\n\r\n".encode())
        assert b" 400 " in connection.recv(999)
    assert door.stop() == 0

    lines = [json.loads(line) for line in door.printed.splitlines() if line.startswith("{")]
    ends = [line.get("outcome") or line["refused"] for line in lines]
    assert ends == ["auth", "ok", "invalid_api_key"]
    assert lines[1]["request_id"] == answers[1]["request-id"]
    assert "private" not in door.printed
    state = b"".join(path.read_bytes() for path in (project / ".evalship").iterdir())
    kept = door.printed + str([answer.raw for answer in answers]) + state.decode("latin-1")
    assert [secret for secret in secrets if secret in kept] == []
    assert secrets[3] not in str(server.calls)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads memory from /proc.")
@pytest.mark.parametrize("options", [[], ["--no-traces"]])
def test_a_small_soak_crosses_no_reply_and_loses_no_trace(options):
    command = [sys.executable, SOAK, "--streams", "50", "--requests", "500", *options]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    found = json.loads(ran.stdout)
    assert found["dropped" if options else "traced"] == 550
    assert found["outcomes"]["provider_error"] > 0


@pytest.mark.parametrize("cache", ["{}", "{url: '${UNSET_REDIS_URL}'}"])
def test_workers_without_redis_keep_the_limits_in_total(serve, server, write, cache):
    limited = "models: {m: {id: 'openai:m', limits: {concurrency: 3}}}\nmodel: m\n"
    write("evals/a.eval.yaml", f"{limited}cache: {cache}")
    server.reply = chat("ok", delay=0.05)
    door = serve("--workers", "2")
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda n: door.ask(str(n), "a").text, range(8))) == {"ok"}
    assert server.most_at_once <= 2
    assert door.stop() == 0
