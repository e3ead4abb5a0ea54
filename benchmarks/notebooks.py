"""The example notebooks under Binder's conditions: in JupyterLab, on one core, with the local model."""

import contextlib
import shutil
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.measure import RESULT_HEADER
from tests.support.lab import LabDriver

_NOTEBOOKS_DIRECTORY = Path(__file__).parents[1] / "notebooks"
_RUN_ALL_SCRIPT = "() => { jupyterapp.commands.execute('notebook:run-all-cells').then(() => window.hasEnded = true) }"


def _measure_notebook(lab, server, path):
    """Return the result row for the run time of `path`, and the peak memory of `server` and its child processes."""
    lab.notebook_path = path
    lab.open_notebook()
    peak_bytes = 0
    started_at = time.perf_counter()
    lab.page.evaluate(_RUN_ALL_SCRIPT)
    while not lab.page.evaluate("window.hasEnded"):
        with contextlib.suppress(psutil.NoSuchProcess):
            processes = [server, *server.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(process.memory_info().rss for process in processes))
        time.sleep(0.2)
    seconds = time.perf_counter() - started_at
    outputs = [output for cell in lab.save().cells for output in cell.get("outputs", [])]
    assert not [output for output in outputs if output.output_type == "error"]
    lab.close_notebook()
    return path.name, f"{seconds:.0f} s, {peak_bytes / 1e9:.2f} GB"


def generate_tables():
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "notebooks")
        shutil.copytree(_NOTEBOOKS_DIRECTORY, directory, ignore=shutil.ignore_patterns(".*"))
        with contextlib.closing(LabDriver(directory, {"AGSDK_MODEL": "local", "AGSDK_REPLAY": "off"})) as lab:
            server = psutil.Process(lab.server.pid)
            # A kernel inherits the CPU affinity of the server thread that starts it, which may be any thread.
            for thread in server.threads():
                psutil.Process(thread.id).cpu_affinity([0])
            rows = [_measure_notebook(lab, server, path) for path in sorted(directory.glob("*.ipynb"))]
    yield "Example notebooks on one core, including JupyterLab", RESULT_HEADER, rows
