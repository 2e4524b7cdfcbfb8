"""Parameters that a model refuses or names differently: those known, and those it tells us of."""

import re
from copy import copy

from evalship.core.request import Json, Wire
from evalship.providers.failures import Refused
from evalship.providers.presets import Preset

# These reason by default, and then take no temperature.
_REASONS = re.compile(r"(ft:|(\w+\.)?openai[/.])?(gpt-(5\.[6-9]|[6-9])|o[1-9](-|$))")
_IGNORES_TEMPERATURE = re.compile(r"(models/)?gemini-(3\.[5-9]|[4-9])")
_REFUSAL = re.compile(
    r"(?i)unsupported|not support|n't support|deprecated|not permitted|not allowed"
    r"|unrecognized|unknown (name|field|param)|extra_forbidden|only .{0,30}(supported|allowed)"
)
# These are about one request's value. Adapting would hide that, and change all later requests.
_OUT_OF_RANGE = re.compile(r"(?i)\b(range|between|at (most|least)|too (large|high)|exceeds?)\b")
_INSTEAD = {
    "temperature": None,
    "max_tokens": "max_completion_tokens",
    "max_completion_tokens": "max_tokens",
    "stream_options": None,
}


class Quirks:
    """Never changed once in use, so calls on other threads can share it."""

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
        self._may_move = wire == "chat" and not wire_is_fixed
        self._reasons = bool(_REASONS.match(name))
        self._renames = dict(preset.renames)
        if at_openai:
            self._renames["max_tokens"] = "max_completion_tokens"
        # Anthropic's API has had no temperature since this version, for any model.
        if headers.get("anthropic-version", "") >= "2026-10-21" or (
            wire == "gemini" and _IGNORES_TEMPERATURE.match(name)
        ):
            self._renames["temperature"] = None

    def apply(self, body: Json, streams: bool) -> Wire:
        """Change a Chat body into one that the model takes, and say which wire to send it on."""
        wire = self._wire_for_tools if "tools" in body else self._wire
        if streams and wire == "chat":
            body["stream_options"] = {"include_usage": True}
        if self._reasons and body.get("reasoning_effort") != "none":
            body.pop("temperature", None)
        for old, new in self._renames.items():
            if old in body:
                value = body.pop(old)
                if new:
                    body.setdefault(new, value)
        return wire

    def after(self, refusal: Refused, body: Json, wire: Wire) -> "Quirks | None":
        """The quirks to send this body again with, if the refusal is one that we can meet."""
        if refusal.outcome != "bad_request":
            return None
        adapted = copy(self)
        # Some models take tools on Chat only if they may not reason, and some never speak Chat.
        about_effort = refusal.param == "reasoning_effort"
        about_tools = "tools" in body and (about_effort or "tools" in refusal.reason)
        pointed = re.search(r"(?i)v1/responses|responses API", refusal.reason)
        if self._may_move and wire == "chat" and (pointed or (about_tools and about_effort)):
            adapted._wire_for_tools = "responses"
            adapted._wire = self._wire if about_tools else "responses"
            adapted.changed |= {"api"}
            return adapted
        if _REFUSAL.search(refusal.reason) and not _OUT_OF_RANGE.search(refusal.reason):
            for name, instead in _INSTEAD.items():
                blamed = refusal.param == name if refusal.param else name in refusal.reason
                if blamed and name in body and not {name, instead} & self.changed:
                    kept = {old: new for old, new in self._renames.items() if new != name}
                    adapted._renames = kept | {name: instead}
                    adapted.changed |= {name}
                    return adapted
        return None

    def settled(self) -> "Quirks":
        self.changed = frozenset()
        return self
