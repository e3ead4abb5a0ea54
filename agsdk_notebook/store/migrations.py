"""The store's schema migrations. The format version is the number of migrations applied: append, never edit."""

import json
import sqlite3
from collections.abc import Callable

from agsdk_notebook.store import format1
from agsdk_notebook.store.turn_usage import USAGE_EXPRESSION

_FORMAT3_SCHEMA_CHANGES = """
    ALTER TABLE marks ADD COLUMN data TEXT;
    CREATE TABLE notebooks (path TEXT PRIMARY KEY, key TEXT NOT NULL UNIQUE);
    CREATE TABLE cells (
        notebook TEXT NOT NULL, chat TEXT NOT NULL, cell TEXT NOT NULL, data TEXT NOT NULL,
        PRIMARY KEY (notebook, chat, cell)
    );
    CREATE INDEX cells_by_id ON cells (cell);
    UPDATE turns SET data = json_set(data, '$.follows', NULL)"""
_SELECT_NUMBERED_TURNS = """SELECT turns.id, json_extract(data, '$.cell') FROM json_each(?) AS listed
    JOIN turns ON turns.id = listed.value WHERE json_extract(data, '$.number') ORDER BY listed.key"""


def upgrade_from_format2(connection: sqlite3.Connection) -> None:
    """Migrate to format 3, which lists each conversation's context and indexes its turns by cell."""
    for statement in _FORMAT3_SCHEMA_CHANGES.split(";"):
        connection.execute(statement)
    conversations = connection.execute("SELECT id, notebook, name, data FROM conversations ORDER BY updated")
    for conversation_id, notebook_key, chat_name, serialized in conversations.fetchall():
        data = json.loads(serialized)
        out_of_context_ids = set(data.pop("aside"))
        data["shown"] = []
        turn_ids_by_cell: dict[str, list[str]] = {}
        for turn_id, cell_id in connection.execute(_SELECT_NUMBERED_TURNS, [json.dumps(data["turns"])]).fetchall():
            in_context_ids = [] if turn_id in out_of_context_ids else [turn_id]
            data["shown"] += in_context_ids
            if cell_id:
                turn_ids_by_cell.setdefault(cell_id, []).extend(in_context_ids)
        connection.execute("UPDATE conversations SET data = ? WHERE id = ?", (json.dumps(data), conversation_id))
        invocation_signature = "%%agent" if chat_name == "main" else f"%%agent {chat_name}"
        for cell_id, turn_ids in turn_ids_by_cell.items():
            entry = json.dumps({"turns": turn_ids, "form": invocation_signature})
            connection.execute("REPLACE INTO cells VALUES (?, ?, ?, ?)", (notebook_key, chat_name, cell_id, entry))


