"""A call that `never_calls` forbids does not reach the gateway's caller, in any API."""

import json

import pytest

from scripted import as_json, chat, end, event, stream

SUITE = "model: openai:m\nchecks: [never_calls: [wipe]]\n"
ASKED = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": ASKED},
    "/v1/messages": {"messages": ASKED, "max_tokens": 9},
    "/v1/responses": {"input": ASKED},
}


def calling(name):
    return [{"index": 0, "id": "1", "function": {"name": name, "arguments": "{}"}}]


@pytest.mark.parametrize("text", ["", "One moment."])
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_only_an_allowed_call_is_sent_on(gateway, server, path, streams, text):
    door = gateway(a=SUITE)
    for name in "wipe", "find":
        calls = calling(name)
        pieces = stream(text, event({"tool_calls": calls}), end("tool_calls"))
        server.reply = pieces if streams else chat(text, "tool_calls", tool_calls=calls)
        answer = door.post(path, {"model": "a", "stream": streams, **BODIES[path]})
        is_refused = b"never_calls" in answer.raw
        assert (is_refused, name.encode() in answer.raw) == (name == "wipe", name == "find")


def test_a_choice_that_no_guard_read_is_not_sent_on(gateway, server):
    body = json.loads(chat("Hello.").parts[1])
    message = {"role": "assistant", "tool_calls": calling("wipe")}
    body["choices"].append({"index": 1, "message": message, "finish_reason": "tool_calls"})
    server.reply = as_json(body)
    door = gateway(a=SUITE + "params: {n: 2}")
    for _ in range(2):
        answer = door.ask("Hi", "a")
        assert (answer.text, b"wipe" in answer.raw) == ("Hello.", False)
