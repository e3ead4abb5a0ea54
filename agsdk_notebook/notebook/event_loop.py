"""Blocking on a coroutine inside a magic while the kernel's event loop keeps running, and SIGINT handling."""

import asyncio
import atexit
import contextlib
import contextvars
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from types import FrameType
from typing import Any, TypeVar

from agsdk_notebook.errors import InputError, Interrupted, StoppedError

T = TypeVar("T")
SignalHandler = Callable[[int, FrameType | None], object]
#: A second interrupt within this interval is a double click on the interrupt button, and is ignored.
_DOUBLE_CLICK_SECONDS = 0.5
_CLEANUP_TIMEOUT_SECONDS = 4


def get_kernel_loop() -> asyncio.AbstractEventLoop:
    """Return the kernel's event loop or, in a terminal, the loop that IPython uses for top-level `await`."""
    from IPython.core.async_helpers import get_asyncio_loop  # A script imports this module, but not IPython.

    loop: asyncio.AbstractEventLoop = get_asyncio_loop()
    return loop


def run_blocking(coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None) -> T:
    """Return the result of `coroutine`, run on `loop` or the kernel's. Raises `StoppedError` on an interrupt."""
    loop = loop or get_kernel_loop()
    with cancel_on_interrupt(loop, lambda: task.cancel()):
        task = loop.create_task(coroutine)
        try:
            return _run_nested_loop(loop, task) if loop.is_running() else loop.run_until_complete(task)
        except asyncio.CancelledError:
            raise StoppedError("Stopped. Run the cell again to retry.") from None


def _run_nested_loop(loop: Any, task: "asyncio.Task[T]") -> T:
    """Iterate `loop` from inside one of its callbacks until `task` is done, through `_run_once` and `_ready`.

    nest-asyncio does the same, but patches asyncio permanently for the whole process.
    """
    if not isinstance(loop, asyncio.BaseEventLoop):
        task.cancel()
        raise InputError(
            f"The magics and run_sync cannot wait on a {type(loop).__name__}. Use `await current().ask(…)`."
        )
    ready_handles = vars(loop)["_ready"]
    run_once = getattr(loop, "_run_once")  # noqa: B009
    outer_task = asyncio.current_task(loop)
    initial_ready_count = len(ready_handles)
    deferred_handles = []
    if outer_task:
        asyncio._leave_task(loop, outer_task)
    try:
        while not task.done():
            # A context cannot be entered twice, so defer the callbacks that share the blocked cell's context.
            for handle in [handle for handle in list(ready_handles) if _is_context_entered(handle._context)]:
                ready_handles.remove(handle)
                deferred_handles.append(handle)
            run_once()
    finally:
        if outer_task:
            asyncio._enter_task(loop, outer_task)
        ready_handles.extendleft(reversed(deferred_handles))
        # The enclosing `_run_once` still pops as many handles as it counted at its start, so supply no-ops.
        for _ in range(initial_ready_count):
            loop.call_soon(lambda: None)
    return task.result()


def _is_context_entered(context: contextvars.Context) -> bool:
    try:
        context.run(lambda: None)
    except RuntimeError:
        return True
    return False


def register_async_cleanup(cleanup: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run `cleanup` on the kernel's loop at interpreter exit, for at most `_CLEANUP_TIMEOUT_SECONDS`."""
    loop = get_kernel_loop()

    @atexit.register
    def run_cleanup() -> None:
        if loop.is_closed() or loop.is_running():
            return
        for task in asyncio.all_tasks(loop):  # Cancel ipykernel's tasks, which would execute the queued cells.
            if any(frame.f_globals.get("__name__", "").startswith("ipykernel") for frame in task.get_stack()):
                task.cancel()
        loop.run_until_complete(asyncio.wait([loop.create_task(cleanup())], timeout=_CLEANUP_TIMEOUT_SECONDS))


def call_interruptible(function: Callable[[], T]) -> T:
    """Call `function`, which is user code. Raises `Interrupted` if SIGINT interrupts it."""
    previous_handler = signal.getsignal(signal.SIGINT)

    def handle_interrupt(signal_number: int, frame: FrameType | None) -> None:
        if callable(previous_handler) and previous_handler is not signal.default_int_handler:
            previous_handler(signal_number, frame)
        if _is_in_user_code(frame):
            raise KeyboardInterrupt

    _set_sigint_handler(handle_interrupt)
    try:
        return _call_user_code(function)
    except KeyboardInterrupt:
        raise Interrupted from None
    finally:
        _set_sigint_handler(previous_handler)


def _call_user_code(function: Callable[[], T]) -> T:
    """Call `function` under a stack frame that `_is_in_user_code` recognizes."""
    return function()


def _is_in_user_code(frame: FrameType | None) -> bool:
    while frame and frame.f_code not in (_call_user_code.__code__, call_interruptible.__code__):
        frame = frame.f_back
    return frame is not None and frame.f_code is _call_user_code.__code__


@contextlib.contextmanager
def cancel_on_interrupt(loop: asyncio.AbstractEventLoop, cancel: Callable[[], object]) -> Iterator[None]:
    """Schedule `cancel` on `loop` when SIGINT arrives inside the `with` block."""
    previous_handler = signal.getsignal(signal.SIGINT)
    last_interrupt_at = -_DOUBLE_CLICK_SECONDS
    is_cancel_pending = False

    def is_double_click() -> bool:
        return time.monotonic() < last_interrupt_at + _DOUBLE_CLICK_SECONDS

    def run_cancel() -> None:
        nonlocal is_cancel_pending
        is_cancel_pending = False
        cancel()

    def handle_interrupt(signal_number: int, frame: FrameType | None) -> None:
        nonlocal last_interrupt_at, is_cancel_pending
        if is_double_click():
            return
        last_interrupt_at = time.monotonic()
        if is_cancel_pending and asyncio.current_task(loop):  # A task has blocked `loop` since the last interrupt.
            raise Interrupted
        is_cancel_pending = True
        loop.call_soon_threadsafe(run_cancel)

    def handle_late_interrupt(signal_number: int, frame: FrameType | None) -> None:
        if not is_double_click() and callable(previous_handler):
            previous_handler(signal_number, frame)

    _set_sigint_handler(handle_interrupt)
    try:
        yield
    finally:
        # The second click may arrive while IPython displays the error. The kernel resets the handler after the cell.
        _set_sigint_handler(handle_late_interrupt if is_double_click() else previous_handler)


def _set_sigint_handler(handler: SignalHandler | int | None) -> None:
    if threading.current_thread() is threading.main_thread() and handler is not None:
        signal.signal(signal.SIGINT, handler)
