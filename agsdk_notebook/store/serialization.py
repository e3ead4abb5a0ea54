"""JSON serialization of messages, replies and turns. Every JSON key here is part of the store's format."""

import base64
from collections.abc import Callable
from typing import Any, assert_never

from agsdk_notebook.messages import (
    MISSING_MEDIA_KEY,
    Json,
    Media,
    Message,
    Part,
    Reasoning,
    Reply,
    Text,
    ToolCall,
    ToolResult,
)
from agsdk_notebook.turn import Step, Turn
from agsdk_notebook.usage import Usage

#: Returns the string that is stored for an attachment: a digest, or its bytes in base64.
MediaWriter = Callable[[Media], str]
#: Returns the bytes for such a string, or None if they were evicted or cleared.
MediaReader = Callable[[str], bytes | None]


def encode_message(message: Message, write_media: MediaWriter) -> Json:
    return {"role": message.role, "parts": [_encode_part(part, write_media) for part in message.parts]}


def decode_message(data: Json, read_media: MediaReader) -> Message:
    return Message(data["role"], tuple(_decode_part(part, read_media) for part in data["parts"]))


def encode_reply(reply: Reply) -> Json:
    """Serialize `reply`. Generated media was paid for, so it is stored inline, where it cannot be evicted."""
    return {
        "message": encode_message(reply.message, lambda media: media.base64_data),
        "usage": encode_usage(reply.usage),
        "context_tokens": reply.context_tokens,
        "opaque": reply.provider_data,
    }


def decode_reply(data: Json) -> Reply:
    message = decode_message(data["message"], base64.b64decode)
    return Reply(message, decode_usage(data["usage"]), data["context_tokens"], data["opaque"])


def encode_usage(usage: Usage) -> Json:
    """Serialize `usage` with the keys of the store's format."""
    return {
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
        "thought_tokens": usage.thought_tokens,
        "total_tokens": usage.total_tokens,
        "replayed_tokens": usage.replayed_tokens,
        "cost_usd": usage.cost_usd,
        "estimated_tokens": usage.estimated_tokens,
        "estimated_usd": usage.estimated_usd,
        "cache_write_tokens": usage.cache_write_tokens,
    }


def decode_usage(data: Json) -> Usage:
    """Deserialize a `Usage`. A key that an earlier format lacks gets its default."""
    return Usage(
        prompt_tokens=data.get("prompt_tokens"),
        cached_tokens=data.get("cached_tokens"),
        output_tokens=data.get("output_tokens"),
        thought_tokens=data.get("thought_tokens"),
        total_tokens=data.get("total_tokens"),
        replayed_tokens=data.get("replayed_tokens", 0),
        cost_usd=data.get("cost_usd"),
        estimated_tokens=data.get("estimated_tokens", 0),
        estimated_usd=data.get("estimated_usd", 0),
        cache_write_tokens=data.get("cache_write_tokens"),
    )


def encode_turn(turn: Turn) -> Json:
    """Serialize `turn` without its messages, which are stored as a snapshot."""
    return {
        "prompt": turn.prompt,
        "model": turn.model,
        "origin": turn.origin,
        "chat": turn.chat_name,
        "number": turn.number,
        "in_conversation": turn.is_in_conversation,
        "status": turn.status,
        "error": turn.error,
        "time": turn.started_at,
        "seconds": turn.duration_seconds,
        "replayed_from": turn.recorded_at,
        "cell": turn.cell_id,
        "execution": turn.execution_id,
        "summary": turn.summary,
        "summary_through": turn.summarized_context_hash,
        "context_tokens": turn.context_tokens,
        "id": turn.id,
        "follows": turn.prior_context_hash,
        "steps": [_encode_step(step) for step in turn.steps],
        "usage": encode_usage(turn.usage),
    }


