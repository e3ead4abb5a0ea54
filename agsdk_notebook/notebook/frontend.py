"""The kernel's connection to the open notebook. `frontend.js` is the other end, and documents the messages.

anywidget's frontend runs the script in a widget that is never displayed. The widget's comm is opened directly,
because importing ipywidgets would delay `%load_ext` and the connection.
"""

import asyncio
import concurrent.futures
import importlib.resources
import json
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import comm

from agsdk_notebook.callbacks import CallbackList
from agsdk_notebook.errors import PageError
from agsdk_notebook.messages import Json
from agsdk_notebook.notebook import comm_interceptor

#: The longest wait for the next chunk of a reply.
_REPLY_TIMEOUT_SECONDS = 5
#: A tab that has not announced itself on a new comm within this time is considered closed.
_ANNOUNCE_TIMEOUT_SECONDS = 1
#: A tab that has not announced itself this long after the scripts were first sent is assumed to lack anywidget.
_SCRIPT_LOAD_TIMEOUT_SECONDS = 10
#: A tab that neither acknowledges a command nor is replaced within this time is assumed to be closed.
_ACKNOWLEDGEMENT_TIMEOUT_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.05


@dataclass
class BrowserTab:
    client_id: str
    #: Relative to the Jupyter server's root directory.
    notebook_path: str
    comm: Any
    #: The sequence number of the newest comm on which the tab has announced itself.
    comm_generation: int
    #: True from a request's timeout until the tab's next message.
    is_unresponsive: bool = False


@dataclass
class _PendingReply:
    chunks: list[bytes] = field(default_factory=list)
    #: Resolves to the joined chunks.
    future: "concurrent.futures.Future[bytes]" = field(default_factory=concurrent.futures.Future)


