"""`RetryLimits`, the value that passes delays and timeouts to the code that waits."""

from dataclasses import dataclass, field

from agsdk_notebook.retry import Backoff


@dataclass(frozen=True)
class RetryLimits:
    """The delays and timeouts of requests and table jobs."""

    backoff: Backoff = field(default_factory=lambda: Backoff((0.5, 2.0, 6.0), jitter=0.2))
    #: The retries of an interactive request after transient errors. None means one for each delay of `backoff`.
    max_retry_count: int | None = None
    #: The requests for one answer, until it matches its schema.
    max_schema_attempts: int = 3
    #: After this long without an accepted request, a per-minute quota is fully refilled.
    quota_reset_seconds: float = 65
    #: A table job is aborted after this long without a successful request.
    outage_timeout_seconds: float = 600
    #: The bounds of the interval between single row requests, during a rate limit or an outage.
    min_probe_interval_seconds: float = 0.5
    max_probe_interval_seconds: float = 15
    #: A table job stops waiting for another run of the same rows if the store gets no reply for this long.
    job_lock_timeout_seconds: float = 60
