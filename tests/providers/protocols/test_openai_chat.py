"""The Chat Completions protocol, and its variants on compatible servers."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agsdk_notebook import ModelError
from agsdk_notebook.providers import model_parser
from agsdk_notebook.providers.base import ResponseBuilder, StreamListener
from agsdk_notebook.providers.protocols import openai_chat
from tests.support.protocols import ChatCompletionsCodec
from tests.support.provider import MockError, MockReply, make_sse_response
from tests.support.tools import Sum, add

REASONING_DETAIL = {"type": "reasoning.text", "index": 0}
EXTRA_CONTENT = {"google": {"thought_signature": "abc"}}
build_chunk = ChatCompletionsCodec.build_chunk


def make_signed_tool_call_response():
    """Return a stream with reasoning details in fragments, and a tool call with Gemini's `extra_content`."""
    fragments = [{"text": "Let "}, {"text": "me."}, {"signature": "xyz"}]
    tool_call = {
        "index": 0,
        "id": "c",
        "function": {"name": "add", "arguments": '{"a": 1}'},
        "extra_content": EXTRA_CONTENT,
    }
    reasoning_chunks = [build_chunk(reasoning_details=[REASONING_DETAIL | fragment]) for fragment in fragments]
    return make_sse_response(*reasoning_chunks, build_chunk("tool_calls", tool_calls=[tool_call]))


@pytest.mark.parametrize(
    ("model", "expected_fields"),
    [
        ("openai/gpt-5.2", {"max_completion_tokens": 50, "reasoning_effort": "low", "temperature": 0}),
        ("openai/qwen", {"max_tokens": 50}),
        ("openrouter/a/b", {"reasoning": {"effort": "low"}}),
    ],
)
async def test_generation_settings_use_field_names_of_server(chat, provider, model, expected_fields):
    chat.use(model, base_url=provider.url, thinking="low", temperature=0, max_tokens=50)
    await chat.ask("Hi")
    (request,) = provider.requests
    assert {name: request.body[name] for name in expected_fields} == expected_fields


async def test_response_format_is_omitted_with_tools_on_self_hosted_server(chat, provider):
    chat.tools.add(add)
    provider.default_reply = '{"total": 1}'
    await chat.ask("Add", schema=Sum)
    assert "response_format" not in provider.requests[0].body


async def test_schema_turn_succeeds_after_server_rejects_response_format(chat, provider):
    provider.enqueue('{"total": 1}')
    turn = await chat.ask("Sum", schema=Sum, model="openai/deepseek-v4")
    assert turn.value.total == 1
    assert provider.validation_errors.pop() == "This response_format type is unavailable now"


async def test_reasoning_content_is_sent_back_with_tool_call(chat, provider):
    chat.tools.add(add)
    provider.enqueue(MockReply(thoughts="why", tool_calls=[("add", {"a": 3})]), "3")
    await chat.ask("Add")
    assert provider.requests[1].body["messages"][2]["reasoning_content"] == "why"


async def test_merged_reasoning_details_and_extra_content_are_sent_back(chat, provider):
    chat.tools.add(add)
    provider.enqueue(make_signed_tool_call_response())
    await chat.ask("Add")
    assistant_message = provider.requests[1].body["messages"][2]
    assert assistant_message["reasoning_details"] == [REASONING_DETAIL | {"text": "Let me.", "signature": "xyz"}]
    assert assistant_message["tool_calls"][0]["extra_content"] == EXTRA_CONTENT


async def test_deepseek_receives_its_earlier_reasoning_but_no_signatures_of_other_model(chat, provider):
    chat.tools.add(add)
    provider.enqueue(make_signed_tool_call_response())
    await chat.ask("Add")

    chat.use("openai/deepseek-v4")
    provider.enqueue(MockReply("Yes.", "Why."), '{"total": 1}')
    await chat.ask("Think")
    await chat.ask("Sum", schema=Sum)

    body = provider.requests[-1].body
    assert body["messages"][-2]["reasoning_content"] == "Why."
    assert not re.search("xyz|abc", json.dumps(body))


@pytest.mark.parametrize(
    "reply",
    [
        pytest.param(MockReply("A", "B", thought_field="reasoning"), id="reasoning field"),
        pytest.param(MockReply(list("<think>B</think>\n\nA")), id="think tag"),
    ],
)
async def test_thoughts_are_separated_from_text(chat, provider, reply):
    provider.enqueue(reply)
    turn = await chat.ask("Hi")
    assert turn.text == "A"
    assert turn.thoughts == "B"


@given(st.text("<>/thin ab", max_size=12), st.text("<>/ab", max_size=12), st.integers(1, 9), st.booleans())
def test_think_tag_is_parsed_for_any_chunk_size(thoughts, answer, chunk_size, has_think_tag):
    text = f"\n<think>{thoughts}</think> {answer}" if has_think_tag else answer
    builder = ResponseBuilder(StreamListener())
    reader = openai_chat.StreamReader(model_parser.parse_model("openai/m"), builder)
    for offset in range(0, len(text), chunk_size):
        reader.read_event({"choices": [{"delta": {"content": text[offset : offset + chunk_size]}}]})
    reader.finish_stream()

    message = builder.build_message()
    assert message.text == answer
    assert message.thoughts == (thoughts if has_think_tag else "")


async def test_multiline_event_with_content_parts_is_parsed(chat, provider):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "B"}]}, {"type": "text", "text": "A"}]
    lines = json.dumps(build_chunk("stop", content=parts), indent=1).splitlines()
    provider.enqueue(MockError(200, body="".join(f"data: {line}\n" for line in lines) + "\n"))
    turn = await chat.ask("Hi")
    assert turn.text == "A"
    assert turn.thoughts == "B"


async def test_non_streaming_response_to_streaming_request_is_parsed(chat, provider):
    choice = {"message": {"content": "complete"}, "finish_reason": "stop"}
    provider.enqueue(MockError(200, body=json.dumps({"choices": [choice]}, indent=2)))
    turn = await chat.ask("Hi")
    assert turn.text == "complete"


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_text": "why"},
        {"reasoning_details": [REASONING_DETAIL | {"text": "why"}]},
        {"reasoning": "why", "reasoning_details": [REASONING_DETAIL | {"text": "why"}]},
    ],
)
async def test_reasoning_is_read_once_from_any_field(chat, provider, fields):
    provider.enqueue(make_sse_response(build_chunk(**fields), build_chunk("stop", content="Hi")))
    assert (await chat.ask("Hi")).thoughts == "why"


async def test_thought_tokens_in_total_and_mistral_cached_tokens_are_counted(chat, provider):
    raw_usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 45, "num_cached_tokens": 8}
    provider.enqueue(make_sse_response(build_chunk("stop", content="Hi") | {"usage": raw_usage}))
    usage = (await chat.ask("Hi")).usage
    assert (usage.output_tokens, usage.thought_tokens, usage.cached_tokens) == (5, 30, 8)


async def test_final_usage_event_completes_stream_unless_output_limit_is_reached(chat, provider):
    usage_event = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5}}
    provider.default_reply = make_sse_response(build_chunk(content="Hi"), usage_event)
    assert (await chat.ask("One")).text == "Hi"
    chat.use("openai/qwen", max_tokens=5)
    with pytest.raises(ModelError, match="length limit"):
        await chat.ask("Two")
