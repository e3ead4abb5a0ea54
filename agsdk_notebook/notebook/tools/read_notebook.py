"""The `read_notebook` and `inspect` tools and the `--cells` option, which send cells and variables to the model.

The tools' results and errors, the text of `--cells` and the size limits are part of cache keys: do not change them.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from inspect import getattr_static, isfunction, ismodule
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from agsdk_notebook.agent.cells import CellContext
from agsdk_notebook.agent.tool import FormattedResult, ToolCallContext, ToolFailure
from agsdk_notebook.agent.tool_executor import MAX_RESULT_CHARACTERS
from agsdk_notebook.agent.tool_registry import READ_NOTEBOOK
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.notebook.document import NotebookDocument, NotebookSnapshot
from agsdk_notebook.notebook.execution_tracker import ExecutionTracker
from agsdk_notebook.notebook.outline import build_outline, find_variable_names
from agsdk_notebook.redaction import Redactor
from agsdk_notebook.template import Placeholder, Template
from agsdk_notebook.values import cell_outputs
from agsdk_notebook.values.describe import ValueDescription, describe_value
from agsdk_notebook.values.lazy_tables import read_lazy_schema, replace_lazy_tables
from agsdk_notebook.values.media import is_library_instance
from agsdk_notebook.values.notebook_cells import (
    LONG_OUTPUT_REASON,
    LONG_SOURCE_REASON,
    PLOT_PLACEHOLDER,
    CellText,
    NotebookCell,
    format_cells,
)
from agsdk_notebook.values.print_options import use_default_print_options
from agsdk_notebook.values.prompt import Prompt
from agsdk_notebook.values.render_context import RenderContext
from agsdk_notebook.values.variable_summary import format_distinct_counts, summarize_variables

_MAX_SOURCE_CHARACTERS = 6000
_MAX_OUTPUT_CHARACTERS = 4000
_MAX_VARIABLES_CHARACTERS = 3000


class NotebookReader:
    """Formats cells and variables for the model, which also reads the two tools' docstrings and parameter names."""

    def __init__(self, workspace: Workspace, document: NotebookDocument, tracker: ExecutionTracker) -> None:
        self._workspace = workspace
        self._document = document
        self._tracker = tracker
        self._shell = tracker.shell
        #: By chat name and cell number, each cell whose complete source the model has received, as of that time.
        self.cells_read_by_chat: defaultdict[str | None, dict[int, NotebookCell]] = defaultdict(dict)

    async def read_notebook(self, caller: ToolCallContext, cells: list[int] | None = None) -> FormattedResult:
        """Read the cells above the user's question. With no arguments you get an outline: each cell's number,
        its source, a short form of its output, and the type, shape and columns of the variables. With cell
        numbers you get those cells whole, plots included."""
        snapshot = await self._document.read_snapshot(caller.cell)
        try:
            # A trigger's turn has no position, so it reads every cell. It has this tool only through its own --allow.
            cells_above = snapshot.get_cells_above(caller.cell) if caller.turn.origin == "cell" else snapshot.cells
        except InputError as error:
            caller.turn.add_note(str(error))
            raise ToolFailure("No cell can be read, as the question's position in the notebook is unknown.") from None
        if snapshot.staleness_warning:
            caller.turn.add_note(snapshot.staleness_warning)
        if invalid_numbers := [number for number in cells or () if not 1 <= number <= len(cells_above)]:
            raise ToolFailure(
                f"There is no cell {invalid_numbers[0]} above the question. The last is cell {len(cells_above)}."
            )
        redactor = self.build_redactor(snapshot.cells).with_output_search()
        if cells:
            selected_cells = [cells_above[number - 1] for number in sorted(set(cells))]
            result = await self._read_full_cells(snapshot, selected_cells, caller.turn.chat_name, redactor)
        else:
            selected_cells = [cell for cell in cells_above if cell.source.strip()]
            result = await self._read_outline(snapshot, selected_cells, caller.turn.chat_name, redactor)
        redactor.report(caller.turn.add_note)
        return result

    def inspect(self, caller: ToolCallContext, name: str) -> FormattedResult:
        """Look at one of the notebook's variables, such as `sales`, `sales.price` or `config["rate"]`. You get a
        small table whole, and a large one as a profile of its columns. Nothing is called or computed."""
        variables = {
            key: value for key, value in self._shell.user_ns.items() if _is_user_variable(key, value, self._shell)
        }
        try:
            template = Template("{{" + name.strip("{} ") + "}}")
            if len(template.placeholders) != 1 or template.render(lambda _: "") or re.search(r"\.\s*_", name):
                raise InputError(f"{name!r} is not a variable, an attribute or an item. To compute, run code.")
            reference = template.placeholders[0]
            value = _resolve_without_executing(reference, variables)
            last_name = str(reference.path[-1]) if reference.path else reference.name
            redactor = self.build_redactor((), {last_name: value}).with_output_search()
            context = RenderContext(name, redactor)
            if schema := read_lazy_schema(value):
                return FormattedResult(f"{schema.title}:\n{schema.format_text(context)}", omissions=context.omissions)
            printable_value = replace_lazy_tables(value, context)
            description = describe_value(name, printable_value, redactor)
            redactor.report(caller.turn.add_note)
        except InputError as error:
            raise ToolFailure(str(error).replace("{{", "").replace("}}", "")) from None
        sections = [f"{description.title}:", description.text or "attached", format_distinct_counts(printable_value)]
        context.merge_omissions(description.omissions)
        return FormattedResult("\n".join(filter(None, sections)), description.attachments, omissions=context.omissions)

    def build_redactor(self, cells: Sequence[NotebookCell], *namespaces: dict[str, Any]) -> Redactor:
        """Return a redactor that also covers the secrets in `cells`, `namespaces` and the user's variables."""
        redactor = self._workspace.credentials.get_redactor()
        return redactor.with_secrets_in(self._shell.user_ns, *namespaces, sources=(cell.source for cell in cells))

    async def append_cells(self, prompt: Prompt, current_cell: CellContext, count: int | str, chat_name: str) -> None:
        """Append the `count` cells above `current_cell` to `prompt`, or all of them if `count` is a string.

        Empty cells and cells with only our magics are skipped. Raises `InputError` if no cell remains.
        """
        snapshot = await self._document.read_snapshot(current_cell)
        redactor = self.build_redactor(snapshot.cells).with_output_search()
        cells = [
            cell
            for cell in snapshot.get_cells_above(current_cell)
            if cell.source.strip() and not cell.has_only_agent_magics
        ]
        if not cells:
            raise InputError(
                f"There is no cell above this one to send. {snapshot.staleness_warning or 'Remove --cells.'}"
            )
        if isinstance(count, int):
            cells = cells[-count:]
        cells = await self._load_outputs(snapshot, cells, include_images=True)
        all_plots = [(cell, plot) for cell in cells for plot in cell.extract_images()]
        included_plots = all_plots[-cell_outputs.MAX_IMAGES :]
        label_count = len(prompt.value_labels)
        for position, cell in enumerate(cells, 1):
            plots = [plot for owner, plot in included_plots if owner is cell]
            omitted_plot_count = sum(owner is cell for owner, _ in all_plots) - len(plots)
            context = RenderContext(f"cell {cell.number}", redactor)
            context.add_omission(omitted_plot_count, "image", cell_outputs.IMAGE_LIMIT_REASON)
            cell_text = cell.render(context, image_placeholder="", sends_images=True, sends_traceback=False)
            normalized_text = cell_text.normalize(self._workspace.directory)
            description = ValueDescription(
                "code and output" if cell.cell_type == "code" else cell.cell_type,
                _format_code_and_output(cell_text, omitted_plot_count, context),
                key_text=_format_code_and_output(normalized_text, omitted_plot_count, context.without_omissions()),
                omissions=tuple(context.omissions),
            )
            # The cache key has `position`, not `cell.number`, so inserting a cell further up causes no cache miss.
            prompt.append_value(context.source, description, ("cell", str(position)))
            for plot in plots:
                description = ValueDescription(plot.mime_type, "", (plot,))
                prompt.append_value(f"plot of cell {cell.number}", description, ("plot", str(position)))
            self._record_read(chat_name, cell, is_complete=len(cell.source) <= _MAX_SOURCE_CHARACTERS)
        first_number = cells[0].number
        last_number = cells[-1].number
        label = f"{len(cells)} cells, from {first_number} to {last_number}"
        prompt.value_labels[label_count:] = [f"cell {first_number}" if first_number == last_number else label]
        prompt.notes += filter(None, [snapshot.staleness_warning, *redactor.notes])

    async def _read_outline(
        self, snapshot: NotebookSnapshot, cells: Sequence[NotebookCell], chat_name: str | None, redactor: Redactor
    ) -> FormattedResult:
        context = RenderContext(READ_NOTEBOOK, redactor)
        entries = [
            cell.render(context, image_placeholder=PLOT_PLACEHOLDER, sends_images=False, sends_traceback=False)
            for cell in await self._load_outputs(snapshot, cells, include_images=False)
        ]
        names = find_variable_names(cell.source for cell in cells if cell.cell_type == "code")
        summary = redactor(summarize_variables(names, self._shell.user_ns, _MAX_VARIABLES_CHARACTERS, context))
        text, complete_numbers = build_outline(entries, summary, context)
        key_entries = [entry.normalize(self._workspace.directory) for entry in entries]
        key_text = (
            None if key_entries == entries else build_outline(key_entries, summary, context.without_omissions())[0]
        )
        for cell in cells:
            self._record_read(chat_name, cell, is_complete=cell.number in complete_numbers)
        return FormattedResult(text, omissions=context.omissions, key_text=key_text)

    async def _read_full_cells(
        self, snapshot: NotebookSnapshot, cells: Sequence[NotebookCell], chat_name: str | None, redactor: Redactor
    ) -> FormattedResult:
        """Format as many of `cells` as fit in one tool result, with their outputs and images."""
        context = RenderContext(READ_NOTEBOOK, redactor)
        texts: list[str] = []
        key_texts = []
        images = []
        max_characters = MAX_RESULT_CHARACTERS - 500
        max_cell_characters = max_characters // 2 - 100
        for cell in await self._load_outputs(snapshot, cells, include_images=True):
            cell_context = context.without_omissions()
            cell_text = cell.render(
                cell_context, image_placeholder=PLOT_PLACEHOLDER, sends_images=True, sends_traceback=True
            )
            text = format_cells([cell_text], cell_context, max_cell_characters)
            if texts and sum(map(len, texts)) + len(text) > max_characters:
                break
            context.merge_omissions(cell_context.omissions)
            texts.append(text)
            normalized_text = cell_text.normalize(self._workspace.directory)
            key_texts.append(format_cells([normalized_text], context.without_omissions(), max_cell_characters))
            images += cell.extract_images()
            self._record_read(chat_name, cell, is_complete=cell_text.source in text)
        markers = ""
        if omitted_cells := cells[len(texts) :]:
            context.add_omission(len(omitted_cells), "cell", total=len(cells))
            markers = f"\n[The cells from {omitted_cells[0].number} on are left out. Ask for them in another call.]"
        media, image_marker = cell_outputs.limit_images(images, context)
        markers += image_marker
        key_text = "\n".join(key_texts) + markers
        return FormattedResult("\n".join(texts) + markers, media, omissions=context.omissions, key_text=key_text)

    def _record_read(self, chat_name: str | None, cell: NotebookCell, *, is_complete: bool) -> None:
        """Update `cells_read_by_chat`. A partial read only removes another cell's entry under the same number."""
        cells_read = self.cells_read_by_chat[chat_name]
        previous_cell = cells_read.get(cell.number)
        if is_complete:
            cells_read[cell.number] = replace(cell, outputs=())
        elif previous_cell and previous_cell.id != cell.id:
            del cells_read[cell.number]

    async def _load_outputs(
        self, snapshot: NotebookSnapshot, cells: Sequence[NotebookCell], *, include_images: bool
    ) -> list[NotebookCell]:
        return [
            replace(cell, outputs=[self._reformat_result(cell, output) for output in cell.outputs])
            for cell in await self._document.load_outputs(snapshot, cells, include_images=include_images)
        ]

    def _reformat_result(self, cell: NotebookCell, output: Json) -> Json:
        """Render a NumPy or pandas result with the default print options, since the user's may round its values.

        Any other `output` is returned unchanged, and so is one that displays more than the default options would.
        """
        execution = self._tracker.executions.get(cell.id or "") if output["output_type"] == "execute_result" else None
        value: Any = self._shell.user_ns.get("_oh", {}).get(execution.execution_count) if execution else None
        if not (
            is_library_instance(value, "numpy", "ndarray")
            or is_library_instance(value, "pandas", "DataFrame", "Series")
        ):
            return output
        displayed_text = cell_outputs.join_lines(output["data"].get("text/plain", ""))
        if repr(value) != displayed_text:
            return output  # `value` has been modified since the cell displayed it.
        with use_default_print_options():
            text = repr(value)
            if "..." in text and ("..." not in displayed_text or len(text.split()) < len(displayed_text.split())):
                return output
            html = value._repr_html_() if is_library_instance(value, "pandas", "DataFrame") else None
            return output | {"data": {"text/plain": text, "text/html": html or ""}}


