import asyncio
import http.client
import json
import os
import re
import subprocess
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from queue import Queue
from threading import Thread

import pytest

from evalship.core.listener import Listener
from evalship.core.runtime import flush_all, run
from evalship.gateway.app import Gateway
from evalship.gateway.callers import ApiKeys
from evalship.gateway.catalog import Catalog
from evalship.gateway.metrics import WorkerMetrics
from evalship.gateway.server import accepting


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    raw: bytes

    @property
    def json(self):
        return json.loads(self.raw)

    @property
    def error(self):
        return self.json["error"]

    @property
    def text(self):
        return self.json["choices"][0]["message"]["content"]

    @property
    def events(self):
        return [json.loads(data) for data in re.findall(rb"^data: ?(\{.*)$", self.raw, re.M)]

    def __getitem__(self, name):
        return self.headers[f"x-evalship-{name}"]


@cache  # Making a client is slow, and copying one is not.
def sdk(module, client):
    return getattr(import_module(module), client)(api_key="unused", base_url="http://127.0.0.1")


class Door:
    """A running gateway, and ways to call it."""

    def __init__(self, origin):
        self.origin = origin
        self.url = f"{origin}/v1"
        self.port = int(origin.rpartition(":")[2])
        self.open = []

    def begin(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        self.open.append(connection)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, path, body, headers or {})
        return connection

    def send(self, method, path, body=None, headers=None):
        connection = self.begin(method, path, body, headers)
        response = connection.getresponse()
        answer = Answer(response.status, response.headers, response.read())
        connection.close()
        return answer

    def post(self, path, body, headers=None):
        return self.send("POST", path, body, headers)

    def get(self, path, headers=None):
        return self.send("GET", path, None, headers)

    def ask(self, text="hi", model="m", headers=None, **fields):
        body = {"model": model, "messages": [{"role": "user", "content": text}], **fields}
        return self.post("/v1/chat/completions", body, headers)

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        found = re.findall(rf"^evalship_{name}({{.*}})? (\S+)$", self.metrics(), re.M)
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        return sum(float(value) for have, value in found if all(part in have for part in wanted))

    def metrics(self):
        return self.get("/metrics").raw.decode()

    def openai(self):
        return sdk("openai", "OpenAI").copy(base_url=self.url)

    def anthropic(self):
        return sdk("anthropic", "Anthropic").copy(base_url=self.origin)

    def close(self):
        for connection in self.open:
            connection.close()


@pytest.fixture
def gateway(server, write):
    """Starts a gateway in this process: `gateway(name="suite's YAML", allow=["glob"])`."""
    stack = AsyncExitStack()

    def start(allow=(), **suites):
        for name, content in suites.items():
            write(f"evals/{name}.eval.yaml", content)
        listener, counts = Listener("127.0.0.1", 0), WorkerMetrics()
        stack.enter_context(listener.socket)
        gateway = Gateway(Catalog([], allow, listener, 1), ApiKeys(), counts, [counts], False)
        run(stack.enter_async_context(accepting(gateway, listener)))
        door = Door(listener.url)
        stack.callback(door.close)
        return door

    yield start
    run(asyncio.wait_for(stack.aclose(), 10))
    flush_all()


class Process(Door):
    def __init__(self, *arguments, env=None):
        program = Path(sys.executable).with_name("evalship")
        self.process = subprocess.Popen(
            [program, "serve", "--port", "0", *arguments],
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.printed = ""
        self._lines = Queue()
        Thread(target=self._read, daemon=True).start()
        super().__init__(re.search(r"http://[\d.:]+", self.wait_for("Serving on"))[0])

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self.printed += line
                self._lines.put(line)
        self._lines.put(None)

    def wait_for(self, text):
        """The next line that has this text; with None, the end of all output."""
        while (line := self._lines.get(timeout=60)) is not None:
            if text and text in line:
                return line
        assert text is None, self.printed
        return None

    def stop(self):
        self.process.terminate()
        self.wait_for(None)
        return self.process.wait(60)


@pytest.fixture
def serve(server):
    """Starts the real program: `serve("--workers", "2")`."""
    started = []

    def start(*arguments, env=None):
        started.append(Process(*arguments, env=env))
        return started[-1]

    yield start
    for door in started:
        door.close()
        door.process.kill()
        door.process.wait()
