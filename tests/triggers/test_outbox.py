"""Delivery of notifications when a target is down or rejects a message."""

from pathlib import Path

import pytest

from agsdk_notebook import TriggerError
from agsdk_notebook.retry import Backoff
from agsdk_notebook.triggers import notifications, notify_targets
from tests.support.trigger_events import fire_and_wait
from tests.support.trigger_timing import override_timing
from tests.support.waiting import wait_until, wait_until_async


async def test_notifications_survive_target_outage_and_restart(open_session, provider, receiver):
    # While TEAM is down, the file target still gets each reply.
    receiver.is_down = True
    log_path = Path("log.md")
    log_path.touch()
    session = open_session()
    trigger = await session.triggers.every("t", "1h", "Look", notify=["TEAM", "file:log.md"])
    provider.enqueue("one <img src=x>", f"two {receiver.target_url}")
    await fire_and_wait(trigger, 2)
    await wait_until_async(lambda: "Not delivered yet" in (trigger.last_error or "") and "two" in log_path.read_text())
    assert session.triggers.runs().status.tolist() == ["undelivered", "done"]
    assert "```\none <img src=x>\n```" in log_path.read_text()

    # A test run raises, and its notification is not queued.
    with pytest.raises(TriggerError, match="The run succeeded, but its reply was not delivered"):
        await trigger.test()

    # The store has the queued notifications, but not the token in the target's URL.
    await session.close()
    assert b"a-token" not in b"".join(path.read_bytes() for path in Path(".agsdk").glob("store*"))

    # The next session delivers them with no new request.
    receiver.is_down = False
    await open_session().triggers.every("t", "1h", "Look", notify="TEAM")
    await wait_until_async(lambda: len(receiver.notifications) == 2)
    assert [notification["message"][:3] for notification in receiver.notifications] == ["one", "two"]
    assert len(provider.requests) == 3


@pytest.mark.parametrize(
    ("reply", "expected_prefix"),
    [
        pytest.param("long " * 900, "long long", id="length"),
        pytest.param("spam", "This service rejected a message", id="content"),
        pytest.param("spam " * 900, "This service rejected a message", id="length-and-content"),
    ],
)
async def test_rejected_notification_is_replaced_and_does_not_block_next(
    session, provider, receiver, reply, expected_prefix
):
    provider.enqueue(reply, "short")
    await fire_and_wait(await session.triggers.every("t", "1h", "Go", notify="TEAM"), 2)
    await wait_until_async(lambda: len(receiver.notifications) == 2)
    assert receiver.titles == ["t · rejected", "t"]
    assert receiver.notifications[0]["message"].startswith(expected_prefix)
    assert session.triggers.runs().delivered[0] == "TEAM (failed)"


@override_timing(delivery_backoff=Backoff((600,)))
async def test_notification_queued_during_test_run_is_delivered_without_backoff(session, receiver, monkeypatch):
    def send_after_scheduled_run(target, title, *arguments):
        if title.startswith("test"):
            trigger.inbox.enqueue({})
            wait_until(lambda: trigger.inbox.state.run_count == 2)
        notify_targets.send_notification(target, title, *arguments)

    monkeypatch.setattr(notifications, "send_notification", send_after_scheduled_run)
    trigger = await session.triggers.every("t", "1h", "Go", notify="TEAM")
    await trigger.test()
    await wait_until_async(lambda: receiver.titles == ["test · t", "t"])
