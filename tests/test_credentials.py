"""Which environment variables are secrets, and which API key a request uses."""

import json
from pathlib import Path

import pytest
from google.antigravity import LocalAgentConfig

from agsdk_notebook import Chat, set_key
from agsdk_notebook.credentials import Credentials
from tests.support.kernels import run_cli


def get_gemini_api_keys(provider):
    return [request.headers.get("x-goog-api-key") for request in provider.requests]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PGPASSWORD", "hunter22"),
        ("DB_PASSWORD_PROD", "48151623"),
        ("TOKEN_GITHUB", "ghp_0123456789abcdef"),
        ("MYSQL_PWD", "s3cret!"),
        ("DB_PASSWORD", "correcthorse"),
        ("db_pass", "tr0ub4dor"),
        ("SECRET_KEY", "django-insecure-abc"),
        ("SECRET_KEY_BASE", "0f1e2d3c4b5a6978"),
        ("AZURE_OPENAI_KEY", "0f1e2d3c4b5a69788796a5b4"),
        ("GITHUB_PAT", "ghp_0123456789abcdef"),
        ("TOKEN", "0f1e2d3c4b5a"),
        ("AWS_SECRET_ACCESS_KEY", "/JalrXUtnFEMI/K7MDENG+bPxRfiCY"),
    ],
)
def test_value_of_secret_named_variable_is_redacted(tmp_path, name, value):
    Path(".env").write_text(f"{name}='{value}'")
    assert Credentials(tmp_path).redact(f"<{value}>") == "<[secret]>"


@pytest.mark.parametrize(
    ("name", "connection_string", "password"),
    [
        ("DATABASE_URL", "postgresql://me:p%40ss1word@db/sales", "p@ss1word"),
        ("REDIS", "redis://:abc123xyz@cache:6379", "abc123xyz"),
        ("WAREHOUSE", "Server=db;Uid=me;Pwd=abc123xyz;", "abc123xyz"),
    ],
)
def test_password_in_connection_string_is_redacted(tmp_path, name, connection_string, password):
    Path(".env").write_text(f"{name}='{connection_string}'")
    assert Credentials(tmp_path).redact(f"<{password}>") == "<[secret]>"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("POSTGRES_PASSWORD", "postgres"),
        ("OPENAI_API_KEY", "not-needed"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/home/me/service-account-1.json"),
        ("SSH_PRIVATE_KEY", "~/.ssh/id_ed25519"),
        ("TLS_SECRET", r"C:\keys\server1.pem"),
        ("DB_PASSWORD_FILE", "secrets/db1.txt"),
        ("OLDPWD", "/data/run1"),
        ("SORT_KEY", "customer_account_number"),
        ("TOKENIZER_MODEL", "bert-base-uncased-v2"),
        ("MAX_TOKEN", "4096"),
        ("TIKTOKEN_MODEL", "gpt-4o"),
        ("AWS_SECRET_REGION", "ap-southeast-1"),
        ("PASS_RATE_COLUMN", "pass_rate_2024"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "keys/sa.json"),
    ],
)
def test_path_or_ordinary_value_is_not_redacted(tmp_path, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert Credentials(tmp_path).redact(value) == value


def test_common_word_used_as_password_is_redacted_only_in_password_position(tmp_path, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://postgres:postgres@db")
    assert Credentials(tmp_path).redact("postgres://postgres:postgres@db") == "postgres://postgres:[secret]@db"


async def test_config_api_key_is_used_only_by_its_chat_and_forks(session, provider):
    for name in ("a", "b"):
        session.get_chat(name).configure(LocalAgentConfig(model="gemini-4", api_key=f"key-0123456789-{name}"))

    for name in ("a", "b", "main"):
        await session.get_chat(name).ask(name, model="gemini/gemini-4")
    fork = await session.get_chat("a").fork("copy")
    await fork.each([1], "{{row}}")

    assert get_gemini_api_keys(provider) == ["key-0123456789-a", "key-0123456789-b", None, "key-0123456789-a"]


async def test_new_config_removes_api_key_of_previous_config(provider):
    chat = Chat()
    chat.configure(LocalAgentConfig(model="gemini-4", api_key="older-0123456789"))
    chat.configure(LocalAgentConfig())
    await chat.ask("Hi")
    assert get_gemini_api_keys(provider) == [None]


async def test_set_key_overrides_api_key_of_earlier_config(provider):
    chat = Chat()
    chat.configure(LocalAgentConfig(model="gemini-4", api_key="older-0123456789"))
    set_key("gemini", "newer-0123456789")
    await chat.ask("Hi")
    assert get_gemini_api_keys(provider) == ["newer-0123456789"]


@pytest.mark.slow
@pytest.mark.compatibility
def test_cli_uses_api_key_and_store_of_trigger_file_directory(provider):
    for directory in ("project", "elsewhere"):
        Path(directory).mkdir()
        Path(directory, ".env").write_text(f"OPENAI_API_KEY={directory}-0123456789")
    entry = {"name": "t", "type": "cron", "schedule": "@daily", "prompt": "Hi"}
    Path("project/t.json").write_text(json.dumps({"triggers": [entry]}))

    process = run_cli("trigger", "test", "t", "--config", "../project/t.json", "--allow", "view_file", cwd="elsewhere")

    assert process.returncode == 0, process.stderr
    assert provider.requests[0].headers["Authorization"] == "Bearer project-0123456789"
    assert not Path("elsewhere/.agsdk").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_env_file_is_read_in_its_own_encoding(tmp_path, encoding):
    Path(".env").write_bytes("# Clé générée\r\nSHOP_API_KEY=0f1e2d3c4b5a6978\r\n".encode(encoding))
    assert Credentials(tmp_path).get_variable("SHOP_API_KEY") == "0f1e2d3c4b5a6978"
