"""The state that a trigger's card shows."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from agsdk_notebook import ModelError
from agsdk_notebook.views.panel import Panel
from agsdk_notebook.views.trigger_card import format_trigger_text, get_card_state
from tests.support.provider import MockError, MockReply
from tests.support.trigger_events import fire_and_wait
from tests.support.waiting import wait_until_async


@pytest.fixture
async def trigger(session):
    return await session.triggers.every("t", "1h", "Go")


async def test_failed_run_shows_failed_with_dated_last_result_until_next_success(trigger, provider):
    provider.enqueue("Fine.", MockError(400))
    await fire_and_wait(trigger, 2)
    assert get_card_state(trigger) == "failed"
    assert re.search(r"Last result, from [-\d]+ [:\d]+ \S+\nFine.", format_trigger_text(trigger))
    await fire_and_wait(trigger)
    assert get_card_state(trigger) == "working"


async def test_test_run_with_refused_key_shows_failed(trigger, provider):
    provider.default_reply = MockError(401)
    with pytest.raises(ModelError):
        await trigger.test()
    assert get_card_state(trigger) == "failed"


async def test_truncated_reply_does_not_replace_last_result(trigger, provider):
    provider.enqueue("Fine.")
    await fire_and_wait(trigger)
    provider.default_reply = MockReply("Partial", finish_reason=None)
    trigger.inbox.enqueue({})
    await wait_until_async(lambda: get_card_state(trigger) == "blocked")
    assert format_trigger_text(trigger).endswith("\nFine.")


async def test_replaced_trigger_shows_stopped_and_removed_trigger_shows_removed(trigger, session):
    replacement = await session.triggers.every("t", "2h", "Go")
    await session.triggers.remove("t")
    assert [get_card_state(trigger), get_card_state(replacement)] == ["stopped", "removed"]


async def test_panel_lists_only_triggers_of_last_loaded_file(session):
    panel = Panel(session.get_chat, session.triggers, "Triggers", SimpleNamespace(update=lambda outputs: None))
    for prefix, trigger_count in [("a", 3), ("b", 12), ("c", 1)]:
        names = [f"{prefix}{index}" for index in range(trigger_count)]
        entries = [{"name": name, "type": "cron", "schedule": "@yearly", "prompt": "Go"} for name in names]
        Path("triggers.json").write_text(json.dumps({"triggers": entries}))
        await session.triggers.load("triggers.json")
        await wait_until_async(lambda names=names: [trigger.name for trigger in panel._cards] == names[:10])
    assert "1 to 1 of 1 trigger" in panel._card_range.value
    panel.close()
