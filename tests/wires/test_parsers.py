"""Whatever a server sends, and however it is cut, the result is a sound reply or a failure."""

import json
import re
from contextlib import suppress
from itertools import pairwise

import msgspec
from hypothesis import example, given
from hypothesis import strategies as st

from evalship.core.errors import CallFailed
from evalship.core.reply import Completion, Delta
from evalship.wires import error_from_http
from evalship.wires.client import SHAPE_ERRORS, client_for
from evalship.wires.sse import Event, Parser
from wires.vendors import VENDORS

WORDS = [b"data:", b"data: ", b"data", b"event: ", b":", b" ", b"x", b"\n", b"\r", b"\r\n", b"\n\n"]
JUNK = st.sampled_from(
    [None, True, 0, -1, 1e308, 2**70, "", "x", "7", [], [None], ["x"], [{}], {}, {"x": 1}]
)


def by_the_standard(stream):
    """The data of each event, line by line as the HTML standard reads them."""
    events, data = [], []
    for line in [*re.split(rb"\r\n|\r|\n", stream), b""]:
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif not line:
            events.append(b"\n".join(data))
            data = []
    return list(filter(None, events))


@given(st.lists(st.sampled_from(WORDS), max_size=30), st.lists(st.integers(0, 60), max_size=12))
@example([b"data: x", b"\r\n", b"\r\n", b"data: x"], [8, 9, 10])
def test_events_do_not_depend_on_where_the_bytes_were_cut(words, cuts):
    stream, parser = b"".join(words), Parser()
    chunks = [stream[a:b] for a, b in pairwise([0, *sorted(cuts), None])]
    events = [event for chunk in chunks for event in parser.feed(chunk)] + parser.end()
    assert [event.data for event in events if event.data] == by_the_standard(stream)


def places(value):
    """Each container in some JSON, with each of its keys."""
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def damaged(value, draw):
    value = json.loads(json.dumps(value))
    for _ in range(draw(st.integers(1, 3))):
        if found := list(places(value)):
            container, key = found[draw(st.integers(0, len(found) - 1))]
            container[key] = json.loads(json.dumps(draw(JUNK)))
            if draw(st.booleans()):
                del container[key]
    return value


def assert_sound(result):
    """It has the types that it declares, which the cache and the traces rely on."""
    msgspec.json.decode(msgspec.json.encode(result), type=type(result))
    if isinstance(result, Completion):
        assert isinstance(result.text, str)
        for call in result.message.get("tool_calls") or ():
            assert isinstance(call["function"]["name"], str)
            assert isinstance(call["function"]["arguments"], str)


@given(st.sampled_from(list(VENDORS)), st.data())
def test_a_damaged_reply_is_sound_or_a_failure(wire, data):
    raw = json.dumps(damaged(VENDORS[wire].writes.body(), data.draw)).encode()
    try:
        completion = client_for(wire).parse(raw)
    except (CallFailed, *SHAPE_ERRORS):
        return
    assert_sound(completion)


@given(st.sampled_from(list(VENDORS)), st.data())
def test_a_damaged_stream_is_sound_or_a_failure(wire, data):
    events = Parser().feed(b"".join(VENDORS[wire].writes.events()))
    bodies = [json.loads(event.data) for event in events if event.data != b"[DONE]"]
    stream, results = client_for(wire).stream_reader(), [Delta()]
    with suppress(CallFailed, *SHAPE_ERRORS):
        for body in damaged(bodies, data.draw):
            results.append(stream.feed(Event(json.dumps(body).encode(), b"")))
        if stream.finished:
            results.append(stream.result())
    for result in results:
        assert_sound(result)


