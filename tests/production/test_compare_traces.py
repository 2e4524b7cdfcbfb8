"""`evalship compare --traces`."""

import time
from collections import Counter
from xml.etree import ElementTree

import pytest

import evalship
from evalship.core.runtime import flush_all
from scripted import chat

A = {"model": "openai:a", "retries": 0, "cache": "off"}
PRICED = {"id": "openai:a", "price": {"input": 1000, "output": 1000}}


@pytest.fixture
def app(server, write):
    """Writes suites A and B, which differ in their model and in `b`, and serves A."""

    def app(b=(), **keys):
        write("a.eval.yaml", A | keys)
        write("b.eval.yaml", A | keys | {"model": "openai:b"} | dict(b))
        return evalship.Client.from_suite("a.eval.yaml")

    return app


@pytest.fixture
def compare(cli, server):
    def compare(*arguments):
        flush_all()
        server.calls.clear()
        return cli("compare", "a.eval.yaml", "b.eval.yaml", "--traces", "1d", *arguments)

    return compare


def asked(server, model="b"):
    return [call for call in server.calls if call.body["model"] == model]


def found(ran):
    return ran.json["comparisons"][0]


def test_both_sides_are_graded_by_the_guards_and_judges_of_a_that_need_no_expect(
    app, compare, server, engine
):
    judges = [
        {"name": "correct", "model": "openai:unused"},
        {"name": "polite", "model": "openai:judge", "question": "Is it polite?"},
        {"name": "column", "model": "openai:unused", "question": "Does it follow {{ rubric }}?"},
    ]
    b = {"checks": [{"forbid": "thanks"}], "judges": [], "vars": {"banned": "other"}}
    checks = ["equals", {"forbid": "{{ banned }}"}]
    client = app(b, checks=checks, judges=judges, vars={"banned": "refund"})
    ids = [client.ask(f"q{n}").request_id for n in range(4)]
    answers = {"q0": "a refund", "q1": "go away", "q2": "thanks"}

    def reply(call):
        if call.body["model"] == "judge":
            return "Reason: tone.\nVerdict: " + ("FAIL" if "go away" in call.text else "PASS")
        return answers.get(call.text, "ok") if call.body["model"] == "b" else "ok"

    server.reply = reply
    ran = compare("--json", "-")
    assert (ran.code, sorted(found(ran)["broke"])) == (0, sorted(ids[:2]))
    assert found(ran)["changed"] == [ids[2]]
    assert found(ran)["traces"]["graded_by"] == ["forbid", "polite"]
    assert "its own guards would refuse 1 reply" in ran.err
    assert not asked(server, "unused")


def test_conversations_variables_chunks_and_calls_inside_traces_are_sent_as_they_were(
    app, compare, server, write, engine
):
    prompt = [{"system": "{{ tone }} {{ plan }} {{ context }}"}, {"user": "{{ input }}"}]
    client = app(prompt=prompt, vars={"tone": "Kind", "plan": "free"}, trace={"chunks": True})
    other = evalship.Client("openai:other")
    turns = [("user", "hi"), ("assistant", "hello"), ("user", "and then?")]
    client.ask([{"role": role, "content": text} for role, text in turns], context=[])
    client.ask("price?", plan="pro", context=["It costs ten.", {"id": "faq", "text": "Or less."}])

    @evalship.step
    def agent(question):
        client.ask(f"first {question}", context=["A passage of text."])
        client.ask(f"second {question}", context=[])
        return other.ask("sum it up").text

    agent("thing")
    sent = sorted(str(call.body["messages"]) for call in asked(server, "a"))
    assert compare().code == 0
    for model in "ab":
        assert sorted(str(call.body["messages"]) for call in asked(server, model)) == sent


