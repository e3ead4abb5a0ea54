"""The `WireFormat` of OpenAI's Responses API.

Requests set `store: false`, so reasoning is received in encrypted form and resent with later requests.
"""

import json
from collections.abc import Iterator

from agsdk_notebook.messages import Json, Media, Message, Reasoning, Request, Text, ToolCall, ToolResult
from agsdk_notebook.providers import tool_calls
from agsdk_notebook.providers.base import ModelCapabilities, ResponseBuilder, StreamError
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.protocols import openai_chat
from agsdk_notebook.usage import Usage

OPTIONAL_FEATURE_ERROR_PATTERNS = {
    # Summaries need a verified organization, and an Azure deployment's name may not show whether its model reasons.
    "summary": r"reasoning\.summary|reasoning summaries",
    "earlier reasoning": r"invalid_encrypted_content|could not be (verified|decrypted)",
    "encryption": r"[Ee]ncrypted content is not supported",
    "schema": r"text\.format|invalid_json_schema",
    "cache": openai_chat.OPTIONAL_FEATURE_ERROR_PATTERNS["cache"],
}
build_headers = openai_chat.build_headers


def get_path(model: Model) -> str:
    return "/responses"


def build_body(model: Model, capabilities: ModelCapabilities, request: Request) -> Json:
    # An empty tag matches no `provider_data`, so earlier reasoning is omitted.
    provider_tag = "" if "earlier reasoning" in capabilities.rejected_features else model.provider_tag
    messages = tool_calls.normalize_call_ids(request.messages)
    breakpoint_fields = {} if "cache" in capabilities.rejected_features else openai_chat.get_breakpoint_fields(model)
    items = [item for message in messages for item in _encode_message(message, provider_tag, breakpoint_fields)]
    body: Json = {
        "model": model.name or "local",
        # Some models put `instructions` after the input, where it cannot be cached, so use a system message.
        "input": [{"type": "message", "role": "system", "content": request.system_prompt}, *items],
        "tools": [
            {
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.parameters,
                "strict": False,
            }
            for tool in request.tools
        ],
        "reasoning": {"effort": model.thinking} if model.thinking else {},
        "max_output_tokens": request.max_output_tokens or capabilities.max_tokens,
        "prompt_cache_options": openai_chat.build_cache_options(model, capabilities, request),
        "stream": True,
    }
    if schema := capabilities.get_enforceable_schema(model, request):
        text_format = {"type": "json_schema", "name": "answer", "schema": schema, "strict": request.is_schema_strict}
        body["text"] = {"format": text_format}
        if capabilities.is_llama_cpp:  # llama.cpp ignores `text`.
            body["json_schema"] = schema
    if model.traits.thinking_levels and model.thinking != "none":
        if "summary" not in capabilities.rejected_features:
            body["reasoning"]["summary"] = "auto"
        if "encryption" not in capabilities.rejected_features:
            body["include"] = ["reasoning.encrypted_content"]
    body = {name: value for name, value in body.items() if value}
    body["store"] = False
    if capabilities.temperature is not None:
        body["temperature"] = capabilities.temperature
    return body


def _encode_message(message: Message, provider_tag: str, breakpoint_fields: Json) -> Iterator[Json]:
    """Yield the input items for `message`."""
    if message.role == "model":
        yield from _encode_assistant_message(message, provider_tag)
        return
    for result in message.get_parts(ToolResult):
        text = f"Error: {result.text}" if result.is_error else result.text
        output = [{"type": "input_text", "text": text}, *map(_encode_media, result.media)] if result.media else text
        yield {"type": "function_call_output", "call_id": result.call_id, "output": output}
    text_blocks = [{"type": "input_text", "text": message.text}] if message.text else []
    cached_blocks = openai_chat.encode_cached_blocks(message, breakpoint_fields, "input_text", _encode_media)
    if content := cached_blocks or text_blocks + list(map(_encode_media, message.get_parts(Media))):
        yield {"type": "message", "role": "user", "content": content}


