"""`%agent export`: writing a conversation to a Markdown file."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from agsdk_notebook import markdown
from agsdk_notebook.agent.approvals import format_arguments
from agsdk_notebook.errors import InputError
from agsdk_notebook.filesystem import write_atomically
from agsdk_notebook.redaction import RedactFunction, redact_nested
from agsdk_notebook.text import format_code_block, format_reply_markdown, strip_control_codes
from agsdk_notebook.turn import Step, Turn

#: Identifies a file as an export that may be overwritten. Existing exports start with it, so it must not change.
_EXPORT_MARKER = b"<!-- Written by %agent export, which may write over it. -->"


def export_markdown(path: Path, turns: Sequence[Turn], redact: RedactFunction) -> None:
    """Write `turns`, redacted, to `path`.

    Raises:
        InputError: `path` does not end in .md or has other content than an earlier export, or `turns` is empty.
    """
    if path.suffix.lower() != ".md":
        raise InputError(f"The export's file name must end in .md, got {path.name!r}.")
    if not turns:
        raise InputError("There is no turn to export. Ask something first.")
    if os.path.isfile(path) and path.stat().st_size and _EXPORT_MARKER not in path.read_bytes()[:100]:
        raise InputError(f"{path.name} is not an earlier export, and would be overwritten. Choose another name.")
    blocks = [block for turn in turns for block in _render_turn(turn, redact) if block]
    write_atomically(path, _EXPORT_MARKER + strip_control_codes("\n\n".join(["", *blocks]) + "\n").encode())


def _render_turn(turn: Turn, redact: RedactFunction) -> Iterator[str]:
    yield f"## Question {turn.number}" if turn.origin == "cell" else f"## Trigger {markdown.escape(turn.origin)}"
    yield _escape_markdown(redact(turn.prompt))
    yield f"### Answer from {markdown.escape(turn.model)}"
    for step in turn.steps:
        if step.tool:
            yield _render_tool_call(step, redact)
        elif step.source == "MODEL" and not step.is_rejected:
            if step.thinking.strip():
                yield _render_details("Thoughts", _escape_markdown(redact(step.thinking)))
            yield _escape_markdown(format_reply_markdown(redact(step.content)))
    if turn.error:
        yield _escape_markdown(f"This turn {turn.status}: {redact(turn.error)}")


def _render_tool_call(step: Step, redact: RedactFunction) -> str:
    code, language = format_arguments(step.tool or "", redact_nested(step.arguments or {}, redact))
    result_text = redact(step.error or step.result or "")
    title = f"Tool call: {markdown.escape(step.tool or '')}"
    if step.is_edited:
        title += " (edited by the user)"
    if step.is_denied:
        title += " (denied)"
    elif step.error:
        title += " (failed)"
    body = _escape_markdown(f"{format_code_block(code, language)}\n\n{format_code_block(result_text)}")
    return _render_details(title, body)


def _render_details(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def _escape_markdown(text: str) -> str:
    """Return `text` as inert Markdown for any viewer. Only Jupyter understands its own escape for a dollar sign."""
    return markdown.to_cell_source(text, dollar=markdown.escape("$"))
