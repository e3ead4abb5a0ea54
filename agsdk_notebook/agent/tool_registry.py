"""The registry of a chat's tools, and the tool permissions of one turn."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from agsdk_notebook.agent.tool import Tool, ToolFunction
from agsdk_notebook.errors import InputError, suggest_name
from agsdk_notebook.messages import ToolSpec

# The notebook tools. Their names are documented and hashed into replay keys.
RUN_PYTHON = "run_python"
READ_NOTEBOOK = "read_notebook"
INSPECT = "inspect"
EDIT_CELL = "edit_cell"
#: One consent covers both of these tools.
READ_TOOL_NAMES = (READ_NOTEBOOK, INSPECT)
#: The SDK's built-in tools that run without approval.
AUTO_APPROVED_BUILTINS = {
    "list_directory",
    "search_directory",
    "find_file",
    "view_file",
    "ask_question",
    "invoke_subagent",
}
#: The SDK's built-in tools that write files, run commands or access the network.
APPROVAL_REQUIRED_BUILTINS = {
    "create_file",
    "edit_file",
    "run_command",
    "run_workflow",
    "generate_image",
    "search_web",
    "read_url_content",
}
BUILTIN_TOOL_NAMES = AUTO_APPROVED_BUILTINS | APPROVAL_REQUIRED_BUILTINS

#: Cached because building a `Tool` from a signature takes milliseconds.
_get_notebook_tool = functools.lru_cache(maxsize=8)(Tool)


@dataclass(frozen=True, kw_only=True)
class ToolPermissions:
    """The tools that one turn may call. An MCP tool is named `server/tool`, as in the SDK's policies."""

    functions: Mapping[str, Tool] = field(default_factory=dict)
    builtin_names: frozenset[str] = frozenset()
    #: The names in `functions` that are notebook tools, not user functions.
    notebook_tool_names: frozenset[str] = frozenset()
    #: The notebook tools that are offered by default, without the user adding them.
    default_tool_names: frozenset[str] = frozenset()
    #: The tools that the user exempted from approval.
    allowed_names: set[str] = field(default_factory=set)
    #: The targets of the user's policies that apply regardless of a call's arguments.
    policy_targets: frozenset[str] = frozenset()
    #: False in a trigger's turn, where a call that requires approval is denied.
    can_ask_user: bool = True

    @property
    def tool_specs(self) -> list[ToolSpec]:
        specs = {name: tool.spec for name, tool in self.functions.items()}
        for name in self.notebook_tool_names:
            specs[name] = replace(specs[name], origin="default" if name in self.default_tool_names else "builtin")
        return list(specs.values())

    def requires_approval(self, name: str, *, ignore_policies: bool = False) -> bool:
        """Return True if a call needs the user's approval. A policy replaces approval unless `ignore_policies`."""
        policy_targets = frozenset() if ignore_policies else self.policy_targets
        exempt_names = self.allowed_names | policy_targets
        server_name, separator, _ = name.partition("/")
        if separator:
            return exempt_names.isdisjoint((name, f"{server_name}/*")) and "*" not in policy_targets
        if name == EDIT_CELL and name in self.notebook_tool_names:
            return True
        names = READ_TOOL_NAMES if name in READ_TOOL_NAMES else (name,)
        return self.requires_approval_by_default(name) and exempt_names.isdisjoint(names)

    def requires_approval_by_default(self, name: str) -> bool:
        """Return True if the tool needs approval when neither `allowed_names` nor a policy covers it."""
        return (
            name in self.notebook_tool_names
            or "/" in name
            or (name in APPROVAL_REQUIRED_BUILTINS and name not in self.functions)
        )


