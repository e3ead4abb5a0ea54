"""The time and memory that `--batch` needs to submit and collect a large table."""

import contextlib
import tempfile
from pathlib import Path

from benchmarks.measure import RESULT_HEADER, start_benchmark
from benchmarks.tables import LABEL_REPLY, REVIEWS_TEMPLATE
from tests.support.batches import BATCH_MODELS, MockBatchProvider
from tests.support.provider import MockReply

ROW_COUNT = 200_000


def measure_batch_job(model, row_count=ROW_COUNT):
    """Return the result row for labelling `row_count` reviews with `model`, whose batches end at once."""

    def make_reply(request):
        provider.batch_requests.clear()  # Recorded requests would accumulate in memory.
        return MockReply(LABEL_REPLY, usage=(150 + len(request.last_text) // 4, 12))

    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.closing(MockBatchProvider(strict=False)) as provider,
        start_benchmark(replay=True, workspace=(provider, Path(directory))) as benchmark,
    ):
        provider.default_reply = make_reply
        benchmark.run_cells(REVIEWS_TEMPLATE % row_count, f"%agent use {model}")
        initial_megabytes = benchmark.megabytes
        measurement = benchmark.run_cells(
            "%%agent --each reviews --schema Label --batch --max-cost $9000 -o labels\nLabel: {{row.text}}"
        )
        assert benchmark.kernel.evaluate("int(labels.error.isna().sum())") == row_count
        peak_megabytes = benchmark.peak_megabytes
        return (
            f"{row_count:,} typed rows on `{model.partition('/')[0]}`: "
            f"submitting and collecting {len(provider.batches)} batches",
            f"{measurement.cpu_seconds:.0f} s of CPU, {measurement.seconds:.0f} s elapsed; "
            f"peak memory {peak_megabytes:.0f} MB, of which {initial_megabytes:.0f} MB before the job",
        )


def generate_tables():
    yield "Batches", RESULT_HEADER, [measure_batch_job(BATCH_MODELS[name]) for name in ("chat", "messages", "gemini")]
