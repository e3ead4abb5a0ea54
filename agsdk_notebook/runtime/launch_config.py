"""The configuration with which a runtime process starts. Tools cannot be added to a running process."""

import importlib.resources
import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from google.antigravity import LocalAgentConfig

from agsdk_notebook.agent import sdk
from agsdk_notebook.agent.sdk import types
from agsdk_notebook.agent.sdk_config import SdkConfig
from agsdk_notebook.agent.tool import Tool, ToolFunction
from agsdk_notebook.agent.tool_registry import BUILTIN_TOOL_NAMES
from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.runtime import gemini_codec

#: The built-in tools that start subagents.
_DELEGATION_TOOL_NAMES = {"invoke_subagent", "run_workflow"}
_RESERVED_TOOL_NAMES = {
    *BUILTIN_TOOL_NAMES,
    *gemini_codec.SDK_TOOL_NAMES,
    *gemini_codec.COMPANION_TOOL_NAMES,
    *gemini_codec.BLOCKED_TOOL_NAMES,
    "finish",
    gemini_codec.DENIED_TOOL_NAME,
}
_FORWARDED_FIELD_NAMES = (
    "workspaces",
    "skills_paths",
    "inline_skills",
    "save_dir",
    "app_data_dir",
    "debug_config",
)
_HARNESS_PATH_VARIABLE = "ANTIGRAVITY_HARNESS_PATH"
_SETSID_SCRIPT = "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])"


@dataclass(frozen=True)
class LaunchConfig:
    """The tools and settings that are fixed for the lifetime of one runtime process."""

    sdk_config: SdkConfig
    builtin_tool_names: frozenset[str] = frozenset()
    #: The Python functions to register with the runtime, for the main agent and for subagents.
    functions: Mapping[str, Tool] = field(default_factory=dict)
    subagent_functions: Mapping[str, Tool] = field(default_factory=dict)
    #: The system prompt if the runtime calls the config's endpoint, or None if it calls the gateway.
    endpoint_system_prompt: str | None = None

    @classmethod
    def from_spec(cls, spec: TurnSpec) -> "LaunchConfig":
        """Return the launch config for a turn. Raises `InputError` for a reserved name or an unreachable model."""
        config = spec.config
        permissions = spec.permissions
        subagents = config.explicit_fields.get("subagents", [])
        can_switch_model = spec.model.provider_name == "gemini" or not spec.model.uses_builtin_client
        for subagent in subagents:
            if subagent.model and not can_switch_model:
                raise InputError(
                    f"The subagent {subagent.name!r} sets model={subagent.model!r}, which needs a Gemini chat, but "
                    f"this turn uses {spec.model}. Remove the subagent's model."
                )
        subagent_tools = [
            Tool(function, is_threaded=True)
            for subagent in subagents
            for function in subagent.tools or []
            if callable(function)
        ]
        subagent_functions = {tool.name: tool for tool in subagent_tools}
        # Delegation needs the functions because a subagent may be a copy of the main agent.
        needs_functions = (
            config.has_auto_policy
            or not spec.model.uses_builtin_client
            or permissions.builtin_names & _DELEGATION_TOOL_NAMES
        )
        functions = permissions.functions if needs_functions else {}
        # The runtime would run its built-in tool of the same name under the function's approval.
        if conflicting_names := _RESERVED_TOOL_NAMES & {*subagent_functions, *functions}:
            raise InputError(
                f"The tool name {min(conflicting_names)!r} is reserved by the SDK's runtime, which this turn needs. "
                "Rename the function."
            )
        system_prompt = None
        if not spec.model.uses_builtin_client:
            system_prompt = spec.resources.credentials.redact(spec.build_request([]).system_prompt)
        return cls(config, permissions.builtin_names, functions, subagent_functions, system_prompt)

    @property
    def subagent_builtin_names(self) -> set[str]:
        """The names of the built-in tools that the config's subagents enable."""
        subagents = self.sdk_config.explicit_fields.get("subagents", [])
        return {
            tool.value for subagent in subagents for tool in getattr(subagent.capabilities, "enabled_tools", None) or []
        }

    @property
    def requests_sandbox(self) -> bool:
        """True if `run_command` is enabled with `enable_sandbox`."""
        command_config = self._build_capabilities().run_command_config
        return "run_command" in self.builtin_tool_names and bool(command_config and command_config.enable_sandbox)

    def can_serve(self, other: "LaunchConfig") -> bool:
        """Return True if a process that started with this config can run a turn that needs `other`.

        With the gateway a superset of the tools is acceptable, because each turn filters the tools for its model.
        """
        if (self.sdk_config, self.endpoint_system_prompt) != (other.sdk_config, other.endpoint_system_prompt):
            return False
        if self.endpoint_system_prompt is not None:
            return (self.builtin_tool_names, self.functions) == (other.builtin_tool_names, other.functions)
        return (
            self._can_delegate == other._can_delegate
            and self.builtin_tool_names >= other.builtin_tool_names
            and self.functions.keys() >= other.functions.keys()
        )

    def merge_builtins(self, previous: "LaunchConfig") -> "LaunchConfig":
        """Add the built-in tools of `previous`, so that turns with different tools can alternate in one process."""
        if previous.sdk_config is not self.sdk_config or self.endpoint_system_prompt is not None:
            return self
        inherited_names = previous.builtin_tool_names - _DELEGATION_TOOL_NAMES
        return replace(self, builtin_tool_names=self.builtin_tool_names | inherited_names)

    def build_agent_config(
        self,
        tools: Mapping[str, ToolFunction],
        hooks: list[sdk.hooks.Hook],
        targets: list[types.ModelTarget],
        workspace_directory: Path,
        scratch_directory: Path,
    ) -> sdk.AgentConfig:
        """Return the `AgentConfig` for the process.

        Args:
            tools: Proxies for the user's functions, by name. The functions themselves run in the kernel.
            hooks: Proxies for the user's hooks, which also run in the kernel.
            targets: The gateway's model targets. Unused with a config's endpoint.
            workspace_directory: The default for the config's `workspaces`.
            scratch_directory: The default directory for the runtime's files.
        """
        user_fields = self.sdk_config.explicit_fields
        fields: Json = {
            "policies": self.sdk_config.runtime_policies,
            "workspaces": [str(workspace_directory)],
            "save_dir": str(scratch_directory),
            "app_data_dir": str(scratch_directory),
            # With a `save_dir`, each process would otherwise resume the history of the previous one.
            "conversation_id": None,
        }
        fields |= {name: user_fields[name] for name in _FORWARDED_FIELD_NAMES if name in user_fields}
        fields |= {
            "tools": [tools[name] for name in self.functions],
            "subagents": [
                _build_subagent_config(subagent, tools, self.sdk_config.withheld_builtin_names)
                for subagent in user_fields.get("subagents", [])
            ],
            "hooks": hooks,
            "capabilities": self._build_capabilities(),
            # Lazily listed tools are described in files, which the model may have no tool to read.
            "mcp_servers": [
                server.model_copy(update={"force_all_tools_eager": True})
                for server in user_fields.get("mcp_servers", [])
            ],
            "env": user_fields.get("env", {}) | _install_launcher(scratch_directory),
        }
        user_config = self.sdk_config.agent_config
        if user_config and self.endpoint_system_prompt is not None:
            fields["retry_config"] = user_config.retry_config or types.RetryConfig(
                api_retry=types.ModelAPIRetryConfig(max_retries=3)
            )
            fields["system_instructions"] = types.CustomSystemInstructions(text=self.endpoint_system_prompt)
            cleared_fields: Json = {"triggers": [], "response_schema": None, "skills_paths": [], "inline_skills": []}
            return user_config.model_copy(update=cleared_fields | fields)
        return LocalAgentConfig(
            models=targets,
            system_instructions=types.CustomSystemInstructions(text="Replaced at the gateway."),
            compaction_config=types.CompactionConfig(token_threshold=2**30),
            vertex=False,
            **fields,
        )

    @property
    def _can_delegate(self) -> bool:
        return bool(self.builtin_tool_names & _DELEGATION_TOOL_NAMES)

    def _build_capabilities(self) -> types.CapabilitiesConfig:
        """Return the user's capabilities, with exactly `builtin_tool_names` enabled."""
        fields: Json = {"agent_behavior": "interactive"} if "ask_question" in self.builtin_tool_names else {}
        if capabilities := self.sdk_config.explicit_fields.get("capabilities"):
            fields |= {name: getattr(capabilities, name) for name in capabilities.model_fields_set - {"disabled_tools"}}
        fields |= {"enable_subagents": self._can_delegate, "enabled_tools": sorted(self.builtin_tool_names)}
        return types.CapabilitiesConfig(**fields)


