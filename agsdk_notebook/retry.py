"""The backoff schedule and the circuit breaker that requests, table jobs, triggers and notifications share."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Backoff:
    """A schedule of delays between attempts. The last delay repeats."""

    delays_seconds: Sequence[float]
    #: Each delay varies at random by up to this fraction.
    jitter: float = 0

    def get_delay(self, failure_count: int, retry_after: float | None = None) -> float:
        """Return the seconds to wait after `failure_count` failures, and at least the server's `retry_after`."""
        delay = self.delays_seconds[min(max(failure_count, 1), len(self.delays_seconds)) - 1]
        return max(delay * random.uniform(1 - self.jitter, 1 + self.jitter), retry_after or 0)


class CircuitBreaker:
    """Tracks a series of failures with no success between them. Times are from `time.monotonic()`."""

    def __init__(self, backoff: Backoff) -> None:
        self.backoff = backoff
        #: The latest failure, or None while the breaker is closed.
        self.error: Exception | None = None
        self.failure_count = 0
        #: When the next attempt is due.
        self.retry_at = 0.0
        self._opened_at = 0.0

    @property
    def is_open(self) -> bool:
        return self.error is not None

    @property
    def open_seconds(self) -> float:
        return time.monotonic() - self._opened_at if self.is_open else 0

    def record_failure(self, error: Exception, *, is_free: bool = False) -> None:
        """Open the breaker and set `retry_at`. An attempt that `is_free` sent no request, and needs no longer delay."""
        now = time.monotonic()
        if not self.is_open:
            self._opened_at = now
        self.error = error
        self.failure_count += not is_free
        retry_after = getattr(error, "retry_after", None)
        self.retry_at = now + self.backoff.get_delay(1 if is_free else self.failure_count, retry_after)

    def close(self) -> None:
        self.error = None
        self.failure_count = 0
        self.retry_at = 0
