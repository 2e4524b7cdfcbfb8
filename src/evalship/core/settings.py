"""The suite keys that the pipeline reads. The descriptions become the reference and the schema."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1)]
Feature = Literal["tools", "images", "context"]
NonNegative = Annotated[float, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0)]
Share = Annotated[float, Meta(ge=0, le=1)]


class Settings(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A mapping in a suite file."""


def about(text: str) -> Meta:
    return Meta(description=text)


class Price(Settings):
    """USD for a million tokens."""

    input: Annotated[NonNegative, about("Prompt tokens.")]
    output: Annotated[NonNegative, about("Reply tokens, reasoning included.")]
    cached: Annotated[NonNegative | None, about("Prompt tokens that the provider had cached.")] = (
        None
    )


class Limits(Settings):
    """The most to ask of a model. Requests wait their turn."""

    concurrency: Annotated[Count | None, about("Calls at once.")] = None
    requests_per_minute: Annotated[Count | None, about("Calls started in a minute.")] = None
    tokens_per_minute: Annotated[Count | None, about("Tokens in and out in a minute.")] = None


class ModelSettings(Settings):
    """A model and how to reach it."""

    id: Annotated[str, about("`provider:name`.")]
    base_url: Annotated[str | None, about("The server. `${NAME}` reads the environment.")] = None
    api_key_env: Annotated[str | None, about("The variable that holds the key.")] = None
    headers: Annotated[dict[str, str], about("Sent with each call. `${NAME}` works.")] = {}
    params: Annotated[dict[str, Any], about("These win over the suite's `params`.")] = {}
    price: Annotated[Price | None, about("In place of the published price.")] = None
    limits: Annotated[Limits | None, about("The most to ask of this model.")] = None
    api: Annotated[
        Literal["chat", "responses"] | None,
        about("Which of OpenAI's APIs to call. Chat, unless the model needs Responses."),
    ] = None
    token_function: Annotated[
        Any, about("`file.py:function`, which returns a short-lived bearer token.")
    ] = None


class When(Settings):
    """Conditions on a request. All that are given must hold."""

    tokens_over: Annotated[int | None, about("The prompt is longer than this.")] = None
    tokens_under: Annotated[int | None, about("The prompt is shorter than this.")] = None
    matches: Annotated[str | None, about("A regex found in the user's text.")] = None
    has: Annotated[Feature | list[Feature], about("What the request carries.")] = []
    vars: Annotated[dict[str, Any], about("Variables and their value, or list of values.")] = {}


class Route(Settings):
    """A rule that picks the models for a request."""

    name: Annotated[str, about("Shown in replies and traces.")]
    when: Annotated[When, about("The conditions.")]
    use: Annotated[str | list[str], about("A model, or a ladder of them.")]


class SemanticSettings(Settings):
    """Answer a question from an earlier one that means the same."""

    threshold: Annotated[Share | None, about("How sure the local verifier must be.")] = None
    verifier: Annotated[str | None, about("A model to verify with, not the local one.")] = None


class CacheSettings(Settings):
    """Which replies are kept, where and for how long."""

    mode: Annotated[
        Literal["auto", "always", "off"], about("`auto`: only requests at temperature 0.")
    ] = "auto"
    ttl: Annotated[Seconds, about("Seconds to keep a reply.")] = 86400
    url: Annotated[str | None, about("A Redis URL. `EVALSHIP_CACHE_URL` sets it too.")] = None
    semantic: Annotated[bool | SemanticSettings, about("Also match by meaning.")] = False


class TraceSettings(Settings):
    """What a trace keeps."""

    text: Annotated[
        Literal["all", "failures", "none"], about("Whose messages and replies are kept.")
    ] = "all"
    keep: Annotated[Seconds, about("Days to keep a trace.")] = 30
    keep_text: Annotated[Seconds, about("Days to keep a success's text, within `keep`.")] = 3
    chunks: Annotated[bool, about("Keep retrieved chunks' text, and not only their ids.")] = False
    redact: Annotated[
        list[str | dict[Literal["python"], Any]],
        about('More to mask: regexes, or `{python: "file.py:f"}` from text to text.'),
    ] = []
    url: Annotated[
        str | None, about("A PostgreSQL URL, for a fleet. `EVALSHIP_TRACES_URL` overrides it.")
    ] = None
