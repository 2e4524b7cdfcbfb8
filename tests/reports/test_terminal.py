"""`evalship run`: what it prints, writes and exits with."""

import json
import os
import subprocess
import sys

import pexpect
import pytest

from scripted import chat, error

SUITE = """
    model: openai:gpt-6-luna
    prompt: "{{ input }}"
    cases: cases.jsonl
    retries: 0
    params: {max_tokens: 64}
    checks:
      - one_of: [positive, negative]
      - equals
"""


@pytest.fixture
def suite(write, server):
    """A label suite whose model says what each input begins with."""
    server.reply = lambda call: call.text.split()[0]

    def suite(*rows):
        cases = [{"id": f"c{at}", "input": row[0], "expect": row[1]} for at, row in enumerate(rows)]
        write("evals/cases.jsonl", cases)
        return write("evals/labels.eval.yaml", SUITE)

    return suite


def test_a_suite_that_passes_exits_0_with_the_documented_json(suite, cli):
    suite(("positive one", "positive"), ("Negative. two", "negative"))
    ran = cli("run", "--json", "-")
    assert ran.code == 0
    assert ran.json["format"] == 1
    head = {
        key: ran.suite[key] for key in ("name", "complete", "total", "passed", "score", "calls")
    }
    assert head == {
        "name": "labels",
        "complete": True,
        "total": 2,
        "passed": 2,
        "score": 1.0,
        "calls": 2,
    }
    case = ran.suite["cases"][1]
    assert (case["id"], case["output"], case["outcome"]) == ("c1", "negative", "ok")
    assert case["model"] == "openai:gpt-6-luna"
    assert ran.suite["cost_usd"] == pytest.approx(2 * (10 * 0.10 + 2 * 0.50) / 1e6)


def test_the_report_shows_the_failing_input_with_expected_got_and_why(suite, cli):
    suite(("positive it broke", "negative"), ("positive great", "positive"), ("maybe", "negative"))
    ran = cli("run")
    assert ran.code == 1
    assert "✗ positive it broke  [c0]\n    expected  negative\n    got       positive" in ran.out
    assert "positive great" not in ran.out
    assert "1 of 3 cases passed: 33.3% (95% interval 6–79%)" in ran.out
    assert "50% invalid_output: state the format" in ran.out
    assert "negative → positive" in ran.out


def test_errors_stay_in_the_denominator(suite, server, cli):
    suite(*[("positive", "positive")] * 3, ("negative", "positive"), *[("down", "positive")] * 4)
    server.reply = lambda call: error(503) if call.text == "down" else call.text
    ran = cli("run", "--json", "-", "--no-cache")
    assert (ran.suite["passed"], ran.suite["total"], ran.suite["score"]) == (3, 8, 0.375)
    assert ran.suite["failure_shares"] == {"provider_error": 0.8, "wrong_answer": 0.2}
    assert "with 4 unanswered" in ran.err


def test_a_cut_off_reply_is_truncated_even_if_its_text_is_right(suite, server, cli):
    suite(("a", "positive"))
    server.reply = chat("positive", "length")
    ran = cli("run", "--json", "-")
    assert ran.suite["cases"][0]["outcome"] == "truncated"
    assert "100% truncated: raise max_tokens (now 64)" in ran.err


@pytest.mark.parametrize(
    ("reply", "outcome", "code"),
    [
        (error(429), "rate_limited", 3),
        (error(504), "timeout", 3),
        (error(401), "auth", 3),
        (error(429, code="insufficient_quota"), "quota", 3),
        (error(400), "bad_request", 1),
        (error(500), "provider_error", 3),
        (chat("", "content_filter"), "filtered", 1),
        ("perhaps", "invalid_output", 1),
        ("negative", "wrong_answer", 1),
    ],
)
def test_the_exit_code_tells_worse_from_could_not_run(suite, server, cli, reply, outcome, code):
    suite(("a", "positive"))
    server.reply = reply
    ran = cli("run", "--json", "-")
    assert (ran.suite["cases"][0]["outcome"], ran.code) == (outcome, code)


def test_a_filter_that_selects_nothing_is_an_error(suite, server, cli):
    suite(("positive", "positive"))
    ran = cli("run", "--only", "c00")
    assert (ran.code, server.calls) == (2, [])
    assert 'unknown tag or id "c00". Did you mean "c0"?' in ran.err


def test_a_missing_key_is_named_before_any_call(write, cli):
    write("evals/a.eval.yaml", "model: anthropic:claude-haiku-5-5\ncases: [{input: a, expect: b}]")
    ran = cli("run")
    assert ran.code == 3
    assert "ANTHROPIC_API_KEY" in ran.err


def test_a_bad_second_suite_is_found_before_the_first_is_paid_for(suite, write, server, cli):
    suite(("positive", "positive"))
    write("evals/z.eval.yaml", "modle: openai:x")
    assert (cli("run").code, server.calls) == (2, [])


def test_many_failures_fit_a_screen_and_all_shows_the_rest(suite, cli):
    suite(*[(f"positive {n}", "negative") for n in range(200)])
    short = cli("run").out
    assert len(short.splitlines()) < 45
    assert "… and 199 more" in short
    assert "evalship run evals/labels.eval.yaml --failed --all" in short
    assert cli("run", "--failed", "--all").out.count("✗") == 200


def test_cases_keep_the_order_of_the_file(suite, server, cli):
    suite(*[(f"positive {n}", "positive") for n in range(8)])
    server.reply = lambda call: chat("positive", delay=(8 - int(call.text[-1])) / 100)
    assert [c["id"] for c in cli("run", "--json", "-").suite["cases"]] == [
        f"c{n}" for n in range(8)
    ]
    assert server.most_at_once > 1


