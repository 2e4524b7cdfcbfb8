import csv
import json
import random
import re
import sqlite3
import subprocess
import sys
from pathlib import Path
from zlib import crc32

import pytest

import evalship
from evalship.audit.labelling import to_undo
from evalship.core.errors import UsageError
from evalship.core.runtime import flush_all
from evalship.evals.judges.labels import read_labels
from evalship.review import sampling
from evalship.review.queue import Queue
from evalship.review.screen import Review
from evalship.review.verdicts import Decision, decide, decide_all, why_not_ok
from evalship.suite import one_suite

CALL = {"id": "c", "type": "function", "function": {"name": "refund", "arguments": '{"n": 2}'}}
GEMINI_PARTS = [{"text": "Hm.", "thought": True}, {"text": "Yes"}]
RESPONSES_ITEMS = [
    {"type": "reasoning", "summary": []},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Yes"}]},
]


@pytest.fixture
def review(cli):
    def review(*arguments):
        flush_all()
        return cli("review", "a.eval.yaml", *arguments)

    return review


@pytest.fixture
def fill(review, write):
    """Queues these answers by their questions, and gives the queue and each question's id."""

    def fill(answers, **keys):
        write("a.eval.yaml", dump({"model": "openai:small", **keys}))
        write("logs.jsonl", [{"input": asked, "output": it} for asked, it in answers.items()])
        assert review("--from", "logs.jsonl").code == 0
        return queue(), {item.input: item.id for item in queue().items()}

    return fill


def dump(keys):
    return "".join(f"{key}: {json.dumps(value)}\n" for key, value in keys.items())


def queue():
    return Queue(one_suite("a.eval.yaml"))


def cases():
    return {case.input: case.expect for case in sampling.existing_cases(one_suite("a.eval.yaml"))}


def without_spaces(text):
    """Each word as one Han character, with nothing between them."""
    words = re.findall(r"\w+", text.lower())
    return "".join(chr(0x4E00 + crc32(word.encode()) % 3000) for word in words)


@pytest.mark.parametrize(
    ("share", "common", "written"), [(0.8, 1, str), (0.8, 10, str), (0.8, 1, without_spaces)]
)
def test_rare_intents_are_seen(data, review, write, share, common, written):
    with (data / "banking77/test.csv").open(newline="", encoding="utf-8") as file:
        rows = [(row["text"], row["category"]) for row in csv.DictReader(file)]
    chance = random.Random(1)
    top = chance.sample(sorted({intent for _, intent in rows}), common)
    copied = [row for row in rows if row[1] in top]
    for text, intent in chance.choices(copied, k=round(len(rows) * share / (1 - share))):
        opening = chance.choice(["", "Hi, ", "Hello. ", "Please help: "])
        closing = chance.choice(["", "Thanks", "Thank you.", "asap"])
        rows.append((f"{opening}{text} {closing} ref {chance.randrange(10**5)}", intent))
    chance.shuffle(rows)
    write("logs.jsonl", [{"input": written(text), "output": intent} for text, intent in rows])
    write("a.eval.yaml", "prompt: Name the intent.")

    items = review("--from", "logs.jsonl", "--sample", 100, "--json", "-").json["items"]
    intents = {item["output"] for item in items}
    assert len(items) == 100 and len(intents) >= 45 and intents & {*top}
    assert len({intent for _, intent in rows[:100]}) < 35


def test_a_flood_of_one_wording_crowds_nothing_out(review, write, monkeypatch):
    monkeypatch.setattr(sampling, "POOL", 10)
    rare = ["Close my account", "Do you ship to Peru?", "I was charged twice"]
    asked = [f"Where is order {n}-{n**5:x}?" for n in range(2000)] + rare
    random.Random(1).shuffle(asked)
    write("logs.jsonl", [{"input": text, "output": "ok"} for text in asked])
    write("a.eval.yaml", "prompt: Be brief.")
    review("--from", "logs.jsonl", "--sample", 4)
    assert {item.input for item in queue().items()} > {*rare}


