"""`Client.ask`: the gated suite in production, with routes, ladders and guards."""

import asyncio
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

from evalship import AsyncClient, Client, RequestFailed, UsageError
from scripted import Response, chat, error

LADDER = ["openai:small", "openai:large"]
LABELS = [{"one_of": ["positive", "negative"]}]
NOW = {"retry-after-ms": "1"}


def models(server):
    return [call.body["model"] for call in server.calls]


def test_production_sends_what_the_eval_sent(write, server, cli):
    suite = """
        model: openai:m
        prompt: [system: "For {{ plan }}", user: "{{ context }} {{ input }}"]
        params: {max_tokens: 5}
        cases: [{input: broken, plan: pro, context: [One], expect: negative}]
        checks: [one_of: [positive, negative], equals]
        cache: off
    """
    server.reply = "Negative."
    cli("run", path := write("a.eval.yaml", suite))
    reply = Client.from_suite(path).ask("broken", context=["One"], plan="pro")
    assert server.calls[0].body == server.calls[1].body
    assert (reply.text, reply.model, reply.outcome) == ("negative", "openai:m", "ok")


def test_a_client_needs_neither_the_cases_nor_the_target(write, server):
    path = write("a.eval.yaml", "model: openai:m\ncases: gone.csv\ntarget: {python: 'gone.py:f'}")
    server.reply = '```json\n{"a": 1}\n```'
    assert Client.from_suite(path).ask("hi").json == {"a": 1}


@pytest.mark.parametrize(
    ("first", "outcome"),
    [
        ("dunno", "invalid_output"),
        (chat("positive", "length"), "truncated"),
        (error(404), "bad_request"),
    ],
)
def test_a_ladder_moves_on_and_says_why(server, first, outcome):
    server.script(first, "positive")
    reply = Client(LADDER, checks=LABELS).ask("hi")
    assert (reply.model, models(server)) == ("openai:large", ["small", "large"])
    assert [attempt.outcome for attempt in reply.attempts] == [outcome, "ok"]
    assert reply.attempts[0].reason


def test_retries_are_one_budget_over_the_whole_ladder(server):
    server.reply = error(500, headers=NOW)
    with pytest.raises(RequestFailed) as failure:
        Client(LADDER).ask("hi")
    assert failure.value.outcome == "provider_error"
    assert models(server) == ["small", "small", "small", "large"]


def test_a_reply_that_fails_every_guard_never_reaches_the_caller(server):
    server.reply = "dunno"
    with pytest.raises(RequestFailed) as failure:
        Client(LADDER, checks=LABELS).ask("hi")
    assert (failure.value.outcome, len(failure.value.attempts)) == ("invalid_output", 2)


def test_a_guard_that_is_not_enforced_only_grades(server):
    reply = Client(LADDER, checks=[{"max_chars": 1, "enforce": False}]).ask("hi")
    assert (reply.text, reply.verdicts[0].passed, models(server)) == ("ok", False, ["small"])


def test_the_right_answer_never_steers_a_ladder(write, server, cli):
    keys = {"model": LADDER, "cases": [{"input": "a", "expect": "other"}]}
    assert cli("run", write("a.eval.yaml", keys)).code == 1
    assert models(server) == ["small"]


def test_a_repeat_of_an_escalated_request_calls_no_model(server):
    server.script("dunno", "positive")
    client = Client(LADDER, checks=LABELS)
    client.ask("hi")
    reply = client.ask("hi")
    assert (reply.cached, reply.model, len(server.calls)) == (True, "openai:large", 2)


def test_tools_and_their_calls_count_toward_a_routes_size(server):
    routes = [{"name": "long", "when": {"tokens_over": 1000}, "use": "openai:large"}]
    for size, route in ((3000, "default"), (5000, "long")):
        tool = {"type": "function", "function": {"name": "f", "description": "x" * size}}
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "x" * size}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "user", "content": "Go on"}]
        assert Client("openai:small", routes=routes).ask(turns).route == route
        offering = Client("openai:small", routes=routes, params={"tools": [tool]})
        assert offering.ask("hi").route == route


def test_a_stand_in_for_a_model_that_was_down_is_not_cached(server):
    server.script(error(503), "stand-in", "back")
    client = Client(LADDER, retries=0)
    assert [client.ask("hi").text, client.ask("hi").text] == ["stand-in", "back"]


