"""Background import of the slow dependencies, started by `%load_ext` to reduce the latency of the first turn."""

import contextlib
import gc
import importlib
import os
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agsdk_notebook.sessions import Session

_FORK_TIMEOUT_SECONDS = 20


def _import_modules(*module_names: str) -> None:
    for module_name in module_names:
        # The first real import raises the error again, in the user's cell.
        with contextlib.suppress(Exception):
            importlib.import_module(module_name)


def _import_dependencies() -> None:
    # aiohttp spends half of its import time loading certificates with the GIL released, so it gets its own thread.
    aiohttp_thread = threading.Thread(target=_import_modules, args=["aiohttp"], name="agsdk-imports", daemon=True)
    aiohttp_thread.start()
    _import_modules("agsdk_notebook.agent.sdk", "ipywidgets")
    aiohttp_thread.join()
    _import_modules("agsdk_notebook.sessions", "agsdk_notebook.views.live_turn", "genai_prices.data")


_preload_thread = threading.Thread(target=_import_dependencies, name="agsdk-imports", daemon=True)


def start_preload() -> None:
    """Start the preload thread, unless it has already been started."""
    if _preload_thread.ident:
        return
    _preload_thread.start()
    # A child process that is forked during an import inherits the import lock, which is then never released.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_wait_before_fork)


def _wait_before_fork() -> None:
    """Wait for the preload to finish, unless one of its own threads is forking."""
    if threading.current_thread().name != _preload_thread.name:
        _preload_thread.join(_FORK_TIMEOUT_SECONDS)


def get_session() -> "Session":
    """Wait for the preload to finish, and return the notebook's session."""
    # Two threads that enter the same import cycle can each see a partially initialized module.
    if _preload_thread.is_alive():
        was_gc_enabled = gc.isenabled()
        gc.disable()  # Imports allocate many objects but no garbage, and collection takes a fifth of their time.
        try:
            _preload_thread.join()
        finally:
            if was_gc_enabled:
                gc.enable()
    from agsdk_notebook import sessions

    return sessions.session()
