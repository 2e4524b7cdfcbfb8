"""The tokens that a model's span reports, and what they cost."""

import math
import re
from functools import lru_cache
from typing import Any

from evalship.core.jsontext import Json, as_text
from evalship.core.reply import Completion
from evalship.core.steps import Usage
from evalship.providers import PRESETS
from evalship.providers.prices import ModelPrices
from evalship.spans.messages import parsed

# Words in a provider's name, tried before the presets' own since Azure's has "openai" in it.
_ALIASES = {
    "azure": "azure",
    "az.ai": "azure",
    "aws": "bedrock",
    "google": "gemini",
    "vertex": "gemini",
}
# For spans that name a framework as their provider, or none.
_MAKERS = re.compile(
    r"(?P<openai>(chat)?gpt-(?!oss)|o\d|text-embedding-(3|ada))|(?P<anthropic>claude-)"
    r"|(?P<gemini>gemini-)|(?P<bedrock>((us|eu|apac|global)\.)?(anthropic|amazon|meta)\.)"
)
_GEN_AI, _COUNT = "gen_ai.usage.", "llm.token_count."
# The attributes for each field of `Usage`, in its order.
_TOKENS = (
    (
        *(f"{_GEN_AI}input_tokens", f"{_GEN_AI}prompt_tokens", f"{_COUNT}prompt"),
        *("ai.usage.inputTokens", "ai.usage.promptTokens", "ai.usage.tokens"),
    ),
    (
        *(f"{_GEN_AI}output_tokens", f"{_GEN_AI}completion_tokens", f"{_COUNT}completion"),
        *("ai.usage.outputTokens", "ai.usage.completionTokens"),
    ),
    (
        *(f"{_GEN_AI}cache_read.input_tokens", f"{_GEN_AI}cache_read_input_tokens"),
        *(f"{_GEN_AI}details.cache_read_tokens", f"{_COUNT}prompt_details.cache_read"),
        "ai.usage.cachedInputTokens",
    ),
    (
        *(f"{_GEN_AI}cache_creation.input_tokens", f"{_GEN_AI}cache_write.input_tokens"),
        *(f"{_GEN_AI}cache_creation_input_tokens", f"{_GEN_AI}cache_write_input_tokens"),
        *(f"{_COUNT}prompt_details.cache_write", "ai.usage.inputTokenDetails.cacheWriteTokens"),
    ),
    (
        *(f"{_GEN_AI}reasoning.output_tokens", f"{_GEN_AI}reasoning_tokens"),
        *(f"{_COUNT}completion_details.reasoning", "ai.usage.reasoningTokens"),
    ),
)
_STATED_COSTS = ("llm.cost.total", "gen_ai.usage.cost", "operation.cost")


@lru_cache(maxsize=256)
def model_id(provider: str, name: str) -> str:
    """A model as a suite would name it, `provider:name`. Only its name, if that is all there is."""
    provider, name = provider.lower(), name.removeprefix("models/")[:200]
    words = (_ALIASES.get(word, word) for word in (*_ALIASES, *PRESETS) if word in provider)
    maker = _MAKERS.match(name)
    known = next(words, maker and maker.lastgroup)
    return f"{known}:{name}" if known and name else name


def spend(model: str, facts: Json, answer: Any) -> tuple[Usage | None, float | None]:
    """A call's tokens, and its cost: by the published price, or else as the span states it."""
    usage = _in_attributes(facts) or _in_object(
        parsed(facts.get("langfuse.observation.usage_details"))
        or (answer.get("usage") if isinstance(answer, dict) else None)
    )
    if usage:
        served = as_text(facts.get("gen_ai.response.model"))[:200] or None
        cost = _prices(model).cost_of(Completion({}, usage=usage, served_model=served), {})
        if cost is not None:
            return usage, cost
    details = parsed(facts.get("langfuse.observation.cost_details"))
    stated = [facts.get(name) for name in _STATED_COSTS]
    stated.append(details.get("total") if isinstance(details, dict) else None)
    return usage, next(filter(is_amount, stated), None)


def is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


@lru_cache(maxsize=256)
def _prices(model: str) -> ModelPrices:
    provider, _, name = model.partition(":")
    if preset := PRESETS.get(provider):
        return ModelPrices(None, preset.prices, name, bool(preset.deployments))
    return ModelPrices(None, None, name, False)


def _in_attributes(facts: Json) -> Usage | None:
    if all(map(facts.keys().isdisjoint, _TOKENS[:2])):
        return None
    sent, written, read, stored, reasoning = (_count(facts, *names) for names in _TOKENS)
    if read + stored > sent:  # Then the emitter leaves them out of the input, as Anthropic does.
        sent += read + stored
    return Usage(sent, written, read, stored, reasoning)


def _in_object(usage: Any) -> Usage | None:
    """From a provider's `usage`, or from Langfuse's, where no count includes another."""
    if not isinstance(usage, dict):
        return None
    read = _count(usage, "cache_read_input_tokens", "input_cache_read", "input_cached_tokens")
    stored = _count(usage, "cache_creation_input_tokens", "input_cache_creation")
    reasoning = _count(usage, "output_reasoning", "output_reasoning_tokens")
    sent = _count(usage, "prompt_tokens", "input_tokens", "input") + read + stored
    written = _count(usage, "completion_tokens", "output_tokens", "output") + reasoning
    inputs = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    outputs = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
    read, reasoning = (
        read or _count(inputs, "cached_tokens"),
        reasoning or _count(outputs, "reasoning_tokens"),
    )
    return Usage(sent, written, read, stored, reasoning) if sent or written else None


def _count(fields: Any, *names: str) -> int:
    for name in names if isinstance(fields, dict) else ():
        if name in fields:
            count = fields[name]
            if type(count) is str and count.isdecimal() and len(count) < 13:
                return int(count)
            if type(count) in (int, float) and 0 <= count < 2**40:
                return int(count)
    return 0
