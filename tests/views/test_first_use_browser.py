"""Forms, code blocks, tables and Stop as a user sees them, in JupyterLab and Notebook 7."""

import threading

import nbformat
from playwright.sync_api import expect

from agsdk_notebook import markdown
from tests.support.lab import BROWSER_TEST_MARKS, parametrize_frontend
from tests.support.provider import MockReply, make_tool_call
from tests.support.waiting import wait_until

pytestmark = BROWSER_TEST_MARKS

TABLE = "| n | name |\n|---|---|\n| 1 | a |\n| 2 | a much longer name than the first |\n\n"
FILLER = "Filler.\n\n" * 30


@parametrize_frontend
def test_edit_form_code_buttons_stop_notice_and_keep_undo_work_in_one_notebook(lab, lab_provider, frontend):
    lab_provider.enqueue(
        make_tool_call("read_notebook"),
        make_tool_call("edit_cell", cell=2, new_source="price = 2"),
        "A lamp costs $40, or $5 to $10 used.",
        MockReply([f'{TABLE}```bash\necho "{{a}} $((6 * 7))"\n```\n\n{FILLER}Partial', threading.Event()]),
    )
    # A notebook that this user has not signed is untrusted.
    saved_markdown = markdown.add_button_style(markdown.to_static_markdown("```python\nsaved = 1\n```"))
    saved_output = nbformat.v4.new_output("display_data", {"text/markdown": saved_markdown})
    lab.create_notebook(
        "price = 1\n%agent allow read_notebook",
        nbformat.v4.new_markdown_cell(FILLER),
        "%%agent --keep\nPrice of *a_b* <lamp>",
        "%%agent\nWrite",
        nbformat.v4.new_code_cell("print('never')", outputs=[saved_output]),
        frontend=frontend,
        width=1280,
        height=700,
    )
    code_cells = lab.page.locator(".jp-CodeCell")
    expect(lab.get_output_area(4).locator("pre")).to_contain_text("saved = 1")
    expect(lab.get_output_area(4).get_by_text("Copy")).to_be_hidden()
    lab.sent_frames.clear()
    lab.execute_cell_command(0, "run-cell")
    lab.wait_for_announcement()
    lab.run_all()

    # The form quotes the cell and scrolls to it. A note is sent with Accept.
    form = lab.page.locator(".ag-question")
    expect(form).to_contain_text("Change the cell “price = 1")
    form.scroll_into_view_if_needed()
    expect(code_cells.nth(1)).not_to_be_in_viewport()
    lab.get_button("Show the cell").click()
    expect(code_cells.nth(1)).to_be_in_viewport()
    note_input = form.get_by_placeholder("A note for the model")
    note_input.fill("In euros")
    lab.get_button("Accept").click()
    expect(lab.page.locator(".jp-MarkdownCell").nth(1)).to_contain_text("A lamp costs $40, or $5 to $10 used.")
    assert lab_provider.requests[2].tool_results[-1].endswith("says: In euros")
    assert lab.cell_sources[3].startswith("> Price of *a_b* <lamp>\n\nA lamp costs")

    # Stop shows no error, and cancels the queued cell.
    output = lab.get_output_area(2)
    expect(output).to_contain_text("Partial")
    lab.get_button("Stop").click()
    lab.wait_for_run_all()
    expect(output.locator(".ag-live")).to_have_count(0)
    expect(output).to_contain_text("The answer so far is kept")
    assert [output.output_type for cell in lab.save().cells[-2:] for output in cell.outputs] == ["display_data"] * 3

    # Undoing --keep restores the question with its answer.
    lab.execute_cell_command(3, "undo-cell-action")
    expect(lab.get_output_area(2)).to_contain_text("A lamp costs $40")
    expect(code_cells.nth(2).locator(".jp-InputPrompt")).not_to_contain_text("*")
    assert "widget" not in nbformat.writes(lab.save())

    # Each column fits its content, and the buttons are on the code block's box.
    output = lab.get_output_area(3)
    number_box, name_box = (cell.bounding_box() for cell in output.locator("tr").last.locator("td").all())
    assert number_box["width"] < 50
    assert name_box["width"] > 3 * number_box["width"]
    expect(output.locator(".ag-code")).to_have_css("border-top-style", "solid")
    label_changes = lab.get_button("Copy").evaluate_handle(
        "button => { const labels = []; new MutationObserver(() => labels.push(button.textContent))"
        ".observe(button, {childList: true}); return labels }"
    )
    lab.get_button("Copy").click()
    assert wait_until(label_changes.json_value)[0] == "Copied"

    # The inserted shell command is scrolled into view, and runs.
    lab.get_button("Insert below").click()
    expect(code_cells.nth(4)).to_contain_text("%%bash")
    expect(code_cells.nth(4)).to_be_in_viewport()
    lab.execute_cell_command(5, "run-cell")
    expect(lab.get_output_area(4)).to_have_text("{a} 42")
