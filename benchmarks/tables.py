"""The throughput of table jobs against providers with latency, a rate limit or a concurrency limit."""

import asyncio
import itertools
import random
import time
from dataclasses import dataclass

from benchmarks.measure import RESULT_HEADER, map_concurrently, start_benchmark
from benchmarks.peers import AGSDK, CHATLAS, LOTUS
from tests.support.packs import make_constant_reply
from tests.support.provider import MockError, MockReply
from tests.support.quotas import MockQuota

#: Defines the schema and the input table. The `%` operator fills in the row count.
REVIEWS_TEMPLATE = """
import pandas as pd, pydantic, typing
class Label(pydantic.BaseModel):
    mood: typing.Literal["glad", "sad"]
    score: int
reviews = pd.DataFrame({"text": [f"Review {n}: " + "it arrived on time and works. " * (1 + n %% 7) for n in range(%d)]})
"""
LABEL_REPLY = '{"mood": "glad", "score": 3}'
#: The `%` operator fills in extra keyword arguments.
_CHATLAS_TEMPLATE = (
    "labels = await chatlas.parallel_chat_structured(chat, ['Label: ' + text for text in reviews.text], Label%s)"
)
LABEL_CODE_BY_TOOLKIT = {
    AGSDK.name: "%%agent --each reviews --schema Label --max-cost $500 -o labels\nLabel: {{row.text}}",
    CHATLAS.name: _CHATLAS_TEMPLATE % "",
    LOTUS.name: "labels = reviews.sem_map('Label: {text}')",
}
_PACKED_CODE = LABEL_CODE_BY_TOOLKIT[AGSDK.name].replace("-o labels", "--pack 20 -o labels")
#: The lower bound for any aiohttp client: it sends each text, and reads the response without parsing it.
_AIOHTTP_BASELINE_CODE = """import aiohttp, asyncio, os
async def send_texts(session, texts):
    for text in texts:
        body = {"model": "gpt-4o", "stream": True, "messages": [{"role": "user", "content": text}]}
        async with session.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body) as response:
            await response.read()
async with aiohttp.ClientSession() as session:
    texts = iter(reviews.text)
    await asyncio.gather(*(send_texts(session, texts) for _ in range(16)))
labels = reviews.assign(error=None)
"""
#: The limit, period in seconds, refill mode and unit of each rate limit.
_QUOTAS = [(230, 15, "steady", "requests"), (41_000, 12, "steady", "tokens"), (100, 20, "fixed", "requests")]
_APPROXIMATE_TOKENS_PER_ROW = 74


@dataclass
class JobResult:
    seconds: float
    cpu_seconds: float
    added_megabytes: float
    rows_per_second: float
    token_count: int
    #: The sum of the provider's processing times for all accepted requests.
    provider_seconds: float
    #: None for the peers, which do not report errors by row.
    failed_row_count: int | None


