"""The adaptive limit on concurrent row requests.

The limit grows exponentially while latency stays flat. Once latency shows that requests queue at the provider, the
limit targets a small multiple of the number of requests that the provider really processes in parallel.
"""

import math
import os

_MAX_OPEN_FILES = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
#: Each request uses a socket, and macOS allows a process only 256 open files.
MAX_CONCURRENCY = min(_MAX_OPEN_FILES // 2, 1024) if _MAX_OPEN_FILES > 0 else 256
_INITIAL_LIMIT = 4
#: A quota without headers rejects every request in flight when it runs out. Above this limit, each further request
#: therefore requires `_SUCCESSES_PER_REQUEST` successes since the last throttling.
_MAX_UNPROVEN_LIMIT = 256
_SUCCESSES_PER_REQUEST = 6
#: Factors by which the limit may grow in one round of measurement.
_NORMAL_GROWTH = 5
_MAX_GROWTH = 16
_GROWTH_AFTER_THROTTLING = 1.3
#: A latency above this multiple of the baseline means that requests are queueing.
_QUEUEING_SLOWDOWN = 1.8
#: Once requests have queued, the limit is set so that latency is this multiple of the baseline.
_TARGET_SLOWDOWN = 2.5
_MIN_SUCCESSES_PER_ROUND = 6
#: A lower latency measures our event loop, not the provider.
_MIN_LATENCY_SECONDS = 0.002
#: Growth is capped so that latency stays below this even if every added request only queues. It is well below the
#: idle timeout.
_MAX_LATENCY_SECONDS = 120
#: The same cap for growth above `_NORMAL_GROWTH`.
_MAX_FAST_GROWTH_LATENCY_SECONDS = 20


class AdaptiveConcurrencyLimit:
    """A concurrency limit that is adjusted after each round of successful requests, from their mean latency."""

    def __init__(self) -> None:
        self.limit = float(_INITIAL_LIMIT)
        self.in_flight_count = 0
        self._max_growth: float = _MAX_GROWTH
        self._baseline_latency = math.inf
        self._has_queued = False
        self._is_first_round_of_job = False
        #: Whether the limit was reset, and the requests above it have not finished. They are not measured.
        self._is_draining = False
        self._unthrottled_success_count = 0
        self._last_event_at = 0.0
        self._start_round()

    @property
    def has_capacity(self) -> bool:
        return self.in_flight_count < int(self.limit)

    @property
    def _ceiling(self) -> float:
        proven_limit = _MAX_UNPROVEN_LIMIT + self._unthrottled_success_count / _SUCCESSES_PER_REQUEST
        return min(max(proven_limit, self.limit), MAX_CONCURRENCY)

    def start_job(self) -> None:
        """Start a round that checks whether the baseline latency of earlier jobs applies to this job's rows."""
        if not self.in_flight_count:
            self._is_first_round_of_job = True
            self._start_round()

    def record_start(self, now: float) -> None:
        self._advance_clock(now)
        self.in_flight_count += 1

    def record_completion(self, now: float, *, is_success: bool) -> None:
        """Count a finished request, and adjust the limit if the round has enough measurements."""
        self._advance_clock(now)
        self.in_flight_count -= 1
        self._success_count += is_success
        self._unthrottled_success_count += is_success
        if self._is_draining:
            self._is_draining = self.in_flight_count >= self.limit
            self._start_round()
        elif self._success_count >= max(self.limit, _MIN_SUCCESSES_PER_ROUND) and self._busy_seconds:
            self._adjust_limit()
        elif not self._has_queued and self._busy_seconds < self._baseline_latency < math.inf:
            # Requests that all finish within one baseline latency ran in parallel, so the limit can grow mid-round.
            raised_limit = self._success_count * self._compute_growth(self._baseline_latency)
            self.limit = min(max(self.limit, raised_limit), self._ceiling)

    def reduce_limit(self) -> None:
        """Halve the limit and slow its later growth, after a rate limit or an outage."""
        self.limit = max(self.limit / 2, 1)
        self._max_growth = _GROWTH_AFTER_THROTTLING
        self._unthrottled_success_count = 0
        self._start_round()

    def _advance_clock(self, now: float) -> None:
        if self.in_flight_count:
            self._busy_seconds += now - self._last_event_at
            self._request_seconds += (now - self._last_event_at) * self.in_flight_count
        self._last_event_at = now

    def _adjust_limit(self) -> None:
        # Little's law gives the mean latency without waiting for the slowest request.
        latency = self._request_seconds / self._success_count
        if self.limit <= _INITIAL_LIMIT:  # Reset the baseline, because these rows may be slower than earlier ones.
            self._baseline_latency = latency
            self._has_queued = False
        self._baseline_latency = min(self._baseline_latency, latency)
        slowdown = latency / max(self._baseline_latency, _MIN_LATENCY_SECONDS)
        mean_in_flight = self._request_seconds / self._busy_seconds
        self._has_queued |= slowdown > _QUEUEING_SLOWDOWN
        target_limit = mean_in_flight * (_TARGET_SLOWDOWN / slowdown if self._has_queued else _MAX_GROWTH)
        growth = self._compute_growth(latency)
        min_increase = 1 if growth > 1 else 0
        max_limit = max(self.limit * growth, self.limit + min_increase)
        self.limit = min(max(target_limit, _INITIAL_LIMIT), max_limit, self._ceiling)
        if self._is_first_round_of_job and slowdown > _QUEUEING_SLOWDOWN:
            # Slower rows look like queueing, and only a new baseline can distinguish them.
            self.limit = _INITIAL_LIMIT
            self._is_draining = True
        self._is_first_round_of_job = False
        self._start_round()

    def _compute_growth(self, latency: float) -> float:
        """Return the largest factor by which the limit may grow at a mean of `latency` seconds."""
        normal_growth = min(_MAX_LATENCY_SECONDS / latency, _NORMAL_GROWTH)
        return min(self._max_growth, max(_MAX_FAST_GROWTH_LATENCY_SECONDS / latency, normal_growth, 1))

    def _start_round(self) -> None:
        self._success_count = 0
        #: The time with at least one request in flight.
        self._busy_seconds = 0.0
        #: The time in flight, summed over all requests.
        self._request_seconds = 0.0
