"""What a headless kernel publishes to `agsdk run`: every output, and the log records that no frontend shows."""

import logging
from typing import Any

#: Each constant is the name of a logger, and the type of the kernel messages that carry its records.
TOOL_CALLS = "agsdk_notebook.tool_calls"
LOCAL_MODEL_PROGRESS = "agsdk_notebook.local_model_progress"


class _IOPubHandler(logging.Handler):
    """Publishes each record as a kernel message that is not an output, so that the notebook does not save it."""

    def __init__(self, kernel: Any) -> None:
        super().__init__()
        self._kernel = kernel

    def emit(self, record: logging.LogRecord) -> None:
        self._kernel.session.send(self._kernel.iopub_socket, record.name, {"text": record.getMessage()})


def configure_kernel(shell: Any) -> None:
    """Make the kernel of `shell` publish the records of both loggers, and queue its messages without limit."""
    # By default ZeroMQ drops each message while 1,000 are queued, including the status that ends a cell.
    iopub_thread = shell.kernel.iopub_thread
    iopub_thread.schedule(lambda: iopub_thread.socket.set_hwm(0))
    for name in (TOOL_CALLS, LOCAL_MODEL_PROGRESS):
        logger = logging.getLogger(name)
        logger.addHandler(_IOPubHandler(shell.kernel))
        logger.setLevel(logging.INFO)
        logger.propagate = False
