"""How a table job handles rate limits, provider errors, concurrency and stopping."""

import contextlib
import itertools
import re
import threading
from types import SimpleNamespace

import pytest

from agsdk_notebook import ModelError, StoppedError
from agsdk_notebook.providers.rate_limit import limiter
from agsdk_notebook.retry import Backoff
from agsdk_notebook.views import static_output
from tests.support.cells import enter_cell
from tests.support.provider import MockError, MockProvider, MockReply
from tests.support.quotas import MockQuota
from tests.support.retry_limits import set_retry_limits
from tests.support.waiting import wait_until_async

REQUEST_TOO_LARGE = MockError(429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30, Requested 900.")
DROPPED_STREAM = MockReply("part", finish_reason="drop")
LARGE_ROW = "large " * 900


@pytest.fixture(autouse=True)
def short_probe_interval(chat):
    set_retry_limits(chat, max_probe_interval_seconds=0.05)


@pytest.fixture
def admitted_requests(monkeypatch):
    """Record each request when the rate limiter admits it, since requests can reach the provider in any order."""
    requests = []
    issue_permit = limiter.RateLimiter.issue_permit

    def record_and_issue_permit(rate_limiter, now, estimated_tokens, *, is_bulk):
        requests.append(SimpleNamespace(time=now, is_bulk=is_bulk, is_probe=rate_limiter.limited_since is not None))
        return issue_permit(rate_limiter, now, estimated_tokens, is_bulk=is_bulk)

    monkeypatch.setattr(limiter.RateLimiter, "issue_permit", record_and_issue_permit)
    return requests


def get_rate_limiter(chat):
    return chat.workspace.resources.get_rate_limiter(chat.model)


def is_large(request):
    return len(request.last_text) > 99


async def test_rate_limit_is_probed_at_retry_after_interval_and_fails_no_row(chat, provider, admitted_requests):
    retry_after_seconds = 0.05

    def make_reply(request):
        if 3 < len(provider.requests) <= 20:
            return MockError(429, headers={"Retry-After": str(retry_after_seconds)})
        return MockReply("ok", delay_seconds=0.01)

    provider.default_reply = make_reply

    result = await chat.each(list(range(30)), "{{row}}")

    assert result.error.count() == 0
    probe_times = [request.time for request in admitted_requests if request.is_probe]
    assert min(later - earlier for earlier, later in itertools.pairwise(probe_times)) >= retry_after_seconds


@pytest.mark.slow
async def test_rate_limit_headers_keep_job_within_quota(chat, provider):
    # Rows are sent 0.1 s apart, so a quota with a shorter period would never be exhausted.
    quota = MockQuota(10, period_seconds=1.5, refill_mode="fixed")

    def make_reply(request):
        is_accepted, headers = quota.try_acquire(get_rate_limiter(chat).last_bulk_sent_at, 120)
        return MockReply("ok", headers=headers) if is_accepted else MockError(429, headers=headers)

    provider.default_reply = make_reply

    result = await chat.each(list(range(25)), "{{row}}", concurrency=1)

    assert result.answer.count() == 25
    assert quota.rejected_count == 0


async def test_chat_request_has_priority_over_rows_until_rate_limit_ends(
    chat, provider, admitted_requests, monkeypatch
):
    def make_reply(request):
        chat_attempt_count = sum(recorded.last_text == "Question" for recorded in provider.requests)
        return "ok" if chat_attempt_count > 6 else MockError(429)

    set_retry_limits(chat, max_probe_interval_seconds=0.001)  # Rows are ready during each backoff of the chat.
    set_retry_limits(chat, backoff=Backoff((0.03,) * 3))
    provider.enqueue("ok")
    provider.default_reply = make_reply
    run = chat.create_table_job("each", [list(range(20))], "{{row}}").start(chat)
    await wait_until_async(lambda: any(request.is_probe for request in admitted_requests))

    await chat.ask("Question")
    await run

    bulk_flags = [request.is_bulk for request in admitted_requests]
    first_chat_index = bulk_flags.index(False)
    assert bulk_flags[first_chat_index : first_chat_index + 7] == [False] * 7


@pytest.mark.parametrize("failure", [MockError(503), MockError(429), DROPPED_STREAM], ids=["503", "429", "dropped"])
async def test_rows_are_retried_until_outage_ends(chat, provider, failure):
    provider.default_reply = lambda request: failure if 5 < len(provider.requests) < 30 else "ok"
    result = await chat.each(list(range(12)), "{{row}}")
    assert result.answer.count() == 12


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.slow
async def test_outage_longer_than_quota_reset_fails_no_row(chat, provider, status):
    set_retry_limits(chat, quota_reset_seconds=0.1)
    failing_request_numbers = set(range(2, 40)) - {5}
    provider.default_reply = lambda request: (
        MockError(status) if len(provider.requests) in failing_request_numbers else "ok"
    )
    rows = ["a", *(f"{index} " + "word " * 150 for index in range(4))]

    result = await chat.each(rows, "{{row}}")

    assert result.error.count() == 0


async def test_refused_connection_before_first_success_aborts_job(chat, unused_tcp_port):
    chat.use("openai/m", base_url=f"http://127.0.0.1:{unused_tcp_port}/v1")
    with pytest.raises(ModelError, match="connection refused"):
        await chat.each([1, 2], "{{row}}")


async def test_job_completes_after_server_restart(chat, unused_tcp_port):
    chat.use("openai/m", base_url=f"http://127.0.0.1:{unused_tcp_port}/v1")
    with contextlib.closing(MockProvider(unused_tcp_port)) as server:
        server.default_reply = lambda request: "ok" if request.last_text == "0" else MockReply([threading.Event()])
        run = chat.create_table_job("each", [list(range(9))], "{{row}}").start(chat)
        await wait_until_async(lambda: len(server.requests) > 2)
    await wait_until_async(lambda: get_rate_limiter(chat).limited_since)

    with contextlib.closing(MockProvider(unused_tcp_port)):
        turn = await run

    assert turn.value.answer.count() == 9


@pytest.mark.parametrize(
    "failure",
    [REQUEST_TOO_LARGE, MockError(429), MockError(500), DROPPED_STREAM],
    ids=["429 too large", "429", "500", "dropped"],
)
async def test_permanently_failing_row_does_not_fail_other_rows(chat, provider, failure):
    set_retry_limits(chat, quota_reset_seconds=0.3)
    provider.default_reply = lambda request: failure if is_large(request) else "ok"
    for _ in range(2):  # The second job replays every row except the failing one.
        result = await chat.each([LARGE_ROW, *range(40)], "{{row}}")
        assert result.error.notna().tolist() == [True] + [False] * 40


@pytest.mark.parametrize(
    ("failure", "expected_attempt_count"), [(REQUEST_TOO_LARGE, 1), (DROPPED_STREAM, 3)], ids=["too large", "dropped"]
)
async def test_failing_row_is_sent_a_bounded_number_of_times(chat, provider, failure, expected_attempt_count):
    provider.default_reply = lambda request: failure if request.last_text == "bad" else "ok"
    # With more requests in flight, a retry may precede the success that rules out an outage.
    await chat.each(["bad", *range(40)], "{{row}}", concurrency=1)
    assert [request.last_text for request in provider.requests].count("bad") == expected_attempt_count


@pytest.mark.slow
async def test_row_that_may_exceed_quota_is_retried_after_other_rows(chat, provider):
    set_retry_limits(chat, quota_reset_seconds=0.3)
    provider.default_reply = lambda request: (
        MockError(429) if is_large(request) else MockReply("ok", delay_seconds=0.02)
    )

    await chat.each([LARGE_ROW, *range(60)], "{{row}}")

    last_small_index = max(index for index, request in enumerate(provider.requests) if request.last_text.isdecimal())
    assert sum(map(is_large, provider.requests[:last_small_index])) < 10


async def test_rows_rejected_by_provider_do_not_abort_job(chat, provider):
    def make_reply(request):
        row = int(request.last_text) if request.last_text.isdecimal() else 0
        if row == 5:
            return MockError(403)
        if 10 <= row < 50:
            return MockReply("", finish_reason="safety")
        return "ok"

    provider.default_reply = make_reply
    result = await chat.each(list(range(100)), "{{row}}")
    assert result.answer.count() == 59


async def test_rows_exceeding_context_window_do_not_abort_job(chat):
    chat.use(chat.model, context_window=2000)
    long_rows = [f"{index} " + "word " * 3000 for index in range(25)]
    result = await chat.each([*long_rows, "short"], "{{row}}")
    assert result.answer.count() == 1


async def test_consecutive_bad_requests_abort_job(chat, provider):
    provider.default_reply = MockError(400)
    with pytest.raises(ModelError, match="aborted after 20 consecutive rows failed"):
        await chat.each(list(range(100, 200)), "{{row}}")


async def test_rejected_api_key_aborts_job_after_one_request(chat, provider):
    provider.default_reply = MockError(401)
    with pytest.raises(ModelError, match="OPENAI_API_KEY"):
        await chat.each(list(range(100)), "{{row}}")
    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    ("failure", "expected_message", "request_limit"),
    [
        pytest.param(MockError(429, "Limit reached on requests per day"), "daily quota", 12, id="daily quota"),
        pytest.param(MockError(402), "credit", 10, id="no credit"),
        pytest.param(
            MockError(429, headers={"Retry-After": "3600"}),
            "no request succeeded or can be retried",
            10,
            id="long Retry-After",
        ),
        pytest.param(MockError(503), "no request succeeded", 40, id="outage timeout"),
    ],
)
async def test_fatal_provider_error_aborts_job_and_keeps_completed_rows(
    chat, provider, failure, expected_message, request_limit
):
    set_retry_limits(chat, outage_timeout_seconds=0.5)
    provider.enqueue(*["ok"] * 5)
    provider.default_reply = failure

    with pytest.raises(ModelError, match=expected_message) as error_info:
        await chat.each(list(range(500)), "{{row}}")

    assert error_info.value.turn.value.answer.count() == 5
    assert len(provider.requests) < request_limit

    # The aborted job must not block the next one.
    provider.default_reply = "ok"
    result = await chat.each(list(range(9)), "{{row}}")
    assert result.answer.count() == 9


