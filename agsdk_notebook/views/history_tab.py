"""The panel's History tab: a searchable, paginated list with one expandable row per turn."""

import weakref
from dataclasses import replace
from datetime import datetime

from agsdk_notebook import markdown
from agsdk_notebook.chat.transcript import Transcript
from agsdk_notebook.markdown import escape
from agsdk_notebook.redaction import RedactFunction
from agsdk_notebook.text import format_reply_markdown, pluralize, to_single_line, truncate
from agsdk_notebook.turn import Turn
from agsdk_notebook.views import static_output

_ROWS_PER_PAGE = 10
#: The limit for each prompt and each step. `%agent history` has the full text.
_MAX_CHARACTERS = 20_000


class HistoryTab:
    def __init__(self, redact: RedactFunction) -> None:
        self.search_query = ""
        #: The number of pages back from the newest.
        self.page_offset = 0
        self._redact = redact
        self._search_text_cache: weakref.WeakKeyDictionary[Turn, tuple[str, str]] = weakref.WeakKeyDictionary()
        #: The expanded HTML of the ended turns on the current page.
        self._body_cache: dict[Turn, str] = {}

    def render_page(self, transcript: Transcript) -> tuple[str, str]:
        """Return the current page's range label, such as "1 to 10 of 25 turns", and the HTML of its rows."""
        context_turns = set(transcript.current_turns)
        turns = [turn for turn in list(transcript.turns) if turn.is_in_conversation]
        query = " ".join(self.search_query.split()).casefold()
        if query:
            turns = [turn for turn in turns if query in " ".join(self._get_search_text(turn)).casefold()]
            if not turns:
                return "no match", f"<p>No turn contains “{escape(self.search_query.strip())}”.</p>"
        max_offset = max(len(turns) - 1, 0) // _ROWS_PER_PAGE
        self.page_offset = min(max(self.page_offset, 0), max_offset)
        end = len(turns) - self.page_offset * _ROWS_PER_PAGE
        start = max(end - _ROWS_PER_PAGE, 0)
        page_turns = turns[start:end]
        self._body_cache = {
            turn: self._body_cache.get(turn) or self._render_body(turn) for turn in page_turns if turn.has_ended
        }
        range_label = f"{start + 1:,} to {end:,} of {pluralize(len(turns), 'turn')}" if turns else "no turns"
        return range_label, "".join(self._render_row(turn, query, turn in context_turns) for turn in page_turns)

    def _get_search_text(self, turn: Turn) -> tuple[str, str]:
        """Return the prompt of `turn` and the rest of its text, each redacted and as one line of plain text."""
        if turn in self._search_text_cache:
            return self._search_text_cache[turn]
        prompt_text = markdown.to_single_line_text(self._redact(turn.prompt))
        if not turn.has_ended:
            return prompt_text, "Answering…"
        call_texts = (
            f"{step.tool} {static_output.format_call_arguments(step)} {step.result or ''} {step.error or ''}"
            for step in turn.tool_calls
        )
        reply_texts = (
            markdown.to_single_line_text(self._redact(text))
            for text in (format_reply_markdown(turn.text), turn.thoughts)
            if text
        )
        texts = [self._redact(turn.error or ""), *reply_texts, *map(self._redact, call_texts), _get_trigger_name(turn)]
        self._search_text_cache[turn] = (prompt_text, " ".join(" ".join(texts).split()))
        return self._search_text_cache[turn]

    def _render_row(self, turn: Turn, query: str, is_in_context: bool) -> str:
        prompt_excerpt, answer_excerpt = (_extract_excerpt(text, query) for text in self._get_search_text(turn))
        labels = [str(turn.number or ""), f"{datetime.fromtimestamp(turn.started_at):%H:%M}", _get_trigger_name(turn)]
        answer_class = "ag-error" if turn.status == "failed" and not turn.was_stopped else "ag-muted"
        badge = "" if is_in_context else "<span class=ag-badge>out of the context</span> "
        summary = (
            f"<span class=ag-muted>{escape(' · '.join(filter(None, labels)))}</span> "
            f"{badge}<b>{escape(prompt_excerpt)}</b>"
            f"<div class={answer_class}>{escape(answer_excerpt)}</div>"
        )
        body = self._body_cache.get(turn, "")
        return f'<details class=ag-turn-row data-fold="row-{turn.id}"><summary>{summary}</summary>{body}</details>'

    def _render_body(self, turn: Turn) -> str:
        def render(text: str) -> str:
            return markdown.to_html(truncate(text, _MAX_CHARACTERS, keep_end=False))

        steps_html = (
            static_output.render_step(replace(step, output=None), f"row-{turn.id}-{index}", render, self._redact)
            for index, step in enumerate(turn.steps)
        )
        footer = static_output.render_footer(turn, self._redact, include_error=True)["text/markdown"]
        return f"<div><blockquote>{render(self._redact(turn.prompt))}</blockquote>{''.join(steps_html)}{footer}</div>"


def _get_trigger_name(turn: Turn) -> str:
    """Return the name of the trigger that started `turn`, or an empty string if a cell did."""
    return "" if turn.origin == "cell" else turn.origin


def _extract_excerpt(text: str, query: str) -> str:
    """Return one line of `text` that starts at most 40 characters before the first match of `query`."""
    start = text.casefold().find(query) - 40
    return to_single_line(f"…{text[start:]}" if start > 0 else text, 160)
