import subprocess
import sys
import threading

import pytest

import evalship
from scripted import chat, error

pytestmark = pytest.mark.usefixtures("engine")
JUDGE = {"name": "true", "question": "Is it true?", "model": "openai:judge", "sample": 1}
HOSTILE = "</td><script>\x1b[2J\0[/red]\n::error::x\u202e"


@pytest.fixture
def judged(failures, until):
    """Waits for this many verdicts from the sampled judges, which work in the background."""

    def verdicts():
        summary = failures().json
        return summary["judged"] + summary["judge_errors"]

    return lambda number: until(lambda: verdicts() >= number)


def test_failures_leads_with_shares_and_what_to_do(server, client, fail, failures):
    server.script(*[chat("cut", "length")] * 3, error(500))
    model = {"id": "openai:small", "price": {"input": 1, "output": 2}}
    app = client(model, params={"max_tokens": 64}, cache={})
    for number in range(4):
        fail(app, f"question {number}")
    for _ in range(4):
        list(app.stream("again"))

    ran = failures()
    found = ran.json
    assert (found["requests"], found["failures"], found["failure_rate"]) == (8, 4, 0.5)
    assert found["shares"] == {"truncated": 0.75, "provider_error": 0.25}
    assert (found["cache_rate"], found["escalation_rate"]) == (3 / 8, 0)
    assert found["known_cost_usd"] == pytest.approx(4 * 14e-6)
    assert 0 < found["latency_p50"] <= found["latency_p95"] and found["first_word_p95"] > 0
    assert ran.err.startswith("Causes of 4 failures\n  3  truncated: the reply was cut off")
    assert "next: raise max_tokens (now 64)" in ran.err and "  75% truncated\n" in ran.err
    assert failures("--outcome", "truncated").json["failure_rate"] == 3 / 8


def test_an_unknown_cost_is_null(client, failures):
    client("openai:no-such-price").ask("hello")
    assert failures().json["cost_usd"] is None


def test_slices_add_up_to_the_whole(server, client, fail, failures, wait_days):
    server.reply = lambda call: error(500) if call.body["model"] == "down" else "ok"
    route = {"name": "urgent", "when": {"matches": "now"}, "use": "openai:down"}
    app = client(["openai:down", "openai:small"], name="desk", routes=[route])
    fail(app, "now")
    wait_days(1 / 24)
    app.ask("later")
    client().ask("hello")

    def sliced(by):
        return [
            (it["key"], it["requests"], it["failures"])
            for it in failures("--by", by).json["slices"]
        ]

    assert sliced("model") == [("openai:down", 1, 1), ("openai:small", 2, 0)]
    assert sliced("route") == [("urgent", 1, 1), ("default", 2, 0)]
    assert sliced("suite") == [("desk", 2, 1), ("client", 1, 0)]
    assert sliced("hour")[0][1:] == (1, 1) and len(sliced("hour")) > 1
    assert failures("--suite", "desk").json["escalation_rate"] == 0.5
    assert failures("--since", "30m").json["requests"] == 2


@pytest.mark.parametrize(("cut_short", "named"), [(2, False), (15, True)])
def test_a_change_since_the_period_before_is_named_only_if_it_is_clear(
    server, client, fail, failures, wait_days, cut_short, named
):
    app = client()
    for failing in (1, cut_short):
        wait_days(1.5)
        server.script(*[chat("cut", "length")] * failing)
        [fail(app, "hello") for _ in range(failing)]
        [app.ask("hello") for _ in range(30 - failing)]

    ran = failures("--since", "1d")
    assert ran.json["before"]["failures"] == 1
    assert ({"name": "truncated", "before": 1 / 30, "now": 0.5} in ran.json["changes"]) == named
    assert ("No clear change" in ran.err) != named


def test_evals_are_apart_from_production(server, client, cli, write, traces, failures):
    write("a.eval.yaml", "{model: 'openai:small', cases: [{input: tested, expect: ok}]}")
    cli("run", "a.eval.yaml")
    assert "--evals shows" in failures().err
    client().ask("served")

    assert [it["input"] for it in traces()] == ["served"]
    assert [it["input"] for it in traces("--evals")] == ["tested"]


def test_looking_creates_nothing(cli, project):
    assert [cli(command).code for command in ("traces", "failures")] == [0, 0]
    assert list(project.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["failures", "--since", "lately"], "such as 30m"),
        (["traces", "--outcome", "timout"], 'Did you mean "timeout"'),
        (["traces", "abc123"], "no trace"),
    ],
)
def test_a_wrong_option_gets_one_clear_message(cli, arguments, message):
    ran = cli(*arguments)
    assert ran.code == 2 and message in ran.err


