"""Opening and migrating the store, and its behaviour when it is invalid, read-only, full, locked or deleted."""

import contextlib
import shutil
import sqlite3
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from agsdk_notebook import StoreError
from agsdk_notebook.store import database
from tests.support.kernels import UNPRIVILEGED_COMMAND_PREFIX
from tests.support.provider import make_tool_call
from tests.support.waiting import wait_until_async

FORMAT_1_FIXTURE = Path(__file__).parents[1] / "fixtures" / "store-1.db"
STORE_PATH = Path(".agsdk/store.db")
#: Writes to the database and to each subdirectory of the store, and prints any StoreError.
USE_STORE_SCRIPT = """
import asyncio
import agsdk_notebook

async def main():
    session = agsdk_notebook.session()
    try:
        await session.triggers.webhook("hook", "/hook", "Hi", port=0)
        session.current_chat.tools.add("view_file")
        await session.current_chat.ask("Hi")
    except agsdk_notebook.StoreError as error:
        print(error)
    await session.close()

asyncio.run(main())
"""


@pytest.fixture
def format_1_session(open_session):
    STORE_PATH.parent.mkdir()
    shutil.copy(FORMAT_1_FIXTURE, STORE_PATH)
    return open_session()


def execute_statement(statement):
    with contextlib.closing(sqlite3.connect(STORE_PATH)) as connection:
        connection.execute(statement)


async def test_store_directory_is_private_and_ignored_by_git(chat):
    await chat.ask("Hi")
    assert stat.S_IMODE(STORE_PATH.parent.stat().st_mode) == 0o700
    assert Path(".agsdk/.gitignore").read_text() == "*\n"


async def test_format_1_store_restores_history_usage_and_settings(format_1_session):
    chat = await format_1_session.resume("main")
    history = chat.history_frame(all=True)
    assert history.query("source == 'USER'").content.str[:7].tolist() == ["Look at", "Add up.", "Doomed.", "Undone."]
    tool_call = history.query("tool == 'add'").iloc[0]
    assert tool_call["arguments"] == {"a": 1, "b": 2}
    assert tool_call["result"] == "3"
    assert history.set_aside.sum() == 2
    assert chat.usage.total_tokens.fillna(-1).tolist() == [125, 240, -1, 120]
    assert chat.system == "Be brief."
    assert chat.budget == 10_000
    assert str(chat.model) == "openai/gpt-4o"


async def test_format_1_store_restores_context_with_attachment(format_1_session, provider):
    chat = await format_1_session.resume("main")
    await chat.ask("Go on.")
    assert provider.requests[0].texts[1:] == ["A dot.", "Add up.", "", "3", "Three.", "Go on."]
    assert "iVBORw0KGgo" in str(provider.requests[0].body)


async def test_format_1_store_keeps_trigger_run_and_runs_queued_event(format_1_session):
    triggers = format_1_session.triggers
    await triggers.webhook("hook", "/hook", "Got {{body.n}}", port=0)
    await wait_until_async(lambda: triggers.runs().reply.dropna().tolist() == ["re: Got 1", "re: Got 2"])


async def test_format_1_store_replays_table_row(format_1_session):
    chat = format_1_session.get_chat("rows")
    # The fixture's keys contain this URL. No server listens there.
    chat.use("openai/gpt-4o", base_url="http://127.0.0.1:18765/v1")
    result = await chat.each(["x"], "Row {{row}}")
    assert result.answer[0] == "re: Row x"


async def test_new_migration_runs_once_and_keeps_existing_rows(open_session, monkeypatch):
    old_session = open_session()
    await old_session.current_chat.ask("before")
    await old_session.close()
    monkeypatch.setattr(database, "MIGRATIONS", [*database.MIGRATIONS, "ALTER TABLE turns ADD COLUMN extra"])
    for _ in range(2):
        session = open_session()
        assert session.current_chat.usage_frame(all=True).total_tokens.tolist() == [120]
        assert session.workspace.store.query("SELECT extra FROM turns")[0][0] is None


