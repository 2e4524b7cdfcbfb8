"""A config's providers, as models and targets."""

import re
from contextlib import suppress
from typing import Any

from msgspec import Struct

from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text, parse_json
from evalship.core.request import Json
from evalship.core.settings import ModelSettings
from evalship.providers import connect
from evalship.suite.promptfoo.config import Config, Part
from evalship.suite.promptfoo.templates import GIVEN_INPUT, each_text, renamed, template, to_jinja
from evalship.suite.validate import validate

_SAME = ("openai", "anthropic", "azure", "ollama", "openrouter", "groq", "mistral", "deepseek")
_VENDORS = {"azureopenai": "azure", "google": "gemini", "togetherai": "together"}
_VENDORS |= {name: name for name in _SAME}
_NOT_CHAT = re.compile(r"(embeddings?|image|video|assistant|moderation|realtime|live|agents?):")
_SAMPLING = ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
_LENGTH = ("stop", "max_tokens", "max_completion_tokens", "reasoning_effort", "verbosity")
_PARAMS = {
    **{name: name for name in (*_SAMPLING, *_LENGTH, "response_format", "tools", "tool_choice")},
    **dict.fromkeys(["max_output_tokens", "maxOutputTokens", "num_predict"], "max_tokens"),
    "topP": "top_p",
    "topK": "top_k",
}
_ACCESS = ("apiBaseUrl", "apiHost", "apiKeyEnvar", "apiKey", "headers", "passthrough")
_ENV = re.compile(r"\{\{\s*env\.(\w+)\s*\}\}")
_SECRET = re.compile(r"(?i)auth|key|token|secret|cookie|password")
_JSON_PATH = re.compile(r"json((?:\.\w+|\[\d+\])*);?")


class Provider(Struct):
    label: str
    model: Any = None  # As a suite writes it.
    params: Json = {}
    target: Json | None = None  # Neither a model nor a target: the prompt itself is the output.


def read_providers(config: Config) -> list[Provider]:
    providers = []
    for listed in [*config.root["providers"].listed(), *config.root["targets"].listed()]:
        name = listed["id"].value or listed.value
        with config.or_leave_out(listed, f"provider {name}" if type(name) is str else "a provider"):
            providers += [read_provider(part) for part in listed.loaded().listed()]
    return providers


def read_provider(part: Part) -> Provider:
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
        return Provider(label or name)
    if re.match(r"https?(:|$)", name):
        return Provider(label or "http", target={"http": _http(name, settings)})
    vendor, _, model = name.partition(":")
    if vendor not in _VENDORS or not model or _NOT_CHAT.match(model):
        raise UsageError("it has no counterpart. Call it through a Python or command `target`.")
    if "{{" in model:
        raise UsageError("its model is a template. Write the model's name.")
    found: Json = {"api": "responses"} if name.startswith("openai:responses:") else {}
    model = re.sub("^(chat|messages|responses|completion):", "", model)
    found = {"id": f"{_VENDORS[vendor]}:{model}", **found, **_access(settings)}
    connect(validate(found, ModelSettings, lambda *_: ""))
    return Provider(label or model, found if len(found) > 1 else found["id"], read_params(settings))


def read_params(settings: Part) -> Json:
    config, params = settings.config, {}
    config.leave_out_others(settings, [*_PARAMS, *_ACCESS], "the setting")
    for key, part in settings.entries().items():
        with config.or_leave_out(part, f"the setting {key}"):
            if key in _PARAMS:
                params[_PARAMS[key]] = _with_files(part)
    for tool in Part(config, params.get("tools"), "").listed():
        if not tool["function"].value:
            config.leave_out(settings["tools"], "tools", "write them in OpenAI's chat format.")
            return {key: value for key, value in params.items() if not key.startswith("tool")}
    return params | {key: part.value for key, part in settings["passthrough"].entries().items()}


def _with_files(part: Part) -> Any:
    config = part.config
    return each_text(part.loaded().value, lambda text: Part(config, text, "").loaded().value)


def _access(settings: Part) -> Json:
    url, host = settings["apiBaseUrl"].value, settings["apiHost"].value
    key, variable = settings["apiKey"], settings["apiKeyEnvar"].value
    if named := _ENV.fullmatch(as_text(key.value)):
        variable = named[1]
    elif key.value:
        settings.config.leave_out(key, "apiKey", "keys are read from the environment.")
    if host and not url:
        url = f"https://{host}/v1"
    found = {
        "base_url": _from_environment(url),
        "api_key_env": variable,
        "headers": _headers(settings["headers"]),
    }
    return {key: value for key, value in found.items() if value}


def _from_environment(value: Any) -> str:
    text = _ENV.sub(r"${\1}", as_text(value))
    if "{{" in text:
        raise UsageError("its address or a header is a template.")
    return text


def _headers(listing: Part) -> dict[str, str]:
    headers = {}
    for name, part in listing.entries().items():
        headers[name] = _from_environment(part.value)
        if _SECRET.search(name) and "${" not in headers[name]:
            variable = re.sub(r"\W", "_", f"APP_{name}").upper()
            headers[name] = f"${{{variable}}}"
            part.config.change(part, f"header {name}", f"secrets are not copied: set {variable}.")
    return headers


def _http(name: str, settings: Part) -> Json:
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
        jinja = renamed(to_jinja(source), "input", GIVEN_INPUT)
        return template(renamed(jinja, "prompt", "input")).source

    found = {
        "url": _from_environment(url),
        "headers": _headers(settings["headers"]),
        "body": each_text(body, text),
        "output": path[1].removeprefix("."),
    }
    return {key: value for key, value in found.items() if value}
