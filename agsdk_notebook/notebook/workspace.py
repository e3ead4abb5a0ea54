"""The `Workspace` of an IPython session, which adds the kernel's variables, the cells and the notebook tools."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from IPython.core.interactiveshell import InteractiveShell

from agsdk_notebook.agent.cells import CellContext, CellOrder
from agsdk_notebook.agent.tool_registry import EDIT_CELL, INSPECT, READ_NOTEBOOK, RUN_PYTHON
from agsdk_notebook.agent.workspace import UserPrompter, Workspace
from agsdk_notebook.notebook import execution_tracker
from agsdk_notebook.notebook.cell_insertion import CellInserter
from agsdk_notebook.notebook.display_handle import DisplayHandle
from agsdk_notebook.notebook.document import NotebookDocument
from agsdk_notebook.notebook.event_loop import get_kernel_loop, run_blocking
from agsdk_notebook.notebook.executor import KernelExecutor
from agsdk_notebook.notebook.output_sync import OutputSynchronizer
from agsdk_notebook.notebook.output_variables import OutputVariables
from agsdk_notebook.notebook.tools.edit_cell import CellEditor
from agsdk_notebook.notebook.tools.read_notebook import NotebookReader
from agsdk_notebook.notebook.tools.run_python import PythonRunner
from agsdk_notebook.output_buffer import OutputBuffer
from agsdk_notebook.values.notebook_cells import PLOT_PLACEHOLDER, NotebookCell
from agsdk_notebook.values.prompt import Prompt
from agsdk_notebook.values.render_context import RenderContext

T = TypeVar("T")
#: The limit for each text field of a cell event.
_MAX_EVENT_FIELD_CHARACTERS = 8000


class NotebookWorkspace(Workspace):
    def __init__(
        self,
        shell: InteractiveShell,
        get_prompter: Callable[[CellContext], UserPrompter | None],
        api_keys: dict[str, str],
    ) -> None:
        start_directory = Path(getattr(shell, "starting_dir", None) or Path.cwd())
        session_name = shell.user_ns.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME")
        path = Path(session_name) if session_name and session_name.endswith(".ipynb") else None
        if path and not (path.is_absolute() and path.parent.is_dir()):
            path = start_directory / path.name  # Some servers give the path relative to their root directory.
        super().__init__(path.parent if path else start_directory, path, api_keys)
        self.shell = shell
        self.tracker = execution_tracker.get_execution_tracker(shell)
        self._get_cell_prompter = get_prompter
        self.variables = shell.user_ns
        self.executor = KernelExecutor(shell)
        self.output_variables = OutputVariables(shell)
        self.document = NotebookDocument(self, self.tracker)
        self.output_synchronizer = OutputSynchronizer(self, self.tracker, self.document)
        self.cell_inserter = CellInserter(self, self.document, shell)
        self._reader = NotebookReader(self, self.document, self.tracker)
        self.tools = {
            RUN_PYTHON: PythonRunner(shell, self.credentials, self.executor, self.directory).run_python,
            READ_NOTEBOOK: self._reader.read_notebook,
            INSPECT: self._reader.inspect,
            EDIT_CELL: CellEditor(self, self.document, self._reader, self.cell_inserter).edit_cell,
        }
        self.on_cell_end = []
        self.tracker.on_cell_end.append(self._emit_cell_event)
        loop = get_kernel_loop()
        self.tracker.frontend.on_tab_announce.append(
            lambda: loop.call_soon_threadsafe(self.document.sync_notebook_path)
        )
        self.document.sync_notebook_path()

    @property
    def is_terminal(self) -> bool:
        return getattr(self.shell, "kernel", None) is None

    def _emit_cell_event(self) -> None:
        """Pass the cell that just ended, redacted, to the `on_cell_end` listeners, unless it has only our magics."""
        if not self.on_cell_end:
            return
        context = self.tracker.current_cell
        execution = self.tracker.executions[context.id or context.execution_id]
        cell = NotebookCell(
            0, execution.cell_id, "code", execution.source, context.output.outputs, output_buffer=context.output
        )
        if cell.has_only_agent_magics:
            return
        redactor = self._reader.build_redactor([cell]).with_output_search()
        output_context = RenderContext("cell.output", redactor)
        cell_text = cell.render(
            output_context, image_placeholder=PLOT_PLACEHOLDER, sends_images=False, sends_traceback=False
        )
        code_context = RenderContext("cell.code", redactor)
        error_context = RenderContext("cell.error", redactor)
        error_context.merge_omissions(execution.traceback_omissions)
        fields = {
            "code": code_context.truncate(cell_text.source, _MAX_EVENT_FIELD_CHARACTERS) or None,
            "output": output_context.truncate(cell_text.output, _MAX_EVENT_FIELD_CHARACTERS) or None,
            "error": error_context.truncate(redactor(execution.traceback or ""), _MAX_EVENT_FIELD_CHARACTERS) or None,
            "seconds": round(execution.updated_at - execution.started_at, 2),
        }
        omissions = [*code_context.omissions, *output_context.omissions, *error_context.omissions]
        for listener in list(self.on_cell_end):
            listener(fields, execution.has_failed, redactor.notes, omissions)

    def create_display_handle(self) -> DisplayHandle:
        """Create a handle through which a view renders into the current cell."""
        return DisplayHandle(self.shell, self.get_current_cell(), self.output_synchronizer.sync_outputs)

    def get_prompter(self) -> UserPrompter | None:
        return self._get_cell_prompter(self.get_current_cell())

    async def call_function(
        self, function: Callable[[], object], output: OutputBuffer, *, is_long_running: bool = False
    ) -> object:
        return await self.executor.call_function(function, output, is_long_running=is_long_running)

    async def run_interruptible(self, awaitable: Awaitable[T]) -> T:
        return await self.executor.await_interruptible(awaitable)

    async def fetch_cell_order(self, cell: CellContext) -> CellOrder:
        return await self.document.get_cell_order(cell)

    def fetch_cell_order_sync(self, cell: CellContext) -> CellOrder:
        return run_blocking(self.fetch_cell_order(cell))

    def get_unfinished_cell_ids(self) -> set[str]:
        cell_order = self.fetch_cell_order_sync(self.get_current_cell())
        executions = self.tracker.executions
        code_cell_ids = (
            cell_id
            for cell_id, info in cell_order.cells_by_id.items()
            if info.cell_type == "code" and cell_id not in cell_order.deleted_ids
        )
        return {cell_id for cell_id in code_cell_ids if cell_id not in executions or executions[cell_id].traceback}

    def append_cells(self, prompt: Prompt, count: int | str, chat_name: str) -> None:
        run_blocking(self._reader.append_cells(prompt, self.get_current_cell(), count, chat_name))
