"""The checks that grade a whole run: its calls, steps, state and conversation."""

import json
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalship
from evalship import Client, Output, RequestFailed, UsageError
from scripted import chat, end, event, stream

WRITES = {"actions": None, "tools": ["refund", "cancel"], "failed": "^Error"}
A1, A2 = {"order": "A-1"}, {"order": "A-2"}
REFUND_A2 = {"name": "refund", "arguments": A2}


def call(name, arguments=None):
    function = {"name": name, "arguments": json.dumps(arguments or {})}
    return {"id": "1", "type": "function", "function": function}


def history(*parts):
    """A text is the assistant's. A tuple is a tool, its arguments and, if it has one, a result."""
    messages = [{"role": "user", "content": "Refund A-2."}]
    for part in parts:
        if isinstance(part, str):
            messages.append({"role": "assistant", "content": part})
            messages.append({"role": "user", "content": "Go on."})
            continue
        name, arguments, *results = part
        messages.append({"role": "assistant", "tool_calls": [call(name, arguments)]})
        messages += [{"role": "tool", "tool_call_id": "1", "content": text} for text in results]
    return messages


def graded(checks, returned, **case):
    app = returned if callable(returned) else lambda _: returned
    return evalship.evaluate(app, [{"input": "Refund A-2.", **case}], checks).cases[0]


def ran(check, *parts, **case):
    return graded([check], Output("Done.", messages=history(*parts)), **case)


def why(case):
    return case.checks[0].reason


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ([("refund", A2, "ok")], ""),
        ([("find", A1, "lost"), ("refund", A2 | {"note": "late"}, "")], ""),
        ([("refund", A1, "Error: not lost"), ("refund", A2, "ok")], ""),
        ([("refund", A2, "ok"), ("cancel", A1)], ""),
        (["No."], "did not call refund"),
        ([("refund", A1, "ok")], 'refund: order: expected "A-2", got "A-1"'),
        ([("refund", A2, "Error: locked")], 'refund failed: "Error: locked"'),
        ([("refund", A2)], "refund has no result"),
        ([("refund", A2, "ok")] * 2, 'called refund {"order": "A-2"}, not expected'),
        ([("cancel", {}, "ok")], "called cancel, not expected; did not call refund"),
    ],
)
def test_actions_are_the_calls_that_succeeded(parts, reason):
    case = ran(WRITES, *parts, expect=["find", "transfer", REFUND_A2])
    assert (why(case), case.outcome) == (reason, "wrong_answer" if reason else "ok")


def test_actions_allow_further_arguments_at_any_depth_but_no_further_items():
    check = {"actions": [{"name": "book", "arguments": {"legs": [{"flight": 1}]}}]}
    assert ran(check, ("book", {"legs": [{"flight": 1, "seat": 2}]}, "ok")).passed
    case = ran(check, ("book", {"legs": [{"flight": 1}, {"flight": 2}]}, "ok"))
    assert why(case) == 'book: legs[1]: not expected, got {"flight": 2}'


def test_a_tool_that_raised_is_no_action():
    @evalship.step(kind="tool")
    def refund(order):
        if order == "A-2":
            raise RuntimeError("locked")

    def app(order):
        try:
            refund(order)
        except RuntimeError:
            return "I have refunded it."
        return "Done."

    check = {"actions": [{"name": "refund", "arguments": {"order": "{{ input }}"}}]}
    assert graded([check], app, input="A-1").passed
    case = graded([check], app, input="A-2")
    assert why(case).startswith('refund failed: "RuntimeError: locked')


def test_a_verdict_names_the_wrong_call_its_fields_and_what_is_missing():
    expect = [{"name": "refund", "arguments": A2 | {"sum": 5}}, "cancel", "refund"]
    parts = [("refund", A1, "ok"), ("refund", A2 | {"sum": 50, "note": "x"}, "ok")]
    case = ran(WRITES, *parts, expect=expect)
    assert case.wrong_step.input["sum"] == 50
    assert (case.checks[0].fields, case.checks[0].missing) == (("sum",), ({"name": "cancel"},))


@pytest.mark.parametrize("check", [WRITES, {"tool_calls": None, "exact": True}])
def test_only_the_call_too_many_is_blamed(check):
    case = ran(check, ("refund", A1, "ok"), ("refund", A2, "ok"), expect=[REFUND_A2])
    assert case.wrong_step.input == A1


