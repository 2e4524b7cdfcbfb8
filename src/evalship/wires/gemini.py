"""Google's Gemini API."""

import mimetypes
from base64 import b64encode
from urllib.parse import quote, urlsplit

from msgspec.json import decode

from evalship.core.jsontext import Json, as_text
from evalship.core.messages import (
    assistant_message,
    content_parts,
    parse_arguments,
    pop_stops,
    pop_token_cap,
    split_data_url,
    tool_call,
    without_defaults,
    without_nulls,
)
from evalship.core.outcomes import Outcome
from evalship.core.reply import Completion, Delta, Usage
from evalship.wires.client import (
    UNKNOWN_COST,
    WireClient,
    finish_outcome,
    inline_file,
    only_text,
    optional_text,
    passthrough_params,
    require_text,
    token_count,
    unsupported,
)
from evalship.wires.errors import error_from_json
from evalship.wires.sse import Event

_TARGET = "Gemini's API"
_FINISHES: dict[str, Outcome] = {
    "STOP": "ok",
    "MAX_TOKENS": "truncated",
    "CONTINUATION": "truncated",
    "SAFETY": "filtered",
    "RECITATION": "filtered",
    "LANGUAGE": "filtered",
    "BLOCKLIST": "filtered",
    "PROHIBITED_CONTENT": "filtered",
    "SPII": "filtered",
    "ESCALATION": "filtered",
    "MODEL_ARMOR": "filtered",
    "IMAGE_SAFETY": "filtered",
    "IMAGE_PROHIBITED_CONTENT": "filtered",
    "IMAGE_RECITATION": "filtered",
    "MALFORMED_FUNCTION_CALL": "invalid_output",
    "MALFORMED_RESPONSE": "invalid_output",
    "UNEXPECTED_TOOL_CALL": "invalid_output",
    "TOO_MANY_TOOL_CALLS": "invalid_output",
}
_CONFIG = {
    "temperature": "temperature",
    "top_p": "topP",
    "top_k": "topK",
    "seed": "seed",
    "n": "candidateCount",
    "presence_penalty": "presencePenalty",
    "frequency_penalty": "frequencyPenalty",
}
_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
# Gemini refuses an earlier tool call that has no signature, as in a golden case. This stands in.
_UNSIGNED = b64encode(b"skip_thought_signature_validator").decode()


def _path(model: str, streams: bool) -> str:
    name = quote(model.removeprefix("models/"), safe="")
    return f"/models/{name}:{'streamGenerateContent?alt=sse' if streams else 'generateContent'}"


def _translate(body: Json, model: str, streams: bool) -> Json:
    rest = without_defaults(body)
    rest.pop("safety_identifier", rest.pop("user", None))  # Gemini has neither, and needs neither.
    system, contents = _turns(rest.pop("messages"))
    sent = without_nulls(
        contents=contents,
        systemInstruction={"parts": system} if system else None,
        tools=_tools(rest.pop("tools", ())) or None,
        toolConfig=_tool_config(rest.pop("tool_choice")) if "tool_choice" in rest else None,
        generationConfig=_config(rest),
    )
    return sent | passthrough_params(rest, _TARGET)


def _turns(messages: list[Json]) -> tuple[list[Json], list[Json]]:
    system: list[Json] = []
    turns: list[Json] = []
    names: dict[str, str] = {}  # A result is matched to its call by name.
    for message in messages:
        role = message["role"]
        parts: list[Json]
        if role == "tool":
            id, output = message["tool_call_id"], only_text(message, _TARGET)
            result = {"id": id, "name": names[id], "response": {"output": output}}
            role, parts = "user", [{"functionResponse": result}]
        else:
            parts = [_part(part) for part in content_parts(message)]
        if role in ("system", "developer"):
            system += parts
            continue
        if role == "assistant":
            role = "model"
            for place, call in enumerate(message.get("tool_calls") or ()):
                names[call["id"]] = call["function"]["name"]
                parts.append(_function_call(call, first=place == 0))
        elif role != "user":
            raise unsupported(f'the role "{role}"', _TARGET)
        if turns and turns[-1]["role"] == role:  # The results of parallel calls share a turn.
            turns[-1]["parts"] += parts
        else:
            turns.append({"role": role, "parts": parts or [{"text": ""}]})
    return system, turns


def _part(part: Json) -> Json:
    if part["type"] == "text":
        return without_nulls(text=part["text"])
    if part["type"] == "image_url":
        url = part["image_url"]["url"]
        if not (data := split_data_url(url)):
            media_type = mimetypes.guess_type(urlsplit(url).path)[0]
            return {"fileData": without_nulls(fileUri=url, mimeType=media_type)}
    elif part["type"] == "file":
        data = inline_file(part, _TARGET)
    elif part["type"] == "input_audio":
        data = f"audio/{part['input_audio']['format']}", part["input_audio"]["data"]
    else:
        raise unsupported(f'"{part["type"]}" content', _TARGET)
    return {"inlineData": {"mimeType": data[0], "data": data[1]}}


def _function_call(call: Json, first: bool) -> Json:
    signature = call.get("extra_content", {}).get("google", {}).get("thought_signature")
    return without_nulls(
        functionCall={"id": call["id"], "name": call["function"]["name"]}
        | {"args": parse_arguments(call)},
        thoughtSignature=signature or (_UNSIGNED if first else None),
    )


