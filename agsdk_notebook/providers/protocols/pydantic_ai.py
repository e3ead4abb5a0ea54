"""An adapter from pydantic-ai models to `Provider`. The import takes seconds, so `Client` does it on first use."""

import asyncio
import json
from collections.abc import Iterator
from dataclasses import replace

from pydantic_ai import exceptions, messages, models
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.usage import RequestUsage

from agsdk_notebook.errors import ModelError
from agsdk_notebook.messages import Json, Media, Message, Reasoning, Request, Text, ToolCall, ToolResult
from agsdk_notebook.providers import error_mapping, http, tool_calls
from agsdk_notebook.providers.base import ModelCapabilities, ResponseBuilder
from agsdk_notebook.providers.destination import check_pydantic_ai_destination
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.protocols import openai_chat, strict_schema
from agsdk_notebook.providers.resources import ProviderResources
from agsdk_notebook.usage import Usage

#: The fields of a response part that later requests must include.
_FIELDS_TO_RESEND = ("id", "signature", "provider_name", "provider_details")
#: The counts with their own price, which have the same names in pydantic-ai and genai-prices.
_PRICED_UNITS = ("input_audio_tokens", "cache_audio_read_tokens", "output_audio_tokens")
_FINISH_REASONS = {"tool_call": "stop"}
_MIME_PREFIX_BY_PROFILE_FLAG = {
    "supports_image_input": "image/",
    "supports_document_input": "application/pdf",
    "supports_audio_file_input": "audio/",
    "supports_video_input": "video/",
}


class PydanticAiProvider:
    """A `Provider` that sends requests through a pydantic-ai model object."""

    def __init__(self, model: Model, capabilities: ModelCapabilities, resources: ProviderResources) -> None:
        self._model = model
        self._credentials = resources.credentials
        self._instance: models.Model = model.instance or _get_or_create_instance(model, resources)
        try:
            check_pydantic_ai_destination(model, self._instance.base_url or "", resources.credentials)
        except ModelError:
            # The next attempt must read the environment again, in case the user has exported the variable.
            resources.pydantic_ai_models.pop((model.name, asyncio.get_running_loop()), None)
            raise
        profile = self._instance.profile
        mime_prefixes = tuple(
            prefix for flag, prefix in _MIME_PREFIX_BY_PROFILE_FLAG.items() if profile.get(flag, True)
        )
        self.capabilities = replace(capabilities, mime_prefixes=mime_prefixes, supports_schema_with_tools=False)

    async def stream(self, request: Request, builder: ResponseBuilder) -> None:
        model = self._model
        history = [
            _encode_message(message, model.provider_tag, request.system_prompt)
            for message in tool_calls.normalize_tool_messages(request)
        ]
        options: Json = {
            "model_settings": self._build_settings(request),
            "model_request_parameters": self._build_parameters(request),
        }
        try:
            async with (
                http.IdleTimeout(model) as idle_timeout,
                model_request_stream(self._instance, history, instrument=False, **options) as stream,
            ):
                async for event in stream:
                    _read_event(event, builder)
                    idle_timeout.record_output(builder.output_character_count, builder.is_streaming_text)
                response = stream.get()
        except ModelError:
            raise
        except Exception as error:
            raise self._map_error(error, has_output=not builder.is_empty) from None
        _read_final_response(response, builder, model.provider_tag)

    def _build_settings(self, request: Request) -> Json:
        model = self._model
        settings = {
            "temperature": model.temperature,
            "max_tokens": request.max_output_tokens or model.max_tokens,
            "thinking": False if model.thinking == "none" else model.thinking,
            "extra_headers": model.resolve_headers(self._credentials) or None,
            "cache": request.enable_prompt_cache or None,
            "max_retries": 0,  # Only `RequestSender` retries, so that a retry is displayed and can be stopped.
        }
        # The Responses API retains requests by default. Chat Completions does not, and compatible servers may reject
        # the field. A setting on the user's model object takes precedence.
        if _uses_responses_api(self._instance) and "openai_store" not in (self._instance.settings or {}):
            settings["openai_store"] = False
        return {name: value for name, value in settings.items() if value is not None}

    def _build_parameters(self, request: Request) -> models.ModelRequestParameters:
        tools = [
            ToolDefinition(name=tool.name, description=tool.description, parameters_json_schema=tool.parameters)
            for tool in request.tools
        ]
        schema = self.capabilities.get_enforceable_schema(self._model, request)
        if schema:  # Claude's strict subset of JSON Schema is roughly what every provider can enforce.
            schema = strict_schema.to_strict_schema(schema)
        if not (schema and self._instance.profile.get("supports_json_schema_output")):
            return models.ModelRequestParameters(function_tools=tools)
        output_object = OutputObjectDefinition(schema, "answer")
        return models.ModelRequestParameters(function_tools=tools, output_mode="native", output_object=output_object)

    def _map_error(self, error: Exception, *, has_output: bool) -> ModelError:
        model = self._model
        redact = self._credentials.redact
        body = getattr(error, "body", None)
        if not isinstance(body, str):
            body = json.dumps(body, default=str) if body else str(error)
        if getattr(error, "in_stream", False):
            event = {"error": getattr(error, "body", None) or body}
            return error_mapping.map_stream_error(model, event, {}, redact, has_output=has_output)
        if isinstance(error, exceptions.ModelHTTPError):
            return error_mapping.map_http_error(model, error.status_code, error.headers or {}, body, redact)
        detail = error_mapping.extract_error_detail(json.dumps(str(error) or type(error).__name__), redact)
        if has_output:
            return ModelError(f"The stream from {model} ended before the answer was complete: {detail}", retryable=True)
        is_unreachable = isinstance(error, exceptions.ModelConnectionError)
        remedy = "Check the network and the proxy." if is_unreachable else "Check the model's name and its settings."
        return ModelError(f"{model} failed: {detail} {remedy}", retryable=is_unreachable, is_systemic=is_unreachable)


