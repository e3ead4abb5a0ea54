"""Rendering a turn as static outputs: Markdown for its steps, interleaved with its tools' rich outputs, and a footer.

Saved notebooks contain these outputs, so the part names, CSS classes and `data-fold` attribute must not change.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING

from agsdk_notebook.agent.approvals import format_arguments
from agsdk_notebook.agent.tool_registry import EDIT_CELL, RUN_PYTHON
from agsdk_notebook.markdown import add_button_style, escape, escape_code, render_notice, to_static_markdown
from agsdk_notebook.messages import Json
from agsdk_notebook.notebook import cell_conversion
from agsdk_notebook.notebook.display_handle import create_display_data
from agsdk_notebook.redaction import RedactFunction, redact_nested
from agsdk_notebook.text import (
    format_code_block,
    format_dollars,
    format_reply_markdown,
    pluralize,
    strip_control_codes,
    to_single_line,
    truncate,
)
from agsdk_notebook.turn import Step, Turn
from agsdk_notebook.values.cell_outputs import IMAGE_MIME_TYPES
from agsdk_notebook.values.notebook_cells import METADATA_KEY

if TYPE_CHECKING:
    from agsdk_notebook.tables.evaluation.reports import Report

MarkdownRenderer = Callable[[str], str]
_MAX_TOOL_OUTPUT_CHARACTERS = 6000
_STATUS_LABELS = {"ACTIVE": "running", "WAITING_FOR_USER": "waiting", "ERROR": "failed", "CANCELED": "stopped"}
# Fixed colours that are legible in both themes, because Jupyter strips var(…) and <style> from an untrusted notebook.
MUTED_STYLE = "color:#888;font-size:12px"
ERROR_STYLE = "color:#d9534f;font-size:12px"
_STOP_NOTICE_STYLE = "margin:4px 0;padding:2px 10px;border-left:3px solid #f57c00"
# Starts a static output that precedes a widget. With a kernel, style.css hides the static output. Without one, this
# rule hides the widget's "model not found". An untrusted notebook drops the rule, but renders no widgets either.
WIDGET_FALLBACK_HTML = (
    "<style>.jp-OutputArea-child:has(.ag-saved)+.jp-OutputArea-child:not(:has(.ag-live:not("
    '.jupyter-widgets-disconnected))){display:none}</style><div class="ag-saved"></div>'
)
#: Jupyter changes the margins of an output's first and last child. This empty element takes that position, so that the
#: text keeps the margins that it had while streaming.
_SPACER_HTML = "<div></div>"


def render_turn_outputs(
    turn: Turn, redact: RedactFunction, *, include_error: bool, cell_source: str = ""
) -> list[Json]:
    """Return the outputs of an ended turn. The last is the footer, with the turn record for `keep` and `freeze`."""
    footer = create_display_data(
        render_footer(turn, redact, include_error=include_error),
        "footer",
        turn=cell_conversion.build_turn_record(turn, cell_source, redact),
    )
    outputs = render_step_outputs(turn, redact)
    if report := build_score_report(turn):
        bundle = {"text/markdown": report.render_html(redact), "text/plain": report.render_text(redact)}
        outputs.append(create_display_data(bundle, "score"))
    return [*outputs, footer]


def build_score_report(turn: Turn) -> "Report | None":
    """Return the report of an ended table job with `--truth`, or None if it has none or failed with nothing scored."""
    is_frame_job = turn.row_progress and not turn.is_in_conversation
    if not is_frame_job or not (score := getattr(turn.value, "attrs", {}).get("score")):
        return None
    from agsdk_notebook.tables.evaluation import reports  # pandas is slow to import.

    return reports.build_score_report(score) if score["scored"] or turn.status == "done" else None


def render_unfinished_footer(turn: Turn) -> Json:
    """Return the footer that remains if the notebook is saved, or the kernel ends, while `turn` is running."""
    started_at = datetime.fromtimestamp(turn.started_at)
    line = f"{turn.model} · asked {started_at:%Y-%m-%d %H:%M} · incomplete: stopped, or saved while running"
    markup = f'{WIDGET_FALLBACK_HTML}<div style="{MUTED_STYLE}">{escape(line)}</div>'
    return create_display_data({"text/markdown": markup, "text/plain": line}, "footer")


def mark_as_draft(output: Json) -> Json:
    """Return the answer `output` with a marker, by which frontend.js knows that the final answer is not rendered."""
    markup = f'{output["data"]["text/markdown"]}<div class="ag-draft"></div>'
    return output | {"data": output["data"] | {"text/markdown": markup}}


def format_as_of_time() -> str:
    return f"as of {datetime.now().astimezone():%Y-%m-%d %H:%M %Z}"


def render_step_outputs(turn: Turn, redact: RedactFunction, *, start: int = 0, end: int | None = None) -> list[Json]:
    """Return the outputs of `turn.steps[start:end]`. Steps share one output until a step has rich outputs."""
    outputs = []
    pending_steps = {}
    steps = turn.steps[:end]
    for index, step in enumerate(steps[start:], start):
        pending_steps[f"{turn.id}-{index}"] = step
        if has_rich_output(step) or index == len(steps) - 1:
            bundle = _render_answer_bundle(pending_steps, redact)
            pending_steps = {}
            if bundle["text/markdown"]:
                outputs.append(create_display_data(bundle, "answer"))
        if step.output and has_rich_output(step):
            outputs += [
                cell_conversion.to_display_data(redact_nested(output, redact)) for output in step.output.outputs
            ]
    return outputs


def render_mime_bundle(turn: Turn, redact: RedactFunction) -> dict[str, str]:
    """Render `turn` as a single output, for `display(turn)`. Of its tools' rich outputs, only images are included."""
    markups = []
    texts = []
    for output in render_turn_outputs(turn, redact, include_error=True):
        data = output["data"]
        if image_type := next((mime_type for mime_type in IMAGE_MIME_TYPES if mime_type in data), None):
            base64_data = re.sub(r"[^\w+/=]", "", data[image_type])
            markups.append(f'<p><img src="data:{image_type};base64,{base64_data}"></p>')
        elif output["metadata"][METADATA_KEY]["part"] != "call":
            markups.append(data["text/markdown"])
            texts.append(data["text/plain"])
    return {"text/markdown": "\n\n".join(filter(None, markups)), "text/plain": "\n\n".join(filter(None, texts))}


