"""Spans in OTLP's JSON, for the tests that post them."""

import json
import os
import time

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def _value(value):
    if isinstance(value, list | dict):
        value = json.dumps(value)
    kind = {str: "stringValue", int: "intValue", float: "doubleValue", bool: "boolValue"}
    return {kind[type(value)]: str(value) if type(value) is int else value}


def pairs(attributes):
    return [{"key": key, "value": _value(value)} for key, value in attributes.items()]


def span(name, attributes=(), parent=None, *, trace=TRACE, error=None, events=(), **fields):
    """A span that begins now. Lists become JSON text."""
    start = time.time_ns()
    return {
        "traceId": trace,
        "spanId": os.urandom(8).hex(),
        "parentSpanId": parent["spanId"] if parent else "",
        "name": name,
        "startTimeUnixNano": str(start),
        "endTimeUnixNano": str(start + 1000),
        "attributes": pairs(dict(attributes)),
        "events": [{"name": name, "attributes": pairs(fields)} for name, fields in events],
        "status": {"code": 2, "message": error} if error else {},
        **fields,
    }


def said(role, text):
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def model_span(question="Weather in Oslo?", answer="It is sunny.", more=(), **fields):
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-4o-mini",
        "gen_ai.usage.input_tokens": 1000,
        "gen_ai.usage.output_tokens": 100,
        "gen_ai.input.messages": [said("user", question)],
        "gen_ai.output.messages": [said("assistant", answer)],
    }
    return span("chat gpt-4o-mini", attributes | dict(more), **fields)


def export(*spans, service="shop"):
    resource = {"attributes": pairs({"service.name": service})}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": list(spans)}]}]}
