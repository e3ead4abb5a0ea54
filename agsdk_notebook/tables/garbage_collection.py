"""Less frequent garbage collection while a table job runs."""

import contextlib
import gc
import threading
from collections.abc import Iterator

#: At Python's default of 700 to 2,000 allocations, the collector rescans the requests in flight for up to a quarter of
#: a job's CPU time.
JOB_THRESHOLD = 30_000


class _ThresholdOverride:
    """Raises the collector's first threshold for as long as any of several overlapping jobs runs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._job_count = 0
        self._original_threshold = 0

    @contextlib.contextmanager
    def apply(self) -> Iterator[None]:
        """Raise the threshold in this context. Keep one that is higher, disables collection, or changes meanwhile."""
        with self._lock:
            self._job_count += 1
            if 0 < gc.get_threshold()[0] < JOB_THRESHOLD:
                self._original_threshold = gc.get_threshold()[0]
                gc.set_threshold(JOB_THRESHOLD)
        try:
            yield
        finally:
            with self._lock:
                self._job_count -= 1
                if not self._job_count and self._original_threshold and gc.get_threshold()[0] == JOB_THRESHOLD:
                    gc.set_threshold(self._original_threshold)


reduce_garbage_collection = _ThresholdOverride().apply
