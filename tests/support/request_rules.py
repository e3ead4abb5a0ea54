"""The requests that the real services reject. Each rule names its source; none was observed at a hosted service."""

import collections.abc
import functools
import json
import re
import types
import typing

import typing_extensions

from tests.support.protocols import SIGNATURE_PREFIXES

#: Fields that compatible servers add to Chat Completions.
_EXTENSIONS = ("reasoning", "reasoning_content", "reasoning_details", "extra_content", "cache_control")
_BOUNDS = re.compile(r'"(minimum|maximum|exclusiveM\w+|multipleOf|minLength|maxLength|maxItems)": \d')


def find_validation_error(request):
    """Return the first reason why the service would reject `request`, or None."""
    return next(_RULES[request.codec.name](request, request.body), None)


def _check_chat_request(request, body):
    from openai.types.chat.completion_create_params import CompletionCreateParams

    yield from iter_type_errors(_remove_fields(body, _EXTENSIONS), CompletionCreateParams)
    model = body["model"]
    # OpenAI's refusal, as quoted in public bug reports, and pydantic-ai's profiles/openai.py.
    if re.match(r"gpt-(5\.6|6)", model) and body.get("tools") and body.get("reasoning_effort") != "none":
        yield (
            f"Function tools with reasoning_effort are not supported for {model} in /v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
        )
    if re.match(r"gpt-.*-pro", model):  # The models' pages at OpenAI.
        yield "This model is only supported in v1/responses and not in v1/chat/completions."
    if re.match(r"gpt-[56]", model) and "max_tokens" in body:  # The docstring of max_tokens in openai.
        yield "Unsupported parameter: 'max_tokens' is not supported with this model."
    yield from _check_sampling(body, body.get("reasoning_effort"))
    schema = body.get("response_format", {}).get("json_schema")
    if schema and "claude" in model:  # Public bug reports against Anthropic's compatible endpoint.
        yield from (
            _check_claude_schema(schema["schema"]) if schema.get("strict") else ["json_schema.strict: Field required"]
        )
    if schema and model.startswith("deepseek"):  # pydantic-ai's providers/deepseek.py, as is the next.
        yield "This response_format type is unavailable now"
    replies = [message for message in body["messages"] if message["role"] == "assistant"]
    if model.startswith("deepseek") and body.get("tools") and any("reasoning_content" not in m for m in replies):
        yield "The `reasoning_content` in the thinking mode must be passed back to the API."
    for detail in (detail for message in replies for detail in message.get("reasoning_details", [])):
        if detail["type"] == "reasoning.text" and not (detail.get("signature") and detail.get("text")):
            yield "Invalid `signature` in `thinking` block"  # OpenRouter's guide, "Preserving reasoning blocks".
    calls = [call["id"] for message in replies for call in message.get("tool_calls") or []]
    if calls != [message["tool_call_id"] for message in body["messages"] if message["role"] == "tool"]:
        yield "An assistant message with 'tool_calls' must be followed by tool messages."  # OpenAI's refusal.


def _check_responses_request(request, body):
    from openai.types.responses.response_create_params import ResponseCreateParams

    yield from iter_type_errors(body, ResponseCreateParams)
    items = body["input"]
    for item in (item for item in items if item.get("type") == "reasoning"):  # OpenAI's guide to reasoning models.
        if item.get("encrypted_content") != SIGNATURE_PREFIXES["responses"] + item["id"]:
            yield f"Item with id '{item['id']}' not found. Items are not persisted when `store` is set to false."
    calls, outputs = (
        [i["call_id"] for i in items if i.get("type") == f"function_call{end}"] for end in ("", "_output")
    )
    if calls != outputs:  # OpenAI's refusal.
        yield "No tool output found for function call."
    if body["model"].startswith("gpt-4") and (body.get("include") or body.get("reasoning")):  # pydantic-ai's profile.
        yield "Encrypted content is not supported with this model."
    yield from _check_sampling(body, body.get("reasoning", {}).get("effort"))


def _check_sampling(body, effort):
    if re.match(r"gpt-(5|5\.6.*|6.*)$", body["model"]) and "temperature" in body and effort != "none":
        yield "Unsupported parameter: 'temperature' is not supported with this model."  # pydantic-ai's profile.


def _check_messages_request(request, body):
    from anthropic.types.beta.message_create_params import MessageCreateParams as Beta
    from anthropic.types.message_create_params import MessageCreateParams

    # The client's types have dropped `temperature`, which older models still take.
    typed = {name: value for name, value in body.items() if name != "temperature"}
    yield from iter_type_errors(typed, Beta if "beta=true" in request.path else MessageCreateParams)
    if "anthropic-version" not in map(str.lower, request.headers):  # Anthropic's API reference, as are the next.
        yield "anthropic-version: header is required"
    pending_call_ids = []
    ids = []
    for index, message in enumerate(body["messages"]):
        blocks = request.codec.to_blocks(message["content"])
        if not blocks or any(block["type"] == "text" and not block["text"].strip() for block in blocks):
            yield f"messages.{index}: text content blocks must contain non-whitespace text"
        if [block.get("tool_use_id") for block in blocks[: len(pending_call_ids)]] != pending_call_ids:
            yield f"messages.{index}: `tool_use` ids were found without `tool_result` blocks immediately after"
        pending_call_ids = [block["id"] for block in blocks if block["type"] == "tool_use"]
        ids += pending_call_ids
        for block in (block for block in blocks if block["type"] == "thinking"):  # pydantic-ai's profile.
            if block["signature"] != request.codec.compute_signature(block["thinking"], index):
                yield f"messages.{index}: Invalid `signature` in `thinking` block"
    if len(set(ids)) < len(ids) or not all(re.fullmatch(r"[\w-]+", call_id, re.ASCII) for call_id in ids):
        yield "`tool_use` ids must be unique and match '^[a-zA-Z0-9_-]+$'"
    if ids and not body.get("tools"):  # Public bug reports.
        yield "Requests which include `tool_use` or `tool_result` blocks must define `tools`."
    old_settings = "temperature" in body or "budget_tokens" in body.get("thinking", {})
    if old_settings and re.match(r"claude-\w+-(4-[78]|5)", body["model"]):  # pydantic-ai's profiles/anthropic.py.
        yield "`temperature` and `thinking.budget_tokens` are not supported for this model."
    if output_format := body.get("output_config", {}).get("format"):
        yield from _check_claude_schema(output_format["schema"])


