"""Text for pandas and Polars tables and NumPy arrays: all values if they are few, and otherwise a statistical profile.

The text is hashed into replay keys, so do not reword it.
"""

import csv
import io
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from agsdk_notebook.text import pluralize
from agsdk_notebook.values.bounded_repr import BoundedRepr
from agsdk_notebook.values.lazy_tables import read_lazy_schema
from agsdk_notebook.values.media import is_library_instance
from agsdk_notebook.values.render_context import RenderContext

MAX_FULL_TABLE_CELLS = 1000
MAX_FULL_TABLE_CHARACTERS = 12_000
MAX_PROFILE_COLUMNS = 40
MAX_UNSAMPLED_ROWS = 100_000
#: A profile shows this many rows from the start of a table, and as many from the end.
_EDGE_ROW_COUNT = 3
_PROFILE_ROW_COUNT = 2 * _EDGE_ROW_COUNT
_PROFILE_REASON = "over the size limit, so a statistical profile was sent"
_MAX_COLUMN_LIST_CHARACTERS = 20_000
#: A NumPy array of integer positions.
Positions = Any


class TableDescription(NamedTuple):
    """The title and text of a table or an array."""

    title: str
    text: str


@dataclass
class TableFormatter:
    """Formats a pandas or Polars table, and reads only the rows and columns that it needs."""

    type_name: str
    row_count: int
    column_labels: list[Any]
    dtypes: list[Any]
    #: Returns the values of the column with the given index at the given row positions.
    get_column: Callable[[int, Positions], "pd.Series[Any]"]
    #: None if the index is absent or only numbers the rows.
    index: "pd.Index[Any] | None"
    #: The names of the column axis's levels, as a pivot table has.
    column_axis_names: list[str]
    context: RenderContext

    @property
    def title(self) -> str:
        return f"{self.type_name}, {pluralize(self.row_count, 'row')} × {pluralize(len(self.column_labels), 'column')}"

    def format_full(self) -> str | None:
        """Return the dtypes and all rows as CSV, or None if the table exceeds a size limit."""
        column_count = len(self.column_labels)
        max_characters = self.context.get_limit(MAX_FULL_TABLE_CHARACTERS)
        if max(self.row_count, 1) * max(column_count, 1) > self.context.get_limit(MAX_FULL_TABLE_CELLS):
            return None
        dtypes = ", ".join(
            f"{self._format_excerpt(label, 200)}: {dtype}"
            for label, dtype in zip(self.column_labels, self.dtypes, strict=True)
        )
        rows = self._format_csv(np.arange(self.row_count), column_count, max_characters)
        text = f"dtypes: {dtypes}\n{rows}"
        return text if len(text) <= max_characters else None

    def format_profile(self) -> str:
        """Return statistics for each column, followed by the first and last rows."""
        column_count = min(len(self.column_labels), MAX_PROFILE_COLUMNS)
        positions = sample_positions(self.row_count)
        if self.row_count <= _PROFILE_ROW_COUNT:
            edge_positions = positions
        else:
            edge_positions = np.r_[:_EDGE_ROW_COUNT, -_EDGE_ROW_COUNT:0] % self.row_count
        self.context.add_omission(self.row_count - len(edge_positions), "row", _PROFILE_REASON, self.row_count)
        self.context.add_omission(len(self.column_labels) - column_count, "column", total=len(self.column_labels))
        lines = [
            f"This is a profile: {self.row_count - len(edge_positions):,} rows are left out, and long cells are cut.",
            f"Columns{format_sampling_note(positions, self.row_count, 'rows')}:",
        ]
        for column_index in range(column_count):
            statistics = self._format_statistics(self.get_column(column_index, positions))
            label = self._format_excerpt(self.column_labels[column_index], 60)
            lines.append(f"- {label} ({self.dtypes[column_index]}): {statistics}")
        if omitted_labels := self.column_labels[column_count:]:
            labels = BoundedRepr(_MAX_COLUMN_LIST_CHARACTERS, self.context.without_omissions()).format_value(
                omitted_labels
            )
            lines.append(f"{pluralize(len(omitted_labels), 'more column')}, left out: {labels}")
        return "\n".join([*lines, "First and last rows:", self._format_csv(edge_positions, column_count, 60)])

    def _format_statistics(self, column: "pd.Series[Any]") -> str:
        values = column.dropna()
        missing_text = f"{len(column) - len(values):,} missing"
        if values.empty:
            return missing_text
        if column.dtype.kind in "iuf":
            return f"{missing_text}, {summarize_numbers(values.to_numpy())}"
        if column.dtype.kind in "mM":
            return f"{missing_text}, from {values.min()} to {values.max()}"
        value_types = set(map(type, values)) if column.dtype == object else set()
        type_names = sorted(value_type.__name__ for value_type in value_types)
        types_text = f", mixed types ({', '.join(type_names[:6])})" if len(type_names) > 1 else ""
        try:
            counts = values.value_counts(sort=False).sort_values(ascending=False, kind="stable")
        except Exception:  # Lists and some other objects cannot be hashed or compared.
            return missing_text + types_text
        most_common = ", ".join(
            f"{self._format_excerpt(value, 30)} ({count:,})" for value, count in counts.head(5).items()
        )
        return f"{missing_text}{types_text}, {(counts > 0).sum():,} distinct, most common: {most_common}"

    def _format_csv(self, positions: Positions, column_count: int, max_cell_characters: int) -> str:
        header = self.column_labels[:column_count]
        columns: list[Iterable[Any]] = [self.get_column(index, positions).array for index in range(column_count)]
        if self.index is not None:
            header = [", ".join(str(name) for name in self.index.names if name is not None) or "index", *header]
            columns.insert(0, self.index.take(positions))
        buffer = io.StringIO()
        if self.column_axis_names:
            buffer.write(f"The column labels are values of: {self.context.redact(', '.join(self.column_axis_names))}\n")
        rows = [header, *zip(*columns, strict=True)]
        csv.writer(buffer, lineterminator="\n").writerows(
            [self._format_cell(value, max_cell_characters) for value in row] for row in rows
        )
        return buffer.getvalue().rstrip("\n")

    def _format_excerpt(self, value: Any, max_characters: int) -> str:
        """Format a label or a statistic. It repeats a cell, so shortening it is no further omission."""
        return replace(self, context=self.context.without_omissions())._format_cell(value, max_characters)

    def _format_cell(self, value: Any, max_characters: int) -> str:
        if value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and value != value):
            return ""
        if isinstance(value, str) or pd.api.types.is_scalar(value):
            return self.context.truncate(self.context.redact(str(value)), max_characters, "a long cell is cut")
        return BoundedRepr(max_characters, self.context).format_value(value)


