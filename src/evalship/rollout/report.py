"""A trial's status for people: in a terminal, and as a page that the viewer serves too."""

from collections.abc import Callable, Iterator
from shlex import quote
from textwrap import wrap
from typing import Any, NamedTuple

from evalship.reports.numbers import duration, money, percent, points, utc
from evalship.reports.text import columns, input_text, line, paint, table
from evalship.rollout import state
from evalship.rollout.evidence import Ignored
from evalship.rollout.figures import Figures
from evalship.rollout.status import Mistake, TrialStatus
from evalship.tracing.trace import Trace

_MISTAKES_TITLE = "What the candidate got wrong"
_TONES = {"better": "good", "no_worse": "good", "worse": "bad", "too_early": "warn"}
_COLOURS = {"good": "green", "bad": "red", "warn": "yellow"}
_IGNORED: dict[Ignored, str] = {
    "cached": "answered from the cache",
    "repeated": "asked before",
    "same_user": "more comparisons of a user, session or run that had one",
    "outage": "in an outage of both sides",
    "cancelled": "cancelled",
}


class Wording(NamedTuple):
    """Text in backticks is something to type."""

    tone: str
    context: str
    headline: str
    detail: str
    next_step: str
    rows: list[list[str]]  # The first is the header.
    notes: list[str]


def _wording(status: TrialStatus, path: str) -> Wording:
    trial = status.trial
    mode = "shadow" if trial.shadow else "canary"
    context = f"{line(trial.suite, 80)}: a {mode} on {percent(trial.share)} of requests"
    if status.restarted_at:
        context += f", restarted at {utc(status.restarted_at)}"
    return Wording(
        _TONES[status.verdict],
        context,
        *_verdict(status),
        _next_step(status, quote(path)),
        _rows(status),
        list(_notes(status)),
    )


def terminal_report(status: TrialStatus, path: str) -> list[str]:
    words = _wording(status, path)
    head, *rows = table(words.rows, "<>>")
    lines = [
        paint(words.context, "dim"),
        paint(f"{words.headline}.", _COLOURS[words.tone]),
        *_wrapped(words.detail),
        *_wrapped(f"Next: {words.next_step}"),
    ]
    if status.present.requests or status.candidate.requests:
        lines += ["", paint(head, "bold"), *rows]
    if status.mistakes:
        lines += ["", paint(_MISTAKES_TITLE, "bold")]
    for mistake in status.mistakes:
        trace = mistake.candidate
        lines.append(f"  {trace.request_id}  {line(fault(trace), columns() - 28)}")
        width = columns() - 16
        lines += [f"    {name:<11}{line(text, width)}" for name, text in texts(mistake)]
    notes = [paint(row, "dim") for note in words.notes for row in _wrapped(note)]
    return lines + [""] * bool(notes) + notes


def rollout_page(status: TrialStatus | None, path: str, **more: Any) -> Iterator[str]:
    from evalship.reports.html.page import render

    words = status and _wording(status, path)
    values = {"title": _MISTAKES_TITLE, "fault": fault, "texts": texts, **more}
    return render("rollout/page.html", status=status, words=words, **values)


def fault(trace: Trace) -> str:
    return f"{trace.outcome}: {trace.reason}" if trace.reason else trace.outcome


def texts(mistake: Mistake) -> list[tuple[str, str]]:
    """What was asked and answered, as far as the traces still have it."""
    trace, present = mistake.candidate, mistake.present
    found = [
        ("input", None if trace.input is None else input_text(trace.input)),
        ("candidate", trace.output),
        ("present", present.output if present else None),
    ]
    return [(name, text) for name, text in found if text]


def _wrapped(text: str) -> list[str]:
    """A command stays on one line, so that it can be copied."""
    parts = text.split("`")
    parts[1::2] = [part.replace(" ", "\0") for part in parts[1::2]]
    rows = wrap("`".join(parts), columns(), break_long_words=False, break_on_hyphens=False)
    return [row.replace("\0", " ") for row in rows]


def _verdict(status: TrialStatus) -> tuple[str, str]:
    reason, margin = f"{status.reason[0].upper()}{status.reason[1:]}.", points(status.margin)
    if status.verdict == "worse":
        if not status.stopped_at:
            return "The candidate is worse", reason
        when = f"It has had no traffic since {utc(status.stopped_at)}."
        return "The candidate is worse, and was stopped", f"{reason} {when}"
    if status.verdict == "better":
        return "The candidate is better", reason
    if status.verdict == "no_worse":
        return f"The candidate is no worse: a rise of {margin} in failures is ruled out", reason
    more, headline = status.more_requests, "Too early to tell"
    if more:
        headline += f": the candidate needs about {more:,} more requests"
    if not status.candidate.requests:
        return headline, _no_traffic(status)
    if status.measure == "cache":
        return headline, (
            "The present version answered its easier requests from the cache. With those counted, "
            f"a rise of {margin} is not ruled out."
        )
    if more:
        return headline, f"So far, {status.reason}."
    if status.measure == "judges":
        return headline, "The judges have not yet given verdicts on both sides' replies."
    return headline, "None of the requests so far could be compared."