def _check_claude_schema(schema):
    """Yield the violations of Anthropic's "Structured outputs: JSON Schema limitations"."""
    text = json.dumps(schema)
    if bound := _BOUNDS.search(text):
        yield f"The schema's property '{bound[1]}' is not supported"
    if text.count('"type": "object"') != text.count('"additionalProperties": false'):
        yield "For 'object' type, 'additionalProperties' must be explicitly set to false"
    if any(f"#/$defs/{name}" in json.dumps(inner) for name, inner in schema.get("$defs", {}).items()):
        yield "Circular reference detected in schema definitions"


def _check_gemini_request(request, body):
    import pydantic
    from google.genai import types as genai

    try:
        contents = [genai.Content.model_validate(content) for content in body["contents"]]
        genai.GenerationConfig.model_validate(body.get("generationConfig", {}))
        for tool in body.get("tools", []):
            genai.Tool.model_validate(tool)
    except pydantic.ValidationError as error:
        yield f"Invalid JSON payload received. {error}"
    model = re.search(r"models/(.*):", request.path)[1]
    calls = 0
    for content in contents:
        results = sum(bool(part.function_response) for part in content.parts)
        if results != calls:  # Gemini's guide to function calling.
            yield "Please ensure that the number of function response parts is equal to the number of call parts."
        if 0 < results < len(content.parts) and re.match(r"gemini-3\.[7-9]", model):  # pydantic-ai's models/google.py.
            yield "Request contains an invalid argument."
        call_parts = [part for part in content.parts if part.function_call]
        if (
            call_parts and model.startswith("gemini-3") and not call_parts[0].thought_signature
        ):  # Its "Thought signatures".
            yield "Function call is missing a thought_signature in functionCall parts."
        calls = len(call_parts)
    config = body.get("generationConfig", {})
    thinking = config.get("thinkingConfig", {})  # pydantic-ai's profiles/google.py, as are the next.
    if model.startswith("gemini-3.8") and thinking.get("thinkingLevel") in ("MINIMAL", "XHIGH"):
        yield "Thinking level is not supported for this model."
    if "-pro" in model and thinking.get("thinkingBudget") == 0:
        yield "Budget 0 is invalid. This model only works in thinking mode."
    if model.startswith("gemini-2") and body.get("tools") and "responseMimeType" in config:
        yield "Function calling with a response mime type: 'application/json' is unsupported"


_RULES = {
    "chat": _check_chat_request,
    "responses": _check_responses_request,
    "messages": _check_messages_request,
    "gemini": _check_gemini_request,
}


def _remove_fields(body, names):
    def remove_from_item(item):
        return {name: value for name, value in item.items() if name not in names}

    def remove_from_message(item):
        return remove_from_item(item) | {
            key: list(map(remove_from_item, item[key]))
            for key in ("content", "tool_calls")
            if type(item.get(key)) is list
        }

    return remove_from_item(body) | {"messages": list(map(remove_from_message, body["messages"]))}


def iter_type_errors(value, expected_type, path="body"):
    """Yield each way in which `value` violates an official client's type. Unlike pydantic, reject unknown fields."""
    origin = typing.get_origin(expected_type)
    arguments = typing.get_args(expected_type)
    if origin in (typing.Union, types.UnionType):
        problems = []
        for option in arguments:
            if (problem := next(iter_type_errors(value, option, path), None)) is None:
                return
            problems.append(problem)
        yield max(problems, key=lambda problem: (problem.count("."), "type" not in problem))
    elif origin in (typing.Annotated, typing.Required):
        yield from iter_type_errors(value, arguments[0], path)
    elif isinstance(expected_type, typing_extensions.TypeAliasType):
        yield from iter_type_errors(value, expected_type.__value__, path)
    elif typing_extensions.is_typeddict(expected_type) and isinstance(value, dict):
        fields = _get_field_types(expected_type)
        yield from (f"{path}.{name}: unknown field" for name in value.keys() - fields.keys())
        for name, field in fields.items():
            if name in value:
                yield from iter_type_errors(value[name], field, f"{path}.{name}")
            elif typing.get_origin(field) is typing.Required:
                yield f"{path}.{name}: field required"
    elif origin in (list, collections.abc.Iterable, collections.abc.Sequence) and isinstance(value, list):
        for index, item in enumerate(value):
            yield from iter_type_errors(item, arguments[0], f"{path}.{index}")
    elif not _has_type(value, expected_type):
        yield f"{path}: invalid value"


def _has_type(value, expected_type):
    origin = typing.get_origin(expected_type) or expected_type
    if origin in (typing.Literal, typing_extensions.Literal):
        return value in typing.get_args(expected_type)
    return expected_type is object or type(value) is origin or (expected_type is float and type(value) is int)


@functools.cache
def _get_field_types(expected_type):
    return typing_extensions.get_type_hints(expected_type, include_extras=True)
