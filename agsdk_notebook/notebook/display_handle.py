"""A view's outputs in a cell, which can be updated after the cell has ended."""

import sys
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from ipykernel.zmqshell import ZMQDisplayPublisher
from IPython.core.interactiveshell import InteractiveShell

from agsdk_notebook.agent.cells import CellContext
from agsdk_notebook.messages import Json
from agsdk_notebook.notebook import output_capture
from agsdk_notebook.values.notebook_cells import METADATA_KEY


def create_display_data(data: Json, part: str, **metadata: object) -> Json:
    """Create a `display_data` output with `part` and `metadata` under the agsdk metadata key."""
    return {"output_type": "display_data", "data": data, "metadata": {METADATA_KEY: {"part": part, **metadata}}}


#: Replaces an output that is no longer needed: the Jupyter protocol can update an output but not remove it.
BLANK_OUTPUT = create_display_data({"text/plain": ""}, "blank")


class DisplayHandle:
    """A list of outputs in one execution of a cell."""

    def __init__(self, shell: InteractiveShell, cell: CellContext, on_change: Callable[[CellContext], None]) -> None:
        self._shell: Any = shell
        self._cell = cell
        self._publisher = shell.display_pub
        self._on_change = on_change
        self._id = uuid.uuid4().hex
        self._outputs: list[Json] = []

    def update(self, outputs: Sequence[Json]) -> None:
        """Publish the `outputs` that changed, and blank any surplus. Any thread may call this, but not concurrently."""
        previous = self._outputs
        padding = [BLANK_OUTPUT] * (len(previous) - len(outputs))
        self._outputs = [*outputs, *padding]
        for index, output in enumerate(self._outputs):
            if index >= len(previous) or output != previous[index]:
                self._publish(output, f"{self._id}-{index}", is_update=index < len(previous))
        if self._outputs != previous:
            self._on_change(self._cell)

    def _publish(self, output: Json, display_id: str, *, is_update: bool) -> None:
        content = {"data": output["data"], "metadata": output["metadata"], "transient": {"display_id": display_id}}
        header = self._cell.request_header
        if not (header and isinstance(self._publisher, ZMQDisplayPublisher)):
            # `%%capture`, for example, substitutes its own publisher.
            with output_capture.capture_output(None):
                self._publisher.publish(**content, update=is_update)
            return
        if not is_update and threading.current_thread() is threading.main_thread():
            sys.stdout.flush()
        # IPython's publisher would send the output to the cell that is running now, so set the parent explicitly.
        kernel = self._shell.kernel
        message_type = "update_display_data" if is_update else "display_data"
        kernel.session.send(kernel.iopub_socket, message_type, content, parent=header, ident=message_type.encode())
        self._cell.output.display(output["data"], output["metadata"], display_id=display_id, is_update=is_update)
