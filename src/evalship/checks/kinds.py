"""Every check and option. The reference and the suite's JSON Schema are generated from this."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from evalship.checks import answers, calls, evidence, forbidden, grounding, numbers, phrases, run
from evalship.checks.evidence import Evidence
from evalship.checks.values import Test, as_texts
from evalship.core.jsontext import Json
from evalship.core.outcomes import Outcome
from evalship.core.patterns import compile_pattern

# "usage" is the latency and the cost. "embedder" is the local embedding model.
Need = Literal["text", "context", "tool_calls", "steps", "state", "usage", "embedder"]


class Kind(Struct, frozen=True):
    """All that the rest of the code knows about a kind of check. Nothing branches on its name."""

    description: str  # Ends the sentence "It passes when".
    outcome: Outcome  # Of a reply that fails it.
    # Makes the test from the argument and the options. None if the argument is a user's function.
    make: Callable[..., Test] | None
    argument: Literal["none", "needed", "expect"]  # "expect": it defaults to the case's `expect`.
    example: str = ""
    options: tuple[str, ...] = ()  # Besides the common ones.
    needs: tuple[Need, ...] = ("text",)
    evidence: Evidence | None = None  # What must have been seen of the run.
    allows_blank: bool = False  # The test decides about a blank reply, which otherwise fails.
    verbatim: bool = False  # `extract` gives it the reply's own characters, not normalised ones.

    # What the argument is.
    is_list: bool = False  # A text file gives one item a line.
    is_path: bool = False  # Plain text is the path of a file that holds the argument.
    is_number: bool = False  # An `expect` such as 1,250 is refused where it is ambiguous.
    is_labels: bool = False  # Reports group by them, and production returns their spelling.
    is_forbidden: bool = False  # Phrases that a stream can be checked for as it arrives.
    is_searched_for: bool = False  # If it names a tag such as <think>, reasoning is searched too.

    # These replace `make` when the argument is the case's `expect`, or the field of it at `at`.
    make_for_expect: Callable[..., Test] | None = None
    make_for_field: Callable[..., Test] | None = None
    make_for_template: Callable[..., Test] | None = None  # And this, when it is a template.

    @property
    def is_function(self) -> bool:
        return self.make is None


class Option(Struct, frozen=True):
    description: str
    type: Any
    parse: Callable[[Any], Any] = lambda value: value  # Gives what the kind's `make` takes.
    evidence: Evidence | None = None  # Replaces that of the kind.


_Text = Annotated[str, Meta(min_length=1)]
_Margin = Annotated[float, Meta(ge=0)] | Annotated[str, Meta(pattern=r"^\d+(\.\d+)? ?%?$")]

OPTIONS = {
    "name": Option("What reports call this check.", _Text),
    "at": Option("A JMESPath into a JSON reply, and into `expect` if that is a mapping.", _Text),
    "extract": Option("A regex: the group of its last match is checked.", _Text),
    "unless": Option("A regex: a reply that matches it passes.", _Text),
    "over": Option(
        "`conversation` reads all that the assistant said, and not only its last turn.",
        Literal["conversation"],
        evidence=evidence.speech,
    ),
    "enforce": Option("`false` grades and traces a guard without letting it block.", bool),
    "exact": Option("`true` ignores no difference.", bool),
    "substring": Option("`true` also finds the text inside a word or a number.", bool),
    "within": Option("How far off the number may be, as in `0.01` or `2%`.", _Margin),
    "threshold": Option(
        f"The least cosine similarity, above 0 and up to 1. By default {answers.SIMILAR_ENOUGH}.",
        Annotated[float, Meta(gt=0, le=1)],
    ),
    "order": Option("`any` takes the calls in any order.", Literal["any"], evidence=evidence.calls),
    "tools": Option(
        "The tools whose calls count, as in `[refund, cancel]`. By default all.",
        _Text | Annotated[list[_Text], Meta(min_length=1)],
        lambda names: [name.strip() for name in as_texts(names, names=True)],
    ),
    "similar_names": Option(
        "`true` says that a tool's name is right, though another tool's is nearly the same.", bool
    ),
    "failed": Option("A regex: a call whose result matches it has failed.", _Text, compile_pattern),
    "top": Option(
        "Only the first so many chunks count.", Annotated[int, Meta(ge=1)], evidence=evidence.chunks
    ),
}
COMMON_OPTIONS = ("name", "at", "extract", "unless", "over", "enforce")
_TEXT_OPTIONS = ("extract", "over")

# fmt: off
KINDS = {
    "json": Kind(
        "the reply is valid JSON, bare or in one code fence",
        "invalid_output", lambda _: answers.is_json, "none", verbatim=True),
    "fields": Kind(
        "the reply is a JSON object with these fields",
        "invalid_output", answers.fields, "needed", "[name, address.city]", is_list=True,
        verbatim=True),
    "schema": Kind(
        "the reply is JSON that fits this JSON Schema",
        "invalid_output", answers.schema, "needed", "invoice.schema.json", verbatim=True,
        is_path=True),
    "one_of": Kind(
        "the reply is one of these labels",
        "invalid_output", answers.one_of, "needed", "[positive, negative]", ("exact",),
        is_list=True, is_labels=True),
    "forbid": Kind(
        "none of these phrases appears, in any letter case",
        "invalid_output", forbidden.forbid, "needed", "[as an AI, guaranteed]", is_list=True,
        is_forbidden=True),
    "regex": Kind(
        "the regular expression matches anywhere",
        "invalid_output", answers.regex, "needed", r"'ORD-\d+'", verbatim=True, allows_blank=True,
        is_searched_for=True),
    "max_words": Kind(
        "the reply has at most so many words",
        "invalid_output", numbers.max_words, "needed", "80"),
    "max_chars": Kind(
        "the reply has at most so many characters",
        "invalid_output", numbers.max_chars, "needed", "280", verbatim=True),
    "citations": Kind(
        "the reply cites a chunk, as `[2]` or by id, and each cited chunk exists",
        "ungrounded", lambda _: grounding.citations, "none", needs=("text", "context")),
    "quotes": Kind(
        "each quoted passage appears in the context",
        "ungrounded", lambda _: grounding.quotes, "none", needs=("text", "context")),
    "never_calls": Kind(
        "none of these tools was called",
        "invalid_output", calls.never_calls, "needed", "[delete_account]", ("similar_names",),
        needs=("tool_calls", "steps"), evidence=evidence.calls, is_list=True),
    "equals": Kind(
        "the reply is the answer, but for outer space, letter case and a final full stop",
        "wrong_answer", answers.equals, "expect", "Lisbon", ("exact",),
        make_for_field=answers.equals_field),
    "contains": Kind(
        "the answer's words appear in the reply, in any letter case",
        "wrong_answer", phrases.contains, "expect", "30 days", ("exact", "substring"),
        is_list=True, is_searched_for=True,
        make_for_expect=partial(phrases.contains, is_answer=True),
        make_for_template=partial(phrases.contains, may_be_empty=True)),
    "number": Kind(
        "the last amount in the reply has the answer's value",
        "wrong_answer", numbers.number, "expect", "1200", ("within",), is_number=True),
    "similar": Kind(
        "the reply means much the same as the answer, by a local embedding model",
        "wrong_answer", answers.similar, "expect", "It ships today.", ("threshold",),
        needs=("text", "embedder")),
    "tool_calls": Kind(
        "these tools were called in this order, with at least these arguments",
        "wrong_answer", calls.tool_calls, "expect", "[find_order, refund]", ("exact", "order"),
        needs=("tool_calls",), evidence=evidence.calls_if_traced, is_list=True),
    "actions": Kind(
        "the calls that succeeded are just these, in any order, with at least these arguments",
        "wrong_answer", calls.actions, "expect", "[refund]", ("tools", "failed", "similar_names"),
        needs=("tool_calls", "steps"), evidence=evidence.calls, is_list=True),
    "state": Kind(
        "the target's `Output.state` has these fields and values",
        "wrong_answer", run.state, "expect", "{refunded: [A-2]}", needs=("state",),
        evidence=evidence.state),
    "retrieved": Kind(
        "the chunks with these ids are in the context",
        "wrong_answer", grounding.retrieved, "expect", "[faq-12]", ("top",), needs=("context",),
        is_list=True),
    "max_steps": Kind(
        "the run had at most so many model and tool steps",
        "over_budget", run.max_steps, "needed", "12", needs=("steps",), evidence=evidence.steps),
    "max_latency": Kind(
        "the reply took at most so many seconds",
        "over_budget", numbers.max_latency, "needed", "2.5", needs=("usage",)),
    "max_cost": Kind(
        "the reply is known to have cost at most so many USD",
        "over_budget", numbers.max_cost, "needed", "0.002", needs=("usage",)),
    "python": Kind(
        "the function returns `True` or `(True, reason)`",
        "invalid_output", None, "needed", '"checks.py:is_polite"', verbatim=True,
        allows_blank=True),
}
# fmt: on


def options_of(kind: Kind) -> tuple[str, ...]:
    return (
        *(name for name in COMMON_OPTIONS if "text" in kind.needs or name not in _TEXT_OPTIONS),
        *kind.options,
    )


def check_schema() -> Json:
    """The JSON Schema of one item of `checks`."""
    options = {
        name: {**msgspec.json.schema(option.type), "description": option.description}
        for name, option in OPTIONS.items()
    }
    kinds = {name: {"description": f"Passes when {k.description}."} for name, k in KINDS.items()}
    mapping = {
        "type": "object",
        "properties": kinds | options,
        "additionalProperties": False,
        "oneOf": [{"required": [name]} for name in KINDS],
    }
    return {"anyOf": [{"enum": [n for n, k in KINDS.items() if k.argument != "needed"]}, mapping]}
