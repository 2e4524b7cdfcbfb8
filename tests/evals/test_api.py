"""The Python front door, and what importing it does."""

import asyncio
import subprocess
import sys
from array import array
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum

import pytest

import evalship

GOLDEN = [{"input": "love it", "expect": "positive"}, {"input": "not good", "expect": "negative"}]


def classify(text):
    return "positive" if "love" in text or "good" in text else "negative"


async def classify_later(text):
    await asyncio.sleep(0)
    return classify(text)


@pytest.mark.parametrize("function", [classify, classify_later, lambda text: classify(text)])
def test_evaluate_takes_any_function_and_a_list_of_dicts(function):
    result = evalship.evaluate(function, GOLDEN)
    assert (result.score, [case.input for case in result.failures]) == (0.5, ["not good"])


def test_evaluate_takes_checks_that_are_functions_and_cases_from_a_generator():
    result = evalship.evaluate(classify, iter(GOLDEN), [lambda output: output.islower()])
    assert result.score == 1


def test_cases_can_be_indexed_in_the_order_of_the_file():
    cases = evalship.evaluate(classify, GOLDEN).cases
    assert [case.input for case in reversed(cases)] == ["not good", "love it"]
    assert cases[-1:] == [cases[1]]


def test_inputs_and_outputs_may_be_any_object():
    @dataclass
    class Order:
        total: int

    order = Order(3)
    result = evalship.evaluate(
        lambda o: Order(o.total * 2), [{"input": order, "expect": {"total": 6}}]
    )
    assert result.score == 1
    assert result.cases[0].input is order


def test_a_function_cannot_change_the_cases():
    def chat(messages):
        messages.append({"role": "assistant", "content": "hi"})
        return len(messages)

    cases = [{"input": [{"role": "user", "content": "hi"}], "expect": 2}]
    assert evalship.evaluate(chat, cases, repeat=3).score == 1


def test_evaluate_works_inside_a_running_loop_and_after_it_has_closed():
    async def notebook():
        return evalship.evaluate(classify_later, GOLDEN).score

    assert [asyncio.run(notebook()), asyncio.run(notebook())] == [0.5, 0.5]


def test_no_cases_is_an_error():
    with pytest.raises(evalship.UsageError, match="no cases"):
        evalship.evaluate(classify, [])


def test_run_and_gate_take_a_suite_file(write, server, cli):
    path = write("a.eval.yaml", "model: openai:m\ncases: [{id: a, input: hi, expect: ok}]")
    assert evalship.run(path).score == 1
    cli("baseline", path)
    assert evalship.gate(path).gate.verdict == "pass"
    server.reply = "no"
    assert evalship.gate(path).gate.broke == ["a"]


def test_every_exported_name_exists():
    assert all(getattr(evalship, name) for name in evalship.__all__)


def test_importing_and_help_load_nothing_heavy_and_leave_no_trace(project):
    code = """if True:
        import sys, evalship
        from evalship.cli.main import COMMANDS, parser_for
        for command in COMMANDS: parser_for(command)
        print(*{"asyncio", "msgspec", "aiohttp", "yaml", "logging"} & set(sys.modules), end="")
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr, list(project.iterdir())) == ("", "", [])


@pytest.mark.parametrize(
    ("value", "expect"),
    [
        (Enum("Mood", {"GOOD": "positive"}).GOOD, "positive"),
        (Decimal("1.5"), 1.5),
        (date(2026, 1, 2), "2026-01-02"),
        (b"bytes", "bytes"),
        ({"scores": array("i", [1, 2])}, {"scores": [1, 2]}),
        (True, True),
    ],
)
def test_a_return_value_is_graded_as_people_read_it(value, expect):
    assert evalship.evaluate(lambda _: value, [{"input": "a", "expect": expect}]).score == 1


def test_an_iterator_or_an_apps_own_error_code_is_a_crash():
    class AppError(Exception):
        code = 500

    def app(text):
        if text == "raise":
            raise AppError
        return map(str, ["secret"])

    result = evalship.evaluate(
        app, [{"input": "raise"}, {"input": "map"}], [{"forbid": ["secret"]}]
    )
    assert result.outcomes == {"crashed": 2}


@pytest.mark.parametrize("keys", [{"repeat": 0}, {"repeat": "2"}, {"concurrency": -1}])
def test_a_count_that_would_run_nothing_is_refused(keys):
    with pytest.raises(evalship.UsageError, match="whole number"):
        evalship.evaluate(classify, GOLDEN, **keys)
