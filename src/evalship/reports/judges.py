"""What every report says about a run's judges, in plain text."""

from evalship.evals import SuiteResult
from evalship.evals.judges.agreement import Trust
from evalship.reports.numbers import count, interval, money, percent


def trust_lines(result: SuiteResult) -> list[str]:
    """What the judges cost, and how far each agrees with people's labels."""
    spent = f"Judges: {count(result.judge_calls, 'call')}, cost {money(result.judge_cost_usd)}"
    if result.judge_calls_saved:
        saved = count(result.judge_calls_saved, "call")
        spent += f"; {saved} saved on cases that had failed already"
    lines = [f"{spent}."]
    for entry, audited in zip(result.trust, audit_lines(result.trust, result.path), strict=True):
        lines.append(audited)
        if entry.corrected_score is not None and entry.corrected_interval:
            lines.append(
                f"Corrected for that judge's errors, {percent(entry.corrected_score)} of cases "
                f"pass (95% interval {interval(entry.corrected_interval)})."
            )
    return lines


def audit_lines(trust: list[Trust], path: str | None) -> list[str]:
    """For each judge, whether anyone has checked it."""
    command = f"`evalship audit {path}`" if path else "`evalship audit` on a suite file"
    return [_audit_line(entry, command) for entry in trust]


def _audit_line(entry: Trust, command: str) -> str:
    judge, audit = f'Judge "{entry.name}"', entry.audit
    if entry.outdated:
        labels = count(entry.outdated, "label")
        return f"{judge} is not audited since it changed. {command} re-scores it on {labels}."
    if audit is None:
        return f"{judge} is not audited. Check it with {command}."
    return (
        f"{judge}: {percent(audit.agreement)} agreement with {count(audit.labelled, 'label')} "
        f"(95% interval {interval(audit.agreement_interval)}, κ {kappa(audit.kappa)})."
    )


def kappa(value: float | None) -> str:
    return "undefined" if value is None else f"{value:z.2f}"
