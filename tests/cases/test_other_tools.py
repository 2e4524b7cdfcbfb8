"""Files kept for fine-tuning or for other tools, and what is said when one cannot be run."""

import csv
import io
import json
import re

import pytest

import evalship
from evalship.suite import load_suite
from evalship.suite.append import append_cases

ASK, ANSWER = "Capital of Norway?", "Oslo"
USER, ASSISTANT = {"role": "user", "content": ASK}, {"role": "assistant", "content": ANSWER}
SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"id": "c", "type": "function", "function": {"name": "look_up", "arguments": "{}"}}


def table(*rows):
    """Records as CSV, with lists and mappings as JSON in their cells."""
    text = io.StringIO()
    cells = [[it if isinstance(it, str) else json.dumps(it) for it in r.values()] for r in rows]
    csv.writer(text, lineterminator="\n").writerows([rows[0], *cells])
    return text.getvalue()


@pytest.fixture
def run(write, cli, server):
    """Runs rows as JSONL, or a text as CSV, against a model that answers rightly."""
    server.reply = ANSWER

    def run(cases, **keys):
        name = write("c.csv" if isinstance(cases, str) else "c.jsonl", cases).name
        suite = write("a.eval.yaml", {"model": "openai:m", "cases": name, **keys})
        return cli("run", suite, "--no-cache", "--json", "-")

    return run


def sent(server):
    return server.calls[-1].body["messages"]


def only_case():
    [case] = load_suite("a.eval.yaml").cases()
    return case


@pytest.mark.parametrize("save", [list, lambda rows: table(*rows)], ids=["jsonl", "csv"])
@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"input": "messages"},
        {"input": "messages", "expect": "messages.1.content"},
        {"input": "messages", "expect": "messages.-1.content"},
        {"input": "messages", "expect": "messages.-1"},
        {"expect": "messages.1.content"},
        {"input": "messages.0.content"},
    ],
    ids=str,
)
def test_a_fine_tuning_files_answer_is_expected_and_never_sent(run, server, save, columns):
    ran = run(save([{"messages": [USER, ASSISTANT]}]), columns=columns)
    assert (ran.code, ran.suite["cases"][0]["expect"], sent(server)) == (0, ANSWER, [USER])
    assert ANSWER not in str(only_case().vars)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, USER, {**ASSISTANT, "weight": 1}]},
        {"input": [SYSTEM, USER, {"role": "assistant", "content": [{"text": ANSWER}]}]},
        {"input": [SYSTEM, USER, ASSISTANT], "ideal": "oslo"},
        {"input": [SYSTEM, USER, {**ASSISTANT, "content": "It is Oslo"}], "expect": ANSWER},
        {"messages": [SYSTEM, USER, {**ASSISTANT, "content": "Bern."}], "ground_truth": ANSWER},
        {"system": "Be brief.", "messages": [USER, ASSISTANT]},
        {"prompt": [SYSTEM, USER], "completion": [ASSISTANT]},
        {
            "conversations": [
                {"from": "system", "value": "Be brief."},
                {"from": "human", "value": ASK},
                {"from": "gpt", "value": ANSWER},
            ]
        },
        {
            "systemInstruction": {"parts": [{"text": "Be brief."}]},
            "contents": [
                {"role": "user", "parts": [{"text": ASK}]},
                {"role": "model", "parts": [{"text": ANSWER}]},
            ],
        },
    ],
    ids=lambda row: "-".join(row),
)
def test_other_shapes_of_conversation_are_read_alike(run, server, row):
    assert (run([row]).code, sent(server)) == (0, [SYSTEM, USER])


