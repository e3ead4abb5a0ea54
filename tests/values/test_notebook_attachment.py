"""A notebook file as an attachment."""

import json

import nbformat
import pytest

from agsdk_notebook import InputError


def build_notebook_json():
    code_cell = nbformat.v4.new_code_cell("total = 1\ntotal")
    code_cell.outputs = [nbformat.v4.new_output("execute_result", {"text/plain": "1"}, execution_count=7)]
    return nbformat.writes(nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell("Café"), code_cell]))


NOTEBOOK_JSON = build_notebook_json()


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(NOTEBOOK_JSON.encode(), id="UTF-8"),
        pytest.param(NOTEBOOK_JSON.replace("\n", "\r\n").encode("utf-8-sig"), id="BOM and CRLF"),
        pytest.param(NOTEBOOK_JSON.encode("utf-16"), id="UTF-16"),
        pytest.param(json.dumps(nbformat.convert(nbformat.reads(NOTEBOOK_JSON, 4), 3)).encode(), id="nbformat 3"),
    ],
)
async def test_attached_notebook_is_sent_as_cells(chat, tmp_path, content):
    (tmp_path / "other.ipynb").write_bytes(content)
    preview = chat.preview("Explain", attach="other.ipynb")
    assert "[cell 1, markdown]\nCafé\n[cell 2, code]\ntotal = 1\ntotal\n[output]\n1\n" in preview


async def test_cell_of_unknown_type_is_skipped_and_keeps_its_number(chat, tmp_path):
    notebook = json.loads(NOTEBOOK_JSON)
    notebook["cells"].insert(1, {"cell_type": "diagram", "id": "d", "metadata": {}})
    (tmp_path / "other.ipynb").write_text(json.dumps(notebook))
    assert "Café\n[cell 3, code]" in chat.preview("Explain", attach="other.ipynb")


@pytest.mark.parametrize(
    "content",
    ["", "{}", "[1]", NOTEBOOK_JSON[:200], '{"nbformat": 3}', '{"nbformat": 3, "worksheets": [{"cells": [{}]}]}'],
    ids=["empty", "object", "array", "truncated", "version 3 without worksheets", "version 3 with an empty cell"],
)
async def test_invalid_notebook_attachment_raises_input_error(chat, tmp_path, content):
    (tmp_path / "other.ipynb").write_text(content)
    with pytest.raises(InputError, match="is not a notebook"):
        await chat.ask("Explain", attach="other.ipynb")
