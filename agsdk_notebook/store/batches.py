"""The `batches` and `batch_requests` tables: what was submitted to a batch API, and the results until a job uses them.

A row of `batch_requests` claims a replay key, so that no process submits that request again. It exists from before
the submission until the request's reply is in the `replies` table, or its failure has been reported.
A row of `batch_packs` extends a pack's claim to one of its rows. That claim lasts until jobs have read all its rows.
"""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from typing import Literal, NamedTuple

from agsdk_notebook.store import replies
from agsdk_notebook.store.database import Store
from agsdk_notebook.usage import Usage

#: A batch passes through "uploading", "creating" and "submitted", and holds its reservation in those phases.
#: "creating" is written before the creation request, so the provider may or may not have the batch.
#: It ends as "collected" when its results are stored and charged, or as "released" if it never ran.
Phase = Literal["uploading", "creating", "submitted", "collected", "released"]
OPEN_PHASES = ("uploading", "creating", "submitted")
CANCELLED_STATES = ("cancelling", "cancelled")


@dataclass(kw_only=True)
class StoredBatch:
    """A row of the `batches` table. The field names are its column names."""

    #: The batch's name at the provider, and the prefix of its custom ids.
    id: str
    created_at: float
    #: The JSON of the model and its base URL, and its signature.
    model: str
    signature: str
    #: A salted hash of the API key.
    key_hash: str
    job_key: str
    #: When the job started, which may have been in an earlier run.
    job_started_at: float
    turn_id: str
    request_count: int
    prompt_tokens: int
    #: The output limit that was added to each request, if any.
    output_limit: int | None
    reserved_tokens: int
    reserved_usd: float | None
    phase: Phase = "uploading"
    input_file: str = ""
    remote_id: str = ""
    #: The provider's latest `BatchState`.
    state: str = "submitting"
    succeeded_count: int = 0
    failed_count: int = 0
    cost_usd: float | None = None

    @property
    def is_open(self) -> bool:
        return self.phase in OPEN_PHASES

    @property
    def display_id(self) -> str:
        return self.remote_id or self.id

    @property
    def reserved_usage(self) -> Usage:
        return Usage(total_tokens=self.reserved_tokens, cost_usd=self.reserved_usd)


class Claim(NamedTuple):
    """The latest batch that has a request, and the request's results as JSON."""

    batch_id: str
    #: An array with the result in each earlier batch.
    earlier_results: str
    #: The result in this batch. None if that is not collected, or if it had none.
    result: str | None
    #: The batch's `phase` and `state`, read atomically with `result`.
    phase: Phase
    state: str


class RowLocation(NamedTuple):
    """The request that has a row of a `--pack` job, and the row's index among that request's rows."""

    request_key: str
    row_index: int = 0
    row_count: int = 1


_COLUMNS = [field.name for field in fields(StoredBatch)]
_SELECT_SQL = f"SELECT {', '.join(_COLUMNS)} FROM batches"
_SAVE_SQL = f"REPLACE INTO batches ({', '.join(_COLUMNS)}) VALUES ({', '.join('?' * len(_COLUMNS))})"


def load_batch(store: Store, batch_id: str) -> StoredBatch | None:
    rows = store.query(f"{_SELECT_SQL} WHERE id = ?", batch_id)
    return StoredBatch(**rows[0]) if rows else None


def load_batches(store: Store) -> list[StoredBatch]:
    return [StoredBatch(**row) for row in store.query(f"{_SELECT_SQL} ORDER BY created_at")]


def save_batch(store: Store, batch: StoredBatch) -> None:
    """Write `batch`, and sync it to disk."""
    store.write(_SAVE_SQL, *astuple(batch))


def queue_batch(store: Store, batch: StoredBatch) -> None:
    """Queue a write of `batch`, so that it is committed together with the other deferred writes."""
    store.defer_write(("batch", batch.id), _SAVE_SQL, *astuple(batch))


def sum_reserved(store: Store, predicate: Callable[[StoredBatch], bool] = lambda batch: True) -> Usage:
    """Return the total reservation of the open batches that satisfy `predicate`."""
    store.flush()
    rows = store.query(f"{_SELECT_SQL} WHERE phase IN (?, ?, ?)", *OPEN_PHASES)
    open_batches = filter(predicate, (StoredBatch(**row) for row in rows))
    return Usage.aggregate(batch.reserved_usage for batch in open_batches)


def find_job_start(store: Store, job_key: str) -> float | None:
    """Return when the job `job_key` started, or None if none of its batches has a claim."""
    sql = """SELECT min(job_started_at) FROM batches
        WHERE job_key = ? AND EXISTS (SELECT 1 FROM batch_requests WHERE batch_id = id)"""
    started_at: float | None = store.query(sql, job_key)[0][0]
    return started_at


