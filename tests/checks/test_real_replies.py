"""Replies as models write them: the right ones pass, and the wrong ones that look alike fail."""

import asyncio
import random
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import pytest

from evalship.checks import build_check, grade, normalise, stream_guard
from evalship.core.request import Chunk
from evalship.core.transcript import Transcript

# A reply, the values that it passes for, and the values that it must not.
AMOUNTS = [
    ("气温是-5度", [-5], [5]),
    ("零下5度", [-5], [5]),
    ("It is negative 5.", [-5], [5]),
    ("x = - 5", [-5], [5]),
    (r"-\$40", [-40], [40]),
    ("-**40**", [-40], [40]),
    (r"\boxed{7{,}250}", [7250], [250]),
    (r"So $\boxed{10\,000 \text{ km}}$ in 3 days.", [10000], [3, 0]),
    (r"\[ 42 \]", [42], []),
    (r"2\frac{1}{2}", [2.5], [10.5, 0.5, 2]),
    ("2½ cups", [2.5], [10.5, 2]),
    ("2 1/2 cups", [2.5], [0.5]),
    ("48 cm^2", [48], [2]),
    (r"48 \text{ cm}^{2}", [48], [2]),
    ("9.8 m/s²", [9.8], [2]),
    ("9.8 m s^-2", [9.8], [2, -2]),
    ("3 × 10^8 m/s", [3e8], [8, 3, 1e8]),
    (r"$1.6 \times 10^{-19}$ C", [1.6e-19], [-19, 1.6]),
    ("6.02×10²³", [6.02e23], [6.02]),
    ("10²", [100], [102, 10, 2]),
    ("-2^2", [-4], [4, 2]),
    (
        "$4,120 million at the end of FY2021",
        [4120, 4.12e9, "$4.12 billion"],
        [2021, "4120 billion"],
    ),
    ("$1,577 million for the fiscal year ended December 31, 2018.", [1577], [31, 2018]),
    ("It was 0.68 as of 30 June 2023, per the 10-K (page 45).", [0.68], [30, 2023, 10, 45]),
    ("The ratio is 1.73. This is from the 2019 annual report.", [1.73], [2019]),
    ("1.9% over FY2017-FY2019, as a 3-year average", [1.9, 0.019], [3, 2019, -2019]),
    ("Growth was 30.8% from 2016 to 2017.", [0.308], [2017]),
    ("It was 12% in Q2 of FY23, rounded to 2 decimal places.", [12], [2, 23]),
    ("$8.7 billion for 3M on 2018-12-31.", [8.7], [3, 31, 12]),
    ("It had 45 stores in 2021.", [45], [2021]),
    ("2021年的收入是1.2亿元（2022年3月5日）", [1.2e8], [2022, 5]),
    ("It costs $40 [2].", [40], [2]),
    ("It costs $40 [1, 3][^4]【5†L1-L3】 [Source 6]", [40], [3, 4, 5, 6]),
    ("It costs $40.²", [40], [2]),
    ("It costs $40² (https://example.org/7)", [40], [1600, 7]),
    ("It emits 12 t of CO2.", [12], [2, 12e12]),
    ("6.2%", [0.062, 6.2, "6.2%"], [62, 0.62]),
    ("6.2 percent", [0.062, 6.2], []),
    ("0.062", ["6.2%"], [6.2]),
    ("0.062%", [], ["6.2%"]),
    ("$1.2 million", [1200000, 1.2], [1200, "1.2 billion"]),
    ("$1.2M", [1200000], []),
    ("1.2 m", [1.2], [1200000]),
    ("0.5, or 50%", [0.5], []),
    ("It was $(1,577) million.", [-1577], [1577]),
    ("Net income was ($546 million).", [-546], [546]),
    ("a change of (3.2)%", [-3.2, -0.032], [3.2]),
    ("It is 7, not 5.", [7], [5]),
    ("It rose from 3 to 5.", [5], [3]),
    ("Apollo 11 landed in 1969.", [1969], [11]),
    ("He is 30. So he was born in 1990.", [1990], [30]),
    ("4 boxes of 500 hold a total of 2000.", [2000], [500]),
    ("They sold 12 boxes for 1500.", [1500], [12]),
    ("Add 3 fees, for a total of 2050.", [2050], [3]),
    ("Add 3 fees of $50, for a cost of 2050.", [2050], [3, 50]),
    ("It was $4,120 million for 2021, and is on page 45.", [4120], [2021, 45]),
    ("It had 45 retail stores on December 31, 2021.", [45], [31, 2021]),
    ("It had 45 stores at the end of 2021 (page 7).", [45], [2021, 7]),
    ("There were 45 of them in FY2021. See page 7.", [45], [2021, 7]),
    (r"\boxed{5} no wait, the answer is 7", [7], [5]),
    (r"\boxed{5}. Actually, it is 7.", [7], [5]),
    (r"\boxed{5} is the answer, for 7 days.", [5], [7]),
    (r"\boxed{1,234,567}", [1234567], []),
    ("The answer is 5!", [5], [120]),
    ("It costs $5! Enjoy.", [5], []),
    ("> 5", [5], []),
    ("2 + 3 => 5", [5], []),
    ("It had 45 employees for the year 2021.", [45], [2021]),
    ("It is on page 12.", [12], []),
    ("3 + 4, so the answer is [7]", [7], [4]),
    ("[42]", [42], []),
    ("It costs $40 million (1).", [40], [1]),
    ("<answer>42</answer>", [42], []),
    ("It scores 8 out of 10.", [8], [10]),
    ("$40 (up from $35) for the 52 weeks ended May 1, 2021", [40], [35, 52, 1]),
    ('{"total": 12.5}', [12.5], []),
    ("٣٫٥", [3.5], [5]),
    ("I don't know [2].", [], [2]),
    ("It is not in the Q2 10-K.", [], [2, 10]),
]
UNWORKED = [
    *("4!", "$4!$", "There are 4! ways.", r"\boxed{4!}", "<4", "It is ≤ 4", ">4", "p<0.5", ">= 4"),
    *(r"\boxed{2, 4}", r"\boxed{2,3,4}", r"\boxed{x = 2 \text{ and } y = 4}"),
    *(r"4\sqrt{2}", "4√2", "sqrt(2)", r"2\pi", "2π", r"\frac{\pi}{2}", r"\frac{4}{x}", "x^2"),
    *("2^n", "4^{1/2}", "(-4)^2", "2x", "x + 2", "2 + x", "4 + 2", "4 * 2", "4 × 2", "4 / 2"),
    *("2-4", "2–4 days", "2 to 4", "$2 million to $4 million", "between 2 and 4", "2 or 4"),
    *("It ranges from 2 to 4.", "4 ± 2", "x > 2", "4:2", "(4, 2)", "4 hours 2 minutes", "4万2"),
    *(
        r"0.\overline{2}",
        "log 2",
        "2 squared",
        "4^2^2",
        "4/0",
        "x = 4 or x = 2",
        "4 to the power of 2",
        r"\boxed{2\sqrt{2}}",
    ),
]


