"""The settings that a chat reads from an SDK `AgentConfig`. Only the fields that the user set are used."""

import json
import warnings
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from agsdk_notebook.agent import sdk
from agsdk_notebook.agent.tool import Tool
from agsdk_notebook.agent.tool_registry import BUILTIN_TOOL_NAMES
from agsdk_notebook.credentials import Credentials
from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.providers.catalog import SDK_ENDPOINT, SERVICES
from agsdk_notebook.providers.destination import check_runtime_destination
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.model_parser import parse_model
from agsdk_notebook.providers.rate_limit.limits import RetryLimits
from agsdk_notebook.providers.rate_limit.retry import MAX_RETRY_DELAY_SECONDS
from agsdk_notebook.retry import Backoff
from agsdk_notebook.values.media import is_library_instance

_GUARD_FIELD_NAMES = ("hooks", "policies", "workspaces", "env")
#: The number of delays that a `retry_config` is expanded to. The last one repeats.
_BACKOFF_LENGTH = 30


@dataclass(frozen=True, eq=False)
class SdkConfig:
    """A parsed `AgentConfig`. The default instance represents a chat without a config."""

    agent_config: sdk.AgentConfig | None = None
    #: The fields of `agent_config` that the user set to a value other than None.
    explicit_fields: Json = field(default_factory=dict)
    tools: tuple[Tool, ...] = ()
    builtin_names: frozenset[str] = frozenset()
    disabled_builtin_names: frozenset[str] = frozenset()
    instructions: str | None = None
    #: The config's model, if the built-in client can call it.
    model: Model | None = None
    #: The config's model, if only the SDK's runtime can reach its endpoint.
    endpoint_model: Model | None = None
    #: "gemini" or "vertex" if that endpoint has no base URL, so that the runtime resolves one from its environment.
    endpoint_provider: str | None = None
    image_model_name: str | None = None
    api_keys: dict[str, str] = field(default_factory=dict)
    #: The descriptions of the MCP tools by `server/tool`. Empty until a runtime has listed the tools.
    mcp_tool_descriptions: dict[str, str] = field(default_factory=dict)

    @property
    def policies(self) -> list[sdk.policy.Policy]:
        return list(self.explicit_fields.get("policies", []))

    @property
    def runtime_policies(self) -> list[sdk.policy.Policy]:
        """The policies to start the runtime with. Without any, it would not confine file tools to `workspaces`."""
        workspaces = self.explicit_fields.get("workspaces", [])  # `LaunchConfig` supplies the default.
        return self.policies or [*sdk.policy.workspace_only(workspaces), sdk.policy.allow("*")]

    @property
    def withheld_builtin_names(self) -> set[str]:
        """`run_workflow` if a hook or policy guards any other tool, because a script's calls bypass both."""
        hooks = sdk.HookRunner(self.explicit_fields.get("hooks"))
        has_tool_hooks = hooks.pre_tool_call_decide_hooks or hooks.post_tool_call_hooks or hooks.on_tool_error_hooks
        denies_unmatched = self.policies and "*" not in self.policy_targets
        has_workspaces = self.explicit_fields.get("workspaces") and not self.policies
        restricts_other_tools = has_workspaces or any(
            policy.tool != "run_workflow" and (policy.auto or policy.decision != sdk.policy.Decision.APPROVE)
            for policy in self.policies
        )
        return {"run_workflow"} if has_tool_hooks or denies_unmatched or restricts_other_tools else set()

    @property
    def policy_targets(self) -> frozenset[str]:
        """The tool names and wildcards of the policies that apply regardless of a call's arguments."""
        return frozenset(
            policy.tool
            for policy in self.policies
            # `workspace_only` has no `when`, but applies only to paths outside the workspaces.
            if policy.when is None and not policy.auto and policy.name != sdk.policy.WORKSPACE_ONLY_POLICY_NAME
        )

    @property
    def has_auto_policy(self) -> bool:
        return any(policy.auto for policy in self.policies)

    @property
    def mcp_server_names(self) -> list[str]:
        return [server.name for server in self.explicit_fields.get("mcp_servers", [])]

    @property
    def schema(self) -> Json | None:
        schema_json = self.explicit_fields.get("response_schema")
        return None if schema_json is None else json.loads(schema_json)

    @property
    def compaction_threshold_tokens(self) -> int | None:
        threshold: int | None = getattr(self.explicit_fields.get("compaction_config"), "token_threshold", None)
        # `dict` reads the deprecated field without a warning.
        return threshold or dict(self.explicit_fields.get("capabilities", {})).get("compaction_threshold")

    @property
    def needs_runtime(self) -> bool:
        return self.has_auto_policy or any(
            map(self.explicit_fields.get, ("mcp_servers", "skills_paths", "inline_skills"))
        )

    def copy_without_tools(self, *, keep_guards: bool) -> "SdkConfig":
        """Return a config with only the endpoint and, if `keep_guards`, the fields in `_GUARD_FIELD_NAMES`."""
        fields = {
            name: value for name, value in self.explicit_fields.items() if keep_guards and name in _GUARD_FIELD_NAMES
        }
        # `env` may hold the endpoint's base URL, proxy or credentials.
        if self.endpoint_model and "env" in self.explicit_fields:
            fields["env"] = self.explicit_fields["env"]
        return SdkConfig(
            self.agent_config, fields, endpoint_model=self.endpoint_model, endpoint_provider=self.endpoint_provider
        )

    def override_retry_limits(self, limits: RetryLimits) -> RetryLimits:
        """Return `limits` with the values that the config's `retry_config` sets."""
        retry_config = self.explicit_fields.get("retry_config")
        if retry_config is None:
            return limits
        output_retry = retry_config.model_output_retry
        if output_retry and output_retry.max_retries is not None:
            limits = replace(limits, max_schema_attempts=output_retry.max_retries + 1)
        if retry_config.api_retry is None:
            return limits
        values = retry_config.api_retry.model_dump(exclude_none=True)
        default_delays = limits.backoff.delays_seconds
        delays = [values.get("initial_sleep_duration_ms", default_delays[0] * 1000) / 1000]
        max_delay = max(delays[0], MAX_RETRY_DELAY_SECONDS)
        while len(delays) < _BACKOFF_LENGTH:
            delays.append(min(delays[-1] * values.get("exponential_multiplier", 2), max_delay))
        backoff = Backoff(delays, values.get("jitter_range", limits.backoff.jitter))
        return replace(limits, backoff=backoff, max_retry_count=values.get("max_retries", len(default_delays)))

    def check_destination(self, credentials: Credentials) -> None:
        """Raise `ModelError` if the runtime would bypass a base URL that the user set for `endpoint_provider`."""
        if self.endpoint_model and self.endpoint_provider:
            check_runtime_destination(
                self.endpoint_model, self.endpoint_provider, self.explicit_fields.get("env", {}), credentials
            )


