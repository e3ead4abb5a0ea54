"""The part of a watched file that a run has sent, so that a later event can send only the appended text."""

import contextlib
import hashlib
from dataclasses import dataclass
from pathlib import Path

_BLOCK_BYTES = 2**20
_LOG_SUFFIXES = (".log", ".out", ".err")
_MAX_RESENT_LOG_BYTES = 10_000


@dataclass(frozen=True)
class FileCursor:
    #: The length of the sent part. It ends with a line if the file has one, so that no secret is split in two.
    offset: int
    #: The SHA-256 of the bytes before `offset`. None if the file was unreadable or too short.
    digest: bytes | None
    #: Whether the file was still being written.
    is_incomplete: bool

    @classmethod
    def from_file(cls, path: str, *, is_incomplete: bool) -> "FileCursor":
        """Return a cursor at the last line break of `path`, or at its end if the last block has no line break."""
        offset = 0
        with contextlib.suppress(OSError), Path(path).open("rb") as file:
            offset = file.seek(max(Path(path).stat().st_size - _BLOCK_BYTES, 0))
            block = file.read(_BLOCK_BYTES)
            offset += max(block.rfind(b"\n"), block.rfind(b"\r")) + 1 or len(block)
        return cls(offset, _hash_prefix(path, offset), is_incomplete)

    def is_resumed_log(self, path: str) -> bool:
        """Return whether `path` is a long log whose last sent event was complete, as after each of its pauses."""
        return path.endswith(_LOG_SUFFIXES) and self.offset > _MAX_RESENT_LOG_BYTES and not self.is_incomplete

    def get_unchanged_length(self, path: str) -> int:
        """Return `offset` if the bytes of `path` before it are unchanged, and otherwise 0."""
        return self.offset if self.digest and _hash_prefix(path, self.offset) == self.digest else 0


def _hash_prefix(path: str, length: int) -> bytes | None:
    hasher = hashlib.sha256()
    with contextlib.suppress(OSError), Path(path).open("rb") as file:
        while block := file.read(min(length - file.tell(), _BLOCK_BYTES)):
            hasher.update(block)
        if file.tell() == length:
            return hasher.digest()
    return None