def describe_table(value: Any, context: RenderContext) -> TableDescription:
    """Describe a DataFrame, Series, Index, Styler, GroupBy or LazyFrame. A LazyFrame is not collected."""
    if schema := read_lazy_schema(value):
        return TableDescription(schema.title, schema.format_text(context))
    if is_library_instance(value, "pandas.io.formats.style", "Styler"):
        row_positions = _get_visible_positions(value.data.shape[0], value.hidden_rows)
        column_positions = _get_visible_positions(value.data.shape[1], value.hidden_columns)
        return describe_table(value.data.iloc[row_positions, column_positions], context)
    if is_library_instance(value, "polars.dataframe.group_by", "GroupBy"):
        return _describe_groups(value.len(), value.df, context)
    if is_library_instance(value, "pandas.core.groupby", "GroupBy"):
        return _describe_groups(value.size(), value.head(len(value.obj)), context)
    return _describe_frame(value, context)


def _get_visible_positions(count: int, hidden_positions: Any) -> Positions | slice:
    """Return the positions that a Styler shows. If none is hidden, return a slice, which preserves a RangeIndex."""
    return np.delete(np.arange(count), hidden_positions) if len(hidden_positions) else slice(None)


def _describe_groups(group_sizes: Any, frame: Any, context: RenderContext) -> TableDescription:
    if hasattr(group_sizes, "sort"):  # Polars returns groups in an arbitrary order.
        group_sizes = group_sizes.sort(group_sizes.columns)
    description = _describe_frame(frame, context)
    return TableDescription(
        f"{pluralize(len(group_sizes), 'group')} of a {description.title}",
        f"Rows per group:\n{_describe_frame(group_sizes, context).text}\n\n{description.text}",
    )


