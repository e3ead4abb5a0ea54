"""The `WireFormat` of OpenAI's Chat Completions API, with the variations of compatible servers."""

import json
import math
import re
from collections.abc import Callable, Iterator

from agsdk_notebook.messages import (
    CACHE_BREAKPOINT_TAG,
    Json,
    Media,
    Message,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
)
from agsdk_notebook.providers import tool_calls
from agsdk_notebook.providers.base import ModelCapabilities, ResponseBuilder
from agsdk_notebook.providers.catalog import get_base_name
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.protocols import strict_schema
from agsdk_notebook.usage import Usage

OPTIONAL_FEATURE_ERROR_PATTERNS = {
    "schema": r"response_format|json_schema|[Ss]chema is too complex|compiled grammar",
    "cache": r"prompt_cache_(options|breakpoint)",
}
#: From GPT-5.6, a cache entry ends only at a breakpoint, and writing it costs more than uncached input.
_EXPLICIT_CACHE_MODEL_PATTERN = re.compile(r"gpt-(5\.[6-9]|[6-9])")
_REASONING_MODEL_PREFIXES = ("gpt-5", "gpt-6", "o1", "o3", "o4")
_NORMAL_FINISH_REASONS = ("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn")


def get_path(model: Model) -> str:
    return "/chat/completions"


def build_headers(model: Model, api_key: str | None) -> dict[str, str]:
    if not api_key:
        return {}
    return {"api-key": api_key} if model.provider_name == "azure" else {"Authorization": f"Bearer {api_key}"}