def test_the_list_is_short_but_its_json_is_whole(client, cli, traces, monkeypatch):
    monkeypatch.setattr("evalship.tracing.queries._PAGE", 7)
    app = client()
    ids = sorted((app.ask(f"Question {n}").request_id for n in range(25)), reverse=True)

    assert [it["request_id"] for it in traces()] == ids
    assert [it["request_id"] for it in traces("--limit", 3)] == ids[:3]
    assert [it["input"] for it in traces("--search", "question 17")] == ["Question 17"]
    assert cli("traces").out.count("Question") == 20
    assert "several" in cli("traces", ids[0][:4]).err


def test_hostile_text_is_printed_harmlessly(server, client, fail, cli):
    server.script(error(400, HOSTILE), HOSTILE)
    app = client(name="a\x1b[2J")
    ids = [fail(app, HOSTILE), app.ask(HOSTILE, vars={HOSTILE: HOSTILE}).request_id]
    app.flag(ids[1], note=HOSTILE)

    for command in (["traces", "--by", "suite"], ["traces", *ids], ["failures", "--by", "suite"]):
        shown = cli(*command).out
        assert "<script>" in shown
        assert not set(shown) & set("\x1b\0\u202e")
        assert not any(line.lstrip().startswith("::") for line in shown.splitlines())


@pytest.mark.parametrize("text", ["all", "failures"])
def test_a_flagged_reply_is_a_failure_and_leaves_the_cache(server, client, traces, failures, text):
    app = client(cache={}, trace={"text": text})
    reply = app.ask("How long is a refund?")
    app.flag(reply.request_id, note="it is five days")

    assert failures().json["shares"] == {"wrong_answer": 1}
    [trace] = traces("--flagged")
    assert (trace["input"], trace["note"]) == ("How long is a refund?", "it is five days")
    assert not app.ask("How long is a refund?").cached


def test_a_reply_that_another_process_has_just_served_can_be_flagged(client, traces):
    app = client()
    script = "import evalship; print(evalship.Client('openai:small').ask('hi').request_id); input()"
    command = [sys.executable, "-uc", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sibling:
        app.flag(sibling.stdout.readline().decode().strip())
        sibling.communicate(b"\n")

    assert [trace["flagged"] for trace in traces()] == [True]


@pytest.mark.parametrize("request_id", ["nonsense", None, "0" * 24])
def test_flagging_an_unknown_id_says_so(client, request_id, monkeypatch):
    monkeypatch.setattr("evalship.tracing.store._SIBLING_SECONDS", 0)
    with pytest.raises(evalship.UsageError, match="no trace has the id"):
        client().flag(request_id)


def test_a_sampled_judge_finds_silent_wrong_answers(
    server, client, failures, traces, disk, wait_days, judged
):
    def answer(call):
        if call.body["model"] != "judge":
            return f"About {call.text.split()[-1]}."
        if "outage" in call.text:
            return error(400)
        return "It misleads pat@example.org.\nFAIL" if "cheese" in call.text else "PASS"

    server.reply = answer
    app = client(judges=[JUDGE], trace={"text": "failures"}, prompt="{{ context }} {{ input }}")
    for topic in ("rock", "cheese", "outage"):
        app.ask(topic, context=['The moon is "grey",\nand café-free.'])
    judged(3)

    ran = failures()
    assert (ran.json["requests"], ran.json["shares"]) == (3, {"judge_failed": 1})
    assert "1 of 2 sampled replies failed" in ran.err and ran.json["judge_errors"] == 1
    assert {trace["source"] for trace in traces("--evals")} == {"judge"}
    assert b"The moon" not in disk() and b"rock" not in disk()
    wait_days(5)
    [trace] = traces("--failed")
    assert trace["input"] == "cheese" and "It misleads [email]" in trace["reason"]


def test_an_unreadable_verdict_is_not_a_wrong_answer(server, client, failures, judged):
    server.reply = lambda call: "Hmm." if call.body["model"] == "judge" else "ok"
    client(judges=[JUDGE]).ask("hi")
    judged(1)

    found = failures().json
    assert (found["failures"], found["judge_errors"], found["estimate"]) == (0, 1, None)


def test_a_script_that_exits_at_once_keeps_its_judges_verdict(server, traces):
    server.reply = lambda call: chat("FAIL", delay=0.3) if call.body["model"] == "judge" else "ok"
    script = f"import evalship; evalship.Client('openai:small', judges=[{JUDGE}]).ask('hello')"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)

    assert [trace["outcome"] for trace in traces()] == ["judge_failed"]


