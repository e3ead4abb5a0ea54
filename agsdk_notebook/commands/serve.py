"""`agsdk serve`: logs trigger runs to stdout, and keeps a notebook's triggers running in a headless kernel."""

import asyncio
import logging
import sys
from pathlib import Path

from agsdk_notebook.commands.kernel_client import HeadlessKernel, format_import_expression, start_kernel
from agsdk_notebook.errors import InputError
from agsdk_notebook.sessions import Session
from agsdk_notebook.triggers.health import run_logger
from agsdk_notebook.triggers.sources.webhook import WebhookSource
from agsdk_notebook.values.notebook_cells import NotebookCell, parse_cells, read_notebook_file

_ENABLE_LOGGING_CODE = f"{format_import_expression('commands.serve')}.enable_run_logging()"
_LOG_TRIGGERS_CODE = (
    f"{format_import_expression('commands.serve')}.log_triggers(__import__('agsdk_notebook').session())"
)


def enable_run_logging() -> None:
    # In a kernel, sys.stdout goes to the cell, whereas sys.__stdout__ is inherited from the `agsdk` process.
    handler = logging.StreamHandler(sys.__stdout__)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    run_logger.addHandler(handler)
    run_logger.setLevel(logging.INFO)


def log_triggers(session: Session) -> None:
    """Log each trigger with its warnings and `curl` command. Raise `InputError` if there is no trigger."""
    triggers = list(session.triggers)
    if not triggers:
        raise InputError("No trigger is defined, so there is nothing to serve. Add one.")
    for trigger in triggers:
        run_logger.info("%s: %s %s", trigger.name, trigger.source.kind, trigger.source.description)
        for warning in trigger.warnings:
            run_logger.info("  %s", warning)
        if isinstance(trigger.source, WebhookSource):
            run_logger.info("  %s", trigger.source.curl_command)
    run_logger.info("Serving. Press Ctrl-C to stop.")


async def serve_notebook(path: Path, model: str | None) -> None:
    """Execute the notebook at `path`, with `model` as its default, and keep the kernel alive until cancelled."""
    cells = [cell for cell in parse_cells(read_notebook_file(path)) if cell.cell_type == "code"]
    environment = {"AGSDK_MODEL": model} if model else {}
    async with start_kernel(path, environment, "--IPKernelApp.capture_fd_output=False") as kernel:
        await kernel.run_while_alive(
            _run_cells_and_wait(kernel, cells), lambda: "Restart `agsdk serve`: queued events are kept."
        )


async def _run_cells_and_wait(kernel: HeadlessKernel, cells: list[NotebookCell]) -> None:
    kernel.client.iopub_channel.stop()  # The outputs are unused, and unread messages would accumulate in memory.
    cell_requests = [(cell.source, cell) for cell in cells]
    for code, cell in [(_ENABLE_LOGGING_CODE, None), *cell_requests, (_LOG_TRIGGERS_CODE, None)]:
        kernel.send_execute_request(code, cell)
        if error := await kernel.wait_for_reply(cell):
            raise error
    await asyncio.Future()
