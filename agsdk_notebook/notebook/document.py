"""Reading the notebook's cells: from the frontend if it is connected, else from the saved file and later executions."""

import asyncio
import contextlib
import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pydantic

from agsdk_notebook.agent.cells import KEPT_CELL_TYPE, CellContext, CellInfo, CellOrder
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.errors import InputError, PageError
from agsdk_notebook.messages import Json
from agsdk_notebook.notebook.execution_tracker import CellExecution, ExecutionTracker
from agsdk_notebook.notebook.frontend import BrowserTab
from agsdk_notebook.store import key_value
from agsdk_notebook.text import format_duration
from agsdk_notebook.values.notebook_cells import NotebookCell, parse_cells, read_notebook_file

_RECONNECT_TIMEOUT_SECONDS = 3
#: Turns that one cell starts within this interval share one read of the cell order.
_CELL_ORDER_TTL_SECONDS = 1
#: Marks a cell as having outputs that were not loaded.
_PLACEHOLDER_OUTPUTS = ({"output_type": "stream", "text": ""},)


class _OutputModel(pydantic.BaseModel, defer_build=True):
    """Declares no field, so that the parser skips an output's contents."""


class _CellModel(pydantic.BaseModel, defer_build=True):
    id: str | None = None
    cell_type: str
    source: str | list[str]
    metadata: Json = {}
    outputs: list[_OutputModel] = []


class _NotebookModel(pydantic.BaseModel, defer_build=True):
    nbformat: int
    cells: list[_CellModel]


def parse_without_outputs(data: bytes) -> Json:
    """Parse a notebook file with each output reduced to `{}`, so that large outputs are never allocated."""
    try:
        return _NotebookModel.model_validate_json(data).model_dump()
    except pydantic.ValidationError:  # An older nbformat, or an invalid file, for which a full parse gives the error.
        notebook: Json = json.loads(data)
        return notebook


@dataclass(frozen=True)
class NotebookSnapshot:
    """The notebook's cells at one time, without their outputs."""

    cells: Sequence[NotebookCell] = ()
    #: When the frontend was read or the file was saved. 0 if neither could be read.
    captured_at: float = 0
    #: The tab that supplied `cells`, or None if they come from the file.
    tab: BrowserTab | None = None
    #: Why the frontend or the file could not be read.
    read_error: str = ""
    #: The ids of the cells whose position is unknown. They are at the end of `cells`.
    unpositioned_ids: frozenset[str] = frozenset()
    #: Whether there is no notebook, as in a terminal, so that `cells` is the input history.
    is_input_history: bool = False

    def find_cell(self, cell_id: str | None) -> NotebookCell | None:
        return next((cell for cell in self.cells if cell_id and cell.id == cell_id), None)

    def get_cells_above(self, cell: CellContext) -> Sequence[NotebookCell]:
        """Return the cells above `cell`. Raises `InputError` if its position is unknown."""
        current_cell = self.find_cell(cell.id or cell.execution_id)
        if current_cell and current_cell.id not in self.unpositioned_ids:
            return self.cells[: current_cell.number - 1]
        if self.is_input_history:
            return self.cells
        cause = "This question is not in a cell of the notebook"
        remedy = "Ask from a cell."
        if not self.tab:
            cause = "JupyterLab is not connected and this cell is not in the saved notebook"
            remedy = "Save the notebook and run the cell again, or send values with {{name}}."
        message = f"{cause}, so the cells above it are unknown and none was read. {remedy}"
        raise InputError(f"{self.read_error} {message}".strip())

    @property
    def staleness_warning(self) -> str:
        """Return a note for the user on where `cells` came from, or an empty string if from the frontend."""
        if self.tab:
            return ""
        consequence = "only the cells that ran in this kernel were read"
        if self.captured_at:
            consequence = f"the saved file was read ({format_duration(time.time() - self.captured_at)} old)"
        return f"{self.read_error} JupyterLab is not connected, so {consequence}.".strip()


