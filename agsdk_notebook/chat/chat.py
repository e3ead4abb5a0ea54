"""The public `Chat` class: one conversation with its settings, tools and history."""

import uuid
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack, overload

from agsdk_notebook.agent import sdk_config
from agsdk_notebook.agent.context_window import ConversationContext
from agsdk_notebook.agent.run import Run
from agsdk_notebook.agent.sdk_config import SdkConfig
from agsdk_notebook.agent.tool import ToolFunction
from agsdk_notebook.agent.tool_registry import ToolRegistry
from agsdk_notebook.agent.turn_spec import TurnSpec, build_preamble
from agsdk_notebook.agent.workspace import Workspace, process_state
from agsdk_notebook.arguments import convert_whole_number
from agsdk_notebook.budget import PERIODS, Budget, SpendingLimit
from agsdk_notebook.chat.budget import ChatBudget
from agsdk_notebook.chat.preview import format_preview
from agsdk_notebook.chat.sdk_conversation import ChatConnection, ChatConversation
from agsdk_notebook.chat.settings import BUDGET_OFF, ChatSettings
from agsdk_notebook.chat.transcript import Transcript
from agsdk_notebook.chat.turn_builder import AskOptions, TurnBuilder, create_reduce_job
from agsdk_notebook.chat.turn_run import EngineManager, TurnRun
from agsdk_notebook.errors import InputError
from agsdk_notebook.providers import model_parser, prices, request_params
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.resources import ProviderResources
from agsdk_notebook.store.history import StoredConversation
from agsdk_notebook.store.usage_report import build_usage_report
from agsdk_notebook.table_options import (
    DedupeOptions,
    MapOptions,
    MatchOptions,
    RankOptions,
)
from agsdk_notebook.text import pluralize
from agsdk_notebook.turn import Turn
from agsdk_notebook.values.prompt import Prompt

if TYPE_CHECKING:  # pandas is slow to import, so each method that needs it imports its module lazily.
    import pandas as pd

    from agsdk_notebook.tables.frame_job import FrameJob


class UsageOptions(TypedDict, total=False):
    """The keywords of `Chat.usage_frame` that do not affect its return type."""

    total: bool
    all: bool
    project: bool
    directory: str | Path | None
    since: str | date | None
    until: str | date | None
    by: str | Sequence[str] | None