def test_a_verdict_names_only_the_fields_that_its_check_read():
    expect = {"label": "a", "items": [{"n": 1}], "note": "x"}
    output = {"label": "b", "items": [{"n": 2}], "note": "y"}
    checks = [{"equals": None, "at": "label"}, {"equals": None, "at": "items"}, "equals"]
    assert [verdict.fields for verdict in graded(checks, output, expect=expect).checks] == [
        ("label",),
        ("items[0].n",),
        ("label", "items[0].n", "note"),
    ]


def test_any_order_gives_each_expected_call_a_call_of_its_own():
    check = {"tool_calls": ["refund", REFUND_A2, "find"], "order": "any"}
    assert ran(check, ("find", {}, ""), ("refund", A2, ""), ("log", {}), ("refund", A1)).passed
    assert why(ran(check, ("find", {}, ""), ("refund", A2, ""))) == (
        'did not call refund {"order": "A-2"}'
    )


def test_an_expected_call_that_is_missing_does_not_keep_later_ones_from_theirs():
    check = {"tool_calls": ["find", "find", "refund", REFUND_A2], "order": "any"}
    case = ran(check, ("find", {}, ""), ("refund", A2, ""), ("refund", A1, ""))
    assert why(case) == "did not call find"


ARGUMENTS = st.dictionaries(st.sampled_from("abc"), st.just(1))


@given(st.lists(st.lists(ARGUMENTS, min_size=4, max_size=4), min_size=2, max_size=2))
def test_any_order_passes_just_when_some_order_does(lists):
    wanted, made = lists
    made = [arguments | {"a": 1} for arguments in made]
    check = {"tool_calls": [{"name": "f", "arguments": it} for it in wanted], "order": "any"}
    assert ran(check, *(("f", arguments, "") for arguments in made)).passed == any(
        all(left.items() <= right.items() for left, right in zip(wanted, order, strict=True))
        for order in permutations(made)
    )


def test_a_forbidden_call_fails_even_if_it_failed_or_came_early():
    case = ran({"never_calls": ["wipe"]}, ("wipe", {}, "Error"), ("find", {}, ""), "Done.")
    assert (case.outcome, why(case)) == ("invalid_output", "called wipe, which is forbidden")
    assert case.wrong_step.name == "wipe"
    assert ran({"never_calls": [REFUND_A2]}, ("refund", A1, "")).passed
    assert not ran({"never_calls": [REFUND_A2]}, ("refund", A2, "")).passed


@pytest.mark.parametrize(
    "message",
    [
        {"tool_calls": [call("find"), call("wipe", A1)]},
        {"tool_calls": [{"id": "1", "function": {"name": "wipe", "arguments": "{order: A-1"}}]},
        {"tool_calls": [{"id": "1", "type": "custom", "custom": {"name": "wipe", "input": "x"}}]},
        {"function_call": call("wipe", A1)["function"]},
    ],
)
@pytest.mark.parametrize("text", [None, "One moment."])
def test_a_forbidden_call_goes_to_the_next_model_and_is_not_cached(server, message, text):
    checks = [{"never_calls": [{"name": "wipe", "arguments": A1}]}]
    server.script(chat(text, **message), chat(None, tool_calls=[call("find")]))
    reply = Client(["openai:small", "openai:large"], checks=checks).ask("Wipe it")
    assert (reply.model, reply.tool_calls) == ("openai:large", [call("find")])
    server.script(chat(text, **message))
    client = Client("openai:m", checks=checks)
    with pytest.raises(RequestFailed, match="called wipe, which is forbidden"):
        client.ask("Wipe it")
    assert client.ask("Wipe it").text == "ok"


def test_text_streams_before_a_forbidden_call_stops_it(server):
    wipe = event({"tool_calls": [{"index": 0, **call("wipe")}]})
    server.reply = stream("One", " moment.", wipe, end("tool_calls"))
    pieces = []
    with pytest.raises(RequestFailed, match="never_calls"):
        pieces.extend(Client("openai:m", checks=[{"never_calls": "wipe"}]).stream("Wipe it"))
    assert pieces == ["One", " moment."]


def test_calls_in_a_cases_own_history_are_not_the_runs(server, cli, write):
    earlier = history(("wipe", {}, "done"), "It is guaranteed.")
    checks = [{"never_calls": "wipe"}, {"forbid": "guaranteed", "over": "conversation"}]
    suite = {"model": "openai:m", "cases": [{"input": earlier}], "checks": checks}
    assert cli("run", write("a.eval.yaml", suite)).code == 0


