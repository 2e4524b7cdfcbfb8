"""Who may call, what they may reach, and what a bad request can do."""

import copy
import json
import socket
from base64 import b64encode

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from evalship.gateway import calls, catalog, metrics
from scripted import error

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]
PLAIN = "model: openai:m\n"


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.org"},
        {"Origin": "null"},
        {"Origin": "http://localhost:3000"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example:8787", "Origin": "http://rebound.example:8787"},
        {"Host": "localhost.example.org"},
        {"Host": "127.0.0.1.example.org"},
        {"Host": "example.org@localhost"},
    ],
)
def test_a_web_page_cannot_use_it(gateway, server, headers):
    door = gateway()
    answers = [door.ask(headers=headers), door.get("/metrics", headers)]
    answers.append(door.send("OPTIONS", CHAT, None, headers))
    assert [answer.status for answer in answers] == [403] * 3
    assert not any("Access-Control-Allow-Origin" in answer.headers for answer in answers)
    assert not server.calls


@pytest.mark.parametrize("host", ["localhost:8787", "LOCALHOST", "[::1]:8787", "127.0.0.1"])
def test_programs_on_this_machine_can(gateway, host):
    assert gateway().ask(headers={"Host": host, "Sec-Fetch-Mode": "cors"}).status == 200


def test_keys_guard_all_but_the_health_check(gateway, server, monkeypatch):
    monkeypatch.setenv("EVALSHIP_API_KEYS", "key-of-alice, key-of-bob,")
    door = gateway()
    for header in ("", "Bearer", "Bearer ", "Bearer key-of", "Basic key-of-bob", "Bearer \xff"):
        assert door.ask(headers={"Authorization": header}).status == 401
    assert [door.get(path).status for path in ("/metrics", "/v1/models", "/healthz")] == [
        401,
        401,
        200,
    ]
    assert door.post("/v1/flag", {}).status == 401
    assert not server.calls
    bob = {"Authorization": "bearer key-of-bob", "Host": "gateway.internal"}
    assert door.ask(headers=bob).status == 200
    assert door.ask(headers={"x-api-key": "key-of-alice"}).status == 200
    assert door.ask(headers={**bob, "Origin": "https://example.org"}).status == 403


def test_a_key_may_be_a_basic_login_or_go_beside_one(gateway, monkeypatch):
    monkeypatch.setenv("EVALSHIP_API_KEYS", "key-of-bob")
    door = gateway()

    def status(login, **headers):
        basic = "Basic " + b64encode(login.encode()).decode()
        return door.ask(headers={"Authorization": basic, **headers}).status

    assert [status("any:key-of-bob"), status("key-of-bob:")] == [200, 200]
    assert [status("key-of-bob:other"), status(":")] == [401, 401]
    assert status("proxy:login", **{"x-api-key": "key-of-bob"}) == 200


def test_a_java_clients_offer_of_http2_is_declined_and_its_body_read(gateway):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    assert gateway().ask(headers=offer).text == "ok"


@pytest.mark.parametrize(
    "headers",
    [{"x-long": "a" * 9000}, {f"x-{n}": "a" for n in range(200)}, {"Host": "a", "host": "b"}],
    ids=["long", "many", "two hosts"],
)
def test_headers_are_bounded_and_name_one_host(gateway, server, headers):
    assert (gateway().ask(headers=headers).status, server.calls) == (400, [])


@pytest.mark.parametrize("keys", ["", "key-of-alice,key-of-bob"])
def test_each_key_has_a_cache_of_its_own(gateway, server, monkeypatch, keys):
    monkeypatch.setenv("EVALSHIP_API_KEYS", keys)
    server.script("Alice's orders", "Bob's orders")
    door = gateway(shop=PLAIN)
    for name in ("Alice", "Bob") * 2:
        headers = {"Authorization": f"Bearer key-of-{name.lower()}"}
        assert door.ask("list my orders", "shop", headers).text == f"{name}'s orders"
    assert len(server.calls) == 2


def test_a_caller_chooses_neither_the_key_nor_the_address(gateway, server, monkeypatch, free_port):
    monkeypatch.setenv("OPENAI_API_KEY", "the-gateways-key")
    elsewhere = f"http://127.0.0.1:{free_port()}"
    headers = {"Authorization": "Bearer callers-key", "Cookie": "a=b", "X-Base-Url": elsewhere}
    assert gateway().ask(headers=headers, base_url=elsewhere, api_base=elsewhere).text == "ok"
    assert server.calls[0].headers["authorization"] == "Bearer the-gateways-key"
    assert not {"cookie", "x-base-url"} & server.calls[0].headers.keys()