def has_rich_output(step: Step) -> bool:
    """Return whether the outputs of `step` become outputs of the cell. Plain text stays inside its <details>."""
    return bool(step.output and step.output.is_rich)


def _render_answer_bundle(steps_by_key: dict[str, Step], redact: RedactFunction) -> dict[str, str]:
    step_markups = (render_step(step, key, to_static_markdown, redact) for key, step in steps_by_key.items())
    markup = "\n\n".join(filter(None, step_markups))
    if markup.startswith(("#", "<h")):
        markup = f"{_SPACER_HTML}\n\n{markup}"
    if markup:
        markup = f"{add_button_style(markup)}\n\n{_SPACER_HTML}"
    replies = (
        step.content for step in steps_by_key.values() if step.source == "MODEL" and not (step.tool or step.is_rejected)
    )
    # `read_notebook` sends this text to the model, so it is part of cache keys.
    text = strip_control_codes(redact("\n\n".join(filter(None, replies))))
    return {"text/markdown": markup, "text/plain": text}


def render_footer(turn: Turn, redact: RedactFunction, *, include_error: bool) -> dict[str, str]:
    """Return the MIME bundle with the summary line of `turn`, its error if `include_error`, and its notes."""
    summary = format_turn_summary(turn)
    error = redact(turn.error or "") if include_error else ""
    notes = list(map(redact, turn.notes))
    error_html = f'<span style="{ERROR_STYLE}">{render_notice(error)}</span>' if error else ""
    stop_html = ""
    if error and turn.was_stopped:
        error = redact(_describe_stop(turn))
        error_html = ""
        stop_html = f'<div style="{_STOP_NOTICE_STYLE}">{render_notice(error)}</div>'
    lines = [escape(summary), error_html, *map(render_notice, notes)]
    return {
        "text/markdown": f'{stop_html}<div style="{MUTED_STYLE}">{"<br>".join(filter(None, lines))}</div>',
        "text/plain": strip_control_codes("\n\n".join(filter(None, [summary, error, *notes]))),
    }


def _describe_stop(turn: Turn) -> str:
    """Return what a stopped turn has kept, and how to continue."""
    if turn.row_progress and turn.row_progress[0] and not turn.is_in_conversation:
        completed_count, row_count = turn.row_progress
        location = f" in `{turn.output_variable}`" if turn.output_variable else ""
        return f"{completed_count:,} of {pluralize(row_count, 'row')} are kept{location}. {turn.error}"
    if turn.status == "stopped" and turn.text:
        return "Stopped. The answer so far is kept in the chat. Ask a follow-up to continue, or run the cell again."
    return turn.error or ""


