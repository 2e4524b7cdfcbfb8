import asyncio
import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalship
from evalship.cache import request_key
from evalship.core.request import Native, Request
from evalship.core.runtime import flush_all
from evalship.core.scope import Scope
from evalship.evals.judges.sampling import wait_for_judges
from scripted import CUT, Server, as_json, chat, error, stream

TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}


def picture(data):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    return [{"role": "user", "content": [{"type": "text", "text": "what is it?"}, image]}]


def test_a_repeated_request_is_answered_from_the_cache(server, either_store):
    first, second = (evalship.Client("openai:m").ask("hello") for _ in range(2))
    assert (first.cached, second.cached, second.text, len(server.calls)) == (False, True, "ok", 1)


@pytest.mark.parametrize(
    "change",
    [
        {"model": "openai:other"},
        {"model": {"id": "openai:m", "headers": {"x-tenant": "b"}}},
        {"model": {"id": "openai:m", "params": {"seed": 1}}},
        {"params": {"seed": 1}},
        {"params": {"tools": [TOOL]}},
        {"params": {"never_heard_of": True}},
        {"params": {"logit_bias": {50256: -100}}},
    ],
)
def test_any_difference_in_the_request_is_a_miss(server, change):
    evalship.Client("openai:m").ask("hello")
    changed = evalship.Client(**{"model": "openai:m", **change})
    assert [changed.ask("hello").cached for _ in range(2)] == [False, True]


def test_another_endpoint_key_or_image_is_a_miss(server, monkeypatch):
    assert not evalship.Client("openai:m").ask(picture("AAAA")).cached
    assert not evalship.Client("openai:m").ask(picture("BBBB")).cached
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-another-account")
    assert not evalship.Client("openai:m").ask(picture("AAAA")).cached
    other = Server()
    monkeypatch.setenv("OPENAI_BASE_URL", other.url)
    assert not evalship.Client("openai:m").ask(picture("AAAA")).cached
    other.close()


def test_the_order_of_json_keys_changes_nothing(server):
    evalship.Client("openai:m", params={"seed": 1, "extra": {"a": 1, "b": 2}}).ask("hello")
    client = evalship.Client("openai:m", params={"extra": {"b": 2, "a": 1}, "seed": 1})
    assert client.ask("hello").cached


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(JSON, JSON)
def test_keys_are_equal_exactly_when_requests_are(one, other):
    keys = [request_key(b"model", Request({"x": value})) for value in (one, other)]
    texts = [json.dumps(value, sort_keys=True) for value in (one, other)]
    assert (keys[0] == keys[1]) == (texts[0] == texts[1])


def test_callers_repeats_and_native_bodies_have_keys_of_their_own():
    differences = [
        {},
        {"scope": Scope(caller="a")},
        {"scope": Scope(repeat=1)},
        {"native": Native("messages", {"top_k": 1})},
        {"native": Native("messages", {"top_k": 2})},
        {"native": Native("messages", {"top_k": 2}, {"anthropic-beta": "x"})},
        {"scope": Scope(caller="half a pair \ud83d")},
    ]
    keys = {request_key(b"model", Request({}, **fields)) for fields in differences}
    assert len(keys) == len(differences)


@pytest.mark.parametrize(
    "broken",
    [
        as_json({"error": {"message": "overloaded"}}),
        as_json({"choices": []}),
        chat("Refunds ta", "length"),
        chat("forbidden"),
    ],
)
def test_only_a_whole_reply_that_passed_is_kept(server, broken):
    client = evalship.Client("openai:m", retries=0, checks=[{"forbid": ["forbidden"]}])
    server.script(broken)
    with pytest.raises(evalship.RequestFailed):
        client.ask("hello")
    reply = client.ask("hello")
    assert (reply.text, reply.cached) == ("ok", False)


def test_half_a_stream_is_not_kept(server):
    client = evalship.Client("openai:m", retries=0)
    server.script(stream("Refunds ", "ta", 0.05, CUT))
    with pytest.raises(evalship.RequestFailed):
        list(client.stream("hello"))
    assert client.ask("hello").text == "ok"


