"""The usage of stored turns, read without their steps. The query is valid for every store format."""

import json
import operator
import sqlite3
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from agsdk_notebook.turn import Turn
from agsdk_notebook.usage import Usage

#: The token counts and the cost that usage tables show, in column order. Each is an attribute of `Usage`.
USAGE_COLUMNS = (
    "prompt_tokens",
    "cached_tokens",
    "cache_write_tokens",
    "output_tokens",
    "thought_tokens",
    "total_tokens",
    "replayed_tokens",
    "cost_usd",
)
get_usage_values = operator.attrgetter(*USAGE_COLUMNS)
TOTAL_COLUMNS = ("turns", *USAGE_COLUMNS, "seconds", "uncounted_turns", "unpriced_turns")
#: The fields of `Usage`, then those of `TurnUsage`. The index `turns_usage` of format 5 stores this expression, and
#: SQLite reads it from there only if the query repeats it exactly. To change it, add a migration with a new index.
USAGE_EXPRESSION = """json_extract(data,
    '$.usage.prompt_tokens', '$.usage.cached_tokens', '$.usage.output_tokens', '$.usage.thought_tokens',
    '$.usage.total_tokens', '$.usage.replayed_tokens', '$.usage.cost_usd', '$.usage.estimated_tokens',
    '$.usage.estimated_usd', '$.usage.cache_write_tokens',
    '$.status', '$.chat', '$.number', '$.time', '$.origin', '$.model', '$.seconds')"""
_USAGE_FIELD_COUNT = 10


class TurnUsage(NamedTuple):
    """The attributes of a stored `Turn` that usage tables need, and the key of its notebook."""

    id: str
    notebook_key: str
    usage: Usage
    status: str
    chat_name: str | None
    number: int | None
    started_at: float
    origin: str
    model: str
    duration_seconds: float | None


@dataclass(slots=True)
class UsageTotal:
    """Sums over turns, with counts of the turns whose tokens or cost are partly or wholly unknown."""

    turn_count: int = 0
    usage: Usage = field(default_factory=lambda: Usage.aggregate([]))
    duration_seconds: float = 0
    uncounted_turn_count: int = 0
    unpriced_turn_count: int = 0

    @classmethod
    def aggregate(cls, totals: Collection["UsageTotal"]) -> "UsageTotal":
        return cls(
            sum(total.turn_count for total in totals),
            Usage.aggregate(total.usage for total in totals),
            sum(total.duration_seconds for total in totals),
            sum(total.uncounted_turn_count for total in totals),
            sum(total.unpriced_turn_count for total in totals),
        )

    def add_turn(self, turn: Turn | TurnUsage) -> None:
        usage = turn.usage
        self.usage = (self.usage if self.turn_count else Usage()) + usage
        self.turn_count += 1
        self.duration_seconds += turn.duration_seconds or 0
        self.uncounted_turn_count += usage.has_uncounted_requests
        self.unpriced_turn_count += usage.has_unpriced_requests

    def to_row(self) -> tuple[float | None, ...]:
        """Return the values of `TOTAL_COLUMNS`."""
        return (
            self.turn_count,
            *get_usage_values(self.usage),
            self.duration_seconds,
            self.uncounted_turn_count,
            self.unpriced_turn_count,
        )


def read_turn_usages(connection: sqlite3.Connection, notebook_key: str | None = None) -> Iterator[TurnUsage]:
    """Yield the turns of `notebook_key`, oldest first, or else all turns. An unfinished turn is "stopped"."""
    has_index = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'turns_usage'").fetchall()
    sql = f"SELECT id, notebook, {USAGE_EXPRESSION} FROM turns {'INDEXED BY turns_usage' if has_index else ''}"
    if notebook_key is None:
        rows = connection.execute(sql)
    else:
        rows = connection.execute(f"{sql} WHERE notebook = ? ORDER BY rowid", (notebook_key,))
    while batch := rows.fetchmany(200):
        # One `json.loads` call per batch takes half the time of one per row.
        batch_values = json.loads(f"[{','.join(row[2] for row in batch)}]")
        for row, values in zip(batch, batch_values, strict=True):
            usage = Usage(*values[:_USAGE_FIELD_COUNT])
            usage.estimated_usd = usage.estimated_usd or 0  # Format 1 lacks this key.
            status, *other_values = values[_USAGE_FIELD_COUNT:]
            final_status = "stopped" if status in ("pending", "running") else status
            yield TurnUsage(row[0], row[1], usage, final_status, *other_values)
