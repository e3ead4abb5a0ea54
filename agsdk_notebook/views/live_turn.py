"""The widget that shows a running turn, and its replacement by identical-looking static outputs when the turn ends.

In JupyterLab and Notebook 7, two hidden outputs precede the widget: a draft of the answer, and a footer. A notebook
that is saved during the turn contains those. At the end they get the final answer, and the widget is removed only
after the browser has acknowledged that it has rendered them.
"""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from agsdk_notebook import markdown
from agsdk_notebook.agent.run import Run
from agsdk_notebook.errors import BudgetError, StoppedError
from agsdk_notebook.messages import Json
from agsdk_notebook.notebook.display_handle import BLANK_OUTPUT, create_display_data
from agsdk_notebook.notebook.workspace import NotebookWorkspace
from agsdk_notebook.turn import Step, Turn
from agsdk_notebook.views import static_output, widgets
from agsdk_notebook.views.forms import FormManager
from agsdk_notebook.views.streaming import StreamingView

_log = logging.getLogger(__name__)
#: Slightly shorter than the interval at which a stream is read, so that each read is rendered immediately.
_MIN_FRAME_INTERVAL_SECONDS = 0.04
_MAX_FRAME_INTERVAL_SECONDS = 0.28
#: Beyond this length the frame interval grows in proportion, since the user is unlikely to be reading along.
_FULL_FRAME_RATE_CHARACTERS = 2500
#: A replayed turn ends before the first poll, so it creates no widget.
_POLL_INTERVAL_SECONDS = 0.15
#: Without the frontend script, the widget is removed after this delay plus the estimated time to render the answer.
_BASE_REMOVAL_DELAY_SECONDS = 0.6
_MAX_REMOVAL_DELAY_SECONDS = 5
_BROWSER_CHARACTERS_PER_SECOND = 20_000
#: If JupyterLab is not connected, only the draft survives a kernel restart. Longer drafts are refreshed less often.
_MIN_DRAFT_INTERVAL_SECONDS = 2
_DRAFT_CHARACTERS_PER_SECOND = 2000
#: If JupyterLab is not connected, only widgets are updated after a reload, so this many ended turns keep theirs open.
_MAX_OPEN_WIDGET_GROUPS = 10


class LiveTurnManager:
    """Creates the live views of one notebook."""

    def __init__(self, workspace: NotebookWorkspace, forms: FormManager) -> None:
        self.workspace = workspace
        self.forms = forms
        self._open_groups: deque[widgets.WidgetGroup] = deque()
        #: The last turn whose footer says why it stopped, and the id of its cell's execution.
        self.last_stop: tuple[Turn, str] | None = None
        if not workspace.shell.custom_exceptions:  # IPython has one custom handler, and the user's takes precedence.
            workspace.shell.set_custom_exc(
                (StoppedError, BudgetError), lambda _shell, _type, error, *_, **__: self._show_unexplained_error(error)
            )

    def show_run(self, run: Run) -> None:
        """Render `run` in the current cell until it ends."""
        _LiveTurnView(run, self)

    def _show_unexplained_error(self, error: StoppedError | BudgetError) -> None:
        """Show the traceback of `error` unless a footer explains it. Either way the cell fails, and Run All stops."""
        turn, execution_id = self.last_stop or (None, None)
        # The error of a kernel interrupt has no turn.
        if execution_id != self.workspace.get_current_cell().execution_id or error.turn not in (turn, None):
            self.workspace.shell.showtraceback()

    def keep_widgets_open(self, group: widgets.WidgetGroup) -> None:
        """Defer closing `group` until `_MAX_OPEN_WIDGET_GROUPS` newer groups have been added."""
        self._open_groups.append(group)
        if len(self._open_groups) > _MAX_OPEN_WIDGET_GROUPS:
            self._open_groups.popleft().close()


