"""The Responses protocol: response storage, gateways and reasoning summaries."""

from tests.support.provider import MODELS_BY_PROTOCOL, MockError
from tests.support.tools import add


async def test_request_disables_storage_at_provider(chat, provider):
    # The Responses API stores a response unless `store` is false.
    chat.use(MODELS_BY_PROTOCOL["responses"])
    await chat.ask("Hi")
    assert provider.requests[0].body["store"] is False


async def test_api_setting_selects_responses_protocol_on_gateway(chat, provider):
    chat.tools.add(add)
    chat.use("openai/gpt-6-luna", api="responses")
    turn = await chat.ask("Hi")
    assert turn.text == "re: Hi"
    assert provider.requests[-1].body["store"] is False


async def test_request_is_retried_without_reasoning_summary_for_unverified_organization(chat, provider):
    provider.enqueue(MockError(400, "Your organization must be verified to generate reasoning summaries"))
    turn = await chat.ask("Hi", model=MODELS_BY_PROTOCOL["responses"])
    assert turn.text == "re: Hi"
    rejected_request, retried_request = provider.requests
    assert "reasoning" in rejected_request.body
    assert "reasoning" not in retried_request.body
