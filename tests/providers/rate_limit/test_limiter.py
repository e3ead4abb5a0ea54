"""`RateLimiter` in a discrete-event simulation of table jobs, and shared between chats."""

import heapq
import itertools
import math
import random
import time
from dataclasses import dataclass, field

import pytest

from agsdk_notebook import ModelError
from agsdk_notebook.providers import model_parser
from agsdk_notebook.providers.rate_limit import quotas
from agsdk_notebook.providers.rate_limit.concurrency import MAX_CONCURRENCY
from agsdk_notebook.providers.rate_limit.limiter import RateLimiter
from agsdk_notebook.providers.rate_limit.limits import RetryLimits
from agsdk_notebook.usage import Usage
from tests.support.provider import MODELS_BY_PROTOCOL
from tests.support.quotas import MockQuota

MEAN_TOKENS_PER_ROW = 472
#: A quota's limit, period and unit, and the maximum fraction of rejected requests if it sends no headers.
QUOTA_CASES = [
    (15, 60, "requests", 0.8),
    (100, 20, "requests", 0.5),
    (500, 60, "requests", 0.2),
    (3000, 60, "requests", 0.05),
    (30_000, 60, "tokens", 0.35),
    (200_000, 60, "tokens", 0.2),
    (450_000, 30, "tokens", 0.2),
]


@dataclass
class SimulationResult:
    elapsed_seconds: float = 0
    total_tokens: int = 0
    max_latency_seconds: float = 0
    max_concurrency: int = 0
    send_times: list = field(default_factory=list)


def simulate_job(
    row_count,
    quota=None,
    *,
    mean_latency=1.0,
    server_slot_count=None,
    outage_interval=(0, 0),
    seed=0,
    limiter=None,
    start_time=0.0,
    **model_settings,
):
    """Send `row_count` requests through `limiter` to a simulated server, and return a `SimulationResult`.

    Latencies and prompt sizes are random. A request takes 30 to 60 ms to reach the server, and the client
    underestimates its tokens by 20%. The server queues the requests that exceed `server_slot_count`, and returns
    503 during `outage_interval`. Times are in seconds.
    """
    limiter = limiter or RateLimiter(RetryLimits())
    model = model_parser.parse_model("openai/gpt-4o", **model_settings)
    rng = random.Random(seed)
    pending_estimates = [rng.randrange(100, 600) for _ in range(row_count)]
    event_heap = []
    event_sequence = itertools.count()
    slot_free_times = [0.0] * (server_slot_count or 0)
    outage_start, outage_end = outage_interval
    result = SimulationResult()
    now = start_time
    limiter.concurrency.start_job()

    def schedule_event(event_time, callback, *arguments):
        heapq.heappush(event_heap, (event_time, next(event_sequence), callback, arguments))

    def receive_request(permit):
        prompt_tokens = int(permit.estimated_tokens * 1.25)
        usage = Usage(prompt_tokens, total_tokens=prompt_tokens + rng.randrange(10, 60))
        is_within_quota, headers = quota.try_acquire(now, usage.total_tokens) if quota else (True, {})
        if not is_within_quota or outage_start <= now < outage_end:
            schedule_event(now + 0.05, reject_request, permit, headers, 503 if is_within_quota else 429)
            return
        duration = mean_latency * rng.lognormvariate(-0.125, 0.5)
        started_at = now
        if server_slot_count:
            started_at = max(heapq.heappop(slot_free_times), now)
            heapq.heappush(slot_free_times, started_at + duration)
        schedule_event(started_at + duration * 0.8, limiter.record_headers, permit, headers, True)
        schedule_event(started_at + duration, complete_request, permit, usage)

    def reject_request(permit, headers, status):
        limiter.record_headers(permit, headers, False)
        limiter.record_completion(now, permit, None, ModelError("rejected", status=status, retryable=True))
        pending_estimates.append(permit.estimated_tokens)

    def complete_request(permit, usage):
        limiter.record_completion(now, permit, usage, None)
        result.total_tokens += usage.total_tokens
        result.max_latency_seconds = max(result.max_latency_seconds, now - permit.sent_at)

    while pending_estimates or event_heap:
        delay = limiter.get_bulk_delay(now, model, pending_estimates[-1]) if pending_estimates else math.inf
        if not delay:
            permit = limiter.issue_permit(now, pending_estimates.pop(), is_bulk=True)
            schedule_event(now + rng.uniform(0.03, 0.06), receive_request, permit)
            result.max_concurrency = max(result.max_concurrency, limiter.concurrency.in_flight_count)
            result.send_times.append(now)
        elif event_heap and (event_heap[0][0] <= now + delay or not limiter.concurrency.has_capacity):
            now, _, callback, arguments = heapq.heappop(event_heap)
            callback(*arguments)
        else:
            now += delay + 0.001
    result.elapsed_seconds = now - start_time
    return result


