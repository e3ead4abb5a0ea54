"""The checks that keep the test suite's markers and patches accurate."""

import subprocess
import sys

import pytest

from agsdk_notebook import Chat, ModelError
from tests.support.kernels import KernelDriver, build_patch_code, run_cli
from tests.support.lab import LabDriver


@pytest.mark.parametrize(
    ("start_process", "expected_marker"),
    [
        (KernelDriver, "kernel"),
        (lambda directory: run_cli("run", directory / "work.ipynb"), "kernel"),
        (lambda directory: LabDriver(directory, {}), "browser"),
    ],
    ids=["kernel", "agsdk run", "jupyterlab"],
)
def test_unmarked_test_cannot_start_slow_process(provider, tmp_path, start_process, expected_marker):
    with pytest.raises(pytest.fail.Exception, match=f"Add @pytest.mark.{expected_marker}"):
        start_process(tmp_path)


async def test_unmarked_test_cannot_load_local_model(provider):
    async with Chat("local") as chat:
        with pytest.raises(ModelError, match=r"add @pytest\.mark\.model"):
            await chat.ask("Hi")


def test_patch_code_raises_for_missing_attribute():
    code = build_patch_code("json.missing_attribute", "1")
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "does not have the attribute 'missing_attribute'" in result.stderr
