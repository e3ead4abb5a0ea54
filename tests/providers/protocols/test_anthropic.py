"""Request fields that are specific to Claude: schemas and thinking."""

import json

import pytest

from tests.support.provider import MODELS_BY_PROTOCOL, make_sse_response
from tests.support.tools import Sum, add

RECURSIVE_SCHEMA = {
    "$ref": "#/$defs/n",
    "$defs": {"n": {"type": "object", "properties": {"child": {"$ref": "#/$defs/n"}}}},
}


@pytest.mark.parametrize("api", ["messages", "chat"])
async def test_schema_with_unsupported_constraints_is_sent_natively(chat, provider, api):
    chat.use(MODELS_BY_PROTOCOL["messages"], api=api)
    provider.enqueue('{"total": 1}')
    turn = await chat.ask("Sum", schema=Sum)
    assert turn.value.total == 1
    (request,) = provider.requests
    assert "json_schema" in json.dumps(request.body)


@pytest.mark.parametrize("api", ["messages", "chat"])
async def test_recursive_schema_is_not_sent_natively(chat, provider, api):
    chat.use(MODELS_BY_PROTOCOL["messages"], api=api)
    provider.enqueue('{"child": {}}')
    turn = await chat.ask("Tree", schema=RECURSIVE_SCHEMA)
    assert turn.value == {"child": {}}
    (request,) = provider.requests
    assert "json_schema" not in json.dumps(request.body)


async def test_thinking_level_is_sent_as_effort_to_adaptive_model(chat, provider):
    chat.use("anthropic/claude-sonnet-5", thinking="max")
    await chat.ask("Hi")
    (request,) = provider.requests
    assert request.body["thinking"] == {"type": "adaptive", "display": "summarized"}
    assert request.body["output_config"] == {"effort": "max"}


async def test_thinking_level_is_sent_as_token_budget_to_older_model(chat, provider):
    chat.use("anthropic/claude-haiku-4-5", thinking="low")
    await chat.ask("Hi")
    (request,) = provider.requests
    assert request.body["thinking"] == {"type": "enabled", "budget_tokens": 1024}


async def test_reply_that_failed_schema_enforcement_is_retried_without_running_its_calls(chat, provider):
    chat.tools.add(add)
    tool_use = {"type": "tool_use", "id": "c", "name": "add", "input": {"a": 1}}
    invalid_reply = make_sse_response(
        {"type": "content_block_start", "index": 0, "content_block": tool_use},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "schema_enforcement_failed"}},
    )
    provider.enqueue(invalid_reply, '{"total": 1}')
    turn = await chat.ask("Add", schema=Sum, model="anthropic/claude-sonnet-5")
    assert turn.value.total == 1
    assert not turn.tool_calls
