"""A provider's rate limit, simulated on a clock that the caller supplies."""

from collections import deque


class MockQuota:
    """A quota of `limit` requests or tokens per `period_seconds`.

    `refill_mode` is "steady" (a token bucket, as at OpenAI and Anthropic), "fixed" (a fixed window) or "sliding".
    """

    def __init__(self, limit, period_seconds=60, refill_mode="steady", unit="requests", *, send_headers=True):
        self.limit = limit
        self.period_seconds = period_seconds
        self.refill_mode = refill_mode
        self.unit = unit
        self._has_headers = send_headers
        self.accepted_count = self.rejected_count = 0
        self._used = 0
        self._refilled_at = None
        self._accepted_requests = deque()

    def try_acquire(self, now, token_count):
        """Return whether the request is accepted, and the response's rate limit headers."""
        cost = 1 if self.unit == "requests" else token_count
        self._refill(now)
        is_accepted = self._used + cost <= self.limit
        if is_accepted:
            self._used += cost
            self._accepted_requests.append((now, cost))
            self.accepted_count += 1
        else:
            self.rejected_count += 1
        reset = {
            "steady": self._used / self.limit * self.period_seconds,
            "fixed": self._refilled_at + self.period_seconds - now,
            "sliding": self._accepted_requests[0][0] + self.period_seconds - now if self._accepted_requests else 0,
        }[self.refill_mode]
        header_values = {"limit": self.limit, "remaining": int(self.limit - self._used), "reset": f"{reset:.3f}s"}
        return is_accepted, {
            f"x-ratelimit-{name}-{self.unit}": str(value) for name, value in header_values.items() if self._has_headers
        }

    def _refill(self, now):
        self._refilled_at = now if self._refilled_at is None else self._refilled_at
        if self.refill_mode == "steady":
            self._used = max(self._used - (now - self._refilled_at) * self.limit / self.period_seconds, 0)
            self._refilled_at = now
        elif self.refill_mode == "fixed" and now >= self._refilled_at + self.period_seconds:
            self._used = 0
            self._refilled_at = now - (now - self._refilled_at) % self.period_seconds
        while self._accepted_requests and self._accepted_requests[0][0] <= now - self.period_seconds:
            _, cost = self._accepted_requests.popleft()
            if self.refill_mode == "sliding":
                self._used -= cost

    def compute_utilization(self, total, elapsed_seconds):
        """Return `total` as a fraction of the capacity in `elapsed_seconds`, including the initial full quota."""
        periods = elapsed_seconds / self.period_seconds
        return total / (self.limit * (1 + (periods if self.refill_mode == "steady" else int(periods))))