def test_each_repeat_has_an_entry_of_its_own(server, cli, write, either_store):
    write("a.eval.yaml", {"model": "openai:m", "cases": [{"input": "hi", "expect": "1"}]})
    server.reply = lambda call: str(len(server.calls))
    first, again = (cli("run", "a.eval.yaml", "--repeat", 4, "--json", "-").suite for _ in range(2))
    outputs = [case["output"] for case in first["cases"]]
    assert (sorted(outputs), len(server.calls)) == (["1", "2", "3", "4"], 4)
    assert [case["output"] for case in again["cases"]] == outputs


def test_a_reply_expires_by_the_shorter_of_the_writers_and_the_readers_ttl(server, either_store):
    brief, lasting = (evalship.Client("openai:m", cache={"ttl": ttl}) for ttl in (0.05, 1000))
    brief.ask("one"), lasting.ask("two")
    time.sleep(0.06)
    assert lasting.ask("two").cached
    assert not lasting.ask("one").cached
    assert not brief.ask("two").cached


def test_changing_a_reply_does_not_change_what_others_get(server, either_store):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    server.reply = chat(None, "tool_calls", tool_calls=[call], delay=0.05)
    client = evalship.AsyncClient("openai:m")

    async def spoil():
        reply = await client.ask("hello")
        return reply.tool_calls[0].pop("id")

    async def main():
        return [*await asyncio.gather(spoil(), spoil(), spoil()), await spoil(), await spoil()]

    assert asyncio.run(main()) == ["1"] * 5
    assert len(server.calls) == 1


def test_a_flagged_reply_is_gone_even_if_it_was_not_yet_written(server, cli, either_store):
    client = evalship.Client("openai:m")
    client.flag(client.ask("hello").request_id)
    assert cli("cache", "stats", "--json", "-").json["entries"] == 0
    assert not client.ask("hello").cached


def test_a_flagged_answer_is_not_cached_again_but_a_new_one_is(server, cli, python, either_store):
    client = evalship.Client("openai:m")
    for wrong in ("wrong", "worse"):
        server.reply = wrong
        client.flag(client.ask("hello").request_id)
    server.script("wrong", "worse\n", "wrong", "wrong")
    assert [client.ask("hello").cached for _ in range(2)] == [False, False]
    elsewhere = python("print([client.ask('hello').cached for _ in range(2)])")
    assert elsewhere.communicate()[0] == "[False, False]\n"
    assert cli("cache", "stats", "--json", "-").json["entries"] == 0
    assert [client.ask("another question").cached for _ in range(2)] == [False, True]
    server.reply = "right"
    assert [client.ask("hello").cached for _ in range(2)] == [False, True]


def judged_client(server, verdict):
    server.reply = lambda call: verdict if call.body["model"] == "judge" else "an answer"
    judge = {"name": "kind", "question": "Is it kind?", "model": "openai:judge", "sample": 1}
    return evalship.Client("openai:m", judges=[judge], retries=0)


@pytest.mark.parametrize(
    ("verdict", "cached"), [("Curt.\nFAIL", False), ("Kind.\nPASS", True), (error(500), True)]
)
def test_an_answer_that_a_judge_failed_is_not_served_again(server, either_store, verdict, cached):
    client, hits = judged_client(server, verdict), []
    for _ in range(3):
        hits.append(client.ask("hello").cached)
        wait_for_judges(10)
    assert hits == [False, cached, cached]


def test_a_judge_caches_nothing_of_a_request_with_no_store(server, cli, either_store):
    judged_client(server, "Kind.\nPASS").for_request({"Cache-Control": "no-store"}).ask("hello")
    wait_for_judges(10)
    flush_all()
    assert [call.headers["cache-control"] for call in server.calls] == ["no-store"] * 2
    assert cli("cache", "stats", "--json", "-").json["entries"] == 0


@pytest.mark.parametrize("blank", ["", None, " \n\u200b", "<think>Hmm.</think>"])
def test_a_blank_reply_is_not_cached(server, either_store, blank):
    server.script(chat(blank))
    client = evalship.Client("openai:m")
    client.ask("hello")
    assert client.ask("hello").text == "ok"


