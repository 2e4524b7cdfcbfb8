"""Three gateways on Redis and PostgreSQL, while one is killed and the database is restarted.

    python benchmarks/fleet.py [--requests 100000] [--down 5] [--cost-requests 20000] [--runs 6000]

It exits 1 unless every request got its own reply, flags worked across replicas, and each answered
request has one trace or was counted as dropped, apart from the killed replica's last second. Then
it compares a request's CPU time on PostgreSQL and on SQLite, which it reads from /proc (Linux),
and measures how many spans three replicas can store.
"""

import argparse
import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path
from statistics import median

import aiohttp
import uvloop
from aiohttp import web

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from postgres import Postgres
from redis_server import RedisServer
from spanned import export, model_span, span

SUITE = "model: openai:echo\nprompt: '{{ input }}'\nparams: {temperature: 0}\n"
CALLERS = 32
ROUNDS = 5
MOST_WINDOW_SECONDS = 1.0


async def echo(request):
    text = (await request.json())["messages"][-1]["content"]
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return web.json_response({"id": f"echo-{os.urandom(8).hex()}", "choices": [choice]})


class Replica:
    """A gateway with a home of its own, as in a pod."""

    async def start(self, stack, folder, **env):
        env = {**env, "EVALSHIP_HOME": tempfile.mkdtemp(dir=folder)}
        env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
        command = [sys.executable, "-m", "evalship", "serve", "echo.eval.yaml", "--port", "0"]
        command += ["--allow-model", "openai:echo"]
        self.process = await asyncio.create_subprocess_exec(
            *command, cwd=folder, env=env, stderr=subprocess.PIPE
        )
        stack.push_async_callback(self.stop)
        errors = self.process.stderr
        while not (found := re.search(rb"http://[\d.:]+", line := await errors.readline())):
            assert line, "the gateway did not start"
        self.session = await stack.enter_async_context(aiohttp.ClientSession(found[0].decode()))
        return self

    async def stop(self):
        with suppress(ProcessLookupError):
            self.process.terminate()
        return (await self.process.communicate())[1].decode()

    async def ask(self, text, model="echo", **more):
        """The reply's headers and body, or ValueError if it is not the right reply."""
        body = {"model": model, "messages": [{"role": "user", "content": text}], **more}
        async with self.session.post("/v1/chat/completions", json=body) as response:
            reply = await response.json()
        if not response.ok or reply["choices"][0]["message"]["content"] != text:
            raise ValueError(reply)
        return response.headers, reply


def question(number):
    """A fifth pass through, a fifth repeat, and each has a user whose id must be hashed."""
    topic = number % 500 if number % 5 == 1 else number
    model = "echo" if number % 5 else "openai:echo"
    return {"text": f"{topic} {'.' * 200}", "model": model, "user": f"u{topic % 99}@example.org"}


async def in_parallel(numbers, ask):
    async def caller():
        for number in numbers:
            await ask(number)

    await asyncio.gather(*(caller() for _ in range(CALLERS)))


