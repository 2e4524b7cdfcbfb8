"""`traces --erase`: erasing one user from the traces, the caches and the stored questions."""

from argparse import Namespace
from pathlib import Path

from evalship.cache import RedisConnection, cache_at, redis_for
from evalship.commands.output import Reports
from evalship.core.environment import UnsetVariable, expand
from evalship.core.errors import UsageError
from evalship.core.runtime import flush_all
from evalship.core.settings import CacheSettings
from evalship.core.store import StoreError, home
from evalship.pipeline.caching import keys_in
from evalship.production.location import suites_here
from evalship.reports.numbers import count
from evalship.reports.text import harmless
from evalship.review.queue import erase_items
from evalship.semantic.store import questions_at
from evalship.suite import Sources
from evalship.tracing.erasure import UsersTraces
from evalship.tracing.identity import id_digest
from evalship.tracing.queries import FORMAT
from evalship.tracing.sqlite import SqliteStore
from evalship.tracing.store import open_store

_FILTERS = "ids since until outcome suite model route session evals failed flagged search"
_BEYOND_REACH = (
    "other machines' caches and spools: run this there too, with the id",
    "cases that were promoted from these traces, and stored runs and reports of them",
    "the cases, labels and sheets that `evalship review` has written",
    "exports: files from --json and --html, and spans sent to OpenTelemetry",
    "reports of compare --traces, in files and in the logs and summaries of CI",
    "requests in flight, and traces that wait in another process for the store",
    "backups, and what providers keep",
)


def erase(args: Namespace) -> int:
    user = _user(args)
    with Reports(args) as reports:
        try:
            counts, places, unreached = _erase(user)
        except StoreError as error:
            raise StoreError(f"{error} The erasure is not complete: run it again.") from error
        traces, replies, questions = (counts[it] for it in ("traces", "replies", "questions"))
        said = (
            f"Erased {count(traces, 'trace')}, {count(replies, 'cached reply', 'cached replies')} "
            f"and {count(questions, 'cached question')}"
            if any(counts.values())
            else "Found nothing of that user's"
        )
        lines = [f"{said} in {' and '.join(places)}."]
        if queued := counts.get("queued"):
            lines.append(f"Erased {count(queued, 'request')} from the queue of `evalship review`.")
        lines += ["", "This cannot reach:"]
        reports.show(map(harmless, [*lines, *(f"  - {one}" for one in unreached)]))
        reports.json({"format": FORMAT, "erased": counts, "in": places, "unreached": unreached})
    return 0


def _user(args: Namespace) -> str:
    if not args.user:
        raise UsageError("--erase needs --user: the id, or the hash that traces show.")
    for name in _FILTERS.split():
        if getattr(args, name) not in (None, False, []):
            option = "the trace's id" if name == "ids" else f"--{name}"
            raise UsageError(
                f"--erase takes all that a user has, never a part, so leave out {option}. "
                "Nothing was erased."
            )
    return str(args.user.encode(errors="replace").decode())


def _erase(user: str) -> tuple[dict[str, int], list[str], list[str]]:
    """What was erased, where, and what is out of reach."""
    flush_all()
    store, unreached = open_store(), list(_BEYOND_REACH)
    stores = [store, SqliteStore(store.path)] if store.is_shared else [store]
    places = [str(home())]
    if store.is_shared:
        places.append(store.name)
        unreached.append("PostgreSQL's write-ahead log, backups, and deleted rows until a vacuum")
    # A child process may have left a spool before any process made the file.
    found = [UsersTraces(it, user) for it in stores if it.exists() or _has_spool()]
    receipts = [keys_in(receipt) for traces in found for receipt in traces.receipts]
    served, asked = {key for keys in receipts for key in keys}, {keys[-1] for keys in receipts}
    counts = {"traces": len({id for it in found for id in it.ids}), "replies": 0, "questions": 0}
    own = id_digest(user)
    # An item outlives its trace, so it is also found by its user's hash.
    if queued := erase_items({user, *(name for it in found for name in (*it.ids, *it.forms))}):
        counts["queued"] = queued

    # The caches go first, since only the traces say which of others' replies were served again.
    caches: list[Path | RedisConnection] = [home(), *_redises(unreached)]
    for place in caches:
        cache, questions = cache_at(place), questions_at(place)
        stored, owners = questions.stored(), cache.owners()
        asked.update(
            key
            for key, owner in owners.items()
            if owner and (owner == own or any(it.has_hash_of(owner) for it in found))
        )
        theirs = owners.keys() & (asked | served)
        cache.erase(theirs)
        # A question whose reply is gone has no owner to go by, and no use either.
        unanswered = set(stored).difference(owners.keys() - theirs)
        questions.erase(unanswered)
        counts["replies"] += len(theirs)
        counts["questions"] += len(unanswered)
        if isinstance(place, RedisConnection):
            places.append(place.location)
            unreached.append(
                f"the files and replicas of {place.location}, until they are rewritten"
            )
    for traces in found:
        traces.erase(lambda receipt: keys_in(receipt)[0] in asked)
    if _has_spool("traces-*"):
        unreached.append(f"traces that wait in {home()} for a database: set its URL, and run this")
    return counts, places, unreached


def _has_spool(name: str = "traces") -> bool:
    return any(any(home().glob(f"{name}.spool{end}")) for end in ("", ".*"))


def _redises(unreached: list[str]) -> list[RedisConnection]:
    """The environment's, and those of the suites here and under evals/."""
    urls: list[str | None] = [None]
    for path in suites_here():
        try:
            if url := Sources(path, {}).cache_url:
                expand(url)
                urls.append(url)
        except (UsageError, UnsetVariable) as error:
            unreached.insert(0, f"any Redis that {path} names: {error}")
    return list(dict.fromkeys(filter(None, (redis_for(CacheSettings(url=url)) for url in urls))))