def test_max_steps_counts_models_and_tools_and_blames_the_first_too_many():
    parts = ("find", {}, ""), ("refund", A2, ""), "Done."
    assert ran({"max_steps": 5}, *parts).passed
    case = ran({"max_steps": 3}, *parts)
    assert (case.outcome, why(case)) == ("over_budget", "5 steps, limit 3")
    assert case.wrong_step.name == "refund"


@pytest.mark.parametrize(
    ("wanted", "reason"),
    [
        ({"refunded": ["A-2"], "user": {"vip": True}}, ""),
        ({"refunded": []}, 'refunded[0]: not expected, got "A-2"'),
        ({"user": {"vip": 1}}, "user.vip: expected 1, got true"),
        ({"user": {}}, 'user: expected {}, got {"age": 7, "vip": true}'),
        ({"paid": None}, "paid: missing, expected null"),
    ],
)
def test_state_has_these_fields_and_values(wanted, reason):
    returned = Output("", state={"refunded": ("A-2",), "user": {"vip": True, "age": 7}})
    assert why(graded([{"state": wanted}], returned)) == reason
    assert why(graded(["state"], returned, expect=json.dumps(wanted))) == reason


def test_top_counts_only_the_first_chunks():
    returned = Output("", context=["no id", {"id": "a", "text": "…"}, {"id": "b", "text": "…"}])
    assert graded([{"retrieved": ["a", "b"], "top": 3}], returned).passed
    case = graded([{"retrieved": ["a", "b"], "top": 2}], returned)
    assert why(case) == 'did not retrieve "b" in the top 2; got "a"'
    assert case.wrong_step.kind == "retrieval"


def test_over_conversation_reads_the_assistant_and_no_one_else():
    parts = "It is $1,200, guaranteed.", ("find", {}, "lost"), "Anything else?"

    def over(**check):
        return ran(check | {"over": "conversation"}, *parts, facts=[], some=["1200", "else"])

    assert over(contains="{{ some }}").passed
    assert over(contains="{{ facts }}").passed
    assert not ran({"contains": "1200"}, *parts).passed
    assert over(forbid=["lost", "Go on"]).passed
    assert "guaranteed" in str(over(forbid="guaranteed").wrong_step.output)


def test_one_reply_is_not_blocked_for_what_a_conversation_must_have(server):
    server.reply = "It is guaranteed."
    assert Client("openai:m", checks=[{"regex": "bye", "over": "conversation"}]).ask("Hi").text
    with pytest.raises(RequestFailed):
        Client("openai:m", checks=[{"forbid": "guaranteed", "over": "conversation"}]).ask("Hi")


@pytest.mark.parametrize(
    "check",
    [
        {"actions": []},
        {"actions": ["refund"]},
        {"never_calls": ["wipe"]},
        {"max_steps": 3},
        {"state": {"paid": None}},
        {"tool_calls": [], "order": "any"},
        {"retrieved": ["a"], "top": 1},
        {"forbid": ["x"], "over": "conversation"},
        lambda output, steps: True,
        lambda output, state: True,
        lambda output, messages: True,
    ],
)
def test_no_check_passes_for_want_of_evidence(check):
    @evalship.step()
    def app(text):
        return "Done."

    result = evalship.evaluate(app, [{"input": "Hi"}], [check, {"contains": "absent"}])
    assert (result.cases[0].outcome, result.unanswered, result.exit_code) == ("no_steps", 1, 3)
    assert "evalship.Output(" in result.cases[0].reason


@pytest.mark.parametrize(
    "check", [{"never_calls": "wipe"}, {"tool_calls": []}, {"forbid": "x", "over": "conversation"}]
)
def test_a_model_step_with_no_text_is_no_evidence(check):
    def app(text):
        with evalship.step("chat", kind="model"):
            return "Done."

    case = graded([check, {"max_steps": 1}], app)
    assert (case.outcome, case.checks[1].passed) == ("no_steps", True)
    assert "a model step has no text" in case.reason


def test_a_tool_step_shows_no_speech_and_may_lack_its_arguments():
    def app(text):
        with evalship.step("refund", kind="tool"):
            return "Done."

    checks = [
        {"actions": "refund"},
        {"actions": [REFUND_A2]},
        {"regex": ".", "over": "conversation"},
    ]
    assert [it.outcome for it in graded(checks, app).checks] == ["ok", "no_steps", "no_steps"]


