"""The semantic cache's questions. Their replies live only in the exact cache.

questions      what a store of questions does
sqlite, redis  the two stores
index          a store's vectors in memory, to find the nearest
"""

from pathlib import Path

from evalship.cache.link import Link, link_for
from evalship.cache.semantic.questions import Questions
from evalship.cache.semantic.redis import RedisQuestions
from evalship.cache.semantic.sqlite import SqliteQuestions
from evalship.core.settings import CacheSettings
from evalship.core.store import home

_stores: dict[Path | Link, Questions] = {}


def open_questions(settings: CacheSettings) -> Questions:
    """The one store of this process for a home folder or a Redis server. It does no I/O."""
    place = link_for(settings) or home()
    made = RedisQuestions(place) if isinstance(place, Link) else SqliteQuestions(place)
    return _stores.setdefault(place, made)


def clear(settings: CacheSettings) -> int:
    """Forget every question, and say how many there were. Blocks, and raises StoreError."""
    return open_questions(settings).clear()
