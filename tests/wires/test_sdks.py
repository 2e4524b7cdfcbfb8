"""Each wire format against the vendor's own SDK: the same request out, the same reply in."""

import base64
import json
import re

import pytest

from evalship.core.reply import Usage
from wires.vendors import CALL, TEXT, VENDORS

KEY = "key-for-the-sdk-tests"
PNG, PDF = b"\x89PNG picture", b"%PDF-1.4 papers"
PNG64, PDF64 = base64.b64encode(PNG).decode(), base64.b64encode(PDF).decode()
PNG_URL, PDF_URL = f"data:image/png;base64,{PNG64}", f"data:application/pdf;base64,{PDF64}"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
SCHEMA = {
    "type": "object",
    "properties": {"degrees": {"type": "integer", "description": "Celsius", "minimum": -90}},
    "required": ["degrees"],
}
WEATHER = {"name": "weather", "description": "Looks it up."}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "Weather here?"},
            {"type": "image_url", "image_url": {"url": PNG_URL}},
            {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF_URL}},
        ],
    },
    {"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "call_1", "content": "3 degrees"},
]
PARAMS = {
    "max_tokens": 64,
    "reasoning_effort": "low",
    "tools": [{"type": "function", "function": {**WEATHER, "parameters": CITY}}],
    "tool_choice": {"type": "function", "function": {"name": "weather"}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA}},
}


def openai_sdk(server):
    import openai

    return openai.OpenAI(base_url=server.url, api_key=KEY, _strict_response_validation=True)


def by_chat(server, streams):
    call = {"model": "m", "messages": MESSAGES, "temperature": 0, **PARAMS}
    with openai_sdk(server) as sdk:
        if streams:
            from openai.lib.streaming.chat import ChatCompletionStreamState

            state = ChatCompletionStreamState()
            call |= {"stream": True, "stream_options": {"include_usage": True}}
            for chunk in sdk.chat.completions.create(**call):
                state.handle_chunk(chunk)
            reply = state.get_final_completion()
        else:
            reply = sdk.chat.completions.create(**call)
    message, usage = reply.choices[0].message, reply.usage
    return (
        message.content,
        json.loads(message.tool_calls[0].function.arguments),
        Usage(
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.prompt_tokens_details.cached_tokens,
            reasoning_tokens=usage.completion_tokens_details.reasoning_tokens,
        ),
    )


def by_responses(server, streams):
    from openai.types.responses import response_create_params
    from pydantic import TypeAdapter

    content = [
        {"type": "input_text", "text": "Weather here?"},
        {"type": "input_image", "image_url": PNG_URL, "detail": "auto"},
        {"type": "input_file", "filename": "a.pdf", "file_data": PDF_URL},
    ]
    call = {
        "model": "m",
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": content},
            {"type": "function_call", "call_id": "call_1", **CALL},
            {"type": "function_call_output", "call_id": "call_1", "output": "3 degrees"},
        ],
        "temperature": 0,
        "store": False,
        "max_output_tokens": 64,
        "reasoning": {"effort": "low"},
        "tools": [{"type": "function", **WEATHER, "parameters": CITY, "strict": False}],
        "tool_choice": {"type": "function", "name": "weather"},
        "text": {"format": {"type": "json_schema", "name": "w", "schema": SCHEMA}},
    }
    # The SDK sends whatever it is given, so its types are what checks these names.
    TypeAdapter(response_create_params.ResponseCreateParamsBase).validate_python(call)
    with openai_sdk(server) as sdk:
        if streams:
            with sdk.responses.stream(**call) as stream:
                reply = stream.get_final_response()
        else:
            reply = sdk.responses.create(**call)
    usage = reply.usage
    return (
        reply.output_text,
        json.loads(reply.output[-1].arguments),
        Usage(
            usage.input_tokens,
            usage.output_tokens,
            usage.input_tokens_details.cached_tokens,
            reasoning_tokens=usage.output_tokens_details.reasoning_tokens,
        ),
    )


def by_messages(server, streams):
    import anthropic
    from anthropic import types
    from pydantic import TypeAdapter

    image = {"type": "base64", "media_type": "image/png", "data": PNG64}
    papers = {"type": "base64", "media_type": "application/pdf", "data": PDF64}
    content = [
        {"type": "text", "text": "Weather here?"},
        {"type": "image", "source": image},
        {"type": "document", "source": papers},
    ]
    use = {"type": "tool_use", "id": "call_1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": "3 degrees"}
    TypeAdapter(list[types.ContentBlockParam]).validate_python([*content, use, result])
    call = {
        "model": "m",
        "max_tokens": 64,
        "system": "Be brief.",
        "messages": [
            {"role": "user", "content": content},
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result]},
        ],
        "tools": [{**WEATHER, "input_schema": CITY}],
        "tool_choice": {"type": "tool", "name": "weather"},
        "output_config": {
            "effort": "low",
            "format": {"type": "json_schema", "schema": anthropic.transform_schema(SCHEMA)},
        },
    }
    options = {"base_url": server.origin, "api_key": KEY, "_strict_response_validation": True}
    with anthropic.Anthropic(**options) as sdk:
        if streams:
            with sdk.messages.stream(**call) as stream:
                reply = stream.get_final_message()
        else:
            reply = sdk.messages.create(**call)
    usage = reply.usage
    return (
        reply.content[1].text,
        reply.content[2].input,
        Usage(
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.output_tokens,
            usage.cache_read_input_tokens,
            reasoning_tokens=usage.output_tokens_details.thinking_tokens,
        ),
    )


