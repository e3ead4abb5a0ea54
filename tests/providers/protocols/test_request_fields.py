"""The fields of each built-in protocol's requests, compared with those that pydantic-ai sends."""

import re

import pytest
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.providers.google import GoogleProvider

from tests.support.provider import MODELS_BY_PROTOCOL, MockReply, make_tool_call
from tests.support.tools import THINK_AND_ADD, Sum, add, plot

EQUIVALENT_ENCODING = "the protocol accepts both encodings of this value"
EXPLICIT_DEFAULT = "pydantic-ai sends the provider's default explicitly"
THOUGHTS_REQUESTED = "the built-in client requests thoughts in order to display them"
OPTIONAL_ITEM_FIELD = "optional, and refers to no item because response storage is disabled"
#: By protocol, the path prefixes of the fields that only one client may send, each with its reason.
EXPECTED_DIFFERENCES = {
    "openai": {".messages.content.text": EQUIVALENT_ENCODING, ".tool_choice": EXPLICIT_DEFAULT},
    "responses": {
        ".reasoning.summary": THOUGHTS_REQUESTED,
        ".input.reasoning.summary": THOUGHTS_REQUESTED,
        ".input.message.content": EQUIVALENT_ENCODING,
        ".input.content": EQUIVALENT_ENCODING,
        ".input.role": EQUIVALENT_ENCODING,
        ".input.function_call.id": OPTIONAL_ITEM_FIELD,
        ".input.message.id": OPTIONAL_ITEM_FIELD,
        ".input.message.status": OPTIONAL_ITEM_FIELD,
        ".prompt_cache_options": EXPLICIT_DEFAULT,
        ".reasoning.context": EXPLICIT_DEFAULT,
        ".tool_choice": EXPLICIT_DEFAULT,
    },
    "messages": {
        ".thinking": THOUGHTS_REQUESTED,
        ".system": EQUIVALENT_ENCODING,
        ".tools.cache_control": "one cache breakpoint at the end also covers the tools and the system prompt",
        ".cache_control.ephemeral.ttl": EXPLICIT_DEFAULT,
        ".tool_choice": EXPLICIT_DEFAULT,
    },
    "gemini": {
        ".generationConfig.thinkingConfig": THOUGHTS_REQUESTED,
        ".contents.parts.functionResponse.response": "Google's types document the key `output`",
        ".contents.parts.functionResponse.parts": EQUIVALENT_ENCODING,
        ".tools.functionDeclarations.param": EQUIVALENT_ENCODING,
        ".generationConfig.responseModalities": EXPLICIT_DEFAULT,
        ".systemInstruction.role": EXPLICIT_DEFAULT,
        ".toolConfig": EXPLICIT_DEFAULT,
    },
}


def collect_field_paths(value, path=""):
    """Return the dotted paths of the fields in `value`, without list indices. Schemas and arguments are leaves."""
    if isinstance(value, list):
        return {field_path for item in value for field_path in collect_field_paths(item, path)}
    if not isinstance(value, dict) or path.lower().endswith(("schema", "parameters", "args", "_use.input")):
        return {path}
    if "type" in value and path.count(".") < 5:
        path += f".{value['type']}"
    return {field_path for name, item in value.items() for field_path in collect_field_paths(item, f"{path}.{name}")}


def create_pydantic_ai_model(protocol, provider):
    if protocol == "gemini":
        return GoogleModel("gemini-3.8-flash", provider=GoogleProvider(api_key="not-needed", base_url=provider.url))
    return {
        "openai": "pydantic-ai/openai-chat:gpt-4o",
        "responses": "pydantic-ai/openai:gpt-6-luna",
        "messages": "pydantic-ai/anthropic:claude-sonnet-5",
    }[protocol]


async def record_field_paths(chat, model, provider):
    """Run turns with a schema, tools and an image on `model`, and return the field paths of their five requests."""
    chat.use(model)
    provider.enqueue('{"total": 1}', THINK_AND_ADD, make_tool_call("plot"), MockReply("Red.", "So."), "Fine.")
    await chat.ask("Guess", schema=Sum)
    chat.tools.add(add, plot)
    await chat.ask("Add and plot")
    await chat.ask("Thanks")
    return collect_field_paths([request.body for request in provider.requests[-5:]])


async def test_unset_generation_settings_are_not_sent(chat, provider, protocol):
    await chat.ask("Hi")
    setting_pattern = "temperature|effort|thinkingLevel|[bB]udget|max_(output|completion)"
    assert not re.search(setting_pattern, str(provider.requests[0].body))


@pytest.mark.parametrize("protocol", EXPECTED_DIFFERENCES)
async def test_requests_differ_from_pydantic_ai_only_in_expected_fields(session, provider, protocol, monkeypatch):
    for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(variable, "not-needed")
    reference_model = create_pydantic_ai_model(protocol, provider)

    builtin_paths = await record_field_paths(session.get_chat("builtin"), MODELS_BY_PROTOCOL[protocol], provider)
    reference_paths = await record_field_paths(session.get_chat("reference"), reference_model, provider)

    differing_paths = builtin_paths ^ reference_paths
    prefixes = tuple(EXPECTED_DIFFERENCES[protocol])
    unexpected_paths = [path for path in differing_paths if not path.startswith(prefixes)]
    assert unexpected_paths == []
    assert builtin_paths & reference_paths