async def test_concurrency_limits_rows_but_not_chat_requests(chat, provider):
    resume_stream = threading.Event()
    provider.enqueue("first")
    provider.default_reply = MockReply([resume_stream, "ok"])
    run = chat.create_table_job("each", [list(range(60))], "{{row}}", concurrency=2).start(chat)
    await wait_until_async(lambda: len(provider.requests) == 3)

    provider.enqueue("Hello")
    await chat.ask("Hi")
    run.stop()
    resume_stream.set()

    with pytest.raises(StoppedError):
        await run
    assert len(provider.requests) == 4


async def start_job_blocked_after_three_rows(chat, provider, resume_stream):
    """Start a job of 40 rows, and return its run once 3 are complete. The other replies wait for `resume_stream`."""
    provider.default_reply = lambda request: "ok" if int(request.last_text) < 3 else MockReply([resume_stream, "ok"])
    run = chat.create_table_job("each", [list(range(40))], "{{row}}").start(chat)
    await wait_until_async(lambda: run.turn.row_progress[0] == 3 and len(provider.requests) > 3)
    return run


async def test_running_job_estimates_remaining_time_and_total_cost(chat, provider):
    resume_stream = threading.Event()
    run = await start_job_blocked_after_three_rows(chat, provider, resume_stream)

    assert "left" in run.turn.progress_estimates[1]
    assert run.turn.progress_estimates[2] == "about $0.0180 in total"

    resume_stream.set()
    await run


