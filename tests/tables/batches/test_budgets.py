"""The output limit and the reservation of a batch, measured by what the provider bills."""

import contextlib
import random
import re

import pytest

from agsdk_notebook import BudgetError
from agsdk_notebook.store import batches, spending
from tests.support.batch_jobs import PROMPT, get_row, submit_and_stop
from tests.support.billing import USD_PER_OUTPUT_TOKEN, BilledModel, get_output_limit
from tests.support.provider import MockReply

BATCH_USD_PER_OUTPUT_TOKEN = USD_PER_OUTPUT_TOKEN / 2


def list_output_limits(provider):
    return sorted({get_output_limit(request) for request in provider.batch_requests})


async def test_output_limit_divides_the_remaining_budget_among_the_rows(chat, provider):
    await chat.each(list(range(50)), PROMPT, batch=True, max_cost="$0.50")
    share = 0.5 / 50 / BATCH_USD_PER_OUTPUT_TOKEN
    (output_limit,) = list_output_limits(provider)
    assert 0.95 * share < output_limit < share


async def test_no_output_limit_is_added_if_the_budget_covers_the_longest_replies(chat, provider):
    await chat.each([0], PROMPT, batch=True, max_cost="$100")
    assert list_output_limits(provider) == [None]


@pytest.mark.parametrize(
    ("model", "thinking", "min_limit"),
    [
        ("openai/gpt-4o", None, 1024),
        ("anthropic/claude-sonnet-5", "none", 1024),
        ("gemini/gemini-3.8-flash", None, 4096),
    ],
)
async def test_small_budget_submits_fewer_rows_at_the_minimum_output_limit(chat, provider, model, thinking, min_limit):
    chat.use(model, thinking=thinking)
    frame = await chat.each(list(range(20)), PROMPT, batch=True, max_cost=min_limit * 11)
    assert frame.error.isna().all()
    assert provider.batches[0].request_count == 10
    assert list_output_limits(provider)[0] == min_limit


async def test_output_limit_exceeds_the_thinking_budget(chat, provider):
    chat.use("anthropic/claude-haiku-4-5", thinking="medium")
    await chat.each(list(range(4)), PROMPT, batch=True, max_cost="20k")
    assert list_output_limits(provider)[0] > provider.batch_requests[0].body["thinking"]["budget_tokens"]


async def test_reply_that_the_output_limit_cuts_is_resubmitted_with_a_larger_limit(chat, provider):
    provider.default_reply = BilledModel(lambda request: 3000 if get_row(request) == 0 else 5)
    frame = await chat.each(list(range(50)), PROMPT, batch=True, max_cost="$0.50")
    assert set(frame.answer) == {"complete"}
    assert [batch.request_count for batch in provider.batches] == [50, 1]


async def test_resumed_again_job_counts_its_collected_batches_toward_max_cost(open_session, provider):
    chat = open_session(max_request_count=1).current_chat
    provider.default_reply = MockReply("An answer.", usage=(10, 90))
    await submit_and_stop(chat, provider, [0, 1], again=True, max_cost="$10")
    provider.end_batch(provider.batches[0])
    await submit_and_stop(chat, provider, [0, 1], again=True, max_cost="$10")
    provider.is_paused = False

    await chat.each([0, 1], PROMPT, batch=True, again=True, max_cost="$10")

    store = chat.workspace.store
    assert spending.get_job_spending(store, batches.load_batches(store)[0].job_key).spent_tokens == 200


async def test_budget_below_one_reservation_submits_nothing(chat, provider):
    with pytest.raises(BudgetError, match=r"needs a reservation of 1,\d+ tokens.*--max-cost"):
        await chat.each([0], PROMPT, batch=True, max_cost=500)
    assert provider.batches == []


