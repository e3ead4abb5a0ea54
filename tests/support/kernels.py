"""A real kernel, driven the way JupyterLab drives it."""

import ast
import contextlib
import os
import queue
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from jupyter_client.manager import KernelManager

from tests.support.waiting import wait_until


def list_runtime_processes(parent=None):
    """Return the running SDK runtime processes among the children of `parent`."""
    processes = []
    for child in (parent or psutil.Process()).children():
        with contextlib.suppress(psutil.NoSuchProcess):  # A child can exit at any time.
            if child.name() == "localharness" and is_alive(child):
                processes.append(child)
    return processes


#: By default, ZeroMQ drops messages when 1,000 are queued, which loses the end of a burst if the reader is descheduled.
_UNLIMITED_IOPUB_CODE = (
    "(lambda thread: thread.schedule(lambda: setattr(thread.socket, 'sndhwm', 0)))(get_ipython().kernel.iopub_thread)"
)
WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
AGSDK_EXECUTABLE = str(Path(sys.executable).with_name("agsdk"))
#: Root bypasses file permissions unless it drops this capability.
UNPRIVILEGED_COMMAND_PREFIX = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []


def run_cli(*arguments, command_prefix=(), **options):
    return subprocess.run(
        [*command_prefix, AGSDK_EXECUTABLE, *map(str, arguments)],
        capture_output=True,
        text=True,
        check=False,
        **options,
    )


def build_patch_code(target, value_code):
    """Return a line of code that sets the attribute at the dotted path `target` to the expression `value_code`.

    Unlike an assignment, the code raises AttributeError if the attribute does not exist.
    """
    return f"__import__('unittest.mock').mock.patch({target!r}, {value_code}).start();\n"


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@dataclass
class Execution:
    message_id: str
    reply: dict | None = None
    is_idle: bool = False
    stream_text: str = ""
    displays: list = field(default_factory=list)
    tracebacks: list = field(default_factory=list)
    #: The outputs in notebook format.
    outputs: list = field(default_factory=list)

    @property
    def is_ok(self):
        return self.reply["status"] == "ok"

    @property
    def error(self):
        assert not self.is_ok, f"the cell succeeded: {self.text}"
        return self.reply["evalue"]

    @property
    def text(self):
        return self.stream_text + "\n".join(display.get("text/plain", "") for display in self.displays)

    @property
    def markdown(self):
        return "\n".join(display.get("text/markdown", "") for display in self.displays)

    @property
    def new_cells(self):
        return [item["text"] for item in self.reply.get("payload", []) if item["source"] == "set_next_input"]


