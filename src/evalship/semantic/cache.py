"""What the pipeline calls: finding an earlier question that matches, and adding a new one."""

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
from evalship.semantic.differences import difference
from evalship.semantic.matching import (
    MAX_CHARACTERS,
    MIN_COSINE,
    Busy,
    Matcher,
    Send,
    vector_of,
    worker,
)
from evalship.semantic.store import Entry, open_questions

_MAX_VERIFIED = 2  # Candidates per lookup, since verifying takes most of a lookup's time.
_TIMEOUT_SECONDS = 30.0
_RETRY_SECONDS = 60.0  # How long to wait before trying again to load models that failed.


class SemanticCache:
    """It never fails a request: any error is a miss, and the first is logged."""

    def __init__(self, settings: CacheSettings, send: Send | None) -> None:
        semantic = settings.semantic
        self._matcher = Matcher(
            SemanticSettings() if isinstance(semantic, bool) else semantic, send
        )
        self._questions = open_questions(settings)
        self._replies = open_cache(settings)
        self._ttl = settings.ttl
        self._ready = False
        self._warn = WarnOnce()
        self._load_deadline = self._retry_at = 0.0

    async def prepare(self) -> None:
        """Download and load the models now. Raises CannotMeasure if that fails."""
        await asyncio.to_thread(self._load)

    async def find(self, identity: bytes, request: Request) -> tuple[bytes, str] | None:
        """The cache key and the question of an earlier reply that answers this request too."""
        with self._errors_as_misses():
            if (question := _question_in(request)) is None:
                return None
            partition = partition_of(identity, request, question)
            search = asyncio.wrap_future(
                worker().start("lookup", self._candidates, partition, question)
            )
            await asyncio.wait([search], timeout=self._timeout())
            verified = 0
            for key, earlier in search.result() if search.done() else ():
                if verified == _MAX_VERIFIED:
                    break
                # A reply that was flagged or evicted must not hide one that is still there.
                if (await self._replies.get(key, self._ttl)).completion:
                    verified += 1
                    confidence = await self._matcher.verify(earlier, question, request.scope.user)
                    if self._matcher.is_sure(confidence):
                        return key, earlier
        return None

    def add(self, identity: bytes, request: Request, key: bytes) -> None:
        """Remember the question that the reply under `key` answers. Returns at once."""
        with self._errors_as_misses():
            if (question := _question_in(request)) is not None:
                partition = partition_of(identity, request, question)
                worker().start(
                    "write", self._store, partition, question, key, time.time() + self._ttl
                )

    def _candidates(self, partition: bytes, question: str) -> list[tuple[bytes, str]]:
        with self._errors_as_misses():
            from evalship.semantic.index import index_of

            self._load()
            if vector := vector_of(question):
                near = index_of(self._questions).near(partition, vector, MIN_COSINE)
                return [(key, text) for key, text in near.items() if not difference(text, question)]
        return []

    def _store(self, partition: bytes, question: str, key: bytes, expires: float) -> None:
        with self._errors_as_misses():
            self._load()
            if (vector := vector_of(question)) and expires > time.time():
                self._questions.add(partition, Entry(key, expires, vector), question)

    def _load(self) -> None:
        if time.monotonic() < self._retry_at:
            raise Busy
        try:
            self._matcher.load()
        except Exception:
            self._retry_at, self._load_deadline = time.monotonic() + _RETRY_SECONDS, -1
            raise
        self._ready = True

    def _timeout(self) -> float:
        """How long a lookup may wait.

        Until the models are loaded, all lookups share one deadline. So requests wait while models
        are read from disk, but not all through a long download.
        """
        if self._ready:
            return _TIMEOUT_SECONDS
        self._load_deadline = self._load_deadline or time.monotonic() + _TIMEOUT_SECONDS
        return self._load_deadline - time.monotonic()

    @contextmanager
    def _errors_as_misses(self) -> Iterator[None]:
        try:
            yield
        except (Busy, UnicodeEncodeError):  # The latter: a lone surrogate in the question.
            pass
        except Exception as error:
            self._warn(f"going on without the semantic cache: {error}")


def _question_in(request: Request) -> str | None:
    """What the user typed in the last turn, without the prompt around it where possible."""
    turns = request.body.get("messages")
    if not turns or turns[-1].get("role") != "user":
        return None
    turn = text_of(turns[-1].get("content"))
    typed = request.user_text
    if isinstance(request.input, dict) and len(request.input) == 1:
        typed = as_text(*request.input.values())
    question = typed if typed in turn else turn
    return question if question.strip() and len(question) <= MAX_CHARACTERS else None


def partition_of(identity: bytes, request: Request, question: str) -> bytes:
    """A hash of the request without its question. Only questions with equal hashes can match."""
    body = _without(question, request.body, "messages")
    native = request.native and replace(
        request.native, body=_without(question, request.native.body, "messages", "input")
    )
    # The context and variables count even if the prompt does not use them.
    variables = {name: None if value == question else value for name, value in request.vars.items()}
    extra = {"embedder": EMBEDDER.revision, "vars": variables, "context": request.context}
    return request_key(identity, replace(request, body=body, native=native), extra=extra)


def _without(question: str, body: Json, *fields: str) -> Json:
    """A body, for hashing, whose last turn is replaced by the pieces around the question."""
    for field in fields:
        if turns := body.get(field):
            *history, last = turns if isinstance(turns, list) else [turns]
            return {**body, field: [history, encode(last).split(encode(question)[1:-1])]}
    return body
