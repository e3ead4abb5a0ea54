"""How a chat reports provider errors, retries them and continues after them."""

import threading

import pytest

from agsdk_notebook import ModelError
from tests.support.provider import MockError, MockReply
from tests.support.waiting import wait_until_async

#: By test id: the provider's reply, a pattern for the error message, and the expected number of requests.
FAILURES = {
    "http_400": (MockError(400, "bad field"), "HTTP 400: bad field", 1),
    "http_401": (MockError(401), "_API_KEY", 1),
    "http_403": (MockError(403), "API key was rejected", 2),
    "http_404": (MockError(404), "Check the model's name", 1),
    "redirect": (MockError(307, headers={"Location": "/elsewhere"}), "HTTP 307", 1),
    "http_503": (MockError(503), "HTTP 503", 4),
    "long_retry_after": (MockError(429, headers={"Retry-After": "3600"}), "retry after 3,600 s", 1),
    "html_body": (MockError(200, body="<html>Sign in</html>"), "sent an invalid response", 1),
    "empty_reply": (MockReply(""), "empty reply", 1),
    "only_thoughts": (MockReply(" \n", thoughts="only thoughts"), "empty reply", 1),
    "no_finish_reason": (MockReply("part", finish_reason=None), "ended before the answer was complete", 1),
    "dropped_connection": (MockReply("part", finish_reason="drop"), "ended before the answer was complete", 1),
    "error_event": (MockReply("part", finish_reason="error"), "overloaded", 1),
    "length_limit": (MockReply("part", finish_reason="length"), "length limit", 1),
    "safety_filter": (MockReply("part", finish_reason="safety"), "safety filter", 1),
}
TRUNCATED_EXCHANGE = ["failing", "part\n\n(cut short)"]


async def test_each_provider_error_is_reported_and_only_partial_text_stays_in_context(chat, provider, protocol):
    await chat.ask("first")
    partial_count = 0
    for name, (reply, error_pattern, expected_request_count) in FAILURES.items():
        provider.requests.clear()
        provider.default_reply = reply
        with pytest.raises(ModelError, match=error_pattern) as error_info:
            await chat.ask("failing")
        turn = error_info.value.turn
        assert len(provider.requests) == expected_request_count, name
        assert turn.status == "failed", name
        # A connection reset can discard text that was sent but not yet read.
        if getattr(reply, "text", "") == "part" and reply.finish_reason != "drop":
            assert turn.text == "part", name
        if turn.text == "part":
            partial_count += 1

    provider.enqueue("fine")
    await chat.ask("last")
    assert provider.requests[-1].texts == ["first", "re: first", *TRUNCATED_EXCHANGE * partial_count, "last"]
    assert (chat.history.content == "failing").sum() == len(FAILURES)
    assert (chat.history.status == "ERROR").sum() == len(FAILURES)


@pytest.mark.compatibility
async def test_stalled_stream_fails_the_turn_and_keeps_partial_text(chat, provider, protocol, advance_loop_clock):
    await chat.ask("first")
    provider.requests.clear()
    provider.enqueue(MockReply(["part", threading.Event()]))
    run = chat.start("failing")
    await wait_until_async(lambda: run.turn.text)
    while not run.turn.has_ended:
        await advance_loop_clock(6)
    with pytest.raises(ModelError, match="stalled: it sent no output for 60 s") as error_info:
        await run
    assert len(provider.requests) == 1
    assert error_info.value.turn.status == "failed"
    assert error_info.value.turn.text == "part"

    await chat.ask("last")
    assert provider.requests[-1].texts == ["first", "re: first", *TRUNCATED_EXCHANGE, "last"]
    assert (chat.history.content == "failing").sum() == 1
    assert (chat.history.status == "ERROR").sum() == 1


@pytest.mark.compatibility
async def test_blocked_event_loop_does_not_count_toward_idle_timeout(chat, provider, advance_loop_clock):
    resume_stream = threading.Event()
    provider.enqueue(MockReply(["before", resume_stream, " and after"]))
    run = chat.start("Hi")
    await wait_until_async(lambda: run.turn.text)
    await advance_loop_clock(3600)  # The clock jumps, as it does while a synchronous cell blocks the loop.
    resume_stream.set()
    assert (await run).text == "before and after"


async def test_refused_connection_raises_model_error(chat, unused_tcp_port):
    chat.use("openai/m", base_url=f"http://127.0.0.1:{unused_tcp_port}/v1")
    with pytest.raises(ModelError, match="connection refused"):
        await chat.ask("Hi")


async def test_retry_waits_for_retry_after_and_reports_the_delay(chat, provider):
    provider.enqueue(MockError(429, headers={"Retry-After": "0.3"}), MockError(500), "ok")
    wait_reasons = []
    run = chat.start("Hi")
    run.turn.callbacks.append(lambda: wait_reasons.append(run.turn.wait_reason))
    assert (await run).text == "ok"
    assert "HTTP 429: retry 1 of 3 in 0.3 s" in wait_reasons
    assert provider.requests[1].received_at - provider.requests[0].received_at >= 0.3
