"""The interface between the client and a provider: capabilities, the response builder and the stream listener."""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from agsdk_notebook.errors import ModelError
from agsdk_notebook.messages import Json, Media, Message, Part, ProviderData, Reasoning, Request, Text, ToolCall
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.tool_calls import check_argument_depth, parse_arguments
from agsdk_notebook.text import join_surrogate_pairs, replace_surrogates
from agsdk_notebook.usage import Usage

#: The finish reason when the provider could not parse the model's tool call.
MALFORMED_CALL_FINISH_REASON = "a malformed tool call"
#: The finish reason when the provider failed to enforce a schema. The reply's tool calls must not run.
SCHEMA_VIOLATION_FINISH_REASON = "output that violates the schema"
#: About 500,000 tokens, which is more than a model generates in one reply.
MAX_OUTPUT_CHARACTERS = 2_000_000


@dataclass(frozen=True, kw_only=True)
class ModelCapabilities:
    """The limits and features of a model on a particular server."""

    #: The maximum token count of a request, or None if unknown.
    context_window: int | None
    #: Prefixes of the supported MIME types.
    mime_prefixes: tuple[str, ...]
    max_image_bytes: int | None = None
    supports_schema_with_tools: bool = False
    is_llama_cpp: bool = False
    #: The server truncates an oversized prompt instead of rejecting it.
    truncates_prompts: bool = False
    #: The user's sampling settings, or the defaults for the built-in local model.
    temperature: float | None = None
    max_tokens: int | None = None
    #: The keys of `WireFormat.OPTIONAL_FEATURE_ERROR_PATTERNS` that the server has rejected.
    rejected_features: frozenset[str] = frozenset()

    def get_enforceable_schema(self, model: Model, request: Request) -> Json | None:
        """Return `request.schema` if the server can enforce it, else None."""
        is_enforceable = (
            model.traits.supports_schema
            and "schema" not in self.rejected_features
            and (self.supports_schema_with_tools or not request.tools)
        )
        return request.schema if is_enforceable else None

    def ensure_schema_visible(self, model: Model, request: Request) -> Request:
        """Return `request` with its schema in the prompt, unless the server shows the model the schema itself."""
        if request.omitted_schema_text and (self.is_llama_cpp or not self.get_enforceable_schema(model, request)):
            return request.with_schema_text()
        return request

    def get_unsupported_reason(self, media: Media) -> str | None:
        """Return why the model does not support `media`, or None if it does."""
        # Models also read these texts, through `prune_messages`.
        if not media.canonical_mime_type.startswith(self.mime_prefixes):
            supported_types = [prefix.rstrip("/") for prefix in self.mime_prefixes]
            return f"it reads {', '.join(['text', *supported_types])}"
        if self.max_image_bytes and media.mime_type.startswith("image/") and len(media.data) > self.max_image_bytes:
            return f"it reads images of up to {self.max_image_bytes / 1e6:g} MB"
        return None


class StreamError(Exception):
    """An error that a provider sent as a stream event."""

    def __init__(self, error: object) -> None:
        self.error: Json = error if isinstance(error, dict) else {"message": str(error)}


class StreamListener:
    """Receives the progress of a model call. This base class ignores every event."""

    def write_delta(self, text: str, thoughts: str) -> None:
        """Receive the answer text and the reasoning text that arrived since the previous call."""

    def reject_reply(self, reason: str) -> None:
        """Discard the text received so far, for example because it failed schema validation."""

    def set_wait_status(self, status: str, seconds: float = 0) -> None:
        """Report what the call is waiting for. An empty `status` means that the wait has ended."""