def test_logs_are_masked_and_distinct_and_nothing_comes_twice(review, write, project):
    write("a.eval.yaml", "cases: [{input: Known, expect: x}]\ntrace: {redact: ['ORD-\\d+']}")
    write(
        "logs.csv",
        """\
        id,customer,Message,Bot reply
        1,Pat Doe,Mail pat@example.org about ORD-1,Sent to pat@example.org
        1,Sam Roe,mail sam@example.org  about ORD-22,Sent
        2,Pat Doe,known,x
        3,Pat Doe,,x
        4,Pat Doe,Hello,Hi
        """,
    )
    arguments = ("--from", "logs.csv", "--input", "message", "--output", "Bot reply")
    ran = review(*arguments)
    assert "Queued 2 distinct requests from 5 rows" in ran.out and "2 waiting" in ran.out
    assert "1 already a case" in ran.out and "1 with no input" in ran.out
    asked = {item.input.lower().replace("  ", " "): item for item in queue().items()}
    assert asked.keys() == {"hello", "mail [email] about [redacted]"}
    stored = b"".join(path.read_bytes() for path in project.glob(".evalship/review.db*"))
    assert not re.search(rb"example\.org|ORD-|Doe|Roe", stored)
    assert not (project / ".evalship/review.db").stat().st_mode & 0o077

    decide(queue(), asked["hello"].id, "drop")
    assert "Queued 0" in review(*arguments).out
    assert cases() == {"Known": "x"}


@pytest.mark.parametrize(
    ("row", "arguments"),
    [
        ({"query": "Hi", "response": "Yes"}, ""),
        ({"input": "Hi", "response": {"candidates": [{"content": {"parts": GEMINI_PARTS}}]}}, ""),
        ({"input": "Hi", "response": {"object": "response", "output": RESPONSES_ITEMS}}, ""),
        ({"a": {"q": "Hi"}, "b": [{"text": "Yes"}]}, "--input a.q --output b.0.text"),
        ({"input": "Hi", "response": {"choices": [{"message": {"content": "Yes"}}]}}, ""),
        ({"messages": [{"role": "user", "content": "Hi"}, {"role": "bot", "content": "Yes"}]}, ""),
    ],
)
def test_logs_as_tools_export_them(review, write, row, arguments):
    write("a.eval.yaml", "prompt: Be brief.")
    write("logs.jsonl", [{"event": "started", "check": 1}, row])
    assert review("--from", "logs.jsonl", *arguments.split()).code == 0
    [item] = queue().items()
    assert (item.input, item.output) == ("Hi", "Yes")


def test_after_a_restart_undo_takes_the_latest_verdict(fill):
    waiting, _ = fill({"Hi": "Yes", "Ho": "No"})
    first, second = waiting.items()
    for item in (second, first):
        decide(waiting, item.id, "ok")
    assert to_undo(Review(queue()).entries(), "").key == first.id


def test_a_logged_error_is_no_answer(fill):
    waiting, _ = fill({"Hi": {"error": {"message": "Rate limit reached"}}, "Ho": "Yes"})
    assert {item.output for item in waiting.items()} == {"", "Yes"}


def test_what_no_reviewer_sees_is_masked_or_left_out(review, write):
    write("a.eval.yaml", "prompt: '{{ context }} {{ input }}'")
    photo = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    rest = {"output": "Yes", "context": [{"id": "inbox/pat@example.org", "text": "Hello"}]}
    inputs = ("Hi", [{"role": "user", "content": [{"type": "text", "text": "My passport"}, photo]}])
    write("logs.jsonl", [{"input": input, **rest} for input in inputs])
    assert "1 with attachments" in review("--from", "logs.jsonl").out
    [item] = queue().items()
    assert item.context[0].id == "inbox/[email]"


def test_an_input_of_fields_gives_the_prompt_only_its_variables(review, write):
    write("a.eval.yaml", "prompt: 'Answer: {{ q }}'")
    write("logs.jsonl", [{"input": {"q": "Hi", "customer": "Pat Doe"}, "output": "Yes"}])
    review("--from", "logs.jsonl")
    assert [item.asked for item in queue().items()] == ["q: Hi"]


def test_logged_instructions_stay_out_of_a_suite_that_has_its_own(review, write):
    write("a.eval.yaml", "prompt: [system: Be brief.]")
    chats = (
        [{"role": "system", "content": f"Today is day {day}."}, {"role": "user", "content": "Hi"}]
        for day in (1, 2)
    )
    write("logs.jsonl", [{"messages": chat, "output": "Yes"} for chat in chats])
    review("--from", "logs.jsonl")
    assert [item.input for item in queue().items()] == ["Hi"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--from logs.csv", 'with --input. The columns are "when", "said"'),
        ("--from logs.csv --input sayd", "Check --input"),
        ("--from logs.csv --input said --output nope", "Check --output"),
        ("--from logs.csv --input said", "city"),
        ("--from nope.csv", "there is no nope.csv"),
        ("--traces 7d", "no production traces"),
        ("--sample 5", "Add --from"),
    ],
)
def test_mistakes_queue_nothing(review, write, project, arguments, said):
    write("a.eval.yaml", "prompt: '{{ input }} in {{ city }}'")
    write("logs.csv", "when,said\n1,Hi\n")
    ran = review(*arguments.split())
    assert ran.code == 2 and said in ran.err
    assert "is empty" in review().out and not (project / ".evalship/review.db").exists()


