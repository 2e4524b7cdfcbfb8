import subprocess
import sys
import textwrap

import pytest

from redis_server import RedisServer

PASSWORD = "correct-horse-battery"


@pytest.fixture
def redis(program, free_port, monkeypatch):
    with RedisServer(program("redis-server"), free_port(), PASSWORD) as redis:
        monkeypatch.setenv("EVALSHIP_CACHE_URL", redis.url)
        yield redis


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=pytest.mark.real)])
def either_store(request):
    if request.param == "redis":
        request.getfixturevalue("redis")


@pytest.fixture
def python():
    """Starts a script in another process, with `client` for a client of the scripted model."""
    started = []

    def python(script, *arguments, keys=""):
        start = f"import evalship, sys\nclient = evalship.Client('openai:m', {keys})\n"
        command = [sys.executable, "-c", start + textwrap.dedent(script), *map(str, arguments)]
        pipe = subprocess.PIPE
        started.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True))
        return started[-1]

    yield python
    for process in started:
        with process:
            process.kill()
