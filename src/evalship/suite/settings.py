"""Every key of a suite file, and the validation of what a user wrote for them.

The descriptions become the reference and the editors' schema.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Meta, field

from evalship.cases import MOST_TURNS
from evalship.core.errors import UsageError, unknown
from evalship.core.jsontext import as_text
from evalship.core.settings import (
    CacheSettings,
    Count,
    ModelSettings,
    NonNegative,
    Route,
    Seconds,
    Settings,
    Share,
    TraceSettings,
    about,
)

Whole = Annotated[int, Meta(ge=0)]
ModelName = str | ModelSettings

T = TypeVar("T", bound=Settings)
Keys = tuple[str | int, ...]

_BOOLEANS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_BELONGS_UNDER = {
    **dict.fromkeys(("temperature", "max_tokens", "tools", "response_format", "seed"), "params"),
    **dict.fromkeys(("base_url", "api_key_env", "token_function", "headers"), "models"),
    **dict.fromkeys(("price", "limits"), "models"),
    "system": "prompt",
}
_EXAMPLES = {
    "target": '{python: "app.py:answer"}',
    "candidate": "{suite: next.eval.yaml, share: 0.05}",
    "command": "[node, app.js]",
    "conversation": "scripted, or {user: openai:gpt-6-luna}",
}
_TYPE_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


class HttpTarget(Settings):
    """An app that answers a POST with JSON or server-sent events."""

    url: Annotated[str, about("Where to POST. `${NAME}` reads the environment.")]
    headers: Annotated[dict[str, str], about("Sent with each case. `${NAME}` works.")] = {}
    body: Annotated[
        Any, about('JSON whose strings are templates. By default `{"input": "{{ input }}"}`.')
    ] = None
    output: Annotated[
        str | None, about("A JMESPath to the answer, or to each event's piece of it.")
    ] = None
    context: Annotated[str | None, about("A JMESPath to the retrieved chunks.")] = None
    tool_calls: Annotated[str | None, about("A JMESPath to the tools that were called.")] = None
    messages: Annotated[str | None, about("A JMESPath to the run's history of messages.")] = None
    state: Annotated[str | None, about("A JMESPath to the state that the run left.")] = None
    cost_usd: Annotated[str | None, about("A JMESPath to what the run cost.")] = None
    otlp_port: Annotated[
        Annotated[int, Meta(ge=1, le=65535)] | None,
        about("The port on this machine that the app exports its spans to, such as 4318."),
    ] = None


class TargetSettings(Settings):
    """What evals call in place of the prompt. Give exactly one."""

    python: Annotated[Any, about('A function, as `"app.py:answer"`.')] = None
    http: Annotated[HttpTarget | None, about("An app behind HTTP.")] = None
    command: Annotated[
        list[str] | None, about("A program and its arguments: input on stdin, answer on stdout.")
    ] = None
    recorded: Annotated[str | None, about("The column that already holds the outputs.")] = None
    transcript: Annotated[str | None, about("The column that holds each run's messages.")] = None

    @property
    def column(self) -> str | None:
        """The column that holds the outputs, if the cases come with them."""
        return self.recorded or self.transcript


class SimulatedUser(Settings):
    """A model that plays the user. A case's `input` is its goal."""

    user: Annotated[str, about("`provider:name`, or an alias.")]
    max_turns: Annotated[
        int, Meta(ge=1, le=MOST_TURNS), about("The most turns that the user takes.")
    ] = 10


class JudgeSettings(Settings):
    """One PASS or FAIL question, put to a model after the free checks have passed."""

    name: Annotated[str, about("Shown in reports. A ready rubric's name needs no `question`.")]
    model: Annotated[str, about("`provider:name`, or an alias.")]
    question: Annotated[str | None, about("One question whose answer is yes or no.")] = None
    sample: Annotated[Share, about("The share of production replies to grade.")] = 0

    @property
    def asks(self) -> str:
        """Its question, or the name of a ready rubric."""
        return (self.question or "").strip() or self.name


