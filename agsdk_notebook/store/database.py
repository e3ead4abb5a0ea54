"""The SQLite connection: opening, migration, transactions and deferred writes.

A file that is corrupt, from a newer release or from another program is never written to.
"""

import asyncio
import contextlib
import contextvars
import hashlib
import json
import os
import sqlite3
import threading
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from agsdk_notebook.errors import StoreError
from agsdk_notebook.redaction import RedactFunction, redact_nested
from agsdk_notebook.store.migrations import MIGRATIONS
from agsdk_notebook.store.signing import Signer
from agsdk_notebook.text import expand_user_path

APPLICATION_ID = int.from_bytes(b"AGSD")
#: How long a single attempt waits for another writer.
_BUSY_TIMEOUT_SECONDS = 0.02
#: How long all attempts together may wait.
_LOCK_TIMEOUT_SECONDS = 30
#: The same for the main thread. It is short because the kernel cannot handle Stop while that thread blocks.
_MAIN_THREAD_TIMEOUT_SECONDS = 1
_FLUSH_RETRY_SECONDS = 2


class _LockedError(StoreError):
    """Another connection holds the write lock. Triggers store this class's name, so do not rename it."""


@dataclass(slots=True)
class DeferredWrite:
    """A statement that is queued for the next commit."""

    sql: str
    parameters: tuple[Any, ...]
    #: Whether the statement is committed, and changed a row.
    has_changed_row: bool = False


