"""The overhead of reading the notebook's cells, from the frontend or from the saved file."""

import base64
import contextlib
import io
import statistics
import time
from pathlib import Path

import nbformat
import numpy as np
from PIL import Image
from playwright.sync_api import expect

from agsdk_notebook.providers import tokens
from benchmarks.measure import RESULT_HEADER, build_environment, create_workspace, start_benchmark
from tests.support.lab import LabDriver
from tests.support.provider import make_tool_call

_TIMED_TURN_CODE = """
import time
from agsdk_notebook import current
start = time.perf_counter()
await current().ask("Again")
print("took", time.perf_counter() - start)
"""


def _create_large_notebook_cells():
    """Return 300 cells, of which 100 have an image output of 0.5 MB."""
    rng = np.random.default_rng(0)
    cells = []
    for index in range(300):
        cell = nbformat.v4.new_code_cell(f"step_{index} = frame.groupby('region').price.sum()\n" * 10)
        if index % 3 == 0:
            buffer = io.BytesIO()
            Image.fromarray(rng.integers(0, 256, (354, 354, 3), "uint8")).save(buffer, "png")
            data = {"image/png": base64.b64encode(buffer.getvalue()).decode()}
            cell.outputs = [nbformat.v4.new_output("display_data", data)]
        cells.append(cell)
    return cells


def _measure_turn_in_lab(lab, cells):
    """Return the median seconds of a turn below `cells` in JupyterLab, after two warm-up turns."""
    lab.create_notebook(*cells, _TIMED_TURN_CODE)
    lab.execute_cell_command(0, "run-cell")
    last_index = len(cells) + 1  # Cell 0 is `%load_ext`.
    durations = []
    for _ in range(12):
        lab.execute_cell_command(last_index, "run-cell")
        expect(lab.get_output_area(last_index)).to_contain_text("took")
        durations.append(float(lab.get_output_area(last_index).inner_text().split()[1]))
        lab.page.wait_for_timeout(300)
    lab.close_notebook()
    return statistics.median(durations[2:])


def _measure_turns_with_saved_file(cells):
    """Return the seconds of the first turn after `cells` are saved, and the median of the next ten turns."""
    with start_benchmark() as benchmark:
        timed_cell = nbformat.v4.new_code_cell(_TIMED_TURN_CODE)
        nbformat.write(nbformat.v4.new_notebook(cells=[*cells, timed_cell]), benchmark.directory / "work.ipynb")
        outputs = [benchmark.kernel.run(_TIMED_TURN_CODE, timed_cell.id).stream_text for _ in range(11)]
    durations = [float(output.split()[1]) for output in outputs]
    return durations[0], statistics.median(durations[1:])


def _measure_restart_and_run_all(lab):
    """Return the median seconds of Run All in a restarted kernel, for 20 turns that a first run has cached."""
    lab.create_notebook(*(f"%%agent\nQuestion {index}" for index in range(20)))
    durations = []
    for _ in range(6):
        lab.restart_kernel()
        lab.page.wait_for_timeout(1000)
        started_at = time.perf_counter()
        lab.run_all(wait=True)
        expect(lab.get_output_area(20)).to_contain_text("tokens")
        durations.append(time.perf_counter() - started_at)
    lab.close_notebook()
    return statistics.median(durations[1:])


def _count_outline_tokens(lab, provider):
    """Return the estimated tokens of the `read_notebook` result for revenue.ipynb."""
    provider.enqueue(make_tool_call("read_notebook"))
    cells = nbformat.read(Path(__file__).with_name("revenue.ipynb"), 4).cells
    lab.create_notebook(*cells, "%agent allow read_notebook", "%%agent\nWhy is the revenue off?")
    lab.run_all(wait=True)
    lab.close_notebook()
    return tokens.estimate_text_tokens(provider.requests[-1].last_text)


@contextlib.contextmanager
def _start_lab(disabled_plugins=()):
    with create_workspace() as (provider, directory):
        lab = LabDriver(directory, build_environment(provider, replay=True), disabled_plugins=disabled_plugins)
        with contextlib.closing(lab):
            yield lab, provider


def generate_tables():
    cells = _create_large_notebook_cells()
    with _start_lab() as (lab, provider):
        frontend_seconds = _measure_turn_in_lab(lab, cells)
        run_all_seconds = _measure_restart_and_run_all(lab)
        outline_tokens = _count_outline_tokens(lab, provider)
    with _start_lab(disabled_plugins=["anywidget"]) as (lab, _):  # The frontend script requires anywidget.
        frontend_baseline = _measure_turn_in_lab(lab, [])
        run_all_baseline = _measure_restart_and_run_all(lab)
    new_file_seconds, file_seconds = _measure_turns_with_saved_file(cells)
    _, file_baseline = _measure_turns_with_saved_file([])
    overhead_by_source = {
        "JupyterLab": frontend_seconds - frontend_baseline,
        "an unchanged file": file_seconds - file_baseline,
        "a newly saved file": new_file_seconds - file_baseline,
    }
    rows = [
        (f"turn overhead with 300 cells and 50 MB of plots, read from {source}", f"{seconds * 1e3:.0f} ms")
        for source, seconds in overhead_by_source.items()
    ]
    rows += [
        ("estimated size of the outline of 30 cells", f"{outline_tokens:,} tokens"),
        (
            "Restart & Run All of 20 cached turns in Chromium",
            f"{run_all_seconds:.2f} s; {run_all_baseline:.2f} s without the frontend script",
        ),
    ]
    yield "Reading the notebook", RESULT_HEADER, rows
