"""Writes four reference pages and suite.schema.json from the code. Usage: generate.py [FOLDER]"""

import inspect
import json
import re
import sys
import textwrap
from argparse import _SubParsersAction
from pathlib import Path

import msgspec

import evalship
from evalship.checks import KINDS, OPTIONS, check_schema
from evalship.cli.main import JOBS, parser_for
from evalship.core.outcomes import OUTCOMES, UNANSWERED
from evalship.reports.advice import advice
from evalship.suite.settings import SuiteSettings


def _next(outcome):
    return "see its [cause](running.md#causes)" if outcome == "wrong_answer" else advice(outcome)


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '&#124;') for c in row)} |" for row in lines)


def command(parser):
    # Not argparse's own help, whose layout changes between versions of Python.
    rows, below = [], []
    for action in parser._actions[1:]:
        if isinstance(action, _SubParsersAction):
            below += [part for one in action.choices.values() for part in command(one)]
            continue
        value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
        value = "/".join(map(str, action.choices)) if action.choices else value
        help = (action.help or "") % vars(action)
        rows.append([f"`{' '.join([*action.option_strings[-1:], value]).strip()}`", help])
    about = f"```text\n{parser.description.strip()}\n```" if parser.description else ""
    return [f"### {parser.prog}", about, table(["option", "meaning"], rows) if rows else "", *below]


def structs_in(node):
    if isinstance(node, dict):
        yield from [node["$ref"].rpartition("/")[2]] if "$ref" in node else []
        node = list(node.values())
    for item in node if isinstance(node, list) else ():
        yield from structs_in(item)


def keys(definitions, name, place, seen):
    seen.add(name)
    definition, rows, below = definitions[name], [], []
    for key, field in definition["properties"].items():
        default = field.get("default")
        shown = "" if default in (None, [], {}, "") else f"`{json.dumps(default)}`"
        shown = "required" if key in definition["required"] else shown
        rows.append([f"`{key}`", shown, field["description"]])
        for inner in structs_in(field):
            if inner not in seen:
                below += keys(definitions, inner, f"{place}.{key}".lstrip("."), seen)
    title = [f"### {place}"] if place else []
    return [*title, definition["description"], table(["key", "default", "meaning"], rows), *below]


def commands():
    for job, names in JOBS.items():
        yield f"## {job}"
        for name in names:
            yield from command(parser_for(name))


def suite_keys(schema):
    checks = [
        [f"`{name}{kind.example and ': '}{kind.example}`", kind.description, f"`{kind.outcome}`"]
        for name, kind in KINDS.items()
    ]
    yield "## Keys"
    yield from keys(schema["$defs"], "SuiteSettings", "", set())
    yield "## Checks"
    yield table(["check", "passes when", "outcome if not"], checks)
    yield table(["option", "meaning"], [[f"`{n}`", o.description] for n, o in OPTIONS.items()])


def outcomes():
    rows = [[f"`{o}`", "no" if o in UNANSWERED else "yes", _next(o)] for o in OUTCOMES]
    yield "A request or case gets the first that applies."
    yield table(["outcome", "answered", "what to do"], rows)


def python():
    named = {name: getattr(evalship, name) for name in ("evaluate", "run", "gate", "step")}
    named |= {"Client": evalship.Client.__init__}
    for name in ("from_suite", "ask", "stream", "flag", "flush", "for_request"):
        named[f"Client.{name}"] = getattr(evalship.Client, name)
    named |= {name: getattr(evalship, name) for name in evalship.__all__ if name not in named}
    for name, it in named.items():
        yield f"## {name}"
        if inspect.isroutine(it):
            whole = inspect.signature(it).parameters.values()
            bare = [p.replace(annotation=p.empty) for p in whole if p.name != "self"]
            yield f"`{name}{inspect.Signature(bare)}`"
        for part in re.split(r"\n\n(?! )", inspect.getdoc(it)):
            code = textwrap.dedent(part.removeprefix("Example:\n"))
            yield f"```python skip\n{code}\n```" if part.startswith("Example:") else part


def page(title, parts):
    text = "\n\n".join([f"# {title}", "Generated from the code by `make reference`.", *parts])
    return re.sub(r"\n{3,}", "\n\n", text).strip() + "\n"


def suite_schema():
    schema = msgspec.json.schema(SuiteSettings)
    schema["$defs"]["SuiteSettings"]["properties"]["checks"]["items"] = check_schema()
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    schema = suite_schema()
    files = {
        "reference/commands.md": page("Commands", commands()),
        "reference/keys.md": page("Suite keys and checks", suite_keys(schema)),
        "reference/outcomes.md": page("Outcomes", outcomes()),
        "reference/python.md": page("The Python API", python()),
        "suite.schema.json": json.dumps(schema, indent=1) + "\n",
    }
    (folder / "reference").mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
