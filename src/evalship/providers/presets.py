"""What is known of each provider (`PRESETS`) and each family of models (`PROFILES`)."""

import os
import re
from functools import partial
from typing import Literal

from msgspec import Struct

from evalship.core.jsontext import Json
from evalship.core.request import Wire

LOCAL_MODEL = "local:HuggingFaceTB/SmolLM2-135M-Instruct"


class Api(Struct, frozen=True):
    """One of the APIs of a provider that serves different models at different paths."""

    models: str  # A regex found in the names of the models that it serves.
    path: str
    wire: Wire = "chat"
    key_header: str = "Authorization"
    headers: dict[str, str] = {}
    hosts: str = ""  # A regex for the start of the hosts that have it, if not all do.


class Preset(Struct, frozen=True):
    """Where a provider is, and what it accepts. To add a provider, add one to `PRESETS`."""

    url: str  # May read the environment, as a suite's `base_url` does.
    url_env: str  # The variable that overrides it.
    keys: tuple[str, ...]  # The variables that may hold its key; the first that is set wins.
    hosts: str = ""  # A regex for the vendor's own hosts. Empty for a server that users run.
    prices: str | None = None  # Its id in genai-prices.
    cheap: str | None = None  # A model for a first suite.
    wire: Wire = "chat"
    path: str = ""  # Added to a base URL that lacks it, since vendors print theirs without.
    key_header: str = "Authorization"
    headers: dict[str, str] = {}
    renames: dict[str, str | None] = {}  # Parameters under another name, or None: left out.
    enforces_schema: bool = False  # It constrains decoding to the schema, for every model.
    takes_schema: bool = True  # If not, its Chat API has only `json_object`.
    apis: tuple[Api, ...] = ()  # The first that serves the model wins.
    # What it takes in an assistant message besides the text and the calls. None: see `Profile`.
    fields: tuple[str, ...] | None = None
    call_defaults: Json = {}  # Fields that it demands of a message with tool calls.
    deployments: bool = False  # Users name the models, so only a reply says which one it is.
    cuts_prompts: str = ""  # The remedy, if it shortens a long prompt without saying so.
    drops_sampling: bool = False  # It leaves out the sampling parameters that a model refuses.


class Profile(Struct, frozen=True):
    """What a family of models accepts."""

    names: str  # A regex for the start of the name, after any prefix such as "us.anthropic.".
    efforts: str = ""  # The values of `reasoning_effort` that it takes. Empty if unknown.
    instead: dict[str, Json] = {}  # For an effort, the parameters to send in its place.
    # When it takes sampling parameters. "effort none": only if `reasoning_effort` is "none".
    # "no effort": also if that is unset. "one": `temperature` or `top_p`, but not both.
    # "ignored": it accepts them, to no effect.
    sampling: Literal["always", "never", "ignored", "effort none", "no effort", "one"] = "always"
    wires: tuple[Wire, ...] = ("chat", "responses")  # The profile applies only on these.
    # Used where the preset has no `fields`. Open models want their reasoning sent back.
    fields: tuple[str, ...] = (
        "reasoning_content",
        "reasoning",
        "reasoning_details",
        "partial",
        "prefix",
    )


# For servers that know only the older name. Some ignore the newer one, and so have no cap.
_OLD_CAP: dict[str, str | None] = {"max_completion_tokens": "max_tokens"}
_OPENAI_FIELDS = ("refusal", "audio")
_ANTHROPIC_VERSION = {"anthropic-version": "2026-10-21"}

