"""A turn's context is the turns of the cells above it, as cells are edited, moved and deleted in a kernel."""

import shutil
import threading

import pytest

from tests.support.provider import MockReply


def get_last_request_prompts(provider):
    return provider.requests[-1].texts[::2]


@pytest.fixture
def cells(saved_notebook):
    """Four executed and saved cells, with the prompts Q1 to Q4."""
    prompt_cells = [saved_notebook.add_cell(f"%%agent\nQ{number}") for number in range(1, 5)]
    saved_notebook.run_all()
    saved_notebook.save()
    return prompt_cells


def test_turn_of_a_deleted_converted_or_failed_cell_leaves_the_context(saved_notebook, cells, provider):
    # Delete a cell without saving.
    saved_notebook.delete_cell(cells[1])
    assert "Removed 1 turn from the context" in saved_notebook.run("%%agent\nunsaved").text
    assert get_last_request_prompts(provider) == ["Q1", "Q3", "Q4", "unsaved"]

    # Convert one cell to Python and move one to another chat. A prompt that is only edited keeps its turn.
    cells[0].source = "x = 1"
    cells[2].source = "%%agent -c other\nQ3"
    cells[3].source = "%%agent\nQ4, reworded"
    saved_notebook.save()
    assert "Removed 2 turns from the context" in saved_notebook.run("%%agent\nsaved").text
    assert get_last_request_prompts(provider) == ["Q4", "unsaved", "saved"]

    # Rerun a cell with a prompt that fails before any request.
    cells[3].source = "%%agent\n{{undefined}}"
    assert not saved_notebook.try_run(cells[3]).is_ok
    assert "2 earlier turns" in saved_notebook.run("%%agent --preview\nlast").text
    saved_notebook.run("%%agent\nlast")
    assert get_last_request_prompts(provider) == ["unsaved", "saved", "last"]


def test_context_of_an_inserted_or_moved_cell_follows_document_order(saved_notebook, cells, provider):
    # Insert a cell below the first.
    inserted_cell = saved_notebook.add_cell("%%agent\nnew", index=1)
    saved_notebook.save()
    assert "3 later turns are out of the context" in saved_notebook.run(inserted_cell).text
    assert get_last_request_prompts(provider) == ["Q1", "new"]

    # Move the last cell to the top.
    saved_notebook.cells.insert(0, saved_notebook.cells.pop())
    saved_notebook.save()
    saved_notebook.run(cells[3])
    assert get_last_request_prompts(provider) == ["Q4"]

    # Append a cell.
    last_cell = saved_notebook.add_and_save("%%agent\nlast")
    assert "Added 4 turns of the cells above to the context." in saved_notebook.run(last_cell).text
    assert get_last_request_prompts(provider) == ["Q4", "Q1", "new", "Q2", "Q3", "last"]


def test_reset_applies_below_its_cell_and_survives_restart_and_deletion(saved_notebook, cells, provider):
    reset_cell = saved_notebook.add_cell("%agent reset", index=2)
    saved_notebook.save()
    saved_notebook.run_all()

    # A cell above the reset keeps its context.
    cells[1].source += "!"
    saved_notebook.run(cells[1])
    assert get_last_request_prompts(provider) == ["Q1", "Q2!"]

    # The context of a cell below it starts at the reset, also in a new kernel.
    saved_notebook.restart_kernel()
    cells[3].source += "!"
    saved_notebook.run(cells[3])
    assert get_last_request_prompts(provider) == ["Q3", "Q4!"]

    # Deleting the reset cell does not restore the turns that it cleared.
    saved_notebook.run(reset_cell)
    saved_notebook.delete_cell(reset_cell)
    saved_notebook.run("%%agent\nafter")
    assert get_last_request_prompts(provider) == ["after"]


