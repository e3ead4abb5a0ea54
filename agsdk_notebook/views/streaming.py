"""Incremental rendering of a streaming turn, so that each frame resends only the end of the answer.

The text is divided into:

- chunks: complete Markdown blocks, rendered once;
- partial blocks: the leading fragments of a long block that is still open, replaced by a chunk when the block ends;
- the tail: the remainder, rendered on every frame.
"""

import re
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from markdown_it.token import Token

from agsdk_notebook import markdown
from agsdk_notebook.credentials import Credentials
from agsdk_notebook.text import format_reply_markdown, strip_control_codes
from agsdk_notebook.turn import Step
from agsdk_notebook.views import static_output, widgets

#: Each chunk or partial block costs a widget, and the tail is resent on every frame. These sizes balance the two costs.
_MIN_CHUNK_CHARACTERS = 500
_LONG_BLOCK_CHARACTERS = 1000
#: Beyond this length a block is split even if the split is visible.
_MAX_TAIL_CHARACTERS = 4000
#: Checking the parse limit takes about a millisecond, so it is done once per this many characters.
_PARSE_LIMIT_CHECK_CHARACTERS = 2000
_THOUGHT_PREVIEW_CHARACTERS = 500
#: Adding a child resends the whole list of children, so a full container gets a nested container as its last child.
_MAX_CONTAINER_CHILDREN = 12
#: The frontend acknowledges the removal of this many replaced tail widgets at a time, after which they are reused.
_TAIL_BATCH_SIZE = 8
#: A triple-quoted string or a /* comment */. Groups 1 and 3 open it, and groups 2 and 4 are empty while it is open.
_STRING_OR_COMMENT_PATTERN = re.compile(r"""(?s)(\"\"\"|''').*?(\1|\Z)|(/\*)\s.*?(\*/|\Z)""")
_PAIRED_DELIMITERS = ("**", "*", "`", "$", "~~")
#: A table at the end of the text whose first body row is incomplete.
_INCOMPLETE_TABLE_PATTERN = re.compile(r"(?m)(?<!\|\n)^\|.*(\n[|:\s-]*(\n\|.*)?)?\Z")


@dataclass
class RenderedChunks:
    """The HTML for one frame, in display order. `finished_html` replaces the partial blocks of earlier frames."""

    finished_html: str = ""
    partial_blocks: list[str] = field(default_factory=list)
    tail_html: str = ""
    #: Whether `partial_blocks` is plain text beyond the Markdown parse limit, which is never replaced.
    exceeds_parse_limit: bool = False


