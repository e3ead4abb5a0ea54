"""The protocol and the base URL that `Model` derives from its name and settings."""

import pytest

from agsdk_notebook.providers import model_parser


@pytest.mark.parametrize(
    ("name", "settings", "expected_protocol", "expected_url"),
    [
        ("openai/gpt-6-luna", {}, "responses", "https://api.openai.com/v1"),
        ("openai/gpt-audio", {}, "chat", "https://api.openai.com/v1"),
        ("openai/m", {"base_url": "http://box/v1/chat/completions"}, "chat", "http://box/v1"),
        ("openai/m", {"base_url": "http://box/v1?team=a", "api": "responses"}, "responses", "http://box/v1?team=a"),
        ("anthropic/m", {}, "messages", "https://api.anthropic.com/v1"),
        ("anthropic/m", {"base_url": "http://box/"}, "messages", "http://box/v1"),
        ("anthropic/m", {"base_url": "http://box/v1"}, "messages", "http://box/v1"),
        ("azure/d", {"base_url": "https://r.example/"}, "responses", "https://r.example/openai/v1"),
        ("azure/d", {"base_url": "https://r.example/openai/v1/"}, "responses", "https://r.example/openai/v1"),
        (
            "azure/d",
            {"base_url": "https://r.example/openai/deployments/d/chat/completions?api-version=2025-04-01"},
            "responses",
            "https://r.example/openai?api-version=2025-04-01",
        ),
    ],
)
def test_name_and_settings_determine_protocol_and_base_url(name, settings, expected_protocol, expected_url):
    model = model_parser.parse_model(name, **settings)
    assert model.protocol == expected_protocol
    assert model.resolved_url == expected_url


@pytest.mark.parametrize(
    ("host", "expected_url"),
    [
        ("", "http://127.0.0.1:11434/v1"),
        ("0.0.0.0", "http://127.0.0.1:11434/v1"),
        (":8080", "http://127.0.0.1:8080/v1"),
        ("box:1234", "http://box:1234/v1"),
        ("https://box/v1/", "https://box/v1"),
    ],
)
def test_ollama_host_is_normalized_to_base_url(monkeypatch, host, expected_url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert model_parser.parse_model("ollama/m").resolved_url == expected_url
