"""Splitting off the reasoning that open models write into the text of a reply."""

import re
from collections.abc import Iterable
from itertools import islice

from msgspec.json import decode

_NAMES = ("think", "thinking", "thought", "reasoning", "seed:think", "mm:think")
# Each opening tag and its closing tag, in lower case.
_TAGS = {f"<{name}>": f"</{name}>" for name in _NAMES} | {
    "[think]": "[/think]",  # Mistral.
    "◁think▷": "◁/think▷",  # Kimi.
    "<|start_thinking|>": "<|end_thinking|>",  # Cohere.
    "<|channel>thought": "<channel|>",  # Gemma.
    "<|channel|>analysis<|message|>": "<|end|>",  # gpt-oss.
    "<|channel|>commentary<|message|>": "<|end|>",
}
# gpt-oss and Cohere's models also put tokens before and after the answer.
_BEFORE_ANSWER = (
    "<|start|>assistant",
    "<|channel|>final<|message|>",
    "<|channel|>final <|constrain|>json<|message|>",
    "<|start_response|>",
    "<|start_text|>",
)
_AFTER_ANSWER = ("<|return|>", "<|end|>", "<|end_response|>", "<|end_text|>")
_OPENERS = (*_TAGS, *_BEFORE_ANSWER)
_LONGEST_TAG = max(map(len, _OPENERS))
_MAX_MENTIONS = 20  # Closing tags to examine. Each costs a pass over the text.


def _any_of(tags: Iterable[str]) -> str:
    return f"(?ai:{'|'.join(map(re.escape, tags))})"


_OPENING = re.compile(rf"\s*({_any_of(_OPENERS)})")
_CLOSING = re.compile(_any_of(_TAGS.values()))
_ENDING = re.compile(_any_of(_AFTER_ANSWER))
# A tag in the middle of a sentence: "ends with </think>." or "the </think> tag".
_MID_SENTENCE = re.compile(r"(?:^|[\w,:] |\()\Z")
_SENTENCE_GOES_ON = re.compile(r"[.,;:!?)]|\s*\Z| (?:tag|token|[a-z]+ \S)")


def names_a_tag(text: str) -> bool:
    """Whether a text mentions a reasoning tag, such as `<think>`."""
    return bool(re.search(_any_of([*_TAGS, *_TAGS.values()]), text))


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning that a reply opens with, and its answer.

    `<think>Maybe Bern</think>Zurich` gives `("Maybe Bern", "Zurich")`. A tag that is never closed
    leaves no answer. A text without reasoning is returned unchanged, as the answer.
    """
    if "<" not in text and "[" not in text and "◁" not in text and text[:8] != "analysis":
        return "", text
    return _split_opened(text) if _OPENING.match(text) else _split_unopened(text)


def split_commentary(response: bytes) -> tuple[str, str]:
    """The text of a Responses API body's `commentary` messages, and that of its other messages."""
    commentary, answer = list[str](), list[str]()
    for item in decode(response)["output"]:
        if item["type"] == "message":
            texts = (part["text"] for part in item["content"] if part["type"] == "output_text")
            (commentary if item.get("phase") == "commentary" else answer).extend(texts)
    return "\n".join(commentary), "".join(answer)


class ReasoningSplitter:
    """Splits a stream that opens with a tag. Any other stream goes through as the answer."""

    def __init__(self) -> None:
        self.tagged = False  # The stream opened with a tag.
        self._answering = False
        self._wrapped = False  # The answer has tokens around it.
        self._held = ""  # What may be the start of a tag.
        self._closing: re.Pattern[str] | None = None  # Set while inside the reasoning.

    def feed(self, piece: str) -> tuple[str, str]:
        """The reasoning and the answer that this piece of the stream adds."""
        text, self._held = self._held + piece, ""
        reasoning, at = [], 0
        while not self._answering:
            if self._closing and (closed := self._closing.search(text, at)):
                reasoning.append(text[at : closed.start()])
                self._closing, at = None, closed.end()
            elif self._closing:
                safe = max(at, len(text) - _LONGEST_TAG)
                self._held = text[safe:]
                return "".join(reasoning) + text[at:safe], ""
            elif opened := _OPENING.match(text, at):
                self.tagged, at = True, opened.end()
                if closing := _TAGS.get(opened[1].lower()):
                    self._closing = re.compile(_any_of([closing]))
                else:
                    self._wrapped = True
            else:
                text, at = text[at:].lstrip() if self.tagged else text, 0
                if len(text) <= _LONGEST_TAG and _begins_one_of(_OPENERS, text.lstrip()):
                    self._held = text
                    return "".join(reasoning), ""
                self._answering = True
        if self._wrapped:
            text = _ENDING.sub("", text)
            if (last := text.rfind("<")) >= 0 and _begins_one_of(_AFTER_ANSWER, text[last:]):
                text, self._held = text[:last], text[last:]
        return "".join(reasoning), text

    def finish(self) -> tuple[str, str]:
        """The reasoning and the answer that were still held when the stream ended."""
        held, self._held = self._held, ""
        return (held, "") if self._closing else ("", held)


def _begins_one_of(tags: Iterable[str], text: str) -> bool:
    start = text.lower()
    return any(tag.startswith(start) for tag in tags)


def _split_opened(text: str) -> tuple[str, str]:
    splitter = ReasoningSplitter()
    reasoning, answer = splitter.feed(text)
    last_reasoning, last_answer = splitter.finish()
    return (reasoning + last_reasoning).strip(), answer + last_answer


def _split_unopened(text: str) -> tuple[str, str]:
    """Split at a lone closing tag. Many chat templates write the opening one into the prompt."""
    # This is what is left of gpt-oss's channels on a server that drops special tokens.
    if text.startswith("analysis") and "assistantfinal" in text:
        reasoning, _, answer = text.removeprefix("analysis").partition("assistantfinal")
        return reasoning.strip(), answer.lstrip()
    for closed in islice(_CLOSING.finditer(text), _MAX_MENTIONS):
        before, after = text[: closed.start()], text[closed.end() :]
        opening = next(tag for tag, closing in _TAGS.items() if closing == closed[0].lower())
        # Other models end an ordinary turn with gpt-oss's closing tag.
        is_ordinary = closed[0] == "<|end|>" and not _OPENING.match(after)
        if not (is_ordinary or opening in before.lower() or _is_mention(before, after)):
            more, answer = _split_opened(after.lstrip())
            return before.strip() + more, answer
    return "", text


def _is_mention(before: str, after: str) -> bool:
    """Whether the tag between these texts is in code, in quotation marks or in a sentence."""
    if before.count("```") % 2 and after.count("```") % 2:
        return True
    left, right = before.rpartition("\n")[2], after.partition("\n")[0]
    sides = [re.sub(r"\\.|(?<=\w)'(?=\w)", "", side) for side in (left, right)]
    if any(all(side.count(mark) % 2 for side in sides) for mark in "\"'`"):
        return True
    if left.endswith(("“", "‘", "«", "**")) and right.startswith(("”", "’", "»", "** ", "**.")):
        return True
    return bool(_MID_SENTENCE.search(before[-2:]) and _SENTENCE_GOES_ON.match(after))