@pytest.mark.parametrize(
    ("model", "params", "cached"),
    [
        ("openai:m", {"tools": [TOOL, {"type": "web_search"}]}, False),
        ("openai:m", {"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]}, False),
        ("openai:m", {"tools": [{"googleSearch": {}}]}, False),
        ("openai:m", {"web_search_options": {}}, False),
        ({"id": "openai:m", "params": {"plugins": [{"id": "web"}]}}, {}, False),
        ("openai:gpt-4o-search-preview", {}, False),
        ("openai:perplexity/sonar-pro", {}, False),
        ("openai:vendor/m:online", {}, False),
        ("openai:nousresearch/hermes", {"tools": [TOOL], "enable_search": False}, True),
    ],
)
def test_a_request_that_lets_the_provider_search_is_not_cached(server, model, params, cached):
    client = evalship.Client(model, params=params)
    assert [client.ask("the news?").cached for _ in range(2)] == [False, cached]


def test_followers_outlive_a_cancelled_leader(server):
    server.reply = chat("ok", delay=0.2)
    client = evalship.AsyncClient("openai:m")

    async def main():
        leader, *followers = (asyncio.create_task(client.ask("hello")) for _ in range(4))
        while not server.calls:
            await asyncio.sleep(0.01)
        leader.cancel()
        return await asyncio.gather(*followers)

    assert [reply.text for reply in asyncio.run(main())] == ["ok"] * 3
    assert len(server.calls) <= 2


def test_equal_requests_in_flight_share_a_failure(server):
    server.reply = as_json({"error": {"message": "no such model"}}, 404, delay=0.1)
    client = evalship.AsyncClient("openai:m")

    async def main():
        return await asyncio.gather(*(client.ask("hi") for _ in range(5)), return_exceptions=True)

    assert [failure.outcome for failure in asyncio.run(main())] == ["bad_request"] * 5
    assert len(server.calls) == 1


def test_a_sync_call_does_not_wait_for_a_leader_on_the_loop_that_it_blocks(server):
    server.script(chat("first", delay=0.2))

    async def main():
        leader = asyncio.create_task(evalship.AsyncClient("openai:m").ask("hello"))
        while not server.calls:
            await asyncio.sleep(0.01)
        return evalship.Client("openai:m").ask("hello").outcome, (await leader).text

    assert asyncio.run(main()) == ("ok", "first")


def test_stats_counts_and_clear_forgets(server, cli, either_store, until):
    client = evalship.Client("openai:m")
    server.script(error(400))
    with pytest.raises(evalship.RequestFailed):
        client.ask("zero")
    client.ask("one"), client.ask("two")
    until(lambda: cli("cache", "stats").out.startswith("2 replies ("))
    assert cli("cache", "clear", "--json", "-").json["entries"] == 2
    assert cli("cache", "stats", "--json", "-").json["entries"] == 0
    assert not client.ask("one").cached


def test_flagging_a_fresh_reply_keeps_its_answer_out_of_the_cache(server):
    client = evalship.Client("openai:m")
    client.ask("Hi")
    client.flag(client.for_request({"Cache-Control": "no-store"}).ask("Hi").request_id)
    assert [client.ask("Hi").cached for _ in range(2)] == [False, False]


def test_a_flagged_tool_call_is_known_however_its_arguments_are_spaced(server):
    def calling(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        return chat(None, "tool_calls", tool_calls=[call])

    client, server.reply = evalship.Client("openai:m"), calling('{"a":1,"b":2}')
    client.flag(client.ask("Hi").request_id)
    server.reply = calling('{"b": 2, "a": 1}')
    assert [client.ask("Hi").cached for _ in range(2)] == [False, False]


def test_a_search_by_geminis_chat_api_is_not_cached(server):
    params = {"extra_body": {"google": {"tools": [{"google_search": {}}]}}}
    assert evalship.Client("openai:m", params=params).ask("Hi").cache == "off"
