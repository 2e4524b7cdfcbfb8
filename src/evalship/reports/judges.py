"""What every report says about a run's judges, in plain text."""

from evalship.evals.audit.trust import Trust
from evalship.evals.result import SuiteResult
from evalship.reports.numbers import count, interval, money, percent


def trust_lines(result: SuiteResult) -> list[str]:
    if not result.trust:
        return []
    spent = f"Judges: {count(result.judge_calls, 'call')}, cost {money(result.judge_cost_usd)}"
    if result.judge_calls_saved:
        spent += (
            f"; {count(result.judge_calls_saved, 'call')} saved on cases that had failed already"
        )
    command = (
        f"`evalship audit {result.path}`" if result.path else "`evalship audit` on a suite file"
    )
    return [f"{spent}.", *(line for entry in result.trust for line in _lines(entry, command))]


def _lines(entry: Trust, command: str) -> list[str]:
    judge, audit = f'Judge "{entry.name}"', entry.audit
    if entry.outdated:
        labels = count(entry.outdated, "label")
        return [f"{judge} is not audited since it changed. {command} re-scores it on {labels}."]
    if audit is None:
        return [f"{judge} is not audited. Check it with {command}."]
    lines = [
        f"{judge}: {percent(audit.agreement)} agreement with {count(audit.labelled, 'label')} "
        f"(95% interval {interval(audit.agreement_interval)}, κ {kappa(audit.kappa)})."
    ]
    if entry.corrected_score is not None and entry.corrected_interval:
        lines.append(
            f"Corrected for that judge's errors, {percent(entry.corrected_score)} of cases pass "
            f"(95% interval {interval(entry.corrected_interval)})."
        )
    return lines


def kappa(value: float | None) -> str:
    return "undefined" if value is None else f"{value:z.2f}"
