"""Spending limits and cost confirmation for `chat.each`."""

import pytest

from agsdk_notebook import BudgetError, InputError
from tests.support.cells import enter_cell
from tests.support.provider import MockReply

#: One row more than a job may send without confirmation.
MANY_ROWS = list(range(1001))


@pytest.fixture
def long_rows():
    return [f"{index} " + "word " * 20_000 for index in range(100)]


@pytest.mark.parametrize("amount", [60_100, "$0.2252"])
@pytest.mark.parametrize(("option", "expected_message"), [("budget", "budget"), ("max_cost", "--max-cost")])
@pytest.mark.slow
async def test_concurrent_rows_exceed_limit_by_at_most_one_request(chat, provider, option, expected_message, amount):
    provider.default_reply = MockReply("ok", delay_seconds=0.02)
    chat.budget = amount if option == "budget" else None

    with pytest.raises(BudgetError, match=expected_message) as error_info:
        await chat.each(list(range(1000, 1900)), "{{row}}", max_cost=amount if option == "max_cost" else None)

    # 500 requests fit, and one more is sent because a remainder is left.
    assert error_info.value.turn.value.answer.count() == 501
    assert len(provider.requests) == 501


async def test_concurrent_jobs_share_chat_budget(chat, provider):
    provider.default_reply = MockReply("ok", delay_seconds=0.02)
    chat.budget = 24_100

    runs = [
        chat.create_table_job("each", [list(range(100, 900))], prompt).start(chat)
        for prompt in ("a {{row}}", "b {{row}}")
    ]

    for run in runs:
        with pytest.raises(BudgetError):
            await run
    assert len(provider.requests) == 201


@pytest.mark.slow
async def test_expensive_job_requires_max_cost_despite_limit(chat, provider, long_rows):
    with pytest.raises(BudgetError, match=r"about \$6.*--max-cost \$10"):
        await chat.each(long_rows, "{{row}}", limit=100)
    assert provider.requests == []


@pytest.mark.slow
async def test_large_job_with_unknown_price_requires_max_cost_in_tokens(chat, provider, long_rows):
    chat.use("openai/unlisted")
    with pytest.raises(BudgetError, match=r"unknown price.*--max-cost 11m"):
        await chat.each([f"{row}{suffix}" for row in long_rows for suffix in "abc"], "{{row}}")
    assert provider.requests == []


@pytest.mark.slow
async def test_max_cost_in_dollars_is_rejected_for_unknown_price(chat, provider, long_rows):
    chat.use("openai/unlisted")
    with pytest.raises(InputError, match="no known price"):
        await chat.each(long_rows, "{{row}}", max_cost="$9")
    assert provider.requests == []


@pytest.mark.slow
async def test_job_with_many_rows_needs_no_confirmation_with_max_cost(chat):
    chat.use("openai/unlisted")
    result = await chat.each(MANY_ROWS, "{{row}}", max_cost="1m")
    assert result.answer.count() == 1001


async def test_preview_reports_request_count_without_sending(chat, provider):
    assert "1,001 new requests" in chat.create_table_job("each", [MANY_ROWS], "{{row}}").preview()
    assert provider.requests == []


@pytest.mark.slow
async def test_job_with_many_rows_requires_limit(chat, provider):
    with pytest.raises(BudgetError, match=r"about \$\d.*--limit 1001"):
        await chat.each(MANY_ROWS, "{{row}}")
    assert provider.requests == []


@pytest.mark.slow
async def test_replayed_rows_do_not_count_towards_confirmation_threshold(chat, provider):
    with enter_cell("a"):
        await chat.each(MANY_ROWS, "{{row}}", limit=1)
    with enter_cell("a"):
        result = await chat.each(MANY_ROWS, "{{row}}")
    assert result.answer.count() == 1001
    assert len(provider.requests) == 1001
