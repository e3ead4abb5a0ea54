"""The `WireFormat` of the Gemini API."""

import base64
from collections import Counter
from collections.abc import Iterator
from typing import assert_never
from urllib.parse import quote

from agsdk_notebook.messages import (
    Json,
    Media,
    Message,
    Part,
    ProviderData,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
)
from agsdk_notebook.providers import tool_calls
from agsdk_notebook.providers.base import (
    MALFORMED_CALL_FINISH_REASON,
    ModelCapabilities,
    ResponseBuilder,
    generate_call_id,
)
from agsdk_notebook.providers.catalog import THINKING_BUDGET_TOKENS
from agsdk_notebook.providers.model import Model
from agsdk_notebook.usage import Usage

#: The key of Gemini's `provider_data`. It is stored with replies.
PROVIDER_TAG = "gemini"
USAGE_FIELD_NAMES = {
    "prompt_tokens": "promptTokenCount",
    "cached_tokens": "cachedContentTokenCount",
    "output_tokens": "candidatesTokenCount",
    "thought_tokens": "thoughtsTokenCount",
    "total_tokens": "totalTokenCount",
}
OPTIONAL_FEATURE_ERROR_PATTERNS: dict[str, str] = {}
#: The signature that Google documents for a tool call that another model made.
_PLACEHOLDER_SIGNATURE = base64.b64encode(b"skip_thought_signature_validator").decode()
_TOOL_RESULT_MIME_TYPES = ("image/png", "image/jpeg", "image/webp", "application/pdf")
#: The unit in genai-prices for each list of token counts by modality.
_UNIT_TEMPLATES = {
    "promptTokensDetails": "input_{}_tokens",
    "cacheTokensDetails": "cache_{}_read_tokens",
    "candidatesTokensDetails": "output_{}_tokens",
}
_PRICED_MODALITIES = {"AUDIO": "audio", "IMAGE": "image", "DOCUMENT": "image", "VIDEO": "video"}
_FINISH_REASONS = {"STOP": "stop", "MAX_TOKENS": "length", "MALFORMED_FUNCTION_CALL": MALFORMED_CALL_FINISH_REASON}


def get_path(model: Model) -> str:
    return f"/v1beta/models/{quote(model.name.removeprefix('models/'))}:streamGenerateContent?alt=sse"


def build_headers(model: Model, api_key: str | None) -> dict[str, str]:
    return {"x-goog-api-key": api_key} if api_key else {}


