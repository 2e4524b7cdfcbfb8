"""The semantic cache: answering a question with the reply to an earlier one that means the same."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from evalship.cache import open_cache, request_key
from evalship.core.errors import WarnOnce
from evalship.core.jsontext import Json, as_text, encode
from evalship.core.messages import text_of
from evalship.core.request import Request
from evalship.core.settings import CacheSettings, SemanticSettings
from evalship.providers.embedder import EMBEDDER
from evalship.semantic.matching import (
    MOST_CHARACTERS,
    NEAR,
    Ask,
    Busy,
    Matcher,
    difference,
    vector_of,
    worker,
)
from evalship.semantic.store import Entry, open_questions

_MOST_VERIFIED = 2  # Of a lookup's neighbours, since verifying takes most of its time.
_PATIENCE_SECONDS = 30.0  # For the models to load, counted from the first lookup.
_REST_SECONDS = 60.0  # After they failed to.


class SemanticCache:
    """Nothing here fails a request: whatever goes wrong is a miss, and one warning."""

    def __init__(self, settings: CacheSettings, ask: Ask | None) -> None:
        semantic = settings.semantic
        self._matcher = Matcher(SemanticSettings() if isinstance(semantic, bool) else semantic, ask)
        self._questions = open_questions(settings)
        self._replies = open_cache(settings)
        self._ttl = settings.ttl
        self._ready = False
        self._warn = WarnOnce()
        self._patient_until = self._resting_until = 0.0

    async def prepare(self) -> None:
        """Download and load the models now. Raises CannotMeasure if they cannot be had."""
        await asyncio.to_thread(self._load)

    async def find(self, identity: bytes, request: Request) -> tuple[bytes, str] | None:
        """The cache key and the question of an earlier reply that answers this request too."""
        with self._missing():
            if (question := question_in(request)) is None:
                return None
            scope = scope_of(identity, request, question)
            looking = asyncio.wrap_future(worker().start("lookup", self._near, scope, question))
            await asyncio.wait([looking], timeout=self._patience())
            verified = 0
            for key, earlier in looking.result() if looking.done() else ():
                if verified == _MOST_VERIFIED:
                    break
                # A reply that was flagged or evicted must not hide one that is still there.
                if (await self._replies.get(key, self._ttl)).completion:
                    verified += 1
                    if self._matcher.is_sure(await self._matcher.verify(earlier, question)):
                        return key, earlier
        return None

    def add(self, identity: bytes, request: Request, key: bytes) -> None:
        """Remember the question that the reply under `key` answers. Returns at once."""
        with self._missing():
            if (question := question_in(request)) is not None:
                scope = scope_of(identity, request, question)
                worker().start("write", self._store, scope, question, key, time.time() + self._ttl)

    def _near(self, scope: bytes, question: str) -> list[tuple[bytes, str]]:
        with self._missing():
            from evalship.semantic.index import index_of

            self._load()
            if vector := vector_of(question):
                near = index_of(self._questions).near(scope, vector, NEAR)
                return [(key, text) for key, text in near.items() if not difference(text, question)]
        return []

    def _store(self, scope: bytes, question: str, key: bytes, expires: float) -> None:
        with self._missing():
            self._load()
            if (vector := vector_of(question)) and expires > time.time():
                self._questions.add(scope, Entry(key, expires, vector), question)

    def _load(self) -> None:
        if time.monotonic() < self._resting_until:
            raise Busy
        try:
            self._matcher.load()
        except Exception:
            self._resting_until, self._patient_until = time.monotonic() + _REST_SECONDS, -1
            raise
        self._ready = True

    def _patience(self) -> float:
        """Requests wait for models that are on disk, but not through a long download."""
        if self._ready:
            return _PATIENCE_SECONDS
        self._patient_until = self._patient_until or time.monotonic() + _PATIENCE_SECONDS
        return self._patient_until - time.monotonic()

    @contextmanager
    def _missing(self) -> Iterator[None]:
        try:
            yield
        except (Busy, UnicodeEncodeError):  # The second is half of a surrogate pair.
            pass
        except Exception as error:
            self._warn(f"going on without the semantic cache: {error}")


def question_in(request: Request) -> str | None:
    """What the user typed in the last turn, without the prompt around it if that can be told."""
    turns = request.body.get("messages")
    if not turns or turns[-1].get("role") != "user":
        return None
    turn = text_of(turns[-1].get("content"))
    typed = request.user_text
    if isinstance(request.input, dict) and len(request.input) == 1:
        typed = as_text(*request.input.values())
    question = typed if typed in turn else turn
    return question if question.strip() and len(question) <= MOST_CHARACTERS else None


def scope_of(identity: bytes, request: Request, question: str) -> bytes:
    """A hash of all of a request but the question in its last turn."""
    body = _without(question, request.body, "messages")
    native = request.native and replace(
        request.native, body=_without(question, request.native.body, "messages", "input")
    )
    # What was retrieved and set counts even where the prompt does not show it.
    beside = {name: None if value == question else value for name, value in request.vars.items()}
    unseen = {"embedder": EMBEDDER.revision, "vars": beside, "context": request.context}
    return request_key(identity, replace(request, body=body, native=native), unseen=unseen)


def _without(question: str, body: Json, *fields: str) -> Json:
    """A body whose last turn has been cut open where the question was."""
    for field in fields:
        if turns := body.get(field):
            *history, last = turns if isinstance(turns, list) else [turns]
            return {**body, field: [history, encode(last).split(encode(question)[1:-1])]}
    return body
