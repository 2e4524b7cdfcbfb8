"""The reports of `evalship traces`: a table of traces, one trace in full, and JSON."""

from collections.abc import Iterable, Iterator, Sequence
from textwrap import indent

from evalship.core.jsontext import as_text, encode
from evalship.core.messages import is_chat, text_of
from evalship.core.reply import Attempt, Verdict
from evalship.reports.numbers import count, duration, money, spend, utc
from evalship.reports.terminal import timeline_lines
from evalship.reports.text import columns, harmless, input_text, line, opening, paint, table
from evalship.reports.timeline import timeline
from evalship.tracing.queries import FORMAT, Filter, Trace, count_traces

NO_TEXT = "It has no text: the suite keeps none, or it is expired or damaged."
_MOST_COUNTED = 10_000


def traces_json(traces: Iterable[Trace]) -> Iterator[bytes]:
    """One JSON document, in pieces, so that a large export is never in memory at once."""
    yield b'{"format":%d,"traces":[' % FORMAT
    for number, trace in enumerate(traces):
        yield (b",\n" if number else b"\n") + encode(trace)
    yield b"]}\n"


def traces_table(traces: Sequence[Trace], by: str | None = None) -> list[str]:
    """A row for each trace, in the order given or under a heading for each value of `by`."""
    names = ["user"] * (by != "user" and any(trace.user for trace in traces))
    rows = [["id", "time (UTC)", "outcome", "model", "latency", "cost", *names, "input"]]
    rows += [
        [
            trace.request_id,
            utc(trace.started, "%m-%d %H:%M:%S"),
            _outcome(trace),
            line(trace.model, 32),
            duration(trace.latency),
            cost_of(trace),
            *(line(trace.user or "", 26) for _ in names),
            "input",  # Replaced below, once the room for it is known.
        ]
        for trace in traces
    ]
    head, *starts = table(rows, "<<<<>>", indent="")
    room = max(24, columns() - len(head) + len("input"))
    groups: dict[str | None, list[tuple[Trace, str]]] = {}
    for trace, start in zip(traces, starts, strict=True):
        row = start.removesuffix("input") + opening(asked(trace), room)
        groups.setdefault(_group(trace, by), []).append((trace, row.rstrip()))
    lines = [paint(head, "bold")]
    for name, listed in groups.items():
        if by:
            total = f"{len(listed):,} listed, cost {cost_of(*(trace for trace, _ in listed))}"
            lines += ["", f"{paint(line(name or '(none)'), 'bold')}  {paint(total, 'dim')}"]
        lines += [row for _, row in listed]
    return lines


def asked(trace: Trace) -> str:
    """What stands for a trace in a list: its input, or else its messages or its variables."""
    return input_text(trace.messages or trace.vars or None if trace.input is None else trace.input)


def older(chosen: Filter, last: Trace) -> str:
    """Says how many traces a list that ends with this one has left out."""
    if chosen.search:  # Counting them would mean reading them all.
        return "… and older traces that match."
    number = count_traces(chosen, _MOST_COUNTED + 1, before=last.request_id)
    over = "over " * (number > _MOST_COUNTED)
    return f"… and {over}{count(min(number, _MOST_COUNTED), 'older trace')}."


def trace_facts(trace: Trace) -> dict[str, str]:
    """A name and a value for each fact that this trace has. The viewer shows them too."""
    usage = trace.usage
    facts = {
        "flagged": (trace.note or "yes") if trace.flagged else "",
        "thumbs-up": (trace.note or "yes") if trace.good else "",
        "time": utc(trace.started, "%Y-%m-%d %H:%M:%S UTC"),
        "suite": trace.suite + (f" ({trace.source})" if trace.source != "production" else ""),
        "version": trace.version,
        "user": trace.user,
        "session": trace.session,
        "key": trace.key,
        "trace id": trace.trace_id,
        "model": trace.model,
        "served model": trace.served_model,
        "temperature": "not sent" if trace.temperature is None else f"{trace.temperature:g}",
        "route": trace.route,
        "cache": trace.cache + (f", matched: {trace.matched}" if trace.matched else ""),
        "finish": trace.finish_reason,
        "tokens": f"{usage.input_tokens:,} in, {usage.output_tokens:,} out" if usage else "",
        "cost": money(trace.cost_usd),
        "judges' cost": "" if trace.judge_cost_usd == 0 else money(trace.judge_cost_usd),
        "latency": duration(trace.latency),
        "first word": "" if trace.first_word is None else duration(trace.first_word),
        "chunks": ", ".join(trace.chunk_ids),
    }
    if not trace.attempts and trace.steps:  # No request of ours is in it.
        facts |= dict.fromkeys(("temperature", "route", "cache"))
    return {name: value for name, value in facts.items() if value}


