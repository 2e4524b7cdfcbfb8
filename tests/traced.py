"""Fixtures for the tests that record traces and read them back."""

import time
from itertools import chain

import pytest

import evalship
from evalship.core.runtime import flush_all
from evalship.tracing.store import open_store


@pytest.fixture
def client(server):
    """Makes a client of the scripted model, with no retries and no cache unless asked."""

    def client(model="openai:small", **keys):
        return evalship.Client(model, **{"retries": 0, "cache": {"mode": "off"}, **keys})

    return client


@pytest.fixture
def fail():
    """Asks, expects the request to fail, and returns its id."""

    def fail(client, *input, **more):
        with pytest.raises(evalship.RequestFailed) as failure:
            client.ask(*input, **more)
        return failure.value.request_id

    return fail


@pytest.fixture
def traces(cli):
    """The traces that `evalship traces` finds, newest first."""

    def traces(*arguments):
        flush_all()
        ran = cli("traces", *arguments, "--json", "-")
        assert ran.code == 0, ran.err
        return ran.json["traces"]

    return traces


@pytest.fixture
def failures(cli):
    def failures(*arguments):
        flush_all()
        return cli("failures", *arguments, "--json", "-")

    return failures


@pytest.fixture
def disk(project):
    """Every byte of the trace store, its log and free pages included. In PostgreSQL, every row."""

    def disk():
        flush_all()
        if (store := open_store()).is_shared:
            with store as db:
                tables = db.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'evalship'")
                rows = [row for (name,) in tables for row in db.execute(f"SELECT * FROM {name}")]
            return b" ".join(it if type(it) is bytes else str(it).encode() for it in chain(*rows))
        return b"".join(path.read_bytes() for path in project.glob(".evalship/traces.db*"))

    return disk


@pytest.fixture
def wait_days(monkeypatch):
    def wait_days(days):
        flush_all()
        clock = time.time
        monkeypatch.setattr(time, "time", lambda: clock() + days * 86400)

    return wait_days
