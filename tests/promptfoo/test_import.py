import json
from pathlib import Path

import pytest
import yaml


@pytest.fixture
def convert(cli, write):
    """Imports a config, and returns the JSON report."""

    def convert(config):
        ran = cli("import", "promptfoo", write("bot.yaml", config), "--json", "-")
        assert ran.code == 0, ran.err
        return ran.json

    return convert


@pytest.fixture
def run(cli):
    """Runs what was imported, and returns the suites' results."""

    def run():
        ran = cli("run", "--json", "-")
        assert ran.code in (0, 1), ran.err
        return ran.json["suites"]

    return run


def read_yaml(path):
    return yaml.safe_load(Path(path).read_text("utf-8"))


def notes(report, kind="left_out"):
    return [(note["where"], note["what"]) for note in report[kind]]


SCHEMA = {"type": "object", "required": ["a"]}
# An assertion, the outputs that promptfoo passes, and those that it fails.
VERDICTS = [
    ("equals", "Paris", ["Paris"], ["paris", "Paris.", " Paris", "Paris\n"]),
    ("equals", 42, ["42"], ["42.0", "420"]),
    ("equals", '["a","b"]', ['["a","b"]'], ["a", '["a", "b"]']),
    ("equals", ["a", "b"], ['[ "a", "b" ]'], ["a", '["A","b"]', '```json\n["a","b"]\n```']),
    ("equals", {"a": "x"}, ['{ "a": "x" }'], ['{"a":"X"}', '{"a":"x","b":1}']),
    ("not-equals", "no", ["No", "no!", "a\nno"], ["no"]),
    ("contains", "Paris", ["In Paris."], ["in paris"]),
    ("contains", " a ", ["is a cat"], ["cat"]),
    ("contains", 8, ["128"], ["7"]),
    ("contains", "[1]", ["see [1]"], ["see 1"]),
    ("icontains", "Łódź", ["ŁÓDŹ!"], ["Lodz"]),
    ("contains", "correct", ["incorrect"], ["Correct"]),
    ("icontains", "A", ["The answer is B."], ["B"]),
    ("not-icontains", "a refund", ["a **refund**"], ["A refund"]),
    ("word-count", {"max": 1}, ["这是一个句子"], ["a b"]),
    ("contains-all", ["a", "B"], ["B\na"], ["a", "a b"]),
    ("icontains-all", ["a", "1"], ["1\nA"], ["A"]),
    ("contains-any", ["x.y", "B"], ["x.y", "B"], ["xzy", "b"]),
    ("icontains-any", "x, b", ["X", "B"], ["c"]),
    ("not-contains", "AI", ["said"], ["an\nAI"]),
    ("not-icontains", "AI", ["no"], ["said"]),
    ("not-contains-any", ["a", "b"], ["A"], ["b"]),
    ("not-contains-all", ["a", "b"], ["a"], ["b\na"]),
    ("starts-with", "Yes", ["Yes."], ["yes", " Yes", "No\nYes"]),
    ("regex", r"^\d{2}$", ["12"], ["12\n", "١٢", "123"]),
    ("regex", r"(?<n>[$])\$[^]b", ["$$\nb"], ["$b"]),
    ("not-regex", r"^a|\bb", ["ca", "c\na"], ["a", "c\nb"]),
    ("not-icontains", "refund", ["re**fund**"], ["Refunds"]),
    ("regex", r"^\p{L}+$", ["p{L}}"], ["abc"]),
    ("regex", r"\Aa\z", ["Aaz"], ["a"]),
    ("regex", r"^\d\s[\w-.]+$", ["1\xa0a-."], ["1 é", "1 /"]),
    ("regex", r"a.b|^x{,2}$", ["a b", "x{,2}"], ["a\rb", "xx"]),
    ("regex", r"^[[:alpha:]]$", ["a]"], ["b"]),
    ("regex", r"(?<q>['x])a\k<q>\cJ", ["'a'\n"], ["'ax\n"]),
    ("regex", r"\bcaf\b", ["café"], ["cafe"]),
    ("is-json", {"format": "email"}, ['"a.b@example.org"', "1"], ['"nobody"']),
    ("is-json", {"items": {"format": "date"}}, ['["2024-02-29"]'], ['["2024-13-01"]']),
    ("is-json", {"properties": {"format": {"const": 1}}}, ['{"format": 1}'], ['{"format": 2}']),
    ("is-json", {"type": "string", "nullable": True}, ["null"], ["1"]),
    ("is-json", {"pattern": r"^\p{L}\d$"}, ['"é1"'], ['"é١"', '"é1\\n"']),
    ("is-json", {"dependencies": {"a": ["b"]}}, ["{}"], ['{"a": 1}']),
    ("is-json", {"items": [{"type": "string"}]}, ['["a", 1]'], ["[1]"]),
    ("is-json", None, ["1"], ['Here: {"a": 1}', "NaN"]),
    ("is-json", None, ['{"a": 1}'], ["{", '```json\n{"a": 1}\n```']),
    ("is-json", SCHEMA, ['{"a": 1}'], ["{}", "x"]),
    ("contains-json", SCHEMA, ['Here: {"a": 1}.'], ["Here: {}", "none"]),
    ("word-count", 2, ["a b"], ["ab", "a b c"]),
    ("word-count", {"min": 2}, [" a\nb c"], ["abc"]),
]


