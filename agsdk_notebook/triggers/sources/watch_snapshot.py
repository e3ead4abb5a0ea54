"""The file filter of a watch, and its stored snapshot, which detects changes made while no kernel was running."""

import fnmatch
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from agsdk_notebook.errors import InputError
from agsdk_notebook.triggers.inbox import Inbox
from agsdk_notebook.triggers.state import TRIGGER_FILTER_SQL

_IGNORED_GLOBS = (".*", "~*", "*~", "#*#", "__pycache__", "Thumbs.db", "*.part", "*.crdownload", "*.download", "*.tmp")
_match_ignored_name = re.compile("|".join(map(fnmatch.translate, _IGNORED_GLOBS))).match
#: A file's modification time in nanoseconds and its size in bytes. None if the path is not a regular file.
FileStat = tuple[int, int] | None


def parse_globs(globs: str | Sequence[str] | None) -> list[str]:
    """Return a list of single patterns. Accept a bare suffix (`.csv`) and a separated list (`*.csv,*.tsv`)."""
    arguments = [globs] if isinstance(globs, str) else list(globs or ())
    if any("{" in argument for argument in arguments):
        raise InputError(
            f"--glob (glob=) does not support braces, got {globs!r}. List each pattern: --glob *.csv --glob *.tsv."
        )
    patterns = (part.strip() for argument in arguments for part in re.split(r"[,;]\s*(?=[*.])|\s+(?=\*\.)", argument))
    return [f"*{pattern}" if re.fullmatch(r"(\.\w+)+", pattern) else pattern for pattern in patterns if pattern]


def get_file_stat(path: str) -> FileStat:
    try:
        result = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return (result.st_mtime_ns, result.st_size) if stat.S_ISREG(result.st_mode) else None


class WatchedTree:
    """The files under `path` that match `globs`. Paths are strings, since creating 50,000 `Path`s takes seconds."""

    def __init__(self, path: Path, globs: Sequence[str]) -> None:
        self.root = str(path.resolve())
        self._unresolved_root = path.as_posix().lower()
        self._root_prefix = self.root.rstrip(os.sep) + os.sep
        # `**/` matches zero or more directories. fnmatch's `*` also matches a slash.
        patterns = (glob.lower().replace("**/", replacement) for glob in globs for replacement in ("", "*/"))
        self._match_globs = re.compile("|".join(map(fnmatch.translate, patterns))).match if globs else None
        #: The store's directory. The default, an empty tuple, excludes nothing.
        self.excluded_prefix: str | tuple[()] = ()
        #: The files that `--notify` writes.
        self.excluded_paths: set[str] = set()
        #: Returns True for an .ipynb path that may be the current notebook, which is excluded.
        self.is_notebook: Callable[[str], bool] = lambda path: False

    def iter_files(self, start_path: str) -> Iterator[str]:
        """Yield the matching files at or under `start_path`."""
        if os.path.isfile(start_path):
            yield from filter(self.matches_file, [start_path])
        for directory, subdirectories, file_names in os.walk(start_path):
            subdirectories[:] = [name for name in subdirectories if self.is_in_scope(f"{directory}{os.sep}{name}")]
            yield from filter(self.matches_file, (f"{directory}{os.sep}{name}" for name in file_names))

    def is_excluded(self, path: str) -> bool:
        """Return True if `path` is in the store or is a `--notify` file."""
        return f"{path}{os.sep}".startswith(self.excluded_prefix) or path in self.excluded_paths

    def is_in_scope(self, path: str) -> bool:
        """Return True if `path` is `root`, or is under `root` and neither excluded nor ignored."""
        if path == self.root:
            return True
        if not path.startswith(self._root_prefix) or self.is_excluded(path):
            return False
        return not any(map(_match_ignored_name, path.removeprefix(self._root_prefix).split(os.sep)))  # noqa: PTH206

    def matches_file(self, path: str) -> bool:
        """Return True if `path` is in scope and a glob matches its name or its path, ignoring case."""
        if not self.is_in_scope(path) or (path.endswith(".ipynb") and self.is_notebook(path)):
            return False
        relative_path = path.removeprefix(self._root_prefix).replace(os.sep, "/").lower()
        candidates = (relative_path.rpartition("/")[2], relative_path, f"{self._unresolved_root}/{relative_path}")
        return self._match_globs is None or any(map(self._match_globs, candidates))


class WatchSnapshot:
    """The stat of each watched file when it last fired, in the `watched` table.

    Paths are stored relative to `root`, and `root_key` is relative to the project directory, so both can be moved.
    """

    def __init__(self, inbox: Inbox, root: str, root_key: str) -> None:
        self._store = inbox.store
        self._key = inbox.key
        self._state = inbox.state
        self._root = root
        self._root_key = root_key

    def get_globs(self) -> list[str] | None:
        """Return the globs of the stored snapshot, or None if there is no snapshot of this root."""
        root_key, globs = self._state.get_json("watching", (None, None))
        return globs if root_key == self._root_key else None

    def read_file_stats(self) -> dict[str, FileStat]:
        rows = self._store.query(f"SELECT path, changed, size FROM watched WHERE {TRIGGER_FILTER_SQL}", *self._key)
        return {self._root + os.fsdecode(path): (modified_ns, size) for path, modified_ns, size in rows}

    def replace(self, globs: list[str], file_stats: Mapping[str, FileStat]) -> None:
        with self._store.transaction() as db:
            db.execute(f"DELETE FROM watched WHERE {TRIGGER_FILTER_SQL}", self._key)
            self._state.set_json("watching", [self._root_key, globs])
            self.update(file_stats)

    def update(self, file_stats: Mapping[str, FileStat]) -> None:
        """Store `file_stats`, deleting the row of each path whose stat is None."""
        rows = [
            ((*self._key, os.fsencode(path.removeprefix(self._root))), file_stat)
            for path, file_stat in file_stats.items()
        ]
        with self._store.transaction() as db:
            db.executemany(
                "REPLACE INTO watched VALUES (?, ?, ?, ?, ?)",
                (row_key + file_stat for row_key, file_stat in rows if file_stat),
            )
            db.executemany(
                f"DELETE FROM watched WHERE {TRIGGER_FILTER_SQL} AND path = ?",
                (row_key for row_key, file_stat in rows if not file_stat),
            )
