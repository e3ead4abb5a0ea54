"""The overhead of streaming and startup, compared with the peers."""

import functools
import statistics
import threading
import time
from dataclasses import dataclass

from benchmarks.measure import RESULT_HEADER, generate_deltas, map_concurrently, start_benchmark
from benchmarks.peers import AGSDK, CHAT_TOOLKITS, CHATLAS, JUPYTER_AI
from tests.support.provider import MockReply

CONTENT_TYPES = ("mixed", "code block", "table", "paragraph")
_COMPARISON_HEADER = (
    "toolkit",
    "8,000 deltas: CPU time, s",
    "IOPub traffic, MB",
    "last token to end of cell, s",
    "1,000 deltas: CPU time, s",
    "load to first answer, s",
    "memory after the first answer, MB",
)


@dataclass
class StreamResult:
    cpu_seconds: float
    iopub_bytes: int
    #: The time from the last delta to the end of the cell, or None if the toolkit does not stream.
    lag_seconds: float | None


@dataclass
class StartupResult:
    #: The time from loading the toolkit to the end of its first answer.
    seconds: float
    megabytes: float


def measure_stream(toolkit, delta_count, deltas_per_second, content_type="mixed"):
    with start_benchmark(toolkit) as benchmark:
        deltas = generate_deltas(delta_count, content_type)
        benchmark.provider.enqueue(MockReply(deltas, deltas_per_second=deltas_per_second))
        measurement = benchmark.run_cells(toolkit.prompt_code)
        delta_timestamps = benchmark.provider.requests[-1].delta_timestamps
    lag_seconds = measurement.ended_at - delta_timestamps[-1] if delta_timestamps else None
    return StreamResult(measurement.cpu_seconds, measurement.iopub_bytes, lag_seconds)


def measure_startup(toolkit):
    with start_benchmark(toolkit, warm_up=False) as benchmark:
        benchmark.wait_until_idle()
        seconds = benchmark.run_cells(toolkit.setup_code, toolkit.prompt_code).seconds
        benchmark.wait_until_idle()
        return StartupResult(seconds, benchmark.megabytes)


def measure_median_startups():
    """Return the median `StartupResult` of five kernels, keyed by toolkit name."""
    samples = {toolkit.name: [] for toolkit in CHAT_TOOLKITS}
    for _ in range(5):  # The toolkits alternate, so that a change in machine load affects them all.
        for toolkit in CHAT_TOOLKITS:
            samples[toolkit.name].append(measure_startup(toolkit))
    return {
        name: StartupResult(
            seconds=statistics.median(result.seconds for result in results),
            megabytes=statistics.median(result.megabytes for result in results),
        )
        for name, results in samples.items()
    }


def measure_extra_chats():
    with start_benchmark() as benchmark:
        initial_megabytes = benchmark.megabytes
        benchmark.run_cells(*(f"%%agent -c chat{index}\nWrite." for index in range(20)))
        added_megabytes = benchmark.megabytes - initial_megabytes
    return "memory of 20 more chats with one answer each", f"{added_megabytes:.1f} MB"


def measure_load_and_first_token():
    """Return the result rows for `%load_ext`, and for the latency of an answer's first token."""
    token_timestamps = []
    latencies = []

    def record_token(message):
        if "MARK" in str(message["content"]):
            token_timestamps.append(message["header"]["date"].timestamp())

    with start_benchmark(warm_up=False) as benchmark:
        benchmark.wait_until_idle()
        load_seconds = benchmark.run_cells(AGSDK.setup_code).seconds
        benchmark.run_cells(AGSDK.prompt_code)
        benchmark.wait_until_idle()
        benchmark.kernel.on_message = record_token
        for _ in range(15):
            token_timestamps.clear()
            benchmark.provider.enqueue(MockReply(["MARK", " more"], deltas_per_second=4))
            benchmark.kernel.run(AGSDK.prompt_code)
            latencies.append(token_timestamps[0] - benchmark.provider.requests[-1].delta_timestamps[0])
    return [
        ("`%load_ext`", f"{load_seconds:.3f} s"),
        ("first token to IOPub after warm-up, maximum of 15", f"{max(latencies) * 1e3:.0f} ms"),
    ]


