"""`Client.stream`: when text may go out, and what happens after it has."""

import asyncio

import pytest

from evalship import AsyncClient, Client, RequestFailed
from scripted import CUT, end, error, event, stream

LADDER = ["openai:small", "openai:large"]


def until_failure(pieces):
    seen = []
    with pytest.raises(RequestFailed) as failure:
        seen.extend(pieces)
    return "".join(seen), failure.value.outcome


def test_with_no_guards_the_first_word_does_not_wait_for_the_last(server):
    server.reply = stream("One", 600, " two", end())
    pieces = Client("openai:m").stream("hi")
    assert next(pieces) == "One"
    assert pieces.reply.first_word > 0
    pieces.close()


def test_an_async_stream_ends_with_its_whole_reply(server):
    server.reply = "One two three"

    async def read():
        pieces = AsyncClient("openai:gpt-6-luna").stream("hi")
        return [piece async for piece in pieces], pieces.reply

    pieces, reply = asyncio.run(read())
    assert (pieces, reply.text) == (["One", " two", " three"], "One two three")
    assert reply.cost_usd > 0


def test_a_streamed_reply_is_cached_for_streams_and_for_ask(server):
    server.reply = "One two"
    client = Client("openai:m")
    assert ["".join(client.stream("hi")) for _ in range(2)] == ["One two"] * 2
    assert (client.ask("hi").cached, len(server.calls)) == (True, 1)


def test_a_forbidden_phrase_never_gets_out_even_in_pieces(server):
    server.reply = stream("This product, as you will see, is guar", "ant", "eed to work", end())
    text, outcome = until_failure(Client(LADDER, checks=[{"forbid": ["guaranteed"]}]).stream("hi"))
    assert text.startswith("This product")
    assert ("guar" not in text, outcome, len(server.calls)) == (True, "invalid_output", 1)


def test_with_only_forbid_a_clean_reply_arrives_whole(server):
    server.reply = "It should work for most people most of the time"
    pieces = list(Client("openai:m", checks=[{"forbid": ["guaranteed"]}]).stream("hi"))
    assert len(pieces) > 2
    assert "".join(pieces) == server.reply


def test_other_guards_hold_the_stream_until_a_reply_has_passed(server):
    server.script("not json", '{"a": 1}')
    assert list(Client(LADDER, checks=["json"]).stream("hi")) == ['{"a": 1}']


def test_a_failure_before_the_first_word_is_retried_unseen(server):
    early = stream(event({"role": "assistant"}), 0.02, CUT)
    server.script(error(503), early, "Hello there")
    assert "".join(Client([*LADDER, "openai:third"], retries=0).stream("hi")) == "Hello there"


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        ((0.05, CUT), "provider_error"),
        ((), "provider_error"),
        ((b'data: {"error": {"message": "oops"}}\n\n',), "provider_error"),
        ((end("length"),), "truncated"),
    ],
)
def test_nothing_is_retried_or_cached_after_its_first_word(server, ending, outcome):
    server.script(stream("a", "b", "c", *ending))
    client = Client(LADDER)
    assert (until_failure(client.stream("hi")), len(server.calls)) == (("abc", outcome), 1)
    assert not client.ask("hi").cached


def test_text_keeps_a_stream_alive_but_keep_alives_do_not(server):
    client = Client("openai:m", timeout=1, retries=0, cache="off")
    server.script(stream(*["a", 0.1] * 15, end()), stream("a", *[b": ping\n\n", 0.1] * 600))
    assert "".join(client.stream("hi")) == "a" * 15
    assert until_failure(client.stream("hi")) == ("a", "timeout")
