"""The webhook HTTP server: responses, authentication, body parsing and resource limits."""

import asyncio
import contextlib
import hashlib
import hmac
import io
import json
import socket
import threading
from datetime import UTC, datetime
from urllib.parse import urlsplit

import aiohttp
import pytest
import standardwebhooks

from agsdk_notebook.triggers import inbox
from agsdk_notebook.triggers.sources import webhook_server
from tests.support.provider import MockError, MockReply
from tests.support.trigger_events import SECRET_HEADERS, WEBHOOK_SECRET, fetch_status, send_request
from tests.support.waiting import wait_until_async


@pytest.fixture
async def url(define_webhook):
    return await define_webhook()


def open_connection(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port))


def is_closed(connection):
    try:
        return connection.recv(1, socket.MSG_DONTWAIT) == b""
    except OSError as error:
        return not isinstance(error, BlockingIOError)


async def generate_oversized_body():
    for _ in range(26):
        yield b" " * 10**6


async def test_valid_request_returns_202(url):
    status, body = await send_request(url, json={"a": 1})
    assert status == 202
    assert body == {"status": "accepted", "trigger": "hook"}


@pytest.mark.parametrize(
    "headers",
    [{}, {"X-Sandstorm-Trigger-Secret": "é"}, {"X-Hub-Signature-256": "é"}, {"webhook-signature": "v1"}],
    ids=["none", "secret", "github-signature", "standard-signature"],
)
async def test_invalid_credentials_return_401_before_body_is_parsed(url, headers):
    status, body = await send_request(url, headers, data="{not json")
    assert status == 401
    assert body == {"error": "invalid trigger secret"}


@pytest.mark.parametrize(
    ("url_suffix", "options", "expected_status"),
    [
        pytest.param("", {"data": "{not json"}, 400, id="body"),
        pytest.param("?wait=soon", {"json": {}}, 400, id="wait"),
        pytest.param("x", {}, 404, id="path"),
        pytest.param("", {"method": "GET"}, 405, id="method"),
    ],
)
async def test_invalid_request_returns_client_error(url, url_suffix, options, expected_status):
    assert await fetch_status(url + url_suffix, **options) == expected_status


async def test_wait_returns_reply_of_successful_run(url, provider):
    provider.enqueue("the reply")
    status, body = await send_request(url + "?wait=30")
    assert status == 200
    assert body == {"status": "done", "trigger": "hook", "reply": "the reply"}


async def test_wait_returns_502_without_error_details_for_failed_run(url, provider):
    provider.enqueue(MockError(400, "private detail"))
    status, body = await send_request(url + "?wait=30")
    assert status == 502
    assert body == {"status": "failed", "trigger": "hook", "error": "the run failed"}


async def test_wait_returns_202_on_timeout(url, provider):
    provider.enqueue(MockReply([threading.Event()]))
    assert await fetch_status(url + "?wait=0.1") == 202


@pytest.mark.parametrize(
    ("options", "expected_body"),
    [
        pytest.param({"json": [1]}, '{"raw": [1]}', id="json-array"),
        pytest.param({"data": {"a": "é b"}}, '{"a": "é b"}', id="form"),
        pytest.param({"data": {"payload": '{"a": 1}'}}, '{"a": 1}', id="form-with-json-payload"),
        pytest.param(
            {
                "headers": SECRET_HEADERS | {"Content-Type": "application/x-www-form-urlencoded"},
                "data": '{"from": "curl"}',
            },
            '{"from": "curl"}',
            id="json-with-form-content-type",
        ),
        pytest.param({"data": b'\xef\xbb\xbf{"bom": 1}'}, '{"bom": 1}', id="json-with-bom"),
    ],
)
async def test_request_body_is_parsed_to_json_object(url, provider, options, expected_body):
    await send_request(url + "?wait=30", **options)
    assert [request.last_text for request in provider.requests] == [f"Got {expected_body}"]


async def test_github_signature_authenticates_only_signed_body(url):
    # The example in GitHub's documentation. Its body passes authentication, and then fails as invalid JSON.
    headers = {"X-Hub-Signature-256": "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"}
    assert await fetch_status(url, headers, data="Hello, World!") == 400
    assert await fetch_status(url, headers, data="{}") == 401


@pytest.mark.parametrize(("is_expired", "expected_status"), [(False, 202), (True, 401)])
async def test_standard_webhooks_signature_requires_recent_timestamp(
    define_webhook, monkeypatch, is_expired, expected_status
):
    secret = "whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3"
    monkeypatch.setenv("HOOK_SECRET", secret)
    url = await define_webhook()
    signed_at = datetime(2020, 1, 1, tzinfo=UTC) if is_expired else datetime.now(UTC)
    headers = {
        "webhook-id": "id",
        "webhook-timestamp": str(int(signed_at.timestamp())),
        "webhook-signature": standardwebhooks.Webhook(secret).sign("id", signed_at, "{}"),
    }
    assert await fetch_status(url, headers, data="{}") == expected_status


async def test_concurrent_requests_with_same_delivery_id_share_one_run(url, session, provider):
    signature = hmac.new(WEBHOOK_SECRET.encode(), b"{}", hashlib.sha256).hexdigest()
    headers = {"X-Hub-Signature-256": f"sha256={signature}", "X-GitHub-Delivery": "1"}
    statuses = await asyncio.gather(*(fetch_status(url + "?wait=30", headers, data="{}") for _ in range(3)))
    assert statuses == [200] * 3
    assert len(provider.requests) == 1
    assert len(session.triggers.runs()) == 1


