"""Connections: proxies, certificates, redirects, limits, and the lives of loops and processes."""

import asyncio
import base64
import gzip
import queue
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import suppress

import pytest
import trustme

import evalship
from evalship.core.errors import CallFailed
from evalship.core.runtime import new_loop
from evalship.providers.access import Address
from evalship.providers.http import Endpoint
from scripted import CUT, Response, Server, chat, error
from wires.vendors import streamed

BODY = chat("fine").parts[1]
WHOLE = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(BODY), BODY)


def endpoint(url):
    return Endpoint(Address(url, {}))


@pytest.fixture
def raw():
    """Starts a server that hands each connection to a function, and gives its address."""
    servers = []

    def raw(handle):
        def handler(connection, *_):
            with suppress(OSError), connection.makefile("rb") as file:
                handle(connection, lambda: read_request(file))

        servers.append(server := socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler))
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"127.0.0.1:{server.server_address[1]}"

    yield raw
    for server in servers:
        server.shutdown()
        server.server_close()


def read_request(file):
    head = b"".join(iter(lambda: file.readline().strip(b"\r\n") + b"\n", b"\n")).decode()
    file.read(int(head.lower().partition("content-length:")[2].partition("\n")[0] or 0))
    return head


@pytest.fixture
def secure(project):
    """A scripted server with a certificate from a private authority, kept in ca.pem."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", "model.test").configure_cert(context)
    authority.cert_pem.write_to_path(project / "ca.pem")
    server = Server(ssl=context)
    yield server
    server.close()


@pytest.fixture
def tunnel(raw, secure, project, monkeypatch):
    """HTTPS_PROXY is a proxy that joins every tunnel to `secure`. Gives the CONNECTs."""
    heads = []

    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    def proxy(connection, read):
        heads.append(read())
        with socket.create_connection(("127.0.0.1", secure.origin.rpartition(":")[2])) as onward:
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=pump, args=(connection, onward), daemon=True).start()
            pump(onward, connection)

    monkeypatch.setenv("HTTPS_PROXY", f"http://me:proxy-password@{raw(proxy)}")
    monkeypatch.setenv("SSL_CERT_FILE", str(project / "ca.pem"))
    return heads


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_a_private_authority_is_trusted_once_named(secure, client, project, monkeypatch, variable):
    monkeypatch.setenv(variable, str(project / "ca.pem"))
    assert client(base_url=secure.url).ask("hi").text == "ok"


def test_an_unknown_authority_is_refused_once_with_the_remedy(secure, client, ask):
    failure = ask(client(base_url=secure.url, suite={"retries": 2}))
    assert (len(failure.attempts), secure.calls) == (1, [])
    assert "SSL_CERT_FILE" in failure.reason


def test_a_bundle_that_is_missing_is_named(secure, client, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", "nowhere.pem")
    with pytest.raises(evalship.EvalshipError, match=r"REQUESTS_CA_BUNDLE is nowhere\.pem"):
        client(base_url=secure.url).ask("hi")


def test_a_proxy_behind_tls_may_have_a_private_authority(secure, client, project, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", secure.origin)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(project / "ca.pem"))
    assert client(base_url="http://model.test/v1").ask("hi").text == "ok"


APP_WITH_AIOHTTP = """
import ssl, sys, evalship.cli.main
from asyncio import run
exec(sys.argv[2])
before = ssl.SSLContext.set_default_verify_paths
evalship.Client("openai:m").ask("hi")
assert ssl.SSLContext.set_default_verify_paths is before

async def post():
    import aiohttp
    try:
        async with aiohttp.request("POST", sys.argv[1], json={"messages": []}) as response:
            print(response.status)
    except aiohttp.ClientConnectorCertificateError:
        print("refused")

run(post()), run(post())
"""


@pytest.mark.parametrize(
    ("setup", "trusts"),
    [
        ("", True),
        ("", False),
        ("from uvloop import run", True),
        ("import truststore; truststore.inject_into_ssl()", True),
    ],
)
def test_a_targets_aiohttp_trusts_what_it_would_have(server, secure, monkeypatch, setup, trusts):
    if trusts:
        monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
    command = [sys.executable, "-c", APP_WITH_AIOHTTP, f"{secure.url}/chat/completions", setup]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.stdout.split(), done.stderr) == (["200" if trusts else "refused"] * 2, "")


def test_the_library_leaves_its_hosts_tls_alone(server):
    program = """
