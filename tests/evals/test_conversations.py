"""Conversations: a script's turns, and a model that plays the user."""

import json
import sys

import pytest
from openpyxl import Workbook

from scripted import chat, error

PRICED = {
    name: {"id": f"openai:{name}", "price": {"input": price, "output": 0}}
    for name, price in (("bot", 1000), ("person", 100))
}
SCRIPT = ["Hello", {"user": "Where is A-1?", "expect": "3"}, {"user": "Thanks", "expect": "5"}]
APP = """
    import json, evalship

    def note(*values):
        with open("seen.jsonl", "a") as file:
            file.write(json.dumps(values) + "\\n")

    def counts(messages, session):
        note(messages, session)
        return str(len(messages))

    def call(number):
        id, arguments = f"c{number}", {"order": f"A-{number}"}
        function = {"name": "refund", "arguments": json.dumps(arguments)}
        return {
            "chat": [
                {"role": "assistant", "tool_calls": [{"id": id, "function": function}]},
                {"role": "tool", "tool_call_id": id, "content": "done"},
            ],
            "responses": [
                {"type": "function_call", "call_id": id, **function},
                {"type": "function_call_output", "call_id": id, "output": "done"},
            ],
            "anthropic": [
                {"role": "assistant", "content": [
                    {"type": "tool_use", "id": id, "name": "refund", "input": arguments}]},
                {"role": "user", "content": [
                    {"type": "tool_result", "tool_use_id": id, "content": "done"}]},
            ],
        }

    def refunds(messages, format="chat", part="whole"):
        note(messages)
        number = sum(it.get("content") == "yes" for it in messages)
        new = [*call(number)[format], {"role": "assistant", "content": f"Refund {number}"}]
        system = {"role": "system", "content": "Be kind."}
        history = {"whole": [system, *messages, *new], "new": new, "unfinished": new[:-1]}[part]
        return evalship.Output(f"Refund {number}", messages=history, state={"refunds": number})
"""


@pytest.fixture
def suite(write, server):
    """By default, the model answers with the number of messages that it was sent."""
    server.reply = lambda call: str(len(call.body["messages"]))
    write("app.py", APP)

    def suite(cases=({"turns": SCRIPT},), **keys):
        base = {"model": "bot", "models": PRICED, "conversation": "scripted", "retries": 0}
        return write("a.eval.yaml", {**base, "cases": cases, **keys})

    return suite


@pytest.fixture
def run(cli):
    return lambda *options: cli("run", "a.eval.yaml", "--json", "-", *options)


@pytest.fixture
def seen(project):
    return lambda: list(map(json.loads, (project / "seen.jsonl").read_text().splitlines()))


def verdicts(case):
    return {check["name"]: check["passed"] for check in case["checks"]}


def turns(case):
    return [(it["input"], it["output"]) for it in case["steps"] if it["name"] == "turn"]


def test_a_prompt_gets_the_whole_conversation_at_each_turn(suite, run, server):
    suite()
    ran = run()
    [case] = ran.suite["cases"]
    assert ran.code == 0
    assert [(it["role"], it["content"]) for it in server.calls[-1].body["messages"]] == [
        ("user", "Hello"),
        ("assistant", "1"),
        ("user", "Where is A-1?"),
        ("assistant", "3"),
        ("user", "Thanks"),
    ]
    assert turns(case) == [("Hello", "1"), ("Where is A-1?", "3"), ("Thanks", "5")]
    steps = case["steps"]
    assert [step["kind"] for step in steps] == ["app", "model"] * 3
    assert [step["parent"] for step in steps[1::2]] == [step["id"] for step in steps[::2]]
    assert verdicts(case) == {"turn 2: equals": True, "turn 3: equals": True}
    assert (case["calls"], case["cost_usd"], case["output"]) == (3, pytest.approx(0.03), "5")


