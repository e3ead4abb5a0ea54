"""Resending outputs through `frontend.js`. JupyterLab ignores an execution's messages after a reload or a clear."""

import asyncio
import time

from agsdk_notebook.agent.cells import CellContext
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.errors import PageError
from agsdk_notebook.notebook.document import NotebookDocument
from agsdk_notebook.notebook.execution_tracker import CellExecution, ExecutionTracker
from agsdk_notebook.notebook.frontend import BrowserTab
from agsdk_notebook.output_buffer import WIDGET_MIME_TYPE
from agsdk_notebook.values.notebook_cells import METADATA_KEY


class OutputSynchronizer:
    def __init__(self, workspace: Workspace, tracker: ExecutionTracker, document: NotebookDocument) -> None:
        self._workspace = workspace
        self._tracker = tracker
        self._document = document
        #: By cell id, the tab in which the cell's outputs were cleared while a form was open.
        self._cleared_tabs: dict[str | None, BrowserTab] = {}
        #: The client id of each tab that has announced itself.
        self._client_ids: set[str] = set()
        tracker.frontend.on_tab_announce.append(self._send_cards_to_new_tab)
        tracker.on_cell_start.append(self._clear_resent_outputs)
        tracker.frontend.on_tab_replaced.append(self._restore_outputs)
        tracker.on_cell_end.append(self._sync_final_outputs)

    def sync_outputs(self, cell: CellContext) -> None:
        """Record that a view has rendered into `cell`, and resend the cell's outputs if necessary. Thread-safe."""
        if execution := self._get_execution(cell):
            execution.rendered_at = time.time()
            self._resend_outputs(execution)
            self._send_cards(execution, list(self._client_ids))

    async def keep_form_visible(self, cell: CellContext) -> None:
        """Poll until cancelled, and resend the form in `cell` if its outputs are cleared or its tab is closed."""
        frontend = self._tracker.frontend
        while True:
            await asyncio.sleep(1)
            try:
                tab = frontend.get_tab(cell.client_id)
                if tab and await frontend.send_request(tab, "isOutputEmpty", id=cell.id):
                    self._cleared_tabs[cell.id] = tab
                    self.sync_outputs(cell)
            except PageError:
                frontend.ping_tabs()

    def _send_cards_to_new_tab(self) -> None:
        tab = self._tracker.frontend.get_tab()
        if tab and tab.client_id not in self._client_ids:
            self._client_ids.add(tab.client_id)
            for execution in list(self._tracker.executions.values()):
                self._send_cards(execution, [tab.client_id])

    def _send_cards(self, execution: CellExecution, client_ids: list[str]) -> None:
        """If `execution` has a card or panel, send its outputs to the open tabs in `client_ids` that did not run it.

        Every tab shows the live widget, so the static output that a tab saves must match it.
        """
        frontend = self._tracker.frontend
        outputs = execution.output.outputs if execution.output else []
        if not any(output.get("metadata", {}).get(METADATA_KEY, {}).get("part") == "card" for output in outputs):
            return
        for client_id in client_ids:
            tab = frontend.get_tab(client_id)
            if tab and tab.client_id == client_id and tab is not frontend.get_tab(execution.client_id):
                frontend.send_command(tab, "setOutputs", id=execution.cell_id, outputs=outputs)

    def _clear_resent_outputs(self) -> None:
        """Remove the outputs that were resent to the starting cell, which had been cleared by its own rerun."""
        cell_id = self._tracker.current_cell.id
        if tab := self._cleared_tabs.pop(cell_id, None):
            self._tracker.frontend.send_command(tab, "setOutputs", id=cell_id, outputs=[], isOwnExecution=True)

    def _sync_final_outputs(self) -> None:
        cell = self._tracker.current_cell
        if (execution := self._get_execution(cell)) and execution.rendered_at:
            self.sync_outputs(cell)

    def _get_execution(self, cell: CellContext) -> CellExecution | None:
        """Return the execution of `cell`, or None if the cell has been rerun since."""
        execution = self._tracker.executions.get(cell.id or "")
        return execution if execution and execution.execution_id == cell.execution_id else None

    def _restore_outputs(self) -> None:
        """Send a reloaded tab the outputs that it cannot get from the saved file.

        Those are the outputs rendered since the last save, and widgets, which an untrusted notebook does not render.
        """
        for execution in list(self._tracker.executions.values()):
            if not (execution.rendered_at and execution.output):
                continue
            has_widget = any(WIDGET_MIME_TYPE in output.get("data", ()) for output in execution.output.outputs)
            if has_widget or execution.rendered_at > self._get_save_time():
                self._resend_outputs(execution)

    def _resend_outputs(self, execution: CellExecution) -> None:
        """Send the outputs of `execution` if its tab was replaced or its cell was cleared."""
        frontend = self._tracker.frontend
        cell_id = execution.cell_id
        if execution.output is None or cell_id in self._tracker.deletion_times:
            return
        replacement_tab = frontend.get_replacement_tab(execution.client_id)
        if replacement_tab is None:
            if tab := self._cleared_tabs.get(cell_id):
                frontend.send_command(
                    tab, "setOutputs", id=cell_id, outputs=execution.output.outputs, isOwnExecution=True
                )
            return
        cell_ids = self._document.cell_ids
        ids_above = cell_ids[: cell_ids.index(cell_id)] if cell_id in cell_ids else cell_ids
        # The saved file may lack the cell's source too. Restore it only once per tab, since the user may then edit it.
        needs_source = (
            execution.started_at > self._get_save_time() and execution.restored_client_id != replacement_tab.client_id
        )
        execution.restored_client_id = replacement_tab.client_id
        frontend.send_command(
            replacement_tab,
            "setOutputs",
            id=cell_id,
            outputs=execution.output.outputs,
            source=execution.source if needs_source else None,
            idsAbove=ids_above,
        )

    def _get_save_time(self) -> float:
        """Return the notebook file's modification time, or 0 if there is no file."""
        path = self._workspace.notebook_path
        return path.stat().st_mtime if path and path.is_file() else 0
