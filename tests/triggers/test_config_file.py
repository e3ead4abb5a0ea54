"""Loading and reloading triggers from a JSON file."""

import codecs
import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from agsdk_notebook import InputError
from tests.support.trigger_events import WEBHOOK_SECRET, send_request

CRON_ENTRY = {
    "name": "nightly",
    "type": "cron",
    "schedule": "0 9 * * MON-FRI",
    "prompt": "Report ${TEAM:-all} {{private}}",
}
WEBHOOK_ENTRY = {
    "name": "issue",
    "type": "webhook",
    "path": "/issue",
    "secret": "${HOOK_SECRET}",
    "prompt": "{{body.issue.title}}",
}


@pytest.fixture(autouse=True)
def secret_variable(monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", WEBHOOK_SECRET)


def write_trigger_file(*entries):
    """Write sandstorm.json with a BOM, CRLF line endings and an unknown top-level key."""
    text = json.dumps({"model": "ignored", "triggers": entries}, indent=2)
    Path("sandstorm.json").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())


async def test_loaded_triggers_run_without_notebook_variables_or_tools(session, provider):
    session.workspace.variables["private"] = "hidden"
    write_trigger_file(CRON_ENTRY | {"allow": ["run_command"]}, WEBHOOK_ENTRY)
    cron_trigger, webhook_trigger = await session.triggers.load("sandstorm.json", port=0)
    await session.triggers.test("nightly")
    await send_request(webhook_trigger.source.url + "?wait=30", json={"issue": {"title": "Broken"}})
    assert [request.texts for request in provider.requests] == [["Report all "], ["Broken"]]
    assert [request.tool_names for request in provider.requests] == [[], []]
    assert cron_trigger.warnings == ["Ignored fields in the trigger file: allow.", "{{private}} will always be empty."]


async def test_cron_entry_defaults_to_utc(session):
    write_trigger_file(CRON_ENTRY)
    [trigger] = await session.triggers.load("sandstorm.json")
    assert datetime.fromtimestamp(trigger.next_fire_at, UTC).hour == 9


async def test_reload_keeps_unchanged_triggers_and_replaces_others(session):
    write_trigger_file(CRON_ENTRY, WEBHOOK_ENTRY)
    _, webhook_trigger = await session.triggers.load("sandstorm.json", port=0)
    write_trigger_file(WEBHOOK_ENTRY, CRON_ENTRY | {"name": "renamed"})
    reloaded_triggers = await session.triggers.load("sandstorm.json", port=0)
    assert reloaded_triggers[0] is webhook_trigger
    assert session.triggers.list().name.tolist() == ["issue", "renamed"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (CRON_ENTRY | {"name": "b", "schedule": "0 0 31 2 *"}, r'trigger 2 \(b\), field "schedule".*no date matches'),
        (WEBHOOK_ENTRY | {"secret": "${UNSET}"}, 'field "secret": UNSET is unset'),
        (WEBHOOK_ENTRY | {"secret": ""}, 'field "secret"'),
        (WEBHOOK_ENTRY | {"open": "false"}, 'field "open": it must be true or false'),
        (WEBHOOK_ENTRY | {"type": "webhok"}, "Did you mean 'webhook'"),
        (WEBHOOK_ENTRY | {"prompt": " "}, "prompt is empty"),
        ({"name": "b"}, 'field "prompt": it is missing'),
        (CRON_ENTRY, "earlier entry has this name"),
        ("text", "must be a JSON object, got str"),
    ],
)
async def test_invalid_entry_raises_and_changes_no_trigger(session, entry, message):
    write_trigger_file(CRON_ENTRY)
    original_triggers = await session.triggers.load("sandstorm.json")
    write_trigger_file(CRON_ENTRY | {"prompt": "changed"}, entry)
    with pytest.raises(InputError, match=message):
        await session.triggers.load("sandstorm.json", port=0)
    assert list(session.triggers) == original_triggers


async def test_json_syntax_error_reports_line_number(session):
    Path("bad.json").write_text('{\n"triggers": [\n{"a" 1}]}')
    with pytest.raises(InputError, match="line 3"):
        await session.triggers.load("bad.json")


async def test_curl_command_imports_secret_from_stable_module_path(session):
    """Users save the printed command, so the module and function that it names must not be renamed."""
    write_trigger_file(WEBHOOK_ENTRY)
    [trigger] = await session.triggers.load("sandstorm.json", port=0)
    assert "import sys, agsdk_notebook.triggers.file as m; print(m.secret_of(" in trigger.source.curl_command
