"""`run_sync`, which runs this package's coroutines from synchronous code."""

import asyncio
import atexit
import inspect
import os
import sys
import threading
from collections.abc import Awaitable
from typing import Generic, TypeVar

from agsdk_notebook.agent.run import ON_RUN_CREATED, Run
from agsdk_notebook.errors import InputError, StoppedError
from agsdk_notebook.notebook import event_loop

T = TypeVar("T")
_LOCK_POLL_SECONDS = 0.02
_SHUTDOWN_TIMEOUT_SECONDS = 4
_creation_lock = threading.Lock()
_shared_loops: dict[int, "_SharedLoop"] = {}


def run_sync(awaitable: Awaitable[T]) -> T:
    """Wait for `awaitable`, such as `chat.ask(…)`, and return its result. A table job shows its progress.

    It works in a script, in a thread, and in a function that a cell calls. Chats stay usable between calls.

    Raises:
        InputError: `awaitable` cannot be awaited.
        StoppedError: The user pressed Ctrl-C or interrupted the kernel. The error's `turn` is the partial turn.
    """
    if not inspect.isawaitable(awaitable):
        raise InputError(
            f"run_sync takes the result of an async call, such as `chat.ask(…)`, got {type(awaitable).__name__}. "
            "Call a synchronous function directly."
        )
    call = _Call(awaitable)
    if _is_ipython_thread():
        return event_loop.run_blocking(call.execute())
    try:
        running_loop = asyncio.get_running_loop()
    except RuntimeError:
        running_loop = None
    if running_loop:
        return event_loop.run_blocking(call.execute(), running_loop)
    return _get_shared_loop().run_call(call)


class _Call(Generic[T]):
    """One `run_sync` call, which observes the runs that its awaitable starts."""

    def __init__(self, awaitable: Awaitable[T]) -> None:
        self._awaitable = awaitable
        self._task: asyncio.Task[object] | None = None
        self._stop_error: StoppedError | None = None

    async def execute(self) -> T:
        """Return the awaitable's result. On cancellation, raise the `StoppedError` of the last stopped run."""
        self._task = asyncio.current_task()
        ON_RUN_CREATED.set(self._observe_run)
        try:
            return await self._awaitable
        except asyncio.CancelledError:
            raise self._stop_error or StoppedError("Stopped.") from None

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    def _observe_run(self, run: Run) -> None:
        def show_table_progress() -> None:
            if run.turn.reply_steps:  # A turn with a subscriber counts as displayed, and issues no OmissionWarning.
                run.turn.callbacks.discard(show_table_progress)
            if not run.turn.row_progress or run.is_displayed:
                return
            # The views import IPython, which a script with no table job does not need.
            from agsdk_notebook import sessions
            from agsdk_notebook.views.terminal import TerminalTurnView

            run.is_displayed = True
            if _is_ipython_thread() and sessions.session().has_widgets:
                sessions.session().show_run(run)
            else:
                TerminalTurnView(run, writes_answer=False)

        def record_stop_error() -> None:
            if isinstance(run.error, StoppedError):
                self._stop_error = run.error

        run.turn.callbacks.append(show_table_progress)
        run.on_end.append(record_stop_error)


class _SharedLoop:
    """The event loop of all calls from threads that have none, since a chat's tasks and connections belong to one loop.

    A calling thread runs the loop, so that in a single-threaded script the user's tools run on the main thread.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        #: Held by the thread that runs the loop.
        self._lock = threading.Lock()
        self._process_id = os.getpid()
        atexit.register(self._close)

    def run_call(self, call: _Call[T]) -> T:
        with event_loop.cancel_on_interrupt(self._loop, call.cancel):
            future = asyncio.run_coroutine_threadsafe(call.execute(), self._loop)
            while not future.done():
                if self._lock.acquire(timeout=_LOCK_POLL_SECONDS):
                    try:
                        self._loop.run_until_complete(asyncio.wrap_future(future, loop=self._loop))
                    finally:
                        self._lock.release()
        return future.result()

    def _close(self) -> None:
        """Cancel the remaining tasks and close the connections. `asyncio.Runner` would start a thread during exit."""
        if self._lock.locked() or os.getpid() != self._process_id:
            return
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks, timeout=_SHUTDOWN_TIMEOUT_SECONDS))
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()


def _get_shared_loop() -> _SharedLoop:
    """Return the loop of this process. A forked child cannot use its parent's, whose selector it shares."""
    process_id = os.getpid()
    with _creation_lock:
        if process_id not in _shared_loops:
            _shared_loops[process_id] = _SharedLoop()
        return _shared_loops[process_id]


def _is_ipython_thread() -> bool:
    has_shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None
    return has_shell and threading.current_thread() is threading.main_thread()
