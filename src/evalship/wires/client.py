"""Calling a provider: what each API's `client` module offers, and the code that they share."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib import import_module
from typing import Any, Protocol

from msgspec import Struct

from evalship.core.errors import CallFailed
from evalship.core.jsontext import Json
from evalship.core.messages import content_parts, indexed_calls, split_data_url
from evalship.core.outcomes import Outcome
from evalship.core.reply import Completion, Delta
from evalship.core.request import Wire
from evalship.wires.errors import broken_reply
from evalship.wires.sse import Event

# What code raises when it reads JSON that does not have the expected shape.
SHAPE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)

# Stands for the cost of a reply that has fees which the price list lacks, such as a web search.
# It is reported as unknown, since the price of the tokens alone would be too low.
UNKNOWN_COST = float("inf")

# Chat's parameters that another API may lack. Any other name is taken to be that API's own.
_CHAT_ONLY = frozenset(
    {"audio", "frequency_penalty", "function_call", "functions", "logit_bias", "logprobs"}
    | {"modalities", "n", "parallel_tool_calls", "prediction", "presence_penalty", "seed", "stop"}
    | {"top_logprobs", "verbosity", "web_search_options"}
)


class StreamReader(Protocol):
    """Turns the events of one stream into deltas, and gathers the whole reply."""

    finished: bool  # The model said why it stopped, so the reply is whole.
    closed: bool  # No more events will come.

    def feed(self, event: Event) -> Delta: ...

    def result(self) -> Completion: ...


class WireClient(Struct, frozen=True):
    """How to call one API. Its module, which is named after the wire, has one as `CLIENT`."""

    path: Callable[[str, bool], str]  # From the model's name, and whether to stream.
    translate: Callable[[Json, str, bool], Json]  # From a Chat body, and the same two.
    parse: Callable[[bytes], Completion]
    stream_reader: Callable[[], StreamReader]


@cache
def client_for(wire: Wire) -> WireClient:
    """Import an API's client when it is first used."""
    client: WireClient = import_module(f"evalship.wires.{wire}").CLIENT
    return client


def unsupported(feature: str, target: str) -> CallFailed:
    """The error for a feature that an API lacks. Dropping it silently would change the request."""
    return CallFailed("bad_request", f"{feature} cannot be sent to {target}.")


def unsupported_param(name: str, target: str) -> CallFailed:
    """`unsupported`, for a parameter, which the suite can leave out for one model."""
    remedy = f"Remove it, or put `{name}: null` in this model's params."
    return CallFailed("bad_request", f'"{name}" cannot be sent to {target}. {remedy}')


def passthrough_params(rest: Json, target: str, has: Iterable[str] = ()) -> Json:
    """The parameters left after translating, to send as they are. Refuses those only Chat has."""
    if lost := sorted(rest.keys() & _CHAT_ONLY.difference(has)):
        raise unsupported_param(lost[0], target)
    return rest


def only_text(message: Json, target: str) -> str:
    """The text of a message, where the API takes no other content."""
    for part in content_parts(message):
        if part["type"] != "text":
            raise unsupported(f'"{part["type"]}" content in a {message["role"]} message', target)
    return "\n".join(part["text"] for part in content_parts(message))


def inline_file(part: Json, target: str) -> tuple[str, str]:
    """The media type and base64 data of a `file` part."""
    if "file_data" not in part["file"]:
        raise unsupported("a file that was uploaded to OpenAI (file_id)", target)
    data = part["file"]["file_data"]
    return split_data_url(data) or ("application/pdf", data)


def finish_outcome(reason: str | None, known: Mapping[str, Outcome]) -> Outcome:
    """The outcome of a finish reason. An unknown one fails, since the reply may be cut off."""
    if reason is None or reason not in known:
        said = f'the finish reason "{reason}"' if reason else "no finish reason"
        raise broken_reply(f"the reply has {said}, so it may not be whole.")
    return known[reason]


def as_delta(completion: Completion) -> Delta:
    """A whole reply as the only event of a stream."""
    calls = indexed_calls(completion.message.get("tool_calls") or ())
    return Delta(completion.content, calls or None, answer=completion.text)


def stated_cost(cost: Any, is_byok: Any, details: Any, has_fees: object) -> float | None:
    """The cost in a reply's usage, as OpenRouter and Perplexity state it.

    Without one, it is UNKNOWN_COST if the reply has fees, and otherwise None.
    """
    if isinstance(cost, dict):
        cost = cost.get("total_cost")
    if not isinstance(cost, (int, float)) or cost < 0:
        return UNKNOWN_COST if is_byok or has_fees else None
    # With the user's own key, `cost` is only OpenRouter's fee, and the vendor bills the rest.
    upstream = details.get("upstream_inference_cost") if isinstance(details, dict) else None
    if is_byok or (is_byok is None and upstream and not cost):
        return (
            cost + upstream if isinstance(upstream, (int, float)) and upstream > 0 else UNKNOWN_COST
        )
    return float(cost)


def cost_in(usage: Json | None, has_fees: object) -> float | None:
    """`stated_cost`, from a reply's usage as JSON."""
    usage = usage or {}
    return stated_cost(usage.get("cost"), usage.get("is_byok"), usage.get("cost_details"), has_fees)


def token_count(usage: Json | None, name: str) -> int:
    """A number of tokens. Servers leave it out, or send null, for none."""
    tokens = int((usage or {}).get(name) or 0)
    if not 0 <= tokens <= 2**40:
        raise ValueError(f"{name} is no count")
    return tokens


def optional_text(value: object) -> str | None:
    """An id or a name from a reply, or None if it is not text. The reply is usable without it."""
    return value if value and isinstance(value, str) else None


def require_text(value: object) -> str:
    """The value, which must be a string. Raises TypeError here, so that later code need not."""
    if not isinstance(value, str):
        raise TypeError("not text")
    return value


def with_order(thoughts: list[Json], order: list[str | int | Json]) -> list[Json]:
    """A turn's reasoning blocks. If they were interleaved, the first one records the `order`.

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