def test_checks_pass_and_fail_what_the_assertions_did(convert, run):
    tests, right = [], []
    for kind, value, passing, failing in VERDICTS:
        for output in passing + failing:
            tests.append({"providerOutput": output, "assert": [{"type": kind, "value": value}]})
            right.append((kind, output, output in passing))
    assert convert({"prompts": ["x"], "providers": ["echo"], "tests": tests})["left_out"] == []
    [suite] = run()
    kinds = [kind for kind, _, _ in right]
    got = [(k, it["output"], it["passed"]) for k, it in zip(kinds, suite["cases"], strict=True)]
    assert got == right


@pytest.mark.parametrize(
    ("example", "cases"),
    [
        ("getting-started", [2] * 4),
        ("simple-csv", [4] * 2),
        ("csv-metadata", [3]),
        ("openai-chat-history", [3]),
        ("eval-customer-support-rubric", [8]),
    ],
)
def test_promptfoos_examples_convert_whole_and_run(data, cli, run, server, example, cases):
    config = data / "formats/promptfoo" / example / "promptfooconfig.yaml"
    assert "Nothing was left out" in cli("import", "promptfoo", config).out
    server.reply = "PASS"
    assert [suite["total"] for suite in run()] == cases
    sent = json.dumps([call.body for call in server.calls])
    assert {
        "getting-started": "Translate to French: Hello world",
        "simple-csv": "Tone: formal\\n- Length: brief",
        "csv-metadata": '"temperature": 0.7',
        "openai-chat-history": '{"role": "assistant", "content": "Mark Zuckerberg"}',
        "eval-customer-support-rubric": "account context: Prepago mensual",
    }[example] in sent


def test_all_that_is_left_out_is_listed_with_its_line_and_no_code_runs(convert, write, cli):
    write("evil.py", "open('ran', 'w').close()")
    write("more.csv", "q,__expected1,__expected2\nx,contains: y,\nz,levenshtein(2): z,fn: true\n")
    report = convert("""
        prompts: ["{{ q }}", "file://evil.py:prompt", "{{ env.HOME }}"]
        providers:
          - id: openai:chat:m
            config: {apiKey: sk-typed-in-here, odd: 1}
          - "exec:python evil.py"
        extensions: ["file://evil.py:hook"]
        tests:
          - vars: {q: a}
            assert:
              - {type: python, value: "file://evil.py"}
              - {type: contains, value: "file://evil.py"}
              - {type: contains, value: a, transform: output.trim()}
              - {type: icontains, value: kept}
          - vars: {q: "file://evil.py"}
          - file://evil.py:tests
          - file://more.csv
    """)
    assert sorted(notes(report)) == [
        ("bot.yaml:1", "a prompt"),
        ("bot.yaml:1", "a prompt"),
        ("bot.yaml:10", "assertion python"),
        ("bot.yaml:11", "assertion contains"),
        ("bot.yaml:12", "assertion contains"),
        ("bot.yaml:14", "a test"),
        ("bot.yaml:15", "the tests in file://evil.py:tests"),
        ("bot.yaml:4", "apiKey"),
        ("bot.yaml:4", "the setting odd"),
        ("bot.yaml:5", "provider exec:python evil.py"),
        ("bot.yaml:6", "the key extensions"),
        ("more.csv:3", "assertion javascript"),
        ("more.csv:3", "assertion levenshtein"),
    ]
    written = "".join(Path(name).read_text() for name in report["files"])
    assert "# Left out: bot.yaml:10: assertion python" in written
    assert "sk-typed" not in written
    assert not Path("ran").exists()
    cases = read_yaml("evals/bot.cases.yaml")
    assert [case.get("tags") for case in cases] == [["partly-imported"], None, ["partly-imported"]]


