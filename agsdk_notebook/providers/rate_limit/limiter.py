"""The rate limiter for one API key and model. Table jobs, cells and triggers share it across threads."""

import threading
from collections.abc import Mapping

from agsdk_notebook.errors import ModelError
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.rate_limit import quotas
from agsdk_notebook.providers.rate_limit.concurrency import AdaptiveConcurrencyLimit
from agsdk_notebook.providers.rate_limit.limits import RetryLimits
from agsdk_notebook.providers.rate_limit.quotas import Quota, RequestPermit, SlidingWindow, TokenEstimator
from agsdk_notebook.usage import Usage

#: The polling interval when the delay depends on a request in flight.
RECHECK_INTERVAL_SECONDS = 0.01
#: The interval between probes, as a fraction of the time since throttling began.
_PROBE_INTERVAL_FRACTION = 0.2
#: A longer delay indicates a daily quota. The request is then sent anyway, so that the provider's error is reported.
_MAX_QUOTA_DELAY_SECONDS = 65
#: Row requests are spaced so that they take at least this long to exhaust a small quota.
_MIN_BURST_SECONDS = 4
#: This many consecutive retryable failures count as an outage.
_OUTAGE_FAILURE_COUNT = 3


class RateLimiter:
    """Decides when a request may be sent. Hold `lock` from the delay check until `issue_permit` returns."""

    def __init__(self, limits: RetryLimits) -> None:
        self._limits = limits
        self.lock = threading.RLock()
        self.concurrency = AdaptiveConcurrencyLimit()
        self.token_estimator = TokenEstimator()
        #: The number of waiting requests from cells and triggers, which have priority over row requests.
        self.interactive_waiter_count = 0
        #: When the current throttling (a rate limit or an outage) began, or None.
        self.limited_since: float | None = None
        self.last_sent_sequence = 0
        #: The largest `estimated_tokens` of a successful request.
        self.max_successful_estimate = 0
        self.last_bulk_sent_at = float("-inf")
        self._last_successful_sequence = 0
        self._window = SlidingWindow()
        self._quotas: dict[str, Quota] = {}
        self._cumulative_estimated_tokens = 0
        self._consecutive_failure_count = 0
        #: The sequence numbers of the requests that have no response yet.
        self._pending_sequences: set[int] = set()
        self._last_sequence_before_throttling = 0
        self._next_probe_at = 0.0
        #: The duration of the previous throttling. The next is unlikely to be much shorter.
        self._last_throttling_seconds = 0.0

    def get_delay(self, now: float, model: Model, estimated_tokens: int) -> float:
        """Return the seconds until `--rpm`, `--tpm` and the provider's quotas allow a request."""
        token_count = self._estimate_cost("tokens", 1, estimated_tokens) if model.tpm else 0
        delay = self._window.get_delay(now, model, token_count)
        for unit, quota in self._quotas.items():
            cost_since_snapshot = self._estimate_cost(
                unit,
                self.last_sent_sequence - quota.permit.sequence,
                self._cumulative_estimated_tokens - quota.permit.cumulative_estimated_tokens,
            )
            quota_delay = quota.get_delay(
                now,
                self._estimate_cost(unit, 1, estimated_tokens),
                cost_since_snapshot,
                can_probe=self.last_sent_sequence not in self._pending_sequences,
            )
            if quota_delay <= _MAX_QUOTA_DELAY_SECONDS:
                delay = max(delay, quota_delay)
        return delay

    def get_bulk_delay(self, now: float, model: Model, estimated_tokens: int) -> float:
        """Return the delay for a row request, which also waits for probes, interactive requests and a free slot."""
        if self.limited_since is not None:
            if now < self._next_probe_at:
                return self._next_probe_at - now
            has_sent_probe = self.last_sent_sequence > self._last_sequence_before_throttling
            if has_sent_probe and self.last_sent_sequence in self._pending_sequences:
                return RECHECK_INTERVAL_SECONDS
        if self.interactive_waiter_count or not self.concurrency.has_capacity:
            return RECHECK_INTERVAL_SECONDS
        # Requests that arrive out of order would make a small quota's snapshots wrong by more than its safety margin.
        quota_fractions = (
            self._estimate_cost(unit, 1, estimated_tokens) / quota.snapshot.limit
            for unit, quota in self._quotas.items()
        )
        spacing_seconds = min(max(quota_fractions, default=0) * _MIN_BURST_SECONDS, quotas.JITTER_SECONDS)
        return max(
            self.get_delay(now, model, estimated_tokens),
            self.last_bulk_sent_at + spacing_seconds - now if spacing_seconds > RECHECK_INTERVAL_SECONDS / 2 else 0,
        )

    def issue_permit(self, now: float, estimated_tokens: int, *, is_bulk: bool) -> RequestPermit:
        """Count a request as sent, and return the permit to pass to `record_headers` and `record_completion`."""
        self.last_sent_sequence += 1
        self._cumulative_estimated_tokens += estimated_tokens
        permit = RequestPermit(
            sent_at=now,
            estimated_tokens=estimated_tokens,
            sequence=self.last_sent_sequence,
            cumulative_estimated_tokens=self._cumulative_estimated_tokens,
            is_bulk=is_bulk,
            last_successful_sequence=self._last_successful_sequence,
            total_tokens=self._estimate_cost("tokens", 1, estimated_tokens),
        )
        self._window.add_permit(permit)
        self._pending_sequences.add(permit.sequence)
        if is_bulk:
            self.concurrency.record_start(now)
            self.last_bulk_sent_at = now
        return permit

    def record_headers(self, permit: RequestPermit, headers: Mapping[str, str], is_success: bool) -> None:
        """Update the quotas from a response's `headers`, before its body is read."""
        with self.lock:
            if is_success:
                self._record_acceptance(permit)
            for unit, snapshot in quotas.parse_quota_headers(headers):
                if quota := self._quotas.get(unit):
                    quota.update(snapshot, permit)
                else:
                    self._quotas[unit] = Quota(snapshot, permit)

    def record_completion(
        self, now: float, permit: RequestPermit, usage: Usage | None, error: BaseException | None
    ) -> None:
        """Record the outcome of a request. `usage` is None if the request was not billed."""
        with self.lock:
            self._pending_sequences.discard(permit.sequence)
            if permit.is_bulk:
                self.concurrency.record_completion(now, is_success=error is None)
            if usage is None:
                self._window.update_token_count(permit, 0)
            elif usage.total_tokens:
                self._window.update_token_count(permit, usage.total_tokens)
            if error is None:
                self._record_success(permit, usage or Usage())
            elif isinstance(error, ModelError) and error.retryable:
                self._consecutive_failure_count += 1
                if error.status == 429 or self._consecutive_failure_count >= _OUTAGE_FAILURE_COUNT:
                    self._record_throttling(now, permit, error.retry_after or 0)

    def _record_acceptance(self, permit: RequestPermit) -> None:
        """End the throttling if the accepted request was sent after the throttling began."""
        self._pending_sequences.discard(permit.sequence)
        if permit.sequence > self._last_sequence_before_throttling and self.limited_since is not None:
            self._last_throttling_seconds = permit.sent_at - self.limited_since
            self.limited_since = None

    def _record_success(self, permit: RequestPermit, usage: Usage) -> None:
        self._record_acceptance(permit)
        self.token_estimator.record_usage(permit.estimated_tokens, usage)
        self._last_successful_sequence = max(self._last_successful_sequence, permit.sequence)
        self.max_successful_estimate = max(self.max_successful_estimate, permit.estimated_tokens)
        self._consecutive_failure_count = 0

    def _record_throttling(self, now: float, permit: RequestPermit, retry_after: float) -> None:
        """Start or continue the throttling, and schedule the next probe."""
        if self.limited_since is None:
            if permit.sequence <= self._last_sequence_before_throttling:
                return  # The request belongs to the previous throttling, which has ended.
            self.limited_since = now
            self._last_sequence_before_throttling = self.last_sent_sequence
            self.concurrency.reduce_limit()
        elapsed_seconds = now - self.limited_since
        expected_remaining_seconds = min(0.7 * self._last_throttling_seconds - elapsed_seconds, 3)
        limits = self._limits
        delay = max(
            _PROBE_INTERVAL_FRACTION * elapsed_seconds, limits.min_probe_interval_seconds, expected_remaining_seconds
        )
        delay = min(delay, limits.max_probe_interval_seconds)
        if retry_after < limits.outage_timeout_seconds:
            delay = max(delay, retry_after)
        self._next_probe_at = max(self._next_probe_at, now + delay)

    def _estimate_cost(self, unit: str, request_count: int, estimated_tokens: int) -> float:
        """Return how much the requests use of a quota in `unit`: "requests", "tokens", "input" or "output"."""
        if unit == "requests":
            return request_count
        estimator = self.token_estimator
        prompt_tokens = 0 if unit == "output" else estimator.estimate_prompt_tokens(request_count, estimated_tokens)
        output_tokens = 0 if unit == "input" else estimator.estimate_output_tokens(request_count)
        return prompt_tokens + output_tokens
