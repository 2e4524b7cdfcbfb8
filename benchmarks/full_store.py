"""Each job on production's data, at one size and at ten times it. Linux only.

Usage: full_store.py [sqlite] [postgres] [logs] [spans]

A cell has the seconds on the clock, the seconds of evalship's own CPU, and its peak memory.
Filling a store of a million traces takes a few minutes, and up to 2.5 GB of disk.
"""

import csv
import json
import os
import random
import sys
import tempfile
import time
from contextlib import chdir, closing
from itertools import accumulate
from pathlib import Path
from urllib.request import Request as HttpRequest
from urllib.request import urlopen

from speed import EVALSHIP, measure, serving

from evalship.core.messages import tool_call
from evalship.core.reply import Attempt, Completion, Reply, Usage, Verdict
from evalship.core.request import Assignment, Request
from evalship.core.runtime import flush_all
from evalship.core.scope import Scope
from evalship.core.settings import TraceSettings
from evalship.core.steps import Step, new_id
from evalship.rollout import state
from evalship.rollout.trial import Trial, load_candidate
from evalship.rollout.verdict import terms_of
from evalship.suite import load_suite
from evalship.tracing import Tracer

DAYS = 14
SUITE = "support.eval.yaml"
SYSTEM = {"role": "system", "content": "You answer the questions of a shop's customers."}
MODELS = ("openai:small", "openai:large", "anthropic:small")
FAILURES = ("timeout", "truncated", "invalid_output", "rate_limited", "filtered")
chance = random.Random(0)
WORDS = ["".join(chance.choices("etaoinshrdlucmwfgyp", k=2 + n % 8)) for n in range(5000)]
PROSE = chance.choices(WORDS, cum_weights=[*accumulate(1 / n for n in range(1, 5001))], k=10**6)


def sentence(words):
    at = int(chance.random() * (len(PROSE) - words))
    return " ".join(PROSE[at : at + words])


def project():
    settings = {"model": MODELS[0], "cases": "cases.jsonl", "checks": ["equals"]}
    Path("next.eval.yaml").write_text(json.dumps(settings | {"model": MODELS[1]}))
    candidate = {"candidate": {"suite": "next.eval.yaml", "share": 0.3}}
    Path(SUITE).write_text(json.dumps(settings | candidate))
    Path("cases.jsonl").write_text('{"input": "Hello", "expect": "Hello"}\n')


def exchange(started, scope, history=(), failure_rate=0.05):
    question, model = sentence(14), chance.choice(MODELS)
    messages = [SYSTEM, *history, {"role": "user", "content": question}]
    request = Request({"messages": messages}, messages[1:] if history else question, scope=scope)
    outcome = chance.choice(FAILURES) if chance.random() < failure_rate else "ok"
    attempt = Attempt(model, outcome, latency=chance.lognormvariate(-0.5, 0.6))
    attempt.usage, attempt.cost_usd, attempt.served_model = Usage(40, 20), 2e-5, f"{model}-2026"
    attempts = [Attempt("openai:eu", "timeout"), attempt] if chance.random() < 0.01 else [attempt]
    reply = Reply(new_id(started), started, name=model, outcome=outcome, attempts=attempts)
    reply.text, reply.latency = sentence(25), attempt.latency
    reply.first_word = reply.latency / 3 if chance.random() < 0.3 else None
    reply.cache = "hit" if chance.random() < 0.1 else "miss"
    reply.completion = Completion({"role": "assistant", "content": reply.text})
    return request, reply


def agent_run(started, turns):
    """A root, and in each turn a call that sees all before it, and the tool that it asks for."""
    root = Step(os.urandom(8).hex(), started, "app", "agent", None, sentence(14), sentence(9), "ok")
    steps, chat = [root], [SYSTEM, {"role": "user", "content": root.input}]
    for turn in range(turns):
        tool, result = chance.choice(WORDS[-12:]), sentence(20)
        call = tool_call(None, tool, {"order": turn})
        calling = {"role": "assistant", "content": None, "tool_calls": [call]}
        outcome = "crashed" if chance.random() < 0.02 else "ok"
        for part in (
            ("model", "small", root.id, chat, calling, "ok"),
            ("tool", tool, root.id, {"order": turn}, result, outcome),
        ):
            steps.append(Step(os.urandom(8).hex(), started + len(steps) / 1000, *part))
        chat = [*chat, calling, {"role": "tool", "tool_call_id": call["id"], "content": result}]
    return steps


