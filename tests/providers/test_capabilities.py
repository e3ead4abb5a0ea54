"""Handling of media that a model does not support, according to the catalog or its server."""

import json

import pytest

from agsdk_notebook import InputError
from agsdk_notebook.messages import Media
from agsdk_notebook.providers import model_parser
from agsdk_notebook.providers.capabilities import get_default_capabilities
from tests.support.provider import MODELS_BY_PROTOCOL, make_tool_call
from tests.support.tools import plot

#: The model, the path at which its server reports its capabilities, and the response.
TEXT_ONLY_SERVERS = {
    "llama.cpp": (
        "openai/m",
        "/props",
        {"default_generation_settings": {"n_ctx": 8192}, "modalities": {"vision": False}},
    ),
    "ollama": ("ollama/m", "/api/show", {"capabilities": ["completion", "tools"]}),
}


@pytest.fixture(params=TEXT_ONLY_SERVERS)
def text_only_chat(request, chat, provider):
    model, path, server_info = TEXT_ONLY_SERVERS[request.param]
    provider.info_responses[path] = server_info
    chat.use(model)
    chat.tools.add(plot)
    return chat


async def test_image_attachment_is_rejected_for_text_only_server(text_only_chat):
    with pytest.raises(InputError, match="it reads text"):
        await text_only_chat.ask("Look", attach=plot())


async def test_image_in_tool_result_is_replaced_with_placeholder_for_text_only_server(text_only_chat, provider):
    provider.enqueue(make_tool_call("plot"))
    await text_only_chat.ask("Plot")
    assert "cannot read" in provider.requests[-1].last_text
    assert "image_url" not in json.dumps(provider.requests[-1].body)


@pytest.mark.parametrize(
    ("model", "media", "error_pattern"),
    [
        (MODELS_BY_PROTOCOL["responses"], Media("a.wav", "audio/wav", b"RIFF"), "it reads text, image"),
        (MODELS_BY_PROTOCOL["messages"], Media("a.png", "image/png", bytes(8 * 10**6)), "up to 7.5 MB"),
    ],
    ids=["audio", "large image"],
)
async def test_unsupported_attachment_is_rejected_before_request(chat, provider, model, media, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        await chat.ask("Look", attach=media, model=model)
    assert provider.requests == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("openai/gpt-6-luna", True),
        ("anthropic/claude-sonnet-5", True),
        ("google/gemini-3.8-flash", True),
        ("google/gemini-2.5-flash", False),
        ("google/gemma-4-31b-it", False),
        ("openai/gpt-oss-120b", False),
        ("deepseek/deepseek-v4", False),
        ("qwen/qwen3", False),
    ],
)
def test_schema_is_sent_with_tools_only_to_gpt_claude_and_gemini_3(name, expected):
    model = model_parser.parse_model(f"openrouter/{name}")
    assert get_default_capabilities(model).supports_schema_with_tools == expected
