"""`--max-cost`, chat budgets and confirmation in table jobs, measured by what the provider bills."""

import asyncio
import contextlib
import enum
import random
import re

import pydantic
import pytest

from agsdk_notebook import AgentError, BudgetError, InputError, StoppedError, StoreError
from tests.support.billing import BilledModel, compute_request_usd, get_output_limit
from tests.support.protocols import ChatCompletionsCodec
from tests.support.provider import MockError, MockReply, make_sse_response, make_tool_call
from tests.support.waiting import wait_until_async


def get_row(request):
    return int(request.last_text.split()[-1])


@pytest.fixture
def forms(chat, monkeypatch):
    """Make the session attended. Each form's text is appended to the list, and gets its first option."""
    texts = []

    async def accept(turn, question):
        texts.append(question.text)
        return question.options[:1]

    monkeypatch.setattr(chat.workspace, "get_prompter", lambda: accept)
    return texts


async def test_max_cost_holds_when_long_answers_follow_short_ones(chat, provider):
    provider.default_reply = model = BilledModel(lambda request: 5 if get_row(request) < 300 else 4000, 0.01)
    with pytest.raises(BudgetError, match=r"reached --max-cost \$1.00"):
        await chat.each(list(range(600)), "Row {{row}}", max_cost="$1")
    assert 1 <= model.billed_usd <= 1 + compute_request_usd(4000)


async def test_max_cost_holds_when_the_reported_cost_exceeds_the_list_price(chat, provider):
    request_usd = 20 * compute_request_usd(200)
    usage = {"prompt_tokens": 100, "completion_tokens": 200, "cost": request_usd}
    event = ChatCompletionsCodec.build_chunk("stop", content="ok") | {"usage": usage}
    provider.default_reply = lambda request: make_sse_response(event)
    with pytest.raises(BudgetError):
        await chat.each(list(range(100)), "Row {{row}}", max_cost="$0.50", concurrency=32)
    assert 0.5 <= len(provider.requests) * request_usd <= 0.5 + request_usd


@pytest.mark.parametrize("seed", range(8))
async def test_limit_is_exceeded_by_at_most_one_request_for_any_sizes_retries_and_stops(chat, provider, seed):
    rng = random.Random(seed)
    row_count = 120
    sizes = [rng.choice([3, 20, 20, 300, rng.randint(1, 9000)]) for _ in range(row_count)]
    if rng.random() < 0.5:
        sizes.sort(reverse=rng.random() < 0.3)
    model = BilledModel(lambda request: sizes[get_row(request)] if "Row" in request.last_text else 1, 0.002)
    provider.default_reply = lambda request: MockError(503) if rng.random() < 0.05 else model(request)
    limit_usd = round(sum(map(compute_request_usd, sizes)) * rng.uniform(0.2, 0.8), 2)
    options = {"concurrency": rng.choice([2, 16, None])}
    scope = ("job", "chat", "day")[seed % 3]
    if scope == "job":
        options["max_cost"] = f"${limit_usd}"
    else:
        chat.budget = f"${limit_usd}" if scope == "chat" else f"${limit_usd}/day"
    for stop_after in (rng.randint(1, 20), rng.randint(21, 40), None):
        run = chat.create_table_job("each", [list(range(row_count))], "Row {{row}}", **options).start(chat)
        if stop_after:
            await wait_until_async(lambda count=stop_after, run=run: len(model.billed_outputs) >= count or run.error)
            run.stop()
        with contextlib.suppress(AgentError):
            await run
    assert isinstance(run.error, BudgetError)
    assert limit_usd <= model.billed_usd + 1e-9 <= limit_usd + compute_request_usd(max(sizes))
    assert set(run.turn.value.answer.dropna()) == {"complete"}


async def test_cut_reply_is_charged_and_asked_again_and_only_the_whole_reply_is_recorded(chat, provider, protocol):
    # Row 0 is sent alone, and row 2 starts together with row 1. A request that is sent alone gets no output limit.
    provider.default_reply = model = BilledModel(lambda request: 6000 if get_row(request) == 2 else 5, 0.01)
    frame = await chat.each(list(range(12)), "Row {{row}}", max_cost="100k")
    assert frame.answer.tolist() == ["complete"] * 12
    assert len(provider.requests) > 12
    assert frame.attrs["total_tokens"] == sum(model.billed_outputs) + 100 * len(provider.requests)
    provider.requests.clear()
    assert (await chat.each(list(range(12)), "Row {{row}}")).answer.tolist() == ["complete"] * 12
    assert provider.requests == []


async def test_added_output_limit_exceeds_the_unchanged_thinking_budget(chat, provider):
    chat.use("anthropic/claude-sonnet-4-5", thinking="low")
    provider.default_reply = BilledModel(lambda request: 5, 0.01)
    await chat.each(list(range(8)), "Row {{row}}", max_cost="$1")
    (thinking_tokens,) = {request.body["thinking"]["budget_tokens"] for request in provider.requests}
    output_limits = set(map(get_output_limit, provider.requests))
    assert len(output_limits) > 1
    assert min(output_limits) > thinking_tokens


async def test_rows_succeed_on_a_server_that_rejects_the_added_output_limit(chat, provider):
    def reply(request):
        is_too_large = (get_output_limit(request) or 0) > 1500
        return MockError(400, "max_tokens is too large") if is_too_large else MockReply("ok", delay_seconds=0.01)

    provider.default_reply = reply
    frame = await chat.each(list(range(80)), "Row {{row}}", max_cost="$1", concurrency=4)
    assert frame.answer.tolist() == ["ok"] * 80
    # The limit is halved after each rejection: 4096, 2048, 1024. At most 4 requests are in flight with each.
    assert 80 < len(provider.requests) <= 80 + 2 * 4