def test_defaults_references_scenarios_and_lists_of_values_are_spelled_out(convert, run, write):
    write("tests/a.yaml", "- vars: {word: [one, two], target: '{{ word }}!'}")
    convert("""
        prompts: ["{{ greeting }} {{ target }}{{ unset }}"]
        providers: [echo]
        assertionTemplates:
          greets: {type: assert-set, assert: [{type: starts-with, value: "{{ greeting }}"}]}
        defaultTest:
          vars: {greeting: Hi}
          assert:
            - $ref: "#/assertionTemplates/greets"
            - {type: contains, value: "{{ word }}"}
        tests: file://tests/*.yaml
        scenarios:
          - config: [{vars: {greeting: Hej}}]
            tests: [{vars: {word: tre, target: fire}}]
    """)
    [suite] = run()
    got = [(case["output"], case["passed"]) for case in suite["cases"]]
    assert got == [("Hi one!", True), ("Hi two!", True), ("Hej fire", False)]
    shared = read_yaml("evals/bot.eval.yaml")["checks"]
    assert shared == [{"contains": "{{ word }}", "exact": True}]


def test_a_chat_prompt_keeps_its_roles_and_a_provider_its_settings(convert, run, write, server):
    turns = [("system", "{{ context }}"), ("user", "{{ o.items.length }}: {{ q }}")]
    write("chat.json", json.dumps([{"role": role, "content": text} for role, text in turns]))
    report = convert(f"""
        prompts: [file://chat.json]
        providers:
          - id: openai:chat:m
            config: {{apiBaseUrl: "{server.url}", max_tokens: 9, headers: {{X-Team: a}}}}
        tests:
          - vars: {{context: Be brief., q: "say \\"hi\\"\\nnow", o: {{items: [1, 2]}}}}
            assert: [{{type: latency, threshold: 60000}}]
    """)
    assert (report["left_out"], run()[0]["passed"]) == ([], 1)
    [call] = server.calls
    assert [(it["role"], it["content"]) for it in call.body["messages"]] == [
        ("system", "Be brief."),
        ("user", '2: say "hi"\nnow'),
    ]
    assert (call.body["model"], call.body["max_tokens"], call.headers["x-team"]) == ("m", 9, "a")


def test_each_test_is_judged_by_its_own_rubric_only(convert, run, server):
    convert("""
        prompts: ["{{ q }}"]
        providers: [openai:m]
        tests:
          - {vars: {q: a}, assert: [{type: llm-rubric, value: "Is it kind? Names {{ q }}?"}]}
          - {vars: {q: b}, assert: [{type: llm-rubric, value: Rhymes}]}
          - {vars: {q: c}, assert: [{type: contains, value: PASS}]}
    """)
    server.reply = lambda call: "FAIL" if "Rhymes" in json.dumps(call.body) else "PASS"
    outcomes = {it["name"]: [case["outcome"] for case in it["cases"]] for it in run()}
    assert outcomes == {"bot-judged": ["ok", "judge_failed"], "bot": ["ok"]}
    assert "Names a?" in json.dumps([call.body for call in server.calls])


def test_an_http_provider_becomes_a_target_without_its_secret(convert, run, server, monkeypatch):
    from scripted import as_json

    report = convert(f"""
        prompts: ["Ask: {{{{ q }}}}"]
        providers:
          - id: https
            config:
              url: {server.origin}/chat
              headers: {{Authorization: Bearer typed-in-here}}
              body: {{message: "{{{{ prompt }}}}"}}
              transformResponse: json.data[0].text
        tests: [{{vars: {{q: why}}, assert: [{{type: equals, value: "ASK: WHY"}}]}}]
    """)
    assert ("bot.yaml:6", "header Authorization") in notes(report, "changed")
    assert "typed-in-here" not in Path("evals/bot.eval.yaml").read_text()
    monkeypatch.setenv("APP_AUTHORIZATION", "Bearer from-the-environment")
    server.reply = lambda call: as_json({"data": [{"text": call.body["message"].upper()}]})
    assert run()[0]["passed"] == 1


def test_a_file_outside_the_project_is_not_copied_in(cli, write, monkeypatch):
    write("private.txt", "private words")
    tests = "[{vars: {q: 'file://../private.txt'}}, {vars: {q: a}}]"
    config = write("app/c.yaml", f"prompts: ['{{{{ q }}}}']\nproviders: [echo]\ntests: {tests}")
    monkeypatch.chdir(config.parent)
    assert "outside the project" in cli("import", "promptfoo", "c.yaml").out
    assert "private words" not in Path("evals/c.cases.yaml").read_text()