def fill(size):
    """Two weeks of four suites, with a user for each 20 traces and a session for each 4.

    A third of the traces are in a trial. 5% are agents' runs, 5% fail, 1% fail over, 1% are judged
    and 0.02% are flagged. Returns the ids of a 200-step run and of a lone request.
    """
    suite, settings = load_suite(SUITE), TraceSettings(keep_text=DAYS + 1)
    trial = Trial.of(suite, load_candidate(suite))
    tracers = [Tracer(name, settings, Path()) for name in ("support", "search", "triage", "notes")]
    state.take_turn(tracers[0].store, None, state.Watcher(trial, terms_of(suite), "", time.time()))
    start, step = time.time() - DAYS * 86400, DAYS * 86400 / size
    for n in range(size):
        if n % 4 == 0:
            user = int(chance.random() ** 2 * size / 20)
            who = {"user": f"u-{user}", "session": f"s-{n}", "key": f"team-{user % 7}"}
            tracer = chance.choices(tracers, (7, 6, 5, 2))[0]
            side, scope = tracer is tracers[0] and trial.chooses(b"%d" % user), Scope(**who)
        if (draw := chance.random()) < 0.05:
            run = agent_run(start + n * step, chance.randint(1, 3))
            tracer.record_steps(run, Scope(trace=os.urandom(16).hex(), **who), suite="agent")
        else:
            request, reply = exchange(start + n * step, scope, failure_rate=0.03 if side else 0.05)
            reply.version = f"{n * 10 // size:08x}"
            if tracer is tracers[0]:
                request.assignment = Assignment(trial.id, int(side), chance.getrandbits(32))
            tracer.record(request, reply)
            if draw > 0.99 and reply.outcome == "ok":
                verdict = Verdict("polite", draw < 0.999, "ok" if draw < 0.999 else "judge_failed")
                tracer.judged(request, reply, [verdict], [], 100)
            elif draw < 0.0502:
                tracer.flags.add(reply.request_id, sentence(6))
        if n % 2000 == 0:
            flush_all()
    history, scope, trace = [], Scope(user="talker", session="long"), os.urandom(16).hex()
    for _ in range(100):
        request, reply = exchange(time.time(), scope, history, failure_rate=0)
        tracers[0].record(request, reply)
        history = [*request.body["messages"][1:], reply.completion.message]
    tracers[0].record_steps(agent_run(time.time(), 100), Scope(trace=trace), suite="agent")
    flush_all()
    assert not any(tracer.dropped for tracer in tracers)
    return trace, reply.request_id


def command(line):
    verdicts = (0, 1, 3) if line.split()[0] == "rollout" else (0,)
    return measure([*EVALSHIP, *line.split()], exits=verdicts)