def test_stopped_rerun_replaces_the_previous_turn_of_its_cell(saved_notebook, cells, provider):
    provider.enqueue(MockReply(["Dogs are", threading.Event()]))
    cells[1].source = "%%agent\ndogs"
    execution = saved_notebook.submit(cells[1])
    saved_notebook.kernel.wait_for_text("Dogs are")
    saved_notebook.kernel.click("Stop")
    saved_notebook.kernel.wait_for_completion(execution)
    saved_notebook.run(saved_notebook.add_cell("%%agent\ncontinue", index=2))
    assert provider.requests[-1].texts == ["Q1", "re: Q1", "dogs", "Dogs are", "continue"]


@pytest.mark.parametrize("file_operation", [None, shutil.move, shutil.copy], ids=["same_file", "renamed", "copied"])
def test_new_kernel_restores_the_turns_above_from_the_store(saved_notebook, cells, provider, file_operation):
    if file_operation:
        saved_notebook.path = file_operation(saved_notebook.path, saved_notebook.path.with_name("other.ipynb"))
    saved_notebook.restart_kernel()
    execution = saved_notebook.run("%%agent\nQ5")
    assert "Added 4 turns of the cells above to the context, from an earlier kernel" in execution.text
    assert provider.requests[-1].texts[-3:] == ["Q4", "re: Q4", "Q5"]
    saved_notebook.kernel.run("history = %agent history\nusage = %agent usage")
    assert saved_notebook.kernel.evaluate("history.turn.unique().tolist()") == [1, 2, 3, 4, 5]
    assert saved_notebook.kernel.evaluate("len(usage)") == 1


def test_copy_without_outputs_or_without_the_store_restores_no_turns(saved_notebook, cells, provider, tmp_path):
    # A copy beside the original, with its outputs cleared, starts with an empty context.
    first_cell_outputs = cells[0].outputs
    for cell in cells:
        cell.outputs = []
    saved_notebook.path = tmp_path / "template.ipynb"
    saved_notebook.save()
    saved_notebook.restart_kernel()
    saved_notebook.run(cells[2])
    assert get_last_request_prompts(provider) == ["Q3"]

    # A copy in another directory has an output but no stored turn for it, and reports that.
    cells[0].outputs = first_cell_outputs
    saved_notebook.path = tmp_path / "clone" / "work.ipynb"
    saved_notebook.path.parent.mkdir()
    saved_notebook.save()
    saved_notebook.restart_kernel()
    assert "The context is missing 1 cell above" in saved_notebook.run(cells[1]).text


def test_rerun_with_a_new_prompt_suggests_append_which_keeps_the_previous_turn(saved_notebook, provider):
    cell = saved_notebook.add_cell("%%agent\none")
    assert "--append" not in saved_notebook.run(cell).text
    assert "--append" not in saved_notebook.run(cell).text  # A rerun with the same prompt.
    cell.source = "%%agent\ntwo"
    assert "use `--append`" in saved_notebook.run(cell).text
    cell.source = "%%agent --append\nthree"
    saved_notebook.run(cell)
    assert get_last_request_prompts(provider) == ["two", "three"]


def test_deleting_a_cell_discards_the_summary_that_includes_its_turn(saved_notebook, provider):
    def make_reply(request):
        return f"Summary: {request.last_text[:40]}" if "Summarise" in request.system_prompt else "Fine."

    provider.default_reply = make_reply
    saved_notebook.run("%agent tools remove run_python\n%agent use openai/gpt-4o --context-window 1500")
    cells = [saved_notebook.add_cell(f"%%agent\n{word} " + "lorem ipsum " * 150) for word in ("private", "b", "c", "d")]
    saved_notebook.run_all()
    assert "Summary: user: private" in provider.requests[-1].texts[0]
    saved_notebook.delete_cell(cells[0])
    provider.requests.clear()
    saved_notebook.run("%%agent\nlast")
    assert not any("private" in str(request.body) for request in provider.requests)


def test_invalid_notebook_file_adds_a_note_and_the_turn_succeeds(saved_notebook, cells):
    saved_notebook.path.write_text("<<<<<<< HEAD\n{")
    assert "work.ipynb is not a notebook" in saved_notebook.run("%%agent\nQ5").text