async def test_turn_gets_no_output_limit_under_a_small_budget(chat, provider):
    chat.budget = "$0.01"
    await chat.ask("Hello")
    assert get_output_limit(provider.requests[0]) is None


async def run_until_cost_limit(chat, **options):
    with pytest.raises(BudgetError, match="--max-cost") as raised:
        await chat.each(list(range(100)), "Row {{row}}", **options)
    return raised.value.turn.value


async def test_rerun_of_a_job_at_its_max_cost_spends_nothing_more(open_session, provider):
    provider.default_reply = BilledModel(lambda request: 200)
    first = await run_until_cost_limit(open_session().current_chat, max_cost="$0.05")
    request_count = len(provider.requests)
    second = await run_until_cost_limit(open_session().current_chat, max_cost="$0.05")
    assert len(provider.requests) == request_count
    assert second.answer.equals(first.answer)


@pytest.mark.parametrize("options", [{"max_cost": "$0.10"}, {"max_cost": "$0.05", "again": True}], ids=str)
async def test_higher_max_cost_or_again_spends_the_same_amount_once_more(chat, provider, options):
    provider.default_reply = model = BilledModel(lambda request: 200)
    await run_until_cost_limit(chat, max_cost="$0.05")
    await run_until_cost_limit(chat, **options)
    assert 0.1 <= model.billed_usd <= 0.1 + 2 * compute_request_usd(200)


async def test_fully_recorded_job_replays_under_a_lower_max_cost(chat, provider):
    provider.default_reply = BilledModel(lambda request: 200)
    await chat.each(list(range(20)), "Row {{row}}")
    assert (await chat.each(list(range(20)), "Row {{row}}", max_cost="$0.001")).answer.count() == 20


async def test_unattended_job_stops_when_its_first_answers_project_past_five_dollars(chat, provider):
    provider.default_reply = model = BilledModel(lambda request: 8000)
    with pytest.raises(BudgetError, match=r"the job will cost \$\d\d\.\d\d\..*add --max-cost \$\d+") as raised:
        await chat.each(list(range(600)), "Row {{row}}")
    assert model.billed_usd < 5
    assert raised.value.turn.value.answer.count() == model.billed_outputs.count(8000) > 0


async def test_job_asks_again_when_it_projects_past_one_and_a_half_times_the_confirmed_cost(chat, provider, forms):
    provider.default_reply = BilledModel(lambda request: 4000 if get_row(request) < 40 else 12_000)
    frame = await chat.each(list(range(150)), "Row {{row}}", concurrency=4)
    projections = [float(re.search(r"will cost \$([\d.]+)\.", text)[1]) for text in forms]
    assert frame.answer.count() == 150
    assert 5 < projections[0] < 7
    assert projections[1] >= 1.5 * projections[0] - 0.02


@pytest.mark.parametrize(("budget", "form_count"), [("$20", 0), ("$20/day", 1)])
async def test_only_a_chat_budget_is_consent_to_spend_over_five_dollars(chat, provider, forms, budget, form_count):
    provider.default_reply = BilledModel(lambda request: 8000)
    chat.budget = budget
    await chat.each(list(range(80)), "Row {{row}}", concurrency=2)
    assert len(forms) == form_count


async def test_stop_cancels_an_open_confirmation(chat, provider, monkeypatch):
    is_open = asyncio.Event()

    async def never_answer(turn, question):
        is_open.set()
        await asyncio.Future()

    monkeypatch.setattr(chat.workspace, "get_prompter", lambda: never_answer)
    provider.default_reply = BilledModel(lambda request: 8000)
    run = chat.create_table_job("each", [list(range(600))], "Row {{row}}").start(chat)
    await is_open.wait()
    run.stop()
    with pytest.raises(StoppedError):
        await run


def look_up():
    return "found"


def queue_expensive_tool_loop(chat, provider):
    """Queue four model calls that each cost about $2."""
    chat.tools.add(look_up)
    call = make_tool_call("look_up")
    call.usage = (100, 200_000)
    provider.enqueue(call, call, call, call, "Done.")


async def test_unattended_turn_stops_on_passing_five_dollars(chat, provider):
    queue_expensive_tool_loop(chat, provider)
    with pytest.raises(BudgetError, match=r"This turn has spent \$6.00\..*%agent budget \$10"):
        await chat.ask("Go")
    assert len(provider.requests) == 3


async def test_attended_turn_continues_after_one_confirmation(chat, provider, forms):
    queue_expensive_tool_loop(chat, provider)
    assert (await chat.ask("Go")).text == "Done."
    assert forms == ["This turn has spent $6.00."]


async def test_max_cost_of_a_few_tokens_suggests_dollars(chat):
    with pytest.raises(InputError, match=r"write --max-cost \$5"):
        await chat.each([1], "{{row}}", max_cost=5)


def test_estimate_of_an_enum_answer_comes_from_its_schema(chat):
    class Label(pydantic.BaseModel):
        sentiment: enum.Enum("Sentiment", {"good": "good", "bad": "bad"})

    preview = chat.create_table_job("each", [[1, 2]], "{{row}}", schema=Label).preview()
    assert 5 <= int(re.search(r"each answer takes (\d+) tokens", preview)[1]) <= 12


async def test_job_stops_when_the_disk_is_full(chat, provider):
    store = chat.workspace.store
    provider.default_reply = "x" * 5000
    store.query(f"PRAGMA max_page_count = {store.query('PRAGMA page_count')[0][0] + 30}")
    with pytest.raises(StoreError, match="full"):
        await chat.each(list(range(400)), "Row {{row}}", concurrency=4)
    assert len(provider.requests) < 40
