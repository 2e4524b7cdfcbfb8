"""How often the semantic cache is right, and how long a lookup takes.

python benchmarks/semantic.py quality            hits and false hits on the held-out pairs
python benchmarks/semantic.py informal           the same on each set of informal pairs
python benchmarks/semantic.py traffic FILE       on Banking77's test.csv, which people wrote
python benchmarks/semantic.py similar            what the `similar` check passes by default
python benchmarks/semantic.py lookup [ENTRIES]   exits 1 if the p95 is over 150 ms
"""

import asyncio
import csv
import os
import random
import sys
import tempfile
import time
from hashlib import sha256
from pathlib import Path

import numpy as np
from fit_verifier import read, reworded

from evalship.cache import open_cache
from evalship.checks.answers import SIMILAR_ENOUGH
from evalship.core.intervals import wilson
from evalship.core.reply import Completion
from evalship.core.request import Request
from evalship.core.runtime import flush_all
from evalship.core.settings import CacheSettings
from evalship.providers.embedder import embed
from evalship.semantic.audit import Pair, audit_pairs, matcher_for
from evalship.semantic.cache import SemanticCache, partition_of
from evalship.semantic.index import pack
from evalship.semantic.matching import worker
from evalship.semantic.store import Entry, open_questions

SETTINGS = CacheSettings(semantic=True)


def share(flags):
    hits, total = int(sum(flags)), len(flags)
    low, high = wilson(hits, total)
    return f"{hits / total:.1%} ({low:.1%} to {high:.1%}), {hits} of {total}" if total else "none"


def request(text):
    return Request({"messages": [{"role": "user", "content": text}]})


async def filled(questions):
    semantic = SemanticCache(SETTINGS, None)
    await semantic.prepare()
    for text in questions:
        key = sha256(text.encode()).digest()
        open_cache(SETTINGS).put(key, Completion({"content": "an answer"}), SETTINGS.ttl)
        semantic.add(b"", request(text), key)
        worker().start("write", int).result()
    return semantic


async def quality():
    groups = {
        "English": lambda row: "reworded" not in row and row["language"] == "en",
        "other languages": lambda row: "reworded" not in row and row["language"] != "en",
    }
    await measure("held-out", groups)


async def informal():
    def of(kind):
        return lambda row: "reworded" not in row and row["kind"] == kind

    for name in ("held-out-informal", "held-out-everyday", "validation-messy"):
        print(f"\n{name}")
        await measure(name, {row["kind"]: of(row["kind"]) for row in read(name)})


async def measure(pairs_name, groups):
    rows = read(pairs_name)
    rows += [{**row, "reworded": True} for row in reworded(rows)]
    pairs = [Pair(row["a"], row["b"], row["same"], "") for row in rows]
    matcher = matcher_for(None, None, None)
    await audit_pairs(pairs, matcher)
    groups = {
        "all": lambda row: "reworded" not in row,
        **groups,
        "reworded near misses": lambda row: "reworded" in row,
    }
    for name, belongs in groups.items():
        group = [pair for pair, row in zip(pairs, rows, strict=True) if belongs(row)]
        for title, same in (("hits", True), ("false hits", False)):
            served = [matcher.is_sure(pair.confidence) for pair in group if pair.same == same]
            print(f"{name}, {title}: {share(served)}")
    for pair in pairs:
        if not pair.same and matcher.is_sure(pair.confidence):
            print(f"  {pair.confidence:.2f}  {pair.a}  |  {pair.b}")


async def traffic(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        rows = [(row["text"], row["category"]) for row in csv.DictReader(file)]
    random.Random(0).shuffle(rows)
    stored, asked = dict(rows[:1200]), rows[-300:]  # Some of the rest were seen in development.
    semantic = await filled(stored)
    found = [(await semantic.find(b"", request(text)), text, intent) for text, intent in asked]
    hits = [(hit[1], text, stored[hit[1]] != intent) for hit, text, intent in found if hit]
    print(f"served: {share([bool(hit) for hit, _, _ in found])}")
    print(f"of those, labelled with another intent: {share([other for _, _, other in hits])}")
    print(*(f"  {a.strip()}  |  {b.strip()}" for a, b, other in hits if other), sep="\n")


async def similar():
    rows = [row for row in read("held-out") if row["same"]]
    first, second = (np.array(embed([row[side] for row in rows])) for side in "ab")
    passed = first @ second.T >= SIMILAR_ENOUGH
    domains = np.array([row["domain"] for row in rows])
    print(f"paraphrases: {share(passed.diagonal())}")
    print(f"from different domains: {share(passed[domains[:, None] != domains])}")


async def lookup(entries="100000"):
    """All in one scope. The development questions are real, and random vectors fill the rest."""
    rows = read("development")
    questions = {row["a"] for row in rows}
    partition, expires = partition_of(b"", request("?"), "?"), time.time() + SETTINGS.ttl
    for number in range(int(entries) - len(questions)):
        vector = np.random.default_rng(number).normal(size=384)
        entry = Entry(b"%032d" % number, expires, pack(vector / np.linalg.norm(vector)))
        open_questions(SETTINGS).add(partition, entry, f"question {number}")
    semantic = await filled(questions)
    # Reads the index, and loads the last model.
    await semantic.find(b"", request("¿Cómo puedo pagar?"))
    stalls, walls, cpus, hits = [], [], [], 0

    async def watch():
        while True:
            began = time.perf_counter()
            await asyncio.sleep(0.005)
            stalls.append(time.perf_counter() - began - 0.005)

    watching = asyncio.create_task(watch())
    for row in random.Random(0).sample(rows, 200):
        wall, cpu = time.perf_counter(), time.process_time()
        hits += bool(await semantic.find(b"", request(row["b"])))
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
    watching.cancel()
    print(f"{len(walls)} lookups among {int(entries):,} entries, of which {hits} hit")
    for name, seconds in (("lookup", walls), ("its CPU", cpus), ("the loop's delay", stalls)):
        p50, p95 = np.percentile(seconds, [50, 95]) * 1000
        print(f"{name:18} p50 {p50:6.1f} ms   p95 {p95:6.1f} ms")
    return int(np.percentile(walls, 95) > 0.15)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (quality, informal, traffic, similar, lookup)}
    if len(sys.argv) < 2 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"EVALSHIP_HOME": home, "EVALSHIP_CACHE_URL": ""}
        code = asyncio.run(jobs[sys.argv[1]](*sys.argv[2:]))
        flush_all()
    sys.exit(code)