async def test_redelivery_runs_again_only_after_failure(url, provider):
    provider.enqueue(MockError(400))
    headers = SECRET_HEADERS | {"X-GitHub-Delivery": "1"}
    assert [await fetch_status(url + "?wait=30", headers) for _ in range(3)] == [502, 200, 200]
    assert len(provider.requests) == 2


async def test_github_ping_returns_200_without_run(url, session):
    assert await fetch_status(url, SECRET_HEADERS | {"X-GitHub-Event": "ping"}, json={"zen": "…"}) == 200
    assert session.triggers.runs().empty


async def test_endpoint_challenge_is_answered_without_run(url, session):
    headers = SECRET_HEADERS | {"webhook-challenge": "abc"}
    async with aiohttp.ClientSession() as client, client.post(url, headers=headers) as response:
        challenge_response = response.headers["webhook-challenge-response"]
    verifier = standardwebhooks.Webhook(WEBHOOK_SECRET.encode())
    verifier.verify_endpoint_verification_response("abc", challenge_response)
    assert session.triggers.runs().empty


async def test_json_at_maximum_depth_is_accepted(url):
    assert await fetch_status(url, data="[" * 64 + "]" * 64) == 202


@pytest.mark.parametrize(
    ("make_body", "expected_status", "expected_limit"),
    [
        pytest.param(lambda: io.BytesIO(b" " * 25_000_001), 413, "25 MB", id="content-length"),
        pytest.param(generate_oversized_body, 413, "25 MB", id="chunked"),
        pytest.param(lambda: "[" * 65 + "]" * 65, 400, "64 levels", id="depth"),
        pytest.param(lambda: "[" * 100_000, 400, "64 levels", id="parser-recursion"),
        pytest.param(lambda: json.dumps("x" * 200_000), 413, "200,000", id="prompt-length"),
    ],
)
async def test_body_over_limit_is_rejected_and_error_names_limit(
    url, session, make_body, expected_status, expected_limit
):
    status, body = await send_request(url, data=make_body())
    assert status == expected_status
    assert expected_limit in body["error"]
    assert session.triggers.runs().empty


async def test_full_inbox_returns_503(url, session, monkeypatch):
    monkeypatch.setattr(inbox, "MAX_PENDING_EVENTS", 1)
    monkeypatch.setattr(inbox, "MAX_PENDING_BYTES", 10**6)
    session.triggers.pause("hook")
    assert await fetch_status(url, data="{}") == 202
    status, body = await send_request(url, data="{}")
    assert status == 503
    assert body == {"error": "the inbox is full: it holds 1 events or 1 MB"}
    assert len(session.triggers.runs()) == 1


async def test_incomplete_body_does_not_block_other_requests(define_webhook, monkeypatch):
    # Otherwise the timeout could be what unblocks the second request.
    monkeypatch.setattr(webhook_server, "BODY_TIMEOUT_SECONDS", 600)
    url = await define_webhook()
    with open_connection(url) as connection:
        connection.sendall(
            f"POST /triggers/in HTTP/1.1\r\nHost: x\r\n"
            f"X-Sandstorm-Trigger-Secret: {WEBHOOK_SECRET}\r\nContent-Length: 9\r\n\r\n{{".encode()
        )
        assert await fetch_status(url + "?wait=30") == 200


@pytest.mark.parametrize(
    ("limit_name", "limit", "max_open_count"), [("MAX_CONNECTIONS", 10, 10), ("HEADER_TIMEOUT_SECONDS", 0.3, 0)]
)
async def test_connections_with_incomplete_headers_are_closed_and_do_not_block_requests(
    define_webhook, monkeypatch, limit_name, limit, max_open_count
):
    # Otherwise the timeout would close the connections that MAX_CONNECTIONS must close.
    monkeypatch.setattr(webhook_server, "HEADER_TIMEOUT_SECONDS", 600)
    monkeypatch.setattr(webhook_server, limit_name, limit)
    url = await define_webhook()
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(open_connection(url)) for _ in range(60)]
        connections[-1].sendall(b"POST /triggers/in HTTP/1.1\r\nHost:")
        await wait_until_async(lambda: sum(not is_closed(connection) for connection in connections) <= max_open_count)
        monkeypatch.setattr(webhook_server, "HEADER_TIMEOUT_SECONDS", 600)
        assert await fetch_status(url) == 202


async def test_buffer_limit_applies_only_to_unauthenticated_bodies_and_is_released(define_webhook, monkeypatch):
    monkeypatch.setattr(webhook_server, "MAX_UNAUTHENTICATED_BYTES", 10**5)
    url = await define_webhook("Hi")
    body = json.dumps("x" * 10**6)
    invalid_signature_headers = {"X-Hub-Signature-256": "sha256=0"}
    assert await fetch_status(url, invalid_signature_headers, data=body) == 503
    assert await fetch_status(url, data=body) == 202
    # This body is read in full only if the first request released its bytes.
    assert await fetch_status(url, invalid_signature_headers, data=body[:80_000]) == 401


async def test_server_closes_when_its_last_trigger_is_removed(url, session):
    other_trigger = await session.triggers.webhook("other", "/other", "x", open=True)
    await session.triggers.remove("hook")
    assert await fetch_status(url) == 404
    assert await fetch_status(other_trigger.source.url) == 202
    await session.triggers.remove("other")
    with pytest.raises(aiohttp.ClientConnectorError):
        await send_request(url)
