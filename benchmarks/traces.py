"""What tracing costs a request, and how fast a million traces are summed up.

python benchmarks/traces.py [TRACES]
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from evalship.core.messages import tool_call
from evalship.core.reply import Attempt, Completion, Reply, Usage
from evalship.core.request import Request
from evalship.core.runtime import flush_all
from evalship.core.scope import Scope
from evalship.core.settings import TraceSettings
from evalship.core.steps import Step, new_id
from evalship.core.store import bytes_used
from evalship.tracing import Tracer
from evalship.tracing.store import open_store

SYSTEM = "Classify the review. Answer with one word, positive or negative."
PROSE = "The parcel came on 3 May, two days late, and the box of 12 glasses was wet through. "
PERSONAL = "Write to pat@example.org or call +44 20 7946 0958 about it. "
chance = random.Random(0)
RECEIPT = chance.randbytes(24)


def exchange(text, started, outcome="ok", model="openai:small"):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
    latency = chance.lognormvariate(-0.5, 0.6)
    attempt = Attempt(model, outcome, latency=latency, finish_reason="stop", temperature=0)
    attempt.usage, attempt.cost_usd = Usage(40, 2), 2e-5
    reply = Reply(
        new_id(started), started, name=model, outcome=outcome, text="negative", attempts=[attempt]
    )
    reply.latency, reply.cache = latency, "miss"
    reply.first_word = latency / 3 if chance.random() < 0.3 else None
    reply.completion = Completion({"role": "assistant", "content": "negative"})
    return Request({"messages": messages, "temperature": 0}, text), reply


def cpu_a_trace(text, number):
    """Microseconds of all threads, masking and writing included. No two inputs are the same."""
    tracer = Tracer("reviews", TraceSettings(), Path())
    best = float("inf")
    for lap in range(7):
        pairs = [exchange(f"{lap} of {n}: {text}", time.time()) for n in range(number)]
        start = time.process_time()
        for request, reply in pairs:
            tracer.record(request, reply, RECEIPT)
        flush_all()
        best = min(best, time.process_time() - start)
    assert not tracer.dropped
    return best / number * 1e6


def chats(number, turns):
    """Microseconds of CPU a call, and bytes stored a chat, when several chats go on at once."""
    tracer = Tracer("reviews", TraceSettings(), Path())
    histories = [[] for _ in range(number)]
    start = time.process_time()
    for turn in range(turns):
        for chat, history in enumerate(histories):
            history.append({"role": "user", "content": f"{chat} asks {turn}: {PROSE * 12}"})
            request, reply = exchange("", time.time())
            request.input = request.body["messages"] = history
            reply.text = f"{chat} hears {turn}: {PROSE * 12}"
            tracer.record(request, reply)
            history.append({"role": "assistant", "content": reply.text})
        flush_all()
    cpu = time.process_time() - start
    with open_store() as db:
        return cpu / number / turns * 1e6, bytes_used(db) / number


def cpu_a_step(number):
    """Microseconds of all threads for each step of an agent's runs, which come as spans do."""
    tracer = Tracer("reviews", TraceSettings(), Path())
    best = float("inf")
    for lap in range(7):
        runs = [(run(f"{lap} of {n}"), Scope(trace=os.urandom(16).hex())) for n in range(number)]
        start = time.process_time()
        for steps, scope in runs:
            tracer.record_steps(steps, scope)
        flush_all()
        best = min(best, time.process_time() - start)
    assert not tracer.dropped
    return best / number / 4 * 1e6


def run(order):
    """A root, a call that asks for a tool, the tool, and the call that answers."""
    question, answer = f"Where is order {order}?", f"Order {order} is on its way."
    call = tool_call(None, "track", {"order": order})
    calling = {"role": "assistant", "content": None, "tool_calls": [call]}
    asked = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    told = [*asked, calling, {"role": "tool", "tool_call_id": call["id"], "content": "sent"}]
    root = Step(os.urandom(8).hex(), time.time(), "app", "agent", None, question, answer, "ok")
    parts = [
        ("model", "small", root.id, asked, calling),
        ("tool", "track", root.id, {"order": order}, "sent"),
        ("model", "small", root.id, told, {"role": "assistant", "content": answer}),
    ]
    return [*(Step(os.urandom(8).hex(), time.time(), *part, "ok") for part in parts), root]


def fill(number):
    """A week of traffic on three models, of which one request in twenty fails."""
    tracer = Tracer("reviews", TraceSettings(), Path())
    start, step = time.time() - 6.9 * 86400, 6.9 * 86400 / number
    for n in range(number):
        failure = chance.choice(("timeout", "truncated", "invalid_output"))
        outcome = failure if chance.random() < 0.05 else "ok"
        model = chance.choice(("openai:small", "openai:large", "anthropic:small"))
        tracer.record(*exchange(PROSE, start + n * step, outcome, model), RECEIPT)
        if n % 10_000 == 0:
            flush_all()
    flush_all()
    assert not tracer.dropped


def seconds(*arguments):
    """The best of three: on the clock, and of CPU."""
    laps = []
    for _ in range(3):
        start, before = time.perf_counter(), os.times()
        command = [sys.executable, "-m", "evalship", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        laps.append((time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])))
    return min(laps)


def main(traces=1_000_000):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EVALSHIP_HOME"] = f"{folder}/cost"
        for name, text, number in (
            ("small", PROSE, 1000),
            ("small, with an address and a number", PROSE + PERSONAL, 1000),
            ("2 kB", PROSE * 24, 500),
            ("20 kB", PROSE * 240, 100),
            ("20 kB, with an address and a number", PERSONAL + PROSE * 240, 100),
            ("200 kB", PROSE * 2400, 100),
            ("200 kB in one token", "a1" * 100_000, 100),
        ):
            print(f"{name:<40}{cpu_a_trace(text, number):>8.1f} µs of CPU a trace")
        print(f"{'an agent, in runs of four steps':<40}{cpu_a_step(250):>8.1f} µs of CPU a step")
        os.environ["EVALSHIP_HOME"] = f"{folder}/chats"
        cpu, size = chats(10, 60)
        print(f"{'chats of 60 turns and 120 kB':<40}{cpu:>8.1f} µs, and {size / 1e3:.0f} kB a chat")
        if traces:
            os.environ["EVALSHIP_HOME"] = f"{folder}/week"
            fill(traces)
            size = Path(folder, "week/traces.db").stat().st_size
            print(f"\n{traces:,} traces take {size / 1e6:,.0f} MB")
            for command in ("failures", "failures --by model", "failures --by hour", "traces"):
                wall, cpu = seconds(*command.split())
                print(f"{command:<40}{wall:>8.2f} s ({cpu:.2f} s of CPU)")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
