"""Writes a config as files: a suite for each prompt and provider, and their cases."""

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
from evalship.promptfoo.grading import GradedTest, convert_assertions
from evalship.promptfoo.prompts import ConfigPrompt, read_prompts
from evalship.promptfoo.providers import ConfigProvider, read_params, read_providers
from evalship.promptfoo.templates import GIVEN_INPUT, add_missing_vars, is_template, rename_variable
from evalship.promptfoo.tests import read_tests
from evalship.providers import default_model

_MAX_SUITES = 200
_PARTIAL_TAG = "partly-imported"  # The tag of a case that lost an assertion.

_KEYS = ("description", "prompts", "providers", "targets", "tests", "defaultTest", "scenarios")
_ONLY_REFERRED_TO = ("$schema", "assertionTemplates", "definitions", "$defs")
_NOT_BLANK = {"regex": r"\S", "name": "not blank"}


class WrittenSuite(Struct):
    path: str
    cases: int


class ImportResult(Struct):
    suites: list[WrittenSuite]
    files: list[str]
    left_out: list[Note]
    changed: list[Note]


def import_promptfoo(path: Path, folder: Path) -> ImportResult:
    """Convert a config: `import_promptfoo(Path("promptfooconfig.yaml"), Path("evals"))`.

    If a file in `folder` already has one of the names, nothing is written.
    """
    if path.is_dir():
        path = min(path.glob("promptfooconfig.*"), default=path / "promptfooconfig.yaml")
    config = Config(path)
    config.leave_out_others(config.root, (*_KEYS, *_ONLY_REFERRED_TO, "evaluateOptions"), "the key")
    config.leave_out_others(config.root["evaluateOptions"], ["maxConcurrency"], "the option")
    prompts, providers = read_prompts(config), _providers(config)
    grader = next((it.model for it in providers if it.model), None) or default_model()
    tools = set.intersection(*(provider.tools for provider in providers))
    groups = _groups(convert_assertions(config, test, grader, tools) for test in read_tests(config))
    name = re.sub(r"promptfoo[-_]?(config)?", "", path.stem)
    files = _Files(config, _slug(name) or _slug(path.resolve().parent.name) or "imported")
    for prompt, prompt_name in zip(prompts, _names(prompts, "prompt"), strict=True):
        with config.or_leave_out(prompt.part, "a prompt"):
            for group in groups:
                _add_prompt_vars(config, prompt, group)
            for group in groups:
                kind = "judged" if group[0].judges and len(groups) > 1 else ""
                if group[0].test.output is not None:
                    files.add([prompt_name, "recorded", kind], prompt, ConfigProvider(""), group)
                    continue
                for provider, label in zip(providers, _names(providers, "model"), strict=True):
                    files.add([prompt_name, label, kind], prompt, provider, group)
    if not 0 < len(files.suites) <= _MAX_SUITES:
        reasons = "".join(f"\n  {it.where}: {it.what}: {it.why}" for it in [*config.left_out][:10])
        problem = f"over {_MAX_SUITES} suites. Split it." if files.suites else "no suite."
        raise UsageError(f"this config makes {problem}{reasons}", str(path))
    return files.write(folder)


def _providers(config: Config) -> list[ConfigProvider]:
    if providers := read_providers(config):
        return providers
    why = f"none could be converted, so the suites call {default_model()}. Set their `model`."
    config.note_change(config.root["providers"], "providers", why)
    return [ConfigProvider("", default_model())]


def _groups(tests: Iterable[GradedTest]) -> list[list[GradedTest]]:
    """Group the tests that can share a suite: judges and recorded outputs apply to a whole one."""
    groups: dict[bytes, list[GradedTest]] = {}
    for graded in tests:
        groups.setdefault(canonical([graded.judges, graded.test.output is None]), []).append(graded)
    return list(groups.values())


def _add_prompt_vars(config: Config, prompt: ConfigPrompt, group: list[GradedTest]) -> None:
    for graded in group:
        prompt.sent(graded.test)  # Raises now if it cannot be rendered.
        for text in prompt.texts:
            for name in add_missing_vars(text, graded.test.vars):
                config.note_change(
                    graded.test.part, f"variable {name}", "it was not set: left blank."
                )


def _slug(text: str) -> str:
    return snake_case(text).strip("_").replace("_", "-")[:60]


def _names(items: list[ConfigPrompt] | list[ConfigProvider], word: str) -> list[str]:
    """A distinct word for each, to go in file names. A lone one needs none."""
    slugs = [_slug(item.label) or word for item in items]
    if len(items) == 1:
        return [""]
    return [it if slugs.count(it) == 1 else f"{it}-{at}" for at, it in enumerate(slugs, 1)]


