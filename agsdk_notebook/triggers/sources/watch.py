"""The `watch` event source.

Filesystem notifications only select the paths to check. A change is detected by comparing each file's modification
time and size with a snapshot, so an in-place write and an atomic rename produce the same event.
"""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import watchfiles

from agsdk_notebook.arguments import check_arguments
from agsdk_notebook.errors import InboxFullError, InputError, StoppedError, StoreError
from agsdk_notebook.messages import Json
from agsdk_notebook.redaction import Redactor
from agsdk_notebook.template import Placeholder
from agsdk_notebook.text import expand_user_path
from agsdk_notebook.triggers.sources import watch_attachments
from agsdk_notebook.triggers.sources.base import EventSink, EventSource
from agsdk_notebook.triggers.sources.watch_cursor import FileCursor
from agsdk_notebook.triggers.sources.watch_debounce import ChangeDebouncer
from agsdk_notebook.triggers.sources.watch_snapshot import (
    FileStat,
    WatchedTree,
    WatchSnapshot,
    get_file_stat,
    parse_globs,
)
from agsdk_notebook.values.describe import ValueDescription
from agsdk_notebook.values.files import MAX_EXCERPTED_BYTES

_MAX_CHANGES_PER_EVENT = 500


class WatchSource(EventSource):
    """Fires when files under `path` that match `glob` are added, modified or deleted."""

    kind = "watch"
    has_resource_references = True
    placeholder_names = ("changes", "files")
    attachment_names = ("files",)

    @check_arguments
    def __init__(self, path: str | Path, glob: str | Sequence[str] | None = None) -> None:
        if any(wildcard in str(path) for wildcard in "*?") and not Path(path).exists():
            raise InputError(
                f"The path {str(path)!r} is a pattern. Use the directory as the path, with --glob (glob=)."
            )
        self._path = expand_user_path(path)
        self.globs = parse_globs(glob)
        self.root = self._path.resolve()
        self._tree = WatchedTree(self._path, self.globs)
        #: The in-memory copy of the snapshot.
        self._known_stats: dict[str, FileStat] = {}
        self._link_paths: set[str] = set()
        #: By path, what successful runs have sent as `{{files}}`.
        self._sent_cursors: dict[str, FileCursor] = {}
        #: By path, what the current run sends.
        self._run_cursors: dict[str, FileCursor] = {}

    @property
    def description(self) -> str:
        return " ".join([str(self._path), *self.globs])

    @property
    def warnings(self) -> list[str]:
        return [] if self.root.exists() else [f"{self._path} does not exist yet. The watch waits for it."]

    def create_test_event(self, data: Any) -> Json:
        """Build an event from the paths or changes in `data`. With no `data`, report the newest file as modified."""
        if data:
            changes = data.get("changes", [data]) if isinstance(data, dict) else data
            if not isinstance(changes, list):
                changes = [changes]
            changes = [
                change if isinstance(change, dict) else {"kind": "modified", "path": str(change)} for change in changes
            ]
            if not all(isinstance(change.get("path", ""), str | Path) for change in changes):
                raise InputError(f"--data (data=): the path of each change must be a string, got {data!r:.100}.")
            return {"changes": changes}
        newest_path = max(
            self._tree.iter_files(self._tree.root), key=lambda path: get_file_stat(path) or (0, 0), default=None
        )
        if newest_path is None:
            raise InputError(f"{self._path} has no matching file to test with. Add one, or pass --data (data=).")
        return {"changes": [{"kind": "modified", "path": newest_path}]}

    async def load_attachments(
        self, event: Json, placeholders: Sequence[Placeholder], redactor: Redactor
    ) -> dict[Placeholder, ValueDescription]:
        file_placeholders = [placeholder for placeholder in placeholders if placeholder.name == "files"]
        if not file_placeholders:
            return {}
        description = await asyncio.to_thread(self._describe_files, event["changes"], redactor)
        return dict.fromkeys(file_placeholders, description)

    def _describe_files(self, changes: Sequence[Json], redactor: Redactor) -> ValueDescription:
        """Describe the changed files, and of an incomplete file or a long log only what no successful run has sent.

        Raise StoppedError if all files are incomplete and unreadable, since that is not a failure of the trigger.
        """
        self._run_cursors = {}
        sections = []
        for change in changes:
            path = change.get("path", "")
            section = dict(change)
            is_incomplete = change.get("incomplete", False)
            if is_incomplete:
                section["kind"] = f"{change.get('kind', 'modified')}, incomplete: still being written"
            cursor = self._sent_cursors.get(path)
            if cursor and (is_incomplete or cursor.is_resumed_log(path)):
                section["offset"] = cursor.get_unchanged_length(path)
            sections.append(section)
            # The cursor is taken before the file is read, so that text appended meanwhile is repeated and never lost.
            file_stat = get_file_stat(path)
            if file_stat and file_stat[1] - section.get("offset", 0) <= MAX_EXCERPTED_BYTES:
                self._run_cursors[path] = FileCursor.from_file(path, is_incomplete=is_incomplete)
        try:
            return watch_attachments.describe_files(sections, redactor)
        except InputError as error:
            if all(change.get("incomplete") for change in changes):
                raise StoppedError(f"{error} The watch fires again when the write is complete.") from None
            raise

    def record_success(self) -> None:
        self._sent_cursors |= self._run_cursors

    def summarize_event(self, event: Json) -> str:
        names = [Path(change.get("path", "")).name for change in event.get("changes", ()) if change.get("incomplete")]
        return f"Incomplete, because still being written: {', '.join(names)}." if names else ""

    async def open(self, trigger: EventSink) -> None:
        """Set the exclusions, and scan the tree unless a snapshot with the same globs is stored."""
        workspace = trigger.workspace
        self._poll_milliseconds = round(trigger.timing.file_poll_seconds * 1000)
        self._debouncer = ChangeDebouncer(trigger.timing)

        def is_current_notebook(path: str) -> bool:
            if workspace.notebook_path and workspace.notebook_path.exists():
                return path == str(workspace.notebook_path.resolve())
            # The notebook was renamed, so it may be any .ipynb file that the user did not select explicitly.
            return not self.globs and path != self._tree.root

        self._tree.excluded_prefix = f"{workspace.store.directory.resolve()}{os.sep}"
        self._tree.excluded_paths = trigger.shared_resources.notify_file_paths
        self._tree.is_notebook = is_current_notebook
        self._snapshot = WatchSnapshot(trigger.inbox, self._tree.root, workspace.get_stored_path(self.root))
        if self._snapshot.get_globs() != self.globs:
            self._known_stats = await asyncio.to_thread(
                lambda: {path: get_file_stat(path) for path in self._tree.iter_files(self._tree.root)}
            )

    async def start(self, trigger: EventSink) -> None:
        """Load the stored snapshot, so that changes made while no kernel was running fire."""
        previous_globs = self._snapshot.get_globs()
        if previous_globs is not None:
            # Files that only the new globs match keep their scanned stats, so they are not reported as added.
            was_watched = WatchedTree(self._path, previous_globs).matches_file
            stored_stats = {
                path: file_stat
                for path, file_stat in self._snapshot.read_file_stats().items()
                if self._tree.matches_file(path)
            }
            scanned_stats = {path: file_stat for path, file_stat in self._known_stats.items() if not was_watched(path)}
            self._known_stats = scanned_stats | stored_stats
        if previous_globs != self.globs:
            self._snapshot.replace(self.globs, self._known_stats)

    async def run(self, trigger: EventSink) -> None:
        loop = asyncio.get_running_loop()
        stop_event = threading.Event()
        errors: asyncio.Queue[Exception] = asyncio.Queue()

        def watch_files() -> None:
            try:
                while not stop_event.is_set():
                    for paths in self._iter_candidate_paths(stop_event):
                        self._enqueue_changes(trigger, self._debounce_changes(paths))
            except Exception as error:
                loop.call_soon_threadsafe(errors.put_nowait, error)

        # `watchfiles.awatch` would occupy one of the 40 AnyIO worker threads that the whole kernel shares.
        thread = threading.Thread(target=watch_files, name="agsdk-watch", daemon=True)
        thread.start()
        try:
            raise await errors.get()
        finally:
            stop_event.set()
            while thread.is_alive():
                await asyncio.sleep(0.02)

    def _enqueue_changes(self, trigger: EventSink, file_stats: dict[str, FileStat]) -> None:
        """Queue events for `file_stats`, each in one transaction with its snapshot update.

        If a transaction fails, the remaining changes stay pending and are retried.
        """
        paths = sorted(file_stats)
        attaches_files = any(placeholder.name == "files" for placeholder in trigger.placeholders)
        batch_size = watch_attachments.MAX_ATTACHED_FILES if attaches_files else _MAX_CHANGES_PER_EVENT
        for start in range(0, len(paths), batch_size):
            batch = {path: file_stats[path] for path in paths[start : start + batch_size]}
            changes: list[Json] = []
            snapshot_stats = dict(batch)
            for path, file_stat in batch.items():
                if not file_stat:
                    change_type = "deleted"
                elif self._known_stats.get(path):
                    change_type = "modified"
                else:
                    change_type = "added"
                changes.append({"kind": change_type, "path": path})
                if file_stat and self._debouncer.pending_changes[path].is_incomplete:
                    changes[-1]["incomplete"] = True
                    # No file matches this stat, so a complete event follows, even after a restart.
                    snapshot_stats[path] = (0, -1)
            trigger.loop_detector.record_file_writes([file_stat[0] / 1e9 for file_stat in batch.values() if file_stat])
            try:
                with trigger.inbox.begin_transaction():
                    self._snapshot.update(snapshot_stats)
                    trigger.inbox.enqueue({"changes": changes}, coalesce=True)
            except (StoreError, InboxFullError) as error:
                trigger.report_error(f"{error} The file changes are kept and will be retried.")
                return
            for path, file_stat in snapshot_stats.items():
                self._debouncer.record_event(path, self._known_stats.get(path), time.monotonic())
                if file_stat:
                    self._known_stats[path] = file_stat
                else:
                    self._known_stats.pop(path, None)
                    self._sent_cursors.pop(path, None)

    def _iter_candidate_paths(self, stop_event: threading.Event) -> Iterator[set[str]]:
        """Yield sets of paths that may have changed, until the watched directory is created, deleted or replaced."""
        directory = self._find_watch_directory()
        inode = _get_inode(directory)
        batches = watchfiles.watch(
            directory,
            watch_filter=None,
            recursive=directory == self.root,
            stop_event=stop_event,
            step=self._poll_milliseconds,
            debounce=self._poll_milliseconds,
            rust_timeout=self._poll_milliseconds * 2,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        rescan_paths = {self._tree.root}  # The first set covers changes made before the watcher started.
        with contextlib.closing(batches), contextlib.suppress(FileNotFoundError):
            for index, batch in enumerate(batches):
                is_idle = not (batch or self._debouncer.pending_changes or self._link_paths)
                if is_idle and index % 20:  # While idle, check every 20th timeout.
                    continue
                # A recreated directory may reuse the inode, so the deletion event is checked too.
                was_deleted = (watchfiles.Change.deleted, str(directory)) in batch
                if was_deleted or self._find_watch_directory() != directory or _get_inode(directory) != inode:
                    return
                yield rescan_paths | {path for _, path in batch if self._tree.is_in_scope(path)}
                rescan_paths = set()

    def _find_watch_directory(self) -> Path:
        """Return `root` if it is a directory, or else its nearest existing ancestor.

        A watch on a file itself would end the first time that the file is replaced.
        """
        return next(path for path in (self.root, *self.root.parents) if path.is_dir())

    def _debounce_changes(self, candidate_paths: set[str]) -> dict[str, FileStat]:
        """Update the pending changes from `candidate_paths`, and return the stats of those that are ready to fire."""
        paths = set(self._debouncer.pending_changes)
        for path in candidate_paths:
            if path in self._known_stats or os.path.islink(path):  # noqa: PTH114
                paths.add(path)
            paths.update(self._tree.iter_files(path))
        # When a directory is removed, the operating system may report only the directory and not its files.
        directory_prefixes = tuple(
            f"{path}{os.sep}" for path in candidate_paths if path not in self._known_stats and not get_file_stat(path)
        )
        if directory_prefixes:
            paths.update(path for path in self._known_stats if path.startswith(directory_prefixes))
        # The operating system does not report a change of a link's target, so links are polled.
        self._link_paths = set(filter(os.path.islink, paths | self._link_paths))
        now = time.monotonic()  # After the scan, whose duration must not count as time in which a file was unchanged.
        ready_stats: dict[str, FileStat] = {}
        for path in paths | self._link_paths:
            file_stat = get_file_stat(path)
            is_excluded_target = path in self._link_paths and self._tree.is_excluded(os.path.realpath(path))
            if file_stat == self._known_stats.get(path) or is_excluded_target or not self._tree.matches_file(path):
                self._debouncer.pending_changes.pop(path, None)
            elif self._debouncer.update(path, file_stat, now):
                ready_stats[path] = file_stat
        return ready_stats


def _get_inode(directory: Path) -> int | None:
    try:
        return directory.stat().st_ino
    except OSError:
        return None