def test_no_file_is_overwritten_and_none_is_left_half_done(cli, write):
    config = write("bot.yaml", "prompts: [hi]\nproviders: [openai:m]")
    mine = write("evals/bot.cases.yaml", "mine")
    ran = cli("import", "promptfoo", config)
    assert (ran.code, "--to" in ran.err) == (2, True)
    assert (list(mine.parent.iterdir()), mine.read_text()) == ([mine], "mine")
    assert cli("import", "promptfoo", config, "--to", "new").code == 0


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("c.js", "module.exports = {}", "never run"),
        ("c.yaml", "model: m", "not a promptfoo config"),
        ("c.yaml", "prompts: [file://gone.txt]", "there is no file gone.txt"),
        ("c.yaml", "prompts: [a]\ntests: [{$ref: '#/tests/0'}]", "leads nowhere"),
    ],
)
def test_a_config_that_makes_no_suite_says_why(cli, write, name, config, cause):
    ran = cli("import", "promptfoo", write(name, config))
    assert (ran.code, cause in ran.err, Path("evals").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("prompt", "variables", "sent"),
    [
        ("Tell a joke.", {}, "Tell a joke."),
        ("Tell a joke.", {"input": "unused"}, "Tell a joke."),
        ("- content: Hi {{ name }}\n  role: user", {"name": "Al"}, "Hi Al"),
        ("Be {{ tone | default('kind') }}.", {"other": 1}, "Be kind."),
        ("Hi{% if name is defined %}, {{ name }}{% endif %}.", {"other": 1}, "Hi."),
    ],
)
def test_the_model_gets_only_what_promptfoo_sent(convert, run, server, prompt, variables, sent):
    config = {"prompts": [prompt], "providers": ["openai:m"], "tests": [{"vars": variables}]}
    convert(json.dumps(config))
    run()
    assert server.calls[0].body["messages"] == [{"role": "user", "content": sent}]


def test_a_variable_named_input_keeps_its_value_beside_a_filled_in_prompt(convert, run, server):
    body = '{"message": "{{ prompt }}", "topic": "{{ input }}"}'
    app = {"body": body, "transformResponse": "json.choices[0].message.content"}
    echoes = {"type": "equals", "value": "{{ input }}"}
    config = {
        "prompts": ["Say {{ input }}"],
        "providers": [{"id": server.url, "config": app}],
        "defaultTest": {"assert": [echoes]},
        "tests": [{"vars": {"input": "ok"}, "assert": [{**echoes, "type": "contains"}]}],
    }
    assert convert(json.dumps(config))["left_out"] == []
    assert run()[0]["passed"] == 1
    assert server.calls[0].body == {"message": "Say ok", "topic": "ok"}


def test_a_missing_file_of_assertions_and_a_templated_model_are_not_passed_over(convert, run):
    report = convert(
        "prompts: ['{{ q }}']\nproviders: [echo, 'openai:{{ env.MODEL }}']\n"
        "tests: [{vars: {q: a}, assert: [file://gone.yaml]}]\n"
        "evaluateOptions: {maxConcurrency: 2, repeat: 3}"
    )
    assert [what for _, what in notes(report)] == [
        "provider openai:{{ env.MODEL }}",
        "a set of assertions",
        "the option repeat",
    ]
    assert run()[0]["cases"][0]["tags"] == ["partly-imported"]
    assert read_yaml("evals/bot.eval.yaml")["concurrency"] == 2


def test_a_regex_that_may_not_mean_what_it_seems_to_gets_a_note(convert):
    checks = [{"type": "regex", "value": it} for it in (r"\p{L}", "(?i)a", "a++", r"\d+")]
    tests = [{"assert": [*checks, {"type": "is-json", "value": {"format": "duration"}}]}]
    report = convert({"prompts": ["x"], "providers": ["echo"], "tests": tests})
    assert {note["why"] for note in report["left_out"] + report["changed"]} == {
        "its pattern has a flag or other syntax that JavaScript lacks.",
        'to promptfoo, \\p is only the letter "p", so it is that here too.',
        'the format "duration" is not checked.',
    }


