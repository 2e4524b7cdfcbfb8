"""The checks on a run's tool calls: `tool_calls`, `actions` and `never_calls`."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from evalship.checks.evidence import NoEvidence
from evalship.checks.tool_names import ToolNames
from evalship.checks.values import (
    MOST_MARKED,
    Difference,
    Reason,
    Test,
    as_list,
    cell_json,
    differences,
    join_first,
    preview,
    summarise,
)
from evalship.core.errors import UsageError
from evalship.core.jsontext import Json, as_text, parse_json
from evalship.core.patterns import LIMIT
from evalship.core.steps import Step
from evalship.core.transcript import Transcript

if TYPE_CHECKING:
    from regex import Pattern

_MOST_EXPECTED = 1_000  # Each is compared with every call that was made.
_CALLED_ALIKE = "a tool with nearly the same name was called"


class ExpectedCall(NamedTuple):
    name: str
    arguments: Json | None  # None allows any.

    def data(self) -> Json:
        return {key: value for key, value in self._asdict().items() if value is not None}


class MadeCall(NamedTuple):
    name: str
    arguments: Any  # As JSON data. None if they were not recorded.
    step: Step


def tool_calls(argument: Any, exact: bool = False, order: str | None = None) -> Test:
    wanted = _expected(argument)

    def test(_: Any, transcript: Transcript) -> str | None:
        made = _made(transcript)
        if order == "any":
            return _in_any_order(wanted, made, exact=exact, is_all=exact or not wanted)
        if (exact or not wanted) and len(made) > len(wanted):
            paired = _pair(wanted, made, exact)
            extra = next(call for at, call in enumerate(made) if at not in paired)
            return Reason(f"called {_names(made)}; expected {_names(wanted)}", extra.step.id)
        return _in_order(wanted, made, exact)

    return test


def actions(
    argument: Any,
    tools: list[str] | None = None,
    failed: "Pattern[str] | None" = None,
    similar_names: bool = False,
    offered: Collection[str] = (),
) -> Test:
    expected = _expected(argument)
    names = ToolNames(tools or (), offered, similar_names)
    names.compare([call.name for call in expected], "does not fit `tools`", plurals=True)
    wanted = [call for call in expected if not tools or call.name in tools]

    def test(_: Any, transcript: Transcript) -> str | None:
        names.compare([step.name for step in transcript.calls], _CALLED_ALIKE)
        succeeded, failures = [], []
        for call in _made(transcript):
            if tools and call.name not in tools:
                continue
            if why := _why_it_failed(call.step, failed):
                failures.append((call, why))
            else:
                succeeded.append(call)
        return _in_any_order(wanted, succeeded, exact=False, is_all=True, failures=failures)

    return test


def never_calls(argument: Any, similar_names: bool = False, offered: Collection[str] = ()) -> Test:
    forbidden = _expected(argument)
    names = ToolNames((rule.name for rule in forbidden), offered, similar_names)

    def is_forbidden(call: MadeCall, rule: ExpectedCall) -> bool:
        if call.name != rule.name:
            return False
        # Arguments that cannot be read here might still be read by the app that runs the tool.
        return not (isinstance(call.arguments, dict) and _fault(rule, call, exact=False))

    def test(_: Any, transcript: Transcript) -> str | None:
        for call in _made(transcript):
            if any(is_forbidden(call, rule) for rule in forbidden):
                return Reason(f"called {call.name}, which is forbidden", call.step.id)
        names.compare([step.name for step in transcript.calls], _CALLED_ALIKE)
        return None

    return test


def _why_it_failed(step: Step, failed: "Pattern[str] | None") -> str | None:
    if step.outcome == "cancelled":
        return "has no result"
    if step.outcome != "ok":
        return f"failed: {preview(step.reason or step.outcome, 100)}"
    # A function that is marked with `step` has a latency, and may really have returned None.
    if failed and step.output is None and (step.is_span or not step.latency):
        raise NoEvidence(
            f"the result of {step.name} was not seen, and `failed` reads it. Make its tracing "
            "record results, or return evalship.Output(answer, messages=history)"
        )
    return f"failed: {preview(as_text(step.output), 100)}" if is_error(step, failed) else None


def is_error(step: Step, failed: "Pattern[str] | None", tools: list[str] | None = None) -> bool:
    """Whether a call that seemed to succeed gave a result that `actions` takes for an error."""
    if not failed or step.kind != "tool" or step.outcome != "ok":
        return False
    is_read = not tools or step.name in tools
    return is_read and bool(failed.search(as_text(step.output), **LIMIT))


def _in_order(wanted: list[ExpectedCall], made: list[MadeCall], exact: bool) -> Reason | None:
    remaining = iter(made)
    for expected in wanted:
        faults = []
        for call in remaining:
            if call.name == expected.name:
                if not (fault := _fault(expected, call, exact)):
                    break
                faults.append(fault)
        else:
            if faults:
                return min(reversed(faults), key=_distance)
            is_early = any(call.name == expected.name for call in made)
            text = f"did not call {expected.name}{' in that order' * is_early}"
            return Reason(f"{text}; called {_names(made)}", missing=(expected.data(),))
    return None


def _in_any_order(
    wanted: list[ExpectedCall],
    made: list[MadeCall],
    *,
    exact: bool,
    is_all: bool,
    failures: list[tuple[MadeCall, str]] | None = None,
) -> Reason | None:
    """With `is_all`, no other call may be made. `failures` only explain a call that is missing."""
    paired = _pair(wanted, made, exact)
    met = set(paired.values())
    spare = {at: call for at, call in enumerate(made) if at not in paired}
    wrong: list[tuple[Step, Reason]] = []
    missing = []
    for expected in (call for at, call in enumerate(wanted) if at not in met):
        named = islice((at for at in spare if spare[at].name == expected.name), MOST_MARKED)
        near = {at: fault for at in named if (fault := _fault(expected, spare[at], exact))}
        tried = [(call, why) for call, why in failures or () if _fits(expected, call, exact)]
        if tried:
            call, why = tried[-1]
            wrong.append((call.step, Reason(f"{call.name} {why}", call.step.id)))
        elif near:
            nearest = min(near, key=lambda at: _distance(near[at]))
            wrong.append((spare.pop(nearest).step, near[nearest]))
        else:
            missing.append(expected)
    for call in spare.values() if is_all else ():
        wrong.append((call.step, Reason(f"called {_shown(call)}, not expected", call.step.id)))
    if not (wrong or missing):
        return None
    reasons = [reason for _, reason in sorted(wrong, key=lambda item: item[0].started)]
    # The arguments tell which call is missing, where there are several of its tool.
    names = Counter(call.name for call in wanted)
    absent = [f"did not call {_shown(it) if names[it.name] > 1 else it.name}" for it in missing]
    text = join_first([*reasons, *absent], between="; ")
    first = reasons[0] if reasons else Reason("")
    return Reason(
        text, first.step, first.fields, tuple(call.data() for call in missing[:MOST_MARKED])
    )


def _pair(wanted: list[ExpectedCall], made: list[MadeCall], exact: bool) -> dict[int, int]:
    """A largest matching, from places in `made` to places in `wanted`, by augmenting paths.

    Taking the first call that fits would let a bare `refund` use up the only call that also fits
    `refund` of order A-2.
    """
    options = [[at for at, call in enumerate(made) if _fits(it, call, exact)] for it in wanted]
    paired: dict[int, int] = {}
    settled: set[int] = set()  # A search that fails shows that these can never be freed.
    for start in range(len(wanted)):
        # Each entry is an expected call that seeks a new partner, and the one that it gives up.
        queue: list[tuple[int, int | None]] = [(start, None)]
        sought_by: dict[int, tuple[int, int | None]] = {}
        for seeker, held in queue:
            free = next((at for at in options[seeker] if at not in paired), None)
            if free is not None:
                paired[free] = seeker
                while held is not None:
                    paired[held], held = sought_by[held]
                break
            for at in options[seeker]:
                if at not in sought_by and at not in settled:
                    sought_by[at] = seeker, held
                    queue.append((paired[at], at))
        else:
            settled.update(sought_by)
    return paired


def _fits(expected: ExpectedCall, call: MadeCall, exact: bool) -> bool:
    if call.name != expected.name:
        return False
    if expected.arguments is not None and isinstance(call.arguments, dict):
        for key, value in expected.arguments.items():  # This settles most pairs at once.
            if isinstance(value, str | int) and call.arguments.get(key) != value:
                return False
        return not any(differences(expected.arguments, call.arguments, extra_keys=not exact))
    return not _fault(expected, call, exact)


def _fault(expected: ExpectedCall, call: MadeCall, exact: bool) -> Reason | None:
    """How a call of the right tool differs from the expected one, if it does."""
    found: list[Difference] = []
    if isinstance(call.arguments, dict):
        if expected.arguments is not None:
            found += differences(expected.arguments, call.arguments, extra_keys=not exact)
    elif call.arguments is None:
        if expected.arguments:
            raise NoEvidence(
                f"the step of {call.name} has no arguments. Make its tracing record them"
            )
    # A tool that gave a result may be one that takes plain text.
    elif expected.arguments or call.step.outcome != "ok" or call.step.output is None:
        text = f"{call.name}: its arguments are not a JSON object: {preview(call.arguments)}"
        return Reason(text, call.step.id)
    fault = summarise(found)
    return Reason(f"{call.name}: {fault}", call.step.id, fault.fields) if fault else None


def _distance(fault: Reason) -> float:
    return len(fault.fields) or float("inf")


def _made(transcript: Transcript) -> list[MadeCall]:
    return [MadeCall(step.name, _arguments(step.input), step) for step in transcript.calls]


def _arguments(given: Any) -> Any:
    if not isinstance(given, str):
        return cell_json(given)
    text = given.strip() or "{}"
    with suppress(ValueError):
        if text.startswith("{"):  # The app that runs the tool would not strip a code fence.
            return parse_json(text)
    return text


def _expected(argument: Any) -> list[ExpectedCall]:
    calls = as_list(argument, names=True)
    if len(calls) > _MOST_EXPECTED:
        raise UsageError(f"lists {len(calls):,} calls. The most is {_MOST_EXPECTED:,}.")
    return list(map(_expected_call, calls))


def _expected_call(call: Any) -> ExpectedCall:
    if isinstance(call, str) and call.lstrip()[0] not in "[{":
        return ExpectedCall(call.strip(), None)
    if isinstance(call, dict):
        if isinstance(call.get("function"), dict):
            call = call["function"]
        if "name" in call and call.keys() <= {"name", "arguments", "id", "type"}:
            arguments = _arguments(as_text(call.get("arguments")))
            if isinstance(arguments, dict):
                return ExpectedCall(str(call["name"]), arguments if "arguments" in call else None)
    raise UsageError(f"has {preview(call)}. Give a tool's name, or {{name: …, arguments: {{…}}}}.")


def _names(calls: list[MadeCall] | list[ExpectedCall]) -> str:
    return join_first([call.name[:60] for call in calls], most=5) or "no tool"


def _shown(call: MadeCall | ExpectedCall) -> str:
    return call.name[:60] + (f" {preview(call.arguments)}" if call.arguments else "")
