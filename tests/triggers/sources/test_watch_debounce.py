"""When a changing file fires, with the default timing and a simulated clock."""

import os
from pathlib import Path

import pytest

from agsdk_notebook.triggers.sources.watch_debounce import ChangeDebouncer
from agsdk_notebook.triggers.timing import DEFAULT_TIMING


def simulate_watch(write_times, write):
    """Call `write(path)` at each of `write_times`. Return the time of each event, and whether it is incomplete."""
    debouncer = ChangeDebouncer(DEFAULT_TIMING)
    path = Path("file")
    path.write_text("header\n")
    known_stat = (-1, path.stat().st_size)
    file_stat = known_stat
    events = []
    for now in (index / 2 for index in range(800)):
        if now in write_times:
            write(path)
            file_stat = (now, path.stat().st_size)
        if file_stat != known_stat and debouncer.update("file", file_stat, now):
            is_incomplete = debouncer.pending_changes["file"].is_incomplete
            events.append((now, is_incomplete))
            debouncer.record_event("file", known_stat, now)
            known_stat = (0, -1) if is_incomplete else file_stat
    return events


def append_bytes(byte_count):
    return lambda path: os.truncate(path, path.stat().st_size + byte_count)


def list_half_seconds(duration_seconds):
    return [index / 2 for index in range(duration_seconds * 2 + 1)]


@pytest.mark.parametrize("byte_count", [10, 999_999])
def test_file_that_keeps_changing_fires_each_minute_and_once_when_complete(byte_count):
    events = simulate_watch(list_half_seconds(150), append_bytes(byte_count))
    assert events == [(60, True), (120, True), (151, False)]


def test_write_of_under_one_minute_fires_once():
    assert simulate_watch(list_half_seconds(55), append_bytes(10)) == [(56, False)]


def test_upload_with_pauses_between_chunks_fires_once():
    sizes = iter(range(2**20, 2**30, 2**20))
    assert simulate_watch(range(0, 51, 10), lambda path: os.truncate(path, next(sizes))) == [(80, False)]


def test_log_with_pauses_between_lines_fires_each_minute_after_two_events():
    events = simulate_watch(range(0, 151, 5), append_bytes(10))
    assert events == [(1, False), (6, False), (70, True), (130, True), (210, False)]


def test_file_that_is_edited_repeatedly_fires_after_each_save():
    events = simulate_watch(range(0, 151, 5), lambda path: path.write_text(f"edit {path.read_text()}"))
    assert events == [(time + 1, False) for time in range(0, 151, 5)]


def test_appends_over_one_minute_apart_fire_after_each_write():
    assert simulate_watch(range(0, 300, 70), append_bytes(10)) == [(time + 1, False) for time in range(0, 300, 70)]
