"""The schema of a record file's lines. Each field's `alias` is its key in the file, and must not change."""

import base64
import json
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field

from agsdk_notebook.messages import DECLINED_TAG, Json, Media, Message, Part, Reasoning, Reply, Text, ToolCall
from agsdk_notebook.store.serialization import decode_usage, encode_usage

RECORD_FORMAT_VERSION = 1
#: How the model was selected: by `%agent use`, by a cell's `-m`, or (empty) by the environment's defaults.
ModelSelectionSource = Literal["", "use", "-m"]
_Count = Annotated[int, Field(ge=0, lt=2**40)]


class _RecordModel(pydantic.BaseModel, defer_build=True, allow_inf_nan=False):
    """The base of all record models. A record file is untrusted input, so every field is validated."""

    def to_json(self) -> Json:
        """Return every field under its stored key."""
        return self.model_dump(by_alias=True)


class RequestFingerprint(_RecordModel):
    """Short hashes of the parts of a request, used to explain a cache miss."""

    #: The hashes of the instructions, tools, schema, earlier turns and prompt.
    parts: tuple[str, str, str, str, str] = Field(alias="parts")
    values: tuple[str, ...] = Field(default=(), alias="values")
    results: tuple[str, ...] = Field(default=(), alias="results")


class RecordHeader(_RecordModel):
    """The fields that are parsed from every line when the file is loaded."""

    format: Literal[1] = Field(alias="format")
    #: The notebook's path, relative to the record file's directory. Empty if the frontend does not provide it.
    notebook: str = Field(alias="notebook")
    cell: str = Field(default="", alias="cell")
    key: str = Field(alias="key")
    model: str = Field(alias="model")
    thinking: str | None = Field(default=None, alias="thinking")
    temperature: float | None = Field(default=None, alias="temperature")
    max_tokens: int | None = Field(default=None, alias="max_tokens")
    params: Json = Field(default={}, alias="params")
    chosen_by: ModelSelectionSource = Field(default="", alias="chosen_by")
    created_at: Annotated[int, Field(gt=0, lt=2**33)] = Field(alias="made")


class _TextPart(_RecordModel):
    text: str = Field(alias="text")


class _ReasoningPart(_RecordModel):
    thoughts: str = Field(alias="thoughts")


class _ToolCallPart(_RecordModel):
    call: str = Field(alias="call")
    id: str = Field(alias="id")
    arguments: Json = Field(alias="arguments")
    #: True if the recording user denied or edited this call. By design, no field can approve a call.
    declined: bool = Field(default=False, alias="declined")


class _MediaPart(_RecordModel):
    media: str = Field(alias="media")
    name: str = Field(alias="name")
    data: pydantic.Base64Bytes = Field(alias="data")


class _Usage(_RecordModel):
    prompt_tokens: _Count | None = Field(default=None, alias="prompt_tokens")
    cached_tokens: _Count | None = Field(default=None, alias="cached_tokens")
    cache_write_tokens: _Count | None = Field(default=None, alias="cache_write_tokens")
    output_tokens: _Count | None = Field(default=None, alias="output_tokens")
    thought_tokens: _Count | None = Field(default=None, alias="thought_tokens")
    total_tokens: _Count | None = Field(default=None, alias="total_tokens")
    cost_usd: float | None = Field(default=None, alias="cost_usd")


class _Summary(_RecordModel):
    #: The number of trailing messages that compaction kept in addition to the summary.
    kept: _Count = Field(alias="kept")


class _Window(_RecordModel):
    tokens: _Count = Field(alias="tokens")


class _Extras(_RecordModel):
    summary: _Summary | None = Field(default=None, alias="summary")
    #: The context window for which `--over` split its rows.
    window: _Window | None = Field(default=None, alias="window")
    #: The data that Gemini adds to the result of a built-in tool.
    gemini: Json | None = Field(default=None, alias="gemini")


class RecordLine(RecordHeader):
    """A complete line: the header and the reply."""

    #: Empty for a row that failed, and for a line that only records `extras.window`.
    reply: list[_TextPart | _ReasoningPart | _ToolCallPart | _MediaPart] = Field(alias="reply")
    extras: _Extras = Field(default_factory=_Extras, alias="extras")
    usage: _Usage = Field(default_factory=_Usage, alias="usage")
    context_tokens: _Count = Field(default=0, alias="context_tokens")
    fingerprint: RequestFingerprint = Field(alias="clues")

    @classmethod
    def from_reply(cls, reply: Reply, declined_calls: Sequence[ToolCall], header: Json) -> Self:
        """Build a line. Signatures and encrypted reasoning are omitted: they are large, and name the provider's URL."""
        parts = _encode_parts(reply, declined_calls)
        body = {
            "format": RECORD_FORMAT_VERSION,
            "reply": parts,
            "usage": encode_usage(reply.usage),
            "extras": reply.provider_data,
            "context_tokens": reply.context_tokens,
        }
        return cls.model_validate(body | header)

    def to_reply(self) -> Reply:
        message = Message("model", tuple(map(_decode_part, self.reply)))
        extras = self.extras.model_dump(by_alias=True, exclude_none=True)
        return Reply(message, decode_usage(self.usage.to_json()), self.context_tokens, extras)

    def to_json_line(self) -> str:
        data = self.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        return json.dumps(data, ensure_ascii=False, separators=(",", ":"))


def has_same_content(first: Reply, second: Reply) -> bool:
    """Return True if the replies have the same recordable parts and provider data. Usage is ignored."""
    return _encode_parts(first, ()) == _encode_parts(second, ()) and first.provider_data == second.provider_data


def _encode_parts(reply: Reply, declined_calls: Sequence[ToolCall]) -> list[Json]:
    return [data for part in reply.message.parts if (data := _encode_part(part, declined_calls))]


def _encode_part(part: Part, declined_calls: Sequence[ToolCall]) -> Json | None:
    match part:
        case Text() if part.text:
            return {"text": part.text}
        case Reasoning() if part.text:
            return {"thoughts": part.text}
        case ToolCall():
            # Some servers give every call the same id, so also compare the name and the arguments.
            was_declined = any(
                (call.id, call.name, call.arguments) == (part.id, part.name, part.arguments) for call in declined_calls
            )
            return {"call": part.name, "id": part.id, "arguments": part.arguments, "declined": was_declined}
        case Media():
            return {"media": part.mime_type, "name": part.name, "data": base64.b64encode(part.data)}
    return None


def _decode_part(part: _TextPart | _ReasoningPart | _ToolCallPart | _MediaPart) -> Part:
    match part:
        case _TextPart():
            return Text(part.text)
        case _ReasoningPart():
            return Reasoning(part.thoughts)
        case _ToolCallPart():
            return ToolCall(part.id, part.call, part.arguments, {DECLINED_TAG: {}} if part.declined else {})
    return Media(part.name, part.media, part.data)
