"""The memory and the replay time of a table job on a directory of large files."""

import random
from pathlib import Path

from benchmarks.measure import RESULT_HEADER, create_workspace, generate_deltas, start_benchmark
from tests.support.provider import MockReply

_FILE_BYTES = 10**6
_JOB_CELL = "%%agent --each documents/ --max-cost $5000 -o summaries\nSummarize {{row}}."


def write_documents(directory, file_count, suffix):
    """Write `file_count` distinct files of 1 MB: Markdown for the suffix ".md", and otherwise random bytes."""
    is_text = suffix == ".md"
    content = (
        "".join(generate_deltas(_FILE_BYTES // 4)).encode() if is_text else random.Random(0).randbytes(_FILE_BYTES)
    )
    directory.mkdir()
    for index in range(file_count):
        Path(directory, f"{index:04}{suffix}").write_bytes(b"%d " % index + content)


def measure_documents(suffix, file_count=2000):
    """Yield the result rows for a first run, and for its replay in a new kernel."""
    with create_workspace() as workspace:
        provider, directory = workspace

        def make_reply(request):
            provider.requests.clear()  # Recorded requests would accumulate in memory.
            return MockReply("A summary.", delay_seconds=1)

        provider.default_reply = make_reply
        write_documents(directory / "documents", file_count, suffix)
        for run_name in ("first run", "replay"):
            with start_benchmark(replay=True, workspace=workspace) as benchmark:
                benchmark.run_cells("import pandas\n%agent use openai/gpt-4o --context-window 1000000")
                initial_megabytes = benchmark.megabytes
                measurement = benchmark.run_cells(_JOB_CELL)
                added_megabytes = benchmark.peak_megabytes - initial_megabytes
                assert benchmark.kernel.evaluate("int(summaries.answer.count())") == file_count
            yield (
                f"{file_count:,} {suffix} files of 1 MB, {run_name}",
                f"{measurement.cpu_seconds:.1f} s of CPU time, {added_megabytes:.0f} MB of extra memory at the peak",
            )


def generate_tables():
    yield "Documents as rows", RESULT_HEADER, [*measure_documents(".pdf"), *measure_documents(".md", 500)]
