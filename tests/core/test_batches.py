"""A server that outruns its background writer can wait for it, but not for one that is stuck."""

import asyncio
import threading
from itertools import count

from evalship.core.runtime import Batches

MIB = 2**20


def test_a_caller_that_catches_up_loses_nothing():
    written = []
    batches = Batches("items", written.extend)

    async def produce():
        for number in range(100):
            await batches.catch_up()
            batches.add(number, MIB)

    asyncio.run(produce())
    batches.flush()
    assert written == list(range(100))


def test_a_stuck_writer_is_waited_for_once_until_it_has_caught_up():
    entered, unlocked = threading.Event(), threading.Event()

    def write(items):
        entered.set()
        unlocked.wait(30)

    batches = Batches("items", write)
    try:
        for _ in range(2):
            entered.clear()
            unlocked.clear()
            batches.add("first", 0)
            entered.wait(30)
            batches.add("long", 5 * MIB)
            assert batches.is_behind
            asyncio.run(batches.catch_up())
            assert batches.queued_bytes == 5 * MIB
            assert not batches.is_behind
            unlocked.set()
            batches.flush()
    finally:
        unlocked.set()


def test_a_slow_writer_is_waited_for_again_by_the_next_caller(monkeypatch):
    monkeypatch.setattr("evalship.core.runtime._CATCH_UP_SECONDS", 0)
    entered, finished = threading.Event(), threading.Event()

    def write(items):
        entered.set()
        finished.wait(30)

    batches = Batches("items", write, progress=count().__next__)
    try:
        batches.add("first", 0)
        entered.wait(30)
        batches.add("long", 5 * MIB)
        asyncio.run(batches.catch_up())
        assert batches.is_behind
    finally:
        finished.set()


def test_a_large_batch_is_written_without_waiting_for_more(monkeypatch):
    monkeypatch.setattr("evalship.core.runtime._BATCH_SECONDS", 30)
    written = threading.Event()
    batches = Batches("large", lambda items: written.set())
    batches.add("first", 3 * MIB)
    batches.add("second", 1)
    try:
        assert written.wait(10)
    finally:
        batches.flush()