def test_agents_and_models_that_do_not_chat_are_left_out(convert):
    ids = [
        *["anthropic:claude-agent-sdk", "anthropic:claude-code", "anthropic:completion:claude-2"],
        *["openai:codex-sdk", "openai:codex:gpt-5", "openai:codex-app-server", "openai:chat"],
        *["openai:chatkit:wf_1", "openai:agents:a", "openai:tts-1", "openai:new-kind:gpt-5"],
        *["openai:completion:davinci-002", "openai:transcription:whisper-1", "google:video:veo-3"],
        *["azure:foundry-agent:a", "google:gemini-2.5-flash-image", "ollama:embeddings:m"],
        *["bedrock:kb:amazon.nova-lite-v1:0", "bedrock:agents:A1", "mistral:embedding"],
    ]
    report = convert({"prompts": ["x"], "providers": [*ids, "echo"]})
    assert sorted(what for _, what in notes(report)) == sorted(f"provider {it}" for it in ids)


BEDROCK = {
    "id": "bedrock:zai.glm-4.6",
    "base_url": "https://bedrock-mantle.us-west-2.api.aws/openai/v1",
}
AZURE = {"id": "azure:d", "base_url": "https://r.openai.azure.com/openai/v1"}


@pytest.mark.parametrize(
    ("name", "settings", "model"),
    [
        ("azure:chat:d", {"apiHost": "r.openai.azure.com"}, AZURE),
        ("azureopenai:chat:d", {"apiHost": "https://r.openai.azure.com/"}, AZURE),
        ("azure:responses:d", {}, {"id": "azure:d", "api": "responses"}),
        ("openai:chat:ft:gpt-4o:a::1", {}, "openai:ft:gpt-4o:a::1"),
        ("openai:gpt-5-codex", {}, "openai:gpt-5-codex"),
        ("ollama:chat:llama3:8b", {}, "ollama:llama3:8b"),
        ("openrouter:a/b:free", {}, "openrouter:a/b:free"),
        ("bedrock:converse:openai.gpt-oss-20b-1:0", {}, "bedrock:openai.gpt-oss-20b-1:0"),
        ("bedrock:anthropic.claude-haiku-5-5", {}, "bedrock:anthropic.claude-haiku-5-5"),
        ("bedrock:mantle:zai.glm-4.6", {"region": "us-west-2"}, BEDROCK),
    ],
)
def test_a_provider_becomes_the_same_model_at_the_same_address(convert, name, settings, model):
    report = convert({"prompts": ["x"], "providers": [{"id": name, "config": settings}]})
    assert report["left_out"] == []
    assert read_yaml("evals/bot.eval.yaml")["model"] == model


def test_a_model_and_its_judge_get_the_settings_that_promptfoo_sent(convert, run, server):
    judge = {"id": "openai:chat:judge", "config": {"seed": 7}}
    shape = {"type": "json_schema", "name": "a", "schema": SCHEMA}
    provider = {"id": "openai:chat:m", "config": {"response_format": shape, "stop": "{{ end }}"}}
    tests = [{"assert": [{"type": "llm-rubric", "value": "Kind", "provider": judge}]}]
    report = convert({"prompts": ["x"], "providers": [provider], "tests": tests})
    assert [what for _, what in notes(report)] == ["the setting stop"]
    server.reply = lambda call: "PASS" if call.body["model"] == "judge" else '{"a": 1}'
    run()
    asked, judged = (call.body for call in server.calls)
    assert (asked["temperature"], judged["seed"]) == (0, 7)
    assert asked["response_format"]["json_schema"] == {"name": "a", "schema": SCHEMA}


def test_a_tool_call_passes_a_test_for_its_name_and_no_test_against_it(convert, run, server):
    from scripted import as_json

    tools = [{"type": "function", "function": {"name": it}} for it in ("calculate", "search")]
    tests = [
        {"assert": [{"type": kind, "value": name} for kind, name in assertions]}
        for assertions in (
            [("contains", "calculate")],
            [("icontains", "search")],
            [("not-contains", "calculate")],
            [("not-icontains", "calculate")],
            [("contains", "calculate"), ("not-regex", "calc")],
        )
    ]
    provider = {"id": "openai:chat:m", "config": {"tools": tools}}
    report = convert({"prompts": ["x"], "providers": [provider], "tests": tests})
    assert "tools" in [what for _, what in notes(report, "changed")]
    call = {"id": "1", "type": "function", "function": {"name": "calculate", "arguments": "{}"}}
    choice = {"message": {"role": "assistant", "tool_calls": [call]}, "finish_reason": "tool_calls"}
    server.reply = lambda _: as_json({"choices": [choice]})
    assert [case["passed"] for case in run()[0]["cases"]] == [True, False, False, False, False]
