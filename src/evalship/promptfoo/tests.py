"""Reads a config's tests, and expands each into one for every combination of its variables."""

import csv
import re
from collections.abc import Iterator
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from msgspec import Struct

from evalship.cases import FIELDS, Columns, JsonText, source_rows
from evalship.core.errors import UsageError
from evalship.core.files import display_path
from evalship.core.jsontext import Json, as_text, encode
from evalship.promptfoo.config import DATA_SUFFIXES, Config, ConfigPart
from evalship.promptfoo.templates import (
    RESERVED_NAMES,
    compile_template,
    is_template,
    render,
    to_jinja,
)

_MAX_TESTS = 100_000

_KEYS = ("vars", "assert", "options", "description", "metadata", "threshold", "providerOutput")
_OPTIONS = ("provider", "prefix", "suffix", "disableVarExpansion", "disableDefaultAsserts")
TRANSFORMS = ("transform", "postprocess")
# A cell is an assertion only if it starts with a type's name; any other text is `equals`.
_IN_CELL = re.compile(
    r"""(?sx) ( (?:not-)? (?: i?contains (?:-\w+)* | is-[\w-]+ | equals | regex | starts-with
    | similar (?::(?:cosine|dot|euclidean)(?=[(:]))? | javascript | python | ruby | webhook | cost
    | latency | word-count | llm-rubric | (?:search|agent)-rubric | factuality | g-eval | pi | bleu
    | gleu | meteor | rouge-\w | levenshtein | perplexity (?:-score)? | classifier | moderation
    | guardrails | finish-reason | answer-relevance | conversation-relevance | select-best
    | max-score | skill-used | tool-call-f1 | (?:context|model-graded|trace)-[\w-]+
    | trajectory:[\w-]+ ) | fn | eval | grade ) (?: \( (\d+ (?:\.\d+)?) \) )? (?: : (.*) )?"""
)


class ConfigTest(Struct):
    part: ConfigPart
    vars: Json
    shared: list[ConfigPart]  # The assertions of `defaultTest`.
    own: list[ConfigPart]
    options: dict[str, ConfigPart]
    tags: list[str]
    output: Any = None  # From `providerOutput`, which is checked in place of a provider's reply.


def read_tests(config: Config) -> list[ConfigTest]:
    root, tests = config.root, list[ConfigTest]()
    default = root["defaultTest"].loaded()
    layers = [[test] for test in _tests(root["tests"])]
    for listed in root["scenarios"].listed():
        with config.or_leave_out(listed, "a scenario"):
            for scenario in listed.loaded().listed():
                inner = list(_tests(scenario["tests"]))
                for given in _tests(scenario["config"]):
                    layers += [[given, test] for test in inner] or [[given]]
    if not root["tests"].value and not root["scenarios"].value:
        layers = [[]]
    for parts in layers:
        with config.or_leave_out([default, *parts][-1], "a test"):
            tests += _expand(config, default, parts)
        if len(tests) > _MAX_TESTS:
            raise UsageError(f"there are over {_MAX_TESTS:,} tests. Split the config.", root.where)
    return tests


def _tests(listing: ConfigPart) -> Iterator[ConfigPart]:
    config = listing.config
    for entry in listing.listed():
        name = entry["path"].value or entry.value
        if not isinstance(name, str):
            yield entry
            continue
        with config.or_leave_out(entry, f"the tests in {name}"):
            yield from [test for path in config.files(name) for test in _in_file(config, path)]


def _in_file(config: Config, path: Path) -> list[ConfigPart]:
    if path.suffix.lower() in DATA_SUFFIXES:
        return config.read(path).listed()
    if path.suffix.lower() == ".jsonl":
        return [
            ConfigPart(config, *found)
            for found in JsonText(config.text(path), display_path(path)).values()
        ]
    rows = source_rows(path, Path(), Columns(dict.fromkeys(FIELDS, "")), None)
    return [
        ConfigPart(config, _from_row(dict(zip(layout.names, cells, strict=False))), where)
        for layout, cells, where in rows
    ]


def _from_row(row: dict[str, str]) -> Json:
    """A test from a row of a table. Columns are variables, unless their names start with "__"."""
    test: Json = {"vars": {}, "assert": [], "options": {}, "metadata": {}}
    for name, cell in row.items():
        key = name.removeprefix("__")
        if key == name:
            test["vars"] |= {name: cell} if name else {}
        elif not cell.strip() or key == "metric":
            continue
        elif key.startswith("expected"):
            limit = row.get(f"__config:{name}:threshold")
            given = {"metric": row.get("__metric"), **({"threshold": limit} if limit else {})}
            test["assert"].append(_from_cell(cell.strip()) | given)
        elif key.startswith("metadata:") and key.endswith("[]"):
            items = re.split(r"(?<!\\),", cell)
            test["metadata"][key[9:-2]] = [item.strip().replace("\\,", ",") for item in items]
        elif key.startswith("metadata:"):
            test["metadata"][key[9:]] = cell
        elif key in ("prefix", "suffix"):
            test["options"][key] = cell
        elif not (key.startswith("config:") and key[7:].removesuffix(":threshold") in row):
            test[key] = cell
    return test


