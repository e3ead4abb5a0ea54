"""The `Session`, which owns the chats and triggers of a process, and the public functions that use it.

This is the Python API behind `%agent`.
"""

import functools
import logging
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from agsdk_notebook import table_options
from agsdk_notebook.agent.record_command import select_record_file
from agsdk_notebook.agent.run import Run
from agsdk_notebook.agent.sdk import types
from agsdk_notebook.agent.workspace import Workspace, process_state
from agsdk_notebook.arguments import check_arguments
from agsdk_notebook.chat import sdk_responses
from agsdk_notebook.chat.chat import Chat
from agsdk_notebook.chat.turn_builder import AskOptions
from agsdk_notebook.errors import InputError, suggest_name
from agsdk_notebook.store import maintenance
from agsdk_notebook.store.history import StoredConversation
from agsdk_notebook.text import expand_user_path
from agsdk_notebook.triggers.timing import DEFAULT_TIMING, TriggerTiming
from agsdk_notebook.turn import Turn
from agsdk_notebook.views import static_output
from agsdk_notebook.views.terminal import TerminalTurnView

if TYPE_CHECKING:  # These are imported on first use, so that they do not delay a script or the first answer.
    import pandas as pd

    from agsdk_notebook.notebook.workspace import NotebookWorkspace
    from agsdk_notebook.tables.batches.commands import BatchCommands
    from agsdk_notebook.triggers.registry import Triggers
    from agsdk_notebook.triggers.trigger import Trigger
    from agsdk_notebook.views.label_form import LabelFormManager
    from agsdk_notebook.views.live_turn import LiveTurnManager
    from agsdk_notebook.views.panel import Panel
    from agsdk_notebook.views.trigger_card import TriggerCard

_log = logging.getLogger(__name__)


