"""The notebook outline that `read_notebook` returns: truncated sources and outputs, and a summary of the variables.

The model reads the outline, so every literal and limit in this module is part of cache keys and must not change.
"""

import ast
import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from IPython.core.inputtransformer2 import TransformerManager

from agsdk_notebook import magic_syntax
from agsdk_notebook.providers import tokens
from agsdk_notebook.text import pluralize
from agsdk_notebook.values.notebook_cells import CellText
from agsdk_notebook.values.render_context import RenderContext

_MARKER = "[…]"
_TARGET_TOKENS = 3800
#: Above this the earliest cells are omitted, because a tool result is truncated at 20,000 characters.
_MAX_CHARACTERS = 19_000
#: The (code cell, other cell, output) limits in characters, tried in order until the outline fits `_TARGET_TOKENS`.
_CHARACTER_LIMITS = [
    (2000, 1000, 600),
    (1000, 500, 400),
    (700, 300, 250),
    (500, 200, 140),
    (300, 120, 80),
    (120, 60, 40),
    (40, 30, 0),
]


class _FormattedEntry(NamedTuple):
    number: int
    text: str
    is_source_complete: bool
    is_output_complete: bool
    omitted_character_count: int


def build_outline(entries: Sequence[CellText], variable_summary: str, context: RenderContext) -> tuple[str, set[int]]:
    """Return the outline, and the numbers of the cells whose complete source it contains."""
    footer = f"\n\nVariables, as they are now:\n{variable_summary}" if variable_summary else ""
    entries = [replace(entry, output=_collapse_spaces(entry.output)) for entry in entries]
    for limits in _CHARACTER_LIMITS:
        blocks = [_format_entry(entry, *limits) for entry in entries]
        if tokens.estimate_text_tokens("\n".join(block.text for block in blocks) + footer) <= _TARGET_TOKENS:
            break
    first_index = len(blocks)
    character_count = len(footer)
    for block in reversed(blocks):
        character_count += len(block.text) + 1
        if character_count >= _MAX_CHARACTERS:
            break
        first_index -= 1
    blocks = blocks[first_index:]
    header = "The cells above the user's question." if entries else "There is no cell above the user's question."
    if first_index:
        header += f" Those before cell {entries[first_index].number} are left out."
    truncated_count = sum(not (block.is_source_complete and block.is_output_complete) for block in blocks)
    context.add_omission(first_index, "cell", total=len(entries))
    context.add_omission(sum(block.omitted_character_count for block in blocks), "character", "an outline is abridged")
    if truncated_count:
        header += (
            f" Of {pluralize(truncated_count, 'cell')} a part is left out, marked […]: "
            "call again with numbers to read it."
        )
    text = "\n".join([header, *(block.text for block in blocks)])
    return text + footer, {block.number for block in blocks if block.is_source_complete}


def _format_entry(entry: CellText, code_limit: int, text_limit: int, output_limit: int) -> _FormattedEntry:
    source = _truncate_at_boundary(entry.source, code_limit if entry.cell_type == "code" else text_limit)
    output = _truncate_at_boundary(entry.output, output_limit)
    omitted_count = len(entry.source) + len(entry.output) - len(source.removesuffix(_MARKER))
    text = f"[cell {entry.number}, {entry.cell_type}]\n{source}"
    if output and output_limit:
        text += f"\n[output]\n{output}"
        omitted_count -= len(output.removesuffix(_MARKER))
    return _FormattedEntry(entry.number, text, source == entry.source, output == entry.output, omitted_count)


def _collapse_spaces(text: str) -> str:
    """Remove the padding that aligns a table's columns, to save tokens."""
    return re.sub(r"(?m)^ +| +$", "", re.sub(r" {3,}", "  ", text))


def _truncate_at_boundary(text: str, max_characters: int) -> str:
    """Truncate `text` at a line break, or else at a space, since a partial number would mislead the model."""
    if len(text) <= max_characters + 20:
        return text
    prefix = text[:max_characters]
    prefix = prefix.rpartition("\n")[0] or prefix.rpartition(" ")[0]
    return f"{prefix} {_MARKER}".lstrip()


def find_variable_names(sources: Iterable[str]) -> list[str]:
    """Return the distinct names in `sources` that do not start with an underscore, in order of appearance."""
    names = (name for source in sources for name in _iter_names(source))
    return list(dict.fromkeys(name for name in names if not name.startswith("_")))


def _iter_names(source: str) -> Iterator[str]:
    if magic_syntax.parse_agent_cell(source, allow_wrappers=False):
        yield from re.findall(r"(?:\s-o\s+|\s--out[\s=]+|\{\{\s*)(\w+)", source)
        return
    code = re.sub(r"\A\s*%%(time|capture)\b.*\n", "", source)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = _parse_cell(code)
    except (SyntaxError, ValueError):
        return
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    yield from (node.id for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset)))


def _parse_cell(code: str) -> ast.Module:
    """Parse `code`. IPython's transformation is slow, so it is applied only if `code` is not plain Python."""
    if "In [" not in code:  # A pasted prompt such as `In [1]: x` would parse as an annotation.
        with contextlib.suppress(SyntaxError):
            return ast.parse(code)
    return ast.parse(TransformerManager().transform_cell(code))
