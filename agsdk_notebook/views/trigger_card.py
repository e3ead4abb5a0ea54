"""A trigger's card, with its status, latest reply and buttons, and the card's plain text form."""

from datetime import datetime

from agsdk_notebook import markdown
from agsdk_notebook.markdown import escape, escape_code, render_notice
from agsdk_notebook.notebook.display_handle import DisplayHandle
from agsdk_notebook.text import format_code_block, format_reply_markdown, pluralize, strip_control_codes, truncate
from agsdk_notebook.triggers.notify_targets import format_timestamp
from agsdk_notebook.triggers.registry import Triggers
from agsdk_notebook.triggers.sources.webhook import WebhookSource
from agsdk_notebook.triggers.trigger import Trigger
from agsdk_notebook.views import static_output, widgets
from agsdk_notebook.views.persistent_output import PersistentOutput
from agsdk_notebook.views.static_output import ERROR_STYLE, MUTED_STYLE

_MAX_REPLY_CHARACTERS = 2000
_MAX_PRINTED_CHARACTERS = 600
_RENDER_INTERVAL_SECONDS = 0.2
# The colours are fixed, because Jupyter strips var(…) and <style> from an untrusted notebook.
_BADGE_STYLE = "padding:1px 8px;border-radius:9px;font-weight:bold"
_BADGE_COLORS_BY_STATE = {
    "working": "background-color:#2e7d32;color:#fff",
    "blocked": "background-color:#c2410c;color:#fff",
    "paused": "background-color:#f5c542;color:#000",
    "failed": "background-color:#b71c1c;color:#fff",
}
_INACTIVE_BADGE_COLORS = "background-color:#666;color:#fff"
_STOPPED_MESSAGE = "Stopped. Run this cell to start it."
# A kernel that has ended cannot update its output. The next output then is a disconnected widget, Jupyter's "model not
# found" or the blank text from outputs.js. It is none of these while the widget is loading.
_KERNEL_ENDED_HTML = (
    "<style>.jp-OutputArea-child:has(+.jp-OutputArea-child :is(.jupyter-widgets,.jp-RenderedText)) .ag-kernel-ended"
    "{display:block!important}</style>"
    f'<div class="ag-kernel-ended" style="display:none"><b>{_STOPPED_MESSAGE}</b></div>'
)


def get_card_state(trigger: Trigger) -> str:
    """Return "working", "blocked", "paused", "failed", "finished", "stopped" or "removed"."""
    if trigger.state == "removed":
        return "removed" if trigger.was_removed else "stopped"
    if trigger.state == "paused":
        return "paused"
    if trigger.is_blocked:
        return "blocked"
    if trigger.last_error:
        return "failed"
    return "working" if trigger.state == "active" else trigger.state


def _format_counts(trigger: Trigger) -> str:
    counts = pluralize(trigger.inbox.state.run_count, "run")
    if trigger.inbox.pending_count and not trigger.was_removed:
        counts += f" · {trigger.inbox.pending_count:,} queued"
    return counts


def _format_activity(trigger: Trigger) -> str:
    """Return one line with the run count, queue length, next scheduled time and current activity."""
    fields = [_format_counts(trigger)]
    if trigger.next_fire_at:
        next_time = datetime.fromtimestamp(trigger.next_fire_at).astimezone()
        time_format = "%H:%M:%S %Z" if next_time.date() == datetime.now().date() else "%a %Y-%m-%d %H:%M %Z"
        fields.append(f"next {next_time.strftime(time_format)}")
    if trigger.latest_turn and not trigger.latest_turn.has_ended:
        fields.append(trigger.latest_turn.wait_status or ("retrying" if trigger.is_blocked else "answering"))
    elif trigger.is_manual_run_pending:
        fields.append("about to run")
    return " · ".join(fields)


def format_trigger_text(trigger: Trigger) -> str:
    """Return the card's contents as redacted plain text."""
    source = trigger.source
    label, reply = _get_labelled_reply(trigger, is_live=False)
    lines = [
        f"{trigger.name}: {source.kind} {source.description} · {get_card_state(trigger)} · {_format_activity(trigger)}",
        *trigger.warnings,
        source.curl_command if isinstance(source, WebhookSource) else "",
        trigger.last_error or "",
        label,
        truncate(reply, _MAX_REPLY_CHARACTERS),
    ]
    return strip_control_codes(trigger.workspace.credentials.redact("\n".join(filter(None, lines))))


