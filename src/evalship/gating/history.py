"""What a change recorded since another commit, so that a reviewer sees each accepted loss."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evalship.cases import Case, Needs, read_cases
from evalship.core.errors import UsageError
from evalship.core.jsontext import as_text
from evalship.core.request import listed
from evalship.evals import CaseResult, GateResult, Loss
from evalship.gating.baseline import Baseline, Record
from evalship.gating.commit import Commit, scratch_folder
from evalship.gating.inventory import edits
from evalship.gating.tally import Tally
from evalship.suite import GateSettings, Sources, Suite, SuiteSettings, validate
from evalship.suite.prompt import Prompt


class OldSuite(NamedTuple):
    gate: GateSettings
    critical: list[Case]
    prompt: Prompt | None
    patterns: list[str]  # What its `cases` names.


def old_suite(base: Commit, suite: Suite, files: Iterable[Path]) -> OldSuite | None:
    """The suite at a commit, read without running its code. None if it is new.

    `files` are those that it reads today. Most often it read no others, so no more are copied.
    """
    assert suite.path is not None
    with scratch_folder() as scratch:
        root = base.check_out(scratch, files)
        if not (path := root / base.name(suite.path)).exists() and not path.is_symlink():
            return None
        with suppress(UsageError):
            old = _read(path, root)
            if old.prompt and old.patterns == _patterns(suite.sources, base.root):
                return old
        try:
            return _read(path, base.check_out(scratch))
        except UsageError as error:
            raise UsageError(error.message.replace(f"{root}{os.sep}", "")) from None


def _read(path: Path, root: Path) -> OldSuite:
    sources = Sources(path, {})
    settings = validate(sources.data, SuiteSettings, sources.where)
    cases = read_cases(
        settings.cases,
        folder=sources.folder("cases"),
        columns=settings.columns,
        document=sources.document("cases"),
        recorded=settings.target.column if settings.target else None,
        needs=Needs(is_read=lambda _: False),
    )
    critical, prompt = [case for case in cases if case.critical], None
    with suppress(UsageError):  # Its file may be one that git does not track.
        prompt = Prompt(settings.prompt, sources.folder("prompt"), sources.where)
    return OldSuite(settings.gate, critical, prompt, _patterns(sources, root))


def _patterns(sources: Sources, root: Path) -> list[str]:
    folder, entries = sources.folder("cases").resolve(), listed(sources.data.get("cases"))
    return [os.path.relpath(folder / entry, root) for entry in entries if isinstance(entry, str)]


def compare_baselines(
    gate: GateResult,
    earlier: Baseline,
    baseline: Baseline,
    cases: Sequence[CaseResult],
    broke: Collection[str] = (),
) -> None:
    """Add to a gate what its baseline has gained and given up since an earlier one."""
    gate.given_up = losses(earlier, baseline, cases, broke)
    was, now = earlier.fingerprint, baseline.fingerprint
    found = edits(was.checks | was.judges, now.checks | now.judges)
    gate.checks_given_up = {name: edit for name, edit in found.items() if edit != "added"}
    gate.reasons = list((Counter(baseline.reasons) - Counter(earlier.reasons)).elements())
    shared = earlier.shared({id: record.digest for id, record in baseline.cases.items()})
    if shared:
        gate.base_score = sum(old.passed.passes / old.passed.runs for old in shared) / len(shared)
    up = {
        old.id for old in shared if not old.passed.passes and baseline.cases[old.id].passed.steady
    }
    gate.gained = [case.id for case in cases if case.id in up and case.passed] if up else []


def loosened(before: GateSettings, now: GateSettings) -> list[str]:
    """The settings that let more through than they did, as in "max_broke 0 → 2"."""
    found = []
    for name in GateSettings.__struct_fields__:
        values = getattr(before, name), getattr(now, name)
        unset = -1 if name == "tolerance" else float("inf")
        old, new = (unset if value is None else value for value in values)
        if new < old if name == "runs" else new > old:
            found.append(f"{name} {' → '.join(as_text(value) or 'unset' for value in values)}")
    return found


def no_longer_critical(before: Sequence[Case], now: Iterable[Case]) -> Mapping[str, Case]:
    critical = [case for case in now if case.critical]
    ids, inputs = {case.id for case in critical}, {as_text(case.given) for case in critical}
    return {c.id: c for c in before if c.id not in ids and as_text(c.given) not in inputs}


def losses(
    before: Baseline, after: Baseline, cases: Iterable[CaseResult] = (), broke: Collection[str] = ()
) -> list[Loss]:
    """The cases that `broke` or are clearly worse, each with its first failure among `cases`."""
    found = (_loss(old, after.cases.get(id), id in broke) for id, old in before.cases.items())
    lost = {loss.id: loss for loss in found if loss}
    for case in cases if lost else ():
        if (loss := lost.get(case.id)) and not loss.reason:
            loss.input, loss.expect = case.input, case.expect
            if case.answered:
                loss.output, loss.reason = case.output, case.reason
    return sorted(lost.values(), key=lambda loss: loss.kind != "worse")


def _loss(old: Record, new: Record | None, broke: bool) -> Loss | None:
    if new is None or new.digest != old.digest:
        was = old.passed
        if not was.passes:
            return None
        if new is None:
            return Loss(id=old.id, kind="removed", before=was.total)
        return Loss(id=old.id, kind="edited", before=was.total, now=new.passed.total)
    parts: list[tuple[str | None, Tally, Tally]] = [(None, old.passed, new.passed)]
    parts += [(name, t, new.checks[name]) for name, t in old.checks.items() if name in new.checks]
    if not new.checks and not new.passed.passes:  # It no longer gives an output to check.
        parts += [(name, t, new.passed) for name, t in old.checks.items()]
    for name, was, now in parts:
        if _is_worse(was, now):
            return Loss(id=old.id, kind="worse", check=name, before=was.total, now=now.total)
    counts = old.passed.total, new.passed.total
    return Loss(id=old.id, kind="worse", before=counts[0], now=counts[1]) if broke else None


def _is_worse(was: Tally, now: Tally) -> bool:
    """Whether a tally is clearly worse. A flaky case's count changes at every recording anyway."""
    if not now.passes:
        return was.steady or 2 * was.passes > was.runs
    if was.always:
        return not now.steady and not now.always
    return was.steady and 4 * now.passes < now.runs
