"""Safe rendering of a model's Markdown that preserves every word and symbol.

Jupyter does not sanitize a trusted notebook, and the frontend's parser differs from this one. So a saved block that
the two could parse differently is written as HTML in which no character can start markup.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from markdown_it.token import Token

from agsdk_notebook.markdown.editable import JUPYTER_DOLLAR, escape_block
from agsdk_notebook.markdown.escaping import escape, escape_code, render_notice
from agsdk_notebook.markdown.parser import LITERAL_LINE_PREFIX_PATTERN, parser
from agsdk_notebook.markdown.renderer import CODE_BUTTONS_STYLE, COPY_BUTTON_HTML, SafeHtmlRenderer
from agsdk_notebook.text import strip_control_codes

__all__ = [
    "CODE_BUTTONS_STYLE",
    "COPY_BUTTON_HTML",
    "escape",
    "escape_code",
    "parse",
    "render",
    "render_notice",
    "to_cell_source",
    "to_html",
    "to_plain_text",
    "to_single_line_text",
    "to_static_markdown",
]

#: Text beyond either limit is displayed verbatim, because parsing it would delay a kernel interrupt.
MAX_PARSED_CHARACTERS = 150_000
MAX_PARSED_DELIMITERS = 30_000
_DELIMITER = re.compile(r"[\n*_`\[$\\|>]")
#: Inline code, emphasis or an underscore inside a word, in a form that all parsers treat alike.
_SIMPLE_SPAN = re.compile(
    r"(?<![^\s(])(`[^`<\n$\\@|]+`|(\*\*?)[^\W_][\w ,.:%'-]*(?<! )\2)(?![^\s.,;:!?)])|(?<=[^\W_])_(?=[^\W_])"
)
#: Syntax that could be unsafe, or that the frontend could parse differently.
_AMBIGUOUS_SYNTAX = re.compile(
    rf"[<\[$\\&~*_`@\t]|://|www\.|  \n|^\s|(?:^|\n *|[-.)>] )(?:{LITERAL_LINE_PREFIX_PATTERN.pattern})"
)
_SIMPLE_BLOCK_PATTERNS = {
    "paragraph_open": re.compile(r"[^|\n]*(\n[^\W\d_][^|\n]*)*"),
    "heading_open": re.compile(r".*[^#]"),
    "bullet_list_open": re.compile(r"(- [^\W\d][^|\n]*\n?)+"),
}
_PLAIN_TEXT_SUFFIXES = (
    dict.fromkeys(("paragraph_close", "heading_close", "math"), "\n\n")
    | dict.fromkeys(("tr_close", "table_close", "fence", "bullet_list_close", "ordered_list_close"), "\n")
    | dict.fromkeys(("th_close", "td_close"), " | ")
)
_renderer = SafeHtmlRenderer()


def parse(text: str) -> list[Token]:
    """Parse `text` into markdown-it tokens. Text beyond the parse limit becomes one code block."""
    head, remainder = split_at_parse_limit(strip_control_codes(text))
    tokens = parser.parse(head)
    if remainder:
        tokens.append(Token("fence", "code", 0, content=remainder, block=True))
    return tokens


def split_at_parse_limit(text: str) -> tuple[str, str]:
    """Return the part of `text` to parse and the remainder, split at a line break if one is near the limit."""
    end = min(len(text), MAX_PARSED_CHARACTERS)
    if end > MAX_PARSED_DELIMITERS:
        delimiters = enumerate(_DELIMITER.finditer(text, 0, end))
        end = next((match.start() for index, match in delimiters if index == MAX_PARSED_DELIMITERS), end)
    if end < len(text):
        end = text.rfind("\n", end // 2, end) + 1 or end
    return text[:end], text[end:]


def render(tokens: Sequence[Token], *, is_static: bool = False, with_buttons: bool = False) -> str:
    """Render `tokens` as safe HTML.

    With `is_static`, code stays fenced for the frontend to highlight. `with_buttons` adds buttons to code blocks.
    """
    return _renderer.render(tokens, parser.options, {"is_static": is_static, "with_buttons": with_buttons})


def to_html(text: str, *, with_buttons: bool = True) -> str:
    """Convert the Markdown `text` to safe HTML with highlighted code."""
    return render(parse(text), with_buttons=with_buttons)


def to_static_markdown(text: str) -> str:
    """Return safe Markdown for a saved output. The frontend renders it to look like the result of `to_html`."""
    return _join_blocks(
        source if _is_portable(source, block) else render(block, is_static=True, with_buttons=True)
        for source, block in _split_blocks(text)
    )


def to_cell_source(text: str, trusted_source: str = "", *, dollar: str = JUPYTER_DOLLAR) -> str:
    """Return safe, editable source for a Markdown cell.

    A block, list item or table cell that is also in `trusted_source` is unchanged. `dollar` replaces each literal
    dollar sign that could start math.
    """
    trusted_blocks = {source for source, _ in _split_blocks(trusted_source) if source}
    # An opening tag would apply to the untrusted text after it.
    trusted_texts = {token.content for token in parse(trusted_source) if token.children and "<" not in token.content}
    return _join_blocks(
        source
        if source in trusted_blocks
        else escape_block(source, block, trusted_texts, dollar) or render(block, is_static=True)
        for source, block in _split_blocks(text)
    )


def to_plain_text(text: str) -> str:
    """Convert the Markdown `text` to plain text, keeping its line breaks and link URLs."""
    fragments = []
    for token in parse(text):
        if token.type == "list_item_open":
            indent = "  " * (token.level // 2)
            marker = token.info + token.markup if token.info else "-"
            fragments.append(f"{indent}{marker} ")
        elif token.type == "inline":
            fragments += _render_inline_as_text(token.children or ())
        else:
            suffix = _PLAIN_TEXT_SUFFIXES.get(token.type, "")
            # A hidden paragraph is a list item's first, and ends with one newline instead of two.
            fragments += [token.content, suffix[1:] if token.hidden else suffix]
    return "".join(fragments).replace(" | \n", "\n").strip()


def to_single_line_text(text: str) -> str:
    """Convert the Markdown `text` to plain text on one line."""
    return " ".join(to_plain_text(text).split())


def add_button_style(markup: str) -> str:
    """Prepend CODE_BUTTONS_STYLE if `markup` has code buttons, for an output without this package's stylesheet."""
    return f"{CODE_BUTTONS_STYLE}\n\n{markup}" if COPY_BUTTON_HTML in markup else markup