def by_gemini(server, streams):
    from google import genai
    from google.genai import types

    asked = types.FunctionCall(id="call_1", name="weather", args={"city": "Oslo"})
    told = types.FunctionResponse(id="call_1", name="weather", response={"output": "3 degrees"})
    unsigned = b"skip_thought_signature_validator"
    call = {
        "model": "m",
        "contents": [
            types.UserContent(
                [
                    "Weather here?",
                    types.Part.from_bytes(data=PNG, mime_type="image/png"),
                    types.Part.from_bytes(data=PDF, mime_type="application/pdf"),
                ]
            ),
            types.ModelContent([types.Part(function_call=asked, thought_signature=unsigned)]),
            types.UserContent([types.Part(function_response=told)]),
        ],
        "config": types.GenerateContentConfig(
            system_instruction=types.Content(parts=[types.Part(text="Be brief.")]),
            temperature=0,
            max_output_tokens=64,
            thinking_config={"thinking_level": "LOW"},
            tools=[{"function_declarations": [{**WEATHER, "parameters_json_schema": CITY}]}],
            tool_config={
                "function_calling_config": {"mode": "ANY", "allowed_function_names": ["weather"]}
            },
            response_mime_type="application/json",
            response_json_schema=SCHEMA,
        ),
    }
    options = {"base_url": server.origin, "api_version": "v1beta"}  # Its default is v1.
    with genai.Client(api_key=KEY, http_options=options) as sdk:
        models = sdk.models
        replies = (
            list(models.generate_content_stream(**call))
            if streams
            else [models.generate_content(**call)]
        )
    parts = [part for reply in replies for part in reply.parts if not part.thought]
    usage = replies[-1].usage_metadata
    return (
        "".join(part.text or "" for part in parts),
        parts[-1].function_call.args,
        Usage(
            usage.prompt_token_count,
            usage.candidates_token_count + usage.thoughts_token_count,
            usage.cached_content_token_count,
            reasoning_tokens=usage.thoughts_token_count,
        ),
    )


def camel(data):
    """Google's API takes each name in both styles, and its SDK mixes them."""
    text = json.dumps(data)
    return json.loads(re.sub(r'_([a-z])(?=[a-z_]*":)', lambda match: match[1].upper(), text))


SDKS = {"chat": by_chat, "responses": by_responses, "messages": by_messages, "gemini": by_gemini}
HEADERS = ("authorization", "api-key", "x-api-key", "x-goog-api-key", "anthropic-version")


def test_we_send_and_read_what_the_vendors_sdk_does(
    server, client, ask, vendor, streams, monkeypatch
):
    monkeypatch.setenv("MY_KEY", KEY)
    server.reply = vendor.reply()
    base_url = server.url if vendor.wire in ("chat", "responses") else server.origin
    model = client(**vendor.settings, params=PARAMS, api_key_env="MY_KEY", base_url=base_url)

    reply = ask(model, MESSAGES, streams)
    read = SDKS[vendor.wire](server, streams)

    ours, theirs = server.calls
    assert ours.path == theirs.path
    assert ours.body == (camel(theirs.body) if vendor.wire == "gemini" else theirs.body)
    assert [ours.headers.get(h) for h in HEADERS] == [theirs.headers.get(h) for h in HEADERS]
    [call] = reply.tool_calls
    assert (reply.text, json.loads(call["function"]["arguments"]), reply.usage) == read
    assert read == (TEXT, {"city": "Oslo"}, Usage(900, 50, 600, reasoning_tokens=30))
    assert (call["id"], call["function"]["name"]) == ("call_1", "weather")
    assert reply.attempts[0].provider_request_id == "id_1"


@pytest.mark.parametrize("path", ["", "/", "/openai", "/openai/v1/"])
def test_azure_finds_its_api_however_the_endpoint_is_written(server, client, monkeypatch, path):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.origin + path)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    client("azure:mine", base_url=None).ask("hi")
    [call] = server.calls
    assert (call.path, call.body["model"]) == ("/openai/v1/chat/completions", "mine")
    assert call.headers["api-key"] == KEY
    assert "authorization" not in call.headers


def test_an_azure_deployment_url_is_called_as_the_sdk_calls_it(server, client, monkeypatch):
    import openai

    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    server.reply = VENDORS["chat"].reply()
    url = f"{server.origin}/openai/deployments/mine/chat/completions?api-version=2024-10-21"
    client("azure:mine", base_url=url).ask("hi")
    with openai.AzureOpenAI(azure_endpoint=server.origin, api_version="2024-10-21") as sdk:
        messages = [{"role": "user", "content": "hi"}]
        sdk.chat.completions.create(model="mine", messages=messages, temperature=0)
    ours, theirs = server.calls
    assert (ours.path, ours.body, ours.headers["api-key"]) == (theirs.path, theirs.body, KEY)
