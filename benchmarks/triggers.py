"""Trigger scheduling delay, idle CPU usage, resource growth, startup time and webhook throughput."""

import asyncio
import json
import time

import aiohttp

from benchmarks.measure import RESULT_HEADER, compute_percentile, start_benchmark

_SETUP_CODE = "import asyncio, agsdk_notebook\ntriggers = agsdk_notebook.session().triggers"
_IDLE_TRIGGER_TEMPLATES = [
    '%trigger cron c{index} "0 0 1 1 *" Hi',
    "%trigger every e{index} 1h Hi",
    "%trigger watch w{index} watched Hi",
    "%trigger webhook h{index} /h{index} Hi --port 0",
]


def measure_schedule_delay():
    with start_benchmark() as benchmark:
        benchmark.run_cells(
            _SETUP_CODE, "%trigger every tick 0.25 Tick --fresh\nfirst_due_at = triggers['tick'].next_fire_at"
        )
        time.sleep(10)
        delays = benchmark.kernel.evaluate(
            "[fired.timestamp() - first_due_at - 0.25 * index for index, fired in enumerate(triggers.runs().fired)]"
        )
    return f"maximum delay of {len(delays)} scheduled events", f"{max(delays) * 1e3:.0f} ms"


def measure_idle_cpu():
    lines = [template.format(index=index) for index in range(25) for template in _IDLE_TRIGGER_TEMPLATES]
    with start_benchmark() as benchmark:
        (benchmark.directory / "watched").mkdir()
        benchmark.run_cells("\n".join(lines))
        time.sleep(5)
        initial_cpu_seconds = benchmark.cpu_seconds
        time.sleep(30)
        utilization = (benchmark.cpu_seconds - initial_cpu_seconds) / 30
    return "100 idle triggers: 25 each of cron, every, watch and webhook", f"{utilization:.2%} of a core"


def measure_resource_growth():
    samples = []
    with start_benchmark() as benchmark:
        benchmark.run_cells(_SETUP_CODE)
        execution = benchmark.kernel.run("%trigger every tick 10ms Tick --budget 100m")
        for run_count in (1000, 10_000):
            benchmark.run_cells(
                "triggers.resume('tick')\n"
                f"while triggers['tick'].inbox.state.run_count < {run_count}: await asyncio.sleep(0.01)\n"
                "triggers.pause('tick')\nawait asyncio.sleep(5)"
            )
            samples.append((*benchmark.measure_footprint(), len(json.dumps(execution.displays))))
    return (
        "memory in MB, open files, widgets, child processes and saved output bytes after 1,000 and 10,000 runs",
        f"{samples[0]} and {samples[1]}",
    )


def measure_startup():
    """Return the result rows for starting a watch on many files, and for loading many triggers."""
    triggers = [{"name": f"t{index}", "type": "cron", "schedule": "@yearly", "prompt": "Hi"} for index in range(200)]
    watch_code = "%trigger watch w many Hi --glob *.csv"
    with start_benchmark() as benchmark:
        for index in range(50_000):
            directory = benchmark.directory / "many" / str(index % 100)
            directory.mkdir(parents=True, exist_ok=True)
            (directory / f"{index}.csv").touch()
        (benchmark.directory / "many.json").write_text(json.dumps({"triggers": triggers}))
        load_seconds = benchmark.run_cells("%trigger load many.json").seconds
        watch_seconds = benchmark.run_cells(watch_code).seconds
        benchmark.wait_until_idle()
        redefine_seconds = benchmark.run_cells(watch_code).seconds
    return [
        ("startup of a watch on 50,000 files", f"{watch_seconds:.1f} s; {redefine_seconds:.1f} s when redefined"),
        ("`%trigger load` of 200 triggers", f"{load_seconds:.2f} s"),
    ]


async def _post_event(client, url):
    """Send one webhook request, and return its latency in seconds."""
    started_at = time.perf_counter()
    async with client.post(url, json={"issue": {"title": "Login broken", "body": "Details. " * 50}}) as response:
        assert response.status == 202
        await response.read()
    return time.perf_counter() - started_at


async def _measure_request_rate(url, headers):
    """Return the requests per second that `url` accepts from 32 concurrent clients."""
    client_count = 32
    requests_per_client = 150

    async def run_client():
        async with aiohttp.ClientSession(headers=headers) as client:
            for _ in range(requests_per_client):
                await _post_event(client, url)

    started_at = time.perf_counter()
    await asyncio.gather(*(run_client() for _ in range(client_count)))
    return client_count * requests_per_client / (time.perf_counter() - started_at)


async def _measure_request_latencies(url, headers):
    """Return the latencies of 500 requests, sent at 50 per second with a new connection for each."""

    async def send_request(index):
        await asyncio.sleep(index / 50)
        async with aiohttp.ClientSession(headers=headers) as client:
            return await _post_event(client, url)

    return await asyncio.gather(*map(send_request, range(500)))


def measure_webhooks():
    """Return the result rows for a webhook's throughput, its latency, and the processing of its queue."""
    with start_benchmark() as benchmark:
        kernel = benchmark.kernel
        benchmark.run_cells(_SETUP_CODE)
        kernel.run('%trigger webhook hook /hook "Triage {{body.issue.title}}" --port 0 --budget 100m')
        url = kernel.evaluate("triggers['hook'].source.url")
        secret_path = next((benchmark.directory / ".agsdk/secrets").iterdir())
        headers = {"X-Sandstorm-Trigger-Secret": secret_path.read_text()}
        request_rate = asyncio.run(_measure_request_rate(url, headers))

        queued_count = kernel.evaluate("triggers['hook'].inbox.pending_count")
        drain = benchmark.run_cells("while triggers['hook'].inbox.pending_count: await asyncio.sleep(0.05)")

        busy_execution = kernel.submit("while True: pass")
        time.sleep(0.5)
        latencies = asyncio.run(_measure_request_latencies(url, headers))
        kernel.interrupt()
        kernel.wait_for_completion(busy_execution)
    return [
        (
            "webhook requests accepted from 32 clients during runs, with SQLite `synchronous=FULL`",
            f"{request_rate:,.0f} per second",
        ),
        (
            "webhook p99 latency at 50 new connections per second, during a CPU-bound cell",
            f"{compute_percentile(latencies, 0.99) * 1e3:.0f} ms",
        ),
        ("processing of queued webhook events", f"{queued_count / drain.seconds:.0f} runs per second"),
    ]


def generate_tables():
    rows = [measure_schedule_delay(), measure_idle_cpu(), measure_resource_growth()]
    rows += measure_startup()
    rows += measure_webhooks()
    yield "Triggers", RESULT_HEADER, rows