@pytest.mark.parametrize("seed", range(8))
def test_concurrency_quickly_reaches_maximum_on_unlimited_server(seed):
    result = simulate_job(8 * MAX_CONCURRENCY, seed=seed)
    assert result.max_concurrency == MAX_CONCURRENCY
    assert result.elapsed_seconds < 21


@pytest.mark.parametrize(("slot_count", "latency"), [(4, 1), (1, 5), (4, 30), (24, 0.5)])
def test_queueing_server_is_saturated_with_bounded_concurrency_and_latency(slot_count, latency):
    limiter = RateLimiter(RetryLimits())
    result = simulate_job(1500, mean_latency=latency, server_slot_count=slot_count, limiter=limiter)
    utilization = 1500 * latency / slot_count / result.elapsed_seconds
    assert utilization > 0.9
    assert limiter.concurrency.limit <= max(6 * slot_count, 20)
    assert result.max_latency_seconds < min(30 * latency, 280)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("latency", [1, 20])
def test_high_latency_job_after_low_latency_job_keeps_high_concurrency(latency, seed):
    limiter = RateLimiter(RetryLimits())
    simulate_job(1000, mean_latency=0.3, limiter=limiter, seed=seed)
    result = simulate_job(6000, mean_latency=latency, limiter=limiter, start_time=1000, seed=seed)
    assert result.elapsed_seconds < 6000 * latency / 256


def test_alternating_jobs_keep_concurrency_bounded_on_queueing_server():
    limiter = RateLimiter(RetryLimits())
    for index in range(20):
        latency = 5 if index % 2 else 1
        simulate_job(200, mean_latency=latency, server_slot_count=4, limiter=limiter, start_time=index * 1000.0)
        assert limiter.concurrency.limit <= 24


@pytest.mark.parametrize("refill_mode", ["steady", "fixed", "sliding"])
@pytest.mark.parametrize(("limit", "period_seconds", "unit", "max_rejection_rate"), QUOTA_CASES)
@pytest.mark.parametrize(("send_headers", "min_utilization"), [(True, 0.9), (False, 0.7)])
@pytest.mark.slow
def test_job_uses_most_of_quota_with_few_rejections(
    refill_mode, limit, period_seconds, unit, max_rejection_rate, send_headers, min_utilization
):
    quota = MockQuota(limit, period_seconds, refill_mode, unit, send_headers=send_headers)
    row_count = round(limit * 7.5 / (1 if unit == "requests" else MEAN_TOKENS_PER_ROW))

    result = simulate_job(row_count, quota, seed=limit)

    consumed_units = row_count if unit == "requests" else result.total_tokens
    assert quota.compute_utilization(consumed_units, result.elapsed_seconds) >= min_utilization
    rejection_rate = quota.rejected_count / (quota.rejected_count + quota.accepted_count)
    assert rejection_rate < (0.02 if send_headers else max_rejection_rate)


def test_job_sends_only_probes_during_outage_and_then_recovers():
    result = simulate_job(6000, outage_interval=(10, 130))
    probe_count = sum(12 < sent_at < 130 for sent_at in result.send_times)
    assert 10 < probe_count < 40
    assert result.elapsed_seconds < 185


@pytest.mark.parametrize(("settings", "max_request_count"), [({"rpm": 90}, 90), ({"tpm": 40_000}, 95)])
def test_configured_rate_limit_applies_to_every_sliding_minute(settings, max_request_count):
    send_times = simulate_job(500, **settings).send_times
    request_counts = [sum(start <= sent_at < start + 60 for sent_at in send_times) for start in send_times]
    assert 80 <= max(request_counts) <= max_request_count


@pytest.mark.parametrize("settings", [{"rpm": 2}, {"tpm": 260}], ids=["rpm", "tpm"])
@pytest.mark.slow
async def test_configured_rate_limit_is_shared_between_chats(session, provider, monkeypatch, settings):
    monkeypatch.setattr(quotas, "WINDOW_SECONDS", 1)
    session.current_chat.use(MODELS_BY_PROTOCOL["openai"], **settings)
    started_at = time.time()
    for name in ("a", "b", "c"):
        await session.get_chat(name).ask(name)
    assert provider.requests[2].received_at - started_at >= 1
