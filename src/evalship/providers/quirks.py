"""Adapting a request to the parameters that a model accepts.

Some of this is known from presets.py, and the rest is learned from the server's errors.
"""

import re
from copy import copy

from evalship.core.errors import CallFailed
from evalship.core.jsontext import Json, as_text
from evalship.core.request import Wire
from evalship.providers.presets import Preset, Profile, profile_of
from evalship.wires import ApiError
from evalship.wires.client import unsupported_param

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# The sampling parameters, each with the value at which it has no effect.
_SAMPLING: Json = {
    "top_p": 1,
    "top_k": None,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
}
_PLAIN = frozenset({"role", "content"})
_CHAT_FIELDS = frozenset({"role", "content", "name", "tool_calls", "function_call"})
_CALL_FIELDS = frozenset({"id", "type", "function", "custom"})
_REFUSAL = re.compile(
    r"(?i)unsupported|not support|n't support|deprecated|not permitted|not allowed"
    r"|unrecognized|unknown (name|field|param)|extra_forbidden|only .{0,30}(supported|allowed)"
)
# Such an error is about one request's value. Adapting would hide it, and change later requests.
_OUT_OF_RANGE = re.compile(r"(?i)\b(range|between|at (most|least)|too (large|high)|exceeds?)\b")
_REPLACEMENTS = {
    "temperature": None,
    "max_tokens": "max_completion_tokens",
    "max_completion_tokens": "max_tokens",
    "stream_options": None,
}


