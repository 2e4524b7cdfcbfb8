"""Every key of a suite file. The descriptions become the reference and the editors' schema."""

from typing import Annotated, Any

from msgspec import Meta, field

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


class TargetSettings(Settings):
    """What evals call in place of the prompt. Give exactly one."""

    python: Annotated[Any, about('A function, as `"app.py:answer"`.')] = None
    http: Annotated[HttpTarget | None, about("An app behind HTTP.")] = None
    command: Annotated[
        list[str] | None, about("A program and its arguments: input on stdin, answer on stdout.")
    ] = None
    recorded: Annotated[str | None, about("The column that already holds the outputs.")] = None


class JudgeSettings(Settings):
    """One PASS or FAIL question, put to a model after the free checks have passed."""

    name: Annotated[str, about("Shown in reports. A ready rubric's name needs no `question`.")]
    model: Annotated[str, about("`provider:name`, or an alias.")]
    question: Annotated[str | None, about("One question whose answer is yes or no.")] = None
    sample: Annotated[Share, about("The share of production replies to grade.")] = 0


class GateSettings(Settings):
    """How `baseline` measures and what `gate` allows."""

    runs: Annotated[Count, about("Runs in a baseline. Fewer than 5 needs a `tolerance`.")] = 5
    tolerance: Annotated[
        Share | None, about("The drop in score to allow, as a share. Measured unless given.")
    ] = None
    max_broke: Annotated[Whole, about("Confirmed breaks to allow.")] = 0
    max_cost_increase: Annotated[NonNegative | None, about("As a share: 0.2 allows 20% more.")] = (
        None
    )
    max_latency_increase: Annotated[NonNegative | None, about("As a share.")] = None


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
    cases: Annotated[Any, about("A file, a glob, a list of those, or the cases inline.")] = None
    columns: Annotated[dict[str, str], about("Other column names: `{input: text}`.")] = {}
    checks: Annotated[list[Any], about("Free checks. With no checks or judges, `equals`.")] = []
    judges: Annotated[list[JudgeSettings], about("Questions for a model.")] = []
    gate: Annotated[GateSettings, about("The gate.")] = field(default_factory=GateSettings)
    cache: Annotated[CacheSettings, about("The cache.")] = field(default_factory=CacheSettings)
    trace: Annotated[TraceSettings, about("Traces.")] = field(default_factory=TraceSettings)
    timeout: Annotated[Seconds, about("Seconds for one attempt or target call.")] = 120
    retries: Annotated[Whole, about("Retries for one request, over all its models.")] = 2
    concurrency: Annotated[Count, about("Cases at once.")] = 16
    extends: Annotated[str | None, about("A suite whose top-level keys this one overrides.")] = None