def _encode_assistant_message(message: Message, provider_tag: str) -> Iterator[Json]:
    for part in message.parts:
        if isinstance(part, Text):
            provider_data = part.provider_data.get(provider_tag, {})
            yield {"type": "message", "role": "assistant", "content": part.text} | provider_data
        elif isinstance(part, Reasoning) and provider_tag in part.provider_data:
            yield {"type": "reasoning"} | part.provider_data[provider_tag]
        elif isinstance(part, ToolCall):
            arguments = json.dumps(part.arguments, ensure_ascii=False)
            yield {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": arguments}


def _encode_media(media: Media) -> Json:
    data_url = f"data:{media.canonical_mime_type};base64,{media.base64_data}"
    if media.mime_type.startswith("image/"):
        return {"type": "input_image", "image_url": data_url, "detail": "auto"}
    return {"type": "input_file", "filename": media.name or "document.pdf", "file_data": data_url}


class StreamReader:
    """The `EventReader` of the Responses API."""

    def __init__(self, model: Model, builder: ResponseBuilder) -> None:
        self._provider_tag = model.provider_tag
        self._builder = builder
        self._is_refusal = False

    def read_event(self, event: Json) -> None:
        builder = self._builder
        if event.get("object") == "response":  # A server that ignores `stream` sends the whole response.
            self._read_whole_response(event)
            return
        match event["type"].removeprefix("response."):
            case "output_text.delta":
                builder.append_delta(Text, event["delta"])
            case "reasoning_summary_text.delta" | "reasoning_text.delta":
                builder.append_delta(Reasoning, event["delta"])
            case "reasoning_summary_part.added" if event.get("summary_index"):
                builder.append_delta(Reasoning, "\n\n")
            case "refusal.delta":
                builder.append_delta(Text, event["delta"])
                self._is_refusal = True
            case "output_item.added":
                builder.is_streaming_text = False
                builder.count_output(1)
            case "function_call_arguments.delta":
                builder.count_output(len(event.get("delta") or ""))
            case "output_item.done":
                self._close_item(event["item"])
            case "completed" | "incomplete" | "failed":
                self._read_final_response(event["response"])
            case "error":
                raise StreamError(event.get("error") or event)

    def finish_stream(self) -> None:
        pass

    def _read_whole_response(self, response: Json) -> None:
        for item in response["output"]:
            for block in (*(item.get("summary") or ()), *(item.get("content") or ())):
                self._is_refusal |= block["type"] == "refusal"
                part_type = Reasoning if item["type"] == "reasoning" else Text
                self._builder.append_delta(part_type, block.get("text") or block.get("refusal") or "")
            self._close_item(item)
        self._read_final_response(response)

    def _close_item(self, item: Json) -> None:
        if item["type"] == "function_call":
            self._builder.add_tool_call(item.get("call_id"), item["name"], item["arguments"])
        elif item["type"] == "reasoning" and item.get("encrypted_content"):
            fields_to_resend = {name: item[name] for name in ("id", "summary", "encrypted_content")}
            self._builder.append_delta(Reasoning, "", {self._provider_tag: fields_to_resend})
        elif item["type"] == "message" and item.get("phase"):
            self._builder.append_delta(Text, "", {self._provider_tag: {"phase": item["phase"]}})

    def _read_final_response(self, response: Json) -> None:
        if (raw_usage := response.get("usage")) and raw_usage.get("total_tokens"):
            self._builder.usage = _parse_usage(raw_usage)
        openai_chat.read_service_tier(response, self._builder)
        if response.get("error"):
            raise StreamError(response["error"])
        default_reason = "refusal" if self._is_refusal else "stop"
        finish_reason = (response.get("incomplete_details") or {}).get("reason") or default_reason
        self._builder.finish_reason = "length" if finish_reason == "max_output_tokens" else finish_reason


def _parse_usage(raw_usage: Json) -> Usage:
    input_details = raw_usage.get("input_tokens_details") or {}
    thought_tokens = (raw_usage.get("output_tokens_details") or {}).get("reasoning_tokens")
    answer_tokens = raw_usage["output_tokens"] - (thought_tokens or 0)
    cached_tokens = input_details.get("cached_tokens")
    usage = Usage(raw_usage["input_tokens"], cached_tokens, answer_tokens, thought_tokens, raw_usage["total_tokens"])
    usage.cache_write_tokens = input_details.get("cache_write_tokens")
    usage.cost_usd = openai_chat.parse_billed_cost(raw_usage)
    return usage
