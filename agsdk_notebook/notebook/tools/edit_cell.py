"""The `edit_cell` tool, which proposes a cell's new source for the user to accept or reject.

The model reads every `ToolFailure` and `FormattedResult` text here. They are part of cache keys: do not reword them.
"""

import difflib
import re
from dataclasses import replace

from agsdk_notebook import markdown
from agsdk_notebook.agent.decisions import append_approval_note
from agsdk_notebook.agent.tool import FormattedResult, ToolCallContext, ToolFailure
from agsdk_notebook.agent.workspace import Question, Workspace
from agsdk_notebook.errors import PageError
from agsdk_notebook.notebook.cell_insertion import CellInserter
from agsdk_notebook.notebook.document import NotebookDocument
from agsdk_notebook.notebook.tools.read_notebook import NotebookReader
from agsdk_notebook.redaction import REDACTION_MARKER, RedactFunction, restore_redacted_lines
from agsdk_notebook.store import key_value
from agsdk_notebook.text import to_single_line
from agsdk_notebook.values.cell_outputs import DATA_URL_PATTERN
from agsdk_notebook.values.notebook_cells import NotebookCell

ACCEPT = "Accept"
REJECT = "Reject"
_IMAGE_OR_TAG_PATTERN = re.compile(r"!\[[^\]\n]*\]\([^)\n]*\)|</?(?!script|style|iframe)[a-zA-Z][^<>]*>")
_PRIVATE_USE_START = 0xF0000
_CELL_CHANGED_MESSAGE = "Refused: cell {} has changed since you read it, or is gone. Read it again."


class _UnansweredError(ToolFailure):
    """No user was available to approve the edit. This outcome is not stored, so a later run proposes it again."""


class CellEditor:
    def __init__(
        self, workspace: Workspace, document: NotebookDocument, reader: NotebookReader, inserter: CellInserter
    ) -> None:
        self._workspace = workspace
        self._document = document
        self._reader = reader
        self._inserter = inserter

    # The docstring and the parameter names are sent to the model.
    async def edit_cell(self, caller: ToolCallContext, cell: int, new_source: str) -> FormattedResult:
        """Propose new source for a cell that you have read. Give the whole cell. The user sees the difference,
        and accepts or rejects it. The cell is not run."""
        store = self._workspace.store
        key = caller.call_key
        outcome = key_value.get_value(store, key) if key and caller.is_replayed else None
        if outcome is None and caller.was_declined:
            return _build_rejection("")
        if outcome is None:
            # The keys of `outcome` are stored.
            try:
                result = await self._propose_edit(caller, cell, new_source)
                outcome = {"text": result.text, "basis": result.key_parts, "failed": False}
            except _UnansweredError:
                raise
            except ToolFailure as failure:
                outcome = {"text": str(failure), "failed": True}
            if key:
                key_value.set_value(store, key, **outcome)
        elif not outcome["failed"]:
            caller.turn.add_note(
                f"The edit of cell {cell} was not proposed again, as the answer was replayed. "
                "Use `--again` for a new proposal."
            )
        if outcome["failed"]:
            raise ToolFailure(outcome["text"])
        return FormattedResult(outcome["text"], key_parts=tuple(outcome.get("basis", ())))

    async def _propose_edit(self, caller: ToolCallContext, cell_number: int, proposed_source: str) -> FormattedResult:
        """Validate the edit, ask the user, and apply it if accepted. Raises `ToolFailure` if it cannot be made."""
        old_cell = self._reader.cells_read_by_chat[caller.turn.chat_name].get(cell_number)
        if old_cell is None:
            raise ToolFailure(
                f"Refused: you have not read cell {cell_number} whole. Call read_notebook with its number."
            )
        snapshot = await self._document.read_snapshot(caller.cell)
        redactor = self._reader.build_redactor([old_cell, *snapshot.cells])
        current_cell = snapshot.find_cell(old_cell.id)
        new_source = _resolve_new_source(old_cell, proposed_source.strip("\n"), redactor)
        if (
            current_cell is None
            or current_cell.cell_type != old_cell.cell_type
            or current_cell.source != old_cell.source
        ):
            raise ToolFailure(_CELL_CHANGED_MESSAGE.format(cell_number))
        if not snapshot.tab and not self._inserter.can_set_next_input(caller.cell, old_cell.cell_type):
            raise ToolFailure("Refused: no page is open to edit. Give the new source in your answer.")
        redacted_source = old_cell.format_source(redactor)
        diff = _format_diff(redacted_source, replace(old_cell, source=new_source).format_source(redactor))
        cell_label = f"Cell {current_cell.number} ({to_single_line(redacted_source, 40)})"
        action = "Change" if snapshot.tab else "JupyterLab is not connected. Add a new cell below instead of changing"
        # The cell's number is its position, which differs from the execution count that the frontend shows.
        text = f"{action} the cell “{to_single_line(redacted_source, 60)}”?"
        question = Question(text, [ACCEPT, REJECT], diff, "diff", allows_note=True, cell_id=current_cell.id)
        answer = await caller.ask_user(question)
        if answer is None:
            caller.turn.add_note(f"{cell_label} was not edited: no user is available to approve the edit.")
            raise _UnansweredError("Refused: nobody is there to accept an edit. Give the new source in your answer.")
        print(diff)  # Captured as the call's output, which the views render as a diff.
        choice, *note = answer or [REJECT]
        note_text = redactor("".join(note).strip())
        if choice != ACCEPT:
            return _build_rejection(note_text)
        if snapshot.tab is None:
            self._inserter.set_next_input(caller.cell, new_source)
            text = f"Accepted, but cell {cell_number} could not be changed. It is in a new cell below, not run."
        else:
            await self._apply_edit(caller, old_cell, new_source, cell_label)
            text = f"Accepted. Cell {cell_number} is changed and not run, so outputs and variables are as before."
        text, key_parts = append_approval_note(text, (), note_text)
        return FormattedResult(text, key_parts=key_parts)

    async def _apply_edit(self, caller: ToolCallContext, cell: NotebookCell, new_source: str, cell_label: str) -> None:
        frontend = self._document.frontend
        tab = frontend.get_tab(caller.cell.client_id)  # The tab may have been reloaded while the form was open.
        try:
            if tab is None:
                raise PageError("The page is gone.")  # The model reads this text too.
            if not await frontend.send_request(
                tab, "setSource", id=cell.id, expectedSource=cell.source, source=new_source
            ):
                caller.turn.add_note(f"{cell_label} was not edited, as it had changed in the meantime.")
                raise ToolFailure(_CELL_CHANGED_MESSAGE.format(cell.number))
        except PageError as error:
            caller.turn.add_note(f"{cell_label} may not have been edited, so check its source. {error}")
            raise ToolFailure(f"{error} The edit may not have been made.") from None
        self._reader.cells_read_by_chat[caller.turn.chat_name][cell.number] = replace(cell, source=new_source)


