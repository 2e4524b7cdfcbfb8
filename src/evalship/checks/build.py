"""From a check as a suite writes it to one that is ready to run."""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec

from evalship.checks.answers import Embed
from evalship.checks.arguments import At, Extract, Templated, from_file
from evalship.checks.calls import is_error
from evalship.checks.check import AnyTest, Check, compile_unless
from evalship.checks.kinds import KINDS, OPTIONS, Kind, options_of
from evalship.checks.run import PARTS
from evalship.checks.text import normalise
from evalship.checks.values import CheckFailed, Test, as_texts, cell_json, preview
from evalship.core.errors import UsageError, unknown
from evalship.core.jsontext import Json
from evalship.core.reasoning import names_a_tag
from evalship.core.transcript import Transcript
from evalship.core.usercode import call, load_function

GUARD_OUTCOMES = ("invalid_output", "ungrounded")
Make = Callable[[Any], AnyTest]  # Makes a test from a check's argument.


def build_check(
    spec: Any, *, folder: Path, embed: Embed | None = None, offered: Collection[str] = ()
) -> Check:
    """`spec` is `NAME`, `{NAME: ARGUMENT, OPTION: …}` or a function. Paths start at `folder`.

    `offered` names the tools that the suite gives its model. `similar` needs `embed` to run.
    For example: `build_check({"max_words": 80, "at": "summary"}, folder=Path("evals"))`.
    """
    name, argument, options = _parse(spec)
    kind = KINDS[name]
    at = At(options["at"]) if "at" in options else None
    verbatim = kind.verbatim or options.get("exact", False)
    extract = Extract(options["extract"], verbatim=verbatim) if "extract" in options else None
    reads_text = "text" in kind.needs
    demanded = [OPTIONS[key].evidence for key in options if OPTIONS[key].evidence]
    check = Check(
        name=options.get("name") or (f"{name} at {at.path}" if at else name),
        kind=kind,
        outcome=kind.outcome,
        is_guard=False,
        enforce=options.get("enforce", True),
        test_for=NotImplemented,
        selectors=tuple(select for select in (at, extract) if select and reads_text),
        unless=compile_unless(options["unless"]) if "unless" in options else None,
        fails_blank=reads_text and not kind.allows_blank,
        phrases=None if reads_text else [],
        at=at.path if at and reads_text else None,
        reads_conversation="over" in options,
        evidence=demanded[0] if demanded else kind.evidence,
        needs_steps=bool(demanded) or "steps" in kind.needs,
    )
    if kind.make is None:
        check.function = load_function(argument, folder)
        check.reference, check.folder = argument, folder
        function = _UserFunction(check.function)
        _use_function(check, function)
        check.name = options.get("name", function.name)
        argument, reads = function.source, function.names
    else:
        own = {key: OPTIONS[key].parse(options[key]) for key in kind.options if key in options}
        if "failed" in own:
            check.is_error = partial(is_error, failed=own["failed"], tools=own.get("tools"))
        if "similar_names" in kind.options:
            own["offered"] = offered
        bind = partial(_bind, kind, own, embed)
        make = bind(kind.make)
        if path := _path(kind, argument):
            argument = from_file(folder / path, as_lines=kind.is_list)
            _use_value(check, make, name, argument)
        elif argument is None and kind.argument == "expect":
            whole = kind.make_for_expect or kind.make
            _use_expect(check, bind(whole), bind(kind.make_for_field or whole), at)
        elif (templated := Templated(argument)).names:
            _use_template(check, bind(kind.make_for_template or kind.make), templated)
        else:
            _use_value(check, make, name, argument)
        reads = check.variables
    check.reads = reads
    check.is_guard = check.outcome in GUARD_OUTCOMES and "expect" not in reads
    # One reply can say a forbidden phrase, but cannot show what a whole conversation lacks.
    check.is_guard &= kind.is_forbidden or not check.reads_conversation
    check.skips_tool_replies = check.is_guard and reads_text and "tool_calls" not in reads
    check.fingerprint = {name: argument, **options}
    searched = [options.get("extract"), argument if kind.is_searched_for else None]
    check.reads_reasoning = any(searched) and names_a_tag(str(searched))
    return check


def _parse(spec: Any) -> tuple[str, Any, Json]:
    if callable(spec):
        spec = {"python": spec}
    elif isinstance(spec, str):
        spec = {spec.strip(): None}
    if not isinstance(spec, dict) or not spec:
        raise UsageError(f"{preview(spec)} is not a check. Write `equals` or `max_words: 80`.")
    names = [key for key in spec if key in KINDS]
    if len(names) > 1:
        raise UsageError(f'"{names[0]}" and "{names[1]}" are two checks. Start each with "- ".')
    if not names:
        for key in (key for key in spec if key not in OPTIONS):
            raise UsageError(unknown("check", key, KINDS))
        raise UsageError(f'"{next(iter(spec))}" is an option. Put it in the item of its check.')
    name, kind = names[0], KINDS[names[0]]
    argument = spec[name]
    if kind.argument == "needed" and (argument is None or argument == []):
        raise UsageError(f'"{name}" needs an argument, as in `{name}: {kind.example}`.')
    if kind.argument == "none" and argument is not None and argument is not True:
        raise UsageError(f'"{name}" takes no argument. Write `{name}`, or `{name}: null`.')
    return name, argument, {key: _option(name, key, spec[key]) for key in spec if key != name}


