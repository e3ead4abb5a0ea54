"""The result DataFrame of `--each`, with one typed column per field of the output schema."""

import dataclasses
import enum
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import pandas as pd
import pydantic

from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.providers.structured_output import OutputSchema
from agsdk_notebook.text import replace_surrogates

#: The columns that an operator or an option adds to a result, beside those that hold answers.
EXTRA_COLUMNS = ("error", "agrees", "agreement", "tool_calls", "similarity", "candidates")
_DTYPES = {"integer": "Int64", "number": "Float64", "boolean": "boolean", "string": "string"}


class ResultColumns:
    """The result columns for a schema: one per field, or a single `answer` column if the schema has no fields."""

    def __init__(self, schema: OutputSchema | None) -> None:
        self._definitions: Json = schema.json_schema.get("$defs", {}) if schema else {}
        properties = schema.json_schema.get("properties") if schema else None
        self._is_single_column = not (schema and properties) or schema.is_wrapped
        self._fields: Json = properties or {"answer": {} if schema else {"type": "string"}}
        if schema and not self._is_single_column and not isinstance(schema.definition, dict):
            # Columns have the fields' names, not their aliases.
            unaliased_schema = pydantic.TypeAdapter(schema.definition).json_schema(by_alias=False)
            self._fields = unaliased_schema.get("properties") or self._fields
        self.names = list(self._fields)
        self.categorical_names = [name for name in self.names if self._is_categorical(self._fields[name])]
        self.reserve_name("error", "--each")

    def reserve_name(self, name: str, flag: str) -> None:
        """Raise `InputError` if the schema has a field `name`, which is a column that `flag` adds."""
        if name in self._fields:
            raise InputError(f"The schema has a field named {name!r}, a column that {flag} reserves. Rename the field.")

    def to_record(self, answer: Any) -> Mapping[str, Any]:
        """Return the value of each field of `answer`."""
        return {"answer": answer} if self._is_single_column else _get_field_values(answer)

    def check_scorable(self, name: str) -> None:
        """Raise `InputError` if the field `name` can hold anything but a label or a list of labels."""
        if self._is_nested(self._fields[name]):
            raise InputError(
                f"--truth (truth=) cannot score the field {name!r}, because it has nested objects or lists. "
                "Score a field that is a label or a list of labels, such as list[Literal[…]]."
            )

    def _is_nested(self, field_schema: Json | bool, *, is_item: bool = False) -> bool:
        schema = _as_dict(field_schema)
        schema = _as_dict(self._definitions.get(schema.get("$ref", "").rpartition("/")[2], schema))
        declared_type = schema.get("type")
        json_types = declared_type if isinstance(declared_type, list) else [declared_type]
        if "object" in json_types or ("array" in json_types and is_item):
            return True
        if "array" in json_types:
            return self._is_nested(schema.get("items", {}), is_item=True)
        alternatives = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
        return any(self._is_nested(alternative, is_item=is_item) for alternative in alternatives)

    def build_frame(self, answers: Sequence[Any], errors: Sequence[Any], index: "pd.Index[Any]") -> pd.DataFrame:
        """Return one row per answer, with the schema's columns and an `error` column."""
        records = list(map(self.to_record, answers))
        columns = {
            name: self._build_column([record.get(name) for record in records], field_schema)
            for name, field_schema in self._fields.items()
        }
        errors = [error and replace_surrogates(error) for error in errors]  # An error may quote a file's name.
        return pd.DataFrame(columns | {"error": pd.Series(errors, dtype="string")}).set_axis(index)

    def _list_alternatives(self, field_schema: Json) -> list[Json]:
        """Return the members of a union other than null, or `field_schema` alone, with references resolved."""
        alternatives = map(_as_dict, _as_dict(field_schema).get("anyOf", [field_schema]))
        return [
            _as_dict(self._definitions.get(alternative.get("$ref", "").rpartition("/")[2], alternative))
            for alternative in alternatives
            if alternative.get("type") != "null"
        ]

    def _is_categorical(self, field_schema: Json, *, allow_list: bool = True) -> bool:
        """Return whether a field is a `Literal`, an `Enum`, a `bool`, or a list or union of those."""
        return all(
            alternative.keys() & {"enum", "const"}
            or _get_json_types(alternative) == {"boolean"}
            or (allow_list and self._is_categorical(alternative.get("items", {}), allow_list=False))
            for alternative in self._list_alternatives(field_schema)
        )

    def _build_column(self, values: list[Any], field_schema: Json) -> "pd.Series[Any]":
        """Return `values` with the dtype for `field_schema`, or with the object dtype if they do not fit it."""
        alternatives = self._list_alternatives(field_schema)
        field_schema = alternatives[0] if len(alternatives) == 1 else {}
        values = list(map(to_storable, values))
        json_types = _get_json_types(field_schema)
        try:
            if "enum" in field_schema:
                categories = dict.fromkeys([*field_schema["enum"], *values])  # A validator may return other values.
                return pd.Series(pd.Categorical(values, [category for category in categories if category is not None]))
            if field_schema.get("format") in ("date", "date-time"):
                return pd.Series(pd.to_datetime(values))
            dtype = _DTYPES.get(str(json_types.pop()), "object") if len(json_types) == 1 else "object"
            return pd.Series(values, dtype=dtype)
        except (ValueError, TypeError, OverflowError):  # Mixed time zones, or integers over 64 bits.
            return pd.Series(values, dtype="object")


def _get_json_types(schema: Json) -> set[object]:
    declared_type = schema.get("type")
    return set(declared_type if isinstance(declared_type, list) else [declared_type]) - {"null"}


def _as_dict(schema: Json | bool) -> Json:
    """Return `schema`, or an empty schema for the boolean schemas that JSON Schema allows."""
    return schema if isinstance(schema, dict) else {}


def to_storable(value: Any) -> Any:
    """Return `value` with models as dicts, collections as lists and enums as values, which Parquet and JSON support."""
    if type(value) in (str, int, float, bool):
        return value
    if isinstance(value, enum.Enum):
        return to_storable(value.value)
    if isinstance(value, pydantic.RootModel):
        return to_storable(value.root)
    if isinstance(value, dict | pydantic.BaseModel) or dataclasses.is_dataclass(value):
        return {to_storable(name): to_storable(item) for name, item in _get_field_values(value).items()}
    if isinstance(value, set | frozenset):
        return sorted(map(to_storable, value), key=str)
    if isinstance(value, list | tuple | deque):
        return list(map(to_storable, value))
    return str(value) if isinstance(value, uuid.UUID | PurePath | pydantic.AnyUrl) else value


def unwrap_model(answer: Any) -> Any:
    """Return the field values of a pydantic model, which take a third of its memory. Return other answers unchanged."""
    is_model = isinstance(answer, pydantic.BaseModel) and not isinstance(answer, pydantic.RootModel)
    return _get_field_values(answer) if is_model else answer


def _get_field_values(answer: Any) -> Mapping[str, Any]:
    if isinstance(answer, dict):
        return answer
    if isinstance(answer, pydantic.BaseModel):
        # A copy for each of 200,000 rows would take 40 MB.
        return vars(answer) | answer.model_extra if answer.model_extra else vars(answer)
    if dataclasses.is_dataclass(answer):
        return {field.name: getattr(answer, field.name) for field in dataclasses.fields(answer)}
    return answer or {}
