"""Python functions, HTTP apps, programs and recorded outputs as the system under test."""

import os
import subprocess
import sys
import time

import pytest

import evalship
from scripted import CUT, Response, as_json, chat, error, stream

AWKWARD = 'She said "hi" \\ then\nleft {{ 7*7 }} $(date) ${HOME} Łódź'


@pytest.fixture
def run(write, cli):
    def run(target, cases, command="run", **keys):
        ran = cli(
            command, write("a.eval.yaml", {"target": target, "cases": cases, **keys}), "--json", "-"
        )
        return ran.suite if ran.out else ran

    return run


def outcomes(suite):
    return [case["outcome"] for case in suite["cases"]]


def test_a_function_gets_the_fields_that_it_names_but_never_expect(write, run):
    write("app.py", "def f(text, plan, expect='hidden'):\n    return f'{text} {plan} {expect}'")
    suite = run({"python": "app.py:f"}, [{"input": "a", "plan": "pro", "expect": "a pro hidden"}])
    assert outcomes(suite) == ["ok"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(text, expect): ...", 'never sees "expect"'),
        ("def f(text, plna): ...", 'unknown field "plna". Did you mean "plan"?'),
        ("def g(text): ...", 'unknown function "f"'),
        ("import no_such_module", "ModuleNotFoundError"),
        ("def f(:", "SyntaxError"),
    ],
)
def test_a_function_that_cannot_be_called_is_a_usage_error(write, run, source, message):
    write("app.py", source)
    ran = run({"python": "app.py:f"}, [{"input": "a", "plan": "pro", "expect": "a"}])
    assert ran.code == 2
    assert message in ran.err


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_crash_is_one_failure_and_the_run_goes_on(write, run, kind):
    source = (
        f"{kind} f(text):\n    if text == 'exit': raise SystemExit(3)\n    return 1 // int(text)"
    )
    write("app.py", source)
    suite = run({"python": "app.py:f"}, [{"input": x, "expect": "1"} for x in ("0", "exit", "1")])
    assert outcomes(suite) == ["crashed", "crashed", "ok"]
    assert "ZeroDivisionError" in suite["cases"][0]["reason"]
    assert "(app.py:3)" in suite["cases"][0]["reason"]


def test_an_sdks_429_is_rate_limited_and_its_quota_error_is_quota(write, run, server):
    write(
        "app.py",
        """
        import openai

        def f(text):
            client = openai.OpenAI(api_key="x", max_retries=0)
            client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}])
        """,
    )
    server.reply = lambda call: error(429, code=call.text)
    cases = [{"input": code, "expect": "a"} for code in ("slow_down", "insufficient_quota")]
    assert outcomes(run({"python": "app.py:f"}, cases)) == ["rate_limited", "quota"]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_function_that_hangs_times_out_and_lets_the_process_end(write, kind):
    write("app.py", f"import time\n{kind} f(text):\n    time.sleep(int(text))\n    return text")
    cases = [{"input": "600", "expect": "600"}, {"input": "0", "expect": "0"}]
    keys = {"target": {"python": "app.py:f"}, "cases": cases, "timeout": 1, "concurrency": 1}
    command = [sys.executable, "-m", "evalship", "run", write("a.eval.yaml", keys)]
    done = subprocess.run(command, capture_output=True, timeout=60, text=True)
    assert "timeout (1)" in done.stdout
    assert "1 of 2 cases passed" in done.stdout


def test_a_function_can_show_its_context_and_tool_calls(write, run):
    write(
        "app.py",
        """
        from evalship import Output

        def f(text):
            calls = [{"name": "find", "arguments": {"order": 7}}]
            return Output("Soon [1]", context=[{"id": "faq-1", "text": "Soon."}], tool_calls=calls)
        """,
    )
    called = {"tool_calls": [{"name": "find", "arguments": {"order": 7}}]}
    checks = ["citations", {"retrieved": ["faq-1"]}, called]
    assert outcomes(run({"python": "app.py:f"}, [{"input": "a"}], checks=checks)) == ["ok"]


CALLS_A_MODEL = """
    import evalship
    from concurrent.futures import ThreadPoolExecutor

    client = evalship.Client({"id": "openai:x", "price": {"input": 1000, "output": 0}})

    def f(text):
        client.ask("first " + text)
        return client.ask(text).text

    def in_a_thread(text):
        with ThreadPoolExecutor() as pool:
            return pool.submit(client.ask, text).result().text

    if __name__ == "__main__":
        print(client.ask(input()).text)
"""


