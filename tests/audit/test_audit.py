import json
import re
import sys
import time
from collections import Counter
from random import Random

import pexpect
import pytest
from msgspec.structs import replace

from evalship.evals.judges.agreement import ErrorRates
from evalship.evals.judges.labels import Drawn, Label
from judged import POLITE
from scripted import error

# The judge passes what says "thanks". People also fail the sarcasm, and pass "cheers".
OUTPUTS = ["thanks"] * 14 + ["thanks a lot"] * 2 + ["go away"] * 3 + ["cheers"]
ROWS = [
    {"input": f"q{at}", "output": text, "label": "PASS" if text in ("thanks", "cheers") else "FAIL"}
    for at, text in enumerate(OUTPUTS)
]


def by_thanks(call):
    return "Secret reasoning.\n" + ("PASS" if "thanks" in call.text else "FAIL")


@pytest.fixture
def saved(project):
    path = project / "a.audit.jsonl"
    return lambda: [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.fixture(scope="module")
def natural_questions(data):
    rows = map(json.loads, (data / "judge/nq301_gpt4.jsonl").read_bytes().splitlines())
    return [{**row, "said": re.match(r"(?i)(yes|no)\b", row["judge_raw"])} for row in rows]


def test_recorded_gpt4_verdicts_give_the_published_agreement(
    cli, suite, server, write, natural_questions
):
    def replay(call):
        row = by_id[re.search(r"row (\S+)\?\n", call.text)[1]]
        verdict = row["said"] and {"yes": "PASS", "no": "FAIL"}[row["said"][1].lower()]
        return f"{row['judge_raw']}\n{verdict or ''}"

    by_id = {str(row["id"]): row for row in natural_questions}
    server.reply = replay
    labels = [
        {key: row[key] for key in ("input", "expect", "output")}
        | {"row": id, "label": "PASS" if row["human"] else "FAIL"}
        for id, row in by_id.items()
    ]
    path = suite(judge={"question": "Is it right in row {{ row }}?"})
    (found,) = cli("audit", path, "--labels", write("l.jsonl", labels), "--json", "-").json[
        "judges"
    ]
    counts = ("labelled", "true_pass", "false_pass", "false_fail", "true_fail", "unreadable")
    assert [found[key] for key in counts] == [1489, 676, 86, 140, 587, 10]
    assert (round(found["agreement"], 4), round(found["kappa"], 4)) == (0.8482, 0.6958)


def test_the_corrected_rate_of_a_small_audit_covers_the_human_rate(natural_questions):
    pools = {"PASS": [], "FAIL": []}
    for row in natural_questions:
        verdict = "PASS" if row["said"] and row["said"][1].lower() == "yes" else "FAIL"
        label = "PASS" if row["human"] else "FAIL"
        pools[verdict].append(
            Label(format=1, judge="", id="", output="", label=label, verdict=verdict)
        )
    random, covered = Random(1), 0
    for _ in range(100):
        labels = [
            replace(label, drawn=Drawn(verdict, len(pool) / 1489))
            for verdict, pool in pools.items()
            for label in random.sample(pool, 25)
        ]
        _, (low, high) = ErrorRates(labels).corrected(762 / 1489)
        covered += low <= 816 / 1489 <= high
        assert high - low < 0.35
    assert covered >= 90


def test_an_audit_that_saw_no_error_gives_the_exact_bound(cli, suite, server, write):
    server.reply = by_thanks
    rows = [{"input": f"q{at}", "output": "go away", "label": "FAIL"} for at in range(40)]
    ran = cli("audit", suite(), "--labels", write("l.jsonl", rows), "--json", "-")
    (found,) = ran.json["judges"]
    exact = 1 - 0.025 ** (1 / 40)
    assert found["false_pass_interval"] == pytest.approx([0, exact], abs=0.01)
    assert found["agreement_interval"] == pytest.approx([1 - exact, 1], abs=0.01)
    assert found["false_fail_interval"] == [0, 1]


@pytest.mark.parametrize(("size", "rate", "is_drawn"), [(40, 0.05, False), (25, 0.1, True)])
def test_the_intervals_hold_for_a_judge_that_rarely_errs(size, rate, is_drawn):
    """The judge passes a share `rate` of what people fail, or of what it passes if drawn."""

    def label(label, verdict):
        drawn = Drawn(verdict, 0.5) if is_drawn else None
        return Label(
            format=1, judge="", id="", output="", label=label, verdict=verdict, drawn=drawn
        )

    random, covered = Random(1), 0
    audits = Counter(sum(random.random() < rate for _ in range(size)) for _ in range(5000))
    for errors, times in audits.items():
        labels = [label("FAIL", "PASS")] * errors + [label("PASS", "PASS")] * (size - errors)
        labels += [label("FAIL", "FAIL")] * (size if is_drawn else size - errors)
        low, high = ErrorRates(labels).agreement().false_pass_interval
        covered += times * (low <= (rate / (1 + rate) if is_drawn else rate) <= high)
    assert covered >= 0.95 * 5000


def test_suites_that_share_a_name_do_not_share_labels(cli, suite, server, write, project):
    server.reply = by_thanks
    cli("audit", suite(OUTPUTS), "--labels", write("l.jsonl", ROWS))
    english = (project / "a.eval.yaml").rename(project / "a.en.eval.yaml")
    assert "with 20 labels" in cli("run", english).out  # Alone, it keeps the short name's file.

    (project / "a.audit.jsonl").unlink()
    french = write("a.fr.eval.yaml", english.read_text())
    cli("audit", english, "--labels", "l.jsonl")
    assert "with 20 labels" in cli("run", english).out
    assert "not audited" in cli("run", french).out
    (project / "a.en.audit.jsonl").rename(project / "a.audit.jsonl")
    assert "not audited" in cli("run", french).out


def test_reports_give_the_agreement_and_the_corrected_score(cli, suite, server, write):
    server.reply = by_thanks
    path = suite(OUTPUTS)
    ran = cli("audit", path, "--labels", write("l.jsonl", ROWS))
    assert re.search(r"agreement +85%", ran.out)
    assert "2 of the 5 labelled FAIL" in ran.out
    assert ran.out.count("thanks a lot") == 2
    out = cli("run", path).out
    assert "16 of 20 cases passed" in out
    assert "85% agreement with 20 labels" in out
    assert "errors, 75% of cases pass" in out


def test_a_changed_judge_is_scored_again_on_the_same_labels(cli, suite, server, write):
    server.reply = by_thanks
    cli("audit", suite(OUTPUTS), "--labels", write("l.jsonl", ROWS))
    path = suite(OUTPUTS, judge={"model": "openai:lenient"})
    server.reply = "PASS"
    assert "not audited since it changed" in cli("run", path).out
    (found,) = cli("audit", path, "--json", "-").json["judges"]
    assert (found["labelled"], found["false_pass"], found["kappa"]) == (20, 5, pytest.approx(0))
    assert "75% agreement" in cli("run", path).out


def test_an_outage_loses_no_label_and_blames_no_judge(cli, suite, server, write, saved):
    server.reply = by_thanks
    cli("audit", suite(), "--labels", write("l.jsonl", ROWS))
    before, server.reply = saved(), error(503)
    assert cli("audit", suite(judge={"question": "Is it kind?"})).code == 3
    assert saved() == before


def test_labels_may_grade_several_outputs_of_one_case(cli, suite, server, write, saved):
    server.reply = "PASS"
    file = write("l.csv", "ID,input,output,label\n7,q,Thanks,PASS\n7,q,Go away,FAIL\n")
    (found,) = cli("audit", suite(), "--labels", file, "--json", "-").json["judges"]
    assert (found["labelled"], found["false_pass"]) == (2, 1)
    assert [label["id"] for label in found["disagreements"]] == ["7"]


@pytest.mark.parametrize("name", ["input", "text"])
def test_labels_need_not_have_the_columns_that_the_suite_names(cli, suite, server, write, name):
    server.reply = "PASS"
    file = write("l.jsonl", [{name: "Is it late?", "output": "Sorry.", "label": "PASS"}])
    path = suite(columns={"input": "text", "expect": "category"})
    assert cli("audit", path, "--labels", file).code == 0
    assert "Is it late?" in server.calls[0].text


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("Good", "bad."),
        ("correct", "WRONG"),
        ("👍🏽", "👎"),
        ("✔️", "❌"),
        ("1.0", "0.0"),
        ("y", "n"),
    ],
)
def test_labels_are_read_as_people_write_them(cli, suite, server, write, saved, good, bad):
    server.reply = "PASS"
    file = write("l.csv", f"input,output,label\na,b,{good}\nc,d,\ne,f,{bad}\ng,,n/a\n")
    assert "Left out 2 rows with no label yet" in cli("audit", suite(), "--labels", file).out
    assert [(row["input"], row["label"]) for row in saved()] == [("a", "PASS"), ("e", "FAIL")]


