"""Size reporting and cache clearing for `%agent store`."""

from collections.abc import Iterable

from agsdk_notebook.store.database import Store

#: For each value of the `kind` column in `%agent store`: its tables, and the SQL expression to measure in each.
_TABLES_BY_KIND = {
    "records": {"replies": "data", "records_1": "data"},
    "snapshots": {"snapshots": "data", "attachments": "data"},
    "marks": {"marks": "key || coalesce(data, '')"},
    "history": {"turns": "data"},
    "runs": {"runs": "coalesce(prompt, '') || coalesce(reply, '') || coalesce(event, '')"},
}
CLEARABLE_KINDS = ("records", "snapshots", "marks")
_DELETE_COLLECTED_RESULTS_SQL = (
    "DELETE FROM batch_requests WHERE batch_id IN (SELECT id FROM batches WHERE phase = 'collected')"
)


def get_storage_sizes(store: Store) -> dict[str, tuple[int, int]]:
    """Return the row count and the size in bytes of each kind of stored data."""
    store.flush()
    sizes = {}
    for kind, tables in _TABLES_BY_KIND.items():
        lengths_sql = " UNION ALL ".join(
            f"SELECT length({expression}) AS n FROM {table}" for table, expression in tables.items()
        )
        row_count, byte_count = store.query(f"SELECT count(*), total(n) FROM ({lengths_sql})")[0]
        sizes[kind] = (row_count, int(byte_count))
    return sizes


def clear_caches(store: Store, kinds: Iterable[str] = CLEARABLE_KINDS) -> None:
    """Delete all rows of `kinds`, and shrink the database file."""
    store.flush()
    with store.transaction() as connection:
        for kind in kinds:
            for table in _TABLES_BY_KIND[kind]:
                connection.execute(f"DELETE FROM {table}")
            if kind == "records":  # A job that has lost its answers starts its --max-cost from zero.
                connection.execute("DELETE FROM spending WHERE scope = 'job'")
                connection.execute(_DELETE_COLLECTED_RESULTS_SQL)
    store.query("VACUUM")
    store.query("PRAGMA wal_checkpoint(TRUNCATE)")
