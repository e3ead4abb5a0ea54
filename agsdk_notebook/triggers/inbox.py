"""A trigger's persistent event queue and run log, both in the store's `runs` table. Usable from any thread."""

import contextlib
import json
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import pydantic_core

from agsdk_notebook.errors import InboxFullError, InputError, StoreError
from agsdk_notebook.messages import Json
from agsdk_notebook.store.database import Store
from agsdk_notebook.store.history import delete_turn_contents
from agsdk_notebook.text import replace_surrogates
from agsdk_notebook.triggers.alerts import AlertResult
from agsdk_notebook.triggers.state import TRIGGER_FILTER_SQL, TriggerState, acquire_owner_lock, create_owner_lock
from agsdk_notebook.turn import Turn

MAX_PENDING_EVENTS = 10_000
MAX_PENDING_BYTES = 256 * 10**6
MAX_STORED_RUNS = 1000
INTERRUPTED_RUN_MESSAGE = "The run was interrupted after a tool call, so it is not retried automatically."
# A failed run with a non-empty event is never pruned, so that the user can still retry it.
_PRUNE_RUNS_SQL = f"""DELETE FROM runs WHERE id IN (
    SELECT id FROM runs WHERE {TRIGGER_FILTER_SQL} AND status NOT IN ('pending', 'running')
    ORDER BY id DESC LIMIT -1 OFFSET ?
) AND NOT (status = 'failed' AND coalesce(event, '{{}}') != '{{}}') RETURNING turn_ids"""
_PRUNE_NOTIFICATIONS_SQL = f"""DELETE FROM outbox WHERE {TRIGGER_FILTER_SQL} AND status != 'waiting' AND made < ?
    AND NOT EXISTS (SELECT 1 FROM runs WHERE id = outbox.run)"""


@dataclass
class RunAttempt:
    """One attempt to run an event."""

    #: 0 for a test, until `Inbox.record_result` inserts its row.
    run_id: int
    event: Json
    attempt_number: int
    event_bytes: int
    has_run_tool: bool = False
    #: True if the event is requeued after this attempt.
    should_retry: bool = False
    is_test: bool = False
    #: True if a health check has just succeeded, so a provider error in this attempt is specific to the event.
    follows_health_check: bool = False
    #: False if another user, another machine or a release before 0.3.0 queued the event.
    is_signed: bool = True
    #: The Unix time at which the prompt's data was read. Initially the time of the event.
    data_read_at: float = field(default_factory=time.time)