def measure_job(toolkit, row_count, *, code=None, mean_latency_seconds=1.0, quota=None, max_concurrency=None):
    """Label `row_count` reviews with `toolkit`, and return the `JobResult`.

    Args:
        toolkit: The toolkit to measure.
        row_count: The size of the table.
        code: The cell that assigns `labels`. By default, the toolkit's cell in `LABEL_CODE_BY_TOOLKIT`.
        mean_latency_seconds: The provider's mean latency. Each request takes from half to twice as long.
        quota: The provider's rate limit, as a `MockQuota`.
        max_concurrency: The number of requests that the provider processes at once. It queues the rest.
    """
    rng = random.Random(row_count)
    token_counts = []
    latencies = []
    make_reply_text = make_constant_reply(LABEL_REPLY)

    def make_reply(request):
        benchmark.provider.requests.clear()  # Recorded requests would accumulate in memory.
        usage = (len(str(request.body["messages"])) // 4, 12)
        is_accepted, headers = quota.try_acquire(time.monotonic(), sum(usage)) if quota else (True, {})
        if not is_accepted:
            return MockError(429, "Rate limit reached.", headers)
        token_counts.append(sum(usage))
        latencies.append(mean_latency_seconds * rng.triangular(0.5, 2, 0.5))
        return MockReply(make_reply_text(request), usage=usage, headers=headers, delay_seconds=latencies[-1])

    with start_benchmark(toolkit, replay=True) as benchmark:
        benchmark.run_cells(REVIEWS_TEMPLATE % row_count)
        benchmark.provider.default_reply = make_reply
        if max_concurrency:
            benchmark.provider.semaphore = asyncio.Semaphore(max_concurrency)
        initial_megabytes = benchmark.megabytes
        measurement = benchmark.run_cells(code or LABEL_CODE_BY_TOOLKIT[toolkit.name])
        added_megabytes = benchmark.megabytes - initial_megabytes
        assert benchmark.kernel.evaluate("len(labels)") == row_count
        return JobResult(
            seconds=measurement.seconds,
            cpu_seconds=measurement.cpu_seconds,
            added_megabytes=added_megabytes,
            rows_per_second=row_count / measurement.seconds,
            token_count=sum(token_counts),
            provider_seconds=sum(latencies),
            failed_row_count=benchmark.kernel.evaluate("int(labels.error.count())") if toolkit is AGSDK else None,
        )


def format_speedup(job, peer, peer_job):
    ratio = job.rows_per_second / peer_job.rows_per_second
    return f"{job.rows_per_second:.0f} rows per second, {ratio:.1f} × {peer.name}'s {peer_job.rows_per_second:.0f}"


def measure_rate_limited_peers():
    """Return the results of chatlas at its default rate limit, and of LOTUS at the provider's 500 requests per minute.

    Each would need 20 minutes for 10,000 rows, so they get 2,000. Without `rate_limit`, LOTUS raises the first 429 that
    outlasts its retries.
    """
    lotus_code = (
        "model = lotus.models.LM('openai/gpt-4o', api_base=os.environ['OPENAI_BASE_URL'], rate_limit=500)\n"
        f"lotus.settings.configure(lm=model)\n{LABEL_CODE_BY_TOOLKIT[LOTUS.name]}"
    )
    return map_concurrently(
        lambda options: measure_job(row_count=2000, **options),
        [{"toolkit": CHATLAS}, {"toolkit": LOTUS, "code": lotus_code, "quota": MockQuota(500)}],
    )


def measure_throughput():
    """Yield the result rows that compare rows per second with the peers."""
    job = measure_job(AGSDK, 10_000)
    yield "10,000 rows, 1 s latency", format_speedup(job, LOTUS, measure_job(LOTUS, 10_000))
    tuned_job = measure_job(CHATLAS, 10_000, code=_CHATLAS_TEMPLATE % ", max_active=1024, rpm=10**9")
    yield "the same, with chatlas set to 1,024 concurrent requests", format_speedup(job, CHATLAS, tuned_job)
    chatlas_job, lotus_job = measure_rate_limited_peers()
    yield "2,000 rows, 1 s latency", format_speedup(measure_job(AGSDK, 2000), CHATLAS, chatlas_job)
    packed_job = measure_job(AGSDK, 10_000, code=_PACKED_CODE, quota=MockQuota(500, 60, "steady", "requests"))
    yield (
        "10,000 rows with `--pack 20`, 1 s latency, 500 requests per minute; "
        "LOTUS on 2,000 rows, with `rate_limit=500`",
        format_speedup(packed_job, LOTUS, lotus_job),
    )


def measure_quota_utilization(case):
    """Return the result row for `case`, which is whether the provider sends headers, and an entry of `_QUOTAS`."""
    send_headers, (limit, period_seconds, refill_mode, unit) = case
    quota = MockQuota(limit, period_seconds, refill_mode, unit, send_headers=send_headers)
    units_per_row = 1 if unit == "requests" else _APPROXIMATE_TOKENS_PER_ROW
    row_count = round(limit * 3.85 / units_per_row)  # The job needs almost four periods' quota.
    job = measure_job(AGSDK, row_count, quota=quota)
    utilization = quota.compute_utilization(row_count if unit == "requests" else job.token_count, job.seconds)
    rejected_fraction = quota.rejected_count / (quota.rejected_count + quota.accepted_count)
    return (
        f"limit of {limit:,} {unit} per {period_seconds} s, {refill_mode} refill, "
        f"{'with' if send_headers else 'no'} rate-limit headers",
        f"{utilization:.0%} of the quota used, {job.failed_row_count} rows failed, "
        f"{rejected_fraction:.1%} of requests rejected",
    )


def measure_limit_utilization():
    """Yield the result rows for providers with a rate limit or a concurrency limit."""
    yield from map_concurrently(measure_quota_utilization, list(itertools.product((True, False), _QUOTAS)))
    job = measure_job(AGSDK, 160, max_concurrency=4)
    utilization = job.provider_seconds / 4 / job.seconds
    yield (
        "server that processes 4 requests at once and queues the rest",
        f"{utilization:.0%} utilization, {job.failed_row_count} rows failed",
    )


def measure_median_jobs(cases):
    """Return the job with the median CPU time for each toolkit and cell in `cases`, which run in turn three times."""
    rounds = [
        [measure_job(toolkit, 10_000, mean_latency_seconds=0, code=code) for toolkit, code in cases] for _ in range(3)
    ]
    return [sorted(jobs, key=lambda job: job.cpu_seconds)[1] for jobs in zip(*rounds, strict=True)]


def measure_client_overhead():
    """Yield the result rows for a provider with no latency."""
    job, packed_job, chatlas_job, baseline_job = measure_median_jobs(
        [
            (AGSDK, None),
            (AGSDK, _PACKED_CODE),
            (CHATLAS, _CHATLAS_TEMPLATE % ", rpm=10**9"),
            (AGSDK, _AIOHTTP_BASELINE_CODE),
        ]
    )
    large_job = measure_job(AGSDK, 100_000, mean_latency_seconds=0)

    def format_cpu_time(job):
        return f"{job.cpu_seconds:.1f} s, 1/{chatlas_job.cpu_seconds / job.cpu_seconds:.1f} of chatlas's"

    yield (
        "10,000 typed rows, no latency: CPU time, median of 3",
        f"{format_cpu_time(job)} {chatlas_job.cpu_seconds:.1f} s",
    )
    yield "the same with `--pack 20`", format_cpu_time(packed_job)
    yield "the same requests with aiohttp alone, responses not parsed", format_cpu_time(baseline_job)
    yield (
        "100,000 rows, no latency: elapsed time",
        f"{large_job.seconds:.0f} s, {large_job.seconds / job.seconds:.1f} × the time of 10,000 rows",
    )
    yield (
        "100,000 rows, no latency: extra memory",
        f"{large_job.added_megabytes:.0f} MB; {job.added_megabytes:.0f} MB for 10,000 rows",
    )


def measure_preview():
    """Return the result row for the preview of a large table."""
    with start_benchmark(replay=True) as benchmark:
        benchmark.run_cells(REVIEWS_TEMPLATE % 200_000)
        measurement = benchmark.run_cells("%%agent --each reviews --schema Label --preview\nLabel: {{row.text}}")
    return "`--preview` of 200,000 typed rows", f"{measurement.seconds:.0f} s"


def generate_tables():
    rows = [*measure_throughput(), *measure_limit_utilization(), *measure_client_overhead(), measure_preview()]
    yield "Table jobs", RESULT_HEADER, rows
