"""Prompting the user with a `Question`: as a widget form, or through `input()` if the frontend has no widgets."""

import asyncio
import functools
from collections.abc import Callable

import ipywidgets
from IPython.display import display

from agsdk_notebook import markdown
from agsdk_notebook.agent.approvals import APPROVE_ALL, EDIT
from agsdk_notebook.agent.cells import CellContext
from agsdk_notebook.agent.workspace import Question, UserPrompter
from agsdk_notebook.notebook import comm_interceptor, event_loop
from agsdk_notebook.text import escape_invisible, format_code_block
from agsdk_notebook.turn import Turn
from agsdk_notebook.views import widgets

#: Displays a form's widgets. An empty list removes the form.
FormSlot = Callable[[list[ipywidgets.Widget]], None]
_MAX_EDITOR_ROWS = 30


class FormManager:
    def __init__(self) -> None:
        #: The slot in each running turn's live view.
        self.slots_by_turn: dict[Turn, FormSlot] = {}

    def get_prompter(self, cell: CellContext) -> UserPrompter | None:
        """Return the prompter for the turns that `cell` starts, or None if `cell` runs unattended."""

        async def ask_user(turn: Turn, question: Question) -> list[str] | None:
            # A frontend that sends no cell id, such as a console, may not render widgets either.
            supports_widgets = cell.id is not None and comm_interceptor.ensure_interceptor()
            if supports_widgets and turn in self.slots_by_turn:
                return await _ask_with_form(question, self.slots_by_turn[turn])
            if not cell.is_running:
                return None
            return await _ask_in_new_output(question) if supports_widgets else _ask_with_input(question)

        return ask_user if cell.is_attended else None


async def _ask_in_new_output(question: Question) -> list[str]:
    """Show the form in a temporary output, for a turn that has no live view."""
    group = widgets.WidgetGroup()
    container = group.create_column()
    bundle = widgets.build_widget_bundle(group.create_root(container), question.text)
    handle = display(bundle, raw=True, display_id=True)
    try:
        return await _ask_with_form(question, lambda children: setattr(container, "children", children))
    finally:
        handle.update({"text/plain": ""}, raw=True)
        group.close()


async def _ask_with_form(question: Question, show_form: FormSlot) -> list[str]:
    """Show the form until it is submitted. Return the selected options, followed by any typed text."""
    group = widgets.WidgetGroup()
    answer: asyncio.Future[list[str]] = asyncio.get_running_loop().create_future()
    selected_options: list[str] = []
    options = question.options

    def submit(*values: str) -> None:
        if not answer.done():
            answer.set_result([*selected_options, *filter(None, values)])

    def select_option(index: int) -> None:
        option = options[index]
        if question.is_multi_select:
            if option in selected_options:
                selected_options.remove(option)
            else:
                selected_options.append(option)
            controls[index].button_style = "primary" if option in selected_options else ""
        elif (question.is_editable and index == 0) or question.allows_note:
            submit(option, text_input.value)
        else:
            submit(option)

    controls = [
        group.create_button(
            option,
            functools.partial(select_option, index),
            primary=index == 0 and not question.allows_free_text,
            debounce=True,
        )
        for index, option in enumerate(options)
    ]
    html = f"<div>{markdown.escape(question.text)}</div>"
    if question.cell_id:  # outputs.js handles the click.
        button = f'<button class="ag-reveal" value="{markdown.escape_code(question.cell_id)}">Show the cell</button>'
        html = f"<div>{markdown.escape(question.text)} {button}</div>"
    if question.code and not question.is_editable:
        code_block = format_code_block(escape_invisible(question.code), question.language)
        html += markdown.to_html(code_block, with_buttons=question.language != "diff")
    body_widgets = [group.create_html(html, classes=(widgets.RENDERED_HTML_CLASS,))]
    if question.is_editable:
        row_count = min(question.code.count("\n") + 2, _MAX_EDITOR_ROWS)
        text_input = group.create_text_input(ipywidgets.Textarea, value=escape_invisible(question.code), rows=row_count)
        body_widgets.append(text_input)
    elif question.allows_note:
        text_input = group.create_text_input(
            ipywidgets.Text,
            lambda: select_option(len(options) - 1),
            placeholder=f"A note for the model. Enter = {options[-1]}",
        )
        controls.append(text_input)
    elif question.allows_free_text:
        text_input = group.create_text_input(
            ipywidgets.Text, lambda: submit(text_input.value), placeholder="Or type, then press Enter"
        )
        submit_label = "Done" if question.is_multi_select else "Skip"
        controls += [text_input, group.create_button(submit_label, lambda: submit(text_input.value), debounce=True)]
    if question.hint:
        controls.append(group.create_html(markdown.render_notice(question.hint), classes=("ag-hint",)))
    show_form([group.create_column(*body_widgets, group.create_row(*controls), classes=("ag-card", "ag-question"))])
    try:
        return await answer
    finally:
        show_form([])
        group.close()


def _ask_with_input(question: Question) -> list[str] | None:
    """Ask through `input()`. Return [] for an empty or unrecognized reply, and None if stdin is unavailable."""
    # APPROVE_ALL and EDIT sort last, so that Always is always option 2 and Deny option 3.
    options = sorted(question.options, key=lambda option: option in (APPROVE_ALL, EDIT))
    menu = " ".join(f"[{number}] {escape_invisible(option)}" for number, option in enumerate(options, 1))
    if question.is_editable:
        menu = "Type what to run, or nothing to go back"
    elif question.allows_note:
        menu += ", or a note for the model"
    prompt = escape_invisible("\n".join(filter(None, [question.text, question.code, question.hint, f"{menu}: "])))
    try:
        reply = event_loop.call_interruptible(lambda: input(prompt)).strip()
    except (EOFError, NotImplementedError):
        return None
    if question.is_editable:
        return [options[0], reply] if reply else []
    options_by_alias = {option.lower(): option for option in options}
    options_by_alias |= {str(number): option for number, option in enumerate(options, 1)}
    if not question.allows_free_text:
        options_by_alias |= dict.fromkeys(("y", "yes"), options[0])
        options_by_alias |= dict.fromkeys(("n", "no"), question.options[-1])
    aliases = [alias.strip() for alias in reply.lower().split(",")] if question.is_multi_select else [reply.lower()]
    if all(alias in options_by_alias for alias in aliases):
        return [options_by_alias[alias] for alias in aliases]
    if reply and question.allows_note:
        return [question.options[-1], reply]
    return [reply] if question.allows_free_text and reply else []
