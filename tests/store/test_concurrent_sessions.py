"""Concurrent sessions on one store: the first stored reply wins, and is committed before the next request."""

import asyncio
import contextlib
import itertools
import json
import random
import sqlite3
import threading
from pathlib import Path

import pytest

from agsdk_notebook import ModelError, StoppedError
from tests.support.cells import ask_in_cell
from tests.support.provider import MockError, MockReply, make_tool_call
from tests.support.retry_limits import set_retry_limits
from tests.support.waiting import wait_until_async

TOKENS_PER_REQUEST = 120


def read_stored_texts():
    """Return the text of each committed reply by its key, using a separate connection."""
    with contextlib.closing(sqlite3.connect(".agsdk/store.db")) as connection:
        sql = "SELECT key, json_extract(data, '$.message.parts[0].text') FROM replies ORDER BY draft DESC"
        return dict(connection.execute(sql))


class GatedReplies:
    """Gives each request a unique reply, which blocks until its event in `gates` is set."""

    def __init__(self, provider):
        self.gates = []
        self._counter = itertools.count()
        provider.default_reply = self._create_reply

    def _create_reply(self, request):
        gate = threading.Event()
        self.gates.append(gate)
        return MockReply([gate, f"{request.last_text} #{next(self._counter)}"])

    async def release_until_done(self, tasks, rng, after_release=lambda: None):
        """Release the blocked replies in random order until all `tasks` are done."""
        try:
            while await wait_until_async(lambda: self.gates or all(task.done() for task in tasks)) and self.gates:
                self.gates.pop(rng.randrange(len(self.gates))).set()
                await asyncio.sleep(rng.choice([0, 0.01]))
                after_release()
        finally:  # After a failed assertion, closing a session would wait for the blocked replies.
            while not all(task.done() for task in tasks):
                for gate in self.gates:
                    gate.set()
                await asyncio.wait(tasks, timeout=0.01)


async def ask_rows(chat, rows, **options):
    frame = await chat.each(rows, "{{row}}", **options)
    return dict(zip(rows, frame.answer, strict=True))


async def ask_question(chat, prompt, **options):
    return {prompt: (await ask_in_cell(chat, "a", prompt, **options)).text}


@pytest.mark.parametrize("seed", range(6))
async def test_stored_answer_changes_only_through_again_in_any_interleaving(open_session, provider, seed):
    rng = random.Random(seed)
    replies = GatedReplies(provider)
    rows = [f"row {index}" for index in range(10)]
    expected = {}
    stored = {}
    chats = []

    def check_store_unchanged():
        current = read_stored_texts()
        assert {key: current.get(key) for key in stored} == stored
        stored.update(current)

    def start_task(**options):
        chats.append(open_session().current_chat)
        if rng.random() < 0.4:
            return asyncio.create_task(ask_question(chats[-1], rng.choice(["question 0", "question 1"]), **options))
        subset = rng.sample(rows, rng.randint(3, 6))
        return asyncio.create_task(ask_rows(chats[-1], subset, concurrency=rng.randint(1, 4), **options))

    for _ in range(2):
        tasks = [start_task() for _ in range(5)]
        await replies.release_until_done(tasks, rng, check_store_unchanged)
        for result in await asyncio.gather(*tasks):
            for prompt, answer in result.items():
                assert answer == expected.setdefault(prompt, answer)
        assert set(read_stored_texts().values()) == set(expected.values())

        again_task = start_task(again=True)
        await replies.release_until_done([again_task], rng)
        expected |= await again_task
        stored.update(read_stored_texts())
        assert set(stored.values()) == set(expected.values())

    assert sum(chat.usage.total_tokens.sum() for chat in chats) == len(provider.requests) * TOKENS_PER_REQUEST