@pytest.mark.parametrize(
    ("keys", "header"),
    [
        ({"target": {"recorded": "Bot reply"}}, "Ticket,Team,Bot reply,Label"),
        ({"columns": {"expect": "label"}}, "Ticket,label,response,grade"),
        ({"columns": {"output": "Said", "label": "OK?"}}, "Ticket,Team,Said,OK?"),
    ],
)
def test_labels_may_use_the_suites_column_names(cli, suite, server, write, saved, keys, header):
    server.reply = "PASS"
    columns = {"input": "Ticket", "expect": "Team"} | keys.get("columns", {})
    file = write("l.csv", f"{header}\nLate?,post,Sorry.,bad\n")
    assert cli("audit", suite(**keys | {"columns": columns}), "--labels", file).code == 0
    fields = [[row[key] for key in ("input", "expect", "output", "label")] for row in saved()]
    assert fields == [["Late?", "post", "Sorry.", "FAIL"]]


def test_labels_are_read_by_other_tools_names_as_the_cases_are(cli, suite, server, write, saved):
    server.reply = "PASS"
    file = write("l.csv", "query,ground_truth,response,label\nLate?,Yes,Sorry.,good\n")
    path = suite(judge={"question": "correct"}, target=None, model="openai:writer")
    assert cli("audit", path, "--labels", file).code == 0
    assert [(row["input"], row["expect"]) for row in saved()] == [("Late?", "Yes")]


