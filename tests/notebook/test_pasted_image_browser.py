"""Images that are pasted into a Markdown cell of a notebook that is open in JupyterLab."""

import json

from nbformat.v4 import new_markdown_cell
from playwright.sync_api import expect

from tests.support.lab import BROWSER_TEST_MARKS

pytestmark = BROWSER_TEST_MARKS
PNG_BASE64 = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def test_cells_option_sends_image_that_frontend_holds_as_attachment(lab, lab_provider):
    cell = new_markdown_cell("![a](attachment:a.png)", attachments={"a.png": {"image/png": PNG_BASE64}})
    lab.create_notebook(cell, "%%agent --cells 1\nDescribe it.")
    lab.execute_cell_command(0, "run-cell")
    lab.wait_for_announcement()
    lab.execute_cell_command(2, "run-cell")
    expect(lab.get_output_area(1)).to_contain_text("Sent: cell 2")
    expect(lab.get_output_area(1)).not_to_contain_text("not connected")
    assert PNG_BASE64 in json.dumps(lab_provider.requests[-1].body)
