"""Escapes a block of Markdown in its source, so that it is inert and a person can still edit it."""

import re
from collections.abc import Collection, Sequence
from urllib.parse import quote

from markdown_it.token import Token

from agsdk_notebook.markdown import math
from agsdk_notebook.markdown.escaping import escape, escape_code
from agsdk_notebook.markdown.renderer import parse_link

#: Jupyter's Markdown parser removes one backslash, and MathJax the other.
JUPYTER_DOLLAR = r"\\$"
#: The alternatives are: text that needs no escape; punctuation to precede with a backslash; and characters to write as
#: entities, because a frontend that links a bare URL includes a following backslash in the link.
_SPECIAL_TEXT = re.compile(
    r"(?P<literal>\[[\w ,.^'-]*\](?![(:\[])|(?<=[^\W_])_(?=[^\W_])|(?<= )[*<](?= )|~(?!.*~)(?=\d))"
    r"|(?P<punctuation>[*_~\[\]])"
    r"|[<`$]|&(?=#?\w+;)|@(?=@)|\\(?![A-Za-z0-9])|\\(?=begin|ref|eqref)"
)
#: The text before the character that would start another block at the start of a line.
_BLOCK_MARKER_PREFIX = re.compile(r"\d+(?=[.)](?: |$))|(?=[>|]|[#+:=-]+(?:[ |]|$))")
#: Code that a frontend could read as math or as two table cells, which would expose its content as markup.
_AMBIGUOUS_CODE = re.compile(r"`|\\[\\(\[]|\\begin|@@|^ | $|\|.*[<\[]|[<\[].*\|")
_ENDS_IN_URL = re.compile(r"(?:://|www\.)\S*\Z")
_URL_PUNCTUATION = "%/:?#&=+,;@!"
_ACTIVE_SYNTAX = re.compile(r"[<\\]|\][(:]")


def escape_block(source: str, block: Sequence[Token], trusted_texts: Collection[str], dollar: str) -> str | None:
    """Return `source` with its inline text escaped, or None if only HTML can represent `block` safely.

    Args:
        source: The Markdown of one top-level block.
        block: Its tokens.
        trusted_texts: The paragraphs, list items and table cells to leave unchanged.
        dollar: The replacement for a literal dollar sign that could pair with another.
    """
    # The frontend would renumber a list with explicit values, and drop the extra cells of an irregular table.
    if not source or any(token.attrGet("value") or not token.meta.get("is_regular", True) for token in block):
        return None
    if block[0].type == "math":
        return math.render_math(block[0].content, "$$")
    # Parsers disagree on where nested code ends, so it must be inert as text too.
    has_verbatim_text = any(token.type in ("fence", "code_block", "math") for token in block)
    if has_verbatim_text and (not block[0].nesting or _ACTIVE_SYNTAX.search(source)):
        return None
    first_line = (block[0].map or [0])[0]
    remainder = source
    result = ""
    for token in block:
        if token.type != "inline" or not token.children:
            continue
        start_line = token.map[0] - first_line if token.map else 0
        line_offset = len(remainder) - len(source.split("\n", start_line)[-1])
        pattern = r"\s*\n[\s>]*".join(re.escape(line.strip()) for line in token.content.split("\n"))
        match = re.compile(pattern).search(remainder, max(line_offset, 0))
        if not (token.content and match):
            return None
        result += remainder[: match.start()]
        if token.content in trusted_texts:
            result += match[0]
        else:
            text = _write_inline(token.children, dollar if source.count("$") > 1 else "$")
            if not token.map:  # Only a table cell has no line numbers.
                text = re.sub(r"\\?\|", r"\\|", text)
            indent = re.sub(r"[^>\s]", " ", result.rpartition("\n")[2])
            result += text.replace("\n", f"\n{indent}")
        remainder = remainder[match.end() :]
    return result + remainder


def _write_inline(tokens: Sequence[Token], dollar: str) -> str:
    """Return the Markdown of inline `tokens`. An image becomes a link, and an unsafe link becomes text."""
    text = ""
    link_end = ""
    for token in tokens:
        if token.type == "text":
            escaped = _escape_text(token.content, dollar)
            if text[-1:] in ("", "\n") and (prefix := _BLOCK_MARKER_PREFIX.match(escaped)):
                escaped = f"{prefix[0]}\\{escaped[prefix.end() :]}"
            text += escaped
        elif token.type == "code_inline":
            is_ambiguous = _AMBIGUOUS_CODE.search(token.content) or _ENDS_IN_URL.search(text) or text.endswith("`")
            text += f"<code>{escape_code(token.content)}</code>" if is_ambiguous else f"`{token.content}`"
        elif token.type == "math":
            text += math.render_math(token.content, token.markup)
        elif token.type in ("link_open", "image"):
            url, details = parse_link(token)
            # An exclamation mark would turn the link into an image.
            text = re.sub(r"!\Z", "&#33;", text)
            text += "[" if url else ""
            end = (f"]({quote(url, safe=_URL_PUNCTUATION)})" if url else "") + _escape_text(details, dollar)
            if token.type == "image":
                text += _escape_text(f"image: {token.content}", dollar) + end
            else:
                link_end = end
        else:
            text += {"link_close": link_end, "softbreak": "\n", "hardbreak": "<br>"}.get(token.type, token.markup)
    return text


def _escape_text(text: str, dollar: str) -> str:
    def escape_match(match: re.Match[str]) -> str:
        if match["literal"]:
            return match[0]
        if match["punctuation"]:
            return f"\\{match[0]}"
        return dollar if match[0] == "$" else escape(match[0])

    return _SPECIAL_TEXT.sub(escape_match, text.replace("\n", " "))