PRESETS = {
    "openai": Preset(
        "https://api.openai.com/v1",
        "OPENAI_BASE_URL",
        ("OPENAI_API_KEY",),
        hosts=r"(.+\.)?api\.openai\.com",
        prices="openai",
        cheap="gpt-6-luna",
        fields=_OPENAI_FIELDS,
    ),
    "anthropic": Preset(
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        ("ANTHROPIC_API_KEY",),
        hosts=r"api\.anthropic\.com",
        prices="anthropic",
        cheap="claude-haiku-5-5",
        wire="messages",
        path="/v1",
        headers=_ANTHROPIC_VERSION,
        fields=(),
    ),
    "gemini": Preset(
        "https://generativelanguage.googleapis.com",
        "GEMINI_BASE_URL",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        hosts=r"(generativelanguage|(.+-)?aiplatform)\.googleapis\.com",
        prices="google",
        cheap="gemini-3.5-flash-lite",
        wire="gemini",
        path="/v1beta",
        key_header="x-goog-api-key",
        fields=("extra_content",),
    ),
    "azure": Preset(
        "${AZURE_OPENAI_ENDPOINT}",
        "AZURE_OPENAI_ENDPOINT",
        ("AZURE_OPENAI_API_KEY",),
        hosts=r".+\.(openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)",
        prices="azure",
        path="/openai/v1",
        key_header="api-key",
        apis=(Api("claude", "/anthropic/v1", "messages", "x-api-key", _ANTHROPIC_VERSION),),
        fields=_OPENAI_FIELDS,
        deployments=True,
    ),
    "bedrock": Preset(
        "https://bedrock-mantle.${AWS_REGION}.api.aws/openai/v1",
        "BEDROCK_BASE_URL",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        hosts=r"bedrock-(mantle|runtime)\.[a-z]+(-[a-z]+)+-\d+\.(api\.aws|amazonaws\.com)",
        prices="aws",
        apis=(
            Api("claude", "/anthropic/v1", "messages", headers=_ANTHROPIC_VERSION),
            Api(r"gpt-\d|gemma-4|grok", "/openai/v1"),
            Api("", "/v1", hosts="(?!bedrock-runtime)"),
        ),
    ),
    "openrouter": Preset(
        "https://openrouter.ai/api/v1",
        "OPENROUTER_BASE_URL",
        ("OPENROUTER_API_KEY",),
        hosts=r"(.+\.)?openrouter\.ai",
        prices="openrouter",
        cheap="openai/gpt-6-luna",
        renames=_OLD_CAP,
        fields=("reasoning", "reasoning_details", "refusal", "annotations", "images"),
        drops_sampling=True,
    ),
    "groq": Preset(
        "https://api.groq.com/openai/v1",
        "GROQ_BASE_URL",
        ("GROQ_API_KEY",),
        hosts=r"api\.groq\.com",
        prices="groq",
        cheap="openai/gpt-oss-20b",
        path="/openai/v1",
        fields=("reasoning",),
    ),
    "deepseek": Preset(
        "https://api.deepseek.com",
        "DEEPSEEK_BASE_URL",
        ("DEEPSEEK_API_KEY",),
        hosts=r"api\.deepseek\.com",
        prices="deepseek",
        cheap="deepseek-flash",
        renames=_OLD_CAP,
        takes_schema=False,
        fields=("reasoning_content", "prefix"),
        call_defaults={"reasoning_content": ""},
    ),
    "mistral": Preset(
        "https://api.mistral.ai/v1",
        "MISTRAL_BASE_URL",
        ("MISTRAL_API_KEY",),
        hosts=r"(api|codestral)\.mistral\.ai",
        prices="mistral",
        cheap="mistral-small-latest",
        path="/v1",
        renames={**_OLD_CAP, "seed": "random_seed", "stream_options": None},
        fields=("prefix",),
    ),
    "together": Preset(
        "https://api.together.ai/v1",
        "TOGETHER_BASE_URL",
        ("TOGETHER_API_KEY",),
        hosts=r"api\.together\.(ai|xyz)",
        prices="together",
        cheap="openai/gpt-oss-120b",
        path="/v1",
        renames=_OLD_CAP,
        fields=("reasoning", "reasoning_content"),
    ),
    "ollama": Preset(
        "http://localhost:11434",
        "OLLAMA_BASE_URL",
        ("OLLAMA_API_KEY",),
        path="/v1",
        renames=_OLD_CAP,
        fields=("reasoning",),
        cuts_prompts="Start Ollama with a larger OLLAMA_CONTEXT_LENGTH.",
        enforces_schema=True,
    ),
    "vllm": Preset(
        "http://localhost:8000",
        "VLLM_BASE_URL",
        ("VLLM_API_KEY",),
        fields=("reasoning", "reasoning_content"),
        path="/v1",
        enforces_schema=True,
    ),
    "llamacpp": Preset(
        "http://localhost:8080",
        "LLAMACPP_BASE_URL",
        ("LLAMA_API_KEY",),
        fields=("reasoning_content",),
        path="/v1",
        renames=_OLD_CAP,
        enforces_schema=True,
    ),
}

_gpt = partial(Profile, fields=_OPENAI_FIELDS)
_claude = partial(Profile, sampling="never", wires=("messages",), fields=("thinking_blocks",))
_gemini = partial(Profile, wires=("gemini",), fields=("extra_content",))
_LOW_TO_HIGH = "low medium high"
_LOW_TO_MAX = "low medium high xhigh max"
_BETWEEN_TOOLS = {"none": {"thinking": {"type": "between_tools"}}}
_BUDGETS = {
    effort: {"generationConfig": {"thinkingConfig": {"thinkingBudget": tokens}}}
    for effort, tokens in {"minimal": 512, "low": 2048, "medium": 8192, "high": 24576}.items()
}