def _build_rejection(note: str) -> FormattedResult:
    text = f"Rejected by the user, who says: {note}" if note else "Rejected by the user. The cell is as it was."
    return FormattedResult(text, key_parts=("edit rejected", note))


def _resolve_new_source(cell: NotebookCell, proposed_source: str, redact: RedactFunction) -> str:
    """Return the source to write to `cell`: `proposed_source` with redacted lines restored and Markdown sanitized.

    Raises:
        ToolFailure: `cell` is a raw cell, a redacted line was changed, or the edit changes nothing.
    """
    if cell.cell_type == "raw":
        raise ToolFailure("Refused: a raw cell cannot be edited. Give the new source in your answer.")
    if cell.cell_type == "code":
        new_source = _restore_secrets(proposed_source, cell.source, redact)
    else:
        new_source = _sanitize_markdown(proposed_source, cell.source, redact)
    if new_source.strip() == cell.source.strip():
        raise ToolFailure("Refused: that is what the cell holds already.")
    return new_source


def _restore_secrets(proposed_source: str, old_source: str, redact: RedactFunction) -> str:
    new_source = restore_redacted_lines(proposed_source, old_source, redact)
    if new_source.count(REDACTION_MARKER) > old_source.count(REDACTION_MARKER):
        raise ToolFailure(
            f"Refused: {REDACTION_MARKER} stands for a value that you cannot see. Leave those lines as they are."
        )
    return new_source


def _sanitize_markdown(proposed_source: str, old_source: str, redact: RedactFunction) -> str:
    """Neutralize the images and HTML in `proposed_source`, except those that occur anywhere in `old_source`."""
    # The model read each data URL as "left-out-N".
    data_urls = {f"left-out-{number}": url for number, url in enumerate(DATA_URL_PATTERN.findall(old_source), 1)}
    source = re.sub(r"left-out-\d+", lambda match: data_urls.get(match[0], match[0]), proposed_source)
    # While sanitizing, each of the user's images and tags is a private-use character, which no Markdown rule matches.
    placeholders = {
        markup: chr(_PRIVATE_USE_START + index)
        for index, markup in enumerate(_IMAGE_OR_TAG_PATTERN.findall(old_source))
    }

    def insert_placeholders(text: str) -> str:
        return _IMAGE_OR_TAG_PATTERN.sub(lambda match: placeholders.get(match[0], match[0]), text)

    source = _restore_secrets(source, old_source, redact)
    source = markdown.to_cell_source(insert_placeholders(source), trusted_source=insert_placeholders(old_source))
    return source.translate({ord(placeholder): markup for markup, placeholder in placeholders.items()})


def _format_diff(old_source: str, new_source: str) -> str:
    """Return a unified diff without its three header lines, and with "…" between hunks."""
    lines = difflib.unified_diff(old_source.split("\n"), new_source.split("\n"), lineterm="", n=12)
    return "\n".join("…" if line.startswith("@@") else line for line in list(lines)[3:])