def test_a_failure_names_its_turn_and_shows_that_turns_answer(suite, run):
    suite([{"turns": ["Hi", {"user": "And?", "expect": "9"}, {"user": "So?", "expect": "5"}]}])
    ran = run()
    [case] = ran.suite["cases"]
    assert (ran.code, case["outcome"]) == (1, "wrong_answer")
    assert case["reason"].startswith("turn 2: equals: ")
    assert (case["output"], case["expect"]) == ("3", "9")
    assert case["checks"][0]["step"] == case["steps"][2]["id"]
    assert verdicts(case) == {"turn 2: equals": False, "turn 3: equals": True}


def test_guards_and_budgets_run_on_every_turn_and_other_checks_where_one_expects(suite, run):
    script = ["a", {"user": "b", "expect": "3"}, {"user": "c", "checks": [{"equals": "5"}]}]
    suite([{"turns": script}], checks=["contains", {"forbid": ["1"]}, {"max_cost": 1}])
    failed = [name for name, passed in verdicts(run().suite["cases"][0]).items() if not passed]
    assert failed == ["turn 1: forbid"]
    assert list(verdicts(run().suite["cases"][0])) == [
        *("turn 1: forbid", "turn 1: max_cost"),
        *("turn 2: contains", "turn 2: forbid", "turn 2: max_cost"),
        *("turn 3: forbid", "turn 3: max_cost", "turn 3: equals"),
    ]


def test_a_cases_own_expect_and_checks_are_about_the_whole_conversation(suite, run):
    expect = [{"name": "refund", "arguments": {"order": f"A-{number}"}} for number in (1, 2)]
    own = [{"state": {"refunds": 2}}, {"contains": "Refund 1", "over": "conversation"}]
    cases = [
        {"turns": ["yes", "yes"], "expect": expect, "checks": own},
        {"turns": ["yes", "yes"], "expect": expect[1:]},
    ]
    suite(cases, target={"python": "app.py:refunds"}, checks=["actions"])
    assert list(map(verdicts, run().suite["cases"])) == [
        {"actions": True, "state": True, "contains": True},
        {"actions": False},
    ]


def test_over_conversation_reads_the_turns_up_to_the_one_that_expects(suite, run):
    script = [{"user": "a", "expect": "3"}, "b", {"user": "c", "expect": "1"}]
    checks = [{"contains": None, "over": "conversation"}, {"regex": "5", "over": "conversation"}]
    suite([{"turns": script}], checks=checks)
    found = verdicts(run().suite["cases"][0])
    assert found == {"turn 1: contains": False, "turn 3: contains": True, "regex": True}


@pytest.mark.parametrize("part", ["whole", "new", "unfinished"])
@pytest.mark.parametrize("format", ["chat", "responses", "anthropic"])
def test_an_app_gets_its_history_back_as_it_wrote_it(suite, run, seen, format, part):
    script = [
        {"user": "yes", "expect": [{"name": "refund", "arguments": {"order": f"A-{number}"}}]}
        for number in (1, 2, 3)
    ]
    case = {"turns": script, "format": format, "part": part}
    suite([case], target={"python": "app.py:refunds"}, checks=["actions"])
    [case] = run().suite["cases"]
    assert case["passed"], case["reason"]
    orders = [step["input"]["order"] for step in case["steps"] if step["kind"] == "tool"]
    assert orders == ["A-1", "A-2", "A-3"]
    assert turns(case) == [("yes", f"Refund {number}") for number in (1, 2, 3)]
    user, call, result, answer, *_ = last = seen()[-1][0]
    assert len(last) == 9
    assert (user["content"], answer["content"]) == ("yes", "Refund 1")
    mark = {"chat": "tool_call_id", "responses": "function_call_output", "anthropic": "tool_use_id"}
    assert "A-1" in str(call)
    assert mark[format] in str(result)


def test_each_run_of_a_case_has_one_session_of_its_own(suite, run, seen):
    suite([{"turns": SCRIPT}, {"turns": SCRIPT}], target={"python": "app.py:counts"})
    ran = run("--repeat", 2)
    assert (ran.code, ran.suite["pass_k"]) == (0, [1, 1])
    lengths = {}
    for messages, session in seen():
        lengths.setdefault(session, []).append(len(messages))
    assert list(lengths.values()) == [[1, 3, 5]] * 4


