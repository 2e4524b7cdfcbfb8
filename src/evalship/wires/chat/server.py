"""Answering in OpenAI's Chat Completions, which is also the pipeline's own format."""

import re

from evalship.core.jsontext import Json, encode
from evalship.core.messages import indexed_calls
from evalship.core.reply import Delta, Reply, Usage
from evalship.wires.server import GatewayError, WireServer

_FINISH_REASONS = {"truncated": "length", "filtered": "content_filter"}
_NO_CHOICES = re.compile(rb'"choices":\s*\[\s*\]')
_USAGE = re.compile(rb'"usage":\s*\{')


def _render(reply: Reply) -> Json:
    assert reply.completion is not None
    content = reply.text or (None if reply.tool_calls else "")
    finish = _FINISH_REASONS.get(reply.outcome, "tool_calls" if reply.tool_calls else "stop")
    choice = {
        "index": 0,
        "message": {"role": "assistant", **reply.completion.message, "content": content},
        "finish_reason": finish,
        "logprobs": None,
    }
    usage = reply.usage and _usage(reply.usage)
    return {**_head(reply), "object": "chat.completion", "choices": [choice], "usage": usage}


def _head(reply: Reply) -> Json:
    return {
        "id": f"chatcmpl-{reply.request_id}",
        "created": int(reply.started),
        "model": reply.model,
    }


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def error(refusal: GatewayError) -> Json:
    fields = {"message": refusal.message, "type": refusal.kind, "param": None}
    return {"error": {**fields, "code": refusal.code}}


class _ChatWriter:
    # Inside a JSON string a quote is escaped, so a model's text cannot match these patterns.
    closing = re.compile(rb'"finish_reason":\s*"[^"]')
    ending = b"data: [DONE]\n\n"

    def __init__(self, reply: Reply, options: Json) -> None:
        self._reply = reply
        self._wants_usage = bool(options.get("include_usage"))
        self._sent: set[str] = set()  # The fields of the message that have been streamed.

    def forward(self, raw: bytes) -> bytes:
        if len(raw) < 20 and b"[DONE]" in raw:
            return b""
        # Providers are always asked for usage, and a chunk with no choices breaks `choices[0]`.
        end = raw.find(b"\n\n")  # Of a run of events, the first tells for all.
        if not self._wants_usage and _NO_CHOICES.search(raw, 0, end) and _USAGE.search(raw):
            return b""
        return raw

    def delta(self, delta: Delta) -> bytes:
        fields: Json = {"content": delta.text} if delta.text else {}
        if delta.tool_calls:
            fields["tool_calls"] = delta.tool_calls
        if not fields:
            return b""
        if not self._sent:
            fields["role"] = "assistant"
        self._sent.update(fields)
        return self._chunk(choices=[{"index": 0, "delta": fields, "finish_reason": None}])

    def finish(self, whole: Json) -> bytes:
        chunks = []
        for index, choice in enumerate(whole["choices"]):
            message = {"role": "assistant", **choice["message"]}
            if calls := message.get("tool_calls"):
                message["tool_calls"] = indexed_calls(calls)
            if rest := {key: value for key, value in message.items() if key not in self._sent}:
                first = {"index": index, "delta": rest, "logprobs": choice.get("logprobs")}
                chunks.append(self._chunk(choices=[{**first, "finish_reason": None}]))
            last = {"index": index, "delta": {}, "finish_reason": choice.get("finish_reason")}
            chunks.append(self._chunk(choices=[last]))
        if self._wants_usage and whole.get("usage"):
            chunks.append(self._chunk(choices=[], usage=whole["usage"]))
        return b"".join(chunks) + self.ending

    def fail(self, refusal: GatewayError) -> bytes:
        return b"data: %b\n\n" % encode(error(refusal))

    def _chunk(self, **fields: object) -> bytes:
        chunk = {**_head(self._reply), "object": "chat.completion.chunk", **fields}
        return b"data: %b\n\n" % encode(chunk)


CHAT = WireServer("chat", lambda body, lost: body, _render, _ChatWriter, error)
