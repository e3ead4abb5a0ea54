"""`MockProvider` against the official clients, which must parse its streams and its validation errors."""

import anthropic
import openai
import pytest
from google import genai

from tests.support.provider import MockReply
from tests.support.tools import Sum

MESSAGES = [{"role": "user", "content": "Hi"}]
REPLY = MockReply(["Hel", "lo"], "Hmm.", [("add", {"a": 1})])
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
FORGED_THINKING = {"role": "assistant", "content": [{"type": "thinking", "thinking": "a", "signature": "b"}]}
CONSTRAINED_OUTPUT = {"format": {"type": "json_schema", "schema": Sum.model_json_schema()}}


@pytest.fixture
def openai_client(provider):
    with openai.OpenAI(api_key="none", max_retries=0, _strict_response_validation=True) as client:
        yield client


@pytest.fixture
def anthropic_client(provider):
    with anthropic.Anthropic(api_key="none", max_retries=0, _strict_response_validation=True) as client:
        yield client


def test_openai_client_parses_chat_completions_stream(provider, openai_client):
    provider.enqueue(REPLY)
    with openai_client.chat.completions.stream(model="m", messages=MESSAGES) as stream:
        message = stream.get_final_completion().choices[0].message
    assert message.content == "Hello"
    assert message.tool_calls[0].function.arguments == '{"a": 1}'


def test_openai_client_parses_responses_stream(provider, openai_client):
    provider.enqueue(REPLY)
    with openai_client.responses.stream(model="m", input=MESSAGES, reasoning={"summary": "auto"}) as stream:
        response = stream.get_final_response()
    reasoning, _, tool_call = response.output
    assert reasoning.summary[0].text == "Hmm."
    assert response.output_text == "Hello"
    assert tool_call.arguments == '{"a": 1}'


def test_anthropic_client_parses_messages_stream(provider, anthropic_client):
    provider.enqueue(REPLY)
    thinking = {"type": "adaptive", "display": "summarized"}
    with anthropic_client.messages.stream(model="m", max_tokens=9, messages=MESSAGES, thinking=thinking) as stream:
        thinking_block, text_block, tool_use_block = stream.get_final_message().content
    assert thinking_block.thinking == "Hmm."
    assert text_block.text == "Hello"
    assert tool_use_block.input == {"a": 1}


def test_google_client_parses_gemini_stream(provider):
    provider.enqueue(REPLY)
    with genai.Client(api_key="none") as client:
        chunks = client.models.generate_content_stream(model="m", contents="Hi")
        parts = [part for chunk in chunks for part in chunk.parts]
    assert [part.text or part.function_call.args for part in parts] == ["Hmm.", "Hel", "lo", {"a": 1}]


@pytest.mark.parametrize(
    ("fields", "error_pattern"),
    [
        pytest.param({"model": "gpt-6-luna", "tools": [TOOL]}, "v1/resp", id="tools require Responses"),
        pytest.param({"model": "m", "extra_body": {"invented": 1}}, "invented: unknown field", id="unknown field"),
    ],
)
def test_invalid_chat_completions_request_is_rejected(provider, openai_client, fields, error_pattern):
    with pytest.raises(openai.BadRequestError, match=error_pattern):
        openai_client.chat.completions.create(messages=MESSAGES, **fields)
    provider.validation_errors.clear()


@pytest.mark.parametrize(
    ("input_item", "error_pattern"),
    [
        pytest.param({"role": "robot", "content": "Hi"}, "input.0", id="unknown role"),
        pytest.param({"type": "reasoning", "id": "r", "summary": []}, "not found", id="unknown reasoning item"),
    ],
)
def test_invalid_responses_request_is_rejected(provider, openai_client, input_item, error_pattern):
    with pytest.raises(openai.BadRequestError, match=error_pattern):
        openai_client.responses.create(model="m", input=[input_item])
    provider.validation_errors.clear()


@pytest.mark.parametrize(
    ("fields", "error_pattern"),
    [
        pytest.param({"messages": MESSAGES, "output_config": CONSTRAINED_OUTPUT}, "m.*mum' is not", id="numeric bound"),
        pytest.param({"messages": [*MESSAGES, FORGED_THINKING, *MESSAGES]}, "signature", id="forged signature"),
    ],
)
def test_invalid_messages_request_is_rejected(provider, anthropic_client, fields, error_pattern):
    with pytest.raises(anthropic.BadRequestError, match=error_pattern):
        anthropic_client.messages.create(model="m", max_tokens=9, **fields)
    provider.validation_errors.clear()
