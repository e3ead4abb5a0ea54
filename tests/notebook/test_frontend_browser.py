"""Reading, editing and inserting the cells of a notebook that is open in JupyterLab or Notebook 7."""

import contextlib

import nbformat
from nbformat.v4 import new_markdown_cell
from playwright.sync_api import expect

from agsdk_notebook import freeze
from tests.support.cli import run_in_clone
from tests.support.documents import IMPORTS_SOURCE, UNINSTALL, make_python_call
from tests.support.kernels import KernelDriver
from tests.support.lab import BROWSER_TEST_MARKS, parametrize_frontend, start_lab_without_anywidget
from tests.support.provider import make_tool_call
from tests.support.waiting import wait_until

pytestmark = BROWSER_TEST_MARKS

READ_NOTEBOOK_CALL = make_tool_call("read_notebook")
#: Encodes each reply of frontend.js as zero bytes, so that no chunk is sent and the kernel's request times out.
DROP_REPLIES_SCRIPT = """() => {
    const encode = TextEncoder.prototype.encode;
    TextEncoder.prototype.encode = function (text) { return encode.call(this, /^."result/.test(text) ? "" : text) };
}"""


def run_prompt(lab, provider, cell_index, prompt):
    """Run `prompt` in the cell at `cell_index`, and return the earlier prompts in the request's context."""
    lab.set_cell_source(cell_index, f"%%agent\n{prompt}")
    lab.execute_cell_command(cell_index, "run-cell")
    request = provider.requests[-1]
    assert request.last_text == prompt
    return request.texts[:-1:2]


def rename_notebook(lab, file_name):
    lab.page.evaluate("name => jupyterapp.shell.currentWidget.context.rename(name)", file_name)


def test_context_follows_unsaved_cells_across_edits_rename_restart_and_reload(lab, lab_provider):
    lab.create_notebook(*(f"%%agent\nQ{number}" for number in range(1, 6)), "")
    lab.run_all(wait=True)
    lab.wait_for_announcement()

    # Delete Q2, convert Q3 to Markdown, and move Q5 above Q4.
    lab.execute_cell_command(2, "delete-cell")
    lab.execute_cell_command(2, "change-cell-to-markdown")
    lab.execute_cell_command(4, "move-cell-up")
    assert run_prompt(lab, lab_provider, 5, "a") == ["Q1", "Q5", "Q4"]
    expect(lab.get_output_area(4)).to_contain_text("Removed 2 turns from the context")

    # A cell above all turns has an empty context.
    lab.execute_cell_command(1, "insert-cell-above")
    assert run_prompt(lab, lab_provider, 1, "b") == []

    # After a rename and a restart, the cell order also applies to a turn that is queued directly after `%load_ext`.
    rename_notebook(lab, "renamed.ipynb")
    lab.execute_cell_command(1, "insert-cell-above")
    lab.set_cell_source(1, "%%agent\nc")
    lab.restart_kernel()
    lab.select_cell(1)
    lab.execute_command("notebook:run-all-above")
    lab.execute_command("notebook:run-cell", wait=True)
    assert lab_provider.requests[-1].texts == ["c"]
    assert run_prompt(lab, lab_provider, 7, "d") == ["c", "b", "Q1", "Q5", "Q4"]

    # After a reload, the tab announces itself again, and --cells reads its unsaved source.
    lab.sent_frames.clear()
    lab.reload()
    lab.wait_for_idle_kernel()
    lab.wait_for_announcement()
    lab.set_cell_source(1, "%%agent --cells 1\nAfter a reload")
    lab.set_cell_source(0, "unsaved = 1")
    lab.execute_cell_command(1, "run-cell")
    assert "unsaved = 1" in lab_provider.requests[-1].last_text


