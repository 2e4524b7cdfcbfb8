"""A config as files: a suite for each prompt and provider, and their cases."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain, count
from pathlib import Path
from typing import Any

from msgspec import Struct

from evalship.cases import snake_case
from evalship.core.documents import to_yaml
from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, as_text, canonical
from evalship.promptfoo.config import Config, Note
from evalship.promptfoo.grading import Graded, grade_with
from evalship.promptfoo.prompts import Prompt, read_prompts
from evalship.promptfoo.providers import Provider, read_params, read_providers
from evalship.promptfoo.templates import GIVEN_INPUT, is_template, renamed, supply
from evalship.promptfoo.tests import read_tests
from evalship.providers import default_model

MAX_SUITES = 200
PARTIAL = "partly-imported"

_KEYS = ("description", "prompts", "providers", "targets", "tests", "defaultTest", "scenarios")
_ONLY_REFERRED_TO = ("$schema", "assertionTemplates", "definitions", "$defs")
_NOT_BLANK = {"regex": r"\S", "name": "not blank"}


class Written(Struct):
    path: str
    cases: int


class Imported(Struct):
    suites: list[Written]
    files: list[str]
    left_out: list[Note]
    changed: list[Note]


def import_promptfoo(path: Path, folder: Path) -> Imported:
    """Write a config's suites in `folder`: all of them or, if a name is taken, none."""
    if path.is_dir():
        path = min(path.glob("promptfooconfig.*"), default=path / "promptfooconfig.yaml")
    config = Config(path)
    config.leave_out_others(config.root, (*_KEYS, *_ONLY_REFERRED_TO, "evaluateOptions"), "the key")
    config.leave_out_others(config.root["evaluateOptions"], ["maxConcurrency"], "the option")
    prompts, providers = read_prompts(config), _providers(config)
    grader = next((it.model for it in providers if it.model), None) or default_model()
    tools = set.intersection(*(provider.tools for provider in providers))
    groups = _groups(grade_with(config, test, grader, tools) for test in read_tests(config))
    name = re.sub(r"promptfoo[-_]?(config)?", "", path.stem)
    files = _Files(config, _slug(name) or _slug(path.resolve().parent.name) or "imported")
    for prompt, prompt_name in zip(prompts, _names(prompts, "prompt"), strict=True):
        with config.or_leave_out(prompt.part, "a prompt"):
            for group in groups:
                _supply(config, prompt, group)
            for group in groups:
                kind = "judged" if group[0].judges and len(groups) > 1 else ""
                if group[0].test.output is not None:
                    files.add([prompt_name, "recorded", kind], prompt, Provider(""), group)
                    continue
                for provider, label in zip(providers, _names(providers, "model"), strict=True):
                    files.add([prompt_name, label, kind], prompt, provider, group)
    if not 0 < len(files.suites) <= MAX_SUITES:
        reasons = "".join(f"\n  {it.where}: {it.what}: {it.why}" for it in [*config.left_out][:10])
        problem = f"over {MAX_SUITES} suites. Split it." if files.suites else "no suite."
        raise UsageError(f"this config makes {problem}{reasons}", str(path))
    return files.write(folder)


def _providers(config: Config) -> list[Provider]:
    if providers := read_providers(config):
        return providers
    why = f"none could be converted, so the suites call {default_model()}. Set their `model`."
    config.change(config.root["providers"], "providers", why)
    return [Provider("", default_model())]


def _groups(tests: Iterable[Graded]) -> list[list[Graded]]:
    """Tests that can share a suite: judges, and a recorded output, hold for all its cases."""
    groups: dict[bytes, list[Graded]] = {}
    for graded in tests:
        groups.setdefault(canonical([graded.judges, graded.test.output is None]), []).append(graded)
    return list(groups.values())


def _supply(config: Config, prompt: Prompt, group: list[Graded]) -> None:
    for graded in group:
        prompt.sent(graded.test)  # Raises now if it cannot be rendered.
        for text in prompt.texts:
            for name in supply(text, graded.test.vars):
                config.change(graded.test.part, f"variable {name}", "it was not set: left blank.")


def _slug(text: str) -> str:
    return snake_case(text).strip("_").replace("_", "-")[:60]


def _names(items: list[Prompt] | list[Provider], word: str) -> list[str]:
    """What tells each from the others in a file's name."""
    slugs = [_slug(item.label) or word for item in items]
    if len(items) == 1:
        return [""]
    return [it if slugs.count(it) == 1 else f"{it}-{at}" for at, it in enumerate(slugs, 1)]


