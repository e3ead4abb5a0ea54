"""The `WireFormat` of Anthropic's Messages API."""

from collections.abc import Iterator
from typing import assert_never

from agsdk_notebook.messages import (
    CACHE_BREAKPOINT_TAG,
    Json,
    Media,
    Message,
    Part,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
)
from agsdk_notebook.providers import tool_calls
from agsdk_notebook.providers.base import SCHEMA_VIOLATION_FINISH_REASON, ModelCapabilities, ResponseBuilder
from agsdk_notebook.providers.catalog import THINKING_BUDGET_TOKENS
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.protocols import openai_chat, strict_schema
from agsdk_notebook.usage import Usage

OPTIONAL_FEATURE_ERROR_PATTERNS = {
    "schema": r"output_config\.format|[Ss]chema is too complex|compiled grammar|too many (optional )?parameters",
    "earlier reasoning": r"signature|`thinking` block",
    "cache": r"cache_control",
}
#: The default `max_tokens` exceeds the thinking budget by at least this amount.
_MIN_ANSWER_TOKENS = 4096
_FINISH_REASONS = {
    "end_turn": "stop",
    "tool_use": "stop",
    "stop_sequence": "stop",
    "schema_enforcement_failed": SCHEMA_VIOLATION_FINISH_REASON,
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
}


def get_path(model: Model) -> str:
    return "/messages"


def build_headers(model: Model, api_key: str | None) -> dict[str, str]:
    headers = {"anthropic-version": "2023-06-01"}
    if api_key:
        headers["x-api-key"] = api_key
    return headers


def build_body(model: Model, capabilities: ModelCapabilities, request: Request) -> Json:
    # An empty tag matches no `provider_data`, so earlier reasoning is omitted.
    provider_tag = "" if "earlier reasoning" in capabilities.rejected_features else model.provider_tag
    supports_cache = "cache" not in capabilities.rejected_features
    thinking, effort = _build_thinking_config(model)
    output_config: Json = {"effort": effort} if effort else {}
    schema = capabilities.get_enforceable_schema(model, request)
    if schema and (schema := strict_schema.to_strict_schema(schema)):
        output_config["format"] = {"type": "json_schema", "schema": schema}
    messages = tool_calls.normalize_tool_messages(request)
    body = {
        "model": model.name or "local",
        "max_tokens": request.max_output_tokens or capabilities.max_tokens or get_default_max_tokens(model),
        "system": request.system_prompt,
        "tools": [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in request.tools
        ],
        "messages": [_encode_message(message, provider_tag, supports_cache) for message in messages],
        "thinking": thinking,
        "output_config": output_config,
        # A top-level `cache_control` marks the last block, so earlier blocks are byte-identical in the next request.
        "cache_control": {"type": "ephemeral"} if request.enable_prompt_cache and supports_cache else None,
        "stream": True,
    }
    body = {name: value for name, value in body.items() if value}
    if capabilities.temperature is not None:
        body["temperature"] = capabilities.temperature
    return body


def get_default_max_tokens(model: Model) -> int:
    thinking, _ = _build_thinking_config(model)
    return max(model.traits.default_max_tokens, int(thinking.get("budget_tokens", 0)) + _MIN_ANSWER_TOKENS)


