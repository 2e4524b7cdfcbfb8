"""An outage is never a regression, a pass or a part of a baseline."""

import itertools
import random
import sys

import pytest

import evalship
from scripted import CUT, Response, as_json, chat, error

APP = """
    import asyncio, json, os, sys, urllib.request
    import evalship

    URL = os.environ["OPENAI_BASE_URL"] + "/chat/completions"

    def body(text):
        return {"model": "m", "messages": [{"role": "user", "content": text}]}

    def content(data):
        return data["choices"][0]["message"]["content"]

    def with_openai(text):
        import openai
        global sdk
        sdk = globals().get("sdk") or openai.OpenAI(api_key="x", max_retries=0)
        return sdk.chat.completions.create(**body(text)).choices[0].message.content

    def with_requests(text):
        import requests
        response = requests.post(URL, json=body(text))
        response.raise_for_status()
        return content(response.json())

    def with_urllib(text):
        data, headers = json.dumps(body(text)).encode(), {"content-type": "application/json"}
        request = urllib.request.Request(URL, data, headers)
        return content(json.load(urllib.request.urlopen(request)))

    async def with_aiohttp(text):
        import aiohttp
        async with aiohttp.request("POST", URL, json=body(text), raise_for_status=True) as response:
            return content(await response.json())

    async def in_a_group(text):
        async with asyncio.TaskGroup() as group:
            task = group.create_task(with_aiohttp(text))
        return task.result()

    def wrapped(text):
        try:
            return with_urllib(text)
        except Exception:
            raise RuntimeError("the bot failed") from None

    def with_client(text):
        return evalship.Client(["openai:m", "openai:spare"], retries=0).ask(text).text

    def apologising(text):
        try:
            return with_client(text)
        except evalship.RequestFailed:
            return "Sorry"

    if __name__ == "__main__":
        print(globals()[sys.argv[1]](input()))
"""
CALLERS = ["with_openai", "with_requests", "with_urllib", "with_aiohttp", "in_a_group", "wrapped"]
GONE = error(404, "The model `m` does not exist", code="model_not_found")
OUTAGES = [
    *(error(status) for status in (401, 408, 429, 500, 502, 503, 529)),
    Response([CUT]),
    Response([b'{"choices": [', 0.01, CUT]),
]
JUDGES = [{"name": "kind", "question": "Is it kind?", "model": "openai:judge"}]


def http(server):
    body = {"model": "m", "messages": "{{ messages }}"}
    return {"http": {"url": server.url, "body": body, "output": "choices[0].message.content"}}


@pytest.fixture
def app(feature, write):
    write("evals/app.py", APP)
    feature.cases(4)
    return feature


@pytest.mark.parametrize(
    "target", [*CALLERS, "with_client", "apologising", "http", "model", "ladder", "judge"]
)
def test_no_outage_passes_fails_or_is_recorded(app, server, target):
    keys = {"http": {"target": http(server)}, "judge": {"judges": JUDGES}, "model": {}}
    keys["ladder"] = {"model": ["openai:m", "openai:spare"]}
    app.suite(**keys.get(target, {"target": {"python": f"app.py:{target}"}}))
    kinds = OUTAGES + [GONE] * ("aiohttp" not in target and "group" not in target)
    if target == "judge":
        kinds += [chat("It is", "length"), "4/5", chat("", "content_filter")]
    healthy, failing = {"m": "yes", "spare": "no", "judge": "PASS"}, "m"
    if target == "judge":
        failing = "judge"
    chance = random.Random(target)

    def outage(from_call, share):
        calls, down = itertools.count(), chance.sample(range(4), share)
        models = {failing, chance.choice([failing, "spare"])}
        mix = chance.sample(kinds, chance.randint(1, 3))

        def reply(call):
            model, asked = call.body["model"], str(call.body["messages"])
            if model in models and next(calls) >= from_call and any(f"c{n}" in asked for n in down):
                return chance.choice(mix)
            return healthy[model]

        server.reply = reply

    outage(chance.randrange(12), chance.randint(1, 4))
    assert (app.command("baseline").code, app.file.exists()) == (3, False)
    outage(0, 0)
    app.record()
    for _ in range(5):
        share = chance.randint(1, 4)
        outage(chance.randrange(share), share)
        assert app.gate().code == 3
    outage(0, 0)
    healthy.update(m="no", judge="FAIL")
    assert app.gate().code == 1


@pytest.mark.parametrize("target", [*CALLERS, "http"])
def test_a_server_that_is_down_is_unanswered(app, server, free_port, monkeypatch, target):
    server.url = f"http://127.0.0.1:{free_port()}/v1"
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    app.suite(target=http(server) if target == "http" else {"python": f"app.py:{target}"})
    ran = app.command("run")
    assert (ran.code, ran.suite["outcomes"]) == (3, {"provider_error": 4})


@pytest.mark.parametrize(
    ("raised", "outcome"),
    [
        (TimeoutError(), "timeout"),
        (ExceptionGroup("", [ConnectionResetError(), TimeoutError()]), "provider_error"),
        (KeyError("SHOP_API_KEY"), "auth"),
        (ExceptionGroup("", [ConnectionResetError(), ZeroDivisionError()]), "crashed"),
        (ValueError("Connection error: 503, model not found"), "crashed"),
        (FileNotFoundError(2, "prompt.txt"), "crashed"),
        (KeyError("next_token"), "crashed"),
    ],
)
def test_an_exceptions_type_decides_and_not_its_text(raised, outcome):
    def app(text):
        raise raised

    assert evalship.evaluate(app, [{"input": "a", "expect": "a"}]).outcomes == {outcome: 1}


