"""Hooks on stdout, stderr and IPython's display system.

They capture a tool's output per asyncio task, and copy each cell's output so that the notebook can be read when
JupyterLab is not connected.
"""

import codecs
import contextlib
import contextvars
import os
import select
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from agsdk_notebook.messages import Json
from agsdk_notebook.output_buffer import EndlessOutput, OutputBuffer
from agsdk_notebook.tracebacks import format_traceback

_STDOUT_AND_STDERR_FDS = (1, 2)


@dataclass
class _Capture:
    output: OutputBuffer
    #: Called before each write to `output`.
    before_write: Callable[[], object]
    process_id: int = field(default_factory=os.getpid)
    is_closed: bool = False


_CURRENT_CAPTURE: contextvars.ContextVar[_Capture | None] = contextvars.ContextVar("capture", default=None)
#: The buffer that receives a copy of the running cell's output.
CELL_OUTPUT_COPY: contextvars.ContextVar[OutputBuffer | None] = contextvars.ContextVar("copy", default=None)


@contextlib.contextmanager
def capture_output(output: OutputBuffer | None, before_write: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Redirect the output of this task, and of the tasks that it starts, to `output`. None suspends capturing.

    Other tasks print as usual, and so does a task that outlives the `with` block.
    """
    capture = _Capture(output, before_write) if output else None
    token = _CURRENT_CAPTURE.set(capture)
    try:
        yield
    finally:
        _CURRENT_CAPTURE.reset(token)
        if capture:
            capture.is_closed = True


def get_capture_buffer() -> OutputBuffer | None:
    """Return the buffer of the current `capture_output` block after calling its `before_write`, or None."""
    capture = _CURRENT_CAPTURE.get()
    if capture is None or capture.is_closed:
        return None
    capture.before_write()
    return capture.output


def install_output_hooks(shell: InteractiveShell) -> None:
    """Install any missing hook. Call this repeatedly, since magics such as `%%capture` replace the streams."""
    for name in ("stdout", "stderr"):
        if type(getattr(sys, name)) is not _StreamProxy:
            setattr(sys, name, _StreamProxy(getattr(sys, name), name))
    if "publish" not in vars(shell.display_pub):
        _patch_display_publisher(shell.display_pub)
    if "write_format_data" not in vars(shell.displayhook):
        _patch_displayhook(shell.displayhook)


def install_traceback_hook(shell: InteractiveShell, on_display: Callable[[BaseException], None]) -> None:
    """Call `on_display` with each exception that `shell` displays. Within `capture_output`, capture its traceback.

    IPython has no event for this, so the hook wraps the private method that its subclasses override.
    """
    original_show = shell._showtraceback

    def show_traceback(error_type: Any, error: Any, entries: Any) -> None:
        if capture_buffer := get_capture_buffer():
            capture_buffer.write(f"{format_traceback(error)}\n", "stderr")
        else:
            original_show(error_type, error, entries)
            on_display(error)

    vars(shell)["_showtraceback"] = show_traceback


class _StreamProxy:
    """Wraps `sys.stdout` or `sys.stderr` to capture or copy what is written."""

    def __init__(self, stream: Any, name: str) -> None:
        self._stream = stream
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._stream)  # Libraries detect a notebook by the class of its streams.

    def write(self, text: str) -> Any:
        capture = _CURRENT_CAPTURE.get()
        if capture and capture.process_id != os.getpid():  # A forked child cannot write to its parent's buffer.
            os.write(1, text.encode(errors="replace"))
        elif capture_buffer := get_capture_buffer():
            capture_buffer.write(text, self._name)
        else:
            written_count = self._stream.write(text)
            if cell_buffer := CELL_OUTPUT_COPY.get():
                cell_buffer.write(text, self._name)
            return written_count
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)


def _patch_display_publisher(publisher: Any) -> None:
    original_publish = publisher.publish
    original_clear_output = publisher.clear_output

    def publish(data: Json, metadata: Json | None = None, *args: Any, **kwargs: Any) -> None:
        capture_buffer = get_capture_buffer()
        display_id = (kwargs.get("transient") or {}).get("display_id")
        if capture_buffer is None:
            original_publish(data, metadata, *args, **kwargs)
        if buffer := capture_buffer or CELL_OUTPUT_COPY.get():
            buffer.display(data, metadata, display_id=display_id, is_update=kwargs.get("update", False))

    def clear_output(wait: bool = False) -> None:
        capture_buffer = get_capture_buffer()
        if capture_buffer is None:
            original_clear_output(wait)
        if buffer := capture_buffer or CELL_OUTPUT_COPY.get():
            buffer.clear(wait)

    publisher.publish = publish
    publisher.clear_output = clear_output


def _patch_displayhook(displayhook: Any) -> None:
    original_write = getattr(displayhook, "write_format_data", None)

    def write_format_data(data: Json, metadata: Json | None = None) -> None:
        if original_write:
            original_write(data, metadata)
        if cell_buffer := CELL_OUTPUT_COPY.get():
            cell_buffer.display(data, metadata, is_result=True)

    displayhook.write_format_data = write_format_data


class FileDescriptorCapture:
    """Captures writes to file descriptors 1 and 2, such as a subprocess's, through a pipe.

    After `close`, the output of a child process that is still running is forwarded to the original stdout.
    """

    def __init__(self, output: OutputBuffer) -> None:
        self._output: OutputBuffer | None = output
        self._read_fd, self._write_fd = os.pipe()
        os.set_blocking(self._read_fd, False)
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._lock = threading.Lock()
        threading.Thread(target=self._read_until_eof, args=[os.dup(1)], name="agsdk-pipe", daemon=True).start()

    @contextlib.contextmanager
    def redirect_descriptors(self) -> Iterator[None]:
        saved_fds = [os.dup(fd) for fd in _STDOUT_AND_STDERR_FDS]
        try:
            for fd in _STDOUT_AND_STDERR_FDS:
                os.dup2(self._write_fd, fd)
            yield
        finally:
            for fd, saved_fd in zip(_STDOUT_AND_STDERR_FDS, saved_fds, strict=True):
                os.dup2(saved_fd, fd)
                os.close(saved_fd)

    def drain(self) -> None:
        """Move the pipe's pending data to the buffer, so that it precedes whatever Python prints next."""
        with self._lock:
            self._read_available()

    def close(self) -> None:
        with self._lock:
            self._read_available()
            self._output = None
        os.close(self._write_fd)

    def _read_available(self) -> None:
        # `EndlessOutput` only truncates the output: the user's code owns the child process, so it is not killed.
        with contextlib.suppress(BlockingIOError, EndlessOutput):
            if self._output:
                self._output.write(self._decode(os.read(self._read_fd, 2**20)))

    def _read_until_eof(self, stdout_fd: int) -> None:
        """Drain the pipe until `close`, then forward it to `stdout_fd` until every writer has closed it."""
        poller = select.poll()
        poller.register(self._read_fd, select.POLLIN)
        with os.fdopen(self._read_fd, "rb", 0) as pipe, os.fdopen(stdout_fd, "wb", 0) as stdout:
            while self._output and poller.poll():
                self.drain()
            while poller.poll() and (data := pipe.read(2**16)) != b"":
                stdout.write(data or b"")