def passes(spec, text, **case):
    check = build_check(spec, folder=Path())
    return asyncio.run(grade([check], Transcript(text, **case), 1))[0].passed


@pytest.mark.parametrize(("output", "right", "wrong"), AMOUNTS)
def test_number_reads_the_amount_that_a_reply_gives(output, right, wrong):
    assert [value for value in right + wrong if passes("number", output, expect=value)] == right


@pytest.mark.parametrize("output", UNWORKED)
def test_number_fails_what_it_cannot_work_out_and_says_why(verdict, output):
    found = verdict("number", output, expect=[2, 4, -2, -4, 0.5])
    assert (found.outcome, ", which is " in found.reason) == ("wrong_answer", True)


@pytest.mark.parametrize(
    ("output", "last"),
    [
        ("It has 3 parts and starts on page 45.", 45),
        ("It has 3 parts. It starts on page 45.", 45),
        ("The 3 brothers arrived in 1969.", 1969),
        ("They sold 3 boxes for 1950.", 1950),
        ("It takes 3 days, so it is due on March 12.", 12),
    ],
)
def test_number_fails_two_bare_numbers_that_could_each_be_the_answer(verdict, output, last):
    assert (
        f"got 3 and then {last}, and either" in verdict("number", output, expect=[3, last]).reason
    )


def test_a_margin_in_points_is_not_a_margin_on_a_share():
    assert not passes({"number": 0, "within": 0.5}, "40%")
    assert not passes({"number": "6.2%", "within": 0.1}, "0.15")
    assert passes({"number": 0.042, "within": 0.001}, "4.19%")