@parametrize_frontend
def test_edit_cell_rejects_stale_edit_sanitizes_markdown_and_is_undoable(lab, lab_provider, frontend):
    code_edit = make_tool_call("edit_cell", cell=3, new_source="total = 2")
    unsafe_markdown = f"<b>Mine</b>\n\nSee ![x]({lab_provider.url}/x) <img src=y>"
    markdown_edit = make_tool_call("edit_cell", cell=2, new_source=unsafe_markdown)
    lab_provider.enqueue(READ_NOTEBOOK_CALL, code_edit, READ_NOTEBOOK_CALL, code_edit, markdown_edit, "Fixed.")
    lab.create_notebook(
        new_markdown_cell("<b>Mine</b>"),
        "total = 1\nprint('is', total)",
        "%%agent\nFix it",
        "print('now', total)",
        frontend=frontend,
    )
    lab.run_all()
    lab.wait_for_announcement()
    agent_output = lab.get_output_area(2)

    # The model reads the cells with their outputs, and its edit is shown as a diff.
    lab.get_button("Always for this notebook").click()
    expect(agent_output.locator("i.added")).to_have_text("+total = 2")
    assert "[output]\nis 1" in lab_provider.requests[-1].last_text

    # The user changes the cell before accepting, so the edit is rejected and the model reads the cell again.
    lab.set_cell_source(2, "total = 1  # typed meanwhile")
    lab.get_button("Accept").click()
    expect(agent_output.locator(".ag-question")).to_contain_text("-total = 1  # typed meanwhile")
    assert "has changed since you read it" in lab_provider.requests[-1].tool_results[1]

    # Accepted edits are applied but not executed, and the Markdown cell gets no image.
    lab.get_button("Accept").click()
    expect(agent_output.locator(".ag-question")).to_contain_text("Change the cell “<b>Mine</b>”?")
    lab.get_button("Accept").click()
    expect(lab.get_output_area(3)).to_contain_text("now 1")
    assert lab.cell_sources[2] == "total = 2"
    assert lab.cell_sources[1].startswith("<b>Mine</b>\n\nSee [image: x](")
    assert lab.page.locator(".jp-MarkdownCell img[src]").count() == 0

    # One undo restores the user's source.
    lab.wait_for_run_all()
    lab.execute_cell_command(2, "undo")
    assert lab.cell_sources[2] == "total = 1  # typed meanwhile"


def test_turns_that_read_cells_from_frontend_replay_headless_from_record_file(lab, lab_provider):
    lab_provider.enqueue(
        READ_NOTEBOOK_CALL,
        make_tool_call("read_notebook", cells=[3, 4]),
        make_python_call("answer = sales.price.sum()"),
        "It is 3.",
    )
    lab.create_notebook(
        f"%agent record answers.jsonl{IMPORTS_SOURCE}",
        "sales = pd.DataFrame({'price': [1, 2]})\nprint('loaded')\nsales",
        "plt.plot(sales.price);",
        new_markdown_cell("A *note*"),
        "%%agent\nWhat is the total?",
        "%%agent --cells all\nAnd?",
        "print('answer', answer)",
    )
    lab.set_cell_source(0, "print('before')\n%load_ext agsdk_notebook")
    lab.run_all()
    lab.wait_for_announcement()
    lab.get_button("Always for this notebook").click()
    lab.get_button("Approve all in this turn").click()
    lab.wait_for_run_all()
    lab.execute_command("notebook:clear-all-cell-outputs", wait=True)
    lab.save()

    allow_options = ("--allow", "run_python", "--allow", "read_notebook")
    result = run_in_clone(*allow_options, source_directory=lab.directory, notebook=lab.notebook_path.name)

    assert result.returncode == 0, result.stderr
    assert "answer 3" in result.stdout


def test_rerun_repeats_no_edit_and_inserts_code_cell_again_only_after_its_deletion(lab, lab_provider):
    lab_provider.enqueue(
        READ_NOTEBOOK_CALL,
        make_tool_call("edit_cell", cell=2, new_source="price = 5"),
        "Done.",
        "```python\nprice *= 2\n```",
    )
    lab_provider.default_reply = "```python\nprice *= 3\n```"
    lab.create_notebook(
        "import random\nprice = 1", "%%agent\nEdit", "sample = random.random()", "%%agent --code\n{{sample}}", "price"
    )

    # The first run edits the cell at index 1 and inserts a cell at index 5.
    lab.run_all()
    lab.wait_for_announcement()
    lab.get_button("Approve").click()
    lab.get_button("Accept").click()
    expect(lab.get_output_area(6)).to_contain_text("1")
    lab.set_cell_source(1, "import random\nprice = 1")
    sources_before_rerun = lab.cell_sources
    assert sources_before_rerun[5] == "price *= 2"

    # The rerun changes no cell, although the inserted cell was moved and edited and the notebook was renamed.
    lab.execute_cell_command(5, "move-cell-down")
    lab.execute_cell_command(6, "move-cell-up")
    lab.set_cell_source(5, "price *= 20")
    rename_notebook(lab, "another name.ipynb")
    lab.restart_kernel()
    lab.run_all(wait=True)
    expect(lab.get_output_area(2)).to_contain_text("was not proposed again")
    expect(lab.get_output_area(6)).to_contain_text("20")
    assert lab.cell_sources == [*sources_before_rerun[:5], "price *= 20", "price"]

    # A deleted cell is inserted again from the cached answer, as one undo step.
    request_count = len(lab_provider.requests)
    lab.execute_cell_command(5, "delete-cell")
    lab.execute_cell_command(4, "run-cell")
    assert lab.cell_sources[5:] == ["price *= 3", "price"]
    assert len(lab_provider.requests) == request_count
    lab.execute_cell_command(4, "undo-cell-action")
    assert lab.cell_sources[5:] == ["price"]


