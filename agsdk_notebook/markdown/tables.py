"""A lossless table rule. markdown-it's rule drops the cells beyond the header's count, as after a | in math."""

import itertools
import re

from markdown_it.rules_block import StateBlock

from agsdk_notebook.markdown import math

_DELIMITER_ROW = re.compile(r"\|?\s*:?-+:?\s*(\|\s*:?-+:?\s*)*\|?\s*")
_MAX_COLUMNS = 100
_CODE_SPAN = re.compile(r"(`+)[^`]{1,1000}\1")
_BRACKETS = re.compile(r"\([^()]{1,200}\)|\[[^\[\]]{1,200}\]|\{[^{}]{1,200}\}")
#: Keyed by the first and last character of a cell in the delimiter row.
_ALIGNMENTS = {":-": "left", "-:": "right", "::": "center"}


def parse_table_block(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a table at `start_line`. This is a markdown-it block rule."""

    def get_line(line: int) -> str:
        """Return the stripped text of `line`, or an empty string if it is outside the current block."""
        is_in_block = line < end_line and 0 <= state.sCount[line] - state.blkIndent < 4
        return state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]].strip() if is_in_block else ""

    delimiter_row = get_line(start_line + 1)
    pipe_count = delimiter_row.count("|")
    if (
        not 0 < pipe_count <= _MAX_COLUMNS
        or "|" not in get_line(start_line)
        or not _DELIMITER_ROW.fullmatch(delimiter_row)
    ):
        return False
    if silent:
        return True
    delimiters = [cell.strip() for cell in delimiter_row.strip("|").split("|")]
    rows = list(itertools.takewhile(lambda row: "|" in row, map(get_line, itertools.count(start_line + 2))))
    header = _split_row(get_line(start_line), len(delimiters))
    body = [_split_row(row, len(delimiters)) for row in rows]
    alignments = [_ALIGNMENTS.get(cell[0] + cell[-1], "left") for cell in delimiters]
    header_styles = [f"text-align:{alignment}" for alignment in alignments]
    body_styles = ["" if alignment == "left" else f"text-align:{alignment}" for alignment in alignments]
    state.line = start_line + 2 + len(rows)
    table = state.push("table_open", "table", 1)
    table.map = [start_line, state.line]
    table.meta = {"is_regular": all(row.count("|") == pipe_count for row in rows)}
    table.attrSet("style", "margin:0")
    _push_rows(state, "thead", "th", [header], header_styles)
    _push_rows(state, "tbody", "td", body, body_styles)
    state.push("table_close", "table", -1)
    return True


def _push_rows(state: StateBlock, section_tag: str, cell_tag: str, rows: list[list[str]], styles: list[str]) -> None:
    state.push(f"{section_tag}_open", section_tag, 1)
    for row in rows:
        state.push("tr_open", "tr", 1)
        for content, style in zip(row, styles, strict=True):
            state.push(f"{cell_tag}_open", cell_tag, 1).attrs = {"style": style} if style else {}
            inline = state.push("inline", "", 0)
            inline.content = content
            inline.children = []
            state.push(f"{cell_tag}_close", cell_tag, -1)
        state.push("tr_close", "tr", -1)
    state.push(f"{section_tag}_close", section_tag, -1)


def _split_row(row: str, column_count: int) -> list[str]:
    """Split `row` into exactly `column_count` cells.

    While there are too many pipes, treat one more category of them as text. Any surplus stays in the last cell.
    """
    row = re.sub(r"(?<!\\)\|$", "", row.removeprefix("|"))
    separators = [match.start() for match in re.finditer(r"(?<!\\)\|", row)]
    for find_literal_offsets in (_find_code_and_math_offsets, _find_bracketed_offsets, _find_unspaced_pipe_offsets):
        if len(separators) >= column_count:
            literal_offsets = find_literal_offsets(row)
            remaining_separators = [offset for offset in separators if offset not in literal_offsets]
            if len(remaining_separators) >= column_count - 1:
                separators = remaining_separators
    boundaries = [-1, *separators[: column_count - 1], len(row)]
    cells = [row[start + 1 : end].strip() for start, end in itertools.pairwise(boundaries)]
    cells = [_CODE_SPAN.sub(lambda match: match[0].replace("\\|", "|"), cell) for cell in cells]
    return cells + [""] * (column_count - len(cells))


def _find_code_and_math_offsets(row: str) -> set[int]:
    offsets: set[int] = set()
    previous_end = 0
    for delimiter in re.finditer(r"[`$\\]", row):
        start = delimiter.start()
        if start >= previous_end and (match := _CODE_SPAN.match(row, start) or math.match_math(row, start, len(row))):
            previous_end = match.end()
            offsets.update(range(*match.span()))
    return offsets


def _find_bracketed_offsets(row: str) -> set[int]:
    return {offset for match in _BRACKETS.finditer(row) for offset in range(*match.span())}


def _find_unspaced_pipe_offsets(row: str) -> set[int]:
    return {match.start() for match in re.finditer(r"(?<=\S)\||\|(?=\S)", row)}
