"""Conversion of a JSON schema to the strict subset that a provider can enforce.

The reply is always validated against the full schema.
"""

import re
from typing import Any

from agsdk_notebook.messages import Json
from agsdk_notebook.providers.catalog import get_base_name
from agsdk_notebook.providers.model import Model

_SUPPORTED_KEYWORDS = ("type", "description", "title", "required", "enum", "const")
_SUPPORTED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")
_BOUND_KEYWORDS = ("minimum", "maximum", "minItems", "maxItems")
#: The keywords that the conversion rewrites, or that constrain nothing.
_LOSSLESS_KEYWORDS = ("anyOf", "items", "properties", "additionalProperties", "$defs", "definitions", "$schema")
_MAX_GPT_ENUM_VALUES = 1000


class _UnsupportedSchemaError(Exception):
    pass


def to_enforced_schema(model: Model, schema: Json) -> Json | None:
    """Return the strict form of `schema` if the provider of `model` shows and enforces all of it, else None."""
    family = re.match(r"claude|gemini|gpt-(?=\d)|chatgpt|o[134]\b", get_base_name(model.name))
    if not (family and model.service.is_hosted and model.traits.supports_schema):
        return None
    if family[0] == "claude" or model.protocol == "messages":
        return to_strict_schema(schema, is_lossless=True)
    return to_strict_schema(schema, _BOUND_KEYWORDS, is_lossless=True, is_gpt=family[0] != "gemini")


def drop_generated_titles(schema: Any, name: str = "") -> Any:
    """Return `schema` without the titles that pydantic derives from the name of a field or, as `name`, of a class."""
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    if node.get("title") in (name, name.title().replace("_", " ").strip()):
        del node["title"]
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs", "definitions"):
            node[keyword] = {
                child_name: drop_generated_titles(child, child_name) for child_name, child in value.items()
            }
        elif keyword in ("anyOf", "oneOf", "allOf"):
            node[keyword] = list(map(drop_generated_titles, value))
        elif keyword == "items":
            node[keyword] = drop_generated_titles(value)
    return node


def to_strict_schema(
    schema: Json, extra_keywords: tuple[str, ...] = (), *, is_lossless: bool = False, is_gpt: bool = False
) -> Json | None:
    """Return the strict form of `schema`, with references inlined. It keeps Claude's keywords and `extra_keywords`.

    Return None if that form would reject valid answers, as for recursion, a free-form value or a mapping. Also return
    None with `is_lossless` if it would omit a constraint, and with `is_gpt` if OpenAI's strict mode would reject it.
    """
    keywords = (*_SUPPORTED_KEYWORDS, *extra_keywords)
    definitions = {
        f"#/{section}/{name}": definition
        for section in ("$defs", "definitions")
        for name, definition in schema.get(section, {}).items()
    }

    def convert_node(node: object, parent_references: tuple[str, ...]) -> Json:
        if not isinstance(node, dict):
            raise _UnsupportedSchemaError
        if reference := node.get("$ref"):
            if reference in parent_references:
                raise _UnsupportedSchemaError
            definition = definitions.get(reference)
            if isinstance(definition, dict):
                siblings = {keyword: value for keyword, value in node.items() if keyword != "$ref"}
                if "description" in siblings and "description" in definition:
                    siblings["description"] += f"\n{definition['description']}"
                definition = definition | siblings
            return convert_node(definition, (*parent_references, reference))
        strict_node = {keyword: node[keyword] for keyword in keywords if keyword in node}
        if variants := node.get("anyOf") or node.get("oneOf"):
            strict_node["anyOf"] = [convert_node(variant, parent_references) for variant in variants]
        if node.get("format") in _SUPPORTED_FORMATS:
            strict_node["format"] = node["format"]
        types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
        if "array" in types:
            strict_node["items"] = convert_node(node.get("items"), parent_references)
        if "object" in types:
            if not node.get("properties") or node.get("additionalProperties") or "patternProperties" in node:
                raise _UnsupportedSchemaError
            strict_node["properties"] = {
                name: convert_node(child, parent_references) for name, child in node["properties"].items()
            }
            strict_node["additionalProperties"] = False
        is_constrained = strict_node.keys() & {"type", "anyOf", "enum", "const"}
        if not is_constrained or not all(map(_is_scalar, strict_node.get("enum", ()))):
            raise _UnsupportedSchemaError
        if is_lossless and node.keys() - strict_node.keys() - {*_LOSSLESS_KEYWORDS, "default"}:
            raise _UnsupportedSchemaError
        if is_gpt and not _is_valid_for_gpt(strict_node):
            raise _UnsupportedSchemaError
        return strict_node

    try:
        return convert_node(schema, ())
    except _UnsupportedSchemaError:
        return None


def _is_valid_for_gpt(node: Json) -> bool:
    return (
        bool(node.keys() & {"type", "anyOf"})
        and set(node.get("required", ())) == set(node.get("properties", ()))
        and node.get("format") != "uri"
        and len(node.get("enum", ())) <= _MAX_GPT_ENUM_VALUES
    )


def _is_scalar(value: object) -> bool:
    return not isinstance(value, dict | list)
