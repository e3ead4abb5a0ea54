"""Summaries of variables by type, shape and columns, without their values. The text is hashed into replay keys."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from agsdk_notebook.text import pluralize
from agsdk_notebook.values.lazy_tables import read_lazy_schema
from agsdk_notebook.values.media import is_library_instance
from agsdk_notebook.values.render_context import RenderContext

_MAX_DISTINCT_COUNT_ROWS = 5_000_000


def summarize_variables(
    names: Iterable[str], variables: Mapping[str, Any], max_characters: int, context: RenderContext
) -> str:
    """Return one line per data variable, DataFrames first. A last line names those beyond `max_characters`."""
    data_variables = {name: variables[name] for name in names if name in variables and _is_data(variables[name])}
    lines = []
    omitted_names = []
    remaining_characters = max_characters
    for name, value in sorted(data_variables.items(), key=lambda item: not _is_frame(item[1])):
        line = f"{name}: {_summarize_value(value, max_characters // 4, context)}"
        if len(line) <= remaining_characters:
            lines.append(line)
            remaining_characters -= len(line)
        else:
            omitted_names.append(name)
    context.add_omission(len(omitted_names), "variable", total=len(data_variables))
    if omitted_names:
        suffix = f" and {len(omitted_names) - 40:,} more" if len(omitted_names) > 40 else ""
        lines.append(f"Left out: {', '.join(omitted_names[:40])}{suffix}.")
    return "\n".join(lines)


def format_distinct_counts(value: Any) -> str:
    """Return the distinct counts of a DataFrame's integer columns, or "".

    The counts show whether a column could be a key, and a profile does not include them.
    """
    if not _is_frame(value) or len(value) > _MAX_DISTINCT_COUNT_ROWS:
        return ""
    if is_library_instance(value, "polars", "DataFrame"):
        counts = [(column.name, column.n_unique()) for column in value.get_columns()[:40] if column.dtype.is_integer()]
    else:
        counts = [(name, column.nunique()) for name, column in value.iloc[:, :40].items() if column.dtype.kind in "iu"]
    if not counts:
        return ""
    counts_text = ", ".join(f"{name} {count:,}" for name, count in counts)
    return f"Distinct values in its {pluralize(len(value), 'row')}: {counts_text}"


def _is_data(value: object) -> bool:
    return not (inspect.ismodule(value) or inspect.isroutine(value) or inspect.isclass(value))


def _is_frame(value: object) -> bool:
    return is_library_instance(value, "pandas", "DataFrame") or is_library_instance(value, "polars", "DataFrame")


def _summarize_value(value: Any, max_characters: int, context: RenderContext) -> str:
    if schema := read_lazy_schema(value):
        return f"{schema.title}; columns {schema.format_columns(context, max_characters)}"
    type_name = type(value).__name__
    if type(value).__module__.startswith("polars"):
        type_name = f"Polars {type_name}"
    if _is_frame(value):
        index_names = []
        if is_library_instance(value, "pandas", "DataFrame"):
            index_names = [str(name) for name in value.index.names if name]
        index_text = f", indexed by {', '.join(index_names)}" if index_names else ""
        columns = _format_columns(value, max_characters, context)
        return f"{type_name}, {pluralize(len(value), 'row')}{index_text}; {columns}"
    if is_library_instance(value, "pandas", "Series", "Index") or is_library_instance(value, "polars", "Series"):
        return f"{type_name}, {pluralize(len(value), 'row')}, {value.dtype}"
    if is_library_instance(value, "numpy", "ndarray"):
        return f"{type_name}, shape {value.shape}, {value.dtype}"
    return f"{type_name} of {len(value):,}" if type(value) in (list, tuple, dict, set) else type_name


def _format_columns(frame: Any, remaining_characters: int, context: RenderContext) -> str:
    entries = []
    for name, dtype in zip(frame.columns, frame.dtypes, strict=True):
        entries.append(f"{name!r} {dtype}")
        remaining_characters -= len(entries[-1]) + 2
        if remaining_characters < 0 and (omitted_count := len(frame.columns) - len(entries)):
            entries.append(f"{pluralize(omitted_count, 'more column')} left out")
            context.add_omission(omitted_count, "column name")
            break
    return ", ".join(entries)