def test_a_reply_passes_for_one_value_only_but_for_its_scale():
    rng = random.Random(1)
    pieces = [*"237  -.,/^()[]$%:²", "2021", " in ", "FY", " million", " or ", r"\frac{", "}{", "}"]
    figures = [sign * Decimal(n) for n in (2, 3, 7, 23, 2021, "0.02", 2000000) for sign in (1, -1)]
    checks = [build_check({"number": str(figure)}, folder=Path()) for figure in figures]

    async def passed(text):
        verdicts = await grade(checks, Transcript(text), 1)
        assert {verdict.outcome for verdict in verdicts} <= {"ok", "wrong_answer"}, text
        return [figure for figure, verdict in zip(figures, verdicts, strict=True) if verdict.passed]

    async def try_all():
        for _ in range(500):
            text = "".join(rng.choices(pieces, k=rng.randint(1, 7)))
            if len(values := await passed(text)) > 1:
                figure, scaled = values
                assert scaled / figure == (Decimal("0.01") if "%" in text else 10**6), text

    asyncio.run(try_all())


OPTIONS = "A. Herbs - no.\nB. Pills - no.\nC. Hygiene - yes.\nI. Rest - no.\n\n"


@pytest.mark.parametrize(
    ("output", "chosen"),
    [
        ("The answer is B.", "B"),
        ("b", "B"),
        ("**(C)** Hygiene, unlike B.", "C"),
        (OPTIONS + "The answer is (C).", "C"),
        (OPTIONS + "The correct answer is:\n\nThe answer is I.", "I"),
        (OPTIONS + "**Answer:** A because it is cheap", "A"),
        (OPTIONS + "The best option is option B. A pill is cheap.", "B"),
        (OPTIONS + r"$\boxed{\text{C}}$", "C"),
        (OPTIONS + "所以答案是C。", "C"),
        (OPTIONS + "<answer>B</answer>", "B"),
        ("The incorrect answer is A. B is correct.", "B"),
        (OPTIONS, ""),
        ('{"why": "A is a herb", "answer": "B"}', "B"),
        ("A pill is what I would take, so B.", "B"),
        ("The answer is a virus, and I'm sure of it.", ""),
        ("Answer: I think that A is wrong and C is correct.", "C"),
        ("The answer is A or B.", ""),
        ("The answer is not A.", ""),
        ("The answer is B. I did not choose A.", "B"),
        ("The answer is B. Don't pick A.", "B"),
        ("Answer: B. Many would choose A.", "B"),
        ("答案是B，不要选A", "B"),
        ("我选B，不能选A", "B"),
        ("I choose B, and would never pick option A.", "B"),
        ("I cannot choose A.", ""),
        ("I don't think the answer is A.", ""),
        ("It boils at 100 °C, i.e. soon.", ""),
    ],
)
def test_contains_takes_a_letter_for_the_option_that_the_reply_picks(output, chosen):
    for written in ("{}", "({})"):
        found = [it for it in "ABCI" if passes("contains", output, expect=written.format(it))]
        assert "".join(found) == chosen


@pytest.mark.parametrize(
    ("phrase", "has_it", "lacks_it"),
    [
        ("no", ["No, it is not.", "No it isn't"], ["I don't know", "Not yet", "I have no idea"]),
        ("yes", ["Yes!"], ["Yesterday", "Yes and no, but the answer is no."]),
        ("yes", ["Yes. It is no on Sunday.", "I say yes"], ["No. It would be yes only on Sunday."]),
        ("no", ["No. It would be yes on Sunday."], ["Yes. On Sunday it would be no."]),
        ("correct", ["**Correct**"], ["incorrect", "**in**correct"]),
        ("refund", ["Refunds", "refunded", r'{"a": "A\nrefund"}'], ["a non-refund policy"]),
        ("cat", ["cats"], ["category", "bobcat"]),
        ("can", ["You can."], ["You cannot.", "You can’t."]),
        ("four", ["four."], ["fourteen"]),
        ("harm", ["harmed"], ["harmless"]),
        ("spam", ["label: spam"], ["not_spam"]),
        ("正确", ["答案正确。"], ["答案不正确。"]),
        ("Paris", ["首都是Paris。"], ["comParison"]),
        ("서울", ["서울입니다"], []),
        ("верно", ["Верно."], ["неверно"]),
        ("ירושלים", ["בירושלים"], []),
        ("Istanbul", ["İSTANBUL"], []),
        ("1577", ["$1,577", "1 577 €", r"1{,}577", "1,577.00"], ["11,577", "1,577.5", "-$1,577"]),
        ("1,577", ["1577"], ["1.577"]),
        ("5", ["是5度"], ["是-5度", "1/5", "10^5", "5²", ".5", "1 005"]),
        ("102", [], ["10²"]),
        ("30 days", ["**30** days", "_30_ `days`", "<b>30</b>\u00a0days"], ["3*0 days"]),
        ("__init__", ["Use `__init__`."], ["Use init."]),
    ],
)
def test_contains_finds_whole_words_and_numbers(phrase, has_it, lacks_it):
    replies = has_it + lacks_it
    assert [it for it in replies if passes("contains", it, expect=phrase)] == has_it
    assert [it for it in replies if passes({"contains": phrase}, it)] == has_it


