"""Provider-neutral types for the requests to a model and its replies."""

import base64
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, Literal, TypeVar

from agsdk_notebook.usage import Usage

Json = dict[str, Any]
#: Opaque provider-specific data, keyed by the tag of the provider to which it must be sent back.
ProviderData = Mapping[str, Json]
#: Identifies text that this package generated: a constant identifier, then the user's values in the text. A replay
#: key hashes these parts instead of the text, so the text can be reworded. The identifiers must never change.
CacheKeyParts = tuple[str, ...]
DENIED_KEY_PARTS = ("denied by the user",)
UNATTENDED_KEY_PARTS = ("nobody to ask",)
#: Identifies the text that replaces an attachment which the store no longer has. The attachment's name follows.
MISSING_MEDIA_KEY = "gone"

# These two tags are stored, so their values must not change.
#: In `Text.provider_data`: other requests share the prefix that ends with this text, so the provider should cache it.
CACHE_BREAKPOINT_TAG = "ends the common prefix"
#: In `ToolCall.provider_data`: the user who recorded the call denied or edited it.
DECLINED_TAG = "declined when it was recorded"

#: The maximum total size of one request's attachments.
MAX_MEDIA_BYTES = 20 * 10**6

_CANONICAL_MIME_TYPES = {
    "audio/x-wav": "audio/wav",
    "audio/wave": "audio/wav",
    "audio/vnd.wave": "audio/wav",
    "audio/mp3": "audio/mpeg",
}


@dataclass(frozen=True)
class Text:
    text: str
    key_parts: CacheKeyParts = ()
    #: The name of the notebook value that this text renders, if any.
    value_name: str = ""
    provider_data: ProviderData = field(default_factory=dict)
    #: Replaces `text` in the replay key: `text` without omission notices and without what varies between runs.
    key_text: str | None = None
    #: The part that release 0.2.0 built for the same input, if its key differs. It is used only for cache lookups.
    legacy_part: "Text | None" = None


@dataclass(frozen=True)
class Reasoning:
    text: str
    provider_data: ProviderData = field(default_factory=dict)


@dataclass(frozen=True)
class Media:
    name: str
    mime_type: str
    data: bytes = field(repr=False)

    @property
    def canonical_mime_type(self) -> str:
        return _CANONICAL_MIME_TYPES.get(self.mime_type, self.mime_type)

    @property
    def base64_data(self) -> str:
        return base64.b64encode(self.data).decode()

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Json
    provider_data: ProviderData = field(default_factory=dict)


@dataclass(frozen=True)
class ToolResult:
    call_id: str
    name: str
    text: str
    is_error: bool = False
    media: tuple[Media, ...] = ()
    key_parts: CacheKeyParts = ()
    #: These two fields have the same meaning as in `Text`.
    key_text: str | None = None
    legacy_part: "ToolResult | None" = None


Part = Text | Reasoning | Media | ToolCall | ToolResult
_PartT = TypeVar("_PartT", bound=Part)
_TextPartT = TypeVar("_TextPartT", bound=Text | ToolResult)
_ResultT = TypeVar("_ResultT")


@dataclass(frozen=True)
class Message:
    role: Literal["user", "model"]
    parts: tuple[Part, ...]

    def get_parts(self, part_type: type[_PartT]) -> list[_PartT]:
        return [part for part in self.parts if isinstance(part, part_type)]

    @cached_property
    def text(self) -> str:
        return "".join(part.text for part in self.get_parts(Text))

    @property
    def thoughts(self) -> str:
        return "".join(part.text for part in self.get_parts(Reasoning))

    @cached_property
    def tool_calls(self) -> list[ToolCall]:
        return self.get_parts(ToolCall)

    @cached_property
    def has_tool_parts(self) -> bool:
        return any(isinstance(part, ToolCall | ToolResult) for part in self.parts)

    @cached_property
    def is_plain_text(self) -> bool:
        """Whether the only part is a text that is not a notebook value."""
        return len(self.parts) == 1 and isinstance(self.parts[0], Text) and not self.parts[0].value_name

    @cached_property
    def media(self) -> list[Media]:
        """All attachments, including those of tool results."""
        return [media for result in self.get_parts(ToolResult) for media in result.media] + self.get_parts(Media)

    def redact(self, redactor: Callable[[str], str]) -> "Message":
        """Return the message with `redactor` applied to each `Text` and `ToolResult` part."""
        parts = [transform_text(part, redactor) if isinstance(part, Text | ToolResult) else part for part in self.parts]
        return self.with_parts(parts)

    def with_parts(self, parts: Sequence[Part]) -> "Message":
        """Return a message with `parts`. If they are unchanged it is this one, which keeps its cached values."""
        return self if tuple(parts) == self.parts else Message(self.role, tuple(parts))


