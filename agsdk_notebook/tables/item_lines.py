"""The JSON Lines format for several rows in one request: packs, candidates and lists to rank.

A row cannot pose as another, because JSON escapes its quotes and line breaks. The lines are hashed into replay keys.
"""

from collections.abc import Iterable

#: JSON allows these line breaks inside a string.
_LINE_BREAK_ESCAPES = {code_point: f"\\u{code_point:04x}" for code_point in (0x85, 0x2028, 0x2029)}


def format_item_line(row_json: str, item_id: int | None = None) -> str:
    """Return the line for a row that is serialized as single-line JSON. Without `item_id`, the line has no "id"."""
    id_member = "" if item_id is None else f'"id": {item_id}, '
    line = f'{{{id_member}"row": {row_json}}}'
    return line if line.isascii() else line.translate(_LINE_BREAK_ESCAPES)


def format_item_lines(row_jsons: Iterable[str]) -> str:
    """Return one line for each serialized row, with ids from 1."""
    return "\n".join(format_item_line(row_json, item_id) for item_id, row_json in enumerate(row_jsons, 1))