def test_a_command_and_an_http_app_get_the_conversation(suite, run, server):
    program = "import json, sys; print(len(json.load(sys.stdin)))"
    suite(target={"command": [sys.executable, "-S", "-c", program]})
    assert run().code == 0
    server.reply = lambda call: chat(str(len(call.body["input"])))
    suite(target={"http": {"url": server.url, "output": "choices[0].message.content"}})
    assert run().code == 0
    assert len(server.calls) == 3


def test_a_call_that_nothing_ran_is_not_sent_back_to_the_model(suite, run, server):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    server.script(chat(None, "tool_calls", tool_calls=[call]))
    script = [{"user": "a", "checks": [{"tool_calls": ["find"]}]}, {"user": "b", "expect": "2"}]
    suite([{"turns": script}])
    assert run().code == 0
    assert [message["content"] for message in server.calls[1].body["messages"]] == ["a", "b"]


@pytest.mark.parametrize(
    ("reply", "outcome", "code"),
    [(error(500), "provider_error", 3), (chat("cu", "length"), "truncated", 1)],
)
def test_a_turn_with_no_proper_answer_ends_the_script(suite, run, server, reply, outcome, code):
    server.script("1", reply)
    suite()
    ran = run()
    [case] = ran.suite["cases"]
    assert (ran.code, case["outcome"], len(server.calls)) == (code, outcome, 2)
    assert case["reason"].startswith("turn 2: ")


def test_a_second_run_comes_from_the_cache(suite, run, server):
    suite()
    run()
    found = run().suite
    assert (found["passed"], found["cached"], found["cost_usd"], len(server.calls)) == (1, 3, 0, 3)
    assert found["uncached_cost_usd"] == pytest.approx(0.03)


def test_turns_is_a_variable_in_any_other_suite(suite, run, server):
    server.reply = lambda call: call.text
    suite([{"turns": 4, "expect": "4 turns"}], conversation=None, prompt="{{ turns }} turns")
    assert run().code == 0


def test_no_prompt_can_read_the_script(suite, run):
    suite(prompt="{{ input }} {{ turns }}")
    assert 'unknown variable "turns"' in run().err


@pytest.mark.parametrize(
    ("case", "keys", "message"),
    [
        ({"turns": ["a", "b"]}, {}, "nothing would be checked"),
        ({"turns": ["a"]}, {"checks": ["contains"]}, "nothing would be checked"),
        ({"turns": ["a"]}, {"judges": [{"name": "correct", "model": "bot"}]}, 'needs "expect"'),
        ({"input": "a"}, {"checks": ["contains", "json"]}, '"expect"'),
        ({"turns": SCRIPT}, {"conversation": None}, "conversation: scripted"),
        ({"turns": []}, {}, 'this case has no "turns"'),
        ({"dialogue": ["a"]}, {}, "columns: {turns: COLUMN}"),
        ({"turns": ["a"], "input": "b"}, {}, 'both "input" and "turns"'),
        ({"turns": ["a", {"user": "b", "expcet": "c"}]}, {}, 'turn 2: unknown key "expcet"'),
        ({"turns": [{"expect": "c"}]}, {}, 'turn 1 needs "user"'),
        ({"turns": [{"user": "a", "checks": ["equal"]}]}, {}, 'turn 1: unknown check "equal"'),
        ({"turns": ["a", {"user": "b", "checks": "contains"}]}, {}, 'turn 2: check "contains"'),
        ({"turns": ["a"] * 201}, {}, "the most is 200"),
        ({"input": "a"}, {"conversation": {"user": "person", "max_turns": 201}}, "200"),
        ({"turns": SCRIPT}, {"target": {"recorded": "output"}}, "cannot take more turns"),
        ({"topic": "a", "expect": "b"}, {"conversation": {"user": "bot"}}, '"input"'),
        ({"input": "a"}, {"conversation": {"user": "nobody"}}, 'unknown alias "nobody"'),
    ],
)
def test_a_mistake_is_refused_before_any_call(suite, run, server, case, keys, message):
    suite([case], **keys)
    ran = run()
    assert (ran.code, server.calls) == (2, [])
    assert message in ran.err
    assert "a.eval.yaml:" in ran.err


