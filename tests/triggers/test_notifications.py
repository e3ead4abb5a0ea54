"""Notifications about a trigger's failures and recovery."""

from tests.support.provider import MockError
from tests.support.trigger_events import fire_and_wait
from tests.support.trigger_timing import override_timing
from tests.support.waiting import wait_until_async


async def test_source_exception_is_notified(session, receiver):
    async def raise_key_error(context):
        raise KeyError("oops")

    await session.triggers.add("t", raise_key_error, notify="TEAM")
    await wait_until_async(lambda: receiver.notifications)
    assert receiver.titles == ["t · has failed and will not fire again"]


async def test_successful_run_after_source_failure_does_not_notify_recovery(session, receiver):
    async def send_and_raise(context):
        await context.send("one")
        raise KeyError("oops")

    await session.triggers.add("t", send_and_raise, notify="TEAM")
    await wait_until_async(lambda: "t" in receiver.titles)
    assert receiver.titles == ["t · has failed and will not fire again", "t"]


async def test_spent_budget_and_on_reply_exception_are_both_notified(session, receiver):
    trigger = await session.triggers.every("t", "1h", "Go", notify="TEAM", budget=100, on_reply=lambda turn: 1 / 0)
    await fire_and_wait(trigger)
    await wait_until_async(lambda: len(receiver.notifications) == 3)
    assert set(receiver.titles) == {"t", "t · is out of budget", "t · --on-reply failed for run 1"}
    assert session.triggers.runs().status.tolist() == ["undelivered"]


async def test_redefinition_without_failing_on_reply_notifies_recovery(session, receiver):
    await fire_and_wait(await session.triggers.every("t", "1h", "Go", notify="TEAM", on_reply=lambda turn: 1 / 0))
    # A redefinition waits only briefly for a delivery in progress, and then repeats it.
    await wait_until_async(lambda: len(receiver.notifications) == 2)
    await wait_until_async(lambda: not session.workspace.store.query("SELECT 1 FROM outbox WHERE status = 'waiting'"))
    assert session.triggers.runs().status[0] == "undelivered"
    await fire_and_wait(await session.triggers.every("t", "1h", "Go", notify="TEAM"))
    expected_titles = ["t", "t · --on-reply failed for run 1", "t · has recovered", "t"]
    await wait_until_async(lambda: receiver.titles == expected_titles)


async def test_outage_is_not_notified_before_delay(session, provider, receiver):
    provider.default_reply = MockError(429)
    trigger = await session.triggers.every("t", "1h", "Go", notify="TEAM")
    trigger.inbox.enqueue({})
    await wait_until_async(lambda: trigger.is_blocked)
    assert trigger.inbox.state.get_json("told", {}) == {}


@override_timing(notify_delay_seconds=0.1)
async def test_outage_is_notified_after_delay(session, provider, receiver):
    provider.default_reply = MockError(429)
    trigger = await session.triggers.every("t", "1h", "Go", notify="TEAM")
    trigger.inbox.enqueue({})
    expected_title = "t · is blocked: 1 event is queued until the error is resolved"
    await wait_until_async(lambda: receiver.titles == [expected_title])


async def test_run_interrupted_after_tool_call_is_notified_after_restart(open_session, receiver):
    session = open_session()
    trigger = await session.triggers.every("t", "1h", "Go", notify="TEAM")
    trigger.pause()
    trigger.inbox.enqueue({})
    await trigger.inbox.record_tool_call(trigger.inbox.dequeue())
    await session.close()

    trigger = await open_session().triggers.every("t", "1h", "Go", notify="TEAM")
    await wait_until_async(lambda: receiver.titles == ["t · run 1 failed"])
    assert "%trigger retry t 1" in trigger.last_error