class Chat:
    """A conversation with a model. Its turns are queued and run one at a time.

    A chat that you construct has no notebook tools, and resolves `{{name}}` only from `variables=`.
    `current()` returns the chat that `%%agent` uses. As an async context manager, a chat closes on exit.

    Attributes:
        name: The name that messages and usage tables show.
        tools: The chat's tools, with `add`, `remove` and `allow`.
        conversation: The chat as an SDK `Conversation`.
    """

    def __init__(
        self,
        model: object = None,
        *,
        name: str = "chat",
        system: str = "",
        tools: Iterable[str | ToolFunction] = (),
        budget: int | str | None = None,
        workspace: Workspace | None = None,
        **settings: Any,
    ) -> None:
        """Create a chat.

        Args:
            model: A name such as "openai/NAME", or a pydantic-ai model. By default, the current chat's
                model with its connection settings.
            name: The chat's name.
            system: Instructions for the model. By default, those in agsdk.toml.
            tools: Python functions, or the names of tools.
            budget: A number of tokens, or an amount such as "$5". By default, the budget in agsdk.toml.
            workspace: Gives the chat that workspace's variables, notebook tools and stored history.
            **settings: Model settings, as for `use`.

        Raises:
            InputError: The model, a setting, a tool or the budget is invalid.
        """
        self.id = uuid.uuid4().hex
        self.name = name
        self.workspace = workspace or process_state.get_workspace()
        self.variables = workspace.variables if workspace else None
        self.tools = ToolRegistry(self.variables, workspace.tools if workspace else {})
        self.config = SdkConfig()
        self.settings = ChatSettings(self.workspace, system=system or None)
        self.transcript = Transcript(self.workspace.history if workspace else None, name)
        #: The runs that are in progress or queued.
        self.active_runs: list[Run] = []
        self.budget_tracker = ChatBudget(name, self.transcript, self.workspace.store)
        self._connection = ChatConnection(self)
        self.conversation = ChatConversation(self._connection)
        self._engines = EngineManager(self.workspace, self.conversation)
        self.tools.add(*tools)
        current_chat = self.workspace.current_chat
        if not model and isinstance(current_chat, Chat):
            self.settings.inherit_model(current_chat.settings)
            self.config = current_chat.config.copy_without_tools(keep_guards=False)
        if model:
            self.use(model, **settings)
        elif settings:
            self.use(model_parser.override_settings(self.model, **settings))
        if budget is not None:
            self.budget = budget

    def __repr__(self) -> str:
        # `{{chat}}` sends this text, so it is part of replay keys. Do not reword it.
        return f"<Chat {self.name!r}: {self.model}, {pluralize(len(self.transcript.context_turns), 'turn')}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    # Settings

    @property
    def model(self) -> Model:
        """The model that a turn uses unless it passes `model=`."""
        return self.config.endpoint_model or self.settings.resolve().model

    def get_provider_resources(self) -> ProviderResources:
        """Return the workspace's provider resources, with the API keys of this chat's SDK config."""
        return self.workspace.resources.with_keys(self.settings.api_keys)

    @property
    def system(self) -> str:
        """The user's instructions: those set on this chat, or else those in agsdk.toml."""
        return self.settings.resolve().system

    @system.setter
    def system(self, text: str) -> None:
        self.settings.system = text

    @property
    def system_prompt(self) -> str:
        """The built-in preamble followed by `system`."""
        preamble = build_preamble(self.create_turn_builder().get_permissions())
        return f"{preamble}\n\n{self.system}".strip()

    @property
    def budget(self) -> int | str | None:
        """The spending limit: a number of tokens, an amount such as "$5", or None for no limit.

        Assigning None also overrides the budget in agsdk.toml. Assigning "$10/day" or "$200/month" instead sets a
        calendar budget, for every chat and trigger of this process, and "off/day" or "off/month" removes it.
        """
        return self.settings.resolve().budget

    @budget.setter
    def budget(self, amount: int | str | None) -> None:
        amount = convert_whole_number(amount)
        removed_period = next((period for period in PERIODS if amount == f"{BUDGET_OFF}/{period}"), None)
        limit = None if amount is None or removed_period else SpendingLimit.parse(amount, periods=PERIODS)
        if limit and limit.is_dollars:
            prices.require_price(self.model)
        if period := removed_period or (limit and limit.period):
            self.workspace.calendar_budgets.overrides[period] = limit
            self.workspace.calendar_budgets.update(self.settings.resolve().project.calendar_limits)
        else:
            self.settings.budget = BUDGET_OFF if amount is None else amount
            self.budget_tracker.set_limit(limit)

    def get_budgets(self) -> list[Budget]:
        """Return the chat's own budget, if any, and the calendar budgets."""
        own_budgets = [self.budget_tracker.budget] if self.budget_tracker.budget else []
        return [*own_budgets, *self.workspace.calendar_budgets.active]

    def use(self, model: object, **settings: Any) -> None:
        """Set the model for later turns.

        Args:
            model: A name such as "openai/NAME", or a pydantic-ai model.
            **settings: The options of `%agent use` as keywords, such as `base_url=` or `temperature=`.

        Raises:
            InputError: The model or a setting is invalid.
        """
        parsed_model = model_parser.parse_model(model, **settings)
        parsed_model.require_builtin_client("Changing its settings")
        prices.check_priced_as(parsed_model)
        request_params.reject_secrets(parsed_model.params, self.workspace.credentials.redact)
        self.settings.set_model(parsed_model)
        if self.config.endpoint_model:
            self.config = replace(self.config, endpoint_model=None)

    def configure(self, agent_config: object) -> None:
        """Apply the fields that are set in an SDK `AgentConfig`, replacing any earlier config.

        This does not start the config's triggers; `Session.configure` does.

        Raises:
            InputError: `agent_config` is not a supported config.
        """
        config = sdk_config.read_sdk_config(agent_config)
        tools = self.tools
        previous_names = {tool.name for tool in self.config.tools} | self.config.builtin_names
        registered_names = {*tools.functions, *tools.builtin_names}
        tools.remove(*(previous_names & registered_names))
        tools.add(*config.tools)
        tools.builtin_names = (tools.builtin_names | config.builtin_names) - config.disabled_builtin_names
        tools.mcp_server_names = set(config.mcp_server_names)
        self.settings.set_api_keys(config.api_keys)
        self.config = config
        self.settings.model = config.model or self.settings.model
        if config.instructions is not None:
            self.system = config.instructions

    # Running turns

    async def ask(self, prompt: str, **options: Unpack[AskOptions]) -> Turn:
        """Run a turn and wait for it to finish. Nothing is displayed.

        Args:
            prompt: The text to send. `{{name}}` inserts a variable.
            **options: The options of `%%agent` as keywords: `model`, `attach`, `cells`, `schema`, `code`,
                `raw`, `again`, `append`, `variables`, `over`, `concurrency` and `max_cost`. See `AskOptions`.

        Returns:
            The finished turn, with the answer in `text` and any structured output in `value`.

        Raises:
            InputError: The prompt or an option is invalid. Nothing was sent.
            AgentError: The turn failed or was stopped. The error's `turn` is the partial turn.
        """
        return await self.start(prompt, **options)

    def start(self, prompt: str | Prompt, **options: Unpack[AskOptions]) -> Run:
        """Queue a turn and return without waiting. The arguments are those of `ask`.

        Returns:
            The run. Await it for the turn, call its `stop`, or pass it to `show`.

        Raises:
            InputError: The prompt or an option is invalid.
        """
        spec = self.create_turn_builder().build_ask_spec(prompt, options, self.variables)
        if reduce_job := create_reduce_job(spec, options, self.workspace):
            spec = replace(spec, reduce_table=reduce_job.reduce_rows)
            spec = reduce_job.limits.apply_consent(spec)
        return self.submit(spec)

    def submit(self, spec: TurnSpec) -> Run:
        """Queue the turn that `spec` describes. Raise `InputError` if called from one of this chat's turns."""
        self._connection.reject_reentrant_call()
        return TurnRun(spec, self, self.transcript, self._engines)

    def preview(self, prompt: str, **options: Unpack[AskOptions]) -> str:
        """Return the request that `ask` would send, as text with its estimated size and cost. Nothing is sent."""
        spec = self.create_turn_builder().build_ask_spec(prompt, options, self.variables)
        cell_order = self.workspace.fetch_cell_order_sync(spec.cell)
        turns = self.transcript.get_turns_above(spec.cell, cell_order, replaces_cell_turns=spec.replaces_cell_turns)
        reduce_job = create_reduce_job(spec, options, self.workspace)
        text = format_preview(spec, ConversationContext.from_turns(turns))
        if reduce_job:
            return f"{reduce_job.preview(self.workspace)}\n\nThe final request:\n\n{text}"
        return text

    async def each(self, rows: object, prompt: str, **options: Unpack[MapOptions]) -> "pd.DataFrame":
        """Send `prompt` once per row, outside the conversation.

        Args:
            rows: A DataFrame, a Series or a list.
            prompt: The text to send for each row. `{{row}}` inserts the row.
            **options: The options of `%%agent --each` as keywords, and `variables`. See `MapOptions`.

        Returns:
            A DataFrame with the answer for each row.

        Raises:
            InputError: The prompt or an option is invalid. Nothing was sent.
            AgentError: The job failed or was stopped. The error's `turn.value` is the partial frame.
        """
        return await self.create_table_job("each", [rows], prompt, **options).fetch_frame(self)

    async def match(self, left: object, right: object, prompt: str, **options: Unpack[MatchOptions]) -> "pd.DataFrame":
        """Find each row's match in another table, with one request per row.

        Args:
            left: The rows to match, as a DataFrame, a Series or a list.
            right: The rows from which each match is picked.
            prompt: The criterion for a match.
            **options: The options of `%%agent --match` as keywords, and `variables`. See `MatchOptions`.

        Returns:
            A DataFrame on the index of `left`, with the columns `match`, `similarity`, `candidates` and `error`.

        Raises:
            InputError: An argument is invalid. Nothing was sent.
            AgentError: The job failed or was stopped. The error's `turn.value` is the partial frame.
        """
        return await self.create_table_job("match", [left, right], prompt, **options).fetch_frame(self)

    async def dedupe(self, frame: object, prompt: str, **options: Unpack[DedupeOptions]) -> "pd.DataFrame":
        """Group the duplicate rows of a table, with one request per distinct row.

        Args:
            frame: A DataFrame, a Series or a list.
            prompt: The criterion for a duplicate.
            **options: The options of `%%agent --dedupe` as keywords, and `variables`. See `DedupeOptions`.

        Returns:
            A DataFrame on the index of `frame`, with the columns `group`, `duplicate_of` and `error`.

        Raises:
            InputError: An argument is invalid. Nothing was sent.
            AgentError: The job failed or was stopped. The error's `turn.value` is the partial frame.
        """
        return await self.create_table_job("dedupe", [frame], prompt, **options).fetch_frame(self)

    async def rank(self, frame: object, prompt: str, **options: Unpack[RankOptions]) -> "pd.DataFrame":
        """Find the best rows of a table.

        Args:
            frame: A DataFrame, a Series or a list.
            prompt: The criterion by which to order the rows.
            **options: The options of `%%agent --rank` as keywords, and `variables`. See `RankOptions`.

        Returns:
            A DataFrame with the labels of the `top` best rows, best first, and the column `rank`.

        Raises:
            InputError: An argument is invalid. Nothing was sent.
            AgentError: The job failed or was stopped. There is no partial ranking.
        """
        return await self.create_table_job("rank", [frame], prompt, **options).fetch_frame(self)

    def create_table_job(self, operator: str, tables: Sequence[object], prompt: str, /, **options: Any) -> "FrameJob":
        """Return the job of the method `operator`, to preview or start. Raise `InputError` for an invalid argument."""
        from agsdk_notebook.chat.table_jobs import TableJobBuilder

        builder = TableJobBuilder(
            self.create_turn_builder(),
            self.workspace,
            self.tools,
            self.config,
            self.variables or {},
            self._engines.get_hooks,
        )
        return builder.build_job(operator, tables, prompt, options)

    def create_turn_builder(self) -> TurnBuilder:
        """Return a builder for the current settings, and enforce their budget from now on."""
        builder = TurnBuilder(self.settings, self.config, self.tools, self.transcript)
        self.budget_tracker.set_limit(builder.budget_limit)
        self.workspace.calendar_budgets.update(builder.calendar_limits)
        return builder

    def record_turn(self, turn: Turn) -> None:
        """Add `turn` to the transcript, or replace the turn with its id, and save the chat."""
        self.transcript.upsert_turn(turn)
        self._save()

    # History and usage

    @property
    def spent_tokens(self) -> int:
        """The tokens that count against this chat's budget."""
        return sum(usage.spent_tokens for usage in self.budget_tracker.usages)

    @property
    def history(self) -> "pd.DataFrame":
        """The result of `history_frame()`: one row per step."""
        return self.history_frame()

    @property
    def usage(self) -> "pd.DataFrame":
        """The result of `usage_frame()`: one row per turn."""
        return self.usage_frame()

    def history_frame(self, *, all: bool = False) -> "pd.DataFrame":
        """Return the conversation with one row per step.

        Args:
            all: Include the turns that are out of the context, and a `set_aside` column that marks them.
        """
        from agsdk_notebook.chat import dataframes

        return dataframes.build_history_frame(self.transcript.current_turns, self.transcript.turns if all else None)

    @overload
    def usage_frame(self, *, csv: Literal[False] = ..., **options: Unpack[UsageOptions]) -> "pd.DataFrame": ...

    @overload
    def usage_frame(self, *, csv: bool, **options: Unpack[UsageOptions]) -> "pd.DataFrame | str": ...

    def usage_frame(
        self,
        *,
        total: bool = False,
        all: bool = False,
        project: bool = False,
        directory: str | Path | None = None,
        since: str | date | None = None,
        until: str | date | None = None,
        by: str | Sequence[str] | None = None,
        csv: bool = False,
    ) -> "pd.DataFrame | str":
        """Return token counts, cost and duration with one row per turn.

        Args:
            total: Return a single row of sums.
            all: Include every stored turn of this notebook, from all chats and kernels, with a `chat` column.
            project: Return the sums of every store at or below `directory`, with one row per group. A store that
                cannot be read causes a warning. The remaining arguments require this one.
            directory: By default, the notebook's directory and the current store.
            since: The first local date to include, such as "2027-01-31".
            until: The last local date to include.
            by: Any of day, month, notebook, chat, trigger and model. By default, month and notebook.
            csv: Return CSV text in which no name can become a spreadsheet formula.

        Raises:
            InputError: An argument is invalid, or conflicts with `project`.
        """
        from agsdk_notebook.chat import dataframes

        workspace = self.workspace
        if project:
            if total:
                raise InputError("--total does not apply to --project. Use --by to choose the groups.")
            workspace.store.flush()
            report = build_usage_report(
                workspace.directory, workspace.store.directory, directory=directory, since=since, until=until, by=by
            )
            for message in report.read_errors:
                warnings.warn(f"The usage is incomplete. {message}", stacklevel=2)
            return report.format_csv() if csv else dataframes.build_usage_report_frame(report)
        if directory or since or until or by or csv:
            raise InputError("A directory, --since, --until, --by and --csv require --project, or `project=True`.")
        running_turns = [run.turn for run in self.active_runs]
        turns = workspace.history.iterate_turn_usages(running_turns) if all else self.transcript.billed_turns
        if total:
            return dataframes.build_usage_total_frame(turns)
        return dataframes.build_usage_frame(turns, with_chat_column=all)

    def tools_frame(self) -> "pd.DataFrame":
        """Return one row per tool: its `name`, whether it `asks` for approval, and its `description`.

        An MCP server is a single row, `server/*`, until a turn or `list_mcp_tools` has fetched its tools.
        """
        from agsdk_notebook.chat import dataframes

        return dataframes.build_tools_frame(self.create_turn_builder().get_permissions(), self.config)

    async def list_mcp_tools(self) -> None:
        """Fetch the tools of the config's MCP servers, so that `tools_frame` lists them."""
        await self._engines.list_mcp_tools(self.config)

    # Changing the conversation

    async def stop(self) -> None:
        """Stop the running turn and all queued turns, and wait until they have ended.

        Raises:
            InputError: The caller is a tool or a hook of one of this chat's turns.
        """
        self._connection.reject_reentrant_call()
        runs = list(self.active_runs)
        for run in runs:
            run.stop()
        for run in runs:
            await run.end_event.wait()

    async def undo(self) -> Turn:
        """Wait for queued turns, then remove the last turn from the context. Turns of triggers are skipped.

        Returns:
            The removed turn, which still counts towards usage.

        Raises:
            InputError: There is no turn to undo.
        """
        await self._connection.wait_for_idle()
        cell_turns = [turn for turn in self.transcript.context_turns if turn.origin == "cell"]
        if not cell_turns:
            raise InputError(f"Chat {self.name!r} has no turn to undo.")
        last_turn = cell_turns[-1]
        self.transcript.undo(last_turn)
        await self._save_and_flush()
        return last_turn

    async def reset(self) -> None:
        """Stop all turns and empty the context. Settings and usage are kept."""
        await self.stop()
        cell = self.workspace.get_current_cell()
        self.transcript.reset(cell, await self.workspace.fetch_cell_order(cell))
        await self._engines.close()
        await self._save_and_flush()

    async def fork(self, into: "str | Chat") -> "Chat":
        """Copy this chat's context, settings and tools to another chat.

        Args:
            into: The name for a new chat, or an existing chat, whose own turns then leave the context.

        Returns:
            The chat that received the copy.

        Raises:
            InputError: `into` is this chat.
        """
        target = self.create_empty_copy(into) if isinstance(into, str) else into
        if target is self:
            raise InputError("A chat cannot be forked into itself. Choose another name.")
        await self._connection.wait_for_idle()
        await target.close()
        turns = self.transcript.context_turns
        target.transcript.replace_turns(turns, turns, inherited_count=len(turns))
        target.settings = replace(self.settings)
        target.config = self.config
        target.tools = self.tools.copy()
        await target._save_and_flush()
        return target

    def create_empty_copy(self, name: str) -> "Chat":
        """Return a new chat with this chat's model and instructions, but not its turns, added tools or budget."""
        chat = Chat(name=name, workspace=self.workspace)
        chat.settings = replace(self.settings, budget=None)
        chat.variables = self.variables
        chat.transcript.history = self.transcript.history
        chat.tools = ToolRegistry(self.variables, self.tools.notebook_tools)
        chat.config = self.config.copy_without_tools(keep_guards=False)
        return chat

    async def restore(self, conversation: StoredConversation) -> None:
        """Replace this chat's turns with those of `conversation`. Settings made in this kernel override its own.

        Raises:
            InputError: The stored model has an endpoint that this user did not configure.
        """
        self.settings.restore_unset(conversation.settings)
        await self.close()
        turns_by_id = {turn.id: turn for turn in self.workspace.history.load_turns(conversation.turn_ids)}
        current_turns = [turns_by_id[turn_id] for turn_id in conversation.current_turn_ids if turn_id in turns_by_id]
        self.transcript.replace_turns(list(turns_by_id.values()), current_turns, conversation.inherited_count)
        await self._save_and_flush()

    async def close(self) -> None:
        """Stop all turns, shut down the SDK runtime and run the session-end hooks. The chat remains usable."""
        await self.stop()
        await self._engines.close()

    def _save(self) -> None:
        self.transcript.save(self.id, self.settings.to_json())
        self.workspace.callbacks.notify()

    async def _save_and_flush(self) -> None:
        self._save()
        await self.workspace.store.wait_until_flushed()