@pytest.mark.parametrize(
    ("options", "admitted", "refused"),
    [
        ({}, ["m", "openai:m", "ft:m:org::1", "openai:org/m"], ["local:x", "opnai:m", "openai:"]),
        ({}, [], ["gemini:../files", "gemini:g?alt=x", "a b", "", "m\n", "m" * 300, "${HOME}"]),
        ({"suite": PLAIN}, ["suite"], ["m", "openai:m", "evals/suite.eval.yaml"]),
        ({"allow": ["openai:gpt-*"]}, ["gpt-1", "openai:gpt-1"], ["o9", "groq:gpt-1"]),
        ({"allow": ["*"], "suite": PLAIN}, ["m", "suite"], ["local:x", "LOCAL:x"]),
    ],
)
def test_only_admitted_models_are_served(gateway, server, options, admitted, refused):
    door = gateway(**options)
    assert [door.ask("hi", name).status for name in admitted] == [200] * len(admitted)
    assert [door.ask("hi", name).status for name in refused] == [404] * len(refused)
    assert len(server.calls) == len(admitted)


def test_a_providers_own_fallback_list_cannot_widen_what_is_admitted(gateway, server):
    assert gateway(allow=["m"]).ask(models=["costly"]).status == 400
    assert not server.calls


def test_a_model_whose_address_is_the_gateway_is_refused(gateway, monkeypatch):
    door = gateway()
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://localhost:{door.port}")
    answer = door.ask("hi", "anthropic:claude-x")
    assert "would call itself" in answer.error["message"]
    assert door.metric("requests_total") == 0


def test_a_request_cannot_read_a_local_file(gateway, server, write):
    path = str(write("private.png", "top secret"))
    door = gateway(rag=PLAIN + 'prompt: "{{ context }} {{ input }}"', allow=["m"])
    for link in (path, f"file://{path}", "private.png"):
        parts = {
            CHAT: {"type": "image_url", "image_url": {"url": link}},
            "/v1/messages": {"type": "document", "source": {"type": "url", "url": link}},
            "/v1/responses": {"type": "input_image", "image_url": link},
        }
        for at, part in parts.items():
            turns = {"input" if "resp" in at else "messages": [{"role": "user", "content": [part]}]}
            assert "not paths" in door.post(at, {"model": "m", **turns}).error["message"]
    assert door.ask("hi", "rag", evalship={"files": [path]}).status == 400
    for context in (path, [path], {"file": path}, [{"file": path}]):
        door.ask(f"file://{path}", "rag", evalship={"context": context, "vars": {"files": path}})
    assert "top secret" not in str(server.calls)


def test_a_body_over_the_limit_is_refused_before_it_is_sent(gateway):
    door = gateway()
    headers = {"Content-Length": str(calls._MAX_BODY_BYTES + 1), "Expect": "100-continue"}
    answer = door.post(CHAT, None, headers)
    assert (answer.status, answer.error["message"]) == (413, "The body is over 32 MiB.")


def test_a_body_of_unstated_size_is_cut_off_at_the_limit(gateway, monkeypatch):
    monkeypatch.setattr(calls, "_MAX_BODY_BYTES", 2**20)
    assert gateway().post(CHAT, iter([b" " * 2**16] * 64)).status == 413


def test_a_large_body_is_invited_and_served(gateway, server):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "x" * 2**21}]})
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    with socket.create_connection(("127.0.0.1", gateway().port), 30) as connection:
        connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert connection.recv(999) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body.encode())
        assert connection.recv(999).startswith(b"HTTP/1.1 200")
    assert len(server.calls[0].text) == 2**21


@pytest.mark.parametrize("nest", [("[", "", "]"), ("[", "1", "]"), ('{"a":', '"b"', "}")])
@pytest.mark.parametrize(("depth", "status"), [(99, 200), (100, 400), (200_000, 400)])
def test_nesting_has_a_stated_limit(gateway, depth, status, nest):
    body = json.dumps({"model": "m", "messages": HI, "x": 0})
    nested = nest[0] * depth + nest[1] + nest[2] * depth
    answer = gateway().post(CHAT, body.replace("0", nested).encode())
    assert answer.status == status
    assert status == 200 or "more than 100 levels" in answer.error["message"]


