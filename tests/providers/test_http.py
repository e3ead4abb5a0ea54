"""Proxy selection, and the stream state that selects the idle timeout."""

import os

import pytest

from agsdk_notebook import Chat
from agsdk_notebook.providers import http, model_parser
from agsdk_notebook.providers.base import ResponseBuilder, StreamListener
from agsdk_notebook.providers.protocols import anthropic, openai_responses
from tests.support.protocols import AnthropicMessagesCodec, ResponsesCodec
from tests.support.provider import make_tool_call


async def test_runtime_turn_bypasses_proxy_for_loopback_and_keeps_proxy_settings(
    provider, monkeypatch, unused_tcp_port
):
    proxy_url = f"http://127.0.0.1:{unused_tcp_port}"
    monkeypatch.setenv("https_proxy", proxy_url)
    monkeypatch.setenv("http_proxy", proxy_url)
    monkeypatch.setenv("no_proxy", "intranet")
    monkeypatch.setenv("NO_PROXY", "")

    async with Chat(tools=["view_file"]) as chat:  # A built-in tool starts the SDK's runtime.
        turn = await chat.ask("Hi")

    assert turn.text == "re: Hi"
    assert http.get_proxy("https://models.example") == proxy_url
    assert http.get_proxy("https://intranet") is None
    assert "intranet" in os.environ["no_proxy"]


@pytest.mark.parametrize(
    ("codec_class", "reader_class"),
    [
        pytest.param(AnthropicMessagesCodec, anthropic.StreamReader, id="messages"),
        pytest.param(ResponsesCodec, openai_responses.StreamReader, id="responses"),
    ],
)
def test_start_of_tool_call_clears_is_streaming_text(codec_class, reader_class):
    # A model may send no events while it generates a call's arguments, so the short idle timeout must not apply.
    codec = codec_class({"model": "m", "messages": [], "input": []})
    builder = ResponseBuilder(StreamListener())
    reader = reader_class(model_parser.parse_model("openai/m"), builder)

    for event in codec.build_text_events("Let me."):
        reader.read_event(event)
    assert builder.is_streaming_text is True

    for event in codec.build_end_events(make_tool_call("add", a=1))[:3]:
        reader.read_event(event)
    assert builder.is_streaming_text is False
