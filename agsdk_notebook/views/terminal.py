"""Streaming a turn as plain text, for terminal IPython, scripts and the command line."""

import sys
from typing import TextIO

from agsdk_notebook.agent.run import Run
from agsdk_notebook.text import strip_control_codes, to_single_line
from agsdk_notebook.views import static_output

_STATUS_SECTION = "status"


class TerminalTurnView:
    """Writes the answer to stdout, and thoughts, tool results, progress and the footer to stderr."""

    def __init__(self, run: Run, *, writes_answer: bool = True) -> None:
        """Follow `run`. Without `writes_answer`, write only its progress and its footer."""
        self._writes_answer = writes_answer
        self._turn = run.turn
        self._credentials = run.workspace.credentials
        #: By section, the number of characters already written.
        self._written_lengths: dict[object, int] = {}
        self._last_section: object = None
        self._last_stream: TextIO | None = None
        #: The wait reason or percentage that was last reported.
        self._last_status = ""
        run.turn.callbacks.append(self._write_changes)
        run.on_end.append(self._finish)

    def _write_changes(self) -> None:
        for index, step in enumerate(self._turn.steps if self._writes_answer else ()):
            if step.tool and step.has_ended:
                result_text = to_single_line(step.error or step.result or "", 200)
                self._write_section((index, "tool"), f"[{step.tool}] {result_text}", to_stderr=True)
            elif step.source == "MODEL":
                thoughts = self._redact(step.thinking, is_complete=step.has_ended or bool(step.content))
                self._write_section((index, "thoughts"), thoughts, to_stderr=True)
                content = self._redact(step.content, is_complete=step.has_ended)
                self._write_section((index, "text"), content, to_stderr=False)
        self._write_status()

    def _write_status(self) -> None:
        """Report a new wait reason, or a table job's progress at each 10%."""
        turn = self._turn
        status = turn.wait_reason
        if not status and turn.row_progress:
            completed_count, row_count = turn.row_progress
            status = f"{completed_count * 10 // (row_count or 1) * 10}% of the rows"
        if status in ("", self._last_status):
            return
        self._last_status = status
        line = turn.wait_status or " · ".join([status, *turn.progress_details, *turn.progress_estimates])
        if self._last_section == _STATUS_SECTION:
            # On a TTY, overwrite the previous status line.
            print(end="\r\x1b[K" if sys.stderr.isatty() else "\n", file=sys.stderr)
        self._written_lengths[_STATUS_SECTION] = 0
        self._write_section(_STATUS_SECTION, line, to_stderr=True)

    def _redact(self, text: str, *, is_complete: bool) -> str:
        if is_complete:
            return self._credentials.redact(text)
        return self._credentials.redact_partial(text, max_visible_prefix=0)

    def _finish(self) -> None:
        self._write_changes()
        if report := static_output.build_score_report(self._turn):
            self._write_section(
                "score", report.render_text(self._credentials.redact), to_stderr=not self._writes_answer
            )
        footer = "\n".join([static_output.format_turn_summary(self._turn), *self._turn.notes, ""])
        self._write_section("footer", footer, to_stderr=True)

    def _write_section(self, section: object, text: str, *, to_stderr: bool) -> None:
        """Write the part of `text` that is new for `section`, on a new line if another section was written last."""
        new_text = strip_control_codes(text[self._written_lengths.get(section, 0) :])
        if not new_text:
            return
        if self._last_stream is not None and self._last_section != section:
            print(file=self._last_stream, flush=True)
        stream = sys.stderr if to_stderr else sys.stdout
        self._written_lengths[section] = len(text)
        self._last_section = section
        self._last_stream = stream
        if to_stderr and stream.isatty():
            new_text = f"\x1b[2m{new_text}\x1b[0m"  # ANSI dim.
        print(new_text, end="", file=stream, flush=True)
