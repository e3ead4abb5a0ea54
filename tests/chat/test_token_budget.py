"""A chat's token budget when the provider reports no usage."""

import pandas as pd
import pytest

from agsdk_notebook import BudgetError
from tests.support.provider import MockReply


@pytest.fixture
async def over_budget_chat(chat, provider):
    provider.enqueue(MockReply("word " * 500, usage=None))
    chat.budget = 300
    await chat.ask("Hi")
    return chat


async def test_budget_counts_estimated_tokens_when_usage_is_unreported(over_budget_chat, provider):
    assert over_budget_chat.usage.total_tokens[0] is pd.NA
    with pytest.raises(BudgetError, match="%agent budget"):
        await over_budget_chat.ask("More")
    assert len(provider.requests) == 1


async def test_reset_does_not_restore_spent_budget(over_budget_chat, provider):
    await over_budget_chat.reset()
    with pytest.raises(BudgetError):
        await over_budget_chat.ask("More")
    assert len(provider.requests) == 1
