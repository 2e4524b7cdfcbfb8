"""Reading a Chat request, and building a Chat reply, for the formats that translate them."""

from collections.abc import Callable, Iterable
from typing import Any

from evalship.core.errors import CallFailed
from evalship.core.jsontext import Json
from evalship.core.messages import content_parts, split_data_url
from evalship.wires.wire import cannot

# The cost of a reply with fees that the price list lacks. Too low a figure would pass for true.
UNLISTED = float("inf")

# Every parameter of Chat that may lack a counterpart. Any other name is the target's own.
_CHAT_ONLY = frozenset(
    {"audio", "frequency_penalty", "function_call", "functions", "logit_bias", "logprobs"}
    | {"modalities", "n", "parallel_tool_calls", "prediction", "presence_penalty", "seed", "stop"}
    | {"top_logprobs", "verbosity", "web_search_options"}
)


def own_parameters(rest: Json, target: str, has: Iterable[str] = ()) -> Json:
    """What is left of a request when all that can be translated has been taken from it."""
    if lost := sorted(rest.keys() & _CHAT_ONLY.difference(has)):
        raise CallFailed(
            "bad_request",
            f'"{lost[0]}" cannot be sent to {target}. '
            f"Remove it, or put `{lost[0]}: null` in this model's params.",
        )
    return rest


def only_text(message: Json, target: str) -> str:
    for part in content_parts(message):
        if part["type"] != "text":
            raise cannot(f'"{part["type"]}" content in a {message["role"]} message', target)
    return "\n".join(part["text"] for part in content_parts(message))


def inline_file(part: Json, target: str) -> tuple[str, str]:
    if "file_data" not in part["file"]:
        raise cannot("a file that was uploaded to OpenAI (file_id)", target)
    data = part["file"]["file_data"]
    return split_data_url(data) or ("application/pdf", data)


def with_order(thoughts: list[Json], order: list[str | int | Json]) -> list[Json]:
    """A turn's reasoning, with a note on the first block if it was mixed in among the rest.

    A Chat message keeps reasoning, text and calls apart, but providers want them back in order.
    Each step of `order` is "thought", "call", the length of a text, or any other block, whole.
    """
    rest = order[len(thoughts) :]
    if rest and isinstance(rest[0], int):
        del rest[0]
    if not thoughts or all(step == "call" for step in rest):
        return thoughts
    return [thoughts[0] | {"order": order}, *thoughts[1:]]


def in_order(
    thoughts: list[Json], text: str, calls: list[Json], as_block: Callable[[str], Json]
) -> list[Json]:
    """A turn's blocks as the model wrote them: the reverse of `with_order`."""
    order = thoughts[0].get("order", ()) if thoughts else ()
    order = order or [*["thought"] * len(thoughts), len(text)]
    unmarked = ({k: v for k, v in thought.items() if k != "order"} for thought in thoughts)
    queues = {"thought": unmarked, "call": iter(calls)}
    # If the caller has edited the text, the lengths mean nothing, and it goes in one piece.
    edited = sum(step for step in order if isinstance(step, int)) != len(text)
    blocks: list[Json] = []
    start = 0
    for step in (*order, 0):
        if isinstance(step, int):
            end = len(text) if edited else start + step
            if end > start:
                blocks.append(as_block(text[start:end]))
                start = end
        elif block := next(queues[step], None) if isinstance(step, str) else step:
            blocks.append(block)
    return [*blocks, *queues["call"]]


def stated_cost(cost: Any, is_byok: Any, details: Any) -> float | None:
    """The cost in a reply's usage, as OpenRouter and Perplexity state it."""
    if isinstance(cost, dict):
        cost = cost.get("total_cost")
    if not isinstance(cost, (int, float)) or cost < 0:
        return UNLISTED if is_byok else None
    # With the user's own key, `cost` is only OpenRouter's fee, and the vendor bills the rest.
    upstream = details.get("upstream_inference_cost") if isinstance(details, dict) else None
    if is_byok or (is_byok is None and upstream and not cost):
        return cost + upstream if isinstance(upstream, (int, float)) and upstream > 0 else UNLISTED
    return float(cost)


def cost_of(usage: Json | None, has_fees: object) -> float | None:
    """The cost that a reply states, or UNLISTED if it has fees, or None to price its tokens."""
    usage = usage or {}
    stated = stated_cost(usage.get("cost"), usage.get("is_byok"), usage.get("cost_details"))
    return UNLISTED if stated is None and has_fees else stated


def count(usage: Json | None, name: str) -> int:
    """A number of tokens. Servers leave it out, or send null, for none."""
    tokens = int((usage or {}).get(name) or 0)
    if not 0 <= tokens <= 2**40:
        raise ValueError(f"{name} is no count")
    return tokens


def label(value: object) -> str | None:
    """An id or a name that a reply states. One that is not text is no reason to fail the reply."""
    return value if value and isinstance(value, str) else None


def string(value: object) -> str:
    """Checks what a server sent as text, before it travels on as such."""
    if not isinstance(value, str):
        raise TypeError("not text")
    return value
