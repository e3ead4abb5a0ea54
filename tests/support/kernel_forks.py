"""Starts real kernels by forking a process that has already imported their slow dependencies.

The imports are most of a kernel test's time. A test of import behaviour needs the `fresh_interpreter` marker.
"""

import contextlib
import gc
import importlib
import itertools
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

#: ipywidgets is absent, because it registers with the kernel when it is imported.
PRELOADED_MODULES = (
    "agsdk_notebook.chat.chat",
    "agsdk_notebook.triggers.registry",
    "agsdk_notebook.markdown",
    "genai_prices.data",
    "pandas",
    "nbformat",
    "ipykernel.kernelapp",
    "ipykernel.debugger",
)


class ForkServers:
    """Two fork servers, used in turn, so that a restarted kernel has another hash seed and other addresses."""

    def __init__(self):
        self._directory = tempfile.TemporaryDirectory()
        self._addresses = [f"{self._directory.name}/{index}" for index in range(2)]
        self._processes = [self._start_server(address) for address in self._addresses]
        self.launch_kernel = create_launcher(self._addresses)

    def _start_server(self, address):
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            command = [
                sys.executable,
                "-c",
                f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')",
                str(listener.fileno()),
            ]
            return subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, pass_fds=[listener.fileno()]
            )

    def write_jupyter_config(self, config_directory):
        """Make the Jupyter server that reads `config_directory` fork its kernels."""
        (config_directory / "jupyter_server_config.py").write_text(
            "import runpy\n"
            "from jupyter_client.provisioning import local_provisioner\n"
            f"local_provisioner.launch_kernel = runpy.run_path({__file__!r})['create_launcher']({self._addresses!r})\n"
        )

    def close(self):
        for process in self._processes:
            process.communicate()
        self._directory.cleanup()


class ForkedProcess:
    """The part of `subprocess.Popen` that jupyter_client uses."""

    stdin = None
    stdout = None
    stderr = None

    def __init__(self, pid):
        self.pid = pid
        self._process = psutil.Process(pid)

    def send_signal(self, signal_number):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.send_signal(signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def poll(self):
        return None if self._process.is_running() else 0

    def wait(self):
        self._process.wait()
        return 0


def create_launcher(addresses):
    """Return a replacement for jupyter_client's `launch_kernel` that uses the servers at `addresses`."""
    address_cycle = itertools.cycle(addresses)

    def launch_kernel(command, *, cwd, env, **_options):
        arguments = command[command.index("ipykernel_launcher") :]
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(next(address_cycle))
            connection.sendall(json.dumps([arguments, cwd, dict(env)]).encode() + b"\n")
            with connection.makefile() as stream:
                return ForkedProcess(int(stream.readline()))

    return launch_kernel


def _serve_until_forked(listener):
    """Fork for each connection, and return that connection in the child. The server exits when its stdin closes."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The operating system then reaps the children.
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def _run_server():
    os.environ["PYDEVD_DISABLE_FILE_VALIDATION"] = "1"  # Silences debugpy's warning about frozen modules.
    for module_name in PRELOADED_MODULES:
        importlib.import_module(module_name)
    gc.freeze()
    with (
        socket.socket(fileno=int(sys.argv[1])) as listener,
        _serve_until_forked(listener) as connection,
        connection.makefile() as stream,
    ):
        sys.argv, directory, environment = json.loads(stream.readline())
        os.setsid()
        connection.sendall(f"{os.getpid()}\n".encode())
    with Path(os.devnull).open() as null_device:
        os.dup2(null_device.fileno(), sys.stdin.fileno())
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment, JPY_PARENT_PID=str(os.getppid()))
    time.tzset()
    runpy.run_module("ipykernel_launcher", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run_server()