def read_sdk_config(config: object) -> SdkConfig:
    """Parse `config`. Raises `InputError` if it is not an `AgentConfig`, or a field is invalid or unsupported."""
    if not isinstance(config, sdk.AgentConfig):
        raise InputError(
            f"config must be an AgentConfig, got {type(config).__name__}. Create one with LocalAgentConfig(…)."
        )
    fields = {name: value for name in config.model_fields_set if (value := getattr(config, name)) is not None}
    try:
        sdk.HookRunner(fields.get("hooks"))
        sdk.policy.enforce(fields.get("policies", []), mcp_servers=fields.get("mcp_servers", []))
    except ValueError as error:
        raise InputError(f"The config's hooks or policies are invalid. {error}") from None
    capabilities = fields.get("capabilities", sdk.types.CapabilitiesConfig())
    _check_supported(fields, capabilities)
    builtin_names = {tool.value for tool in capabilities.enabled_tools or []}
    disabled_names = {tool.value for tool in capabilities.disabled_tools or []}
    if "schedule" in builtin_names:  # Not an error, because most of the SDK's preset lists include it.
        warnings.warn("The config's enabled_tools has schedule, which a chat never offers. Use %trigger.", stacklevel=3)
    if fields.get("subagents"):
        builtin_names.add("invoke_subagent")
    if not capabilities.enable_subagents:
        disabled_names |= {"invoke_subagent", "run_workflow"}
    parsed_config = SdkConfig(
        config,
        fields,
        tuple(Tool(tool, is_threaded=True) for tool in fields.get("tools", [])),
        frozenset((builtin_names & BUILTIN_TOOL_NAMES) - disabled_names),
        frozenset(disabled_names),
        _format_instructions(fields.get("system_instructions")),
    )
    return _resolve_model(parsed_config, config)


