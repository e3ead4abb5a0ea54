"""Row access for pandas and Polars tables and lists, and conversion of rows to plain Python data.

The keys that are added to a row ("index", "value" and numbered duplicates) are hashed into replay keys.
"""

import functools
import json
from collections import deque
from collections.abc import Container, Iterator, Mapping, Set, ValuesView
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from agsdk_notebook.errors import InputError
from agsdk_notebook.redaction import RedactFunction, redact_nested
from agsdk_notebook.text import replace_surrogates
from agsdk_notebook.values import media
from agsdk_notebook.values.bounded_repr import get_extra_fields, get_field_names
from agsdk_notebook.values.cell_outputs import is_default_repr
from agsdk_notebook.values.describe import describe_value, is_table_or_file
from agsdk_notebook.values.whole import MAX_WHOLE_CHARACTERS

#: A `bytes` value up to this length may be a hash, so it is not treated as a file.
_MAX_HASH_BYTES = 64
#: Later steps recurse over a row, and must stay within Python's recursion limit.
_MAX_NESTING_DEPTH = 200
_GROUP_BY_TYPES = [("pandas.core.groupby", "GroupBy"), ("polars.dataframe.group_by", "GroupBy")]
_SEQUENCE_TYPES = (deque, ValuesView, np.ndarray, pd.Index, pd.api.extensions.ExtensionArray)
RECURSIVE_ROW_MESSAGE = (
    f"A row contains itself, or is nested over {_MAX_NESTING_DEPTH} levels deep. Remove or flatten the nested value."
)


def get_index(table: Any, option: str) -> "pd.Index[Any]":
    """Return the index of `table`. Raise an `InputError` that names `option` if the type is unsupported."""
    if isinstance(table, pd.DataFrame | pd.Series):
        return table.index
    if isinstance(table, list | tuple) or media.is_library_instance(table, "polars", "DataFrame", "Series"):
        return pd.RangeIndex(len(table))
    remedy = " For a directory or a glob, pass a Path." if option == "--each" and isinstance(table, str) else ""
    raise InputError(f"{option} needs a DataFrame, a Series or a list, not a {type(table).__name__}.{remedy}")


def is_frame(table: Any) -> bool:
    return hasattr(type(table), "columns")


def draw_positions(row_count: int, sample_size: int | None) -> "np.ndarray[Any, Any]":
    """Return the positions of a reproducible random sample, in the order of the draw. None draws every row."""
    # This is the stream of `random.Random(0)`. Another would select rows that users have not cached or labelled.
    sort_keys = np.random.RandomState([0]).random_sample(row_count)
    return np.argsort(sort_keys, kind="stable")[:sample_size]


def sample_positions(row_count: int, sample_size: int) -> list[int]:
    """Return the sorted positions of a reproducible random sample. A larger sample contains every smaller one."""
    return sorted(draw_positions(row_count, sample_size).tolist())


def select_rows(table: Any, positions: list[int]) -> Any:
    if isinstance(table, list | tuple):
        return [table[position] for position in positions]
    return getattr(table, "iloc", table)[positions]


def get_column_paths(table: Any) -> list[tuple[str, ...]]:
    """Return each column's name as a tuple. A MultiIndex, as from `groupby().agg()`, gives one item per level."""
    if isinstance(table.columns, pd.MultiIndex):
        return [tuple(str(level) for level in name if level != "") for name in table.columns]
    return [(str(name),) for name in table.columns]


def get_index_levels(table: Any, *, include_unnamed: bool = False) -> "dict[str, pd.Series[Any]]":
    """Return the index levels that are sent with each row, by their key in the row.

    A level that duplicates a column is omitted. `include_unnamed` adds unnamed levels, except for row numbers.
    """
    if not isinstance(table, pd.DataFrame | pd.Series):
        return {}
    named_columns = table.items() if isinstance(table, pd.DataFrame) else [(table.name, table)]
    columns = {str(name[0] if isinstance(name, tuple) else name): column for name, column in named_columns}
    levels: dict[str, pd.Series[Any]] = {}
    for level_index, name in enumerate(table.index.names):
        level = pd.Series(table.index.get_level_values(level_index))
        key = "index" if name is None else str(name)
        if name is None and (not include_unnamed or (level.dtype.kind in "iu" and not _has_integer_keys(table))):
            continue
        if key in columns and level.equals(columns[key].reset_index(drop=True)):
            continue
        if key in columns or key in levels:
            key = f"{key}_{level_index + 1}"
        levels[key] = level
    return levels


