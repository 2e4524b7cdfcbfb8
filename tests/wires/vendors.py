"""One reply, as each vendor writes it: thinking, text, then a tool call.

test_sdks.py shows that the vendors' own SDKs read these as we do.
"""

import json
from dataclasses import dataclass

from scripted import Response, as_json

PIECES = ["Zażółć ", "it"]
TEXT = "".join(PIECES)
ARGUMENTS = ['{"city":', '"Oslo"}']
CALL = {"name": "weather", "arguments": "".join(ARGUMENTS)}


def sse(data, named=False):
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


def streamed(parts):
    return Response(list(parts), headers={"content-type": "text/event-stream"})


class Chat:
    usage = {
        "prompt_tokens": 900,
        "completion_tokens": 50,
        "total_tokens": 950,
        "prompt_tokens_details": {"cached_tokens": 600},
        "completion_tokens_details": {"reasoning_tokens": 30},
    }

    def body(self, finish="tool_calls"):
        call = {"id": "call_1", "type": "function", "function": CALL}
        message = {"role": "assistant", "content": TEXT, "tool_calls": [call]}
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return self._wrap("chat.completion", [choice], usage=self.usage)

    def events(self, finish="tool_calls"):
        opening = {"index": 0, "id": "call_1", "type": "function"}
        deltas = [
            {"role": "assistant", "reasoning_content": "hm"},
            *({"content": piece} for piece in PIECES),
            {"tool_calls": [{**opening, "function": {"name": "weather", "arguments": ""}}]},
            *({"tool_calls": [{"index": 0, "function": {"arguments": a}}]} for a in ARGUMENTS),
        ]
        choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"index": 0, "delta": {}, "finish_reason": finish})
        kind = "chat.completion.chunk"
        chunks = [*(self._wrap(kind, [c]) for c in choices), self._wrap(kind, [], usage=self.usage)]
        return [*map(sse, chunks), b"data: [DONE]\n\n"]

    def error(self):
        return sse({"error": {"message": "it fell over", "type": "server_error"}})

    def _wrap(self, kind, choices, **more):
        return {
            "id": "id_1",
            "object": kind,
            "created": 1,
            "model": "m",
            "choices": choices,
            **more,
        }


class Responses:
    def body(self, finish="completed"):
        text = {"type": "output_text", "text": TEXT, "annotations": []}
        done = {"status": "completed"}
        stopped = finish not in ("completed", "cancelled")
        return {
            "id": "id_1",
            "object": "response",
            "created_at": 1,
            "model": "m",
            "status": "incomplete" if stopped else finish,
            "incomplete_details": {"reason": finish} if stopped else None,
            "error": None,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "output": [
                {"type": "reasoning", "id": "rs_1", "summary": []},
                {"type": "message", "id": "msg_1", "role": "assistant", "content": [text], **done},
                {"type": "function_call", "id": "fc_1", "call_id": "call_1", **CALL, **done},
            ],
            "usage": {
                "input_tokens": 900,
                "input_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 0},
                "output_tokens": 50,
                "output_tokens_details": {"reasoning_tokens": 30},
                "total_tokens": 950,
            },
        }

    def events(self, finish="completed"):
        body = self.body(finish)
        thought, message, call = body["output"]
        opening = {**body, "status": "in_progress", "output": [], "usage": None}
        in_thought = {"output_index": 0, "item_id": "rs_1", "summary_index": 0}
        in_text = {"output_index": 1, "item_id": "msg_1", "content_index": 0}
        in_call = {"output_index": 2, "item_id": "fc_1"}
        events = [
            ("created", {"response": opening}),
            ("output_item.added", {"output_index": 0, "item": thought}),
            ("reasoning_summary_text.delta", {**in_thought, "delta": "hm"}),
            ("output_item.added", {"output_index": 1, "item": {**message, "content": []}}),
            ("content_part.added", {**in_text, "part": {**message["content"][0], "text": ""}}),
            *(("output_text.delta", {**in_text, "delta": p, "logprobs": []}) for p in PIECES),
            ("output_item.done", {"output_index": 1, "item": message}),
            ("output_item.added", {"output_index": 2, "item": {**call, "arguments": ""}}),
            *(("function_call_arguments.delta", {**in_call, "delta": a}) for a in ARGUMENTS),
            ("output_item.done", {"output_index": 2, "item": call}),
            ("incomplete" if body["incomplete_details"] else "completed", {"response": body}),
        ]
        return [
            sse({"type": f"response.{kind}", "sequence_number": number, **data}, named=True)
            for number, (kind, data) in enumerate(events)
        ]

    def error(self):
        error = {"code": "server_error", "message": "it fell over"}
        failed = {**self.body(), "status": "failed", "error": error}
        return sse({"type": "response.failed", "response": failed}, named=True)


