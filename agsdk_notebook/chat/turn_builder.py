"""Builds the `TurnSpec` of a turn or a table job from a prompt, its options and a snapshot of the chat's settings."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from agsdk_notebook.agent.sdk_config import SdkConfig
from agsdk_notebook.agent.tool_registry import ToolPermissions, ToolRegistry
from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.agent.workspace import Workspace, process_state
from agsdk_notebook.arguments import convert_whole_number
from agsdk_notebook.budget import SpendingLimit
from agsdk_notebook.chat.settings import BUDGET_OFF, ChatSettings
from agsdk_notebook.chat.transcript import Transcript
from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Text
from agsdk_notebook.providers import model_parser
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.replay import cache, shared_cache
from agsdk_notebook.providers.structured_output import OutputSchema
from agsdk_notebook.redaction import Redactor
from agsdk_notebook.store.record_schema import ModelSelectionSource
from agsdk_notebook.table_options import JobOptions, PromptOptions, normalize_keywords
from agsdk_notebook.template import Placeholder, Template
from agsdk_notebook.values.describe import ValueDescription
from agsdk_notebook.values.prompt import Prompt, compose_prompt, describe_references, describe_whole_references

if TYPE_CHECKING:  # This module imports pandas, which is slow.
    from agsdk_notebook.tables.operators.reduce import ReduceJob

#: Replay keys hash the tuple instead of the text, so the tuple must not change.
_CODE_INSTRUCTION = Text("\n\nGive the code in one Python code block.", ("code",))


class AskOptions(PromptOptions, JobOptions, total=False):
    """The keywords of `Chat.ask`, which correspond to the options of `%%agent`. `JobOptions` require `over`."""

    #: How many of the cells above to send, or "all".
    cells: int | str
    #: Request the answer as one Python code block.
    code: bool
    #: Send the prompt without expanding `{{name}}`.
    raw: bool
    #: Keep the turns from this cell's previous execution in the context.
    append: bool
    #: A DataFrame, a Series or a list. The answer is based on all of its rows.
    over: object


def normalize_options(prompt: object, options: AskOptions) -> None:
    """Convert the numbers in `options` in place. Raise `InputError` for an invalid option or a non-text `prompt`."""
    normalize_keywords(options, AskOptions, None if options.get("over") is None else "over")
    cells = options["cells"] = convert_whole_number(options.get("cells", 0))
    if cells != "all" and not (isinstance(cells, int) and cells >= 0):
        raise InputError(f"--cells (cells=) must be a positive integer or 'all', got {cells!r}.")
    if not isinstance(prompt, str | Prompt):
        raise InputError(f"prompt must be a string, got {type(prompt).__name__}. Pass other values with attach=.")


def build_prompt(
    prompt: str | Prompt,
    options: AskOptions,
    schema: OutputSchema | None,
    variables: Mapping[str, Any] | None,
    workspace: Workspace,
    chat_name: str,
) -> Prompt:
    """Expand the placeholders of `prompt`, and add attachments, notebook cells and the output instruction."""
    redactor = workspace.credentials.get_redactor()
    if isinstance(prompt, str):
        template = Template(prompt, raw=options.get("raw", False) or variables is None)
        template.reject_malformed(variables or ())
        descriptions = _describe_placeholders(template, variables or {}, options.get("over"), redactor)
        prompt = compose_prompt(template, descriptions)
    prompt.add_attachments(options.get("attach", ()), redactor, send_whole=options.get("over") is not None)
    if cells := options.get("cells"):
        workspace.append_cells(prompt, cells, chat_name)
    if schema:
        prompt.texts.append(schema.instruction)
    elif options.get("code"):
        prompt.texts.append(_CODE_INSTRUCTION)
    return prompt


def _describe_placeholders(
    template: Template, variables: Mapping[str, Any], table: Any, redactor: Redactor
) -> dict[Placeholder, ValueDescription]:
    """Describe each placeholder's value. The `table` of `--over` is only named, since its rows are sent separately."""
    if table is None:
        return describe_references(template.placeholders, variables, redactor, suggests_over=True)
    if any(placeholder.name == "row" for placeholder in template.placeholders) and "row" not in variables:
        raise InputError(
            "{{row}} is not defined with --over (over=), which gives one answer for all rows. "
            "Remove it, or use --each (chat.each)."
        )
    from agsdk_notebook.tables.operators.reduce import is_table_reference

    descriptions = {}
    for placeholder in template.placeholders:
        if is_table_reference(table, variables, placeholder):
            # "the table" is part of replay keys: do not reword.
            descriptions[placeholder] = ValueDescription("read row by row", "the table", is_inline=True)
        else:
            descriptions |= describe_whole_references([placeholder], variables, redactor)
    return descriptions


def create_reduce_job(spec: TurnSpec, options: AskOptions, workspace: Workspace) -> "ReduceJob | None":
    """Return the job for the `over` option, or None if that is not set."""
    if options.get("over") is None:
        return None
    from agsdk_notebook.tables.cost import JobLimits
    from agsdk_notebook.tables.operators.reduce import ReduceJob

    limits = JobLimits.from_options(spec.model, options)
    return ReduceJob(spec, options["over"], limits, workspace.credentials.get_redactor())