def _tools(tools: list[Json]) -> list[Json]:
    declared = [
        without_nulls(
            name=function["name"],
            description=function.get("description"),
            parametersJsonSchema=function.get("parameters"),
        )
        for tool in tools
        if (function := tool.get("function"))
    ]
    own = [tool for tool in tools if "function" not in tool]  # Such as googleSearch.
    return ([{"functionDeclarations": declared}] if declared else []) + own


def _tool_config(choice: str | Json) -> Json:
    if isinstance(choice, str):
        return {"functionCallingConfig": {"mode": _MODES[choice]}}
    if "function" not in choice:
        raise unsupported(f'tool_choice "{choice["type"]}"', _TARGET)
    allowed = [choice["function"]["name"]]
    return {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": allowed}}


def _config(rest: Json) -> Json:
    config = {theirs: rest.pop(ours) for ours, theirs in _CONFIG.items() if ours in rest}
    config |= without_nulls(maxOutputTokens=pop_token_cap(rest), stopSequences=pop_stops(rest))
    wanted = rest.pop("response_format", {"type": "text"})
    if wanted["type"] != "text":
        config["responseMimeType"] = "application/json"
        if wanted["type"] != "json_object":
            config["responseJsonSchema"] = wanted["json_schema"]["schema"]
    if effort := rest.pop("reasoning_effort", None):
        off = effort == "none"
        config["thinkingConfig"] = (
            {"thinkingBudget": 0} if off else {"thinkingLevel": effort.upper()}
        )
    return config | dict(rest.pop("generationConfig", {}))


def _parse(raw: bytes) -> Completion:
    stream = _GeminiReader()  # A plain reply is the same as a stream's only event.
    stream.feed(Event(raw, raw))
    if not stream.finished:
        raise ValueError("no finish reason")
    completion = stream.result()
    completion.raw = raw
    return completion


class _GeminiReader:
    def __init__(self) -> None:
        self.finished = self.closed = False
        self._text: list[str] = []
        self._calls: list[Json] = []
        self._outcome: Outcome = "ok"
        self._reason = ""
        self._usage: Json | None = None
        self._id: str | None = None
        self._model: str | None = None
        self._has_fees = False

    def feed(self, event: Event) -> Delta:
        delta = Delta(wire="gemini", raw=event.raw)
        if not event.data:
            return delta
        body = decode(event.data)
        if body.get("error"):
            raise error_from_json(body)
        self._usage = body.get("usageMetadata") or self._usage
        self._id = optional_text(body.get("responseId")) or self._id
        self._model = optional_text(body.get("modelVersion")) or self._model
        if blocked := (body.get("promptFeedback") or {}).get("blockReason"):
            self._outcome, self._reason, self.finished = "filtered", require_text(blocked), True
        for candidate in body.get("candidates") or ():
            if candidate.get("index"):
                continue
            self._has_fees = self._has_fees or bool(candidate.get("groundingMetadata"))
            for part in (candidate.get("content") or {}).get("parts") or ():
                self._add(part, delta)
            if (reason := candidate.get("finishReason")) and self._outcome == "ok":
                self._outcome = finish_outcome(reason, _FINISHES)
                self._reason, self.finished = reason, True
        self._text.append(delta.text)
        return delta

    def _add(self, part: Json, delta: Delta) -> None:
        if asked := part.get("functionCall"):
            call = tool_call(asked.get("id"), asked["name"], asked.get("args"))
            if signature := part.get("thoughtSignature"):  # Where Google's Chat API puts it.
                call["extra_content"] = {"google": {"thought_signature": signature}}
            delta.tool_calls = [*(delta.tool_calls or ()), {"index": len(self._calls), **call}]
            self._calls.append(call)
        elif part.get("thought"):
            delta.reasoning += part.get("text", "")
        elif "inlineData" in part:
            self._has_fees = True
        else:
            delta.text += part.get("text", "")

    def result(self) -> Completion:
        usage, thoughts = self._usage, token_count(self._usage, "thoughtsTokenCount")
        has_audio = '"AUDIO"' in as_text(usage)  # Audio tokens have their own price.
        # An image costs the same as text to read, but many times more to write.
        written = (usage or {}).get("candidatesTokensDetails") or ()
        has_images = any(detail.get("modality") in ("IMAGE", "VIDEO") for detail in written)
        return Completion(
            assistant_message(self._text, self._calls),
            self._outcome,
            self._reason,
            Usage(
                token_count(usage, "promptTokenCount")
                + token_count(usage, "toolUsePromptTokenCount"),
                token_count(usage, "candidatesTokenCount") + thoughts,
                token_count(usage, "cachedContentTokenCount"),
                reasoning_tokens=thoughts,
            )
            if token_count(usage, "promptTokenCount")
            else None,
            cost_usd=UNKNOWN_COST if self._has_fees or has_audio or has_images else None,
            provider_request_id=self._id,
            wire="gemini",
            served_model=self._model,
            tier=_tier(usage or {}),
        )


def _tier(usage: Json) -> str | None:
    """Gemini's API says "flex" where Vertex says "ON_DEMAND_FLEX"."""
    tier = optional_text(usage.get("trafficType")) or optional_text(usage.get("serviceTier"))
    return tier and tier.lower().removeprefix("on_demand_")


CLIENT = WireClient(_path, _translate, _parse, _GeminiReader)