def get_key_text(part: Text | ToolResult) -> str:
    return part.text if part.key_text is None else part.key_text


def transform_text(part: _TextPartT, transform: Callable[[str], str]) -> _TextPartT:
    """Return `part` with `transform` applied to its `text`, its `key_text` and its `legacy_part`."""
    text = transform(part.text)
    if text == part.text:
        return part
    legacy_part: Any = part.legacy_part and transform_text(part.legacy_part, transform)
    return replace(part, text=text, key_text=part.key_text and transform(part.key_text), legacy_part=legacy_part)


def cache_per_message(function: Callable[[Message], _ResultT]) -> Callable[[Message], _ResultT]:
    """Store the result of `function` on its message, since every request repeats the messages of earlier turns."""
    attribute = f"{function.__module__}.{function.__name__}"

    @wraps(function)
    def get_result(message: Message) -> _ResultT:
        result: _ResultT | None = message.__dict__.get(attribute)
        if result is None:
            result = message.__dict__[attribute] = function(message)
        return result

    return get_result


def make_text_message(role: Literal["user", "model"], text: str, key_parts: CacheKeyParts = ()) -> Message:
    return Message(role, (Text(text, key_parts),))


@dataclass(frozen=True)
class ToolSpec:
    name: str
    description: str
    #: A JSON schema.
    parameters: Json
    #: "builtin": a package or SDK tool that the user enabled. "default": a tool that is enabled by default.
    origin: Literal["function", "mcp", "builtin", "default"] = "function"


@dataclass(frozen=True, kw_only=True)
class Request:
    messages: tuple[Message, ...]
    #: The system prompt has three parts: this package's text, the user's, and the list of skills and subagents.
    preamble: str = ""
    instructions: str = ""
    appendix: str = ""
    tools: tuple[ToolSpec, ...] = ()
    #: The JSON schema of the answer.
    schema: Json | None = None
    #: Whether `schema` is in the subset that the provider enforces whole. It is not part of the replay key.
    is_schema_strict: bool = False
    #: The text that describes `schema`, if the prompt omits it because the provider shows the model the schema.
    omitted_schema_text: str = ""
    #: Whether a later request will share this one's prefix, so that the provider should cache it.
    enable_prompt_cache: bool = False
    #: An output limit that a budget adds, below the model's own. It is not part of the replay key.
    max_output_tokens: int | None = None
    #: A complete request in one provider's format, which overrides the other fields.
    provider_data: ProviderData = field(default_factory=dict)

    @property
    def system_prompt(self) -> str:
        return f"{self.preamble}\n\n{self.instructions}".strip() + self.appendix

    def with_messages(self, messages: tuple[Message, ...]) -> "Request":
        """Return the request with other `messages`. It is faster than `replace`, for use on every row."""
        request = object.__new__(Request)
        request.__dict__.update(self.__dict__, messages=messages)
        return request

    def with_schema_text(self) -> "Request":
        """Return the request with `omitted_schema_text` in its system prompt."""
        return replace(self, appendix=self.appendix + self.omitted_schema_text, omitted_schema_text="")


@dataclass(frozen=True)
class Reply:
    message: Message
    usage: Usage = field(default_factory=Usage)
    #: The provider's token count for the request plus the reply. Unlike `usage`, it is preserved on replay.
    context_tokens: int = 0
    #: Data about the whole reply, which is not sent back to the provider.
    provider_data: ProviderData = field(default_factory=dict)
    #: The validated value, if the request had a schema.
    value: object = None
