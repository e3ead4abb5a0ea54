"""The overhead of a spending limit, and the time and memory of the usage report."""

import contextlib
import sqlite3
import statistics

from benchmarks.measure import RESULT_HEADER, start_benchmark
from benchmarks.peers import AGSDK
from benchmarks.tables import measure_job
from tests.support.kernels import build_patch_code

_ROW_COUNT = 3000
#: The `%` operator fills in extra keyword arguments.
_JOB_TEMPLATE = (
    "import agsdk_notebook\n"
    f"labels = await agsdk_notebook.current().each(reviews, '{{{{row.text}}}}', schema=Label, limit={_ROW_COUNT}%s)"
)
#: Even a job with no limit has the budget of the $5 confirmation, so the baseline removes that.
_NO_BUDGET_CODE = build_patch_code("agsdk_notebook.agent.turn_spec.create_confirmation_budget", "lambda *_: None")
_COPY_TURN_SQL = """
WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 100000),
    turn AS MATERIALIZED (SELECT notebook, data FROM turns LIMIT 1)
INSERT INTO turns (id, notebook, data)
SELECT lower(hex(randomblob(16))), notebook, json_set(data, '$.time', 1790000000 + n * 90) FROM numbers, turn
"""


def measure_distant_limit():
    """Return the result row for jobs with and without a budget. They alternate, so that drift affects both."""
    rates_by_code = {_NO_BUDGET_CODE + _JOB_TEMPLATE % "": [], _JOB_TEMPLATE % ", max_cost='$500'": []}
    for _ in range(3):
        for code, rates in rates_by_code.items():
            rates.append(measure_job(AGSDK, _ROW_COUNT, code=code, mean_latency_seconds=0).rows_per_second)
    baseline_rate, limited_rate = map(statistics.median, rates_by_code.values())
    return (
        f"{_ROW_COUNT:,} rows, no latency, with a limit that is far away, median of 3",
        f"{limited_rate:.0f} rows per second, {limited_rate / baseline_rate:.0%} of the rate with no budget",
    )


def measure_usage_report():
    with start_benchmark() as benchmark:
        with contextlib.closing(sqlite3.connect(benchmark.directory / ".agsdk" / "store.db")) as connection, connection:
            connection.execute(_COPY_TURN_SQL)
        benchmark.run_cells("import pandas")
        initial_megabytes = benchmark.megabytes
        seconds = benchmark.run_cells("usage = %agent usage --project --by day").seconds
        assert benchmark.kernel.evaluate("int(usage.turns.sum())") == 100_001
        added_megabytes = benchmark.peak_megabytes - initial_megabytes
    return "`%agent usage --project` over 100,000 turns", f"{seconds:.2f} s, {added_megabytes:.0f} MB more at the peak"


def generate_tables():
    yield "Spending", RESULT_HEADER, [measure_distant_limit(), measure_usage_report()]