class Load:
    def __init__(self, replicas, postgres, count, down):
        self.replicas, self.postgres, self.count, self.down = replicas, postgres, count, down
        self.answered = {}  # By request id: its replica, and when the answer came.
        self.failed, self.sent_again = [], 0
        self.seconds = {"three": [], "up": [], "down": []}  # The last two are of two replicas.
        self.state, self.killed, self.restart = "three", None, None

    async def ask(self, number):
        if number == self.count // 3:
            self.killed, self.killed_at = self.replicas.pop(), time.monotonic()
            self.killed.process.kill()
            self.state = "up"
        if number == 2 * self.count // 3:
            self.restart = asyncio.create_task(self.restart_database())
        replica, began = self.replicas[number % len(self.replicas)], time.monotonic()
        try:
            try:
                await self.ask_of(replica, **question(number))
            except aiohttp.ClientError:
                if replica is not self.killed:
                    raise
                self.sent_again += 1  # As a load balancer or an SDK does.
                await self.ask_of(self.replicas[0], **question(number))
        except (aiohttp.ClientError, ValueError) as error:
            self.failed.append(repr(error))
        self.seconds[self.state].append(time.monotonic() - began)

    async def ask_of(self, replica, text, **more):
        headers, reply = await replica.ask(text, **more)
        self.answered[headers["x-evalship-request-id"]] = replica, time.monotonic()
        return headers, reply

    async def restart_database(self):
        self.state, began = "down", time.monotonic()
        await asyncio.to_thread(self.postgres.stop)
        await asyncio.sleep(self.down)
        await asyncio.to_thread(self.postgres.start)
        self.state, self.was_down = "up", time.monotonic() - began

    async def flags_work(self, model):
        """Flag a reply at once on another replica, by the id in its body."""
        one, other = self.replicas[:2]
        _, reply = await self.ask_of(one, "flag me", model=model, temperature=0)
        async with other.session.post("/v1/flag", json={"request_id": reply["id"]}) as flagged:
            headers, _ = await self.ask_of(one, "flag me", model=model, temperature=0)
            return flagged.ok and headers["x-evalship-cache"] == "miss"


async def survive(start, postgres, redis, count, down):
    url = postgres.database()
    shared = {"EVALSHIP_TRACES_URL": url, "EVALSHIP_CACHE_URL": redis.url}
    load = Load([await start(**shared) for _ in range(3)], postgres, count, down)
    began = time.monotonic()
    flags = [await load.flags_work(model) for model in ("echo", "openai:echo")]
    await in_parallel(iter(range(count)), load.ask)
    seconds = time.monotonic() - began
    await load.restart
    await asyncio.sleep(1)  # The replicas find that it is back.
    logs = [await replica.stop() for replica in load.replicas]
    traced = [id for (id,) in postgres.sql("SELECT id FROM traces")]
    [(dropped,)] = postgres.sql("SELECT coalesce(sum(count), 0)::int FROM drops")
    missing = [load.answered[id] for id in load.answered.keys() - set(traced)]
    last_moment = [at for replica, at in missing if replica is load.killed]
    return {
        "answered": len(load.answered),
        "failed": len(load.failed),
        "first_failures": load.failed[:3],
        "cut_off_by_the_kill_and_sent_again": load.sent_again,
        "flags_work": all(flags),
        "traced": len(traced),
        "traced_but_not_answered": len(traced) - len(load.answered) + len(missing),
        "dropped": dropped,
        "missing_of_living_replicas": len(missing) - len(last_moment),
        "lost_with_the_killed_replica": len(last_moment),
        "its_window_seconds": round(load.killed_at - min([load.killed_at, *last_moment]), 3),
        "database_down_seconds": round(load.was_down, 1),
        "requests_while_down": len(load.seconds["down"]),
        "ms_median_p99": {state: quantiles(times) for state, times in load.seconds.items()},
        "said_down_and_back": [[log.count(" is down"), log.count(" is back")] for log in logs],
        "tracebacks": sum(log.count("Traceback") for log in logs),
        "seconds": round(seconds, 1),
    }


def quantiles(seconds):
    ordered = sorted(seconds) or [0]
    return [round(ordered[int(share * len(ordered))] * 1000, 1) for share in (0.5, 0.99)]


def cpu_seconds(pid):
    """Of a process and its children, living or not."""
    total = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            if str(pid) in (path.parent.name, fields[1]):
                total += sum(map(int, fields[11:15]))
    return total / os.sysconf("SC_CLK_TCK")


