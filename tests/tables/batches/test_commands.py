"""`%agent batches` and `%agent batches cancel`."""

from collections import Counter

import pytest

from agsdk_notebook import InputError
from tests.support.batch_jobs import (
    PROMPT,
    count_requests_by_row,
    list_expected_answers,
    start_waiting_job,
    submit_and_stop,
)

ROWS = list(range(6))


async def test_frame_has_the_same_dtypes_with_and_without_batches(session, chat):
    empty_frame = await session.batches()
    await chat.each(ROWS, PROMPT, batch=True)
    assert list(map(str, empty_frame.dtypes)) == list(map(str, (await session.batches()).dtypes))


async def test_running_batch_is_listed_with_its_reservation(session, chat, provider):
    await submit_and_stop(chat, provider, ROWS, max_cost="$0.10")
    (batch,) = (await session.batches()).itertuples()
    assert (batch.id, batch.model, batch.status, batch.requests) == (
        provider.batches[0].id,
        str(chat.model),
        "running",
        6,
    )
    assert batch.reserved_usd == pytest.approx(0.1, rel=0.01)


async def test_listing_collects_an_ended_batch_and_charges_it_once(open_session, provider, service):
    await submit_and_stop(open_session().current_chat, provider, ROWS)
    provider.is_paused = False
    session = open_session()
    (batch,) = (await session.batches()).itertuples()
    frame = await session.current_chat.each(ROWS, PROMPT, batch=True)
    assert (batch.status, batch.reserved_usd) == ("completed", 0)
    assert list(frame.answer) == list_expected_answers(ROWS)
    assert session.current_chat.usage_frame(all=True).cost_usd.sum() == pytest.approx(batch.cost_usd)


async def test_cancellation_keeps_finished_rows_and_the_waiting_job_resubmits_none(session, chat, provider, service):
    provider.processed_before_cancel = 2
    run = await start_waiting_job(chat, provider, ROWS)
    await session.cancel_batch((await session.batches()).id[0])
    frame = (await run).value
    assert list(frame.answer[:2]) == list_expected_answers(ROWS[:2])
    assert set(frame.error[2:]) == {"Not asked: its batch was cancelled."}
    assert len(provider.batches) == 1


async def test_cancellation_ends_the_submissions_of_the_waiting_job(open_session, provider):
    provider.processed_before_cancel = 1
    session = open_session(max_request_count=2, max_open_batch_count=1)
    run = await start_waiting_job(session.current_chat, provider, ROWS)
    await session.cancel_batch(provider.batches[0].id)
    await run
    assert len(provider.batches) == 1


@pytest.mark.parametrize("batch", [True, False])
async def test_rerun_after_a_cancellation_pays_only_for_unfinished_rows(session, chat, provider, batch):
    provider.processed_before_cancel = 2
    await submit_and_stop(chat, provider, ROWS)
    await session.cancel_batch(provider.batches[0].id)
    provider.is_paused = False
    frame = await chat.each(ROWS, PROMPT, batch=batch)
    assert list(frame.answer) == list_expected_answers(ROWS)
    assert count_requests_by_row(provider) == Counter(ROWS)


async def test_cancelling_an_unknown_id_raises(session):
    with pytest.raises(InputError, match="This store has no batch 'nope'"):
        await session.cancel_batch("nope")


async def test_unsigned_batch_does_not_choose_the_server(open_session, provider, monkeypatch):
    chat = open_session().current_chat
    chat.use("openai/gpt-4o", base_url=f"{provider.url}/v1")
    await submit_and_stop(chat, provider, ROWS)
    chat.workspace.store.write("UPDATE batches SET signature = 'from another user'")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/other/v1")
    operations = []
    provider.intercept = lambda operation, timing: operations.append(operation)
    frame = await open_session().batches()
    assert "with settings that this kernel does not have" in frame.error[0]
    assert operations == []


def test_magics_submit_list_and_cancel_a_batch(kernel, provider):
    provider.is_paused = True
    kernel.run("rows = [0, 1]")
    execution = kernel.submit("%%agent --each rows --batch -o labels\nRow {{row}}")
    kernel.wait_until(lambda: provider.batches)
    kernel.interrupt()
    kernel.wait_for_completion(execution)
    kernel.run("frame = %agent batches")
    assert kernel.evaluate("list(frame.id)") == [provider.batches[0].id]
    kernel.run(f"%agent batches cancel {provider.batches[0].id}")
    assert provider.batches[0].state == "cancelled"