@pytest.mark.parametrize("between", [", ", "\n "])
def test_a_conversation_as_pandas_writes_it_is_read(run, server, between):
    assert (run(table({"messages": f"[{USER}{between}{ASSISTANT}]"})).code, sent(server)) == (
        0,
        [USER],
    )


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"messages": [USER, ASSISTANT]}, {}),
        ({"log": [USER, ASSISTANT]}, {"messages": "log", "expect": "log.1.content"}),
        ({"input": ASK, "expect": ANSWER, "messages": [USER, ASSISTANT]}, {}),
        ({"inputs": {"messages": [USER, ASSISTANT]}}, {}),
    ],
)
def test_no_variable_carries_the_answer(run, server, row, columns):
    assert run([row], prompt="{{ messages }}", columns=columns).code == 0
    assert json.loads(server.calls[-1].text) == [USER]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"messages": [USER, ASSISTANT]}, {}),
        ({"city": "Bergen", "days": 3, "ground_truth": ANSWER}, {}),
        ({"item": {"q": ASK, "a": ANSWER}}, {"input": "item", "expect": "item.a"}),
    ],
)
def test_an_app_that_echoes_its_input_fails(row, columns):
    [case] = evalship.evaluate(json.dumps, [row], checks=["contains"], columns=columns).cases
    assert (case.expect, case.outcome) == (ANSWER, "wrong_answer")


@pytest.mark.parametrize("save", [list, lambda rows: table(*rows)], ids=["jsonl", "csv"])
@pytest.mark.parametrize(
    ("closing", "expect"),
    [
        ('{"intent":"refund","n":2}', {"n": 2, "intent": "refund"}),
        ('```json\n{"intent": "refund", "n": 2}\n```', {"intent": "refund"}),
        ("refund", {"intent": "refund"}),
        ("It costs $1,577", 1577),
        ("About $1.2 million", 1200000),
        ("首都是北京", "北京"),
    ],
)
def test_an_answer_in_another_form_than_expect_is_not_sent(run, server, save, closing, expect):
    run(save([{"messages": [USER, {**ASSISTANT, "content": closing}], "expect": expect}]))
    assert sent(server) == [USER]


@pytest.mark.parametrize(
    ("closing", "expect"), [('{"b":1,"a":2}', {"a": 2, "b": 1}), ("$1,577", 1577)]
)
def test_nor_is_it_given_to_an_app(closing, expect):
    given = []
    row = {"input": [USER, {**ASSISTANT, "content": closing}], "expect": expect}
    evalship.evaluate(lambda input: given.append(input) or "", [row])
    assert given == [[USER]]


def test_an_earlier_turn_that_columns_names_ends_the_conversation(run, server):
    row = {"messages": [USER, ASSISTANT, {**USER, "content": "Oslo?"}, ASSISTANT]}
    assert run([row], columns={"input": "messages", "expect": "messages.1.content"}).code == 0
    assert sent(server) == [USER]


def test_an_index_that_lands_on_the_users_turn_is_refused(run, server):
    rows = [{"messages": [USER, ASSISTANT]}, {"messages": [SYSTEM, USER, ASSISTANT]}]
    ran = run(rows, columns={"input": "messages", "expect": "messages.1.content"})
    assert (ran.code, server.calls) == (2, [])
    assert re.search(r'c.jsonl:2: .* the last is "messages.-1.content"', ran.err)


def test_closing_tool_calls_are_the_calls_to_expect(run, server):
    closing = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    ran = run([{"messages": [USER, closing]}], checks=["tool_calls"])
    assert sent(server) == [USER]
    assert "did not call look_up" in ran.suite["cases"][0]["reason"]


@pytest.mark.parametrize(
    "turn", [{"content": "The capital is"}, {"content": "{"}, {"content": "Well.", "prefix": True}]
)
def test_a_prefill_is_sent(run, server, turn):
    chat = [USER, {"role": "assistant", **turn}]
    assert (run([{"input": chat, "expect": ANSWER}]).code, sent(server)) == (0, chat)


def test_a_history_and_a_transcript_to_grade_stay_whole(run, server):
    chat = [USER, ASSISTANT]
    run([{"messages": chat, "input": "Again?", "expect": ANSWER}], prompt="{{ messages }}")
    assert json.loads(server.calls[-1].text) == chat
    run([{"messages": chat}], prompt="{{ messages }}", checks=[{"max_words": 9}])
    assert json.loads(server.calls[-1].text) == chat
    assert evalship.evaluate(len, [{"input": chat, "expect": 2}]).cases[0].passed


def test_a_recorded_closing_turn_is_not_its_own_right_answer(run):
    ran = run([{"messages": [USER, ASSISTANT]}], target={"recorded": "messages.-1.content"})
    assert (ran.code, '"expect"' in ran.err) == (2, True)


