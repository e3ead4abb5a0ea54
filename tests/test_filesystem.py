"""Atomic file writes when a writer is killed or another writer holds the lock."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from agsdk_notebook import InputError, filesystem

#: Sends itself SIGKILL between writing the temporary file and renaming it.
KILLED_WRITER_SCRIPT = """
import os, signal, sys
from pathlib import Path
from agsdk_notebook.filesystem import write_atomically

sys.addaudithook(lambda event, _: event == "os.rename" and os.kill(os.getpid(), signal.SIGKILL))
write_atomically(Path("output/data.txt"), b"new")
"""


def list_file_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def test_killed_writers_leave_one_temporary_file_which_next_write_removes():
    Path("output").mkdir()
    path = Path("output/data.txt")
    path.write_text("old")
    for _ in range(2):
        result = subprocess.run([sys.executable, "-B", "-c", KILLED_WRITER_SCRIPT], check=False)
        assert result.returncode == -signal.SIGKILL
    assert path.read_text() == "old"
    assert list_file_names("output") == [".agsdk-write.tmp", "data.txt"]

    filesystem.write_atomically(path, b"new")
    assert list_file_names("output") == ["data.txt"]


def test_write_times_out_while_another_writer_holds_lock(monkeypatch):
    monkeypatch.setattr(filesystem, "LOCK_TIMEOUT_SECONDS", 0)
    with filesystem.lock_for_writing(Path("data.txt")), pytest.raises(InputError, match="another process has locked"):
        filesystem.write_atomically(Path("data.txt"), b"new")
