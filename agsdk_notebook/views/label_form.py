"""The widgets of `%agent label`. They are all core ipywidgets, so the form works without this package's scripts."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

import ipywidgets

from agsdk_notebook.agent.cells import CellContext
from agsdk_notebook.errors import InputError
from agsdk_notebook.markdown import escape
from agsdk_notebook.notebook.display_handle import DisplayHandle, create_display_data
from agsdk_notebook.notebook.workspace import NotebookWorkspace
from agsdk_notebook.tables.label_sample import LabelSample
from agsdk_notebook.tables.label_schema import LabelField
from agsdk_notebook.views import label_editor, widgets
from agsdk_notebook.views.label_editor import BACK_KEY, SKIP_KEY, LabelEditor, format_choice
from agsdk_notebook.views.persistent_output import PersistentOutput

#: A field lists at most this many choices. The search finds the others.
_MAX_LISTED_CHOICES = 100


class _FieldView:
    """A field's heading and the buttons of its choices."""

    def __init__(self, field: LabelField, group: widgets.WidgetGroup, create_button: Callable[[Any], Any]) -> None:
        self._field = field
        self._get_button = functools.cache(create_button)
        self._heading = group.create_html()
        self._choices = group.create_widget(ipywidgets.HBox, "ag-row", "ag-choices")
        classes = ("ag-numbered",) if label_editor.has_number_keys(field) else ()
        self.widget = group.create_column(self._heading, self._choices, classes=classes)

    def render(self, editor: LabelEditor, query: str) -> None:
        field = self._field
        is_active = editor.pending_fields[:1] == [field]
        is_searching = is_active and bool(query.strip())
        matches = label_editor.search_choices(field, query if is_active else "")
        value = editor.values.get(field.name)
        buttons = []
        for choice in matches[:_MAX_LISTED_CHOICES]:
            buttons.append(self._get_button(choice))
            is_selected = choice in (value or []) if field.is_list else choice == value
            buttons[-1].button_style = "primary" if is_selected else ""
        self._choices.children = buttons
        details = [
            field.description,
            "Select all that apply, then press Enter or Next." if field.is_list else "",
            f"Search to see the other {len(matches) - len(buttons):,}." if len(matches) > len(buttons) else "",
            "" if matches else "No choice matches the search.",
        ]
        selection = "" if value is None else f": {escape(format_choice(value))}"
        # style.css marks the active field, and the match that Enter selects, by these classes.
        classes = f"{'ag-active' if is_active else ''} {'ag-searching' if is_searching else ''}"
        self._heading.value = (
            f'<div class="{classes}"><b>{escape(field.name)}</b>{selection} '
            f"<span class=ag-detail>{escape(' '.join(filter(None, details)))}</span></div>"
        )