class MarkdownChunker:
    """Divides one growing Markdown text into chunks, partial blocks and a tail."""

    def __init__(self) -> None:
        #: Offsets in the whole text: the end of what has been processed, and the end of the last chunk.
        self._processed_length = 0
        self._finished_length = 0
        #: The text after the last chunk, and the length of its prefix that has been emitted as partial blocks.
        self._pending_text = ""
        self._partial_length = 0
        # The state with which the rest of a split block is parsed.
        #: The lines to repeat before it: a code fence, or a table's header and first row.
        self._block_prefix = ""
        #: The delimiter of the string or comment inside which the code continues.
        self._open_delimiter = ""
        #: The number at which an ordered list continues, or 0 to use the number in the text.
        self._list_start = 0
        self._is_past_parse_limit = False

    def split_text(self, text: str, *, is_final: bool = False) -> RenderedChunks:
        """Return the HTML that is new since the last call, and the current tail.

        `text` is the whole text so far. Its last few characters may differ from those of the previous call.
        """
        if self._is_past_parse_limit or (len(text) > markdown.MAX_PARSED_DELIMITERS and self._check_parse_limit(text)):
            return self._render_overflow(text)
        self._pending_text = text[self._finished_length :]
        self._processed_length = len(text)
        if is_final:
            return RenderedChunks(self._finish_chunk(len(self._pending_text)))
        chunks = RenderedChunks()
        tokens = self._parse_tail(self._tail_text)
        if chunk_end := self._find_chunk_end(tokens):
            chunks.finished_html = self._finish_chunk(chunk_end)
            tokens = self._parse_tail(self._pending_text)
        if len(self._tail_text) > _LONG_BLOCK_CHARACTERS and (partial_block := self._split_long_block(tokens)):
            chunks.partial_blocks.append(partial_block)
            tokens = self._parse_tail(self._tail_text)
        chunks.tail_html = self._render_tokens(self._drop_incomplete_table(tokens), "")
        return chunks

    @property
    def _tail_text(self) -> str:
        return self._pending_text[self._partial_length :]

    def _check_parse_limit(self, text: str) -> bool:
        """Return True if a check is due and `text` exceeds the Markdown parse limit."""
        is_due = self._processed_length // _PARSE_LIMIT_CHECK_CHARACTERS != len(text) // _PARSE_LIMIT_CHECK_CHARACTERS
        return is_due and bool(markdown.split_at_parse_limit(text)[1])

    def _render_overflow(self, text: str) -> RenderedChunks:
        """Finish the text up to the parse limit once, and render what follows as preformatted text."""
        finished_html = ""
        if not self._is_past_parse_limit:
            end = max(len(markdown.split_at_parse_limit(text)[0]), self._processed_length)
            self._pending_text = text[self._finished_length : end]
            finished_html = self._finish_chunk(len(self._pending_text))
            self._processed_length = end
            self._is_past_parse_limit = True
        overflow_html = f"<pre>{markdown.escape_code(text[self._processed_length :])}</pre>"
        if len(overflow_html) < _MAX_TAIL_CHARACTERS:
            return RenderedChunks(finished_html, [], overflow_html)
        self._processed_length = len(text)
        return RenderedChunks(finished_html, [overflow_html], exceeds_parse_limit=True)

    def _parse_tail(self, text: str) -> list[Token]:
        """Parse `text`, as the continuation of the split block if there is one."""
        tokens = markdown.parse(self._block_prefix + text)
        if tokens and self._partial_length:
            tokens[0].meta["opened"] = self._open_delimiter
            if self._list_start:
                tokens[0].attrSet("start", self._list_start)
        return tokens

    def _render_tokens(self, tokens: list[Token], css_class: str) -> str:
        classes = f"{css_class} ag-continuation" if self._partial_length else css_class
        html = markdown.render(tokens)
        return f"<div class='ag-fragment {classes}'>{html}</div>" if classes else html

    def _finish_chunk(self, end: int) -> str:
        """Consume `_pending_text[:end]`, and return its HTML."""
        chunk_text = self._pending_text[:end]
        self._pending_text = self._pending_text[end:]
        self._finished_length += end
        self._partial_length = 0
        self._block_prefix = ""
        self._open_delimiter = ""
        self._list_start = 0
        return markdown.to_html(chunk_text)

    def _find_chunk_end(self, tokens: list[Token]) -> int:
        """Return the offset in `_pending_text` at which the complete blocks end, or 0 if no chunk is due."""
        block_indices = [index for index, token in enumerate(tokens) if token.level == 0 and token.map]
        if len(block_indices) < 2:
            return 0
        last_block_index = block_indices[-1]
        end = self._get_token_offset(tokens[last_block_index])
        last_block = self._pending_text[end:]
        if "\n" not in last_block and len(last_block) < 8:  # It may still become the next item of a preceding list.
            return 0
        # Code blocks get their buttons only in a chunk, so a code block ends a chunk of any size.
        has_code_block = any(token.type == "fence" for token in tokens[:last_block_index])
        return end if has_code_block or len(self._pending_text) > _MIN_CHUNK_CHARACTERS else 0

    def _get_token_offset(self, token: Token) -> int:
        """Return the offset in `_pending_text` of the line on which `token` starts."""
        line_index = (token.map or [0])[0] - self._block_prefix.count("\n")
        return len(self._pending_text) - len(self._tail_text.split("\n", line_index)[-1])

    def _split_long_block(self, tokens: list[Token]) -> str:
        """Consume the start of the tail and return it as a partial block, or return "" if it cannot be split yet."""
        tail = self._tail_text
        block_type = tokens[0].type if tokens else ""
        lines = (self._block_prefix + tail).lstrip("\n").splitlines(keepends=True)
        items = [token for token in tokens if token.level == 1 and token.type == "list_item_open"]
        block_prefix = ""
        open_delimiter = ""
        list_start = 0
        split_offset = 0
        if len(items) > 2:
            split_offset = self._get_token_offset(items[-2]) - self._partial_length
            if items[-2].info and items[-2].info == items[-3].info:  # Every item has the same number, as in 1. 1. 1.
                list_start = int(tokens[0].attrGet("start") or 1) + len(items) - 2
        elif block_type == "fence":
            block_prefix = lines[0]
            # The last complete line stays in the tail, since it may be the closing fence.
            split_offset = tail.rfind("\n", 0, tail.rfind("\n")) + 1
            matches = list(_STRING_OR_COMMENT_PATTERN.finditer(self._open_delimiter + tail[:split_offset]))
            if matches and not (matches[-1][2] or matches[-1][4]):
                open_delimiter = matches[-1][1] or matches[-1][3]
        elif block_type == "table_open" and len(lines) > 6:
            # The header and the first row set the column widths, so each continuation repeats them, hidden.
            block_prefix = "".join(lines[:3])
            # One or two lines stay in the tail, whichever keeps the parity of the row stripes.
            split_offset = len(tail) - len("".join(lines[-1 - len(lines) % 2 :]))
        elif block_type == "paragraph_open":
            split_offset = _find_paragraph_split(tail)
        # A first partial block must have more than its leading blank lines and `block_prefix`.
        min_offset = 0 if self._partial_length else len(block_prefix) + len(tail) - len(tail.lstrip("\n"))
        if split_offset <= min_offset:
            if len(tail) < _MAX_TAIL_CHARACTERS:
                return ""
            split_offset = len(tail)
        html = self._render_tokens(self._parse_tail(tail[:split_offset]), "ag-incomplete")
        self._partial_length += split_offset
        self._block_prefix = block_prefix
        self._open_delimiter = open_delimiter
        self._list_start = list_start
        return html

    def _drop_incomplete_table(self, tokens: list[Token]) -> list[Token]:
        """Omit a trailing table until its first row, which sets the column widths, is complete."""
        tail = self._tail_text
        if "|" not in tail or self._partial_length or (tokens and tokens[-1].type == "fence"):
            return tokens
        match = _INCOMPLETE_TABLE_PATTERN.search(tail)
        return self._parse_tail(tail[: match.start()]) if match else tokens


