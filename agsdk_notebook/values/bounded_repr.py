"""A `repr` that has a size limit, sorts sets and never raises. Its output is hashed into replay keys."""

import dataclasses
import sys
from collections import deque
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, MappingView, Set, Sized, ValuesView
from typing import Any

from agsdk_notebook.text import strip_memory_addresses
from agsdk_notebook.values.media import is_library_instance
from agsdk_notebook.values.render_context import RenderContext

_MAX_DEPTH = 8
#: In a `repr` from one of these libraries, an ellipsis stands for omitted values.
_ARRAY_LIBRARIES = ("numpy", "pandas", "polars", "pyarrow", "torch")


class BoundedRepr:
    """Formats values in about `max_characters`, and records in `context` what it omits.

    `custom_formatter` is tried first for each value whose type is not built in. It returns None to use the default.
    """

    def __init__(
        self,
        max_characters: int,
        context: RenderContext,
        custom_formatter: Callable[[Any], str | None] = lambda value: None,
    ) -> None:
        self.custom_formatter = custom_formatter
        self.remaining_characters = max_characters
        self.context = context
        self.is_truncated = False

    def format_value(self, value: Any, depth: int = 0) -> str:
        """Return the redacted text of `value`, or a placeholder if formatting it raises."""
        try:
            return self._format_by_type(value, depth)
        except Exception as error:
            self.context.add_omission(1, "value", f"its repr raised {type(error).__name__}")
            return self._format_leaf(f"<{type(value).__name__} whose repr raised {type(error).__name__}>")

    def _format_by_type(self, value: Any, depth: int) -> str:
        def format_child(child: Any) -> str:
            return self.format_value(child, depth + 1)

        type_name = type(value).__name__
        if depth > _MAX_DEPTH:
            self.is_truncated = True
            self.context.add_omission(1, "value", f"nested more than {_MAX_DEPTH} levels deep")
            return self._format_leaf("…")
        if type(value).__module__ != "builtins" and (text := self.custom_formatter(value)):
            return self._format_leaf(text)
        if isinstance(value, Iterator):
            self.context.add_omission(None, "item", "reading an iterator would consume it")
            return self._format_leaf(f"<{type_name}: an iterator, left unread>")
        if isinstance(value, Mapping):
            entries = (f"{format_child(key)}: {format_child(item)}" for key, item in value.items())
            return self._join_items("{}", entries, len(value))
        if isinstance(value, Set) and not isinstance(value, MappingView) and value:
            return self._join_items("{}", map(format_child, self._sort_set(value, depth)), len(value))
        if field_names := get_field_names(value):
            self.context.add_omission(len(get_extra_fields(value)), "field", "not declared in the pydantic model")
            fields = (f"{name}={format_child(getattr(value, name))}" for name in field_names)
            return type_name + self._join_items("()", fields, len(field_names))
        if isinstance(value, list | tuple | deque | KeysView | ValuesView | ItemsView):
            return self._join_items("()" if isinstance(value, tuple) else "[]", map(format_child, value), len(value))
        if is_library_instance(value, "numpy", "number", "bool_"):
            return self._format_leaf(str(value))
        if isinstance(value, bytes | bytearray) and len(value) > 200:
            self.is_truncated = True
            self.context.add_omission(len(value) - 40, "byte", "binary data", len(value))
            return self._format_leaf(f"<{len(value):,} bytes, starting {bytes(value[:40])!r}>")
        if isinstance(value, str):
            return self._format_leaf(repr(self.context.redact(value)))
        if is_library_instance(value, "numpy", "ndarray"):
            with sys.modules["numpy"].printoptions(floatmode="unique"):  # The default rounds to 8 digits.
                text = repr(value)
        else:
            text = repr(value)
        if _is_incomplete_repr(value, text):
            self.context.add_omission(None, "value", f"the repr of {type_name} does not have all its content")
        return self._format_leaf(strip_memory_addresses(text))

    def _sort_set(self, items: Set[Any], depth: int) -> list[Any]:
        if {type(item) for item in items} in ({int}, {str}):
            return sorted(items)
        context = self.context.without_omissions()
        return sorted(items, key=lambda item: BoundedRepr(200, context).format_value(item, depth + 1))

    def _format_leaf(self, text: str) -> str:
        """Redact and truncate `text`, and subtract its length from `remaining_characters`."""
        max_length = max(self.remaining_characters, 80)
        self.is_truncated |= len(text) > max_length
        text = self.context.truncate(self.context.redact(text), max_length, "a long item is cut")
        self.remaining_characters -= len(text) + 2
        return text

    def _join_items(self, brackets: str, items: Iterator[str], item_count: int) -> str:
        """Consume `items` while characters remain, and join them inside the two characters of `brackets`."""
        self.remaining_characters -= 4
        texts = []
        while self.remaining_characters > 0 and (text := next(items, None)) is not None:
            texts.append(text)
        if len(texts) < item_count:
            self.is_truncated = True
            self.context.add_omission(item_count - len(texts), "item", total=item_count)
            texts.append(f"… {item_count - len(texts):,} more of {item_count:,} left out")
        return brackets[0] + ", ".join(texts) + brackets[1]


def _is_incomplete_repr(value: Any, text: str) -> bool:
    """Return whether `text`, the `repr` of `value`, is the default one, or abbreviates an array or a table."""
    value_type: Any = type(value)
    if value_type.__repr__ is object.__repr__:
        return value_type is not object
    if "..." in text or "…" in text:
        return any(map(_is_array, [value, *getattr(value, "__dict__", {}).values()]))
    return text.startswith("<") and text.endswith(">") and _is_array(value)  # A summary, as of a sparse matrix.


def _is_array(value: Any) -> bool:
    library = type(value).__module__.partition(".")[0]
    return isinstance(value, Sized) and (library in _ARRAY_LIBRARIES or hasattr(type(value), "shape"))


def get_extra_fields(value: Any) -> dict[str, Any]:
    """Return the undeclared fields of a pydantic model with `extra="allow"`, or {} for any other value."""
    return (value.model_extra or {}) if is_library_instance(value, "pydantic.main", "BaseModel") else {}


def get_field_names(value: Any) -> list[str]:
    """Return the fields in the `repr` of a dataclass, pydantic model or named tuple, or [] for any other value."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value) if field.repr]
    if is_library_instance(value, "pydantic.main", "BaseModel"):
        return [name for name, field in type(value).model_fields.items() if field.repr]
    return list(value._fields) if isinstance(value, tuple) and hasattr(value, "_fields") else []
