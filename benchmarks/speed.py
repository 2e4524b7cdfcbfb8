"""Each front door beside its floor, against a model that answers at once. Linux only.

Usage: speed.py [commands] [client] [gateway]
"""

import asyncio
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from statistics import median

import aiohttp
import floor
import trustme

import evalship
from evalship.core.runtime import flush_all

HERE = Path(__file__).resolve().parent
EVALSHIP = [str(Path(sys.executable).with_name("evalship"))]
FLOOR = [sys.executable, str(HERE / "floor.py")]
MODEL = "openai:gpt-6-luna"
SENTENCE = "I love this kettle, which cost 39.90 and came on 2 March. "
PROMPTS = {"small": SENTENCE, "20 kB": SENTENCE * 345, "200 kB": SENTENCE * 3450}
SUITE = {
    "model": MODEL,
    "prompt": "Classify the sentiment: {{ input }}",
    "cases": "cases.jsonl",
    "checks": [{"one_of": ["positive", "negative"]}, "equals"],
    "concurrency": 32,
}


_numbers = count()


def new(text):
    """No two prompts are equal, though all but their first word repeats, as in a template."""
    return f"{next(_numbers)}. {text}"


def row(job, ours, least, unit, memory=None):
    scale = {"s": 1, "ms": 1e3, "µs": 1e6}[unit]
    cells = [f"{value * scale:,.{2 if unit == 's' else 0}f} {unit}" for value in (ours, least)]
    held = f"{memory:.0f} MiB" if memory else ""
    print(f"| {job} | {' | '.join(cells)} | {ours / least:.1f}× | {held} |", flush=True)