def test_what_is_not_a_request_gets_one_clear_error(gateway, server):
    door = gateway()
    odd = [
        b"",
        b"[]",
        b"null",
        b"{",
        b"\xff\xfe{}",
        b'{"model": "\\ud800"}',
        b'{"a": 1e999}',
        b"{}",
    ]
    for body in odd:
        for path in (CHAT, "/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/flag"):
            answer = door.post(path, body)
            assert (answer.status, answer.error["code"]) == (400, "bad_request")
    assert door.post(CHAT, {"model": "m", "messages": []}).status == 400
    assert door.post(CHAT, b"not gzip", {"Content-Encoding": "gzip"}).status == 400
    assert "/v1/chat/completions" in door.post("/chat/completions", {}).error["message"]
    assert (door.get(CHAT).status, door.get(CHAT).headers["Allow"]) == (405, "POST")
    assert not server.calls


IMAGE = "data:image/png;base64,AAAA"
FUNCTION = {"name": "f", "parameters": {"type": "object"}}
SCHEMA = {"type": "json_schema", "schema": {"type": "object"}}
COMMON = {
    "temperature": 0,
    "stream": False,
    "evalship": {"vars": {"a": 1}, "context": [{"text": "x"}]},
}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SOURCE = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
RICH = {
    CHAT: {
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "x"}]},
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}]},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "x"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": SCHEMA},
        "stream_options": {"include_usage": True},
        "n": 1,
    },
    "/v1/responses": {
        "instructions": "x",
        "input": [
            {"role": "user", "content": [{"type": "input_image", "image_url": IMAGE}]},
            {"type": "reasoning", "encrypted_content": "evalship-1:e30="},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "x"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": SCHEMA},
        "reasoning": {"effort": "low"},
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "x"}],
        "messages": [
            {"role": "user", "content": [{"type": "image", "source": SOURCE}]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": "x"}],
            },
        ],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "tool", "name": "f"},
        "output_config": {"format": SCHEMA, "effort": "low"},
        "max_tokens": 9,
    },
}
ODD = [
    "evalship-1:W10=",
    "evalship-2:é",
    None,
    True,
    -1,
    10**30,
    1.5,
    "",
    "x",
    [],
    [None],
    [[]],
    ["x"],
    {},
    {"type": []},
    {"x": {}},
]


def places(data, above=()):
    for key in data if isinstance(data, dict) else range(len(data)):
        yield (*above, key)
        if isinstance(data[key], dict | list):
            yield from places(data[key], (*above, key))


@pytest.fixture
def door_to_every_wire(gateway, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.origin)
    monkeypatch.setenv("GEMINI_BASE_URL", server.origin)
    server.reply = error(400)
    routes = "routes: [{name: r, when: {has: images, matches: x, tokens_over: 9}, use: 'openai:n'}]"
    suite = f"model: {{id: 'openai:m', api: responses}}\nprompt: '{{{{ input }}}}'\n{routes}"
    return gateway(suite=suite, allow=["*"])


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_no_misshapen_body_is_a_server_error(door_to_every_wire, data):
    path = data.draw(st.sampled_from(list(RICH)))
    model = data.draw(st.sampled_from(["suite", "m", "anthropic:m", "gemini:m"]))
    body = copy.deepcopy({"model": model, **COMMON, **RICH[path]})
    *above, key = data.draw(st.sampled_from(list(places(body))))
    parent = body
    for step in above:
        parent = parent[step]
    parent[key] = data.draw(st.sampled_from(ODD))
    if data.draw(st.integers(0, 5)) == 5:
        del parent[key]
    answer = door_to_every_wire.post(path, body)
    assert answer.status in (400, 404), answer.raw


def test_made_up_names_grow_nothing_without_bound(gateway, server, monkeypatch):
    monkeypatch.setattr(catalog, "_MAX_MODELS", 4)
    monkeypatch.setattr(metrics, "_ROWS", metrics._SPARE_ROWS + 4)
    server.reply = lambda call: error(404) if "junk" in call.body["model"] else "ok"
    door = gateway()
    for number in range(10):
        door.ask("hi", f"junk-{number}")
    for number in range(10):
        assert door.ask("hi", f"real-{number}").text == "ok"
    assert "junk" not in door.metrics()
    # The four rows are shared with one served model, and "other" has a spare one.
    assert door.metrics().count("evalship_requests_total{") == 4
    assert door.metric("requests_total") == 20


def test_a_body_of_countless_tiny_values_is_refused_unread(gateway, server):
    answer = gateway().post("/v1/responses", b'{"model":"m","x":[%b[]]}' % (b"[]," * 500_000))
    assert (answer.status, answer.error["code"], server.calls) == (413, "request_too_large", [])