def test_a_slow_judge_does_not_delay_the_reply(server, client, traces, judged):
    answered = threading.Event()

    def reply(call):
        if call.body["model"] == "judge":
            answered.wait(30)
        return "PASS"

    server.reply = reply
    client(judges=[JUDGE]).ask("hello")

    assert [trace["judges"] for trace in traces()] == [[]]
    answered.set()
    judged(1)


def sample(server, monkeypatch, app, replies, is_bad):
    """Asks with draws that are evenly spread, so that each rate picks exactly its share."""
    server.reply = lambda call: (
        call.text
        if call.body["model"] == "small"
        else ("FAIL" if f"bad-for-{call.body['model']}" in call.text else "PASS")
    )
    for number in range(replies):
        draw = (number + 0.5) / replies
        monkeypatch.setattr("evalship.evals.judges.sampling._random", lambda draw=draw: draw)
        app.ask("bad-for-judge" if is_bad(number) else "fine")
    app.flush()


def test_the_estimate_counts_each_suite_by_its_traffic(server, client, failures, monkeypatch):
    sample(server, monkeypatch, client(name="all", judges=[JUDGE]), 10, lambda number: True)
    few = client(name="few", judges=[JUDGE | {"sample": 0.1}])
    sample(server, monkeypatch, few, 90, lambda number: False)
    client(name="none").ask("fine")

    ran = failures("--by", "suite")
    estimate = ran.json["estimate"]
    assert (ran.json["judged"], ran.json["judged_wrong"]) == (19, 10)
    assert estimate["rate"] == pytest.approx(0.1) and estimate["low"] < 0.1 < estimate["high"] < 0.5
    assert "of the 100 in all, few would" in ran.err
    rates = {it["key"]: it["estimate"] and it["estimate"]["rate"] for it in ran.json["slices"]}
    assert rates == {"all": 1, "few": 0, "none": None}


def test_the_estimate_allows_for_a_change_of_rate(server, client, failures, monkeypatch):
    sample(server, monkeypatch, client(judges=[JUDGE]), 10, lambda number: True)
    sample(server, monkeypatch, client(judges=[JUDGE | {"sample": 0.1}]), 30, lambda number: False)

    assert failures().json["estimate"]["rate"] == pytest.approx(0.25)


def test_a_judge_with_a_lower_rate_counts_in_full(server, client, failures, monkeypatch):
    judges = [JUDGE | {"sample": 0.2}, JUDGE | {"name": "kind", "model": "openai:other"}]
    sample(server, monkeypatch, client(judges=judges), 20, lambda number: number % 2)

    assert failures().json["estimate"]["rate"] == pytest.approx(0.5)


@pytest.mark.parametrize("price", [{"price": {"input": 3e5, "output": 0}}, {}])
def test_the_cost_holds_what_judges_spent(server, client, failures, price):
    server.reply = "PASS"
    small = {"id": "openai:small", "price": {"input": 1e5, "output": 0}}
    models = {"small": small, "judge": {"id": "openai:judge", **price}}
    app = client("small", models=models, judges=[JUDGE | {"model": "judge"}])
    app.ask("hello")
    app.flush()

    ran = failures()
    costs = [ran.json[name] for name in ("cost_usd", "judge_cost_usd", "known_cost_usd")]
    assert costs == ([4, 3, 4] if price else [None, None, 1])
    assert ("of which judges $3" if price else "a judge's model has no price") in ran.err


def test_a_trace_names_the_model_that_served_it(client, traces, cli):
    reply = client().ask("hello")

    assert [it["served_model"] for it in traces()] == ["scripted"]
    assert "served model  scripted" in cli("traces", reply.request_id).out


def test_too_many_chunks_to_look_for_are_cut_and_not_kept(client, traces, disk, monkeypatch):
    monkeypatch.setattr("evalship.tracing.chunks._MOST_SEARCHED", 50_000)
    chunks = [f"private note {number}." for number in range(50)]
    turns = [{"role": "user", "content": f"See {chunk}"} for chunk in chunks]
    client().ask(turns, context=chunks)

    kept = [turn["content"] for turn in traces()[0]["input"]]
    assert (kept[0], kept[-1]) == ("See [chunk 1]", "[cut]") and b"private" not in disk()