def _has_integer_keys(table: Any) -> bool:
    """Return whether integer labels are data, as in a numeric Series by year, rather than former row numbers."""
    is_numeric_series = isinstance(table, pd.Series) and table.dtype.kind in "iuf"
    return is_numeric_series and not table.index.equals(pd.RangeIndex(len(table)))


def iter_index_labels(table: Any, *, include_unnamed: bool = False) -> Iterator[dict[str, Any]]:
    """Return an iterator of each row's labels in the levels that `get_index_levels` returns."""
    if not (levels := get_index_levels(table, include_unnamed=include_unnamed)):
        return ({} for _ in range(len(table)))
    return (dict(zip(levels, labels, strict=True)) for labels in zip(*map(iter_rows, levels.values()), strict=True))


def iter_rows(table: Any) -> Iterator[Any]:
    """Return an iterator of rows without their index labels: dicts for a DataFrame, and values otherwise."""
    if isinstance(table, pd.DataFrame):
        paths = get_column_paths(table)
        # Iterate by column, because iterating by row converts integers to floats if any column has floats.
        columns = [iter_rows(column) for _, column in table.items()]
        rows = zip(*columns, strict=True) if columns else (() for _ in table.index)
        if all(len(path) == 1 for path in paths):
            return (dict(zip((path[0] for path in paths), row, strict=True)) for row in rows)
        return (_build_nested_row(paths, row) for row in rows)
    if media.is_library_instance(table, "polars", "DataFrame"):
        return (dict(zip(table.columns, row, strict=True)) for row in zip(*map(iter_rows, table), strict=True))
    if not isinstance(table, list | tuple) and str(table.dtype).lower() in ("float16", "float32"):
        values = table.array if isinstance(table, pd.Series) else table.to_numpy()
        return (None if pd.isna(value) else float(str(value)) for value in values)  # 19.99, not 19.98999977.
    return map(to_plain_data, table.to_list() if media.is_library_instance(table, "polars", "Series") else table)