def test_a_script_reads_the_same_from_every_kind_of_file(suite, run, write, server, project):
    server.reply = "1.10"
    turns = ["Hello, you", {"user": "42", "expect": "1.10"}]
    block = "- Hello, you\n- user: 42\n  expect: 1.10"
    write("a.yaml", "- turns:\n" + "".join(f"  {line}\n" for line in block.splitlines()))
    write("b.jsonl", [{"turns": turns}])
    write("c.json", {"cases": [{"turns": turns}]})
    write("d.csv", 'Turns;Expect\n"Hello, you\r\n42\n";1.10\n')
    book = Workbook()
    labelled = "User: Hello, you\nUser: 42\nExpect: 1.10"
    for row in ("Turns", block, labelled, json.dumps(turns), repr(turns)):
        book.active.append([row])
    book.save(project / "e.xlsx")
    suite(["a.yaml", "b.jsonl", "c.json", "d.csv", "e.xlsx"], checks=[{"equals": None}])
    found = run().suite
    assert (found["total"], found["passed"]) == (8, 8)
    assert len({case["id"].partition("-")[0] for case in found["cases"]}) == 1
    assert {call.text for call in server.calls} == {"Hello, you", "42"}


def test_an_id_changes_with_what_the_user_says_and_not_with_what_is_expected(suite, run):
    def id_of(user, **turn):
        suite([{"Script": [{"user": user, **turn}]}], columns={"turns": "Script"})
        return run().suite["cases"][0]["id"]

    assert id_of("a", expect="1") == id_of("a", checks="json") != id_of("b", expect="1")


def test_a_judge_that_compares_is_asked_about_each_turn_that_expects(suite, run, server):
    def reply(call):
        if call.body["model"] == "bot":
            return str(len(call.body["messages"]))
        return "Reason: no.\nFAIL" if ">\n3\n</expected" in call.text else "PASS"

    server.reply = reply
    names = ("correct", "relevant")
    suite(judges=[{"name": name, "model": "openai:judge"} for name in names])
    [case] = run().suite["cases"]
    assert (case["reason"], case["judge_calls"]) == ("correct: turn 2: no.", 3)
    assert [(it["name"], it["passed"]) for it in case["judges"]] == [
        ("correct", False),
        ("relevant", True),
    ]