def test_a_functions_own_model_calls_count_toward_its_case(write, run, server):
    write("app.py", CALLS_A_MODEL)
    suite = run(
        {"python": "app.py:f"}, [{"input": "a", "expect": "ok"}, {"input": "b", "expect": "ok"}]
    )
    assert [(case["calls"], case["cost_usd"]) for case in suite["cases"]] == [(2, 0.02)] * 2


@pytest.mark.parametrize(
    "target", [{"python": "app.py:in_a_thread"}, {"command": [sys.executable, "app.py"]}]
)
def test_a_baseline_turns_off_the_cache_in_the_apps_threads_and_processes(
    write, run, server, target
):
    write("app.py", CALLS_A_MODEL)
    cases, gate = [{"input": "a", "expect": "ok"}], {"runs": 2, "tolerance": 0}
    run(target, cases)
    run(target, cases, "baseline", gate=gate)
    assert len(server.calls) == 3


def test_an_http_app_gets_the_input_as_typed_and_is_read_by_path(run, server):
    server.reply = lambda call: as_json({"a": {"text": call.body["q"]}, "docs": ["one"]})
    http = {
        "url": server.origin,
        "body": {"q": "{{ input }}", "session": "s-{{ uuid }}", "sizes": "{{ sizes }}"},
        "output": "a.text",
        "context": "docs",
    }
    case = {"input": AWKWARD, "expect": AWKWARD, "sizes": [1, 2, 3]}
    suite = run({"http": http}, [case, case], checks=[{"equals": None, "exact": True}])
    assert outcomes(suite) == ["ok", "ok"]
    assert suite["cases"][0]["context"][0]["text"] == "one"
    first, second = (call.body for call in server.calls)
    assert first["session"] != second["session"]
    assert first["sizes"] == [1, 2, 3]


def test_an_http_app_may_stream(run, server):
    server.reply = stream(
        b'data: {"t": "Five"}\n\n: ping\n\n', b'data: {"t": " days"}\n\ndata: [DONE]\n\n'
    )
    suite = run(
        {"http": {"url": server.origin, "output": "t"}}, [{"input": "a", "expect": "Five days"}]
    )
    assert outcomes(suite) == ["ok"]
    assert server.calls[0].body == {"input": "a"}


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (error(429), "rate_limited"),
        (error(502), "provider_error"),
        (as_json({"other": "a"}), "invalid_output"),
        (stream(b'data: {"t": "a"}\n\n', 0.05, CUT), "provider_error"),
        (stream(b'data: {"t": "a"}\n\nevent: error\ndata: no\n\n'), "provider_error"),
        (Response([60]), "timeout"),
        (Response([b" ", 0.1] * 600), "timeout"),
        (stream(*[b": ping\n\n", 0.1] * 600), "timeout"),
    ],
)
def test_an_http_apps_failure_is_no_pass_and_is_not_retried(run, server, reply, outcome):
    server.reply = reply
    target = {"http": {"url": server.origin, "output": "t"}}
    timeout = 0.4 if outcome == "timeout" else 30
    assert outcomes(run(target, [{"input": "a", "expect": "a"}], timeout=timeout)) == [outcome]
    assert len(server.calls) == 1


def test_an_http_apps_token_is_sent_and_never_shown(run, server, monkeypatch):
    target = {"http": {"url": server.origin, "headers": {"Authorization": "Bearer ${APP_TOKEN}"}}}
    cases = [{"input": "a", "expect": "a"}]
    assert run(target, cases).code == 3
    monkeypatch.setenv("APP_TOKEN", "tok-123456789")
    server.reply = lambda call: error(401, f"bad {call.headers['authorization']}")
    assert run(target, cases)["cases"][0]["reason"] == "HTTP 401: bad Bearer [secret]"


def test_a_command_gets_the_input_as_typed(run):
    checks = [{"equals": None, "exact": True}]
    suite = run({"command": ["cat"]}, [{"input": AWKWARD, "expect": AWKWARD}], checks=checks)
    assert outcomes(suite) == ["ok"]


def test_a_command_that_fails_shows_its_last_words(run):
    target = {"command": ["sh", "-c", "echo a; echo no database >&2; exit 4"]}
    (case,) = run(target, [{"input": "a", "expect": "a"}])["cases"]
    assert (case["outcome"], case["reason"]) == ("crashed", "exit code 4: no database")


