"""Parsing and validation of model names and settings, and selection of the default model."""

import pytest

from agsdk_notebook import Chat, InputError
from agsdk_notebook.providers import model_parser

API_KEY = "sk-test-0123456789"


def test_default_model_is_local_without_api_key():
    assert str(Chat().model) == "local"


def test_default_model_is_gemini_with_google_api_key(monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", API_KEY)
    assert str(Chat().model) == "gemini/gemini-3.8-flash"


def test_model_variable_overrides_default_model(monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", API_KEY)
    monkeypatch.setenv("AGSDK_MODEL", "openrouter/a/b")
    model = Chat().model
    assert model.provider_name == "openrouter"
    assert model.name == "a/b"


@pytest.mark.parametrize(
    ("name", "settings", "error_pattern"),
    [
        ("gpt-4o", {}, "Use gemini/NAME, openai/NAME"),
        ("opnai/gpt-4o", {}, "Did you mean 'openai'"),
        ("local/none.gguf", {}, "no file"),
        ("openai/m", {"base_url": "localhost:8000"}, "such as http://"),
        ("openai/m", {"base_url": "http://me:password@host"}, "no password"),
        ("openai/m", {"key_env": API_KEY}, "not the key itself"),
        ("openai/m", {"thinking": "lots"}, "Choose from"),
        ("openai/m", {"temperature": float("nan")}, "must be from 0 to 2, got nan"),
    ],
)
def test_parse_model_rejects_invalid_name_or_setting(name, settings, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        model_parser.parse_model(name, **settings)


@pytest.mark.parametrize(
    ("name", "settings", "error_pattern"),
    [
        ("gemini-3.8-flash", {"thinking": "minimal"}, "Choose from none, low, medium, high"),
        ("ollama/qwen3", {"thinking": "xhigh"}, "Choose from none, low, medium, high"),
        ("gemini-3.1-pro", {"thinking": "none"}, "Choose from low, medium, high"),
        ("anthropic/claude-sonnet-5", {"temperature": 0}, "does not support --temperature"),
        ("anthropic/claude-haiku-4-5", {"thinking": "low", "temperature": 0}, "--temperature 0 with --thinking"),
        ("anthropic/claude-haiku-4-5", {"thinking": "low", "max_tokens": 1000}, "above 1,024"),
        ("gemini-2.5-flash", {"thinking": "none"}, "Choose from minimal"),
        ("gemini/m", {"api": "responses"}, "does not support --api responses"),
        ("openai/m", {"headers": ["X-Key=sk-0123"]}, "NAME=VARIABLE"),
        ("openai/m", {"base_url": "http://box/v1?key=abc"}, "secret in its query"),
        ("openai/m", {"priced_as": "nothing"}, "no price is known"),
        ("openai/m", {"rpm": 0}, "must be a positive integer, got 0"),
        ("pydantic-ai/mistral", {}, "lacks its provider"),
    ],
)
def test_chat_rejects_unsupported_model_setting(name, settings, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        Chat(name, **settings)


def test_pydantic_ai_model_without_extra_raises_with_install_command(monkeypatch):
    monkeypatch.setattr(model_parser.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r'pip install ".\[providers\]"'):
        Chat("pydantic-ai/mistral:mistral-large-latest")
