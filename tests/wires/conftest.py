import pytest

import evalship
from wires.vendors import VENDORS


@pytest.fixture(params=VENDORS)
def vendor(request):
    return VENDORS[request.param]


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def streams(request):
    return request.param


@pytest.fixture
def client(server):
    """A client for one model on the scripted server, with no cache and no retries."""

    def client(id="openai:m", params=None, suite=None, **settings):
        model = {"id": id, "base_url": server.url, **settings}
        keys = {"cache": {"mode": "off"}, "retries": 0, "params": params or {}, **(suite or {})}
        return evalship.Client("it", models={"it": model}, **keys)

    return client


@pytest.fixture(scope="session")
def ask():
    """Asks a client, and gives the reply or the RequestFailed: both have an outcome."""

    def ask(client, input="hi", streams=False):
        try:
            if not streams:
                return client.ask(input)
            stream = client.stream(input)
            assert "".join(stream) == stream.reply.text
            return stream.reply
        except evalship.RequestFailed as failure:
            return failure

    return ask
