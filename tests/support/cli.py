"""Running `agsdk run` on a copy of a notebook and its record file."""

import os
import shutil
from pathlib import Path

from tests.support.kernels import UNPRIVILEGED_COMMAND_PREFIX, run_cli


def run_in_clone(*options, source_directory=Path(), notebook="work.ipynb", read_only=False):
    """Run a copy of `notebook` with --replay-only, and with no store, API key, base URL or model."""
    shutil.rmtree("clone", ignore_errors=True)
    Path("clone").mkdir()
    for name in (notebook, "answers.jsonl"):
        shutil.copy(source_directory / name, "clone")
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "IPYTHONDIR")} | {"HOME": str(Path.cwd())}
    if read_only:
        Path("clone").chmod(0o500)
    return run_cli(
        "run",
        f"clone/{notebook}",
        "--replay-only",
        *options,
        env=environment,
        command_prefix=UNPRIVILEGED_COMMAND_PREFIX if read_only else [],
    )