def test_keep_replaces_turns_with_plain_cells_that_run_without_package(lab, lab_provider):
    lab_provider.enqueue(
        make_python_call("clean = orders.drop_duplicates(); runs.append(1)\nclean"),
        make_python_call("runs.append('denied')"),
        make_python_call("joined = clean.merge(clean, on='id'); runs.append(2)\njoined.plot();"),
        "It is <i>clean</i>.",
        make_python_call("runs.append(3)"),
        "More.",
    )
    lab.create_notebook(
        f"{IMPORTS_SOURCE}runs = []\norders = pd.DataFrame({{'id': [1, 2, 2], 'price': [1.0, 2.0, 2.0]}})",
        "%%agent --keep\nClean, join and plot",
        "%%agent\nAnd more",
        "%agent keep",
        "print(runs, joined.price_x.sum())",
    )
    lab.run_all()
    lab.wait_for_announcement()

    # Edit the first call's code twice, and run the second version.
    lab.get_button("Edit").click()
    editor = lab.page.locator(".ag-question textarea")
    for code in ("draft", "clean = orders.drop_duplicates(); runs.append(10)\nclean"):
        editor.fill(code)
        editor.blur()
    lab.wait_for_sent_frame("runs.append(10)")
    lab.get_button("Run").click()

    # Deny the second call with a note.
    expect(lab.get_output_area(2).locator(".ag-question")).to_contain_text("denied")
    note_input = lab.page.get_by_placeholder("A note for the model")
    note_input.fill("Not that")
    note_input.blur()
    lab.wait_for_sent_frame("Not that")
    note_input.press("Enter")

    # Approve the other calls. The kept turn stays in the next turn's context.
    expect(lab.get_output_area(2).locator(".ag-question")).to_contain_text("joined")
    lab.get_button("Approve").click()
    expect(lab.page.locator(".ag-question")).to_contain_text("append(3)")
    lab.get_button("Approve").click()
    expect(lab.page.locator(".jp-CodeCell").last).to_contain_text("[10, 2, 3] 3.0")
    assert lab_provider.requests[-1].texts[0] == "Clean, join and plot"
    assert lab_provider.requests[-1].tool_results[1].endswith("Not that")

    # Each turn becomes a Markdown prompt, a code cell with outputs per executed call, and a Markdown answer.
    expect(lab.get_output_area(2).locator("table")).to_be_visible()
    expect(lab.get_output_area(3).locator("img")).to_be_visible()
    expect(lab.page.locator(".jp-MarkdownCell").nth(1)).to_contain_text("It is <i>clean</i>.")
    cell_type_initials = "".join(cell.cell_type[0] for cell in lab.save().cells)
    assert cell_type_initials == "ccmccmmcmc"

    # The frozen notebook prints the same result in a kernel that cannot import the package.
    frozen_path = lab.directory / "plain.ipynb"
    freeze(lab.notebook_path, frozen_path)
    code_cells = [cell for cell in nbformat.read(frozen_path, 4).cells if cell.cell_type == "code"]
    with contextlib.closing(KernelDriver(lab.directory)) as kernel:
        kernel.run(UNINSTALL)
        executions = [kernel.run(cell.source) for cell in code_cells]
    assert executions[-1].stream_text == "[10, 2, 3] 3.0\n"

    # One undo reverts `%agent keep`.
    lab.execute_cell_command(0, "undo-cell-action")
    assert lab.cell_sources[6:8] == ["%%agent\nAnd more", "%agent keep"]


