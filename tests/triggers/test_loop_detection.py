"""Detection of a watch trigger that fires for files that its own runs write."""

import asyncio
import bisect
import itertools
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from agsdk_notebook.triggers import loop_detection
from agsdk_notebook.triggers.loop_detection import FeedbackLoopDetector
from tests.support.waiting import wait_until_async


@pytest.fixture
def clock(monkeypatch):
    """Replace the detector's clock with the returned object's `seconds`."""
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(loop_detection, "time", SimpleNamespace(time=lambda: clock.seconds))
    return clock


def count_simulated_runs(clock, external_write_times, call_seconds, *, writes_per_call=0):
    """Simulate a worker until it is idle or detects a loop, and return its run count. A write fires after 1.5 s."""
    detector = FeedbackLoopDetector()
    write_times = sorted(external_write_times)
    queued_count = 0
    run_count = 0
    while (write_times or queued_count) and run_count < 1000:
        while write_times and write_times[0] + 1.5 <= clock.seconds:
            detector.record_file_writes([write_times.pop(0)] * max(writes_per_call, 1))
            queued_count += 1
        is_suspended = detector.attribute_writes()
        if detector.is_looping:
            break
        if is_suspended or not queued_count:
            clock.seconds += 0.1
            continue
        with detector.track_user_code():
            clock.seconds += call_seconds
            if writes_per_call:
                bisect.insort(write_times, clock.seconds)
        queued_count -= 1
        run_count += 1
    return run_count


@pytest.mark.slow
async def test_writes_by_on_reply_pause_watch_that_ignores_notebook_and_notify_file(session, provider):
    def write_summary(turn):
        Path(f"{turn.id}.txt").write_text("summary")

    Path("work.ipynb").touch()
    trigger = await session.triggers.watch("w", ".", "{{changes}}", on_reply=write_summary, notify="file:log.md")
    Path("work.ipynb").rename("renamed.ipynb")
    Path("data.txt").write_text("x")
    await wait_until_async(lambda: trigger.is_paused)
    assert "its runs appear to modify the files that it watches" in trigger.last_error
    assert len(provider.requests) == 6
    assert not any("ipynb" in request.last_text for request in provider.requests)
    assert not any("log.md" in request.last_text for request in provider.requests)


@pytest.mark.slow
async def test_writes_by_call_pause_watch(session, provider):
    Path("in").mkdir()
    trigger = await session.triggers.watch("w", "in", "{{result}}", call=lambda: Path("in/clean.csv").write_text("x"))
    Path("in/a.csv").write_text("x")
    await wait_until_async(lambda: trigger.is_paused)
    assert len(provider.requests) == 6


@pytest.mark.slow
async def test_external_writes_during_consecutive_calls_do_not_pause_watch(session):
    async def wait_for_external_write():
        if len(list(Path("in").iterdir())) < 5:
            write_request = asyncio.Event()
            write_requests.put_nowait(write_request)
            await write_request.wait()

    write_requests = asyncio.Queue()
    Path("in").mkdir()
    trigger = await session.triggers.watch("w", "in", "{{result}}", call=wait_for_external_write, fresh=True)
    Path("in/first").touch()
    for index in range(4):
        write_request = await asyncio.wait_for(write_requests.get(), 30)
        Path("in", str(index)).touch()
        write_request.set()
    await wait_until_async(lambda: trigger.inbox.state.run_count == 5)
    assert not trigger.is_paused


@pytest.mark.parametrize(("period_seconds", "call_seconds"), [(2, 3), (2, 0.6), (2, 2), (0.5, 10), (30, 45)])
def test_periodic_external_writes_are_not_a_loop(clock, period_seconds, call_seconds):
    for file_count in range(1, 25):
        write_times = [clock.seconds + index * period_seconds for index in range(file_count)]
        assert count_simulated_runs(clock, write_times, call_seconds) == file_count


@pytest.mark.parametrize("call_seconds", [1, 3, 10])
def test_random_external_writes_are_not_a_loop(clock, call_seconds):
    rng = random.Random(call_seconds)
    write_times = itertools.accumulate(rng.expovariate(0.5) for _ in range(300))
    assert count_simulated_runs(clock, write_times, call_seconds) == 300


@pytest.mark.parametrize("writes_per_call", [1, 20])
@pytest.mark.parametrize("call_seconds", [0.001, 3, 60])
def test_loop_is_detected_after_six_runs(clock, call_seconds, writes_per_call):
    assert count_simulated_runs(clock, [0], call_seconds, writes_per_call=writes_per_call) == 6


def test_loop_with_several_queued_events_is_detected(clock):
    assert count_simulated_runs(clock, range(5), 3, writes_per_call=1) < 20
