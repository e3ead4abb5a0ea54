"""Structured output: the JSON schema that is sent to the model, and validation of the reply."""

import contextlib
import copy
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, Self

import pydantic

from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json, Text
from agsdk_notebook.providers.quotes import validate_quote
from agsdk_notebook.text import to_single_line

#: The start of an object or an array. Within a line of prose, `[1]` and `row["text"]` do not match.
_VALUE_START_PATTERN = re.compile(r'\{|^[ \t]*\[|(?<![\w\]])\[(?=\s*["{\[])', re.MULTILINE)
_STRING_OR_BRACKET_PATTERN = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[][{}]')
_CODE_FENCE_PATTERN = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)
#: Parses and validates JSON text, given pydantic's validation context.
_ValidateFunction = Callable[[str, Json | None], Any]


class ValidatorError(ValueError):
    """A reply has the shape of the schema, but a validator function rejects it."""


class OutputSchema:
    """The schema of an answer: a pydantic model, a dataclass, another type that pydantic supports, or a JSON schema."""

    def __init__(self, definition: Any, *, allow_quotes: bool = False) -> None:
        """Compile `definition`. Raise `InputError` if it is invalid, or has a `Quote` without `allow_quotes`."""
        self.definition = definition
        self._get_context: Callable[[], Json | None] = lambda: None
        compile_schema = _compile_json_schema if isinstance(definition, dict) else _compile_type
        try:
            schema, self._validate, context_validators = compile_schema(definition)
            schema = replace_non_finite_numbers(schema)
        except Exception as error:
            raise InputError(
                f"{to_single_line(repr(definition), 60)} is not a usable schema ({to_single_line(str(error), 160)}). "
                "Give a pydantic model, a dataclass or a JSON-schema dict."
            ) from None
        self.has_quotes = validate_quote in context_validators
        #: Whether one of the user's validators takes `info`, and so may read the validation context.
        self.has_context_validators = any(validator is not validate_quote for validator in context_validators)
        if self.has_quotes and not allow_quotes:
            raise InputError(
                "The schema has a Quote, which is checked against a row's text and so requires --each (chat.each). "
                "Pass the text as a row, or declare the field as str."
            )
        #: Providers require an object at the root, so any other type is wrapped as {"answer": …}.
        self.is_wrapped = schema.get("type") != "object" and "properties" not in _resolve_root_reference(schema)
        if self.is_wrapped:  # The wrapper is part of replay keys.
            definitions: Json = {name: schema[name] for name in ("$defs", "definitions") if name in schema}
            answer_schema = {name: value for name, value in schema.items() if name not in definitions}
            schema = {"type": "object", "properties": {"answer": answer_schema}, "required": ["answer"], **definitions}
        self.json_schema: Json = {**schema, **_resolve_root_reference(schema)}
        self.json_schema.pop("$ref", None)
        self.instruction = Text(format_schema_instruction(self.json_schema), ("schema", json.dumps(self.json_schema)))

    def with_context(self, get_context: Callable[[], Json]) -> Self:
        """Return a copy that calls `get_context` for each reply, and passes the result to validators in `info`."""
        schema = copy.copy(self)
        schema._get_context = get_context
        return schema

    def with_conversion(self, convert: Callable[[Any], Any]) -> Self:
        """Return a copy that applies `convert` to each validated value."""
        schema = copy.copy(self)
        schema._validate = lambda text, context: convert(self._validate(text, context))
        return schema

    def parse_reply(self, text: str) -> Any:
        """Return the validated value in `text`, or raise a `ValueError` whose message is sent to the model."""
        return self.validate_json(self.extract_json(text))

    def extract_json(self, reply: str) -> str:
        """Return the JSON in `reply`, without surrounding prose, a code fence or the "answer" wrapper.

        Raise `ValueError` if `reply` has no JSON value, or several that could be the answer.
        """
        try:
            values = _find_json_values(reply.strip())
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None
        property_names = self.json_schema.get("properties", {}).keys()
        matching_texts = [text for text, value in values.items() if isinstance(value, dict) and property_names & value]
        text, *other_texts = matching_texts or values
        value = values[text]
        if any(values[other_text] != value for other_text in other_texts):
            raise ValueError(f"the reply has {len(other_texts) + 1} JSON values instead of one")
        if self.is_wrapped:
            return json.dumps(value["answer"] if matching_texts else value)
        return json.dumps(value[0]) if isinstance(value, list) and len(value) == 1 else text

    def validate_json(self, text: str) -> Any:
        """Return the value that `text` encodes. Raise `ValueError` if it does not match the schema."""
        try:
            return self._validate(text, self._get_context())
        except pydantic.ValidationError as error:
            messages = (f"{'.'.join(map(str, item['loc'])) or 'reply'}: {item['msg']}" for item in error.errors())
            has_valid_shape = all(item["type"] in ("value_error", "assertion_error") for item in error.errors())
            raise (ValidatorError if has_valid_shape else ValueError)("; ".join(messages)) from None
        except ValueError:
            raise
        except Exception as error:  # A user's validator may raise any type, such as KeyError from a failed lookup.
            raise ValidatorError(f"checking it raised {error!r}") from None