def _resolve_without_executing(reference: Placeholder, variables: Mapping[str, Any]) -> Any:
    """Return the value of `reference`. Raises `InputError` if that would run a user's property or a lazy query."""
    advice = " Check its name, and that its cell has run."
    for index, segment in enumerate(reference.path):
        owner = replace(reference, path=reference.path[:index]).resolve(variables, advice)
        package_name = type(owner).__module__.partition(".")[0]
        if package_name in ("pandas", "numpy", "polars", "builtins"):
            continue
        if _is_computed_attribute(owner, str(segment)):
            raise InputError(f"{segment} is a property, which would run code. Use run_python.")
        if read_lazy_schema(owner):
            raise InputError(
                f"Reading {segment!r} of a lazy table could run its query. Inspect the table, or run code."
            )
    return reference.resolve(variables, advice)


def _is_computed_attribute(owner: object, name: str) -> bool:
    """Return whether reading the attribute runs code, as a property or an ORM's unloaded relationship does."""
    descriptor = getattr_static(type(owner), name, None)
    if isinstance(descriptor, property | functools.cached_property):
        return True
    return isfunction(getattr(type(descriptor), "__get__", None)) and name not in getattr(owner, "__dict__", ())


def _format_code_and_output(cell: CellText, omitted_plot_count: int, context: RenderContext) -> str:
    """Return the text that `--cells` sends for `cell`."""
    text = context.truncate(cell.source, _MAX_SOURCE_CHARACTERS, LONG_SOURCE_REASON)
    output_text = cell.output + "\n[A plot is left out.]" * omitted_plot_count
    if output_text.strip():
        text += f"\n\n# Output:\n{context.truncate(output_text, _MAX_OUTPUT_CHARACTERS, LONG_OUTPUT_REASON)}"
    return text


def _is_user_variable(name: str, value: Any, shell: InteractiveShell) -> bool:
    """Exclude IPython's variables, which retain deleted cells, and modules, through which any object is reachable."""
    return not (name.startswith("_") or ismodule(value) or shell.user_ns_hidden.get(name, shell) is value)
