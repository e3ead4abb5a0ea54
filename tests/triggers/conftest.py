"""Fixtures for the tests of triggers."""

import contextlib

import pytest

from tests.support.receivers import NotificationReceiver
from tests.support.trigger_events import WEBHOOK_SECRET


@pytest.fixture
def receiver(monkeypatch):
    """Start a notification server, whose URL is in the environment variable TEAM."""
    with contextlib.closing(NotificationReceiver()) as server:
        monkeypatch.setenv("TEAM", server.target_url)
        yield server


@pytest.fixture
def define_webhook(session, monkeypatch):
    """Return a coroutine function that defines the trigger `hook` and returns its URL."""
    monkeypatch.setenv("HOOK_SECRET", WEBHOOK_SECRET)

    async def define(prompt="Got {{body}}", **options):
        options = {"secret_env": "HOOK_SECRET", "port": 0} | options
        trigger = await session.triggers.webhook("hook", "/triggers/in", prompt, **options)
        return trigger.source.url

    return define