class _Files:
    def __init__(self, config: Config, name: str) -> None:
        self.config = config
        self.name = name
        self.suites: dict[str, tuple[Json, int]] = {}
        self.cases: dict[str, list[Json]] = {}

    def add(
        self, names: list[str], prompt: Prompt, provider: Provider, group: list[Graded]
    ) -> None:
        shared = [it for it in group[0].shared if all(it in other.shared for other in group)]
        described = Counter(_id(graded) for graded in group)
        cases = [self._case(graded, shared, described[_id(graded)] == 1) for graded in group]
        sent, judges = [prompt.sent(graded.test) for graded in group], group[0].judges
        suite: Json = {"description": as_text(self.config.root["description"].value)}
        if provider.model:
            params = provider.params | read_params(prompt.part["config"])
            suite |= {"model": provider.model, "params": params}
        else:
            suite["target"] = provider.target or {"recorded": "output"}
        if provider.model and prompt.spec and not _differs(prompt, group, sent):
            suite["prompt"] = prompt.spec
        elif provider.model or provider.target:
            if prompt.content != "{{ prompt }}":
                why = "each case holds it, filled in, as its `input`."
                self.config.change(prompt.part, "a prompt", why)
            cases = list(map(_with_input, cases, group, sent))
            shared, judges = renamed([shared, judges], "input", GIVEN_INPUT)
        else:
            for case, graded, echo in zip(cases, group, sent, strict=True):
                case["output"] = echo if graded.test.output is None else graded.test.output
        suite["cases"] = self._cases_file(cases, names[-1])
        suite |= {"checks": shared, **_with_aliases(judges)}
        if type(most := self.config.root["evaluateOptions"]["maxConcurrency"].value) is int:
            suite["concurrency"] = max(most, 0)
        name = _free("-".join(filter(None, [self.name, *names])), ".eval.yaml", self.suites)
        self.suites[name] = (_filled(suite), len(cases))

    def _case(self, graded: Graded, shared: list[Json], has_id: bool) -> Json:
        test = graded.test
        checks = [check for check in graded.shared if check not in shared] + graded.own
        if not checks and not shared and not graded.judges:
            why = "with nothing else to check, any reply that is not blank passes."
            self.config.change(test.part, "a test", why)
            checks = [_NOT_BLANK]
        case = _filled({"id": _id(graded)}) if has_id else {}
        variables = dict(test.vars)
        if not variables or isinstance(variables.get("input"), str):
            case["input"] = variables.pop("input", "")
        tags = [*test.tags, PARTIAL] if graded.is_partial else test.tags
        return case | _filled({"vars": variables, "tags": tags, "checks": checks})

    def _cases_file(self, cases: list[Json], kind: str) -> str:
        for name, other in self.cases.items():
            if other == cases:
                return name
        name = _free(f"{self.name}-{kind}" if kind else self.name, ".cases.yaml", self.cases)
        self.cases[name] = cases
        return name

    def write(self, folder: Path) -> Imported:
        left_out, changed = (_in_order(it) for it in (self.config.left_out, self.config.changed))
        lines = ["Imported from promptfoo."]
        lines += [f"Left out: {it.where}: {it.what}: {it.why}" for it in left_out[:50]]
        if len(left_out) > 50:
            lines.append(f"Left out: {len(left_out) - 50} more.")
        head = "".join(f"# {''.join(filter(str.isprintable, line))}\n" for line in lines)
        texts = {folder / name: head + to_yaml(suite) for name, (suite, _) in self.suites.items()}
        texts |= {folder / name: to_yaml(cases) for name, cases in self.cases.items()}
        _create(texts)
        suites = [Written(str(folder / name), cases) for name, (_, cases) in self.suites.items()]
        return Imported(suites, list(map(str, texts)), left_out, changed)


def _id(graded: Graded) -> str:
    return _slug(as_text(graded.test.part["description"].value))


def _with_input(case: Json, graded: Graded, sent: Any) -> Json:
    """The case with the filled-in prompt as its input, and any variable of that name set aside."""
    given = graded.test.vars
    variables = {GIVEN_INPUT if name == "input" else name: given[name] for name in given}
    checks = renamed(case.get("checks"), "input", GIVEN_INPUT)
    return case | {"input": sent} | _filled({"vars": variables, "checks": checks})


def _filled(keys: Json) -> Json:
    return {key: value for key, value in keys.items() if value}


def _differs(prompt: Prompt, group: list[Graded], sent: list[Any]) -> bool:
    """Whether some test's messages are not simply the template with its variables filled in."""
    if not is_template(prompt.content):  # A suite would send each case's input after it.
        return True
    return isinstance(prompt.content, str) and any(
        not isinstance(text, str) or graded.test.options.keys() & {"prefix", "suffix"}
        for graded, text in zip(group, sent, strict=True)
    )


def _with_aliases(judges: list[Json]) -> Json:
    """A judge names its model in one word, so a model with settings gets an alias."""
    models = {f"{it['name']}-judge": it["model"] for it in judges if type(it["model"]) is dict}
    aliases = {canonical(model): alias for alias, model in models.items()}
    return {
        "judges": [
            {**it, "model": aliases.get(canonical(it["model"]), it["model"])} for it in judges
        ],
        "models": {alias: models[alias] for alias in aliases.values()},
    }


def _free(stem: str, suffix: str, taken: Json) -> str:
    names = chain([stem + suffix], (f"{stem}-{number}{suffix}" for number in count(2)))
    return next(name for name in names if name not in taken)


def _in_order(notes: Iterable[Note]) -> list[Note]:
    return sorted(notes, key=lambda it: re.sub(r"\d+$", lambda line: line[0].zfill(9), it.where))


def _create(texts: dict[Path, str]) -> None:
    created: list[Path] = []
    try:
        for path, text in texts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                created.append(path)
                file.write(text.encode())
    except OSError as error:
        for path in created:
            path.unlink()
        raise UsageError(
            f"cannot write {error.filename}: {error.strerror}. Nothing was written. "
            "Choose another folder with --to."
        ) from error