def _from_cell(cell: str) -> Json:
    found = _IN_CELL.fullmatch(cell)
    if not found:
        return {"type": "equals", "value": cell}
    kind = {"fn": "javascript", "eval": "javascript", "grade": "llm-rubric"}.get(found[1], found[1])
    value: Any = None if found[3] is None else found[3].strip()
    if value and kind.endswith(("-all", "-any")):
        value = split_values(value)
    usual = {"similar": 0.8, "cost": 0.75, "latency": 0.75}.get(kind)
    return {"type": kind, "value": value, "threshold": found[2] or usual}


def split_values(text: str) -> list[str]:
    cells = next(csv.reader([text.replace("\n", " ")], skipinitialspace=True), [])
    return [cell.strip() for cell in cells if cell.strip()]


def _expand(config: Config, default: ConfigPart, parts: list[ConfigPart]) -> list[ConfigTest]:
    """Merge `defaultTest`, any scenario and a test, in that order, and expand the variables."""
    given: dict[str, ConfigPart] = {}
    options: dict[str, ConfigPart] = {}
    metadata: Json = {}
    for part in (default, *parts):
        if part is not default and part.entries() and not part.entries().keys() & {*_KEYS}:
            given |= part.entries()  # A file of tests may hold bare variables.
            continue
        config.leave_out_others(part, _KEYS, "the test key")
        config.leave_out_others(part["options"], _OPTIONS, "the option")
        if part["threshold"].value is not None:
            config.note_change(
                part["threshold"], "threshold", "every check must pass, not a share."
            )
        for variables in part["vars"].listed():
            if isinstance(variables.value, str):
                variables = config.read(config.files(variables.value)[0])
            given |= variables.entries()
        options |= part["options"].entries()
        metadata |= {key: entry.value for key, entry in part["metadata"].entries().items()}
    is_set = {key for key, option in options.items() if option.value}
    choices = [_values(part, "disableVarExpansion" not in is_set) for part in given.values()]
    if prod(map(len, choices)) > _MAX_TESTS:
        raise UsageError(f"its variables have over {_MAX_TESTS:,} combinations.")
    last = [default, *parts][-1]
    shared = [] if "disableDefaultAsserts" in is_set else default["assert"].listed()
    own = [assertion for part in parts for assertion in part["assert"].listed()]
    tags = [
        f"{key}:{as_text(item)}"
        for key, value in metadata.items()
        for item in (value if isinstance(value, list) else [value])
    ]
    names = [RESERVED_NAMES.get(name, name) for name in given]
    output = last["providerOutput"].value
    combinations = (dict(zip(names, values, strict=True)) for values in product(*choices))
    return [
        ConfigTest(last, _render_variables(it), shared, own, options, tags, output)
        for it in combinations
    ]


def _values(part: ConfigPart, expand: bool) -> list[Any]:
    """A variable's values. A list of texts, or a glob of files, gives one test for each."""
    value = part.value
    if expand and isinstance(value, list) and value and isinstance(value[0], str):
        return [one for item in part.listed() for one in _values(item, expand=False)]
    if part.names_file() or (isinstance(value, str) and value.startswith("package:")):
        return [_content(part.config, path) for path in part.config.files(value)]
    return [value.removesuffix("\n") if isinstance(value, str) else value]


def _content(config: Config, path: Path) -> str:
    if path.suffix.lower() in (".yaml", ".yml"):
        return encode(config.read(path).value).decode()
    if path.suffix.lower() in (".pdf", ".png", ".jpg", ".jpeg", ".gif", ".webp"):
        raise UsageError(f"a variable is the file {path.name}. Attach it with `files`.")
    return config.text(path).strip()


def _render_variables(variables: Json) -> Json:
    """Render variables that refer to others. A suite never renders its cases' data."""
    for _ in range(5):
        pending = {name: text for name, text in variables.items() if _can_render(text, variables)}
        if not pending:
            break
        variables |= {name: render(to_jinja(text), variables) for name, text in pending.items()}
        if any(len(variables[name]) > 2**20 for name in pending):
            raise UsageError("its variables grow without end as they refer to one another.")
    return variables


def _can_render(text: Any, variables: Json) -> bool:
    """Whether this is a template that reads only these variables."""
    if not isinstance(text, str) or not is_template(text):
        return False
    try:
        return compile_template(to_jinja(text)).names <= variables.keys()
    except UsageError:
        if "env." in text:
            raise
        return False