MIGRATIONS: list[str | Callable[[sqlite3.Connection], None]] = [
    """
    CREATE TABLE turns (
        id TEXT PRIMARY KEY, notebook TEXT NOT NULL, data TEXT NOT NULL, snapshot TEXT
    );
    CREATE INDEX turns_by_notebook ON turns (notebook);
    CREATE TABLE snapshots (key TEXT PRIMARY KEY, used REAL NOT NULL, data TEXT NOT NULL);
    CREATE TABLE conversations (
        id TEXT PRIMARY KEY, notebook TEXT NOT NULL, name TEXT NOT NULL, updated REAL NOT NULL,
        data TEXT NOT NULL
    );
    CREATE TABLE records (key TEXT PRIMARY KEY, used REAL NOT NULL, data TEXT NOT NULL);
    CREATE TABLE marks (key TEXT PRIMARY KEY);
    CREATE TABLE triggers (
        owner TEXT NOT NULL, name TEXT NOT NULL, day TEXT, tokens INTEGER NOT NULL DEFAULT 0,
        runs INTEGER NOT NULL DEFAULT 0, last_tick REAL, PRIMARY KEY (owner, name)
    );
    CREATE TABLE runs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, owner TEXT NOT NULL, trigger TEXT NOT NULL,
        fired REAL NOT NULL, status TEXT NOT NULL, attempts INTEGER NOT NULL DEFAULT 0,
        tool_ran INTEGER NOT NULL DEFAULT 0, delivery TEXT, total_tokens INTEGER, seconds REAL,
        error TEXT, prompt TEXT, reply TEXT, event TEXT
    );
    CREATE INDEX runs_by_status ON runs (owner, trigger, status, id);
    CREATE UNIQUE INDEX runs_by_delivery ON runs (owner, trigger, delivery) WHERE delivery IS NOT NULL
    """,
    format1.upgrade_from_format1,
    upgrade_from_format2,
    """
    ALTER TABLE runs ADD COLUMN value TEXT;
    ALTER TABLE runs ADD COLUMN alert INTEGER;
    ALTER TABLE runs ADD COLUMN notes TEXT;
    ALTER TABLE triggers ADD COLUMN alert TEXT;
    ALTER TABLE triggers ADD COLUMN told TEXT;
    ALTER TABLE triggers ADD COLUMN watching TEXT;
    ALTER TABLE triggers ADD COLUMN cell TEXT;
    ALTER TABLE triggers ADD COLUMN prompt TEXT;
    CREATE TABLE outbox (
        id INTEGER PRIMARY KEY AUTOINCREMENT, owner TEXT NOT NULL, trigger TEXT NOT NULL, run INTEGER,
        target TEXT NOT NULL, title TEXT NOT NULL, body TEXT NOT NULL, made REAL NOT NULL, due REAL NOT NULL,
        status TEXT NOT NULL DEFAULT 'waiting', attempts INTEGER NOT NULL DEFAULT 0, error TEXT
    );
    CREATE INDEX outbox_by_status ON outbox (owner, trigger, status);
    CREATE INDEX outbox_by_run ON outbox (run);
    CREATE TABLE watched (
        owner TEXT NOT NULL, trigger TEXT NOT NULL, path BLOB NOT NULL, changed INTEGER NOT NULL,
        size INTEGER NOT NULL, PRIMARY KEY (owner, trigger, path)
    ) WITHOUT ROWID
    """,
    f"""
    CREATE INDEX turns_usage ON turns (notebook, id, {USAGE_EXPRESSION});
    ALTER TABLE marks ADD COLUMN signature TEXT;
    ALTER TABLE runs ADD COLUMN signature TEXT;
    ALTER TABLE runs ADD COLUMN turn_ids TEXT NOT NULL DEFAULT '';
    ALTER TABLE outbox ADD COLUMN signature TEXT;
    CREATE TABLE spending (
        scope TEXT NOT NULL, key TEXT NOT NULL, tokens INTEGER NOT NULL, usd REAL NOT NULL, PRIMARY KEY (scope, key)
    ) WITHOUT ROWID;
    INSERT INTO spending SELECT
        'day',
        date(json_extract(data, '$.time'), 'unixepoch', 'localtime') AS day,
        total(json_extract(data, '$.usage.total_tokens')) + total(json_extract(data, '$.usage.estimated_tokens')),
        total(json_extract(data, '$.usage.cost_usd')) + total(json_extract(data, '$.usage.estimated_usd'))
        FROM turns WHERE day IS NOT NULL GROUP BY day;
    CREATE TABLE batches (
        id TEXT PRIMARY KEY, created_at REAL NOT NULL, model TEXT NOT NULL, signature TEXT NOT NULL,
        key_hash TEXT NOT NULL, job_key TEXT NOT NULL, turn_id TEXT NOT NULL, request_count INTEGER NOT NULL,
        prompt_tokens INTEGER NOT NULL, output_limit INTEGER, reserved_tokens INTEGER NOT NULL, reserved_usd REAL,
        phase TEXT NOT NULL, input_file TEXT NOT NULL, remote_id TEXT NOT NULL, state TEXT NOT NULL,
        succeeded_count INTEGER NOT NULL, failed_count INTEGER NOT NULL, cost_usd REAL, job_started_at REAL NOT NULL
    );
    CREATE TABLE batch_requests (
        key TEXT PRIMARY KEY, batch_id TEXT NOT NULL, request_index INTEGER NOT NULL, earlier_results TEXT NOT NULL,
        result TEXT, UNIQUE (batch_id, request_index)
    );
    CREATE TABLE batch_packs (
        row_key TEXT PRIMARY KEY, request_key TEXT NOT NULL, row_index INTEGER NOT NULL, row_count INTEGER NOT NULL
    );
    CREATE TABLE leases (id TEXT PRIMARY KEY, scope TEXT NOT NULL, amount REAL NOT NULL, is_unbounded INTEGER NOT NULL)
    """,
]