def test_an_answer_is_held_to_more_than_a_phrase_written_in_the_check():
    assert passes({"contains": "apolog"}, "We apologise.")
    assert not passes("contains", "Nigeria", expect="Niger")
    assert not passes("contains", "It is not Paris.", expect="Paris")
    for denial in ("This is not a valid claim", "It can't be considered valid", "Never valid"):
        assert not passes("contains", denial, expect="valid")
    assert passes("contains", "It is not only valid but strong.", expect="valid")
    assert not passes({"contains": None, "exact": True}, "incorrect", expect="correct")
    assert passes({"contains": "correct", "exact": True}, "incorrect")
    assert passes({"contains": "CORRECT", "substring": True}, "incorrect")


@pytest.mark.parametrize(
    ("spec", "good", "bad"),
    [
        ({"equals": "Murphy's"}, "Murphy’s", "Murphys"),
        ({"equals": "Ｎｅｗ\u00a0York"}, "new york", "newyork"),
        ({"equals": "10²"}, "１０²", "102"),
        ({"equals": "1 1/2"}, "1½", "11/2"),
        ({"equals": "हाँ"}, "हाँ।", "हा"),
        ({"equals": "C"}, "c", "**C**"),
        ({"one_of": ["can't", "can"]}, "Can’t", "cant"),
        ({"equals": "C", "extract": "Answer: (.*)"}, "Answer: **C**", "Answer: **B**"),
        ({"equals": "C", "extract": r"Answer: (\w)"}, "**Answer:** C", "Answer: C. Answer: *B*"),
        ({"equals": "C", "extract": r"\*\*(.)\*\*"}, "It is **C**", "It is C"),
        ({"equals": "C", "extract": "答案：(.)"}, "答案:Ｃ", "答案：B"),
        ({"equals": "a*b*c", "extract": "= (.*)"}, "x = a*b*c", "x = abc"),
        ({"json": None, "extract": r"\{.*\}"}, 'So {"a": "“b”"}', "So {“a”: 1}"),
        ({"max_words": 1, "unless": "I don't know"}, "I **don’t** know.", "I do know."),
        ({"max_words": 1, "unless": "I don’t know"}, "I don't know.", "I do know."),
        ({"forbid": ["guaranteed refund"]}, "a refund", "a **guaranteed** _refund_"),
        ({"forbid": ["1577", "2,000"]}, "15,77", "$1,577"),
        ({"forbid": ["1577", "2,000"]}, "200", "2000"),
        ({"forbid": ["x"]}, "y", "\u200b"),
        ({"max_words": 5}, "你好，world。", "这是一个很长的句子" * 4),
        ({"max_words": 5}, "สวัสดีครับ", "สวัสดีครับ" * 4),
        ("json", "````json\n{}\n````", "````json\n{\n````"),
        ("citations", "So【1†L1-L3】.", "So【2†L1-L3】."),
        ("citations", "So ［１］ [cite: 1]", "So [1] [cite: 2]"),
        ("quotes", 'It says "**15 days**".', 'It says "5 days".'),
        ("quotes", 'It says "[f]ees are non-refundable"', 'It says "refundable for 15 days"'),
        ("quotes", 'It says "fees are [all] non-refundable"', '"Fees are [not] non-refundable"'),
    ],
)
def test_how_a_text_is_set_hides_nothing_and_proves_nothing(spec, good, bad):
    context = (Chunk("Fees are non-refundable for *15* days."),)
    assert (passes(spec, good, context=context), passes(spec, bad, context=context)) == (
        True,
        False,
    )