def test_what_cannot_be_replayed_faithfully_is_counted_and_left_out(app, compare, server, write):
    client = app(vars={"desk": "help@example.org"})
    client.ask("fine")
    client.ask("I am ann@example.org")
    client.ask("cited", context=["A passage of text."])
    client.ask("long " * 6000)
    client.ask("look", files=write("a.png", b"\x89PNG...."))
    evalship.Client.from_suite("a.eval.yaml", trace={"text": "none"}).ask("unkept")
    ran = compare("--json", "-")
    assert [call.text for call in asked(server)] == ["fine"]
    flaws = ["masked text", "missing chunks", "text that was cut", "attachments"]
    flaws.append("text that has expired or was not kept")
    assert found(ran)["traces"]["left_out"] == dict.fromkeys(flaws, 1)
    assert "Left out 5 requests that could not be replayed faithfully" in ran.err
    compare("--include-masked")
    assert {call.text for call in asked(server)} == {"fine", "I am [email]"}


def test_each_side_has_its_own_vars_unless_the_trace_has_another_value(app, compare, server):
    keys = {"prompt": "{{ tone }} {{ input }}", "checks": [{"forbid": "{{ banned }}"}]}
    client = app(
        {"vars": {"tone": "curt", "banned": "x"}}, vars={"tone": "kind", "banned": "x"}, **keys
    )
    client.ask("default")
    client.ask("own", tone="warm")
    ran = compare()
    assert {call.text for call in asked(server)} == {"curt default", "warm own"}
    assert 'B: Its "tone" is not tested by 1 request' in ran.out


def test_what_b_or_an_older_suite_served_is_replayed_without_its_vars(app, compare, server):
    keys = {"prompt": "{{ tone }} {{ input }}", "checks": [{"forbid": "{{ banned }}"}]}
    b = {"model": "openai:b", "vars": {"tone": "curt", "banned": "ok"}}
    app(b, vars={"tone": "kind", "banned": "ok"}, **keys)
    server.reply = "fine"
    evalship.Client.from_suite("a.eval.yaml", **b).ask("by b")
    evalship.Client.from_suite("a.eval.yaml", vars={"tone": "kind", "banned": "x"}).ask("older")
    server.reply = "ok"
    assert found(compare("--json", "-"))["a"]["passed"] == 0
    assert {call.text for call in asked(server, "a")} == {"kind by b", "kind older"}


def test_requests_that_b_cannot_take_are_named(app, compare):
    app({"prompt": "{{ input }} {{ region }}"}).ask("hi")
    ran = compare()
    assert ran.code == 3
    assert "1 with an input that B cannot take" in ran.err
    assert "region" in ran.err


def test_no_user_question_or_hour_dominates(app, compare, server, monkeypatch, engine):
    client, now = app(), time.time()
    for hour in range(1, 7):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda hour=hour: now - hour * 3600)
            for n in range(2):
                client.ask(f"hour {hour} {n}")
    for n in range(30):
        with evalship.step("chat", user="busy"):
            client.ask(f"busy {n}")
        client.ask("Same  question" if n % 2 else "same question\n")
    compare("--limit", "14")
    kinds = Counter(call.text.lower().split()[0] for call in asked(server))
    assert kinds == {"hour": 12, "busy": 1, "same": 1}
    compare("--limit", "6")
    assert len({call.text[:6] for call in asked(server)}) == 6


def test_replays_are_evals_that_store_no_text(app, compare, server, traces, project, cli):
    client = app(cache="auto")
    with evalship.step("chat", user="ann"):
        client.ask("my zebra is ill")
    server.reply = "poor zebra"
    compare()
    compare()
    assert len(server.calls) == 2
    assert (len(traces()), len(traces("--evals"))) == (1, 4)
    assert "compare --traces" in cli("traces", "--erase", "--user", "ann").out
    files = [path for path in project.rglob("*") if path.is_file()]
    assert not [path for path in files if b"zebra" in path.read_bytes()]