def format_turn_summary(turn: Turn) -> str:
    """Return the footer's summary line: model, tokens, cost and duration. Saved outputs are parsed by its format."""
    usage = turn.usage
    fields = [turn.model]
    if turn.row_progress:
        completed_count, row_count = turn.row_progress
        prefix = "read " if turn.is_in_conversation else ""
        fields += [f"{prefix}{completed_count:,} of {pluralize(row_count, 'row')}", *turn.progress_details]
    if turn.recorded_at:
        prefix = "partly " if usage.spent_tokens else ""
        fields.append(f"{prefix}replayed from {datetime.fromtimestamp(turn.recorded_at):%Y-%m-%d %H:%M}")
    if usage.total_tokens:
        fields.append(pluralize(usage.total_tokens, "token"))
    if usage.cost_usd:
        fields.append(format_dollars(usage.cost_usd))
    elif turn.recorded_at and not usage.spent_tokens:
        fields.append("no tokens spent")
    if turn.duration_seconds is not None:
        fields.append(f"{turn.duration_seconds:.1f} s")
    if turn.status in ("failed", "stopped"):
        fields.append("stopped" if turn.was_stopped else "failed")
    return " · ".join(filter(None, fields))


def render_step(step: Step, key: str, render: MarkdownRenderer, redact: RedactFunction) -> str:
    """Render a reply or a tool call with `render`. `key` identifies the step's <details> element."""
    # Redact first: a secret no longer matches once it is escaped.
    field_names = ("content", "thinking", "arguments", "result", "error")
    step = replace(step, **{name: redact_nested(getattr(step, name), redact) for name in field_names})
    if step.tool:
        printed_text = redact(step.output.text) if step.output and not has_rich_output(step) else ""
        return _render_tool_call(step, key, render, printed_text)
    if step.source != "MODEL":
        return ""
    if step.is_rejected:
        body = render(format_code_block(f"{step.content}\n\n{step.error}"))
        return render_details(key, "A reply that was not used", body)
    return f"{render_thoughts(step.thinking, key, render)}\n\n{render(format_reply_markdown(step.content))}".strip()


def render_thoughts(text: str, key: str, render: MarkdownRenderer) -> str:
    return render_details(key, "Thoughts", render(text)) if text.strip() else ""


def render_details(key: str, title: str, body: str, *, is_open: bool = False) -> str:
    """Return a <details> element. outputs.js keeps it open across renders by `key`."""
    open_attribute = " open" if is_open else ""
    start_tag = f'<details data-fold="{key}" style="margin-bottom:8px"{open_attribute}>'
    return f'{start_tag}<summary style="{MUTED_STYLE}">{title}</summary>\n\n{body}\n\n</details>'


def format_call_arguments(call: Step) -> str:
    return format_arguments(call.tool or "", call.arguments or {})[0]


def _render_tool_call(step: Step, key: str, render: MarkdownRenderer, printed_text: str) -> str:
    tool_name = step.tool or ""
    arguments = step.arguments or {}
    code, language = format_arguments(tool_name, arguments)
    result_text = step.error or step.result or ""
    preview = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    if tool_name == RUN_PYTHON:
        preview = re.sub(r"\s*\n\s*", " ⏎ ", code.strip())
        if step.status in ("DONE", "ERROR"):
            printed_text = ""  # `result_text` includes everything that was printed.
        else:
            result_text = ""
        if has_rich_output(step) and step.status == "DONE":
            result_text = ""
    elif tool_name == EDIT_CELL and arguments.keys() == {"cell", "new_source"}:
        preview = f"cell {arguments['cell']}"
        # `edit_cell` prints the diff that it showed to the user.
        code = printed_text or str(arguments["new_source"])
        language = "diff" if printed_text else "python"
        printed_text = ""
    title = escape(tool_name)
    if preview:
        title += f" <code>{escape_code(to_single_line(preview, 70))}</code>"
    if step.is_edited:
        title += " · <b>edited by the user</b>"
    status_label = "denied" if step.is_denied else _STATUS_LABELS.get(step.status)
    if status_label:
        title += f" · {status_label}"
    elif tool_name == EDIT_CELL and result_text:
        # This reads a stored format. An accepted and a rejected edit both have the status DONE, and a stored step
        # differs only in its result's first word, "Accepted" or "Rejected", so those must not change.
        decision = re.split(r"[ .,]", result_text)[0].lower()
        title += f" · {escape(decision)}"
    blocks = [format_code_block(code, language)] if arguments else []
    blocks += [
        format_code_block(truncate(text, _MAX_TOOL_OUTPUT_CHARACTERS))
        for text in (printed_text, result_text)
        if text.strip()
    ]
    is_open = tool_name == RUN_PYTHON and step.status == "ACTIVE"
    return render_details(key, title, render("\n\n".join(blocks)), is_open=is_open)