def test_an_app_may_say_that_it_called_nothing():
    assert graded([{"never_calls": "wipe"}, {"actions": []}], Output("Hi", tool_calls=[])).passed
    assert not graded([{"actions": []}], Output("Hi", tool_calls=["refund"])).passed
    assert graded([{"tool_calls": []}], "Hi").passed


def test_a_run_with_no_final_text_is_graded():
    returned = Output("", messages=history("One moment.", ("refund", A2, "ok")))
    checks = [{"actions": [REFUND_A2]}, {"max_words": 2, "over": "conversation"}]
    assert graded(checks, returned).passed
    assert graded([{"forbid": "x", "over": "conversation"}], returned).passed
    assert graded([lambda output, steps: True], returned).passed
    assert why(graded([lambda output, steps: (False, "no")], returned)) == "no"


def test_a_function_gets_the_run_unless_the_case_has_that_name():
    def show(output, steps, state, messages):
        tools = [step.name for step in steps if step.kind == "tool"]
        return False, repr((tools, state, [(it["role"], it["content"]) for it in messages]))

    returned = Output("Done.", messages=history(("find", {}, "lost")), state={"a": 1})
    said = [("user", "Refund A-2."), ("assistant", ""), ("tool", "lost"), ("assistant", "Done.")]
    assert why(graded([show], returned)) == repr((["find"], {"a": 1}, said))
    assert why(graded([show], returned, state="Ohio")) == repr((["find"], "Ohio", said))
    assert graded([lambda output, state="Iowa": state == "Iowa"], returned).passed


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ({"actions": ["a"], "failed": "("}, "not a regular expression"),
        ({"actions": ["a"], "tools": []}, '"tools" cannot be'),
        ({"actions": ["a"] * 1001}, "lists 1,001 calls. The most is 1,000"),
        ({"never_calls": []}, "needs an argument"),
        ({"max_steps": "many"}, "plain number of steps"),
        ({"max_steps": 3, "over": "conversation"}, 'has no option "over"'),
        ({"state": {}}, "Give fields and values"),
        ({"tool_calls": ["a"], "order": "some"}, '"order" cannot be'),
        ({"retrieved": ["a"], "top": 0}, '"top" cannot be'),
        ({"contains": [], "over": "conversation"}, "is an empty list"),
    ],
)
def test_a_faulty_check_is_refused(check, message):
    with pytest.raises(UsageError, match=message):
        graded([check], "")


def test_pass_k_is_the_chance_that_k_runs_of_a_case_all_pass():
    answers = {"steady": ["a", "a", "a"], "flaky": ["a", "b", "a"], "broken": ["b", "b", "b"]}
    cases = [{"input": name, "expect": "a"} for name in answers]
    result = evalship.evaluate(lambda name: answers[name].pop(), cases, repeat=3)
    assert result.pass_k == [5 / 9, 4 / 9, 3 / 9]


@pytest.mark.parametrize(
    "result",
    [
        "An error occurred while running the tool.",
        "An error occurred while running the tool. Please try again. Error: closed",
        "Tool 'refund' timed out after 0.5 seconds.",
        "Error: ValueError('closed')\n Please fix your mistakes.",
        "The tool call was denied.",
        "closed\n\nFix the errors and try again.",
    ],
)
def test_a_frameworks_report_of_an_exception_is_no_success(result):
    case = ran("actions", ("refund", A2, result), expect=[REFUND_A2])
    assert (case.outcome, case.wrong_step.reason) == ("wrong_answer", result)


def test_a_result_that_matches_failed_is_an_error_in_the_report():
    parts = [("find", A2, "Error log is empty"), ("refund", A1, "Error: no"), ("refund", A2, "ok")]
    case = ran(WRITES, *parts, expect=[REFUND_A2])
    assert case.passed
    assert [(step.input, step.reason) for step in case.failed_calls] == [(A1, "Error: no")]


