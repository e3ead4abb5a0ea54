"""`agsdk freeze`: converts a saved notebook to one that has plain cells and does not depend on this package."""

import re
import uuid
from collections.abc import Sequence
from pathlib import Path

from agsdk_notebook import magic_syntax
from agsdk_notebook.errors import InputError
from agsdk_notebook.filesystem import write_notebook
from agsdk_notebook.messages import Json
from agsdk_notebook.notebook import cell_conversion
from agsdk_notebook.text import expand_user_path, to_single_line
from agsdk_notebook.values.notebook_cells import METADATA_KEY, NotebookCell, parse_cells, read_notebook_file

_TRIGGER_DEFINITIONS = {
    f"%trigger {command}" for command in ("cron", "every", "watch", "webhook", "reaction", "cell", "add", "load")
}
_PYTHON_API_USAGE = re.compile(r"""(?m)^\s*(?:from|import)\s+agsdk_notebook\b|_magic\(\s*["'](?:agent|trigger)["']""")
_TRIGGER_ERROR = "a trigger cannot run without the agent. Delete its cell from a copy of the notebook."


def freeze(notebook: str | Path, out: str | Path) -> int:
    """Write a copy of a notebook in which each turn is replaced by plain Markdown and code cells.

    Args:
        notebook: The path of the saved notebook, which is not modified.
        out: The path to write the copy to.

    Returns:
        The number of turns that were converted.

    Raises:
        InputError: If `out` is `notebook` itself, or if any cell cannot be converted. Nothing is written.
    """
    input_path = expand_user_path(notebook)
    output_path = expand_user_path(out)
    document = read_notebook_file(input_path)
    if output_path.exists() and output_path.samefile(input_path):
        raise InputError(
            f"-o (out=) is the input notebook {input_path.name}, whose prompts would be lost. Choose another name."
        )
    cells = parse_cells(document)
    plain_cells: list[Json] = []
    errors = []
    for cell, cell_json in zip(cells, document["cells"], strict=True):
        try:
            plain_cells += _freeze_cell(cell, cell_json, cells[cell.number :])
        except InputError as error:
            errors.append(f"\n  cell {cell.number} ({to_single_line(cell.source, 40)}): {error}")
    if errors:
        raise InputError(f"{input_path.name} cannot be frozen, so nothing was written.{''.join(errors)}")
    turn_count = sum(_has_turn(cell) for cell in cells)
    minor_version = max(document.get("nbformat_minor", 0), 5)  # Cell IDs require nbformat 4.5.
    _write_frozen_notebook(document | {"cells": plain_cells, "nbformat_minor": minor_version}, output_path)
    return turn_count


def _freeze_cell(cell: NotebookCell, cell_json: Json, cells_below: Sequence[NotebookCell]) -> list[Json]:
    """Return the plain cells that replace `cell`. Raise `InputError` if it cannot work without this package."""
    if cell.cell_type != "code":
        return [cell_json]
    if magic := magic_syntax.parse_cell(cell.source):
        if magic.name == "%%trigger":
            raise InputError(_TRIGGER_ERROR)
        sends_request = {"--preview", "--help", "-h"}.isdisjoint(magic.arguments.split())
        return cell_conversion.convert_to_plain_cells(cell, cells_below) if sends_request else []
    if _PYTHON_API_USAGE.search(cell.source):
        raise InputError("it uses agsdk_notebook from Python. Replace those calls with their results.")
    code = _remove_line_magics(cell.source)
    if code == cell.source:
        return [cell_json]
    answer_cells = cell_conversion.convert_to_plain_cells(cell, cells_below) if _has_turn(cell) else []
    if all(line.strip()[:1] in ("", "#") for line in code.split("\n")):
        return answer_cells
    outputs = [output for output in cell.outputs if METADATA_KEY not in output.get("metadata", {})]
    code_cell = cell_json | {"source": code, "outputs": outputs}
    # The code cell keeps its ID, and the answer cells get new IDs when the notebook is written.
    return [code_cell] + [answer_cell | {"id": None} for answer_cell in answer_cells]


def _has_turn(cell: NotebookCell) -> bool:
    return any("turn" in output.get("metadata", {}).get(METADATA_KEY, {}) for output in cell.outputs)


def _remove_line_magics(source: str) -> str:
    """Return `source` without this package's line magics.

    Raises:
        InputError: If a magic defines a trigger or loads labels, or if its result is assigned to a variable.
    """
    lines = source.split("\n")
    magics = magic_syntax.find_line_magics(lines)
    if not magics:
        return source
    remaining_lines = []
    for index, line in enumerate(lines):
        magic = magics.get(index)
        if magic is None:
            remaining_lines.append(line)
        elif magic.target:
            raise InputError(
                f"{magic.target} is assigned from {magic.name}, and its value is not saved in the notebook. "
                "Remove the assignment."
            )
        elif magic.command in _TRIGGER_DEFINITIONS:
            raise InputError(_TRIGGER_ERROR)
        elif magic.command == "%agent label":
            raise InputError("its labels are not saved in the notebook. Save them as a table, and read that instead.")
        elif magic.indent:  # The magic may be the only statement of its block.
            remaining_lines.append(f"{magic.indent}pass")
    return "\n".join(remaining_lines).strip("\n")


def _write_frozen_notebook(document: Json, path: Path) -> None:
    """Write `document` without this package's cell metadata, and with a unique ID for every cell."""
    cell_ids: set[str] = set()
    for cell in document["cells"]:
        cell["metadata"] = {name: value for name, value in cell.get("metadata", {}).items() if name != METADATA_KEY}
        if not cell.get("id") or cell["id"] in cell_ids:
            cell["id"] = str(uuid.uuid4())
        cell_ids.add(cell["id"])
    write_notebook(path, document)
