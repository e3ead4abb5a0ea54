"""`--pack` with `--batch`."""

import json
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
from tests.support.packs import make_pack_reply, read_pack
from tests.support.provider import MockError, MockReply
from tests.support.waiting import wait_until_async

ROWS = list(range(6))


@pytest.fixture(autouse=True)
def answer_packs(provider):
    provider.default_reply = make_pack_reply


async def check_answers(chat, rows, **options):
    frame = await chat.each(rows, PROMPT, **{"pack": 3, "batch": True} | options)
    assert list(frame.answer) == list_expected_answers(rows)


def count_claims(chat):
    store = chat.workspace.store
    store.flush()
    return len(store.query("SELECT 1 FROM batch_requests UNION ALL SELECT 1 FROM batch_packs"))


async def test_row_missing_from_pack_is_submitted_as_ordinary_request(chat, provider, service):
    def make_reply(request):
        answers = [{"id": line["id"], "answer": f"re: Row {line['row']}"} for line in read_pack(request)]
        return json.dumps({"answers": answers[1:]}) if answers else make_pack_reply(request)

    provider.default_reply = make_reply
    frame = await chat.each(list(range(6)), PROMPT, pack=3, batch=True)

    assert list(frame.answer) == list_expected_answers(range(6))
    assert sorted(len(read_pack(request)) for request in provider.batch_requests) == [0, 0, 3, 3]
    assert provider.requests == []


async def test_rerun_collects_running_packs_without_submitting_them_again(chat, provider):
    await submit_and_stop(chat, provider, range(7), pack=3)
    provider.is_paused = False

    frame = await chat.each(list(range(7)), PROMPT, pack=3, batch=True)

    assert list(frame.answer) == list_expected_answers(range(7))
    assert len(provider.batch_requests) == 3


async def test_rerun_with_other_rows_and_another_pack_size_keeps_the_running_packs(chat, provider):
    await submit_and_stop(chat, provider, range(6), pack=3)
    provider.is_paused = False
    rows = [7, 5, 4, 3, 2, 1, 0, 6]

    frame = await chat.each(rows, PROMPT, pack=2, batch=True)

    assert list(frame.answer) == list_expected_answers(rows)
    assert sorted(len(read_pack(request)) for request in provider.batch_requests) == [2, 3, 3]
    assert count_claims(chat) == 0


@pytest.mark.parametrize("is_collected", [False, True])
@pytest.mark.parametrize("replay_mode", ["on", "off"])
async def test_jobs_with_some_rows_of_a_pack_pay_for_no_row_twice(
    open_session, provider, monkeypatch, replay_mode, is_collected
):
    monkeypatch.setenv("AGSDK_REPLAY", replay_mode)
    session = open_session()
    chat = session.current_chat
    await submit_and_stop(chat, provider, ROWS, pack=3)
    provider.is_paused = False
    if is_collected:
        await session.batches()

    await check_answers(chat, [4, 6, 2, 1, 7])
    await check_answers(chat, [5, 0, 3])

    assert count_requests_by_row(provider) == Counter(range(8))
    assert count_claims(chat) == 0


async def test_online_job_is_refused_while_a_running_pack_has_one_of_its_rows(chat, provider):
    await submit_and_stop(chat, provider, ROWS, pack=3)
    with pytest.raises(InputError, match="is still running with 1 row of this job"):
        await chat.each([1, 99], PROMPT, pack=3)
    assert provider.requests == []


@pytest.mark.parametrize("batch", [True, False])
async def test_job_uses_the_finished_pack_and_sends_only_its_own_rows_of_the_expired_pack(chat, provider, batch):
    await submit_and_stop(chat, provider, ROWS, pack=3)
    provider.end_batch(provider.batches[0], "expired", processed_count=1)
    provider.is_paused = False
    await check_answers(chat, [1, 3, 5], batch=batch)
    assert count_requests_by_row(provider) == Counter([0, 1, 2, 3, 5])


async def test_job_with_some_rows_of_a_resubmitted_half_waits_for_it(chat, provider):
    provider.enqueue(MockError(400))
    run = await start_waiting_job(chat, provider, ROWS, pack=6)
    provider.end_batch(provider.batches[0])
    await wait_until_async(lambda: len(provider.batches) == 2)

    other_run = await start_waiting_job(chat, provider, [0, 1, 5], pack=3)
    provider.is_paused = False

    assert list((await other_run).value.answer) == list_expected_answers([0, 1, 5])
    assert list((await run).value.answer) == list_expected_answers(ROWS)
    assert count_requests_by_row(provider) == Counter(ROWS * 2)


@pytest.mark.parametrize("other_rows", [[4], [2, 4, 6]])
async def test_job_regroups_its_unsubmitted_rows_when_another_job_has_submitted_some(
    open_session, provider, other_rows
):
    chat = open_session(max_request_count=1, max_open_batch_count=1).current_chat
    run = await start_waiting_job(chat, provider, ROWS, pack=2)
    await submit_and_stop(open_session().current_chat, provider, other_rows, pack=3)
    provider.end_batch(provider.batches[1])
    provider.is_paused = False
    assert list((await run).value.answer) == list_expected_answers(ROWS)
    assert count_requests_by_row(provider) == Counter({*ROWS, *other_rows})


async def test_rerun_resubmits_a_cut_pack_with_a_larger_output_limit(chat, provider):
    provider.enqueue(MockReply("{", finish_reason="length"))
    await submit_and_stop(chat, provider, ROWS[:3], pack=3, max_cost="$0.01")
    provider.is_paused = False
    await check_answers(chat, ROWS[:3], max_cost="$0.10")
    assert [len(read_pack(request)) for request in provider.batch_requests] == [3, 3]


async def test_rerun_with_again_does_not_resubmit_the_packs_that_it_has_collected(open_session, provider):
    chat = open_session(max_request_count=1).current_chat
    await check_answers(chat, ROWS)
    await submit_and_stop(chat, provider, ROWS, pack=3, again=True)
    provider.end_batch(provider.batches[2])
    await submit_and_stop(chat, provider, ROWS, pack=3, again=True)
    provider.is_paused = False
    await check_answers(chat, ROWS, again=True)
    assert count_requests_by_row(provider) == Counter(ROWS * 2)


async def test_rows_from_the_pack_of_another_job_replay_from_the_record_file(
    open_session, provider, tmp_path, monkeypatch
):
    session = open_session()
    session.record("answers.jsonl")
    await submit_and_stop(session.current_chat, provider, ROWS, pack=3)
    provider.is_paused = False
    await check_answers(session.current_chat, ROWS[:4])
    monkeypatch.setenv("AGSDK_HOME", str(tmp_path / "other"))
    monkeypatch.setenv("AGSDK_REPLAY", "only")
    other_session = open_session()
    other_session.record("answers.jsonl")
    await check_answers(other_session.current_chat, ROWS[:4])
