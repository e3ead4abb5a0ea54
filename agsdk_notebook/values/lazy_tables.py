"""Describe lazy tables by their schema, because their `repr`, `len` or `shape` may run a query."""

import dataclasses
import gc
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, MappingView, Set
from typing import Any

from agsdk_notebook.values.bounded_repr import BoundedRepr, get_field_names
from agsdk_notebook.values.render_context import RenderContext

_MAX_COLUMNS_CHARACTERS = 20_000
#: The `repr` of these does not include the objects that they refer to.
_OPAQUE_TYPES = (type, types.ModuleType, types.FunctionType, types.FrameType, types.GeneratorType, types.CoroutineType)
_SCALAR_TYPES = frozenset({str, bytes, int, float, bool, type(None)})

#: Pairs of a column's name and type.
_Columns = Iterable[tuple[Any, Any]]


def _read_pandas_like_columns(table: Any) -> _Columns:
    if hasattr(table.dtypes, "items"):
        return list(table.dtypes.items())
    return [(table.name, table.dtype)]


def _read_django_columns(queryset: Any) -> _Columns:
    query = queryset.query
    model_fields = queryset.model._meta.concrete_fields
    field_types = {field.attname: field.get_internal_type() for field in model_fields}
    names = field_types if query.default_cols else query.values_select
    columns = [(name, field_types.get(name, "unknown")) for name in names]
    return columns + [(name, value.output_field.get_internal_type()) for name, value in query.annotation_select.items()]


#: The library, the module and name of the class, and the function that reads its columns without running a query.
_LAZY_TYPES: list[tuple[str, str, str, Callable[[Any], _Columns]]] = [
    ("Dask", "dask.dataframe", "DataFrame", _read_pandas_like_columns),
    ("Dask", "dask.dataframe", "Series", _read_pandas_like_columns),
    ("Django", "django.db.models", "QuerySet", _read_django_columns),
    ("DuckDB", "duckdb", "DuckDBPyRelation", lambda table: zip(table.columns, table.types, strict=True)),
    ("Ibis", "ibis.expr.types", "Table", lambda table: table.schema().items()),
    ("Ibis", "ibis.expr.types", "Value", lambda column: [(column.get_name(), column.type())]),
    ("Polars", "polars", "LazyFrame", lambda table: table.collect_schema().items()),
    ("Spark", "pyspark.pandas", "DataFrame", _read_pandas_like_columns),
    ("Spark", "pyspark.pandas", "Index", lambda index: [(index.name, index.dtype)]),
    ("Spark", "pyspark.pandas", "Series", _read_pandas_like_columns),
    ("Spark", "pyspark.sql", "DataFrame", lambda table: table.dtypes),
    ("Spark", "pyspark.sql.connect.dataframe", "DataFrame", lambda table: table.dtypes),
    ("SQLAlchemy", "sqlalchemy", "SelectBase", lambda query: [(c.key, c.type) for c in query.selected_columns]),
    (
        "SQLAlchemy",
        "sqlalchemy.orm",
        "Query",
        lambda query: [(c.key, c.type) for c in query.statement.selected_columns],
    ),
]


@dataclasses.dataclass(frozen=True)
class LazyTableSchema:
    """The library, class name and columns of a lazy table."""

    type_name: str
    #: Each column's type by its name. None if the library raised, as on a closed connection.
    columns: dict[str, str] | None

    @property
    def title(self) -> str:
        return f"{self.type_name}, not collected"

    def format_columns(self, context: RenderContext, max_characters: int = _MAX_COLUMNS_CHARACTERS) -> str:
        """Return the column names and types, truncated to about `max_characters`."""
        if self.columns is None:
            return "unknown"
        return BoundedRepr(max_characters, context).format_value(self.columns)

    def format_text(self, context: RenderContext) -> str:
        """Return the text that the model reads in place of the rows."""
        context.add_omission(None, "row", "a lazy table is not collected")
        return f"Its rows are left out, as they are not computed. Columns: {self.format_columns(context)}"


