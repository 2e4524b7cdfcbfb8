"""JSON Schema, with no fetching of references and with patterns under the time limit."""

from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache, lru_cache
from itertools import islice
from typing import Any

import attrs
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
from referencing.exceptions import Unresolvable
from referencing.jsonschema import lookup_recursive_ref, specification_with

from evalship.checks.values import cell_json, preview
from evalship.core.errors import UsageError
from evalship.core.jsontext import Json
from evalship.core.patterns import LIMIT, compile_pattern
from evalship.core.secrets import scrub

_compiled = lru_cache(maxsize=256)(compile_pattern)
_PATTERNS = FormatChecker(())
_PATTERNS.checks("regex")(lambda text: not isinstance(text, str) or bool(_compiled(text)))

# The keywords that a validator does not list, because another one reads them or none does.
_UNLISTED_KEYWORDS = """$schema $id $defs $anchor $dynamicAnchor $comment $vocabulary definitions
title description default examples example deprecated readOnly writeOnly then else minContains
maxContains contentEncoding contentMediaType contentSchema exclusiveMinimum exclusiveMaximum"""


def validator_for(schema: Any) -> Any:
    schema = cell_json(schema)
    if not isinstance(schema, dict | bool):
        raise UsageError(f"is {preview(schema)}. Give a JSON Schema, or the path of its file.")
    names_draft = isinstance(schema, dict) and isinstance(schema.get("$schema"), str)
    draft: Any = Draft202012Validator
    if names_draft:
        draft = validators.validator_for(schema, default=draft)
    try:
        draft.check_schema(schema, format_checker=_PATTERNS)
    except SchemaError as error:
        raise UsageError(f"is not a valid JSON Schema: {_explain(error)}.") from None
    if isinstance(schema, dict):
        known = {*draft.VALIDATORS, *_UNLISTED_KEYWORDS.split()}
        if schema and known.isdisjoint(schema):
            raise UsageError(
                "has no JSON Schema keyword, so every reply would pass. "
                "Write it as in {type: object, properties: {…}, required: […]}."
            )
        root = specification_with(draft.ID_OF(draft.META_SCHEMA)).create_resource(schema)
        _inspect(root, REGISTRY.resolver_with_root(root), known)
    return _bounded(draft)(schema, registry=REGISTRY)


def _inspect(resource: Any, resolver: Any, known: set[str]) -> None:
    """Refuse misspelt keywords and broken references now, before any reply is checked."""
    contents = resource.contents if isinstance(resource.contents, dict) else {}
    for key in contents.keys() - known:
        for near in get_close_matches(key, known, n=1, cutoff=0.85):
            raise UsageError(f'has the unknown keyword "{key}". Did you mean "{near}"?')
    if "$ref" in contents:
        try:
            resolver.lookup(contents["$ref"])
        except Unresolvable:
            raise UsageError(
                f"refers to {preview(contents['$ref'])}, which is not in it. "
                "Nothing is fetched: copy that schema under $defs."
            ) from None
    for part in resource.subresources():
        _inspect(part, resolver.in_subresource(part), known)


def schema_errors(validator: Any, data: Any) -> str:
    errors = islice(validator.iter_errors(data), 3)
    return "; ".join(_explain(best_match([error])) for error in errors)


def _explain(error: Any) -> str:
    message = scrub(error.message)
    if len(message) > 120:  # It starts with the whole value, and the reason comes last.
        message = f"{message[:40]}…{message[-79:]}"
    path = error.json_path.removeprefix("$").removeprefix(".")[:80]
    return f"{path}: {message}" if path else str(message)


@cache
def _bounded(draft: Any) -> Any:
    """The draft's validator, with our own versions of the keywords that a reply could make slow."""

    def pattern(validator: Any, source: str, value: Any, _: Any) -> Iterator[Any]:
        if isinstance(value, str) and not _matches(source, value):
            yield ValidationError(f"{preview(value)} does not match /{source}/")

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

    def unevaluated(validator: Any, allowed: Any, value: Any, schema: Any) -> Iterator[Any]:
        if isinstance(value, dict):
            others = {k: v for k, v in schema.items() if k != "unevaluatedProperties"}
            seen = set(_evaluated(validator, value, others))
            rest = {k: v for k, v in value.items() if k not in seen}
            yield from additional(validator, allowed, rest, {})

    def evolve(validator: Any, **changes: Any) -> Any:
        # A part that names its `$schema` would switch back to the library's own class.
        new = draft.evolve(validator, **changes)
        kind: Any = type(new)
        if kind is bounded:
            return new
        fields = (field for field in attrs.fields(kind) if field.init)
        return _bounded(kind)(**{field.alias: getattr(new, field.name) for field in fields})

    def unique(validator: Any, wanted: bool, value: Any, _: Any) -> Iterator[Any]:
        if wanted and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
            yield ValidationError("has the same item twice")

    keywords = {
        "pattern": pattern,
        "patternProperties": by_pattern,
        "additionalProperties": additional,
        "unevaluatedProperties": unevaluated,
        "uniqueItems": unique,
    }
    own = {name: test for name, test in keywords.items() if name in draft.VALIDATORS}
    bounded = validators.extend(draft, own)  # type: ignore[no-untyped-call]
    bounded.evolve = evolve
    return bounded


def _evaluated(validator: Any, value: Json, schema: Any) -> Iterator[str]:
    """The keys that a schema accounts for. The library finds them with untimed patterns."""
    if not isinstance(schema, dict):
        return
    takes_all = "additionalProperties" in schema or "unevaluatedProperties" in schema
    named, sources = schema.get("properties", ()), schema.get("patternProperties", ())
    yield from (k for k in value if takes_all or k in named or any(_matches(s, k) for s in sources))

    def holds(part: Any) -> bool:
        return next(validator.descend(value, part), None) is None

    parts = [part for key, part in schema.get("dependentSchemas", {}).items() if key in value]
    parts += schema.get("allOf", ())
    parts += filter(holds, [*schema.get("anyOf", ()), *schema.get("oneOf", ())])
    if "if" in schema:
        parts += map(schema.get, ("if", "then") if holds(schema["if"]) else ("else",))
    for part in parts:
        yield from _evaluated(validator, value, part)
    resolver = validator._resolver
    targets = [resolver.lookup(schema[key]) for key in ("$ref", "$dynamicRef") if key in schema]
    if "$recursiveRef" in schema:
        targets.append(lookup_recursive_ref(resolver))
    for to in targets:
        there = validator.evolve(schema=to.contents, _resolver=to.resolver)
        yield from _evaluated(there, value, to.contents)


def _matches(source: str, text: str) -> bool:
    return bool(_compiled(source).search(text, **LIMIT))


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return ("list", *map(_hashable, value))
    return isinstance(value, bool), value
