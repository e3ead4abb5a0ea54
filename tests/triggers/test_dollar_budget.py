"""A trigger's daily budget in dollars."""

import pytest

from agsdk_notebook import BudgetError, InputError
from tests.support.provider import make_tool_call
from tests.support.waiting import wait_until_async

#: The cost of a mock reply (100 input and 20 output tokens) on the default model of the tests.
REPLY_COST_USD = 100 * 2.5e-6 + 20 * 10e-6


async def test_single_run_is_aborted_when_it_spends_daily_budget(session, provider):
    provider.default_reply = make_tool_call("unknown_tool")
    session.workspace.variables["noop"] = lambda: None
    await session.triggers.every("tick", "1h", "Go", fresh=True, allow=["noop"], budget=f"${REPLY_COST_USD * 2.5:f}")
    with pytest.raises(BudgetError, match="This run stopped at the trigger's daily budget"):
        await session.triggers.test("tick")
    assert len(provider.requests) == 3


async def test_dollar_budget_is_rejected_for_model_without_price(session, chat, provider):
    chat.use("openai/unlisted")
    with pytest.raises(InputError, match="--priced-as"):
        await session.triggers.every("tick", "1h", "tick", budget="$1")
    assert provider.requests == []


async def test_exhausted_budget_still_blocks_trigger_after_restart(open_session, provider):
    for _ in range(2):
        session = open_session()
        trigger = await session.triggers.every("tick", "10ms", "tick", fresh=True, budget=f"${REPLY_COST_USD * 1.5:f}")
        await wait_until_async(lambda trigger=trigger: trigger.is_blocked and trigger.inbox.pending_count)
        await session.close()
    assert len(provider.requests) == 2
