"""What escalation gains on recorded answers of a small and a large model to GSM8K.

    python benchmarks/routing.py gsm8k_small_large.jsonl

The answers are replayed over HTTP, and every figure comes from `evalship route`. Guards are chosen
from the candidates below on the even rows, and reported on the odd rows. A guard binds the large
model too: a right answer of its that fails one counts as wrong.
"""

import ast
import json
import operator
import re
import subprocess
import sys
import tempfile
from itertools import combinations
from pathlib import Path

from evalship.checks.amounts import last_amount
from evalship.checks.values import CheckFailed

PRICES = {"small": {"input": 0.24, "output": 0.24}, "large": {"input": 10, "output": 30}}
OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def last_number(text):
    try:
        return last_amount(text).figure
    except CheckFailed:
        return None


def finished(output):
    """It ends with a marked answer or a whole sentence."""
    return bool(re.search(r"####.*\d|[.!]\s*$", output))


def whole_answer(output):
    answer = last_number(output)
    return answer is not None and answer >= 0 and answer == int(answer)


def one_answer(output):
    return not re.search(r"####\D*[\d,.]+[^\d,.]+\d", output)


def no_negative_step(output):
    return not re.search(r"=\s*-\d", output)


def no_endless_decimal(output):
    return not re.search(r"\.\d{4}", output)


def whole_steps(output, input):
    """A question in whole numbers is worked in whole numbers."""
    return bool(re.search(r"\d\.\d|%", input)) or not re.search(r"=\d*\.\d*[1-9]\d*>>", output)


def right_arithmetic(output):
    """Each calculation that it shows, as in <<3*60=180>>, holds."""
    for written, stated in re.findall(r"<<([-+*/(). \d]+)=(-?[\d.]+)>>", output):
        try:
            if abs(_value(ast.parse(written.strip(), mode="eval").body) - float(stated)) > 0.011:
                return False
        except (SyntaxError, ValueError, AttributeError, KeyError, ZeroDivisionError):
            continue
    return True


def uses_every_number(output, input):
    """If it shows its calculations, no number of the question is left out."""
    used = _numbers(output)
    return "<<" not in output or all({n, n / 100} & used for n in _numbers(input))


CANDIDATES = [
    *(finished, whole_answer, one_answer, no_negative_step, no_endless_decimal),
    *(whole_steps, right_arithmetic, uses_every_number),
]


def as_published(output, expect):
    """The recording's own grading: the last run of digits, so that $20.00 is wrong."""
    runs = (re.findall(r"\d+", text.replace(",", ""))[-1:] for text in (output, expect))
    return operator.eq(*runs)


def _value(node):
    if isinstance(node, ast.Constant):
        return node.value
    return OPERATORS[type(node.op)](_value(node.left), _value(node.right))


def _numbers(text):
    return {float(found) for found in re.findall(r"\d+(?:\.\d+)?", text.replace(",", ""))}


def choose(rows):
    """The five guards or fewer with the most edge, and those that gain most within 30% of calls."""

    def read(row, model):
        output, given = row[f"{model}_output"], (row[f"{model}_output"], row["input"])
        failed = {guard for guard in CANDIDATES if not guard(*given[: guard.__code__.co_argcount])}
        return last_number(output) == last_number(row["expect"]), failed

    seen = [(*read(row, "small"), *read(row, "large")) for row in rows]
    gap = sum(large - small for small, _, large, _ in seen)
    tried = []
    for guards in (set(some) for size in range(1, 6) for some in combinations(CANDIDATES, size)):
        gains = [
            (large and not large_failed & guards) - small
            for small, small_failed, large, large_failed in seen
            if small_failed & guards
        ]
        tried.append((sum(gains) / gap, len(gains) / len(rows), sorted(g.__name__ for g in guards)))
    thrifty = max(tried, key=lambda one: one[0] - one[1])
    return thrifty[2], max(one for one in tried if one[1] <= 0.3)[2]


def replay(rows):
    """What a scripted server answers with, at four characters a token."""
    from scripted import chat

    by_input = {row["input"]: row for row in rows}

    def reply(call):
        text = by_input[call.text][f"{call.body['model']}_output"]
        usage = {"prompt_tokens": len(call.text) // 4, "completion_tokens": len(text) // 4}
        return chat(text, usage=usage)

    return reply


def suite(rows, url, answer_check, guards=()):
    return {
        "models": {
            name: {"id": f"openai:{name}", "base_url": url, "price": price}
            for name, price in PRICES.items()
        },
        "model": ["small", "large"],
        "cases": [{key: row[key] for key in ("id", "input", "expect")} for row in rows],
        "checks": [*({"python": f"{__file__}:{guard}"} for guard in guards), answer_check],
    }


def route(keys, show=False):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "gsm8k.eval.yaml").write_text(json.dumps(keys), encoding="utf-8")
        command = [sys.executable, "-m", "evalship", "route", "gsm8k.eval.yaml", "--json", "-"]
        ran = subprocess.run(command, cwd=folder, capture_output=True, check=True)
    if show:
        print(ran.stderr.decode())
    return {strategy["kind"]: strategy for strategy in json.loads(ran.stdout)["strategies"]}


def main():
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from scripted import Server

    rows = [json.loads(line) for line in Path(sys.argv[1]).read_bytes().splitlines()]
    server = Server()
    server.reply = replay(rows)
    choices = choose(rows[0::2])
    for grading, check in (
        ("by value", "number"),
        ("as published", {"python": f"{__file__}:as_published"}),
    ):
        whole = route(suite(rows, server.url, check), show=check == "number")
        print(f"Graded {grading}, all rows:", {k: whole[k]["passed"] for k in ("small", "large")})
        plain = route(suite(rows[1::2], server.url, check))
        small, large = plain["small"], plain["large"]
        print(f"  odd rows: small {small['score']:.1%}, large {large['score']:.1%}")
        for guards in choices:
            keys = suite(rows[1::2], server.url, check, guards)
            found = route(keys, show=check == "number" and guards is choices[0])["escalation"]
            low, high = found["score_interval"]
            print(
                f"  {found['score']:.1%} ({low:.1%}–{high:.1%}): "
                f"{(found['score'] - small['score']) / (large['score'] - small['score']):.0%} of "
                f"the gap, {found['large_share']:.0%} of calls to large, "
                f"{found['cost_usd'] / large['cost_usd']:.0%} of its cost, with {', '.join(guards)}"
            )
    server.close()


if __name__ == "__main__":
    main()
