import pytest

from evalship.core.runtime import flush_all

SUITE = "model: openai:small\nprompt: '{{ input }}'\n"


@pytest.mark.real
def test_a_model_that_passes_through_is_traced_where_the_suites_are(
    postgres, server, gateway, monkeypatch
):
    monkeypatch.delenv("EVALSHIP_TRACES_URL")
    door = gateway(shop=f"{SUITE}trace: {{url: '{postgres.url}'}}", allow=["openai:*"])
    for model in ("shop", "openai:small"):
        body = {"model": model, "messages": [{"role": "user", "content": "hi"}]}
        assert door.post("/v1/chat/completions", body).status == 200
    flush_all()
    assert sorted(postgres.sql("SELECT suite FROM traces")) == [("",), ("shop",)]


@pytest.mark.parametrize("key", ["url", "URL"])
def test_the_suites_of_a_gateway_must_agree(server, write, cli, key):
    write("evals/a.eval.yaml", f"{SUITE}trace: {{{key}: '${{DATABASE}}'}}")
    write("evals/b.eval.yaml", SUITE)
    ran = cli("serve", "--port", 0)
    assert ran.code == 2 and "b.eval.yaml: its trace.url differs" in ran.err