class Frontend:
    """Tracks the browser tabs that have the notebook open, and sends them commands."""

    def __init__(self) -> None:
        #: By client id. The id of a reloaded or closed tab maps to the tab that replaced it.
        self._tabs: dict[str, BrowserTab] = {}
        self._pending_replies: dict[str, _PendingReply] = {}
        self.is_open = False
        self._opened_at = 0.0
        self._comm_generation = 0
        #: Called, on any thread, when a tab announces itself or its notebook's new path.
        self.on_tab_announce = CallbackList()
        #: Called, on any thread, when a tab replaces one that was reloaded or closed.
        self.on_tab_replaced = CallbackList()

    def open(self) -> None:
        """Load the scripts in every open tab, and in each tab that loads later. Idempotent."""
        if not self.is_open and comm_interceptor.ensure_interceptor():
            self.is_open = True
            self._opened_at = time.monotonic()
            self._load_scripts()
            comm_interceptor.on_frontend_load.append(self._load_scripts)

    def get_tab(self, client_id: str | None = None) -> BrowserTab | None:
        """Return the tab for `client_id` (default: the newest tab), or None if it is unknown or unresponsive."""
        tab = next(reversed(self._tabs.values()), None) if client_id is None else self._tabs.get(client_id)
        return tab if tab and not tab.is_unresponsive else None

    def get_replacement_tab(self, client_id: str) -> BrowserTab | None:
        """Return the tab that replaced the reloaded or closed tab `client_id`, if any."""
        tab = self._tabs.get(client_id)
        return tab if tab and tab.client_id != client_id else None

    def has_client(self, client_id: str) -> bool:
        return client_id in self._tabs

    def ping_tabs(self) -> None:
        """Make every open tab announce itself again, and replace those that do not."""
        self._load_scripts()
        _start_thread(self._replace_closed_tabs, self._comm_generation)

    def send_command(self, tab: BrowserTab, command: str, **options: object) -> None:
        """Run a command of `frontend.js` in `tab`, without waiting for a reply."""
        tab.comm.send({"method": "custom", "content": {"clientId": tab.client_id, "command": command, **options}})

    async def send_request(self, tab: BrowserTab, command: str, **options: object) -> Any:
        """Run a command of `frontend.js` in `tab` and return its result.

        Raises:
            PageError: The command threw, or no chunk of the reply arrived for `_REPLY_TIMEOUT_SECONDS`.
        """
        request_id = uuid.uuid4().hex
        reply = self._pending_replies[request_id] = _PendingReply()
        future = asyncio.wrap_future(reply.future)
        chunk_count = -1
        try:
            self.send_command(tab, command, requestId=request_id, **options)
            while len(reply.chunks) > chunk_count and not reply.future.done():
                chunk_count = len(reply.chunks)
                await asyncio.wait([future], timeout=_REPLY_TIMEOUT_SECONDS)
        finally:
            del self._pending_replies[request_id]
        # Do not reword these two errors: `edit_cell` returns them to the model, so they are part of cache keys.
        if not reply.future.done():
            tab.is_unresponsive = True
            raise PageError(f"The page did not answer in {_REPLY_TIMEOUT_SECONDS} s.")
        response = json.loads(reply.future.result())
        if "error" in response:
            raise PageError(f"The page could not do that ({response['error']}).")
        return response.get("result")

    def wait_for_acknowledgement(self, client_id: str, command: str, **options: object) -> bool:
        """Run a command of `frontend.js`, and block until it has finished. Call this on a thread.

        If the tab is reloaded in the meantime, the command is sent to its replacement.

        Returns:
            False if the tab `client_id` has no script, so that the command was not sent.
        """
        while not self.has_client(client_id):
            if not self.is_open or time.monotonic() > self._opened_at + _SCRIPT_LOAD_TIMEOUT_SECONDS:
                return False
            time.sleep(_POLL_INTERVAL_SECONDS)
        tab = None
        request_id = uuid.uuid4().hex
        reply = self._pending_replies[request_id] = _PendingReply()
        deadline = time.monotonic() + _ACKNOWLEDGEMENT_TIMEOUT_SECONDS
        while not reply.future.done() and time.monotonic() < deadline:
            if tab is not self._tabs[client_id]:
                tab = self._tabs[client_id]
                self.send_command(tab, command, requestId=request_id, **options)
            concurrent.futures.wait([reply.future], _POLL_INTERVAL_SECONDS)
        del self._pending_replies[request_id]
        return True

    def _load_scripts(self) -> None:
        """Load the scripts in the tabs that are open now. A tab that loads later restores only ipywidgets' widgets."""
        self._load_script("outputs.js")
        self._load_script("frontend.js")

    def _load_script(self, file_name: str) -> None:
        comm_id = comm_interceptor.create_comm_id()
        state = {
            "comm_id": comm_id,
            "_model_module": "anywidget",
            "_model_name": "AnyModel",
            "_model_module_version": "*",
            "_view_module": "anywidget",
            "_view_name": "AnyView",
            "_view_module_version": "*",
            "_anywidget_id": f"agsdk_notebook.{file_name}",
            "_esm": (importlib.resources.files(__package__) / file_name).read_text(encoding="utf-8"),
        }
        data: Json = {"state": state, "buffer_paths": []}
        generation = self._comm_generation = self._comm_generation + 1
        comm_interceptor.register_comm_handler(
            comm_id, lambda message: self._handle_message(widget_comm, generation, message)
        )
        widget_comm: Any = comm.create_comm(comm_id=comm_id, target_name="jupyter.widget", primary=False)
        # Answer the frontend's `request_state`, which the interceptor forwards to the kernel.
        widget_comm.on_msg(lambda _: widget_comm.send({"method": "update", **data}))
        widget_comm.open(data, {"version": "2.1.0"})

    def _handle_message(self, widget_comm: Any, generation: int, message: Json) -> None:
        content = message.get("content", {})
        if content.get("type") == "announce":
            self._register_tab(content["clientId"], content["path"], widget_comm, generation)
            self.on_tab_announce.notify()
        elif tab := self._tabs.get(content.get("clientId")):
            tab.is_unresponsive = False
            if reply := self._pending_replies.get(content.get("requestId")):
                reply.chunks += map(bytes, message["buffers"])
                if content["isLast"] and not reply.future.done() and reply.future.set_running_or_notify_cancel():
                    reply.future.set_result(b"".join(reply.chunks))

    def _register_tab(self, client_id: str, notebook_path: str, widget_comm: Any, generation: int) -> None:
        tab = self._tabs.get(client_id)
        if tab and tab.client_id == client_id:
            tab.notebook_path = notebook_path
            tab.is_unresponsive = False
            tab.comm_generation = max(tab.comm_generation, generation)
            return
        self._tabs[client_id] = BrowserTab(client_id, notebook_path, widget_comm, generation)
        _start_thread(self._restore_tab, client_id)

    def _restore_tab(self, client_id: str) -> None:
        """Give a new tab this package's widgets in their current state, then let it replace any closed tab.

        The tab's widget manager abandons its own restoration after four seconds, and drops the updates that arrive
        while it loads its classes.
        """
        with comm_interceptor.WIDGET_LOCK:
            widgets = dict(comm_interceptor.open_widgets)
            states = {model_id: widget.get_state() for model_id, widget in widgets.items()}
        if widgets:
            self.wait_for_acknowledgement(client_id, "restoreWidgets", states=states)
        for widget in widgets.values():
            _resend_state(widget)
        self._replace_closed_tabs(self._tabs[client_id].comm_generation)

    def _replace_closed_tabs(self, generation: int) -> None:
        """Map each tab that does not announce itself on comm `generation` to an open tab with the same notebook."""
        time.sleep(_ANNOUNCE_TIMEOUT_SECONDS)
        tabs = dict(self._tabs)
        open_tabs_by_path = {tab.notebook_path: tab for tab in tabs.values() if tab.comm_generation >= generation}
        replacements = {
            client_id: open_tabs_by_path[tab.notebook_path]
            for client_id, tab in tabs.items()
            if tab.comm_generation < generation and tab.notebook_path in open_tabs_by_path
        }
        if replacements:
            self._tabs |= replacements
            self.on_tab_replaced.notify()


def _resend_state(widget: Any) -> None:
    """Send the state of `widget` if it is open, and again if another thread has changed it in the meantime."""
    sent_state = None
    with comm_interceptor.WIDGET_LOCK:
        while widget.comm and (state := widget.get_state()) != sent_state:
            widget.comm.send({"method": "update", "state": state, "buffer_paths": []})
            sent_state = state


def _start_thread(function: Callable[..., None], argument: object) -> None:
    threading.Thread(target=function, args=(argument,), name="agsdk-frontend", daemon=True).start()