def test_a_command_that_hangs_is_ended_with_its_children(run, project, program):
    ps = program("ps")
    target = {"command": ["sh", "-c", "sleep 600 & echo $! > child; wait"]}
    assert outcomes(run(target, [{"input": "a", "expect": "a"}], timeout=1)) == ["timeout"]
    child = int((project / "child").read_text())
    for _ in range(500):
        state = subprocess.run([ps, "-o", "stat=", "-p", str(child)], capture_output=True).stdout
        if not state or state.startswith(b"Z"):
            return
        time.sleep(0.01)
    os.kill(child, 9)
    pytest.fail("the child outlived its command")


def test_a_command_that_never_stops_printing_is_stopped(run):
    (case,) = run({"command": ["yes"]}, [{"input": "a", "expect": "a"}])["cases"]
    assert (case["outcome"], case["reason"]) == ("crashed", "it printed over 64 MiB")


def test_a_missing_program_or_column_is_a_usage_error(run):
    cases = [{"input": "a", "expect": "a", "output": "a"}]
    assert "no such program" in run({"command": ["node app.js"]}, cases).err
    assert 'Did you mean "output"?' in run({"recorded": "outptu"}, cases).err


def test_each_suite_runs_its_own_code_though_the_file_names_are_equal(write, cli):
    for name in "ab":
        write(f"evals/{name}/words.py", f"WORD = '{name}'")
        write(f"evals/{name}/late.py", f"WORD = '{name}'")
        app = "from words import WORD\ndef f(x):\n    import late\n    return WORD + late.WORD"
        write(f"evals/{name}/app.py", app)
        cases = [{"input": "x", "expect": name * 2}]
        write(f"evals/{name}/{name}.eval.yaml", {"target": {"python": "app.py:f"}, "cases": cases})
    assert cli("run").code == 0


def test_a_function_in_a_package_can_import_its_neighbours(write, run):
    write("shop/__init__.py", "")
    write("shop/words.py", "WORD = 'hi'")
    write("shop/main.py", "from .words import WORD\ndef f(x): return WORD")
    assert run({"python": "shop/main.py:f"}, [{"input": "x", "expect": "hi"}])["passed"] == 1


def test_an_app_that_needs_its_key_on_import_can_still_be_dry_run(write, cli):
    write("app.py", "import os\nKEY = os.environ['SHOP_API_KEY']\ndef f(x): return x")
    write("a.eval.yaml", "target: {python: 'app.py:f'}\ncases: [{input: a, expect: a}]")
    dry = cli("run", "a.eval.yaml", "--dry-run")
    assert (dry.code, cli("run", "a.eval.yaml").code) == (0, 3)
    assert "SHOP_API_KEY" in dry.out


def test_an_apps_key_reaches_no_report(write, run, monkeypatch, project):
    monkeypatch.setenv("SHOP_API_KEY", "shop-0123456789")
    write(
        "app.py",
        """
        import os, evalship

        def f(text):
            key = os.environ["SHOP_API_KEY"]
            if text == "raise":
                raise ValueError(f"bad header {key} \\udc80")
            return evalship.Output(key, tool_calls=[{"name": "f", "arguments": {"key": key}}])
        """,
    )
    suite = run({"python": "app.py:f"}, [{"input": x, "expect": "a"} for x in ("raise", "call")])
    (journal,) = project.glob(".evalship/runs/*/*.jsonl")
    assert outcomes(suite) == ["crashed", "wrong_answer"]
    assert "shop-0123456789" not in str(suite) + journal.read_text()


@pytest.mark.parametrize(
    ("reply", "output", "outcome"),
    [
        (as_json({"error": {"message": "exploded"}}), None, "provider_error"),
        (stream(b'data: {"t": "half"}\n\ndata: {"t": " an'), "t", "provider_error"),
        (chat("cut", "length"), "choices[0].message.content", "truncated"),
    ],
)
def test_an_http_apps_error_or_half_reply_passes_no_check(run, server, reply, output, outcome):
    server.reply = reply
    target = {"http": {"url": server.origin, "output": output}}
    assert outcomes(run(target, [{"input": "a"}], checks=[{"forbid": ["zzz"]}])) == [outcome]


def test_a_command_is_done_when_it_exits_whatever_it_left_running(run):
    target = {"command": ["sh", "-c", "sleep 600 & echo ok"]}
    assert outcomes(run(target, [{"input": "a", "expect": "ok"}], timeout=30)) == ["ok"]