class _Placeholder:
    """An object whose `repr` is the given text."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def read_lazy_schema(value: object) -> LazyTableSchema | None:
    """Return the schema of `value` without running its query, or None if it is not a lazy table."""
    for library, module_name, class_name, read_columns in _LAZY_TYPES:
        if not issubclass(type(value), _get_imported_class(module_name, class_name)):
            continue
        try:
            columns = {str(name): str(column_type) for name, column_type in read_columns(value)}
        except Exception:
            columns = None
        return LazyTableSchema(f"{library} {type(value).__name__}", columns)
    return None


def replace_lazy_tables(value: Any, context: RenderContext) -> Any:
    """Return `value` itself if it holds no lazy table, and otherwise a copy that is safe to print.

    Containers and records are copied with a schema in place of each lazy table. Any other object that holds one is
    replaced whole, because its `repr` may print the table.
    """
    # `describe_value` prints a Polars LazyFrame without running it, at any depth.
    classes = (_get_imported_class(module, name) for library, module, name, _ in _LAZY_TYPES if library != "Polars")
    lazy_classes = tuple(filter(None, classes))
    if not lazy_classes:
        return value
    ancestor_ids: set[int] = set()

    def replace_item(item: Any) -> Any:
        if id(item) in ancestor_ids:
            return _Placeholder("…")
        if not _contains_instance(item, lazy_classes):
            return item
        if schema := read_lazy_schema(item):
            return _Placeholder(f"<{schema.title}:\n{schema.format_text(context)}\n>")
        ancestor_ids.add(id(item))
        copy = _copy_container(item, replace_item)
        ancestor_ids.remove(id(item))
        return copy

    return replace_item(value)


def _get_imported_class(module_name: str, class_name: str) -> Any:
    """Return the class, or an empty tuple, which matches no type, if the user has not imported its module."""
    return getattr(sys.modules.get(module_name), class_name, ())


def _copy_container(container: Any, replace_item: Callable[[Any], Any]) -> Any:
    """Return an object that prints like `container`, with `replace_item` applied to each of its items."""
    type_name = type(container).__name__
    if isinstance(container, Mapping):
        return {replace_item(key): replace_item(item) for key, item in container.items()}
    if field_names := get_field_names(container):
        record_class = dataclasses.make_dataclass(type_name, field_names, eq=False)
        return record_class(*(replace_item(getattr(container, name)) for name in field_names))
    if isinstance(container, types.SimpleNamespace):
        return types.SimpleNamespace(**{name: replace_item(item) for name, item in vars(container).items()})
    if isinstance(container, tuple):
        return tuple(map(replace_item, container))
    if isinstance(container, list | deque | MappingView):
        return list(map(replace_item, container))  # type: ignore[arg-type]
    if isinstance(container, Set):
        return set(map(replace_item, container))
    return _Placeholder(f"<{type_name} that holds a lazy table, not printed. Inspect its attributes or items.>")


def _contains_instance(root: object, classes: tuple[type, ...]) -> bool:
    """Return whether printing `root` could reach an instance of `classes`, by a breadth-first search."""
    array_class = _get_imported_class("numpy", "ndarray")
    visited: dict[int, Any] = {}
    level: list[Any] = [root]
    while level:
        level_types = set(map(type, level))
        if any(issubclass(item_type, classes) for item_type in level_types):
            return True
        parent_types = set(filter(_can_print_referents, level_types))
        parents = {id(item): item for item in level if type(item) in parent_types and id(item) not in visited}
        visited.update(parents)
        level = gc.get_referents(*parents.values())
        for parent in parents.values():
            # The garbage collector does not report the elements of a NumPy array.
            if issubclass(type(parent), array_class) and parent.dtype.kind == "O":
                level.extend(parent.flat)
    return False


def _can_print_referents(item_type: Any) -> bool:
    """Return whether printing an instance of `item_type` can print the objects that it refers to."""
    if item_type in _SCALAR_TYPES or issubclass(item_type, _OPAQUE_TYPES):
        return False
    has_custom_repr = item_type.__repr__ is not object.__repr__ or hasattr(item_type, "_repr_html_")
    return has_custom_repr or issubclass(item_type, Collection)