class NotebookDocument:
    """Read access to the cells and outputs of the kernel's notebook."""

    def __init__(self, workspace: Workspace, tracker: ExecutionTracker) -> None:
        self._workspace = workspace
        self._tracker = tracker
        self.frontend = tracker.frontend
        #: By cell id, the `captured_at` of the latest snapshot that contained the cell.
        self._last_seen_times: dict[str, float] = {}
        #: The ids of the last non-empty cell order.
        self.cell_ids: list[str] = []
        self._known_client_ids: set[str] = set()
        #: The file's (path, mtime, size), and its snapshot.
        self._file_cache: tuple[object, NotebookSnapshot] = (None, NotebookSnapshot())
        #: The cell that requested the order, the expiry time, and the task that reads it.
        self._cell_order_cache: tuple[CellContext, float, asyncio.Task[CellOrder]] | None = None

    async def read_snapshot(self, cell: CellContext) -> NotebookSnapshot:
        """Return the notebook's cells. Those that are too new for the file come last, marked as unpositioned."""
        snapshot = await self._fetch_snapshot(cell, include_sources=True)
        if snapshot.tab:
            return snapshot
        deleted_ids = self._find_deleted_ids(snapshot, cell)
        saved_ids = {saved_cell.id for saved_cell in snapshot.cells}
        cells = [saved_cell for saved_cell in snapshot.cells if saved_cell.id not in deleted_ids]
        for key, execution in self._tracker.executions.items():
            is_console_input = cell.id and not execution.cell_id
            if key not in saved_ids and key not in deleted_ids and not is_console_input:
                cells.append(NotebookCell(0, key, "code", execution.source))
        is_input_history = not (cell.id or snapshot.captured_at or snapshot.read_error)
        return replace(
            snapshot,
            cells=[replace(notebook_cell, number=number) for number, notebook_cell in enumerate(cells, 1)],
            unpositioned_ids=frozenset(() if is_input_history else self._tracker.executions.keys() - saved_ids),
            is_input_history=is_input_history,
        )

    async def load_outputs(
        self, snapshot: NotebookSnapshot, cells: Sequence[NotebookCell], *, include_images: bool
    ) -> list[NotebookCell]:
        """Return copies of `cells` with their outputs. `include_images=False` only limits what the frontend sends."""
        if snapshot.tab:
            with contextlib.suppress(PageError):
                output_lists = await self.frontend.send_request(
                    snapshot.tab, "getOutputs", ids=[cell.id for cell in cells], includeImages=include_images
                )
                return [replace(cell, outputs=outputs) for cell, outputs in zip(cells, output_lists, strict=True)]
        saved = self._read_saved_snapshot(include_outputs=True)
        saved_outputs = {cell.id: cell.outputs for cell in saved.cells}
        return [
            self._load_unsaved_outputs(cell, saved.captured_at) or replace(cell, outputs=saved_outputs.get(cell.id, ()))
            for cell in cells
        ]

    async def get_cell_order(self, cell: CellContext) -> CellOrder:
        """Return the order of the cells, which is cached for `cell` for `_CELL_ORDER_TTL_SECONDS`."""
        if not cell.id:
            return self._build_cell_order(NotebookSnapshot(), cell)
        if self._cell_order_cache:
            cached_cell, expires_at, task = self._cell_order_cache
            if cached_cell is cell and time.monotonic() < expires_at:
                return await asyncio.shield(task)
        task = asyncio.create_task(self._fetch_cell_order(cell))
        self._cell_order_cache = (cell, time.monotonic() + _CELL_ORDER_TTL_SECONDS, task)
        return await asyncio.shield(task)

    def sync_notebook_path(self) -> None:
        """Update the workspace's notebook path from the frontend, since Jupyter sets it only at kernel start."""
        tab = self.frontend.get_tab()
        if tab is None:
            return
        workspace = self._workspace
        old_path = workspace.notebook_path
        # The tab's path is relative to the server's root, which is an unknown ancestor directory.
        directories = (old_path or workspace.directory / "notebook").parents
        path = next(filter(Path.is_file, (directory / tab.notebook_path for directory in directories)), None)
        if path and path != old_path:
            is_rename = bool(old_path and not old_path.exists())
            workspace.history.set_notebook_path(workspace.get_stored_path(path), is_rename=is_rename)
            workspace.notebook_path = path

    async def _fetch_cell_order(self, cell: CellContext) -> CellOrder:
        return self._build_cell_order(await self._fetch_snapshot(cell, include_sources=False), cell)

    def _build_cell_order(self, snapshot: NotebookSnapshot, current_cell: CellContext) -> CellOrder:
        deleted_ids = self._find_deleted_ids(snapshot, current_cell)
        cells_by_id = {}
        for cell in snapshot.cells:
            if cell.id and cell.id not in deleted_ids:
                is_kept = cell.cell_type == "markdown" and cell.agsdk_metadata.get(KEPT_CELL_TYPE)
                cell_type = KEPT_CELL_TYPE if is_kept else cell.cell_type
                cells_by_id[cell.id] = CellInfo(cell_type, cell.source, bool(cell.outputs))
        cell_ids = list(cells_by_id)
        self.cell_ids = cell_ids or self.cell_ids
        for cell_id, execution in self._tracker.executions.items():
            info = cells_by_id.get(cell_id)
            cell_type = info.cell_type if info else "code"
            source = info.source if info else execution.source
            cells_by_id[cell_id] = CellInfo(cell_type, source, True, execution.execution_id)
        return CellOrder(cell_ids, cells_by_id, deleted_ids, snapshot.read_error)

    def _find_deleted_ids(self, snapshot: NotebookSnapshot, current_cell: CellContext) -> set[str]:
        """Return the ids of the deleted cells, and record which cells `snapshot` contains.

        A cell that `snapshot` lacks may simply be newer, so it counts only if it was seen or executed earlier, or if
        the frontend reported its deletion.
        """
        captured_at = snapshot.captured_at
        present_ids = {cell.id for cell in snapshot.cells if cell.id}
        seen_times = dict(self._last_seen_times)
        if current_cell.id in present_ids:
            seen_times |= {cell_id: execution.updated_at for cell_id, execution in self._tracker.executions.items()}
        self._last_seen_times |= {
            cell_id: captured_at for cell_id in present_ids if captured_at > self._last_seen_times.get(cell_id, 0)
        }
        missing_ids = {
            cell_id for cell_id, seen_at in seen_times.items() if cell_id not in present_ids and seen_at <= captured_at
        }
        return missing_ids | {
            cell_id
            for cell_id, deleted_at in self._tracker.deletion_times.items()
            if cell_id not in present_ids or deleted_at > captured_at
        }

    async def _fetch_snapshot(self, cell: CellContext, *, include_sources: bool) -> NotebookSnapshot:
        """Read the cells from the tab that ran `cell`, falling back to the saved file."""
        frontend_error = ""
        if tab := await self._wait_for_tab(cell):
            try:
                cells = await self.frontend.send_request(tab, "getCells", includeSources=include_sources)
                return NotebookSnapshot(parse_cells({"cells": cells}), time.time(), tab)
            except PageError as error:
                frontend_error = str(error)
        saved = self._read_saved_snapshot(include_outputs=False)
        return replace(saved, read_error=f"{frontend_error} {saved.read_error}".strip())

    async def _wait_for_tab(self, cell: CellContext) -> BrowserTab | None:
        """Return the tab that ran `cell`, or None if it is not connected.

        After a restart, a tab that was connected to the previous kernel gets `_RECONNECT_TIMEOUT_SECONDS` to reconnect.
        """
        frontend = self.frontend
        store = self._workspace.store
        client_id = cell.client_id
        if frontend.is_open and client_id and client_id not in self._known_client_ids:
            key = key_value.make_key("page", client_id)  # The prefix is stored.
            if not frontend.has_client(client_id) and key_value.get_value(store, key) is not None:
                deadline = time.monotonic() + _RECONNECT_TIMEOUT_SECONDS
                while not frontend.has_client(client_id) and time.monotonic() < deadline:
                    await asyncio.sleep(0.01)
                key_value.delete_value(store, key)
            if frontend.has_client(client_id):
                self._known_client_ids.add(client_id)
                key_value.set_value(store, key)
                self.sync_notebook_path()
        return frontend.get_tab(client_id or None)

    def _read_saved_snapshot(self, *, include_outputs: bool) -> NotebookSnapshot:
        """Read the saved file, updated with the ids and sources of the cells that have run since it was saved."""
        path = self._workspace.notebook_path
        if path is None or not path.is_file():
            return NotebookSnapshot()
        stat = path.stat()
        version = (path, stat.st_mtime_ns, stat.st_size)
        if version != self._file_cache[0]:
            snapshot = _read_file_snapshot(path, stat.st_mtime, parse_without_outputs)
            cells = [replace(cell, outputs=_PLACEHOLDER_OUTPUTS if cell.outputs else ()) for cell in snapshot.cells]
            self._file_cache = (version, replace(snapshot, cells=cells))
        snapshot = _read_file_snapshot(path, stat.st_mtime, json.loads) if include_outputs else self._file_cache[1]
        return replace(snapshot, cells=_merge_executions(snapshot, self._tracker.executions))

    def _load_unsaved_outputs(self, cell: NotebookCell, saved_at: float) -> NotebookCell | None:
        """Return `cell` with the tracker's copy of its outputs if it ran after `saved_at`, and otherwise None."""
        execution = self._tracker.executions.get(cell.id or "")
        if execution is None or execution.output is None or execution.updated_at <= saved_at:
            return None
        outputs = [*execution.output.outputs, *filter(None, [execution.error_output])]
        return replace(cell, outputs=outputs, output_buffer=execution.output)


