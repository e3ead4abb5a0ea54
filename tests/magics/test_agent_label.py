"""`%agent label` in a kernel."""

import nbformat
import pytest

from agsdk_notebook import InputError, freeze
from tests.support.labels import open_sample, type_keys

pytestmark = pytest.mark.slow
TEXTS = [f"Review {position}" for position in range(10)]
SETUP_CODE = f"texts = {TEXTS}"
LABEL_LINE = "%agent label texts --schema bool -o checked --sample 4"


def test_click_during_later_cell_is_saved_and_updates_variable(kernel):
    kernel.run(f"{SETUP_CODE}\n{LABEL_LINE}", "form")
    waiting = kernel.submit("import os, time\nwhile not os.path.exists('labels.jsonl'): time.sleep(0.01)")
    kernel.click("no")
    kernel.wait_for_completion(waiting)
    kernel.wait_for_text("1 of 4 rows labelled")
    kernel.wait_until(lambda: kernel.evaluate("checked.answer.dropna().to_dict()") == {3: False})


def test_rerun_replaces_form_and_resumes_at_first_unanswered_row(kernel):
    kernel.run(f"{SETUP_CODE}\n{LABEL_LINE}", "form")
    type_keys(open_sample(TEXTS, bool), "1")
    kernel.run(LABEL_LINE, "form")
    assert "Review 7" in kernel.widget_html
    assert "Review 3" not in kernel.widget_html


def test_unattended_cell_loads_file_without_form(kernel):
    type_keys(open_sample(TEXTS, bool), "1.")
    execution = kernel.run(f"{SETUP_CODE}\n{LABEL_LINE}", allow_stdin=False)
    assert execution.text == "1 of 4 rows labelled, 1 skipped, in labels.jsonl."
    assert kernel.evaluate("checked.answer.dropna().to_dict()") == {3: True}


def test_output_variable_that_names_table_is_refused(kernel):
    assert "would replace the table" in kernel.try_run(f"{SETUP_CODE}\n%agent label texts --schema bool -o texts").error


def test_freeze_refuses_cell_that_loads_labels():
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(LABEL_LINE)]), "work.ipynb")
    with pytest.raises(InputError, match="labels are not saved in the notebook"):
        freeze("work.ipynb", "plain.ipynb")
