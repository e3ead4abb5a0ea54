"""The lifecycle of the SDK's runtime process: start, reuse, replacement and shutdown."""

import threading
from pathlib import Path

import pytest

from agsdk_notebook import Chat, ModelError
from agsdk_notebook.runtime import engine
from tests.support.kernels import is_alive, list_runtime_processes
from tests.support.provider import MockError, MockReply, make_tool_call
from tests.support.waiting import wait_until_async


@pytest.fixture
def runtime_chat(chat):
    """A chat with a built-in tool, so that its turns need the runtime."""
    chat.tools.add("view_file")
    return chat


async def test_runtime_starts_on_demand_with_the_context_and_exits_when_idle(
    chat, provider, tmp_path, advance_loop_clock
):
    def make_reply(request):
        return "Listed." if request.messages[-1][0] == "tool" else make_tool_call("list_dir", DirectoryPath=".")

    await chat.ask("plain")
    assert list_runtime_processes() == []
    chat.tools.add("list_directory")
    provider.default_reply = make_reply
    runtimes_directory = tmp_path / ".agsdk/runtimes"
    for _ in range(2):
        await chat.ask("Look")
        assert len(list_runtime_processes()) == 1
        await advance_loop_clock(engine.IDLE_TIMEOUT_SECONDS)
        await wait_until_async(lambda: not list_runtime_processes() and not list(runtimes_directory.iterdir()))
    assert provider.requests[-1].texts[:2] == ["plain", "re: plain"]
    assert chat.conversation.turn_count == 3


async def test_closing_chat_terminates_runtime_and_removes_its_directory(provider):
    async with Chat(tools=["view_file"]) as chat:
        await chat.ask("Hi")
        (process,) = list_runtime_processes()
    assert not process.is_running()
    assert not list((chat.workspace.store.directory / "runtimes").iterdir())


@pytest.mark.slow
@pytest.mark.compatibility
async def test_killed_runtime_is_restarted_and_fails_only_the_active_turn(runtime_chat, provider):
    # Kill the runtime during a turn.
    await runtime_chat.ask("first")
    provider.enqueue(MockReply([threading.Event()]))
    interrupted_run = runtime_chat.start("interrupted")
    await wait_until_async(lambda: len(provider.requests) == 2)
    list_runtime_processes()[0].kill()
    with pytest.raises(ModelError, match="runtime stopped"):
        await interrupted_run
    await runtime_chat.ask("second")

    # Kill it between turns.
    (idle_process,) = list_runtime_processes()
    idle_process.kill()
    await wait_until_async(lambda: not is_alive(idle_process) and idle_process.num_threads() == 1)
    await runtime_chat.ask("third")
    assert provider.requests[-1].texts == ["first", "re: first", "second", "re: second", "third"]
    assert runtime_chat.usage.total_tokens.sum() == 360


async def test_runtime_is_replaced_at_turn_limit_and_context_is_kept(runtime_chat, provider, monkeypatch):
    monkeypatch.setattr(engine, "MAX_TURNS_PER_PROCESS", 2)
    processes = set()
    for index in range(3):
        await runtime_chat.ask(str(index))
        processes.update(list_runtime_processes())
    assert len(processes) == 2
    assert runtime_chat.conversation.turn_count == 3
    assert len(provider.requests[-1].texts) == 5


async def test_runtime_is_reused_after_a_failed_and_a_stopped_turn(runtime_chat, provider, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "_CANCEL_TIMEOUT_SECONDS", 30)
    Path("in.txt").write_text("the content")
    view_call = make_tool_call("view_file", AbsolutePath=str(tmp_path / "in.txt"))
    provider.enqueue(view_call, MockError(400), view_call, MockReply(["part", threading.Event()]), view_call, "Done.")
    with pytest.raises(ModelError, match="HTTP 400"):
        await runtime_chat.ask("fails")
    original_processes = list_runtime_processes()
    stopped_run = runtime_chat.start("is stopped")
    await wait_until_async(lambda: stopped_run.turn.text)
    await runtime_chat.stop()
    assert (await runtime_chat.ask("works")).text == "Done."
    assert ["the content" in result for result in provider.requests[-1].tool_results] == [True] * 3
    assert list_runtime_processes() == original_processes


async def test_cell_and_trigger_with_different_tools_share_one_runtime(session, runtime_chat, provider):
    runtime_chat.tools.add("run_command")
    await session.triggers.every("job", "1h", "Go", allow=["create_file"], chat="main")
    processes = set()
    for _ in range(3):
        await runtime_chat.ask("Hi")
        await session.triggers.test("job")
        processes.update(list_runtime_processes())
    assert len(processes) == 1
    cell_request, trigger_request = provider.requests[-2:]
    assert cell_request.tool_names == ["manage_task", "run_command", "view_file"]
    assert trigger_request.tool_names == ["view_file", "write_to_file"]
