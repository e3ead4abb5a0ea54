"""The markdown-it parser: CommonMark with tables and math, and without the rules that drop text.

Each inline or block rule returns whether it matched. With `silent`, it emits no tokens.
"""

import functools
import re
from collections.abc import Callable

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, blockquote, heading, list_block, paragraph
from markdown_it.rules_core import StateCore, inline, text_join
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token

from agsdk_notebook.markdown import math, tables

_BlockRule = Callable[[StateBlock, int, int, bool], bool]
_MAX_NESTING_LEVEL = 60
#: A longer paragraph is displayed verbatim, because inline parsing can take seconds.
_MAX_PARAGRAPH_CHARACTERS = 20_000
_OPENING_BRACKETS = re.compile(r"(?:!?\[)+(?=(?:!?\[){2})|!?\[")
_LINK = re.compile(r"!?\[(?:\\.|[^\[\]]|\[[^\[\]]{0,300}\]){0,300}+\]\(", re.DOTALL)
_LITERAL_SYMBOL = re.compile(
    r"(?<=[A-Za-z0-9)\]\u0391-\u03c9])(?:\*(?=[A-Za-z0-9(\u0391-\u03c9])|\*\*(?=[0-9]))"  # 2*3*4, x**2
    r"|(?<=[^\W_])\*(?=[0-9])|(?<=\w\()\*\*(?=\w+\))"  # 价格*2, f(**options)
    r"|(?<![^\s(/_])\*(?=[),]|\.\w)|(?<![^\s(/])\*\*/\*|(?<=/)(?:\*\*?(?=/)|_+)|_+(?=/)"  # COUNT(*), *.csv, /_a_/
    r"|(?<=\.)\*(?=[A-Za-z0-9])|(?<=\(\.)\*"  # .*name, (.*)
    r"|(?<!\w)__[a-z]\w*?__(?!\w)|(?<=[\w\])])\[(?=[^\]]{0,100}\]\((?!https?:))"  # __init__, f[0](x)
)
#: Asterisks after a word can only close bold text. Outside it they are literal, as in 10**-3 or r = .45**.
_TRAILING_ASTERISKS = re.compile(r"(?<=[A-Za-z0-9)\]])\*\*+(?![^\x00-\x7f])")
#: Line prefixes that start no block quote, heading or list, as in ">90% of rows", "# of rows" and "+ 300".
LITERAL_LINE_PREFIX_PATTERN = re.compile(r">(?:=|\$?\d)|# of |\+ +[\d$]|(?<=[-*] )\+ ")
_BACKSLASH_SEQUENCE = re.compile(r"\\\S")
_LINE_BREAK = re.compile(r"(?i)<br ?/?>|\n(?=\[\^?\w+\]:? )")


def _parse_unmatched_brackets(state: StateInline, silent: bool) -> bool:
    """Consume opening brackets that start no link. On a long run of them, markdown-it's link rule takes seconds."""
    match = _OPENING_BRACKETS.match(state.src, state.pos, state.posMax)
    return bool(match and not _LINK.match(state.src, state.pos, state.posMax) and _consume_text(state, match, silent))


def _parse_literal_symbols(state: StateInline, silent: bool) -> bool:
    """Consume the symbols of arithmetic, code and paths as text, before another rule treats them as markup."""
    source = state.src
    position = state.pos
    match = _LITERAL_SYMBOL.match(source, position, state.posMax)
    if source[position] == "*" and _is_after_italic_word(state):
        return False
    if source[position] == "*" and not match and not _is_in_bold(state):
        match = _TRAILING_ASTERISKS.match(source, position, state.posMax)
    elif source[position] == "\\":
        # In a word such as C:\data\_old, a backslash is not an escape.
        word_start = re.split(r"\s", source[max(position - 80, 0) : position])[-1]
        word_end = source[position : position + 80].split()[0]
        is_literal = re.search(r"\\[A-Za-z]", word_start + word_end)
        match = _BACKSLASH_SEQUENCE.match(source, position, state.posMax) if is_literal else None
    return bool(match and _consume_text(state, match, silent))


def _parse_emphasis(state: StateInline, silent: bool) -> bool:
    """Parse emphasis, and also accept `**` next to punctuation with no space, as in Chinese text."""
    start = state.pos
    is_closing = _is_in_bold(state)
    if not emphasis.tokenize(state, silent):
        return False
    inner_character = state.src[start - 1] if is_closing else state.src[state.pos : state.pos + 1]
    if state.src[start : state.pos] == "**" and inner_character.strip():
        for delimiter in state.delimiters[-2:]:
            delimiter.open = not is_closing
            delimiter.close = is_closing
    return True


def _is_after_italic_word(state: StateInline) -> bool:
    """Return whether the text so far ends with an opening `*` and one word, as in *t*(28)."""
    if not (state.delimiters and state.pending.isalpha()):
        return False
    delimiter = state.delimiters[-1]
    is_opening = delimiter.marker == ord("*") and delimiter.length == 1 and delimiter.open and not delimiter.close
    return is_opening and delimiter.token == len(state.tokens) - 1