def test_damaged_lines_of_a_log_are_counted_and_the_rest_is_read(review, write):
    write("a.eval.yaml", "prompt: Be brief.")
    write("logs.jsonl", '{"input": "Hi", "output": "x"}\n{"input": "\\ud83d"}\nboot\n{"input": "cu')
    ran = review("--from", "logs.jsonl")
    assert "Queued 1 " in ran.out and "3 that cannot be read, the first at logs.jsonl:2" in ran.out


def test_a_prompt_that_takes_a_variable_gets_one(review, write, cli, server):
    write("a.eval.yaml", "model: openai:small\nprompt: 'Sort {{ text }}'\ncases: a.csv")
    write("a.csv", "text,expect,notes\nold,ok,mine\n")
    write("logs.csv", "at,said,output\n1,new,ok\n2,old,ok\n")
    assert "1 already a case" in review("--from", "logs.csv", "--input", "said").out
    decide(queue(), queue().items()[0].id, "ok")
    assert Path("a.csv").read_text().endswith("\nnew,ok,\n")
    assert cli("run", "a.eval.yaml").code == 0


@pytest.mark.parametrize("name", [None, [], "a.csv", "a.json", "a.jsonl", "a.yaml"])
def test_any_run_of_verdicts_leaves_just_their_cases(fill, cli, server, name):
    asked = ["one", 'a "two", too', "=3\nlines", "one more"]
    items, ids = fill(dict.fromkeys(asked, "ok"), **({} if name is None else {"cases": name}))
    chance, wanted = random.Random(2), {}
    for _ in range(25):
        input = chance.choice(asked)
        verdict, expect = chance.choice(
            [("ok", None), ("wrong", "no"), ("wrong", "a, b"), ("drop", None), (None, None)]
        )
        decide(items, ids[input], verdict, expect)
        wanted[input] = expect or (verdict == "ok" and "ok")
        assert cases() == {input: expect for input, expect in wanted.items() if expect}
    decide_all(items, [Decision(id, "ok") for id in ids.values()])
    assert cli("run", "a.eval.yaml", "--json", "-").suite["passed"] == 4


@pytest.mark.parametrize(
    ("checks", "answer", "expect"),
    [
        (["equals", {"one_of": ["Yes", "No"]}], "yes.", "Yes"),
        (["number"], "42", "42"),
        ([{"equals": None, "extract": "Answer: (.*)"}], "Hm. Answer: b", "b"),
        ([{"equals": None, "at": "a"}], '```json\n{"a": 1}\n```', {"a": 1}),
        (["tool_calls"], [CALL], [{"name": "refund", "arguments": {"n": 2}}]),
    ],
)
def test_an_approved_answer_becomes_what_the_checks_expect(fill, checks, answer, expect):
    items, ids = fill({"q": answer}, checks=checks, cases=[])
    assert decide(items, ids["q"], "ok") == decide(items, ids["q"], "OK ")
    assert cases() == {"q": expect}


def test_a_refused_verdict_writes_nothing_and_stops_no_other(fill):
    answers = {"a": "pat@example.org", "b": "", "c": "maybe", "d": "no", "e": "no", "f": "no"}
    items, ids = fill(answers, checks=["equals", {"one_of": ["yes", "no"]}], cases=[])
    assert "[email]" in why_not_ok(items, items.get(ids["a"]))
    given = [*((name, "ok") for name in "abc"), ("d", "wrong"), ("e", "ok", "yes"), ("f", "ok")]
    *refused, _ = decide_all(items, [Decision(ids[name], *rest) for name, *rest in given])
    reasons = ["[email]", "no answer", "not one of", "blank", "a correction"]
    assert all(why in error.message for why, error in zip(reasons, refused, strict=True))
    assert cases() == {"f": "no"} and len(items.waiting()) == 5


