"""The selection of label columns from what users pass, and their alignment by index."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from agsdk_notebook.errors import InputError
from agsdk_notebook.tables.result_frame import EXTRA_COLUMNS
from agsdk_notebook.values import media


@dataclass(frozen=True)
class LabelColumn:
    """One label for each row."""

    #: The name of the argument, for error messages.
    parameter: str
    values: "pd.Series[Any]"
    #: False for a list, an array or Polars data, whose rows are matched by position.
    has_index: bool = True
    #: For a job's result, whether each row has no error. A missing value in such a row is the model's answer.
    is_answered: NDArray[np.bool_] | None = None

    def select_rows(self, positions: NDArray[np.intp]) -> "LabelColumn":
        is_answered = None if self.is_answered is None else self.is_answered[positions]
        return replace(self, values=self.values.iloc[positions], is_answered=is_answered)


def read_columns(arguments: Mapping[str, Any], field: str | None = None) -> list[LabelColumn]:
    """Return the labels in each of `arguments`, which is keyed by parameter name.

    The column of a DataFrame is `field`, or else the one that the other arguments name, or else its only one.

    Raises:
        InputError: An argument has an unsupported type, or its column is missing or ambiguous.
    """
    tables = {parameter: _convert_to_pandas(parameter, value) for parameter, value in arguments.items()}
    columns = []
    for parameter, table in tables.items():
        has_index = table is arguments[parameter]
        if isinstance(table, pd.Series):
            columns.append(LabelColumn(parameter, table, has_index))
            continue
        other_tables = [other for name, other in tables.items() if name != parameter]
        values = table[_choose_column(parameter, table, other_tables, field)]
        is_answered = table["error"].isna().to_numpy() if "error" in table and parameter != "truth" else None
        columns.append(LabelColumn(parameter, values, has_index, is_answered))
    return columns


def _convert_to_pandas(parameter: str, value: Any) -> "pd.Series[Any] | pd.DataFrame":
    if isinstance(value, pd.Series | pd.DataFrame):
        return value
    if media.is_library_instance(value, "polars", "DataFrame"):
        return pd.DataFrame(value.to_dict(as_series=False), dtype="object")
    if isinstance(value, list | tuple | np.ndarray | pd.api.extensions.ExtensionArray):
        return pd.Series(list(value), dtype="object")
    if media.is_library_instance(value, "polars", "Series"):
        return pd.Series(value.to_list(), dtype="object", name=value.name or None)
    raise InputError(f"{parameter} must be a Series, a DataFrame or a list, got a {type(value).__name__}.")


def _list_fields(table: "pd.Series[Any] | pd.DataFrame") -> list[Any]:
    if isinstance(table, pd.Series):
        return [table.name]
    return [name for name in table.columns if name not in EXTRA_COLUMNS]


def _choose_column(parameter: str, frame: pd.DataFrame, other_tables: list[Any], field: str | None) -> Any:
    # A schema can have a field named like an extra column, such as "similarity". A Series of that name selects it.
    other_names = [name for table in other_tables for name in _list_fields(table)]
    names = [name for name in frame.columns if name not in EXTRA_COLUMNS or name in other_names]
    candidates = names
    if field is not None:
        candidates = [name for name in frame.columns if name == field]
    elif len(names) > 1:
        named_tables = [table for table in other_tables if set(names) & set(_list_fields(table))]
        candidates = [name for name in names if all(name in _list_fields(table) for table in named_tables)]
    if len(candidates) != 1:
        problem = "several columns that could be scored" if candidates else f"no column {field or 'to score'!r}"
        raise InputError(
            f"{parameter} has {problem}. Its columns are {', '.join(map(str, frame.columns))}. "
            "Pass one of them as a Series, or name it with field=."
        )
    return candidates[0]


def match_rows(first: LabelColumn, second: LabelColumn) -> NDArray[np.intp]:
    """Return the position in `second` of each row of `first`, or -1 for a row that `second` lacks.

    Raises:
        InputError: Neither index contains the other, they differ and have duplicate labels, or the lengths differ and
            a column has no index or the shorter index counts from 0.
    """
    first_index = first.values.index.to_flat_index()
    second_index = second.values.index.to_flat_index()
    both_names = f"{first.parameter} and {second.parameter}"
    has_indexes = first.has_index and second.has_index
    if len(first_index) == len(second_index) and (not has_indexes or first_index.equals(second_index)):
        return np.arange(len(first_index))
    if not has_indexes:
        raise InputError(
            f"{both_names} have {len(first_index):,} and {len(second_index):,} rows, and one has no index to match "
            "them by. Give both the same rows, with None where a label is missing."
        )
    for column, index in ((first, first_index), (second, second_index)):
        if index.has_duplicates:
            raise InputError(
                f"The indexes of {both_names} differ, and {column.parameter} has the duplicate index label "
                f"{index[index.duplicated()].tolist()[0]!r}, so their rows cannot be matched. Call "
                "reset_index(drop=True) on the table before the job, and take both from that table."
            )
        if 0 < len(index) < max(len(first_index), len(second_index)) and index.equals(pd.RangeIndex(len(index))):
            raise InputError(
                f"{both_names} have {len(first_index):,} and {len(second_index):,} rows, and the index of "
                f"{column.parameter} counts from 0, as after reset_index() or a file saved without its index. If it is "
                "a sample, restore its index. If it is the first rows, give both the same index, with "
                f"head({len(index)}) or reindex()."
            )
    positions: NDArray[np.intp] = second_index.get_indexer(first_index)
    if (positions >= 0).sum() < min(len(first_index), len(second_index)):
        raise InputError(
            f"The indexes of {both_names} do not match: only {first.parameter} has the label "
            f"{first_index[positions < 0].tolist()[0]!r}, and only {second.parameter} has "
            f"{second_index[~second_index.isin(first_index)].tolist()[0]!r}. Take both from the same table. "
            f"If they are different subsets of it, call reindex(table.index) on {second.parameter}."
        )
    return positions


def align_truth(column: LabelColumn, truth: LabelColumn) -> LabelColumn:
    """Return `truth` on the rows of `column`, with missing values for the rows it lacks. Raise as `match_rows` does."""
    positions = match_rows(column, truth)
    # The object dtype keeps integers and booleans as they are beside missing values.
    values = truth.values.astype("object") if (positions < 0).any() else truth.values
    aligned = pd.Series(values.array.take(positions, allow_fill=True), name=values.name, dtype=values.dtype)
    return replace(truth, values=aligned.set_axis(column.values.index))
