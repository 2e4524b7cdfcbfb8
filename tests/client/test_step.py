"""`evalship.step` in an eval, and what it leaves of the app's own call."""

import asyncio
import inspect
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest

import evalship


def steps_of(target, input="hi"):
    [case] = evalship.evaluate(target, [{"input": input, "expect": "ok"}]).cases
    return case.steps[1:]


def test_a_case_has_its_steps_and_their_calls(server):
    client = evalship.Client("openai:small")

    @evalship.step(kind="tool")
    def refund(order, *, amounts):
        amounts.append(2)
        raise ValueError("no such order")

    @evalship.step
    async def agent(question):
        with pytest.raises(ValueError):
            refund("A-2", amounts=[1])
        async with evalship.step("answer") as block:
            block.output = client.ask(question)
        return "ok"

    root, tool, block, model = steps_of(agent)
    assert (root.name, root.input, root.output, root.outcome) == ("agent", "hi", "ok", "ok")
    assert (tool.kind, tool.input, tool.outcome) == (
        "tool",
        {"order": "A-2", "amounts": [1]},
        "crashed",
    )
    assert "ValueError: no such order" in tool.reason and block.output == "ok"
    assert [tool.parent, block.parent, model.parent] == [root.id, root.id, block.id]


def test_a_generator_is_a_step_only_while_it_runs(server):
    @evalship.step
    def words():
        with evalship.step("inner"):
            yield "o"
            evalship.Client("openai:small").ask("hi")
        yield "k"

    def target(question):
        text = ""
        for word in words():
            with evalship.step("consumer"):
                text += word
        return text

    outer, inner, consumer, model, _ = steps_of(target)
    assert (outer.output, outer.outcome) == ("ok", "ok")
    assert [inner.parent, consumer.parent, model.parent] == [outer.id, outer.parent, inner.id]


def test_generators_keep_their_protocol():
    closed = []

    @evalship.step
    def echo():
        try:
            heard = yield 1
            try:
                yield heard
            except KeyError:
                return "caught"
        finally:
            closed.append("sync")

    @evalship.step
    async def async_echo():
        try:
            yield (yield 1)
        finally:
            closed.append("async")

    async def drive():
        made = async_echo()
        assert [await made.asend(None), await made.asend("x")] == [1, "x"]
        await made.aclose()

    made = echo()
    assert [next(made), made.send("x")] == [1, "x"]
    with pytest.raises(StopIteration, match="caught"):
        made.throw(KeyError())
    next(unfinished := echo())
    unfinished.close()
    asyncio.run(drive())
    assert closed == ["sync", "sync", "async"]
    assert inspect.isgeneratorfunction(echo) and inspect.isasyncgenfunction(async_echo)
    with contextmanager(evalship.step(lambda: (yield 7)))() as seven:
        assert seven == 7


def test_no_value_fails_or_changes_the_call():
    class Hostile:
        def __str__(self):
            raise RuntimeError

    @dataclass
    class Login:
        name: str
        word: str = field(repr=False)

    class Shop:
        @evalship.step(kind="tool")
        def echo(self, *values):
            return values

    loop = []
    loop += [loop, loop]
    numbers = iter([1, 2])
    values = (Hostile(), "\ud800", Login("pat", "x"), b"\xff", {(1, 2): 3}, numbers, loop)

    def target(question):
        return "ok" if Shop().echo(*values) == values else "changed"

    [tool] = steps_of(target)
    kept = ["<Hostile>", "?", {"name": "pat"}, "<bytes>", {"(1, 2)": 3}, "<list_iterator>"]
    assert tool.input["args"][:6] == tool.output[:6] == kept
    assert list(numbers) == [1, 2]


@pytest.mark.parametrize(
    "found",
    [
        [{"id": "faq", "text": "Refunds take five days."}],
        {"faq": "Refunds take five days."},
        [({"id": "faq", "page_content": "Refunds take five days."}, 0.9)],
        {"hits": [{"id": "faq", "text": "Refunds take five days.", "score": 1}], "took": 3},
    ],
)
def test_a_retrieval_gives_chunks(found):
    search = evalship.step("search", kind="retrieval")(lambda query: found)
    [one] = steps_of(lambda question: search(question) and "ok")
    assert list(one.output) == [{"id": "faq", "text": "Refunds take five days."}]


def test_an_unknown_kind_is_refused():
    with pytest.raises(evalship.UsageError, match="retrieval"):
        evalship.step(kind="retriever")


def test_each_model_step_keeps_the_history_as_it_was_when_it_was_sent():
    def agent(question):
        messages, seen = [{"role": "user", "content": question}], []
        for edit in ("hi", "hi", "edited"):
            messages[0]["content"] = edit
            with evalship.step(kind="model") as step:
                step.input = messages
            seen.append(step)
            messages.append({"role": "user", "content": "more"})
        sent.extend([it["content"] for it in step.input] for step in seen)

    sent = []
    steps_of(evalship.step(agent))
    assert sent == [["hi"], ["hi", "more"], ["edited", "more", "more"]]


@pytest.mark.parametrize("mark", [evalship.step, lambda agent: agent])
def test_a_history_that_each_model_step_is_sent_is_held_once(mark):
    def agent(question):
        messages = []
        for number in range(300):
            messages.append({"role": "user", "content": str(number)})
            with evalship.step(kind="model") as step:
                step.input = messages
            seen.append(step)

    seen = []
    steps_of(mark(agent))
    assert len({id(message) for step in seen for message in step.input}) == 300


def test_a_run_of_too_many_steps_is_unanswered_and_never_passes_unseen():
    def agent(question):
        for name in ["search"] * 20_000 + ["delete"]:
            with evalship.step(name, kind="tool"):
                pass
        return "ok"

    [case] = evalship.evaluate(agent, [{"input": "hi"}], [{"never_calls": ["delete"]}]).cases
    assert (case.outcome, len(case.steps)) == ("no_steps", 20_001)
    assert "20,000 steps or more" in case.reason
