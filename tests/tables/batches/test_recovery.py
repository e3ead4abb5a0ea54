"""No row is paid for twice after a lost response, a killed process, or with two processes on one store."""

import contextlib
import multiprocessing
import os
import random
import signal
import sqlite3
from collections import Counter

import pytest

from agsdk_notebook import ModelError
from tests.support.batch_jobs import (
    PROMPT,
    count_requests_by_row,
    list_expected_answers,
    list_open_batches,
    run_job_in_process,
    submit_and_stop,
)
from tests.support.batches import BATCH_MODELS
from tests.support.packs import make_pack_reply
from tests.support.provider import MockError

ROWS = list(range(6))
TOKENS_PER_REQUEST = 120


def fail_once(provider, operation, timing, fault):
    faults = [fault]
    provider.intercept = lambda *step: step == (operation, timing) and faults and faults.pop()


@pytest.mark.parametrize("fault", ["drop", MockError(502)], ids=["drop", "502"])
@pytest.mark.parametrize("timing", ["before", "after"])
async def test_creation_without_a_response_results_in_one_batch(chat, provider, service, timing, fault):
    fail_once(provider, "create", timing, fault)
    frame = await chat.each(ROWS, PROMPT, batch=True)
    assert list(frame.answer) == list_expected_answers(ROWS)
    assert len(provider.batches) == 1


async def test_lost_batch_is_found_on_a_later_page_among_batches_of_its_size(chat, provider, service):
    def add_other_batches(operation, timing):
        if (operation, timing) == ("create", "after"):
            batch = provider.batches[0]
            for _ in range(2):
                bodies = {f"other-{index}": body for index, body in enumerate(reversed(batch.bodies.values()))}
                provider.add_batch(batch.service, batch.path, bodies)
            return "drop"
        return None

    provider.page_size = 1
    provider.intercept = add_other_batches
    frame = await chat.each(ROWS, PROMPT, batch=True)
    assert list(frame.answer) == list_expected_answers(ROWS)
    assert [batch.is_deleted for batch in provider.batches[1:]] == [False, False]


async def test_running_batch_without_a_name_is_awaited_past_the_creation_timeout(open_session, provider):
    list_count = 0

    def drop_creation_and_count_lists(operation, timing):
        nonlocal list_count
        list_count += (operation, timing) == ("list", "after")
        provider.is_paused = list_count < 3
        return (operation, timing) == ("create", "after") and "drop"

    provider.intercept = drop_creation_and_count_lists
    chat = open_session(creation_timeout_seconds=0).current_chat
    await chat.each(ROWS, PROMPT, batch=True, model=BATCH_MODELS["messages"])
    assert len(provider.batches) == 1


async def test_lost_batch_is_not_resubmitted_if_the_list_is_forbidden(session, chat, provider):
    faults = {("create", "after"): "drop", ("list", "before"): MockError(403)}
    provider.intercept = lambda *step: faults.get(step)
    for _ in range(2):
        with pytest.raises(ModelError, match="HTTP 403"):
            await chat.each(ROWS, PROMPT, batch=True)
    assert (len(provider.batches), len(list_open_batches(session))) == (1, 1)


async def test_lost_batch_is_not_resubmitted_with_another_api_key(chat, provider, monkeypatch):
    faults = {("create", "before"): "drop", ("list", "before"): MockError(401)}
    provider.intercept = lambda *step: faults.get(step)
    with pytest.raises(ModelError, match="HTTP 401"):
        await chat.each(ROWS, PROMPT, batch=True)
    faults.clear()
    monkeypatch.setenv("OPENAI_API_KEY", "another-key-of-another-project")
    with pytest.raises(ModelError, match="Use the API key that submitted it"):
        await chat.each(ROWS, PROMPT, batch=True)


async def test_batch_that_the_provider_has_lost_is_resubmitted_only_after_it_is_discarded(session, chat, provider):
    await submit_and_stop(chat, provider, ROWS)
    provider.batches[0].is_deleted = True
    provider.is_paused = False
    with pytest.raises(ModelError, match="discard it with `%agent batches cancel"):
        await chat.each(ROWS, PROMPT, batch=True)
    await session.cancel_batch(provider.batches[0].id)
    assert list((await chat.each(ROWS, PROMPT, batch=True)).answer) == list_expected_answers(ROWS)


@pytest.fixture(scope="module")
def process_context():
    """Return a context whose processes are forked from a server that has imported the package."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "agsdk_notebook.sessions", "agsdk_notebook.tables.operators.map"])
    return context


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "pack_size"), [(0, None), (1, None), (2, 3)])
def test_no_row_is_paid_twice_with_kills_lost_responses_and_two_processes(
    provider, service, process_context, tmp_path, seed, pack_size
):
    rng = random.Random(f"{service} {seed}")
    processes = []
    provider.default_reply = make_pack_reply

    def inject_fault(operation, timing):
        if rng.random() < 0.03:
            rng.choice(processes).kill()
        return rng.random() < (0.15 if operation == "create" else 0.02) and drops and drops.pop()

    def run_processes(*jobs):
        nonlocal processes
        arguments = (tmp_path, dict(os.environ), pack_size)
        started = [process_context.Process(target=run_job_in_process, args=(*arguments, *job)) for job in jobs]
        for count, process in enumerate(started, 1):
            process.start()
            processes = started[:count]  # The server's thread reads the list, so it is replaced and not cleared.
        for process in started:
            process.join()
        return {process.exitcode for process in started}

    rows = []
    provider.intercept = lambda *step: processes and inject_fault(*step)
    for _ in range(3):
        drops = ["drop"] * 5  # Six consecutive failed submissions would end a job with an error.
        rows = list(range(len(rows) + 6))
        jobs = [(rng.sample(rows, len(rows) - 2), rng.randint(1, 70)) for _ in range(2)]
        assert run_processes(*jobs) <= {0, -signal.SIGKILL}
    provider.intercept = lambda *step: None
    assert run_processes((rows, None), (rows[::-1], None)) == {0}

    for batch in provider.batches:  # An abandoned batch would be billed too.
        if not batch.has_ended:
            provider.end_batch(batch)
    assert count_requests_by_row(provider) == Counter(rows)
    with contextlib.closing(sqlite3.connect(tmp_path / ".agsdk" / "store.db")) as connection:
        (charged_tokens,) = connection.execute("SELECT total(tokens) FROM spending WHERE scope = 'day'").fetchone()
    assert charged_tokens == len(provider.batch_requests) * TOKENS_PER_REQUEST