import gc, ssl, evalship
evalship.Client("openai:m").ask("hi")
print({"wrap_bio" in vars(it) for it in gc.get_objects() if type(it) is ssl.SSLContext})
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("{False}\n", "")


def test_https_goes_through_the_proxy_which_never_sees_the_key(tunnel, secure, client, monkeypatch):
    monkeypatch.setenv("MY_KEY", "key-for-the-model")
    assert client(base_url="https://model.test/v1", api_key_env="MY_KEY").ask("hi").text == "ok"
    [head], [call] = tunnel, secure.calls
    assert head.startswith("CONNECT model.test:443")
    assert base64.b64encode(b"me:proxy-password").decode() in head
    assert "key-for-the-model" not in head
    assert "proxy-authorization" not in call.headers


def test_http_goes_through_the_proxy_but_loopback_does_not(server, client, ask, monkeypatch, raw):
    heads = []
    address = raw(lambda connection, read: (heads.append(read()), connection.sendall(WHOLE)))
    monkeypatch.setenv("http_proxy", address)
    assert client(base_url="http://model.test/v1").ask("hi").text == "fine"
    assert client().ask("hi").text == "ok"
    assert [head.split()[1] for head in heads] == ["http://model.test/v1/chat/completions"]


def test_every_call_through_an_http_proxy_has_its_login(client, monkeypatch, raw):
    heads = []

    def proxy(connection, read):
        while head := read():
            heads.append(head), connection.sendall(WHOLE)

    monkeypatch.setenv("http_proxy", f"http://me:proxy-password@{raw(proxy)}")
    model = client(base_url="http://model.test:81/v1?sig=a%2fb%2B")
    assert [model.ask(text).text for text in "ab"] == ["fine"] * 2
    login = base64.b64encode(b"me:proxy-password").decode()
    for head in heads:
        assert head.startswith(
            "POST http://model.test:81/v1/chat/completions?sig=a%2fb%2B HTTP/1.1"
        )
        assert {"Host: model.test:81", f"Proxy-Authorization: Basic {login}"} < {*head.split("\n")}
    assert len(heads) == 2


def test_no_proxy_is_obeyed_and_socks_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:1080")
    monkeypatch.setenv("NO_PROXY", ".inside.test")
    assert Endpoint(Address("https://model.inside.test", {})).proxy is None
    with pytest.raises(evalship.EvalshipError, match="Set HTTPS_PROXY"):
        Endpoint(Address("https://model.test", {}))


def test_a_redirect_is_followed_only_on_the_same_server(server, client, ask):
    other = Server()
    server.script(Response([b""], 307, {"location": "/v2/chat/completions"}), "moved")
    server.reply = Response([b""], 307, {"location": f"{other.url}/chat/completions?key=x"})
    assert ask(client()).text == "moved"
    failure = ask(client())
    other.close()
    assert (failure.outcome, other.calls) == ("bad_request", [])
    assert f"redirects to {other.url}/chat/completions. " in failure.reason


def test_cookies_are_not_kept(server, client):
    server.script(Response([BODY], headers={"set-cookie": "session=first-caller"}))
    model = client(base_url=server.url.replace("127.0.0.1", "localhost"))
    model.ask("a"), model.ask("b")
    assert "cookie" not in server.calls[1].headers


def test_more_than_a_hundred_calls_run_at_once(server):
    server.reply = chat("never", delay=3600)
    model = evalship.AsyncClient("openai:many")

    async def crowd():
        calls = [asyncio.create_task(model.ask(str(n))) for n in range(150)]
        async with asyncio.timeout(30):
            while len(server.calls) < len(calls):
                await asyncio.sleep(0.02)

    asyncio.run(crowd())
    assert server.most_at_once == 150


