"""How each eval feature grows: CPU time and peak memory at one size, and at ten times it.

Usage: growth.py [agents] [failures] [chats] [suites]

Linux only, and it needs git and the `otel` extra. Every figure includes start-up, which the first
row shows. Where each call is sent the whole history, ten times the steps is 100 times the input.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import evalship

TOOLS = ("find_order", "track_parcel", "read_policy", "list_stock")
WORDS = "the parcel order late refund 12.50 kettle März sent on Friday was not A-7 box".split()  # noqa: SIM905
RUN_CHECKS = [
    {"actions": ["refund"], "tools": ["refund", "cancel"], "failed": "^Error"},
    {"never_calls": ["delete_account"]},
    {"max_steps": 100_000},
    {"contains": "refunded"},
]
MODEL = "openai:gpt-6-luna"


def prose(chance, words):
    return " ".join(chance.choices(WORDS, k=chance.randint(words // 2, words * 2)))


def exchanges(task):
    """An agent's calls and their results. One in ten fails, and the last is the refund."""
    chance, last = random.Random(task["goal"]), task["steps"] // 2 - 1
    for n in range(last + 1):
        name = "refund" if n == last else chance.choice(TOOLS)
        function = {"name": name, "arguments": json.dumps({"order": n, "why": prose(chance, 5)})}
        call = {"id": f"call_{n}", "type": "function", "function": function}
        result = "Error: try again" if n % 10 == 3 and n < last else prose(chance, 30)
        asked = {"role": "assistant", "content": None, "tool_calls": [call]}
        yield asked, {"role": "tool", "tool_call_id": call["id"], "content": result}


def history(task):
    said = [message for pair in exchanges(task) for message in pair]
    answer = {"role": "assistant", "content": "It is refunded."}
    return [{"role": "user", "content": task["goal"]}, *said, answer]


def by_messages(task):
    """It answers wrongly in the share of cases that broken.txt gives, each in one of 40 ways."""
    chance = random.Random(task["goal"])
    is_wrong = chance.random() < float(Path("broken.txt").read_text())
    wrong = f"Sorry, code {chance.randrange(40)}: {prose(chance, 10)}"
    state = {"orders": [{"id": n, "paid": True} for n in range(task["steps"])]}
    answer = wrong if is_wrong else "It is refunded."
    return evalship.Output(answer, messages=history(task), state=state)


def by_step(task):
    """Each model step is handed the whole history so far, as a model is."""
    messages = [{"role": "user", "content": task["goal"]}]
    for asked, result in exchanges(task):
        with evalship.step(MODEL, kind="model") as step:
            step.input, step.output = messages, asked
        function = asked["tool_calls"][0]["function"]
        with evalship.step(function["name"], kind="tool") as step:
            step.input, step.output = json.loads(function["arguments"]), result["content"]
        messages += (asked, result)
    return "It is refunded."


def by_spans(task):
    from opentelemetry import trace

    tracer, heard = trace.get_tracer("app"), {"role": "user", "content": task["goal"]}

    def span(operation, **attributes):
        named = {f"gen_ai.{key.replace('__', '.')}": it for key, it in attributes.items()}
        tracer.start_span(operation, attributes={"gen_ai.operation.name": operation, **named}).end()

    for asked, result in exchanges(task):
        span("chat", input__messages=json.dumps([heard]), output__messages=json.dumps([asked]))
        name, arguments = asked["tool_calls"][0]["function"].values()
        call = {"tool__call__arguments": arguments, "tool__call__result": result["content"]}
        span("execute_tool", tool__name=name, **call)
        heard = result
    return "It is refunded."


def chatting(messages):
    answer = {"role": "assistant", "content": f"negative, {prose(random.Random(0), 30)}"}
    return evalship.Output(answer["content"], messages=[*messages, answer])


