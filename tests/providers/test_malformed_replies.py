"""Replies that violate their protocol: duplicate ids, split characters, invalid usage, wrong types and no end."""

import asyncio
import itertools
import json

import pytest
from aiohttp import web

from agsdk_notebook import ModelError
from agsdk_notebook.messages import Text
from agsdk_notebook.providers.base import MAX_OUTPUT_CHARACTERS, ResponseBuilder, StreamListener
from agsdk_notebook.usage import Usage
from tests.support.protocols import create_codec
from tests.support.provider import MODELS_BY_PROTOCOL, LoopbackServer, MockReply, make_sse_response, make_tool_call
from tests.support.tools import add

WHOLE_REPLIES = {
    "openai": {
        "choices": [{"message": {"content": "Hello"}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 5, "completion_tokens": 2},
    },
    "gemini": {
        "candidates": [{"content": {"parts": [{"text": "Hello"}]}, "finishReason": "STOP"}],
        "usageMetadata": {"totalTokenCount": 7},
    },
    "responses": {
        "object": "response",
        "output": [{"type": "message", "content": [{"type": "output_text", "text": "Hello"}]}],
        "usage": {"input_tokens": 5, "output_tokens": 2, "total_tokens": 7},
    },
    "messages": {
        "type": "message",
        "content": [{"type": "text", "text": "Hello"}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 5, "output_tokens": 2},
    },
}


@pytest.fixture
def serve(request, provider, monkeypatch):
    """Return a function that answers every request with the chunks that `iter_chunks(codec)` yields."""

    def start_server(iter_chunks, content_type="text/event-stream"):
        async def handle_request(http_request):
            codec = create_codec(http_request.path, await http_request.json())
            if codec is None:
                raise web.HTTPNotFound
            response = web.StreamResponse(headers={"Content-Type": content_type})
            await response.prepare(http_request)
            for chunk in iter_chunks(codec):
                await response.write(chunk.encode())
                await asyncio.sleep(0.001)
            return response

        server = LoopbackServer([web.post("/{path:.*}", handle_request)])
        request.addfinalizer(server.close)
        for name, value in provider.environment.items():
            monkeypatch.setenv(name, value.replace(provider.url, server.url))

    return start_server


def encode_events(events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def make_chat_call(arguments, **fields):
    return {"id": "functions.add:0", "function": {"name": "add", "arguments": arguments}, **fields}


@pytest.mark.parametrize(
    "choice",
    [
        {"delta": {"tool_calls": [make_chat_call('{"a": 1}', index=0), make_chat_call('{"a": 2}', index=1)]}},
        {"message": {"tool_calls": [make_chat_call('{"a": 1}'), make_chat_call('{"a": 2}')]}},
    ],
    ids=["streamed", "whole"],
)
async def test_duplicate_chat_call_ids_are_sent_back_unique(chat, provider, choice):
    chat.tools.add(add)
    provider.enqueue(make_sse_response({"choices": [choice | {"finish_reason": "tool_calls"}]}), "Done.")

    await chat.ask("Add")

    request = provider.requests[1]
    call_ids = [message["tool_call_id"] for message in request.body["messages"] if message["role"] == "tool"]
    assert call_ids == ["functions.add:0", "call_renamed_1"]
    assert request.tool_results == [str(add(1)), str(add(2))]


async def test_duplicate_gemini_call_ids_are_sent_back_unique(chat, provider):
    chat.tools.add(add)
    parts = [{"functionCall": {"id": "same", "name": "add", "args": {"a": value}}} for value in (1, 2)]
    provider.enqueue(make_sse_response({"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}]}))

    await chat.ask("Add", model=MODELS_BY_PROTOCOL["gemini"])

    *_, calls, results = provider.requests[1].body["contents"]
    assert [part["functionCall"]["id"] for part in calls["parts"]] == ["same", "call_renamed_1"]
    assert [part["functionResponse"]["id"] for part in results["parts"]] == ["same", "call_renamed_1"]


async def test_surrogate_pair_split_across_deltas_is_joined(protocol, chat, provider):
    provider.enqueue(MockReply(["Hi \ud83d", "\ude00 and \ude00"]))
    turn = await chat.ask("Hi")
    await chat.ask("More")
    assert turn.text == "Hi 😀 and ?"
    assert provider.requests[1].texts[1] == turn.text


def test_high_surrogate_is_not_flushed_before_its_pair():
    flushed_texts = []
    listener = StreamListener()
    listener.write_delta = lambda text, thoughts: flushed_texts.append(text)
    builder = ResponseBuilder(listener)
    for delta in ("Hi \ud83d", "\ude00"):
        builder.append_delta(Text, delta)
        builder.flush_deltas()
    assert flushed_texts == ["Hi ", "😀"]


def test_surrogate_pair_in_tool_arguments_is_joined():
    builder = ResponseBuilder(StreamListener())
    builder.add_tool_call("id", "say", '{"text": "\ud83d' + '\ude00"}')
    assert builder.build_message().tool_calls[0].arguments == {"text": "😀"}


@pytest.mark.parametrize("usage", [(-100, 20), (100, -20), (10**30, 20)])
async def test_invalid_usage_is_replaced_by_estimate(protocol, chat, provider, usage):
    provider.enqueue(MockReply("Hello", usage=usage))
    turn = await chat.ask("Hi")
    assert turn.text == "Hello"
    assert turn.usage.total_tokens is None
    assert turn.usage.spent_tokens > 0
    assert turn.usage.spent_usd > 0


@pytest.mark.parametrize("cost_usd", [-1, float("nan"), float("inf")])
def test_invalid_cost_is_dropped_and_counts_are_kept(cost_usd):
    assert Usage(5, total_tokens=5, cost_usd=cost_usd).drop_invalid_values() == Usage(5, total_tokens=5)


def test_reasoning_count_above_output_count_keeps_the_total():
    assert Usage(5, None, -2, 12, 15).drop_invalid_values() == Usage(5, None, 0, 10, 15)


@pytest.mark.parametrize("content_type", ["text/plain", "text/event-stream"])
async def test_whole_json_reply_is_read_with_wrong_content_type(protocol, serve, chat, content_type):
    serve(lambda codec: ["\n", json.dumps(WHOLE_REPLIES[protocol], indent=1)], content_type)
    turn = await chat.ask("Hi")
    assert turn.text == "Hello"
    assert turn.usage.total_tokens == 7


@pytest.mark.parametrize("content_type", ["text/plain", "application/json"])
async def test_event_stream_is_read_with_wrong_content_type(serve, chat, content_type):
    body = encode_events([WHOLE_REPLIES["openai"]])
    serve(lambda codec: [body[:2], body[2:]], content_type)
    turn = await chat.ask("Hi")
    assert turn.text == "Hello"


@pytest.mark.parametrize(
    ("body", "error_pattern"),
    [("Service OK", "invalid response: Service OK"), ("[" * 200_000, "nested too deeply")],
    ids=["plain text", "deep nesting"],
)
async def test_unparsable_body_is_not_retryable(serve, chat, body, error_pattern):
    serve(lambda codec: [body], "text/plain")
    with pytest.raises(ModelError, match=error_pattern) as raised:
        await chat.ask("Hi")
    assert not raised.value.retryable


async def test_deeply_nested_tool_arguments_raise_model_error(protocol, chat, provider):
    chat.tools.add(add)
    provider.enqueue(make_tool_call("add", a=json.loads("[" * 600 + "]" * 600)))
    with pytest.raises(ModelError, match="nested over 100 levels"):
        await chat.ask("Add")


async def test_endless_text_fails_at_output_limit(protocol, chat, provider):
    provider.enqueue(MockReply(itertools.repeat("word " * 20_000), deltas_per_second=200))
    with pytest.raises(ModelError, match="2,000,000 characters") as raised:
        await chat.ask("Hi")
    assert MAX_OUTPUT_CHARACTERS * 0.9 < len(raised.value.turn.text) <= MAX_OUTPUT_CHARACTERS
    assert len(provider.requests) == 1


async def test_endless_tool_arguments_fail_at_output_limit(serve, chat):
    event = {"choices": [{"delta": {"tool_calls": [make_chat_call("x" * 100_000)]}}]}
    serve(lambda codec: itertools.repeat(encode_events([event])))
    with pytest.raises(ModelError, match="2,000,000 characters"):
        await chat.ask("Hi")


async def test_endless_empty_deltas_time_out(protocol, serve, chat, monkeypatch):
    def iter_chunks(codec):
        yield encode_events([*codec.build_start_events(MockReply()), *codec.build_text_events("Hello")])
        while True:
            yield encode_events(codec.build_text_events(""))

    serve(iter_chunks)
    monkeypatch.setenv("AGSDK_STALL_SECONDS", "0.1")
    with pytest.raises(ModelError, match="stalled"):
        await chat.ask("Hi")