class TurnBuilder:
    """Builds specs from `settings` as they resolve when the builder is created."""

    def __init__(self, settings: ChatSettings, config: SdkConfig, tools: ToolRegistry, transcript: Transcript) -> None:
        self._settings = settings
        self._config = config
        self._tools = tools
        self._transcript = transcript
        self._workspace = settings.workspace
        self._resolved = settings.resolve()
        self._model = config.endpoint_model or self._resolved.model

    @property
    def budget_limit(self) -> SpendingLimit | None:
        return None if self._resolved.budget is None else SpendingLimit.parse(self._resolved.budget)

    @property
    def calendar_limits(self) -> tuple[SpendingLimit, ...]:
        return self._resolved.project.calendar_limits

    @functools.cached_property
    def recorded_model(self) -> Model | None:
        """The model of the record file's answers, if no model is configured and it differs from the default."""
        workspace = self._workspace
        if (
            workspace.record_file is None
            or self._config.endpoint_model
            or self._resolved.is_model_explicit
            or cache.get_replay_mode(workspace.credentials) == "off"
        ):
            return None
        model = shared_cache.find_recorded_model(workspace.record_file, workspace.get_current_cell().id or "")
        if model and shared_cache.format_model_label(model) != shared_cache.format_model_label(self._model):
            return model
        return None

    def get_permissions(self, model: object = None) -> ToolPermissions:
        """Return the tool permissions for a cell's turn. `model` overrides the chat's model."""
        turn_model = model_parser.resolve_model_override(self._model, model or self.recorded_model)
        permissions = self._tools.get_cell_permissions(is_local_model=turn_model.is_local)
        permissions.allowed_names.update(process_state.allowed_tool_names)
        return replace(permissions, policy_targets=self._config.policy_targets)

    def build_base_spec(self, prompt: Prompt, model: object, permissions: ToolPermissions) -> TurnSpec:
        """Build the spec of a turn that belongs to no cell, and so is never replayed."""
        resolved = self._resolved
        turn_model = model_parser.resolve_model_override(self._model, model)
        notes = []
        is_from_file = turn_model is resolved.model and resolved.model_source
        if is_from_file and all(turn.model != str(turn_model) for turn in self._transcript.billed_turns):
            notes.append(f"{resolved.model_source} chose the model {turn_model}. To use another: `%agent use`.")
        withheld_names = permissions.builtin_names & self._config.withheld_builtin_names
        notes += [
            f"{name} was not offered, because its script would bypass the config's policies, tool hooks or workspaces. "
            "To delegate work, add invoke_subagent."
            for name in withheld_names
        ]
        permissions = replace(permissions, builtin_names=permissions.builtin_names - withheld_names)
        return TurnSpec(
            # Turns, table jobs and previews all report the prompt's notes.
            prompt=replace(prompt, notes=[*prompt.notes, *resolved.redaction_notes]),
            model=replace(
                turn_model, rpm=turn_model.rpm or resolved.project.rpm, tpm=turn_model.tpm or resolved.project.tpm
            ),
            resources=self._workspace.resources.with_keys(self._settings.api_keys),
            instructions=resolved.system.rstrip(),
            config=self._config,
            permissions=replace(permissions, policy_targets=self._config.policy_targets),
            notes=tuple(notes),
        )

    def build_ask_spec(
        self, prompt: str | Prompt, options: AskOptions, variables: Mapping[str, Any] | None
    ) -> TurnSpec:
        """Validate the arguments of `Chat.ask` and build its spec. `options["variables"]` overrides `variables`."""
        normalize_options(prompt, options)
        model = options.get("model")
        output_type = self._config.schema if options.get("schema") is None else options["schema"]
        if options.get("variables") is not None:
            variables = options["variables"]
        permissions = self.get_permissions(model)
        schema = None if output_type is None else OutputSchema(output_type)
        full_prompt = build_prompt(prompt, options, schema, variables, self._workspace, self._transcript.chat_name)
        spec = self.build_cell_spec(full_prompt, model, permissions, schema, again=options.get("again", False))
        return replace(spec, replaces_cell_turns=not options.get("append"))

    def build_cell_spec(
        self, prompt: Prompt, model: object, permissions: ToolPermissions, schema: OutputSchema | None, *, again: bool
    ) -> TurnSpec:
        """Build the spec of a replayable turn of the current cell. `model` is the cell's `-m` override, if any."""
        workspace = self._workspace
        spec = self.build_base_spec(prompt, model or self.recorded_model, permissions)
        offline_reason = ""
        if not model and self.recorded_model:
            offline_reason = (
                "To send a request, choose a model with `%agent use MODEL` or `chat.use(MODEL)`. "
                f"The recorded answers are from {spec.model}."
            )
        elif workspace.record_file:
            offline_reason = shared_cache.get_unavailable_reason(spec.model, spec.resources.credentials)
        model_chosen_by: ModelSelectionSource = ""
        if model:
            model_chosen_by = "-m"
        elif self._settings.model:
            model_chosen_by = "use"
        return replace(
            spec,
            schema=schema,
            cell=workspace.get_current_cell(),
            confirms_spending=self._settings.budget in (None, BUDGET_OFF),
            prompter=workspace.get_prompter(),
            replay_mode="again" if again else "on",
            resources=replace(spec.resources, offline_reason=offline_reason),
            model_chosen_by=model_chosen_by,
        )