@pytest.mark.parametrize(
    ("command", "code", "outcome"),
    [
        (["sh", "-c", "exit 75"], 3, "provider_error"),
        (["sh", "-c", "echo 503 >&2; exit 1"], 1, "crashed"),
        ([sys.executable, "app.py", "with_client"], 3, "rate_limited"),
        ([sys.executable, "app.py", "apologising"], 3, "rate_limited"),
    ],
)
def test_a_command_can_say_that_its_provider_is_down(app, server, command, code, outcome):
    server.reply = error(429)
    app.suite(target={"command": command})
    ran = app.command("run", "--limit", 1)
    assert (ran.code, ran.suite["outcomes"]) == (code, {outcome: 1})


@pytest.mark.parametrize("parameters", ["output", "output, expect"])
def test_a_check_that_cannot_reach_its_own_service_is_no_regression(feature, write, parameters):
    check = f"""
        import os

        def moderated({parameters}):
            if os.path.exists("down"):
                raise ConnectionRefusedError
            return True
        """
    write("evals/moderation.py", check)
    feature.suite(checks=[{"python": "moderation.py:moderated"}])
    feature.record()
    write("down", "")
    assert feature.gate().code == 3


def test_a_model_behind_a_cache_cannot_answer_a_gate(feature):
    feature.record()
    stored = chat("yes")
    stored.headers["cf-aig-cache-status"] = "HIT"
    feature.fail(*range(20), reply=stored)
    ran = feature.gate()
    assert (ran.code, ran.suite["outcomes"]) == (3, {"cached_reply": 20})
    assert feature.server.calls[-1].headers["x-evalship-eval"] == "1"


def test_an_apps_fallback_is_not_graded_as_its_answer(app, server):
    app.suite(target=http(server))
    app.record()
    spare = chat("no")
    spare.headers["x-evalship-fallback"] = "1"
    app.fail(0, 1, reply=spare)
    assert app.gate().code == 3


@pytest.mark.parametrize(
    ("message", "code"), [("Unsupported parameter: 'seed'", 3), ("prompt is too long", 0)]
)
def test_a_ladder_does_not_hide_a_model_that_refuses_a_setting(feature, server, message, code):
    feature.suite(model=["openai:m", "openai:spare"])
    feature.record()
    server.reply = lambda call: error(400, message) if call.body["model"] == "m" else "yes"
    assert feature.gate().code == code


@pytest.mark.parametrize(
    "reply",
    [
        error(400, "Budget has been exceeded!", type="budget_exceeded"),
        error(400, "User location is not supported for the API use."),
        Response([b"<!DOCTYPE html><html>The endpoint is offline.</html>"], 404, {}),
    ],
)
def test_a_refusal_that_is_not_about_the_request_is_unanswered(app, server, reply):
    app.suite(target=http(server))
    app.record()
    app.fail(*range(5), reply=reply)
    assert app.gate().code == app.command("baseline", "--accept").code == 3


def test_an_outage_of_the_model_that_a_check_asks_is_unanswered(server):
    server.reply = error(503)
    client = evalship.Client("openai:m", retries=0)
    result = evalship.evaluate(str, [{"input": "a"}], [lambda output: bool(client.ask(output))])
    assert (result.outcomes, result.exit_code) == ({"provider_error": 1}, 3)


MISSING = [
    GONE,
    error(404, "model: m", type="not_found_error"),
    error(404, "models/m is not found for API version v1beta", code=404),
    error(404, "The API deployment for this resource does not exist.", code="DeploymentNotFound"),
    as_json({"error": "model 'm' not found"}, 404),
    error(400, "The model `m` has been decommissioned", code="model_decommissioned"),
    error(400, "Model Not Exist"),
    error(400, "m is not a valid model ID", code=400),
    as_json({"message": "Invalid model: m", "type": "invalid_model"}, 400),
    as_json({"message": "The provided model identifier is invalid."}, 400),
    error(410, "The model 'm' has reached its end of life"),
]


@pytest.mark.parametrize("reply", MISSING)
def test_a_missing_model_stops_an_eval_but_not_production(app, server, reply):
    server.reply = lambda call: reply if call.body["model"] == "m" else "yes"
    app.cases(200)
    for keys in {"model": ["openai:m", "openai:spare"]}, {"target": http(server)}:
        app.suite(**keys, concurrency=2)
        server.calls.clear()
        ran = app.command("run")
        assert (ran.code, ran.suite["stopped"]) == (3, "model_not_found")
        assert len(server.calls) <= 2
    client = evalship.Client(["openai:m", "openai:spare"])
    replies = [client.ask("hi") for _ in range(2)]
    assert [(reply.text, reply.cached) for reply in replies] == [("yes", False)] * 2


@pytest.mark.parametrize("keys", [{}, {"model": "openai:spare", "judges": JUDGES}])
def test_a_gate_names_the_missing_model_and_offers_no_accept(app, server, keys):
    app.suite(**keys)
    server.reply = lambda call: "PASS" if call.body["model"] == "judge" else "yes"
    app.record()
    server.reply = lambda call: "yes" if call.body["model"] == "spare" else GONE
    ran = app.cli("gate")
    assert ran.code == 3
    assert f"openai:{'judge' if keys else 'm'} is missing or retired" in ran.out
    assert "--accept" not in ran.out


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 8192 tokens",
        "`max_tokens` is deprecated for this model",
        "This model does not support images",
        "Invalid model output",
    ],
)
def test_a_request_that_a_model_refuses_is_a_failure(app, server, message):
    server.reply = error(400, message)
    ran = app.command("run")
    assert (ran.code, ran.suite["outcomes"]) == (1, {"bad_request": 4})
