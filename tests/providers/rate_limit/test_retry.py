"""How `BulkPolicy` distinguishes a failing row from an outage."""

import asyncio
import contextlib

import pytest

from agsdk_notebook import ModelError
from agsdk_notebook.providers.base import ResponseBuilder, StreamListener
from agsdk_notebook.providers.rate_limit import retry
from agsdk_notebook.providers.rate_limit.limiter import RateLimiter
from agsdk_notebook.providers.rate_limit.limits import RetryLimits
from agsdk_notebook.retry import Backoff
from agsdk_notebook.usage import Usage

MAX_ATTEMPTS = 10


def record_successful_request(limiter):
    limiter.record_completion(0, limiter.issue_permit(0, 100, is_bulk=False), Usage(), None)


@pytest.mark.parametrize(
    ("successes_during_attempts", "successes_after_attempts", "expected_attempt_count"),
    [
        pytest.param({1, 3}, set(), MAX_ATTEMPTS, id="success during attempts"),
        pytest.param(set(), {2}, 3, id="success between attempts"),
    ],
)
async def test_retries_of_row_end_only_if_another_request_succeeds_between_attempts(
    successes_during_attempts, successes_after_attempts, expected_attempt_count
):
    limiter = RateLimiter(RetryLimits())
    retry_state = retry.RetryState()
    policy = retry.BulkPolicy(
        RetryLimits(Backoff((0,))),
        can_send=lambda estimated_tokens: True,
        send_health_check=lambda _: asyncio.sleep(0),
    )
    builder = ResponseBuilder(StreamListener())
    builder.was_sent = True

    with contextlib.suppress(ModelError):
        for attempt_number in range(1, MAX_ATTEMPTS + 1):
            retry_state.failed_permits.append(limiter.issue_permit(0, 100, is_bulk=True))
            if attempt_number in successes_during_attempts:
                record_successful_request(limiter)
            await policy.wait_before_retry(limiter, ModelError("disconnected", retryable=True), retry_state, builder)
            if attempt_number in successes_after_attempts:
                record_successful_request(limiter)

    assert len(retry_state.failed_permits) == expected_attempt_count
