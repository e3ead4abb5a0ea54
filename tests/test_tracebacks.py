"""IPython's tracebacks as plain text, under Pygments 2 and 3."""

import json
import subprocess
import sys

import pytest

from agsdk_notebook.tracebacks import join_traceback
from agsdk_notebook.values.notebook_cells import NotebookCell

PRINT_TRACEBACK = """
import json, sys, IPython
shell = IPython.InteractiveShell.instance(colors=sys.argv[1])
shell._showtraceback = lambda error_type, error, entries: print(json.dumps(entries))
shell.run_cell("raise ValueError('bad' + ' value')", store_history=True)
"""
LINE_NUMBER = "\x1b[32m----> \x1b[39m\x1b[32m1\x1b[39m "


@pytest.mark.parametrize("theme", ["neutral", "linux", "nocolor"])
def test_traceback_from_installed_ipython_reaches_model_without_colour_codes(theme):
    entries = json.loads(subprocess.check_output([sys.executable, "-c", PRINT_TRACEBACK, theme]))
    cell = NotebookCell(1, "id", "code", "", [{"output_type": "error", "traceback": entries}], {})
    text = cell.format_traceback(str)
    assert "----> 1 raise ValueError('bad' + ' value')\n" in text
    assert text.endswith("ValueError: bad value")


@pytest.mark.parametrize("escape", ["\x1b", "^["], ids=["pygments 2", "pygments 3"])
def test_saved_traceback_has_same_text_for_both_pygments_versions(escape):
    entries = [
        f"{LINE_NUMBER}{escape}[38;5;28;01mraise{escape}[39;00m error\n",
        f"\x1b[31mValueError\x1b[39m: {escape}[1mbold{escape}[0m",
    ]
    assert join_traceback(entries) == "----> 1 raise error\n\nValueError: bold"


def test_caret_notation_that_the_user_wrote_is_kept_in_pygments_2_traceback():
    entries = [
        f"{LINE_NUMBER}parse(\x1b[33m'\x1b[39m\x1b[33m^[[39m\x1b[39m\x1b[33m'\x1b[39m)\n",
        "\x1b[31mValueError\x1b[39m: ^[[39m",
    ]
    assert join_traceback(entries) == "----> 1 parse('^[[39m')\n\nValueError: ^[[39m"
