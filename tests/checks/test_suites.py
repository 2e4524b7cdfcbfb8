"""Checks as suites write them, through the command line."""

import asyncio
import threading
from pathlib import Path

import jsonschema
import pytest
import yaml

import evalship
from evalship.checks import KINDS, build_check, check_schema, grade
from evalship.core.transcript import Transcript

BIG_BENCH_HARD = {
    "boolean_expressions": (221, 232),
    "causal_judgement": (119, 101),
    "date_understanding": (159, 218),
    "dyck_languages": (117, 142),
    "multistep_arithmetic_two": (3, 119),
    "object_counting": (113, 233),
    "penguins_in_a_table": (97, 116),
    "ruin_names": (188, 171),
    "sports_understanding": (182, 244),
    "word_sorting": (126, 101),
}


@pytest.mark.parametrize("task", BIG_BENCH_HARD)
def test_the_published_big_bench_hard_scores_reproduce(run, data, task):
    def passed(check, style):
        return run([check], str(data / f"bbh/{task}.{style}.jsonl"), "--json", "-").suite["passed"]

    last_answer = {"equals": None, "extract": "(?s)^(?:.*the answer is )?(.*)"}
    assert (passed("equals", "direct"), passed(last_answer, "cot")) == BIG_BENCH_HARD[task]


@pytest.mark.parametrize(
    ("system", "published"),
    [
        ("6b_finetuning", 286),
        ("6b_verification", 515),
        ("175b_finetuning", 458),
        ("175b_verification", 742),
    ],
)
def test_the_published_gsm8k_scores_reproduce(run, data, system, published):
    ran = run(
        [{"number": None, "extract": "(?m)^A: (.*)"}],
        str(data / "gsm8k/example_model_solutions.jsonl"),
        *("--json", "-"),
        recorded=f"{system}.solution",
        columns={"expect": "ground_truth"},
    )
    assert (ran.suite["passed"], ran.suite["total"]) == (published, 1319)


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ("equal", 'unknown check "equal". Did you mean "equals"?'),
        ({"number": 1, "withn": 2}, 'unknown option "withn". Did you mean "within"?'),
        ({"equals": None, "within": 2}, '"equals" has no option "within"'),
        ({"json": None, "max_words": 2}, "two checks"),
        ({"at": "a"}, '"at" is an option'),
        ("one_of", "needs an argument, as in `one_of: [positive, negative]`"),
        ({"forbid": []}, "needs an argument"),
        ({"forbid": ["a", ""]}, "has a blank item"),
        ({"forbid": "\u200b"}, "is blank"),
        ({"forbid": "cheap, free"}, "may be one phrase or several"),
        ({"json": False}, "takes no argument"),
        ({"max_words": "many"}, "Give a plain number of words"),
        ({"max_latency": "500ms"}, "Give a plain number of seconds"),
        ({"equals": None, "exact": "maybe"}, '"exact" cannot be "maybe"'),
        ({"regex": "(a"}, "is not a regular expression"),
        ({"equals": None, "at": "a b"}, "is not a JMESPath"),
        ({"json": None, "unless": "sorry|"}, "matches every reply"),
        ({"schema": {"type": "text"}}, "is not a valid JSON Schema"),
        ({"schema": {"pattern": "(a"}}, "is not a regular expression"),
        ({"schema": {"name": "string"}}, "every reply would pass"),
        ({"schema": {"type": "object", "requried": ["a"]}}, 'Did you mean "required"?'),
        ({"one_of": {"file": "nowhere.txt"}}, "cannot read"),
        ({"contains": "{{ custmer }}"}, 'unknown variable "custmer". Did you mean "customer"?'),
        ({"contains": "{{ note }}"}, '"note" is blank'),
    ],
)
def test_a_check_that_cannot_work_is_refused_with_its_line(run, check, message):
    ran = run([check], [{"input": "a", "expect": "b", "output": "b", "customer": "c", "note": ""}])
    assert ran.code == 2
    assert message in ran.err
    assert "a.eval.yaml:" in ran.err