def test_run_python_rich_outputs_render_during_turn_and_after_reopening(lab, lab_provider):
    code = (
        "import plotly.express as px\n"
        "display(pd.DataFrame({'a': [41]}), Markdown('**bold**'), HTML('<u>under</u>'))\n"
        'display(SVG(\'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>\'))\n'
        "for n in range(5): plt.figure(figsize=(1, 1)); plt.plot([0, n]); plt.show()\n"
        "px.bar(y=[1, 2], height=200)"
    )
    expected_counts_by_selector = {
        "td": 1,
        "strong": 1,
        "u": 1,
        ":is(.jp-RenderedImage, .jp-RenderedSVG) img": 6,
        ".jp-RenderedPlotly": 1,
    }
    lab_provider.enqueue(make_python_call(code), make_python_call("pass"), "Done.")
    lab.create_notebook(IMPORTS_SOURCE, "%%agent --background\nShow")
    lab.run_all()

    def assert_outputs_rendered():
        for selector, expected_count in expected_counts_by_selector.items():
            expect(lab.get_output_area(2).locator(selector)).to_have_count(expected_count)

    # The second call's approval form keeps the turn running.
    lab.get_button("Approve").click()
    expect(lab.get_output_area(2).locator(".ag-question")).to_contain_text("pass")
    assert_outputs_rendered()

    lab.get_button("Deny").click()
    expect(lab.get_output_area(2)).to_contain_text("360 tokens")
    expect(lab.get_output_area(2).locator(".ag-live")).to_have_count(0)
    lab.save()
    lab.close_notebook()
    lab.open_notebook()
    assert_outputs_rendered()


def test_turn_uses_tab_that_ran_its_cell_and_falls_back_to_saved_file_on_timeout(lab, lab_provider):
    lab_provider.default_reply = "```python\nadded = 1\n```"
    lab.create_notebook("origin = 'saved'", "%%agent --cells 1 --code\nWrite")
    lab.execute_cell_command(0, "run-cell")
    lab.wait_for_announcement()
    first_tab = lab.page
    first_tab_frames = lab.sent_frames
    first_tab_frames.clear()
    lab.open_notebook()
    lab.wait_for_announcement()
    # Until the first tab has announced itself again, the kernel may take it for closed.
    wait_until(lambda: first_tab.wait_for_timeout(10) or any('"announce"' in frame for frame in first_tab_frames))
    second_tab = lab.page
    lab.set_cell_source(1, "origin = 'second tab'")

    # A turn that the first tab runs reads that tab's cells, and inserts its code there.
    lab.page = first_tab
    lab.set_cell_source(1, "origin = 'first tab'")
    lab.execute_cell_command(2, "run-cell")
    assert "first tab" in lab_provider.requests[-1].last_text
    assert lab.cell_sources[3:] == ["added = 1"]

    # The second tab got no new cell, and its turn reads its own cells.
    first_tab.close()
    lab.page = second_tab
    assert len(lab.cell_sources) == 3
    lab.execute_cell_command(2, "run-cell")
    assert "second tab" in lab_provider.requests[-1].last_text

    # If the tab does not reply, the turn reads the saved file.
    lab.page.evaluate(DROP_REPLIES_SCRIPT)
    lab.execute_cell_command(2, "run-cell")
    expect(lab.get_output_area(2)).to_contain_text(
        "The page did not answer in 5 s. JupyterLab is not connected, so the saved file was read"
    )
    assert "origin = 'saved'" in lab_provider.requests[-1].last_text


def test_without_anywidget_turn_reads_saved_file_inserts_code_and_suggests_freeze(
    lab_and_provider, lab_provider, tmp_path
):
    lab_provider.enqueue(READ_NOTEBOOK_CALL, "Seen.", "```python\nadded = 1\n```")
    with start_lab_without_anywidget(tmp_path, *lab_and_provider) as lab:
        lab.create_notebook("print(6 * 7)", "%%agent --keep\nLook", "%%agent --code\nWrite")
        lab.run_all()
        lab.get_button("Approve").click()

        wait_until(lambda: lab.cell_sources[-1] == "added = 1")
        assert "[output]\n42" in lab_provider.requests[1].last_text
        expect(lab.get_output_area(2)).to_contain_text("agsdk freeze")
        expect(lab.get_output_area(2)).to_contain_text("JupyterLab is not connected, so the saved file was read (")
        assert "widget" not in lab.page.locator(".jp-Notebook").inner_text()