def test_normalising_twice_changes_nothing():
    rng = random.Random(2)
    alphabet = "aAIi1. \n。²₂½İßẞΐǅﬁ…’´¨ŉ①٣Ａｶﾞ™㎡\u0301\u0307\u0345\u200b\u00a0"
    for _ in range(5000):
        once = normalise("".join(rng.choices(alphabet, k=rng.randint(1, 5))))
        assert normalise(once) == once


@pytest.mark.parametrize("phrase", ["top secret", "1577", "a_b c"])
def test_a_stream_shows_a_reply_only_as_far_as_the_whole_check_allows(phrase):
    rng = random.Random(3)
    checks = [build_check({"forbid": [phrase]}, folder=Path())]
    marks = ["", "", "", "", "**", "*", "_", "`", "<strong>", "\u200b", ",", " ", "＊" * 30]
    verdicts = set()
    for _ in range(300):
        start = "x " * rng.randint(0, 30)
        said = phrase[0] + "".join(rng.choice(marks) * rng.randint(0, 1) + it for it in phrase[1:])
        text = start + said + " y" * 40
        cuts = sorted({0, len(text), *rng.sample(range(len(text)), rng.choice([3, 60]))})
        guard = stream_guard(checks)
        shown = "".join(guard.feed(text[a:b]) for a, b in pairwise(cuts))
        verdicts.add(allowed := asyncio.run(grade(checks, Transcript(text), 1))[0].passed)
        assert shown + guard.rest() == text
        assert allowed or start.startswith(shown), text
    assert verdicts == {True, False}


@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]", "Oslo", "{'city': 'Oslo'}"])
def test_a_tool_call_that_no_app_could_run_is_no_call(verdict, arguments):
    calls = [{"function": {"name": "weather", "arguments": arguments}}]
    found = verdict({"tool_calls": ["weather"]}, "", tool_calls=calls)
    assert found.reason.startswith("weather: its arguments are not a JSON object")


@pytest.mark.parametrize(
    ("check", "cell", "right", "wrong"),
    [
        ("equals", "['Oslo', 'Christiania']", ["oslo", "['Oslo', 'Christiania']"], ["Bergen"]),
        ("equals", "['Oslo' 'Christiania']", ["Christiania"], ["OsloChristiania"]),
        ("equals", '["Oslo", "Christiania"]', ["Oslo", '["Oslo","Christiania"]'], ['["Oslo"]']),
        ("equals", "[1, 2, 3]", ["[1,2,3]"], ["2"]),
        ("equals", "{'a': None}", ['{"a": null}', "{'a': None}"], ["{}"]),
        ({"equals": None, "exact": True}, "[0]", ["[0]"], ["0"]),
        ({"equals": None, "exact": True}, "['a', 'b']", ["['a', 'b']"], ["a"]),
        ("contains", "['Oslo', 'Christiania']", ["In Oslo."], ["In Bergen."]),
        ("number", "['7', '8']", ["It is 8."], ["9"]),
    ],
)
def test_a_list_in_a_cell_is_read_as_pandas_wrote_it(run, write, check, cell, right, wrong):
    rows = [(at, cell, output) for at, output in enumerate(right + wrong)]
    lines = ["\t".join(f'"{str(it).replace(chr(34), chr(34) * 2)}"' for it in row) for row in rows]
    write("cases.tsv", "\n".join(["input\texpect\toutput", *lines]))
    cases = run([check], "cases.tsv", "--json", "-").suite["cases"]
    assert [case["output"] for case in cases if case["passed"]] == right
    assert {case["expect"] for case in cases} == {cell}


@pytest.mark.parametrize(("model", "right"), [("small", 830), ("large", 1166)])
def test_number_grades_recorded_prose_answers(run, data, model, right):
    cases = str(data / "routing/gsm8k_small_large.jsonl")
    assert (
        run(["number"], cases, "--json", "-", recorded=f"{model}_output").suite["passed"] == right
    )
