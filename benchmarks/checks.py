"""The CPU time of the free checks, and whether it grows faster than the reply.

    python benchmarks/checks.py

Exits 1 if ten times the text takes more than thirty times as long.
"""

import asyncio
import json
import sys
import time
from pathlib import Path

from evalship.checks import build_check, grade
from evalship.core.request import Chunk
from evalship.core.transcript import Transcript

SENTENCE = 'Refunds take "five days" and cost $1,200.50 at the café [1]. '
CONTEXT = (Chunk("Refunds take five days."),)
TEXTS = {
    "prose": lambda size: SENTENCE * (size // len(SENTENCE)),
    "JSON": lambda size: json.dumps([{"n": n} for n in range(size // 12)]),
    "brackets": lambda size: "[1" * (size // 2),
    "quote marks": lambda size: "“ 'a" * (size // 4),
    "digits": lambda size: "1,1" * (size // 3),
    "accents": lambda size: "\u0301\u0316" * (size // 2),
}
CHECKS = [
    "json",
    {"schema": {"uniqueItems": True}},
    {"forbid": ["as an AI", "guaranteed"]},
    {"regex": r"ORD-\d+"},
    {"max_words": 80},
    "citations",
    "quotes",
    {"equals": "Lisbon"},
    {"contains": "200"},
    {"number": 8},
]


async def microseconds(specs, subject, times):
    checks = [build_check(spec, folder=Path()) for spec in specs]
    best = float("inf")
    for _ in range(5):
        began = time.process_time()
        for _ in range(times):
            await grade(checks, subject, 1)
        best = min(best, time.process_time() - began)
    return best / times * 1e6


async def main():
    label = Transcript("Positive.", expect="positive")
    both = await microseconds([{"one_of": ["positive", "negative"]}, "equals"], label, 20_000)
    print(f"one_of and equals on a label: {both:.1f} µs\n")
    print(f"{'check':<10}{'2 kB of prose':>15}  most growth, 20 kB to 200 kB")
    worst = 0
    for spec in CHECKS:

        async def cost(text, times, spec=spec):
            return await microseconds([spec], Transcript(text, context=CONTEXT), times)

        usual = await cost(TEXTS["prose"](2000), 100)
        growth, name = max(
            [
                (await cost(make(200_000), 1) / await cost(make(20_000), 5), name)
                for name, make in TEXTS.items()
            ]
        )
        worst = max(worst, growth)
        kind = spec if isinstance(spec, str) else next(iter(spec))
        print(f"{kind:<10}{usual:>12.0f} µs  {growth:.0f}× ({name})")
    return worst > 30


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
