"""The sizes, intervals and timeouts of batch jobs."""

from dataclasses import dataclass

from agsdk_notebook.retry import Backoff


@dataclass(frozen=True)
class BatchLimits:
    #: The delays between status requests.
    poll_backoff: Backoff = Backoff((1, 1, 2, 2, 3, 5, 5, 10, 10, 20, 30, 30, 60))  # noqa: RUF009
    #: A batch that the provider has not listed this long after a creation without a response was not created.
    creation_timeout_seconds: float = 60
    #: Every provider accepts at least 50,000. An expired Gemini batch returns no results, so batches are kept small.
    max_request_count: int = 10_000
    #: A batch is held in memory until it is created. Every provider accepts at least 200 MB.
    max_bytes: int = 32_000_000
    #: Gemini runs at most 100 batches of a project at once.
    max_open_batch_count: int = 90
