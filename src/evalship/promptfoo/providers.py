"""Converts a config's providers into models and targets."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from msgspec import Struct

from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, as_text, map_strings, parse_json
from evalship.core.messages import TOKEN_CAPS
from evalship.core.settings import ModelSettings
from evalship.promptfoo.config import Config, ConfigPart
from evalship.promptfoo.templates import (
    GIVEN_INPUT,
    compile_template,
    is_template,
    rename_variable,
    to_jinja,
)
from evalship.providers import PRESETS, connect
from evalship.suite import validate

_VENDOR_NAMES = {"azureopenai": "azure", "google": "gemini", "togetherai": "together"}
# What may follow each vendor in the id of a chat model. Any other id is left out, since it may
# be an agent, an SDK or a model of another kind.
_CHAT_IDS = {
    "openai": r"(?P<api>(chat|responses):)?(?P<model>(?(api).+|([^:]+|ft:.+)))",
    "azure": r"(?P<api>chat:|responses:)(?P<model>[^:]+)",
    "anthropic": r"(?P<api>messages:)?(?P<model>(?(api)[^:]+|claude-[^:]*\d[^:]*))",
    "gemini": r"(?P<api>chat:)?(?P<model>gem(ini|ma)-[^:]+)",
    "bedrock": r"(?P<api>(converse|completion|messages|mantle|responses):)?"
    r"(?P<model>[\w-]+\.[\w.-]+(:\d\w*)*)",
    "ollama": r"(?P<api>chat:|completion:)?(?P<model>[^:]+(:[^:]+)?)",
    "openrouter": r"(?P<api>)(?P<model>[^:]+/.+|[^:]+)",
    "groq": r"(?P<api>responses:)?(?P<model>[^:]+)",
    "mistral": r"(?P<api>chat:)?(?P<model>[^:]+|ft:.+)",
    "deepseek": r"(?P<api>chat:)?(?P<model>[^:]+)",
    "together": r"(?P<api>chat:)?(?P<model>[^:]+)",
}
# Names that are not those of chat models. This applies only if the id has no word such as "chat:".
_NOT_CHAT = re.compile(
    r"(chat|responses|completion|assistant|speech|video|codex(?!-mini).*)$"
    r"|(agents?|chatkit|dall-e|sora|davinci|babbage|gpt-3.5-turbo-instruct)\b"
    r"|.*\b(sdk|embed(dings?)?|image|moderation|realtime|live|tts|whisper|transcri\w+)\b"
)
_HOST_PATHS = {"openai": "/v1", "mistral": "/v1", "azure": "/openai/v1", "gemini": "/v1beta"}
_SAMPLING = ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
_LENGTH = ("stop", *TOKEN_CAPS, "reasoning_effort", "verbosity")
_PARAMS = {
    **{name: name for name in (*_SAMPLING, *_LENGTH, "response_format", "tools", "tool_choice")},
    **dict.fromkeys(["max_output_tokens", "maxOutputTokens", "num_predict"], "max_tokens"),
    "maxTokens": "max_tokens",
    "stopSequences": "stop",
    "topP": "top_p",
    "topK": "top_k",
}
_ACCESS = ("apiBaseUrl", "apiHost", "apiKeyEnvar", "apiKey", "headers", "passthrough")
_ENV = re.compile(r"\{\{\s*env\.(\w+)\s*\}\}")
_SECRET = re.compile(r"(?i)auth|key|token|secret|cookie|password")
_JSON_PATH = re.compile(r"json((?:\.\w+|\[\d+\])*);?")


class ConfigProvider(Struct):
    """A model or a target. With neither it is promptfoo's `echo`, whose output is the prompt."""

    label: str
    model: Any = None  # The value of a suite's `model`.
    params: Json = {}
    target: Json | None = None

    @property
    def tools(self) -> set[str]:
        return {as_text(it["function"].get("name")) for it in self.params.get("tools") or ()}


