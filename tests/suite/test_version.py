"""A suite's version moves with each edit that can change a reply, and with no other."""

import copy
import json
import random
from functools import partial

import pytest
import yaml

from evalship.suite import SuiteSettings, load_suite, make_suite

SCHEMA = {"type": "object", "properties": {"why": {}, "label": {}}}
KEYS = {
    "model": ["small", "openai:large"],
    "models": {"small": {"id": "openai:small", "params": {"seed": 1, "top_p": 1}}},
    "routes": [{"name": "long", "when": {"tokens_over": 9, "has": "tools"}, "use": "openai:long"}],
    "prompt": [{"system": {"file": "system.txt"}}, {"user": "{{ ticket }} {{ shop }}"}],
    "params": {"max_tokens": 9, "response_format": {"json_schema": {"schema": SCHEMA}}},
    "vars": {"shop": {"name": "Books", "days": 5}, "tone": "dry"},
    "columns": {"input": "ticket"},
    "checks": [{"schema": "schema.json"}, {"python": "rules.py:short"}, {"max_words": 9}],
}
FILES = {
    "system.txt": "Be brief.\nBe kind.\n",
    "schema.json": '{"type": "object",\n"required": ["label"]}\n',
    "rules.py": "from sizes import MOST\ndef short(output):\n    return len(f'{output}') < MOST\n"
    "def long(output):\n    return True\n",
    "sizes.py": "MOST = 80\n",
}
# Each is a path into the keys and its new value, or a file with a text and its replacement.
DECIDING = [
    ("model", ["openai:large", "small"]),
    ("models.small.id", "openai:tiny"),
    ("models.small.params.seed", 2),
    ("models.small.api", "responses"),
    ("models.small.headers", {"OpenAI-Beta": "new"}),
    ("routes.0.when.tokens_over", 0),
    ("routes.0.when.vars", {"tone": "dry"}),
    ("routes.0.use", "small"),
    ("prompt.1", {"user": "{{ ticket }}  {{ shop }}"}),
    ("params.temperature", 0),  # The gateway's callers can no longer set it.
    ("params.max_tokens", 10),
    ("params.response_format.json_schema.schema.properties", {"label": {}, "why": {}}),
    ("vars.tone", "warm"),
    ("vars.shop", {"days": 5, "name": "Books"}),
    ("columns.input", "text"),
    ("checks.1.python", "rules.py:long"),
    ("checks.2.max_words", 10),
    ("checks.2.enforce", False),
    ("checks.2.unless", "sorry"),
    ("system.txt", "kind", "fair"),
    ("schema.json", "label", "why"),
    ("rules.py", "<", "<="),
    ("sizes.py", "80", "81"),
]
IDLE = [
    ("description", "Sorts tickets."),
    ("cases", "absent.csv"),
    ("columns.expect", "label"),
    ("checks.3", "equals"),
    ("checks.2.name", "brief"),
    ("judges", [{"name": "polite", "question": "Polite?", "model": "openai:j", "sample": 0.1}]),
    ("gate", {"max_broke": 1}),
    ("cache", "off"),
    ("trace", {"text": "none"}),
    ("candidate", {"suite": "next.eval.yaml", "share": 0.1}),
    ("target", {"command": ["app"]}),
    ("conversation", "scripted"),
    ("timeout", 5),
    ("retries", 0),
    ("concurrency", 1),
    ("models.spare", "openai:spare"),
    ("models.small.base_url", "http://127.0.0.1:1/v1"),
    ("models.small.api_key_env", "OTHER_KEY"),
    ("models.small.headers", {"x-api-key": "secret"}),
    ("models.small.price", {"input": 1, "output": 2}),
    ("models.small.limits", {"concurrency": 2}),
    ("models.small.params.top_p", 1.0),
    ("routes.0.name", "lengthy"),
    ("routes.0.when.has", ["tools"]),
    (
        "schema.json",
        '"type": "object",\n"required": ["label"]',
        '"required":["label"],"type":"object"',
    ),
    ("rules.py", "def short(output):", "\n# Why.\ndef short(\n    output,\n):"),
    ("sizes.py", "80", "80  # Characters."),
]


