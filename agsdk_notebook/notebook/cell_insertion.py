"""`--code` and `%agent fix`: finding the failed cell, building its prompt, and inserting an answer's code once."""

import ast
import difflib
import re
import time
import uuid
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell
from markdown_it import MarkdownIt

from agsdk_notebook import magic_syntax
from agsdk_notebook.agent.cells import CellContext
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.errors import InputError, ModelError, PageError
from agsdk_notebook.messages import Json, Text
from agsdk_notebook.notebook.cell_conversion import create_code_cell
from agsdk_notebook.notebook.document import NotebookDocument, NotebookSnapshot
from agsdk_notebook.notebook.execution_tracker import CellExecution, ExecutionTracker
from agsdk_notebook.notebook.outline import find_variable_names
from agsdk_notebook.redaction import Redactor, restore_redacted_lines
from agsdk_notebook.store import key_value
from agsdk_notebook.text import format_code_block, truncate
from agsdk_notebook.tracebacks import to_legacy_traceback
from agsdk_notebook.turn import Omission, Turn
from agsdk_notebook.values.key_normalization import normalize_output
from agsdk_notebook.values.notebook_cells import METADATA_KEY, NotebookCell
from agsdk_notebook.values.prompt import Prompt
from agsdk_notebook.values.render_context import RenderContext
from agsdk_notebook.values.variable_summary import summarize_variables

_MAX_CODE_CHARACTERS = 24_000
_MAX_ERROR_CHARACTERS = 6000
_MAX_VARIABLES_CHARACTERS = 12_000
_PYTHON_LANGUAGES = ("python", "py", "python3", "ipython", "ipython3")
#: The metadata key under which an inserted cell stores its insertion id.
_INSERTION_ID_KEY = "added_by"


@dataclass(frozen=True)
class FailedCell:
    """The input of `%agent fix`."""

    source: str
    traceback: str
    #: The traceback's form in the replay key, and its form in the keys of release 0.2.0.
    key_traceback: str
    legacy_traceback: str
    omissions: Sequence[Omission]
    #: Whether the cell's source has changed since it failed.
    is_edited: bool = False

    @classmethod
    def from_execution(cls, execution: CellExecution, cell: NotebookCell, directory: Path) -> "FailedCell":
        traceback = execution.user_error_traceback or ""
        return cls(
            execution.source,
            traceback,
            normalize_output(traceback, directory),
            to_legacy_traceback(traceback),
            execution.traceback_omissions,
            is_edited=cell.source.strip() != execution.source.strip(),
        )


async def find_failed_cell(
    workspace: Workspace, document: NotebookDocument, tracker: ExecutionTracker, redactor: Redactor
) -> FailedCell | None:
    """Return the cell to fix, or None if no cell above has failed.

    That is the nearest code cell above if it failed, and otherwise the most recently failed cell if it is above.

    Raises:
        InputError: A cell has failed and the position of the current cell is unknown.
    """
    current_cell = workspace.get_current_cell()
    snapshot = await document.read_snapshot(current_cell)
    try:
        cells_above = snapshot.get_cells_above(current_cell)
    except InputError:
        if tracker.last_failed_execution:
            raise
        return None
    code_cells = [
        cell
        for cell in cells_above
        if cell.cell_type == "code" and cell.source.strip() and not cell.has_only_agent_magics
    ]
    nearest_execution = tracker.executions.get(code_cells[-1].id or "") if code_cells else None
    if nearest_execution and nearest_execution.user_error_traceback:
        return FailedCell.from_execution(nearest_execution, code_cells[-1], workspace.directory)
    last_failure = tracker.last_failed_execution
    for cell in cells_above:
        if last_failure and cell.id == (last_failure.cell_id or last_failure.execution_id):
            return FailedCell.from_execution(last_failure, cell, workspace.directory)
    if code_cells and nearest_execution is None:  # The cell's outputs may hold an error from an earlier kernel.
        (nearest_cell,) = await document.load_outputs(snapshot, code_cells[-1:], include_images=False)
        if traceback := nearest_cell.format_traceback(redactor):
            context = RenderContext("the traceback", redactor)
            key_traceback = truncate(normalize_output(traceback, workspace.directory), _MAX_ERROR_CHARACTERS)
            traceback = context.truncate(traceback, _MAX_ERROR_CHARACTERS)
            return FailedCell(nearest_cell.source, traceback, key_traceback, key_traceback, context.omissions)
    return None