@pytest.fixture
def simulated(suite, server):
    """A suite whose user says these things in turn."""

    def simulated(*said, case=None, **keys):
        def reply(call):
            count = len(call.body["messages"])
            return str(count) if call.body["model"] == "bot" else said[count // 2 - 1]

        server.reply = reply
        keys.setdefault("conversation", {"user": "person"})
        return suite([case or {"input": "Get a refund.", "expect": "3"}], **keys)

    return simulated


@pytest.mark.parametrize("end", ["[done]", " [DONE]. ", "Thanks, bye! [done]"])
def test_a_model_plays_the_user_until_it_is_done(simulated, run, end):
    simulated("My parcel is lost.", "A-2", end)
    found = run().suite
    [case] = found["cases"]
    assert case["passed"]
    assert turns(case) == [("My parcel is lost.", "1"), ("A-2", "3")]
    assert (case["calls"], case["cost_usd"]) == (2, pytest.approx(0.02))
    assert (case["user_calls"], case["user_cost_usd"]) == (3, pytest.approx(0.003))
    assert (found["calls"], found["cost_usd"]) == (5, pytest.approx(0.023))


def test_the_user_sees_only_its_goal_and_the_answers_and_the_target_never_the_goal(
    simulated, run, server
):
    case = {"question": "the goal", "expect": "the secret", "note": "the note"}
    simulated("Hi", "More", "[done]", case=case, prompt=[{"system": "Mind."}, "Q: {{ question }}"])
    run()
    user, bot = (
        [call.body["messages"] for call in server.calls if call.body["model"] == model]
        for model in ("person", "bot")
    )
    assert "the goal" in user[-1][0]["content"]
    *earlier, last = [(it["role"], it["content"]) for it in user[-1][2:]]
    assert earlier == [("assistant", "Hi"), ("user", "2"), ("assistant", "More")]
    assert (last[0], last[1][:3], "[done]" in last[1]) == ("user", "4\n\n", True)
    assert not any(word in str(user) for word in ("secret", "the note", "Mind"))
    assert [messages[-1]["content"] for messages in bot] == ["Q: Hi", "Q: More"]


def test_a_user_that_goes_on_is_stopped_and_the_conversation_is_graded(simulated, run, server):
    simulated(*"abc", conversation={"user": "person", "max_turns": 2})
    assert (run().code, len(server.calls)) == (0, 4)


def test_a_guard_reads_each_answer_to_a_simulated_user(simulated, run):
    simulated("a", "b", "[done]", checks=["equals", {"forbid": ["1"]}])
    [case] = run().suite["cases"]
    assert verdicts(case) == {"forbid": False, "equals": True}
    assert case["reason"].startswith("forbid: turn 1: ")


@pytest.mark.parametrize(
    "said",
    [["a", error(500)], ["a", error(400)], ["a", chat("b", "length")], ["a", " "], ["[done]"]],
)
def test_a_users_failure_leaves_the_case_unanswered(simulated, run, said):
    simulated(*said, case={"input": "goal", "expect": "1"})
    ran = run()
    [case] = ran.suite["cases"]
    assert (ran.code, ran.suite["unanswered"], case["passed"]) == (3, 1, False)
    assert case["reason"].startswith(f"the simulated user, turn {len(said)}: ")


def test_a_dry_run_counts_each_turn_and_all_that_a_user_may_take(suite, simulated, cli, server):
    suite(judges=[{"name": name, "model": "bot"} for name in ("correct", "relevant")])
    assert "6 calls (3 to judges)" in cli("run", "a.eval.yaml", "--dry-run").out
    simulated(conversation={"user": "person", "max_turns": 4})
    assert "8 calls" in cli("run", "a.eval.yaml", "--dry-run").out
    assert server.calls == []


def test_max_cost_allows_for_the_length_of_each_script(suite, run):
    scripts = [[{"user": f"{at}", "expect": "1"}] * (10 if at else 1) for at in range(8)]
    suite([{"turns": script} for script in scripts], params={"max_tokens": 1})
    found = run("--max-cost", 0.25).suite
    assert (found["stopped"], found["cost_usd"]) == ("max_cost", pytest.approx(0.21))


def test_max_cost_counts_the_simulated_user(simulated, run):
    free = {"id": "openai:bot", "price": {"input": 0, "output": 0}}
    costly = {"id": "openai:person", "price": {"input": 0, "output": 1000}}
    conversation = {"user": "person", "max_turns": 1}
    simulated("a", models={"bot": free, "person": costly}, conversation=conversation)
    found = run("--repeat", 30, "--max-cost", 0.041).suite
    assert (found["stopped"], found["cost_usd"]) == ("max_cost", pytest.approx(0.04))


def test_the_gate_follows_each_turn_and_knows_an_edited_script(suite, cli, server):
    def write(**last):
        script = [{"user": "a", "expect": "never"}, {"user": "b", "expect": "3", **last}]
        suite([{"id": "long", "turns": script}, {"turns": SCRIPT[:2]}, {"input": "c", "expect": 1}])

    def gate(**last):
        write(**last)
        return cli("gate", "a.eval.yaml", "--json", "-").suite["gate"]

    write()
    assert cli("baseline", "a.eval.yaml").code == 0
    assert gate()["verdict"] == "pass"
    assert gate(expect="4")["edited"] == gate(checks="json")["edited"] == ["long"]
    server.reply = lambda call: "wrong" if call.text == "b" else str(len(call.body["messages"]))
    found = gate()
    assert (found["verdict"], found["broke"]) == ("regression", ["long"])
    assert found["failures"][0]["reason"].startswith("turn 2: equals")