@contextmanager
def serving(*command):
    """Start a server, whose port goes in place of None, and give its process and port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [str(port if word is None else word) for word in command]
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        for _ in range(1000):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.02)
        yield process, port
    finally:
        process.terminate()
        process.wait()


def measure(command, exits=(0,)):
    """Wall seconds, CPU seconds and peak MiB."""
    began = time.perf_counter()
    # Through a small process, since Linux counts a parent's memory in its child's peak.
    meter = "import os,sys; u=os.wait4(os.spawnvp(os.P_NOWAIT,sys.argv[1],sys.argv[1:]),0); "
    meter += "print(u[1],u[2].ru_utime+u[2].ru_stime,u[2].ru_maxrss/1024,file=sys.stderr)"
    done = subprocess.run([sys.executable, "-Sc", meter, *command], capture_output=True, text=True)
    status, cpu, memory = map(float, done.stderr.split()[-3:])
    assert os.waitstatus_to_exitcode(int(status)) in exits, done.stdout + done.stderr
    return time.perf_counter() - began, cpu, memory


def project(cases):
    for name in (".evalship", "floor.db", "a.baseline.json"):
        shutil.rmtree(name) if Path(name).is_dir() else Path(name).unlink(missing_ok=True)
    Path("a.eval.yaml").write_text(json.dumps(SUITE))
    with Path("cases.jsonl").open("w") as file:
        for n in range(cases):
            word, label = ("love", "positive") if n % 2 else ("hate", "negative")
            print(json.dumps({"input": f"Order {n}: I {word} it.", "expect": label}), file=file)


def commands():
    def pair(job, ours, least, before=lambda: None, rounds=3, times=1):
        taken = []
        for _ in range(rounds):
            before()
            taken.append((*measure(ours), measure(least)[1]))
        wall, cpu, memory, bare = map(median, zip(*taken, strict=True))
        row(f"{job}, CPU", cpu, bare * times, "ms", memory)
        return wall, cpu, memory

    run, bare = [*EVALSHIP, "run", "a.eval.yaml"], [*FLOOR, "run"]
    pair("`--help`", [*EVALSHIP, "--help"], [sys.executable, "-c", ""], rounds=9)
    pair("`run`, 20 cases", run, bare, lambda: project(20), rounds=9)
    fewer = pair("`run`, 10,000 cases", run, bare, lambda: project(10_000))
    pair("the same, warm cache", run, bare)
    for report in ("json", "junit", "markdown", "html"):
        pair(f"the same with `--{report}`", [*run, f"--{report}", "report"], bare)
    for job, times in (("baseline", 5), ("gate", 1)):
        command = [*EVALSHIP, job, "a.eval.yaml"]
        pair(f"`{job}`, 10,000 cases", command, bare, Path("floor.db").unlink, 1, times)
    more = pair("`run`, 100,000 cases", run, bare, lambda: project(100_000))
    wall, cpu, memory = (f"{large / small:.1f}×" for large, small in zip(more, fewer, strict=True))
    print(f"| the same, over 10,000 cases | wall {wall}, CPU {cpu} | | | {memory} |")


async def cpu_a_call(call, at_once=32, clock=time.process_time):
    async def work(until):
        calls = 0
        while time.monotonic() < until:
            await call()
            calls += 1
        return calls

    rounds = []
    for seconds in (0.3, 1, 1, 1):
        began, until = clock(), time.monotonic() + seconds
        calls = sum(await asyncio.gather(*(work(until) for _ in range(at_once))))
        flush_all()  # The traces belong to these calls.
        rounds.append((clock() - began) / calls)
    return median(rounds[1:])


async def drain(pieces):
    async for _ in pieces:
        pass


async def client():
    async def pair(job, ours, least, at_once=32):
        row(job, await cpu_a_call(ours, at_once), await cpu_a_call(least, at_once), "µs")

    waiting, blocking = (
        kind(MODEL, cache="off") for kind in (evalship.AsyncClient, evalship.Client)
    )

    async def block():
        blocking.ask(SENTENCE)

    async with aiohttp.ClientSession() as session:

        def bare(text=SENTENCE):
            return floor.ask(session, text)

        for size, text in PROMPTS.items():
            job = f"`AsyncClient.ask`, {size} prompt"
            await pair(
                job, lambda text=text: waiting.ask(new(text)), lambda text=text: bare(new(text))
            )
        await pair("`Client.ask`, one at a time", block, bare, 1)
        long = evalship.AsyncClient(MODEL, cache="off", params={"max_tokens": 2000})
        await pair(
            "`AsyncClient.stream`, 2,000 pieces",
            lambda: drain(long.stream(SENTENCE)),
            lambda: drain(floor.stream(session, SENTENCE, 2000)),
            4,
        )

    authority = trustme.CA()
    authority.cert_pem.write_to_path("authority.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("server.pem")
    context = ssl.create_default_context(cafile="authority.pem")
    with serving(sys.executable, HERE / "instant.py", None, "server.pem") as (_, port):
        plain = dict(os.environ)
        os.environ.update(
            OPENAI_BASE_URL=f"https://127.0.0.1:{port}/v1", SSL_CERT_FILE="authority.pem"
        )
        secure = evalship.AsyncClient(MODEL, cache="off")
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=context)) as session:
            await pair("`AsyncClient.ask`, TLS", lambda: secure.ask(SENTENCE), bare)
        os.environ.update(plain)


async def gateway():
    def usage(process):
        fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
        seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        return seconds, int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 2**20

    async def through(server, body):
        process, port = server
        url, data = f"http://127.0.0.1:{port}/v1/chat/completions", floor.encode(body)

        async def call():
            sent = data.replace(b"NEW", new("").encode(), 1)
            async with session.post(url, data=sent, headers=floor.HEADERS) as response:
                assert response.status == 200
                await response.read()

        return await cpu_a_call(call, clock=lambda: usage(process)[0])

    def body(text, **more):
        return {
            "model": "gpt-6-luna",
            "messages": [{"role": "user", "content": f"NEW{text}"}],
            **more,
        }

    jobs = {f"{size} prompt": body(text) for size, text in PROMPTS.items()}
    jobs["2,000 pieces"] = body(SENTENCE, stream=True, max_tokens=2000)
    with ExitStack() as stack:
        ours = stack.enter_context(serving(*EVALSHIP, "serve", "--port", None))
        bare = stack.enter_context(serving(*FLOOR, "serve", None))
        async with aiohttp.ClientSession() as session:
            for job, sent in jobs.items():
                taken = await through(ours, sent), await through(bare, sent)
                row(f"gateway, {job}", *taken, "µs", usage(ours[0])[1])


def main(parts):
    jobs = {
        "commands": commands,
        "client": lambda: asyncio.run(client()),
        "gateway": lambda: asyncio.run(gateway()),
    }
    print("| job | evalship | floor | ratio | memory |\n|---|---|---|---|---|")
    with serving(sys.executable, HERE / "instant.py", None) as (_, port):
        for part in parts or jobs:
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                os.environ.update(OPENAI_BASE_URL=f"http://127.0.0.1:{port}/v1", OPENAI_API_KEY="x")
                os.environ["EVALSHIP_HOME"] = f"{folder}/.evalship"
                jobs[part]()


if __name__ == "__main__":
    main(sys.argv[1:])
