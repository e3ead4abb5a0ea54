"""Streaming from the provider's socket to JupyterLab in Chromium: latency, bytes and CPU time."""

import contextlib
import time

import psutil
from playwright.sync_api import expect

from benchmarks.measure import RESULT_HEADER, build_environment, compute_percentile, create_workspace, generate_deltas
from tests.support.lab import LabDriver
from tests.support.provider import MockReply

#: Records in `window.renderTimestamps` when each token of the form `w<index>x` first appears in the fourth cell.
_OBSERVE_TOKENS_SCRIPT = """() => {
    window.renderTimestamps = [];
    const cell = document.querySelectorAll('.jp-CodeCell')[3];
    new MutationObserver(() => {
        const lastIndex = Math.max(-1, ...[...cell.textContent.matchAll(/w(\\d+)x/g)].map(match => +match[1]));
        while (renderTimestamps.length <= lastIndex) renderTimestamps.push(Date.now() / 1000);
    }).observe(cell, {subtree: true, childList: true, characterData: true});
}"""


def _measure_token_latency(lab, provider):
    """Return the result row for the delay between sending a token and rendering it."""
    tokens = [f"w{index}x" + ("\n\n" if index % 60 == 59 else " ") for index in range(500)]
    provider.enqueue("Warm.", MockReply(tokens, deltas_per_second=60))
    lab.create_notebook("%%agent\nWarm up.", "import time; time.sleep(3)", "%%agent\nWrite.")
    lab.page.evaluate(_OBSERVE_TOKENS_SCRIPT)
    lab.run_all(wait=True)
    expect(lab.get_output_area(3)).to_contain_text("120 tokens")
    timestamps = zip(lab.page.evaluate("renderTimestamps"), provider.requests[-1].delta_timestamps, strict=True)
    latencies_ms = [(rendered_at - sent_at) * 1e3 for rendered_at, sent_at in timestamps]
    lab.close_notebook()
    return (
        "latency from provider to browser, 500 tokens at 60 per second",
        f"median {compute_percentile(latencies_ms, 0.5):.0f} ms, p95 {compute_percentile(latencies_ms, 0.95):.0f} ms",
    )


def _measure_long_answer(lab, provider):
    """Return the result row for the WebSocket bytes and the kernel's CPU time of a long answer."""
    frame_sizes = []
    provider.enqueue("Warm.", MockReply(generate_deltas(8000), deltas_per_second=400))
    lab.create_notebook("%%agent\nWarm up.", "%%agent\nWrite.")
    lab.page.on(
        "websocket",
        lambda socket: socket.on("framereceived", lambda frame: frame_sizes.append(len(frame))),
    )
    lab.reload()  # The listener sees only the WebSockets that are opened after it is added.
    lab.wait_for_idle_kernel()
    lab.select_cell(2)
    lab.execute_command("notebook:run-all-above", wait=True)
    time.sleep(3)
    (kernel,) = (child for child in psutil.Process(lab.server.pid).children() if "ipykernel" in str(child.cmdline()))
    lab.page.wait_for_timeout(100)  # Lets Playwright deliver the frames that arrived during the sleep.
    initial_cpu_seconds = sum(kernel.cpu_times()[:2])
    initial_frame_count = len(frame_sizes)
    lab.execute_cell_command(2, "run-cell")
    expect(lab.get_output_area(2).locator(".ag-live")).to_have_count(0)
    cpu_seconds = sum(kernel.cpu_times()[:2]) - initial_cpu_seconds
    received_bytes = sum(frame_sizes[initial_frame_count:])
    return "8,000 deltas at 400 per second", f"{received_bytes / 1e6:.2f} MB, {cpu_seconds:.2f} s of CPU"


def generate_tables():
    with (
        create_workspace() as (provider, directory),
        contextlib.closing(LabDriver(directory, build_environment(provider))) as lab,
    ):
        rows = [_measure_token_latency(lab, provider), _measure_long_answer(lab, provider)]
    yield "In the browser", RESULT_HEADER, rows