class _Files:
    """Collects suites and their cases, and then writes them all at once."""

    def __init__(self, config: Config, name: str) -> None:
        self.config = config
        self.name = name
        self.suites: dict[str, tuple[Json, int]] = {}  # Each with its number of cases.
        self.cases: dict[str, list[Json]] = {}

    def add(
        self,
        names: list[str],
        prompt: ConfigPrompt,
        provider: ConfigProvider,
        group: list[GradedTest],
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
        if provider.model and prompt.spec and not _needs_rendering(prompt, group, sent):
            suite["prompt"] = prompt.spec
        elif provider.model or provider.target:
            if prompt.content != "{{ prompt }}":
                why = "each case holds it, filled in, as its `input`."
                self.config.note_change(prompt.part, "a prompt", why)
            cases = list(map(_with_input, cases, group, sent))
            shared, judges = rename_variable([shared, judges], "input", GIVEN_INPUT)
        else:
            for case, graded, echo in zip(cases, group, sent, strict=True):
                case["output"] = echo if graded.test.output is None else graded.test.output
        suite["cases"] = self._cases_file(cases, names[-1])
        suite |= {"checks": shared, **_with_aliases(judges)}
        if type(most := self.config.root["evaluateOptions"]["maxConcurrency"].value) is int:
            suite["concurrency"] = max(most, 0)
        name = _unused_name("-".join(filter(None, [self.name, *names])), ".eval.yaml", self.suites)
        self.suites[name] = (_without_blanks(suite), len(cases))

    def _case(self, graded: GradedTest, shared: list[Json], has_id: bool) -> Json:
        test = graded.test
        checks = [check for check in graded.shared if check not in shared] + graded.own
        if not checks and not shared and not graded.judges:
            why = "with nothing else to check, any reply that is not blank passes."
            self.config.note_change(test.part, "a test", why)
            checks = [_NOT_BLANK]
        case = _without_blanks({"id": _id(graded)}) if has_id else {}
        variables = dict(test.vars)
        if not variables or isinstance(variables.get("input"), str):
            case["input"] = variables.pop("input", "")
        tags = [*test.tags, _PARTIAL_TAG] if graded.is_partial else test.tags
        return case | _without_blanks({"vars": variables, "tags": tags, "checks": checks})

    def _cases_file(self, cases: list[Json], kind: str) -> str:
        """The name of the file for these cases. Suites with the same cases share one."""
        for name, other in self.cases.items():
            if other == cases:
                return name
        name = _unused_name(f"{self.name}-{kind}" if kind else self.name, ".cases.yaml", self.cases)
        self.cases[name] = cases
        return name

    def write(self, folder: Path) -> ImportResult:
        left_out, changed = (
            _sorted_by_line(it) for it in (self.config.left_out, self.config.changed)
        )
        lines = ["Imported from promptfoo."]
        lines += [f"Left out: {it.where}: {it.what}: {it.why}" for it in left_out[:50]]
        if len(left_out) > 50:
            lines.append(f"Left out: {len(left_out) - 50} more.")
        head = "".join(f"# {''.join(filter(str.isprintable, line))}\n" for line in lines)
        texts = {folder / name: head + to_yaml(suite) for name, (suite, _) in self.suites.items()}
        texts |= {folder / name: to_yaml(cases) for name, cases in self.cases.items()}
        _create(texts)
        suites = [
            WrittenSuite(str(folder / name), cases) for name, (_, cases) in self.suites.items()
        ]
        return ImportResult(suites, list(map(str, texts)), left_out, changed)


def _id(graded: GradedTest) -> str:
    return _slug(as_text(graded.test.part["description"].value))


def _with_input(case: Json, graded: GradedTest, sent: Any) -> Json:
    """The case with the filled-in prompt as its input. A variable called `input` is renamed."""
    given = graded.test.vars
    variables = {GIVEN_INPUT if name == "input" else name: given[name] for name in given}
    checks = rename_variable(case.get("checks"), "input", GIVEN_INPUT)
    return case | {"input": sent} | _without_blanks({"vars": variables, "checks": checks})


def _without_blanks(keys: Json) -> Json:
    return {key: value for key, value in keys.items() if value}


def _needs_rendering(prompt: ConfigPrompt, group: list[GradedTest], sent: list[Any]) -> bool:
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


def _unused_name(stem: str, suffix: str, taken: Json) -> str:
    names = chain([stem + suffix], (f"{stem}-{number}{suffix}" for number in count(2)))
    return next(name for name in names if name not in taken)


def _sorted_by_line(notes: Iterable[Note]) -> list[Note]:
    return sorted(notes, key=lambda it: re.sub(r"\d+$", lambda line: line[0].zfill(9), it.where))


def _create(texts: dict[Path, str]) -> None:
    """Create all of these files or none, and overwrite nothing."""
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
