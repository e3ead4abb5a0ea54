"""An event loop on a background thread, for work that must continue while a cell blocks the kernel's loop."""

import asyncio
import concurrent.futures
import contextvars
import functools
import sys
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from agsdk_notebook.providers.http import HttpSessionPool

T = TypeVar("T")
_DEFAULT_SWITCH_INTERVAL_SECONDS = sys.getswitchinterval()
_FAST_SWITCH_INTERVAL_SECONDS = 0.0005


@functools.cache
def get_background_loop() -> asyncio.AbstractEventLoop:
    """Return the background loop, starting its thread on the first call."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="agsdk-background", daemon=True).start()
    return loop


async def run_on_loop(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on `loop`, which may be the running loop, and return its result."""
    if loop is asyncio.get_running_loop():
        return await coroutine
    return await asyncio.wrap_future(submit_to_loop(loop, coroutine))


def submit_to_loop(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Schedule `coroutine` on `loop` from any thread, in an empty context so that it belongs to no cell."""
    return contextvars.Context().run(asyncio.run_coroutine_threadsafe, coroutine, loop)


def set_fast_thread_switching(enabled: bool) -> None:
    """Shorten or restore the interpreter's thread switch interval.

    During a CPU-bound cell, the background thread waits a whole interval for the GIL after each system call.
    """
    if enabled != (sys.getswitchinterval() <= _FAST_SWITCH_INTERVAL_SECONDS):
        sys.setswitchinterval(_FAST_SWITCH_INTERVAL_SECONDS if enabled else _DEFAULT_SWITCH_INTERVAL_SECONDS)


async def close_background_sessions(sessions: HttpSessionPool) -> None:
    """Close the background loop's HTTP sessions, if that loop was ever started."""
    if get_background_loop.cache_info().currsize:
        await run_on_loop(get_background_loop(), sessions.close())