class ResponseBuilder:
    """Accumulates a streamed reply. The partial reply remains available if the stream fails."""

    def __init__(self, listener: StreamListener) -> None:
        self.listener = listener
        #: Called with the headers of each HTTP response, and whether its status is 200.
        self.on_response: Callable[[Mapping[str, str], bool], None] = lambda headers, is_success: None
        #: "stop", "length" or a provider-specific reason. None until the reply is complete.
        self.finish_reason: str | None = None
        self.usage = Usage()
        #: The reported conditions that select a price variant in genai-prices, such as "service_tier".
        self.price_context: dict[str, str] = {}
        #: The reported counts that have their own price, by unit in genai-prices, such as "input_audio_tokens".
        self.priced_units: dict[str, int] = {}
        #: The request's output limit, if it is known.
        self.max_output_tokens: int | None = None
        self.provider_data: ProviderData = {}
        #: Whether the provider may bill for the request.
        self.was_sent = False
        #: False during reasoning and tool calls, when a provider may send no events.
        self.is_streaming_text = False
        self.tool_call_error: ModelError | None = None
        #: The length of the text, reasoning and tool calls so far. A stream is idle while this does not grow.
        self.output_character_count = 0
        self._parts: list[Part] = []
        self._open_part_type: type[Text | Reasoning] = Text
        self._open_part_deltas: list[str] = []
        self._unflushed_deltas: dict[type, list[str]] = {Text: [], Reasoning: []}

    def count_output(self, character_count: int) -> None:
        """Add to `output_character_count`. Raise `ModelError` if it exceeds `MAX_OUTPUT_CHARACTERS`."""
        self.output_character_count += character_count
        if self.output_character_count > MAX_OUTPUT_CHARACTERS:
            raise ModelError(
                f"The reply exceeded {MAX_OUTPUT_CHARACTERS:,} characters without ending. "
                "Set --max-tokens in `%agent use` (max_tokens= in Python)."
            )

    def append_delta(
        self, part_type: type[Text | Reasoning], text: str, provider_data: ProviderData | None = None
    ) -> None:
        """Append `text` to the open part, or to a new part if `part_type` differs. `provider_data` closes the part."""
        if not (text or provider_data):
            return
        self.count_output(len(text) or 1)
        if part_type is not self._open_part_type:
            self._close_part()
            self._open_part_type = part_type
        self.is_streaming_text = part_type is Text
        self._open_part_deltas.append(text)
        self._unflushed_deltas[part_type].append(text)
        if provider_data:
            self._close_part(provider_data)

    def add_part(self, part: Part) -> None:
        self._close_part()
        if isinstance(part, Text | Reasoning):
            part = replace(part, text=_join_deltas([part.text]))
        elif isinstance(part, ToolCall):
            try:
                check_argument_depth(part)
            except ModelError as error:
                self.tool_call_error = error
                return
        self._parts.append(part)

    def add_tool_call(
        self, call_id: str | None, name: str, arguments: str | Json, provider_data: ProviderData | None = None
    ) -> None:
        """Add a tool call, or set `tool_call_error` if `arguments` is not a JSON object.

        The error is deferred because the finish reason may explain it, and the usage has not arrived yet.
        """
        try:
            parsed_arguments = parse_arguments(name, arguments) if isinstance(arguments, str) else arguments
        except ModelError as error:
            self.tool_call_error = error
        else:
            self.add_part(ToolCall(call_id or generate_call_id(), name, parsed_arguments, provider_data or {}))

    def clear_parts(self) -> None:
        self._parts = []
        self._open_part_deltas = []

    @property
    def is_empty(self) -> bool:
        return not (self._parts or self._open_part_deltas)

    def flush_deltas(self) -> None:
        """Send the listener the deltas that were appended since the previous flush."""
        text = self._take_unflushed_text(Text)
        thoughts = self._take_unflushed_text(Reasoning)
        if text or thoughts:
            self.listener.write_delta(text, thoughts)

    def build_message(self) -> Message:
        self._close_part()
        return Message("model", tuple(self._parts))

    def _take_unflushed_text(self, part_type: type[Text | Reasoning]) -> str:
        """Return the unflushed text, except a trailing high surrogate, whose pair may start the next delta."""
        text = "".join(self._unflushed_deltas[part_type])
        if self.finish_reason is None and "\ud800" <= text[-1:] <= "\udbff":
            self._unflushed_deltas[part_type] = [text[-1]]
            return _join_deltas([text[:-1]])
        self._unflushed_deltas[part_type] = []
        return _join_deltas([text])

    def _close_part(self, provider_data: ProviderData | None = None) -> None:
        if self._open_part_deltas:
            text = _join_deltas(self._open_part_deltas)
            self._parts.append(self._open_part_type(text, provider_data=provider_data or {}))
            self._open_part_deltas = []


class Provider(Protocol):
    """Sends requests to one model. `Client` adds replay, retries, validation and billing."""

    capabilities: ModelCapabilities

    async def stream(self, request: Request, builder: ResponseBuilder) -> None:
        """Send a request once and stream the reply. Cancellation closes the connection.

        Args:
            request: The request, already pruned and redacted.
            builder: Receives the parts, the usage and the finish reason, which the client checks.
                Call `builder.flush_deltas` as text arrives.

        Raises:
            ModelError: The request failed. `status` holds the HTTP status, if any. The client decides whether to retry.
        """


def _join_deltas(deltas: list[str]) -> str:
    return replace_surrogates(join_surrogate_pairs("".join(deltas)))


def generate_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"
