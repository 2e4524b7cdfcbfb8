"""What people type means what they meant, or is refused: it is never quietly something else."""

import json
from importlib import import_module

import pytest

import evalship
from evalship.suite import load_suite

START = "model: openai:m\n"


def test_a_suite_keeps_the_spelling_of_whatever_is_text(write, cli, server):
    server.reply = "3.10"
    write(
        "a.eval.yaml",
        """
model: {id: "openai:m", headers: {x-version: 3.10}}
params: {top_p: 0.50}
routes:
  - {name: old, when: {vars: {python: 3.1}}, use: "openai:old"}
  - {name: new, when: {vars: {python: 3.90}}, use: "openai:new"}
vars: {python: 3.10, labels: [3.9, 3.10], rate: 0.50}
prompt: "{{ python }} {{ labels | join(' ') }} {{ rate * 4 }} {{ input }}"
checks: [{one_of: [3.9, 3.10]}, {one_of: "{{ labels }}"}, {contains: 3.10}]
cases: [{input: a, checks: [{regex: 3.10}]}]
""",
    )
    assert cli("run", "a.eval.yaml").code == 0
    [call] = server.calls
    assert call.text == "3.10 3.9 3.10 2.0 a"
    assert (call.headers["x-version"], call.body["top_p"]) == ("3.10", 0.5)
    assert cli("baseline", "a.eval.yaml").code == cli("gate", "a.eval.yaml").code == 0
    client = evalship.Client.from_suite("a.eval.yaml")
    request_id = client.ask("b").request_id
    client.flag(request_id)
    assert cli("promote", request_id, "--to", "a.eval.yaml").code == 0
    assert "vars" not in load_suite("a.eval.yaml").settings.cases[-1]


def test_a_label_reaches_production_as_it_was_typed(write, server):
    server.reply = "true"
    write("a.eval.yaml", START + "checks: [{one_of: [True, False]}]")
    assert evalship.Client.from_suite("a.eval.yaml").ask("a").text == "True"


def test_a_variable_prints_as_typed_and_still_computes(write, cli, server):
    prompt = "prompt: '{{ price }} {{ price * 2 }}{% if premium %} premium{% endif %}'\n"
    write("a.eval.yaml", START + prompt + "cases: [{price: 12.50, premium: False, expect: ok}]")
    cli("run", "a.eval.yaml")
    assert server.calls[0].text == "12.50 25.0"


def test_chunk_ids_and_turns_that_look_like_numbers_are_text(load):
    text = "- input: [{role: user, content: 42}]\n  context: [{id: 1.10, text: a}]"
    [case] = load("a.yaml", text)
    assert (case.input[0]["content"], case.context[0].id) == ("42", "1.10")


@pytest.mark.parametrize("case", ["{input: Hello, world}", "{input: a, expect: 1,5}"])
def test_a_comma_between_braces_cuts_no_text_short(refusal, case):
    assert refusal("a.yaml", f"- input: a\n- {case}").startswith("a.yaml:2: between braces a comma")


@pytest.mark.parametrize("title", ["Target:,the bot\nDate:,today\n\n", "ID,TS-14\n"])
def test_a_title_that_holds_a_field_name_is_not_the_header(load, title):
    [case] = load("a.csv", f"{title}question,expected\na,b\n")
    assert (case.input, case.expect, case.vars) == ("a", "b", {"question": "a"})


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
@pytest.mark.parametrize(
    "table",
    [
        {"input": ["a", "b"], "expect": ["x", "y"]},
        {"input": {"0": "a", "1": "b"}, "expect": {"0": "x", "1": "y"}},
        {"columns": ["input", "expect"], "index": [0], "data": [["a", "x"]]},
    ],
)
def test_a_table_saved_column_by_column_is_not_one_case(refusal, name, table):
    assert "column by column" in refusal(name, json.dumps(table))
    with pytest.raises(evalship.UsageError, match="column by column"):
        evalship.evaluate(str, table)


@pytest.mark.parametrize(
    ("expect", "output", "code"),
    [
        ("1,5", "1.5", 0),
        ("0,125", "0.125", 0),
        ("1.200,50", "1200.5", 0),
        ("1,2500", "1.25", 0),
        ("1,250", "1250", 2),
        ("1.200 €", "1.2", 2),
    ],
)
def test_beside_semicolons_a_number_with_two_readings_is_refused(write, cli, expect, output, code):
    write("a.csv", f"input;expect;output\na;{expect};{output}\n")
    write("a.eval.yaml", "target: {recorded: output}\ncases: a.csv\nchecks: [number]")
    ran = cli("run", "a.eval.yaml")
    assert (ran.code, "two ways" in ran.err) == (code, code == 2)


def test_nan_from_python_is_blank():
    blank = dict.fromkeys(["id", "tags", "context"], float("nan"))
    result = evalship.evaluate(str, [{"input": it, "expect": it, **blank} for it in "ab"])
    assert (result.score, result.tags) == (1, {})


@pytest.mark.real
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_evaluate_takes_a_data_frame(library):
    columns = {"input": ["a", "b"], "expect": ["a", "c"], "tags": ["x", None]}
    result = evalship.evaluate(str, import_module(library).DataFrame(columns))
    assert [(case.passed, case.tags) for case in result.cases] == [(True, ("x",)), (False, ())]


@pytest.mark.parametrize("depth", [600, 5000])
def test_deeply_nested_python_data_is_refused(server, depth):
    deep = []
    for _ in range(depth):
        deep = [deep, deep]
    case, client = {"input": "a", "expect": "a"}, evalship.Client("openai:m")
    for call in (
        lambda: evalship.evaluate(str, [case | {"input": deep}]),
        lambda: evalship.evaluate(str, [case | {"expect": deep}]),
        lambda: evalship.evaluate(str, [case], [{"equals": deep}]),
        lambda: evalship.Client("openai:m", vars={"a": deep}),
        lambda: client.ask([{"role": "user", "content": deep}]),
        lambda: client.ask("a", vars={"a": deep}),
    ):
        with pytest.raises(evalship.UsageError, match="nested over 100"):
            call()
    assert server.calls == []


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl", "a.yaml"])
def test_promoting_again_fills_in_a_blank_expect(write, cli, server, name):
    write(name, "")
    write("a.eval.yaml", f"{START}cases: {name}\nchecks: [max_words: 9]")
    client = evalship.Client.from_suite("a.eval.yaml")
    first, second = (client.ask("Is it\nlate?").request_id for _ in range(2))
    client.flag(second)
    assert "Added" in cli("promote", first, "--to", "a.eval.yaml").out
    assert "now filled in" in cli("promote", second, "--to", "a.eval.yaml", "--expect", "ok").out
    [case] = cli("run", "a.eval.yaml", "--json", "-").suite["cases"]
    assert (case["id"], case["expect"], case["passed"]) == (first, "ok", True)
