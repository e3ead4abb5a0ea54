"""The `replies` table: cached model replies by replay key. The first write to a key wins, unless `overwrite` is set.

A reply is a draft until its turn has succeeded. A draft is also replayed, unless its key has a final record.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from agsdk_notebook.compact_json import to_compact_json
from agsdk_notebook.messages import Reply, Request
from agsdk_notebook.store import format1, serialization
from agsdk_notebook.store.database import DeferredWrite, Store

#: The NULL key of a conflict is ignored. `INSERT … SELECT` would create a temporary table for each reply.
_INSERT_IF_ABSENT = (
    "INSERT OR IGNORE INTO replies VALUES ((SELECT ?1 WHERE NOT EXISTS (SELECT 1 FROM replies WHERE key = ?1)), ?2, ?3)"
)


@dataclass(frozen=True)
class ReplyRecord:
    reply: Reply
    created_at: float
    is_draft: bool = False
    #: The stored JSON, which identifies this record among others for its key. Empty if it is not from the store.
    serialized: str = field(default="", compare=False, repr=False)
    #: The write that stores this record unless its key has another, if this process queued one.
    insert: DeferredWrite | None = field(default=None, compare=False, repr=False)

    @property
    def is_inserted(self) -> bool:
        """Whether this record is committed as the first for its key."""
        return bool(self.insert and self.insert.has_changed_row)


def read_record(store: Store, key: str) -> ReplyRecord | None:
    """Return the final record for `key`, or else its draft, or None."""
    row = _read_row(store, key)
    return _deserialize(store, *row) if row else None


def find_stored_keys(store: Store, keys: Sequence[str]) -> set[str]:
    """Return those of `keys` that have a committed record."""
    rows = store.query("SELECT key FROM replies WHERE key IN (SELECT value FROM json_each(?))", json.dumps(keys))
    return {row["key"] for row in rows}


def read_conflicting(store: Store, key: str, written: ReplyRecord) -> ReplyRecord | None:
    """Return the record for `key` if it is not `written`, which means that another writer was first."""
    row = _read_row(store, key)
    return _deserialize(store, *row) if row and row[1] != written.serialized else None


def write_record(
    store: Store, key: str, record: ReplyRecord, request_summary: object = None, *, overwrite: bool = False
) -> ReplyRecord:
    """Queue `record` for the next commit, and return it with `serialized` set.

    `request_summary` has hashes of the request, which explain later cache misses. Without `overwrite`, the
    commit ignores `record` if `key` has a final record or a draft by then.
    """
    fields = serialization.encode_reply(record.reply) | {"made": record.created_at}
    if request_summary:
        fields["question"] = request_summary
    data = store.redact_json(to_compact_json(fields))
    insert = None
    if overwrite:
        _replace_row(store, key, record.is_draft, data)
    elif not store.get_deferred_write(("first reply", key)):
        insert = store.defer_write(("first reply", key), _INSERT_IF_ABSENT, key, record.is_draft, data)
    return ReplyRecord(record.reply, record.created_at, record.is_draft, data, insert)


def get_last_row_id(store: Store) -> int:
    """Return a number that changes when any process stores a new reply."""
    return int(store.query("SELECT coalesce(max(rowid), 0) FROM replies")[0][0])


def load_request_summaries(store: Store) -> list[Any]:
    """Return every `request_summary` that `write_record` has stored."""
    store.flush()
    rows = store.query("SELECT json_extract(data, '$.question') AS found FROM replies WHERE found IS NOT NULL")
    return [store.loads(row["found"]) for row in rows]


def finalize_draft(store: Store, key: str, draft: ReplyRecord, *, overwrite: bool) -> None:
    """Store `draft` as the final record, also if another turn has deleted or replaced it since it was read."""
    if overwrite:
        _replace_row(store, key, False, draft.serialized)
    else:
        store.defer_write(("final", key), "INSERT OR IGNORE INTO replies VALUES (?, 0, ?)", key, draft.serialized)
    delete_draft(store, key, draft)


def delete_draft(store: Store, key: str, draft: ReplyRecord) -> None:
    """Delete `draft`, but not another turn's draft for `key`."""
    sql = "DELETE FROM replies WHERE key = ? AND draft AND data = ?"
    store.defer_write(("withdraw", key, draft.created_at), sql, key, draft.serialized)


def _replace_row(store: Store, key: str, is_draft: bool, data: str) -> None:
    store.defer_write(("reply", key, is_draft), "REPLACE INTO replies VALUES (?, ?, ?)", key, is_draft, data)


def _read_row(store: Store, key: str) -> tuple[bool, str] | None:
    """Return the `draft` and `data` columns of the record for `key`, including writes that are not committed yet."""
    # Read the queue before the table, because another thread may commit the insert in between.
    queued_insert = store.get_deferred_write(("first reply", key))
    rows = store.query("SELECT draft, data FROM replies WHERE key = ?", key)
    stored_data: dict[int, str] = dict(map(tuple, rows))
    for is_draft in (False, True):
        queued_replace = store.get_deferred_write(("reply", key, is_draft))
        data = queued_replace.parameters[-1] if queued_replace else stored_data.get(is_draft)
        if data:
            return is_draft, str(data)
    if queued_insert:
        return bool(queued_insert.parameters[1]), str(queued_insert.parameters[2])
    return None


def _deserialize(store: Store, is_draft: bool, serialized: str) -> ReplyRecord:
    data = store.loads(serialized)
    return ReplyRecord(serialization.decode_reply(data), data["made"], is_draft, serialized)


def migrate_format1_record(
    store: Store, key: str, model_identity: Sequence[object], request: Request
) -> ReplyRecord | None:
    """Return the format 1 record for `request`, or None. A match is moved to the current table under `key`."""
    match = format1.find_record(store.query, model_identity, request, key.partition("/")[2])
    if match is None:
        return None
    format1_key, reply, created_at = match
    record = ReplyRecord(reply, created_at)
    write_record(store, key, record, overwrite=True)
    store.defer_write(("filed", format1_key), "DELETE FROM records_1 WHERE key = ?", format1_key)
    return record