class LabelForm:
    """A form that labels `sample` one row at a time. It stays live after its cell has ended."""

    def __init__(self, sample: LabelSample, display_handle: DisplayHandle) -> None:
        self._sample = sample
        self._loop = asyncio.get_running_loop()
        self._editor = editor = LabelEditor(sample, self._handle_save)
        #: The input's text when it was last cleared. Keys that the browser sends before it is cleared there extend it.
        self._applied_text = ""
        self._query = ""
        self._group = group = widgets.WidgetGroup()
        self._progress = group.create_html()
        self._row = group.create_html(classes=("ag-label-row",))
        self._status = group.create_html()
        # A Textarea sends Enter as part of its value. A Text sends it separately, and ahead of the preceding keys.
        self._input = group.create_text_input(
            ipywidgets.Textarea, on_change=self._handle_text, rows=1, placeholder="Click here to use the keyboard"
        )
        self._field_views = [
            _FieldView(field, group, functools.partial(self._create_choice_button, field))
            for field in sample.schema.fields
        ]
        self._fields = group.create_column(*(view.widget for view in self._field_views), classes=("ag-label-fields",))
        self._buttons = [
            self._create_button("Back", editor.go_back),
            self._create_button("Skip", editor.skip_row, debounce=True),
            self._create_button("Next", editor.confirm_active_field, debounce=True),
            self._create_button("Review skipped", editor.open_skipped_row),
        ]
        self._button_row = group.create_row()
        keys = (
            "<div class=ag-detail><kbd>1</kbd>-<kbd>9</kbd> select · type to search · <kbd>Enter</kbd> first match, or "
            f"Next · <kbd>{BACK_KEY}</kbd> Back · <kbd>{SKIP_KEY}</kbd> Skip</div>"
        )
        card = group.create_column(
            self._progress,
            self._row,
            group.create_row(self._input, self._button_row),
            self._fields,
            self._status,
            group.create_html(keys),
            classes=("ag-card", "ag-label-form"),
        )
        self._render()
        root_widget = group.create_root(card, classes=("ag-persistent",))
        self._output = PersistentOutput(display_handle, root_widget, self._render_static)

    def close(self) -> None:
        """Close the widgets, leaving a static summary in the cell."""
        self._output.close()
        self._group.close()

    def _create_choice_button(self, field: LabelField, choice: Any) -> Any:
        action = functools.partial(self._editor.select_choice, field, choice)
        return self._create_button(format_choice(choice), action, debounce=True)

    def _create_button(self, label: str, action: Callable[[], None], *, debounce: bool = False) -> Any:
        def handle_click() -> None:
            self._input.focus()  # While a button has the focus, Jupyter treats keys as command-mode shortcuts.
            self._run_action(action)
            self._input.value = ""

        return self._group.create_button(label, on_click_immediate=handle_click, debounce=debounce)

    def _handle_text(self, text: str) -> None:
        """Apply the keys in the input's new `text`, and clear the input unless it holds only a search query."""
        if not text and not self._query:
            return
        is_continuation = text != self._applied_text and text.startswith(self._applied_text)
        keys = text.removeprefix(self._applied_text) if is_continuation else text

        def type_keys() -> None:
            if self._editor.type_text(keys) == text:
                self._query = text

        self._run_action(type_keys)
        self._applied_text = "" if self._query else text
        self._input.value = self._query

    def _run_action(self, action: Callable[[], None]) -> None:
        """Reset the search, run `action`, and render the result or the error."""
        self._query = ""
        try:
            action()
        except InputError as error:
            self._render(str(error))
        else:
            self._render()

    def _handle_save(self) -> None:
        # This may be the shell thread, and a running cell may be reading the frame.
        self._loop.call_soon_threadsafe(self._sample.update_frame)
        self._output.throttled_update()

    def _render(self, error: str = "") -> None:
        sample = self._sample
        editor = self._editor
        title = f"Row {editor.rank + 1:,}" if editor.pending_fields else "Done"
        if editor.rank in sample.changed_ranks:
            title += " <span class=ag-badge>changed</span>"
        elif editor.rank in sample.skipped_ranks:
            title += " <span class=ag-badge>skipped</span>"
        self._progress.value = (
            f"<div class=ag-label-progress><b>{title}</b><progress value={len(sample.labels_by_rank)} "
            f"max={sample.row_count}></progress>{sample.format_progress()}</div>"
        )
        cells = "".join(f"<dt>{escape(name)}</dt><dd>{escape(text)}</dd>" for name, text in editor.texts.items())
        if not editor.pending_fields:
            cells = f"<dt></dt><dd>Every row is labelled or skipped, and saved in {escape(sample.file.path.name)}.</dd>"
        self._row.value = f"<dl tabindex=-1 data-lm-suppress-shortcuts>{cells}</dl>"
        for view in self._field_views:
            view.render(editor, self._query)
        self._fields.children = [view.widget for view in self._field_views if editor.pending_fields]
        self._button_row.children = self._buttons if sample.skipped_ranks else self._buttons[:-1]
        lines = [f"<div role=alert class=ag-error>{escape(error)}</div>"] if error else []
        lines += [f"<div class=ag-warning>{escape(warning)}</div>" for warning in sample.list_warnings()]
        notes = [editor.last_saved] if editor.last_saved else []
        if sample.hidden_columns:
            notes.append(f"Hidden as a model's answer: {', '.join(sample.hidden_columns)}. Rename a column to show it.")
        self._status.value = "".join([*lines, *(f"<div class=ag-detail>{escape(note)}</div>" for note in notes)])

    def _render_static(self) -> tuple[str, str]:
        text = f"{self._sample.format_summary()}\nRun this cell to open the form."
        return "".join(f"<p>{escape(line)}</p>" for line in text.splitlines()), text


class LabelFormManager:
    """Opens the labelling forms of a notebook, and closes each when its cell runs again."""

    def __init__(self, notebook: NotebookWorkspace) -> None:
        self._notebook = notebook
        #: The open forms, each with the execution of the cell that displays it.
        self._cells_by_form: dict[LabelForm, CellContext] = {}

    def display_sample(self, sample: LabelSample) -> None:
        """Display a form for `sample` in the current cell, or only its summary if the cell is unattended."""
        cell = self._notebook.get_current_cell()
        for form, form_cell in list(self._cells_by_form.items()):
            if form_cell.id == cell.id and form_cell is not cell:
                del self._cells_by_form[form]
                form.close()
        display_handle = self._notebook.create_display_handle()
        if cell.is_attended:
            self._cells_by_form[LabelForm(sample, display_handle)] = cell
        else:  # Printed text would enter the replay keys of turns that read this cell.
            display_handle.update([create_display_data({"text/plain": sample.format_summary()}, "remark")])
