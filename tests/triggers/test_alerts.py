"""`alert_if=`: which changes of the alert state are notified."""

import json
import time
from types import SimpleNamespace

import pydantic

from agsdk_notebook.triggers import runner
from tests.support.provider import MockError
from tests.support.trigger_events import fire_and_wait
from tests.support.waiting import wait_until_async


class Volume(pydantic.BaseModel):
    orders: int


def make_alert_reply(is_alert, **fields):
    return json.dumps({"alert": is_alert, "reason": f"It is **{is_alert}**.", **fields})


async def test_only_alert_state_changes_are_notified_across_restart(open_session, provider, receiver):
    for alert_states in ([False, True, True], [True, False, False]):
        session = open_session()
        trigger = await session.triggers.every("t", "1h", "Look", alert_if="it is low", notify="TEAM", schema=Volume)
        # The test run reports the opposite of the next run, and must not change the stored state.
        provider.enqueue(make_alert_reply(not alert_states[0], answer={"orders": 0}))
        provider.enqueue(*(make_alert_reply(is_alert, answer={"orders": 1}) for is_alert in alert_states))
        await trigger.test()
        await fire_and_wait(trigger, 3)
        await wait_until_async(
            lambda session=session: "waiting" not in "".join(session.triggers.runs().delivered.dropna())
        )
        runs = session.triggers.runs()
        await session.close()
    assert receiver.titles == [
        "test · t · alert: it is low",
        "t · alert: it is low",
        "test · t · no alert: it is low",
        "t · RESOLVED: it is low",
    ]
    assert receiver.notifications[1]["message"].endswith("\n\nIt is True.")
    assert runs.delivered.notna().tolist() == [True, False, True, False] * 2
    assert runs.alert.tolist()[1:4] == [False, True, True]
    assert runs.value[1] == Volume(orders=1)
    assert len(provider.requests) == 8


async def test_active_alert_reaches_new_target_and_is_not_resolved_by_retried_event(session, provider, receiver):
    # Run 1 fails, and run 2 raises the alert while there is no target.
    provider.enqueue(MockError(400), make_alert_reply(True))
    await fire_and_wait(await session.triggers.every("t", "1h", "Go", alert_if="low"), 2)

    # Run 3 notifies the new target.
    provider.enqueue(make_alert_reply(True))
    trigger = await session.triggers.every("t", "1h", "Go", alert_if="low", notify="TEAM", on_reply=lambda turn: 1 / 0)
    await fire_and_wait(trigger)

    # The retry of run 1 reports no alert, but its event is older than the alert.
    provider.enqueue(make_alert_reply(False))
    session.triggers.retry("t")
    await wait_until_async(lambda: trigger.inbox.state.run_count == 4)

    # The alert is still active, so only the test run notifies.
    provider.enqueue(make_alert_reply(True), make_alert_reply(True))
    await fire_and_wait(trigger)
    await trigger.test()
    await wait_until_async(lambda: len(receiver.notifications) >= 3)
    assert sorted(receiver.titles) == ["t · --on-reply failed for run 3", "t · alert: low", "test · t · alert: low"]


async def test_alerts_delayed_by_refused_key_state_when_their_data_was_read(session, provider, receiver, monkeypatch):
    clock = SimpleNamespace(seconds=time.mktime((2026, 3, 1, 2, 0, 0, 0, 0, -1)))
    monkeypatch.setattr(runner, "time", SimpleNamespace(time=lambda: clock.seconds))
    provider.default_reply = MockError(401)
    readings = iter(["bad", "good"])
    trigger = await session.triggers.every(
        "t", "1h", "{{result}}", call=lambda: next(readings), alert_if="low", notify="TEAM", fresh=True
    )
    trigger.inbox.enqueue({})
    await wait_until_async(lambda: trigger.is_blocked)

    clock.seconds += 3600
    trigger.inbox.enqueue({})
    provider.default_reply = lambda request: make_alert_reply("bad" in request.last_text)
    await wait_until_async(lambda: "t · RESOLVED: low" in receiver.titles)

    alert, resolution = receiver.notifications[-2:]
    assert alert["message"].startswith("Data read at 2026-03-01 02:00:00")
    assert resolution["message"].startswith("Data read at 2026-03-01 03:00:00")


async def test_alert_of_queued_webhook_states_time_of_event(session, provider, receiver, define_webhook):
    provider.enqueue(make_alert_reply(True))
    await define_webhook(notify="TEAM", alert_if="low")
    trigger = session.triggers["hook"]
    trigger.pause()
    trigger.inbox.enqueue({"body": {}})
    session.workspace.store.write("UPDATE runs SET fired = ?", time.mktime((2026, 3, 1, 2, 0, 0, 0, 0, -1)))
    trigger.resume()
    await wait_until_async(lambda: receiver.notifications)
    assert receiver.notifications[0]["message"].startswith("Data read at 2026-03-01 02:00:00")