class Session:
    """The named chats, triggers and store of one notebook or script. Get it with `session()`.

    Where a method has a `chat` parameter, that is the name of a chat, and None means the current chat.

    Attributes:
        chats: Every chat by name. The first is "main".
        current_chat: The chat that `%%agent` uses without `-c`.
    """

    def __init__(
        self,
        workspace: Workspace,
        views: "LiveTurnManager | None" = None,
        *,
        trigger_timing: TriggerTiming = DEFAULT_TIMING,
    ) -> None:
        self._trigger_timing = trigger_timing
        self.workspace = workspace
        self._views = views
        self._notebook = views.workspace if views else None
        self.current_chat = Chat(name="main", workspace=workspace)
        workspace.current_chat = self.current_chat
        self.chats = {"main": self.current_chat}
        self._panels_by_cell: dict[str | None, Panel] = {}
        #: Maps the `(name, id)` of each `resume` call to the name of the chat that it restored.
        self._resumed_chats: dict[tuple[str | None, str | None], str] = {}
        self._cards_by_trigger: dict[str, TriggerCard] = {}
        #: For each chat, the names of the triggers that its SDK config started.
        self._config_trigger_names: dict[str, list[str]] = {}

    def __repr__(self) -> str:
        return f"<Session: chats {', '.join(self.chats)}; store {self.workspace.store.directory}>"

    @property
    def notebook(self) -> "NotebookWorkspace":
        """The IPython workspace. Outside IPython, reading it raises `InputError`."""
        if self._notebook is None:
            raise InputError("This needs IPython. Run it in a notebook.")
        return self._notebook

    @property
    def has_widgets(self) -> bool:
        """True in a notebook; False in a script or in terminal IPython."""
        return self._notebook is not None and not self._notebook.is_terminal

    @functools.cached_property
    def triggers(self) -> "Triggers":
        """The trigger registry, which is the Python API behind `%trigger`."""
        from agsdk_notebook.triggers.registry import Triggers

        return Triggers(self.workspace, self.get_chat, self.chats, self._trigger_timing)

    @functools.cached_property
    def _label_forms(self) -> "LabelFormManager":
        from agsdk_notebook.views.label_form import LabelFormManager

        return LabelFormManager(self.notebook)

    # Chats

    @check_arguments
    def get_chat(self, name: str | None = None, *, create: bool = True) -> Chat:
        """Return the chat called `name`, or the current chat.

        Args:
            name: Up to 64 letters, digits, underscores, dots or hyphens.
            create: Create the chat if it does not exist. It starts with the current chat's model.

        Raises:
            InputError: `name` is invalid, or the chat does not exist and `create` is False.
        """
        if name is None:
            return self.current_chat
        if name not in self.chats:
            if not create:
                raise InputError(
                    f"There is no chat {name!r}.{suggest_name(name, self.chats)} There are: {', '.join(self.chats)}."
                )
            if not re.fullmatch(r"[\w.-]{1,64}", name):
                raise InputError(f"A chat name must be 1 to 64 letters, digits, '_', '.' or '-', got {name!r}.")
            self.chats[name] = self.current_chat.create_empty_copy(name)
            self.chats[name].settings.system = None
        return self.chats[name]

    def switch(self, name: str) -> Chat:
        """Make the chat called `name` current, creating it if needed, and return it."""
        self.current_chat = self.get_chat(name)
        self.workspace.current_chat = self.current_chat
        self.workspace.callbacks.notify()
        return self.current_chat

    async def fork(self, name: str, *, chat: str | None = None) -> Chat:
        """Copy `chat` into the chat called `name`, as `Chat.fork` does, and return that chat without switching to it.

        Raises:
            InputError: `chat` does not exist, or `name` is invalid or is the same chat.
        """
        return await self.get_chat(chat, create=False).fork(self.get_chat(name))

    async def resume(self, name: str | None = None, *, id: str | None = None) -> Chat:
        """Restore a conversation from an earlier kernel, and make its chat current.

        Args:
            name: The chat to restore into. Without `id`, its latest conversation is restored.
                By default, the chat that the conversation belonged to.
            id: An id from `conversations`, or a prefix of one. By default, the latest conversation.

        Returns:
            The restored chat.

        Raises:
            InputError: No conversation matches, or its model has an endpoint that this user did not configure.
        """
        if (name, id) in self._resumed_chats:  # Rerunning the cell must not discard the turns that were added since.
            return self.switch(self._resumed_chats[name, id])
        candidates = self.list_earlier_conversations(None if id else name)
        conversation = next((candidate for candidate in candidates if candidate.id.startswith(id or "")), None)
        if conversation is None and id:
            raise InputError(
                f"This notebook has no earlier conversation {id!r}. "
                "See `%agent resume --list` or `session().conversations()`."
            )
        if conversation is None:
            raise InputError(
                f"{self.workspace.store.directory} has no earlier conversation of this notebook. Ask something first."
            )
        target_name = name or conversation.chat_name
        if id or target_name not in self._resumed_chats.values():
            await self.get_chat(target_name).restore(conversation)
            self._resumed_chats = {
                arguments: chat_name for arguments, chat_name in self._resumed_chats.items() if chat_name != target_name
            }
        self._resumed_chats[name, id] = target_name
        return self.switch(target_name)

    def list_earlier_conversations(self, name: str | None = None) -> list[StoredConversation]:
        """Return the stored conversations that are not open in this session, newest first. `name` filters by chat."""
        open_ids = {chat.id for chat in self.chats.values()}
        return [
            conversation
            for conversation in self.workspace.history.list_conversations()
            if conversation.id not in open_ids and name in (None, conversation.chat_name)
        ]

    def conversations(self, name: str | None = None) -> "pd.DataFrame":
        """List the conversations that `resume` can restore, newest first.

        Args:
            name: List only the conversations of the chat with this name.

        Returns:
            A DataFrame with the columns `id`, `chat`, `updated`, `turns`, and the `first` and `last` prompt.
        """
        from agsdk_notebook.chat import dataframes

        return dataframes.build_conversations_frame(self.list_earlier_conversations(name), self.workspace.history)

    async def configure(self, agent_config: object, *, chat: str | None = None) -> "list[Trigger]":
        """Apply an SDK `AgentConfig` to `chat`, and replace the previous config's triggers with its own.

        Returns:
            The triggers that were started.

        Raises:
            InputError: `agent_config` is not a supported config.
        """
        target = self.get_chat(chat)
        target.configure(agent_config)
        started_triggers: dict[str, Trigger] = {}
        for function in target.config.explicit_fields.get("triggers", []):
            name = re.sub(r"[^A-Za-z0-9_-]+", "_", getattr(function, "__name__", "trigger"))[:60]
            if name in started_triggers:
                name += f"_{len(started_triggers)}"
            started_triggers[name] = await self.triggers.add(name, function, chat=target.name)
        for name in self._config_trigger_names.get(target.name, []):
            if name not in started_triggers and any(trigger.name == name for trigger in self.triggers):
                await self.triggers.remove(name)
        self._config_trigger_names[target.name] = list(started_triggers)
        return list(started_triggers.values())

    # Display

    def show_run(self, run: Run) -> Run:
        """Stream `run` in the live widget, or as plain text if widgets are unavailable. Return `run`."""
        run.is_displayed = True
        if self._views and self.has_widgets:
            try:
                self._views.show_run(run)
                return run
            except Exception:
                _log.exception("The live widget failed, so the turn is shown as plain text.")
        TerminalTurnView(run)
        return run

    def card(self, trigger: "Trigger") -> None:
        """Display the live card of `trigger` in this cell, and close its previous card. Without widgets, print text."""
        from agsdk_notebook.views import trigger_card

        if not self.has_widgets:
            print(trigger_card.format_trigger_text(trigger))
            if self._notebook and not trigger.definition.while_busy:
                print(
                    "Triggers do not run while terminal IPython waits at its prompt. "
                    "Add --while-busy (while_busy=True), or use a notebook or `agsdk serve`."
                )
            return
        if previous_card := self._cards_by_trigger.get(trigger.name):
            previous_card.close()
        card = trigger_card.TriggerCard(trigger, self.triggers)
        self._cards_by_trigger[trigger.name] = card
        card.display(self.notebook.create_display_handle())

    def panel(self, *, chat: str | None = None, tab: str = "History") -> None:
        """Display the panel of history, usage and triggers, and close this cell's previous panel.

        Args:
            chat: The chat to show. By default, the panel follows the current chat.
            tab: The tab to open: "History", "Usage" or "Triggers".

        Raises:
            InputError: Widgets are unavailable, or `chat` or `tab` does not exist.
        """
        from agsdk_notebook.views.panel import TAB_TITLES, Panel

        if tab not in TAB_TITLES:
            raise InputError(f"tab must be one of {', '.join(TAB_TITLES)}, got {tab!r}.")
        if not self.has_widgets:
            raise InputError("The panel needs a notebook. Use `%agent history`, `%agent usage` or `%trigger list`.")
        self.get_chat(chat, create=False)  # Raises if there is no such chat.
        cell_id = self.workspace.get_current_cell().id
        if previous_panel := self._panels_by_cell.pop(cell_id, None):
            previous_panel.close()
        self._panels_by_cell[cell_id] = Panel(
            lambda: self.get_chat(chat), self.triggers, tab, self.notebook.create_display_handle()
        )

    @check_arguments
    def label(
        self, frame: object, *, schema: object, sample: int | None = None, file: str | Path = "labels.jsonl"
    ) -> "pd.DataFrame":
        """Display a form for labelling random rows, and return at once. Unattended, only load the saved labels.

        Args:
            frame: A DataFrame, a Series or a list.
            schema: A type whose fields are `Literal`, `Enum`, `bool` or lists of those, or one such type.
            sample: The number of rows to draw, which are those of `Chat.each` with this `sample`. By default, all.
            file: The label file, which is created when the first label is saved.

        Returns:
            A DataFrame on the index of `frame` with one column per field, which the form updates in place.

        Raises:
            InputError: An argument or the label file is invalid.
        """
        from agsdk_notebook.tables.label_sample import LabelSample

        options = {"sample": sample}
        table_options.normalize_keywords(options, table_options.EvaluationOptions, "each")
        label_sample = LabelSample(frame, schema, options["sample"], expand_user_path(file).absolute())
        if self.has_widgets:
            self._label_forms.display_sample(label_sample)
        else:
            print(label_sample.format_summary())
        return label_sample.frame

    # Editing the notebook

    def insert_code(self, turn: Turn, *, again: bool = False, replaced_source: str | None = None) -> None:
        """Insert the code of an answer as a new cell below the current one, without running it.

        Args:
            turn: A finished turn, typically from `ask(prompt, code=True)`.
            again: Insert a cell even if this prompt has already inserted one.
            replaced_source: The source of the failed cell that the code corrects, if any.

        Raises:
            InputError: The session is not in IPython.
        """
        from agsdk_notebook.notebook.event_loop import run_blocking

        if not run_blocking(self.notebook.cell_inserter.insert_code(turn, again=again, failed_code=replaced_source)):
            print("No new cell: this prompt has added one before. Use --again (again=True) for another.")

    async def fix(self, *, chat: str | None = None, **options: Unpack[AskOptions]) -> Turn | None:
        """Have the model explain the error of a failed cell above, and insert the corrected code as a new cell.

        Args:
            chat: The chat that runs the turn.
            **options: The options of `Chat.ask`.

        Returns:
            The turn, or None if no cell has failed. That case raises no error, so that Run All continues.

        Raises:
            AgentError: The session is not in IPython, or the turn failed or was stopped.
        """
        from agsdk_notebook.notebook import cell_insertion

        notebook = self.notebook
        redactor = notebook.credentials.get_redactor()
        failure = await cell_insertion.find_failed_cell(notebook, notebook.document, notebook.tracker, redactor)
        if failure is None:
            print("No cell above has failed, or it has been fixed, so there is nothing to fix.")
            return None
        run = self.get_chat(chat).start(cell_insertion.build_fix_prompt(failure, notebook, redactor), **options)
        turn = await self.show_run(run)
        self.insert_code(turn, again=options.get("again", False), replaced_source=failure.source)
        return turn

    async def keep(self, *, chat: str | None = None) -> None:
        """Replace the cell of the last turn of `chat` with ordinary Markdown and code cells.

        If the cell cannot be replaced, the reason is printed.

        Raises:
            InputError: The session is not in IPython, or `chat` does not exist or has no turn.
        """
        from agsdk_notebook.notebook import keep_command

        notebook = self.notebook
        turns = self._get_context_turns(self.get_chat(chat, create=False))
        cell_turns = [turn for turn in turns if turn.origin == "cell"]
        if not cell_turns:
            raise InputError("There is no turn to keep. Ask something first.")
        if reason := await keep_command.keep_turn(cell_turns[-1], notebook, notebook.document):
            print(reason)

    # Files and the store

    @check_arguments
    def record(self, file: str | Path | None = None, *, prune: bool = False) -> str:
        """Write this notebook's answers to a record file as well as the cache, and replay answers from that file.

        Args:
            file: The path of a .jsonl file, which is created if needed. "off" stops using the record file,
                and None keeps the current one.
            prune: Delete this notebook's lines that this kernel has not used, except those of cells that
                failed or have not run.

        Returns:
            A status message.

        Raises:
            InputError: No file is set, the file is unreadable or invalid, or `prune` would delete every line.
        """
        has_cell_turns = any(
            turn.origin == "cell" for chat in self.chats.values() for turn in chat.transcript.billed_turns
        )
        return select_record_file(self.workspace, file, prune=prune, has_cell_turns=has_cell_turns)

    @check_arguments
    def export(self, file: str | Path, *, chat: str | None = None) -> int:
        """Write the turns in the context of `chat` to `file` as Markdown, with secrets redacted.

        Returns:
            The number of turns written.

        Raises:
            InputError: `chat` does not exist.
        """
        from agsdk_notebook.views.export import export_markdown

        turns = self._get_context_turns(self.get_chat(chat, create=False))
        export_markdown(expand_user_path(file), turns, self.workspace.credentials.get_redactor())
        return len(turns)

    async def batches(self) -> "pd.DataFrame":
        """Return one row per batch of this store, with its current status. Each batch that has ended is collected."""
        from agsdk_notebook.chat.dataframes import build_frame
        from agsdk_notebook.tables.batches.commands import BATCH_DTYPES

        return build_frame(await self._create_batch_commands().list_batches(), BATCH_DTYPES)

    async def cancel_batch(self, id: str) -> str:
        """Cancel the batch with this `id` in `batches()`, and return a message. Its finished rows are kept.

        Raises:
            InputError: The store has no such batch, or its provider cannot be contacted with the current settings.
            ModelError: A request to the provider failed.
        """
        return await self._create_batch_commands().cancel_batch(id)

    def store(self) -> "pd.DataFrame":
        """Return one row per `kind` of stored data, with its `items`, its `megabytes` and whether it is `clearable`."""
        from agsdk_notebook.chat.dataframes import build_frame

        sizes = maintenance.get_storage_sizes(self.workspace.store)
        rows = [
            (kind, item_count, round(byte_count / 2**20, 3), kind in maintenance.CLEARABLE_KINDS)
            for kind, (item_count, byte_count) in sizes.items()
        ]
        return build_frame(rows, {"kind": "string", "items": "Int64", "megabytes": "Float64", "clearable": "bool"})

    def clear_store(self, *kinds: str) -> None:
        """Delete cached data from the store. History and usage are kept.

        Args:
            *kinds: Any of "records" (cached answers), "snapshots" (full contexts and attachments) and
                "marks" (saved decisions, such as approvals). By default, all three.

        Raises:
            InputError: One of `kinds` is none of these.
        """
        if unknown_kinds := set(kinds) - set(maintenance.CLEARABLE_KINDS):
            raise InputError(
                f"{unknown_kinds.pop()!r} cannot be cleared. Choose from {', '.join(maintenance.CLEARABLE_KINDS)}."
            )
        maintenance.clear_caches(self.workspace.store, kinds or maintenance.CLEARABLE_KINDS)

    async def close(self) -> None:
        """Stop all triggers and turns, and close the store. Call this at the end of a script that uses triggers."""
        if "triggers" in vars(self):  # Do not create the cached property just to close it.
            await self.triggers.close()
        for chat in self.chats.values():
            await chat.close()
        await self.workspace.close()

    def _create_batch_commands(self) -> "BatchCommands":
        from agsdk_notebook.tables.batches.commands import BatchCommands

        chat = self.current_chat
        return BatchCommands(chat, lambda: chat.model, chat.get_provider_resources())

    def _get_context_turns(self, chat: Chat) -> list[Turn]:
        """Return the context of `chat` or, if that is empty as after a restart, the turns of the cells above."""
        cell = self.workspace.get_current_cell()
        return chat.transcript.context_turns or chat.transcript.get_turns_above(
            cell, self.workspace.fetch_cell_order_sync(cell), replaces_cell_turns=True
        )