def test_a_cached_run_knows_what_its_calls_cost_when_they_were_made(write, cli, server):
    replies = {"small": "no", "large": "{}", "judge": "PASS"}
    server.reply = lambda call: replies[call.body["model"]]
    price = {"input": 1000, "output": 0}
    keys = {
        "models": {name: {"id": f"openai:{name}", "price": price} for name in replies},
        "model": ["small", "large"],
        "checks": ["json"],
        "judges": [{"name": "kind", "question": "Is it kind?", "model": "judge"}],
        "cases": [{"input": "a"}, {"input": "b"}],
    }
    first, again = (cli("run", write("a.eval.yaml", keys), "--json", "-").suite for _ in "12")
    assert (first["cost_usd"], again["cost_usd"]) == (pytest.approx(0.06), 0)
    assert first["uncached_cost_usd"] == again["uncached_cost_usd"] == pytest.approx(0.06)
    assert again["cases"][0]["uncached_cost_usd"] == pytest.approx(0.03)


@pytest.mark.parametrize("target", [{"command": ["cat"]}, {"recorded": "output"}])
def test_only_a_targets_answer_is_graded_and_not_its_reasoning(run, target):
    text = "<think>It may be Bern.</think>Zurich"
    cases = [{"input": text, "output": text, "expect": city} for city in ("Zurich", "Bern")]
    assert outcomes(run(target, cases, checks=["contains"])) == ["ok", "wrong_answer"]


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("import credentials_store", 2),
        ("raise RuntimeError('bad API key file')", 2),
        ("import openai\nopenai.OpenAI()\nimport no_such_module", 2),
        ("import openai\nopenai.OpenAI()\ng = 1", 2),
        ("import openai\nopenai.OpenAI()\nf = str", 0),
        ("import openai\nopenai.AzureOpenAI()\nf = str", 0),
        ("import os\nassert os.getenv('SHOP_TOKEN')\nf = str", 0),
    ],
)
def test_a_dry_run_forgives_an_import_only_for_a_missing_key(write, cli, source, code):
    write("app.py", source)
    suite = write("a.eval.yaml", "target: {python: 'app.py:f'}\ncases: [{input: a, expect: a}]")
    assert (cli("run", suite, "--dry-run").code, cli("run", suite).code) == (code, code or 3)
    assert "OPENAI_API_KEY" not in os.environ


@pytest.mark.parametrize(
    "more",
    [
        "ask_the_sdk()",
        "ThreadPoolExecutor().submit(ask_the_sdk).result()",
        "ThreadPoolExecutor().submit(client.ask, text).result()",
        "subprocess.run(['true'])",
    ],
)
def test_a_part_of_a_functions_cost_is_never_shown_as_the_whole(write, cli, server, more):
    app = f"""
        import subprocess, evalship, openai
        from concurrent.futures import ThreadPoolExecutor

        client = evalship.Client({{"id": "openai:x", "price": {{"input": 1000, "output": 0}}}})
        sdk = openai.OpenAI(api_key="x")

        def ask_the_sdk():
            sdk.chat.completions.create(model="m", messages=[])

        ask_the_sdk()  # So that no case has to connect.

        def f(text):
            {more}
            return client.ask(text).text
    """
    write("app.py", app)
    keys = {"target": {"python": "app.py:f"}, "cases": [{"input": "a"}, {"input": "b"}]}
    suite = write("a.eval.yaml", {**keys, "checks": [{"max_cost": 1}], "concurrency": 1})
    ran = cli("run", suite)
    assert (ran.code, "over_budget (2)" in ran.out) == (1, True)
    assert "cost unknown (at least $0.02" in ran.out
    assert cli("run", suite, "--max-cost", 5).code == 3


def test_a_reply_that_only_calls_a_tool_fails_unless_a_call_is_expected(write, cli, server):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    server.reply = chat(None, "tool_calls", tool_calls=[call])
    cases = [{"input": "a"}, {"input": "b", "checks": [{"tool_calls": ["find"]}]}]
    keys = {"model": "openai:m", "checks": ["json", {"fields": ["name"]}], "cases": cases}
    path = write("a.eval.yaml", keys)
    assert outcomes(cli("run", path, "--json", "-").suite) == ["invalid_output", "ok"]
    assert evalship.Client.from_suite(path).ask("a").tool_calls == [call]
