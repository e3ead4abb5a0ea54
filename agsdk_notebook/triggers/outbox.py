"""A trigger's persistent queue of notifications, written in the run's transaction and delivered with retries."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from agsdk_notebook.errors import AgentError, StoreError
from agsdk_notebook.retry import Backoff
from agsdk_notebook.store.database import Store
from agsdk_notebook.text import replace_surrogates
from agsdk_notebook.triggers import retry
from agsdk_notebook.triggers.state import TRIGGER_FILTER_SQL

DELIVERY_TIMEOUT_SECONDS = 7 * 86400
#: A test delivers its notifications directly, so the delivery loop of any process skips them for this long.
_TEST_DELAY_SECONDS = 120
_TRUNCATED_BODY_CHARACTERS = 500
_INSERT_SQL = """INSERT INTO outbox (owner, trigger, run, target, title, body, made, due, signature)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"""
_UNSIGNED_ERROR_MESSAGE = (
    "Not delivered: it was queued by another user, on another machine or by an earlier version, "
    "for a target that is not in this trigger's --notify. `%trigger runs` has the reply."
)


@dataclass(frozen=True)
class Notification:
    target: str
    title: str
    body: str


class Outbox:
    """The notifications of the trigger `key`, which are delivered by calling `send`.

    `targets` are those of `--notify`. An unsigned notification is delivered to no other target.
    """

    def __init__(
        self,
        store: Store,
        key: tuple[str, str],
        send: Callable[[Notification], Awaitable[None]],
        targets: Sequence[str],
        backoff: Backoff,
        on_change: Callable[[], None],
    ) -> None:
        self._store = store
        self._key = key
        self._send = send
        self._targets = targets
        self._backoff = backoff
        #: The last delivery error of each target that has a notification to retry.
        self.errors_by_target: dict[str, str] = {}
        self._on_change = on_change
        self._wake_event = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None

    def enqueue(
        self, notifications: Iterable[Notification], run_id: int | None = None, *, is_test: bool = False
    ) -> None:
        """Redact, sign and store `notifications`, as part of the caller's transaction if one is open."""
        now = time.time()
        due_at = now + _TEST_DELAY_SECONDS if is_test else now
        for notification in notifications:
            title = replace_surrogates(self._store.redact(notification.title))
            body = replace_surrogates(self._store.redact(notification.body))
            signature = self._store.signer.sign("delivery", notification.target, title, body)
            self._store.write(_INSERT_SQL, *self._key, run_id, notification.target, title, body, now, due_at, signature)
            self._wake_delivery_loop()

    def discard_pending(self) -> None:
        """Mark a removed trigger's undelivered notifications as failed."""
        sql = f"UPDATE outbox SET status = 'failed', error = ? WHERE {TRIGGER_FILTER_SQL} AND status = 'waiting'"
        self._store.write(sql, "The trigger was removed.", *self._key)

    async def run_delivery_loop(self) -> None:
        """Deliver notifications until cancelled, in order for each target. A failing target blocks no other."""
        self._loop = asyncio.get_running_loop()
        # Notifications left by an earlier definition are due at once.
        self._store.defer_write(
            object(), f"UPDATE outbox SET due = 1 WHERE {TRIGGER_FILTER_SQL} AND status = 'waiting'", *self._key
        )
        self._store.flush()
        oldest_per_target_sql = f"""SELECT min(id), due FROM outbox WHERE {TRIGGER_FILTER_SQL} AND status = 'waiting'
            GROUP BY target ORDER BY due"""
        max_delay_seconds = self._backoff.delays_seconds[-1]
        while not retry.is_interpreter_exiting():
            self._wake_event.clear()
            try:
                rows = self._store.query(oldest_per_target_sql, *self._key)
                notification_id, due_at = rows[0] if rows else (0, 0)
                if notification_id and due_at <= time.time():
                    await self._deliver_shielded(notification_id)
                    continue
            except StoreError:  # The worker reports store errors.
                due_at = time.time() + max_delay_seconds
            timeout = min(due_at - time.time(), max_delay_seconds) if due_at else None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._wake_event.wait()

    async def deliver_test_notifications(self, run_id: int) -> list[str]:
        """Deliver the notifications of the test run `run_id` without retries, and return the error messages."""
        rows = self._store.query("SELECT id FROM outbox WHERE run = ? ORDER BY id", run_id)
        errors = [await self._deliver_shielded(row["id"], is_test=True) for row in rows]
        self._wake_delivery_loop()  # Other notifications may be queued behind the test's.
        return list(filter(None, errors))

    def _wake_delivery_loop(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._wake_event.set)

    async def _deliver_shielded(self, notification_id: int, *, is_test: bool = False) -> str | None:
        """Call `_deliver_and_record`. If cancelled, wait up to 3 s for it to finish."""
        task = asyncio.ensure_future(self._deliver_and_record(notification_id, is_test))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:  # A delivery that succeeds but is not recorded would be sent twice.
            await asyncio.wait([task], timeout=3)
            raise

    async def _deliver_and_record(self, notification_id: int, is_test: bool) -> str | None:
        """Attempt one delivery, and store its status and next due time. Return the error message, or None."""
        (row,) = self._store.query("SELECT * FROM outbox WHERE id = ?", notification_id)
        notification = Notification(row["target"], row["title"], row["body"])
        is_signed = self._store.signer.verify(
            row["signature"], "delivery", notification.target, notification.title, notification.body
        )
        is_permitted = is_signed or notification.target in self._targets
        error = await self._try_send(notification) if is_permitted else _UNSIGNED_ERROR_MESSAGE
        is_last_attempt = is_test or not is_permitted or time.time() > row["made"] + DELIVERY_TIMEOUT_SECONDS
        if error and not is_last_attempt and row["attempts"] >= 3 and await self._send_fallback(notification):
            # The target works but rejects this notification, which must not block the later ones.
            # Send it once more, since the target may have recovered only after the attempt above.
            error = await self._try_send(notification)
            is_last_attempt = True
        if error is None:
            status = "sent"
        elif is_last_attempt:
            status = "failed"
        else:
            status = "waiting"
        due_at = time.time() + self._backoff.get_delay(row["attempts"] + 1)
        sql = "UPDATE outbox SET status = ?, error = ?, due = ?, attempts = attempts + 1 WHERE id = ?"
        self._store.defer_write(("notification", notification_id), sql, status, error, due_at, notification_id)
        self.errors_by_target.pop(row["target"], None)
        if error and status == "waiting":
            self.errors_by_target[row["target"]] = error
        self._on_change()
        await self._store.wait_until_flushed()
        return error

    async def _try_send(self, notification: Notification) -> str | None:
        """Send `notification`. Return the redacted error message, or None on success."""
        try:
            await self._send(notification)
        except Exception as error:
            return self._store.redact(str(error) if isinstance(error, AgentError) else repr(error))
        return None

    async def _send_fallback(self, rejected: Notification) -> bool:
        """Send a truncated copy of `rejected`, or else a fixed notice. Return True if the target accepts either.

        A service may reject a message for its length or for its content.
        """
        bodies = ["This service rejected a message. `%trigger runs` has the full text."]
        if len(rejected.body) > _TRUNCATED_BODY_CHARACTERS:
            bodies.insert(
                0,
                f"{rejected.body[:_TRUNCATED_BODY_CHARACTERS]}…\n\n"
                "This service rejected the full message. `%trigger runs` has the full text.",
            )
        for body in bodies:
            if await self._try_send(replace(rejected, title=f"{rejected.title} · rejected", body=body)) is None:
                return True
        return False