class GateSettings(Settings):
    """How `baseline` measures and what `gate` allows."""

    runs: Annotated[Count, about("Runs in a baseline. Fewer than 5 needs a `tolerance`.")] = 5
    tolerance: Annotated[
        Share | None, about("The drop in score to allow, as a share. Measured unless given.")
    ] = None
    detect: Annotated[
        Share | None, about("The smallest drop that must be caught, however many rounds it takes.")
    ] = None
    max_broke: Annotated[Whole, about("Confirmed breaks to allow.")] = 0
    max_cost_increase: Annotated[NonNegative | None, about("As a share: 0.2 allows 20% more.")] = (
        None
    )
    max_latency_increase: Annotated[NonNegative | None, about("As a share.")] = None


class CandidateSettings(Settings):
    """Another suite, tried on a share of this one's production traffic."""

    suite: Annotated[str, about("Its file, relative to this one.")]
    share: Annotated[Share, about("The share of users that it gets: 0.05 is 5%.")]
    shadow: Annotated[bool, about("Ask both, and answer with this suite's reply.")] = False


class SuiteSettings(Settings):
    """One feature: its prompt, models, checks and golden cases."""

    description: Annotated[str, about("For people. evalship does not read it.")] = ""
    model: Annotated[
        ModelName | list[ModelName] | None,
        about("`provider:name` or an alias. A list is a ladder, tried until a reply passes."),
    ] = None
    models: Annotated[dict[str, ModelName], about("Aliases for models.")] = {}
    routes: Annotated[list[Route], about("Rules tried in order before `model`.")] = []
    prompt: Annotated[
        str | list[Any] | dict[str, Any] | None,
        about("A user message, a list of `role: text`, or `{file: PATH}`. Jinja."),
    ] = None
    params: Annotated[
        dict[str, Any], about("Sent with each request. `temperature` is 0 unless given.")
    ] = {}
    vars: Annotated[dict[str, Any], about("Variables for every case.")] = {}
    target: Annotated[TargetSettings | None, about("What evals call, if not the prompt.")] = None
    conversation: Annotated[
        Literal["scripted"] | SimulatedUser | None,
        about("Several turns a case: `scripted` by its `turns`, or with a model as the user."),
    ] = None
    cases: Annotated[Any, about("A file, a glob, a list of those, or the cases inline.")] = None
    columns: Annotated[dict[str, str], about("Other column names: `{input: text}`.")] = {}
    checks: Annotated[list[Any], about("Free checks. With no checks or judges, `equals`.")] = []
    judges: Annotated[list[JudgeSettings], about("Questions for a model.")] = []
    gate: Annotated[GateSettings, about("The gate.")] = field(default_factory=GateSettings)
    candidate: Annotated[
        CandidateSettings | None, about("A canary or a shadow. `extends` does not inherit it.")
    ] = None
    cache: Annotated[CacheSettings, about("The cache.")] = field(default_factory=CacheSettings)
    trace: Annotated[TraceSettings, about("Traces.")] = field(default_factory=TraceSettings)
    timeout: Annotated[Seconds, about("Seconds for one attempt or target call.")] = 120
    retries: Annotated[Whole, about("Retries for one request, over all its models.")] = 2
    concurrency: Annotated[Count, about("Cases at once.")] = 16
    extends: Annotated[str | None, about("A suite whose top-level keys this one overrides.")] = None


def validate(data: object, kind: type[T], where: Callable[..., str]) -> T:
    """Read `data` as settings of this kind. `where(*keys)` gives the file and line of a key."""
    settings: T = _SettingsReader(where).read(data, kind, ())
    return settings


def key_name(key: object) -> str:
    """A key as the settings spell it, however it was capitalised or joined."""
    return str(key).strip().lower().replace("-", "_").replace(" ", "_")


