"""Management of the subprocess that downloads, converts and serves a local model."""

import asyncio
import atexit
import contextlib
import json
import logging
import secrets
import subprocess
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from agsdk_notebook.credentials import Credentials
from agsdk_notebook.errors import InputError, ModelError
from agsdk_notebook.providers.local import MODEL_REPOSITORY, MODEL_REVISION
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.model_parser import suggest_use_commands
from agsdk_notebook.text import to_single_line

_DEFAULT_CONTEXT_WINDOW = 8192
#: Receives the progress of the download and the conversion, which `agsdk run` prints.
_progress_logger = logging.getLogger("agsdk_notebook.local_model_progress")


class _ServerProcess:
    """A `server_main` subprocess, and the state that it reports on stdout."""

    def __init__(self, weights_path: str, context_window: int) -> None:
        """Start the subprocess. An empty `weights_path` selects the built-in model."""
        self.model_key = (weights_path, context_window)
        self.token = secrets.token_urlsafe(32)
        self.status = "Starting the local model"
        #: Empty until the server is listening.
        self.url = ""
        self.active_request_count = 0
        self.last_log_lines: deque[str] = deque(maxlen=3)
        # A new session isolates the subprocess from Jupyter's SIGINT. It exits when this process closes its stdin.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "agsdk_notebook.providers.local.server_main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            encoding="utf-8",
            errors="replace",
        )
        config = {"weights": weights_path, "window": context_window, "token": self.token}
        print(json.dumps(config), file=self.process.stdin, flush=True)
        self.reader_thread = threading.Thread(target=self._read_output, name="agsdk-local-model", daemon=True)
        self.reader_thread.start()

    def stop(self) -> None:
        with self.process:
            self.process.kill()
            self.reader_thread.join()

    def _read_output(self) -> None:
        """Parse the `@tag text` lines of `server_main.report_status`. Any other line is log output."""
        for line in self.process.stdout or ():
            tag, _, text = line.strip().partition(" ")
            if tag == "@progress":
                self.status = text
            elif tag == "@download":
                self.status = text
                if _progress_logger.handlers:  # Without a handler, the root logger would print `text` in a cell.
                    _progress_logger.info(text)
            elif tag == "@address":
                self.url = text
            elif tag:
                self.last_log_lines.append(line.strip())


def get_context_window(model: Model) -> int:
    return model.context_window or _DEFAULT_CONTEXT_WINDOW


def get_weights_id(model: Model) -> tuple[object, ...]:
    """Return the identity of the weights for replay keys. Raise `InputError` if the GGUF file is missing."""
    if not model.name:
        return (MODEL_REPOSITORY, MODEL_REVISION)
    try:
        file_stat = Path(model.name).stat()
    except OSError:
        raise InputError(f"The model file {model.name} no longer exists. Choose a model with `%agent use`.") from None
    return (Path(model.name).name, file_stat.st_size, file_stat.st_mtime_ns)


class LocalModelManager:
    """Keeps one local model loaded at a time.

    Callers poll for the server, because they may run on either the kernel's loop or the background loop.
    """

    def __init__(self) -> None:
        self.server: _ServerProcess | None = None
        self._lock = threading.Lock()
        self._has_shown_notice = False

    def take_first_use_notice(self, model: Model, credentials: Credentials) -> str | None:
        """Return a quality warning on the first call for the built-in model, and None otherwise."""
        if self._has_shown_notice or not model.is_local or model.name:
            return None
        self._has_shown_notice = True
        commands = " or ".join(suggest_use_commands(credentials)) or "`%agent key gemini`, or `%agent use ollama/NAME`"
        return f"This is a very small model (Granite 4.0, 350M) and it makes mistakes. For a stronger one: {commands}."

    @contextlib.asynccontextmanager
    async def acquire_server(self, model: Model, on_status: Callable[[str], None]) -> AsyncIterator[tuple[str, str]]:
        """Yield the base URL and the token of a server for `model`, which stays loaded until the block exits.

        Raise `ModelError` if the server fails to start.
        """
        while not (server := self._reserve_server(model)):
            on_status("Waiting for the other local model to finish")
            await asyncio.sleep(0.05)
        try:
            while not server.url:
                if not server.reader_thread.is_alive():
                    raise _make_startup_error(server)
                on_status(server.status)
                await asyncio.sleep(0.05)
            on_status("")
            yield f"{server.url}/v1", server.token
        finally:
            with self._lock:
                server.active_request_count -= 1

    def stop(self) -> None:
        if self.server:
            self.server.stop()
        self.server = None
        atexit.unregister(self.stop)

    def _reserve_server(self, model: Model) -> _ServerProcess | None:
        """Return the server for `model`, starting it if needed, or None while another model has active requests."""
        with self._lock:
            server = self.server if self.server and self.server.process.poll() is None else None
            if server is None or server.model_key != (model.name, get_context_window(model)):
                if server and server.active_request_count:
                    return None
                self.stop()
                server = _ServerProcess(model.name, get_context_window(model))
                self.server = server
                atexit.register(self.stop)
            server.active_request_count += 1
            return server


def _make_startup_error(server: _ServerProcess) -> ModelError:
    # Each line is shortened separately, because the last one names the cause.
    log_text = " ".join(to_single_line(line, 400) for line in server.last_log_lines)
    return ModelError(
        f"The local model did not start: {log_text} "
        "It needs access to huggingface.co for the first download and, on Linux, libgomp1 and AVX2. "
        "Or choose another model with `%agent use`.",
        is_systemic=True,
    )
