import pytest

from evalship.core.runtime import flush_all
from evalship.core.store import bytes_used
from evalship.tracing.store import open_store

SUITE = {"model": "openai:small", "prompt": {"system": "Be kind.", "user": "Question: {{ input }}"}}


@pytest.mark.parametrize(
    ("model", "path"), [("shop", "/v1/chat/completions"), ("openai:small", "/v1/messages")]
)
def test_a_chat_through_the_gateway_stores_each_message_once(server, gateway, cli, model, path):
    door, history = gateway(shop=SUITE, allow=["openai:*"]), []
    with open_store() as db:
        empty = bytes_used(db)
    for turn in range(60):
        history.append({"role": "user", "content": f"Asks {turn}".ljust(1000, ".")})
        server.reply = f"Hears {turn}".ljust(1000, ".")
        assert door.post(path, {"model": model, "messages": history, "max_tokens": 9}).status == 200
        history.append({"role": "assistant", "content": server.reply})
    flush_all()

    found = cli("traces", "--limit", 60, "--json", "-").json["traces"]
    found.sort(key=lambda it: len(it["messages"]))
    assert [it["messages"] for it in found] == [it.body["messages"] for it in server.calls]
    with open_store() as db:
        assert bytes_used(db) - empty < 290_000
