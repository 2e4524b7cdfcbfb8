import json
import os
import re
import shutil
import socket
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from evalship.core.runtime import flush_all
from postgres import Postgres, programs
from scripted import Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

SHARED = Path(os.environ.get("EVALSHIP_TEST_DATA") or Path(__file__).parents[2] / "shared/data")
OUTSIDE = re.compile(
    r"(?i).*_(API_KEY|BASE_URL|ENDPOINT|PROXY)|(GITHUB|OTEL|EVALSHIP|AWS)_.*|.*_COLOR"
)


def missing(what):
    """Skip on a laptop that lacks something, but never in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Each test starts in an empty folder, with no key that could reach a hosted model."""
    for name in filter(OUTSIDE.fullmatch, list(os.environ)):
        monkeypatch.delenv(name)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def data():
    """The folder of public test data, read in place."""
    if not SHARED.is_dir():
        missing(SHARED)
    return SHARED


@pytest.fixture(scope="session")
def program():
    """Finds an installed program by name."""
    return lambda name: shutil.which(name) or missing(name)


@pytest.fixture(scope="session")
def free_port():
    def find():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return listener.getsockname()[1]

    return find


@pytest.fixture(scope="session")
def until():
    """Waits for a condition that must come true."""

    def until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.02)

    return until


@pytest.fixture
def server(project, monkeypatch):
    """A scripted model, which every `openai:` model reaches."""
    server = Server()
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    yield server
    server.close()


@pytest.fixture(scope="session")
def postgres_server():
    if not programs():
        missing("PostgreSQL")
    server = Postgres("fsync=off")
    yield server
    server.close()


@pytest.fixture
def postgres(project, postgres_server, monkeypatch):
    """An empty PostgreSQL database, which all traces go to."""
    monkeypatch.setenv("EVALSHIP_TRACES_URL", postgres_server.database())
    yield postgres_server
    postgres_server.start()  # The test may have stopped it.
    flush_all("traces")
    name = postgres_server.url.rpartition("/")[2]
    postgres_server.sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
        f"WHERE datname = '{name}' AND pid != pg_backend_pid()"
    )


def pytest_generate_tests(metafunc):
    if "engine" in metafunc.fixturenames:
        engines = ["sqlite", pytest.param("postgres", marks=pytest.mark.real)]
        is_for_one = metafunc.definition.get_closest_marker("sqlite")
        metafunc.parametrize("engine", engines[:1] if is_for_one else engines, indirect=True)


@pytest.fixture
def engine(request, project):
    """Runs a test on each engine of the trace store, unless it is marked `sqlite`."""
    if request.param == "postgres":
        request.getfixturevalue("postgres")
    return request.param


@pytest.fixture
def write(project):
    """Writes a file in the project: text is dedented, and rows become JSON lines."""

    def write(name, content):
        path = project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        elif isinstance(content, dict):
            content = json.dumps(content, indent=1)
        if isinstance(content, str):
            content = textwrap.dedent(content).lstrip("\n").encode()
        path.write_bytes(content)
        return path

    return write


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def suite(self):
        return self.json["suites"][0]


@pytest.fixture
def cli(capfd):
    """Runs the command line in this process: `cli("run", "a.eval.yaml", "--json", "-").suite`."""
    from evalship.cli.main import main

    def cli(*arguments):
        capfd.readouterr()
        code = main([str(argument) for argument in arguments])
        return Ran(code, *capfd.readouterr())

    return cli