class Inbox:
    """The event queue of the trigger `name` in the notebook or trigger file `owner`."""

    def __init__(self, store: Store, owner: str, name: str) -> None:
        self.store = store
        self.owner = owner
        self.name = name
        self.on_enqueue: Callable[[], None] = lambda: None
        self.key = (owner, name)
        self._owner_lock = create_owner_lock(store, owner, name)
        #: The runs that `requeue_running` marked as failed and that the worker has not reported yet.
        self.interrupted_run_ids: list[int] = []
        self.state = TriggerState(store, self.key)
        # Cached in memory, since counting the rows for each new event would take quadratic time.
        self.pending_count = 0
        self._pending_bytes = 0

    def acquire_ownership(self) -> None:
        """Lock the inbox and recover a killed owner's runs. Raise TriggerError if another process has the lock."""
        if self._owner_lock.is_locked:
            return
        with self.store.translate_errors():
            acquire_owner_lock(self._owner_lock, self.name)
        self.requeue_running()

    def release_ownership(self) -> None:
        self._owner_lock.release(force=True)

    def enqueue(self, event: Json, delivery_id: str | None = None, *, coalesce: bool = False) -> int:
        """Store `event` and return its run id. Raise InboxFullError if the queue is full.

        A repeated `delivery_id` returns the earlier run's id, unless that run failed or stopped before any tool call.
        With `coalesce`, an equal pending event is deleted. The new event goes to the end of the queue, so that the
        last event describes the current state.
        """
        event_json = self.store.dumps(event)
        with self.begin_transaction() as db:
            duplicate_sql = f"SELECT id, status, tool_ran FROM runs WHERE {TRIGGER_FILTER_SQL} AND delivery = ?"
            if delivery_id and (row := db.execute(duplicate_sql, (*self.key, delivery_id)).fetchone()):
                if row["status"] not in ("failed", "stopped") or row["tool_ran"]:
                    return int(row["id"])
                db.execute("UPDATE runs SET delivery = NULL, event = NULL WHERE id = ?", (row["id"],))
            if coalesce and self.pending_count:
                equal_sql = f"SELECT max(id) FROM runs WHERE {TRIGGER_FILTER_SQL} AND status = 'pending' AND event = ?"
                deleted_count = db.execute(
                    f"DELETE FROM runs WHERE id = ({equal_sql})", (*self.key, event_json)
                ).rowcount
                self.pending_count -= deleted_count
                self._pending_bytes -= deleted_count * len(event_json)
            if self.pending_count >= MAX_PENDING_EVENTS or self._pending_bytes + len(event_json) > MAX_PENDING_BYTES:
                raise InboxFullError(f"{MAX_PENDING_EVENTS:,} events or {MAX_PENDING_BYTES // 10**6} MB")
            insert_sql = """INSERT INTO runs (owner, trigger, fired, status, delivery, event, signature)
                VALUES (?, ?, ?, 'pending', ?, ?, ?)"""
            run_id = db.execute(
                insert_sql, (*self.key, time.time(), delivery_id, event_json, self._sign_event(event_json))
            ).lastrowid
            self.pending_count += 1
            self._pending_bytes += len(event_json)
        self.on_enqueue()
        return run_id or 0

    @contextlib.contextmanager
    def begin_transaction(self) -> Iterator[sqlite3.Connection]:
        """Open a transaction for events and related writes. If it raises StoreError, reload the cached counts."""
        try:
            with self.store.transaction() as db:
                yield db
        except StoreError:
            self._reload_counts()
            raise

    def dequeue(self) -> RunAttempt | None:
        """Mark the oldest pending event as running and return its attempt, or None if the queue is empty."""
        with self.store.transaction() as db:
            oldest_sql = f"SELECT * FROM runs WHERE {TRIGGER_FILTER_SQL} AND status = 'pending' ORDER BY id LIMIT 1"
            row = db.execute(oldest_sql, self.key).fetchone()
            if row is None:
                self.pending_count = 0
                self._pending_bytes = 0
                return None
            db.execute("UPDATE runs SET status = 'running', attempts = attempts + 1 WHERE id = ?", (row["id"],))
            self.pending_count -= 1
            self._pending_bytes -= len(row["event"])
        is_signed = row["signature"] == self._sign_event(row["event"])
        return RunAttempt(
            row["id"],
            json.loads(row["event"]),
            row["attempts"] + 1,
            len(row["event"]),
            is_signed=is_signed,
            data_read_at=row["fired"],
        )

    def reject_event(self, attempt: RunAttempt, error: str) -> None:
        """Mark an event as failed without running it. `requeue_failed` queues it again."""
        self.store.write("UPDATE runs SET status = 'failed', error = ? WHERE id = ?", error, attempt.run_id)

    async def record_tool_call(self, attempt: RunAttempt) -> None:
        """Record that the run calls a tool, so that it is not retried automatically, even after a crash."""
        if not attempt.has_run_tool:
            await self.store.wait_until_writable()
            self.store.write("UPDATE runs SET tool_ran = 1 WHERE id = ?", attempt.run_id)
            attempt.has_run_tool = True

    async def update_event(self, attempt: RunAttempt) -> None:
        """Store the modified `attempt.event` for retries. Do nothing for a test."""
        if attempt.is_test:
            return
        event_json = self.store.dumps(attempt.event)
        await self.store.wait_until_writable()
        self.store.write(
            "UPDATE runs SET event = ?, signature = ? WHERE id = ?",
            event_json,
            self._sign_event(event_json),
            attempt.run_id,
        )
        attempt.event_bytes = len(event_json)

    def record_result(
        self, attempt: RunAttempt, turn: Turn, status: str, error: str | None, alert_result: AlertResult | None
    ) -> None:
        """Store the result of `attempt`. The status "pending" requeues the event, and only "done" deletes its body."""
        notes = " ".join(turn.notes) or None
        redacted_texts = (
            text and replace_surrogates(self.store.redact(text)) for text in (error, turn.prompt, turn.text, notes)
        )
        value_json = None
        if turn.value is not None and turn.value is not alert_result:
            value = pydantic_core.to_jsonable_python(turn.value, by_alias=True, serialize_unknown=True)
            value_json = self.store.dumps(value)
        with self.store.transaction() as db:
            if not attempt.run_id:  # A test is inserted only now, so that crash recovery cannot requeue it.
                insert_sql = "INSERT INTO runs (owner, trigger, fired, status, attempts) VALUES (?, ?, ?, ?, 1)"
                attempt.run_id = db.execute(insert_sql, (*self.key, turn.started_at, status)).lastrowid or 0
            db.execute(
                """UPDATE runs SET status = ?1, error = ?, prompt = ?, reply = ?, notes = ?, value = ?, alert = ?,
                seconds = ?, event = iif(?1 = 'done', NULL, event),
                total_tokens = coalesce(total_tokens + ?9, total_tokens, ?9), turn_ids = turn_ids || ' ' || ?
                WHERE id = ?""",
                (
                    status,
                    *redacted_texts,
                    value_json,
                    alert_result.alert if alert_result else None,
                    turn.duration_seconds,
                    turn.usage.total_tokens,
                    turn.id,
                    attempt.run_id,
                ),
            )
            if status == "pending":
                self.pending_count += 1
                self._pending_bytes += attempt.event_bytes
                return
            self.state.increment_run_count()
            if self.state.run_count % 50 == 0:
                pruned_runs = db.execute(_PRUNE_RUNS_SQL, (*self.key, MAX_STORED_RUNS)).fetchall()
                delete_turn_contents(db, [turn_id for run in pruned_runs for turn_id in run["turn_ids"].split()])
                db.execute(_PRUNE_NOTIFICATIONS_SQL, (*self.key, time.time() - 86400))

    def record_callback_error(self, run_id: int, error: str) -> None:
        self.store.defer_write(
            object(), "UPDATE runs SET error = ? WHERE id = ?", replace_surrogates(self.store.redact(error)), run_id
        )

    def requeue_failed(self, run_ids: Sequence[int]) -> int:
        """Sign and requeue the events of `run_ids` (if empty, of all failed or stopped runs). Return their count."""
        failed_sql = (
            f"SELECT id FROM runs WHERE {TRIGGER_FILTER_SQL} AND status IN ('failed', 'stopped') AND event IS NOT NULL"
        )
        with self.store.transaction() as db:
            failed_ids = [row["id"] for row in db.execute(failed_sql, self.key)]
            if unknown_ids := set(run_ids) - set(failed_ids):
                raise InputError(
                    f"Run {unknown_ids.pop()} is not a failed event of {self.name}. See `%trigger runs {self.name}`."
                )
            selected_ids = set(map(int, run_ids or failed_ids))  # SQLite binds a NumPy integer as a blob.
            for run_id in selected_ids:
                (event_json,) = db.execute("SELECT event FROM runs WHERE id = ?", (run_id,)).fetchone()
                requeue_sql = "UPDATE runs SET status = 'pending', tool_ran = 0, signature = ? WHERE id = ?"
                db.execute(requeue_sql, (self._sign_event(event_json), run_id))
            self._reload_counts()
        self.on_enqueue()
        return len(selected_ids)

    def requeue_running(self) -> None:
        """Requeue the runs that are still marked as running. Mark those that called a tool as failed instead."""
        rows = self.store.query(
            f"SELECT id, tool_ran FROM runs WHERE {TRIGGER_FILTER_SQL} AND status = 'running'", *self.key
        )
        if rows:
            sql = f"""UPDATE runs SET status = iif(tool_ran, 'failed', 'pending'), error = iif(tool_ran, ?, error)
                WHERE {TRIGGER_FILTER_SQL} AND status = 'running'"""
            self.store.write(sql, INTERRUPTED_RUN_MESSAGE, *self.key)
            self.interrupted_run_ids += [row["id"] for row in rows if row["tool_ran"]]
        self._reload_counts()

    def clear(self) -> None:
        """Mark a removed trigger's pending events as stopped, and reset its watch, alert and failure state."""
        stop_sql = f"UPDATE runs SET status = 'stopped', error = ? WHERE {TRIGGER_FILTER_SQL} AND status = 'pending'"
        with self.store.transaction() as db:
            db.execute(stop_sql, ("The trigger was removed.", *self.key))
            db.execute(f"DELETE FROM watched WHERE {TRIGGER_FILTER_SQL}", self.key)
            self.state.clear_json_columns()
        self._reload_counts()

    def get_run_result(self, run_id: int) -> tuple[str, str | None]:
        """Return the run's status and reply. An unknown `run_id` counts as pending."""
        rows = self.store.query("SELECT status, reply FROM runs WHERE id = ?", run_id)
        return (rows[0]["status"], rows[0]["reply"]) if rows else ("pending", None)

    def _sign_event(self, event_json: str) -> str:
        return self.store.signer.sign("event", self.name, event_json)

    def _reload_counts(self) -> None:
        sql = f"""SELECT count(*), coalesce(sum(length(event)), 0) FROM runs
            WHERE {TRIGGER_FILTER_SQL} AND status = 'pending'"""
        self.pending_count, self._pending_bytes = self.store.query(sql, *self.key)[0]
