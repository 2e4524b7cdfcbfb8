"""What every report of a run says, in plain text."""

from evalship.evals import CaseResult, SuiteResult, Summary
from evalship.reports.advice import advice
from evalship.reports.numbers import count, duration, interval, money, percent


def score_line(run: Summary) -> str:
    total = f"{run.total:,} runs of cases" if run.repeats > 1 else count(run.total, "case")
    text = f"{run.passed:,} of {total} passed: {percent(run.score)}"
    if run.finished < run.total:
        return f"{text} so far, with {run.total - run.finished:,} not run"
    text += f" (95% interval {interval(run.interval)})"
    errors = run.unanswered - run.fallbacks
    return text + (f", with {errors:,} unanswered" if errors else "")


def share_lines(run: Summary) -> list[str]:
    return [
        f"{percent(share, 0)} {outcome}: {advice(outcome, run.max_tokens)}"
        for outcome, share in run.failure_shares.items()
    ]


def cost_line(run: Summary) -> str:
    parts = []
    if run.calls or run.cached:
        parts.append(count(run.calls, "call") + (f", {run.cached:,} cached" if run.cached else ""))
        known = f" (at least {money(run.known_cost_usd)})" if run.known_cost_usd else ""
        parts.append(f"cost {money(run.cost_usd)}{known if run.cost_usd is None else ''}")
    if run.latency_p50 is not None:
        parts.append(f"latency p50 {duration(run.latency_p50)}, p95 {duration(run.latency_p95)}")
    return " · ".join([*parts, f"took {duration(run.seconds)}"])


def note_lines(result: SuiteResult) -> list[str]:
    """What a reader must know before believing the score."""
    notes = list(result.notes)
    if result.fallbacks:
        fell = count(result.fallbacks, "case")
        notes.append(f"{fell} went to another model, because the provider of the first failed.")
    if result.trust:
        from evalship.reports.judges import trust_lines

        notes += trust_lines(result)
    return notes


def got(case: CaseResult) -> str:
    """What came back, tool calls included."""
    calls = [call.get("function") or {} for call in case.tool_calls]
    called = [f"{call.get('name')}({call.get('arguments') or ''})" for call in calls]
    return " ".join([case.output, *called] if case.output else called)
