"""Parsing a notebook file without decoding its outputs."""

import json

import pytest

from agsdk_notebook.notebook.document import parse_without_outputs
from agsdk_notebook.values.notebook_cells import parse_cells, read_notebook_file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_parse_without_outputs_keeps_ids_sources_metadata_and_output_counts(tmp_path, encoding):
    code_cell = {
        "id": "a",
        "cell_type": "code",
        "source": ["é = 1\n", "é"],
        "metadata": {"agsdk": {"n": 1}},
        "outputs": [{"output_type": "stream", "name": "stdout", "text": ["1\n"]}],
    }
    markdown_cell = {"cell_type": "markdown", "source": "No id", "attachments": {}}
    path = tmp_path / "work.ipynb"
    path.write_text(json.dumps({"cells": [code_cell, markdown_cell], "nbformat": 4}), encoding)
    cells = parse_cells(read_notebook_file(path, parse_without_outputs))
    assert [(cell.id, cell.cell_type, cell.source, cell.agsdk_metadata, len(cell.outputs)) for cell in cells] == [
        ("a", "code", "é = 1\né", {"n": 1}, 1),
        (None, "markdown", "No id", {}, 0),
    ]