@pytest.mark.parametrize("role", ["system", "customer", " User "])
def test_a_closing_turn_is_the_answer_whoever_asked(run, server, role):
    assert run([{"input": [{**USER, "role": role}, ASSISTANT]}]).code == 0
    assert [turn["content"] for turn in sent(server)] == [ASK]


@pytest.mark.parametrize(
    ("cases", "columns"),
    [
        (f"query,ground_truth\n{ASK},Oslo\n", {}),
        ([{"messages": [USER, ASSISTANT]}], {}),
        ([{"messages": [USER, ASSISTANT]}], {"input": "messages", "expect": "messages.1.content"}),
    ],
)
def test_such_files_take_new_cases(run, cases, columns):
    run(cases, columns=columns)
    append_cases(load_suite("a.eval.yaml"), [{"input": "And Peru?", "expect": "Lima"}])
    old, new = load_suite("a.eval.yaml").cases()
    assert (old.expect, new.input, new.expect) == (ANSWER, "And Peru?", "Lima")


def test_editing_a_closing_turn_keeps_the_id(load):
    rows = (json.dumps({"messages": [USER, {**ASSISTANT, "content": it}]}) for it in "ab")
    first, second = (load("a.jsonl", row)[0].id for row in rows)
    assert first == second


@pytest.mark.parametrize(
    ("cases", "line"),
    [
        (f"question,gold_reply,notes\n{ASK},Oslo,x\n", "{expect: gold_reply}"),
        (f"message,expect\n{ASK},Oslo\n", "{input: message}"),
        (f"No.,label,text\n1,Oslo,{ASK}\n", "{input: text, expect: label}"),
        (f'Frage: lang,"Antwort, kurz"\n{ASK},Oslo\n', None),
        ([{"problem": ASK, "answer": ANSWER, "level": 1}], "{input: problem, expect: answer}"),
        ([{"item": {"q": ASK, "a": ANSWER}}], "{input: item.q, expect: item.a}"),
        ([{"input": ASK, "ground_truth": ANSWER, "expected_answer": "x"}], None),
    ],
)
@pytest.mark.parametrize("prompt", [None, "{{ question }}", [{"system": "Be brief."}]], ids=str)
def test_a_refusal_prints_a_columns_line_that_works(run, write, cli, server, cases, line, prompt):
    ran = run(cases, prompt=prompt)
    assert (ran.code, server.calls, "The columns are" in ran.err) == (2, [], True)
    printed = ran.err.splitlines()[-1].strip()
    assert line is None or printed == f"columns: {line}"
    name = "c.csv" if isinstance(cases, str) else "c.jsonl"
    write("a.eval.yaml", f"model: openai:m\ncases: {name}\n{printed}\n")
    assert (cli("run", "a.eval.yaml").code, sent(server)) == (0, [USER])


@pytest.mark.parametrize(
    ("cases", "keys", "cause"),
    [
        (f"{ASK},Oslo\nAnd Peru?,Lima\n", {}, "has no header"),
        (f"{ASK},Oslo\nAnd Peru?,Lima\n", {"columns": {"input": "text"}}, "has no header"),
        (f"{ASK}\nAnd Peru?\n", {"target": {"python": "json:dumps"}}, "has no header"),
        ("hello,greeting\nbye,farewell\n", {}, "the table has no header"),
        (f"{ASK},Oslo\n", {}, "needs a header"),
        ("input expect\na b\n", {}, "Put a comma"),
        (f"input\n{ASK}\n", {}, "Add a column `expect`, or use checks"),
        ("question,ideal\nWhy?,\n", {}, '"expect" is read from "ideal"'),
        ([{"input": "a", "note": "x"}, {"input": "b", "expect": "c"}], {}, '"expect" is blank'),
        ([{"messages": [USER]}], {}, "does not end with an assistant's answer"),
        ("input,ground_truth\na,b\n", {"prompt": "{{ ground_truth }}"}, "Add a column `expect`"),
        ("input,expect\na,b\n,c\n", {}, 'c.csv:3: this case has no input: "input" is blank'),
        ("input,lang,expect\n,de,c\n", {"prompt": "{{ lang }} {{ input }}"}, 'with `input: ""`'),
        ("question,expect,notes\n ,c,todo\n", {}, '"question" is blank'),
        ("input,expect,contexts\na,b,['open\n", {"prompt": "{{ context }}"}, "starts like a list"),
        ("query,ground_truth\n,c\n", {}, '"query" is blank'),
    ],
)
def test_a_refusal_names_its_cause(run, server, cases, keys, cause):
    ran = run(cases, **keys)
    assert (ran.code, server.calls) == (2, [])
    assert cause in ran.err