@given(st.sampled_from([400, 402, 403, 429, 500]), st.data())
def test_any_error_body_becomes_a_failure(status, data):
    details = [{"retryDelay": "3s", "violations": [{"quotaId": "a"}]}]
    error = {"message": "m", "code": "c", "type": "t", "param": "p", "details": details}
    body = damaged([{"error": {**error, "metadata": {"reasons": ["r"]}}}], data.draw)
    found = error_from_http(status, {}, json.dumps(body).encode())
    assert found.reason.startswith(f"HTTP {status}")
    assert found.retry_after is None or found.retry_after >= 0


CHAT_EVENT = 'data: {"id":"c","choices":[%s]PAD}\n\n'
CHAT_SHAPES = [
    '{"index":0,"delta":{"content":TEXT},"logprobs":null,"finish_reason":null}',
    '{"index": 0, "delta": {"role": "assistant", "content": TEXT, "refusal": null}}',
    '{"delta":{"content":"","reasoning_content":TEXT}}',
    '{"delta":{"content":TEXT,"reasoning":"again"}}',
    '{"delta":{"content":TEXT,"tool_calls":[{"id":"a","function":{"name":"f","arguments":"1"}}]}}',
    '{"index":1,"delta":{"content":TEXT}},{"index":0,"delta":{"content":"same"}}',
    '{"index":0,"delta":{"content":"same"}},{"index":1,"delta":{"content":TEXT}}',
    '{"delta":{"content":TEXT},"finish_reason":"length"}',
]
CHAT_END = CHAT_EVENT.replace("PAD", "") % '{"delta":{},"finish_reason":"stop"}'
PIECES = st.lists(st.sampled_from(['"', "\\", "\n\n", "é", "😀", " a", '"}}]}', '"delta":{']))
RUNS = st.lists(st.tuples(PIECES.map("".join), st.integers(0, 2)), min_size=1, max_size=4)


def read_stream(wire, chunks, joins):
    parser, reader = Parser(), client_for(wire).stream_reader()
    parser.joins = joins
    deltas = [reader.feed(event) for chunk in chunks for event in parser.feed(chunk)]
    texts = ["".join(getattr(one, name) for one in deltas) for name in ("text", "reasoning")]
    return len(deltas), (b"".join(one.raw for one in deltas), texts, reader.result())


@given(st.lists(st.tuples(st.sampled_from(CHAT_SHAPES), RUNS), max_size=5), st.integers(0, 900))
def test_joining_runs_of_events_changes_neither_the_bytes_nor_the_reply(runs, cut):
    pads = ["", ',"obfuscation":"x1"', ',"obfuscation":""']
    events = [
        (CHAT_EVENT % shape).replace("PAD", pads[pad]).replace("TEXT", json.dumps(text))
        for shape, run in runs
        for text, pad in run
    ]
    stream = "".join([*events, CHAT_END]).encode()
    joined = read_stream("chat", [stream[:cut], stream[cut:]], joins=True)
    assert joined[1] == read_stream("chat", [stream], joins=False)[1]


def test_padded_events_of_openai_and_anthropic_are_joined():
    event = CHAT_EVENT % CHAT_SHAPES[0].replace("TEXT", '"%d "')
    chat = [event.replace("PAD", f',"obfuscation":"{"x" * n}"') % n for n in range(3)]
    count, (_, texts, _) = read_stream("chat", ["".join([*chat, CHAT_END]).encode()], joins=True)
    assert (count, texts) == (2, ["0 1 2 ", ""])

    event = (
        'event: content_block_delta\ndata: {"type":"content_block_delta","index":0,'
        '"delta":{"type":"text_delta","text":"%d "}%s}\n\n'
    )
    messages = [
        'data: {"type":"content_block_start","index":0,"content_block":{"type":"text"}}\n\n',
        *(event % (n, " " * n) for n in range(3)),
        'data: {"type":"message_delta","delta":{"stop_reason":"end_turn"}}\n\n',
    ]
    count, (_, _, reply) = read_stream("messages", ["".join(messages).encode()], joins=True)
    assert (count, reply.content) == (3, "0 1 2 ")
