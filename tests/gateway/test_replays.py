"""`compare --traces` on what the gateway served."""

from evalship.core.runtime import flush_all

SUITE = "evals/m.eval.yaml"


def test_a_request_with_a_callers_own_tools_or_params_is_left_out(gateway, server, cli):
    door = gateway(m="{model: 'openai:a', params: {top_p: 0.5}}")
    door.ask("plain", user="ann", max_tokens=50, temperature=0)
    door.ask("Plain")
    door.ask("overridden", top_p=1)
    door.ask("warm", temperature=1)
    door.ask("tools", tools=[{"type": "function", "function": {"name": "pay"}}])
    flush_all()
    server.calls.clear()
    (found,) = cli("compare", SUITE, SUITE, "--traces", "1h", "--json", "-").json["comparisons"]
    assert found["traces"]["left_out"] == {"a caller's own tools or params": 2}
    assert sorted(call.text.lower() for call in server.calls) == ["overridden"] * 2 + ["plain"] * 2