@functools.cache
def session() -> Session:
    """Return the session of this notebook or, outside IPython, of this process. The first call creates it."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return Session(process_state.get_workspace())
    from agsdk_notebook.notebook.event_loop import register_async_cleanup
    from agsdk_notebook.notebook.workspace import NotebookWorkspace
    from agsdk_notebook.views.forms import FormManager
    from agsdk_notebook.views.live_turn import LiveTurnManager

    forms = FormManager()
    notebook = NotebookWorkspace(shell, forms.get_prompter, process_state.in_memory_keys)
    process_state.notebook_workspace = notebook
    formatter = shell.display_formatter.mimebundle_formatter
    formatter.for_type(
        Turn, lambda turn, **_: static_output.render_mime_bundle(turn, notebook.credentials.get_redactor())
    )
    notebook_session = Session(notebook, LiveTurnManager(notebook, forms))
    register_async_cleanup(notebook_session.close)
    return notebook_session


def current(name: str | None = None) -> Chat:
    """Return the chat that `%%agent` uses or, with `name`, the one that `%%agent -c NAME` uses.

    A named chat is created if it does not exist.

    Raises:
        InputError: `name` is not a valid chat name.
    """
    return session().get_chat(name)


async def show(response: types.ChatResponse | Run) -> Turn:
    """Stream a response in the live widget, and wait for it to finish.

    Args:
        response: An SDK `ChatResponse`, or a run from `Chat.start`.

    Returns:
        The finished turn.

    Raises:
        InputError: `response` has another type.
        AgentError: The turn failed or was stopped.
    """
    if not isinstance(response, Run | types.ChatResponse):
        raise InputError(
            f"response must be the result of `await agent.chat(…)` or `chat.start(…)`, got {type(response).__name__}."
        )
    run = response if isinstance(response, Run) else sdk_responses.to_run(response, session().workspace)
    if not run.end_event.is_set():
        session().show_run(run)
    return await run