def _find_paragraph_split(text: str) -> int:
    """Return a late offset at the start of a word that is outside any emphasis, code, link or math, or 0 if none."""
    # A space before a letter, or a CJK full stop or comma before a word character.
    boundaries = list(re.finditer(r" (?=[^\W\d_])|[\u3002\uff0c](?=\w)", text[: len(text) - 100]))
    for match in reversed(boundaries[-40:]):
        prefix = text[: match.end()]
        has_balanced_brackets = prefix.count("[") + prefix.count("(") == prefix.count("]") + prefix.count(")")
        if has_balanced_brackets and all(prefix.count(delimiter) % 2 == 0 for delimiter in _PAIRED_DELIMITERS):
            return match.end()
    return 0


class StreamingView:
    """Displays a running turn's steps, with one widget for each chunk or partial block and one for the tail.

    The tail widgets rotate, so that a single comm message both adds a chunk and replaces the tail. No frame
    therefore duplicates or omits text.
    """

    def __init__(
        self,
        group: widgets.WidgetGroup,
        turn_id: str,
        credentials: Credentials,
        wait_for_removal: Callable[[list[str]], object],
    ) -> None:
        """`wait_for_removal` blocks until the frontend no longer displays the widgets with the given model ids."""
        self._wait_for_removal = wait_for_removal
        self._group = group
        self._turn_id = turn_id
        self._credentials = credentials
        self._tail = group.create_html(typeset_math=True)
        self._replaced_tails: list[Any] = []
        self._spare_tails: deque[Any] = deque()
        self.widget = group.create_column(classes=("ag-stream", widgets.RENDERED_HTML_CLASS, "jp-RenderedMarkdown"))
        self.reset_to_step(0)

    def reset_to_step(self, step_index: int) -> None:
        """Clear the view, and ignore the steps before `step_index` from now on."""
        #: The first step that is not yet completely rendered as chunks.
        self._current_step_index = step_index
        self._chunker: MarkdownChunker | None = None
        self._container = self.widget
        #: The container and child index of the open block's first partial block.
        self._partial_blocks_start: tuple[Any, int] | None = None
        self._tail.value = ""
        self._container.children = (self._tail,)

    def render_steps(self, steps: Sequence[Step]) -> None:
        """Render one frame. `steps` is all of the turn's steps so far."""
        chunks = RenderedChunks()
        for index in range(self._current_step_index, len(steps)):
            step = steps[index]
            key = f"{self._turn_id}-{index}"
            is_current = index == self._current_step_index
            has_ended = step.has_ended  # Read once, since another thread may end the step during this iteration.
            if is_current and step.source == "MODEL" and not step.tool and not step.is_rejected:
                self._render_reply(step, key, has_ended, chunks)
            elif step.status != "WAITING_FOR_USER":
                chunks.tail_html += static_output.render_step(step, key, markdown.to_html, self._credentials.redact)
            if is_current and has_ended:
                chunks = RenderedChunks("".join([chunks.finished_html, *chunks.partial_blocks, chunks.tail_html]))
                self._current_step_index = index + 1
                self._chunker = None
        self._update_widgets(chunks)

    def _render_reply(self, step: Step, key: str, has_ended: bool, chunks: RenderedChunks) -> None:
        """Add the new HTML of the reply `step` to `chunks`. Until the reply has text, that is its latest thoughts."""
        credentials = self._credentials
        if self._chunker is None:
            if not step.content and not has_ended:
                thoughts = credentials.redact_partial(step.thinking)[-_THOUGHT_PREVIEW_CHARACTERS:]
                html = markdown.to_html(thoughts, with_buttons=False)
                chunks.tail_html = f"<div class=ag-muted>Thinking…</div><div class=ag-thinking><div>{html}</div></div>"
                return
            thoughts = credentials.redact(step.thinking)
            chunks.finished_html += static_output.render_thoughts(thoughts, key, markdown.to_html)
            self._chunker = MarkdownChunker()
        text = credentials.redact(step.content) if has_ended else credentials.redact_partial(step.content)
        text = strip_control_codes(format_reply_markdown(text, is_streaming=not has_ended))
        new_chunks = self._chunker.split_text(text, is_final=has_ended)
        chunks.finished_html += new_chunks.finished_html
        chunks.partial_blocks = new_chunks.partial_blocks
        chunks.tail_html = new_chunks.tail_html
        chunks.exceeds_parse_limit = new_chunks.exceeds_parse_limit

    def _update_widgets(self, chunks: RenderedChunks) -> None:
        if not (chunks.finished_html or chunks.partial_blocks):
            self._tail.value = chunks.tail_html
            return
        # Replace the children of `container` from `start_index` on: the tail, or also the ended block's partial blocks.
        container = self._container
        start_index = len(container.children) - 1
        if chunks.finished_html and self._partial_blocks_start:
            container, start_index = self._partial_blocks_start
            self._partial_blocks_start = None
        self._replaced_tails.append(self._tail)
        if self._spare_tails:
            self._tail = self._spare_tails.popleft()
            self._tail.value = chunks.tail_html
        else:
            self._tail = self._group.create_html(chunks.tail_html, typeset_math=True)
        new_children = [
            self._group.create_html(html, typeset_math=True)
            for html in (chunks.finished_html, *chunks.partial_blocks)
            if html
        ]
        new_children.append(self._tail)
        self._container = container
        if start_index >= _MAX_CONTAINER_CHILDREN:
            self._container = self._group.create_column(*new_children)
            new_children = [self._container]
        container.children = (*container.children[:start_index], *new_children)
        if chunks.partial_blocks and not self._partial_blocks_start and not chunks.exceeds_parse_limit:
            first_partial_index = len(self._container.children) - 1 - len(chunks.partial_blocks)
            self._partial_blocks_start = (self._container, first_partial_index)
        if len(self._replaced_tails) == _TAIL_BATCH_SIZE:
            model_ids = [tail.model_id for tail in self._replaced_tails]
            threading.Thread(target=self._release_tails, args=(self._replaced_tails, model_ids), daemon=True).start()
            self._replaced_tails = []

    def _release_tails(self, tails: list[Any], model_ids: list[str]) -> None:
        """Make `tails` available for reuse, once a new value can no longer appear at their old positions."""
        self._wait_for_removal(model_ids)
        self._spare_tails.extend(tails)
