"""Tracking of cell executions: the running cell, each cell's last source, outputs and error, and deleted cells."""

import contextvars
import time
from dataclasses import dataclass, field
from typing import Any

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell

from agsdk_notebook.agent.cells import CURRENT_CELL, CellContext
from agsdk_notebook.callbacks import CallbackList
from agsdk_notebook.errors import AgentError, StoppedError
from agsdk_notebook.messages import Json
from agsdk_notebook.notebook import output_capture
from agsdk_notebook.notebook.frontend import Frontend
from agsdk_notebook.output_buffer import MAX_RETAINED_BYTES, OutputBuffer
from agsdk_notebook.tracebacks import format_traceback, get_previous_exception
from agsdk_notebook.turn import Omission
from agsdk_notebook.values.render_context import RenderContext

_MAX_EXECUTIONS = 2000


@dataclass
class CellExecution:
    """The most recent execution of a cell."""

    cell_id: str | None
    source: str
    execution_id: str
    #: None once evicted, when the outputs of newer executions exceed `MAX_RETAINED_BYTES`.
    output: OutputBuffer | None
    #: Whether JupyterLab or Notebook 7 sent it, so that `cell_id` matches the id in the notebook file.
    is_jupyter_frontend: bool
    client_id: str
    started_at: float = field(default_factory=time.time)
    #: The end time, or the start time while the cell is running.
    updated_at: float = field(default_factory=time.time)
    #: When one of our views last rendered into the cell.
    rendered_at: float = 0
    #: The reloaded tab to which the cell was last restored.
    restored_client_id: str = ""
    #: The key of the result in `Out`. A reference to the result itself would keep it in memory after `%reset`.
    execution_count: int | None = None
    #: An error in the user's code, as an nbformat output and as a plain-text traceback.
    error_output: Json | None = None
    user_error_traceback: str | None = None
    #: The traceback of any exception that ended the cell or that it displayed, including an interrupt.
    traceback: str | None = None
    traceback_omissions: list[Omission] = field(default_factory=list)
    #: Whether that exception was neither an interrupt, a stop nor a successful `exit()`.
    has_failed: bool = False


class ExecutionTracker:
    """Records executions through IPython's `pre_run_cell` and `post_run_cell` events."""

    def __init__(self, shell: InteractiveShell) -> None:
        self.shell = shell
        self.frontend = Frontend()
        self.current_cell = CellContext(is_running=False)
        #: By cell id, or by execution id if the frontend sent no cell id. Ordered from oldest to newest.
        self.executions: dict[str, CellExecution] = {}
        self.last_failed_execution: CellExecution | None = None
        #: By cell id, when the frontend reported the cell as deleted.
        self.deletion_times: dict[str, float] = {}
        self.on_cell_start = CallbackList()
        self.on_cell_end = CallbackList()
        #: The values that `run_python` gave to context variables. They are set when the next cell starts.
        self.pending_context_values: dict[contextvars.ContextVar[Any], object] = {}
        self._execution_info: ExecutionInfo | None = None
        #: The last exception that the running cell displayed. `%run` and `%%capture` display one and then succeed.
        self._displayed_error: BaseException | None = None
        output_capture.install_traceback_hook(shell, self._record_displayed_error)
        shell.events.register("pre_run_cell", self._record_start)
        shell.events.register("post_run_cell", self._record_end)
        self._record_start(None)  # `pre_run_cell` has already fired for the cell that loads the extension.

    def _record_start(self, info: ExecutionInfo | None) -> None:
        output_capture.install_output_hooks(self.shell)
        if self.current_cell.is_running:  # A magic such as `%%capture` runs a nested cell.
            return
        kernel = getattr(self.shell, "kernel", None)
        request = kernel.get_parent() if kernel else {}
        content = request.get("content", {})
        metadata = request.get("metadata", {})
        source = info.raw_cell if info and info.raw_cell else content.get("code", "")
        cell = CellContext(
            metadata.get("cellId"), content.get("allow_stdin", not kernel), source, request.get("header", {})
        )
        self.current_cell = cell
        self._execution_info = info
        self.deletion_times |= dict.fromkeys(metadata.get("deletedCells", ()), time.time())
        self.deletion_times.pop(cell.id or "", None)
        self.executions.pop(cell.id or "", None)
        cell.is_jupyter_frontend = "deletedCells" in metadata  # Only JupyterLab and Notebook 7 send this key.
        self.executions[cell.id or cell.execution_id] = CellExecution(
            cell.id, source, cell.execution_id, cell.output, cell.is_jupyter_frontend, cell.client_id
        )
        while self.pending_context_values:
            variable, value = self.pending_context_values.popitem()
            variable.set(value)
        CURRENT_CELL.set(cell)
        output_capture.CELL_OUTPUT_COPY.set(cell.output)
        self.on_cell_start.notify()
        if cell.is_jupyter_frontend:  # Other frontends might download anywidget from the web.
            self.frontend.open()

    def _record_displayed_error(self, error: BaseException) -> None:
        if self.current_cell.is_running and CURRENT_CELL.get() is self.current_cell:
            self._displayed_error = error

    def _record_end(self, result: ExecutionResult | None) -> None:
        cell = self.current_cell
        is_nested_cell = result and self._execution_info and result.info is not self._execution_info
        if not cell.is_running or is_nested_cell:
            return
        cell.is_running = False
        execution = self.executions[cell.id or cell.execution_id]
        execution.updated_at = time.time()
        execution.execution_count = result.execution_count if result else None
        error = (result and (result.error_before_exec or result.error_in_exec)) or self._displayed_error
        self._displayed_error = None
        context = RenderContext("the traceback", str, omissions=execution.traceback_omissions)
        execution.traceback = format_traceback(error, context.add_omission) if error else None
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        execution.has_failed = bool(error) and not (
            is_clean_exit or isinstance(error, KeyboardInterrupt | StoppedError)
        )
        if isinstance(error, Exception) and not isinstance(error, AgentError):
            # The model reads `ename` and `evalue`, so they are part of cache keys.
            execution.error_output = {"output_type": "error", "ename": type(error).__name__, "evalue": str(error)}
            if get_previous_exception(error) is not error.__cause__:  # It was raised while another was handled.
                execution.error_output["traceback"] = [execution.traceback]
            execution.user_error_traceback = execution.traceback
            self.last_failed_execution = execution
        elif not error and cell.id and self.last_failed_execution and cell.id == self.last_failed_execution.cell_id:
            self.last_failed_execution = None  # The failed cell has now succeeded.
        self.on_cell_end.notify()
        self._evict_old_executions()

    def _evict_old_executions(self) -> None:
        if len(self.executions) > _MAX_EXECUTIONS:
            del self.executions[next(iter(self.executions))]
        retained_bytes = 0
        for execution in reversed(self.executions.values()):
            if retained_bytes > MAX_RETAINED_BYTES:
                execution.output = None
            if execution.output:
                retained_bytes += execution.output.size_bytes


def get_execution_tracker(shell: InteractiveShell) -> ExecutionTracker:
    """Return the tracker of `shell`, creating it once. It is stored on `shell` to survive `%reload_ext`."""
    if not hasattr(shell, "agsdk_cells"):
        vars(shell)["agsdk_cells"] = ExecutionTracker(shell)
    tracker: ExecutionTracker = vars(shell)["agsdk_cells"]
    return tracker
