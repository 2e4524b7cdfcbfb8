"""The Python names that the docs show. A program that uses them must keep working."""

import inspect

import pytest

import evalship

KEYWORDS = ["context", "files", "vars"]


def test_the_package_exports_just_these_names():
    assert evalship.__all__ == [
        "AsyncClient",
        "CannotMeasure",
        "CaseResult",
        "Client",
        "EvalshipError",
        "Output",
        "Reply",
        "RequestFailed",
        "SuiteResult",
        "UsageError",
        "evaluate",
        "gate",
        "run",
        "step",
    ]
    assert all(getattr(evalship, name).__name__ == name for name in evalship.__all__)


@pytest.mark.parametrize(
    ("name", "positional", "keywords"),
    [
        ("evaluate", ["function", "cases", "checks"], ["name", "repeat"]),
        (
            "run",
            ["suite"],
            ["model", "only", "limit", "repeat", "concurrency", "cache", "max_cost"],
        ),
        ("gate", ["suite"], ["model", "concurrency", "cache", "max_cost"]),
        ("Output", ["value", "context", "tool_calls"], []),
        ("Client", ["model"], ["name"]),
        ("Client.from_suite", ["path"], []),
        ("Client.ask", ["self", "input"], KEYWORDS),
        ("Client.stream", ["self", "input"], KEYWORDS),
        ("Client.flag", ["self", "request_id", "note"], []),
        ("AsyncClient", ["model"], ["name"]),
        ("AsyncClient.from_suite", ["path"], []),
        ("AsyncClient.ask", ["self", "input"], KEYWORDS),
        ("AsyncClient.stream", ["self", "input"], KEYWORDS),
        ("AsyncClient.flag", ["self", "request_id", "note"], []),
    ],
)
def test_parameters_keep_their_names_and_places(name, positional, keywords):
    function = evalship
    for part in name.split("."):
        function = getattr(function, part)
    parameters = list(inspect.signature(function).parameters)
    assert parameters[: len(positional)] == positional
    assert set(keywords) <= set(parameters)


def test_every_error_is_an_evalship_error():
    for error in evalship.UsageError, evalship.CannotMeasure, evalship.RequestFailed:
        assert issubclass(error, evalship.EvalshipError)


def test_a_reply_has_its_documented_fields(server):
    server.reply = '{"a": 1}'
    client = evalship.Client({"id": "openai:m", "price": {"input": 1, "output": 2}})
    reply = client.ask("Hi")
    assert (reply.text, reply.json, reply.tool_calls) == ('{"a": 1}', {"a": 1}, [])
    assert reply.message == {"role": "assistant", "content": '{"a": 1}'}
    assert (reply.model, reply.route, reply.cached) == ("openai:m", "default", False)
    assert (reply.cost_usd, reply.first_word) == (pytest.approx(14e-6), None)
    assert reply.latency > 0 and len(reply.request_id) == 24
    [attempt] = reply.attempts
    assert (attempt.model, attempt.outcome, attempt.reason) == ("openai:m", "ok", "")
    assert (attempt.temperature, attempt.cost_usd) == (0, reply.cost_usd)
    assert (attempt.usage.input_tokens, attempt.usage.output_tokens) == (10, 2)

    stream = client.stream("Hello")
    assert "".join(stream) == stream.reply.text == '{"a": 1}'
    assert stream.reply.first_word > 0


def test_a_failure_has_its_documented_fields(server):
    with pytest.raises(evalship.RequestFailed) as raised:
        evalship.Client("openai:m", checks=["json"]).ask("Hi")
    failure = raised.value
    assert failure.outcome == "invalid_output" and failure.reason.startswith("json: ")
    assert [attempt.outcome for attempt in failure.attempts] == ["invalid_output"]
    assert len(failure.request_id) == 24


def test_a_result_has_its_documented_fields():
    seen = []

    def check(output, context):
        seen.extend((chunk.id, chunk.text) for chunk in context)
        return True

    def app(text):
        return evalship.Output(text, context=[{"id": "n", "text": "note"}], tool_calls=["f"])

    cases = [{"id": "a", "input": "a", "expect": "a"}, {"id": "b", "input": "b", "expect": "c"}]
    result = evalship.evaluate(app, cases, ["equals", check])
    assert isinstance(result, evalship.SuiteResult)
    assert (result.name, result.total, result.passed, result.score) == ("app", 2, 1, 0.5)
    assert (result.complete, result.gate, result.calls, result.cached) == (True, None, 0, 0)
    assert result.failure_shares == {"wrong_answer": 1}
    assert result.interval == pytest.approx((0.0945, 0.9055), abs=1e-4)
    [case] = result.failures
    assert isinstance(case, evalship.CaseResult) and case == result.cases[1]
    assert (case.id, case.input, case.expect, case.output) == ("b", "b", "c", "b")
    assert (case.passed, case.outcome, case.repeat) == (False, "wrong_answer", 0)
    assert case.reason == 'equals: expected "c", got "b"'
    assert (case.checks[0].name, case.checks[0].passed) == ("equals", False)
    assert case.tool_calls[0]["function"]["name"] == "f"
    assert seen == [("n", "note")] * 2


def test_redact_is_where_the_docs_say():
    from evalship.tracing import redact

    assert redact("Write to pat@example.org") == "Write to [email]"
