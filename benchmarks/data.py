"""The time and memory that it takes to profile a large DataFrame or CSV file for a prompt."""

from benchmarks.measure import RESULT_HEADER, start_benchmark

_LARGE_FRAME_CODE = """
import numpy as np, pandas as pd, tracemalloc
rng = np.random.default_rng(0)
row_count = 10_000_000
column_factories = [
    lambda: rng.random(row_count),
    lambda: rng.integers(0, 10**6, row_count),
    lambda: pd.to_datetime(rng.integers(0, 10**9, row_count), unit="s"),
    lambda: pd.Categorical.from_codes(rng.integers(0, 3, row_count), list("abc")),
    lambda: np.array([f"name {index}" for index in range(5000)], object)[rng.integers(0, 5000, row_count)],
]
frame = pd.DataFrame({f"c{index}": column_factories[index % 5]() for index in range(20)})
"""
_PREVIEW_CODE = "%%agent --preview\n{{frame}}"


def measure_profile():
    with start_benchmark() as benchmark:
        benchmark.run_cells(_LARGE_FRAME_CODE)
        seconds = benchmark.run_cells(_PREVIEW_CODE).seconds
        # tracemalloc slows allocation down, so memory is measured in a separate run.
        benchmark.run_cells("tracemalloc.start()", _PREVIEW_CODE)
        peak_megabytes = benchmark.kernel.evaluate("tracemalloc.get_traced_memory()[1]") / 1e6
    return "profile of 10 million rows × 20 mixed columns", f"{seconds:.2f} s, {peak_megabytes:.0f} MB extra"


def measure_watched_csv():
    """Compare a watch's run with `pandas.read_csv` alone, with which 0.2.0 read the file."""
    block = "".join(
        f"{index},{index * 7 % 99_999:05},name {index % 5000},{index / 7:.2f}\n" for index in range(100_000)
    )
    with start_benchmark() as benchmark:
        (benchmark.directory / "orders.csv").write_text("id,zip,name,price\n" + block * (199 * 10**6 // len(block)))
        benchmark.run_cells("import pandas as pd", '%trigger watch drop orders.csv "Check {{files}}"')
        watch_seconds = benchmark.run_cells("%trigger test drop").cpu_seconds
        pandas_seconds = benchmark.run_cells("_ = pd.read_csv('orders.csv', low_memory=False)").cpu_seconds
    return (
        "CPU time of a watch's run on a 200 MB CSV file, and of `pandas.read_csv` on it",
        f"{watch_seconds:.1f} s and {pandas_seconds:.1f} s",
    )


def generate_tables():
    yield "DataFrame profiles", RESULT_HEADER, [measure_profile(), measure_watched_csv()]
