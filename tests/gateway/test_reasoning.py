"""Reasoning in a reply's text, through the client, a run and the gateway."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalship
from evalship.core.reasoning import ReasoningSplitter, split_reasoning
from scripted import as_json, chat, end, stream

THINKS = "<think>Maybe Bern</think>Zurich"
OPENED = [
    THINKS,
    "\n<think>\nMaybe Bern\n</think>\n\nZurich",
    "<thinking>Maybe</thinking> <reasoning>Bern</reasoning>Zurich",
    "<Thought>Maybe Bern</Thought>Zurich",
    "[THINK]Maybe Bern[/THINK]Zurich",
    "◁think▷Maybe Bern◁/think▷Zurich",
    "<seed:think>Maybe Bern</seed:think>Zurich",
    "<|START_THINKING|>Maybe Bern<|END_THINKING|><|START_RESPONSE|>Zurich<|END_RESPONSE|>",
    "<|channel>thought\nMaybe Bern<channel|>Zurich",
    "<|channel|>analysis<|message|>Maybe Bern<|end|>"
    "<|start|>assistant<|channel|>final<|message|>Zurich<|return|>",
]
UNOPENED = [
    "Maybe Bern</think>Zurich",
    "Maybe Bern </think> Zurich",
    "It's \"Bern, or not `</think>`.\n</think>\n\nZurich",
    "analysisMaybe Bern.assistantfinalZurich",
]
MENTIONS = [
    "Models end with </think> and then answer.",
    "Remove the </think> tag.",
    "The closing tag is </think>\n",
    "Write <think>a plan</think> first.",
    "Split at `</think>`",
    "```python\nprint(1)\n</think>\n```",
    '{"said": "a \\" b</think>c"}',
    "text.split('a</think>')[1]",
    "Zurich<|end|>",
    " <b>Zurich</b>",
    "[1] says so",
    "<",
]


def by_letter(text):
    return lambda call: stream(*text, end()) if call.body.get("stream") else chat(text)


def streamed(answer):
    choices = (choice for event in answer.events for choice in event.get("choices", ()))
    return "".join(choice["delta"].get("content") or "" for choice in choices)


@pytest.mark.parametrize("text", OPENED + UNOPENED)
def test_only_the_answer_is_guarded_and_returned(server, text):
    server.reply = text
    client = evalship.Client("openai:m", checks=[{"forbid": "Bern"}])
    for cached in (False, True):
        reply = client.ask("Where?")
        assert (reply.text, reply.message["content"], reply.cached) == ("Zurich", "Zurich", cached)
        assert "Bern" in reply.reasoning


@pytest.mark.parametrize("text", MENTIONS)
def test_an_answer_that_mentions_a_tag_is_whole(server, text):
    server.reply = by_letter(text)
    pieces = evalship.Client("openai:m").stream("How?")
    assert ("".join(pieces), pieces.reply.text) == (text, text)


@pytest.mark.parametrize("text", [THINKS, "<think>Maybe Bern"])
def test_a_check_does_not_pass_on_the_reasoning(cli, write, server, text):
    server.reply = text
    suite = {"model": "openai:m", "checks": [{"contains": "Bern"}], "cases": [{"input": "Where?"}]}
    [case] = cli("run", write("a.eval.yaml", suite), "--json", "-").suite["cases"]
    assert (case["passed"], case["output"]) == (False, text.partition("</think>")[2])


def test_json_is_read_from_the_answer(server):
    server.reply = 'Is it {"city": "Bern"}? 5" away.</think>{"city": "Zurich"}'
    assert evalship.Client("openai:m", checks=["json"]).ask("Where?").json == {"city": "Zurich"}


@pytest.mark.parametrize("checks", [[], [{"forbid": "Bern"}], [{"one_of": ["Zurich"]}]])
@pytest.mark.parametrize("text", [OPENED[1], OPENED[-1]])
def test_a_stream_that_opens_with_a_tag_gives_only_the_answer(server, text, checks):
    server.reply = by_letter(text)
    assert "".join(evalship.Client("openai:m", checks=checks).stream("Where?")) == "Zurich"


def test_a_stream_does_not_wait_for_a_tag_that_may_come(server):
    server.reply = stream("Zurich", 600, end())
    pieces = evalship.Client("openai:m").stream("Where?")
    assert next(pieces) == "Zurich"
    pieces.close()


def test_streamed_reasoning_without_an_opening_tag_shows_nothing_forbidden(server):
    server.reply = by_letter("It could be one of many, maybe Bern</think>Zurich")
    shown = "".join(evalship.Client("openai:m", checks=[{"forbid": "Bern"}]).stream("Where?"))
    assert "Bern" not in shown and shown.endswith("Zurich")


@given(st.sampled_from(OPENED), st.lists(st.integers(0, 120)))
def test_a_stream_splits_the_same_wherever_it_is_cut(text, cuts):
    splitter, edges = ReasoningSplitter(), [0, *sorted(cuts), len(text)]
    parts = [splitter.feed(text[a:b]) for a, b in pairwise(edges)]
    reasoning, answer = map("".join, zip(*parts, splitter.finish(), strict=True))
    assert (reasoning.strip(), answer) == split_reasoning(text)


def with_commentary(call):
    items, events = [], []
    for phase, text in (("commentary", "Maybe Bern"), ("final_answer", "Zurich")):
        item = {"type": "message", "phase": phase}
        items.append({**item, "content": [{"type": "output_text", "text": text}]})
        events.append({"type": "response.output_item.added", "item": item})
        events.append({"type": "response.output_text.delta", "delta": text})
    body = {"status": "completed", "output": items}
    events.append({"type": "response.completed", "response": body})
    parts = (f"data: {json.dumps(event)}\n\n".encode() for event in events)
    return stream(*parts) if call.body.get("stream") else as_json(body)


def test_commentary_is_no_part_of_the_answer(server):
    server.reply = with_commentary
    client = evalship.Client({"id": "openai:m", "api": "responses"})
    assert "".join(client.stream("a")) == client.ask("b").text == "Zurich"
    reply = client.ask("a")
    assert (reply.text, reply.reasoning, reply.cached) == ("Zurich", "Maybe Bern", True)


@pytest.mark.parametrize("streams", [(False, True, False), (True, False, True)])
def test_a_reply_that_passes_through_keeps_its_reasoning(gateway, server, streams):
    server.reply, door = by_letter(THINKS), gateway()
    for streaming in streams:
        answer = door.ask(temperature=0, stream=streaming)
        assert (streamed(answer) if streaming else answer.text) == THINKS
    assert len(server.calls) == 1


@pytest.mark.parametrize("checks", ["[]", "[{forbid: Bern}]"])
@pytest.mark.parametrize("streams", [(False, True), (True, False)])
def test_a_served_suite_hands_out_only_the_answer(gateway, server, checks, streams):
    server.reply = by_letter(THINKS)
    door = gateway(city=f"model: openai:m\nchecks: {checks}")
    for streaming in streams:
        answer = door.ask(model="city", stream=streaming)
        assert (streamed(answer) if streaming else answer.text) == "Zurich"
        assert b"Bern" not in answer.raw


def test_a_check_that_names_a_reasoning_tag_reads_it(server, write):
    checks = [{"regex": "(?s)<reasoning>.+</reasoning>"}, "equals"]
    cases = [{"input": "a", "expect": "ok"}, {"input": "b", "expect": "ok"}]
    server.reply = lambda call: "<reasoning>hm</reasoning> ok" if call.text == "a" else "ok"
    suite = write("a.eval.yaml", {"model": "openai:m", "checks": checks, "cases": cases})
    assert [case.passed for case in evalship.run(suite).cases] == [True, False]
