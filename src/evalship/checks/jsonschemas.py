"""JSON Schema, with no fetching of references and with patterns under the time limit."""

from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache, lru_cache
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from evalship.checks.values import cell_json, shown
from evalship.core.errors import UsageError
from evalship.core.patterns import REGEX_SECONDS, compile_pattern

_compiled = lru_cache(maxsize=256)(compile_pattern)
_PATTERNS = FormatChecker(())
_PATTERNS.checks("regex")(lambda text: not isinstance(text, str) or bool(_compiled(text)))

# The keywords that a validator does not list, because another one reads them or none does.
_PASSIVE = """$schema $id $defs $anchor $dynamicAnchor $comment $vocabulary definitions title
description default examples example deprecated readOnly writeOnly then else minContains maxContains
contentEncoding contentMediaType contentSchema exclusiveMinimum exclusiveMaximum"""


def validator_for(schema: Any) -> Any:
    schema = cell_json(schema)
    if not isinstance(schema, dict | bool):
        raise UsageError(f"is {shown(schema)}. Give a JSON Schema, or the path of its file.")
    names_draft = isinstance(schema, dict) and isinstance(schema.get("$schema"), str)
    draft: Any = Draft202012Validator
    if names_draft:
        draft = validators.validator_for(schema, default=draft)
    try:
        draft.check_schema(schema, format_checker=_PATTERNS)
    except SchemaError as error:
        raise UsageError(f"is not a valid JSON Schema: {_explain(error)}.") from None
    if isinstance(schema, dict):
        known = {*draft.VALIDATORS, *_PASSIVE.split()}
        if schema and known.isdisjoint(schema):
            raise UsageError(
                "has no JSON Schema keyword, so every reply would pass. "
                "Write it as in {type: object, properties: {…}, required: […]}."
            )
        # With `$schema`, a reference to the root would switch back to the library's own class.
        schema = {key: value for key, value in schema.items() if key != "$schema"}
        root = specification_with(draft.ID_OF(draft.META_SCHEMA)).create_resource(schema)
        _inspect(root, REGISTRY.resolver_with_root(root), known)
    return _bounded(draft)(schema, registry=REGISTRY)


def _inspect(resource: Any, resolver: Any, known: set[str]) -> None:
    """Refuse what would otherwise show only when a reply reaches it, or never."""
    contents = resource.contents if isinstance(resource.contents, dict) else {}
    for key in contents.keys() - known:
        for near in get_close_matches(key, known, n=1, cutoff=0.85):
            raise UsageError(f'has the unknown keyword "{key}". Did you mean "{near}"?')
    if "$ref" in contents:
        try:
            resolver.lookup(contents["$ref"])
        except Unresolvable:
            raise UsageError(
                f"refers to {shown(contents['$ref'])}, which is not in it. "
                "Nothing is fetched: copy that schema under $defs."
            ) from None
    for part in resource.subresources():
        _inspect(part, resolver.in_subresource(part), known)


def faults(validator: Any, data: Any) -> str:
    errors = islice(validator.iter_errors(data), 3)
    return "; ".join(_explain(best_match([error])) for error in errors)


def _explain(error: Any) -> str:
    message = error.message
    if len(message) > 120:  # It starts with the whole value and ends with the point.
        message = f"{message[:40]}…{message[-79:]}"
    path = error.json_path.removeprefix("$").removeprefix(".")[:80]
    return f"{path}: {message}" if path else str(message)


@cache
def _bounded(draft: Any) -> Any:
    """The draft's validator, less the keywords whose time a reply could make explode."""

    def pattern(validator: Any, source: str, value: Any, _: Any) -> Iterator[Any]:
        if isinstance(value, str) and not _matches(source, value):
            yield ValidationError(f"{shown(value)} does not match /{source}/")

    def by_pattern(validator: Any, schemas: Any, value: Any, _: Any) -> Iterator[Any]:
        for key in value if isinstance(value, dict) else ():
            for source, schema in schemas.items():
                if _matches(source, key):
                    yield from validator.descend(value[key], schema, path=key)

    def additional(validator: Any, allowed: Any, value: Any, schema: Any) -> Iterator[Any]:
        if isinstance(value, dict):
            sources = schema.get("patternProperties", ())
            rest = {k: v for k, v in value.items() if not any(_matches(s, k) for s in sources)}
            named = {"properties": schema.get("properties", {})}
            yield from draft.VALIDATORS["additionalProperties"](validator, allowed, rest, named)

    def unique(validator: Any, wanted: bool, value: Any, _: Any) -> Iterator[Any]:
        if wanted and isinstance(value, list) and len(set(map(_frozen, value))) < len(value):
            yield ValidationError("has the same item twice")

    keywords = {
        "pattern": pattern,
        "patternProperties": by_pattern,
        "additionalProperties": additional,
        "uniqueItems": unique,
    }
    return validators.extend(draft, keywords)  # type: ignore[no-untyped-call]


def _matches(source: str, text: str) -> bool:
    return bool(_compiled(source).search(text, timeout=REGEX_SECONDS))


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, list):
        return ("list", *map(_frozen, value))
    return isinstance(value, bool), value
