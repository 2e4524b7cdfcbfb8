"""A suite, read and validated: the one description of a feature, for evals and production."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from evalship.cases import (
    ALIASES,
    INPUT_NAMES,
    NO_HEADER,
    Attachment,
    Case,
    Needs,
    diagnose,
    lacks_header,
    read_cases,
    source_of_expect,
)
from evalship.checks import Check, build_check
from evalship.core.errors import UsageError, unknown
from evalship.core.jsontext import Json, as_text
from evalship.core.messages import function_of, token_cap
from evalship.core.request import Chunk, Request, listed
from evalship.core.settings import ModelSettings, SemanticSettings
from evalship.core.template import Template
from evalship.pipeline import Plan, matcher
from evalship.providers import connect
from evalship.suite import version
from evalship.suite.prompt import Context, Prompt
from evalship.suite.settings import ModelName, SimulatedUser, SuiteSettings, validate
from evalship.suite.sources import Sources

# The keys in which a candidate differs from the present suite. It is served with the rest of those.
_CANDIDATE_KEYS = ("prompt", "params", "vars", "model", "models", "routes")


class Suite:
    """Made by `load_suite` or `make_suite`. Cases are not read until `cases()` is called."""

    def __init__(self, name: str, path: Path | None, sources: Sources) -> None:
        self.name = name
        self.path = path
        self.folder = path.parent if path else Path()
        self.sources = sources
        self.chosen: list[ModelName] = []  # What `with_model` put in place of the suite's own.
        self.where = sources.where
        self.settings = settings = validate(sources.data, SuiteSettings, self.where)
        with self.errors_at("prompt"):
            aliases = (*ALIASES["input"], settings.columns.get("input", "input"))
            where = partial(self.where, "prompt")
            self.prompt = Prompt(settings.prompt, sources.folder("prompt"), where, aliases)
        self.checks: list[Check] = []
        for at, spec in enumerate(settings.checks or ([] if settings.judges else ["equals"])):
            with self.errors_at("checks", at):
                self.checks.append(self.build_check(spec, "checks", self.checks))
        params = {"temperature": 0, **settings.params}
        self.params = {key: value for key, value in params.items() if value is not None}
        self._check_models()
        # Hashed now, since their files may be edited while this suite is being served.
        self._guards = version.digest([version.of_guard(it) for it in self.checks if it.is_guard])

    @contextmanager
    def errors_at(self, *keys: str | int) -> Iterator[None]:
        """Add this key's file and line to any UsageError raised in the `with` block."""
        try:
            yield
        except UsageError as error:
            raise error.at(self.where(*keys)) from None

    def build_check(self, spec: Any, key: str, others: Iterable[Check]) -> Check:
        """A check written under this key. Baselines match by name, so a taken one is numbered."""
        tools = (it for it in listed(self.settings.params.get("tools")) if isinstance(it, dict))
        offered = [as_text(function_of(tool).get("name")) for tool in tools]
        check = build_check(spec, folder=self.sources.folder(key), embed=_embed, offered=offered)
        taken, name, count = {other.name for other in others}, check.name, 1
        while check.name in taken:
            count += 1
            check.name = f"{name}#{count}"
        return check

    def _check_models(self) -> None:
        settings = self.settings
        if settings.target and sum(map(bool, asdict(settings.target).values())) != 1:
            message = (
                '"target" takes exactly one of python, http, command, recorded and transcript.'
            )
            raise UsageError(message, self.where("target"))
        if settings.conversation and self.recorded:
            message = 'a recorded run cannot take more turns. Remove "conversation".'
            raise UsageError(message, self.where("conversation"))
        with self.errors_at("conversation", "user"):
            self._check_ladder(self.user.user if self.user else None)
        for alias in settings.models:
            with self.errors_at("models", alias):
                self._check_ladder(alias)
        with self.errors_at("model"):
            self._check_ladder(settings.model)
        for at, route in enumerate(settings.routes):
            with self.errors_at("routes", at):
                matcher(route.when)
                if not listed(route.use):
                    raise UsageError('"use" is empty. Name a model.')
                self._check_ladder(route.use)

    def _check_ladder(self, ladder: ModelName | Sequence[ModelName] | None) -> None:
        for model in listed(ladder):
            connect(self.model_settings(model))

    def model_settings(self, model: ModelName) -> ModelSettings:
        """The model that an alias or a `provider:name` stands for."""
        if isinstance(model, str):
            if model not in self.settings.models and ":" not in model:
                if model.endswith((".yaml", ".yml")):
                    raise UsageError(f'"{model}" is a suite. Load it with Client.from_suite.')
                known = self.settings.models
                hint = unknown("alias", model, known) if known else f'"{model}" names no provider.'
                raise UsageError(f"{hint} A model is provider:name, as in openai:{model}.")
            model = self.settings.models.get(model, model)
        return ModelSettings(model) if isinstance(model, str) else model

    def with_model(self, model: str | Sequence[ModelName]) -> "Suite":
        """This suite on one model or ladder, without its routes."""
        self._check_ladder(model)
        other = copy(self)
        other.chosen = list(listed(model))
        other.settings = replace(self.settings, model=other.chosen, routes=[])
        return other

    def as_edited_by(self, edit: "Suite") -> "Suite":
        """This suite with the prompt and models of `edit`, if that extends it and changes them."""
        changed = edit.sources.set_over(self.sources.files[0]) if self.path else set()
        if changed.isdisjoint(_CANDIDATE_KEYS):
            return self
        other = copy(self)
        keys = {key: getattr(edit.settings, key) for key in _CANDIDATE_KEYS}
        other.settings = replace(self.settings, **keys)
        other.prompt, other.params = edit.prompt, edit.params
        for cached in ("variable_names", "_guarded_variables"):
            vars(other).pop(cached, None)
        return other

    def for_evals(self) -> "Suite":
        """This suite without `trace.url`: an eval neither needs nor fills production's database."""
        other = copy(self)
        other.settings = replace(self.settings, trace=replace(self.settings.trace, url=None))
        return other

    def plan(self) -> Plan:
        """What the pipeline needs to serve this suite."""
        settings = self.settings
        if not settings.model:
            raise UsageError(
                'this suite has no "model". Add one, such as "model: openai:gpt-6-luna", '
                'or a "target" for evals to call.',
                self.where("model"),
            )
        ladder = {
            model if isinstance(model, str) else f"{model.id}#{at}": model
            for at, model in enumerate(listed(settings.model))
        }
        named = [name for route in settings.routes for name in listed(route.use)]
        if isinstance(settings.cache.semantic, SemanticSettings):
            named += listed(settings.cache.semantic.verifier)
        with self.errors_at("cache"):
            used = {**{name: name for name in named}, **ladder}
            models = {name: self.model_settings(model) for name, model in used.items()}
        return Plan(
            name=self.name,
            models=models,
            version=self.version,
            ladder=list(ladder),
            routes=settings.routes,
            guards=[check for check in self.checks if check.is_guard],
            cache=settings.cache,
            trace=settings.trace,
            timeout=settings.timeout,
            retries=settings.retries,
            folder=self.sources.folder("trace"),
        )

    def plan_for(self, model: str, guards: Iterable[Check] = ()) -> Plan:
        """The plan for a judge or a simulated user: one model, and the suite's other settings."""
        settings = self.settings
        return Plan(
            name=self.name,
            models={model: self.model_settings(model)},
            ladder=[model],
            guards=list(guards),
            cache=replace(settings.cache, semantic=False),
            trace=settings.trace,
            timeout=settings.timeout,
            retries=settings.retries,
            folder=self.sources.folder("trace"),
        )

    def variables(self, input: Any, vars: Json) -> Json:
        """The suite's variables, then the case's, then those of an input that is a mapping."""
        merged = {**self.settings.vars, **vars}
        return {**merged, **input} if isinstance(input, dict) else merged

    def request(
        self,
        input: Any,
        vars: Json | None = None,
        context: tuple[Chunk, ...] | None = None,
        files: Sequence[Attachment] = (),
        *,
        is_case: bool = False,
    ) -> Request:
        """The request for an input. An empty `context`, unlike None, means that nothing was found.

        Only a golden case may override a variable that a guard reads. A live request could
        otherwise turn the guard off.
        """
        variables = self.variables(input, vars or {})
        for name, reader in () if is_case else self._guarded_variables.items():
            own = self.settings.vars[name]
            if variables[name] is not own and variables[name] != own:
                raise UsageError(
                    f'a request cannot replace the suite\'s "{name}", which {reader} reads. Leave '
                    "it out, or remove it from the suite's `vars` and send it with every request."
                )
        for_prompt = dict(variables)
        if "context" in self.prompt.names and context is not None:
            for_prompt["context"] = (
                Context(context) if context else for_prompt.get("context", Context())
            )
        body = {**self.params, "messages": self.prompt.render(input, for_prompt, files)}
        return Request(body, input, variables, context or ())

    @cached_property
    def _guarded_variables(self) -> dict[str, str]:
        """The suite's variables that decide whether a live reply passes, and what reads each."""
        readers = {f'the guard "{it.name}"': it.reads for it in self.checks if it.is_guard}
        for judge in self.settings.judges:
            if judge.sample:
                readers[f'the judge "{judge.name}"'] = Template(judge.question or "").names
        preset = self.settings.vars
        return {name: it for it, names in readers.items() for name in preset if name in names}

    def cases(self) -> Iterator[Case]:
        """The cases, read afresh and one at a time."""
        for case in self._read_cases():
            if case.input is None:
                if lacks_header(case, self.needs):
                    raise UsageError(NO_HEADER, case.where.rpartition(":")[0])
                # A prompt that reads the input fails by itself. Others would be sent without it.
                if self.needs.lacks_input(case) and self.prompt.names.isdisjoint(INPUT_NAMES):
                    raise self.explain(case, UsageError('there is no "input" to send. Add one.'))
            yield case

    def _read_cases(self) -> Iterator[Case]:
        settings = self.settings
        with self.errors_at("cases"):
            if settings.cases is None:
                raise UsageError('this suite has no "cases". Name a file of them, or list them.')
            yield from read_cases(
                settings.cases,
                folder=self.sources.folder("cases"),
                columns=settings.columns,
                document=self.sources.document("cases"),
                recorded=self.recorded,
                needs=self.needs,
            )

    @cached_property
    def needs(self) -> Needs:
        preset = frozenset(self.settings.vars)
        if self.recorded:
            return Needs(preset=preset, expect=self._needs_expect, is_read=self._reads)
        scripted = self.settings.conversation == "scripted"
        if self.settings.target:
            expect = self._needs_expect
            return Needs("app", preset=preset, sends_input=True, expect=expect, scripted=scripted)
        return Needs(
            "model",
            self.prompt.names,
            preset,
            self.prompt.sends_input,
            self._needs_expect,
            self._reads,
            tuple(text.source for _, text in self.prompt.turns if self.prompt.places_input),
            scripted,
        )

    def _reads(self, variable: str) -> bool:
        """Whether anything may read a variable. A user's function is assumed to read them all."""
        return variable in self.variable_names or any(it.kind.is_function for it in self.checks)

    @cached_property
    def _judges_need_expect(self) -> bool:
        questions = [judge.asks for judge in self.settings.judges]
        with self.errors_at("judges"):
            return any(it == "correct" or "expect" in Template(it).names for it in questions)

    def _needs_expect(self, case: Case) -> bool:
        """Whether any check or judge of this case compares with its `expect`."""
        # The default `equals` is only for cases that have no checks of their own.
        shared = self.checks if self.settings.checks or not case.checks else []
        own = (self.build_check(spec, "cases", ()) for spec in case.checks)
        with suppress(UsageError):  # A faulty check is reported when the case is validated.
            if any("expect" in check.variables for check in chain(shared, own)):
                return True
        return self._judges_need_expect

    def explain(self, case: Case, error: UsageError) -> UsageError:
        """The error to show for a case that cannot be run or graded."""
        message, columns = f'case "{case.id}": {error.message}', self.settings.columns
        if not error.where and not case.has_script:
            found = diagnose(case, columns, self.needs, self.recorded)
            if found and not self._others_have_more(case):
                return found
            if case.expect is None and self._needs_expect(case):
                message += source_of_expect(case, columns)
        return UsageError(message, error.where or case.where)

    def _others_have_more(self, case: Case) -> bool:
        """Whether another row of this file has an `input` or `expect` field that this one lacks."""
        file = case.where.rpartition(":")[0]
        with suppress(UsageError):
            for other in islice(self._read_cases(), 1000):
                more = other.header.fields.keys() - case.header.fields.keys()
                if more & {"input", "expect"} and other.where.startswith(file):
                    return True
        return False

    @property
    def recorded(self) -> str | None:
        """The column that holds the outputs, if the cases come with them."""
        return self.settings.target.column if self.settings.target else None

    @property
    def user(self) -> SimulatedUser | None:
        conversation = self.settings.conversation
        return conversation if isinstance(conversation, SimulatedUser) else None

    @property
    def chosen_ids(self) -> list[str]:
        return [model if isinstance(model, str) else model.id for model in self.chosen]

    @property
    def max_tokens(self) -> int | None:
        return token_cap(self.settings.params)

    @cached_property
    def variable_names(self) -> frozenset[str]:
        """The variables that anything in production reads."""
        settings = self.settings
        names = [check.reads for check in self.checks]
        names += [Template(judge.question or "").names for judge in settings.judges]
        return self.prompt.names.union(*names, *(route.when.vars for route in settings.routes))

    @property
    def label(self) -> str:
        """The target or the ladder, in a few words."""
        target = self.settings.target
        ladder = " → ".join(self.model_settings(model).id for model in listed(self.settings.model))
        if target is None:
            return ladder
        if target.python:
            name = getattr(target.python, "__name__", None) or str(target.python)
        elif self.recorded:
            name = f"{'recorded' if target.recorded else 'transcript'}: {self.recorded}"
        else:
            name = " ".join(target.command) if target.command else "HTTP target"
        return f"{name} on {ladder}" if self.chosen else name

    @property
    def version(self) -> str:
        """A short hash of what decides the suite's replies."""
        return version.digest(self.version_parts())

    def version_parts(self) -> dict[str, str]:
        """The hashes that `version` is made of, so that a message can say which has changed."""
        settings, prompt = self.settings, self.prompt

        def ladder(names: Any) -> list[Any]:
            return [version.of_model(self.model_settings(name)) for name in listed(names)]

        parts = {
            "prompt": [
                [(role, text.source) for role, text in prompt.turns],
                sorted(prompt.aliases),
            ],
            "vars": version.of_vars(settings.vars),
            # As written, since the gateway lets a caller set only those that the suite does not.
            "params": version.of_params(settings.params),
            "models": ladder(settings.model),
            "routes": [(version.of_condition(it.when), ladder(it.use)) for it in settings.routes],
        }
        return {name: version.digest(it) for name, it in parts.items()} | {"guards": self._guards}


def _embed(texts: list[str]) -> Any:
    from evalship.providers.embedder import embed

    return embed(texts)
