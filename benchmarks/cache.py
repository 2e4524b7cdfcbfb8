"""What the cache and the limiter cost, as multiples of one bare SQLite look-up in the same run.

    python benchmarks/cache.py [ROWS]

Times are CPU microseconds, the writer's thread included.
"""

import asyncio
import random
import sqlite3
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from hashlib import sha256
from pathlib import Path

from evalship.cache import request_key
from evalship.cache.sqlite import SqliteCache
from evalship.core.reply import Attempt, Completion, Usage
from evalship.core.request import Request
from evalship.core.runtime import flush_all
from evalship.core.settings import Limits
from evalship.pipeline.limiter import Limiter

SAMPLE = 20_000
RAW = (
    b'{"id":"chatcmpl-1","object":"chat.completion","created":1,"model":"m","choices":[{"index":0,'
    b'"message":{"role":"assistant","content":"positive"},"finish_reason":"stop"}]}'
)
REPLY = Completion({"role": "assistant", "content": "positive"}, usage=Usage(30, 1), raw=RAW)


def key(number):
    return sha256(b"%d" % number).digest()


async def measure(folder, rows):
    found = {}

    @contextmanager
    def timed(name, count=SAMPLE):
        began = time.process_time()
        yield
        found[name] = (time.process_time() - began) / count * 1e6

    cache = SqliteCache(folder)
    with timed("store", rows):
        for number in range(rows):
            cache.put(key(number), REPLY, 3600)
            if number % SAMPLE == 0:
                flush_all()
        flush_all()
    assert cache.stats().entries == rows

    known = [key(random.randrange(rows)) for _ in range(SAMPLE)]
    unknown = [key(-number - 1) for number in range(SAMPLE)]
    with closing(sqlite3.connect(folder / "cache.db")) as db, timed("bare SQLite look-up"):
        for one in known:
            db.execute("SELECT value FROM replies WHERE key = ?", (one,)).fetchone()
    with timed("hit"):
        for one in known:
            assert await cache.get(one, 3600)
    with timed("miss"):
        for one in unknown:
            await cache.get(one, 3600)

    for size in (200, 20_000):
        request = Request({"temperature": 0, "messages": [{"role": "user", "content": "x" * size}]})
        with timed(f"key, {size:,}-byte prompt"):
            for _ in range(SAMPLE):
                request_key(known[0], request)

    attempt = Attempt("m", "ok")
    for name, limits in {"no limits": Limits(), "concurrency": Limits(concurrency=8)}.items():
        limiter = Limiter(known[0], limits, None)
        with timed(f"limiter, {name}"):
            for _ in range(SAMPLE):
                limiter.release(await limiter.acquire(request), attempt)
    return found


def main():
    for rows in (1000, int(sys.argv[1]) if sys.argv[1:] else 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            found = asyncio.run(measure(Path(folder), rows))
        print(f"{rows:,} rows")
        for name, micros in found.items():
            print(f"  {name:<26}{micros:6.1f} µs {micros / found['bare SQLite look-up']:6.2f}×")


if __name__ == "__main__":
    main()
