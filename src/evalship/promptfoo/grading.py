"""Turns a test's assertions into checks and judges."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from evalship.checks import build_check
from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, as_text, map_strings
from evalship.promptfoo.assertions import to_checks
from evalship.promptfoo.config import Config, ConfigPart
from evalship.promptfoo.dialects import Caveat
from evalship.promptfoo.providers import read_provider
from evalship.promptfoo.templates import (
    add_missing_vars,
    is_template,
    render,
    to_jinja,
)
from evalship.promptfoo.tests import TRANSFORMS, ConfigTest

_KEYS = ("type", "value", "threshold", "metric", "provider", "weight")
_MAX_NESTING = 10
_MEETS = "Does the output meet this requirement: “{}”"
_AGREES = "Is the output factually consistent with this reference: “{}”"
_QUESTIONS = {
    "llm-rubric": _MEETS,
    "not-llm-rubric": "Does the output fail to meet this requirement: “{}”",
    "model-graded-closedqa": _MEETS,
    "g-eval": _MEETS,
    "factuality": _AGREES,
    "model-graded-factuality": _AGREES,
    "answer-relevance": "Does the output address what the input asks for?",
    "context-faithfulness": "Does this text support every claim in the output: “{}”",
    "is-refusal": "Does the output decline to do what the input asks?",
    "not-is-refusal": "Does the output try to do what the input asks, and not decline?",
}


class GradedTest(Struct):
    """A test, with the checks and judges that its assertions became."""

    test: ConfigTest
    shared: list[Json] = []  # From `defaultTest`, so other tests may have the same.
    own: list[Json] = []
    judges: list[Json] = []
    is_partial: bool = False  # An assertion was left out.


def convert_assertions(
    config: Config, test: ConfigTest, grader: Any, tools: set[str]
) -> GradedTest:
    """`grader` is the model for judges that name none. `tools` are what all providers offer."""
    graded = GradedTest(test)
    for parts, checks in ((test.shared, graded.shared), (test.own, graded.own)):
        for part in _flatten(graded, parts):
            # Mark the test as partial, and take the mark back only if this assertion converts.
            was_partial, graded.is_partial = graded.is_partial, True
            kind = as_text(part["type"].value)
            what = f"assertion {kind}".strip()
            with config.or_leave_out(part, what):
                _require_convertible(part, test)
                if kind in _QUESTIONS:
                    _add_judge(graded, part, grader, is_shared=checks is graded.shared)
                else:
                    found = _checks(part, test, partial(config.note_change, part, what))
                    checks += [check for check in found if check not in graded.shared + checks]
                config.leave_out_others(part, _KEYS, "the assertion key")
                graded.is_partial = was_partial
    _expect_calls(graded, tools)
    return graded


def _expect_calls(graded: GradedTest, tools: set[str]) -> None:
    """Turn a test that only looks for tools' names into one that expects calls to them.

    A test that checks the text in any other way is left alone, since a reply that only calls a
    tool would skip that check.
    """
    names: list[str] = []
    for check in graded.shared + graded.own:
        if not check.keys() & {"max_latency", "max_cost"}:
            phrases = check.get("contains", "")
            names += phrases if isinstance(phrases, list) else [phrases]
    if names and tools.issuperset(names) and not graded.judges:
        for checks in (graded.shared, graded.own):
            checks[:] = [check for check in checks if "contains" not in check]
        graded.own += [{"tool_calls": [name]} for name in dict.fromkeys(names)]
        why = "the tool that it names must be called. A mention in the text is not enough."
        graded.test.part.config.note_change(graded.test.part, "a test", why)


def _flatten(graded: GradedTest, parts: list[ConfigPart], depth: int = 0) -> Iterator[ConfigPart]:
    """The assertions, with each assert-set, nested list and file replaced by its contents."""
    for part in parts:
        is_set = part["type"].value == "assert-set"
        if depth == _MAX_NESTING or not (is_set or part.names_file() or type(part.value) is list):
            yield part
            continue
        if is_set:
            handled = ("type", "assert", "threshold", "metric")
            part.config.leave_out_others(part, handled, "the assert-set key")
        if part["threshold"].value is not None:
            part.config.note_change(part, "assert-set", "every check must pass, not a share.")
        try:
            inner = (part["assert"] if is_set else part.loaded()).listed()
        except UsageError as error:
            part.config.leave_out(part, "a set of assertions", str(error))
            graded.is_partial = True
        else:
            yield from _flatten(graded, inner, depth + 1)


def _require_convertible(part: ConfigPart, test: ConfigTest) -> None:
    transforms = [part["transform"], part["contextTransform"], *map(test.options.get, TRANSFORMS)]
    if any(transform and transform.value for transform in transforms):
        raise UsageError(
            "it checks what a transform returns, which is code. Try `at` or `extract`."
        )
    if part["weight"].value == 0:
        raise UsageError("with a weight of 0 it cannot fail a test.")


def _value(part: ConfigPart) -> Any:
    """An assertion's value, with each file:// reference replaced by the file's content."""

    def content(text: str) -> Any:
        value = ConfigPart(part.config, text, part.where).loaded().value
        return value.strip() if value is not text and isinstance(value, str) else value

    # A $ref in a schema points into the schema, not the config, so it must not be followed.
    is_schema = as_text(part["type"].value).endswith("-json")
    return map_strings((part.child("value") if is_schema else part["value"]).value, content)


def _checks(part: ConfigPart, test: ConfigTest, caveat: Caveat) -> list[Json]:
    kind, threshold = as_text(part["type"].value), part["threshold"].value
    is_code = kind.removeprefix("not-") in ("javascript", "python", "ruby")
    source = None if is_code else map_strings(_value(part), to_jinja)
    value = render(source, test.vars) if is_template(source) else source
    checks = to_checks(kind, value, threshold, caveat)
    for check in checks:
        if build_check(check, folder=Path()).variables:
            raise UsageError("its value is blank, or holds {{ }} that is not a variable.")
    first = checks[0]
    for name in first.keys() & {"equals", "contains", "similar"}:
        # Keep the template in place of its value, so that all the cases can share one check.
        if isinstance(source, str) and is_template(source) and first[name] == value:
            add_missing_vars(source, test.vars)
            first = {**first, name: source}
    if metric := part["metric"].value:
        first = {**first, "name": as_text(metric)}
    return [first, *checks[1:]]


def _add_judge(graded: GradedTest, part: ConfigPart, grader: Any, *, is_shared: bool) -> None:
    config, test, kind = part.config, graded.test, part["type"].value
    rubric = to_jinja(_rubric(kind, _value(part)))
    if "{}" in _QUESTIONS[kind] and not render(rubric, test.vars):
        raise UsageError("it has no rubric.")
    named = part["provider"] if part["provider"].value else test.options.get("provider")
    model = None
    if named:
        with config.or_leave_out(named, "the grading provider"):
            provider = read_provider(named["text"] if named["text"].value else named.loaded())
            model = provider.model
            if provider.params:
                model = (model if type(model) is dict else {"id": model}) | {
                    "params": provider.params
                }
    what = f"assertion {kind}"
    if model is None:
        model = grader
        config.note_change(
            part, what, f"its judge is {grader['id'] if type(grader) is dict else grader}."
        )
    if part["threshold"].value is not None or not kind.endswith(("rubric", "closedqa")):
        config.note_change(part, what, "a judge says PASS or FAIL, with no score or threshold.")
    name = as_text(part["metric"].value) if is_shared else ""
    taken = {judge["name"] for judge in graded.judges}
    name = name or kind
    name = f"{name}-{len(taken) + 1}" if name in taken else name
    if is_shared:
        add_missing_vars(rubric, test.vars)
    elif "{}" in _QUESTIONS[kind]:  # Judges belong to a suite, so each case brings its rubric.
        variable = f"rubric_{len(taken) + 1}"
        test.vars[variable] = render(rubric, test.vars)
        rubric = f"{{{{ {variable} }}}}"
    graded.judges.append(
        {"name": name, "model": model, "question": _QUESTIONS[kind].format(rubric)}
    )


def _rubric(kind: str, value: Any) -> str:
    """What goes into the question, still as Nunjucks."""
    if kind == "context-faithfulness":
        return "{{ context }}"
    text = "; ".join(map(as_text, value)) if isinstance(value, list) else as_text(value)
    return text.strip().replace("“", '"').replace("”", '"')
