"""Request and token quotas: those in a provider's response headers, and the user's `--rpm` and `--tpm`."""

import email.utils
import math
import re
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from agsdk_notebook.providers.model import Model
from agsdk_notebook.usage import Usage

ASSUMED_OUTPUT_TOKENS = 100
#: The period of `--rpm` and `--tpm`.
WINDOW_SECONDS = 60.0
#: How much longer one request may take to reach the provider than another.
JITTER_SECONDS = 0.1
#: The weight that `TokenEstimator`'s sums keep with each new request.
_DECAY_FACTOR = 0.97
#: The fraction of a quota that stays unused, to allow for estimation errors and requests that arrive out of order.
_SAFETY_MARGIN = 0.02
#: Each quota's unit and header names: OpenAI's, which most services copy, then Anthropic's.
_QUOTA_HEADERS = [
    (unit, [pattern.format(field) for field in ("limit", "remaining", "reset")])
    for unit, pattern in (
        ("requests", "x-ratelimit-{}-requests"),
        ("tokens", "x-ratelimit-{}-tokens"),
        ("requests", "anthropic-ratelimit-requests-{}"),
        ("input", "anthropic-ratelimit-input-tokens-{}"),
        ("output", "anthropic-ratelimit-output-tokens-{}"),
    )
]
_SECONDS_PER_UNIT = {"h": 3600, "m": 60, "s": 1, "ms": 0.001, "": 1}


@dataclass(slots=True)
class RequestPermit:
    """The rate limiter's record of one request that it allowed."""

    sent_at: float
    #: The estimated prompt tokens.
    estimated_tokens: int
    #: The request's sequence number in its rate limiter, from 1.
    sequence: int
    #: The sum of `estimated_tokens` up to and including this request.
    cumulative_estimated_tokens: int
    is_bulk: bool
    #: The highest sequence number that had succeeded when this request was sent.
    last_successful_sequence: int
    #: Prompt and output tokens: an estimate until the provider reports the usage.
    total_tokens: float = 0


class TokenEstimator:
    """Corrects token estimates with exponentially weighted sums of the usage that the provider reported."""

    def __init__(self) -> None:
        self._request_count = 0.0
        self._estimated_tokens = 0.0
        self._prompt_tokens = 0.0
        self._output_tokens = 0.0

    def record_usage(self, estimated_tokens: int, usage: Usage) -> None:
        if usage.prompt_tokens and usage.total_tokens:
            self._request_count = self._request_count * _DECAY_FACTOR + 1
            self._estimated_tokens = self._estimated_tokens * _DECAY_FACTOR + estimated_tokens
            self._prompt_tokens = self._prompt_tokens * _DECAY_FACTOR + usage.prompt_tokens
            self._output_tokens = self._output_tokens * _DECAY_FACTOR + usage.total_tokens - usage.prompt_tokens

    def estimate_prompt_tokens(self, request_count: int, estimated_tokens: int) -> float:
        """Return the corrected total for `request_count` requests whose estimates sum to `estimated_tokens`."""
        if not self._request_count:
            return estimated_tokens
        underestimate = self._prompt_tokens - self._estimated_tokens
        correction = underestimate * estimated_tokens / self._estimated_tokens
        if underestimate > 0:  # The error may be proportional to size or constant per request, so use the larger.
            correction = max(correction, underestimate * request_count / self._request_count)
        return estimated_tokens + correction

    def estimate_output_tokens(self, request_count: int) -> float:
        mean_tokens = self._output_tokens / self._request_count if self._request_count else ASSUMED_OUTPUT_TOKENS
        return request_count * mean_tokens


@dataclass(frozen=True, slots=True)
class QuotaSnapshot:
    """The state of a quota, as one response's headers report it."""

    limit: int
    remaining: int
    #: The time until the quota is fully refilled.
    reset_seconds: float

    @property
    def used(self) -> int:
        return self.limit - self.remaining


def parse_quota_headers(headers: Mapping[str, str]) -> Iterator[tuple[str, QuotaSnapshot]]:
    """Yield the unit and snapshot of each quota whose headers are complete and valid."""
    for unit, (limit_header, remaining_header, reset_header) in _QUOTA_HEADERS:
        if limit_header not in headers:
            continue
        try:
            snapshot = QuotaSnapshot(
                int(headers[limit_header]),
                int(headers[remaining_header]),
                _parse_reset_seconds(headers[reset_header], headers),
            )
        except (KeyError, ValueError):
            continue
        if 0 <= snapshot.remaining <= snapshot.limit > 0:  # Azure may send -1 and 0.
            yield unit, snapshot


