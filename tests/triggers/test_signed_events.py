"""Signatures on queued events and notifications, in a store that another user may have written."""

from pathlib import Path

import pytest

from agsdk_notebook.triggers.outbox import Notification
from tests.support.users import switch_user
from tests.support.waiting import wait_until_async


async def enqueue_event_and_close(session, **options):
    """Leave one queued event for the trigger `job` in the store, and close `session`."""
    trigger = await session.triggers.every("job", "1h", "Report.", **options)
    trigger.pause()
    trigger.inbox.enqueue({})
    await session.close()


async def test_unsigned_event_that_can_run_code_waits_for_retry(open_session, provider, monkeypatch):
    await enqueue_event_and_close(open_session())
    switch_user(monkeypatch, "reader")
    session = open_session()
    trigger = await session.triggers.every("job", "1h", "Report.")
    assert "%trigger retry job" in await wait_until_async(lambda: trigger.last_error)
    assert provider.requests == []
    session.triggers.retry("job")
    await wait_until_async(lambda: trigger.inbox.state.run_count == 1)
    assert session.triggers.runs("job").status.tolist() == ["done"]


@pytest.mark.parametrize(("user", "fresh"), [("author", False), ("reader", True)])
async def test_event_runs_if_it_is_signed_or_cannot_run_code(open_session, monkeypatch, user, fresh):
    switch_user(monkeypatch, "author")
    await enqueue_event_and_close(open_session(), fresh=fresh)
    switch_user(monkeypatch, user)
    session = open_session()
    trigger = await session.triggers.every("job", "1h", "Report.", fresh=fresh)
    await wait_until_async(lambda: trigger.inbox.state.run_count == 1)
    assert session.triggers.runs("job").status.tolist() == ["done"]


@pytest.mark.parametrize(("user", "is_delivered"), [("author", True), ("reader", False)])
async def test_delivery_to_an_unconfigured_target_needs_a_signature(open_session, monkeypatch, user, is_delivered):
    switch_user(monkeypatch, "author")
    session = open_session()
    trigger = await session.triggers.every("job", "1h", "Report.")
    await trigger.stop()
    targets = [f"file:{Path(name).absolute()}" for name in ("other.md", "configured.md")]
    trigger.notifier.outbox.enqueue([Notification(target, "Title", "Body") for target in targets])
    await session.close()
    switch_user(monkeypatch, user)
    session = open_session()
    await session.triggers.every("job", "1h", "Report.", notify=["file:configured.md"])
    await wait_until_async(lambda: not session.workspace.store.query("SELECT 1 FROM outbox WHERE status = 'waiting'"))
    assert Path("configured.md").exists()
    assert Path("other.md").exists() == is_delivered
