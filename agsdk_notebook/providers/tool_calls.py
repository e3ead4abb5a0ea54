"""Parsing of tool call arguments, and normalization of one provider's tool calls for a stricter provider."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from agsdk_notebook.errors import ModelError
from agsdk_notebook.messages import Json, Message, Part, Request, Text, ToolCall, ToolResult
from agsdk_notebook.text import join_surrogate_pairs, to_single_line

#: Redaction and serialization recurse over the arguments, and must stay within Python's recursion limit.
_MAX_ARGUMENT_DEPTH = 100


def parse_arguments(tool_name: str, text: str) -> Json:
    """Parse a tool call's arguments. Raise `ModelError` unless `text` is blank or a JSON object."""
    try:
        return {**json.loads(join_surrogate_pairs(text).strip() or "{}")}
    except (ValueError, TypeError, RecursionError):
        raise ModelError(
            f"The model called {tool_name} with arguments that are not a JSON object "
            f"({to_single_line(text, 80)}). Ask again, or use a stronger model."
        ) from None


def check_argument_depth(call: ToolCall) -> None:
    """Raise `ModelError` if the arguments of `call` are nested more than `_MAX_ARGUMENT_DEPTH` levels deep."""
    values: list[object] = [call.arguments]
    for _ in range(_MAX_ARGUMENT_DEPTH):
        containers = [value for value in values if isinstance(value, dict | list)]
        if not containers:
            return
        values = [item for value in containers for item in (value.values() if isinstance(value, dict) else value)]
    raise ModelError(
        f"The model called {call.name} with arguments that are nested over {_MAX_ARGUMENT_DEPTH} levels deep. "
        "Ask again, or use a stronger model."
    )


def normalize_call_ids(messages: Sequence[Message], *, allow_any_format: bool = False) -> Iterator[Message]:
    """Yield `messages` with unique, valid call ids. Results are matched to their calls by order.

    Some servers give every call the same id, or an id with characters that other providers reject.
    `allow_any_format` renames only duplicates within a message, for servers that need their own ids back, such as
    "functions.add:0".
    """
    used_ids: set[str] = set()
    pending_ids: list[str] = []
    for message in messages:
        if not message.has_tool_parts:
            yield message
            continue
        if allow_any_format:
            used_ids.clear()
        parts: list[Part] = []
        for part in message.parts:
            if isinstance(part, ToolCall):
                is_valid = allow_any_format or re.fullmatch(r"[\w-]{1,40}", part.id, re.ASCII)
                call_id = part.id if is_valid and part.id not in used_ids else f"call_renamed_{len(used_ids)}"
                while call_id in used_ids:
                    call_id += "_"
                used_ids.add(call_id)
                pending_ids.append(call_id)
                parts.append(replace(part, id=call_id))
            elif isinstance(part, ToolResult) and pending_ids:
                parts.append(replace(part, call_id=pending_ids.pop(0)))
            else:
                parts.append(part)
        yield Message(message.role, tuple(parts))


def normalize_tool_messages(request: Request) -> Iterator[Message]:
    """Return the messages of `request` with valid call ids.

    If `request` has no tools, convert its tool calls and results to text, because some providers reject them.
    """
    return normalize_call_ids(request.messages) if request.tools else map(_convert_tool_parts_to_text, request.messages)


def _convert_tool_parts_to_text(message: Message) -> Message:
    if not message.has_tool_parts:
        return message
    parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, ToolCall):
            parts.append(Text(f"[Called {part.name} with {json.dumps(part.arguments, ensure_ascii=False)}]"))
        elif isinstance(part, ToolResult):
            parts += [Text(f"[{part.name} {'failed' if part.is_error else 'gave'}: {part.text}]"), *part.media]
        else:
            parts.append(part)
    return Message(message.role, tuple(parts))
