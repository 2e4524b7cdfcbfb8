"""The Report of a run. Those of a gate and a baseline start from it."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import islice

from msgspec.structs import asdict

from evalship.checks import normalise
from evalship.core.jsontext import Json, as_text, parse_json
from evalship.core.outcomes import Outcome
from evalship.evals import CaseResult, SuiteResult
from evalship.reports.advice import advice
from evalship.reports.causes import Causes, Failed, find_causes
from evalship.reports.example import answer_of, title_of
from evalship.reports.numbers import count, duration, interval, money, percent
from evalship.reports.report import (
    NO_LABEL,
    CaseEntry,
    Example,
    Headline,
    OutcomeShare,
    Report,
    Section,
    Sentence,
    Status,
    TextTable,
    Tone,
    status_of,
)
from evalship.reports.text import line, more

_MOST_CASES = 6  # Across all outcomes. With the rest of the report, they fill about a screen.
_MOST_CONFUSIONS = 5
_MOST_ROWS = 10
_MOST_TOOLS = 5
_PARTIAL = "This run is partial. To finish it, repeat the command with --resume."
_UNUSED = {
    "model_unused": "the model of --model was never called",
    "edit_unused": "this suite's edit was never tried",
}


def run_report(result: SuiteResult) -> Report:
    code = result.exit_code
    can_resume = not result.complete and result.path and result.stopped not in _UNUSED
    causes = cache(partial(_run_causes, result))
    report: Report = Report(
        kind="run",
        run=result,
        exit_code=code,
        status=status_of(code),
        subtitle="  ".join(filter(None, [result.model, result.selection])),
        headline=_headline(result, "good" if code == 0 else "bad"),
        figures=_pass_k(result),
        warnings=[Sentence(text, "warn") for text in warnings(result)],
        cost=[Sentence(_cost(result), "muted")],
        next_steps=[Sentence(_PARTIAL, is_minor=True)] if can_resume else [],
        causes=causes,
        shares=list(_shares(result)),
        tags=sorted(result.tags.items(), key=lambda item: item[1].passed / item[1].total),
        pass_rates=partial(_pass_rates, result) if result.repeats > 1 else None,
        confusions=cache(partial(_confusions, result)),
        sections=lambda everything: _sections(report, everything),
        entries=partial(_entries, result),
        data=partial(run_data, result, causes),
    )
    return report


def runs_table(results: Sequence[SuiteResult]) -> TextTable:
    """Several suites or models, a row each."""
    header = ["suite", "model", "passed", "score", "95% interval", "cost", "p50", "p95"]
    rows = [
        [
            line(result.name, 30),
            line(result.model, 50),
            f"{result.passed:,}/{result.total:,}",
            percent(result.score),
            interval(result.interval),
            money(full_cost(result)),
            duration(result.latency_p50),
            duration(result.latency_p95),
        ]
        for result in results
    ]
    return TextTable(rows, "<<>>>>>>", header)


def full_cost(result: SuiteResult) -> float | None:
    """The cost with cached replies at their first price, so that two runs compare fairly."""
    if result.uncached_cost_usd is None and not result.cached:  # Format 1 has only cost_usd.
        return result.cost_usd
    return result.uncached_cost_usd


def run_data(result: SuiteResult, causes: Callable[[], Causes] = Causes) -> Json:
    data = asdict(result)
    del data["cases"]
    if result.gate is None:
        del data["gate"]
    data.update(score=result.score, interval=result.interval, failure_shares=result.failure_shares)
    data["causes"] = causes().found
    if result.repeats > 1:
        data["pass_rates"] = {id: n / result.repeats for id, n in _pass_counts(result).items()}
    else:
        del data["pass_k"]
    return data


# Sentences


def _headline(result: SuiteResult, tone: Tone) -> Headline:
    total = f"{result.total:,} runs of cases" if result.repeats > 1 else count(result.total, "case")
    title = f"{result.passed:,} of {total} passed: {percent(result.score)}"
    errors = result.unanswered - result.fallbacks
    detail = f"{count(errors, 'case')} went unanswered, and count as failed." if errors else ""
    if result.finished < result.total:
        text = title = f"{title} so far, with {result.total - result.finished:,} not run"
    else:
        text = f"{title} (95% interval {interval(result.interval)})"
        text += f", with {errors:,} unanswered" if errors else ""
    if result.stopped in _UNUSED:
        text = title = f"Could not measure: {_UNUSED[result.stopped]}"
    return Headline(text, tone, title, detail)


def _shares(result: SuiteResult) -> Iterator[OutcomeShare]:
    for outcome, share in result.failure_shares.items():
        remedy = advice(outcome, result.max_tokens)
        text = f"{percent(share, 0)} {outcome}"
        yield OutcomeShare(outcome, share, remedy, f"{text}: {remedy}" if remedy else text)


def _pass_k(result: SuiteResult) -> list[Sentence]:
    chances = [f"pass^{k} {percent(chance)}" for k, chance in enumerate(result.pass_k, 1)]
    if len(chances) > _MOST_ROWS:
        chances[_MOST_ROWS - 2 : -1] = ["…"]
    text = f"The chance that k runs of a case all pass: {', '.join(chances)}"
    return [Sentence(text)] if chances else []


def _cost(run: SuiteResult) -> str:
    parts = []
    if run.calls or run.cached:
        parts.append(count(run.calls, "call") + (f", {run.cached:,} cached" if run.cached else ""))
        known = f" (at least {money(run.known_cost_usd)})" if run.known_cost_usd else ""
        parts.append(f"cost {money(run.cost_usd)}{known if run.cost_usd is None else ''}")
    if run.user_calls:
        calls = count(run.user_calls, "call")
        parts.append(f"simulated user's share: {calls}, cost {money(run.user_cost_usd)}")
    if run.latency_p50 is not None:
        parts.append(f"latency p50 {duration(run.latency_p50)}, p95 {duration(run.latency_p95)}")
    return " · ".join([*parts, f"took {duration(run.seconds)}"])


def warnings(result: SuiteResult) -> list[str]:
    """What a reader must know before believing the score."""
    notes = list(result.notes)
    if result.fallbacks:
        fell = count(result.fallbacks, "case")
        notes.append(f"{fell} went to another model, because the provider of the first failed.")
    if result.failed_tools:
        notes += _tool_failures(result)
    if result.trust:
        from evalship.reports.judges import trust_lines

        notes += trust_lines(result)
    return notes


def _tool_failures(result: SuiteResult) -> list[str]:
    """For each tool that failed, how often, and its first error."""
    errors: dict[str, str] = {}
    passes: Counter[str] = Counter()
    for case in result.cases:
        for step in case.failed_calls:
            errors.setdefault(step.name, step.reason)
        passes.update({step.name for step in case.failed_calls if case.passed})
    ranked = Counter(result.failed_tools).most_common()
    unit = "run" if result.repeats > 1 else "case"
    notes = [
        f'The tool "{line(name, 60)}" failed in {count(cases, unit)}'
        + (f", of which {passes[name]:,} passed" if passes[name] else "")
        + (f": {line(errors[name], 200)}" if errors.get(name) else ".")
        for name, cases in ranked[:_MOST_TOOLS]
    ]
    if rest := ranked[_MOST_TOOLS:]:
        notes.append(f"{count(len(rest), 'other tool')} failed too.")
    return notes


# Causes


def causes_of(result: SuiteResult, cases: Iterable[CaseResult]) -> Causes:
    """The causes of these failures, untitled. A case counts once, by its first failed run."""
    seen: set[str] = set()

    def failures() -> Iterator[Failed]:
        for case in cases:
            if not case.passed and case.id not in seen:
                seen.add(case.id)
                verdicts, texts = case.failed_verdicts, (title_of(case), answer_of(case))
                yield Failed(case.id, case.outcome, case.reason, verdicts, case.steps, *texts)

    remedy = partial(advice, max_tokens=result.max_tokens)
    found = find_causes(failures(), remedy, set(result.labels))
    return Causes("", found, len(seen))


def _run_causes(result: SuiteResult) -> Causes:
    causes = causes_of(result, result.cases if result.outcomes else ())
    noun = "failing case" if result.repeats > 1 else "failure"
    causes.title = f"Causes of {count(causes.total, noun)}"
    return causes


# Sections


def _sections(report: Report, everything: bool) -> Iterator[Section]:
    result, failures = report.run, sum(report.run.outcomes.values())
    causes = report.causes().found
    if failures:
        yield from _failures(result, {id for one in causes for id in one.cases}, everything)
    if failures > 1 and (everything or not causes):
        pairs = report.confusions().most_common()
        rows = [[f"{n:,}×", f"{line(a, 40)} → {line(b, 40)}"] for (a, b), n in pairs if a != b]
        if shown := rows[: None if everything else _MOST_CONFUSIONS]:
            yield Section("Confusions (expected → got)", [TextTable(shown, ">")])
    if report.tags and (failures or everything):
        rows = [
            [line(tag, 40), f"{part.passed:,}/{part.total:,}", percent(part.passed / part.total, 0)]
            for tag, part in report.tags
        ]
        yield _table("By tag, worst first", rows, "<>>", everything)
    if result.repeats > 1:
        yield _pass_rates(result, everything)
    if shares := report.share_lines():
        yield Section(f"Of {count(failures, 'failure')}", shares)


def _failures(result: SuiteResult, explained: set[str], everything: bool) -> Iterator[Section]:
    """Of many failures, those that a cause explains are left out, unless they have more to show."""
    room = _MOST_CASES // 2 if explained else _MOST_CASES
    if sum(result.outcomes.values()) <= room:
        explained = set()
    most = None if everything else max(1, room // len(result.outcomes))
    listed = (
        case
        for case in result.cases
        if everything or case.id not in explained or case.critical or case.context or case.steps[1:]
    )
    groups, is_cut = by_outcome(listed, most), False
    groups = groups or by_outcome(islice((it for it in result.cases if not it.passed), 1), 1)
    for outcome in result.failure_shares:
        if not (cases := groups.get(outcome)):
            is_cut = True
            continue
        total = result.outcomes[outcome]
        is_one_error = len({case.reason for case in cases}) == 1 and answer_of(cases[0]) is None
        if is_one_error and not everything:
            cases = cases[:1]  # They all had the same error.
        hidden = 0 if everything else total - len(cases)
        is_cut |= hidden > 0
        yield Section(f"{outcome} ({total:,})", list(map(Example, cases)), more(hidden))
    if is_cut:
        again = f"evalship run {line(shlex.quote(result.path or ''), 500)} --failed --all"
        yield Section("", [Sentence(f"To see every failure: evalship view, or {again}")])


def _pass_rates(result: SuiteResult, everything: bool) -> Section:
    passes = _pass_counts(result)
    listed = {case.id: case for case in result.cases if everything or not case.passed}
    rows = [
        [f"{passes[id]}/{result.repeats}", line(id, 40), line(title_of(case), 60)]
        for id, case in sorted(listed.items(), key=lambda item: passes[item[0]])
    ]
    steady = sum(number == result.repeats for number in passes.values())
    title = f"Pass rates ({count(steady, 'case')} passed {result.repeats}/{result.repeats})"
    return _table(title, rows, ">", everything)


def _table(title: str, rows: list[list[str]], align: str, everything: bool) -> Section:
    shown = rows if everything else rows[:_MOST_ROWS]
    return Section(title, [TextTable(shown, align)], more(len(rows) - len(shown)))


# Cases


def _entries(result: SuiteResult) -> Iterator[CaseEntry]:
    for case in result.cases:
        status: Status = "passed" if case.passed else "failed" if case.answered else "error"
        entry = case_entry(case, status, case.outcome, "bad")
        if case.critical and not case.passed:
            entry.kind = "critical"
        if result.repeats > 1:
            entry.note = f"run {case.repeat + 1} of {result.repeats}"
        yield entry


def case_entry(case: CaseResult, status: Status, label: str, if_wrong: Tone) -> CaseEntry:
    """A case that is filed under its own outcome."""
    if case.passed:
        return CaseEntry(case, status, label, "passed", "good")
    return CaseEntry(case, status, label, case.outcome, if_wrong if case.answered else "warn")


def by_outcome(cases: Iterable[CaseResult], most: int | None) -> dict[Outcome, list[CaseResult]]:
    """The first failures of each outcome, with critical cases before them and no repeats."""
    groups: dict[Outcome, dict[str, CaseResult]] = {}
    for case in cases:
        if not case.passed:
            group = groups.setdefault(case.outcome, {})
            if most is None or len(group) < most or case.critical:
                group.setdefault(case.id, case)
    return {
        outcome: sorted(group.values(), key=lambda case: not case.critical)[:most]
        for outcome, group in groups.items()
    }


def _pass_counts(result: SuiteResult) -> dict[str, int]:
    """For each case, how many of its repeats passed."""
    passes: dict[str, int] = {}
    for case in result.cases:
        passes[case.id] = passes.get(case.id, 0) + case.passed
    return passes


def _confusions(result: SuiteResult) -> Counter[tuple[str, str]]:
    """How often each label was expected and each given, right answers included.

    Empty if nothing failed, or if the answers are not labels: those of `one_of`, or a few values
    that `expect` repeats.
    """
    pairs: Counter[tuple[str, str]] = Counter()
    for case in result.cases if result.outcomes else ():
        if case.output is not None and isinstance(case.expect, str | int):
            expected = as_text(case.expect)
            pairs[expected[:200], expected[:200] if case.passed else case.output[:1000]] += 1
    labels = {normalise(label): label for label in result.labels or (pair[0] for pair in pairs)}
    if not result.labels and not 1 < len(labels) <= pairs.total() / result.repeats / 4:
        return Counter()
    tidy: Counter[tuple[str, str]] = Counter()
    for (expected, given), number in pairs.items():
        if normalise(expected) in labels:
            tidy[labels[normalise(expected)], _label_in(given, labels)] += number
    return tidy


def _label_in(output: str, labels: dict[str, str]) -> str:
    """The label that an output is, or that just one field of its JSON is."""
    values = [output]
    with suppress(ValueError, AttributeError):
        values += map(as_text, parse_json(output).values())
    found = {labels[text] for text in map(normalise, values) if text in labels}
    return found.pop() if len(found) == 1 else NO_LABEL
