"""The backoff schedule and the circuit breaker."""

import time

from agsdk_notebook import ModelError
from agsdk_notebook.retry import Backoff, CircuitBreaker

BACKOFF = Backoff((100, 200, 400))


def test_backoff_repeats_its_last_delay():
    assert [BACKOFF.get_delay(failure_count) for failure_count in range(1, 6)] == [100, 200, 400, 400, 400]


def test_backoff_waits_at_least_retry_after():
    assert BACKOFF.get_delay(1, retry_after=150) == 150
    assert BACKOFF.get_delay(2, retry_after=150) == 200


def test_circuit_breaker_restarts_backoff_after_close():
    breaker = CircuitBreaker(BACKOFF)
    for _ in range(2):
        breaker.record_failure(ModelError("unavailable"))
    assert 100 < breaker.retry_at - time.monotonic() <= 200

    breaker.close()
    assert not breaker.is_open

    breaker.record_failure(ModelError("unavailable"))
    assert 0 < breaker.retry_at - time.monotonic() <= 100
