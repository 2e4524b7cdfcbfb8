"""What goes to a model."""

from typing import Any, Literal

from msgspec import Struct, field

from evalship.core.jsontext import Json
from evalship.core.messages import is_chat, last_user_text
from evalship.core.scope import Scope, current_scope

Wire = Literal["chat", "responses", "messages", "gemini", "embeddings"]


class Chunk(Struct, frozen=True):
    """A retrieved passage."""

    text: str
    id: str | None = None

    def __str__(self) -> str:
        return self.text


class Native(Struct):
    """A gateway caller's own body, sent as it is to a provider that speaks the same format."""

    wire: Wire
    body: Json
    headers: dict[str, str] = {}  # Only those that select features, such as anthropic-beta.
    untranslatable: str = ""  # The feature that `Request.body` could not carry, if any.


class Assignment(Struct, frozen=True, gc=False):
    """A request's place in the trial of a candidate."""

    trial: str
    side: int  # 0 for the present suite, and 1 for the candidate.
    digest: int  # A checksum of the request, the same on both sides, so that repeats count once.
    pair: str | None = None  # For a shadow's call, the id of the request that it repeats,
    in_run: bool = False  # and whether that was one step of a bigger trace.


class Request(Struct):
    body: Json  # Chat Completions JSON, without `model`, `stream` and `stream_options`.
    # What the prompt was rendered from, kept apart so that a trace can become a case.
    input: Any = None
    vars: Json = {}
    context: tuple[Chunk, ...] = ()
    native: Native | None = None
    scope: Scope = field(default_factory=current_scope)
    failed_calls: tuple[str, ...] = ()  # The ids of the tool calls whose results report an error.
    caller_params: bool = False  # A gateway's caller added tools or params to the suite's.
    assignment: Assignment | None = None
    for_candidate: "Request | None" = None  # The same in a candidate's prompt, if it is asked.

    @property
    def user_text(self) -> str:
        """What the user last said, without the prompt around it."""
        if isinstance(self.input, str):
            return self.input
        if is_chat(self.input):
            return last_user_text(self.input)
        fields = self.input if isinstance(self.input, dict) else self.vars
        if fields:
            return "\n".join(value for value in fields.values() if isinstance(value, str))
        return last_user_text(self.body.get("messages", ()))


def listed(value: object) -> list[Any]:
    """The value as a list: a list is unchanged, None gives [], and anything else gives [value]."""
    if isinstance(value, list):
        return value
    return [] if value is None else [value]
