"""API keys and custom headers: which server receives them, and their redaction everywhere else."""

from pathlib import Path

import pytest

from agsdk_notebook import Chat, ModelError, set_key
from agsdk_notebook.providers import model_parser
from tests.support.provider import MockError

API_KEY = "sk-test-0123456789"
HOSTED_PROVIDERS = ["gemini", "openai", "anthropic", "openrouter"]


def read_store_bytes():
    return b"".join(path.read_bytes() for path in Path(".agsdk").glob("store.db*"))


@pytest.fixture
def azure_chat(chat, provider, monkeypatch):
    """Return a chat with a query in its base URL, and a header whose variable `TEAM` is unset."""
    chat.use("azure/d", base_url=f"{provider.url}?api-version=2025-04-01", headers={"X-Team": "TEAM"}, key_env="AZ")
    monkeypatch.setenv("AZ", "azure-0123456789")
    return chat


@pytest.fixture
def gateway_chat(chat, monkeypatch):
    """Return a pydantic-ai chat whose header variable is set after the model is selected."""
    chat.use("pydantic-ai/openai:gpt-6-luna", headers={"X-Gateway": "GATEWAY"})
    monkeypatch.setenv("GATEWAY", "Bearer GATEWAY-0123456789")
    monkeypatch.setenv("OPENAI_API_KEY", "not-needed")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "not-needed")
    return chat


@pytest.mark.parametrize("provider_name", HOSTED_PROVIDERS)
def test_missing_api_key_raises_with_variable_name(provider_name):
    model = model_parser.parse_model(f"{provider_name}/m")
    with pytest.raises(ModelError, match=f"{provider_name.upper()}_API_KEY"):
        model.get_api_key(Chat().workspace.credentials)


@pytest.mark.parametrize("provider_name", HOSTED_PROVIDERS)
def test_set_key_provides_api_key_without_surrounding_whitespace(provider_name):
    model = model_parser.parse_model(f"{provider_name}/m")
    set_key(provider_name, f" {API_KEY}\n")
    assert model.get_api_key(Chat().workspace.credentials) == API_KEY


async def test_api_key_is_sent_only_to_its_provider_or_when_key_env_names_it(chat, provider, monkeypatch):
    dotenv = f'\ufeffexport OPENAI_API_KEY="{API_KEY}"\r\nOPENAI_BASE_URL=http://127.0.0.1:1\r\n'
    Path(".env").write_bytes(dotenv.encode())
    monkeypatch.setenv("ANTHROPIC_API_KEY", "anthropic-0123456789")

    await chat.ask("key from .env")
    await chat.ask("another provider", model="gemini/m")
    chat.use("anthropic/m", base_url=provider.url)
    await chat.ask("another base URL")
    chat.use("anthropic/m", base_url=provider.url, key_env="ANTHROPIC_API_KEY")
    await chat.ask("explicit key_env")

    sent_keys = [
        request.headers.get("Authorization") or request.headers.get("x-api-key") for request in provider.requests
    ]
    assert sent_keys == [f"Bearer {API_KEY}", None, None, "anthropic-0123456789"]
    assert "x-goog-api-key" not in provider.requests[1].headers


async def test_api_key_is_redacted_from_variables_errors_history_and_files(session, chat, provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    session.record("answers.jsonl")
    provider.enqueue("ok", f"you typed {API_KEY}", MockError(401, f"Incorrect key {API_KEY}"))

    await chat.ask("{{text}} {{settings}}", variables={"text": API_KEY, "settings": {"key": API_KEY}})
    await chat.ask(f"typed {API_KEY}")
    with pytest.raises(ModelError, match=r"Incorrect key \[secret\]"):
        await chat.ask("again")

    assert provider.requests[0].last_text == "[secret] {'key': '[secret]'}"
    assert API_KEY.encode() not in read_store_bytes()
    recorded_text = Path("answers.jsonl").read_text()
    assert "you typed [secret]" in recorded_text
    assert API_KEY not in recorded_text
    assert chat.history.content[2] == "typed [secret]"


async def test_placeholder_api_key_is_not_redacted(chat):
    await chat.ask("Hi")  # The `provider` fixture sets AZURE_OPENAI_API_KEY to the placeholder.
    assert chat.workspace.credentials.redact("not-needed") == "not-needed"


async def test_unset_header_variable_raises_before_request(azure_chat, provider):
    with pytest.raises(ModelError, match="TEAM, for the header X-Team, is not set"):
        await azure_chat.ask("Hi")
    assert provider.requests == []


async def test_request_has_custom_header_api_key_and_query_of_base_url(azure_chat, provider, monkeypatch):
    monkeypatch.setenv("TEAM", "wrk_0123456789")
    await azure_chat.ask("Hi")
    request = provider.requests[0]
    assert request.path == "/openai/responses?api-version=2025-04-01"
    assert request.headers["X-Team"] == "wrk_0123456789"
    assert request.headers["api-key"] == "azure-0123456789"


async def test_header_value_is_redacted_from_error_and_store(azure_chat, provider, monkeypatch):
    monkeypatch.setenv("TEAM", "wrk_0123456789")
    provider.enqueue(MockError(400, "No team wrk_0123456789"))
    with pytest.raises(ModelError, match=r"No team \[secret\]"):
        await azure_chat.ask("Hi")
    assert b"0123456789" not in read_store_bytes()


async def test_header_value_is_redacted_from_first_request(gateway_chat, provider):
    await gateway_chat.ask("{{value}}", variables={"value": "GATEWAY-0123456789"})
    assert provider.requests[0].last_text == "[secret]"


async def test_header_is_not_sent_to_another_pydantic_ai_provider(gateway_chat, provider):
    await gateway_chat.ask("Hi")
    await gateway_chat.ask("Hi", model="pydantic-ai/anthropic:claude-sonnet-5")
    openai_request, anthropic_request = provider.requests
    assert "x-gateway" in map(str.lower, openai_request.headers)
    assert "x-gateway" not in map(str.lower, anthropic_request.headers)
