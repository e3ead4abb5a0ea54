"""`agsdk run`: executes a notebook in a headless kernel, and prints its prompts and outputs."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from agsdk_notebook import magic_syntax
from agsdk_notebook.commands import log_forwarding
from agsdk_notebook.commands.kernel_client import HeadlessKernel, format_import_expression, start_kernel
from agsdk_notebook.errors import InputError
from agsdk_notebook.filesystem import write_notebook
from agsdk_notebook.messages import Json
from agsdk_notebook.output_buffer import WIDGET_MIME_TYPE
from agsdk_notebook.text import escape_invisible, expand_user_path, strip_control_codes
from agsdk_notebook.tracebacks import join_traceback
from agsdk_notebook.values.notebook_cells import NotebookCell, parse_cells, read_notebook_file

_OUTPUT_TYPES = ("stream", "display_data", "execute_result", "error")
#: After Ctrl-C, requests that are in flight, and so already billed, get this long to finish.
_GRACE_SECONDS = 15


async def run_notebook(
    notebook: str | Path, out: str | Path | None = None, *, allow: Iterable[str] = (), replay_only: bool = False
) -> None:
    """Execute every code cell of a notebook in a new kernel, and print the prompts and outputs.

    Args:
        notebook: The path of the notebook.
        out: The path to write the executed notebook to. After a failure it has the outputs so far, unless it is
            `notebook` itself, which is then left unchanged.
        allow: The names of the tools that may run without approval.
        replay_only: If True, send no request: a prompt with no recorded answer is an error.

    Raises:
        InputError: If `notebook` cannot be read, or `out` is not a writable `.ipynb` path.
        AgentError: At the first cell that fails and has no `raises-exception` tag, or if the kernel dies.
    """
    input_path = expand_user_path(notebook)
    output_path = None if out is None else expand_user_path(out)
    if output_path and (output_path.suffix != ".ipynb" or not os.access(output_path.parent, os.W_OK)):
        raise InputError(f"Cannot write {output_path}. -o (out=) must be an .ipynb path in a writable directory.")
    document = read_notebook_file(input_path)
    has_completed = False
    environment = {"AGSDK_REPLAY": "only"} if replay_only else {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        if replay_only and not os.access(input_path.parent, os.W_OK):
            # A replay produces no new answers, so a temporary store loses nothing.
            environment["AGSDK_HOME"] = os.environ.get("AGSDK_HOME") or temporary_directory
        # The kernel echoes the output of a cell's subprocesses on its own stdout, which would print it twice.
        async with start_kernel(input_path, environment, stdout=subprocess.DEVNULL) as kernel:
            runner = _NotebookRunner(kernel, document)
            allowed_tools = [allow] if isinstance(allow, str) else list(allow)
            try:
                await kernel.run_while_alive(
                    runner.run_cells(allowed_tools), runner.format_crash_hint, grace_seconds=_GRACE_SECONDS
                )
                has_completed = True
            finally:
                if output_path and (has_completed or output_path.resolve() != input_path.resolve()):
                    write_notebook(output_path, document)


class OutputCollector:
    """Applies IOPub messages to the outputs of notebook cells.

    nbclient is not used because it drops the messages of a finished cell, which include background answers.
    """

    def __init__(self) -> None:
        #: The JSON of each cell, keyed by the ID of its execute request.
        self.cells_by_request_id: dict[str, Json] = {}
        self._outputs_by_display_id: dict[str, list[Json]] = defaultdict(list)
        #: The requests that sent `clear_output(wait=True)`, which takes effect at their next output.
        self._pending_clears: set[str] = set()

    def handle_message(self, message: Json) -> None:
        message_type = message["msg_type"]
        content = message["content"]
        request_id = message["parent_header"].get("msg_id")
        display_id = (content.pop("transient", None) or {}).get("display_id", "")
        if message_type == "update_display_data":
            for output in self._outputs_by_display_id[display_id]:
                output.update(content)
        elif (cell := self.cells_by_request_id.get(request_id)) is None:
            return
        elif message_type == "execute_input":
            cell["execution_count"] = content["execution_count"]
        elif message_type == "clear_output" and content.get("wait"):
            self._pending_clears.add(request_id)
        elif message_type == "clear_output":
            cell["outputs"].clear()
        elif message_type in _OUTPUT_TYPES:
            if request_id in self._pending_clears:
                self._pending_clears.remove(request_id)
                cell["outputs"].clear()
            self._append_output(cell["outputs"], {"output_type": message_type, **content}, display_id)

    def _append_output(self, outputs: list[Json], output: Json, display_id: str) -> None:
        """Append `output` to `outputs`, merging consecutive writes to the same stream."""
        if output["output_type"] == "stream" and outputs and outputs[-1].get("name") == output["name"]:
            outputs[-1]["text"] += output["text"]
        else:
            outputs.append(output)
        if display_id:
            self._outputs_by_display_id[display_id].append(output)


class _NotebookRunner:
    """Executes the code cells of a notebook document, and replaces their outputs in that document."""

    def __init__(self, kernel: HeadlessKernel, document: Json) -> None:
        self._kernel = kernel
        self._collector = OutputCollector()
        self._current_cell_number = 0
        #: The `%%agent` cells whose turns continued in the background.
        self._background_cells: list[tuple[NotebookCell, Json]] = []
        cells = zip(parse_cells(document), document["cells"], strict=True)
        self._code_cells = [(cell, cell_json) for cell, cell_json in cells if cell.cell_type == "code"]
        for _, cell_json in self._code_cells:
            cell_json.update(outputs=[], execution_count=None)

    def format_crash_hint(self) -> str:
        return f"It was running cell {self._current_cell_number}, which may need more memory."

    async def run_cells(self, allowed_tools: list[str]) -> None:
        """Run the cells in order, then wait for the background turns and print their answers."""
        hooks_module = format_import_expression("commands.kernel_hooks")
        await self._run_code(f"{format_import_expression('commands.log_forwarding')}.configure_kernel(get_ipython())")
        uses_package = any("agsdk_notebook" in cell.source for cell, _ in self._code_cells)
        if uses_package:
            # A model may read the outputs of the cells above `%load_ext`, and there is no frontend to supply them.
            await self._run_code(
                f"{format_import_expression('notebook.execution_tracker')}.get_execution_tracker(get_ipython());"
            )
        if allowed_tools:
            await self._run_code(f"{hooks_module}.allow_tools({allowed_tools!r})")
        for cell, cell_json in self._code_cells:
            if self._kernel.is_shutting_down:
                return
            if cell.source.strip():
                await self._run_cell(cell, cell_json)
        if uses_package:
            await self._run_code(f"await {hooks_module}.wait_for_background_turns()")
        for cell, cell_json in self._background_cells:
            _print_prompt(cell)
            _print_outputs(cell_json)

    async def _run_code(self, code: str) -> None:
        """Run `code`, which belongs to no cell. Raise `AgentError` if it fails."""
        await self._process_messages(self._kernel.send_execute_request(code))
        if error := await self._kernel.wait_for_reply():
            raise error

    async def _run_cell(self, cell: NotebookCell, cell_json: Json) -> None:
        self._current_cell_number = cell.number
        request_id = self._kernel.send_execute_request(cell.source, cell)
        self._collector.cells_by_request_id[request_id] = cell_json
        _print_prompt(cell)
        await self._process_messages(request_id)
        _print_outputs(cell_json)
        # A turn replaces its widget with static output when it ends, so a remaining widget is a background turn.
        has_widget = any(WIDGET_MIME_TYPE in output.get("data", ()) for output in cell_json["outputs"])
        if has_widget and _is_agent_cell(cell):
            self._background_cells.append((cell, cell_json))
        error = await self._kernel.wait_for_reply(cell)
        if error and "raises-exception" not in cell_json.get("metadata", {}).get("tags", ()):
            raise error

    async def _process_messages(self, request_id: str) -> None:
        """Handle IOPub messages until the kernel reports that it has finished `request_id`."""
        while True:
            message = await self._kernel.client.get_iopub_msg()
            content = message["content"]
            if content.get("execution_state") == "idle" and message["parent_header"].get("msg_id") == request_id:
                return
            if message["msg_type"] == log_forwarding.LOCAL_MODEL_PROGRESS:
                print(content["text"], end="\r", file=sys.stderr, flush=True)
            if message["msg_type"] == log_forwarding.TOOL_CALLS:
                print(escape_invisible(content["text"]), end="\n\n", flush=True)
            self._collector.handle_message(message)
            await asyncio.sleep(0)  # Yield, so that Ctrl-C is handled even if a cell prints continuously.


def _is_agent_cell(cell: NotebookCell) -> bool:
    return magic_syntax.parse_agent_cell(cell.source, allow_wrappers=False) is not None


def _print_prompt(cell: NotebookCell) -> None:
    """Print the body of `cell` as a block quote, if it is an `%%agent` cell."""
    if _is_agent_cell(cell):
        lines = cell.source.strip().split("\n")[1:]
        print(strip_control_codes("".join(f"\n> {line}" for line in lines)), end="\n\n", flush=True)


def _print_outputs(cell_json: Json) -> None:
    for output in cell_json["outputs"]:
        # A one-line traceback is an AgentError, which the command prints when it exits.
        if len(traceback := output.get("traceback", ())) > 1:
            print(join_traceback(traceback), file=sys.stderr, flush=True)
        elif text := output.get("text") or output.get("data", {}).get("text/plain"):
            print(strip_control_codes(text).removesuffix("\n"), flush=True)