@pytest.mark.parametrize(
    ("create_file", "expected_message"),
    [
        pytest.param(lambda: execute_statement("PRAGMA user_version = 99"), "newer agsdk-notebook", id="newer format"),
        pytest.param(lambda: execute_statement("CREATE TABLE mine (a)"), "another program", id="foreign database"),
        pytest.param(lambda: STORE_PATH.write_bytes(b"not a database" * 100), "damaged", id="corrupt"),
    ],
)
async def test_unreadable_store_raises_before_request_and_is_unchanged(chat, provider, create_file, expected_message):
    STORE_PATH.parent.mkdir()
    create_file()
    content = STORE_PATH.read_bytes()
    with pytest.raises(StoreError, match=expected_message):
        await chat.ask("Hi")
    assert STORE_PATH.read_bytes() == content
    assert provider.requests == []


async def test_store_directory_that_cannot_be_created_raises_before_request(open_session, provider, monkeypatch):
    Path("file").touch()  # Unlike missing permissions, a file in the path also stops root.
    monkeypatch.setenv("AGSDK_HOME", "file/home")
    with pytest.raises(StoreError, match="set AGSDK_HOME"):
        await open_session().current_chat.ask("Hi")
    assert provider.requests == []


@pytest.mark.parametrize(
    "read_only_patterns",
    [[], ["store.db"], ["locks"], ["runtimes"], ["secrets"], ["**", "**/*"]],
    ids=["none", "store.db", "locks", "runtimes", "secrets", "all"],
)
@pytest.mark.slow
async def test_read_only_store_path_raises_store_error_with_remedy(session, read_only_patterns):
    store = session.workspace.store
    for name in ("locks", "runtimes", "secrets"):
        store.ensure_directory(name)
    store.check_usable()
    store.close()
    for pattern in read_only_patterns:
        for path in store.directory.glob(pattern):
            path.chmod(0o500)
    output = subprocess.check_output([*UNPRIVILEGED_COMMAND_PREFIX, sys.executable, "-c", USE_STORE_SCRIPT], text=True)
    assert ("make the directory writable" in output) == bool(read_only_patterns)


async def test_full_disk_returns_answer_and_saves_turn_later(session, chat, open_session, provider):
    await chat.ask("first")
    session.workspace.store.query("PRAGMA max_page_count = 1")
    provider.enqueue("long " * 10_000)
    turn = await chat.ask("second")
    assert len(turn.text) == 50_000
    assert "not saved" in turn.notes[0]
    assert "disk is full" in turn.notes[0]

    session.workspace.store.query("PRAGMA max_page_count = 100000")
    await chat.ask("third")
    resumed_chat = await open_session().resume()
    assert resumed_chat.history.query("source == 'USER'").content.tolist() == ["first", "second", "third"]


async def test_store_deleted_while_open_raises_before_next_request(chat, provider):
    await chat.ask("first")
    shutil.rmtree(STORE_PATH.parent)
    with pytest.raises(StoreError, match="deleted or replaced"):
        await chat.ask("second")
    assert len(provider.requests) == 1


@pytest.mark.slow
@pytest.mark.compatibility
async def test_turn_completes_while_store_is_locked_and_is_saved_after_unlock(chat, open_session):
    await chat.ask("first")
    with contextlib.closing(sqlite3.connect(STORE_PATH, isolation_level=None)) as other_writer:
        other_writer.execute("BEGIN IMMEDIATE")
        turn_run = chat.start("second")
        await wait_until_async(lambda: turn_run.turn.status == "done")
        turn_run.stop()
        turn = await turn_run
        assert "Another program is writing" in turn.notes[0]
    await wait_until_async(lambda: len(open_session().current_chat.usage_frame(all=True)) == 2)


@pytest.mark.slow
@pytest.mark.compatibility
async def test_trigger_run_waits_for_locked_store_before_tool_call(session, provider):
    def pay():
        return "paid"

    def lock_store_and_call_tool(request):
        other_writer.execute("BEGIN IMMEDIATE")
        unlock_timer.start()
        return make_tool_call("pay")

    async def send_one_event(context):
        await context.send("event")

    session.workspace.store.check_usable()
    with contextlib.closing(sqlite3.connect(STORE_PATH, isolation_level=None, check_same_thread=False)) as other_writer:
        unlock_timer = threading.Timer(2, other_writer.execute, ["COMMIT"])  # Exceeds the timeout of one write.
        session.current_chat.tools.add(pay)
        provider.enqueue(lock_store_and_call_tool)
        trigger = await session.triggers.add("once", send_one_event)
        await wait_until_async(lambda: trigger.latest_turn and trigger.latest_turn.has_ended)
        unlock_timer.join()
    assert trigger.latest_turn.text == "re: paid"