def test_only_what_the_judge_saw_is_saved(cli, suite, server, write, saved):
    server.reply = "PASS"
    row = {"input": [{"role": "user", "content": "Hi", "name": "a@example.com"}], "plan": "gold"}
    row |= {"email": "a@example.com", "output": "<think>a@example.com</think>Hello", "label": True}
    path = suite(judge={"question": "Does it suit {{ plan }}?"})
    assert cli("audit", path, "--labels", write("l.jsonl", [row])).code == 0
    [label] = saved()
    assert (label["vars"], label["output"]) == ({"plan": "gold"}, "Hello")
    assert "example.com" not in json.dumps(label)


def test_a_file_read_again_replaces_its_own_labels(cli, suite, server, write, saved):
    server.reply = by_thanks
    cli("audit", suite(), "--labels", write("old.jsonl", ROWS[:2]))
    cli("audit", suite(), "--labels", write("l.jsonl", ROWS[2:]))
    cli("audit", suite(), "--labels", write("l.jsonl", ROWS[-1:]))
    assert [row["input"] for row in saved()] == ["q0", "q1", "q19"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("input,output,label\na,b,PASS\nc,d,maybe\n", 'l.csv:3: "label" is "maybe"'),
        ("input,output\na,b\n", 'l.csv:2: this row has no "label"'),
        ("input,label\na,PASS\n", '"output"'),
        ("input,output,label\na,b,\n", "no row has a label yet"),
        ("input,output,label,judge\na,b,PASS,rude\n", '"judge" is polite'),
    ],
)
def test_bad_labels_are_refused_before_any_call(cli, suite, server, write, content, message):
    ran = cli("audit", suite(), "--labels", write("l.csv", content))
    assert (ran.code, server.calls, message in ran.err) == (2, [], True)


