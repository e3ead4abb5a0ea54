"""Whether a run's error fails its event or blocks the trigger's queue, and when that is reported."""

import threading

from agsdk_notebook.errors import AgentError, ErrorScope, ModelError
from agsdk_notebook.retry import CircuitBreaker


class NotReadyError(AgentError):
    """A precondition of every run is not met, such as a missing variable. Checking it needs no request."""

    retryable = True


def should_notify(breaker: CircuitBreaker, delay_seconds: float) -> bool:
    """Return True unless the error of `breaker` is transient and has lasted less than `delay_seconds`."""
    if is_interpreter_exiting():
        return False
    return get_scope(breaker.error) is not ErrorScope.TRANSIENT or breaker.open_seconds >= delay_seconds


def is_interpreter_exiting() -> bool:
    """Return True during interpreter shutdown, when no thread can start and DNS lookups therefore fail."""
    return not threading.main_thread().is_alive()


def get_scope(error: Exception | None) -> ErrorScope:
    """Return the scope of `error`. An exception from the user's code affects only its event."""
    return error.scope if isinstance(error, AgentError) else ErrorScope.REQUEST


def is_possibly_event_specific(error: Exception | None) -> bool:
    """Return True for a provider's transient error other than a rate limit, such as a 5xx or a dropped stream.

    A provider may fail this way for one prompt indefinitely, and that event must not block the queue.
    """
    return isinstance(error, ModelError) and error.scope is ErrorScope.TRANSIENT and error.status != 429


def get_error_key(error: Exception) -> str:
    """Return the class name and HTTP status, which deduplicate notifications. The `told` column stores this key."""
    return f"{type(error).__name__} {getattr(error, 'status', None) or ''}".strip()
