import json
import subprocess
from collections import Counter

import pytest

SUITE = "evals/s.eval.yaml"


class Feature:
    """A suite whose model answers each case as a test says, and "yes" otherwise.

    `answers[id]` is one reply, or a list of replies whose last one repeats.
    """

    def __init__(self, server, write, cli, project):
        self.server, self.write, self.cli = server, write, cli
        self.file = project / "evals/s.baseline.json"
        self.answers, self.calls = {}, Counter()
        server.reply = self._reply
        self.suite()
        self.cases(20)

    def _reply(self, call):
        id = call.text.split()[-1]
        self.calls[id] += 1
        reply = self.answers.get(id, "yes")
        if isinstance(reply, list):
            return reply.pop(0) if len(reply) > 1 else reply[0]
        return reply

    def suite(self, **keys):
        base = {"model": "openai:m", "prompt": "Q: {{ input }}", "cases": "s.jsonl", "retries": 0}
        self.write(SUITE, {**base, **keys})

    def cases(self, number, expect="yes", **fields):
        """Cases c0, c1 and so on. `c3={"critical": True}` adds to one."""
        ids = [f"c{at}" for at in range(number)]
        rows = [{"id": id, "input": id, "expect": expect, **fields.get(id, {})} for id in ids]
        self.write("evals/s.jsonl", rows)

    def fail(self, *numbers, reply="no"):
        for at in numbers:
            self.answers[f"c{at}"] = list(reply) if isinstance(reply, list) else reply

    def command(self, name, *options):
        self.calls.clear()
        return self.cli(name, SUITE, "--json", "-", *options)

    def record(self, *options):
        ran = self.command("baseline", *options)
        assert ran.code == 0, ran.err
        return ran

    def gate(self, *options):
        ran = self.command("gate", *options)
        ran.gate = ran.suite.get("gate") if ran.out else None
        return ran

    @property
    def recorded(self):
        return {case["id"]: case for case in json.loads(self.file.read_text())["cases"]}


@pytest.fixture
def feature(server, write, cli, project):
    return Feature(server, write, cli, project)


@pytest.fixture
def git(project, program):
    def git(*arguments, check=True):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return subprocess.run([program("git"), *who, *arguments], capture_output=True, check=check)

    git("init", "--initial-branch=main")
    return git
