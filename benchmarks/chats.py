"""The overhead of long chats, replay and tool calls."""

import statistics

from benchmarks.measure import RESULT_HEADER, create_workspace, start_benchmark
from tests.support.provider import make_tool_call


def measure_long_chat():
    """Return the result rows for the latency and the footprint of a chat of 1,010 turns."""
    durations = []
    footprints = {}
    with start_benchmark(replay=True) as benchmark:
        for turn_number in range(2, 1011):  # Turn 1 is the warm-up.
            durations.append(benchmark.run_cells(f"%%agent\nQuestion {turn_number}").seconds)
            if turn_number in (100, 200, 300):
                footprints[turn_number] = benchmark.measure_footprint()
        benchmark.run_cells("frame = %agent history")  # The first call imports pandas.
        history_seconds = benchmark.run_cells("frame = %agent history").seconds
    return [
        ("`%%agent` cell at turn 5", f"{statistics.median(durations[1:6]) * 1e3:.0f} ms"),
        ("`%%agent` cell at turn 1,000", f"{statistics.median(durations[996:1001]) * 1e3:.0f} ms"),
        ("`%agent history` with 1,010 turns", f"{history_seconds * 1e3:.0f} ms"),
        (
            "kernel memory in MB after 100, 200 and 300 turns",
            ", ".join(str(footprint.megabytes) for footprint in footprints.values()),
        ),
        (
            "open files, widgets and child processes after 100 and 300 turns",
            f"{footprints[100][1:]} and {footprints[300][1:]}",
        ),
    ]


def measure_replayed_run_all():
    cell_ids = [f"cell {index}" for index in range(20)]
    cells = [f"%%agent\nAsk in {cell_id}" for cell_id in cell_ids]
    with create_workspace() as (provider, directory):
        for _ in range(2):  # The first kernel fills the cache, and the second replays from it.
            with start_benchmark(warm_up=False, replay=True, workspace=(provider, directory)) as benchmark:
                benchmark.run_cells("%load_ext agsdk_notebook")
                benchmark.wait_until_idle()
                seconds = benchmark.run_cells(*cells, cell_ids=cell_ids).seconds
        assert len(provider.requests) == 20
    return "Run All of 20 cached turns in a new kernel", f"{seconds:.2f} s"


def measure_tool_round_trip():
    with start_benchmark(replay=True) as benchmark:
        benchmark.run_cells("def add(a: int, b: int): return a + b\n%agent tools add add")
        benchmark.provider.requests.clear()
        benchmark.provider.enqueue(*[make_tool_call("add", a=1, b=2)] * 20)
        benchmark.run_cells("%%agent\nAdd.")
        requests = benchmark.provider.requests
    mean_seconds = (requests[-1].received_at - requests[0].received_at) / 20
    return "tool call round trip, mean of 20", f"{mean_seconds * 1e3:.1f} ms"


def generate_tables():
    yield "Chats", RESULT_HEADER, [*measure_long_chat(), measure_replayed_run_all(), measure_tool_round_trip()]