def _option(name: str, key: str, value: Any) -> Any:
    allowed = options_of(KINDS[name])
    if key in OPTIONS and key not in allowed:
        raise UsageError(f'"{name}" has no option "{key}". It takes: {", ".join(allowed)}.')
    if key not in allowed:
        raise UsageError(f"{name}: {unknown('option', key, allowed)}")
    try:
        return msgspec.convert(value, OPTIONS[key].type)
    except msgspec.ValidationError:
        raise UsageError(
            f'"{key}" cannot be {preview(value)}. {OPTIONS[key].description}'
        ) from None


def _bind(kind: Kind, options: Json, embed: Embed | None, make: Callable[..., Test]) -> Make:
    """`make` with the check's own options filled in, so that only the argument is missing."""
    make = partial(make, **options)
    if "embedder" in kind.needs:  # Embedding is slow, so the test runs off the event loop.
        return lambda argument: partial(call, make(argument, embed=embed))
    return make


def _path(kind: Kind, argument: Any) -> str | None:
    if isinstance(argument, dict) and argument.keys() == {"file"}:
        return str(argument["file"])
    is_path = kind.is_path and isinstance(argument, str) and "{" not in argument
    return argument if is_path else None


def _make_test(make: Make, what: str, argument: Any) -> AnyTest:
    """`make` raises messages such as "is blank". `what` says where the value came from."""
    try:
        return make(argument)
    except UsageError as error:
        raise UsageError(f"{what} {error.message}") from None


def _use_value(check: Check, make: Make, name: str, argument: Any) -> None:
    test = _make_test(make, f'"{name}"', argument)
    check.test_for = lambda _: test
    if check.kind.is_labels:
        check.labels = as_texts(argument)
        if check.enforce and not check.selectors:
            check.spellings = {normalise(label): label for label in reversed(check.labels)}
    elif check.kind.is_forbidden and not check.selectors and not check.unless:
        check.phrases = as_texts(argument)


def _use_template(check: Check, make: Make, templated: Templated) -> None:
    check.variables = frozenset(templated.names)
    what = " with ".join(f'"{name}"' for name in sorted(check.variables))
    check.test_for = lambda transcript: _make_test(make, what, templated(transcript))


def _use_expect(check: Check, make: Make, make_for_field: Make, at: At | None) -> None:
    check.variables = frozenset(("expect",))

    def test_of(given: Any) -> AnyTest:
        if at is None or not isinstance(expect := cell_json(given), dict):
            return _make_test(make, '"expect"', given)
        try:
            return _make_test(make_for_field, f'"expect" at "{at.path}"', at(expect))
        except CheckFailed as error:
            raise UsageError(f'"expect" {error}. Add it, or correct `at`.') from None

    test_of_label = lru_cache(maxsize=256)(test_of)  # Many cases share a few short answers.

    def test_for(transcript: Transcript) -> AnyTest:
        given = transcript.expect
        return test_of_label(given) if type(given) is str and len(given) < 100 else test_of(given)

    check.test_for = test_for


def _use_function(check: Check, function: "_UserFunction") -> None:
    check.variables = function.required
    check.parts = function.required.intersection(PARTS)
    check.needs_steps |= bool(check.parts - {"state"})
    if "expect" in function.names:
        check.outcome = "wrong_answer"

    def test_for(transcript: Transcript) -> Any:
        function.variables(transcript)
        return function.test

    check.test_for = test_for


class _UserFunction:
    """A `python` check. `names` are its parameters after the output; `required` have no default."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.name: str = getattr(function, "__name__", "python").replace("<lambda>", "python")
        try:
            signature = inspect.signature(function)
            signature.bind_partial("output")
        except TypeError:
            raise UsageError(f"{self.name}() must take the output as its first argument.") from None
        except ValueError:  # A built-in function may have no signature.
            signature = inspect.Signature()
        rest = list(signature.parameters.values())[1:]
        named = [p for p in rest if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.names = frozenset(p.name for p in named)
        self.required = frozenset(p.name for p in named if p.default is p.empty)

    @property
    def source(self) -> str:
        """The function's code only, since its file often holds the app under test as well."""
        with suppress(OSError, TypeError):
            return inspect.getsource(self._function)
        return self.name

    def variables(self, transcript: Transcript) -> Json:
        known = transcript.variables() if self.names else {}
        for name in sorted(self.required - known.keys() - PARTS.keys()):
            raise UsageError(unknown("variable", name, known))
        return {name: known[name] for name in self.names & known.keys()}

    async def test(self, value: Any, transcript: Transcript) -> str | None:
        arguments = self.variables(transcript)
        for name in sorted(self.required - arguments.keys()):
            PARTS[name].evidence(transcript)
            arguments[name] = PARTS[name].read(transcript)
        result = await call(self._function, value, **arguments)
        passed, reason = result if isinstance(result, tuple) and len(result) == 2 else (result, "")
        # Truthiness would pass "FAIL" and a score of 0.1. NumPy has a bool of its own.
        if type(passed).__name__ not in ("bool", "bool_"):
            raise UsageError(f"returned {preview(result)}. Return True, False or (passed, reason).")
        return None if passed else str(reason or f"{self.name}() returned False")
