"""What replicas agree on about a trial, in the trace store's table `state`, which never expires."""

import time

import msgspec
from msgspec import Struct

from evalship.core.jsontext import encode
from evalship.rollout.evidence import Measure, Terms
from evalship.rollout.trial import Trial
from evalship.tracing.engine import TraceStore
from evalship.tracing.queries import select

_CANDIDATE = "rollout of "  # The name of a `Standing`: this, and the candidate's version.
_TRIAL = "rollout trial "  # The name of a `Watcher`: this, and the trial's id.


class Stop(Struct, frozen=True):
    time: float
    measure: Measure
    reason: str  # A clause with both sides' figures, since the traces will expire.


class Standing(Struct, frozen=True):
    """When one version of a suite's candidate was last restarted, and whether it is stopped."""

    since: float = 0.0  # The last restart. Earlier requests are no evidence.
    stop: Stop | None = None


class Watcher(Struct, frozen=True):
    """Which process judges a trial. It also describes the trial to those who have no suite file."""

    trial: Trial
    terms: Terms
    process: str
    seen: float


def read(store: TraceStore, trial: Trial) -> tuple[Standing, Watcher | None]:
    names = [_CANDIDATE + trial.candidate, _TRIAL + trial.id]
    with store as db:
        query = "SELECT name, value FROM state WHERE suite = ? AND name IN (?, ?)"
        found = dict(db.execute(query, [trial.suite, *names]).fetchall())
    standing, watcher = map(found.get, names)
    return (
        msgspec.json.decode(standing or "{}", type=Standing),
        msgspec.json.decode(watcher or "null", type=Watcher | None),
    )


def record_stop(store: TraceStore, trial: Trial, old: Standing, stop: Stop) -> bool:
    """Fails if the candidate was stopped or restarted since `old` was read."""
    return _swap(store, trial.suite, _CANDIDATE + trial.candidate, old, Standing(old.since, stop))


def restart(store: TraceStore, trial: Trial) -> None:
    name = _CANDIDATE + trial.candidate
    while not _swap(store, trial.suite, name, read(store, trial)[0], Standing(time.time())):
        pass


def take_turn(store: TraceStore, old: Watcher | None, new: Watcher) -> bool:
    """Fails if another process has taken or renewed its turn since `old` was read."""
    return _swap(store, new.trial.suite, _TRIAL + new.trial.id, old, new)


def latest_trials() -> list[Watcher]:
    """For each suite, the trial that last had traffic. The latest comes first."""
    rows = select("SELECT value FROM state WHERE name LIKE ?", [f"{_TRIAL}%"])
    found = (msgspec.json.decode(value, type=Watcher) for (value,) in rows)
    latest = {one.trial.suite: one for one in sorted(found, key=lambda one: one.seen)}
    return sorted(latest.values(), key=lambda one: -one.seen)


def stops(since: float, until: float) -> list[tuple[str, str, Stop]]:
    """Each suite, version and stop that came in a period, or still kept traffic away in it."""
    in_force = {(it.trial.suite, it.trial.candidate) for it in latest_trials() if it.seen >= since}
    query = "SELECT suite, name, value FROM state WHERE name LIKE ?"
    found = []
    for suite, name, value in select(query, [f"{_CANDIDATE}%"]):
        version = name.removeprefix(_CANDIDATE)
        stop = msgspec.json.decode(value, type=Standing).stop
        if stop and stop.time <= until and (stop.time >= since or (suite, version) in in_force):
            found.append((suite, version, stop))
    return sorted(found, key=lambda one: -one[2].time)


def _swap(store: TraceStore, suite: str, name: str, old: object, new: object) -> bool:
    """One statement, so that it needs no lock that the fleet's writers would wait for."""
    query = """INSERT INTO state VALUES (?, ?, ?)
        ON CONFLICT (suite, name) DO UPDATE SET value = excluded.value WHERE state.value = ?"""
    with store as db:
        values = [suite, name, encode(new).decode(), encode(old).decode()]
        return db.execute(query, values).rowcount > 0
