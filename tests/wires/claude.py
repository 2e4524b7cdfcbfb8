"""A Claude that checks its thinking blocks as Anthropic's API does."""

import json
from hashlib import sha256

from scripted import as_json, error
from wires.vendors import sse, streamed


def claude_says(blocks, streams):
    stop = "tool_use" if blocks[-1]["type"] == "tool_use" else "end_turn"
    usage = {"input_tokens": 9, "output_tokens": 9}
    message = {"id": "id_1", "type": "message", "role": "assistant", "model": "m", "usage": usage}
    if not streams:
        return as_json({**message, "content": blocks, "stop_reason": stop})
    events = [{"type": "message_start", "message": {**message, "content": []}}]
    for index, block in enumerate(blocks):
        if "input" in block:
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
            empty = {"input": {}}
        else:
            empty = {name: "" for name in block if name != "type"}
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
        events += [
            {"type": "content_block_start", "index": index, "content_block": block | empty},
            *({"type": "content_block_delta", "index": index, "delta": d} for d in deltas),
            {"type": "content_block_stop", "index": index},
        ]
    events.append({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage})
    return streamed(sse(event, named=True) for event in [*events, {"type": "message_stop"}])


def signature(*prefix):
    return sha256(json.dumps(prefix, sort_keys=True).encode()).hexdigest()


class Claude:
    """Answers each question with two rounds of tool calls, and then "Done."."""

    def __init__(self):
        self.said = []

    def __call__(self, call):
        system, turns = call.body.get("system"), call.body["messages"]
        for at, turn in enumerate(turns):
            blocks = turn["content"] if isinstance(turn["content"], list) else []
            for n, block in enumerate(blocks):
                signed = self._thought(system, turns[:at], blocks[:n])
                if block["type"] == "thinking" and block != signed:
                    return error(400, "The block is bound to a different conversation.")
        blocks, round = [], len(self.said)
        for n in range(2 if round % 3 < 2 else 0):
            blocks.append(self._thought(system, turns, blocks))
            if n or round % 3:
                blocks.append({"type": "text", "text": f"Step {n}."})
            blocks.append({"type": "tool_use", "id": f"c{round}{n}", "name": "f", "input": {}})
        self.said.append(blocks or [{"type": "text", "text": "Done."}])
        return claude_says(self.said[-1], call.body.get("stream"))

    def _thought(self, *prefix):
        return {"type": "thinking", "thinking": "hm", "signature": signature(*prefix)}
