"""A running turn's outputs after a page reload, a closed tab or a kernel restart, in JupyterLab and Notebook 7."""

import re
import threading

import nbformat
from playwright.sync_api import expect

from tests.support.lab import BROWSER_TEST_MARKS, parametrize_frontend, start_lab_without_anywidget
from tests.support.provider import MockReply, make_tool_call

pytestmark = BROWSER_TEST_MARKS


@parametrize_frontend
def test_reload_restores_streaming_answer_stop_button_and_approval_form(lab, lab_provider, frontend):
    finish_reply = threading.Event()
    lab_provider.enqueue(
        MockReply(["Begun", finish_reply, " and ended."], tool_calls=[("run_python", {"code": "x = 7"})]),
        "Whole.",
        MockReply(["Endless", threading.Event()]),
    )
    lab.create_notebook("", "%%agent\nQueued", frontend=frontend)
    lab.set_cell_source(1, "%%agent\nNever saved")
    lab.run_all()
    first_output = lab.get_output_area(1)
    queued_output = lab.get_output_area(2)

    # Reload while the answer streams.
    expect(first_output).to_contain_text("Begun")
    lab.wait_for_announcement()
    lab.reload()
    expect(first_output.locator(".ag-stream")).to_contain_text("Begun")
    expect(lab.get_button("Stop")).to_be_visible()

    # Reload while the approval form is open.
    finish_reply.set()
    expect(lab.get_button("Approve")).to_be_visible()
    lab.reload()
    lab.get_button("Approve").click()

    # The cell that was queued before the reloads streams too, and can be stopped.
    expect(queued_output.locator(".ag-stream")).to_contain_text("Endless")
    queued_output.get_by_role("button", name="Stop").click()
    expect(queued_output).to_contain_text("Stopped")
    expect(lab.page.locator(".ag-live")).to_have_count(0)

    # The unsaved source was restored together with the answer.
    saved_notebook = lab.save()
    assert saved_notebook.cells[1].source == "%%agent\nNever saved"
    assert saved_notebook.cells[1].outputs[0].data["text/plain"] == "Begun and ended.\n\nWhole."
    assert "widget" not in nbformat.writes(saved_notebook)


def test_new_tab_restores_unsaved_cell_with_its_background_answer(lab, lab_provider):
    finish_reply = threading.Event()
    lab_provider.enqueue(MockReply(["Begun", finish_reply, " and ended."]))
    lab.create_notebook("below = 1")
    lab.execute_cell_command(0, "run-cell")
    lab.wait_for_announcement()
    lab.execute_cell_command(0, "insert-cell-below")
    lab.set_cell_source(1, "%%agent --background\nSlow")
    lab.execute_cell_command(1, "run-cell")
    expect(lab.get_output_area(1)).to_contain_text("Begun")

    lab.page.close()
    finish_reply.set()
    lab.open_notebook()

    expect(lab.get_output_area(1)).to_contain_text("Begun and ended.")
    expect(lab.get_output_area(1).locator(".ag-live")).to_have_count(0)
    assert lab.cell_sources[1:] == ["%%agent --background\nSlow", "below = 1"]
    assert lab.save().cells[1].outputs[0].data["text/plain"] == "Begun and ended."


def test_approval_form_is_restored_after_output_is_cleared_and_after_tab_is_closed(lab, lab_provider):
    finish_reply = threading.Event()
    lab_provider.enqueue(
        MockReply(["Begun", finish_reply], tool_calls=[("run_python", {"code": "1"})]),
        "First.",
        make_tool_call("run_python", code="2"),
        "Second.",
    )
    lab.create_notebook("%%agent --again\nGo")
    lab.execute_cell_command(0, "run-cell")
    lab.wait_for_announcement()
    second_tab = lab.open_background_tab()
    lab.execute_cell_command(1, "run-cell", wait=False)
    expect(lab.get_output_area(1)).to_contain_text("Begun")

    # Queuing the running cell again clears its output, but the first execution's form still appears.
    lab.execute_cell_command(1, "run-cell", wait=False)
    finish_reply.set()
    lab.get_button("Approve").click()
    expect(lab.page.locator(".ag-question pre")).to_have_text("2")
    expect(lab.get_output_area(1)).not_to_contain_text("First.")

    # The second execution's form moves to the remaining tab.
    lab.page.close()
    lab.page = second_tab
    lab.get_button("Approve").click()
    expect(lab.get_output_area(1).get_by_text("Second.").first).to_be_visible()


@parametrize_frontend
def test_kernel_restart_keeps_partial_answer_and_marks_it_stopped(lab, lab_provider, frontend):
    row_count = 120
    deltas = [
        "Some **words** <img src=x>\n\n```\na\nb\n```\n\n",
        "| a | b |\n|---|---|\n",
        *(f"| row{index}x | and some words |\n" for index in range(row_count)),
        "| x | ",
        "and the last",
    ]
    lab_provider.enqueue(MockReply([*deltas, threading.Event()], deltas_per_second=200))
    lab.create_notebook("%%agent\nWrite", frontend=frontend)
    lab.run_all()
    output = lab.get_output_area(1)
    expect(output.locator(".ag-stream")).to_contain_text("and the last")  # A hidden draft may have it earlier.

    lab.wait_for_announcement()
    lab.restart_kernel()

    expect(output.get_by_text("stopped, because the kernel ended")).to_be_visible()
    expect(output.get_by_text("and the last")).to_be_visible()
    expect(lab.get_button("Stop")).to_have_count(0)
    assert output.locator("img").count() == 0
    assert re.findall(r"row(\d+)x", output.inner_text()) == [str(index) for index in range(row_count)]
    saved_json = nbformat.writes(lab.save())
    assert "and the last" in saved_json
    assert "widget" not in saved_json


def test_without_anywidget_saved_turn_survives_reload_and_partial_answer_survives_restart(
    lab_and_provider, lab_provider, tmp_path
):
    lab_provider.enqueue(
        MockReply("Begun.", tool_calls=[("run_python", {"code": "1"})]),
        "Whole.",
        MockReply(["Partial", threading.Event()]),
    )
    with start_lab_without_anywidget(tmp_path, *lab_and_provider) as lab:
        lab.create_notebook("%%agent\nWrite", "%%agent\nMore")
        lab.execute_cell_command(0, "run-cell")

        # A turn that was saved with its form open continues after a reload.
        lab.execute_cell_command(1, "run-cell", wait=False)
        expect(lab.get_button("Approve")).to_be_visible()
        lab.save()
        lab.reload()
        lab.get_button("Approve").click()
        expect(lab.get_output_area(1).get_by_text("240 tokens")).to_be_visible()
        expect(lab.get_output_area(1).get_by_text("Whole.")).to_be_visible()

        # The partial answer is in both the widget and the static draft. The draft is shown after a restart.
        lab.execute_cell_command(2, "run-cell", wait=False)
        output = lab.get_output_area(2)
        expect(output.get_by_text("Partial")).to_have_count(2)
        lab.restart_kernel()
        expect(output.get_by_text("incomplete: stopped")).to_be_visible()
        expect(output.get_by_text("Partial").first).to_be_visible()
        expect(lab.get_button("Stop")).to_be_hidden()
