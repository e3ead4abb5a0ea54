"""Blocking a cell on the kernel's event loop: interrupts, and compatibility with asyncio."""

import contextlib
import random
import sqlite3
import threading
import time
from pathlib import Path

import pytest

from tests.support.kernels import KernelDriver, build_patch_code
from tests.support.provider import MockReply, make_echo_reply, make_tool_call
from tests.support.waiting import wait_until


@pytest.mark.parametrize("seed", range(2))
def test_interrupt_at_random_time_stops_turn_and_preserves_kernel_state(kernel, provider, seed):
    rng = random.Random(seed)
    kernel.run(
        "import asyncio, time\nuser_variable = 'unchanged'\n"
        "def block_loop(): time.sleep(0.003)\n"
        "async def yield_to_loop():\n    for _ in range(200): await asyncio.sleep(0)\n"
        "async def run_forever():\n    while True: await asyncio.sleep(0)\n"
        "unrelated_task = asyncio.create_task(run_forever())\n"
        "%agent tools add block_loop yield_to_loop\n%agent allow run_python"
    )
    kernel.run("%%agent\nwarm")
    # The second interrupt is part of a double click however late the signal is delivered.
    kernel.run(build_patch_code("agsdk_notebook.notebook.event_loop._DOUBLE_CLICK_SECONDS", "600"))
    tool_call_replies = [
        make_tool_call("block_loop"),
        make_tool_call("yield_to_loop"),
        make_tool_call("run_python", code="sum(range(10**5))"),
        MockReply(list("word " * 40), tool_calls=[("block_loop", {})]),
    ]
    replies_by_prompt = {}

    def get_next_reply(request):
        """Reply by prompt, since a request of an interrupted turn can arrive during the next turn."""
        prompt = [text for role, text in request.messages if role == "user"][-1]
        return replies_by_prompt[prompt].pop(0)

    provider.default_reply = get_next_reply
    for index in range(40):
        replies = [*rng.choices(tool_call_replies, k=12), MockReply([threading.Event()])]
        replies_by_prompt[f"turn {index}"] = replies
        remaining_count = rng.randrange(6, len(replies))
        execution = kernel.submit(f"%%agent\nturn {index}", cell_id="a")
        wait_until(lambda replies=replies, remaining_count=remaining_count: len(replies) <= remaining_count)
        kernel.interrupt()
        if rng.random() < 0.7:
            time.sleep(rng.uniform(0, 0.02))  # A random input: the assertions hold for any delay.
            kernel.interrupt()
        assert kernel.wait_for_completion(execution).error.startswith("Stopped")
        assert [len(traceback) for traceback in execution.tracebacks] == [1]
        assert execution.stream_text == ""
        assert kernel.widget_html == ""

    provider.default_reply = make_echo_reply
    assert "re: after" in kernel.run("%%agent\nafter").text
    assert kernel.evaluate("user_variable") == "unchanged"
    assert kernel.evaluate("unrelated_task.done()") is False


@pytest.mark.compatibility
def test_repeated_interrupt_cancels_task_that_blocks_event_loop(kernel, provider):
    kernel.run(
        "import asyncio, os\n"
        "async def block_loop():\n"
        "    while not os.path.exists('start'): await asyncio.sleep(0.01)\n"
        "    open('spinning', 'w').close()\n"
        "    while True: pass\n"
        "task = asyncio.create_task(block_loop())"
    )
    provider.enqueue(MockReply(["part", threading.Event()]))
    execution = kernel.submit("%%agent\nHi")
    kernel.wait_for_text("part")
    Path("start").touch()
    wait_until(Path("spinning").exists)
    kernel.wait_until(lambda: execution.reply or kernel.interrupt())
    assert kernel.evaluate("task.cancelled()") is True