def trace_report(trace: Trace) -> list[str]:
    """The lines that show one trace in full."""
    facts = trace_facts(trace)
    if trace.reason and trace.reason != trace.note:
        facts = {"why": trace.reason, **facts}
    rows = [[paint(name, "dim"), line(value, 2000)] for name, value in facts.items()]
    lines = [f"{paint(trace.request_id, 'bold')}  {_outcome(trace)}", *table(rows)]
    if run := timeline(trace.steps):
        lines += ["", *timeline_lines(run)]
    lines += _section("Attempts", table(list(map(_attempt, trace.attempts)), "><<>"))
    lines += _section("Guards", table(list(map(_verdict, trace.guards))))
    lines += _section("Judges", table(list(map(_verdict, trace.judges))))
    if not trace.has_text:
        return [*lines, "", NO_TEXT]
    variables = table([[line(name, 30), line(value)] for name, value in trace.vars.items()])
    if run and len(trace.steps) > 1:  # The run has shown the rest.
        told = (it.get("content") for it in trace.messages if it["role"] in ("system", "developer"))
        instructions = _section("Instructions", _quoted(*map(text_of, told)))
        return lines + _section("Variables", variables) + instructions
    if not is_chat(trace.input):
        lines += _section("Input", _quoted(trace.input))
    lines += _section("Variables", variables)
    turns = []
    for turn in trace.messages:
        turns.append(paint(f"  {line(turn.get('role'), 30)}", "dim"))
        turns += _quoted(text_of(turn.get("content")), turn.get("tool_calls"))
    lines += _section("Messages", turns)
    return lines + _section("Reply", _quoted(trace.output, trace.tool_calls))


def cost_of(*traces: Trace) -> str:
    """With what sampled judges spent on them."""
    costs = [cost for trace in traces for cost in (trace.cost_usd, trace.judge_cost_usd)]
    return spend(sum(filter(None, costs)), None not in costs)


def attempt_cells(attempt: Attempt) -> tuple[str, str, str]:
    """Its model, how it ended, and how long it took."""
    status = f" ({attempt.status})" if attempt.status and attempt.status != 200 else ""
    return (
        f"{attempt.alias} ({attempt.model})" if attempt.alias else attempt.model,
        attempt.outcome + status,
        "skipped" if attempt.skipped else "cached" if attempt.cached else duration(attempt.latency),
    )


def _group(trace: Trace, by: str | None) -> str | None:
    if by in ("hour", "day"):
        return utc(trace.started, "%Y-%m-%d %H:00 UTC" if by == "hour" else "%Y-%m-%d UTC")
    return getattr(trace, by) if by else ""


def _outcome(trace: Trace) -> str:
    return paint(trace.outcome, "green" if trace.outcome == "ok" else "red")


def _attempt(attempt: Attempt) -> list[str]:
    model, ending, took = attempt_cells(attempt)
    return [f"+{duration(attempt.start)}", line(model, 70), ending, took, line(attempt.reason, 200)]


def _verdict(verdict: Verdict) -> list[str]:
    mark = paint("✓", "green") if verdict.passed else paint("✗", "red")
    return [f"{mark} {line(verdict.name, 40)}", line(verdict.reason, 2000)]


def _section(title: str, lines: list[str]) -> list[str]:
    return ["", paint(title, "bold"), *lines] if lines else []


def _quoted(*values: object) -> list[str]:
    # The bar shows which lines are quoted, so a model's text cannot pose as part of the report.
    texts = (harmless(as_text(value)) for value in values if value)
    return [indent(text, "  │ ", lambda _: True) for text in texts]