@pytest.mark.parametrize("seed", range(6))
async def test_limit_holds_for_any_reply_sizes_stops_and_restarts(open_session, provider, seed):
    rng = random.Random(seed)
    sizes = [rng.choice([3, 300, rng.randint(1, 9000)]) for _ in range(60)]
    provider.default_reply = model = BilledModel(lambda request: sizes[get_row(request)])
    limit_usd = round(rng.uniform(0.05, 0.3), 2)
    is_calendar_budget = seed % 2
    for is_stopped in (True, False, False):
        chat = open_session(max_request_count=rng.randint(5, 60)).current_chat
        options = {} if is_calendar_budget else {"max_cost": f"${limit_usd}"}
        if is_calendar_budget:
            chat.budget = f"${limit_usd}/month"
        provider.is_paused = False
        with contextlib.suppress(BudgetError):
            if is_stopped:
                await submit_and_stop(chat, provider, range(60), **options)
            else:
                await chat.each(list(range(60)), PROMPT, batch=True, **options)
    assert limit_usd / 2 < model.billed_usd / 2 <= limit_usd


async def test_reservation_in_a_calendar_budget_outlives_the_session(open_session, provider):
    first_session = open_session()
    first_session.current_chat.budget = "$0.10/day"
    await submit_and_stop(first_session.current_chat, provider, range(10))
    await first_session.close()
    chat = open_session().current_chat
    chat.budget = "$0.09/day"
    with pytest.raises(BudgetError, match="reserved by `%agent batches`"):
        await chat.ask("Hello")


async def test_reservation_holds_in_the_chat_budget_after_stop(chat, provider):
    chat.budget = "$0.10"
    await submit_and_stop(chat, provider, range(10))
    with pytest.raises(BudgetError, match="reserved by `%agent batches`"):
        await chat.each([99], PROMPT, batch=True)


async def test_collection_replaces_the_reservation_with_the_actual_cost(session, chat, provider):
    chat.budget = "$0.10/day"
    frame = await chat.each(list(range(10)), PROMPT, batch=True)
    (budget,) = session.workspace.calendar_budgets.active
    budget.refresh()
    assert budget.remaining == pytest.approx(0.1 - frame.attrs["cost_usd"])


async def test_limit_holds_for_pdfs_that_have_many_tokens_per_page(chat, provider, tmp_path):
    directory = tmp_path / "scans"
    directory.mkdir()
    for index in range(10):
        (directory / f"{index}.pdf").write_bytes(b"%PDF-1.4\n" + b"<< /Type /Page >>\n" * 20)
    provider.default_reply = MockReply("A scan.", usage=(20 * 3000, 5))
    with pytest.raises(BudgetError):
        await chat.each(directory, "Describe {{row}}", batch=True, max_cost="$0.30")
    assert 0.15 < chat.usage.cost_usd.sum() <= 0.30


async def test_billed_rows_without_results_count_toward_the_budget(session, chat, provider):
    chat.use("gemini/gemini-3.8-flash")
    chat.budget = "$1/day"
    await submit_and_stop(chat, provider, range(4))
    provider.end_batch(provider.batches[0], "cancelled", processed_count=3)
    provider.batches[0].output_file = None
    await session.batches()
    (budget,) = session.workspace.calendar_budgets.active
    budget.refresh()
    assert budget.spent > 0


async def test_job_without_a_limit_stops_at_the_unconfirmed_amount(chat, provider):
    provider.default_reply = model = BilledModel(lambda request: 1000)
    chat.use("openai/gpt-4o", priced_as="openai/o1")
    with pytest.raises(BudgetError, match="At this rate, the job will cost"):
        await chat.each(list(range(200)), PROMPT, batch=True)
    assert chat.usage.cost_usd.sum() <= 5
    assert len(model.billed_outputs) < 200


async def test_rerun_asks_for_no_confirmation_of_rows_that_are_already_submitted(chat, provider):
    await submit_and_stop(chat, provider, range(1001), max_cost="$10")
    provider.is_paused = False
    assert (await chat.each(list(range(1001)), PROMPT, batch=True)).error.isna().all()


async def test_preview_prices_a_batch_at_half(chat):
    previews = [
        chat.create_table_job("each", [list(range(1000))], PROMPT, batch=batch).preview() for batch in (False, True)
    ]
    online_usd, batch_usd = (float(re.search(r"about \$([\d.]+)", preview)[1]) for preview in previews)
    assert batch_usd == pytest.approx(online_usd / 2, rel=0.02)