@pytest.mark.compatibility
def test_interrupt_stops_hook_in_infinite_loop(kernel, provider):
    kernel.run(
        "from google.antigravity import LocalAgentConfig\nfrom google.antigravity.hooks import hooks\n"
        "def spin(prompt):\n    open('spinning', 'w').close()\n    while True: pass\n"
        "config = LocalAgentConfig(hooks=[hooks.pre_turn(spin)])\n%agent config config"
    )
    execution = kernel.submit("%%agent\nHi")
    wait_until(Path("spinning").exists)
    kernel.interrupt()
    assert kernel.wait_for_completion(execution).error.startswith("Stopped")


def test_interrupt_stops_table_job_and_keeps_rows_while_store_is_locked(kernel, provider):
    kernel.run("rows = list(range(900))\n%agent usage --all")
    provider.default_reply = lambda request: "ok" if int(request.last_text) < 20 else MockReply([threading.Event()])
    with contextlib.closing(sqlite3.connect(".agsdk/store.db", isolation_level=None)) as connection:
        # The job sends no second request until the first answer is stored.
        connection.execute("BEGIN IMMEDIATE")
        execution = kernel.submit("%%agent --each rows --concurrency 1 -o labels\n{{row}}")
        kernel.wait_for_text("1 of 900 rows")
        assert len(provider.requests) == 1
        connection.execute("ROLLBACK")

        kernel.wait_until(lambda: len(provider.requests) == 21)
        connection.execute("BEGIN IMMEDIATE")
        kernel.click("Stop")
        kernel.wait_for_text("already paid for")
        kernel.interrupt()
        assert kernel.wait_for_completion(execution).error.startswith("Stopped")

    provider.requests.clear()
    kernel.run("%%agent --each rows --limit 20\n{{row}}")
    assert provider.requests == []


@pytest.mark.compatibility
def test_turn_does_not_patch_asyncio(kernel):
    state_expression = "(asyncio.run, asyncio.Task, asyncio.Future, dict(vars(type(asyncio.get_running_loop()))))"
    kernel.run(f"import asyncio, threading\ninitial_state = {state_expression}")
    kernel.run("%%agent\nHi")
    assert kernel.evaluate(f"initial_state == {state_expression}") is True

    # asyncio.run() on another thread still cancels pending tasks and closes its loop.
    kernel.run(
        "log = []\n"
        "async def run_child():\n    try: await asyncio.sleep(9)\n    finally: log.append('cleaned')\n"
        "async def main():\n"
        "    log.append(asyncio.get_running_loop())\n"
        "    asyncio.create_task(run_child())\n"
        "    await asyncio.sleep(0)\n"
        "thread = threading.Thread(target=lambda: asyncio.run(main())); thread.start(); thread.join()"
    )
    assert kernel.evaluate("log[0].is_closed()") is True
    assert kernel.evaluate("log[1:]") == ["cleaned"]


@pytest.mark.compatibility
@pytest.mark.parametrize("is_applied_first", [True, False], ids=["before load_ext", "after load_ext"])
@pytest.mark.kernel
def test_magics_tables_and_triggers_work_with_nest_asyncio2(provider, tmp_path, is_applied_first):
    setup_cells = ["import asyncio, nest_asyncio2\nnest_asyncio2.apply()", "%load_ext agsdk_notebook"]
    with contextlib.closing(KernelDriver(tmp_path)) as kernel:
        for code in setup_cells if is_applied_first else reversed(setup_cells):
            kernel.run(code)
        assert "re: Hi" in kernel.run("%%agent\nHi").text
        kernel.run("rows = ['a', 'b']")
        kernel.run("%%agent --each rows -o labels\n{{row}}")
        assert kernel.evaluate("labels.answer.tolist()") == ["re: a", "re: b"]
        kernel.run("%trigger every tick 0.1 Tick --fresh")
        kernel.wait_for_text("re: Tick")
        assert kernel.evaluate("asyncio.run(asyncio.sleep(0, 'nested'))") == "nested"