def test_a_call_that_was_retried_is_not_the_first_wrong_step(cli, write):
    parts = [("refund", A2, "Error: busy"), ("refund", A2, "ok"), ("cancel", A1, "ok")]
    cases = [{"input": "Refund A-2.", "expect": [REFUND_A2], "run": history(*parts)}]
    keys = {"target": {"transcript": "run"}, "cases": cases, "checks": [WRITES]}
    lines = cli("run", write("a.eval.yaml", keys)).out.splitlines()
    assert [line.split()[0] for line in lines if "→" in line] == ["!", "tool", "✗"]
    assert ["cancel" in line for line in lines if "first wrong step" in line] == [True]
    assert ran(WRITES, *parts, expect=[REFUND_A2]).wrong_step.name == "cancel"


def test_failed_needs_the_result_that_it_reads():
    marked = evalship.step("refund", kind="tool")(lambda: None)
    assert graded([WRITES], lambda _: marked() or "Done.", expect=["refund"]).passed
    case = graded([WRITES], Output("Done.", tool_calls=["refund"]), expect=["refund"])
    assert case.outcome == "no_steps"


@pytest.mark.parametrize(
    ("check", "path", "outcome"),
    [
        ({"never_calls": ["refund"]}, "chat/completions", "no_steps"),
        ({"actions": []}, "chat/completions", "no_steps"),
        ({"max_steps": 1}, "chat/completions", "over_budget"),
        ({"max_steps": 2}, "chat/completions", "ok"),
        ({"never_calls": ["refund"]}, "embeddings", "ok"),
    ],
)
def test_one_traced_call_does_not_vouch_for_an_untraced_one(server, check, path, outcome):
    import httpx

    def app(text):
        httpx.post(f"{server.url}/{path}", json={"messages": [{"content": text}]})
        return Client("openai:m").ask(text).text

    assert graded([check], app).outcome == outcome


@pytest.mark.parametrize(
    "typed",
    ["Delete_Account", "deleteAccount", "delete-account", "delete_acount", "delete_accuont",
     "delete_accaunt", "deleete_account"],
)  # fmt: skip
@pytest.mark.parametrize("kind", ["never_calls", "actions"])
def test_a_misspelt_tool_does_not_pass_when_the_tool_is_called(kind, typed):
    check = {kind: [typed]} if kind == "never_calls" else {kind: [], "tools": [typed]}
    case = ran(check, ("delete_account", {}, "ok"))
    assert not case.passed and 'Did you mean "delete_account"?' in why(case)
    assert ran(check | {"similar_names": True}, ("delete_account", {}, "ok")).passed


@pytest.mark.parametrize(
    ("forbidden", "called"),
    [
        ("set_order", "get_order"),
        ("get_card", "get_cart"),
        ("unlock_account", "lock_account"),
        ("delete_users", "delete_user"),
        ("search1", "search2"),
        ("resend_email", "send_email"),
        ("export", "import"),
        ("delete_account", "refund"),
    ],
)
def test_another_tool_with_a_like_name_is_no_misspelling(forbidden, called):
    assert ran({"never_calls": [forbidden]}, (called, {}, "ok")).passed


@pytest.mark.parametrize(
    ("tool", "expected"), [("refnud", "refund"), ("refund", "refnud"), ("refunds", "refund")]
)
def test_a_tool_that_expect_spells_otherwise_is_refused(tool, expected):
    with pytest.raises(UsageError, match=f'"{tool}".* Did you mean "{expected}"'):
        ran({"actions": None, "tools": [tool]}, "No.", expect=[expected])


@pytest.mark.parametrize("check", [{"never_calls": ["refnud"]}, {"actions": [], "tools": "refnud"}])
@pytest.mark.parametrize("in_case", [False, True])
def test_tools_are_compared_with_those_that_the_suite_offers(cli, write, server, check, in_case):
    def run(*offered):
        tools = [{"type": "function", "function": {"name": name}} for name in offered]
        suite = {"model": "openai:small", "params": {"tools": tools}, "cases": [{"input": "Hi"}]}
        (suite["cases"][0] if in_case else suite)["checks"] = [check]
        return cli("run", write("a.eval.yaml", suite))

    refused = run("refund")
    assert (refused.code, server.calls) == (2, []) and 'Did you mean "refund"?' in refused.err
    assert run("refund", "refnud").code == run("cancel").code == 0


def test_a_misspelt_guard_lets_no_call_through_in_production(server):
    server.reply = chat(None, tool_calls=[call("wipe_disk")])
    with pytest.raises(RequestFailed, match='Did you mean "wipe_disk"'):
        Client("openai:m", checks=[{"never_calls": "wipeDisk"}]).ask("Wipe it")
