"""The example notebooks, executed with `agsdk run` and the local model."""

import os
import shutil
import subprocess
from pathlib import Path

import nbformat
import pytest

from tests.support.kernels import AGSDK_EXECUTABLE

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"
NOTEBOOK_NAMES = sorted(path.stem for path in NOTEBOOK_DIRECTORY.glob("*.ipynb"))
EXPECTED_OUTPUT_BY_NOTEBOOK = {
    "01-quickstart": "Dana",
    "02-your-data": "5076",
    "03-triggers": "Trigger slow is removed",
    "04-webhooks": "'status': 'done'",
    "05-typed-columns": "The estimates and 95% intervals are for all 16 rows",
    "06-the-sdk": "MODEL TEXT_RESPONSE",
    "07-the-notebook": "Sent: cell",
}


@pytest.mark.kernel
@pytest.mark.model
@pytest.mark.parametrize("name", NOTEBOOK_NAMES)
def test_example_notebook_runs_without_api_key(name):
    shutil.copytree(NOTEBOOK_DIRECTORY, "copy", ignore=shutil.ignore_patterns(".*"))
    # CPU_LIMIT restricts the model to one thread, because another pytest worker uses the other core.
    environment = os.environ | {"AGSDK_REPLAY": "off", "CPU_LIMIT": "1"}
    result = subprocess.run(
        [AGSDK_EXECUTABLE, "run", f"copy/{name}.ipynb"],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert EXPECTED_OUTPUT_BY_NOTEBOOK[name] in result.stdout


@pytest.mark.parametrize("name", NOTEBOOK_NAMES)
def test_example_notebook_is_committed_with_all_code_cells_executed(name):
    notebook = nbformat.read(NOTEBOOK_DIRECTORY / f"{name}.ipynb", 4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
