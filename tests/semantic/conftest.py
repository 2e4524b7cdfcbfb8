import pytest

import evalship
from evalship.core.runtime import flush_all
from evalship.semantic.matching import worker


@pytest.fixture
def settle():
    """Waits until every question and reply so far has been stored."""

    def settle():
        worker().start("write", flush_all).result()

    return settle


@pytest.fixture
def client(server, settle):
    """Makes a client with the semantic cache on. Each call to the model gets a new answer."""
    server.reply = lambda call: f"answer {len(server.calls)}"

    def make(model="openai:m", semantic=True, cache=None, **keys):
        return evalship.Client(model, cache={"semantic": semantic, **(cache or {})}, **keys)

    yield make
    settle()


@pytest.fixture
def on_disk(project):
    """Whether any file of the caches holds a text."""
    files = ("questions.db*", "cache.db*")
    return lambda text: any(
        text.encode() in path.read_bytes() for name in files for path in project.rglob(name)
    )
