"""Atomic writes to a user's files, serialized across processes."""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.widget_state import remove_package_widgets

LOCK_TIMEOUT_SECONDS = 10
_LOCK_POLL_SECONDS = 0.01
#: One name per directory, so the next write removes the file that a killed process left.
_TEMPORARY_NAME = ".agsdk-write.tmp"


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the contents of `path` atomically. Raise `InputError` if it cannot be written."""
    with lock_for_writing(path):
        replace_contents(path, data)


@contextlib.contextmanager
def lock_for_writing(path: Path) -> Iterator[None]:
    """Exclude other writers of `path`, under any symlink to it. Convert an `OSError` to an `InputError`.

    The lock is on the file's directory, because each write replaces the file's inode. It is not reentrant.
    """
    try:
        with _lock_directory(path.resolve().parent):
            yield
    except TimeoutError:
        raise InputError(
            f"Cannot write {path}: another process has locked its directory for {LOCK_TIMEOUT_SECONDS} s. "
            "Let that process finish, or end it."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write {path} ({error.strerror}). Check that its directory exists and is writable."
        ) from None


def replace_contents(path: Path, data: bytes) -> None:
    """Replace the contents of `path`, keeping its mode and any symlink. The caller holds `lock_for_writing`."""
    target = path.resolve()
    temporary_path = target.parent / _TEMPORARY_NAME
    temporary_path.unlink(missing_ok=True)
    try:
        with temporary_path.open("xb") as temporary_file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, temporary_path)
            temporary_file.write(data)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_notebook(path: Path, notebook: Json) -> None:
    """Write `notebook` to `path`, without the saved state of this package's widgets."""
    import nbformat  # Imported lazily, because the import is slow.

    for cell in notebook["cells"]:
        cell.setdefault("metadata", {})
    metadata = remove_package_widgets(notebook.get("metadata", {}))
    text = nbformat.v4.writes(nbformat.v4.to_notebook(notebook | {"metadata": metadata}))
    write_atomically(path, f"{text}\n".encode(errors="replace"))


if sys.platform == "win32":
    import filelock

    def _lock_directory(directory: Path) -> contextlib.AbstractContextManager[object]:
        """Return a lock on a file in `directory`. Windows cannot lock a directory, and deletes this file on release."""
        return filelock.FileLock(directory / ".agsdk-write.lock", timeout=LOCK_TIMEOUT_SECONDS)

else:
    import fcntl

    @contextlib.contextmanager
    def _lock_directory(directory: Path) -> Iterator[None]:
        """Lock `directory` itself, which creates no file. Raise `TimeoutError` after LOCK_TIMEOUT_SECONDS."""
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(_LOCK_POLL_SECONDS)
            yield
        finally:
            os.close(descriptor)
