"""Fast JSON serialization, for the request and the reply of each table row."""

import json

import pydantic_core


def to_compact_json(value: object, *, ensure_ascii: bool = True) -> str:
    """Serialize JSON data without whitespace."""
    try:
        return pydantic_core.to_json(value, ensure_ascii=ensure_ascii).decode()
    except ValueError:  # Only `json` accepts a lone surrogate or very deep nesting.
        return json.dumps(value, ensure_ascii=ensure_ascii, separators=(",", ":"), default=str)
