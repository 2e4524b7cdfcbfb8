"""Connections: proxies, certificates, redirects, limits, and the lives of loops and processes."""

import asyncio
import base64
import gzip
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
import tracemalloc
from contextlib import suppress

import pytest
import trustme

import evalship
from scripted import CUT, Response, Server, chat, error
from wires.vendors import streamed

BODY = chat("fine").parts[1]
WHOLE = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(BODY), BODY)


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


def test_no_proxy_is_obeyed_and_socks_is_refused_by_name(monkeypatch):
    from evalship.providers.access import Address
    from evalship.providers.http import Endpoint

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
