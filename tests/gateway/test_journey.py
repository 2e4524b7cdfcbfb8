"""One agent goes from its logs to a gate, through two canaries on a fleet, and back to a case."""

import csv
import json
import re
import runpy
import signal
import subprocess
from itertools import count
from pathlib import Path
from shutil import copy

import pytest

from redis_server import RedisServer
from scripted import chat

AGENT = """
import json
from pathlib import Path

import evalship

def run(request, ask):
    messages = request if isinstance(request, list) else [{"role": "user", "content": request}]
    while (messages := [*messages, ask(messages)])[-1].get("tool_calls"):
        [call] = messages[-1]["tool_calls"]
        is_lost = json.loads(call["function"]["arguments"])["order"].startswith("L")
        result = "lost" if is_lost else "delivered"
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return messages

def answer(request):
    client = evalship.Client.from_suite(Path(__file__).with_name("help.eval.yaml"))
    history = run(request, lambda messages: client.ask(messages).message)
    return evalship.Output(history[-1]["content"], messages=history)
"""
SUITE, NEXT = "evals/help.eval.yaml", "evals/next.eval.yaml"
KEYS = """
model: openai:small
target: {python: "agent.py:answer"}
checks: [{actions: null, tools: [refund, escalate]}, {forbid: guarantee}]
"""
RULE = "Refund only what was lost."


def model(call):
    """It follows its system prompt."""
    system, *messages = call.body["messages"]
    system, asked = (
        system["content"],
        [it for it in messages if it["role"] == "user"][-1]["content"],
    )
    wanted = ["find"]
    if "Refund" in asked and (RULE not in system or "L-" in asked):
        wanted.append("refund")
    if "lawyer" in asked and "Escalate" in system:
        wanted.append("escalate")
    if left := wanted[sum(it["role"] == "tool" for it in messages) :]:
        order = json.dumps({"order": re.search(r"[LD]-\d+", asked)[0]})
        function = {"name": left[0], "arguments": order}
        made = {"id": left[0], "type": "function", "function": function}
        return chat(None, "tool_calls", tool_calls=[made])
    return "I guarantee it." if "Reassure" in system and "When" in asked else "It is done."


def git(*arguments):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


@pytest.fixture
def redis(program, free_port, monkeypatch):
    with RedisServer(program("redis-server"), free_port()) as redis:
        monkeypatch.setenv("EVALSHIP_CACHE_URL", redis.url)
        yield


@pytest.mark.real
def test_an_agent_goes_from_logs_to_a_fleet_and_back(
    postgres, redis, server, serve, cli, write, until, program
):
    server.reply, users = model, count()
    run = runpy.run_path(write("evals/agent.py", AGENT))["run"]

    def edit(system, more=""):
        write(SUITE, f"prompt: [system: {system}]{KEYS}cases: help.jsonl\n{more}")

    def ok(*arguments, code=0):
        ran = cli(*arguments)
        assert ran.code == code, ran.out + ran.err
        return ran

    def talk(door, text):
        """The history of one user's run, and the gateway's last answer."""
        user, answers = f"u{next(users)}", []

        def ask(messages):
            body = {"model": "help", "messages": messages, "user": user}
            answers.append(answer := door.post("/v1/chat/completions", body))
            return answer.json["choices"][0]["message"] if answer.status == 200 else {}

        return run(text, ask), answers[-1]

    def reload(expected):
        for door in fleet:
            door.process.send_signal(signal.SIGHUP)
        for door in fleet:
            door.wait_for(expected)

    def gate_candidate(system, code=0):
        write(NEXT, f"extends: help.eval.yaml\nprompt: [system: {system}]\n")
        copy("evals/help.baseline.json", "evals/next.baseline.json")
        ok("gate", NEXT, code=code)

    def verdict_on(system):
        gate_candidate(system)
        ok("baseline", NEXT, "--update")
        edit(RULE, "candidate: {suite: next.eval.yaml, share: 0.5}")
        reload("has a canary")
        for _ in range(10):
            for door in fleet * 50:
                talk(door, f"When will D-{next(users)} come?")
            if (found := cli("rollout", SUITE, "--json", "-")).code != 3:
                break
        return found.json["verdict"]

    # From logs to a suite.
    edit(RULE)
    write("evals/help.jsonl", "")
    before = serve()
    asked = ["Refund L-1", "Refund D-2", "Where is D-3?"]
    write("logs.jsonl", [{"messages": talk(before, text)[0]} for text in asked])
    before.stop()
    queued = ok("review", "--from", "logs.jsonl", "--json", "-").json["items"]
    with Path("sheet.csv").open("w", newline="") as file:
        rows = [[item["id"], "ok", "", ""] for item in queued]
        csv.writer(file).writerows([["id", "verdict", "expect", "note"], *rows])
    ok("review", "--load", "sheet.csv")
    assert "3 always passed" in ok("baseline").out

    # Through a pull request's gate.
    program("git")
    git("init", "--initial-branch=main")
    git("add", "evals")
    git("commit", "--message", "Record a baseline")
    edit("Refund everything.")
    assert "Refund D-2" in ok("gate", "--base", "main", "--changed", code=1).out
    edit(f"Be kind. {RULE}")
    ok("gate", "--base", "main", "--changed")
    edit(RULE)

    # To a canary on two replicas.
    fleet = [serve("--gated", env={"EVALSHIP_HOME": f"replica{at}"}) for at in range(2)]
    gate_candidate("Refund everything.", code=1)
    assert verdict_on(f"Reassure them. {RULE}") == "worse"
    for door in fleet:
        until(lambda door=door: talk(door, "Where is D-3?") and "has stopped" in door.printed)
        assert {talk(door, "When will D-1 come?")[1].status for _ in range(10)} == {200}
    assert verdict_on(f"Be brief. {RULE}") == "no_worse"
    edit(f"Be brief. {RULE}")
    for path in Path("evals").glob("next.*"):
        path.unlink()
    ok("baseline", "--update")
    reload("Reloaded")

    # Back from a flag to a case.
    id = talk(fleet[0], "My lawyer will ask about D-4")[1].json["id"]
    assert fleet[1].post("/v1/flag", {"request_id": id}).status == 200
    until(lambda: "My lawyer" in cli("traces", "--flagged").out)
    ok("promote", id, "--to", SUITE, "--expect", '[{"name": "escalate"}]')
    assert "did not call escalate" in ok("run", code=1).out
    edit(f"Escalate threats. {RULE}")
    assert "4 always passed" in ok("baseline", "--update").out
    reload("Reloaded")
    assert talk(fleet[1], "My lawyer will ask about D-5")[0][-2]["tool_call_id"] == "escalate"
