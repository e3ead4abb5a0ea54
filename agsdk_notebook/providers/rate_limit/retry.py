"""Admission and retry policies: a few quick retries for interactive requests, and persistent ones for table jobs."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from agsdk_notebook.errors import ErrorScope, ModelError
from agsdk_notebook.providers.base import ResponseBuilder, StreamListener
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.rate_limit.limiter import RECHECK_INTERVAL_SECONDS, RateLimiter
from agsdk_notebook.providers.rate_limit.limits import RetryLimits
from agsdk_notebook.providers.rate_limit.quotas import RequestPermit
from agsdk_notebook.retry import CircuitBreaker
from agsdk_notebook.text import format_duration

MAX_RETRY_DELAY_SECONDS = 60
#: A row gets an error after this many failures while other requests succeed.
_MAX_REQUEST_FAILURES = 4
#: A row with at least one such failure gets an error after this many billed attempts.
_MAX_BILLED_ATTEMPTS = 3
_POLL_SECONDS = 0.05


@dataclass
class RetryState:
    """The failed attempts of one request."""

    failed_permits: list[RequestPermit] = field(default_factory=list)
    billed_attempt_count: int = 0
    #: The number of failures that no rate limit or outage explains.
    request_failure_count: int = 0
    #: The rate limiter's `last_sent_sequence` when the latest attempt failed.
    last_sent_at_failure: int = 0
    #: A health check has refuted the `suspected_error` of an attempt.
    has_passed_health_check: bool = False


class RetryPolicy(Protocol):
    """Decides when each attempt of a request is sent, and whether a failed attempt is retried."""

    async def acquire_permit(
        self,
        rate_limiter: RateLimiter,
        model: Model,
        estimated_tokens: int,
        listener: StreamListener,
        before_send: Callable[[], None],
    ) -> RequestPermit:
        """Wait until `rate_limiter` allows a request, and return its permit.

        Args:
            rate_limiter: The limiter of the API key and model.
            model: Provides the `rpm` and `tpm` limits.
            estimated_tokens: The estimated size of the prompt.
            listener: May receive the wait status.
            before_send: Called before each check of the limiter. It raises to cancel the request.
        """

    def release_permit(self, *, is_success: bool) -> None:
        """Release a permit after its request succeeds, fails or is cancelled."""

    async def wait_before_retry(
        self, rate_limiter: RateLimiter, error: ModelError, retry_state: RetryState, builder: ResponseBuilder
    ) -> None:
        """Wait until the request that failed with `error` may be retried.

        `retry_state` already includes the failed attempt, and `builder` holds its partial response.

        Raises:
            ModelError: The request must not be retried.
        """


class InteractivePolicy:
    """The `RetryPolicy` for requests from cells and triggers, which have priority over row requests."""

    def __init__(self, limits: RetryLimits) -> None:
        self._limits = limits

    async def acquire_permit(
        self,
        rate_limiter: RateLimiter,
        model: Model,
        estimated_tokens: int,
        listener: StreamListener,
        before_send: Callable[[], None],
    ) -> RequestPermit:
        with _pause_bulk_requests(rate_limiter):
            while True:
                before_send()
                with rate_limiter.lock:
                    delay = rate_limiter.get_delay(time.monotonic(), model, estimated_tokens)
                    if not delay:
                        permit = rate_limiter.issue_permit(time.monotonic(), estimated_tokens, is_bulk=False)
                        break
                listener.set_wait_status("At the rate limit", delay)
                await asyncio.sleep(min(delay, 1))
        listener.set_wait_status("")
        return permit

    def release_permit(self, *, is_success: bool) -> None:
        pass

    async def wait_before_retry(
        self, rate_limiter: RateLimiter, error: ModelError, retry_state: RetryState, builder: ResponseBuilder
    ) -> None:
        """Back off after a retryable HTTP error. Raise if any of the response has arrived or no retry is left."""
        failure_count = len(retry_state.failed_permits)
        backoff = self._limits.backoff
        max_retry_count = self._limits.max_retry_count
        if max_retry_count is None:
            max_retry_count = len(backoff.delays_seconds)
        first_sent_at = retry_state.failed_permits[0].sent_at
        # A table job may have exhausted the quota, so retry a 429 until the quota resets.
        is_limited_by_job = (
            error.status == 429 and first_sent_at < rate_limiter.last_bulk_sent_at + MAX_RETRY_DELAY_SECONDS
        )
        has_retries_left = failure_count <= max_retry_count or (
            is_limited_by_job and time.monotonic() < first_sent_at + self._limits.quota_reset_seconds
        )
        if not (error.status and error.scope is ErrorScope.TRANSIENT and builder.is_empty and has_retries_left):
            raise error
        delay = backoff.get_delay(failure_count) if error.retry_after is None else error.retry_after
        if (error.retry_after or 0) > MAX_RETRY_DELAY_SECONDS:
            raise ModelError(
                f"{error} The provider asks to retry after {delay:,.0f} s.", status=error.status, retryable=True
            )
        if is_limited_by_job:
            delay = backoff.get_delay(failure_count, delay)
        retry_total = "" if is_limited_by_job else f" of {max_retry_count}"
        builder.listener.set_wait_status(f"HTTP {error.status}: retry {failure_count}{retry_total} in {delay:.1f} s")
        with _pause_bulk_requests(rate_limiter):
            await asyncio.sleep(delay)
        builder.listener.set_wait_status("")


class BulkPolicy:
    """The `RetryPolicy` that the requests of one table job share.

    Args:
        limits: The backoff and the timeouts.
        can_send: Receives a request's estimated tokens. It returns False while the request must wait, and raises if
            the request must never be sent.
        send_health_check: Sends a minimal request with the given policy.
    """

    def __init__(
        self,
        limits: RetryLimits,
        can_send: Callable[[int], bool],
        send_health_check: Callable[[RetryPolicy], Awaitable[object]],
    ) -> None:
        self.in_flight_count = 0
        #: The number of requests that are waiting for a retry.
        self.retrying_count = 0
        #: Whether a request has succeeded or is being retried, which rules out an error that affects every row.
        self.has_passed_first_request = False
        #: Why the queue is waiting. It is empty unless the delay is over a second.
        self.wait_reason = ""
        self.wait_seconds = 0.0
        self._can_send = can_send
        self._send_health_check = send_health_check
        self._is_checking_health = False
        self._admission_lock = asyncio.Lock()
        self._has_succeeded = False
        self._limits = limits
        self._circuit_breaker = CircuitBreaker(limits.backoff)
        self._last_failure_label = ""

    async def acquire_permit(
        self,
        rate_limiter: RateLimiter,
        model: Model,
        estimated_tokens: int,
        listener: StreamListener,
        before_send: Callable[[], None],
    ) -> RequestPermit:
        async with self._admission_lock:
            while True:
                before_send()
                with rate_limiter.lock:
                    now = time.monotonic()
                    if self._can_send(estimated_tokens):
                        delay = rate_limiter.get_bulk_delay(now, model, estimated_tokens)
                    else:
                        delay = RECHECK_INTERVAL_SECONDS
                    if not delay:
                        self.in_flight_count += 1
                        self.wait_reason = ""
                        return rate_limiter.issue_permit(now, estimated_tokens, is_bulk=True)
                if delay <= 1:
                    self.wait_reason = ""
                elif rate_limiter.limited_since is None:
                    self.wait_reason = "At the rate limit"
                else:
                    self.wait_reason = self._last_failure_label or "Rate limited"
                self.wait_seconds = delay
                await asyncio.sleep(min(delay, _POLL_SECONDS))

    def release_permit(self, *, is_success: bool) -> None:
        self.in_flight_count -= 1
        if is_success:
            self.has_passed_first_request = True
            self._has_succeeded = True
            self._circuit_breaker.close()

    async def wait_before_retry(
        self, rate_limiter: RateLimiter, error: ModelError, retry_state: RetryState, builder: ResponseBuilder
    ) -> None:
        """Back off through rate limits and outages. Raise if the row causes the failures or the outage times out."""
        # A systemic error before any success indicates a misconfiguration, such as a wrong base URL.
        if error.scope is not ErrorScope.TRANSIENT or (error.is_systemic and not self._has_succeeded):
            raise error
        self.has_passed_first_request = True
        limits = self._limits
        permit = retry_state.failed_permits[-1]
        failure_count = len(retry_state.failed_permits)
        self._circuit_breaker.record_failure(error)
        outage_seconds = self._circuit_breaker.open_seconds
        if outage_seconds + (error.retry_after or 0) > limits.outage_timeout_seconds:
            raise ModelError(
                "The job was aborted, because no request succeeded or can be retried within "
                f"{format_duration(limits.outage_timeout_seconds)}. {error}",
                status=error.status,
                retryable=True,
                is_systemic=True,
            )
        retry_state.billed_attempt_count += builder.was_sent
        # A row can cause a 429 only by its size, which is evident only after the quota has refilled.
        may_exceed_quota = error.status == 429 and permit.estimated_tokens > 2 * rate_limiter.max_successful_estimate
        exceeds_quota = may_exceed_quota and outage_seconds > limits.quota_reset_seconds
        may_be_row_error = failure_count > 1 and not error.is_systemic and (error.status != 429 or exceeds_quota)
        # An outage cannot explain two failures if another request was sent and succeeded between them.
        if may_be_row_error and permit.last_successful_sequence > retry_state.last_sent_at_failure:
            retry_state.request_failure_count += 1
        retry_state.last_sent_at_failure = rate_limiter.last_sent_sequence
        if retry_state.request_failure_count >= _MAX_REQUEST_FAILURES or (
            retry_state.request_failure_count and retry_state.billed_attempt_count >= _MAX_BILLED_ATTEMPTS
        ):
            if error.status == 429:  # This text becomes a value of the `error` column: do not reword it.
                raise ModelError(f"This row seems larger than the quota allows. {error}")
            raise error
        self._last_failure_label = {429: "Rate limited", None: "No response"}.get(error.status, f"HTTP {error.status}")
        self.retrying_count += 1
        try:
            if may_be_row_error and not self._is_checking_health and not self.in_flight_count:
                await self._check_health()
            await self._sleep_unless_stopped(permit, limits.backoff.get_delay(failure_count, error.retry_after))
            # Each 429 delays all rows, so a row that may exceed the quota is retried after the others.
            while may_exceed_quota and failure_count > 1:
                await self._sleep_unless_stopped(permit, 2 * _POLL_SECONDS)
                if not (self.in_flight_count or self._admission_lock.locked()):
                    break
        finally:
            self.retrying_count -= 1

    async def _sleep_unless_stopped(self, permit: RequestPermit, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            self._can_send(permit.estimated_tokens)  # Raises if the job was stopped.
            await asyncio.sleep(min(remaining_seconds, 5 * _POLL_SECONDS))

    async def _check_health(self) -> None:
        """Send a minimal request, to distinguish a failing row from an outage when no other row is in flight."""
        self._is_checking_health = True
        try:
            with contextlib.suppress(ModelError):
                await self._send_health_check(_HealthCheckPolicy(self))
        finally:
            self._is_checking_health = False


class _HealthCheckPolicy:
    """A `RetryPolicy` that queues with a job's rows, never retries, and does not count as a successful row."""

    def __init__(self, bulk_policy: BulkPolicy) -> None:
        self.acquire_permit = bulk_policy.acquire_permit
        self._bulk_policy = bulk_policy

    def release_permit(self, *, is_success: bool) -> None:
        self._bulk_policy.release_permit(is_success=False)

    async def wait_before_retry(
        self, rate_limiter: RateLimiter, error: ModelError, retry_state: RetryState, builder: ResponseBuilder
    ) -> None:
        raise error


@contextlib.contextmanager
def _pause_bulk_requests(rate_limiter: RateLimiter) -> Iterator[None]:
    with rate_limiter.lock:
        rate_limiter.interactive_waiter_count += 1
    try:
        yield
    finally:
        with rate_limiter.lock:
            rate_limiter.interactive_waiter_count -= 1