def measure_interrupt_latency(reply_text):
    """Return the maximum seconds from an interrupt to the end of the cell, at five delays after `reply_text`."""
    latencies = []
    with start_benchmark() as benchmark:
        kernel = benchmark.kernel
        provider = benchmark.provider
        for delay_seconds in (0, 0.1, 0.2, 0.4, 0.8):
            provider.enqueue(MockReply([reply_text, threading.Event()]))  # The unset event keeps the stream open.
            provider.requests.clear()
            kernel.run("%agent reset")
            execution = kernel.submit(AGSDK.prompt_code)
            kernel.wait_until(lambda: provider.requests and provider.requests[-1].delta_timestamps)
            time.sleep(delay_seconds)
            started_at = time.perf_counter()
            kernel.interrupt()
            kernel.wait_for_completion(execution)
            latencies.append(time.perf_counter() - started_at)
    return max(latencies)


def measure_stream_scaling():
    """Yield a result row for each content type. The streams of one length run concurrently."""
    baselines, large_streams = (
        map_concurrently(functools.partial(measure_stream, AGSDK, delta_count, 400), CONTENT_TYPES)
        for delta_count in (8000, 32_000)
    )
    for content_type, baseline, large in zip(CONTENT_TYPES, baselines, large_streams, strict=True):
        cpu_ratio = large.cpu_seconds / baseline.cpu_seconds
        bytes_ratio = large.iopub_bytes / baseline.iopub_bytes
        yield (
            f"32,000 deltas relative to 8,000, {content_type}",
            f"{cpu_ratio:.1f} × the CPU, {bytes_ratio:.1f} × the bytes",
        )


def generate_tables():
    long_streams = {toolkit.name: measure_stream(toolkit, 8000, 400) for toolkit in CHAT_TOOLKITS}
    short_streams = {toolkit.name: measure_stream(toolkit, 1000, 100) for toolkit in CHAT_TOOLKITS}
    startups = measure_median_startups()
    comparison_rows = [
        (
            name,
            f"{stream.cpu_seconds:.2f}",
            f"{stream.iopub_bytes / 1e6:.2f}",
            "no streaming" if stream.lag_seconds is None else f"{stream.lag_seconds:.2f}",
            f"{short_streams[name].cpu_seconds:.2f}",
            f"{startups[name].seconds:.2f}",
            f"{startups[name].megabytes:.0f}",
        )
        for name, stream in long_streams.items()
    ]
    yield "Comparison with other toolkits", _COMPARISON_HEADER, comparison_rows

    stream = long_streams[AGSDK.name]
    long_cpu_ratio = long_streams[CHATLAS.name].cpu_seconds / stream.cpu_seconds
    bytes_ratio = long_streams[CHATLAS.name].iopub_bytes / stream.iopub_bytes
    short_cpu_ratio = short_streams[CHATLAS.name].cpu_seconds / short_streams[AGSDK.name].cpu_seconds
    rows = [
        ("8,000 deltas at 400 per second: CPU time", f"1/{long_cpu_ratio:.1f} of chatlas's"),
        (
            "8,000 deltas at 400 per second: IOPub traffic",
            f"{stream.iopub_bytes / 1e6:.2f} MB, 1/{bytes_ratio:.0f} of chatlas's",
        ),
        ("8,000 deltas at 400 per second: last token to end of cell", f"{stream.lag_seconds:.3f} s"),
        ("1,000 deltas at 100 per second: CPU time", f"1/{short_cpu_ratio:.1f} of chatlas's"),
    ]
    rows += measure_load_and_first_token()
    for peer in (CHATLAS, JUPYTER_AI):
        startup_ratio = startups[AGSDK.name].seconds / startups[peer.name].seconds
        rows.append(("load to first answer", f"{startup_ratio:.2f} × {peer.name}'s"))
    memory_ratio = startups[AGSDK.name].megabytes / startups[CHATLAS.name].megabytes
    rows.append(("memory after the first answer", f"{memory_ratio:.2f} × chatlas's"))
    rows.append(measure_extra_chats())
    rows += measure_stream_scaling()
    for label, reply_text in {"100,000 brackets": "[" * 100_000, "one 5 MB line": "a *word* [" * 500_000}.items():
        rows.append((f"interrupt latency during a reply of {label}", f"{measure_interrupt_latency(reply_text):.2f} s"))
    yield "Streaming and startup", RESULT_HEADER, rows
