"""Budgets per day and per month, which count everything that uses a store."""

import asyncio
import contextlib
import shutil
import sqlite3
import sys
import threading
from datetime import date, timedelta
from pathlib import Path

import pytest

from agsdk_notebook import BudgetError, Chat, InputError
from agsdk_notebook.store import spending
from agsdk_notebook.usage import Usage
from tests.support.billing import BilledModel, compute_request_usd
from tests.support.provider import MockReply, make_tool_call
from tests.support.waiting import wait_until_async

JOB_SCRIPT = """
import asyncio, sys
from agsdk_notebook import BudgetError, Chat

async def main():
    try:
        await Chat(budget="$1/month").each(list(range(300)), sys.argv[1] + " {{row}}")
    except BudgetError as error:
        print(error)

asyncio.run(main())
"""


def start_job_process(name):
    return asyncio.create_subprocess_exec(sys.executable, "-c", JOB_SCRIPT, name, stdout=asyncio.subprocess.PIPE)


async def test_monthly_budget_in_the_project_config_counts_earlier_sessions(open_session, provider):
    Path("agsdk.toml").write_text('budget = ["$5", "$0.01/month"]')
    provider.default_reply = BilledModel(lambda request: 1000)
    await open_session().current_chat.ask("First")
    with pytest.raises(BudgetError, match=r"The budget of \$0.01/month is spent: \$0.0103 this month"):
        await open_session("other.ipynb").current_chat.ask("Second")
    assert len(provider.requests) == 1


async def test_replay_is_free_under_a_spent_daily_budget(open_session, provider):
    await open_session().current_chat.ask("First")
    chat = open_session().current_chat
    chat.budget = "100/day"
    assert (await chat.ask("First")).text == "re: First"


async def test_daily_budget_applies_to_every_chat_until_it_is_removed(session, chat):
    chat.budget = "100/day"
    await chat.ask("First")
    other_chat = Chat(workspace=session.workspace)
    with pytest.raises(BudgetError, match="100 tokens/day"):
        await other_chat.ask("Second")
    chat.budget = "off/day"
    assert (await other_chat.ask("Second")).status == "done"


async def test_daily_budget_ignores_yesterday(chat):
    chat.budget = "100/day"
    await chat.ask("First")
    chat.workspace.store.write("UPDATE spending SET key = ?", (date.today() - timedelta(days=1)).isoformat())
    assert (await chat.ask("Second")).status == "done"


@pytest.mark.slow
async def test_monthly_budget_holds_across_concurrent_processes(provider):
    provider.default_reply = model = BilledModel(lambda request: 900, 0.05)
    processes = [await start_job_process(name) for name in ("a", "b", "c")]
    for process in processes:
        output, _ = await process.communicate()
        assert b"$1.00/month is spent" in output
    assert 1 <= model.billed_usd <= 1 + compute_request_usd(900)


@pytest.mark.slow
async def test_reservation_of_a_killed_process_is_released(chat, provider):
    provider.enqueue(MockReply([threading.Event()]))
    process = await start_job_process("a")
    await wait_until_async(lambda: provider.requests)
    chat.budget = "$1/month"
    run = chat.start("Hello")
    await wait_until_async(lambda: "share a budget" in run.turn.wait_reason)
    process.kill()
    await process.communicate()
    assert (await run).text == "re: Hello"


@pytest.mark.parametrize("fixture", ["release-0.1.0/store.db", "release-0.2.0/store/store.db"])
async def test_migration_counts_the_spending_that_a_release_stored(session, fixture):
    store = session.workspace.store
    shutil.copy(Path(__file__).parents[1] / "fixtures" / fixture, store.ensure_directory())
    with contextlib.closing(sqlite3.connect(store.path)) as connection:
        (expected,) = connection.execute("SELECT sum(data ->> '$.usage.total_tokens') FROM turns").fetchone()
    assert store.query("SELECT sum(tokens) FROM spending WHERE scope = 'day'")[0][0] == expected > 0


@pytest.mark.parametrize(
    ("amount", "message"), [("$5/week", "Use /day or /month"), ("lots/day", "must be a token count")]
)
def test_invalid_calendar_budget_is_rejected(chat, amount, message):
    with pytest.raises(InputError, match=message):
        chat.budget = amount


async def test_trigger_run_stops_at_what_remains_of_the_daily_budget(open_session, provider):
    session = open_session(look_up=lambda: "found")
    call = make_tool_call("look_up")
    call.usage = (600, 0)
    provider.enqueue(MockReply("First", usage=(9000, 0)))
    provider.default_reply = call
    trigger = await session.triggers.every("job", "1h", "Go", budget=10_000, allow=["look_up"])
    trigger.inbox.enqueue({})
    trigger.inbox.enqueue({})
    await wait_until_async(lambda: trigger.inbox.state.run_count == 2)
    runs = session.triggers.runs("job")
    assert runs.status.tolist() == ["done", "failed"]
    assert runs.total_tokens.sum() == 10_200


async def test_reset_of_a_job_discards_only_its_earlier_queued_spending(chat):
    store = chat.workspace.store
    spending.add_spending(store, Usage(total_tokens=100), "job")
    spending.reset_job_spending(store, "job")
    spending.add_spending(store, Usage(total_tokens=20), "job")
    spending.add_spending(store, Usage(total_tokens=3), "job")
    assert spending.get_job_spending(store, "job").total_tokens == 23
    assert store.query("SELECT tokens FROM spending WHERE scope = 'day'")[0][0] == 123
