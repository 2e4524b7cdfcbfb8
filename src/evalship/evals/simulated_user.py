"""A model that plays the user of a conversation."""

import re
from collections.abc import Sequence

from evalship.cases import Case
from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, as_text
from evalship.core.outcomes import UNANSWERED
from evalship.core.reply import Reply
from evalship.core.request import Request
from evalship.core.steps import Step
from evalship.evals.conversation import Conversation
from evalship.pipeline import assemble
from evalship.suite import SimulatedUser, Suite

INSTRUCTIONS = """\
You play a person who is chatting with an assistant, in order to test it. Your goal:

{goal}

Write only your next message to the assistant, in the first person, as briefly as people do. Never \
play the assistant. Give facts from your goal when they are asked for, and make up no others.

When your goal has been met, or the assistant has made it clear that it will not be, reply with \
only: [done]"""

# Models heed most what they read last, so the way to stop is given again after each answer.
_REMINDER = """

(If your goal has now been met, or cannot be, reply with only: [done]. If not, write your next \
message.)"""
_GREETING = "Hello! How can I help you?"
_DONE = re.compile(r"\[\s*done\s*\]", re.IGNORECASE)


class UserModel:
    def __init__(self, suite: Suite, settings: SimulatedUser) -> None:
        self.max_turns = settings.max_turns
        self.pipeline = assemble(suite.for_evals().plan_for(settings.user))
        self.model = self.pipeline.models[settings.user]

    def validate(self, case: Case) -> None:
        # A case's variables are not a goal: they may hold the right answer.
        if not as_text(case.input).strip():
            raise UsageError('the simulated user needs a goal. Write it in "input".')

    async def talk(self, case: Case, conversation: Conversation) -> tuple[list[Reply], Step | None]:
        """Take turns until the user is done. Returns its replies, and its failure if it failed."""
        replies: list[Reply] = []
        while len(replies) < self.max_turns and not conversation.is_broken:
            reply = await self.pipeline.send(Request(self.request_body(case, conversation.turns)))
            replies.append(reply)
            text, *done = _DONE.split(reply.text, maxsplit=1)
            if reply.outcome == "ok" and done and conversation.turns:
                break
            if reply.outcome != "ok" or not text.strip():
                # However it failed, that says nothing about the target.
                outcome = reply.outcome if reply.outcome in UNANSWERED else "provider_error"
                reason = f"the simulated user, turn {len(replies)}: "
                reason += reply.reason or "it said nothing to the assistant"
                return replies, Step.begin(outcome=outcome, reason=reason)
            await conversation.say(text.strip())
        return replies, None

    def request_body(self, case: Case, turns: Sequence[Step]) -> Json:
        """The user sees its goal and the answers, and no tool call. The roles are swapped."""
        messages = [
            {"role": "system", "content": INSTRUCTIONS.format(goal=as_text(case.input))},
            {"role": "user", "content": _GREETING},
        ]
        for turn in turns:
            messages.append({"role": "assistant", "content": turn.input})
            messages.append({"role": "user", "content": turn.output.strip() or "(no reply)"})
        if turns:
            messages[-1]["content"] += _REMINDER
        return {"temperature": 0, "messages": messages}