def build_body(model: Model, capabilities: ModelCapabilities, request: Request) -> Json:
    if PROVIDER_TAG in request.provider_data:  # The request of a built-in tool is forwarded unchanged.
        return request.provider_data[PROVIDER_TAG]
    config: Json = {
        "temperature": capabilities.temperature,
        "maxOutputTokens": request.max_output_tokens or capabilities.max_tokens,
    }
    if model.traits.thinking_levels:
        config["thinkingConfig"] = _build_thinking_config(model)
    if schema := capabilities.get_enforceable_schema(model, request):
        config |= {"responseMimeType": "application/json", "responseJsonSchema": schema}
    declarations = [
        {"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.parameters}
        for tool in request.tools
    ]
    messages = tool_calls.normalize_call_ids(request.messages, allow_any_format=True)
    body: Json = {
        "systemInstruction": {"parts": [{"text": request.system_prompt}]},
        "contents": [content for message in messages for content in _encode_message(message, model)],
        "generationConfig": {name: value for name, value in config.items() if value is not None},
    }
    if declarations:
        body["tools"] = [{"functionDeclarations": declarations}]
    return body


def _build_thinking_config(model: Model) -> Json:
    level = model.thinking
    if level is None:
        return {"includeThoughts": True}
    if level == "none":
        if model.traits.lowest_thinking_level is None:
            return {"thinkingBudget": 0}
        level = model.traits.lowest_thinking_level
    if model.traits.uses_thinking_budget:
        return {"includeThoughts": True, "thinkingBudget": THINKING_BUDGET_TOKENS[level]}
    return {"includeThoughts": True, "thinkingLevel": level.upper()}


def _encode_message(message: Message, model: Model) -> Iterator[Json]:
    """Yield one content for the tool results and one for the other parts, because Gemini rejects a mix.

    A result's media is nested in its `functionResponse` where supported, and goes in the second content otherwise.
    """
    result_parts = []
    detached_media_parts = []
    for result in message.get_parts(ToolResult):
        nested_media = [
            media
            for media in result.media
            if model.traits.supports_tool_result_media and media.canonical_mime_type in _TOOL_RESULT_MIME_TYPES
        ]
        detached_media_parts += [_encode_media(media) for media in result.media if media not in nested_media]
        (result_part,) = _encode_part(result)
        if nested_media:
            result_part["functionResponse"]["parts"] = list(map(_encode_media, nested_media))
        result_parts.append(result_part)
    other_parts = encode_parts(message)
    first_call = next((part for part in other_parts if "functionCall" in part), None)
    if first_call and not model.traits.uses_thinking_budget:
        first_call.setdefault("thoughtSignature", _PLACEHOLDER_SIGNATURE)
    for parts in (result_parts, detached_media_parts + other_parts):
        if parts:
            yield {"role": message.role, "parts": parts}


def encode_parts(message: Message) -> list[Json]:
    """Encode the parts of `message`, except its tool results."""
    return [encoded for part in message.parts if not isinstance(part, ToolResult) for encoded in _encode_part(part)]


def _encode_part(part: Part) -> Iterator[Json]:
    """Yield the encoded `part`, or nothing for reasoning that Gemini did not sign."""
    match part:
        case Text():
            yield {"text": part.text} | part.provider_data.get(PROVIDER_TAG, {})
        case Reasoning():
            if PROVIDER_TAG in part.provider_data:
                yield {"text": part.text, "thought": True} | part.provider_data[PROVIDER_TAG]
        case Media():
            yield _encode_media(part)
        case ToolCall():
            call = {"name": part.name, "args": part.arguments, "id": part.id}
            yield {"functionCall": call} | part.provider_data.get(PROVIDER_TAG, {})
        case ToolResult():
            response = {"error" if part.is_error else "output": part.text}
            yield {"functionResponse": {"id": part.call_id, "name": part.name, "response": response}}
        case _:
            assert_never(part)


def _encode_media(media: Media) -> Json:
    return {"inlineData": {"mimeType": media.canonical_mime_type, "data": media.base64_data}}


def decode_media(part: Json) -> Media:
    return Media("", part["inlineData"]["mimeType"], base64.b64decode(part["inlineData"]["data"]))


def decode_tool_call(part: Json) -> ToolCall:
    call = part["functionCall"]
    return ToolCall(call.get("id") or generate_call_id(), call["name"], call.get("args", {}), _decode_signature(part))


def _decode_signature(part: Json) -> ProviderData:
    return {PROVIDER_TAG: {"thoughtSignature": part["thoughtSignature"]}} if "thoughtSignature" in part else {}


def _count_modality_tokens(raw_usage: Json) -> Counter[str]:
    """Return the audio, image and video tokens in `raw_usage`, by unit in genai-prices."""
    counts: Counter[str] = Counter()
    for field_name, unit_template in _UNIT_TEMPLATES.items():
        for entry in raw_usage.get(field_name) or ():
            if modality := _PRICED_MODALITIES.get(entry.get("modality")):
                counts[unit_template.format(modality)] += entry.get("tokenCount", 0)
    return counts


class StreamReader:
    """The `EventReader` of the Gemini API."""

    def __init__(self, model: Model, builder: ResponseBuilder) -> None:
        self._builder = builder
        #: The usage of this reply's requests before the current continuation.
        self._previous_usage = Usage()
        self._previous_units: Counter[str] = Counter()
        self._bills_search_per_request = model.traits.bills_search_per_request
        self._continuation_token: str | None = None

    def read_event(self, event: Json) -> None:
        builder = self._builder
        if raw_usage := event.get("usageMetadata"):
            token_counts = {name: raw_usage.get(wire_name) for name, wire_name in USAGE_FIELD_NAMES.items()}
            builder.usage = self._previous_usage + Usage(**token_counts)
            builder.priced_units |= self._previous_units + _count_modality_tokens(raw_usage)
            if service_tier := raw_usage.get("serviceTier"):
                builder.price_context["service_tier"] = str(service_tier).lower()
        if block_reason := event.get("promptFeedback", {}).get("blockReason"):
            builder.finish_reason = block_reason
        for candidate in event.get("candidates", [])[:1]:
            for part in candidate.get("content", {}).get("parts", []):
                self._read_part(part)
            if "groundingMetadata" in candidate:
                builder.provider_data = {PROVIDER_TAG: {"groundingMetadata": candidate["groundingMetadata"]}}
                if queries := set(filter(None, candidate["groundingMetadata"].get("webSearchQueries", ()))):
                    builder.priced_units["web_searches"] = 1 if self._bills_search_per_request else len(queries)
            if finish_reason := candidate.get("finishReason"):
                builder.finish_reason = _FINISH_REASONS.get(finish_reason, finish_reason)
                self._continuation_token = candidate.get("continuationToken")

    def finish_stream(self) -> Json | None:
        """Return the continuation field if the reply stopped at the per-request output limit, else None."""
        if self._builder.finish_reason != "CONTINUATION" or not self._continuation_token:
            return None
        self._previous_usage = self._builder.usage
        self._previous_units = Counter(self._builder.priced_units)
        self._builder.finish_reason = None
        return {"continuationToken": self._continuation_token}

    def _read_part(self, part: Json) -> None:
        if "functionCall" in part:
            self._builder.count_output(len(str(part["functionCall"])))
            self._builder.add_part(decode_tool_call(part))
        elif "text" in part:
            part_type = Reasoning if part.get("thought") else Text
            self._builder.append_delta(part_type, part["text"], _decode_signature(part))
        elif "inlineData" in part:
            self._builder.count_output(1)
            if not part.get("thought"):
                self._builder.add_part(decode_media(part))
