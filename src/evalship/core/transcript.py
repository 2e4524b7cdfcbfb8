"""The transcript of one run: what every target returns, and what checks and judges read."""

from functools import cached_property
from typing import Any, Self

from msgspec import Struct

from evalship.core.dialogue import lines
from evalship.core.jsontext import Json, as_text
from evalship.core.linking import link, tool_steps
from evalship.core.messages import tool_call
from evalship.core.outcomes import Outcome
from evalship.core.reasoning import split_reasoning
from evalship.core.reply import Reply, cost_of, total_cost
from evalship.core.request import Chunk, Request
from evalship.core.steps import Step


class Transcript(Struct, dict=True):
    text: str = ""  # The answer, without reasoning.
    # The turns that followed the input. The last is the answer as it was written, and there are
    # none if nothing came back.
    messages: list[Json] = []
    steps: list[Step] = []  # As they were seen, so a call may be there twice. See `linked`.
    outcome: Outcome = "ok"  # How the run ended, before any check.
    reason: str = ""
    latency: float = 0.0
    input: Any = None
    vars: Json = {}
    context: tuple[Chunk, ...] = ()
    expect: Any = None  # Set by an eval once the target has answered. Production has none.
    state: Any = None  # What the app says of the world after the run.
    unseen_replies: int = 0  # The app asked a model for these, and they have no step.
    turns: "list[Transcript]" = []  # The runs that it is made of, if it is a conversation.

    @classmethod
    def of_answer(cls, written: str, tool_calls: list[Json] | None = None, **fields: Any) -> Self:
        """The transcript of a run that ended with this text and these calls."""
        message: Json = {"role": "assistant", "content": written}
        if tool_calls is not None:  # An empty list says that no tool was called.
            message["tool_calls"] = tool_calls
        return cls(split_reasoning(written)[1], [message], **fields)

    @classmethod
    def of_reply(cls, request: Request, reply: Reply) -> Self:
        """The transcript of a lone request."""
        messages = [reply.completion.message] if reply.completion else []
        return cls(
            reply.text,
            messages,
            [reply],
            input=request.input,
            vars=request.vars,
            context=request.context,
        )

    @property
    def written(self) -> str:
        """The answer with any reasoning before it."""
        return self.messages[-1].get("content") or "" if self.messages else ""

    @cached_property
    def linked(self) -> list[Step]:
        """The steps as they are stored and shown. Read it only once `steps` is complete."""
        # Each turn is linked by itself first, which puts the untimed steps of its history in it.
        return link([step for turn in self.turns for step in turn.linked] or self.steps)

    @cached_property
    def said(self) -> list[tuple[str, str | None]]:
        """Each text that the assistant said in this run, with the id of its step."""
        if self.turns:
            return [text for turn in self.turns for text in turn.said]
        found: list[tuple[str, str | None]] = [
            (line.text, line.step.id)
            for line in lines(self.linked)
            if line.role == "assistant" and not line.earlier
        ]
        answer = self.text.strip()
        if answer and not any(text.strip() == answer for text, _ in found):
            found.append((answer, None))
        return found

    @cached_property
    def calls(self) -> list[Step]:
        """Each tool call of the run. One with no result has the outcome `cancelled`."""
        return tool_steps(self.linked)

    @property
    def tool_calls(self) -> list[Json]:
        """Those that the answer names, or else all of the run's, in OpenAI's shape."""
        named = self.messages[-1].get("tool_calls") if self.messages else None
        if named or len(self.steps) < 2:
            return named or []
        return [tool_call(one.call_id, one.name, as_text(one.input or {})) for one in self.calls]

    @property
    def replies(self) -> list[Reply]:
        return [step for step in self.steps if isinstance(step, Reply)]

    @property
    def cost_usd(self) -> float | None:
        """None if any part is unknown, or if no call to a model was seen."""
        for step in self.steps:
            if step.kind == "model" or step.cost_usd:
                return total_cost(map(cost_of, self.linked))
        return None

    def variables(self) -> Json:
        """What a template or a user's function can ask for by name."""
        from_input = self.input if isinstance(self.input, dict) else {}
        return {
            "input": self.input,
            **self.vars,
            **from_input,
            "expect": self.expect,
            "context": self.context,
            "tool_calls": self.tool_calls,
        }