def _get_labelled_reply(trigger: Trigger, *, is_live: bool) -> tuple[str, str]:
    """Return a label and the redacted last result or, with `is_live`, a streaming reply. Both may be empty."""
    credentials = trigger.workspace.credentials
    turn = trigger.latest_turn
    if is_live and turn and turn.text and not turn.has_ended and not trigger.definition.alert_if:
        return "Answering", credentials.redact_partial(turn.text)
    if result := trigger.last_result:
        return f"Last result, from {format_timestamp(result.data_read_at)}", credentials.redact(result.text)
    return "", ""


def _render_heading(trigger: Trigger, *, is_live: bool) -> str:
    """Render the name, source and state. Without `is_live`, use the past tense: that output outlives the kernel."""
    state = get_card_state(trigger)
    if not is_live and state in _BADGE_COLORS_BY_STATE:
        state = "had failed" if state == "failed" else f"was {state}"
    badge = f'<span style="{_BADGE_STYLE};{_BADGE_COLORS_BY_STATE.get(state, _INACTIVE_BADGE_COLORS)}">{state}</span>'
    details = _format_activity(trigger) if is_live else _format_counts(trigger)
    description = escape_code(trigger.workspace.credentials.redact(trigger.source.description))
    return (
        f"<div><b>{escape(trigger.name)}</b> &nbsp;{trigger.source.kind} <code>{description}</code></div>"
        f'<div style="{MUTED_STYLE}">{badge} · {escape(details)} · {static_output.format_as_of_time()}</div>'
    )


def _render_body(trigger: Trigger, *, is_live: bool) -> str:
    """Render the errors, warnings, reply and printed output: as HTML with `is_live`, and otherwise as Markdown."""
    render = markdown.to_html if is_live else markdown.to_static_markdown
    redact = trigger.workspace.credentials.redact
    blocks = []
    if error := trigger.last_error:
        error_html = render_notice(truncate(error, _MAX_REPLY_CHARACTERS))
        blocks.append(f'<div style="{ERROR_STYLE};white-space:pre-wrap">{error_html}</div>')
    blocks += [f'<div style="{MUTED_STYLE}">{render_notice(redact(warning))}</div>' for warning in trigger.warnings]
    label, reply = _get_labelled_reply(trigger, is_live=is_live)
    if reply:
        reply_markup = render(truncate(format_reply_markdown(reply), _MAX_REPLY_CHARACTERS, keep_end=False))
        # Below an error, the reply is dimmed, so that an old "No alert." does not look current.
        opening_tag = '<div class="ag-reply" style="color:#888">' if error else '<div class="ag-reply">'
        blocks += [f'<div style="{MUTED_STYLE}">{label}</div>', opening_tag, reply_markup, "</div>"]
    if printed_text := redact(trigger.output.text)[-_MAX_PRINTED_CHARACTERS:].strip():
        blocks += [f'<div style="{MUTED_STYLE}">Printed</div>', render(format_code_block(printed_text))]
    if isinstance(trigger.source, WebhookSource) and trigger.state != "removed":
        blocks.append(render(format_code_block(redact(trigger.source.curl_command), "bash")))
    if is_live and not blocks and trigger.state != "removed":
        return f'<div style="{MUTED_STYLE}">Its next reply will show here.</div>'
    return "\n\n".join(blocks)


