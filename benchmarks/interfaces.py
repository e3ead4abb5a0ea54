"""The latency of each feature through the magics, the Python API and the command line, on a small and a large input."""

import json
import os
import statistics
import time

from benchmarks.measure import build_environment, start_benchmark
from tests.support.kernels import run_cli

_SETUP_TEMPLATE = """
import agsdk_notebook, matplotlib.figure, numpy as np, pandas as pd, polars as pl
session = agsdk_notebook.session()
rng = np.random.default_rng(1)
chat = agsdk_notebook.current()
chat.use("openai/gpt-4o", context_window=10**7)
is_large = {is_large}
text = "A sentence of a long report. " * (6000 if is_large else 3)
frame = pd.DataFrame(rng.random((300_000, 200) if is_large else (10, 3))).add_prefix("c")
polars = pl.DataFrame({{"id": range(2_000_000 if is_large else 10)}}).with_columns(name=pl.col("id").cast(str))
nested = {{key: list(range(50)) for key in range(100_000 if is_large else 2)}}
figure = matplotlib.figure.Figure()
figure.subplots().plot(rng.random(50_000 if is_large else 10).cumsum())
rows = frame.iloc[:1000, :3]
open("file.pdf", "wb").write(rng.bytes(15_000_000 if is_large else 20_000))
"""


def _make_placeholder_case(variable_name, input_sizes):
    placeholder = "{{" + variable_name + "}}"
    return f"`{placeholder}`", input_sizes, f"%%agent\nSee {placeholder}", f"_ = await chat.ask('See {placeholder}')"


#: Each case is a label, the small and large input sizes, the magic, and the equivalent Python code.
_PROMPT_CASES = [
    _make_placeholder_case("text", "90 and 174,000 characters"),
    _make_placeholder_case("frame", "10 × 3 and 300,000 × 200"),
    _make_placeholder_case("polars", "10 and 2 million rows"),
    _make_placeholder_case("nested", "2 and 100,000 lists"),
    _make_placeholder_case("figure", "10 and 50,000 points"),
    ("`-a`", "20 KB and 15 MB", "%%agent -a file.pdf\nRead", "_ = await chat.ask('Read', attach='file.pdf')"),
    (
        "`--schema`",
        "2 and 20,000 numbers",
        "%%agent --schema Numbers\nNumbers",
        "_ = await chat.ask('Numbers', schema=Numbers)",
    ),
    ("`--each`", "10 and 1,000 rows", "%%agent --each rows -o _\n{{row}}", "_ = await chat.each(rows, '{{row}}')"),
]
#: Each case is a label, the magic, and the equivalent Python code.
_CHAT_CASES = [
    ("`history`", "_ = %agent history", "_ = chat.history"),
    ("`usage --all`", "_ = %agent usage --all", "_ = chat.usage_frame(all=True)"),
    ("`panel`", "%agent panel", "session.panel()"),
    ("`fork`", "%agent fork copy", "_ = await session.fork('copy')"),
    ("`undo`", "%agent undo", "_ = await chat.undo()"),
]


def _measure_cells(benchmark, cells, setup_code="pass"):
    """Return the median seconds of three runs of each of `cells`. `setup_code` runs untimed before every run."""
    medians = []
    for code in cells:
        durations = []
        for _ in range(3):
            benchmark.run_cells(setup_code)
            durations.append(benchmark.run_cells(code).seconds)
        medians.append(statistics.median(durations))
    return medians


def _measure_command(benchmark, *arguments):
    """Return the seconds of one run of `agsdk` with `arguments`."""
    started_at = time.perf_counter()
    result = run_cli(*arguments, cwd=benchmark.directory, env=os.environ | build_environment(benchmark.provider))
    assert result.returncode == 0, result.stderr
    return time.perf_counter() - started_at


def _measure_features(*, is_large):
    """Return each feature's seconds through each interface, keyed by its label and its input sizes."""
    numbers_reply = json.dumps({"answer": list(range(20_000 if is_large else 2))})
    timings = {}
    with start_benchmark() as benchmark:

        def make_reply(request):
            benchmark.provider.requests.clear()  # Recorded requests would accumulate in memory.
            return numbers_reply if "Numbers" in request.last_text else "Yes."

        benchmark.provider.default_reply = make_reply
        benchmark.run_cells(_SETUP_TEMPLATE.format(is_large=is_large), "Numbers = list[int]")
        undo_code = "_ = await chat.undo() if len(chat.history) > 2 else 0"
        for label, input_sizes, *cells in _PROMPT_CASES:
            timings[label, input_sizes] = _measure_cells(benchmark, cells, undo_code)

        benchmark.run_cells(f"for index in range({300 if is_large else 8}): await chat.ask(str(index))")
        for label, *cells in _CHAT_CASES:
            timings[label, "8 and 300 turns"] = _measure_cells(benchmark, cells)

        triggers = [
            {"name": f"t{index}", "type": "cron", "schedule": f"{index % 60} 0 1 1 *", "prompt": "Hi"}
            for index in range(200 if is_large else 1)
        ]
        (benchmark.directory / "sandstorm.json").write_text(json.dumps({"triggers": triggers}))
        input_sizes = "1 and 200 triggers"
        load_cells = ["%trigger load sandstorm.json", "_ = await session.triggers.load('sandstorm.json')"]
        timings["`load`", input_sizes] = _measure_cells(benchmark, load_cells, "await session.triggers.close()")
        timings["`list`", input_sizes] = [
            *_measure_cells(benchmark, ["_ = %trigger list", "_ = session.triggers.list()"]),
            _measure_command(benchmark, "trigger", "list"),
        ]
        timings["`test`", input_sizes] = [
            *_measure_cells(benchmark, ["%trigger test t0", "_ = await session.triggers.test('t0')"]),
            _measure_command(benchmark, "trigger", "test", "t0"),
        ]
    return timings


def generate_tables():
    small_timings = _measure_features(is_large=False)
    large_timings = _measure_features(is_large=True)
    header = ("feature", "inputs", "magic", "Python", "command line")
    rows = []
    for feature in small_timings:
        row = list(feature)
        for small_seconds, large_seconds in zip(small_timings[feature], large_timings[feature], strict=True):
            row.append(f"{small_seconds * 1e3:,.0f} / {large_seconds * 1e3:,.0f}")
        if len(row) < len(header):  # The feature has no command-line interface.
            row.append("")
        rows.append(row)
    yield "Latency by interface, in milliseconds (small / large input)", header, rows
