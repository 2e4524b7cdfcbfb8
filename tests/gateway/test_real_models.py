"""Through the gateway to a server that we did not write, and to the semantic cache's models."""

import openai
import pytest

import llama
from scripted import error

pytestmark = pytest.mark.real

QUESTION = "What is the capital of France?"
ASK = [{"role": "user", "content": QUESTION}]


def test_each_api_reaches_llama_cpp(gateway, program, free_port, monkeypatch):
    with llama.serve(program("llama-server"), free_port()) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        suite = "model: openai:smol\nparams: {max_tokens: 60}\ncache: {mode: 'off'}"
        door = gateway(capitals=suite, allow=["smol"])
        client = door.openai()
        reply = client.chat.completions.create(model="capitals", messages=ASK)
        text = reply.choices[0].message.content
        assert "Paris" in text
        chunks = client.chat.completions.create(model="capitals", messages=ASK, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
        with client.responses.stream(model="capitals", input=QUESTION) as events:
            assert events.get_final_response().output_text == text
        with door.anthropic().messages.stream(model="smol", max_tokens=2, messages=ASK) as events:
            cut = events.get_final_message()
        assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 2)
        with pytest.raises(openai.BadRequestError, match="context"):
            client.responses.create(model="capitals", input="word " * 3000)


def test_a_match_by_meaning_never_crosses_keys(gateway, server, monkeypatch, until):
    monkeypatch.setenv("EVALSHIP_API_KEYS", "key-of-alice,key-of-bob")
    door = gateway(shop="model: openai:m\ncache: {semantic: true}")
    alice, bob = ({"x-api-key": f"key-of-{name}"} for name in ("alice", "bob"))
    server.reply = "Alice's orders"
    door.ask("How do I see my orders?", "shop", alice)
    server.reply = error(400)  # So that a miss, while the first is being indexed, stores nothing.
    until(lambda: door.ask("How can I see my orders?", "shop", alice)["cache"] == "semantic")
    server.reply = "Bob's orders"
    assert door.ask("How can I see my orders?", "shop", bob).text == "Bob's orders"