def served(server, path, body=None):
    """As `measure`, of one request to a server that is running."""

    def cpu():
        user, system = (proc / "stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    proc = Path(f"/proc/{server[0].pid}")
    (proc / "clear_refs").write_text("5")  # It resets the peak.
    url, headers = f"http://127.0.0.1:{server[1]}{path}", {"Content-Type": "application/json"}
    began, used = time.perf_counter(), cpu()
    urlopen(HttpRequest(url, body, headers)).read()
    wall = time.perf_counter() - began
    time.sleep(1 if body else 0)  # Spans are written after the answer.
    peak = (proc / "status").read_text().partition("VmHWM:")[2].split()[0]
    return wall, cpu() - used, int(peak) / 1024


def store_jobs(run, request):
    pages = """/traces /traces?show=failed /traces?show=flagged /traces?show=cancelled
        /traces?suite=notes /traces?source=evals /traces?user=u-90 /traces?session=long
        /traces?q={common} /traces?q=nowhere /traces/{run} /failures /failures?by=user
        /failures?since=7d /failures?user=u-90 /rollout /review /"""
    commands = """traces; traces --user u-90; traces --session long; traces --search nowhere;
        traces --since 6h --json export.json; failures; failures --by user; failures --by key;
        failures --by version; rollout {suite}; promote {request} --to {suite} --expect yes;
        review {suite} --traces 7d; compare {suite} next.eval.yaml --traces 7d --dry-run;
        traces --user u-90 --erase"""
    values = {"run": run, "request": request, "suite": SUITE, "common": WORDS[5]}
    with serving(*EVALSHIP, "view", SUITE, "--any-user", "--port", None) as viewer:
        served(viewer, "/traces")  # The first page loads the templates.
        for path in pages.split():
            yield f"GET {path}", served(viewer, path.format(**values))
    for line in commands.split(";"):
        yield line.strip(), command(line.format(**values))


def sqlite(size):
    yield from store_jobs(*fill(size))


def postgres(size):
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
    from postgres import Postgres

    with closing(Postgres("fsync=off")) as server:
        os.environ["EVALSHIP_TRACES_URL"] = server.database()
        ids = fill(size)
        server.sql("VACUUM ANALYZE")
        yield from store_jobs(*ids)
        del os.environ["EVALSHIP_TRACES_URL"]


def logs(size):
    with Path("logs.csv").open("w") as table, Path("logs.jsonl").open("w") as lines:
        writer, names = csv.writer(table), ("time", "user", "question", "answer")
        writer.writerow(names)
        for n in range(size):
            writer.writerow(row := (n, f"u-{n % 9973}", sentence(14), sentence(25)))
            print(json.dumps(dict(zip(names, row, strict=True))), file=lines)
    for name in ("logs.csv", "logs.jsonl"):
        line = f"review {SUITE} --from {name} --input question"
        yield f"review --from {name}", command(line)


def otlp(runs):
    """The spans of these runs in OpenInference's dialect, as OTLP's JSON."""

    def span(trace, step):
        kind = {"app": "AGENT", "model": "LLM", "tool": "TOOL"}[step.kind]
        values = {"openinference.span.kind": kind, "input.value": json.dumps(step.input)}
        values["output.value"] = json.dumps(step.output)
        for at, message in enumerate(step.input if step.kind == "model" else ()):
            flat = {name: it for name, it in message.items() if isinstance(it, str)}
            values |= {f"llm.input_messages.{at}.message.{name}": flat[name] for name in flat}
        ids = {"traceId": trace, "spanId": step.id, "parentSpanId": step.parent or ""}
        times = dict.fromkeys(("startTimeUnixNano", "endTimeUnixNano"), int(step.started * 1e9))
        attributes = [{"key": key, "value": {"stringValue": it}} for key, it in values.items()]
        return {**ids, **times, "name": step.name, "attributes": attributes}

    spans = []
    for run in runs:
        trace = os.urandom(16).hex()
        spans += [span(trace, step) for step in run]
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).encode()


def spans(size):
    now = time.time() - 60
    long = [
        Step(os.urandom(8).hex(), now, "tool", "read", None, sentence(2300), sentence(2300), "ok")
        for _ in range(size)
    ]
    bodies = {
        "many runs": otlp(agent_run(now, 3) for _ in range(size * 13 // 4)),
        "one run with long texts": otlp([long]),
    }
    for name, body in bodies.items():
        with serving(*EVALSHIP, "serve", "--port", None) as gateway:
            served(gateway, "/v1/traces", otlp([agent_run(now, 1)]))
            yield (
                f"POST /v1/traces, {name} ({len(body) / 1e6:.1f} MB)",
                served(gateway, "/v1/traces", body),
            )


def compare(jobs, size, unit):
    found = []
    for scaled in (size, 10 * size):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            project()
            found.append(list(jobs(scaled)))
    print(f"\n| {jobs.__name__} | {size:,} {unit} | {10 * size:,} | ratio |\n|---|---|---|---|")
    for (_, small), (job, large) in zip(*found, strict=True):
        cells = ("{:.2f} s, {:.2f} s, {:.0f} MiB".format(*it) for it in (small, large))
        print(f"| `{job}` | {' | '.join(cells)} | {large[0] / small[0]:.1f}× |", flush=True)


if __name__ == "__main__":
    parts = (sqlite, 100_000, "traces"), (postgres, 100_000, "traces"), (logs, 100_000, "rows")
    for part in (*parts, (spans, 100, "steps")):
        if part[0].__name__ in sys.argv[1:] or not sys.argv[1:]:
            compare(*part)
