"""The environment that chats share: a directory, a store and credentials, and the interface for user prompts."""

import asyncio
import contextvars
import inspect
import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from agsdk_notebook.agent.cells import CURRENT_CELL, CellContext, CellOrder
from agsdk_notebook.callbacks import CallbackList
from agsdk_notebook.credentials import Credentials
from agsdk_notebook.output_buffer import OutputBuffer
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.rate_limit.limits import RetryLimits
from agsdk_notebook.providers.resources import ProviderResources
from agsdk_notebook.store.database import Store, get_store_directory
from agsdk_notebook.store.history import HistoryRepository
from agsdk_notebook.store.record_file import RecordFile
from agsdk_notebook.store.spending import CalendarBudgets
from agsdk_notebook.turn import Omission, Turn
from agsdk_notebook.values.prompt import Prompt

T = TypeVar("T")


@dataclass(frozen=True)
class Question:
    """The contents of a form for the user: text, options and an optional code block."""

    text: str
    options: list[str]
    code: str = ""
    language: str = ""
    is_multi_select: bool = False
    allows_free_text: bool = False
    #: Whether the user may edit `code`. In the answer, the first option is then followed by the edited code.
    is_editable: bool = False
    #: Whether, in the answer, the option may be followed by a note to the model.
    allows_note: bool = False
    #: Explains an option whose label does not say enough.
    hint: str = ""
    #: The notebook cell that the question is about.
    cell_id: str | None = None


#: Shows a turn's question. Returns the selected options or typed text, or None if the cell is unattended.
UserPrompter = Callable[[Turn, Question], Awaitable[list[str] | None]]


class CurrentChat(Protocol):
    """The part of the current chat that the layers below `chat` need in order to reach its model."""

    @property
    def model(self) -> Model:
        """The chat's model, with its connection settings."""

    def get_provider_resources(self) -> ProviderResources:
        """Return the workspace's provider resources, with the API keys of the chat's config."""


class Workspace:
    """The environment of chats in a script. The notebook's subclass adds the kernel and the document."""

    #: The notebook's variables and the notebook tools. A script has neither.
    variables: Mapping[str, Any] | None = None
    tools: Mapping[str, Callable[..., object]] = {}
    #: Called after each user cell with the cell's event data, whether it failed, the redaction notes and the omissions.
    on_cell_end: list[Callable[[dict[str, Any], bool, list[str], list[Omission]], None]] | None = None

    def __init__(
        self,
        directory: Path,
        notebook_path: Path | None = None,
        api_keys: dict[str, str] | None = None,
        store_directory: Path | None = None,
    ) -> None:
        """Create a workspace in `directory`.

        Args:
            directory: The directory against which relative paths are resolved.
            notebook_path: The notebook file, if there is one.
            api_keys: The dictionary that holds the API keys that are set in memory.
            store_directory: The store's directory. Defaults to `AGSDK_HOME`, or else `.agsdk`.
        """
        self.directory = directory
        self.notebook_path = notebook_path
        self.credentials = Credentials(directory, api_keys)
        self.resources = ProviderResources(self.credentials, retry_limits=process_state.retry_limits)
        self.store = Store(get_store_directory(directory, store_directory), self.credentials.redact)
        self.history = HistoryRepository(self.store, self.get_stored_path(notebook_path) if notebook_path else "")
        self.calendar_budgets = CalendarBudgets(self.store)
        self.record_file: RecordFile | None = None
        #: The chat that `%%agent` continues. A `Chat()` or `sdk_models()` that names no model uses its model.
        self.current_chat: CurrentChat | None = None
        #: Notified when any chat or trigger in this workspace changes.
        self.callbacks = CallbackList()
        #: The keys of the stored approval decisions that were already applied in this kernel.
        self.used_decision_keys: set[str] = set()
        #: The keys of the granted permissions to read the notebook. They expire when the kernel exits.
        self.consent_keys: set[str] = set()
        self._default_cell_context = CellContext()

    def get_stored_path(self, file: Path) -> str:
        """Return the path under which `file` is stored: relative if it is in the project, so the project can move."""
        project_directory = self.store.directory.parent.resolve()
        file = file.resolve()
        return file.relative_to(project_directory).as_posix() if file.is_relative_to(project_directory) else str(file)

    def get_current_cell(self) -> CellContext:
        """Return the context of the calling cell, or a default context in a task that outlived its cell."""
        cell = CURRENT_CELL.get()
        return cell if cell and cell.is_running else self._default_cell_context

    def get_prompter(self) -> UserPrompter | None:
        """Return the function that shows forms for the running cell, or None if no user is available."""
        return None

    async def fetch_cell_order(self, cell: CellContext) -> CellOrder:
        """Return the order of the notebook's cells at the time that `cell` executes. Empty in a script."""
        return CellOrder()

    def fetch_cell_order_sync(self, cell: CellContext) -> CellOrder:
        """Return the result of `fetch_cell_order` to a synchronous caller."""
        return CellOrder()

    def get_unfinished_cell_ids(self) -> set[str]:
        """Return the ids of the code cells that have not run in this kernel, or that failed."""
        return set()

    def append_cells(self, prompt: Prompt, count: int | str, chat_name: str) -> None:
        """Append `count` cells above the current cell, or "all", to `prompt`. Does nothing in a script."""

    async def call_function(
        self, function: Callable[[], object], output: OutputBuffer, *, is_long_running: bool = False
    ) -> object:
        """Call `function` and return its awaited result. A notebook also captures its output in `output`."""
        result = function()
        return await result if inspect.isawaitable(result) else result

    async def run_interruptible(self, awaitable: Awaitable[T]) -> T:
        """Await user code. In a notebook, a kernel interrupt can then abort that code."""
        return await awaitable

    async def close(self) -> None:
        await self.resources.close()
        self.calendar_budgets.close()
        self.store.close()


class _ProcessState:
    """The state that all chats in this process share."""

    def __init__(self) -> None:
        self.notebook_workspace: Workspace | None = None
        self.in_memory_keys: dict[str, str] = {}
        #: The tool names that were passed to `agsdk run --allow`.
        self.allowed_tool_names: set[str] = set()
        #: The limits that each new workspace gets.
        self.retry_limits = RetryLimits()
        self._script_workspaces: dict[tuple[Path, str | None], Workspace] = {}

    def get_workspace(self) -> Workspace:
        """Return the default workspace: the notebook's, or else the one for the working directory."""
        if self.notebook_workspace:
            return self.notebook_workspace
        key = (Path.cwd(), os.environ.get("AGSDK_HOME"))
        if key not in self._script_workspaces:
            self._script_workspaces[key] = Workspace(Path.cwd(), api_keys=self.in_memory_keys)
        return self._script_workspaces[key]


process_state = _ProcessState()


def create_detached_task(coroutine: Coroutine[Any, Any, T], name: str) -> "asyncio.Task[T]":
    """Create a task with an empty `contextvars` context, so that it belongs to no cell or turn."""
    return asyncio.get_running_loop().create_task(coroutine, name=name, context=contextvars.Context())