# The first match wins. A family's last line also stands for its next models.
PROFILES = (
    _gpt(r"gpt-5\.[1-3]-chat", "medium", sampling="never"),
    _gpt(r"gpt-5\.[2-5]-pro", "medium high xhigh", sampling="never"),
    _gpt(r"gpt-5\.1", f"none {_LOW_TO_HIGH}", sampling="no effort"),
    _gpt(r"gpt-5\.[2-4]", f"none {_LOW_TO_HIGH} xhigh", sampling="no effort"),
    _gpt(r"gpt-5\.5", f"none {_LOW_TO_HIGH} xhigh", sampling="effort none"),
    _gpt(r"gpt-(5\.[6-9]|6-(luna|sol)|6\.1-terra)", f"none {_LOW_TO_MAX}", sampling="effort none"),
    _gpt(r"gpt-6(\.\d)?-(sol|astra)", _LOW_TO_MAX, sampling="never"),
    _gpt(r"gpt-[6-9]", sampling="effort none"),
    _gpt(r"gpt-5-pro", "high", sampling="never"),
    _gpt(r"gpt-5(?!-chat|-search)(-|$)", f"minimal {_LOW_TO_HIGH}", sampling="never"),
    _gpt(r"gpt-[345]"),
    _gpt(r"o[1-9](-|$)", _LOW_TO_HIGH, sampling="never"),
    Profile(r"gpt-oss-", _LOW_TO_HIGH),
    _claude(r"claude-opus-4-5", f"none {_LOW_TO_HIGH}", sampling="one"),
    _claude(r"claude-(opus|sonnet)-4-6", f"none {_LOW_TO_HIGH} max", sampling="one"),
    _claude(r"claude-(3|\w+-4(?!-[78]))", "none", sampling="one"),
    _claude(r"claude-(opus-4|(opus|sonnet)-5(?!-\d\b)|haiku-5-5)", f"none {_LOW_TO_MAX}"),
    _claude(r"claude-sonnet-5-5", f"none {_LOW_TO_MAX}", _BETWEEN_TOOLS),
    _claude(r"claude-", _LOW_TO_MAX),
    _gemini(r"gemini-2\.5-flash", f"none minimal {_LOW_TO_HIGH}", _BUDGETS),
    _gemini(r"gemini-2\.5", f"minimal {_LOW_TO_HIGH}", _BUDGETS),
    _gemini(r"gemini-3(\.1)?-pro", _LOW_TO_HIGH),
    _gemini(r"gemini-3\.[56]", f"minimal {_LOW_TO_HIGH}", sampling="ignored"),
    _gemini(r"gemini-4-(hydrogen|neon)", f"{_LOW_TO_HIGH} xhigh", sampling="ignored"),
    _gemini(r"gemini-(3\.[7-9]|[4-9])", _LOW_TO_HIGH, sampling="ignored"),
    _gemini(r"gemini-3", f"minimal {_LOW_TO_HIGH}"),
    _gemini(r"gemini-", _LOW_TO_HIGH),
    _gemini(r"gemma-4", "minimal high", fields=Profile("").fields),
    Profile(""),
)


# Models that search the web for every request, at a fee that is in no token count.
SEARCH_MODEL = re.compile(r"(?i)(?<![a-z])(search|deep-research|sonar|compound|online)(?![a-z])")
MODEL_FAMILY = re.compile(r"gpt|claude|gemini|gemma|llama|qwen|deepseek|mistral|grok|glm|kimi")


def profile_of(name: str) -> Profile:
    """The profile for a model's name. An unknown model gets one that changes nothing."""
    bare = re.sub(r"^(ft:|models/|google/|(\w+\.)?(openai|anthropic)[/.])", "", name)
    return next(profile for profile in PROFILES if re.match(profile.names, bare))


def setting(*variables: str) -> str:
    """The first of these variables that is set and not blank. CI blanks secrets for forks."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables)), "")


def default_model() -> str:
    """A cheap model from a provider whose key is set, or else the local one."""
    for provider, preset in PRESETS.items():
        if preset.cheap and setting(*preset.keys):
            return f"{provider}:{preset.cheap}"
    return LOCAL_MODEL
