"""The retry delays of requests in tests."""

from dataclasses import replace

from agsdk_notebook.providers.rate_limit.limits import RetryLimits
from agsdk_notebook.retry import Backoff

SHORT_RETRY_LIMITS = RetryLimits(Backoff((0.01,) * 3, jitter=0.2), min_probe_interval_seconds=0.02)


def set_retry_limits(chat, **limits):
    """Override `limits` in the workspace of `chat`, before its first request."""
    resources = chat.workspace.resources
    chat.workspace.resources = replace(resources, retry_limits=replace(resources.retry_limits, **limits))
