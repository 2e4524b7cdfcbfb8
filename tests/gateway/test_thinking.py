"""Claude's signed thinking, through the Messages endpoint of a suite with a user template."""

import pytest

from wires.claude import Claude

TOOLS = [{"name": "f", "input_schema": {"type": "object"}}]


@pytest.mark.parametrize("streams", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("checks", [[], [{"forbid": "secret"}]], ids=["open", "guarded"])
def test_claude_accepts_its_thinking_through_several_turns(server, gateway, streams, checks):
    server.reply = Claude()
    suite = f"""
        models: {{it: {{id: "anthropic:m", base_url: "{server.url}"}}}}
        model: it
        prompt: "Question: {{{{ input }}}}"
        checks: {checks}
    """
    messages, chat = gateway(bot=suite).anthropic().messages, []
    call = {"model": "bot", "max_tokens": 99, "tools": TOOLS, "messages": chat}
    for question in ("one", "two"):
        chat.append({"role": "user", "content": question})
        for _ in range(3):
            if streams:
                with messages.stream(**call) as stream:
                    content = stream.get_final_message().content
            else:
                content = messages.create(**call).content
            chat.append({"role": "assistant", "content": content})
            if ids := [block.id for block in content if block.type == "tool_use"]:
                results = [{"type": "tool_result", "tool_use_id": id} for id in ids]
                chat.append({"role": "user", "content": results})
        assert content[0].text == "Done."
    sent = server.calls[-1].body["messages"]
    assert [sent[-4]["content"], sent[-2]["content"]] == server.reply.said[-3:-1]
