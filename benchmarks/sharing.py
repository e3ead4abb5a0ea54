"""Writing a large record file, and replaying it through the magics, the Python API and `agsdk run`."""

import os
import shutil
import statistics
import time

import nbformat

from benchmarks.measure import RESULT_HEADER, build_environment, create_workspace, start_benchmark
from tests.support.kernels import run_cli

_RECORD_CODE = "%agent record answers.jsonl"
_TABLE_JOB_CODE = "%%agent --each rows --max-cost $500 -o labels\n{{row}}"
_REPLAY_CELLS_BY_STEP = {
    "replay_magics": (_RECORD_CODE, _TABLE_JOB_CODE),
    "replay_python": ("session.record('answers.jsonl')", "_ = await agsdk_notebook.current().each(rows, '{{row}}')"),
}
_LABELS_BY_STEP = {
    "record": "running and recording a table job",
    "append": "one more turn, which writes the file",
    "prune": "`--prune`",
    "replay_magics": "replay from the file alone, with the magics",
    "replay_python": "replay from the file alone, with the Python API",
    "replay_command": "replay from the file alone, with `agsdk run`, including kernel startup",
}


def _measure_first_turn(workspace, setup_code):
    """Return the seconds of `setup_code` and the first turn in a new kernel."""
    with start_benchmark(warm_up=False, replay=True, workspace=workspace) as benchmark:
        benchmark.run_cells("%load_ext agsdk_notebook")
        benchmark.wait_until_idle()
        return benchmark.run_cells(setup_code, "%%agent\nWrite.").seconds


def _measure_record_file(row_count):
    """Return the seconds of each step with a record file of `row_count` answers, and the file's size in bytes."""
    rows_code = f"rows = [f'Review {{index}}: it arrived on time.' for index in range({row_count})]"
    timings = {}
    with create_workspace() as workspace:
        provider, directory = workspace

        def make_reply(request):
            provider.requests.clear()  # Recorded requests would accumulate in memory.
            return "Yes, it did."

        provider.default_reply = make_reply
        with start_benchmark(replay=True, workspace=workspace) as benchmark:
            timings["record"] = benchmark.run_cells(_RECORD_CODE, rows_code, _TABLE_JOB_CODE).seconds
            timings["append"] = statistics.median(
                benchmark.run_cells(f"%%agent\nQuestion {index}").seconds for index in range(3)
            )
            timings["prune"] = benchmark.run_cells("%agent record --prune").seconds
        timings["open"] = statistics.median(
            _measure_first_turn(workspace, _RECORD_CODE) - _measure_first_turn(workspace, "pass") for _ in range(3)
        )

        # Without the store and the provider's reply, answers can come only from the record file.
        shutil.rmtree(directory / ".agsdk")
        provider.default_reply = None
        for step, cells in _REPLAY_CELLS_BY_STEP.items():
            with start_benchmark(warm_up=False, replay=True, workspace=workspace) as benchmark:
                benchmark.run_cells(
                    "%load_ext agsdk_notebook", "import agsdk_notebook, pandas\nsession = agsdk_notebook.session()"
                )
                timings[step] = benchmark.run_cells(rows_code, *cells).seconds

        sources = ("%load_ext agsdk_notebook", _RECORD_CODE, rows_code, _TABLE_JOB_CODE)
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
        nbformat.write(notebook, directory / "work.ipynb")
        environment = os.environ | build_environment(provider, replay=True)
        started_at = time.perf_counter()
        result = run_cli("run", directory / "work.ipynb", "--replay-only", env=environment)
        assert result.returncode == 0, result.stderr
        timings["replay_command"] = time.perf_counter() - started_at
        return timings, (directory / "answers.jsonl").stat().st_size


def generate_tables():
    small_timings, _ = _measure_record_file(100)
    large_timings, file_bytes = _measure_record_file(100_000)
    rows = [
        (
            "first-turn overhead of a file of 100,000 answers",
            f"{large_timings['open']:.2f} s, for {file_bytes / 1e6:.0f} MB",
        )
    ]
    for step, label in _LABELS_BY_STEP.items():
        rows.append(
            (f"100 and 100,000 answers: {label}", f"{small_timings[step]:.2f} s and {large_timings[step]:.2f} s")
        )
    yield "Record files", RESULT_HEADER, rows