def _render_inline_as_text(tokens: Sequence[Token]) -> Iterator[str]:
    """Yield the text of inline `tokens`, with the URL of each link or image after it in parentheses."""
    link_suffix = ""
    for token in tokens:
        if token.type == "link_open" and token.markup != "autolink":
            link_suffix = f" ({token.attrGet('href')})"
        elif token.type == "link_close":
            yield link_suffix
            link_suffix = ""
        yield "\n" if token.type in ("softbreak", "hardbreak") else token.content
        if token.type == "image" and not (url := str(token.attrGet("src"))).startswith("data:"):
            yield f" ({url})"


def _join_blocks(blocks: Iterable[str]) -> str:
    return "\n\n".join(block.strip("\n") for block in blocks)


def _split_blocks(text: str) -> Iterator[tuple[str, list[Token]]]:
    """Yield the source and the tokens of each top-level block. The source is empty beyond the parse limit."""
    tokens = parse(text)
    lines = strip_control_codes(text[:MAX_PARSED_CHARACTERS]).split("\n")
    starts = [index for index, token in enumerate(tokens) if token.level == 0 and token.nesting >= 0]
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=False):
        start_line, end_line = tokens[start].map or (0, 0)
        yield "\n".join(lines[start_line:end_line]).rstrip("\n"), tokens[start:end]


def _is_portable(source: str, block: Sequence[Token]) -> bool:
    """Return whether `source` is safe and every Markdown parser renders it the same way."""
    pattern = _SIMPLE_BLOCK_PATTERNS.get(block[0].type)
    masked_source = source.replace("*", "x").replace("`", "x")
    if not (source and pattern and pattern.fullmatch(masked_source)):
        return False
    if any(token.type in ("fence", "code_block") or token.attrGet("value") for token in block):
        return False
    return not _AMBIGUOUS_SYNTAX.search(_SIMPLE_SPAN.sub("x", re.sub(r"(?m)^\* ", "- ", source)))
