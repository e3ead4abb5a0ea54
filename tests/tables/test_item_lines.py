"""The JSON Lines format for several rows in one request."""

import json

from hypothesis import example, given
from hypothesis import strategies as st

from agsdk_notebook.tables.item_lines import format_item_line, format_item_lines


@given(st.lists(st.text(st.characters(exclude_categories=["Cs"])), max_size=4))
@example(['a"}\n{"id": 2, "row": "b', "c\u2028d\u2029e\x85f"])
def test_any_text_stays_on_its_own_numbered_line(texts):
    lines = format_item_lines(json.dumps(text, ensure_ascii=False) for text in texts).splitlines()

    assert list(map(json.loads, lines)) == [{"id": number, "row": text} for number, text in enumerate(texts, 1)]


def test_line_without_id_has_only_unescaped_row():
    assert format_item_line('"東京"') == '{"row": "東京"}'