def find_claimed_keys(store: Store, keys: Collection[str]) -> set[str]:
    """Return the subset of `keys` that batches have claimed."""
    with store.lock_connection() as connection:
        return set(keys).intersection(key for (key,) in connection.execute("SELECT key FROM batch_requests"))


def load_claims(store: Store, keys: Collection[str]) -> dict[str, Claim]:
    """Return the claim on each of `keys` that has one."""
    sql = """SELECT key, batch_id, earlier_results, result, coalesce(phase, 'released'), coalesce(state, '')
        FROM batch_requests LEFT JOIN batches ON id = batch_id WHERE key IN (SELECT value FROM json_each(?))"""
    return {key: Claim(*values) for key, *values in store.query(sql, json.dumps(list(keys)))}


def claim_requests(
    store: Store, batch: StoredBatch, requests: Sequence[tuple[str, str | None, str]], *, ignore_replies: bool
) -> bool:
    """Store the new `batch` and its claims in one transaction. Return False, and store nothing, on a conflict.

    Args:
        store: The store.
        batch: The batch.
        requests: For each request in order: its key, the batch that is expected to have its claim (or None), and the
            new value of `Claim.earlier_results`.
        ignore_replies: Whether a key that has a stored reply is not a conflict.
    """
    keys = [key for key, _, _ in requests]
    expected_batch_ids = {key: batch_id for key, batch_id, _ in requests if batch_id}
    with store.transaction() as connection:
        if {key: claim.batch_id for key, claim in load_claims(store, keys).items()} != expected_batch_ids:
            return False
        if not ignore_replies and replies.find_stored_keys(store, keys):
            return False
        save_batch(store, batch)
        rows = ((key, batch.id, index, results) for index, (key, _, results) in enumerate(requests))
        connection.executemany("REPLACE INTO batch_requests VALUES (?, ?, ?, ?, NULL)", rows)
    return True


def save_results(store: Store, batch_id: str, results: Iterable[tuple[int, str]]) -> None:
    """Write pairs of a request's index in the batch and the JSON of its result, and sync them to disk."""
    sql = "UPDATE batch_requests SET result = ?2 WHERE batch_id = ?3 AND request_index = ?1"
    with store.transaction() as connection:
        connection.executemany(sql, ((*result, batch_id) for result in results))


def release_batch(store: Store, batch: StoredBatch, *, keep_listed: bool) -> None:
    """End the reservation and the claims of a batch that did not run. A request keeps its earlier results."""
    batch.phase = "released"
    with store.transaction() as connection:
        connection.execute("DELETE FROM batch_requests WHERE batch_id = ? AND earlier_results = '[]'", (batch.id,))
        if keep_listed:
            save_batch(store, batch)
        else:
            connection.execute("DELETE FROM batches WHERE id = ?", (batch.id,))


def delete_claim(store: Store, key: str, batch_id: str) -> None:
    """Queue the deletion of a claim, unless another batch has it by then. Queue the request's reply first."""
    store.defer_write(("claim", key), "DELETE FROM batch_requests WHERE key = ? AND batch_id = ?", key, batch_id)


def locate_packed_rows(store: Store, row_keys: Sequence[str]) -> dict[str, RowLocation]:
    """Return the location of each of `row_keys` that is in a claimed pack."""
    sql = """SELECT row_key, request_key, row_index, row_count FROM batch_packs JOIN batch_requests ON key = request_key
        WHERE row_key IN (SELECT value FROM json_each(?))"""
    return {row_key: RowLocation(*values) for row_key, *values in store.query(sql, json.dumps(row_keys))}


def save_pack(store: Store, pack_key: str, row_keys: Sequence[str]) -> None:
    """Extend the claim on `pack_key` to `row_keys`. Call this in the transaction that stores the claim."""
    sql = "REPLACE INTO batch_packs SELECT value, ?, key, ? FROM json_each(?)"
    store.write(sql, pack_key, len(row_keys), json.dumps(row_keys))


def release_packed_rows(store: Store, pack_keys_by_row: Mapping[str, str]) -> None:
    """Queue the end of the claims on rows that were read from their packs, and on those packs that have no row left."""
    for sql in (
        """DELETE FROM batch_packs WHERE (row_key, request_key) IN (SELECT key, value FROM json_each(?))
            OR request_key NOT IN (SELECT key FROM batch_requests)""",
        """DELETE FROM batch_requests
            WHERE key IN (SELECT value FROM json_each(?) EXCEPT SELECT request_key FROM batch_packs)""",
    ):
        store.defer_write(object(), sql, json.dumps(pack_keys_by_row))