def _no_traffic(status: TrialStatus) -> str:
    trial, text = status.trial, "It has had none yet."
    if status.present.requests:
        return text
    for other in (watcher.trial for watcher in state.latest_trials()):
        if other.suite == trial.suite and other.id != trial.id:
            mode = "a shadow" if other.shadow else "a canary"
            return (
                f"{text} What was last served is {other.present}, with {other.candidate} as {mode}."
                f" These files are {trial.present} and {trial.candidate}."
            )
    return text


def _next_step(status: TrialStatus, path: str) -> str:
    trial = status.trial
    if status.verdict == "worse":
        restart = f"`evalship rollout {path} --restart`"
        return f"fix the candidate; a new version starts afresh. If the cause is gone, {restart}"
    if status.verdict != "too_early":
        if trial.shadow:
            return "remove `shadow: true`, so that some users get the candidate's replies."
        return (
            f"release it. Move the change into {path}, remove `candidate`, and run "
            f"`evalship baseline {path} --update`"
        )
    if not (status.present.requests or status.candidate.requests):
        return "serve this suite, and look again. This must read the same traces as the server."
    if status.measure == "cache":
        return "wait for requests that the cache has not seen, or clear the cache and `--restart`"
    if status.measure == "judges":
        return "look again later. A higher `sample` for the judges gets there sooner."
    return "look again later." + " A higher `share` gets there sooner." * (
        trial.share < (1 if trial.shadow else 0.5)
    )


def _rows(status: TrialStatus) -> list[list[str]]:
    trial, sides = status.trial, (status.present, status.candidate)

    def row(name: str, cell: Callable[[Figures], str]) -> list[str]:
        return [name, *map(cell, sides)]

    rows = [
        ["", "present", "candidate"],
        ["version", trial.present, trial.candidate],
        row("requests", lambda it: f"{it.requests:,}"),
        row("failures", lambda it: _share(it.failures, it.requests)),
    ]
    for outcome in status.candidate.outcomes | status.present.outcomes:
        rows.append([f"\xa0\xa0{outcome}", *(f"{it.outcomes.get(outcome, 0):,}" for it in sides)])
    if status.ignored:
        rows.append(row("fresh requests", lambda it: f"{it.fresh:,}"))
        rows.append(row("\xa0\xa0failed", lambda it: _share(it.fresh_failures, it.fresh)))
    if any(it.judged for it in sides):
        rows.append(row("judges failed", lambda it: f"{it.judged_wrong:,} of {it.judged:,}"))
    if any(it.flagged for it in sides):
        rows.append(row("flagged", lambda it: _share(it.flagged, it.requests)))
    return [
        *rows,
        row("cost per 1,000", _cost),
        row("latency p50", lambda it: duration(it.latency_p50)),
        row("latency p95", lambda it: duration(it.latency_p95)),
    ]


def _share(part: int, whole: int) -> str:
    return f"{part:,} ({percent(part / whole)})" if whole else "0"


def _cost(side: Figures) -> str:
    each = side.cost_per_request_usd
    return money(each and 1000 * each) if side.requests > side.cached else "–"


def _notes(status: TrialStatus) -> Iterator[str]:
    terms, sides = status.terms, (status.present, status.candidate)
    if not (terms.has_guards or terms.has_judges or any(it.flagged for it in sides)):
        yield (
            "This suite has no guard, sampled judge or flag, so only errors, cost and latency can "
            "be compared. A wrong answer goes unseen."
        )
    if status.ignored:
        parts = ", ".join(f"{number:,} {_IGNORED[why]}" for why, number in status.ignored.items())
        yield f"The verdict rests on fresh evidence, and leaves out: {parts}."
    if not status.candidate.requests:
        return
    if terms.max_cost_increase is None and terms.max_latency_increase is None:
        yield "Cost and latency decide nothing, since the suite's `gate` does not limit them."
    elif terms.max_cost_increase is not None and None in (it.cost_per_request_usd for it in sides):
        yield "The gate limits cost, but a model has no price, so cost may not have been compared."
