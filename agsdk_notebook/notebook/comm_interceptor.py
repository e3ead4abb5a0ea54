"""Interception of comm messages to our widgets, so that they do not queue behind the running cell."""

import logging
import threading
import uuid
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython

from agsdk_notebook.callbacks import CallbackList
from agsdk_notebook.messages import Json
from agsdk_notebook.widget_state import MODEL_ID_PREFIX

_CONTROL_TARGET_NAME = "jupyter.widget.control"

_log = logging.getLogger(__name__)
_handlers_by_comm_id: dict[str, Callable[[Json], object]] = {}
#: The control comms that a frontend has opened and on which it has not yet requested the widget states.
_pending_control_comm_ids: set[str] = set()
_is_installed = False
#: Called when a newly loaded frontend has requested the kernel's widgets.
on_frontend_load = CallbackList()
#: This package's open widgets, by model id.
open_widgets: dict[str, Any] = {}
#: Held while opening or closing a widget, and while listing the open widgets on another thread.
WIDGET_LOCK = threading.RLock()


def create_comm_id() -> str:
    return MODEL_ID_PREFIX + uuid.uuid4().hex[len(MODEL_ID_PREFIX) :]


def ensure_interceptor() -> bool:
    """Install the interceptor once. Return False if this kernel does not support it."""
    global _is_installed
    kernel: Any = getattr(get_ipython(), "kernel", None)
    stream = getattr(kernel, "shell_stream", None)
    if not _is_installed and (forward := getattr(stream, "_recv_callback", None)):
        kernel.shell_stream._recv_callback = lambda frames: None if _handle_message(kernel, frames) else forward(frames)
        # A message can arrive after its widget has closed. The warning about that would become a cell's output.
        logging.getLogger("Comm").addFilter(
            lambda record: f"No such comm: {MODEL_ID_PREFIX}" not in record.getMessage()
        )
        _is_installed = True
    return _is_installed


def register_comm_handler(comm_id: str, callback: Callable[[Json], object]) -> None:
    """Call `callback` with the data of each message on `comm_id`.

    On ipykernel 7 `callback` runs on another thread, even while the kernel's event loop is blocked.
    """
    if ensure_interceptor():
        _handlers_by_comm_id[comm_id] = callback


def unregister_comm_handler(comm_id: str) -> None:
    _handlers_by_comm_id.pop(comm_id, None)


def _handle_message(kernel: Any, frames: list[Any]) -> bool:
    """Dispatch a shell message to its handler. Return False if the kernel should process it instead."""
    session = kernel.session
    try:
        message = session.deserialize(session.feed_identities(frames, copy=False)[1], content=False, copy=False)
        content = session.unpack(message["content"]) if message["msg_type"].startswith("comm_") else {}
        if message["msg_type"] == "comm_close":
            # A tab that is still loading closes each new comm, which would disconnect the widget from every tab.
            return bool(content["comm_id"].startswith(MODEL_ID_PREFIX))
        if _handle_control_message(kernel, message | {"content": content}):
            return True
        handler = _handlers_by_comm_id.get(content.get("comm_id", ""))
        if handler is None or content["data"]["method"] not in ("custom", "update"):
            return False
    except Exception:  # The kernel reports a malformed message itself.
        return False
    try:
        handler(content["data"] | {"buffers": message["buffers"]})
        if content["data"]["method"] == "update":
            _acknowledge_update(kernel, message["header"])
    except Exception:
        _log.exception("A widget's message handler failed.")
    return True


def _handle_control_message(kernel: Any, message: Json) -> bool:
    """Process `message` now if it is part of a request for all widget states, and return whether it was.

    A newly loaded frontend renders no widget until the kernel has answered that request.
    """
    content = message["content"]
    if content.get("target_name") == _CONTROL_TARGET_NAME:
        _pending_control_comm_ids.add(content["comm_id"])
        kernel.comm_manager.comm_open(None, None, message)
        return True
    if content.get("comm_id") in _pending_control_comm_ids:
        _pending_control_comm_ids.remove(content["comm_id"])
        with WIDGET_LOCK:
            kernel.comm_manager.comm_msg(None, None, message)
        on_frontend_load.notify()
        return True
    return False


def _acknowledge_update(kernel: Any, header: Json) -> None:
    """Publish the idle status that a widget awaits before its next update, then restore the running cell's status."""

    def send_status(state: str, parent: Json) -> None:
        kernel.session.send(kernel.iopub_socket, "status", {"execution_state": state}, parent=parent)

    send_status("idle", header)
    cell = kernel.shell.agsdk_cells.current_cell
    if cell.is_running:
        send_status("busy", cell.request_header)
        if not cell.is_running:  # The cell ended on the main thread between the check and the busy status.
            send_status("idle", header)
