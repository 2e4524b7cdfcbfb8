"""Cache keys and case ids, as literals. If one changes, users lose a cache or a baseline."""

import pytest

import evalship

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où?"}]


@pytest.fixture
def model(server, monkeypatch):
    """A key covers the model's address, so that is fixed, and the scripted model is its proxy."""
    monkeypatch.setenv("HTTP_PROXY", server.origin)
    return lambda name: {"id": f"openai:{name}", "base_url": "http://model.test/v1"}


@pytest.mark.parametrize(
    ("models", "keys", "input", "key"),
    [
        ("m", {}, "Hello", "ef5d137267ceb13d"),
        (
            "m",
            {"prompt": "Q: {{ input }}", "params": {"max_tokens": 5}},
            "Łódź",
            "b85af367f5bfe0b2",
        ),
        ("m", {}, CHAT, "3712a724f41fd0fe"),
        (
            "ab",
            {"checks": [{"one_of": ["ok", "no"]}, {"max_words": 3}]},
            "Hello",
            "3c93464ed980dea5",
        ),
    ],
)
def test_a_request_keeps_its_cache_key(model, models, keys, input, key):
    reply = evalship.Client([model(name) for name in models], **keys).ask(input)
    assert reply.cache_key.hex()[:16] == key


@pytest.mark.parametrize(
    ("case", "id"),
    [
        ({"input": "Hello"}, "4c7b53fa5235"),
        ({"input": "Łódź\r\nnow", "tags": ["a"], "critical": True}, "914f0a027643"),
        ({"input": 7}, "820aa0261c7d"),
        ({"input": CHAT}, "f6942871fc7b"),
        ({"input": {"city": "Oslo", "days": 3}}, "bbb4f18a69af"),
        ({"input": "Hello", "plan": "pro"}, "280f98a60285"),
        ({"input": "Hello", "context": [{"id": "n", "text": "A note."}]}, "5b0911866bd7"),
    ],
)
def test_a_case_keeps_its_id(case, id):
    def app(input, plan=None, context=None):
        return "ok"

    [result] = evalship.evaluate(app, [{**case, "expect": "ok"}]).cases
    assert result.id == id
