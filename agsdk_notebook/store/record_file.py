"""The record file of `%agent record`: cached replies in JSON Lines, to be committed with a notebook."""

import codecs
import json
import os
import re
import string
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pydantic

from agsdk_notebook.errors import InputError
from agsdk_notebook.filesystem import lock_for_writing, replace_contents
from agsdk_notebook.messages import Reply
from agsdk_notebook.store.database import Store
from agsdk_notebook.store.record_schema import RECORD_FORMAT_VERSION, RecordHeader, RecordLine, has_same_content
from agsdk_notebook.text import to_single_line

MAX_RECORD_FILE_BYTES = 500 * 10**6
_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MERGE_MARKERS = (b"<<<<<<<", b"|||||||", b"=======", b">>>>>>>")
#: (notebook name, replay key)
_EntryKey = tuple[str, str]
#: (cell id, created_at, text, line number when read). A plain tuple, so that the garbage collector does not track it.
_Entry = tuple[str, int, bytes, int]
_RecordT = TypeVar("_RecordT", bound=RecordHeader)


@dataclass
class _ModelCoverage:
    """The cells of one notebook that have replies from one model with the same settings."""

    oldest_header: RecordHeader
    cell_ids: set[str]


class RecordFile:
    """An in-memory index of a record file. Only a line's header is validated until the line is used."""

    def __init__(self, path: Path, store: Store, get_notebook_path: Callable[[], Path | None]) -> None:
        if path.suffix.lower() not in _SUFFIXES:
            raise InputError(f"The record file's name must end in .jsonl, got {to_single_line(path.name, 60)}.")
        self.path = path
        self._store = store
        self._get_notebook_path = get_notebook_path
        #: The notebook's path, relative to the record file's directory.
        self.notebook_name = ""
        self._entries: dict[_EntryKey, _Entry] = {}
        #: The text of each line that is not on disk yet, and whether it may overwrite a recorded answer.
        self._queued_lines: dict[_EntryKey, tuple[bytes, bool]] = {}
        self._conflict_count = 0
        self._coverage_by_model: dict[tuple[object, ...], _ModelCoverage] = {}
        self._notebook_names: list[str] = []
        self._used_keys: set[_EntryKey] = set()
        #: The result of `_stat_file` for the loaded contents. None until the whole file has been parsed.
        self._loaded_stat: tuple[int, ...] | None = None
        self.refresh()

    @property
    def line_count(self) -> int:
        return len(self._entries)

    def refresh(self) -> None:
        """Update `notebook_name`, and reload the file if it has changed, as git or another kernel may do.

        Raises `InputError` if the file is unreadable, too large or invalid.
        """
        if notebook_path := self._get_notebook_path():
            self.notebook_name = Path(os.path.relpath(notebook_path.resolve(), self.path.resolve().parent)).as_posix()
        try:
            if (file_stat := self._stat_file()) != self._loaded_stat:
                self._loaded_stat = None
                self._load_entries(self.path.read_bytes() if file_stat else b"")
                self._loaded_stat = file_stat
        except OSError as error:
            raise InputError(f"Cannot read {self.path} ({error.strerror}). Check its name and permissions.") from None

    def create(self) -> bool:
        """Create the file unless it exists. Return whether a `merge=union` rule was added to .gitattributes."""
        resolved_path = self.path.resolve()
        pattern = "/" + re.sub(r"[*?\[\\]", r"\\\g<0>", resolved_path.name)
        quoted_pattern = pattern if re.fullmatch(r"[\w/.-]+", pattern) else json.dumps(pattern, ensure_ascii=False)
        rule = os.fsencode(f"{quoted_pattern} merge=union")
        attributes_path = resolved_path.with_name(".gitattributes")
        with lock_for_writing(self.path):
            if not resolved_path.exists():
                resolved_path.touch()
        if not any((directory / ".git").exists() for directory in resolved_path.parents):
            return False
        with lock_for_writing(attributes_path):
            rules = attributes_path.read_bytes().splitlines() if attributes_path.is_file() else []
            if rule in rules:
                return False
            replace_contents(attributes_path, b"\n".join([*rules, rule, b""]))
        return True

    def use_line(self, key: str) -> RecordLine | None:
        """Return the line for `key`, preferring this notebook's, and mark it as used so that `prune` keeps it."""
        for notebook_name in (self.notebook_name, *self._notebook_names):
            if entry := self._entries.get((notebook_name, key)):
                self._used_keys.add((notebook_name, key))
                return self._parse_entry(entry)
        return None

    def is_current_notebook(self, notebook_name: str) -> bool:
        """Return True if `notebook_name` may be this notebook. A missing file may be its name before a rename."""
        if notebook_name == self.notebook_name or not self.notebook_name:
            return True
        return not os.path.isfile(self.path.resolve().parent / notebook_name)

    def find_lines_containing(self, words: list[str]) -> Iterator[RecordLine]:
        """Return the lines that have any of `words` as a complete JSON string."""
        pattern = re.compile(b"|".join(re.escape(f'"{word}"'.encode()) for word in words if word))
        return (
            self._parse_line(RecordLine, text, line_number)
            for _, _, text, line_number in self._entries.values()
            if pattern.search(text)
        )

    def find_predominant_model(self, cell_id: str) -> RecordHeader | None:
        """Return the oldest header of the model that has answered most of this notebook's cells, or None.

        The earlier model wins a tie, so that one user's run with another model does not change what others replay.
        """

        def get_rank(coverage: _ModelCoverage) -> tuple[object, ...]:
            header = coverage.oldest_header
            return (
                header.notebook == self.notebook_name,
                not header.chosen_by,
                len(coverage.cell_ids),
                -header.created_at,
                header.key,
            )

        candidates = (
            coverage
            for coverage in self._coverage_by_model.values()
            if coverage.oldest_header.chosen_by != "-m"
            and (
                self.is_current_notebook(coverage.oldest_header.notebook) or (cell_id and cell_id in coverage.cell_ids)
            )
        )
        best = max(candidates, key=get_rank, default=None)
        return best.oldest_header if best else None

    def put_line(self, line: RecordLine, *, overwrite: bool) -> None:
        """Queue `line` for `save`. Without `overwrite`, it is dropped if its key has a different answer by then."""
        entry_key = (line.notebook, line.key)
        self._used_keys.add(entry_key)
        text = self._store.redact_json(line.to_json_line()).encode(errors="replace")
        if queued_line := self._queued_lines.get(entry_key):
            self._entries.pop(entry_key, None)
            overwrite = overwrite or queued_line[1]
        self._queue_line(line, text, overwrite=overwrite)

    def save(self) -> int:
        """Write the queued lines, which stay queued if that fails. Return how many were dropped as conflicts."""
        if self._queued_lines:
            with lock_for_writing(self.path):
                self.refresh()
                self._write_entries(self._entries)
        conflict_count = self._conflict_count
        self._conflict_count = 0
        return conflict_count

    def prune(self, protected_cell_ids: Container[str]) -> tuple[int, int]:
        """Delete this notebook's unused lines, except those of `protected_cell_ids`.

        Returns the number of lines deleted and the number of unused lines that were protected.
        """
        if not self._used_keys:
            raise InputError(
                f"This kernel has not used any answer in {self.path.name}, so --prune (prune=True) would delete "
                "them all. Run the notebook first."
            )
        notebook_names = {self.notebook_name}
        if self.notebook_name:  # Include the names that the notebook had before a rename.
            notebook_names.update(filter(self.is_current_notebook, {name for name, _ in self._used_keys}))
        with lock_for_writing(self.path):
            self.refresh()
            unused_keys = {key for key in self._entries if key[0] in notebook_names and key not in self._used_keys}
            deleted_keys = {key for key in unused_keys if self._entries[key][0] not in protected_cell_ids}
            if deleted_keys:
                self._write_entries({key: entry for key, entry in self._entries.items() if key not in deleted_keys})
                self._loaded_stat = None
                self.refresh()
        return len(deleted_keys), len(unused_keys - deleted_keys)

    def _queue_line(self, header: RecordHeader, text: bytes, *, overwrite: bool) -> None:
        """Add an unwritten line to the entries, unless it conflicts with a recorded answer and may not `overwrite`."""
        entry_key = (header.notebook, header.key)
        if not overwrite and (entry := self._entries.get(entry_key)):
            recorded_reply = self._parse_entry(entry).to_reply()
            new_reply = self._parse_line(RecordLine, text, 0).to_reply()
            if is_usable(recorded_reply, header.key) and not has_same_content(recorded_reply, new_reply):
                self._conflict_count += 1
                self._queued_lines.pop(entry_key, None)
                return
        self._queued_lines[entry_key] = (text, overwrite)
        self._entries.pop(entry_key, None)
        self._index_line(header, text, 0)

    def _write_entries(self, entries: dict[_EntryKey, _Entry]) -> None:
        """Rewrite the file, sorted by notebook and cell so that changes to different cells do not overlap in a diff."""
        sorted_entries = sorted(
            (notebook_name, cell_id, key, text) for (notebook_name, key), (cell_id, _, text, _) in entries.items()
        )
        data = b"\n".join([*(text for *_, text in sorted_entries), b""])
        self._check_size(len(data))
        replace_contents(self.path, data)
        self._loaded_stat = self._stat_file()
        self._queued_lines = {}

    def _stat_file(self) -> tuple[int, ...]:
        """Return the file's inode, modification time and size, or () if it does not exist."""
        if not self.path.exists():
            return ()
        file_stat = self.path.stat()
        self._check_size(file_stat.st_size)
        return file_stat.st_ino, file_stat.st_mtime_ns, file_stat.st_size

    def _check_size(self, byte_count: int) -> None:
        if byte_count > MAX_RECORD_FILE_BYTES:
            raise InputError(
                f"A record file holds up to {MAX_RECORD_FILE_BYTES // 10**6} MB, and {self.path} needs "
                f"{byte_count:,} bytes. Use another file."
            )

    def _load_entries(self, data: bytes) -> None:
        """Rebuild the index from the file's `data`, then apply the queued lines again."""
        self._entries = {}
        self._coverage_by_model = {}
        self._notebook_names = []
        for line_number, line in enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
            if text := line.strip():
                self._index_line(self._parse_line(RecordHeader, text, line_number), text, line_number)
        for text, overwrite in list(self._queued_lines.values()):
            self._queue_line(self._parse_line(RecordHeader, text, 0), text, overwrite=overwrite)

    def _index_line(self, header: RecordHeader, text: bytes, line_number: int) -> None:
        entry_key = (header.notebook, header.key)
        entry = (header.cell, header.created_at, text, line_number)
        # A git merge can leave two lines for one key. The greater (created_at, text) wins, whatever their order.
        if self._entries.setdefault(entry_key, entry)[1:3] < entry[1:3]:
            self._entries[entry_key] = entry
        model_key = (
            header.notebook,
            header.chosen_by,
            header.model,
            header.thinking,
            header.temperature,
            header.max_tokens,
            json.dumps(header.params, sort_keys=True) if header.params else "",
        )
        if (coverage := self._coverage_by_model.get(model_key)) is None:
            coverage = self._coverage_by_model[model_key] = _ModelCoverage(header, set())
            self._notebook_names = sorted({*self._notebook_names, header.notebook})
        coverage.cell_ids.add(header.cell)
        if header.created_at < coverage.oldest_header.created_at:
            coverage.oldest_header = header

    def _parse_entry(self, entry: _Entry) -> RecordLine:
        _, _, text, line_number = entry
        return self._parse_line(RecordLine, text, line_number)

    def _parse_line(self, record_class: type[_RecordT], text: bytes, line_number: int) -> _RecordT:
        try:
            return record_class.model_validate_json(text)
        except pydantic.ValidationError as error:
            raise InputError(f"{self.path.name}, line {line_number}: {_describe_invalid_line(text, error)}") from None


