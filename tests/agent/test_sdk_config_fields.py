"""Every field of the SDK's config classes either has an effect or is rejected by name."""

from pathlib import Path

import pytest
from google.antigravity import LiteRTAgentConfig, LocalAgentConfig, LocalOpenAIAgentConfig, models, types
from google.antigravity.connections.connection import DebugConfig
from google.antigravity.hooks import hooks, policy

from agsdk_notebook import InputError
from agsdk_notebook.agent.hooks import HookDispatcher
from agsdk_notebook.providers.rate_limit.limits import RetryLimits
from agsdk_notebook.runtime.launch_config import LaunchConfig

LOOPBACK_URL = "http://127.0.0.1:9"
SUBAGENT = types.SubagentConfig(name="reader", description="Reads")


def get_status():
    return "ok"


async def send_greeting(context):
    await context.send("Hi")


def wrap_endpoint(**fields):
    return LocalAgentConfig(model=types.ModelTarget(name="m", endpoint=types.GeminiAPIEndpoint(**fields)))


def wrap_retry(**fields):
    return LocalAgentConfig(retry_config=types.RetryConfig(**fields))


#: For each class, a function that builds a config from its fields, and a value other than the default for each field.
CASES_BY_CLASS = {
    LocalAgentConfig: (
        LocalAgentConfig,
        {
            "system_instructions": "Be brief.",
            "capabilities": types.CapabilitiesConfig(enabled_tools=["find_file"]),
            "tools": [get_status],
            "policies": [policy.allow_all()],
            "hooks": [hooks.post_turn(print)],
            "triggers": [send_greeting],
            "mcp_servers": [types.McpStdioServer(name="sums", command="true")],
            "workspaces": ["other"],
            "conversation_id": "a" * 32,
            "session_continuation_mode": "create_or_resume",
            "save_dir": "saved",
            "app_data_dir": str(Path("data").absolute()),
            "response_schema": {"type": "object"},
            "skills_paths": ["skills"],
            "inline_skills": [types.InlineSkill(name="tone", description="Tone", content="Be brief.")],
            "subagents": [SUBAGENT],
            "debug_config": DebugConfig(logging_level=None),
            "retry_config": types.RetryConfig.benchmark(),
            "budget_config": types.BudgetConfig(max_model_calls=1),
            "compaction_config": types.CompactionConfig(token_threshold=100),
            "env": {"NAME": "value"},
            "model": "m",
            "models": [types.ModelTarget(name="m", types=["image"])],
            "api_key": "key-0123456789",
            "vertex": True,
            "project": "p",
            "location": "l",
        },
    ),
    LocalOpenAIAgentConfig: (
        lambda **fields: LocalOpenAIAgentConfig(**{"model": "m"} | fields),
        {"model": "other", "base_url": LOOPBACK_URL},
    ),
    LiteRTAgentConfig: (
        lambda **fields: LiteRTAgentConfig(**{"model_path": "m"} | fields),
        {
            "model_path": "other",
            "backend": "cpu",
            "enable_speculative_decoding": True,
            "cache_dir": "cache",
            "audio_backend": "cpu",
            "vision_backend": "cpu",
            "port": 9,
            "download_if_missing": True,
        },
    ),
    types.CapabilitiesConfig: (
        lambda **fields: LocalAgentConfig(capabilities=types.CapabilitiesConfig(**fields), subagents=[SUBAGENT]),
        {
            "enable_subagents": False,
            "agent_behavior": "minimal",
            "enabled_tools": ["find_file"],
            "disabled_tools": ["invoke_subagent"],
            "compaction_threshold": 100,
            "finish_tool_schema_json": "{}",
            "max_subagent_depth": 2,
            "allowed_subagents": ["reader"],
            "run_command_config": types.RunCommandConfig(enable_sandbox=True),
            "tool_output_truncation_config": 100,
            "mcp_max_output_bytes": 100,
        },
    ),
    types.SubagentConfig: (
        lambda **fields: LocalAgentConfig(subagents=[SUBAGENT.model_copy(update=fields)]),
        {
            "name": "other",
            "description": "Other",
            "system_instructions": "Be brief.",
            "capabilities": types.SubagentCapabilities(enabled_tools=["view_file"]),
            "tools": [get_status],
            "model": "m",
            "skills_config": types.SubagentInheritSkillsConfig(),
        },
    ),
    types.BudgetConfig: (
        lambda **fields: LocalAgentConfig(budget_config=types.BudgetConfig(**{"max_model_calls": 9} | fields)),
        {
            "max_model_calls": 1,
            "max_tool_calls": 1,
            "max_input_tokens": 1,
            "max_output_tokens": 1,
            "max_total_tokens": 1,
            "scope": "LIFETIME",
        },
    ),
    types.CompactionConfig: (
        lambda **fields: LocalAgentConfig(compaction_config=types.CompactionConfig(**fields)),
        {"token_threshold": 100},
    ),
    types.RetryConfig: (wrap_retry, {"api_retry": {"max_retries": 0}, "model_output_retry": {"max_retries": 0}}),
    types.ModelAPIRetryConfig: (
        lambda **fields: wrap_retry(api_retry=fields),
        {"max_retries": 0, "initial_sleep_duration_ms": 0, "exponential_multiplier": 3, "jitter_range": 0},
    ),
    types.ModelOutputRetryConfig: (lambda **fields: wrap_retry(model_output_retry=fields), {"max_retries": 0}),
    types.GeminiAPIEndpoint: (
        wrap_endpoint,
        {
            "base_url": LOOPBACK_URL,
            "http_headers": {"X-Team": "a"},
            "api_key": "key-0123456789",
            "options": {"thinking_level": "low"},
        },
    ),
    models.GeminiModelOptions: (
        lambda **fields: wrap_endpoint(options=fields),
        {"thinking_level": "low", "service_tier": "flex", "max_output_tokens": 100},
    ),
}
REJECTED_FIELD_NAMES = {"session_continuation_mode", "project", "location", "finish_tool_schema_json"}