def test_a_case_that_someone_edited_or_wrote_is_never_removed(fill, write):
    items, ids = fill({"a": "x", "b": "x", "c": "x"}, cases="a.csv")
    decide(items, ids["a"], "ok")
    write("a.csv", mine := "input,expect\na,mine\nb,x\nc,mine\n")
    for name, verdict in [("a", "drop"), ("c", "ok")]:
        with pytest.raises(UsageError, match=r"a\.csv"):
            decide(items, ids[name], verdict)
    decide(items, ids["b"], "ok")
    decide(items, ids["b"], "drop")
    assert Path("a.csv").read_text() == mine


def test_verdicts_on_free_text_become_labels(fill):
    items, ids = fill({"a": "Kind.", "b": "Rude."}, checks=[{"max_words": 9}], cases=[])

    def grades():
        return {label.output: label.label for label in read_labels(Path("a.audit.jsonl"))}

    decide_all(items, [Decision(ids["a"], "ok"), Decision(ids["b"], "ok")])
    assert decide(items, ids["b"], "wrong", note="Too curt").note == "Too curt"
    assert grades() == {"Kind.": "PASS", "Rude.": "FAIL"} and cases() == {"a": None, "b": None}
    decide(items, ids["a"], "drop")
    assert grades() == {"Rude.": "FAIL"} and cases() == {"b": None}


def test_two_processes_approve_each_item_once(fill):
    items, ids = fill({f"question {'x' * n}": "ok" for n in range(1, 21)})
    code = """if True:
        from evalship.review.queue import Queue
        from evalship.review.verdicts import decide
        from evalship.suite import one_suite
        queue = Queue(one_suite("a.eval.yaml"))
        for item in queue.items():
            decide(queue, item.id, "ok")"""
    both = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(2)]
    assert [process.wait(60) for process in both] == [0, 0]
    assert len(Path("a.jsonl").read_text().splitlines()) == len(ids) and not items.waiting()


def test_a_newer_queue_is_refused(fill, review):
    fill({"a": "x"})
    db = sqlite3.connect(".evalship/review.db")
    db.execute("PRAGMA user_version = 99")
    db.close()
    assert "newer evalship" in review().err


@pytest.mark.parametrize("calls", [1, 2])
def test_traces_are_queued_and_erased_with_their_user(
    server, write, review, cli, project, engine, calls
):
    write("a.eval.yaml", "model: openai:small\nprompt: 'Say {{ input }}'\ncases: []")
    client = evalship.Client.from_suite("a.eval.yaml")
    for user, asked in [("u1", "my zebra"), ("u1", "My  zebra"), ("u2", "to pat@example.org")]:
        with evalship.step("app", user=user):
            for _ in range(calls):
                client.ask(asked)
    assert "Queued 2 distinct requests from" in review("--traces", "7d").out

    assert "1 request from the queue" in cli("traces", "--user", "u1", "--erase").out
    [item] = queue().items()
    assert (item.input, item.output) == ("to [email]", "ok")
    assert not any(b"zebra" in path.read_bytes() for path in project.glob(".evalship/review.db*"))
    decide(queue(), item.id, "ok")
    assert cli("run", "a.eval.yaml").code == 0


def test_an_agents_run_is_queued_as_the_app_was_called(server, write, review, cli):
    write("inner.eval.yaml", "model: openai:small")
    write("a.eval.yaml", "target: {python: 'app.py:answer'}\ncases: []")
    write("app.py", "def answer(question):\n    return 'Done: ok'")
    client = evalship.Client.from_suite("inner.eval.yaml")

    @evalship.step
    def answer(question):
        return "Done: " + client.ask(f"Plan for {question}").text

    answer("Refund me")
    assert review("--traces", "1h").code == 0
    decide(queue(), queue().items()[0].id, "ok")
    assert cases() == {"Refund me": "Done: ok"} and cli("run", "a.eval.yaml").code == 0


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_suite_of_recorded_outputs_gets_the_output_too(fill, cli, name):
    items, ids = fill({"a": "yes", "b": "yes"}, target={"recorded": "said"}, cases=name)
    decide_all(items, [Decision(ids["a"], "ok"), Decision(ids["b"], "wrong", "no")])
    ran = cli("run", "a.eval.yaml", "--json", "-").suite["cases"]
    assert {case["input"]: case["passed"] for case in ran} == {"a": True, "b": False}
