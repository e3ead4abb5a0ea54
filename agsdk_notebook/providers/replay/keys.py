"""Replay cache keys: a hash of the parts of a request that the user chose, without our own prompt text.

Every string and list structure in this module is hashed into stored keys. Do not change them.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import assert_never

from agsdk_notebook.messages import (
    Media,
    Message,
    Part,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
    cache_per_message,
    get_key_text,
)

#: A change to `RequestHasher` invalidates users' caches, unless the old keys are also looked up. A test pins
#: the digest.
KEY_VERSION = 2
_encode_sorted = json.JSONEncoder(sort_keys=True).encode


class RequestHasher:
    """Computes the versioned hashes of requests. `model_identity` is JSON data for the model and its settings."""

    def __init__(self, model_identity: object) -> None:
        self._model_identity = model_identity
        #: The last request's fields other than its messages, which all rows of a job share, and their JSON.
        self._shared_fields: tuple[object, ...] = ()
        self._prefix = ""
        self._suffix = ""

    def compute_digest(self, request: Request) -> str:
        # This is the text of `json.dumps(..., sort_keys=True)`, assembled so that it can reuse the JSON of its parts.
        shared_fields = (request.instructions, request.appendix, request.tools, request.schema, request.provider_data)
        if shared_fields != self._shared_fields or request.provider_data:
            self._shared_fields = shared_fields
            instructions = [request.instructions, request.appendix]
            self._prefix = _encode_sorted({"instructions": instructions, **get_tools_key(request)})[:-1]
            self._suffix = _encode_sorted(
                {"model": self._model_identity, "opaque": request.provider_data, "schema": request.schema}
            )[1:]
        text = f'{self._prefix}, "messages": {serialize_message_keys(request.messages)}, {self._suffix}'
        return f"{KEY_VERSION}:{hash_text(text)}"


def compute_request_digest(model_identity: object, request: Request) -> str:
    return RequestHasher(model_identity).compute_digest(request)


def get_legacy_request(request: Request) -> Request | None:
    """Return `request` as release 0.2.0 built it, or None if that has the same digest."""
    if not any(map(_get_legacy_parts, request.messages)):
        return None
    messages = (message.with_parts(_get_legacy_parts(message) or message.parts) for message in request.messages)
    return replace(request, messages=tuple(messages))


@cache_per_message
def _get_legacy_parts(message: Message) -> tuple[Part, ...]:
    """Return the parts of `message`, each replaced by its `legacy_part`, or () if none has one."""
    parts = tuple(getattr(part, "legacy_part", None) or part for part in message.parts)
    return () if parts == message.parts else parts


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def serialize_message_keys(messages: Iterable[Message]) -> str:
    """Return a JSON array with the key data of each of `messages`."""
    return f"[{', '.join(map(_serialize_message_key, messages))}]"


def get_tools_key(request: Request) -> dict[str, object]:
    """Return the key data of the request's tools. It omits the descriptions of built-in and default tools."""
    tools = request.tools
    return {
        "functions": {
            tool.name: [tool.description, tool.parameters] for tool in tools if tool.origin in ("function", "mcp")
        },
        "builtins": sorted(tool.name for tool in tools if tool.origin == "builtin"),
        "has default tools": any(tool.origin == "default" for tool in tools),
    }


@cache_per_message
def _serialize_message_key(message: Message) -> str:
    """Return the key data of `message` as JSON. Adjacent texts are joined, so that part boundaries do not matter."""
    items: list[object] = [[message.role]]
    for part in message.parts:
        part_key = get_part_key(part)
        previous_key = items[-1]
        if isinstance(part_key, str) and isinstance(previous_key, str):
            items[-1] = previous_key + part_key
        elif part_key:
            items.append(part_key)
    return _encode_sorted(items)


def get_part_key(part: Part) -> object:
    """Return the key data of `part`, or None for reasoning, which is not part of the key."""
    match part:
        case Text():
            return part.key_parts or get_key_text(part)
        case Reasoning():
            return None
        case Media():
            return ["media", part.canonical_mime_type, part.digest]
        case ToolCall():
            return ["call", part.name, part.arguments]
        case ToolResult():
            media_keys = list(map(get_part_key, part.media))
            return ["result", part.name, part.is_error, part.key_parts or get_key_text(part), media_keys]
        case _:
            assert_never(part)