@pytest.mark.parametrize(
    "interim", [b"", b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nlink: <a>\r\n\r\n"]
)
def test_calls_share_a_connection_and_pass_over_interim_replies(raw, client, interim):
    connections = []

    def answer(connection, read):
        connections.append(connection)
        while read():
            connection.sendall(interim + WHOLE)

    model = client(base_url=f"http://{raw(answer)}/v1")
    assert [model.ask(text).text for text in "abc"] == ["fine"] * 3
    assert len(connections) == 1


def test_a_body_may_end_with_its_connection(raw, client):
    answer = b"HTTP/1.0 200 OK\r\n\r\n" + BODY
    address = raw(lambda connection, read: (read(), connection.sendall(answer)))
    assert client(base_url=f"http://{address}/v1").ask("hi").text == "fine"


def test_the_headers_of_one_call_reach_no_other(server):
    async def calls(place):
        with pytest.raises(CallFailed, match="cannot be sent"):
            await place.post(b"{}", {"x-user": "a\r\nx-admin: yes"}, reuse=True)
        for headers in ({"x-user": "a", "User-Agent": "other"}, None):
            (await place.post(b"{}", headers, reuse=True)).release()

    server.reply = Response([BODY])
    asyncio.run(calls(endpoint(server.url)))
    sent = [(call.headers.get("x-user"), call.headers["user-agent"]) for call in server.calls]
    assert sent == [("a", "other"), (None, "evalship")]


LARGE = 40 * 2**20  # More than a socket's buffers hold.


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, new_loop])
def test_a_refusal_that_comes_during_the_upload_is_read_and_holds_up_nothing(raw, new_loop):
    connections, done = [], threading.Event()

    def answer(connection, read):
        connections.append(connection)
        if len(connections) > 1:
            return read(), connection.sendall(WHOLE)
        connection.recv(1)
        connection.sendall(b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n")
        return done.wait(30)

    async def calls(place):
        async with asyncio.timeout(20):
            with pytest.raises(CallFailed, match="HTTP 413"):
                await place.post(bytes(LARGE), reuse=True)
            return (await place.post(b"{}", reuse=True)).status

    with asyncio.Runner(loop_factory=new_loop) as runner:
        assert runner.run(calls(endpoint(f"http://{raw(answer)}"))) == 200
    done.set()


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, new_loop])
def test_a_call_that_is_cancelled_during_its_upload_is_never_completed(raw, new_loop):
    began, cancelled, sizes = threading.Event(), threading.Event(), queue.Queue()

    def receive(connection, read):
        connection.recv(1), began.set(), cancelled.wait(30)
        sizes.put(sum(map(len, iter(lambda: connection.recv(2**20), b""))))

    async def cancel(place):
        call = asyncio.create_task(place.post(bytes(LARGE), reuse=True))
        await asyncio.to_thread(began.wait, 30)
        call.cancel(), await asyncio.wait([call]), cancelled.set()
        return await asyncio.to_thread(sizes.get, timeout=30)

    with asyncio.Runner(loop_factory=new_loop) as runner:
        assert runner.run(cancel(endpoint(f"http://{raw(receive)}"))) < LARGE


def test_a_connection_that_went_stale_costs_no_attempt(raw, client):
    def answer_once(connection, read):
        read(), connection.sendall(WHOLE), read()

    model = client(base_url=f"http://{raw(answer_once)}/v1")
    assert [len(model.ask("hi").attempts) for _ in range(4)] == [1] * 4


@pytest.mark.parametrize("errors", [0, 1, 2])
def test_a_server_that_drops_kept_connections_sees_only_the_retries(server, client, ask, errors):
    model = client(suite={"retries": 2})
    model.ask("warm")
    server.script(*[error(500, headers={"retry-after": "0"})] * errors)
    server.reply = Response([CUT])
    assert (ask(model).outcome, len(server.calls)) == ("provider_error", 1 + 3)


def test_a_connection_that_drops_late_was_not_stale(server, client, ask, monkeypatch):
    monkeypatch.setattr("evalship.pipeline.calls._STALE_SECONDS", 0.01)
    model = client()
    model.ask("warm")
    server.reply = Response([0.05, CUT])
    assert (ask(model).outcome, len(server.calls)) == ("provider_error", 1 + 1)


def test_a_target_gets_each_case_once_whatever_becomes_of_its_connections(server, raw, cli, write):
    def outcomes(url):
        cases = [{"input": name, "expect": "yes"} for name in "abc"]
        suite = {"target": {"http": {"url": url}}, "cases": cases, "concurrency": 1}
        ran = cli("run", write("a.eval.yaml", suite), "--json", "-")
        return [case["outcome"] for case in ran.suite["cases"]]

    server.reply = lambda call: Response([CUT if call.body["input"] == "b" else b"yes"])
    assert outcomes(server.url) == ["ok", "provider_error", "ok"]
    assert [call.body["input"] for call in server.calls] == ["a", "b", "c"]

    def answer_once(connection, read):
        read(), connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 3\r\n\r\nyes"), read()

    assert outcomes(f"http://{raw(answer_once)}") == ["ok"] * 3