def build_code_redactor(code: str, workspace: Workspace, redactor: Redactor | None = None) -> Redactor:
    """Extend `redactor` (default: the workspace's) with the secrets in `code` and in the notebook's variables."""
    redactor = redactor or workspace.credentials.get_redactor()
    return redactor.with_secrets_in(dict(workspace.variables or {}), sources=[code])


def build_fix_prompt(failure: FailedCell, workspace: Workspace, redactor: Redactor) -> Prompt:
    """Build the redacted prompt of `%agent fix`. Raises `InputError` if the cell's source is too long."""
    code = failure.source
    if len(code) > _MAX_CODE_CHARACTERS:
        raise InputError(
            f"The failing cell has {len(code):,} characters, over the limit of {_MAX_CODE_CHARACTERS:,}. "
            "Split it, and run `%agent fix` below the part that fails."
        )
    context = RenderContext("the cell's variables", redactor, omissions=list(failure.omissions))
    names = find_variable_names([code])
    variables = summarize_variables(names, workspace.variables or {}, _MAX_VARIABLES_CHARACTERS, context)
    redact = build_code_redactor(code, workspace, redactor).with_output_search()
    code = redact(code)
    error = redact(failure.traceback)
    variables = redact(variables)
    text = (
        f"This notebook cell failed:\n{format_code_block(code, 'python')}\nThe error:\n{format_code_block(error)}\n"
        "Say briefly why, then give the whole corrected cell in one Python code block."
    )
    part = Text(text, ("fix", code, redact(failure.key_traceback)))
    if failure.legacy_traceback != failure.key_traceback:
        part = replace(part, legacy_part=Text("", ("fix", code, redact(failure.legacy_traceback))))
    prompt = Prompt(
        [part], value_labels=["the failing cell and its traceback"], notes=redactor.notes, omissions=context.omissions
    )
    if failure.is_edited:
        prompt.notes.append(
            "The cell was edited after it failed, so the source that failed was sent. "
            "To fix the edited source, run the cell and then `%agent fix`."
        )
    if variables:
        prompt.texts.append(Text(f"\n\nIts variables:\n{format_code_block(variables)}", ("variables", variables)))
        prompt.value_labels.append("the types, shapes and columns of its variables")
    return prompt