class Messages:
    def body(self, finish="tool_use"):
        return {
            "id": "id_1",
            "type": "message",
            "role": "assistant",
            "model": "m",
            "content": [
                {"type": "thinking", "thinking": "hm", "signature": "c2ln"},
                {"type": "text", "text": TEXT},
                {"type": "tool_use", "id": "call_1", "name": "weather", "input": {"city": "Oslo"}},
            ],
            "stop_reason": finish,
            "usage": {
                "input_tokens": 300,
                "cache_read_input_tokens": 600,
                "cache_creation_input_tokens": 0,
                "output_tokens": 50,
                "output_tokens_details": {"thinking_tokens": 30},
            },
        }

    def events(self, finish="tool_use"):
        body = self.body(finish)
        usage = body["usage"]
        final = {name: usage.pop(name) for name in ("output_tokens", "output_tokens_details")}
        opening = {"content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
        blocks = [
            (
                {"type": "thinking", "thinking": "", "signature": ""},
                {"type": "thinking_delta", "thinking": "hm"},
                {"type": "signature_delta", "signature": "c2ln"},
            ),
            ({"type": "text", "text": ""}, *({"type": "text_delta", "text": p} for p in PIECES)),
            (
                {**body["content"][2], "input": {}},
                *({"type": "input_json_delta", "partial_json": a} for a in ARGUMENTS),
            ),
        ]
        events = [{"type": "message_start", "message": {**body, **opening}}, {"type": "ping"}]
        for index, (block, *deltas) in enumerate(blocks):
            events.append({"type": "content_block_start", "index": index, "content_block": block})
            events += ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
            events.append({"type": "content_block_stop", "index": index})
        events.append({"type": "message_delta", "delta": {"stop_reason": finish}, "usage": final})
        return [sse(event, named=True) for event in [*events, {"type": "message_stop"}]]

    def error(self):
        error = {"type": "overloaded_error", "message": "it fell over"}
        return sse({"type": "error", "error": error}, named=True)


class Gemini:
    def body(self, finish="STOP"):
        return self._wrap(self._parts(), finish)

    def events(self, finish="STOP"):
        *parts, last = self._parts()
        return [*(sse(self._wrap([part])) for part in parts), sse(self._wrap([last], finish))]

    def error(self):
        error = {"code": 503, "message": "it fell over", "status": "UNAVAILABLE"}
        return json.dumps({"error": error}, indent=2).encode() + b"\n"

    def _parts(self):
        call = {"id": "call_1", "name": "weather", "args": {"city": "Oslo"}}
        return [
            {"text": "hm", "thought": True},
            *({"text": piece} for piece in PIECES),
            {"functionCall": call, "thoughtSignature": "c2ln"},
        ]

    def _wrap(self, parts, finish=None):
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0}
        usage = {"promptTokenCount": 900}
        if finish:
            candidate["finishReason"] = finish
            usage |= {
                "cachedContentTokenCount": 600,
                "candidatesTokenCount": 20,
                "thoughtsTokenCount": 30,
            }
        return {"candidates": [candidate], "usageMetadata": usage, "responseId": "id_1"}


@dataclass
class Vendor:
    wire: str
    settings: dict
    writes: object

    def reply(self, *finish):
        """A scripted reply, streamed if the request asks for that."""

        def reply(call):
            if call.body.get("stream") or "alt=sse" in call.path:
                return streamed(self.writes.events(*finish))
            return as_json(self.writes.body(*finish))

        return reply


VENDORS = {
    vendor.wire: vendor
    for vendor in (
        Vendor("chat", {"id": "openai:m"}, Chat()),
        Vendor("responses", {"id": "openai:m", "api": "responses"}, Responses()),
        Vendor("messages", {"id": "anthropic:m"}, Messages()),
        Vendor("gemini", {"id": "gemini:m"}, Gemini()),
    )
}