def format_schema_instruction(json_schema: Json) -> str:
    """Return the text that follows a prompt to request an answer in `json_schema`."""
    return f"\n\nReply with only a JSON object that fits this schema:\n{json.dumps(json_schema, ensure_ascii=False)}"


def replace_non_finite_numbers(schema: Json) -> Json:
    """Replace NaN and infinity in `schema` with None. As defaults, they would make the request invalid JSON."""
    finite_schema: Json = json.loads(json.dumps(schema), parse_constant=lambda _: None)
    return finite_schema


def _find_json_values(reply: str) -> dict[str, Any]:
    """Return the top-level JSON values in `reply` by their text. Raise `ValueError` if there are none."""
    try:
        return {reply: json.loads(reply)}
    except ValueError:
        spans = list(_iter_bracketed_spans(reply))
    fenced_texts = [text.strip() for text in _CODE_FENCE_PATTERN.findall(reply)]
    values = {}
    for text in (*spans, *fenced_texts):
        with contextlib.suppress(ValueError):
            values[text] = json.loads(text)
    if not values:
        json.loads(max(spans, key=len, default=reply))  # Raises the syntax error that the model must correct.
    return values


def _iter_bracketed_spans(text: str) -> Iterator[str]:
    """Yield the outermost bracketed spans of `text`, so that a part of malformed JSON is never taken for the answer."""
    end_index = 0
    while start := _VALUE_START_PATTERN.search(text, end_index):
        depth = 0
        end_index = len(text)
        for token in _STRING_OR_BRACKET_PATTERN.finditer(text, start.start()):
            if token[0] in "[{":
                depth += 1
            elif token[0] in "]}":
                depth -= 1
            if depth == 0:
                end_index = token.end()
                break
        yield text[start.start() : end_index].strip()


def _resolve_root_reference(schema: Json) -> Json:
    """Return the definition that a root `$ref` names, as in the schema of a recursive model, or else `schema`."""
    definition_name = schema.get("$ref", "").rpartition("/")[2]
    root_schema: Json = schema.get("$defs", {}).get(definition_name, schema)
    return root_schema


def _compile_type(value_type: Any) -> tuple[Json, _ValidateFunction, list[object]]:
    """Return the JSON schema of `value_type`, its validation function, and its validators that take `info`."""
    if value_type is None or isinstance(value_type, str | pydantic.BaseModel):
        raise TypeError("it is a value, not a type")
    adapter = pydantic.TypeAdapter(value_type)

    def validate_json(text: str, context: Json | None) -> Any:
        return adapter.validate_json(text, context=context)

    return adapter.json_schema(), validate_json, list(_iter_context_validators(adapter.core_schema))


def _iter_context_validators(core_schema: Any) -> Iterator[object]:
    """Yield each validator function in pydantic's `core_schema` that takes a `ValidationInfo`."""
    if isinstance(core_schema, dict):
        if core_schema.get("type") == "with-info":
            yield core_schema.get("function")
        yield from _iter_context_validators(list(core_schema.values()))
    elif isinstance(core_schema, list | tuple):
        for child in core_schema:
            yield from _iter_context_validators(child)


def _compile_json_schema(schema: Json) -> tuple[Json, _ValidateFunction, list[object]]:
    """Return the checked `schema`, its validation function, and an empty list of validators."""
    import jsonschema
    import referencing

    validator_class = jsonschema.validators.validator_for(schema)
    validator_class.check_schema(schema)
    if not schema.keys() & {"type", "properties", "enum", "anyOf", "oneOf", "allOf", "$ref", "const"}:
        raise TypeError('it has no "type" or "properties"')
    if re.search(r'"\$ref": "[^#]', json.dumps(schema)):
        raise TypeError("a $ref may only point inside the schema")
    validator = validator_class(schema, registry=referencing.Registry())
    if "properties" in schema:
        schema = {"type": "object", **schema}
        validator = validator.evolve(schema=schema)

    def validate_json(text: str, context: Json | None) -> Any:
        value = json.loads(text)
        if error := jsonschema.exceptions.best_match(validator.iter_errors(value)):
            raise ValueError(f"{error.json_path}: {error.message}")
        return value

    return schema, validate_json, []