class _LiveTurnView:
    def __init__(self, run: Run, manager: LiveTurnManager) -> None:
        self._run = run
        self._turn = run.turn
        self._manager = manager
        self._workspace = workspace = manager.workspace
        self._is_background = run.turn.is_background
        self._redact = workspace.credentials.redact
        self._frontend = workspace.document.frontend
        self._cell = workspace.get_current_cell()
        self._display_handle = workspace.create_display_handle()
        self._group = widgets.WidgetGroup()
        self._root_widget: Any = None
        #: The steps before this index are rendered as `_static_outputs`, together with their rich outputs.
        self._first_live_index = 0
        self._static_outputs: list[Json] = []
        self._are_static_outputs_final = False
        #: The hidden answer and footer.
        self._draft_outputs = [BLANK_OUTPUT, static_output.render_unfinished_footer(self._turn)]
        self._draft_call_count = 0
        self._next_draft_at = 0.0
        self._root_class = f"ag-turn-{self._turn.id}"
        self._has_reply = False
        self._form_visibility_task: asyncio.Task[None] | None = None
        self._throttled_render = widgets.Throttle(self._render, _MIN_FRAME_INTERVAL_SECONDS)
        self._lock = threading.RLock()
        self._ended = threading.Event()
        manager.forms.slots_by_turn[run.turn] = self._show_form
        self._turn.callbacks.append(self._handle_change)
        run.on_end.append(self._finish)
        if self._is_background:
            self._render()
        threading.Thread(target=self._poll_until_ended, name="agsdk-view", daemon=True).start()

    def _poll_until_ended(self) -> None:
        """Render periodically. This runs on a thread, because a tool may block the event loop while it prints."""
        try:
            while not self._ended.wait(_POLL_INTERVAL_SECONDS):
                status_only = bool(self._root_widget) and all(step.has_ended for step in self._turn.tool_calls)
                self._render(status_only=status_only)
        except Exception:
            _log.exception("Rendering a running turn failed.")

    def _handle_change(self) -> None:
        if not self._turn.reply_steps or (self._root_widget is None and self._turn.recorded_at):
            return
        if not self._has_reply:  # Render the first token without waiting for the throttle.
            self._has_reply = True
            self._throttled_render.reset()
        self._throttled_render()

    def _show_form(self, form_widgets: list[Any]) -> None:
        with self._lock:
            self._render()
            self._form_container.children = form_widgets
        if self._form_visibility_task:
            self._form_visibility_task.cancel()
            self._form_visibility_task = None
        if form_widgets:
            synchronizer = self._workspace.output_synchronizer
            self._form_visibility_task = asyncio.create_task(synchronizer.keep_form_visible(self._cell))

    def _create_widgets(self) -> None:
        group = self._group
        self._streaming_view = StreamingView(group, self._turn.id, self._workspace.credentials, self._wait_for_removal)
        self._form_container = group.create_column()
        self._status_widget = group.create_html(classes=("ag-status",))
        stop_button = group.create_button(
            "Stop",
            self._run.stop,
            on_click_immediate=lambda: self._workspace.executor.interrupt_run(self._run),
            debounce=bool(self._turn.row_progress),
        )
        self._stop_container = group.create_column(stop_button, classes=("ag-stop",))
        self._root_widget = group.create_root(
            self._stop_container,
            self._streaming_view.widget,
            self._form_container,
            self._status_widget,
            classes=("ag-turn", self._root_class) if self._cell.is_jupyter_frontend else (),
        )

    def _wait_for_removal(self, model_ids: list[str]) -> None:
        self._frontend.wait_for_acknowledgement(self._cell.client_id, "waitForRemoval", modelIds=model_ids)

    def _render(self, *, status_only: bool = False) -> None:
        with self._lock:
            if self._ended.is_set():
                return
            if self._root_widget is None:
                self._create_widgets()
            steps = list(self._turn.steps)
            if not status_only:
                self._update_static_outputs(steps)
                self._streaming_view.render_steps(steps)
                slowdown = max(_count_model_characters(steps[-1:]) / _FULL_FRAME_RATE_CHARACTERS, 1)
                self._throttled_render.interval_seconds = min(
                    _MIN_FRAME_INTERVAL_SECONDS * slowdown, _MAX_FRAME_INTERVAL_SECONDS
                )
            outputs = self._static_outputs
            if self._cell.is_jupyter_frontend:
                self._refresh_draft(steps)
                outputs = [*outputs, *self._draft_outputs]
            self._publish_with_widget(outputs)
            self._render_status()

    def _publish_with_widget(self, outputs: list[Json]) -> None:
        """Publish `outputs`, followed by the widget."""
        # The part "live" tells outputs.js that the two preceding outputs are the hidden answer and footer.
        part = "live" if self._cell.is_jupyter_frontend else "widget"
        fallback_text = "" if self._cell.is_jupyter_frontend else "Answering…"
        widget_output = create_display_data(widgets.build_widget_bundle(self._root_widget, fallback_text), part)
        self._display_handle.update([*outputs, widget_output])

    def _update_static_outputs(self, steps: Sequence[Step]) -> None:
        """Move every step up to the last one with a rich output out of the widget and into `_static_outputs`."""
        first_live_index = max(
            (number for number, step in enumerate(steps, 1) if static_output.has_rich_output(step)), default=0
        )
        if first_live_index != self._first_live_index:
            self._first_live_index = first_live_index
            self._are_static_outputs_final = False
            self._draft_outputs[0] = BLANK_OUTPUT
            self._streaming_view.reset_to_step(first_live_index)
        if not self._are_static_outputs_final:
            self._are_static_outputs_final = all(step.has_ended for step in steps[:first_live_index])
            self._static_outputs = static_output.render_step_outputs(self._turn, self._redact, end=first_live_index)

    def _refresh_draft(self, steps: Sequence[Step]) -> None:
        """Render the hidden answer when it is due, and at each new tool call, whose plot would make it visible."""
        call_count = sum(bool(step.tool) for step in steps)
        live_steps = steps[self._first_live_index :]
        is_due = (
            time.monotonic() > self._next_draft_at
            and _count_model_characters(live_steps)
            and not self._frontend.get_tab(self._cell.client_id)
        )
        if is_due or call_count != self._draft_call_count:
            outputs = static_output.render_step_outputs(
                self._turn, self._workspace.credentials.redact_partial, start=self._first_live_index
            )
            self._draft_outputs[0] = static_output.mark_as_draft(outputs[0]) if outputs else BLANK_OUTPUT
            self._draft_call_count = call_count
            interval_seconds = _count_model_characters(live_steps) / _DRAFT_CHARACTERS_PER_SECOND
            self._next_draft_at = time.monotonic() + max(_MIN_DRAFT_INTERVAL_SECONDS, interval_seconds)

    def _render_status(self) -> None:
        turn = self._turn
        progress_bar = ""
        if turn.row_progress and not turn.reply_steps:
            completed_count, row_count = turn.row_progress
            progress_bar = f"<progress value={completed_count} max={row_count or 1}></progress>"
        summary_fields = [
            static_output.format_turn_summary(turn),
            f"{int(time.time() - turn.started_at)} s",
            *turn.progress_estimates,
            turn.wait_status,
        ]
        lines = [
            markdown.escape(" · ".join(filter(None, summary_fields))),
            *map(markdown.render_notice, map(self._redact, turn.notes)),
        ]
        self._status_widget.value = f'<div style="{static_output.MUTED_STYLE}">{progress_bar}{"<br>".join(lines)}</div>'

    def _finish(self) -> None:
        """Publish the final static outputs, and schedule the widget's removal."""
        with self._lock:
            self._ended.set()
        self._throttled_render.stop()
        del self._manager.forms.slots_by_turn[self._turn]
        redactor = self._workspace.credentials.get_redactor()
        outputs = [create_display_data({"text/plain": redactor(self._turn.text)}, "answer")]
        # No traceback appears for a background turn or in a reloaded tab, so the footer has to show the error.
        include_error = self._is_background or bool(self._frontend.get_replacement_tab(self._cell.client_id))
        is_hidden_by_widget = False
        if self._turn.was_stopped and self._cell.is_jupyter_frontend:
            include_error = True
            self._manager.last_stop = (self._turn, self._cell.execution_id)
        try:
            outputs = static_output.render_turn_outputs(
                self._turn, redactor, include_error=include_error, cell_source=self._cell.source
            )
            if self._root_widget and (self._cell.is_jupyter_frontend or self._is_background):
                self._render_final_frame(outputs[-1])
            if self._root_widget and self._cell.is_jupyter_frontend:
                # Pad before the footer, so that the footer and the widget keep their indices in the cell.
                padding_count = len(self._static_outputs) + len(self._draft_outputs) - len(outputs)
                outputs[-1:-1] = [BLANK_OUTPUT] * padding_count
                self._publish_with_widget(outputs)
                is_hidden_by_widget = True
        finally:  # If rendering raises, `outputs` still has the answer as plain text.
            if is_hidden_by_widget:  # Use a thread, since the next cell may block the event loop.
                threading.Thread(target=self._replace_widget_when_rendered, args=(outputs,), daemon=True).start()
            else:
                self._replace_widget(outputs)

    def _replace_widget_when_rendered(self, outputs: list[Json]) -> None:
        render_seconds = _count_model_characters(self._turn.steps) / _BROWSER_CHARACTERS_PER_SECOND
        fallback_at = time.monotonic() + min(_BASE_REMOVAL_DELAY_SECONDS + render_seconds, _MAX_REMOVAL_DELAY_SECONDS)
        client_id = self._cell.client_id
        if not self._frontend.wait_for_acknowledgement(client_id, "waitForStaticOutputs", className=self._root_class):
            time.sleep(max(fallback_at - time.monotonic(), 0))
        self._replace_widget(outputs)

    def _render_final_frame(self, footer: Json) -> None:
        steps = self._turn.steps
        self._update_static_outputs(steps)
        self._streaming_view.render_steps(steps)
        self._status_widget.value = footer["data"]["text/markdown"]
        self._stop_container.children = ()

    def _replace_widget(self, outputs: list[Json]) -> None:
        self._display_handle.update(outputs)
        if (
            self._root_widget
            and (self._cell.is_jupyter_frontend or self._is_background)
            and not self._frontend.get_tab(self._cell.client_id)
        ):
            self._manager.keep_widgets_open(self._group)
        else:
            self._group.close()


def _count_model_characters(steps: Sequence[Step]) -> int:
    return sum(len(step.content) + len(step.thinking) for step in steps if step.source == "MODEL")