def _parse_reset_seconds(reset: str, headers: Mapping[str, str]) -> float:
    """Return the seconds until `reset`, which is a duration such as "6m0s" or a timestamp on the provider's clock."""
    if "T" not in reset:
        components = re.findall(r"([\d.]+)(ms|[hms]?)", reset)
        return sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in components)
    now = email.utils.parsedate_to_datetime(headers["Date"]).timestamp() if "Date" in headers else time.time()
    return max(datetime.fromisoformat(reset).timestamp() - now, 0)


class Quota:
    """A provider's quota. It is treated as a fixed window until its snapshots show that it refills continuously."""

    def __init__(self, snapshot: QuotaSnapshot, permit: RequestPermit) -> None:
        #: The latest snapshot, and the permit of the request whose response carried it.
        self.snapshot = snapshot
        self.permit = permit
        self._reference_snapshot = snapshot
        self._refills_continuously = False

    def update(self, snapshot: QuotaSnapshot, permit: RequestPermit) -> None:
        """Store `snapshot`, unless a request that was sent after `permit` has already provided one."""
        if permit.sequence < self.permit.sequence:
            return
        self.snapshot = snapshot
        self.permit = permit
        low, high = sorted((snapshot, self._reference_snapshot), key=lambda candidate: candidate.used)
        if high.used >= 2 * low.used:
            self._reference_snapshot = snapshot
            if low.used and low.reset_seconds >= 1:
                # With a continuous refill, `reset_seconds` is proportional to `used`.
                self._refills_continuously = math.isclose(
                    high.reset_seconds / high.used, low.reset_seconds / low.used, rel_tol=0.25
                )

    def get_delay(self, now: float, cost: float, cost_since_snapshot: float, *, can_probe: bool) -> float:
        """Return the seconds until a request of `cost` fits in the quota.

        `cost_since_snapshot` covers the requests sent after the snapshot's. `can_probe` means that no pending response
        will bring a newer snapshot, so a request may be sent as soon as the reset time has passed.
        """
        snapshot = self.snapshot
        snapshot_age = now - self.permit.sent_at - JITTER_SECONDS
        deficit = cost_since_snapshot + cost + int(snapshot.limit * _SAFETY_MARGIN) - snapshot.remaining
        if deficit <= 0 or cost > snapshot.limit:  # A request that can never fit is sent at once, to fail early.
            return 0
        if self._refills_continuously and deficit < snapshot.used:
            return max(snapshot.reset_seconds * deficit / snapshot.used - snapshot_age, 0)
        return max(snapshot.reset_seconds - snapshot_age, 0 if can_probe else 0.01)


class SlidingWindow:
    """The requests of the last `WINDOW_SECONDS`, for enforcing `--rpm` and `--tpm`."""

    def __init__(self) -> None:
        self._permits: deque[RequestPermit] = deque()
        self._token_count = 0.0

    def get_delay(self, now: float, model: Model, token_count: float) -> float:
        """Return 0 if a request of `token_count` fits, and otherwise the seconds until the oldest request expires."""
        while self._permits and self._permits[0].sent_at <= now - WINDOW_SECONDS:
            self._token_count -= self._permits.popleft().total_tokens
        exceeds_rpm = model.rpm and len(self._permits) >= model.rpm
        exceeds_tpm = model.tpm and self._token_count + token_count > model.tpm
        if self._permits and (exceeds_rpm or exceeds_tpm):
            return self._permits[0].sent_at + WINDOW_SECONDS - now
        return 0

    def add_permit(self, permit: RequestPermit) -> None:
        self._permits.append(permit)
        self._token_count += permit.total_tokens

    def update_token_count(self, permit: RequestPermit, token_count: int) -> None:
        """Replace the estimate in `permit` with the reported `token_count`, if the request is still in the window."""
        if self._permits and permit.sequence >= self._permits[0].sequence:
            self._token_count += token_count - permit.total_tokens
            permit.total_tokens = token_count
