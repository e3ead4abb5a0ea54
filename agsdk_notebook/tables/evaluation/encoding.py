"""The encoding of label columns as integers, in which equivalent spellings such as "Yes " and True are equal."""

import contextlib
import dataclasses
import datetime
import enum
import numbers
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pydantic
from numpy.typing import NDArray

from agsdk_notebook.errors import InputError
from agsdk_notebook.tables.evaluation.inputs import LabelColumn

#: The code of a row that has no ground truth or no answer.
MISSING = -1
#: The label of a row for which the model answered null.
_NULL_LABEL = "none"
_BOOLEAN_LABELS = {"true": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "n": 0.0}
_COLLECTION_TYPES = (list, tuple, set, frozenset, np.ndarray)


class LabelEncoding:
    """A code for each distinct value of some columns. In a multi-label field, a value is a set of labels.

    Strings are parsed as lists, dates or numbers if any other value has that type. Equivalent values take the first
    spelling that occurs. The constructor raises `InputError` for a value that is not a label or a list of labels.
    """

    def __init__(self, columns: Sequence[LabelColumn]) -> None:
        factorizations = list(map(_factorize_column, columns))
        distinct_values = [value for _, values in factorizations for value in values]
        self.is_multi_label = any(isinstance(value, tuple) for value in distinct_values)
        items = [item for value in distinct_values for item in (value if isinstance(value, tuple) else [value])]
        self._has_dates = any(isinstance(item, datetime.date) for item in items)
        self._has_numbers = any(isinstance(item, numbers.Number) for item in items)
        #: The labels that only their exact spelling matches.
        self._exact_labels: set[str] = set()
        for column in columns:
            self._exact_labels |= self._find_ambiguous_categories(column)
        self._label_numbers: dict[object, int] = {}
        self._codes_by_labels: dict[frozenset[int], int] = {}
        #: The spelling of each label, by its number.
        self.labels: list[Any] = []
        #: The label numbers of each value, by its code.
        self.label_sets: list[frozenset[int]] = []
        #: For each column, the code of each row.
        self.codes: list[NDArray[np.intp]] = []
        for column, (positions, values) in zip(columns, factorizations, strict=True):
            # The position of a missing value is -1, which selects the last item.
            codes = np.array([*map(self._encode_value, values), MISSING])[positions]
            if column.is_answered is not None:
                if (is_null := column.is_answered & (codes == MISSING)).any():
                    codes[is_null] = self._encode_value(_NULL_LABEL)
                codes[~column.is_answered] = MISSING
            self.codes.append(codes)

    def format_value(self, code: int) -> str:
        labels = [self.labels[number] for number in sorted(self.label_sets[code])]
        return str(labels if self.is_multi_label else labels[0])

    def number_label(self, label: Any) -> int:
        """Return the number of `label`, and add it to `labels` if it is new."""
        number = self._label_numbers.setdefault(self._normalize_label(label), len(self.labels))
        if number == len(self.labels):
            self.labels.append(label.strip() if isinstance(label, str) else label)
        return number

    def _find_ambiguous_categories(self, column: LabelColumn) -> set[str]:
        """Return the categories of a column of answers that normalization would merge, such as "N" and "0"."""
        if column.parameter == "truth" or not isinstance(column.values.dtype, pd.CategoricalDtype):
            return set()
        keys = {str(label).strip(): self._normalize_label(label) for label in column.values.dtype.categories}
        key_counts = Counter(keys.values())
        return {label for label, key in keys.items() if key_counts[key] > 1}

    def _encode_value(self, value: Any) -> int:
        if _is_missing(value):
            return MISSING
        items = value if isinstance(value, tuple) else [value]
        if self.is_multi_label and isinstance(value, str):  # A CSV file has "a, b" or "['a', 'b']".
            items = [item.strip(" '\"") for item in re.split(r"[,;|]", value.strip("[](){} "))]
        label_set = frozenset(self.number_label(item) for item in items if not _is_missing(item))
        code = self._codes_by_labels.setdefault(label_set, len(self.label_sets))
        if code == len(self.label_sets):
            self.label_sets.append(label_set)
        return code

    def _normalize_label(self, label: Any) -> object:
        if (spelling := str(label).strip()) in self._exact_labels:
            return (spelling,)
        if self._has_dates and not pd.isna(date := pd.to_datetime(str(label), errors="coerce", utc=True)):
            return date
        text = " ".join(str(label).split()).casefold().removesuffix(".")
        if text in _BOOLEAN_LABELS:
            return _BOOLEAN_LABELS[text]
        with contextlib.suppress(ValueError):
            if text.isdecimal():
                return int(text)
            if self._has_numbers:
                return float(text)
        return text


def count_pairs(first_codes: NDArray[np.intp], second_codes: NDArray[np.intp]) -> list[tuple[int, int, int]]:
    """Return each distinct pair of codes with its number of rows."""
    base = int(second_codes.max(initial=0)) + 2
    keys, counts = np.unique((first_codes + 1) * base + second_codes + 1, return_counts=True)
    return list(zip((keys // base - 1).tolist(), (keys % base - 1).tolist(), counts.tolist(), strict=True))


def _factorize_column(column: LabelColumn) -> tuple[NDArray[np.intp], list[Any]]:
    """Return the distinct values of `column`, with collections as tuples, after each row's position among them."""
    values = column.values
    try:
        if values.dtype.kind == "O" and not isinstance(values.dtype, pd.CategoricalDtype | pd.StringDtype):
            values = pd.Series(
                [tuple(value) if isinstance(value, _COLLECTION_TYPES) else value for value in values.tolist()],
                dtype="object",
            )
        positions, distinct_values = pd.factorize(values)
        return positions, list(map(_convert_value, distinct_values.tolist()))
    except TypeError:
        raise InputError(
            f"{column.parameter} has nested values, such as dicts, which cannot be scored. "
            "Pass a label or a list of labels for each row."
        ) from None


def _convert_value(value: Any) -> Any:
    """Return `value` with enums as their values and NumPy scalars as built-in ones. Raise `TypeError` for a record."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, pydantic.BaseModel) or dataclasses.is_dataclass(value):
        raise TypeError
    if isinstance(value, tuple):
        return tuple(map(_convert_value, value))
    return value.item() if isinstance(value, np.number | np.bool_) else value


def _is_missing(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else bool(pd.api.types.is_scalar(value) and pd.isna(value))