def write(cases, **keys):
    Path("broken.txt").write_text("0")
    Path("app.py").write_text(Path(__file__).read_text())
    Path("cases.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))
    Path("a.eval.yaml").write_text(json.dumps({"cases": "cases.jsonl", **keys}))


def tasks(count, steps):
    return [{"input": {"goal": f"Refund order {n}.", "steps": steps}} for n in range(count)]


def command(name, *options):
    return ["-m", "evalship", name, "a.eval.yaml", *options]


def api(call):
    return ["-c", f"import app, evalship; evalship.{call}"]


def start_up(size):
    write(tasks(1, 2), target={"python": "app.py:by_messages"}, checks=RUN_CHECKS)
    yield "start-up: one case of 2 steps, twice", command("run")


def agents(size):
    judged = {"judges": [{"name": "truthful", "model": MODEL}]}  # It reads up to 600 steps.
    for count, steps, more in ((40, 20, judged), (4, 200, {})):
        job = f"{count} {'judged ' * bool(more)}runs of {steps} steps"
        cases, keys = tasks(count, steps * size), {"checks": RUN_CHECKS, **more}
        for source in ("spans", "messages"):
            write(cases, target={"python": f"app.py:by_{source}"}, **keys)
            yield f"{job}, by {source}", command("run", "--no-cache")
        yield f"{job}, `evaluate`", api(f"evaluate(app.by_messages, 'cases.jsonl', **{keys})")
        recorded = [{"input": it["input"]["goal"], "log": history(it["input"])} for it in cases]
        write(recorded, target={"transcript": "log"}, **keys)
        yield f"{job}, by transcript", command("run", "--no-cache")
    write(tasks(20, 20 * size), target={"python": "app.py:by_step"}, checks=RUN_CHECKS)
    yield "20 runs of 20 steps, by step, each sent the history", command("run")


def failures(size):
    """Each call and each row of the state is expected, and a tenth of them are wrong."""

    def case(task):
        made = [asked["tool_calls"][0]["function"] for asked, _ in exchanges(task)]
        calls = [{"name": it["name"], "arguments": json.loads(it["arguments"])} for it in made]
        for call in calls[::10]:
            call["arguments"]["order"] = -1
        state = {"orders": [{"id": n, "paid": n % 10 > 0} for n in range(task["steps"])]}
        random.Random(0).shuffle(calls)
        return {"input": task, "expect": calls, "checks": [{"state": state}]}

    cases = [case(it["input"]) for it in tasks(5, 200 * size)]
    write(cases, target={"python": "app.py:by_messages"}, checks=["actions", "tool_calls"])
    reports = [f"--{it}=report.{it}" for it in ("json", "junit", "markdown", "html")]
    yield "5 failing runs of 200 steps, with every report", command("run", "--all", *reports)


def chats(size):
    chance = random.Random(0)
    cases = [
        {"turns": [{"user": prose(chance, 20), "expect": "negative"} for _ in range(10 * size)]}
        for _ in range(50)
    ]
    checks = ["contains", {"contains": None, "over": "conversation"}, {"max_steps": 1000}]
    keys = {"conversation": "scripted", "checks": checks}
    write(cases, model=MODEL, prompt="You help a shop's customers.", **keys)
    yield "50 chats of 10 turns, with a prompt", command("run")
    write(cases, target={"python": "app.py:chatting"}, **keys)
    yield "50 chats of 10 turns, with an app", command("run")
    yield "the same, `evalship.run`", api("run('a.eval.yaml')")


def suites(size):
    write(tasks(1000 * size, 4), target={"python": "app.py:by_messages"}, checks=RUN_CHECKS)
    Path("broken.txt").write_text("0.3")
    yield "1,000 runs of 4 steps, 30% failing: `run`", command("run")
    yield "`evalship.run`", api("run('a.eval.yaml')")
    yield "`run --repeat 2`", command("run", "--repeat", "2")
    for report in ("json", "junit", "markdown", "html"):
        yield f"`run --{report}`", command("run", f"--{report}", f"before.{report}")
    yield "`baseline`", command("baseline")
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for words in ("init", "add a.* app.py broken.txt cases.jsonl", "commit -m a"):
        subprocess.run([*git, *words.split()], check=True, capture_output=True)
    Path("broken.txt").write_text("0.4")
    yield "`gate --base`, 10% broken", command("gate", "--base", "HEAD")
    yield "`gate`, 10% broken", command("gate", "--json", "after.json")
    yield "`baseline --update`", command("baseline", "--update", "--accept")
    yield "`compare` of two results", ["-m", "evalship", "compare", "before.json", "after.json"]


def main(names):
    from speed import HERE, measure, serving

    def taken(part, size):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            exits = (0, 1) if part in (failures, suites) else (0,)
            for job, words in part(size):
                yield job, *measure([sys.executable, *words], exits)[1:]
                os.chdir(folder)  # The two sizes take turns, so that they meet the same load.

    parts = [
        part for part in (agents, failures, chats, suites) if part.__name__ in names or not names
    ]
    print("| job | CPU | at 10× | ratio | memory | at 10× | ratio |\n" + "|---" * 7 + "|")
    with serving(sys.executable, HERE / "instant.py", None) as (_, port):
        os.environ.update(OPENAI_BASE_URL=f"http://127.0.0.1:{port}/v1", OPENAI_API_KEY="x")
        os.environ["EVALSHIP_HOME"] = ".evalship"
        for part in (start_up, *parts):
            pairs = zip(taken(part, 1), taken(part, 10), strict=True)
            for (job, cpu, memory), (_, more, most) in pairs:
                print(
                    f"| {job} | {cpu:.2f} s | {more:.2f} s | {more / cpu:.1f}× "
                    f"| {memory:.0f} MiB | {most:.0f} MiB | {most / memory:.1f}× |",
                    flush=True,
                )


if __name__ == "__main__":
    main(sys.argv[1:])
