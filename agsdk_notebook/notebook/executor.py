"""Execution of user functions and model-written code in the kernel, interruptibly and with `exit()` contained."""

import contextlib
import functools
import inspect
import signal
import sys
import threading
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar, cast

from IPython.core.interactiveshell import InteractiveShell

from agsdk_notebook.agent.run import ENCLOSING_TURN_IDS, Run
from agsdk_notebook.notebook import event_loop, output_capture
from agsdk_notebook.output_buffer import EndlessOutput, OutputBuffer

T = TypeVar("T")


class KernelExecutor:
    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        #: The ids of the turns whose code is on the call stack.
        self._executing_turn_ids: tuple[str, ...] = ()

    async def call_function(
        self, function: Callable[[], object], output: OutputBuffer, *, is_long_running: bool
    ) -> object:
        """Call `function`, await its result if it is awaitable, and capture what it prints and displays in `output`.

        `is_long_running` is for a trigger's code, which a kernel interrupt must not stop.
        """
        output_capture.install_output_hooks(self._shell)
        with output_capture.capture_output(output):
            try:
                result = function() if is_long_running else self._call_interruptible(function)
                if not inspect.isawaitable(result):
                    return result
                return await (result if is_long_running else self.await_interruptible(result))
            finally:
                flush_figures()

    @types.coroutine
    def await_interruptible(
        self,
        awaitable: Awaitable[T],
        step_context: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> Generator[Any, Any, T]:
        """Await `awaitable`, running each of its steps interruptibly and inside `step_context()`.

        Neither applies while `awaitable` is suspended, so other tasks are unaffected.
        """
        generator = awaitable.__await__()
        resume: Callable[[], object] = functools.partial(generator.send, None)
        while True:
            try:
                with step_context():
                    future = self._call_interruptible(resume)
            except StopIteration as stop:
                return cast(T, stop.value)
            try:
                resume = functools.partial(generator.send, (yield future))
            except BaseException as error:
                resume = functools.partial(generator.throw, error)

    def interrupt_run(self, run: Run) -> None:
        """Send SIGINT to the main thread if it is executing code of `run`. Has no effect on the main thread."""
        main_thread = threading.main_thread()
        if (
            run.turn.id in self._executing_turn_ids
            and threading.current_thread() is not main_thread
            and hasattr(signal, "pthread_kill")
        ):
            signal.pthread_kill(main_thread.ident or 0, signal.SIGINT)

    def _call_interruptible(self, function: Callable[[], T]) -> T:
        """Call `function` so that an interrupt raises inside it, and `exit()` ends it but not the kernel."""
        shell: Any = self._shell  # Only the subclasses of `InteractiveShell` define `ask_exit`.
        previous_turn_ids = self._executing_turn_ids
        previous_ask_exit = shell.ask_exit
        self._executing_turn_ids = ENCLOSING_TURN_IDS.get()
        shell.ask_exit = sys.exit
        try:
            return event_loop.call_interruptible(function)
        finally:
            self._executing_turn_ids = previous_turn_ids
            shell.ask_exit = previous_ask_exit


def flush_figures() -> None:
    """Display matplotlib's pending figures, as its inline backend does at the end of a cell."""
    if inline_backend := sys.modules.get("matplotlib_inline.backend_inline"):
        with contextlib.suppress(EndlessOutput):
            inline_backend.flush_figures()
