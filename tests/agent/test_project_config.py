"""Defaults from `agsdk.toml`: their precedence, validation and display."""

from pathlib import Path

import pytest

from agsdk_notebook import InputError
from tests.support.provider import MODELS_BY_PROTOCOL


@pytest.fixture
def project_session(open_session, monkeypatch):
    """Return a session whose `agsdk.toml` has a BOM and CRLF line endings, and whose instructions have a secret."""
    monkeypatch.setenv("DB_PASSWORD", "hunter2hunter2")
    Path("style.md").write_text("Write as hunter2hunter2.")
    Path("agsdk.toml").write_bytes(
        "\ufeffmodel = 'anthropic/claude-sonnet-5'\r\ninstructions_file = 'style.md'\r\nbudget = '50k'\r\n".encode()
    )
    return open_session()


async def test_model_variable_overrides_config_file_while_it_is_set(project_session, monkeypatch):
    assert str(project_session.current_chat.model) == MODELS_BY_PROTOCOL["openai"]
    monkeypatch.delenv("AGSDK_MODEL")
    assert str(project_session.current_chat.model) == MODELS_BY_PROTOCOL["messages"]


async def test_config_file_sets_model_budget_and_redacted_instructions(project_session, provider, monkeypatch):
    monkeypatch.delenv("AGSDK_MODEL")
    await project_session.current_chat.ask("Hi")
    assert provider.requests[0].codec.name == "messages"
    assert provider.requests[0].system_prompt.endswith("Write as [secret].")
    assert project_session.get_chat("new").budget == "50k"


async def test_model_selected_by_user_overrides_config_file_in_new_chats(project_session, monkeypatch):
    monkeypatch.delenv("AGSDK_MODEL")
    project_session.current_chat.use(MODELS_BY_PROTOCOL["gemini"])
    assert str(project_session.get_chat("new").model) == MODELS_BY_PROTOCOL["gemini"]


async def test_empty_system_prompt_overrides_config_file_after_resume(open_session):
    Path("agsdk.toml").write_text("instructions = 'Be brief.'")
    chat = open_session().current_chat
    chat.system = ""
    await chat.ask("Hi")
    resumed_chat = await open_session().resume()
    assert resumed_chat.system == ""


@pytest.mark.parametrize(
    ("config_line", "error_pattern"),
    [
        ("model = local", "line 2"),
        ("modle = 'local'", "unknown key 'modle'. Did you mean 'model'"),
        ("base_url = 'http://127.0.0.1:1'", "unknown key 'base_url'"),
        ("model = 'local/a.gguf'", "a project file cannot select 'local/a.gguf'"),
        ("model = 'opnai/m'", "model: Unknown model"),
        ("budget = 'lots'", "budget: A spending limit must be .*got 'lots'"),
        ("rpm = -1", "rpm: must be a positive integer.*got -1"),
        ("instructions = 3", "must be a string, got int"),
        ("instructions_file = '../out.md'", "inside"),
        ("instructions_file = 'link.md'", "not hidden"),
        ("instructions_file = 'none.md'", "no file"),
    ],
)
async def test_invalid_config_file_raises_before_request(chat, provider, config_line, error_pattern):
    Path(".private.md").write_text("private")
    Path("link.md").symlink_to(".private.md")
    Path("agsdk.toml").write_text(f"tpm = 90000\n{config_line}\n")
    with pytest.raises(InputError, match=f"agsdk.toml: .*{error_pattern}"):
        await chat.ask("Hi")
    assert provider.requests == []


def test_magics_report_and_override_config_file_defaults(provider, start_kernel):
    Path("agsdk.toml").write_text('model = "gemini-3.8-flash"\ninstructions = "Be brief."\nbudget = "$2"')
    kernel = start_kernel(AGSDK_MODEL="")

    # The status lists the keys of the file, and only the first turn reports the source of the model.
    assert "agsdk.toml: model, instructions, budget" in kernel.run("%agent").text
    assert "agsdk.toml chose" in kernel.run("%%agent\nNumber 0").text
    assert "agsdk.toml chose" not in kernel.run("%%agent\nNumber 1").text

    # The preview shows the cost, and counts the earlier turns without showing them.
    preview = kernel.run("%%agent --preview\nMore").text
    assert "$0.0" in preview
    assert "2 earlier turns" in preview
    assert "Number 0" not in preview

    # The magics accept budgets in dollars, and override the file's budget and model.
    kernel.run("%agent budget $5\n%agent use openai/gpt-4o --rpm 90 --header X-A=A --header X-B=B --api chat")
    assert "of a budget of $5" in kernel.run("%agent").text
    assert kernel.run("%trigger every tick 1h --budget $1 Tick").is_ok
