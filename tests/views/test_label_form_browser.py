"""The labelling form in JupyterLab."""

from playwright.sync_api import expect

from tests.support.lab import BROWSER_TEST_MARKS

pytestmark = BROWSER_TEST_MARKS
ROW_TEXT = "<b>$1</b> and **$2**"


def test_keys_label_literal_rows_without_triggering_command_mode(lab):
    lab.create_notebook(
        f"texts = [{ROW_TEXT!r}] * 4\n%agent label texts --schema \"Literal['add', 'mixed']\" -o checked",
        "checked.answer.dropna().tolist()",
    )
    lab.run_all(wait=True)
    form = lab.page.locator(".ag-label-form")
    expect(form.locator("dd")).to_have_text(ROW_TEXT)

    form.locator("dd").click()
    lab.page.keyboard.type("1.2")
    expect(form).to_contain_text("2 of 4 rows labelled, 1 skipped")
    lab.get_button("Back").focus()
    lab.page.keyboard.type("add\n")
    expect(form).to_contain_text("Done")

    lab.execute_cell_command(2, "run-cell")
    expect(lab.get_output_area(2)).to_contain_text("['add', 'mixed', 'add']")
    expect(lab.page.locator(".jp-CodeCell")).to_have_count(3)