def list_field_names(config_class):
    """Return the fields of `config_class`, without those that it shares with `LocalAgentConfig`."""
    names = set(config_class.model_fields)
    if config_class in (LocalOpenAIAgentConfig, LiteRTAgentConfig):
        names -= LocalAgentConfig.model_fields.keys()
    return sorted(names)


async def describe_effects(session, agent_config):
    """Apply `agent_config`, and return the settings of the next turn and of its runtime. No process is started."""
    chat = session.current_chat
    chat.use("gemini/gemini-3.8-flash")
    chat.system = ""
    triggers = await session.configure(agent_config)
    config = chat.config
    spec = chat.create_turn_builder().build_ask_spec("Hi", {}, None)
    dispatcher = HookDispatcher(config, chat.workspace, chat.conversation)
    launch_config = LaunchConfig.from_spec(spec)
    runtime_config = launch_config.build_agent_config({"get_status": get_status}, [], [], Path.cwd(), Path.cwd())
    return repr(
        [
            spec.model,
            spec.build_request([]),
            chat.settings.api_keys,
            chat.conversation.conversation_id,
            config.compaction_threshold_tokens,
            config.image_model_name,
            config.override_retry_limits(RetryLimits()),
            [trigger.name for trigger in triggers],
            [(budget.limit, budget.spent) for budget in dispatcher.budgets],
            dispatcher._max_tool_calls,
            dispatcher._runner.has_hooks,
            runtime_config,
        ]
    )


@pytest.mark.filterwarnings("ignore:CapabilitiesConfig.compaction_threshold")
@pytest.mark.parametrize("config_class", CASES_BY_CLASS, ids=lambda config_class: config_class.__name__)
async def test_each_config_field_has_an_effect_or_is_rejected_by_name(session, chat, config_class):
    build_config, values_by_name = CASES_BY_CLASS[config_class]
    await chat.ask("An earlier turn")
    default_effects = await describe_effects(session, build_config())
    for name in list_field_names(config_class):
        assert name in values_by_name, f"Apply or reject the SDK's new field {name}, and add a case for it."
        config = build_config(**{name: values_by_name[name]})
        if name in REJECTED_FIELD_NAMES:
            with pytest.raises(InputError, match=f"cannot apply the config's {name}"):
                chat.configure(config)
        else:
            assert await describe_effects(session, config) != default_effects, f"{name} has no effect."
    assert await describe_effects(session, build_config()) == default_effects