class KernelDriver:
    def __init__(self, directory, notebook="work.ipynb", python_executable=None, **environment):
        session_environment = {"JPY_SESSION_NAME": str(directory / notebook)} if notebook else {}
        # With TCP, the other worker may take one of the five ports before the kernel has bound it.
        self.manager = KernelManager(transport="ipc", ip=f"{tempfile.gettempdir()}/kernel-{uuid.uuid4().hex[:12]}")
        # The default sends SIGTERM after 2.5 s, which interrupts the kernel's exit handlers on a busy machine.
        self.manager.shutdown_wait_time = 60
        self.manager.kernel_spec_manager.kernel_dirs = []
        if python_executable:
            self.manager.kernel_spec.argv[0] = str(python_executable)
        self.manager.start_kernel(
            cwd=str(directory),
            env=os.environ | session_environment | environment,
            extra_arguments=["--log-level=ERROR", f"--IPKernelApp.exec_lines={_UNLIMITED_IOPUB_CODE}"],
        )
        self.process = psutil.Process(self.manager.provisioner.pid)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.executions = {}
        self.widgets = {}
        self._displays = {}
        self._changed_at = {}
        #: Called with each iopub message.
        self.on_message = lambda message: None

    def submit(self, code, cell_id=None, allow_stdin=True, stop_on_error=False, **metadata):
        """Send an execute request. With `stop_on_error`, an error aborts queued requests and those sent just after."""
        content = {"code": code, "silent": False, "store_history": True, "allow_stdin": allow_stdin}
        content["stop_on_error"] = stop_on_error
        request = self.client.session.msg(
            "execute_request", content, metadata={"cellId": cell_id, **metadata} if cell_id else {}
        )
        self.client.shell_channel.send(request)
        return self.executions.setdefault(request["msg_id"], Execution(request["msg_id"]))

    def wait_for_completion(self, execution, timeout=60):
        self.wait_until(lambda: execution.reply and execution.is_idle, timeout)
        return execution

    def try_run(self, code, cell_id=None, allow_stdin=True, timeout=60, **metadata):
        return self.wait_for_completion(self.submit(code, cell_id, allow_stdin, **metadata), timeout)

    def run(self, code, cell_id=None, allow_stdin=True, timeout=60, **metadata):
        execution = self.try_run(code, cell_id, allow_stdin, timeout, **metadata)
        assert execution.is_ok, "\n".join(execution.reply.get("traceback", []))
        return execution

    def evaluate(self, expression):
        return ast.literal_eval(self.run(f"print(repr({expression}))").stream_text)

    def wait_until(self, condition, timeout=60):
        return wait_until(lambda: self.process_messages() or condition(), timeout)

    def process_messages(self):
        for channel in (self.client.iopub_channel, self.client.shell_channel):
            while True:
                try:
                    self._handle_message(channel.get_msg(timeout=0))
                except queue.Empty:
                    break

    def _handle_message(self, message):
        message_type = message["msg_type"]
        content = message["content"]
        execution = self.executions.get(message["parent_header"].get("msg_id"), Execution(""))
        self.on_message(message)
        if message_type == "execute_reply":
            execution.reply = content
        elif message_type == "status":
            execution.is_idle = content["execution_state"] == "idle"
        elif message_type == "stream":
            execution.stream_text += content["text"]
            execution.outputs.append({"output_type": message_type, **content})
        elif message_type == "error":
            execution.tracebacks.append(content["traceback"])
            execution.outputs.append({"output_type": message_type, **content})
        elif message_type in ("display_data", "execute_result"):
            execution.displays.append(content["data"])
            display_id = (content.pop("transient", None) or {}).get("display_id")
            execution.outputs.append({"output_type": message_type, **content})
            self._displays[display_id] = execution.outputs[-1]
        elif message_type == "update_display_data":
            output = self._displays.get(content["transient"]["display_id"], {"data": {}})
            output["data"].clear()
            output["data"].update(content["data"])
            output["metadata"] = content["metadata"]
        elif message_type in ("comm_open", "comm_msg") and isinstance(content["data"], dict):
            self.widgets.setdefault(content["comm_id"], {}).update(content["data"].get("state", {}))
            self._changed_at[content["comm_id"]] = time.monotonic()
        elif message_type == "comm_close":
            self.widgets.pop(content["comm_id"], None)

    @property
    def widget_html(self):
        """The HTML of all the open widgets."""
        values = (state.get("value") for state in self.widgets.values())
        return "\n".join(value for value in values if isinstance(value, str) and "<style>" not in value)

    def wait_for_text(self, text):
        self.wait_until(lambda: text in self.widget_html)

    def wait_for_widget(self, **traits):
        def find_widget_ids():
            return [key for key, state in self.widgets.items() if traits.items() <= state.items()]

        return self.wait_until(find_widget_ids)[-1]

    def send_comm_message(self, comm_id, data):
        self.client.shell_channel.send(self.client.session.msg("comm_msg", {"comm_id": comm_id, "data": data}))

    def click(self, label, *, skip_debounce=False):
        """Click the button `label`, after the half second in which a debounced button ignores clicks."""
        button = self.wait_for_widget(description=label)
        # A button's comm opens before its handler is registered. A user can click it only once it has a parent.
        self.wait_until(lambda: self._find_sibling_lists(button))
        if "ag-debounced" in self.widgets[button]["_dom_classes"] and not skip_debounce:
            self.wait_until(lambda: time.monotonic() > self._changed_at[button] + 0.5)
        self.send_comm_message(button, {"method": "custom", "content": {"event": "click"}})
        return button

    def _find_sibling_lists(self, widget_id):
        children_lists = [state.get("children", ()) for state in self.widgets.values()]
        return [children for children in children_lists if f"IPY_MODEL_{widget_id}" in children]

    def fill(self, text, **traits):
        self.send_comm_message(
            self.wait_for_widget(**{"continuous_update": False} | traits),
            {"method": "update", "state": {"value": text}},
        )

    def submit_form(self, label):
        """Click a form's button and wait until all its buttons are closed, so that no later click finds one."""
        button = self.wait_for_widget(description=label)
        siblings = self.wait_until(lambda: self._find_sibling_lists(button))[0]
        buttons = {child.removeprefix("IPY_MODEL_") for child in siblings}
        self.click(label)
        self.wait_until(lambda: buttons.isdisjoint(self.widgets))

    def send_stdin(self, text):
        request = self.client.get_stdin_msg(timeout=60)
        self.client.input(text)
        return request["content"]

    def interrupt(self):
        self.manager.interrupt_kernel()

    def close(self, now=False):
        if self.manager.has_kernel:
            self.client.stop_channels()
            self.manager.shutdown_kernel(now=now)

    def kill(self):
        self.manager.provisioner.process.kill()
        self.close(now=True)
