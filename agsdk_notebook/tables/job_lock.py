"""A cross-process lock on a table job, so that a concurrent run replays the answers instead of paying again."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

import filelock

from agsdk_notebook.store import replies
from agsdk_notebook.store.database import Store

_POLL_SECONDS = 0.05


class JobLock:
    """A lock on one job, across the processes that share a store. Correctness does not depend on it."""

    def __init__(self, store: Store, job_key: str, idle_timeout_seconds: float) -> None:
        """If the store gets no reply for `idle_timeout_seconds`, the holder may be blocked, so the wait ends."""
        self._idle_timeout_seconds = idle_timeout_seconds
        self._store = store
        self._name = f"job-{job_key}"

    @contextlib.asynccontextmanager
    async def hold(self, on_wait: Callable[[], None]) -> AsyncIterator[None]:
        """Wait for the lock or the idle timeout. `on_wait` is called at each poll, and raises to cancel the wait."""
        path = self._store.ensure_directory("locks") / self._name
        lock = filelock.FileLock(path, thread_local=False)
        last_row_id = None
        deadline = time.monotonic() + self._idle_timeout_seconds
        while not self._try_acquire(lock) and time.monotonic() < deadline:
            on_wait()
            if (row_id := replies.get_last_row_id(self._store)) != last_row_id:
                last_row_id = row_id
                deadline = time.monotonic() + self._idle_timeout_seconds
            await asyncio.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            if lock.is_locked:
                with contextlib.suppress(OSError):  # Windows cannot delete an open file; filelock deletes it there.
                    path.unlink()
                lock.release()

    def _try_acquire(self, lock: filelock.BaseFileLock) -> bool:
        with self._store.translate_errors(), contextlib.suppress(filelock.Timeout):
            lock.acquire(blocking=False)
        return lock.is_locked