class Quirks:
    """One model's adaptations. Learning one makes a copy, so threads can share an instance."""

    def __init__(
        self,
        name: str,
        wire: Wire,
        preset: Preset,
        headers: dict[str, str],
        at_openai: bool,
        wire_is_fixed: bool,
    ) -> None:
        self.changed: frozenset[str] = frozenset()  # What this call has already adapted.
        self._wire = self._wire_for_tools = wire
        self._may_switch_api = wire == "chat" and not wire_is_fixed
        self._name, self._preset = name, preset
        profile = profile_of(name)
        self._fields = frozenset(profile.fields if preset.fields is None else preset.fields)
        self._profile = profile if wire in profile.wires else Profile("")
        self._sampling = self._profile.sampling
        # Anthropic's API has had no sampling parameters since this version, for any model.
        if headers.get("anthropic-version", "") >= "2026-10-21":
            self._sampling = "never"
        self._renames = dict(preset.renames)
        if at_openai:
            self._renames["max_tokens"] = "max_completion_tokens"

    def apply(self, body: Json, streams: bool) -> Wire:
        """Change a Chat body into one that the model takes, and say which wire to send it on."""
        wire = self._wire_for_tools if "tools" in body else self._wire
        if wire == "chat":
            if streams:
                body["stream_options"] = {"include_usage": True}
            self.drop_foreign_fields(body)
            if not self._preset.takes_schema:
                _describe_schema(body)
        if "reasoning_effort" in body and self._profile.efforts:
            self._fit_effort(body)
        if self._sampling != "always":
            self._fit_sampling(body)
        for old, new in self._renames.items():
            if old in body:
                value = body.pop(old)
                if new:
                    body.setdefault(new, value)
        return wire

    def drop_foreign_fields(self, body: Json) -> None:
        """Remove the fields that another vendor put in earlier turns, which this one refuses."""
        for message in body.get("messages", ()):
            if message.get("role") == "assistant" and message.keys() != _PLAIN:
                body["messages"] = list(map(self._own_turn, body["messages"]))
                return

    def _own_turn(self, message: Json) -> Json:
        if message.get("role") != "assistant":
            return message
        turn = {
            key: value
            for key, value in message.items()
            if (key in _CHAT_FIELDS or key in self._fields) and (value or value == "")
        }
        if "content" in message:  # A refusal becomes the text if there is no field for it.
            turn.setdefault("content", None if "refusal" in turn else message.get("refusal"))
        if "tool_calls" not in turn:
            return turn
        kept = _CALL_FIELDS | self._fields
        calls = [{key: call[key] for key in call if key in kept} for call in turn["tool_calls"]]
        return self._preset.call_defaults | turn | {"tool_calls": calls}

    def _fit_effort(self, body: Json) -> None:
        """Replace an effort that the model lacks with the next higher one, or its highest."""
        effort, taken = body["reasoning_effort"], self._profile.efforts.split()
        if effort not in taken:
            levels = [level for level in taken if level != "none"]
            if effort not in _EFFORTS or not levels:
                raise CallFailed(
                    "bad_request",
                    f'reasoning_effort "{effort}" cannot be sent to {self._name}, '
                    f"which takes: {', '.join(taken)}.",
                )
            higher = (level for level in _EFFORTS[_EFFORTS.index(effort) :] if level in levels)
            effort = body["reasoning_effort"] = next(higher, levels[-1])
        if effort in self._profile.instead:
            del body["reasoning_effort"]
            for key, value in self._profile.instead[effort].items():
                body[key] = value | body.get(key, {})

    def _fit_sampling(self, body: Json) -> None:
        rule, effort = self._sampling, body.get("reasoning_effort")
        if (
            (rule == "effort none" and effort == "none")
            or (rule == "no effort" and effort in (None, "none"))
            or (rule == "one" and "top_p" not in body)
        ):
            return
        # The temperature is often just evalship's default, so it is dropped silently. The user
        # chose any other sampling parameter, so dropping one of those is an error.
        body.pop("temperature", None)
        if rule in ("ignored", "one") or self._preset.drops_sampling:
            return
        for name, neutral in _SAMPLING.items():
            if name in body and body.pop(name) != neutral:
                when = "" if rule == "never" else " while it reasons"
                raise unsupported_param(name, self._name + when)

    def adapted_to(self, refusal: ApiError, body: Json, wire: Wire) -> "Quirks | None":
        """A copy that avoids this error when the body is sent again, or None if none would."""
        if refusal.outcome != "bad_request":
            return None
        adapted = copy(self)
        # Some models take tools on Chat only if they may not reason, and some never speak Chat.
        about_effort = refusal.param == "reasoning_effort"
        about_tools = "tools" in body and (about_effort or "tools" in refusal.reason)
        pointed = re.search(r"(?i)v1/responses|responses API", refusal.reason)
        if self._may_switch_api and wire == "chat" and (pointed or (about_tools and about_effort)):
            adapted._wire_for_tools = "responses"
            adapted._wire = self._wire if about_tools else "responses"
            adapted.changed |= {"api"}
            return adapted
        if _REFUSAL.search(refusal.reason) and not _OUT_OF_RANGE.search(refusal.reason):
            for name, instead in _REPLACEMENTS.items():
                blamed = refusal.param == name if refusal.param else name in refusal.reason
                if blamed and name in body and not {name, instead} & self.changed:
                    kept = {old: new for old, new in self._renames.items() if new != name}
                    adapted._renames = kept | {name: instead}
                    adapted.changed |= {name}
                    return adapted
            # A field that a server's reasoning models take may be refused by its other models.
            if named := self._fields.intersection(re.findall(r"\w+", refusal.reason)):
                sent = {key for message in body["messages"] for key in message}
                if "messages" in refusal.reason and named & sent:
                    adapted._fields -= named
                    adapted.changed |= named
                    return adapted
        return None

    def confirmed(self) -> "Quirks":
        """Mark the adaptations as accepted by the server, ready for later calls."""
        self.changed = frozenset()
        return self


def _describe_schema(body: Json) -> None:
    """For a server without `json_schema`: ask for JSON, and put the schema in the prompt."""
    if body.get("response_format", {}).get("type") == "json_schema":
        schema = as_text(body["response_format"]["json_schema"]["schema"])
        told = {"role": "system", "content": f"Answer in JSON that fits this schema: {schema}"}
        body["messages"] = [told, *body["messages"]]
        body["response_format"] = {"type": "json_object"}