def is_usable(reply: Reply, key: str) -> bool:
    """Return True if `reply` has the content that the suffix of `key` calls for: a summary, a window or an answer."""
    if extras_key := key.partition("/")[2].rstrip(string.digits):
        return extras_key in reply.provider_data
    return bool(reply.message.text.strip() or reply.message.tool_calls or reply.message.media)


def _describe_invalid_line(text: bytes, error: pydantic.ValidationError) -> str:
    """Return the cause and the remedy for a line that failed validation."""
    if text.startswith(_MERGE_MARKERS):
        return "this is a merge conflict marker. Delete the markers, and keep the lines of both sides."
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "the file is UTF-16. Save it as UTF-8."
    details = error.errors()[0]
    value = details["input"]
    if details["loc"] == ("format",) and isinstance(value, int) and value > RECORD_FORMAT_VERSION:
        return f"it has format {value}, and this agsdk-notebook reads up to {RECORD_FORMAT_VERSION}. Upgrade it."
    # pydantic's "at line 1" is relative to `text`, and would contradict the line number in the file.
    reason = details["msg"].partition(" at line")[0]
    cause = to_single_line(" ".join([*map(str, details["loc"][:1]), reason]), 100)
    return f"this is not a recorded answer ({cause}). Restore the line or delete it, or name another file."