class Store:
    """The database `store.db` in `directory`. It is opened on first use, and is safe to share between threads."""

    def __init__(self, directory: Path, redact: RedactFunction) -> None:
        self.directory = directory
        self.redact = redact
        self.path = directory / "store.db"
        self.signer = Signer()
        self._connection: sqlite3.Connection | None = None
        self._json_encoder = json.JSONEncoder(separators=(",", ":"), default=lambda value: self.redact(str(value)))
        self._inode = 0
        self.lock = threading.RLock()  # The thread of the triggers' background loop shares the connection.
        self._deferred_writes: dict[Hashable, DeferredWrite] = {}
        self._flush_postponed_until = 0.0
        self._loops_with_scheduled_flush: set[asyncio.AbstractEventLoop] = set()

    def ensure_directory(self, name: str = "") -> Path:
        """Create and return the store's directory, or its subdirectory `name`. Both are private and ignored by git."""
        with self.translate_errors():
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            gitignore_path = self.directory / ".gitignore"
            if not os.path.lexists(gitignore_path):
                gitignore_path.write_text("*\n")
            if name:
                reject_symlink(self.directory / name).mkdir(mode=0o700, exist_ok=True)
        return self.directory / name

    def create_lock(self, name: str) -> filelock.BaseFileLock:
        """Return the cross-process lock `name`, which is not acquired yet."""
        # The name may come from a copied store, so it is hashed rather than used in a path.
        path = self.ensure_directory("locks") / hashlib.sha256(name.encode()).hexdigest()[:32]
        return filelock.FileLock(path, thread_local=False)

    def query(self, sql: str, *parameters: object) -> list[sqlite3.Row]:
        """Return the rows of `sql`. In WAL mode, a read never waits for a writer."""
        try:
            with self.lock:
                return (self._connection or self.open()).execute(sql, parameters).fetchall()
        except (OSError, sqlite3.Error):
            with self.translate_errors():  # It is entered only on failure, because every row makes queries.
                raise

    @contextlib.contextmanager
    def lock_connection(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection for exclusive use, to iterate over a result that is too large for `query`."""
        with self.lock, self.translate_errors():
            yield self.open()

    def write(self, sql: str, *parameters: object) -> None:
        with self.transaction() as connection:
            connection.execute(sql, parameters)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Run a transaction that is synced to disk on exit. Raise `StoreError` if the write lock times out."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        deadline = time.monotonic() + (_MAIN_THREAD_TIMEOUT_SECONDS if on_main_thread else _LOCK_TIMEOUT_SECONDS)
        with contextlib.ExitStack() as stack:
            while True:
                try:
                    connection = stack.enter_context(self._begin_transaction("FULL"))
                    break
                except _LockedError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(_BUSY_TIMEOUT_SECONDS)
            yield connection

    @contextlib.contextmanager
    def try_transaction(self) -> Iterator[sqlite3.Connection | None]:
        """Commit the deferred writes and run a transaction without an fsync. Yield None if the store is locked."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.lock)
            try:
                self._commit_deferred_writes()
                connection = stack.enter_context(self._begin_transaction("NORMAL"))
            except _LockedError:
                connection = None
            yield connection

    def defer_write(self, key: Hashable, sql: str, *parameters: object) -> DeferredWrite:
        """Queue a write, replacing any queued under `key`. The next event loop iteration commits the whole queue.

        If the store is locked or full, the write stays queued and is retried.
        """
        write = DeferredWrite(sql, parameters)
        with self.lock:
            self._deferred_writes.pop(key, None)  # Move `key` to the end, since writes run in insertion order.
            self._deferred_writes[key] = write
        self._schedule_flush(0)
        return write

    def get_deferred_write(self, key: Hashable) -> DeferredWrite | None:
        """Return the write that is queued under `key`, or None. Hold `lock` to prevent its commit meanwhile."""
        return self._deferred_writes.get(key)

    def postpone_flush(self, seconds: float) -> None:
        """Suspend the scheduled flushes for `seconds`, for a caller that commits the queue itself meanwhile."""
        self._flush_postponed_until = time.monotonic() + seconds

    def flush(self) -> None:
        """Try once to commit the deferred writes. On failure they stay queued, and nothing is raised."""
        with contextlib.suppress(StoreError):
            self._commit_deferred_writes()

    async def wait_until_flushed(self, timeout_seconds: float = _LOCK_TIMEOUT_SECONDS) -> None:
        """Commit the deferred writes, retrying while the store is locked. Raise `StoreError` on failure or timeout."""
        deadline = time.monotonic() + timeout_seconds
        while True:
            try:
                return self._commit_deferred_writes()
            except _LockedError:
                if time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(5 * _BUSY_TIMEOUT_SECONDS)

    async def wait_until_writable(self) -> None:
        """Wait, without blocking the event loop, until no other process holds the write lock."""
        self.defer_write("nothing", "SELECT 1")
        await self.wait_until_flushed()

    def open(self) -> sqlite3.Connection:
        """Return the connection. The first call creates or migrates the database."""
        with self.lock:
            if self._connection is None:
                with (
                    self.translate_errors(),
                    filelock.FileLock(self.ensure_directory("locks") / "store", timeout=_LOCK_TIMEOUT_SECONDS),
                ):
                    self._connection = self._connect()
                    self._inode = self.path.stat().st_ino
            return self._connection

    def check_usable(self) -> None:
        """Raise `StoreError` if the database cannot be opened, or if its file was deleted or replaced since."""
        self.open()
        with contextlib.suppress(OSError):
            if self.path.stat().st_ino == self._inode:
                return
        raise StoreError(f"{self.path} was deleted or replaced while in use. Restart the kernel to use a new store.")

    def close(self) -> None:
        self.flush()
        with self.lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    def dumps(self, data: object) -> str:
        """Serialize `data` as JSON with secrets redacted. A value of a non-JSON type is stored as its `str`."""
        return self.redact_json(self._json_encoder.encode(data))

    def redact_json(self, text: str) -> str:
        # Redacting the serialized text could produce invalid JSON, so it serves only as a fast check for secrets.
        return text if self.redact(text) == text else json.dumps(redact_nested(json.loads(text), self.redact))

    def loads(self, data: str) -> Any:
        """Parse stored JSON. Raise `StoreError` if it is invalid."""
        with self.translate_errors():
            return json.loads(data)

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert filesystem, SQLite and JSON errors to a `StoreError` that names the cause and the remedy."""
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            if _is_busy(error):
                raise _LockedError(f"Another program is writing to {self.path}. Let it finish, or end it.") from None
            raise StoreError(
                f"Cannot use {self.directory}: {error}. Free some space, make the directory writable, "
                "or set AGSDK_HOME to another directory."
            ) from None
        except (sqlite3.DatabaseError, json.JSONDecodeError) as error:
            raise StoreError(
                f"{self.path} is damaged ({error}) and was left as it is. "
                "Restore it from a backup, or move it away to start a new store."
            ) from None

    @contextlib.contextmanager
    def _begin_transaction(self, synchronous: str) -> Iterator[sqlite3.Connection]:
        """Join the open transaction, or else begin one with `synchronous` as the value of that PRAGMA."""
        with self.lock, self.translate_errors():
            connection = self.open()
            if connection.in_transaction:
                yield connection
                return
            self.check_usable()
            connection.execute(f"PRAGMA synchronous = {synchronous}")
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                yield connection

    def _commit_deferred_writes(self) -> None:
        with self.lock:
            if self._deferred_writes:
                # A NORMAL commit survives a killed process, and avoids an fsync after each model call.
                with self._begin_transaction("NORMAL") as connection:
                    changes = [
                        write
                        for write in self._deferred_writes.values()
                        if connection.execute(write.sql, write.parameters).rowcount > 0
                    ]
                for write in changes:
                    write.has_changed_row = True
                self._deferred_writes.clear()

    def _schedule_flush(self, delay_seconds: float) -> None:
        """Flush after `delay_seconds` on the running event loop, or immediately if there is none."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            self.flush()
            return
        if loop not in self._loops_with_scheduled_flush:
            self._loops_with_scheduled_flush.add(loop)
            loop.call_later(delay_seconds, self._run_scheduled_flush, loop, context=contextvars.Context())

    def _run_scheduled_flush(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loops_with_scheduled_flush.discard(loop)
        delay_seconds = self._flush_postponed_until - time.monotonic()
        if delay_seconds <= 0:
            self.flush()
            delay_seconds = _FLUSH_RETRY_SECONDS
        if self._deferred_writes:
            self._schedule_flush(delay_seconds)

    def _connect(self) -> sqlite3.Connection:
        if not self.path.exists():
            self.path.touch(mode=0o600)
        with contextlib.ExitStack() as on_error:
            connection = sqlite3.connect(
                self.path, timeout=_MAIN_THREAD_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
            on_error.callback(connection.close)
            connection.row_factory = sqlite3.Row
            version = read_format_version(connection, self.path)
            connection.execute("PRAGMA journal_mode = WAL")
            _migrate(connection, version)
            connection.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_SECONDS * 1000:.0f}")
            # This no-op write detects a read-only store before any request is paid for.
            with contextlib.suppress(_LockedError), self.translate_errors():
                connection.executescript("BEGIN IMMEDIATE; DELETE FROM marks WHERE 0; COMMIT")
            on_error.pop_all()
        return connection


def get_store_directory(working_directory: Path, override: Path | None = None) -> Path:
    """Return `override`, or else `AGSDK_HOME`, or else `.agsdk`, resolved against `working_directory`."""
    return working_directory / expand_user_path(override or os.environ.get("AGSDK_HOME") or ".agsdk")


def read_format_version(connection: sqlite3.Connection, path: Path) -> int:
    """Return the file's format version. Raise `StoreError` if it is from a newer release or another program."""
    version, application_id, object_count = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version, pragma_application_id"
    ).fetchone()
    if version > len(MIGRATIONS):
        raise StoreError(
            f"{path} has format {version}, from a newer agsdk-notebook; this one reads up to "
            f"{len(MIGRATIONS)}. Upgrade, or set AGSDK_HOME to another directory. The file was not changed."
        )
    if object_count and application_id != APPLICATION_ID:
        raise StoreError(f"{path} belongs to another program. Set AGSDK_HOME to another directory.")
    return int(version)


def reject_symlink(path: Path) -> Path:
    """Return `path`, or raise `StoreError` if it is a symlink, through which a copied store could reach other files."""
    if path.is_symlink():
        raise StoreError(f"{path} is a symbolic link, and a store may not link to files outside it. Delete the link.")
    return path


def _migrate(connection: sqlite3.Connection, version: int) -> None:
    """Apply all migrations after `version` in a single transaction."""
    if version == len(MIGRATIONS):
        return
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for migration in MIGRATIONS[version:]:
            if callable(migration):
                migration(connection)
            else:
                for statement in migration.split(";"):
                    connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")


def _is_busy(error: Exception) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