def _build_subagent_config(
    subagent: types.SubagentConfig, tools: Mapping[str, ToolFunction], withheld_names: set[str]
) -> types.SubagentConfig:
    """Return `subagent` with the proxies in `tools`, and without the default built-in tools and `withheld_names`."""
    capabilities = subagent.capabilities or types.SubagentCapabilities()
    enabled_tools = [tool for tool in capabilities.enabled_tools or [] if tool.value not in withheld_names]
    overrides = {"enabled_tools": enabled_tools, "disabled_tools": None}
    functions = [tools.get(getattr(tool, "__name__", ""), tool) for tool in subagent.tools or []]
    return subagent.model_copy(update={"tools": functions, "capabilities": capabilities.model_copy(update=overrides)})


def _install_launcher(directory: Path) -> dict[str, str]:
    """Write a script to `directory` that starts the runtime in a new session, where Jupyter's SIGINT cannot reach it.

    Returns:
        The environment variables that select the script. Empty on Windows, or if the script cannot be executed.
    """
    if sys.platform == "win32":
        return {}
    binary_path = os.environ.get(_HARNESS_PATH_VARIABLE) or str(
        importlib.resources.files("google.antigravity") / "bin" / "localharness"
    )
    launcher = directory / "launch"
    launcher.write_text(f"#!/bin/sh\nexec {shlex.join([sys.executable, '-IS', '-c', _SETSID_SCRIPT, binary_path])}\n")
    launcher.chmod(0o700)
    return {_HARNESS_PATH_VARIABLE: str(launcher)} if os.access(launcher, os.X_OK) else {}
