"""Files as rows of `--each`: the listing of a directory or a glob, and attachments that are read on demand."""

import hashlib
import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import pandas as pd

from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Text
from agsdk_notebook.redaction import Redactor
from agsdk_notebook.text import expand_user_path
from agsdk_notebook.values import media
from agsdk_notebook.values.describe import ValueDescription
from agsdk_notebook.values.files import describe_whole_file


@dataclass(frozen=True, slots=True)
class RowFile:
    """A file that one row attaches. It holds no content, so a job's memory does not grow with its files."""

    name: str
    digest: str
    path: Path = field(compare=False)
    byte_count: int = field(compare=False)

    @classmethod
    def from_path(cls, file: str | Path) -> Self:
        """Hash `file`. Raise `InputError` if it is missing, empty, too large or unreadable."""
        path = expand_user_path(file).absolute()  # A background job outlasts a change of the working directory.
        try:
            if path.is_dir():
                raise InputError(f"{path} is a directory, not a file. Give each of its files a row.")
            if not path.is_file():
                raise InputError(f"There is no file {path}. Check the path in this row.")
            byte_count = path.stat().st_size
            if not byte_count:
                raise InputError(f"{path.name} is empty, so it was not asked.")
            media.check_size(path.name, byte_count)
            with path.open("rb") as stream:
                digest = hashlib.file_digest(stream, "sha256").hexdigest()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check its name and permissions.") from None
        return cls(_escape_name(path.name), digest, path, byte_count)

    @property
    def key_text(self) -> Text:
        """The part that replaces the file in the replay key, so that a lookup neither decodes nor renders it."""
        return Text("", ("row file", self.name, self.digest), value_name="row")

    def describe(self, redactor: Redactor) -> ValueDescription:
        """Read the whole file. Raise `InputError` if it cannot be sent whole, or has changed since it was hashed."""
        description = describe_whole_file(self.path, redactor)
        if self.from_path(self.path) != self:
            raise InputError(f"{self.name} changed while the job was running. Run the job again to send it.")
        return description


def list_files(pattern: Path) -> "pd.Series[Any]":
    """Return the paths in a directory or a glob in sorted order, indexed relative to the pattern's fixed directory.

    Raises:
        InputError: `pattern` is invalid, or matches no file.
    """
    directory, glob = _split_pattern(expand_user_path(pattern))
    root = directory.resolve()
    try:
        paths = sorted(directory.glob(glob)) if glob else [expand_user_path(pattern)]
    except ValueError as error:
        raise InputError(f"--each {pattern} is not a valid glob ({error}). Write one like docs/**/*.pdf.") from None
    paths_by_label = {
        _escape_name(path.relative_to(directory).as_posix()): path
        for path in paths
        if not glob or (path.is_file() and _is_visible(path, directory) and _is_visible(path.resolve(), root))
    }
    if not paths_by_label:
        raise InputError(
            f"--each {pattern} matches no file in {root}. Check the path. Only ** includes subdirectories, "
            "and hidden files and links that lead outside the directory are skipped."
        )
    return pd.Series(paths_by_label).rename_axis("file")


def _split_pattern(pattern: Path) -> tuple[Path, str]:
    """Return the directory before the first `*`, and the glob within it. The glob is "" if `pattern` is a file."""
    if pattern.is_file():
        return pattern.parent, ""
    fixed_parts = list(itertools.takewhile(lambda part: "*" not in part, pattern.parts))
    glob_parts = pattern.parts[len(fixed_parts) :]
    if not glob_parts or glob_parts[-1] == "**":
        glob_parts += ("*",)
    return Path(*fixed_parts), "/".join(glob_parts)


def _escape_name(name: str) -> str:
    """Return a file's name with an escape sequence for each byte that is not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def _is_visible(path: Path, directory: Path) -> bool:
    """Return whether `path` is inside `directory`, with no hidden name below it."""
    if not path.is_relative_to(directory):
        return False
    return not any(part.startswith(".") for part in path.relative_to(directory).parts)
