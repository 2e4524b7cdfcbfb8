"""The real retry loop and limiter against rate limits that last minutes, on a simulated clock."""

import asyncio
import random
import selectors
from collections import Counter, deque
from math import ceil
from types import SimpleNamespace

import pytest

from evalship.core.errors import CallFailed
from evalship.core.reply import Completion, Reply
from evalship.core.request import Request
from evalship.core.scope import Scope
from evalship.pipeline import limiter
from evalship.pipeline.calls import ModelCaller
from evalship.pipeline.plan import Plan


class Clock(selectors.DefaultSelector):
    """Skips each wait."""

    now = 1000.0

    def select(self, timeout=None):
        self.now += timeout
        return []


class Provider:
    """A model whose `wait(provider, request)` is 0 to serve, or the seconds until it would."""

    id, ready, missing, limits = "openai:m", True, None, None
    settings = SimpleNamespace(id=id, params={})

    def __init__(self, clock, wait, latency, hints):
        self.identity = random.randbytes(32) + str(id(self)).encode()
        self.clock, self.wait, self.latency, self.hints = clock, wait, latency, hints
        self.running = self.calls = 0
        self.served = deque()

    def cost(self, usage):
        return 0.0

    async def complete(self, request, emit=None, reuse=True):
        self.calls += 1
        await asyncio.sleep(0.02)
        if wait := self.wait(self, request):
            hint = ceil(wait) if self.hints else None
            raise CallFailed("rate_limited", "slow down", retry=True, retry_after=hint)
        self.served.append(self.clock.now)
        self.running += 1
        await asyncio.sleep(self.latency * random.uniform(0.5, 1.5))
        self.running -= 1
        return Completion({"content": "ok"})


def at_once(most):
    return lambda provider, request: provider.running >= most


def in_any(seconds, most):
    def wait(provider, request):
        served = provider.served
        return max(served[-most] + seconds - provider.clock.now, 0) if len(served) >= most else 0

    return wait


def run(monkeypatch, wait, *, latency, hints=False, cases=300, workers=16, source="eval", seed=0):
    random.seed(seed)
    clock, outcomes = Clock(), Counter()
    monkeypatch.setattr(limiter, "monotonic", lambda: clock.now)
    provider = Provider(clock, wait, latency, hints)
    caller = ModelCaller(provider, Plan(name="a", models={}, ladder=[]))

    async def worker(numbers):
        for number in numbers:
            reply = Reply.begin()
            await caller.ask(Request({}, input=number, scope=Scope(source)), reply, None, 2)
            outcomes[reply.outcome] += 1

    async def main():
        numbers = iter(range(cases))
        await asyncio.gather(*(worker(numbers) for _ in range(workers)))

    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now
    loop._clock_resolution = 1e-6
    loop.run_until_complete(main())
    loop.close()
    return SimpleNamespace(outcomes=outcomes, calls=provider.calls, seconds=clock.now - 1000)


@pytest.mark.parametrize("hints", [False, True])
@pytest.mark.parametrize("latency", [0.05, 10])
@pytest.mark.parametrize("most", [1, 4, 12])
def test_a_limit_on_concurrency_is_found_and_used(monkeypatch, most, latency, hints):
    ran = run(monkeypatch, at_once(most), latency=latency, hints=hints)
    assert ran.outcomes == {"ok": 300}
    assert ran.calls < 450
    assert ran.seconds < 1.6 * 300 * (latency + 0.02) / most + 3


@pytest.mark.parametrize("hints", [False, True])
@pytest.mark.parametrize("latency", [0.01, 2])
@pytest.mark.parametrize(("seconds", "most"), [(0.2, 1), (1, 1), (1, 5), (10, 20), (60, 60)])
def test_a_limit_on_rate_is_waited_out(monkeypatch, seconds, most, latency, hints):
    ran = run(monkeypatch, in_any(seconds, most), latency=latency, hints=hints)
    assert ran.outcomes == {"ok": 300}
    assert ran.seconds < 2.5 * 300 * max(seconds / most, latency / 16)


def test_a_server_that_never_serves_is_not_waited_for(monkeypatch):
    ran = run(monkeypatch, lambda provider, request: 1, latency=1, cases=32)
    assert (ran.outcomes, ran.calls, ran.seconds < 4) == ({"rate_limited": 32}, 96, True)


def test_a_server_that_stops_serving_is_given_up_on(monkeypatch):
    def wait(provider, request):
        return len(provider.served) >= 100 or provider.running >= 4

    ran = run(monkeypatch, wait, latency=1)
    assert (ran.outcomes, ran.seconds < 180) == ({"ok": 100, "rate_limited": 200}, True)


def test_a_request_that_is_never_served_ends_although_others_are(monkeypatch):
    def wait(provider, request):
        return request.input == 0 or provider.running >= 4

    assert run(monkeypatch, wait, latency=10, cases=600).outcomes == {"ok": 599, "rate_limited": 1}


@pytest.mark.parametrize("source", ["eval", "production"])
def test_stray_refusals_do_not_throttle_the_rest(monkeypatch, source):
    def wait(provider, request):
        return random.random() < 0.03

    ran = run(monkeypatch, wait, latency=2, cases=1000, workers=50, source=source)
    assert (ran.outcomes, ran.seconds < 1.25 * 1000 * 2 / 50) == ({"ok": 1000}, True)
