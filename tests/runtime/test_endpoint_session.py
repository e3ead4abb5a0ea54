"""A config that sets its own endpoint, to which the runtime connects without the gateway."""

import pytest
from google.antigravity import LocalAgentConfig, types

from agsdk_notebook import AgentError, BudgetError, InputError, ModelError
from agsdk_notebook.runtime import endpoint_session
from tests.support.provider import MockError, MockReply, make_tool_call


def multiply_by_two(n: int):
    return 2 * n


@pytest.fixture
async def endpoint_chat(chat, provider):
    """A chat that has one ordinary turn, and then a config with its own endpoint."""
    await chat.ask("before the config")
    endpoint = types.GeminiAPIEndpoint(base_url=provider.url, api_key="own-key")
    targets = [types.ModelTarget(name="own", types=[model_type], endpoint=endpoint) for model_type in types.ModelType]
    chat.configure(LocalAgentConfig(models=targets, tools=[multiply_by_two]))
    return chat


async def test_endpoint_turn_gets_earlier_context_and_reports_text_tools_and_usage(endpoint_chat, provider):
    provider.enqueue(make_tool_call("multiply_by_two", n=4), MockReply("Eight.", thoughts="Easy."))
    turn = await endpoint_chat.ask("Multiply")
    assert turn.text == "Eight."
    assert turn.thoughts == "Easy."
    assert turn.model == "own"
    assert turn.usage.total_tokens == 245
    assert turn.tool_calls[0].result == "8"
    assert "before the config" in provider.requests[1].last_text


async def test_failed_endpoint_turn_is_omitted_from_later_context(endpoint_chat, provider):
    provider.enqueue("Eight.", MockError(400, "bad"))
    await endpoint_chat.ask("Multiply")
    with pytest.raises(ModelError, match="bad"):
        await endpoint_chat.ask("rejected prompt")
    await endpoint_chat.ask("after")
    assert "Eight." in provider.requests[-1].last_text
    assert "rejected prompt" not in str(provider.requests[-1].body)


async def test_model_override_with_config_endpoint_raises_input_error(endpoint_chat):
    with pytest.raises(InputError, match="sets its own endpoint"):
        await endpoint_chat.ask("Hi", model="openai/m")


async def test_empty_endpoint_replies_fail_after_a_bounded_number_of_requests(endpoint_chat, provider):
    provider.requests.clear()
    provider.default_reply = MockReply("")
    with pytest.raises(AgentError):
        await endpoint_chat.ask("never answered")
    assert len(provider.requests) < 60


async def test_token_budget_ends_an_endpoint_turn_before_its_next_request(endpoint_chat, provider, monkeypatch):
    monkeypatch.setattr(endpoint_session, "_USAGE_TIMEOUT_SECONDS", None)
    provider.requests.clear()
    provider.default_reply = make_tool_call("multiply_by_two", n=4)
    endpoint_chat.budget = endpoint_chat.spent_tokens + 1
    with pytest.raises(BudgetError, match="of its budget"):
        await endpoint_chat.ask("Multiply")
    await endpoint_chat.close()
    assert len(provider.requests) == 1
