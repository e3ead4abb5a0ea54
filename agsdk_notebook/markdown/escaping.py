"""Escaping that keeps text literal in HTML, Markdown and MathJax."""

import re

from agsdk_notebook.text import strip_control_codes

#: The ampersand comes first, because every other entity contains one.
_ENTITIES = {"&": "&amp;", "<": "&lt;"} | {character: f"&#{ord(character)};" for character in '>"[`$\\~@\n'}
_ENTITY_CHARACTER = re.compile(f"[{re.escape(''.join(_ENTITIES))}]")


def escape(text: str) -> str:
    """Escape `text` for an element's content, so that it starts no HTML, link, code or math."""
    if _is_literal(text):
        return text
    text = escape_code(text)
    # MathJax does not pair delimiters across elements, so a <span> keeps each one literal.
    for character in "$\\":
        text = text.replace(_ENTITIES[character], f"<span>{_ENTITIES[character]}</span>")
    return text


def escape_code(text: str) -> str:
    """Escape `text` for an attribute, or for an element that MathJax skips, such as <code>."""
    if _is_literal(text):
        return text
    text = strip_control_codes(text)
    # On a long text, this loop is several times faster than `str.translate`.
    for character, entity in _ENTITIES.items():
        text = text.replace(character, entity)
    return text


def _is_literal(text: str) -> bool:
    """Return True if escaping would not change `text`, as for most words and code tokens."""
    return text.isprintable() and not _ENTITY_CHARACTER.search(text)


def render_notice(text: str) -> str:
    """Render one of this package's messages as HTML, with the text between backticks as <code>."""
    segments = enumerate(text.split("`"))
    return "".join(
        f"<code>{escape_code(segment)}</code>" if index % 2 else escape(segment) for index, segment in segments
    )