def _describe_frame(value: Any, context: RenderContext) -> TableDescription:
    library = "pandas" if isinstance(value, pd.DataFrame | pd.Series | pd.Index) else "Polars"
    type_name = f"{library} {type(value).__name__}"
    frame = value if hasattr(type(value), "columns") else value.to_frame()
    if library == "pandas":
        frame = frame.reset_index(drop=True) if isinstance(value, pd.Index) else frame
        has_default_index = isinstance(frame.index, pd.RangeIndex) and frame.index.equals(pd.RangeIndex(len(frame)))
        index = None if has_default_index and frame.index.name is None else frame.index
        column_axis_names = [str(name) for name in frame.columns.names if name is not None]

        def get_column(column_index: int, positions: Positions) -> "pd.Series[Any]":
            values = frame.iloc[:, column_index].array.take(positions)
            return pd.Series(values, dtype=frame.dtypes.iloc[column_index])
    else:
        index = None
        column_axis_names = []

        def get_column(column_index: int, positions: Positions) -> "pd.Series[Any]":
            values = frame.to_series(column_index).gather(positions)
            if values.dtype.is_integer():
                return pd.Series(pd.array(values.to_list()) if values.has_nulls() else values.to_numpy())
            return pd.Series(values.to_numpy() if values.dtype.is_float() else values.to_list())

    formatter = TableFormatter(
        type_name, len(frame), list(frame.columns), list(frame.dtypes), get_column, index, column_axis_names, context
    )
    full_context = context.without_omissions()
    if (text := replace(formatter, context=full_context).format_full()) is not None:
        context.merge_omissions(full_context.omissions)
        return TableDescription(formatter.title, text)
    return TableDescription(f"{formatter.title}, as a profile", formatter.format_profile())


def describe_array(array: Any, context: RenderContext) -> TableDescription:
    """Describe a NumPy array by all its values, or by statistics and edge items above `MAX_FULL_TABLE_CELLS`."""
    title = f"NumPy array, shape {array.shape}, {array.dtype}"
    formatter: Any = {"object": lambda item: BoundedRepr(context.get_limit(80), context).format_value(item)}
    max_size = context.get_limit(MAX_FULL_TABLE_CELLS)
    text = np.array2string(
        array,
        separator=", ",
        threshold=max_size,
        edgeitems=_EDGE_ROW_COUNT,
        max_line_width=200,
        formatter=formatter,
        floatmode="unique" if array.size <= max_size else None,  # The default rounds to 8 digits.
    )
    text = context.redact(text)
    if array.dtype.kind not in "biufcmM" or array.size > max_size:
        text = context.truncate(text, context.get_limit(MAX_FULL_TABLE_CHARACTERS))
    if array.size <= max_size:
        return TableDescription(title, text)
    printed_count = math.prod(min(length, _PROFILE_ROW_COUNT) for length in array.shape)
    context.add_omission(array.size - printed_count, "value", _PROFILE_REASON, array.size)
    lines = ["This is a profile: most values are left out."]
    if array.dtype.kind in "iuf":
        positions = sample_positions(array.size)
        sample = array.flat[positions]
        values = np.ma.compressed(sample[~np.isnan(sample)])
        statistics = f"{len(sample) - len(values):,} missing"
        if len(values):
            statistics += f", {summarize_numbers(values)}"
        lines.append(f"Values{format_sampling_note(positions, array.size, 'values')}: {statistics}")
    return TableDescription(f"{title}, as a profile", "\n".join([*lines, text]))


def sample_positions(size: int) -> Positions:
    """Return all positions below `size`, or a reproducible sample of `MAX_UNSAMPLED_ROWS` of them."""
    if size <= MAX_UNSAMPLED_ROWS:
        return np.arange(size)
    # One position from each equal interval gives a sorted sample without allocating an array of `size` items.
    edges = np.linspace(0, size, MAX_UNSAMPLED_ROWS + 1).astype(np.int64)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def format_sampling_note(positions: Positions, size: int, noun: str) -> str:
    note = f" (every count and statistic is sampled, from {len(positions):,} random {noun})"
    return note if len(positions) < size else ""


def summarize_numbers(values: Any) -> str:
    """Return the minimum, quartiles, maximum, mean and standard deviation of a non-empty array."""
    with np.errstate(all="ignore"):
        floats = values.astype(float)
        std = floats.std(ddof=1) if len(floats) > 1 else 0
        lower, median, upper = np.percentile(floats, [25, 50, 75])
        quartiles = f"25% {lower:.6g}, median {median:.6g}, 75% {upper:.6g}"
        return f"min {values.min()}, {quartiles}, max {values.max()}, mean {floats.mean():.6g}, std {std:.6g}"