class _SettingsReader:
    """Converts data by type hints, with errors that give the line and suggest a key."""

    def __init__(self, where: Callable[..., str]) -> None:
        self._where = where

    def read(self, value: Any, hint: Any, keys: Keys) -> Any:
        options = _options(hint)
        if Any in options or (value is None and NoneType in options):
            return value
        for option in options:
            origin, inner = get_origin(option), get_args(option)
            if isinstance(option, type) and issubclass(option, Settings):
                if option is CacheSettings and isinstance(value, bool):
                    value = "auto" if value else "off"
                if option is CacheSettings and isinstance(value, str):
                    value = {"mode": value}
                if isinstance(value, Mapping):
                    return self._settings(value, option, keys)
            elif origin is dict and isinstance(value, Mapping):
                return {
                    self.read(key, inner[0], (*keys, key)): self.read(item, inner[1], (*keys, key))
                    for key, item in value.items()
                }
            elif origin is list and isinstance(value, list | tuple):
                return [self.read(item, inner[0], (*keys, at)) for at, item in enumerate(value)]
        if get_origin(options[0]) is list and len(options) == 1:  # One item, without its dash.
            return [self.read(value, get_args(options[0])[0], keys)]
        return self._scalar(value, options, keys)

    def _settings(self, data: Mapping[Any, Any], kind: type[Settings], keys: Keys) -> Settings:
        hints, values, seen = kind.__annotations__, {}, set()
        for key, value in data.items():
            name, where = key_name(key), self._where(*keys, key)
            if name not in hints:
                place = _BELONGS_UNDER.get(name) if not keys else None
                hint = f'"{key}" belongs under "{place}".' if place else unknown("key", key, hints)
                raise UsageError(hint, where)
            if name in seen:
                raise UsageError(f'"{name}" is given twice. Remove one.', where)
            seen.add(name)
            if value is not None:  # A key with nothing after it has its default.
                values[name] = self.read(value, hints[name], (*keys, key))
        fields = kind.__struct_fields__
        for name in fields[: len(fields) - len(kind.__struct_defaults__)]:
            if name not in values:
                meaning = get_args(hints[name])[-1].description
                raise UsageError(f'{_name(keys)} needs "{name}". {meaning}', self._where(*keys))
        return kind(**values)

    def _scalar(self, value: Any, options: list[Any], keys: Keys) -> Any:
        for option in options:
            if option is str and isinstance(value, int | float | PurePath):
                return as_text(value)
            if option is bool and str(value).lower() in _BOOLEANS:
                return _BOOLEANS[str(value).lower()]
            if get_origin(option) is Literal and key_name(value) in get_args(option):
                return key_name(value)
            if _bare(option) in _TYPE_NAMES and (option is bool or not isinstance(value, bool)):
                try:
                    return msgspec.convert(value, option, strict=False)
                except msgspec.ValidationError:
                    continue
        wanted = dict.fromkeys(_describe(option) for option in options if option is not NoneType)
        text = re.sub("://.*", "://...", str(value))[:40]  # A URL may hold a password.
        shown = _describe(type(value)) if isinstance(value, dict | list) else f'"{text}"'
        message = f"{_name(keys)} must be {' or '.join(wanted)}, not {shown}."
        if example := _EXAMPLES.get(str(keys[-1])):
            message += f" Write it as {example}."
        raise UsageError(message, self._where(*keys))


def _options(hint: Any) -> list[Any]:
    """The alternatives of a type. Numbers keep their bounds."""
    if get_origin(hint) is Annotated and _bare(hint) not in (int, float):
        return _options(_bare(hint))
    if get_origin(hint) in (Union, UnionType):
        return [option for part in get_args(hint) for option in _options(part)]
    return [hint]


def _bare(hint: Any) -> Any:
    return get_args(hint)[0] if get_origin(hint) is Annotated else hint


def _describe(option: Any) -> str:
    if get_origin(option) is Literal:
        return " or ".join(f'"{word}"' for word in get_args(option))
    if _bare(option) not in _TYPE_NAMES:
        return "a list" if list in (option, get_origin(option)) else "a mapping"
    text = _TYPE_NAMES[_bare(option)]
    for meta in get_args(option)[1:]:
        for bound, words in ((meta.ge, "from"), (meta.gt, "above"), (meta.le, "to")):
            text += "" if bound is None else f" {words} {bound}"
    return text


def _name(keys: Keys) -> str:
    names = [key for key in keys if isinstance(key, str)]
    return f'"{".".join(names)}"' if names else "a suite"
