"""The construction of a chat's table jobs. This module imports pandas, so import it on use."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from agsdk_notebook.agent.hooks import HookDispatcher
from agsdk_notebook.agent.sdk_config import SdkConfig
from agsdk_notebook.agent.tool_registry import ToolPermissions, ToolRegistry
from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.arguments import check_arguments
from agsdk_notebook.chat.turn_builder import TurnBuilder
from agsdk_notebook.providers.structured_output import OutputSchema
from agsdk_notebook.table_options import DedupeOptions, MapOptions, MatchOptions, RankOptions, normalize_keywords
from agsdk_notebook.tables.frame_job import FrameJob
from agsdk_notebook.tables.operators.map import MapJob
from agsdk_notebook.tables.operators.rank import RankJob
from agsdk_notebook.tables.row_agent import RowAgent
from agsdk_notebook.tables.row_tools import get_row_permissions
from agsdk_notebook.tables.row_values import split_attachments
from agsdk_notebook.values.prompt import Prompt

_OPTIONS_BY_OPERATOR = {"each": MapOptions, "match": MatchOptions, "dedupe": DedupeOptions, "rank": RankOptions}


@dataclass(frozen=True)
class TableJobBuilder:
    """Builds table jobs from a chat's current settings."""

    turn_builder: TurnBuilder
    workspace: Workspace
    tools: ToolRegistry
    config: SdkConfig
    variables: Mapping[str, Any]
    get_hooks: Callable[[SdkConfig], Awaitable[HookDispatcher]]

    @check_arguments
    def build_job(self, operator: str, tables: Sequence[object], prompt: str, options: Any) -> FrameJob:
        """Return the job of `operator`, such as "each". Raise `InputError` for an invalid argument."""
        normalize_keywords(options, _OPTIONS_BY_OPERATOR[operator], operator)
        variables = self.variables if options.get("variables") is None else options["variables"]
        permissions = get_row_permissions(self.tools, self.config, options)
        spec = self._build_spec(options, permissions)
        if operator == "each":
            row_agent = RowAgent(spec, self.get_hooks) if permissions.functions else None
            return MapJob(spec, self.workspace, tables[0], prompt, variables, options, row_agent)
        return _get_list_job_class(operator)(spec, self.workspace, *tables, prompt, variables, options)

    def _build_spec(self, options: MapOptions, permissions: ToolPermissions) -> TurnSpec:
        """Build a job's spec, with a note about the chat's functions that `permissions` lacks."""
        shared_prompt = Prompt()
        shared_attachments, _ = split_attachments(options.get("attach", ()))
        shared_prompt.add_attachments(shared_attachments, self.workspace.credentials.get_redactor(), send_whole=True)
        schema = None if options.get("schema") is None else OutputSchema(options["schema"], allow_quotes=True)
        notes = []
        if names := [name for name in self.tools.functions if name not in permissions.functions]:
            notes.append(
                f"This job does not offer the chat's functions to the model: {', '.join(names)}. "
                f"Only --each can, with --tool {names[0]} (tools=[{names[0]!r}] in Python)."
            )
        shared_prompt.notes += notes
        spec = self.turn_builder.build_cell_spec(
            shared_prompt, options.get("model"), permissions, schema, again=options.get("again", False)
        )
        return replace(spec, notes=(*spec.notes, *notes))


def _get_list_job_class(operator: str) -> Callable[..., FrameJob]:
    if operator == "rank":
        return RankJob
    # These need the `tables` extra.
    from agsdk_notebook.tables.operators.dedupe import DedupeJob
    from agsdk_notebook.tables.operators.match import MatchJob

    return MatchJob if operator == "match" else DedupeJob