@pytest.mark.parametrize(
    ("content", "message"), [("<<<<<<< HEAD", "not a label"), ('{"format": 3}', "newer evalship")]
)
@pytest.mark.parametrize("command", ["run", "audit"])
def test_a_damaged_audit_file_is_named(cli, suite, server, write, command, content, message):
    write("a.audit.jsonl", content)
    ran = cli(command, suite())
    assert (ran.code, server.calls) == (2, [])
    assert "a.audit.jsonl:1: " in ran.err and message in ran.err


def test_grading_needs_a_terminal(cli, suite, server):
    ran = cli("audit", suite())
    assert (ran.code, server.calls, "--labels" in ran.err) == (2, [], True)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_an_audit_in_a_terminal_is_blind_even_and_can_be_resumed(suite, server, saved):
    server.reply = by_thanks
    path = suite([{"output": f"{text}\x1b[2J", "card": "4111"} for text in OUTPUTS])

    def start(*more):
        command = ["-m", "evalship", "audit", str(path), "--count", "8", *more]
        return pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=60)

    def shown(terminal, number):
        terminal.expect_exact("[q] stop ")
        assert f"polite: {number} of 8" in terminal.before
        assert not re.search(r"Secret|\x1b\[2J", terminal.before)
        return re.search(r"q\d+", terminal.before)[0]

    def grade(terminal, number):
        row = ROWS[int(shown(terminal, number)[1:])]
        terminal.send(row["label"][0].lower())

    terminal = start()
    grade(terminal, 1)
    mistaken = shown(terminal, 2)
    terminal.send("p")
    time.sleep(0.4)
    terminal.send("p")  # A double press must not label the next output.
    shown(terminal, 3)
    terminal.send("u")
    assert shown(terminal, 2) == mistaken
    terminal.sendintr()
    terminal.expect(pexpect.EOF)
    assert (terminal.wait(), len(saved())) == (130, 1)

    terminal = start()
    for number in range(2, 9):
        grade(terminal, number)
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0
    assert len(server.calls) == 20
    rows = saved()
    assert not any("vars" in row for row in rows)
    assert sorted(row["verdict"] for row in rows) == ["FAIL"] * 4 + ["PASS"] * 4
    agreed = sum(
        {"PASS": 0.8, "FAIL": 0.2}[row["verdict"]] / 4 * (row["label"] == row["verdict"])
        for row in rows
    )
    assert re.search(rf"agreement +{agreed:.0%}", terminal.before)

    terminal = start("--change")
    terminal.expect_exact("to change")
    assert "Secret" not in terminal.before
    terminal.sendline("3")
    shown(terminal, 3)
    other = {"PASS": "FAIL", "FAIL": "PASS"}[rows[2]["label"]]
    terminal.send(other[0].lower())
    terminal.expect(pexpect.EOF)
    assert saved() == [*rows[:2], {**rows[2], "label": other}, *rows[3:]]


def test_a_judge_is_scored_on_the_labels_of_reviews(cli, suite, server, write, saved):
    server.reply = by_thanks
    rows = [
        {"format": 1, "judge": "", "id": f"r{at}", "source": "review", "vars": {"card": 1}} | row
        for at, row in enumerate(ROWS)
    ]
    write("a.audit.jsonl", rows)
    judges = [POLITE, {**POLITE, "name": "kind"}]
    assert "--judge NAME" in cli("audit", suite(judges=judges)).err
    (found,) = cli("audit", suite(judges=judges), "--judge", "kind", "--json", "-").json["judges"]
    assert (found["labelled"], found["false_pass"], found["false_fail"]) == (20, 2, 1)
    assert "lack what this judge reads" in cli("audit", suite(judge={"question": "correct"})).err
    assert re.search(r"agreement +85%", cli("audit", suite()).out)
    assert "85% agreement with 20 labels" in cli("run", suite()).out
    assert [row for row in saved() if not row["judge"]] == rows