def test_arguments_come_from_files_and_columns(run, write):
    write("labels.txt", "\ufeffyes\r\n\r\nno \r\n".encode())
    write("shape.yaml", "enum: [no]")
    write("cases.csv", 'input,output,banned,limit\n{{ 6*9 }},no,"[""x"", ""y""]",1\nb,no,NO,0\n')
    checks = [
        {"one_of": {"file": "labels.txt"}},
        {"forbid": "{{ banned }}"},
        {"max_words": "{{ limit }}"},
    ]
    good, bad = run(checks, "cases.csv", "--json", "-").suite["cases"]
    assert good["passed"]
    assert bad["reason"] == 'forbid: says "NO", which is forbidden; max_words: 1 word, limit 0'
    assert run([{"schema": "shape.yaml"}], [{"input": "a", "output": '"no"'}]).code == 0


@pytest.mark.real
def test_similar_passes_a_paraphrase_and_fails_another_topic_by_default(run):
    outputs = ["A refund takes five working days.", "Our office is in Lisbon."]
    expect = "Refunds take five business days"
    cases = [{"input": "When?", "expect": expect, "output": output} for output in outputs]
    found = run(["similar"], cases, "--json", "-").suite["cases"]
    assert [case["outcome"] for case in found] == ["ok", "wrong_answer"]


def test_a_changed_file_changes_the_fingerprint(write):
    def fingerprint(labels):
        write("labels.txt", labels)
        return build_check({"one_of": {"file": "labels.txt"}}, folder=Path()).fingerprint

    assert fingerprint("a\nb") == fingerprint("a\r\nb\r\n") != fingerprint("a\nc")


@pytest.mark.parametrize(
    ("spec", "is_guard"),
    [
        ({"forbid": "{{ rival }}"}, True),
        ({"regex": "^{{ expect }}"}, False),
        ({"one_of": ["{{ expect | upper }}", "a"]}, False),
        ({"contains": "a"}, False),
        (lambda output, context: True, True),
        (lambda output, expect=None: True, False),
    ],
)
def test_a_check_that_reads_the_answer_never_guards(spec, is_guard):
    assert build_check(spec, folder=Path()).is_guard is is_guard


@pytest.mark.parametrize("spec", [{"forbid": "{{ rival }}"}, lambda output, rival: True])
def test_a_guard_whose_variable_is_absent_lets_nothing_through(spec):
    (found,) = asyncio.run(grade([build_check(spec, folder=Path())], Transcript("a"), 1))
    assert not found.passed
    assert 'unknown variable "rival"' in found.reason


def test_a_python_check_gets_what_it_names(run, write):
    write(
        "named_checks.py",
        """
        async def fits(output, expect, input, context, tool_calls, tone, absent=3):
            return False, repr([output, expect, input, context[0].text, tool_calls, tone, absent])
        """,
    )
    case = {"input": "i", "expect": "e", "output": "o", "context": ["c"], "tone": "t"}
    (found,) = run([{"python": "named_checks.py:fits"}], [case], "--json", "-").suite["cases"]
    assert found["outcome"] == "wrong_answer"
    assert found["reason"] == "fits: ['o', 'e', 'i', 'c', [], 't', 3]"


@pytest.mark.parametrize("result", [None, "FAIL", 0.1, 1, [True], ("yes", "reason"), {"a": 1}])
def test_a_python_check_passes_only_by_saying_true(verdict, result):
    found = verdict(lambda output: result, "a")
    assert (found.outcome, "Return True, False" in found.reason) == ("crashed", True)


def test_a_python_check_that_raises_fails_its_case_alone():
    cases = [{"input": "0"}, {"input": "1"}]
    result = evalship.evaluate(str, cases, checks=[lambda output: 1 / int(output) > 0])
    assert [case.outcome for case in result.cases] == ["crashed", "ok"]
    assert "ZeroDivisionError" in result.cases[0].reason


def test_a_python_check_that_hangs_is_left_behind(verdict):
    release = threading.Event()
    found = verdict(lambda output: release.wait(), "a", timeout=0.01)
    release.set()
    assert (found.outcome, "ran out of time" in found.reason) == ("crashed", True)


@pytest.mark.parametrize("name", KINDS)
def test_each_example_in_the_reference_is_a_check(name, write):
    write("invoice.schema.json", {"type": "object"})
    write("checks.py", "def is_polite(output): return True")
    spec = yaml.safe_load(f"{name}: {KINDS[name].example}")
    jsonschema.validate(spec, check_schema())
    assert build_check(spec, folder=Path(), embed=list).kind is KINDS[name]