def _read_file_snapshot(path: Path, saved_at: float, parse: Callable[[bytes], Json]) -> NotebookSnapshot:
    try:
        return NotebookSnapshot(parse_cells(read_notebook_file(path, parse)), saved_at)
    except InputError as error:
        return NotebookSnapshot(read_error=str(error))


def _merge_executions(saved: NotebookSnapshot, executions: dict[str, CellExecution]) -> list[NotebookCell]:
    """Return the saved cells, each with the key of its execution as its id, and that execution's source if newer.

    If the frontend sends no cell ids, or ids that differ from the file's, executions are matched by source.
    """
    saved_ids = {cell.id for cell in saved.cells}
    keys_by_source: dict[str, list[str]] = {}
    if not any(execution.is_jupyter_frontend for execution in executions.values()) or saved_ids == {None}:
        for key, execution in executions.items():
            if key not in saved_ids:
                keys_by_source.setdefault(execution.source.strip(), []).append(key)
    # Without ids, each rerun of a cell has a new key. The cells display the latest executions, so keep those.
    cell_counts = Counter(
        cell.source.strip() for cell in saved.cells if cell.cell_type == "code" and cell.id not in executions
    )
    keys_by_source = {source: keys[-cell_counts[source] :] for source, keys in keys_by_source.items()}
    cells = []
    for cell in saved.cells:
        cell_id = cell.id or f"cell {cell.number}"
        if cell.cell_type == "code" and cell.id not in executions and (keys := keys_by_source.get(cell.source.strip())):
            cell_id = keys.pop(0)
        if (latest := executions.get(cell_id)) and latest.updated_at > saved.captured_at:
            cell = replace(cell, cell_type="code", source=latest.source)
        cells.append(cell if cell.id == cell_id else replace(cell, id=cell_id))
    return cells