@pytest.mark.parametrize("stop_count", [1, 2])
async def test_first_stop_keeps_in_flight_rows_and_second_stop_cancels_them(chat, provider, stop_count):
    resume_stream = threading.Event()
    run = await start_job_blocked_after_three_rows(chat, provider, resume_stream)

    run.stop()
    match = await wait_until_async(lambda: re.search(r"(\d+) requests? already paid for", run.turn.wait_reason or ""))
    sent_count = 3 + int(match[1])
    await wait_until_async(lambda: len(provider.requests) >= sent_count)
    if stop_count == 1:
        resume_stream.set()
    else:
        run.stop()

    with pytest.raises(StoppedError):
        await run
    completed_count = run.turn.value.answer.count()
    assert completed_count == (sent_count if stop_count == 1 else 3)
    assert len(provider.requests) == sent_count

    # A rerun replays the completed rows.
    provider.requests.clear()
    provider.default_reply = "ok"
    turn = await chat.create_table_job("each", [list(range(40))], "{{row}}").start(chat)
    assert len(provider.requests) == 40 - completed_count
    assert f"40 of 40 rows · {completed_count} replayed" in static_output.format_turn_summary(turn)


async def test_rerunning_cell_stops_its_background_job(chat, provider):
    resume_stream = threading.Event()
    provider.enqueue(MockReply([resume_stream, "ok"]))
    with enter_cell("a"):
        old_run = chat.create_table_job("each", [list(range(50))], "old {{row}}").start(chat)
    await wait_until_async(lambda: provider.requests)

    with enter_cell("a"):
        new_run = chat.create_table_job("each", [[1]], "new {{row}}").start(chat)
    await wait_until_async(lambda: "already paid for" in old_run.turn.wait_reason)
    resume_stream.set()
    await new_run

    assert old_run.turn.status == "stopped"
    assert len(provider.requests) == 2
