"""Applying an SDK `AgentConfig`: its instructions, model and triggers."""

import pytest
from google.antigravity import LocalAgentConfig, LocalOpenAIAgentConfig, types
from google.antigravity.hooks import policy

from agsdk_notebook import InputError, ModelError
from tests.support.provider import MockError
from tests.support.waiting import wait_until_async

LOOPBACK_ENDPOINT = types.GeminiAPIEndpoint(base_url="http://127.0.0.1:9", api_key="none")


async def test_unset_config_fields_leave_model_and_tools_unchanged(chat, provider):
    chat.configure(LocalAgentConfig(system_instructions="Be kind.", capabilities=types.CapabilitiesConfig()))
    await chat.ask("Hi")
    request = provider.requests[0]
    assert request.body["model"] == "gpt-4o"
    assert request.tool_names == []
    assert request.system_prompt.endswith("Be kind.")


async def test_configure_rejects_a_dict(chat):
    with pytest.raises(InputError, match="config must be an AgentConfig, got dict"):
        chat.configure({})


async def test_configure_rejects_ask_user_policy_without_handler(chat):
    with pytest.raises(InputError, match="missing an ask_user handler"):
        chat.configure(LocalAgentConfig(policies=[policy.ask_user("tool")]))


async def test_gemini_config_sets_model_and_api_key(chat, provider):
    chat.configure(LocalAgentConfig(model="gemini-4-neon", api_key="key-0123456789"))
    await chat.ask("Hi")
    assert "gemini-4-neon" in provider.requests[0].path
    assert provider.requests[0].headers["x-goog-api-key"] == "key-0123456789"


async def test_openai_config_replaces_the_model_of_an_earlier_config(chat, provider):
    chat.configure(LocalAgentConfig(model="gemini-4-neon", api_key="key-0123456789"))
    await chat.ask("Hi")
    chat.configure(LocalOpenAIAgentConfig(model="qwen", base_url=provider.url))
    await chat.ask("Hi")
    assert provider.requests[1].path == "/v1/chat/completions"
    assert provider.requests[1].body["model"] == "qwen"


async def test_config_triggers_run_as_session_triggers_until_config_is_replaced(session, chat):
    async def send_greeting(context):
        await context.send("From the config")

    await session.configure(LocalAgentConfig(triggers=[send_greeting]))
    await wait_until_async(lambda: chat.transcript.context_turns)
    assert chat.history.origin.tolist() == ["send_greeting", "send_greeting"]
    await session.configure(LocalAgentConfig())
    assert session.triggers.list().empty


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LocalAgentConfig(tools=["view_file"]), r"tools=\['view_file'\]"),
        (LocalAgentConfig(models=[types.ModelTarget(name="a"), types.ModelTarget(name="b")]), "second text model 'b'"),
        (
            LocalAgentConfig(
                models=[types.ModelTarget(name="a", types=["image"], endpoint=LOOPBACK_ENDPOINT)],
            ),
            "only 'a' has an endpoint",
        ),
        (LocalOpenAIAgentConfig(model=types.ModelTarget(name="a", endpoint=LOOPBACK_ENDPOINT)), "endpoint.api_key"),
    ],
)
def test_configure_rejects_unsupported_value_by_name(chat, config, expected):
    with pytest.raises(InputError, match=expected):
        chat.configure(config)


def test_schedule_in_enabled_tools_causes_a_warning(chat):
    with pytest.warns(UserWarning, match="schedule"):
        chat.configure(LocalAgentConfig(capabilities=types.CapabilitiesConfig(enabled_tools=["schedule"])))


async def test_model_target_without_name_uses_package_default_and_sends_service_tier(chat, provider):
    endpoint = types.GeminiAPIEndpoint(options={"service_tier": "flex"})
    chat.configure(LocalAgentConfig(model=types.ModelTarget(endpoint=endpoint)))
    await chat.ask("Hi")
    assert "gemini-3.8-flash" in provider.requests[0].path
    assert provider.requests[0].body["service_tier"] == "flex"


@pytest.mark.parametrize("max_retries", [0, 5])
async def test_api_retry_sets_the_number_of_retries(chat, provider, max_retries):
    api_retry = types.ModelAPIRetryConfig(max_retries=max_retries, initial_sleep_duration_ms=0)
    chat.configure(LocalAgentConfig(retry_config=types.RetryConfig(api_retry=api_retry)))
    provider.default_reply = MockError(503)
    with pytest.raises(ModelError):
        await chat.ask("Hi")
    assert len(provider.requests) == max_retries + 1


async def test_model_output_retry_sets_the_number_of_schema_attempts(chat, provider):
    chat.configure(LocalAgentConfig(retry_config=types.RetryConfig(model_output_retry={"max_retries": 0})))
    with pytest.raises(ModelError, match="no valid answer in 1 attempt "):
        await chat.ask("Hi", schema=int)
    assert len(provider.requests) == 1


async def test_subagent_model_is_rejected_unless_the_chat_uses_gemini(chat, provider):
    chat.configure(LocalAgentConfig(subagents=[types.SubagentConfig(name="a", description="d", model="gemini-4")]))
    with pytest.raises(InputError, match="model='gemini-4'"):
        await chat.ask("Hi")
    assert provider.requests == []


def test_disabled_tools_removes_a_builtin_tool_that_the_chat_has(chat):
    chat.tools.add("view_file", "find_file")
    chat.configure(LocalAgentConfig(capabilities=types.CapabilitiesConfig(disabled_tools=["view_file"])))
    assert chat.tools_frame().name.tolist() == ["find_file"]
