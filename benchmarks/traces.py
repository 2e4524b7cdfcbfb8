"""What tracing costs a request, and how fast a million traces are summed up.

python benchmarks/traces.py [TRACES]
python benchmarks/traces.py postgres [TRACES [DAYS]]    ten million in 30 days take 6 GB of disk
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import closing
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
from evalship.tracing.rows import RowMaker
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
    attempt.served_model = f"{model.partition(':')[2]}-2026-11-01"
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


def fill_postgres(server, number, days):
    """Four suites, three models and 50,000 users. 5% fail, 2% are judged and 1% fail over."""
    with open_store():  # Makes the tables.
        pass
    # Building the indexes afterwards is several times quicker.
    query = "SELECT indexname, indexdef FROM pg_indexes WHERE indexname LIKE 'traces_by_%'"
    indexes = server.sql(query)
    for name, _ in indexes:
        server.sql(f"DROP INDEX {name}")
    request, reply = exchange(PROSE, time.time())
    detail = RowMaker("", TraceSettings()).of_request(request, reply, RECEIPT).detail
    start, step, kept = time.time() - days * 86400, days * 86400 / number, 31 * 86_400_000
    server.sql(f"""INSERT INTO traces (id, started, source, outcome, latency, first_word, cost,
            cache, escalated, suite, model, served_model, route, expires, shelf, detail, "user",
            session, "key", judged, weight, judge_cost, judge_unpriced, flagged, failovers)
        SELECT lpad(to_hex(ms), 12, '0') || lpad(to_hex(n), 12, '0'), ms / 1e3::float8,
            'production', CASE WHEN n % 20 = 7 THEN 'timeout' ELSE 'ok' END,
            200000 / (random() + 0.05), CASE WHEN n % 10 < 3 THEN 50000 / (random() + 0.05) END,
            2e-5, 'miss', 0, 'suite' || n % 4, 'openai:model' || n % 3,
            'model' || n % 3 || '-2026-11-01', 'default', ms + {kept}, ms + {kept},
            '\\x{detail.hex()}', 'u-' || n / 5 * 7919 % 50000, 's-' || n / 5, 'team' || n % 7,
            CASE WHEN is_judged THEN 1 END, CASE WHEN is_judged THEN 50 END,
            CASE WHEN is_judged THEN 1e-4 END, CASE WHEN is_judged THEN 0 END,
            CASE WHEN n % 1000 = 2 THEN 0 END,
            CASE WHEN n % 100 = 3 THEN '["eu","timeout",false,"us"]' END
        FROM (SELECT n, n % 50 = 1 AS is_judged, (({start} + n * {step}::float8) * 1e3)::bigint ms
            FROM (SELECT generate_series(1::bigint, {number}) n) numbers) times""")
    for _, definition in indexes:
        server.sql(definition)
    server.sql("VACUUM ANALYZE traces")


def time_commands(*commands):
    for command in commands:
        wall, cpu = seconds(*command.split())
        print(f"{command:<40}{wall:>8.2f} s ({cpu:.2f} s of the command's own CPU)")


def on_postgres(traces=10_000_000, days=30):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from postgres import Postgres

    with closing(Postgres("fsync=off")) as server, tempfile.TemporaryDirectory() as folder:
        os.environ.update(EVALSHIP_HOME=folder, EVALSHIP_TRACES_URL=server.database())
        fill_postgres(server, traces, days)
        print(f"{traces:,} traces in {days} days")
        day = "failures --since 1d"
        time_commands(day, f"{day} --by key", f"{day} --by user", "traces --user u-7")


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
            time_commands("failures", "failures --by model", "failures --by hour", "traces")
            os.chdir(folder)  # Every trace has one question, so this reads as many as it ever does.
            Path("reviews.eval.yaml").write_text("model: openai:small")
            time_commands("compare reviews.eval.yaml reviews.eval.yaml --traces 7d --dry-run")


if __name__ == "__main__":
    if sys.argv[1:2] == ["postgres"]:
        on_postgres(*map(int, sys.argv[2:]))
    else:
        main(*map(int, sys.argv[1:]))
