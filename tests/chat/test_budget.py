"""A chat's budget in dollars, and the usage that is charged for incomplete responses."""

import threading

import pytest

from agsdk_notebook import BudgetError, Chat, InputError, ModelError
from tests.support.provider import MODELS_BY_PROTOCOL, MockError, MockReply
from tests.support.waiting import wait_until_async

#: The cost of a mock reply (100 input and 20 output tokens) on the default model of the tests.
REPLY_COST_USD = 100 * 2.5e-6 + 20 * 10e-6


async def test_exhausted_dollar_budget_blocks_requests_before_and_after_resume(open_session, provider):
    chat = open_session().current_chat
    chat.budget = f"${REPLY_COST_USD * 1.5:f}"
    await chat.ask("One")
    await chat.ask("Two")
    resumed_chat = await open_session().resume()
    for exhausted_chat in (chat, resumed_chat):
        with pytest.raises(BudgetError, match=r"has spent \$0.0009"):
            await exhausted_chat.ask("Three")
    assert len(provider.requests) == 2


async def test_response_without_usage_is_charged_by_estimate(chat, provider):
    chat.budget = "$0.001"
    provider.enqueue(MockReply("word " * 500, usage=None))
    await chat.ask("One")
    with pytest.raises(BudgetError):
        await chat.ask("Two")


async def test_rejected_request_is_not_charged(chat, provider, protocol):
    provider.enqueue(MockError(400))
    with pytest.raises(ModelError):
        await chat.ask("Hi")
    assert chat.spent_tokens == 0


async def test_request_stopped_before_first_token_is_charged_for_prompt(chat, provider, protocol):
    provider.enqueue(MockReply([threading.Event()], usage=(5000, 20)))
    chat.start("word " * 4000)
    await wait_until_async(lambda: len(provider.requests) == 1)
    await chat.stop()
    assert chat.spent_tokens > 4000


async def test_incomplete_claude_stream_is_charged_reported_input_and_estimated_output(chat, provider):
    provider.enqueue(MockReply("word " * 400, finish_reason=None, usage=(400_000, 20)))
    with pytest.raises(ModelError):
        await chat.ask("Hi", model=MODELS_BY_PROTOCOL["messages"])
    assert chat.spent_tokens > 400_400


async def test_dollar_budget_rejects_model_override_without_price(chat, provider):
    chat.budget = "$5"
    with pytest.raises(InputError, match="no known price"):
        await chat.ask("Hi", model="openai/unlisted")
    assert provider.requests == []


def test_chat_constructor_rejects_dollar_budget_for_model_without_price(provider):
    with pytest.raises(InputError, match="no known price"):
        Chat("openrouter/unlisted", api="messages", budget="$5")
    assert provider.requests == []


async def test_priced_as_enables_dollar_budget_for_unlisted_model(chat):
    chat.budget = "$5"
    chat.use("openai/unlisted", priced_as=MODELS_BY_PROTOCOL["openai"])
    turn = await chat.ask("Hi")
    assert turn.usage.cost_usd == pytest.approx(REPLY_COST_USD)