def test_slices_by_tag_put_the_worst_first(write, cli):
    rows = [("a", "a", "billing"), ("b", "x", "refunds"), ("c", "c", "refunds")]
    write("c.jsonl", [{"input": i, "expect": i, "out": o, "tags": [t]} for i, o, t in rows])
    ran = cli("run", write("a.eval.yaml", "target: {recorded: out}\ncases: c.jsonl"))
    assert "refunds  1/2   50%\n  billing  1/1  100%" in ran.out


def test_two_models_give_one_table(suite, server, cli):
    suite(("a", "positive"))
    server.reply = lambda call: "positive" if call.body["model"] == "big" else "negative"
    ran = cli("run", "--model", "openai:tiny", "--model", "openai:big")
    *_, tiny, big = ran.out.splitlines()
    assert tiny.split()[:4] == ["labels", "openai:tiny", "0/1", "0%"]
    assert big.split()[:4] == ["labels", "openai:big", "1/1", "100%"]


def test_each_repeat_is_a_call_of_its_own_and_is_then_cached(suite, server, cli):
    suite(("a", "positive"))
    server.script("positive", "negative", "positive", "positive")
    for _ in range(2):
        ran = cli("run", "--repeat", "4", "--json", "-")
        assert ran.suite["pass_rates"] == {"c0": 0.75}
        assert len(server.calls) == 4
    assert "3/4  c0" in ran.err


def test_a_report_path_is_made_or_refused_before_spending(suite, server, write, cli, project):
    suite(("positive", "positive"))
    write("file", "not a folder")
    ran = cli("run", "--json", "file/report.json")
    assert (ran.code, server.calls) == (2, [])
    assert cli("run", "--json", "new/folder/report.json").code == 0
    assert json.loads((project / "new/folder/report.json").read_text())["suites"][0]["passed"] == 1


def test_stdout_holds_only_json_even_if_the_app_prints(write, cli):
    write("app.py", "import os\nprint('loading')\ndef f(x):\n    os.write(1, b'raw')\n    return x")
    write("a.eval.yaml", "target: {python: 'app.py:f'}\ncases: [{input: a, expect: a}]")
    assert cli("run", "a.eval.yaml", "--json", "-").suite["passed"] == 1


def test_outputs_cannot_steer_the_terminal_or_a_ci_log(suite, server, cli):
    suite(("\x1b]0;title\x07 [/red]", "positive"))
    server.reply = "\x1b[2J\x00\n::error::boo ##[error] \u202eevil"
    out = cli("run").out
    assert not set(out) & set("\x1b\x00\x07\u202e")
    assert "[/red]" in out
    assert "##[" not in out
    assert not [row for row in out.splitlines() if row.lstrip().startswith("::")]


def test_a_legacy_console_and_locale_change_nothing(suite, server, project):
    suite(("Łódź 東京 🚢", "positive"))
    legacy = {"PYTHONIOENCODING": "cp1252", "LC_ALL": "C", "PYTHONUTF8": "0"}
    command = [sys.executable, "-m", "evalship", "run", "--json", "r.json"]
    env = {**os.environ, **legacy, "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(command, env=env, capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"")
    assert server.calls[0].text == "Łódź 東京 🚢"
    assert (
        json.loads((project / "r.json").read_bytes())["suites"][0]["cases"][0]["output"] == "Łódź"
    )


def test_a_terminal_gets_a_progress_bar(suite):
    suite(("positive", "positive"))
    child = pexpect.spawn(sys.executable, ["-m", "evalship", "run"], timeout=60)
    child.expect_exact("0/1 [")
    child.expect_exact("1 of 1 case passed")
    child.expect(pexpect.EOF)


def test_a_latency_check_never_passes_on_a_cached_reply(write, server, cli):
    server.reply = chat("a", delay=0.2)
    write("evals/a.eval.yaml", "model: openai:m\ncases: [{input: a}]\nchecks: [max_latency: 0.1]")
    assert [cli("run").code, cli("run").code] == [1, 1]


def test_a_report_never_overwrites_the_suite(suite, cli):
    path = suite(("positive", "positive"))
    before = path.read_text()
    assert (cli("run", "--json", path).code, path.read_text()) == (2, before)


def test_a_perfect_score_has_an_interval_up_to_100(suite, cli):
    suite(*[(f"positive {n}", "positive") for n in range(3)])
    assert "(95% interval 44–100%)" in cli("run").out


def test_a_folder_run_skips_hidden_copies_and_bases_without_cases(write, server, cli):
    write("evals/base.eval.yaml", "model: openai:m")
    write("evals/a.eval.yaml", "extends: base.eval.yaml\ncases: [{input: a, expect: ok}]")
    write("evals/.ipynb_checkpoints/a-checkpoint.eval.yaml", "broken")
    assert [suite["name"] for suite in cli("run", "--json", "-").json["suites"]] == ["a"]


def test_options_may_come_between_suites(suite, write, cli):
    other = write("b.eval.yaml", "extends: evals/labels.eval.yaml")
    assert cli("run", suite(("positive", "positive")), "--no-cache", other).code == 0


def test_an_equal_case_that_shares_a_fallback_is_a_fallback_too(write, server, cli):
    server.reply = lambda call: error(503) if call.body["model"] == "a" else chat("ok", delay=0.2)
    keys = {"model": ["openai:a", "openai:b"], "retries": 0}
    write("evals/a.eval.yaml", {**keys, "cases": [{"input": "x", "expect": "ok"}] * 2})
    assert [case["fallback"] for case in cli("run", "--json", "-").suite["cases"]] == [True, True]