def decode_turn(data: Json) -> Turn:
    """Deserialize a turn. Its `messages` list is empty."""
    return Turn(
        prompt=data["prompt"],
        model=data["model"],
        origin=data["origin"],
        chat_name=data["chat"],
        number=data["number"],
        is_in_conversation=data["in_conversation"],
        status=data["status"],
        error=data["error"],
        started_at=data["time"],
        duration_seconds=data["seconds"],
        recorded_at=data["replayed_from"],
        cell_id=data["cell"],
        execution_id=data["execution"],
        summary=data["summary"],
        summarized_context_hash=data["summary_through"],
        context_tokens=data["context_tokens"],
        id=data["id"],
        prior_context_hash=data["follows"],
        steps=[_decode_step(step) for step in data["steps"]],
        usage=decode_usage(data["usage"]),
    )


def _encode_step(step: Step) -> Json:
    return {
        "source": step.source,
        "type": step.type,
        "status": step.status,
        "content": step.content,
        "thinking": step.thinking,
        "tool": step.tool,
        "arguments": step.arguments,
        "result": step.result,
        "error": step.error,
        "time": step.created_at,
        "rejected": step.is_rejected,
        "denied": step.is_denied,
        **({"edited": True} if step.is_edited else {}),
        "usage": encode_usage(step.usage) if step.usage else None,
    }


def _decode_step(data: Json) -> Step:
    return Step(
        source=data["source"],
        type=data["type"],
        status=data["status"],
        content=data["content"],
        thinking=data["thinking"],
        tool=data["tool"],
        arguments=data["arguments"],
        result=data["result"],
        error=data["error"],
        created_at=data["time"],
        is_rejected=data["rejected"],
        is_edited=data.get("edited", False),
        is_denied=data["denied"],
        usage=decode_usage(data["usage"]) if data["usage"] else None,
    )


def _encode_part(part: Part, write_media: MediaWriter) -> Json:
    match part:
        case Text():
            optional_fields = {"basis": part.key_parts, "value_name": part.value_name, "opaque": part.provider_data}
            return {"type": "text", "text": part.text, **_encode_key_fields(part, write_media)} | {
                name: value for name, value in optional_fields.items() if value
            }
        case Reasoning():
            return {"type": "reasoning", "text": part.text, "opaque": part.provider_data}
        case Media():
            return {"type": "media", "name": part.name, "mime_type": part.mime_type, "data": write_media(part)}
        case ToolCall():
            return {
                "type": "call",
                "id": part.id,
                "name": part.name,
                "arguments": part.arguments,
                "opaque": part.provider_data,
            }
        case ToolResult():
            return {
                "type": "result",
                "media": [_encode_part(media, write_media) for media in part.media],
                "basis": part.key_parts,
                "call_id": part.call_id,
                "name": part.name,
                "text": part.text,
                "failed": part.is_error,
                **_encode_key_fields(part, write_media),
            }
        case _:
            assert_never(part)


def _encode_key_fields(part: Text | ToolResult, write_media: MediaWriter) -> Json:
    legacy_part = part.legacy_part and _encode_part(part.legacy_part, write_media)
    fields = {"key_text": part.key_text, "legacy_part": legacy_part}
    return {name: value for name, value in fields.items() if value is not None}


def _decode_part(data: Json, read_media: MediaReader) -> Part:
    key_text = data.get("key_text")
    legacy_part: Any = _decode_part(data["legacy_part"], read_media) if "legacy_part" in data else None
    match data["type"]:
        case "text":
            key_parts = tuple(data.get("basis", ()))
            provider_data = data.get("opaque", {})
            return Text(data["text"], key_parts, data.get("value_name", ""), provider_data, key_text, legacy_part)
        case "reasoning":
            return Reasoning(data["text"], data["opaque"])
        case "media":
            if (content := read_media(data["data"])) is None:
                # In a tool result, this sentence is part of replay keys. Do not reword it.
                return Text(f"\n[{data['name']} is no longer stored.]", (MISSING_MEDIA_KEY, data["name"]))
            return Media(data["name"], data["mime_type"], content)
        case "call":
            return ToolCall(data["id"], data["name"], data["arguments"], data["opaque"])
        case _:
            attachments = [_decode_part(media, read_media) for media in data["media"]]
            text = data["text"] + "".join(part.text for part in attachments if isinstance(part, Text))
            media = tuple(part for part in attachments if isinstance(part, Media))
            key_parts = tuple(data["basis"])
            return ToolResult(
                data["call_id"], data["name"], text, data["failed"], media, key_parts, key_text, legacy_part
            )