def read_providers(config: Config) -> list[ConfigProvider]:
    providers = []
    for listed in [*config.root["providers"].listed(), *config.root["targets"].listed()]:
        name = listed["id"].value or listed.value
        with config.or_leave_out(listed, f"provider {name}" if type(name) is str else "a provider"):
            providers += [read_provider(part) for part in listed.loaded().listed()]
    return providers


def read_provider(part: ConfigPart) -> ConfigProvider:
    name = part["id"].value or part.value
    if name is part.value and isinstance(name, dict) and len(name) == 1:
        [(name, part)] = part.entries().items()  # {"openai:gpt": {config: ...}}
    if not isinstance(name, str):
        raise UsageError("it has no id.")
    if isinstance(part.value, dict):
        if part["transform"].value:
            raise UsageError("its transform is code, and the checks need what that returns.")
        part.config.leave_out_others(part, ("id", "label", "config"), "the provider key")
    label, settings = as_text(part["label"].value), part["config"].loaded()
    if name == "echo":
        return ConfigProvider(label or name)
    if re.match(r"https?(:|$)", name):
        return ConfigProvider(label or "http", target={"http": _http(name, settings)})
    return _model(part, name, label, settings)


def _model(part: ConfigPart, name: str, label: str, settings: ConfigPart) -> ConfigProvider:
    vendor, _, rest = name.partition(":")
    vendor = _VENDOR_NAMES.get(vendor, vendor)
    if "{{" in name:
        raise UsageError("its model is a template. Write the model's name.")
    parts = re.fullmatch(_CHAT_IDS[vendor], rest) if vendor in _CHAT_IDS else None
    if not parts or (not parts["api"] and _NOT_CHAT.match(parts["model"])):
        raise UsageError("it has no counterpart. Call it through a Python or command `target`.")
    model, what = parts["model"], f"provider {name}"
    found: Json = {"id": f"{vendor}:{model}", **_access(vendor, settings)}
    if parts["api"] == "responses:":
        found["api"] = "responses"
    connect(validate(found, ModelSettings, lambda *_: ""))
    if vendor == "openai" and not parts["api"] and not re.search(r"\d", model):
        part.config.note_change(part, what, f'"{model}" is taken to be the name of a chat model.')
    if vendor == "bedrock":
        why = (
            "it signs in with AWS_BEARER_TOKEN_BEDROCK, and uses neither Converse nor InvokeModel. "
            "Check that Bedrock's other APIs serve the model under this id."
        )
        part.config.note_change(part, what, why)
    params = read_params(settings, ["region"] if vendor == "bedrock" else [])
    if vendor in ("gemini", "ollama") and "temperature" not in params:
        part.config.note_change(
            part, what, "its temperature is 0. promptfoo left it to the server."
        )
    return ConfigProvider(label or model, found if len(found) > 1 else found["id"], params)


def read_params(settings: ConfigPart, handled: Collection[str] = ()) -> Json:
    config, params = settings.config, {}
    config.leave_out_others(settings, [*_PARAMS, *_ACCESS, *handled], "the setting")
    known = {_PARAMS[key]: part for key, part in settings.entries().items() if key in _PARAMS}
    given = known | settings["passthrough"].entries()
    for key, part in given.items():
        with config.or_leave_out(part, f"the setting {key}"):
            if is_template(value := _with_files(part)):
                raise UsageError("it is a template. Write its value.")
            params[key] = _response_format(part, value) if key == "response_format" else value
    if tools := params.get("tools"):
        listed = ConfigPart(config, tools, "").listed()
        if type(tools) is list and all(type(it["function"].value) is dict for it in listed):
            why = (
                "promptfoo's assertions read a tool call as JSON text, and checks do not. A reply "
                "that only calls a tool fails, unless its case has a `tool_calls` check."
            )
            config.note_change(given["tools"], "tools", why)
        else:
            config.leave_out(given["tools"], "tools", "write them in OpenAI's chat format.")
            del params["tools"]
    if "tools" not in params:
        params.pop("tool_choice", None)
    return params


