"""The providers that run on a server: where each lives, and what it calls things."""

import os

from msgspec import Struct

from evalship.core.request import Wire

LOCAL_MODEL = "local:HuggingFaceTB/SmolLM2-135M-Instruct"


class Preset(Struct, frozen=True):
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
    enforces_schema: bool = False  # For every model that it serves, token by token.


# Some of these ignore the newer name in silence, and would then write without a cap.
_OLD_CAP: dict[str, str | None] = {"max_completion_tokens": "max_tokens"}

PRESETS = {
    "openai": Preset(
        "https://api.openai.com/v1",
        "OPENAI_BASE_URL",
        ("OPENAI_API_KEY",),
        hosts=r"(.+\.)?api\.openai\.com",
        prices="openai",
        cheap="gpt-6-luna",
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
        headers={"anthropic-version": "2026-10-21"},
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
    ),
    "azure": Preset(
        "${AZURE_OPENAI_ENDPOINT}",
        "AZURE_OPENAI_ENDPOINT",
        ("AZURE_OPENAI_API_KEY",),
        hosts=r".+\.(openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)",
        prices="azure",
        path="/openai/v1",
        key_header="api-key",
    ),
    "bedrock": Preset(
        "https://bedrock-mantle.${AWS_REGION}.api.aws/openai/v1",
        "BEDROCK_BASE_URL",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        hosts=r"bedrock-(mantle|runtime)\.[a-z]+(-[a-z]+)+-\d+\.(api\.aws|amazonaws\.com)",
        prices="aws",
    ),
    "openrouter": Preset(
        "https://openrouter.ai/api/v1",
        "OPENROUTER_BASE_URL",
        ("OPENROUTER_API_KEY",),
        hosts=r"(.+\.)?openrouter\.ai",
        prices="openrouter",
        cheap="openai/gpt-6-luna",
        renames=_OLD_CAP,
    ),
    "groq": Preset(
        "https://api.groq.com/openai/v1",
        "GROQ_BASE_URL",
        ("GROQ_API_KEY",),
        hosts=r"api\.groq\.com",
        prices="groq",
        cheap="openai/gpt-oss-20b",
        path="/openai/v1",
    ),
    "deepseek": Preset(
        "https://api.deepseek.com",
        "DEEPSEEK_BASE_URL",
        ("DEEPSEEK_API_KEY",),
        hosts=r"api\.deepseek\.com",
        prices="deepseek",
        cheap="deepseek-flash",
        renames=_OLD_CAP,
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
    ),
    "together": Preset(
        "https://api.together.ai/v1",
        "TOGETHER_BASE_URL",
        ("TOGETHER_API_KEY",),
        hosts=r"api\.together\.(ai|xyz)",
        prices="together",
        cheap="openai/gpt-oss-20b",
        path="/v1",
        renames=_OLD_CAP,
    ),
    "ollama": Preset(
        "http://localhost:11434",
        "OLLAMA_BASE_URL",
        ("OLLAMA_API_KEY",),
        path="/v1",
        renames=_OLD_CAP,
        enforces_schema=True,
    ),
    "vllm": Preset(
        "http://localhost:8000",
        "VLLM_BASE_URL",
        ("VLLM_API_KEY",),
        path="/v1",
        enforces_schema=True,
    ),
    "llamacpp": Preset(
        "http://localhost:8080",
        "LLAMACPP_BASE_URL",
        ("LLAMA_API_KEY",),
        path="/v1",
        renames=_OLD_CAP,
        enforces_schema=True,
    ),
}


def setting(*variables: str) -> str:
    """The first of these that is set. Blank is unset, as secrets are in a fork's pull request."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables)), "")


def default_model() -> str:
    """A cheap model from a provider whose key is set, or else the local one."""
    for provider, preset in PRESETS.items():
        if preset.cheap and setting(*preset.keys):
            return f"{provider}:{preset.cheap}"
    return LOCAL_MODEL