@pytest.mark.parametrize("rest", ["{% if input %}({{ input }}){% endif %}", "{{ input or '' }}"])
def test_a_prompt_may_treat_the_input_as_optional(run, server, rest):
    assert run("input,topic,expect\n,Norway,Oslo\n", prompt="{{ topic }}" + rest).code == 0
    assert server.calls[-1].text == "Norway"


def test_a_blank_input_is_fine_where_nothing_sends_it(run):
    assert run("input,city,expect\n,Bergen,Oslo\n", prompt="{{ city }}").code == 0


@pytest.mark.parametrize("save", [list, lambda rows: table(*rows)], ids=["jsonl", "csv"])
@pytest.mark.parametrize(
    "names",
    [
        "user_input ground_truth retrieved_contexts",
        "question ground_truths contexts",
        "input expectedOutput retrieval_context",
        "query ground_truth context",
        "query reference_answer reference_contexts",
        "request expected_response retrieved_context",
        "inputs targets context",
        "inputs outputs context",
        "prompt completion context",
    ],
)
def test_other_tools_names_are_read(run, server, save, names):
    row = dict(zip(names.split(), [ASK, ANSWER, ["One.", "Two."]], strict=True))
    assert run(save([row]), prompt="{{ context }} {{ input }}").code == 0
    assert server.calls[-1].text == f"[1] One.\n\n[2] Two. {ASK}"


def test_mlflows_expectations_come_before_its_outputs(load):
    row = {"inputs": ASK, "outputs": "Bern", "expectations": {"expected_response": ANSWER}}
    assert load("a.jsonl", json.dumps(row))[0].expect == ANSWER


def test_such_a_column_stays_a_variable_and_part_of_the_id(run, server):
    row = {"query": ASK, "ground_truth": "Bern", "contexts": ["One."]}
    prompt = "{{ query }} {{ ground_truth }} {{ contexts }} {{ context }}"
    ran = run([row], prompt=prompt, vars={"context": "none"}, checks=[{"max_words": 3}])
    assert (ran.code, server.calls[-1].text) == (0, f'{ASK} Bern ["One."] none')
    before = only_case()
    run([row])
    case = only_case()
    assert (case.id, case.vars, before.inferred) == (before.id, row, ())
    assert set(case.inferred) == {"input", "expect", "context"}


def test_such_a_column_yields_to_a_fields_own_name_and_to_a_cases_own_checks(run):
    assert run([{"input": ASK, "expected": ANSWER, "ground_truth": "Bern"}]).code == 0
    assert run([{"input": ASK, "ground_truth": "Bern", "checks": [{"max_words": 3}]}]).code == 0


@pytest.mark.parametrize("spell", [json.dumps, str])
def test_an_object_in_an_input_cell_gives_variables(run, server, spell):
    cell = spell({"city": "Bergen", "days": [1, 2], "plan": "free"})
    cases = table({"input": cell, "plan": "pro", "expect": ANSWER})
    assert run(cases, prompt="{{ city }} {{ days[1] }} {{ plan }} {{ input }}").code == 0
    assert server.calls[-1].text == f"Bergen 2 pro {cell}"
    assert only_case().inferred == ("city", "days")


def test_a_conversation_in_a_cell_is_replayed_unless_the_prompt_quotes_it(run, server):
    cases = table({"input": [SYSTEM, USER], "expect": ANSWER})
    assert (run(cases).code, sent(server)) == (0, [SYSTEM, USER])
    run(cases, prompt="{{ input }}")
    assert server.calls[-1].text == json.dumps([SYSTEM, USER])
