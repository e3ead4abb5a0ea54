"""The delays and intervals of a session's triggers."""

from dataclasses import dataclass

from agsdk_notebook.retry import Backoff

_PROBE_BACKOFF = Backoff((2, 15, 45, 120))
_DELIVERY_BACKOFF = Backoff((2, 15, 60, 300))


@dataclass(frozen=True)
class TriggerTiming:
    #: The delays between the attempts of a blocked trigger.
    probe_backoff: Backoff = _PROBE_BACKOFF
    #: The delays between the attempts to deliver a notification.
    delivery_backoff: Backoff = _DELIVERY_BACKOFF
    #: Targets are notified of a transient error only after it has lasted this long.
    notify_delay_seconds: float = 60
    #: The worker's delay after a store error.
    store_retry_seconds: float = 15
    #: The event loop's monotonic clock stops during system suspend, so schedules poll the wall clock at this interval.
    clock_poll_seconds: float = 10
    #: A watch checks its pending changes at this interval.
    file_poll_seconds: float = 0.4
    #: A write is complete when the file has not changed for this long.
    debounce_seconds: float = 1
    #: The debounce time for a size that is a multiple of 1 MB or 1 MiB, which suggests an upload between two chunks.
    upload_debounce_seconds: float = 30
    #: A file that keeps changing fires at this interval.
    incomplete_interval_seconds: float = 60


DEFAULT_TIMING = TriggerTiming()