async def cost(start, postgres, count):
    """Microseconds of CPU for a request, in rounds that take turns."""
    url = postgres.database()
    [(listed,)] = postgres.sql("SELECT pg_read_file('postmaster.pid')")
    gateways = {"sqlite": await start(), "postgres": await start(EVALSHIP_TRACES_URL=url)}
    spent, each = {"sqlite": [], "postgres": [], "database": []}, count // ROUNDS
    for turn in range(ROUNDS + 1):
        for name, gateway in gateways.items():
            pids = {name: gateway.process.pid}
            pids |= {"database": listed.split()[0]} if name == "postgres" else {}
            before = {name: cpu_seconds(pid) for name, pid in pids.items()}
            numbers = iter(range(turn * each, (turn + 1) * each))
            await in_parallel(numbers, lambda n, it=gateway: it.ask(**question(n)))
            await asyncio.sleep(0.3)  # The last traces belong to these requests.
            for name, pid in pids.items() if turn else ():  # The first round warms up.
                spent[name].append((cpu_seconds(pid) - before[name]) / each * 1e6)
    ratios = [ours / base for ours, base in zip(spent["postgres"], spent["sqlite"], strict=True)]
    found = {f"{name}_us": round(median(times)) for name, times in spent.items()}
    return found | {"postgres_over_sqlite": sorted(round(ratio, 2) for ratio in ratios)}


async def span_rate(start, postgres, runs):
    """Spans stored in a second. Each run has four, which are split between three replicas."""
    url = postgres.database()
    replicas = await asyncio.gather(*(start(EVALSHIP_TRACES_URL=url) for _ in range(3)))
    shares = [[], [], []]
    for number in range(runs):
        asked, trace = question(number), os.urandom(16).hex()
        root = span("agent", {"user.id": asked["user"]}, trace=trace)
        shares[number % 3].append(root)
        for share in shares:
            share.append(model_span(asked["text"], parent=root, trace=trace))

    async def send(replica, spans):
        for at in range(0, len(spans), 128):
            body = export(*spans[at : at + 128])
            async with replica.session.post("/v1/traces", json=body) as response:
                assert response.ok
        await replica.stop()  # It ends once its spans are stored.

    began = time.monotonic()
    await asyncio.gather(*map(send, replicas, shares))
    seconds = time.monotonic() - began
    stored = postgres.sql("SELECT count(*), (SELECT count(*) FROM steps) FROM traces")
    assert stored == [(runs, 4 * runs)], stored
    return round(4 * runs / seconds)


async def measure(folder, args):
    (folder / "echo.eval.yaml").write_text(SUITE)
    async with AsyncExitStack() as stack:
        model = web.ServerRunner(web.Server(echo, access_log=None), shutdown_timeout=0.1)
        await model.setup()
        stack.push_async_callback(model.cleanup)
        await web.TCPSite(model, "127.0.0.1", 0, backlog=4096).start()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        redis = stack.enter_context(RedisServer("redis-server", port))
        postgres = stack.enter_context(closing(Postgres()))

        def start(**env):
            base_url = f"http://127.0.0.1:{model.addresses[0][1]}/v1"
            return Replica().start(stack, folder, OPENAI_BASE_URL=base_url, **env)

        found = await survive(start, postgres, redis, args.requests, args.down)
        if args.cost_requests:
            found["cpu"] = await cost(start, postgres, args.cost_requests)
        if args.runs:
            found["spans_a_second"] = await span_rate(start, postgres, args.runs)
        return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--down", type=float, default=5, help="seconds from stop to start")
    parser.add_argument("--cost-requests", type=int, default=20_000)
    parser.add_argument("--runs", type=int, default=6_000, help="of an agent that sends spans")
    with tempfile.TemporaryDirectory() as folder:
        found = uvloop.run(measure(Path(folder), parser.parse_args()))
    print(json.dumps(found, indent=1))
    return not (
        found["flags_work"]
        and not (found["failed"] or found["tracebacks"])
        and found["missing_of_living_replicas"] == found["dropped"]
        and found["traced_but_not_answered"] <= found["cut_off_by_the_kill_and_sent_again"]
        and found["its_window_seconds"] <= MOST_WINDOW_SECONDS
    )


if __name__ == "__main__":
    sys.exit(main())
