"""The run log as a DataFrame, for `%trigger runs`."""

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Mapping

import pandas as pd

from agsdk_notebook.chat.dataframes import build_frame
from agsdk_notebook.providers.structured_output import OutputSchema
from agsdk_notebook.store.database import Store

_COLUMN_TYPES = {
    "id": "Int64",
    "trigger": "category",
    "fired": "time",
    "status": "category",
    "attempts": "Int64",
    "prompt": "string",
    "reply": "string",
    "total_tokens": "Int64",
    "seconds": "Float64",
    "error": "string",
    "value": "object",
    "alert": "boolean",
    "delivered": "string",
    "notes": "string",
    "event": "object",
}
_SELECT_RUNS_SQL = """SELECT *, (
    SELECT json_group_array(json_array(target, status, error)) FROM outbox WHERE run = runs.id
) AS deliveries FROM runs
WHERE owner IN (SELECT value FROM json_each(?)) AND trigger = coalesce(?, trigger) ORDER BY id"""


def build_runs_frame(
    store: Store, owners: Iterable[str], trigger_name: str | None, schemas: Mapping[str, OutputSchema]
) -> pd.DataFrame:
    """Return one row per run. `value` is parsed with the trigger's entry in `schemas`, or else is plain JSON data."""
    store.flush()
    rows = store.query(_SELECT_RUNS_SQL, json.dumps(list(owners)), trigger_name)
    return build_frame([_convert_row(row, schemas.get(row["trigger"])) for row in rows], _COLUMN_TYPES)


def _convert_row(row: sqlite3.Row, schema: OutputSchema | None) -> list[object]:
    deliveries = json.loads(row["deliveries"])
    error = row["error"] or next((error for _, status, error in deliveries if error and status != "sent"), None)
    targets = dict.fromkeys(target if status == "sent" else f"{target} ({status})" for target, status, _ in deliveries)
    record = dict(row) | {
        "status": "undelivered" if row["status"] == "done" and error else row["status"],
        "error": error,
        "value": row["value"] and json.loads(row["value"]),
        "alert": None if row["alert"] is None else bool(row["alert"]),
        "delivered": ", ".join(targets) or None,
        "event": row["event"] and json.loads(row["event"]),
    }
    if schema and row["value"]:
        with contextlib.suppress(ValueError):  # The run used a different schema, so its value stays plain data.
            record["value"] = schema.parse_reply(f'{{"answer": {row["value"]}}}' if schema.is_wrapped else row["value"])
    return [record[column] for column in _COLUMN_TYPES]