@pytest.mark.parametrize(
    ("when", "taken", "other"),
    [
        ({"tokens_over": 10}, {"input": "word " * 20}, {"input": "word"}),
        ({"tokens_under": 10}, {"input": "word"}, {"input": "word " * 20}),
        ({"matches": "(?i)refund"}, {"input": "A REFUND"}, {"input": "hello"}),
        ({"has": "context"}, {"input": "a", "context": ["c"]}, {"input": "a"}),
        ({"vars": {"tier": [2, 3]}}, {"input": "a", "tier": "3"}, {"input": "a", "tier": 1}),
        ({"matches": "a", "vars": {"x": 1}}, {"input": "a", "x": 1}, {"input": "a"}),
    ],
)
def test_a_route_is_taken_when_all_its_conditions_hold(server, when, taken, other):
    routes = [{"name": "hard", "when": when, "use": "openai:large"}]
    client = Client("openai:small", routes=routes, prompt="Refund? {{ input }}")
    replies = [client.ask(**taken), client.ask(**other)]
    assert [(r.route, r.model) for r in replies] == [("hard", LADDER[1]), ("default", LADDER[0])]


@pytest.mark.parametrize("reply", [Response([60]), Response([b" ", 0.05] * 600)])
def test_a_silent_or_dripping_provider_times_out(server, reply):
    server.reply = reply
    with pytest.raises(RequestFailed, match="timeout") as failure:
        Client("openai:gpt-6-luna", timeout=0.2, retries=0).ask("hi")
    assert failure.value.attempts[0].cost_usd is None


def test_a_missing_key_or_variable_is_named():
    with pytest.raises(RequestFailed, match=r"auth.*ANTHROPIC_API_KEY"):
        Client("anthropic:claude-haiku-5-5").ask("hi")
    with pytest.raises(UsageError, match='unknown variable "context"'):
        Client("anthropic:claude-haiku-5-5", prompt="{{ context }}").ask("hi")
    with pytest.raises(UsageError, match='Did you mean "timeout"'):
        Client("anthropic:claude-haiku-5-5", timout=1)


def test_clients_work_in_and_after_loops_and_from_threads(server):
    server.reply = lambda call: call.text
    client, waiting = Client("openai:m", cache="off"), AsyncClient("openai:m", cache="off")

    async def both():
        return client.ask("a").text + (await waiting.ask("b")).text

    assert [asyncio.run(both()), asyncio.run(both())] == ["ab", "ab"]
    with ThreadPoolExecutor(8) as pool:
        texts = [str(n) for n in range(40)]
        assert [reply.text for reply in pool.map(client.ask, texts)] == texts


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_client_works_on_both_sides_of_a_fork(server, cli):
    server.reply = lambda call: call.text
    client, fork = Client("openai:m"), multiprocessing.get_context("fork")
    client.ask("before")
    texts = fork.SimpleQueue()
    child = fork.Process(target=lambda: texts.put(client.ask("child").text))
    child.start()
    child.join(60)
    assert (child.exitcode, texts.get(), client.ask("after").text) == (0, "child", "after")
    assert client.ask("child").cached


def test_text_that_failed_a_guard_is_in_neither_the_error_nor_the_streams_reply(server):
    server.reply = "the password is swordfish"
    stream = Client("openai:m", checks=[{"forbid": ["password"]}]).stream("hi")
    with pytest.raises(RequestFailed) as failure:
        list(stream)
    assert "swordfish" not in repr([failure.value, failure.value.attempts, stream.reply.message])


def test_a_keyword_that_nothing_reads_is_refused(server):
    with pytest.raises(UsageError, match="params="):
        Client("openai:m").ask("hi", temperature=1)
    with pytest.raises(UsageError, match='belongs under "params"'):
        Client("openai:m", temperature=1)


@pytest.mark.parametrize(
    ("prompt", "input", "last"),
    [
        ("Be helpful.", "REAL", "REAL"),
        ([{"user": "An example"}, {"assistant": "Its answer"}], "REAL", "REAL"),
        ("Q: {{ question }}", "REAL", "Q: REAL"),
        ("In {{ lang }}: {{ input }}", {"input": "REAL", "lang": "de"}, "In de: REAL"),
    ],
)
def test_the_input_always_reaches_the_model(server, prompt, input, last):
    Client("openai:m", prompt=prompt).ask(input)
    assert server.calls[0].text == last


def test_a_conversation_may_hold_an_sdks_message(server):
    from openai.types.chat import ChatCompletionMessage

    said = ChatCompletionMessage(role="assistant", content="b")
    Client("openai:m").ask(
        ({"role": "user", "content": "a"}, said, {"role": "user", "content": "c"})
    )
    assert server.calls[0].body["messages"][1] == {"role": "assistant", "content": "b"}


def test_a_route_matches_the_users_variables_and_not_the_prompt(server):
    routes = [{"name": "refund", "when": {"matches": "refund"}, "use": "openai:large"}]
    client = Client("openai:small", prompt="Is it a refund? {{ text }}", routes=routes)
    assert [client.ask(text=text).route for text in ("hi", "a refund")] == ["default", "refund"]
