"""Asking a prompt as if from a notebook cell, without a kernel."""

import contextlib

from agsdk_notebook.agent.cells import CURRENT_CELL, CellContext


@contextlib.contextmanager
def enter_cell(name):
    token = CURRENT_CELL.set(CellContext(name))
    yield
    CURRENT_CELL.reset(token)


async def ask_in_cell(chat, name, prompt, **options):
    with enter_cell(name):
        return await chat.ask(prompt, **options)
