"""A notebook with no frontend: a real kernel, and a file that the test saves explicitly."""

import os
import time

import nbformat

from tests.support.provider import make_tool_call

#: Makes every later import of the package fail in a kernel.
UNINSTALL = "import sys; sys.modules['agsdk_notebook'] = None"


IMPORTS_SOURCE = """
import numpy as np, pandas as pd, matplotlib.pyplot as plt
from IPython.display import HTML, SVG, Markdown, clear_output, display
"""


def make_python_call(code):
    return make_tool_call("run_python", code=code)


class SavedNotebook:
    def __init__(self, start_kernel, path):
        self.path = path
        self._start_kernel = start_kernel
        self.cells = []
        self._deleted_cell_ids = []
        self.restart_kernel()

    def restart_kernel(self):
        self.kernel = self._start_kernel(notebook=self.path)

    def add_cell(self, source, cell_type="code", index=None):
        cell = getattr(nbformat.v4, f"new_{cell_type}_cell")(source)
        self.cells.insert(len(self.cells) if index is None else index, cell)
        return cell

    def add_and_save(self, source):
        """Append a code cell and save the file, so that the cell's position is known without a frontend."""
        cell = self.add_cell(source)
        self.save()
        return cell

    def delete_cell(self, cell):
        self.cells.remove(cell)
        self._deleted_cell_ids.append(cell.id)

    def submit(self, cell, **options):
        deleted_cell_ids = self._deleted_cell_ids
        self._deleted_cell_ids = []
        execution = self.kernel.submit(cell.source, cell.id, deletedCells=deleted_cell_ids, **options)
        dict.__setitem__(cell, "outputs", execution.outputs)
        return execution

    def try_run(self, cell, **options):
        return self.kernel.wait_for_completion(
            self.submit(self.add_cell(cell) if isinstance(cell, str) else cell, **options)
        )

    def run(self, cell, **options):
        execution = self.try_run(cell, **options)
        assert execution.is_ok, "\n".join(execution.reply["traceback"])
        return execution

    def run_all(self):
        return [self.run(cell) for cell in self.cells if cell.cell_type == "code"]

    def save(self):
        # nbformat.write would validate each line of each output, which takes seconds in a large notebook.
        document = nbformat.from_dict(nbformat.v4.new_notebook() | {"cells": self.cells})
        self.path.write_text(nbformat.v4.writes(document), encoding="utf-8")
        # The filesystem's coarse clock could date the file before the last execution.
        os.utime(self.path, (time.time(), time.time()))