@pytest.mark.parametrize("seed", range(3))
async def test_reply_is_committed_before_next_request_despite_other_writers(open_session, provider, seed):
    rng = random.Random(seed)
    loop = asyncio.get_running_loop()
    chats = [open_session().current_chat for _ in range(3)]
    await chats[0].ask("Create the store")
    premature_prompts = []
    other_writer = sqlite3.connect(".agsdk/store.db", isolation_level=None, check_same_thread=False)

    def create_reply(request):
        job, index = request.last_text.split()
        if index != "0" and f"{job} {int(index) - 1}" not in read_stored_texts().values():
            premature_prompts.append(request.last_text)
        if rng.random() < 0.3 and not other_writer.in_transaction:
            other_writer.execute("BEGIN IMMEDIATE")
            loop.call_soon_threadsafe(loop.call_later, 0.1, other_writer.rollback)
        return request.last_text

    provider.default_reply = create_reply
    jobs = (ask_rows(chat, [f"{job} {index}" for index in range(6)], concurrency=1) for job, chat in enumerate(chats))
    with contextlib.closing(other_writer):
        await asyncio.gather(*jobs)
        await wait_until_async(lambda: not other_writer.in_transaction)
    assert premature_prompts == []


async def test_same_rows_in_two_sessions_are_requested_once(open_session, provider):
    provider.default_reply = lambda request: f"answer {len(provider.requests)}"
    rows = list(range(100))
    first, second = await asyncio.gather(*(ask_rows(open_session().current_chat, rows) for _ in range(2)))
    assert first == second
    assert len(provider.requests) == 100
    assert list(Path(".agsdk/locks").glob("job-*")) == []


async def test_job_waiting_for_lock_can_be_stopped(open_session, provider):
    replies = GatedReplies(provider)
    holder = asyncio.create_task(ask_rows(open_session().current_chat, ["row"]))
    await wait_until_async(lambda: replies.gates)
    chat = open_session().current_chat
    waiter = chat.create_table_job("each", [["row"]], "{{row}}").start(chat)
    await wait_until_async(lambda: "another run of the same rows" in waiter.turn.wait_reason)
    waiter.stop()
    with pytest.raises(StoppedError):
        await waiter
    replies.gates[0].set()
    await holder


async def test_job_proceeds_after_idle_timeout_and_lock_holder_gets_its_answer(open_session, provider):
    gate = threading.Event()
    provider.enqueue(MockReply([gate, "slow"]), "fast")
    session = open_session()
    session.record("answers.jsonl")
    holder = asyncio.create_task(ask_rows(session.current_chat, ["row"]))
    await wait_until_async(lambda: provider.requests)
    second_chat = open_session().current_chat
    set_retry_limits(second_chat, job_lock_timeout_seconds=0.1)
    assert await ask_rows(second_chat, ["row"]) == {"row": "fast"}
    gate.set()
    assert await holder == {"row": "fast"}
    assert json.loads(Path("answers.jsonl").read_text())["reply"] == [{"text": "fast"}]


async def test_row_stored_while_job_is_running_is_not_sent(open_session, provider):
    gate = threading.Event()
    provider.enqueue(MockReply([gate, "first"]), "from the other session")
    job = asyncio.create_task(ask_rows(open_session().current_chat, ["a", "b"]))
    await wait_until_async(lambda: provider.requests)
    await ask_rows(open_session().current_chat, ["b"])
    gate.set()
    assert await job == {"a": "first", "b": "from the other session"}
    assert len(provider.requests) == 2


async def test_draft_reply_deleted_by_failed_turn_is_restored_by_concurrent_successful_turn(open_session, provider):
    def get_price():
        return 5

    def start_turn():
        chat = open_session().current_chat
        chat.tools.add(get_price)
        return asyncio.create_task(ask_in_cell(chat, "a", "Price?"))

    gate = threading.Event()
    provider.enqueue(make_tool_call("get_price"), MockReply([gate, "five"]), MockError(400))
    succeeding = start_turn()
    await wait_until_async(lambda: len(provider.requests) == 2)
    with pytest.raises(ModelError):
        await start_turn()
    gate.set()
    await succeeding
    assert (await start_turn()).text == "five"
    assert len(provider.requests) == 3


async def test_concurrent_summaries_resolve_to_first_stored(open_session, provider):
    provider.default_reply = lambda request: f"answer {len(provider.requests)}"
    provider.ollama_context_length = 7000

    async def run_notebook():
        chat = open_session().current_chat
        chat.use("ollama/qwen3")
        turns = [await ask_in_cell(chat, str(index), f"Q{index} " + "word " * 1200) for index in range(6)]
        return [(turn.summary, turn.text) for turn in turns]

    first, second = await asyncio.gather(run_notebook(), run_notebook())
    assert any(summary for summary, _ in first)
    assert first == second == await run_notebook()
