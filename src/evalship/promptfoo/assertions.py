"""Converts promptfoo's assertions into checks that pass the same outputs.

Some of our checks are more lenient than the assertion of the same name: `contains` ignores letter
case, for one. Those are made exact, or written as a regex instead.
"""

import re
from pathlib import Path
from typing import Any

from evalship.core.documents import Document
from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, as_text
from evalship.promptfoo.dialects import Caveat, to_pattern, to_schema
from evalship.promptfoo.templates import is_template
from evalship.promptfoo.tests import split_values

_NO_FENCE = {"regex": r"\A(?!\s*```)", "name": "no code fence"}
_CONTAINS = re.compile(r"(i?)contains(-all|-any)?")


def to_checks(kind: str, value: Any, threshold: Any, caveat: Caveat) -> list[Json]:
    """The checks for one assertion, such as `to_checks("starts-with", "Dear", None, caveat)`.

    It calls `caveat` for each way in which they still differ from the assertion, and raises
    UsageError if no check can stand in for it.
    """
    base = kind.removeprefix("not-")
    negated = base != kind
    if base in ("javascript", "python", "ruby", "webhook"):
        raise UsageError("it is code, which is never run. Write it as a `python` check.")
    if shape := _CONTAINS.fullmatch(base):
        phrases = _phrases(value, is_list=bool(shape[2]))
        if checks := _contains(kind, phrases, caveat):
            return checks
        escaped = [_escaped(phrase) for phrase in phrases]
        pattern = "|".join(escaped)
        if shape[2] == "-all":
            pattern = r"\A" + "".join(f"(?=(?s:.*){phrase})" for phrase in escaped)
        return [_regex(kind, phrases, f"(?i:{pattern})" if shape[1] else pattern)]
    if base == "equals" and not isinstance(value, dict | list) and value is not None:
        text = as_text(value)
        if not negated and text.strip() and _is_plain(text.strip()):
            return [{"equals": text, "exact": True}]
        return [_regex(kind, [text], rf"\A{_escaped(text)}\Z")]
    if base == "starts-with":
        return [_regex(kind, _phrases(value), rf"\A{_escaped(as_text(value))}")]
    if base == "regex":
        return [_regex(kind, _phrases(value), to_pattern(as_text(value), caveat))]
    if negated:
        raise UsageError("it has no counterpart.")
    return _other_checks(kind, value, threshold, caveat)


def _other_checks(kind: str, value: Any, threshold: Any, caveat: Caveat) -> list[Json]:
    """Assertions whose "not-" form cannot be converted."""
    if kind == "equals" and value is not None:
        # To `equals`, a list is a choice of answers, and {file: ...} names a file.
        if isinstance(value, list) or value.keys() == {"file"}:
            return [{"schema": {"const": value}}, _NO_FENCE]
        return [{"equals": value, "exact": True}, _NO_FENCE]
    if kind in ("is-json", "contains-json"):
        schema = Document(value, Path()).data if isinstance(value, str) else value
        if not isinstance(schema, dict | None):
            raise UsageError("its value is not a JSON Schema.")
        check: Json = {"schema": to_schema(schema, caveat)} if schema else {"json": None}
        if kind == "is-json":
            return [check, _NO_FENCE]
        caveat("all from the first bracket to the last must be one JSON value.")
        return [{**check, "extract": r"(?s)(\{.*\}|\[.*\])"}]
    if kind == "word-count":
        bounds = value if isinstance(value, dict) else {"min": value, "max": value}
        least, most = (bounds.get(key) for key in ("min", "max"))
        checks: list[Json] = []
        if most is not None:  # `max_words` also counts words that have no space between them.
            pattern = rf"\A\s*+(?:\S++\s*+){{0,{int(_number(most))}}}\Z"
            checks.append({"regex": pattern, "name": f"at most {most} words"})
        if least is not None or most is None:
            pattern = rf"\A\s*+(?:\S++\s*+){{{int(_number(least))}}}"
            checks.append({"regex": pattern, "name": f"at least {least} words"})
        return checks
    if kind == "latency":
        return [{"max_latency": _number(threshold) / 1000}]
    if kind == "cost":
        return [{"max_cost": _number(threshold)}]
    if kind in ("similar", "similar:cosine"):
        caveat("another embedding model scores it, so check the threshold.")
        return [{"similar": value, "threshold": 0.75 if threshold is None else _number(threshold)}]
    raise UsageError("it has no counterpart.")


def _contains(kind: str, phrases: list[str], caveat: Caveat) -> list[Json]:
    """A `contains` check, which reads better than a regex, if it would behave as promptfoo does."""
    # Unlike promptfoo's, our `contains` trims a phrase, and does not find 8 in 128.
    if not all(_is_plain(it) and not re.search(r"^[\s\d]|[\s\d]\Z", it) for it in phrases):
        return []
    one = phrases[0] if len(phrases) == 1 else phrases
    if kind in ("contains", "contains-all"):
        return [{"contains": one, "exact": True}]
    if kind in ("icontains", "icontains-all"):
        if not "".join(phrases).isalnum():
            caveat("it also ignores which kind of space, quote or dash is used.")
        return [{"contains": one, "substring": True}]
    return []


def _is_plain(text: str) -> bool:
    """Whether a check takes it as text, and not as JSON or a template."""
    return not text.startswith(("[", "{")) and not is_template(text)


def _phrases(value: Any, *, is_list: bool = False) -> list[str]:
    if is_list and isinstance(value, str):
        value = split_values(value)
    items = value if is_list and isinstance(value, list) else [value]
    if not items or any(item in (None, "") or isinstance(item, dict | list) for item in items):
        raise UsageError("its value is blank, or is not text.")
    return [as_text(item) for item in items]


def _escaped(text: str) -> str:
    return re.sub(r"[][\\.^$*+?{}|()]", r"\\\g<0>", text)


def _regex(kind: str, phrases: list[str], pattern: str) -> Json:
    if kind.startswith("not-"):
        pattern = rf"\A(?!(?s:.*)(?:{pattern}))"
    return {"regex": pattern, "name": " ".join(f"{kind} {', '.join(phrases)}".split())[:60]}


def _number(value: Any) -> float:
    if not re.fullmatch(r"\d{1,12}(\.\d+)?(e-\d+)?", as_text(value).strip()):
        raise UsageError("it needs a number as its threshold or value.")
    return float(value)
