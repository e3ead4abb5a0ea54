"""The rows that `%agent label` draws from a table, joined with their records in the label file."""

from collections import Counter
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.store.label_file import LabelFile, LabelKey
from agsdk_notebook.tables import rows
from agsdk_notebook.tables.label_schema import LabelSchema, hash_row
from agsdk_notebook.tables.result_frame import EXTRA_COLUMNS
from agsdk_notebook.text import pluralize

#: Rows are read in chunks as they are needed, since without `sample` every row of a large table is drawn.
_CHUNK_ROW_COUNT = 1000


class DrawnRow(NamedTuple):
    position: int
    key: LabelKey
    #: The text of each visible column.
    texts: dict[str, str]


class LabelSample:
    """A random sample of a table and its labels. A row's rank is its index in the order of the draw.

    Attributes:
        frame: The labels on the table's index, as of the last `update_frame`.
        labels_by_rank: The labels of each row that has a record. None marks a skipped row.
    """

    def __init__(self, table: Any, schema: object, sample_size: int | None, path: Path) -> None:
        """Draw the rows and load their labels. Raise `InputError` for an invalid table, schema or file."""
        self._index = rows.get_index(table, "%agent label")
        rows.check_unique_columns(table)
        self.schema = LabelSchema(schema)
        self._positions = rows.draw_positions(len(self._index), sample_size)
        self.row_count = len(self._positions)
        # A shallow copy keeps its rows in position if `table` is later sorted or filtered in place.
        self._table = table.copy(deep=False) if isinstance(table, pd.DataFrame | pd.Series) else table[:]
        self.hidden_columns = self._find_hidden_columns()
        self._rows: list[DrawnRow] = []
        self._ranks_by_key: dict[LabelKey, int] = {}
        self._occurrence_counts: Counter[str] = Counter()
        self.file = LabelFile(path)
        self.frame = pd.DataFrame(index=self._index)
        self._read_chunk()
        self._match_records()
        self.update_frame()

    @property
    def skipped_ranks(self) -> list[int]:
        return sorted(rank for rank, labels in self.labels_by_rank.items() if labels is None)

    def get_row(self, rank: int) -> DrawnRow:
        while rank >= len(self._rows):
            self._read_chunk()
        return self._rows[rank]

    def find_unanswered_rank(self) -> int:
        """Return the first rank that is neither labelled nor skipped, or `row_count` if there is none."""
        return next((rank for rank in range(self.row_count) if rank not in self.labels_by_rank), self.row_count)

    def save_labels(self, rank: int, labels: Json | None) -> None:
        """Append `labels`, or None for a skip, to the file. Raise `InputError` if that fails."""
        row = self.get_row(rank)
        self.file.append(row.key, row.position, labels)
        self._match_records()

    def update_frame(self) -> None:
        """Write the current labels into `frame`, unless its index has been changed in place."""
        if not self.frame.index.equals(self._index):
            return
        labelled = {rank: labels for rank, labels in self.labels_by_rank.items() if labels is not None}
        indexer = np.full(len(self._index), -1)
        indexer[self._positions[list(labelled)]] = range(len(labelled))
        for name, array in self.schema.build_arrays(list(labelled.values())).items():
            self.frame[name] = array.take(indexer, allow_fill=True)
        skipped_positions = sorted(self._positions[self.skipped_ranks].tolist())
        self.frame.attrs |= {"drawn": self.row_count, "labelled": len(labelled), "skipped": skipped_positions}

    def format_progress(self) -> str:
        skipped_count = len(self.skipped_ranks)
        labelled_count = len(self.labels_by_rank) - skipped_count
        skipped = f", {skipped_count:,} skipped" if skipped_count else ""
        return f"{labelled_count:,} of {pluralize(self.row_count, 'row')} labelled{skipped}"

    def format_summary(self) -> str:
        """Return the progress and the warnings as plain text, which has no content of any row."""
        path = self.file.path
        source = f"in {path.name}" if path.exists() else f"and {path.name} does not exist yet"
        return "\n".join([f"{self.format_progress()}, {source}.", *self.list_warnings()])

    def list_warnings(self) -> list[str]:
        """Return a message for each kind of record that is not used, and for a `frame` that cannot be updated."""
        name = self.file.path.name
        warnings = []
        if self.changed_ranks:
            warnings.append(
                f"{pluralize(len(self.changed_ranks), 'row')} changed after labelling and must be labelled again. "
                f"The old labels stay in {name}, and apply again if the rows and columns are restored."
            )
        if self._other_schema_count:
            warnings.append(
                f"{name} has labels for {pluralize(self._other_schema_count, 'drawn row')} under a schema with other "
                "fields or choices. They stay in the file, and apply only to that schema."
            )
        warnings += [
            f"Line {number} of {name} is not complete JSON, so it is ignored. Correct or delete it."
            for number in self.file.incomplete_line_numbers
        ]
        if not self.frame.index.equals(self._index):
            warnings.append("The result's index was changed in place, so it is no longer updated. Run the cell again.")
        return warnings

    def _find_hidden_columns(self) -> list[str]:
        """Return the columns that may hold a model's answer. They are neither shown nor hashed."""
        first_rows = rows.iter_rows(rows.select_rows(self._table, self._positions[:1].tolist()))
        names = list(self._to_columns(next(first_rows, {})))
        field_names = [field.name for field in self.schema.fields]
        if set(field_names).isdisjoint(names):
            return []
        hidden_names = [name for name in names if name in (*field_names, *EXTRA_COLUMNS)]
        if hidden_names == names:
            raise InputError(
                f"There is nothing to show: the table has only the result columns {', '.join(names)}, which are "
                "hidden. Pass the input table, or rename its columns."
            )
        return hidden_names

    def _to_columns(self, row: Any) -> Json:
        """Return `row` as a dict by column name. A Series is equivalent to a DataFrame with that one column."""
        if isinstance(row, dict):
            return {str(name): value for name, value in row.items()}
        name = getattr(self._table, "name", None)
        return {"value" if name in (None, "") else str(name): row}

    def _read_chunk(self) -> None:
        """Convert and hash the next rows of the draw. Raise `InputError` for a value that has no text form."""
        positions = self._positions[len(self._rows) :][:_CHUNK_ROW_COUNT].tolist()
        chunk = rows.select_rows(self._table, positions)
        chunk_texts = [
            {
                name: _format_value(name, value)
                for name, value in (index_labels | self._to_columns(row)).items()
                if name not in self.hidden_columns
            }
            for index_labels, row in zip(rows.iter_index_labels(chunk), rows.iter_rows(chunk), strict=True)
        ]
        for position, texts in zip(positions, chunk_texts, strict=True):
            row_hash = hash_row(texts)
            # Identical rows are labelled separately. A shared label would overrepresent them in an unfinished sample.
            key = LabelKey(self.schema.hash, row_hash, self._occurrence_counts[row_hash])
            self._occurrence_counts[row_hash] += 1
            self._ranks_by_key[key] = len(self._rows)
            self._rows.append(DrawnRow(position, key, texts))

    def _match_records(self) -> None:
        """Assign the file's records to drawn rows. Raise `InputError` for a label that the schema does not allow."""
        labels_by_rank = {}
        unmatched_positions = set()
        other_schema_ranks = set()
        for key, record in self.file.records.items():
            if key.schema_hash != self.schema.hash:
                other_schema_ranks.add(self._ranks_by_key.get(key._replace(schema_hash=self.schema.hash)))
                continue
            while key not in self._ranks_by_key and len(self._rows) < self.row_count:
                self._read_chunk()
            if key in self._ranks_by_key:
                labels_by_rank[self._ranks_by_key[key]] = record.labels
                self._validate_labels(key, record.labels)
            elif record.labels is not None:
                unmatched_positions.add(record.position)
        self.labels_by_rank: dict[int, Json | None] = labels_by_rank
        ranks_at_unmatched_positions = np.flatnonzero(np.isin(self._positions, list(unmatched_positions))).tolist()
        self.changed_ranks = set(ranks_at_unmatched_positions) - labels_by_rank.keys()
        self._other_schema_count = len(other_schema_ranks - {None} - labels_by_rank.keys())

    def _validate_labels(self, key: LabelKey, labels: Json | None) -> None:
        for field in self.schema.fields:
            if labels is not None and not field.accepts(labels.get(field.name)):
                raise InputError(
                    f"{self.file.path} has {labels.get(field.name)!r} for the field {field.name!r}, which the schema "
                    f"does not allow. Correct or delete the last line with the row hash {key.row_hash}."
                )


def _format_value(column_name: str, value: Any) -> str:
    """Return the text of a table's value, which is empty for a missing value."""
    if isinstance(value, PurePath):
        return value.as_posix()
    try:
        return "" if value is None else str(rows.to_json_data(value, expand_records=True))
    except InputError:
        raise InputError(
            f"The column {column_name!r} holds a {type(value).__name__} that the form cannot show as text. "
            "Convert the column to text, or pass the table without it."
        ) from None