def _get_or_create_instance(model: Model, resources: ProviderResources) -> models.Model:
    """Return the running loop's pydantic-ai model object, since its HTTP client is bound to one event loop."""
    cache_key = (model.name, asyncio.get_running_loop())
    if cache_key not in resources.pydantic_ai_models:
        try:
            resources.pydantic_ai_models[cache_key] = models.infer_model(model.name)
        except Exception as error:  # A missing package or API key, or an unknown provider. `error` names the remedy.
            raise ModelError(
                f"{model} cannot be used: {resources.credentials.redact(str(error))}", is_systemic=True
            ) from None
    instance = resources.pydantic_ai_models[cache_key]
    assert isinstance(instance, models.Model)
    return instance


def _uses_responses_api(instance: models.Model) -> bool:
    while isinstance(instance, WrapperModel):
        instance = instance.wrapped
    # Compare class names, because importing the class requires the optional `openai` package.
    return any(base_class.__name__ == "OpenAIResponsesModel" for base_class in type(instance).__mro__)


def _encode_message(message: Message, provider_tag: str, system_prompt: str) -> messages.ModelMessage:
    if message.role == "model":
        response_parts = list(_encode_response_parts(message, provider_tag))
        provider_name = next((part.provider_name for part in response_parts if part.provider_name), None)
        return messages.ModelResponse(response_parts, provider_name=provider_name)
    request_parts: list[messages.ModelRequestPart] = [
        messages.ToolReturnPart(
            result.name,
            [result.text, *map(_encode_media, result.media)] if result.media else result.text,
            result.call_id,
            outcome="failed" if result.is_error else "success",
        )
        for result in message.get_parts(ToolResult)
    ]
    if media := message.get_parts(Media):
        request_parts.append(messages.UserPromptPart([message.text, *map(_encode_media, media)]))
    elif message.text:
        request_parts.append(messages.UserPromptPart(message.text))
    return messages.ModelRequest(request_parts, instructions=system_prompt)


def _encode_media(media: Media) -> messages.BinaryContent:
    return messages.BinaryContent(media.data, media_type=media.canonical_mime_type)


def _encode_response_parts(
    message: Message, provider_tag: str
) -> Iterator[messages.TextPart | messages.ThinkingPart | messages.ToolCallPart]:
    for part in message.parts:
        if isinstance(part, Text):
            yield messages.TextPart(part.text, **part.provider_data.get(provider_tag, {}))
        elif isinstance(part, Reasoning) and provider_tag in part.provider_data:
            yield messages.ThinkingPart(part.text, **part.provider_data[provider_tag])
        elif isinstance(part, ToolCall):
            yield messages.ToolCallPart(part.name, part.arguments, part.id, **part.provider_data.get(provider_tag, {}))


def _read_event(event: object, builder: ResponseBuilder) -> None:
    """Stream the text or reasoning in `event` to the listener of `builder`."""
    update = event.part if isinstance(event, messages.PartStartEvent) else getattr(event, "delta", None)
    if isinstance(update, messages.ToolCallPart):
        builder.is_streaming_text = False
        builder.count_output(1)
    elif isinstance(update, messages.ToolCallPartDelta):
        builder.count_output(len(update.args_delta or ""))
    elif isinstance(update, messages.TextPart | messages.ThinkingPart):
        builder.append_delta(Text if isinstance(update, messages.TextPart) else Reasoning, update.content)
    elif isinstance(update, messages.TextPartDelta | messages.ThinkingPartDelta):
        part_type = Text if isinstance(update, messages.TextPartDelta) else Reasoning
        builder.append_delta(part_type, update.content_delta or "")
    builder.flush_deltas()


def _read_final_response(response: messages.ModelResponse, builder: ResponseBuilder, provider_tag: str) -> None:
    """Replace the streamed parts in `builder` with the final parts, which include the signatures."""
    builder.usage = _convert_usage(response.usage)
    builder.priced_units = {unit: getattr(response.usage, unit) for unit in _PRICED_UNITS}
    openai_chat.read_service_tier(response.provider_details or {}, builder)
    # pydantic-ai supplies a default finish reason for an interrupted stream, but such a stream has no token counts.
    is_complete = (response.provider_details or {}).get("finish_reason") or response.usage.total_tokens
    finish_reason = _FINISH_REASONS.get(response.finish_reason or "", response.finish_reason)
    builder.finish_reason = finish_reason if is_complete else None
    builder.clear_parts()
    for part in response.parts:
        fields = {name: value for name in _FIELDS_TO_RESEND if (value := getattr(part, name, None))}
        provider_data = {provider_tag: json.loads(json.dumps(fields, default=str))} if fields else {}
        if isinstance(part, messages.TextPart):
            builder.add_part(Text(part.content, provider_data=provider_data))
        elif isinstance(part, messages.ThinkingPart):
            builder.add_part(Reasoning(part.content, provider_data))
        elif isinstance(part, messages.ToolCallPart):
            builder.add_tool_call(part.tool_call_id, part.tool_name, part.args_as_json_str(), provider_data)


def _convert_usage(raw_usage: RequestUsage) -> Usage:
    if not raw_usage.total_tokens:
        return Usage()
    thought_tokens = raw_usage.output_reasoning_tokens
    answer_tokens = raw_usage.output_tokens - thought_tokens
    usage = Usage(
        raw_usage.input_tokens, raw_usage.cache_read_tokens, answer_tokens, thought_tokens, raw_usage.total_tokens
    )
    usage.cache_write_tokens = raw_usage.cache_write_tokens
    return usage
