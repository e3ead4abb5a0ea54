"""The persistent event queue: pruning of old runs and coalescing of equal events."""

from agsdk_notebook.triggers import inbox
from tests.support.provider import MockError
from tests.support.trigger_events import make_sdk_trigger
from tests.support.waiting import wait_until_async


async def test_pruning_keeps_newest_runs_and_failed_runs(session, provider, monkeypatch):
    monkeypatch.setattr(inbox, "MAX_STORED_RUNS", 10)
    provider.enqueue(MockError(400))
    trigger = await session.triggers.add("t", make_sdk_trigger(*map(str, range(50))), fresh=True)
    await wait_until_async(lambda: trigger.inbox.state.run_count == 50)
    assert session.triggers.runs().prompt.tolist() == [str(index) for index in (0, *range(40, 50))]


async def test_paused_trigger_keeps_queued_events_and_coalesces_repeated_ones(session):
    trigger = await session.triggers.add("t", make_sdk_trigger())
    trigger.pause()
    for _ in range(2):
        trigger.inbox.enqueue({"content": "up"})
    for content in ("down", "up", "up"):
        await trigger.enqueue_event({"content": content})
    assert [event["content"] for event in session.triggers.runs().event] == ["up", "down", "up"]
    assert trigger.inbox.pending_count == 3