def _build_nested_row(paths: list[tuple[str, ...]], values: tuple[Any, ...]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for path, value in zip(paths, values, strict=True):
        parent = row
        for key in path[:-1]:
            parent = parent.setdefault(key, {})
        parent[path[-1] if path else ""] = value
    return row


def merge_index_labels(table: Any, labels: dict[str, Any], row: Any) -> Any:
    """Return a dict of `labels` and `row`. Return `row` itself if there are no labels or it is not plain data."""
    if not labels or not is_plain_data(row):
        return row
    if is_frame(table):
        return labels | row
    return labels | {"value" if table.name is None else str(table.name): row}


def is_plain_data(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float | dict | list | tuple) or pd.api.types.is_scalar(value)


def is_blank(value: Any) -> bool:
    """Return whether `value` is None or whitespace, or is a dict or a non-empty list of only blank values."""
    if isinstance(value, dict):
        return all(map(is_blank, value.values()))
    if isinstance(value, list) and value:
        return all(map(is_blank, value))
    return value is None or (isinstance(value, str) and not value.strip())


def to_plain_data(value: Any, depth: int = 0) -> Any:
    """Convert NumPy values to built-in types, tuples to lists, and missing values to None.

    Raise `InputError` if `value` contains itself or is nested too deeply.
    """
    if isinstance(value, str):
        return value
    if depth > _MAX_NESTING_DEPTH:
        raise InputError(RECURSIVE_ROW_MESSAGE)
    if isinstance(value, dict):
        return {
            key if isinstance(key, str | int) else str(key): to_plain_data(item, depth + 1)
            for key, item in value.items()
        }
    if type(value) in (list, tuple):
        return [to_plain_data(item, depth + 1) for item in value]
    if media.is_library_instance(value, "numpy", "number", "bool_", "ndarray"):
        value = value.tolist()
    return None if pd.api.types.is_scalar(value) and pd.isna(value) else value


def to_records(value: Any) -> Any:
    """Return all the content of a table or a collection as a list, of a record as a dict, and otherwise None."""
    if isinstance(value, pd.DataFrame | pd.Series) or media.is_library_instance(value, "polars", "DataFrame", "Series"):
        return [
            merge_index_labels(value, labels, row)
            for labels, row in zip(iter_index_labels(value, include_unnamed=True), iter_rows(value), strict=True)
        ]
    if any(media.is_library_instance(value, *group_by_type) for group_by_type in _GROUP_BY_TYPES):
        groups = [{"group": to_plain_data(key), "rows": to_records(group)} for key, group in value]
        return sorted(groups, key=lambda group: str(group["group"]))  # Polars' order varies between runs.
    if isinstance(value, Mapping):
        return to_plain_data(dict(value))
    if isinstance(value, Set):
        return to_plain_data(sorted(value, key=str))
    if isinstance(value, _SEQUENCE_TYPES):
        return to_plain_data(list(value))
    fields = {name: getattr(value, name) for name in get_field_names(value)} | get_extra_fields(value)
    return to_plain_data(fields) or None


def iter_leaves(value: Any, *, include_tables: bool = True) -> Iterator[Any]:
    """Yield the innermost values of `value`. Without `include_tables`, a table or an array is itself a leaf."""
    children = value
    if not is_plain_data(value) and not _is_media(value):
        is_table = is_table_or_file(value) or isinstance(value, np.ndarray | pd.api.extensions.ExtensionArray)
        if (include_tables or not is_table) and (records := to_records(value)) is not None:
            children = records
    if not isinstance(children, dict | list | tuple):
        yield value
        return
    for child in children.values() if isinstance(children, dict) else children:
        yield from iter_leaves(child, include_tables=include_tables)


def check_not_file(value: Any, attached_paths: Container[object] = ()) -> None:
    """Raise `InputError` if `value` is a file's path or content, whose text form would not give the model the file."""
    if isinstance(value, PurePath) and value not in attached_paths:
        raise InputError(
            "A row holds a Path, but its file is not attached. To send the file, use --each with -a {{row}} or "
            '-a {{row.column}} (attach="{{row}}"). To send only the path, convert it with str().'
        )
    if isinstance(value, bytes | bytearray) and len(value) > _MAX_HASH_BYTES:
        raise InputError(
            "A row holds a file as bytes, which is not text. Decode it, or attach the file by its path with -a {{row}}."
        )


def to_json_data(value: Any, attached_paths: Container[object] = (), *, expand_records: bool = False) -> Any:
    """Return `value` as dicts, lists and objects whose `str` has all their content.

    Args:
        value: A row or a part of one, as `to_plain_data` returns it.
        attached_paths: The paths whose files are attached. Each is replaced by its name.
        expand_records: Convert every record to a dict, and not only those whose `str` would lack content.

    Raises:
        InputError: `value` contains a file, an image, or another object that has no complete text form.
    """
    if value is None or isinstance(value, str | int | float):
        return value
    convert = functools.partial(to_json_data, attached_paths=attached_paths, expand_records=expand_records)
    if isinstance(value, dict):
        return {key: convert(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(convert, value))
    check_not_file(value, attached_paths)
    if isinstance(value, PurePath):
        return value.name
    if is_plain_data(value):
        return value
    if _is_media(value) or media.convert_to_media("", value):
        raise InputError(
            f"A row holds an image or a document ({type(value).__name__}), which is not text. "
            "Remove it, or use --each and refer to it by itself, as in {{row.photo}}."
        )
    if (records := to_records(value)) is None:
        omissions = describe_value("", value, str, max_characters=MAX_WHOLE_CHARACTERS).omissions
        if omissions or is_default_repr(str(value)):
            raise create_unsendable_error(value)
        return value
    data = convert(records)
    if expand_records and get_field_names(value):
        return data
    # Stored keys have the `str` of a record or a set whose leaves are all scalars.
    return value if all(map(is_plain_data, iter_leaves(value, include_tables=False))) else data


def create_unsendable_error(value: Any) -> InputError:
    return InputError(
        f"A row holds a {type(value).__name__}, whose text does not have all its content. "
        "Convert it to text, a list or a DataFrame, or remove it."
    )


def serialize_row(row: Any, redact: RedactFunction) -> str:
    """Return `row` as one line of redacted JSON. Raise `InputError` for a value that has no text form."""
    try:
        data = redact_nested(to_json_data(row, expand_records=True), redact)
        line = json.dumps(data, ensure_ascii=False, default=lambda item: redact(str(item)))
    except RecursionError:
        raise InputError(RECURSIVE_ROW_MESSAGE) from None
    return replace_surrogates(redact(line))


def _is_media(value: Any) -> bool:
    return media.is_library_instance(value, "google.antigravity.types", "Image", "Document", "Audio", "Video")


def check_unique_columns(table: Any, path_prefix: tuple[str, ...] = ()) -> None:
    """Raise `InputError` if one column under `path_prefix` would overwrite another in a row's dict."""
    if not is_frame(table):
        return
    paths = [path for path in get_column_paths(table) if path[: len(path_prefix)] == path_prefix[: len(path)]]
    seen_paths: set[tuple[str, ...]] = set()
    for path in sorted(paths, key=len):
        if any(path[:length] in seen_paths for length in range(len(path) + 1)):
            raise InputError(f"Several columns are called {'.'.join(path)!r}. Rename them.")
        seen_paths.add(path)
