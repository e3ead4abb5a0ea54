"""The decision of when a changed file fires. All times are from `time.monotonic()`."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from agsdk_notebook.triggers.sources.watch_snapshot import FileStat
from agsdk_notebook.triggers.timing import TriggerTiming

_TAIL_BYTES = 256


@dataclass(frozen=True)
class _Growth:
    """An event for which the file had grown."""

    fired_at: float
    size: int
    #: The last bytes of the file, which an append leaves at their offset.
    tail: bytes
    #: True if the file was only appended to since a previous such event, within `incomplete_interval_seconds`.
    is_repeated_append: bool


@dataclass
class PendingChange:
    """A file change that has not fired as complete yet."""

    file_stat: FileStat
    last_changed_at: float
    #: The time of the first change, or of the last incomplete event.
    interval_started_at: float
    previous_growth: _Growth | None
    #: True if the file was still changing at the last `ChangeDebouncer.update`.
    is_incomplete: bool = True

    @property
    def size(self) -> int:
        return self.file_stat[1] if self.file_stat else 0


class ChangeDebouncer:
    """Fires a file when it stops changing, and at each `incomplete_interval_seconds` while it keeps changing."""

    def __init__(self, timing: TriggerTiming) -> None:
        self._timing = timing
        self.pending_changes: dict[str, PendingChange] = {}
        self._growths_by_path: dict[str, _Growth] = {}

    def update(self, path: str, file_stat: FileStat, now: float) -> bool:
        """Record `file_stat`, which differs from the snapshot. Return True if the change of `path` is due to fire."""
        interval_seconds = self._timing.incomplete_interval_seconds
        if path not in self.pending_changes:
            growth = self._growths_by_path.pop(path, None)
            recent_growth = growth if growth and now - growth.fired_at < interval_seconds else None
            self.pending_changes[path] = PendingChange(file_stat, now, now, recent_growth)
        change = self.pending_changes[path]
        if file_stat != change.file_stat:
            change.file_stat = file_stat
            change.last_changed_at = now
        change.is_incomplete = now - change.last_changed_at < self._get_debounce_seconds(change)
        return not change.is_incomplete or change.last_changed_at - change.interval_started_at >= interval_seconds

    def record_event(self, path: str, previous_stat: FileStat, now: float) -> None:
        """Record that the change of `path` was queued. `previous_stat` is the stat in the snapshot before that."""
        change = self.pending_changes[path]
        if change.is_incomplete:
            change.interval_started_at = now
            return
        del self.pending_changes[path]
        if previous_stat and change.size > previous_stat[1]:
            growth = change.previous_growth
            is_repeated_append = bool(
                growth
                and now - growth.fired_at < self._timing.incomplete_interval_seconds
                and _read_tail(path, growth.size) == growth.tail
            )
            self._growths_by_path[path] = _Growth(now, change.size, _read_tail(path, change.size), is_repeated_append)

    def _get_debounce_seconds(self, change: PendingChange) -> float:
        growth = change.previous_growth
        if growth and growth.is_repeated_append and change.size > growth.size:
            # Otherwise a log that pauses between its lines would be complete, and be sent whole, after each line.
            return self._timing.incomplete_interval_seconds
        if change.size and (change.size % 2**20 == 0 or change.size % 10**6 == 0):
            return self._timing.upload_debounce_seconds
        return self._timing.debounce_seconds


def _read_tail(path: str, end_offset: int) -> bytes:
    """Return up to _TAIL_BYTES of `path` before `end_offset`, or no bytes if it is unreadable."""
    with contextlib.suppress(OSError), Path(path).open("rb") as file:
        return file.read(end_offset - file.seek(max(end_offset - _TAIL_BYTES, 0)))
    return b""
