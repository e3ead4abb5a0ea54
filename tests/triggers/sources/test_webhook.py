"""The `webhook` event source: its options, secret, prompt placeholders and `curl` command."""

import asyncio
import json
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from agsdk_notebook import InputError, TriggerError
from tests.support.trigger_events import SECRET_HEADERS, fetch_status, send_request
from tests.support.waiting import wait_until_async


async def run_curl_command(source):
    """Run the `curl` command of `source` outside the notebook's directory, and return the JSON response."""
    process = await asyncio.create_subprocess_shell(
        f"{source.curl_command} -s --noproxy '*'", stdout=asyncio.subprocess.PIPE, cwd="/"
    )
    stdout, _ = await process.communicate()
    return json.loads(stdout)


async def test_default_host_is_loopback(define_webhook):
    assert (await define_webhook()).startswith("http://127.0.0.1:")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        pytest.param({"chat": "main"}, "receives untrusted input", id="chat"),
        pytest.param({"allow": ["run_python"]}, "receives untrusted input", id="run_python"),
        pytest.param({"secret_env": "UNSET"}, "not set", id="unset-secret"),
    ],
)
async def test_invalid_redefinition_raises_and_keeps_webhook_serving(define_webhook, options, message):
    url = await define_webhook()
    with pytest.raises(InputError, match=message):
        await define_webhook(**options)
    assert await fetch_status(url) == 202


async def test_port_in_use_raises_and_keeps_webhook_serving(define_webhook, provider):
    url = await define_webhook()
    with pytest.raises(TriggerError, match=r"already in use.*--port"):
        await define_webhook(port=urlsplit(provider.url).port)
    assert await fetch_status(url) == 202


async def test_duplicate_path_raises_and_keeps_webhook_serving(session, define_webhook):
    url = await define_webhook()
    with pytest.raises(InputError, match="both use the path"):
        await session.triggers.webhook("other", "/triggers/in/", "x")
    assert await fetch_status(url) == 202


async def test_body_placeholders_render_json_values_without_expanding_them(session, define_webhook, provider):
    session.workspace.variables["private"] = "hidden"
    url = await define_webhook("{{ body.n }}|{{body.no}}|{{body.nil}}|{{body.none.x}}|{{body.items.0}}|{{body.o}}")
    body = {"n": 0, "no": False, "nil": None, "items": ["{{private}}"], "o": {"é": "\ud800"}}
    await send_request(url + "?wait=30", json=body)
    assert provider.requests[-1].last_text == '0|false|||{{private}}|{"é": "?"}'


async def test_header_placeholders_ignore_case_and_omit_credentials(define_webhook, provider):
    url = await define_webhook("{{headers.X-Foo}}|{{headers}}")
    await send_request(url + "?wait=30", SECRET_HEADERS | {"x-foo": "bar", "Cookie": "c=1", "Authorization": "t"})
    header_value, headers_json = provider.requests[-1].last_text.split("|")
    assert header_value == "bar"
    assert {"cookie", "authorization", "x-sandstorm-trigger-secret"}.isdisjoint(json.loads(headers_json))


async def test_run_has_no_tools_and_is_isolated_from_current_chat(define_webhook, chat, provider):
    await chat.ask("from a cell")
    url = await define_webhook("from a webhook")
    await send_request(url + "?wait=30")
    assert provider.requests[-1].texts == ["from a webhook"]
    assert provider.requests[-1].tool_names == []
    assert len(chat.history) == 2


async def test_missing_body_field_is_reported_but_null_field_is_not(session, define_webhook):
    url = await define_webhook("See {{body.issue.titel}}{{body.none}}")
    await send_request(url + "?wait=30", json={"issue": {"title": "A"}, "none": None})
    expected_note = "{{body.issue.titel}} is not in this event, so it was left empty."
    assert session.triggers.runs().notes[0] == expected_note
    assert session.triggers["hook"].warnings == [expected_note]


async def test_generated_secret_is_required_and_not_displayed(session, define_webhook):
    url = await define_webhook(secret_env=None)
    source = session.triggers["hook"].source
    assert await fetch_status(url, {}) == 401
    assert source.secret not in source.curl_command
    assert source.secret not in source.description


async def test_open_webhook_accepts_request_without_secret_and_warns(session, define_webhook):
    url = await define_webhook(secret_env=None)
    await define_webhook(secret_env=None, open=True)
    assert await fetch_status(url, {}) == 202
    assert "is open" in session.triggers["hook"].warnings[0]


@pytest.mark.parametrize("secret_origin", ["generated", ".env", "trigger file"])
async def test_curl_command_omits_secret_and_works_in_any_directory(session, secret_origin):
    Path(".env").write_text("HOOK='a $ecret value'")
    if secret_origin == "trigger file":
        entry = {"name": "h", "type": "webhook", "path": "/h", "prompt": "{{body}}", "secret": "x-${HOOK}"}
        Path("it's.json").write_text(json.dumps({"triggers": [entry]}))
        await session.triggers.load("it's.json", port=0)
    else:
        secret_env = "HOOK" if secret_origin == ".env" else None
        await session.triggers.webhook("h", "/h", "{{body}}", port=0, secret_env=secret_env)
    source = session.triggers["h"].source
    assert source.secret not in source.curl_command
    assert (await run_curl_command(source))["status"] == "accepted"


async def test_curl_command_sends_example_fields_and_works_after_redefinition(session, define_webhook, provider):
    await define_webhook("{{body.issue.title}}", secret_env=None)
    original_source = session.triggers["hook"].source
    await define_webhook("{{body.issue.title}}", secret_env=None)
    assert (await run_curl_command(original_source))["status"] == "accepted"
    await wait_until_async(lambda: provider.requests)
    assert provider.requests[0].last_text == "example"