def _build_thinking_config(model: Model) -> tuple[Json, str | None]:
    """Return the `thinking` field and the effort level."""
    traits = model.traits
    level = model.thinking
    if level == "none":
        return {"type": traits.thinking_disabled_type}, None
    if level and traits.uses_thinking_budget:
        budget_tokens = THINKING_BUDGET_TOKENS[level]
        if model.max_tokens:
            budget_tokens = min(budget_tokens, max(model.max_tokens // 2, 1024))
        return {"type": "enabled", "budget_tokens": budget_tokens}, None
    if level or traits.thinks_by_default:  # Without `display`, Claude omits the reasoning text.
        return {"type": "adaptive", "display": "summarized"}, level
    return {}, None


def _encode_message(message: Message, provider_tag: str, supports_cache: bool) -> Json:
    blocks: list[Json] = []
    for part in message.parts:
        blocks += _encode_part(part, provider_tag)
        if supports_cache and isinstance(part, Text) and CACHE_BREAKPOINT_TAG in part.provider_data:
            blocks[-1]["cache_control"] = {"type": "ephemeral"}
    return {"role": "assistant" if message.role == "model" else "user", "content": blocks}


def _encode_part(part: Part, provider_tag: str) -> Iterator[Json]:
    """Yield the content block for `part`, or nothing for blank text and for another model's reasoning."""
    match part:
        case Text():
            if part.text.strip():
                yield {"type": "text", "text": part.text}
        case Reasoning():
            provider_data = part.provider_data.get(provider_tag, {})
            if "data" in provider_data:
                yield {"type": "redacted_thinking", "data": provider_data["data"]}
            elif provider_data:
                yield {"type": "thinking", "thinking": part.text, "signature": provider_data["signature"]}
        case Media():
            source = {"type": "base64", "media_type": part.canonical_mime_type, "data": part.base64_data}
            yield {"type": "image" if part.mime_type.startswith("image/") else "document", "source": source}
        case ToolCall():
            yield {"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments}
        case ToolResult():
            result_message = Message("user", (Text(part.text), *part.media))
            content = _encode_message(result_message, provider_tag, supports_cache=False)["content"]
            yield {"type": "tool_result", "tool_use_id": part.call_id, "content": content, "is_error": part.is_error}
        case _:
            assert_never(part)


class StreamReader:
    """The `EventReader` of the Messages API."""

    def __init__(self, model: Model, builder: ResponseBuilder) -> None:
        self._provider_tag = model.provider_tag
        self._builder = builder
        self._raw_usage: Json = {}
        #: By index, each open block and the fragments of its signature or its arguments.
        self._open_blocks: dict[int, tuple[Json, list[str]]] = {}

    def read_event(self, event: Json) -> None:
        match event["type"]:
            case "content_block_delta":
                self._read_delta(event["index"], event["delta"])
            case "content_block_start":
                block = event["content_block"]
                self._open_blocks[event["index"]] = (block, [block.get("signature") or ""])
                self._builder.is_streaming_text = False
                self._builder.count_output(1)
                self._builder.append_delta(Reasoning, block.get("thinking", ""))
                self._builder.append_delta(Text, block.get("text", ""))
            case "content_block_stop":
                block, fragments = self._open_blocks.pop(event["index"])
                self._close_block(block, "".join(fragments))
            case "message":  # A server that ignores `stream` sends the whole message.
                for index, block in enumerate(event["content"]):
                    self.read_event({"type": "content_block_start", "index": index, "content_block": block})
                    self.read_event({"type": "content_block_stop", "index": index})
                self.read_event({"type": "message_delta", "delta": event, "usage": event.get("usage")})
            case "message_start":
                # Its output count is a placeholder, so the count of a stream that is cut short stays unknown.
                self._update_usage((event["message"].get("usage") or {}) | {"output_tokens": None})
            case "message_delta":
                self._update_usage(event.get("usage") or {})
                stop_reason = event["delta"].get("stop_reason")
                explanation = (event["delta"].get("stop_details") or {}).get("explanation")
                raw_reason = f"{stop_reason}: {explanation}" if explanation else stop_reason
                self._builder.finish_reason = _FINISH_REASONS.get(stop_reason, raw_reason)

    def finish_stream(self) -> None:
        pass

    def _read_delta(self, index: int, delta: Json) -> None:
        match delta["type"]:
            case "text_delta":
                self._builder.append_delta(Text, delta["text"])
            case "thinking_delta":
                self._builder.append_delta(Reasoning, delta["thinking"])
            case "signature_delta" | "input_json_delta":
                _, fragments = self._open_blocks[index]
                fragments.append(delta.get("signature") or delta.get("partial_json") or "")
                self._builder.count_output(len(fragments[-1]))

    def _close_block(self, block: Json, payload: str) -> None:
        """Add `block` to the reply. `payload` is a thinking block's signature or a tool call's arguments."""
        if block["type"] == "thinking" and payload:
            self._builder.append_delta(Reasoning, "", {self._provider_tag: {"signature": payload}})
        elif block["type"] == "redacted_thinking":
            self._builder.add_part(Reasoning("", {self._provider_tag: {"data": block["data"]}}))
        elif block["type"] == "tool_use":
            self._builder.add_tool_call(block.get("id"), block["name"], payload or block.get("input") or "")

    def _update_usage(self, raw_usage: Json) -> None:
        self._raw_usage |= {name: count for name, count in raw_usage.items() if count is not None}
        cache_read_tokens = self._raw_usage.get("cache_read_input_tokens")
        cache_write_tokens = self._raw_usage.get("cache_creation_input_tokens")
        # `input_tokens` excludes cache reads and cache writes.
        prompt_tokens = self._raw_usage.get("input_tokens", 0) + (cache_read_tokens or 0) + (cache_write_tokens or 0)
        output_tokens = self._raw_usage.get("output_tokens")
        thought_tokens = (self._raw_usage.get("output_tokens_details") or {}).get("thinking_tokens")
        if total_tokens := prompt_tokens + (output_tokens or 0):
            answer_tokens = None if output_tokens is None else output_tokens - (thought_tokens or 0)
            self._builder.usage = Usage(prompt_tokens, cache_read_tokens, answer_tokens, thought_tokens, total_tokens)
            self._builder.usage.cache_write_tokens = cache_write_tokens
            self._builder.usage.cost_usd = openai_chat.parse_billed_cost(self._raw_usage)
        if speed := self._raw_usage.get("speed"):
            self._builder.price_context["speed"] = str(speed)
        if search_count := (self._raw_usage.get("server_tool_use") or {}).get("web_search_requests"):
            self._builder.priced_units["web_searches"] = search_count
