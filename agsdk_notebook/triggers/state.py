"""A trigger's persistent state, owner lock and secret file, and their migration after a notebook is renamed."""

import json
import time
from contextlib import AbstractContextManager
from datetime import date
from pathlib import Path
from typing import Any, Literal

import filelock

from agsdk_notebook.errors import TriggerError
from agsdk_notebook.store import key_value
from agsdk_notebook.store.database import Store, reject_symlink
from agsdk_notebook.usage import Usage

#: Selects one trigger's rows in the `runs`, `outbox` and `watched` tables.
TRIGGER_FILTER_SQL = "owner = ? AND trigger = ?"
#: Selects one trigger's row in the `triggers` table.
_STATE_FILTER_SQL = "owner = ? AND name = ?"
_SELECT_PREVIOUS_OWNERS_SQL = """
    SELECT owner, coalesce((SELECT path FROM notebooks WHERE key = owner), owner) AS path FROM triggers
    WHERE name = ?1 AND (cell = ?2 OR prompt = ?3)
    AND NOT EXISTS (SELECT 1 FROM triggers WHERE owner = ?4 AND name = ?1)"""
_UPSERT_IDENTITY_SQL = """INSERT INTO triggers (owner, name, cell, prompt) VALUES (?, ?, ?3, ?4)
    ON CONFLICT (owner, name) DO UPDATE SET cell = ?3, prompt = ?4"""
#: The JSON columns: a watch's root and globs, the alert state by target, and the failure keys sent to each target.
JsonColumn = Literal["watching", "alert", "told"]


class TriggerState:
    """One trigger's row in the `triggers` table. `key` is its owner and name."""

    def __init__(self, store: Store, key: tuple[str, str]) -> None:
        self._store = store
        self._key = key
        store.write("INSERT OR IGNORE INTO triggers (owner, name) VALUES (?, ?)", *key)
        self.run_count: int = self._read_column("runs")

    def increment_run_count(self) -> None:
        self._store.write(f"UPDATE triggers SET runs = runs + 1 WHERE {_STATE_FILTER_SQL}", *self._key)
        self.run_count += 1

    def record_usage(self, usage: Usage) -> None:
        """Add `usage` to the daily totals, which restart at zero on each local date."""
        sql = f"""UPDATE triggers SET tokens = iif(day = ?1, tokens, 0) + ?2, dollars = iif(day = ?1, dollars, 0) + ?3,
        day = ?1 WHERE {_STATE_FILTER_SQL}"""
        self._store.defer_write(
            object(), sql, date.today().isoformat(), usage.spent_tokens, usage.spent_usd, *self._key
        )

    def get_usage_today(self) -> Usage:
        self._store.flush()
        if self._read_column("day") != date.today().isoformat():
            return Usage()
        return Usage(total_tokens=self._read_column("tokens"), cost_usd=self._read_column("dollars"))

    def get_last_tick(self) -> float | None:
        """Return the Unix time of the last `record_tick` call, or None."""
        self._store.flush()
        timestamp: float | None = self._read_column("last_tick")
        return timestamp

    def record_tick(self) -> None:
        sql = f"UPDATE triggers SET last_tick = ? WHERE {_STATE_FILTER_SQL}"
        self._store.defer_write(("tick", *self._key), sql, time.time(), *self._key)

    def get_json(self, column: JsonColumn, default: Any) -> Any:
        text = self._read_column(column)
        return json.loads(text) if text else default

    def set_json(self, column: JsonColumn, value: object) -> None:
        self._store.write(f"UPDATE triggers SET {column} = ? WHERE {_STATE_FILTER_SQL}", json.dumps(value), *self._key)

    def clear_json_columns(self) -> None:
        self._store.write(
            f"UPDATE triggers SET watching = NULL, alert = NULL, told = NULL WHERE {_STATE_FILTER_SQL}", *self._key
        )

    def _read_column(self, column: str) -> Any:
        return self._store.query(f"SELECT {column} FROM triggers WHERE {_STATE_FILTER_SQL}", *self._key)[0][0]


def create_owner_lock(store: Store, owner: str, name: str) -> filelock.BaseFileLock:
    """Create the file lock that lets only one process run the trigger. The lock is not acquired."""
    return filelock.FileLock(store.ensure_directory("locks") / key_value.make_key(owner, name)[:32], thread_local=False)


def acquire_owner_lock(lock: filelock.BaseFileLock, name: str) -> AbstractContextManager[object]:
    """Acquire `lock` without blocking. Raise TriggerError if it is taken."""
    try:
        return lock.acquire(blocking=False)
    except filelock.Timeout:
        raise TriggerError(
            f"Trigger {name!r} is already running in another kernel or `agsdk serve`. "
            "Stop it there, or use another name."
        ) from None


def get_secret_path(store: Store, owner: str, name: str) -> Path:
    """Return the path of the file that holds a webhook's generated secret."""
    return reject_symlink(store.ensure_directory("secrets") / f"{name}-{key_value.make_key(owner)[:8]}")


def migrate_orphaned_trigger(store: Store, owner: str, name: str, cell_id: str | None, prompt: str) -> None:
    """Move a trigger's rows and secret to `owner` after its notebook was renamed while JupyterLab was not connected.

    The previous owner is a notebook whose file no longer exists, with a trigger of this `name` and the same
    `cell_id` or `prompt`. Nothing moves unless exactly one notebook matches. In every case, store `cell_id` and
    the hash of `prompt` for the next rename.
    """
    identity = (cell_id, key_value.make_key(prompt))
    rows = store.query(_SELECT_PREVIOUS_OWNERS_SQL, name, *identity, owner)
    missing_owners = [row["owner"] for row in rows if not (store.directory.parent / row["path"]).exists()]
    if len(missing_owners) == 1:
        old_owner = missing_owners[0]
        with store.translate_errors(), acquire_owner_lock(create_owner_lock(store, old_owner, name), name):
            if (secret_path := get_secret_path(store, old_owner, name)).exists():
                secret_path.replace(get_secret_path(store, owner, name))
            with store.transaction() as db:
                for table, column in (
                    ("triggers", "name"),
                    ("runs", "trigger"),
                    ("outbox", "trigger"),
                    ("watched", "trigger"),
                ):
                    db.execute(
                        f"UPDATE {table} SET owner = ? WHERE owner = ? AND {column} = ?", (owner, old_owner, name)
                    )
    store.write(_UPSERT_IDENTITY_SQL, owner, name, *identity)
