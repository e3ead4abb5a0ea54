"""The Gemini protocol: generation settings, tool results, continuations and malformed tool calls."""

import base64

import pytest
from google.genai import types as genai

from agsdk_notebook import ModelError
from tests.support.provider import MODELS_BY_PROTOCOL, MockReply, make_tool_call
from tests.support.tools import add, plot

GENERATION_SETTINGS = {"thinking": "low", "temperature": 0, "max_tokens": 50}
MALFORMED_CALL_REPLY = MockReply(finish_reason="MALFORMED_FUNCTION_CALL")


async def test_gemini_3_request_has_thinking_level(chat, provider):
    chat.use("gemini/gemini-3.8-flash", base_url=provider.url, **GENERATION_SETTINGS)
    await chat.ask("Hi")
    (request,) = provider.requests
    config = genai.GenerationConfig.model_validate(request.body["generationConfig"])
    assert config.thinking_config.thinking_level == "LOW"


async def test_gemini_2_request_has_thinking_budget_and_generation_settings(chat, provider):
    chat.use("gemini/gemini-2.5-pro", base_url=provider.url, **GENERATION_SETTINGS)
    await chat.ask("Hi")
    (request,) = provider.requests
    assert request.body["generationConfig"] == {
        "temperature": 0,
        "maxOutputTokens": 50,
        "thinkingConfig": {"includeThoughts": True, "thinkingBudget": 1024},
    }


async def test_tool_result_request_has_thought_signature_and_matching_call_id(chat, provider):
    chat.tools.add(add)
    provider.enqueue(MockReply(thoughts="why", tool_calls=[("add", {"a": 3})]), "3", make_tool_call("add", a=2), "2")
    await chat.ask("A tool loop on another protocol")
    await chat.ask("A tool loop on Gemini", model="gemini-3.8-flash")

    body = provider.requests[3].body
    *_, call_content, result_content = map(genai.Content.model_validate, body["contents"])
    assert call_content.parts[0].thought_signature == b"sig"
    assert result_content.parts[0].function_response.id == call_content.parts[0].function_call.id
    genai.Tool.model_validate(body["tools"][0])


@pytest.mark.parametrize(
    ("model", "is_nested", "expected_extra_message_count"),
    [("gemini-3.8-flash", True, 0), ("gemini-2.5-flash", False, 1)],
)
async def test_image_in_tool_result_is_nested_or_sent_in_separate_message(
    chat, provider, model, is_nested, expected_extra_message_count
):
    chat.tools.add(plot)
    provider.enqueue(make_tool_call("plot"))
    await chat.ask("Plot", model=model)

    result_message, *extra_messages = provider.requests[1].body["contents"][2:]
    (result_part,) = result_message["parts"]
    assert ("parts" in result_part["functionResponse"]) == is_nested
    assert len(extra_messages) == expected_extra_message_count


async def test_continuation_token_is_sent_back_and_responses_are_joined(chat, provider):
    chat.use(MODELS_BY_PROTOCOL["gemini"])
    provider.enqueue(MockReply("One ", finish_reason="CONTINUATION"), "two")
    turn = await chat.ask("Count")
    assert turn.text == "One two"
    assert turn.usage.total_tokens == 240
    assert base64.b64decode(provider.requests[1].body["continuationToken"]) == b"more"


async def test_reply_that_is_incomplete_after_last_continuation_fails_turn(chat, provider):
    chat.use(MODELS_BY_PROTOCOL["gemini"])
    provider.default_reply = MockReply("More ", finish_reason="CONTINUATION")
    with pytest.raises(ModelError, match="length limit"):
        await chat.ask("Count")
    assert len(provider.requests) == 20


async def test_malformed_tool_call_is_retried_once_per_turn(chat, provider):
    chat.use(MODELS_BY_PROTOCOL["gemini"])
    provider.enqueue(MALFORMED_CALL_REPLY, "Valid")
    turn = await chat.ask("Call")
    assert turn.text == "Valid"

    provider.enqueue(MALFORMED_CALL_REPLY, MALFORMED_CALL_REPLY)
    with pytest.raises(ModelError, match="malformed"):
        await chat.ask("Call again")


@pytest.mark.parametrize(
    ("model", "expected_config"),
    [
        ("gemini-3.8-flash", {"includeThoughts": True, "thinkingLevel": "LOW"}),
        ("gemini-2.5-flash-lite", {"thinkingBudget": 0}),
    ],
)
async def test_thinking_none_disables_thinking_or_selects_lowest_level(chat, provider, model, expected_config):
    chat.use(model, thinking="none")
    await chat.ask("Hi")
    assert provider.requests[0].body["generationConfig"]["thinkingConfig"] == expected_config