class ToolRegistry:
    """The tools that the user added to, removed from or allowed in one chat."""

    def __init__(self, variables: Mapping[str, Any] | None, notebook_tools: Mapping[str, ToolFunction]) -> None:
        self.functions: dict[str, Tool] = {}
        self.builtin_names: set[str] = set()
        #: The names of the config's MCP servers.
        self.mcp_server_names: set[str] = set()
        self.allowed_names: set[str] = set()
        self.notebook_tools = notebook_tools
        #: True for each notebook tool that the user added, and False for each that the user removed.
        self._enabled_overrides: dict[str, bool] = {}
        self._variables = {} if variables is None else variables
        #: The names in `functions` that follow redefinitions of the notebook variable of the same name.
        self._tracked_names: set[str] = set()

    def add(self, *tools: str | ToolFunction | Tool) -> None:
        """Add functions, or tools by name: the notebook's functions, notebook tools or the SDK's built-in tools.

        Raises `InputError`, and adds nothing, if any of `tools` is invalid.
        """
        for tool in [self._resolve_tool(tool) for tool in tools]:
            if isinstance(tool, str):
                self.builtin_names.add(tool)
            elif self._is_notebook_tool(tool):
                self._set_enabled(tool.name, True)
            else:
                self.functions[tool.name] = tool
                self._tracked_names.discard(tool.name)
                if self._variables.get(tool.name) is tool.function:
                    self._tracked_names.add(tool.name)

    def remove(self, *names: str) -> None:
        """Remove the tools and their exemptions from approval. Raises `InputError` for an unknown name."""
        self._check_known(names, {RUN_PYTHON, *self.notebook_tools, *self.functions, *self.builtin_names})
        for name in names:
            if name in self.notebook_tools and name not in self.functions:
                self._set_enabled(name, False)
            self.functions.pop(name, None)
            self.builtin_names.discard(name)
            self.allowed_names.discard(name)

    def allow(self, *names: str) -> None:
        """Exempt the tools from approval in cell turns. Raises `InputError` for `edit_cell` or an unknown name."""
        self._reject_edit_cell(names)
        known_names = {
            RUN_PYTHON,
            *self.notebook_tools,
            *self.functions,
            *BUILTIN_TOOL_NAMES,
            *(f"{server_name}/*" for server_name in self.mcp_server_names),
        }
        self._check_known([name for name in names if not self.is_mcp_tool(name)], known_names)
        self.allowed_names.update(names)

    def filter_notebook_tools(self, names: Iterable[str]) -> frozenset[str]:
        """Return the `names` that refer to a notebook tool and are not shadowed by a user function."""
        shadowed_names = {
            name
            for name in (*READ_TOOL_NAMES, EDIT_CELL)
            if name in self.functions or callable(self._variables.get(name))
        }
        return frozenset({RUN_PYTHON, *self.notebook_tools} - shadowed_names).intersection(names)

    def is_mcp_tool(self, name: str) -> bool:
        server_name, _, tool_name = name.partition("/")
        return bool(tool_name) and server_name in self.mcp_server_names

    def get_cell_permissions(self, *, is_local_model: bool) -> ToolPermissions:
        """Return the permissions of a cell's turn.

        The notebook tools are enabled by default, unless `is_local_model` or the user removed `run_python`.
        """
        is_enabled_by_default = not is_local_model and self._enabled_overrides.get(RUN_PYTHON, True)
        notebook_tools = {
            name: _get_notebook_tool(function, name)
            for name, function in self.notebook_tools.items()
            if self._enabled_overrides.get(name, is_enabled_by_default) and name not in self.functions
        }
        notebook_tool_names = frozenset(notebook_tools)
        functions = {name: self._refresh_tool(name) for name in self.functions} | notebook_tools
        return ToolPermissions(
            functions=functions,
            builtin_names=frozenset(self.builtin_names - functions.keys()),
            notebook_tool_names=notebook_tool_names,
            default_tool_names=notebook_tool_names if is_enabled_by_default else frozenset(),
            allowed_names=self.allowed_names,
        )

    def get_trigger_permissions(self, allowed_names: Iterable[str], *, is_fresh: bool) -> ToolPermissions:
        """Return the permissions of a trigger's turn.

        They include `allowed_names` and, unless `is_fresh`, the chat's tools that need no approval.
        """
        functions = {} if is_fresh else {name: self._refresh_tool(name) for name in self.functions}
        builtin_names = set() if is_fresh else self.builtin_names - APPROVAL_REQUIRED_BUILTINS
        for name in allowed_names:
            if self.is_mcp_tool(name) and not is_fresh:
                continue
            tool = self._refresh_tool(name) if name in self.functions else self._resolve_tool(name)
            if isinstance(tool, str):
                builtin_names.add(tool)
            else:
                functions[name] = tool
        builtin_names -= functions.keys()
        self._reject_edit_cell(allowed_names)
        return ToolPermissions(
            functions=functions,
            builtin_names=frozenset(builtin_names),
            notebook_tool_names=self.filter_notebook_tools(allowed_names),
            allowed_names=set(allowed_names),
            can_ask_user=False,
        )

    def find_user_function(self, tool: str | ToolFunction) -> Tool | None:
        """Return the `Tool` for a user's function or its name, or None for a notebook, built-in or MCP tool.

        Raises `InputError` for an unknown name or an invalid function.
        """
        if isinstance(tool, str) and (tool == RUN_PYTHON or self.is_mcp_tool(tool)):
            return None
        resolved_tool = self._resolve_tool(tool)
        return None if isinstance(resolved_tool, str) or self._is_notebook_tool(resolved_tool) else resolved_tool

    def copy(self) -> "ToolRegistry":
        """Return a registry with the same tools and empty `allowed_names`."""
        registry = ToolRegistry(self._variables, self.notebook_tools)
        registry.functions = dict(self.functions)
        registry.builtin_names = set(self.builtin_names)
        registry.mcp_server_names = set(self.mcp_server_names)
        registry._enabled_overrides = dict(self._enabled_overrides)
        registry._tracked_names = set(self._tracked_names)
        return registry

    def _is_notebook_tool(self, tool: Tool) -> bool:
        return tool.function is self.notebook_tools.get(tool.name)

    def _set_enabled(self, name: str, is_enabled: bool) -> None:
        """Enable or disable a notebook tool. `read_notebook` also switches `inspect` and `edit_cell`."""
        names = (*READ_TOOL_NAMES, EDIT_CELL) if name == READ_NOTEBOOK else (name,)
        self._enabled_overrides |= dict.fromkeys(names, is_enabled)

    def _reject_edit_cell(self, allowed_names: Iterable[str]) -> None:
        if EDIT_CELL in self.filter_notebook_tools(allowed_names):
            raise InputError(
                "edit_cell cannot be allowed, because each edit must be accepted or rejected in the notebook. "
                "Remove it from the allowed tools."
            )

    def _resolve_tool(self, tool: str | ToolFunction | Tool) -> Tool | str:
        """Return the `Tool` for a function or a name, or the name itself for an SDK built-in tool.

        A user function takes precedence over any other tool of the same name, except `run_python`.
        """
        if not isinstance(tool, str):
            resolved_tool = tool if isinstance(tool, Tool) else Tool(tool)
            if resolved_tool.name == RUN_PYTHON:
                raise InputError("The tool name run_python is reserved. Rename the function.")
            return resolved_tool
        name = str(getattr(tool, "value", tool))  # The SDK's tool names are members of a string enum.
        if name == RUN_PYTHON and name in self.notebook_tools:
            return _get_notebook_tool(self.notebook_tools[name], name)
        if name in self.functions and (name in self._tracked_names or name not in self._variables):
            return self._refresh_tool(name)
        if callable(self._variables.get(name)):
            return Tool(self._variables[name], name)
        if name in self.notebook_tools:
            return _get_notebook_tool(self.notebook_tools[name], name)
        if name in BUILTIN_TOOL_NAMES:
            return name
        function_names = [variable for variable, value in list(self._variables.items()) if callable(value)]
        suggestion = suggest_name(name, [*BUILTIN_TOOL_NAMES, *self.notebook_tools, *function_names])
        raise InputError(f"{name!r} is not a function or a built-in tool.{suggestion or ' Define it first.'}")

    def _refresh_tool(self, name: str) -> Tool:
        """Return the tool `name`, rebuilt if its function was redefined in the notebook or its module was reloaded."""
        tool = self.functions[name]
        function = self._variables.get(name) if name in self._tracked_names else None
        self.functions[name] = tool.with_function(function if callable(function) else tool.function)
        return self.functions[name]

    def _check_known(self, names: Iterable[str], known_names: set[str]) -> None:
        for name in names:
            if name not in known_names:
                raise InputError(
                    f"{name!r} is not one of this chat's tools.{suggest_name(name, known_names)} See `%agent tools`."
                )