def test_a_new_connection_that_drops_is_not_sent_twice(server, client, ask):
    server.reply = Response([CUT])
    assert (ask(client()).outcome, len(server.calls)) == ("provider_error", 1)


def test_a_server_that_is_down_is_named(client, ask, free_port):
    origin = f"http://127.0.0.1:{free_port()}"
    assert ask(client(base_url=origin)).reason == f"cannot connect to {origin}: Connection refused"


@pytest.mark.parametrize(
    "answer",
    [
        WHOLE.replace(b"length: ", b"length: 9"),
        b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n" + BODY,
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n",
        WHOLE.replace(b"OK\r\n", b"OK\r\ncontent-encoding: gzip\r\n"),
        WHOLE.replace(b"OK\r\n", b"OK\r\ncontent-encoding: br\r\n"),
        b"HTTP/1.1 200 OK\r\nx: " + b"y" * 100_000,
        b"SSH-2.0-OpenSSH\r\n",
    ],
    ids=["longer", "shorter", "chunks", "gzip", "brotli", "header", "ssh"],
)
def test_broken_http_is_a_providers_error(raw, client, ask, answer, streams):
    address = raw(lambda connection, read: (read(), connection.sendall(answer)))
    failure = ask(client(base_url=f"http://{address}/v1?key=in-the-query"), streams=streams)
    assert failure.outcome == "provider_error"
    assert "in-the-query" not in failure.reason


@pytest.mark.parametrize("kind", ["body", "line", "bomb", "error"])
def test_a_huge_reply_is_refused_in_bounded_memory(server, client, ask, kind):
    block = b"x" * 2**20
    bomb = gzip.compress(block) * 500 if kind == "bomb" else b""
    model = client(suite={"retries": 2 * (kind != "error")})
    model.ask("warm")
    server.reply = {
        "body": Response([block] * 100),
        "line": streamed([b"data: ", *[block] * 100]),
        "bomb": Response([bomb], headers={"content-encoding": "gzip"}),
        "error": Response([block] * 100, 500),
    }[kind]
    tracemalloc.start()
    failure = ask(model, streams=kind == "line")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (failure.outcome, len(failure.attempts)) == ("provider_error", 1)
    assert kind == "error" or "larger than 64 MiB" in failure.reason
    assert peak < 90 * 2**20


LIVES = """
import asyncio, gc, os, threading, evalship
keys = {"cache": {"mode": "off"}, "retries": 0}
sync, later = evalship.Client("openai:m", **keys), evalship.AsyncClient("openai:m", **keys)

async def inside_a_loop():
    return sync.ask("a").text + (await later.ask("a")).text

def everywhere():
    assert asyncio.run(inside_a_loop()) == asyncio.run(inside_a_loop()) == "okok"
    for _ in range(2):
        loop = asyncio.new_event_loop()
        assert loop.run_until_complete(inside_a_loop()) == "okok"
        loop.close()
    gc.collect()

everywhere()
thread = threading.Thread(target=everywhere)
thread.start(), thread.join()
child = os.fork()
everywhere()
if child:
    assert os.waitpid(child, 0)[1] == 0
    print(sync.ask("a").text)
"""


def test_calls_work_across_loops_threads_and_forks_without_noise(server):
    command = [sys.executable, "-W", "ignore:This process:DeprecationWarning", "-c", LIVES]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr, len(server.calls)) == ("ok\n", "", 33)


IN_FLIGHT = """
import os, sys, threading, evalship
model = evalship.Client("openai:m", cache={"mode": "off"}, retries=0)
for ask in (lambda: model.ask("waits"), lambda: list(model.stream("streams"))):
    threading.Thread(target=ask, daemon=True).start()
sys.stdin.readline()
child = os.fork()
print(model.ask("answered").text, flush=True)
if child:
    assert os.waitpid(child, 0)[1] == 0
"""


def test_a_process_forks_and_exits_quietly_with_calls_in_flight(server):
    def reply(call):
        if call.body.get("stream"):
            return streamed([b": wait\n\n", 3600])
        return chat("ok", delay=3600 * ("waits" in str(call.body)))

    server.reply = reply
    command = [sys.executable, "-W", "ignore:This process:DeprecationWarning", "-c", IN_FLIGHT]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        while len(server.calls) < 2 and process.poll() is None:
            time.sleep(0.02)
        said = process.communicate("\n", timeout=60)
    assert (process.returncode, *said, len(server.calls)) == (0, "ok\nok\n", "", 4)