def _is_in_bold(state: StateInline) -> bool:
    """Return whether the latest `**` among the last 20 delimiters opens bold text."""
    for delimiter in reversed(state.delimiters[-20:]):
        if delimiter.marker == ord("*") and delimiter.length > 1:
            return bool(delimiter.open)
    return False


def _consume_text(state: StateInline, match: re.Match[str], silent: bool) -> bool:
    """Advance past `match`, emit it as literal text, and return True."""
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True


def _parse_line_break(state: StateInline, silent: bool) -> bool:
    """Parse `<br>`, or the newline before a citation such as "[2]: …", as a hard break.

    `<br>` is the only HTML tag that is supported, because a table cell has no other line break.
    """
    match = _LINE_BREAK.match(state.src, state.pos, state.posMax)
    if not match:
        return False
    if not silent:
        state.push("hardbreak", "br", 0)
    state.pos = match.end()
    return True


def _skip_literal_lines(rule: _BlockRule) -> _BlockRule:
    """Wrap `rule` so that it does not match a line that starts with LITERAL_LINE_PREFIX_PATTERN."""

    def apply_rule(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
        start = state.bMarks[start_line] + state.tShift[start_line]
        return not LITERAL_LINE_PREFIX_PATTERN.match(state.src, start) and rule(state, start_line, end_line, silent)

    return apply_rule


def _parse_deeply_nested_block(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a block at _MAX_NESTING_LEVEL as a paragraph. At `maxNesting`, markdown-it would drop the rest."""
    return state.level >= _MAX_NESTING_LEVEL and paragraph(state, start_line, end_line, silent)


def _skip_long_paragraphs(state: StateCore) -> None:
    """Exclude each paragraph that is longer than _MAX_PARAGRAPH_CHARACTERS from inline parsing."""
    for token in state.tokens:
        if token.type == "inline" and len(token.content) > _MAX_PARAGRAPH_CHARACTERS:
            token.children = [Token("text", "", 0, content=token.content)]
            token.content = ""


def _parse_inline_tokens(state: StateCore) -> None:
    """Set the children of each inline token. Equal texts share their children, which must not be modified."""
    for token in state.tokens:
        if token.type == "inline" and not token.children:
            token.children = _parse_inline_text(token.content)


@functools.lru_cache(maxsize=1024)
def _parse_inline_text(text: str) -> list[Token] | None:
    """Return the tokens of `text`. A streamed answer needs them for the tail, for a chunk and for the saved output."""
    state = StateCore("", parser, {}, [Token("inline", "", 0, content=text)])
    inline(state)
    text_join(state)
    return state.tokens[0].children


def _normalize_lists(state: StateCore) -> None:
    """Keep each item's written number unless all are equal, and make its spacing independent of later items."""
    # Maps a nesting level to the last displayed number, and the number that all items so far share, if any.
    numbering: dict[int, tuple[int, int | None]] = {}
    tokens = state.tokens
    for index, token in enumerate(tokens):
        if token.type == "ordered_list_open":
            numbering.pop(token.level + 1, None)
        elif token.type == "list_item_open" and token.info:
            number = int(token.info)
            previous_number, repeated_number = numbering.get(token.level, (number - 1, number))
            if number not in (repeated_number, previous_number + 1):
                token.attrSet("value", number)
            numbering[token.level] = (previous_number + 1, number) if number == repeated_number else (number, None)
        elif token.type == "paragraph_open" and token.level:
            is_first = tokens[index - 1].type == "list_item_open"
            token.hidden = is_first
            tokens[index + 2].hidden = is_first  # The matching paragraph_close.
            if not is_first and tokens[index - 1].type != "blockquote_open":
                token.attrSet("style", "margin:0.5em 0")


# The "reference" rule would drop a link definition that is never cited. The "lheading" rule would turn the text
# above a horizontal rule into a heading.
parser = MarkdownIt("commonmark", {"html": False, "maxNesting": _MAX_NESTING_LEVEL + 10})
parser.enable("strikethrough").disable(["reference", "lheading"])
parser.inline.ruler.before("newline", "line_break", _parse_line_break)
parser.inline.ruler.before("escape", "math", math.parse_inline_math)
parser.inline.ruler.before("escape", "literal_symbols", _parse_literal_symbols)
parser.inline.ruler.at("emphasis", _parse_emphasis)
parser.inline.ruler.before("link", "unmatched_brackets", _parse_unmatched_brackets)
parser.block.ruler.at("blockquote", _skip_literal_lines(blockquote), {"alt": ["paragraph", "blockquote", "list"]})
parser.block.ruler.at("list", _skip_literal_lines(list_block), {"alt": ["paragraph", "blockquote"]})
parser.block.ruler.at("heading", _skip_literal_lines(heading), {"alt": ["paragraph", "blockquote"]})
parser.block.ruler.before("code", "deep_nesting", _parse_deeply_nested_block)
parser.block.ruler.before("fence", "math", math.parse_math_block, {"alt": ["paragraph"]})
parser.block.ruler.after("heading", "tables", tables.parse_table_block, {"alt": ["paragraph"]})
parser.core.ruler.after("block", "long_paragraphs", _skip_long_paragraphs)
parser.core.ruler.after("block", "lists", _normalize_lists)
parser.core.ruler.at("inline", _parse_inline_tokens)
parser.core.ruler.disable("text_join")
