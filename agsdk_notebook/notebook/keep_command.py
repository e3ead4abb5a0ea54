"""`--keep` and `%agent keep`: replacing a turn's cell with plain cells in the open notebook."""

from agsdk_notebook import magic_syntax
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.notebook import cell_conversion
from agsdk_notebook.notebook.document import NotebookDocument, NotebookSnapshot
from agsdk_notebook.store import key_value
from agsdk_notebook.text import to_single_line
from agsdk_notebook.turn import Turn
from agsdk_notebook.values.notebook_cells import NotebookCell


async def keep_turn(turn: Turn, workspace: Workspace, document: NotebookDocument) -> str | None:
    """Replace the cell of `turn` with plain cells.

    Returns:
        None on success, or a message for the user if the cell was left unchanged for a reason that is not an error.

    Raises:
        InputError: The turn has no cell, the cell cannot be converted, or it changed in the meantime.
    """
    current_cell = workspace.get_current_cell()
    snapshot = await document.read_snapshot(current_cell)
    key = key_value.make_key("kept", workspace.history.notebook_key, turn.cell_id)
    if snapshot.tab is None:
        file_name = workspace.notebook_path.name if workspace.notebook_path else "NOTEBOOK"
        return (
            "JupyterLab is not connected, so no cells can be added. "
            f"Save the notebook, and run `agsdk freeze {file_name} -o plain.ipynb`."
        )
    if turn.cell_id == current_cell.id and turn.recorded_at and key_value.get_value(workspace.store, key) is not None:
        return "This turn was kept before, so its cell is unchanged. Run `%agent keep` to convert it again."
    cell = snapshot.find_cell(turn.cell_id)
    if cell is None or not (
        magic_syntax.parse_agent_cell(cell.source) or _find_command_lines([cell.source.strip()], "%agent fix")
    ):
        if cell and cell.cell_type != "code":
            return "The last turn has been kept already."
        raise InputError("The last turn has no %%agent cell in this notebook. Ask in one, then keep it.")
    (cell,) = await document.load_outputs(snapshot, [cell], include_images=True)
    cell_label = f"Cell {cell.number} ({to_single_line(workspace.credentials.redact(cell.source), 40)})"
    try:
        plain_cells = cell_conversion.convert_to_plain_cells(cell, snapshot.cells[cell.number :])
    except InputError as error:
        raise InputError(f"{cell_label} cannot be kept: {error}") from None
    changes = [_build_change(cell, plain_cells), *_build_command_removal(snapshot, current_cell.id)]
    if not await document.frontend.send_request(snapshot.tab, "replaceCells", changes=changes):
        raise InputError(f"{cell_label} changed while it was being kept. Run `%agent keep`.")
    key_value.set_value(workspace.store, key)
    return None


def _build_command_removal(snapshot: NotebookSnapshot, cell_id: str | None) -> list[Json]:
    """Return the change, if any, that removes `%agent keep` from a cell. Run All would apply it to another turn."""
    cell = snapshot.find_cell(cell_id)
    if cell is None or magic_syntax.parse_agent_cell(cell.source):
        return []
    lines = cell.source.split("\n")
    command_indexes = _find_command_lines(lines, "%agent keep")
    new_source = "\n".join(line for index, line in enumerate(lines) if index not in command_indexes)
    if new_source == cell.source:
        return []
    new_cells = [cell_conversion.create_code_cell(new_source.strip("\n"), [])] if new_source.strip() else []
    return [_build_change(cell, new_cells)]


def _build_change(cell: NotebookCell, new_cells: list[Json]) -> Json:
    """Build one entry of `changes` for the frontend's `replaceCells` command."""
    return {"id": cell.id, "expectedSource": cell.source, "cells": new_cells}


def _find_command_lines(lines: list[str], command: str) -> set[int]:
    """Return the indexes of the `lines` that are `command`, with any options, and are neither indented nor assigned."""
    magics = magic_syntax.find_line_magics(lines)
    return {index for index, magic in magics.items() if magic.command == command and not (magic.indent or magic.target)}