def _response_format(part: ConfigPart, value: Any) -> Any:
    """Convert it to the Chat API's shape. The Responses API has the schema one level up."""
    kind = value.get("type") if isinstance(value, dict) else None
    if kind in ("text", "json_object"):
        return value
    if kind != "json_schema":
        raise UsageError("its type is not text, json_object or json_schema.")
    why = "checks of text read the JSON as it was written. promptfoo took out its spacing."
    part.config.note_change(part, "response_format", why)
    flat = {key: item for key, item in value.items() if key != "type"}
    return {"type": kind, "json_schema": value.get("json_schema") or {"name": "response", **flat}}


def _with_files(part: ConfigPart) -> Any:
    config = part.config
    return map_strings(
        part.loaded().value, lambda text: ConfigPart(config, text, "").loaded().value
    )


def _access(vendor: str, settings: ConfigPart) -> Json:
    """A model's `base_url`, `api_key_env` and `headers`. No secret is copied."""
    url, host = settings["apiBaseUrl"].value, settings["apiHost"].value
    key, variable = settings["apiKey"], settings["apiKeyEnvar"].value
    if named := _ENV.fullmatch(as_text(key.value)):
        variable = named[1]
    elif key.value:
        settings.config.leave_out(key, "apiKey", "keys are read from the environment.")
    if vendor == "bedrock" and not url and (region := settings["region"].value):
        url = PRESETS[vendor].url.replace("${AWS_REGION}", as_text(region))
    if host and vendor not in _HOST_PATHS:
        settings.config.leave_out(settings["apiHost"], "apiHost", "set the model's `base_url`.")
    elif host and not (url and vendor == "azure"):
        host = re.sub("^https?://", "", as_text(host)).rstrip("/")
        url = f"https://{host}{_HOST_PATHS[vendor]}"
    gets_key = rf"https?://({PRESETS[vendor].hosts or '.*'}|localhost|127\.0\.0\.1)([:/]|$)"
    if url and not variable and not re.match(gets_key, as_text(url)):
        why = "a key goes to another host than the vendor's only if `api_key_env` names it."
        settings.config.note_change(settings, "the provider's address", why)
    found = {
        "base_url": _from_environment(url),
        "api_key_env": variable,
        "headers": _headers(settings["headers"]),
    }
    return {key: value for key, value in found.items() if value}


def _from_environment(value: Any) -> str:
    """Rewrite {{ env.NAME }} as ${NAME}."""
    text = _ENV.sub(r"${\1}", as_text(value))
    if "{{" in text:
        raise UsageError("its address or a header is a template.")
    return text


def _headers(listing: ConfigPart) -> dict[str, str]:
    headers = {}
    for name, part in listing.entries().items():
        headers[name] = _from_environment(part.value)
        if _SECRET.search(name) and "${" not in headers[name]:
            variable = re.sub(r"\W", "_", f"APP_{name}").upper()
            headers[name] = f"${{{variable}}}"
            part.config.note_change(
                part, f"header {name}", f"secrets are not copied: set {variable}."
            )
    return headers


def _http(name: str, settings: ConfigPart) -> Json:
    handled = ("url", "method", "headers", "body", "transformResponse", "responseParser")
    settings.config.leave_out_others(settings, handled, "the setting")
    url, body = settings["url"].value or name, settings["body"].loaded().value
    if isinstance(body, str):
        with suppress(ValueError):
            body = parse_json(body)
    reader = as_text(settings["transformResponse"].value or settings["responseParser"].value)
    path = _JSON_PATH.fullmatch(reader.strip() or "json")
    if as_text(settings["method"].value or "POST").upper() != "POST" or type(body) is not dict:
        raise UsageError("an HTTP target POSTs a mapping as JSON, and this one does not.")
    if not path or "://" not in _from_environment(url).replace("${", "://"):
        raise UsageError("it has no URL, or its transformResponse is code.")

    def text(source: str) -> str:
        jinja = rename_variable(to_jinja(source), "input", GIVEN_INPUT)
        return compile_template(rename_variable(jinja, "prompt", "input")).source

    found = {
        "url": _from_environment(url),
        "headers": _headers(settings["headers"]),
        "body": map_strings(body, text),
        "output": path[1].removeprefix("."),
    }
    return {key: value for key, value in found.items() if value}
