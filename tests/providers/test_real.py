"""A real model: in this process, and behind a llama.cpp server."""

import signal
import subprocess
import sys

import pytest

import evalship
import llama
from evalship.providers.hub import fetch
from evalship.providers.presets import LOCAL_MODEL

pytestmark = pytest.mark.real

LABEL = {"sentiment": {"enum": ["positive", "negative"]}}
SCHEMA = {
    "properties": LABEL,
    "type": "object",
    "required": [*LABEL],
    "additionalProperties": False,
}
JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}}
CAPITAL = "What is the capital of France?"
STORY = "Write a very long story about a dragon."


@pytest.fixture(scope="module")
def llama_url(program, free_port):
    with llama.serve(program("llama-server"), free_port()) as url:
        yield url


@pytest.fixture(params=["local", "chat", "responses", "messages"])
def real(request):
    """A client for the same weights, by each way there is to reach them."""
    if request.param == "local":
        model = {"id": LOCAL_MODEL}
    else:
        model = {"id": "llamacpp:small", "base_url": request.getfixturevalue("llama_url")}
        model |= {"responses": {"api": "responses"}, "messages": {"id": "anthropic:small"}}.get(
            request.param, {}
        )
        if request.param == "messages":  # The version that still has a temperature.
            model["headers"] = {"anthropic-version": "2023-06-01"}

    def real(**params):
        return evalship.Client("it", models={"it": model}, params=params, cache={"mode": "off"})

    real.way = request.param
    return real


def test_it_answers_the_same_plain_and_streamed(real):
    client = real(max_tokens=60, stop=".") if real.way != "responses" else real(max_tokens=60)
    reply, stream = client.ask(CAPITAL), client.stream(CAPITAL)
    pieces = list(stream)
    assert "Paris" in reply.text
    assert ("".join(pieces), len(pieces) > 3) == (reply.text, True)
    assert stream.reply.usage.input_tokens == reply.usage.input_tokens > 10
    assert reply.cost_usd == (0 if real.way == "local" else None)


@pytest.mark.parametrize("real", ["local", "chat", "messages"], indirect=True)
def test_a_cap_truncates(real, ask, streams):
    assert ask(real(max_tokens=4), STORY, streams).outcome == "truncated"


@pytest.mark.parametrize("real", ["local", "chat"], indirect=True)
def test_a_schema_is_honoured(real):
    assert real(**JSON).ask("Classify the review: I love it").json == {"sentiment": "positive"}


def test_a_prompt_past_the_context_is_a_bad_request(real, ask):
    failure = ask(real(), "word " * 9000)
    assert (failure.outcome, len(failure.attempts)) == ("bad_request", 1)


@pytest.mark.parametrize("real", ["local"], indirect=True)
def test_the_local_model_refuses_what_it_cannot_do_by_name(real, ask):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    tools = [{"type": "function", "function": {"name": "f"}}]
    broken = {"type": "json_schema", "json_schema": {"schema": {"type": "strng"}}}
    for named, failure in [
        ("image_url", ask(real(), [{"role": "user", "content": [image]}])),
        ("tools", ask(real(tools=tools))),
        ("strng", ask(real(response_format=broken))),
        ("malformed", ask(real(max_tokens="many"))),
    ]:
        assert (failure.outcome, named in failure.reason) == ("bad_request", True)


def test_a_folder_is_a_model_and_a_timeout_frees_it(project, ask):
    (project / "small").symlink_to(fetch(LOCAL_MODEL.removeprefix("local:")))
    hasty = evalship.Client("local:./small", timeout=0.01, retries=0)
    assert ask(hasty, STORY).outcome == "timeout"
    assert evalship.Client("local:./small", params=JSON).ask("I love it").json
    with pytest.raises(evalship.EvalshipError, match="holds no model"):
        evalship.Client("local:./absent").ask("hi")


def test_a_models_folder_is_found_beside_its_suite(project, write):
    suite = write("evals/a.eval.yaml", {"model": "local:./small", "params": JSON})
    (project / "evals/small").symlink_to(fetch(LOCAL_MODEL.removeprefix("local:")))
    assert evalship.Client.from_suite(suite).ask("I love it").json


def python(code):
    start = f"import os, evalship; client = evalship.Client({LOCAL_MODEL!r}, retries=0)\n"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    fetch(LOCAL_MODEL.removeprefix("local:"))
    return subprocess.Popen([sys.executable, "-u", "-c", start + code], **pipes)


def test_ctrl_c_in_mid_reply_ends_the_process_quietly():
    process = python(
        f"try:\n for piece in client.stream({STORY!r}): print('piece')\n"
        "except KeyboardInterrupt: raise SystemExit(130)"
    )
    assert process.stdout.readline() == "piece\n"
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=30)[1], process.returncode) == ("", 130)


def test_a_fork_after_loading_is_told_why_it_cannot_work():
    process = python(
        f"client.ask({CAPITAL!r})\nif os.fork(): os.wait()\nelse:\n try: client.ask('hi')\n"
        " except evalship.EvalshipError as error: print(error)"
    )
    out, err = process.communicate(timeout=120)
    assert ("do not survive a fork" in out, "Traceback" in err) == (True, False)
