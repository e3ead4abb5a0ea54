"""The label file of `%agent label`: JSON Lines that are only appended to. docs/evaluation.md documents the format."""

import json
import os
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import pydantic

from agsdk_notebook.errors import InputError
from agsdk_notebook.filesystem import lock_for_writing, replace_contents
from agsdk_notebook.messages import Json
from agsdk_notebook.text import UTF_8, decode_bytes, to_single_line

FORMAT_VERSION = 1
_VERSION_KEY = "agsdk_labels"
_LINE_PREFIX = f'{{"{_VERSION_KEY}"'
#: A blank line or one of git's conflict markers. The lines on both sides of a conflict are read.
_IGNORED_LINE = re.compile(r"$|([<=>|])\1{6}")
_INVALID_RECORD_MESSAGE = "it is not a label record. Correct the line, or choose another file with --file (file=)"
_TIME_ADAPTER = pydantic.TypeAdapter(pydantic.AwareDatetime)


class LabelKey(NamedTuple):
    schema_hash: str
    row_hash: str
    #: The number of identical rows that were drawn before this one.
    occurrence: int


@dataclass(frozen=True)
class LabelRecord:
    key: LabelKey
    #: The row's position in the table when it was labelled. It is used only to report a changed row.
    position: int
    time: datetime
    #: The value of each field, or None for a skipped row.
    labels: Json | None

    def to_json(self) -> Json:
        return {
            _VERSION_KEY: FORMAT_VERSION,
            "schema": self.key.schema_hash,
            "row": self.key.row_hash,
            "occurrence": self.key.occurrence,
            "position": self.position,
            "time": self.time.isoformat(timespec="microseconds"),
            "labels": self.labels,
        }

    @classmethod
    def from_json(cls, data: object) -> "LabelRecord":
        """Return the record in `data`. Raise `ValueError` if it is invalid or has a newer format."""
        match data:
            case {"agsdk_labels": int(version)} if version > FORMAT_VERSION:
                raise ValueError(
                    f"it has format {version}, and this release reads format {FORMAT_VERSION}. Upgrade agsdk-notebook"
                )
            case {
                "agsdk_labels": 1,
                "schema": str(schema_hash),
                "row": str(row_hash),
                "occurrence": int(occurrence),
                "position": int(position),
                "time": str(time),
                "labels": dict() | None as labels,
            }:
                key = LabelKey(schema_hash, row_hash, occurrence)
                return cls(key, position, _TIME_ADAPTER.validate_python(time), labels)
        raise ValueError(_INVALID_RECORD_MESSAGE)


class LabelFile:
    """The newest record of each key in a label file, which other processes may also append to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: dict[LabelKey, LabelRecord] = {}
        #: The numbers of the lines that start as a record but are not JSON, as after an interrupted write.
        self.incomplete_line_numbers: list[int] = []
        self._loaded_data = b""
        self._encoding = UTF_8
        self._reload()

    def append(self, key: LabelKey, position: int, labels: Json | None) -> None:
        """Load other writers' records, then append one. Raise `InputError` if the file is invalid or unwritable."""
        with lock_for_writing(self.path):
            self._reload()
            if self._encoding != UTF_8:
                replace_contents(self.path, decode_bytes(self._loaded_data)[0].encode())
                self._reload()
            time = datetime.now(UTC)
            if previous := self.records.get(key):  # Its writer's clock may be ahead of this one.
                time = max(time, previous.time + timedelta(microseconds=1))
            record = LabelRecord(key, position, time, labels)
            separator = "" if self._loaded_data[-1:] in (b"", b"\n") else "\n"
            line = f"{separator}{json.dumps(record.to_json())}\n".encode()
            with self.path.open("ab") as file:
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
            self._loaded_data += line
            self.records[key] = record

    def _reload(self) -> None:
        """Parse the file if it has changed. Raise `InputError` if it is unreadable or invalid."""
        try:
            data = self.path.read_bytes() if self.path.exists() else b""
            if data == self._loaded_data:
                return
            text, encoding = decode_bytes(data)
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", error)
            raise InputError(f"Cannot read {self.path} ({reason}). Check --file (file=).") from None
        records = []
        incomplete_line_numbers = []
        for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1):
            if _IGNORED_LINE.match(line):
                continue
            try:
                records.append(LabelRecord.from_json(json.loads(line)))
            except ValueError as error:
                is_syntax_error = isinstance(error, json.JSONDecodeError)
                if not (is_syntax_error and _LINE_PREFIX.startswith(line[: len(_LINE_PREFIX)])):
                    reason = error if type(error) is ValueError else _INVALID_RECORD_MESSAGE
                    raise InputError(
                        f"Cannot read line {number} of {self.path} ({to_single_line(line, 40)}): {reason}."
                    ) from None
                incomplete_line_numbers.append(number)
        # A merge can put the lines in any order.
        self.records = {record.key: record for record in sorted(records, key=lambda record: record.time)}
        self.incomplete_line_numbers = incomplete_line_numbers
        self._loaded_data = data
        self._encoding = encoding