def build_body(model: Model, capabilities: ModelCapabilities, request: Request) -> Json:
    # Such a model requires `reasoning_content` even on a reply from another model.
    requires_reasoning = bool(request.tools) and model.traits.requires_reasoning_history
    breakpoint_fields = {} if "cache" in capabilities.rejected_features else get_breakpoint_fields(model)
    messages: list[Json] = []
    for message in tool_calls.normalize_call_ids(request.messages, allow_any_format=True):
        if message.is_plain_text and message.text and not requires_reasoning:  # The fast path for long chats.
            messages.append({"role": "assistant" if message.role == "model" else "user", "content": message.text})
        elif blocks := encode_cached_blocks(message, breakpoint_fields, "text", _encode_media):
            messages.append({"role": "user", "content": blocks})
        else:
            messages += _encode_message(message, model, requires_reasoning)
    if request.enable_prompt_cache and model.provider_name == "openrouter" and model.name.startswith("anthropic/"):
        messages[-1] = _add_cache_breakpoint(messages[-1])
    # OpenAI's reasoning models reject `max_tokens`, and most other servers lack `max_completion_tokens`.
    uses_completion_tokens = model.provider_name in ("openai", "azure") and (
        model.name.startswith(_REASONING_MODEL_PREFIXES) or model.uses_official_endpoint
    )
    max_tokens_field = "max_completion_tokens" if uses_completion_tokens else "max_tokens"
    body = {
        "model": model.name or "local",
        "messages": [{"role": "system", "content": request.system_prompt}, *messages],
        "tools": list(map(_encode_tool, request.tools)) or None,
        "response_format": _build_response_format(model, capabilities, request),
        "prompt_cache_options": build_cache_options(model, capabilities, request),
        "temperature": capabilities.temperature,
        max_tokens_field: request.max_output_tokens or capabilities.max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if model.provider_name != "openrouter":
        body["reasoning_effort"] = model.thinking
    elif model.thinking:
        body["reasoning"] = {"effort": model.thinking}
    return {name: value for name, value in body.items() if value is not None}


def get_breakpoint_fields(model: Model) -> Json:
    """Return the fields that mark a content block as the end of a cached prefix, or {} if `model` needs none."""
    is_gpt = _has_explicit_cache(model)
    if model.provider_name == "openrouter" and model.protocol == "chat":  # It translates `cache_control` for GPT.
        return {"cache_control": {"type": "ephemeral"}} if is_gpt or model.name.startswith("anthropic/") else {}
    return {"prompt_cache_breakpoint": {"mode": "explicit"}} if is_gpt else {}


def build_cache_options(model: Model, capabilities: ModelCapabilities, request: Request) -> Json | None:
    """Return the options that prevent a billed cache write of a whole request that no other extends, or None."""
    is_supported = _has_explicit_cache(model) and "cache" not in capabilities.rejected_features
    return {"mode": "explicit"} if is_supported and not request.enable_prompt_cache else None


def encode_cached_blocks(
    message: Message, breakpoint_fields: Json, text_type: str, encode_media: Callable[[Media], Json]
) -> list[Json]:
    """Return the content blocks of `message` with `breakpoint_fields` at its cache breakpoint, or [] if it has none."""
    if not (breakpoint_fields and any(CACHE_BREAKPOINT_TAG in text.provider_data for text in message.get_parts(Text))):
        return []
    blocks: list[Json] = []
    for part in message.parts:
        if isinstance(part, Media):
            blocks.append(encode_media(part))
        elif isinstance(part, Text) and part.text:
            if not blocks or blocks[-1].keys() != {"type", "text"}:
                blocks.append({"type": text_type, "text": ""})
            blocks[-1]["text"] += part.text
            if CACHE_BREAKPOINT_TAG in part.provider_data:
                blocks[-1] |= breakpoint_fields
    return blocks


def _has_explicit_cache(model: Model) -> bool:
    return model.service.is_hosted and bool(_EXPLICIT_CACHE_MODEL_PATTERN.match(get_base_name(model.name)))


def _build_response_format(model: Model, capabilities: ModelCapabilities, request: Request) -> Json | None:
    schema = capabilities.get_enforceable_schema(model, request)
    is_claude = "claude" in model.name  # Claude accepts only a strict schema.
    if schema and is_claude:
        schema = strict_schema.to_strict_schema(schema)
    if not schema:
        return None
    json_schema: Json = {"name": "answer", "schema": schema}
    if is_claude or request.is_schema_strict:
        json_schema["strict"] = True
    return {"type": "json_schema", "json_schema": json_schema}


def _add_cache_breakpoint(message: Json) -> Json:
    """Return a copy of `message` with `cache_control` on its last content block."""
    content = message["content"]
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    *earlier_blocks, last_block = blocks
    return message | {"content": [*earlier_blocks, last_block | {"cache_control": {"type": "ephemeral"}}]}


def _encode_tool(tool: ToolSpec) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _encode_message(message: Message, model: Model, requires_reasoning: bool) -> Iterator[Json]:
    """Yield the wire messages for `message`. Each tool result is a separate message."""
    if message.role == "model":
        yield _encode_assistant_message(message, model, requires_reasoning)
    elif len(message.parts) == 1 and isinstance(message.parts[0], Text):
        yield {"role": "user", "content": message.parts[0].text}
    else:
        for result in message.get_parts(ToolResult):
            content = f"Error: {result.text}" if result.is_error else result.text
            yield {"role": "tool", "tool_call_id": result.call_id, "content": content}
        if message.media:
            text_blocks = [{"type": "text", "text": message.text}] if message.text else []
            yield {"role": "user", "content": [*text_blocks, *map(_encode_media, message.media)]}
        elif message.text:
            yield {"role": "user", "content": message.text}


def _encode_assistant_message(message: Message, model: Model, requires_reasoning: bool) -> Json:
    encoded: Json = {"role": "assistant", "content": message.text or None}
    if requires_reasoning:
        encoded["reasoning_content"] = ""
    for reasoning in message.get_parts(Reasoning):
        # Store format 1 keyed `provider_data` by the model's name.
        encoded |= reasoning.provider_data.get(model.provider_tag) or reasoning.provider_data.get(str(model), {})
    if message.tool_calls:
        encoded["tool_calls"] = [
            _encode_tool_call(call) | call.provider_data.get(model.provider_tag, {}) for call in message.tool_calls
        ]
    return encoded


def _encode_tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _encode_media(media: Media) -> Json:
    mime_type = media.canonical_mime_type
    if mime_type.startswith("audio/"):
        audio = {"data": media.base64_data, "format": "wav" if mime_type == "audio/wav" else "mp3"}
        return {"type": "input_audio", "input_audio": audio}
    data_url = f"data:{mime_type};base64,{media.base64_data}"
    if mime_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": data_url}}
    return {"type": "file", "file": {"filename": media.name or "document.pdf", "file_data": data_url}}


class ThinkTagParser:
    """Separates a leading `<think>…</think>` block from the answer, even if a tag spans several deltas."""

    def __init__(self) -> None:
        #: "start", "thinking", "after_thinking" or "answer".
        self._state = "start"
        #: Text that may be the start of a tag.
        self._buffer = ""

    def split_delta(self, delta: str) -> tuple[str, str]:
        """Return the answer text and the reasoning text that `delta` adds."""
        if self._state == "answer":
            return delta, ""
        text = self._buffer + delta
        thoughts = ""
        self._buffer = ""
        if self._state == "start":
            if text.lstrip().startswith("<think>"):
                self._state = "thinking"
                text = text.lstrip().removeprefix("<think>")
            elif "<think>".startswith(text.lstrip()):
                self._buffer = text
                return "", ""
            else:
                self._state = "answer"
        if self._state == "thinking":
            thoughts, closing_tag, text = text.partition("</think>")
            if not closing_tag:
                partial_tags = ("</think>"[:length] for length in range(7, 0, -1))
                self._buffer = next(filter(thoughts.endswith, partial_tags), "")
                return "", thoughts.removesuffix(self._buffer)
            self._state = "after_thinking"
        if self._state == "after_thinking" and (text := text.lstrip()):
            self._state = "answer"
        return text, thoughts

    def flush(self) -> tuple[str, str]:
        """Return the answer text and the reasoning text that are still buffered at the end of the stream."""
        return ("", self._buffer) if self._state == "thinking" else (self._buffer, "")


class StreamReader:
    """The `EventReader` of the Chat Completions API."""

    def __init__(self, model: Model, builder: ResponseBuilder) -> None:
        self._model = model
        self._builder = builder
        #: Reasoning fields without which some servers reject the next request of a tool loop.
        self._fields_to_resend: Json = {}
        self._reasoning_deltas: list[str] = []
        self._tool_calls: list[Json] = []
        self._think_tag_parser = ThinkTagParser()
        self._is_refusal = False
        self._ends_with_usage = False

    def read_event(self, event: Json) -> None:
        if raw_usage := event.get("usage"):
            self._builder.usage = _parse_usage(raw_usage)
            self._builder.priced_units = _count_audio_tokens(raw_usage)
        read_service_tier(event, self._builder)
        self._ends_with_usage = bool(raw_usage) and not event.get("choices")
        if not event.get("choices"):
            return
        choice = event["choices"][0]
        delta = choice.get("delta") or choice.get("message") or {}
        if finish_reason := choice.get("finish_reason"):
            self._builder.finish_reason = "stop" if finish_reason in _NORMAL_FINISH_REASONS else finish_reason
        if len(delta) == 1 and (content := delta.get("content")):  # Nearly every event has only this field.
            self._read_content(content)
            return
        for index, fragment in enumerate(delta.get("tool_calls") or ()):
            # The calls of a non-streamed message are complete, so they are distinct even if they share an id.
            self._merge_tool_call(fragment if choice.get("delta") else fragment | {"index": index})
        for fragment in delta.get("reasoning_details") or ():
            self._merge_reasoning_detail(fragment)
        if extra_content := delta.get("extra_content"):  # Holds Gemini's thought signature.
            self._fields_to_resend["extra_content"] = extra_content
        if reasoning := delta.get("reasoning_content"):
            self._reasoning_deltas.append(reasoning)
        self._builder.append_delta(Reasoning, reasoning or _get_reasoning_text(delta))
        self._is_refusal |= bool(delta.get("refusal"))
        self._read_content(delta.get("content") or delta.get("refusal") or "")

    def finish_stream(self) -> None:
        builder = self._builder
        text, thoughts = self._think_tag_parser.flush()
        builder.append_delta(Reasoning, thoughts)
        builder.append_delta(Text, text)
        if builder.finish_reason is None and self._ends_with_usage:  # Snowflake sends no finish reason.
            output_tokens = (builder.usage.output_tokens or 0) + (builder.usage.thought_tokens or 0)
            builder.finish_reason = "length" if output_tokens >= (builder.max_output_tokens or math.inf) else "stop"
        if self._is_refusal:
            builder.finish_reason = "refusal"
        if self._reasoning_deltas and (self._tool_calls or self._model.traits.requires_reasoning_history):
            self._fields_to_resend["reasoning_content"] = "".join(self._reasoning_deltas)
        if self._fields_to_resend:
            builder.add_part(Reasoning("", {self._model.provider_tag: self._fields_to_resend}))
        for call in self._tool_calls:
            extra_content = call.get("extra_content")
            provider_data = {self._model.provider_tag: {"extra_content": extra_content}} if extra_content else {}
            builder.add_tool_call(call["id"], call["name"], call["arguments"], provider_data)

    def _read_content(self, content: str | list[Json]) -> None:
        if isinstance(content, str):
            text, thoughts = self._think_tag_parser.split_delta(content)
            if thoughts:
                self._builder.append_delta(Reasoning, thoughts)
            self._builder.append_delta(Text, text)
            return
        for block in content:
            if thinking := block.get("thinking"):
                if not isinstance(thinking, str):
                    thinking = "".join(fragment.get("text", "") for fragment in thinking)
                self._builder.append_delta(Reasoning, thinking)
            else:
                self._read_content(block.get("text") or "")

    def _merge_reasoning_detail(self, fragment: Json) -> None:
        """Merge `fragment` into its block. OpenRouter streams fragments, but a signature covers the whole block."""
        if any(fragment.get(name) for name in ("text", "summary", "data")):
            self._builder.count_output(1)
        blocks = self._fields_to_resend.setdefault("reasoning_details", [])
        last_block = blocks[-1] if blocks else {}
        is_same_block = all(last_block.get(name) == fragment.get(name) for name in ("type", "index"))
        if not is_same_block or last_block.get("signature") or "data" in fragment:
            blocks.append(dict(fragment))
            return
        for name, value in fragment.items():
            if value:
                last_block[name] = (last_block.get(name) or "") + value if name in ("text", "summary") else value

    def _merge_tool_call(self, fragment: Json) -> None:
        index = fragment.get("index")
        call_id = fragment.get("id")
        function = fragment.get("function") or {}
        call = next((candidate for candidate in reversed(self._tool_calls) if candidate["index"] == index), None)
        # Some servers send index 0, or no index, for every call, so a new id also starts a new call.
        if call is None or (call_id and call["id"] and call_id != call["id"]):
            call = {"index": index, "id": call_id, "name": "", "arguments": ""}
            self._tool_calls.append(call)
            self._builder.count_output(1)
        call["name"] = function.get("name") or call["name"]
        call["extra_content"] = fragment.get("extra_content") or call.get("extra_content")
        arguments = function.get("arguments") or ""
        arguments_text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        self._builder.count_output(len(arguments_text))
        call["arguments"] += arguments_text


def read_service_tier(response: Json, builder: ResponseBuilder) -> None:
    """Record the service tier that `response` reports. "auto" only echoes the request."""
    if (service_tier := response.get("service_tier")) and service_tier != "auto":
        builder.price_context["service_tier"] = str(service_tier)


def _get_reasoning_text(delta: Json) -> str:
    """Return the reasoning in `delta`. A server may repeat it in several fields, so only the first is read."""
    details = delta.get("reasoning_details") or ()
    return (
        delta.get("reasoning") or delta.get("reasoning_text") or "".join(detail.get("text") or "" for detail in details)
    )


def _count_audio_tokens(raw_usage: Json) -> dict[str, int]:
    return {
        "input_audio_tokens": (raw_usage.get("prompt_tokens_details") or {}).get("audio_tokens") or 0,
        "output_audio_tokens": (raw_usage.get("completion_tokens_details") or {}).get("audio_tokens") or 0,
    }


def _parse_usage(raw_usage: Json) -> Usage:
    prompt_tokens = raw_usage.get("prompt_tokens")
    output_tokens = raw_usage.get("completion_tokens")
    total_tokens = raw_usage.get("total_tokens")
    thought_tokens = (raw_usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    prompt_details = raw_usage.get("prompt_tokens_details") or {}
    if prompt_tokens is not None and output_tokens is not None:
        # Most servers include reasoning in `completion_tokens`, but some add it only to `total_tokens`.
        total_tokens = total_tokens or prompt_tokens + output_tokens
        output_tokens = min(output_tokens, max(total_tokens - prompt_tokens - (thought_tokens or 0), 0))
        if not thought_tokens and total_tokens > prompt_tokens + output_tokens:
            thought_tokens = total_tokens - prompt_tokens - output_tokens
    if not total_tokens:  # A server that does not count tokens sends zeros.
        return Usage()
    cached_tokens = prompt_details.get("cached_tokens", raw_usage.get("num_cached_tokens"))  # The latter is Mistral's.
    usage = Usage(prompt_tokens, cached_tokens, output_tokens, thought_tokens, total_tokens)
    usage.cache_write_tokens = prompt_details.get("cache_write_tokens")
    usage.cost_usd = parse_billed_cost(raw_usage)
    return usage


def parse_billed_cost(raw_usage: Json) -> float | None:
    """Return the reported cost in US dollars, or None. OpenRouter sends a number, and Perplexity an object."""
    cost = raw_usage.get("cost")
    if isinstance(cost, dict):
        cost = cost.get("total_cost")
    if not isinstance(cost, int | float):
        return None
    if not raw_usage.get("is_byok"):
        return cost
    # With the user's own upstream key, `cost` is only OpenRouter's fee.
    upstream_cost = (raw_usage.get("cost_details") or {}).get("upstream_inference_cost")
    return cost + upstream_cost if isinstance(upstream_cost, int | float) else None