class TriggerCard:
    """A trigger's widget. It has a fixed height and stays after the trigger is removed, so the layout never shifts."""

    def __init__(self, trigger: Trigger, triggers: Triggers) -> None:
        self.trigger = trigger
        self._triggers = triggers
        self._group = group = widgets.WidgetGroup()
        self._heading = group.create_html(classes=("ag-heading", widgets.RENDERED_HTML_CLASS))
        self._body = group.create_html(classes=("ag-body", widgets.RENDERED_HTML_CLASS))
        self._pause_button = group.create_button("Pause", on_click_immediate=self._toggle_pause, debounce=True)
        self._buttons = [self._pause_button]
        if trigger.source.kind != "sdk":
            self._buttons.append(group.create_button("Run now", on_click_immediate=trigger.run_now, debounce=True))
        self._remove_button = group.create_button("Remove", on_click_immediate=self._handle_remove_click, debounce=True)
        self._buttons.append(self._remove_button)
        self._button_row = group.create_row(*self._buttons)
        self._confirmation_group = widgets.WidgetGroup()
        self._is_confirming_removal = False
        #: True if this card's button has removed the trigger.
        self.has_removed_trigger = False
        self._is_closed = False
        #: The state and whether a run was due or in progress, at the last render.
        self._rendered_phase: tuple[str, bool] | None = None
        self.widget = group.create_column(
            self._heading, self._body, self._button_row, classes=("ag-card", "ag-trigger")
        )
        self._throttled_render = widgets.Throttle(self._render, _RENDER_INTERVAL_SECONDS, use_calling_loop=True)
        self._output: PersistentOutput | None = None
        trigger.on_change.append(self._handle_change)
        self._render()

    def display(self, display_handle: DisplayHandle) -> None:
        """Show the card as its own output. The panel embeds `widget` instead."""
        root_widget = self._group.create_root(self.widget, classes=("ag-persistent",))
        self._output = PersistentOutput(display_handle, root_widget, self._render_static)

    def close(self) -> None:
        self._is_closed = True
        self.trigger.on_change.discard(self._handle_change)
        self._throttled_render.stop()
        if self._output:
            self._output.close()
        self._confirmation_group.close()
        self._group.close()

    def _render_static(self) -> tuple[str, str]:
        """Return the card for the saved notebook, as Markdown and as plain text."""
        trigger = self.trigger
        markup = f"{_render_heading(trigger, is_live=False)}\n\n{_render_body(trigger, is_live=False)}"
        if get_card_state(trigger) == "stopped":
            markup = f"<div><b>{_STOPPED_MESSAGE}</b></div>{markup}"
        elif not (self._is_closed or trigger.was_removed):
            markup = f"{_KERNEL_ENDED_HTML}\n\n{markup}"
        text = f"{format_trigger_text(trigger)}\n({static_output.format_as_of_time()})"
        return markdown.add_button_style(markup), text

    def _handle_change(self) -> None:
        if self._output:
            self._output.throttled_update()
        self._throttled_render()

    def _render(self) -> None:
        trigger = self.trigger
        self._heading.value = _render_heading(trigger, is_live=True)
        self._body.value = _render_body(trigger, is_live=True)
        self._pause_button.description = "Resume" if trigger.is_paused else "Pause"
        if trigger.state == "removed":
            self._button_row.children = ()
        is_answering = trigger.latest_turn and not trigger.latest_turn.has_ended
        phase = (
            get_card_state(trigger),
            bool(is_answering or trigger.inbox.pending_count or trigger.is_manual_run_pending),
        )
        if self._output and phase != self._rendered_phase:  # A save must not miss this during the output's throttle.
            self._output.update()
        self._rendered_phase = phase

    def _toggle_pause(self) -> None:
        if self.trigger.is_paused:
            self.trigger.resume()
        else:
            self.trigger.pause()

    def _handle_remove_click(self) -> None:
        """Remove the trigger or, if it has queued events, ask for confirmation.

        During the confirmation the same button cancels it, and keeps its position and the keyboard focus.
        """
        pending_count = self.trigger.inbox.pending_count
        if self._is_confirming_removal:
            self._is_confirming_removal = False
            self._remove_button.description = "Remove"
            self._button_row.children = self._buttons
            self._confirmation_group.close()
        elif pending_count:
            self._is_confirming_removal = True
            self._remove_button.description = "Keep it"
            confirm_button = self._confirmation_group.create_button(
                f"Remove, and drop {pluralize(pending_count, 'queued event')}",
                on_click_immediate=self._remove_trigger,
                debounce=True,
            )
            self._button_row.children += (confirm_button,)
        else:
            self._remove_trigger()

    def _remove_trigger(self) -> None:
        self.has_removed_trigger = True
        self._triggers.supervisor.schedule_removal(self.trigger)
