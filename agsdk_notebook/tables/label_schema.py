"""The fields that `%agent label` asks for, and the hashes that key a label.

The hashes are stored in label files, so their input must not change.
"""

import contextlib
import hashlib
import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.providers.structured_output import OutputSchema
from agsdk_notebook.tables.result_frame import ResultColumns

_NUMBER = re.compile(r"[+-]?(\d{1,30}(\.\d{0,40})?|\.\d{1,40})([eE][+-]?\d{1,3})?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


@dataclass(frozen=True)
class LabelField:
    name: str
    description: str
    choices: list[Any]
    #: The allowed lengths of a list field. None for a field with one value.
    list_lengths: range | None

    @property
    def is_list(self) -> bool:
        return self.list_lengths is not None

    def accepts(self, value: object) -> bool:
        if self.is_list:
            return isinstance(value, list) and all(item in self.choices for item in value)
        return value in self.choices


class LabelSchema:
    """A schema in which each field has a fixed set of choices. It has the columns and dtypes of `--each`."""

    def __init__(self, definition: object) -> None:
        """Raise `InputError` if `definition` is invalid or has a field of another type."""
        schema = OutputSchema(definition, allow_quotes=True)
        self._columns = ResultColumns(schema)
        self._is_wrapped = schema.is_wrapped
        self._definitions = schema.json_schema.get("$defs", {})
        field_schemas = (schema.json_schema.get("properties") or {"answer": {}}).values()
        self.fields = list(map(self._parse_field, self._columns.names, field_schemas))
        # Descriptions, class names and the order of fields and choices do not affect the hash.
        self.hash = _hash_json(
            {field.name: [field.is_list, sorted(map(json.dumps, field.choices))] for field in self.fields}
        )

    def build_arrays(self, label_rows: list[Json]) -> dict[str, Any]:
        """Return a pandas array for each field, with one item for each of `label_rows`."""
        answers = [labels["answer"] for labels in label_rows] if self._is_wrapped else label_rows
        frame = self._columns.build_frame(answers, [None] * len(answers), pd.RangeIndex(len(answers)))
        return {field.name: frame[field.name].array for field in self.fields}

    def _parse_field(self, name: str, field_schema: object) -> LabelField:
        schema = self._resolve_reference(field_schema)
        is_list = schema.get("type") == "array"
        choices: list[Any] = []
        match self._resolve_reference(schema.get("items")) if is_list else schema:
            case {"enum": list(values)}:
                choices = values
            case {"const": value}:
                choices = [value]
            case {"type": "boolean"}:
                choices = [True, False]
        if not choices or not all(isinstance(choice, str | int | float) for choice in choices):
            raise InputError(
                f"The field {name!r} cannot be labelled: its type must be a Literal, an Enum, bool or a list of one "
                "of those, without None. Change its type, or pass a schema without it."
            )
        lengths = range(schema.get("minItems", 0), schema.get("maxItems", len(choices)) + 1)
        return LabelField(name, schema.get("description", ""), choices, lengths if is_list else None)

    def _resolve_reference(self, schema: object) -> Json:
        if not isinstance(schema, dict):
            return {}
        return {**self._definitions.get(schema.get("$ref", "").rpartition("/")[2], {}), **schema}


def hash_row(row: dict[str, str]) -> str:
    """Return a hash of the texts in `row` that is independent of the column order and of the dtypes."""
    return _hash_json({name: _normalize_text(text) for name, text in row.items()})


def _normalize_text(text: str) -> str:
    """Return one spelling for the texts of a value before and after a round trip through a file, such as 1 and 1.0."""
    text = text.replace("\r\n", "\n").strip()
    if _NUMBER.fullmatch(text):
        number = Decimal(text)
        # Single precision, because a reload may change a float's width, and `read_csv` its last digits.
        return str(int(number)) if number == int(number) else f"{float(np.float32(text)):.9g}"
    if _ISO_DATE.match(text):
        with contextlib.suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(text)
            return (time.astimezone(UTC) if time.tzinfo else time).isoformat()
    return text.lower() if text.lower() in ("true", "false") else text


def _hash_json(value: Json) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