def _check_supported(fields: Json, capabilities: sdk.types.CapabilitiesConfig) -> None:
    """Raise `InputError` for the first of a config's `fields` and `capabilities` that a chat cannot apply."""
    for tool in fields.get("tools", []):
        if not callable(tool):
            _reject_field(f"tools=[{tool!r}]", "Pass the function, or name a built-in tool in enabled_tools.")
    if fields.get("session_continuation_mode", "create_only") != "create_only":
        _reject_field("session_continuation_mode", "Remove it, and use `%agent resume`.")
    if capabilities.finish_tool_schema_json:
        _reject_field("finish_tool_schema_json", "Use response_schema.")
    for name in ("project", "location"):
        if name in fields and not fields.get("vertex"):
            _reject_field(f"{name} without vertex=True", "Set vertex=True, or remove it.")


def _reject_field(description: str, remedy: str) -> NoReturn:
    raise InputError(f"A chat cannot apply the config's {description}. {remedy}")


def _format_instructions(instructions: str | sdk.types.SystemInstructions | None) -> str | None:
    if instructions is None or isinstance(instructions, str):
        return instructions
    if isinstance(instructions, sdk.types.CustomSystemInstructions):
        return instructions.text
    return "\n\n".join(filter(None, [instructions.identity, *(section.content for section in instructions.sections)]))


def _resolve_model(config: SdkConfig, agent_config: Any) -> SdkConfig:
    """Return `config` with the model, endpoint and API key of `agent_config`.

    `agent_config` is typed `Any` because each of the SDK's `AgentConfig` subclasses has different fields.
    """
    if is_library_instance(agent_config, "google.antigravity", "LocalOpenAIAgentConfig"):
        name = getattr(agent_config.model, "name", agent_config.model)
        endpoint_fields = dict(getattr(agent_config.model, "endpoint", None) or {})
        base_url = agent_config.base_url or endpoint_fields.get("base_url")
        for field_name, value in endpoint_fields.items():
            if value and field_name != "base_url":
                _reject_field(f"model.endpoint.{field_name}", "Use `%agent use openai/NAME` with its options.")
        if base_url:
            base_url = base_url.rstrip("/").removesuffix("/v1") + "/v1"
        if base_url and not name:
            raise InputError("This config has a base_url but no model, so its server would not be used. Set model=.")
        return replace(config, model=parse_model(Model("openai", name, base_url)) if name else None)
    if not hasattr(agent_config, "models"):
        name = str(getattr(agent_config, "model_path", "custom"))
        return replace(config, endpoint_model=Model(SDK_ENDPOINT.name, name))
    models = sdk.models
    fields = config.explicit_fields
    target = next(target for target in agent_config.models if models.ModelType.TEXT in target.types)
    endpoint = target.endpoint or models.GeminiAPIEndpoint()
    if not isinstance(endpoint, models.GeminiAPIEndpoint) or endpoint.base_url or endpoint.http_headers:
        config = replace(config, endpoint_model=Model(SDK_ENDPOINT.name, str(target.name)))
        if endpoint.base_url:
            return config
        return replace(config, endpoint_provider="vertex" if isinstance(endpoint, models.VertexEndpoint) else "gemini")
    for other_target in agent_config.models:
        if models.ModelType.TEXT in other_target.types and other_target.name != target.name:
            _reject_field(f"models, which has the second text model {other_target.name!r}", "Keep only one.")
        if models.ModelType.IMAGE in other_target.types:
            image_endpoint = other_target.endpoint or endpoint
            if type(image_endpoint) is not type(endpoint) or image_endpoint.base_url or image_endpoint.http_headers:
                _reject_field(f"models, in which only {other_target.name!r} has an endpoint", "Give each the same.")
            config = replace(config, image_model_name=config.image_model_name or other_target.name)
    if api_key := endpoint.api_key or fields.get("api_key"):
        config = replace(config, api_keys={"GEMINI_API_KEY": api_key.strip()})
    # The SDK appends its default model to a `models` list that has no text model.
    is_appended_default = target is not agent_config.models[0] and target.name == models.DEFAULT_MODEL
    if "model" in fields or ("models" in fields and not is_appended_default):
        options = endpoint.options or models.GeminiModelOptions()
        thinking_level = options.thinking_level.value if options.thinking_level else None
        name = target.name or SERVICES["gemini"].example_model
        model = parse_model(name if "/" in name or name == "local" else f"gemini/{name}")
        params = {"service_tier": options.service_tier.value} if options.service_tier else {}
        model = replace(model, thinking=thinking_level, max_tokens=options.max_output_tokens, params=params)
        return replace(config, model=model)
    return config