@pytest.fixture
def version(write):
    """The version after some edits, in a new folder, and saved in a way that a seed picks."""
    folders = iter(range(1000))

    def version(edits, seed=0):
        keys, files, chance = copy.deepcopy(KEYS), dict(FILES), random.Random(seed)
        for place, *values in edits:
            if place in files:
                assert values[0] in files[place]
                files[place] = files[place].replace(*values)
                continue
            *steps, last = [int(step) if step.isdigit() else step for step in place.split(".")]
            holder = keys
            for step in steps:
                holder = holder[step]
            holder[slice(last, last + 1) if type(last) is int else last] = (
                values if type(last) is int else values[0]
            )
        keys = shuffled(keys, chance)
        dump = chance.choice([json.dumps, partial(yaml.safe_dump, sort_keys=False)])
        files["base.yaml"], files["a.eval.yaml"] = f"# {seed}\n{dump(keys)}", "extends: base.yaml"
        folder, ending = f"f{next(folders)}", chance.choice(["\n", "\r\n"])
        paths = [
            write(f"{folder}/{name}", text.replace("\n", ending).encode(chance.choice(ENCODINGS)))
            for name, text in files.items()
        ]
        return load_suite(chance.choice(paths[-2:])).version

    return version


ENCODINGS = ["utf-8", "utf-8-sig"]


def shuffled(data, chance):
    if isinstance(data, list):
        return [shuffled(item, chance) for item in data]
    if not isinstance(data, dict):
        return data
    keys = chance.sample(list(data), len(data))
    return {k: data[k] if k in ("shop", "properties") else shuffled(data[k], chance) for k in keys}


def test_each_edit_that_can_change_a_reply_gives_a_new_version(version):
    versions = [version([]), *(version([edit]) for edit in DECIDING)]
    assert len(set(versions)) == len(versions)


def test_no_other_edit_moves_it(version):
    chance = random.Random(1)
    mixes = [[edit] for edit in IDLE] + [chance.sample(IDLE, 8) for _ in range(15)]
    assert {version(edits, seed) for seed, edits in enumerate(mixes)} == {version([])}


def test_each_key_of_a_suite_has_been_thought_about():
    named = {edit[0].partition(".")[0] for edit in DECIDING + IDLE} | {"extends"}
    assert named >= set(SuiteSettings.__struct_fields__)


def test_it_is_the_same_on_every_machine_and_in_every_release(version):
    assert version([]) == "e8f41d6b"  # If it moved, `--gated` would refuse every user's suites.


def test_functions_from_python_are_told_apart():
    def under(most):
        return lambda output: len(output) < most

    def within(output, most):
        return len(output) <= most

    def version(check):
        return make_suite({"model": "openai:m", "checks": [check]}).version

    checks = [under(1), under(2), partial(within, most=1), partial(within, most=2), str.isupper]
    assert len(set(map(version, checks))) == len(checks)
    assert version(under(1)) == version(checks[0])


def test_a_guards_imports_are_followed_into_the_project(write):
    write("manners/__init__.py", "")
    write("manners/rules.py", "def polite(output):\n    from . import words\n")
    write("evals/own.py", "from manners.rules import polite\n")
    for name in "own.py:polite", "manners.rules:polite":
        path = write("evals/a.eval.yaml", {"model": "openai:m", "checks": [{"python": name}]})
        before = load_suite(path).version
        write("manners/unused.py", f"NAME = {name!r}")
        assert load_suite(path).version == before
        write("manners/words.py", f"NAME = {name!r}")
        assert load_suite(path).version != before


def test_a_guard_that_was_edited_after_its_import_is_not_the_new_version(write, caplog):
    def version(folder, most):
        write(f"{folder}/cap.py", f"def cap(output): return len(output) < {most}\n")
        suite = {"model": "openai:m", "checks": [{"python": "cap.py:cap"}]}
        return load_suite(write(f"{folder}/a.eval.yaml", suite)).version

    assert len({version("a", 1), version("a", 2), version("b", 2)}) == 3
    assert "Restart to use it" in caplog.text
