"""A client for a headless kernel. Like JupyterLab, it passes the notebook's path and each cell's ID to the kernel."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import TypeVar

from jupyter_client.manager import AsyncKernelManager

from agsdk_notebook.errors import AgentError
from agsdk_notebook.messages import Json
from agsdk_notebook.text import to_single_line
from agsdk_notebook.values.notebook_cells import NotebookCell

T = TypeVar("T")
_POLL_INTERVAL_SECONDS = 0.2
#: macOS limits the path of a Unix socket, including its file name, to 104 bytes.
_MAX_SOCKET_DIRECTORY_BYTES = 90


class HeadlessKernel:
    """A running kernel, and the client that is connected to it."""

    def __init__(self, manager: AsyncKernelManager, notebook_path: Path) -> None:
        self._manager = manager
        self._notebook_path = notebook_path
        self.client = manager.client()
        self.is_shutting_down = False

    def send_execute_request(self, code: str, cell: NotebookCell | None = None) -> str:
        """Send `code` for execution, and return the request ID. Without `cell`, it is not added to the history."""
        content = {
            "code": code,
            "silent": False,
            "store_history": bool(cell),
            "allow_stdin": False,
            # Cells are sent one at a time, and the kernel must not abort the request that follows an error.
            "stop_on_error": False,
        }
        request = self.client.session.msg("execute_request", content, metadata={"cellId": cell and cell.id})
        self.client.shell_channel.send(request)
        return str(request["msg_id"])

    async def wait_for_reply(self, cell: NotebookCell | None = None) -> AgentError | None:
        """Wait for the next execute reply. Return its error, which names `cell`, or None on success."""
        while (message := await self.client.get_shell_msg())["msg_type"] != "execute_reply":
            pass
        reply: Json = message["content"]
        if reply["status"] == "ok":
            return None
        cause = to_single_line(reply.get("evalue", ""), 600)
        if cell is None:
            return AgentError(cause)
        return AgentError(f"{self._notebook_path.name}, cell {cell.number}: {reply.get('ename')}: {cause}")

    async def run_while_alive(
        self, awaitable: Awaitable[T], get_remedy: Callable[[], str], *, grace_seconds: float = 0
    ) -> T:
        """Return the result of `awaitable`, while polling the kernel process.

        On cancellation, a nonzero `grace_seconds` interrupts the kernel and gives `awaitable` that long to finish.

        Raises:
            AgentError: If the kernel dies. The message ends with the result of `get_remedy`.
        """
        task = asyncio.ensure_future(awaitable)
        try:
            while not (await asyncio.wait([task], timeout=_POLL_INTERVAL_SECONDS))[0]:
                if not await self._manager.is_alive():
                    raise AgentError(f"The kernel of {self._notebook_path.name} died. {get_remedy()}")
            return task.result()
        except asyncio.CancelledError:
            self.is_shutting_down = True
            if grace_seconds:
                await self._manager.interrupt_kernel()
                await asyncio.wait([asyncio.gather(task, return_exceptions=True)], timeout=grace_seconds)
            raise
        finally:
            task.cancel()


def format_import_expression(module: str) -> str:
    """Return an expression that imports `module` from this package without binding a name in the user's namespace."""
    return f"__import__('importlib').import_module('agsdk_notebook.{module}')"


@contextlib.asynccontextmanager
async def start_kernel(
    notebook_path: Path, environment_variables: Mapping[str, str], *kernel_arguments: str, stdout: int | None = None
) -> AsyncIterator[HeadlessKernel]:
    """Start a kernel in the directory of `notebook_path`, and shut it down on exit."""
    path = notebook_path.resolve()
    environment = {**os.environ, "JPY_SESSION_NAME": str(path), **environment_variables}
    with tempfile.TemporaryDirectory() as socket_directory:
        # IPC is preferred: with TCP, a kernel that starts concurrently may take a port before this kernel binds it.
        can_use_ipc = os.name == "posix" and len(os.fsencode(socket_directory)) < _MAX_SOCKET_DIRECTORY_BYTES
        transport_options = {"transport": "ipc", "ip": f"{socket_directory}/kernel"} if can_use_ipc else {}
        manager = AsyncKernelManager(shutdown_wait_time=15, **transport_options)
        manager.kernel_spec_manager.kernel_dirs = []  # Ignore installed kernel specs, and use this interpreter.
        await manager.start_kernel(
            cwd=str(path.parent),
            env=environment,
            extra_arguments=["--log-level=ERROR", *kernel_arguments],
            stdout=stdout,
        )
        kernel = HeadlessKernel(manager, notebook_path)
        try:
            kernel.client.start_channels()
            await kernel.client.wait_for_ready(timeout=60)
            yield kernel
        finally:
            kernel.client.stop_channels()
            await manager.shutdown_kernel()