def test_with_nothing_to_grade_by_every_format_shows_no_score(app, compare, server, project):
    client = app()
    ids = [client.ask(text).request_id for text in ("one", "two")]
    server.reply = lambda call: (
        "<i>new" if (call.body["model"], call.text) == ("b", "one") else "ok"
    )
    ran = compare("--html", "r.html", "--junit", "r.xml", "--markdown", "r.md")
    assert f"one  [{ids[0]}]\n    A         ok\n    B         <i>new\n\n" in ran.out
    assert "p95" in ran.out
    page, xml, markdown = ((project / f"r.{end}").read_text() for end in ("html", "xml", "md"))
    for text in ran.out, page, markdown:
        assert "1 of 2 changed" in text
        assert "nothing to grade by" in text
        assert "2/2" not in text
    assert "B         <i>new" in markdown
    assert "B         &lt;i&gt;new" in xml
    assert "&lt;" in page
    assert "<i>new" not in page
    assert len(ElementTree.fromstring(xml).findall(".//testcase")) == 3
    assert found(compare("--json", "-"))["verdict"] == "ungraded"


def test_a_target_is_never_called(app, compare, write, project):
    target = {"command": ["touch", "acted"]}
    app(target=target).ask("hi")
    assert compare().code == 0
    write("b.eval.yaml", {"target": target})
    ran = compare()
    assert ran.code == 2
    assert "would act for real" in ran.err
    assert not (project / "acted").exists()


def test_max_cost_covers_both_sides_and_a_dry_run_calls_nothing(app, compare, server):
    client = app({"model": PRICED | {"id": "openai:b"}}, model=PRICED)
    each = max(client.ask(f"q{n}").cost_usd for n in range(30))
    ran = compare("--dry-run")
    assert "30 distinct real requests in the last 1d" in ran.out
    assert (ran.out.count("would make 30 calls"), server.calls) == (2, [])
    assert found(compare("--max-cost", "100", "--json", "-"))["paired"] == 30
    assert compare("--max-cost", "0").code == 3
    app({"model": PRICED | {"id": "openai:b"}}, model=PRICED, params={"max_tokens": 5})
    ran = compare("--max-cost", each * 20.5, "--json", "-")
    assert (ran.code, found(ran)["paired"], len(server.calls)) == (3, 10, 20)


def test_an_empty_period_names_its_cause(app, compare, monkeypatch, engine):
    client, now = app(), time.time()
    assert "there are no production traces in" in compare().err
    evalship.Client.from_suite("b.eval.yaml").ask("hi")
    assert "There are traces of: b." in compare().err
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now - 2 * 86400)
        client.ask("hi")
    ran = compare()
    assert ran.code == 3
    assert '"a" served nothing in the last 1d. Its last request was at' in ran.err


@pytest.mark.parametrize("shadow", [False, True])
def test_a_candidates_traffic_is_replayed_once_and_each_side_answers_for_itself(
    app, compare, server, shadow
):
    candidate = {"suite": "b.eval.yaml", "share": 0.5, "shadow": shadow}
    b = {"candidate": None, "vars": {"tone": "curt"}}
    client = app(b, candidate=candidate, prompt="{{ tone }} {{ input }}", vars={"tone": "kind"})
    for n in range(20):
        client.ask(f"q{n}")
    client.flush()
    assert asked(server)
    compare()
    for model, tone in ("a", "kind"), ("b", "curt"):
        sent = sorted(call.text for call in asked(server, model))
        assert sent == sorted(f"{tone} q{n}" for n in range(20))


def test_a_request_with_tools_results_is_replayed_with_them(app, compare, server):
    call = {"id": "c1", "type": "function", "function": {"name": "track", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Where is it?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "In Leeds"},
    ]
    tools = [{"type": "function", "function": {"name": "track"}}]
    client = app(params={"tools": tools}, checks=[{"max_words": 5}])
    server.reply = lambda it: (
        chat(None, "tool_calls", tool_calls=[call]) if "?" in it.text else "ok"
    )
    client.ask(messages[:1])
    client.ask(messages)
    result = found(compare("--json", "-"))
    assert (result["b"]["passed"], result["changed"]) == (2, [])
    assert sorted((it.body["messages"] for it in asked(server)), key=len) == [
        messages[:1],
        messages,
    ]