class CellInserter:
    """Inserts generated code below the current cell, without duplicating it when that cell is rerun."""

    def __init__(self, workspace: Workspace, document: NotebookDocument, shell: InteractiveShell) -> None:
        self._workspace = workspace
        self._document = document
        self._shell = shell
        self._kernel_id = uuid.uuid4().hex
        #: The id of the last execution that called `set_next_input`.
        self._next_input_execution_id: str | None = None

    async def insert_code(self, turn: Turn, *, again: bool, failed_code: str | None = None) -> bool:
        """Insert the code of `turn`'s answer in a new cell.

        Args:
            turn: The ended turn.
            again: Insert even if this prompt has inserted a cell before.
            failed_code: The source that the answer corrects, for `%agent fix`.

        Returns:
            False if nothing was inserted, because the cell from an earlier run is still in the notebook.

        Raises:
            ModelError: The answer contains no valid Python.
            PageError: The frontend did not confirm the insertion.
        """
        code = self._extract_code(turn.text, failed_code)
        cell = self._workspace.get_current_cell()
        store = self._workspace.store
        if failed_code:
            code = restore_redacted_lines(code, failed_code, build_code_redactor(failed_code, self._workspace))
        # The id hashes the source as typed, since interpolated values and tracebacks can differ between runs.
        magic = magic_syntax.parse_agent_cell(cell.source, allow_wrappers=False)
        prompt_source = magic.body if magic else cell.source
        typed_source = failed_code or prompt_source
        cell.insertion_count += 1
        insertion_id = key_value.make_key(cell.id or self._kernel_id, typed_source.strip(), cell.insertion_count)[:16]
        snapshot = await self._document.read_snapshot(cell)
        key = key_value.make_key("added", insertion_id)
        is_terminal = getattr(self._shell, "kernel", None) is None
        if not (again or is_terminal) and self._is_already_inserted(
            turn, code, insertion_id, key_value.get_value(store, key), snapshot
        ):
            return False
        if snapshot.tab:
            new_cell = create_code_cell(code, []) | {"metadata": {METADATA_KEY: {_INSERTION_ID_KEY: insertion_id}}}
            try:
                await self._document.frontend.send_request(snapshot.tab, "insertCell", afterId=cell.id, cell=new_cell)
            except PageError as error:
                raise PageError(f"{error} If there is no new cell below, run this one again.") from None
        else:
            self.set_next_input(cell, code)
        next_cell = _find_next_cell(snapshot, cell)
        # The keywords are stored as JSON keys.
        key_value.set_value(store, key, time=time.time(), marked=bool(snapshot.tab), before=next_cell and next_cell.id)
        return True

    def can_set_next_input(self, cell: CellContext, cell_type: str) -> bool:
        """Return whether `set_next_input` would work. It adds one code cell per execution, when that ends."""
        return cell.is_running and cell_type == "code" and self._next_input_execution_id != cell.execution_id

    def set_next_input(self, cell: CellContext, code: str) -> None:
        """Add a cell through IPython's reply payload, which works when JupyterLab is not connected."""
        self._next_input_execution_id = cell.execution_id
        self._shell.set_next_input(code)

    def _is_already_inserted(
        self, turn: Turn, code: str, insertion_id: str, insertion_record: Json | None, snapshot: NotebookSnapshot
    ) -> bool:
        current_cell = self._workspace.get_current_cell()
        if any(cell.agsdk_metadata.get(_INSERTION_ID_KEY) == insertion_id for cell in snapshot.cells):
            return True
        next_cell = _find_next_cell(snapshot, current_cell)
        if next_cell and next_cell.source.strip() == code.strip():
            return True
        if insertion_record is None:  # Store format 1 keyed an insertion by the prompt as it was sent.
            key = key_value.make_key("inserted", self._workspace.history.notebook_key, current_cell.id, turn.prompt)
            return key_value.get_value(self._workspace.store, key) is not None
        if snapshot.captured_at < insertion_record["time"]:
            return True
        # A cell from `set_next_input` has no insertion id. It was deleted if its two neighbours are adjacent again.
        return not insertion_record["marked"] and (next_cell and next_cell.id) != insertion_record["before"]

    def _extract_code(self, answer: str, failed_code: str | None) -> str:
        """Return the Python blocks of `answer` joined, or only the block that best corrects `failed_code`."""
        fences = [token for token in MarkdownIt().parse(answer) if token.type == "fence"]
        blocks = [fence.content.strip("\n") for fence in fences if fence.info.strip().lower() in _PYTHON_LANGUAGES]
        blocks = blocks or [fence.content.strip("\n") for fence in fences if not fence.info.strip()]
        if failed_code and blocks:
            valid_blocks = [block for block in blocks if self._is_valid_python(block, is_fenced=True)]
            blocks = [max(valid_blocks or blocks, key=lambda block: _score_correction(block, failed_code))]
        code = "\n\n".join(blocks) if fences else answer.strip()
        if not self._is_valid_python(code, is_fenced=bool(fences)):
            raise ModelError("The answer has no Python code that parses, so no cell was added. Ask again with --again.")
        return code

    def _is_valid_python(self, code: str, *, is_fenced: bool) -> bool:
        """Return whether `code` parses and has a statement. Unfenced, a bare name or constant counts as prose."""
        try:
            with warnings.catch_warnings(action="ignore"):
                # Unfenced text is not transformed: IPython would turn any line that ends in `?` into a help call.
                statements = ast.parse(self._shell.transform_cell(code) if is_fenced else code).body
        except (SyntaxError, ValueError):
            return False
        if is_fenced:
            return bool(statements)
        return not all(
            isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Name | ast.Constant)
            for statement in statements
        )


def _score_correction(block: str, failed_code: str) -> tuple[bool, float]:
    """Return a sort key that ranks `block` by similarity to `failed_code`, with mere quotations of it last.

    Besides the correction, an answer may have blocks that quote the failed code or that verify the result.
    """
    old_tokens, new_tokens = (re.findall(r"\w+|\S", re.sub(r"(?m)\s*#.*$", "", code)) for code in (failed_code, block))
    matcher = difflib.SequenceMatcher(None, old_tokens, new_tokens, autojunk=False)
    is_quotation = new_tokens == old_tokens or (
        matcher.find_longest_match().size == len(new_tokens) and matcher.ratio() < 0.8
    )
    return not is_quotation, matcher.ratio()


def _find_next_cell(snapshot: NotebookSnapshot, cell: CellContext) -> NotebookCell | None:
    current_cell = snapshot.find_cell(cell.id or cell.execution_id)
    return next(iter(snapshot.cells[current_cell.number :]), None) if current_cell else None
