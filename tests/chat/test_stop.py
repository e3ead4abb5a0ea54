"""Stopping a turn while it is queued, streaming or calling a tool."""

import asyncio
import contextlib
import threading

import pytest

from agsdk_notebook import StoppedError
from tests.support.provider import MockReply, make_tool_call
from tests.support.waiting import wait_until_async


async def test_stop_disconnects_cancels_queued_turn_and_keeps_partial_text(chat, provider, protocol):
    provider.enqueue(MockReply(["Once upon", threading.Event()]))
    streaming_run = chat.start("Story")
    queued_run = chat.start("Never")
    await wait_until_async(lambda: streaming_run.turn.text)
    await chat.stop()
    with pytest.raises(StoppedError):
        await streaming_run
    await wait_until_async(lambda: provider.requests[0].is_disconnected)
    await chat.ask("Go on")
    assert streaming_run.turn.status == "stopped"
    assert queued_run.turn.status == "stopped"
    assert provider.requests[-1].texts == ["Story", "Once upon", "Go on"]


async def test_stop_at_any_loop_iteration_leaves_chat_usable(chat):
    for iteration_count in (0, 1, 3, 10, 30, 100, 300, 1000):
        run = chat.start(f"stopped after {iteration_count}")
        for _ in range(iteration_count):
            await asyncio.sleep(0)
        await chat.stop()
        assert run.turn.has_ended
        assert (await chat.ask(f"after {iteration_count}")).text == f"re: after {iteration_count}"


async def test_stop_ends_turn_when_tool_suppresses_cancellation(chat, provider):
    async def fetch():
        run.stop()
        with contextlib.suppress(BaseException):
            await wait_until_async(lambda: False, timeout=5)

    chat.tools.add(fetch)
    provider.enqueue(MockReply(tool_calls=[("fetch", {}), ("fetch", {})]))
    run = chat.start("Fetch")
    await wait_until_async(lambda: run.turn.has_ended, timeout=10)
    assert run.turn.status == "stopped"
    assert len(run.turn.tool_calls) == 1
    assert len(provider.requests) == 1


async def test_slow_tool_outlasts_idle_timeout_and_is_cancelled_by_stop(chat, provider, advance_loop_clock):
    await chat.ask("warm-up")
    events = []

    async def wait_forever():
        try:
            for _ in range(100):  # The idle timeout counts timer callbacks, so a single jump would not reach it.
                await advance_loop_clock(60)
            events.append("outlasted the timeout")
            await asyncio.Future()
        finally:
            events.append("cleaned up")

    chat.tools.add(wait_forever)
    provider.enqueue(make_tool_call("wait_forever"))
    run = chat.start("Go")
    await wait_until_async(lambda: events)
    await chat.stop()
    await chat.ask("Next")
    assert events == ["outlasted the timeout", "cleaned up"]
    assert run.turn.tool_calls[0].status == "CANCELED"
    roles = [role for role, _ in provider.requests[-1].messages[2:]]
    assert roles == ["user", "assistant", "tool", "assistant", "user"]
