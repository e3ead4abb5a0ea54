"""Batch jobs over numbered rows, in this process or in one that can be killed."""

import asyncio
import contextlib
import os
import re
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from agsdk_notebook import StoppedError
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.providers.batch_limits import BatchLimits
from agsdk_notebook.retry import Backoff
from agsdk_notebook.sessions import Session
from agsdk_notebook.store import batches
from tests.support.packs import read_pack

PROMPT = "Row {{row}}"


def use_short_batch_delays(workspace, **limits):
    limits = {"poll_backoff": Backoff((0.005, 0.005, 0.005, 0.02)), "creation_timeout_seconds": 0.02} | limits
    workspace.resources = replace(workspace.resources, batch_limits=BatchLimits(**limits))


def get_row(request):
    return int(re.search(r"Row (\d+)", request.texts[0])[1])


def list_expected_answers(rows):
    return [f"re: Row {row}" for row in rows]


def count_requests_by_row(provider):
    """Return how often the provider has processed each row, in a batch or online."""
    row_counts = Counter()
    for request in [*provider.batch_requests, *provider.requests]:
        row_counts.update([line["row"] for line in read_pack(request)] or [get_row(request)])
    return row_counts


async def start_waiting_job(chat, provider, rows, **options):
    """Pause the provider, start a batch job, and return its run when it is waiting for its batches."""
    provider.is_paused = True
    run = chat.create_table_job("each", [list(rows)], PROMPT, batch=True, **options).start(chat)
    async with asyncio.timeout(30):
        while not run.turn.wait_reason.startswith("Waiting for the batch API"):
            assert not run.end_event.is_set(), run.error
            await asyncio.sleep(0.005)
    return run


async def submit_and_stop(chat, provider, rows, **options):
    """Leave the batches of a job running at the paused provider, and return the job's turn."""
    run = await start_waiting_job(chat, provider, rows, **options)
    run.stop()
    with contextlib.suppress(StoppedError):
        await run
    return run.turn


def list_open_batches(session):
    return [batch for batch in batches.load_batches(session.workspace.store) if batch.is_open]


def run_job_in_process(directory, environment, pack_size, rows, fatal_statement_number):
    """Run a batch job and check its answers. Send SIGKILL to this process at the given BEGIN or COMMIT, if any."""
    os.environ.clear()
    os.environ.update(environment)
    statement_count = 0

    def count_statement(sql):
        nonlocal statement_count
        statement_count += sql.startswith(("BEGIN", "COMMIT"))
        if statement_count == fatal_statement_number:
            os.kill(os.getpid(), signal.SIGKILL)

    async def run_job():
        workspace = Workspace(directory, directory / "work.ipynb")
        use_short_batch_delays(workspace, max_request_count=4, creation_timeout_seconds=0.1)
        workspace.store.open().set_trace_callback(count_statement)
        session = Session(workspace)
        frame = await session.current_chat.each(rows, PROMPT, batch=True, pack=pack_size, max_cost="$100")
        await session.close()
        assert list(frame.answer) == list_expected_answers(rows)

    with ThreadPoolExecutor() as executor:  # The main thread would wait only a second for the store's write lock.
        executor.submit(asyncio.run, run_job()).result()
