"""A running turn: its asyncio task, its usage accounting, and awaiting or cancelling it."""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Protocol

from agsdk_notebook.agent.confirmation import ConfirmationBudget
from agsdk_notebook.agent.steps import StepEmitter
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.budget import BUDGET_LOCK, Budget
from agsdk_notebook.callbacks import CallbackList
from agsdk_notebook.errors import AgentError, BudgetError, StoppedError, StoreError
from agsdk_notebook.store import spending
from agsdk_notebook.turn import Turn, TurnStatus
from agsdk_notebook.usage import Usage
from agsdk_notebook.values.omissions import warn_of_omissions

#: The ids of the turns from whose tools or hooks the current code was called.
ENCLOSING_TURN_IDS: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("enclosing_turn_ids", default=())
#: Called with each run that is created in the current context, before the run starts.
ON_RUN_CREATED: contextvars.ContextVar[Callable[["Run"], None]] = contextvars.ContextVar("on_run_created")
_SAVE_TIMEOUT_SECONDS = 5


class RunOwner(Protocol):
    """The chat that is charged for a run and records its turn."""

    name: str
    workspace: Workspace
    #: The runs that have not ended. `MeteredRun` adds and removes itself.
    active_runs: list["Run"]

    def get_budgets(self) -> Sequence[Budget]:
        """Return the budgets that every request of the chat is checked against."""

    def record_turn(self, turn: Turn) -> None:
        """Add the started `turn` to the transcript, replacing any turn with the same id."""


class LoopRun(Protocol):
    """The state that an agent loop and its tool calls update: that of a `MeteredRun`, or of one table row."""

    turn: Turn
    workspace: Workspace
    steps: StepEmitter
    #: Whether the last reply was replayed.
    is_replaying: bool

    def raise_if_stopped(self) -> None:
        """Raise if no further model call or tool call may start."""

    def save_turn(self) -> None:
        """Queue the turn's current state for the store."""


class Run:
    """The task that executes a turn, started on construction. Subclasses implement `execute`.

    Awaiting a run returns its turn, or raises the error that ended it.
    """

    def __init__(self, turn: Turn, workspace: Workspace) -> None:
        self.turn = turn
        self.workspace = workspace
        self.steps = StepEmitter(turn)
        self.error: BaseException | None = None
        self.end_event = asyncio.Event()
        self.on_end = CallbackList()
        self._on_first_stop: Callable[[], None] | None = None
        #: Whether any request has reached the provider.
        self.has_sent_request = False
        #: Whether a view shows this run.
        self.is_displayed = False
        self._is_cancel_requested = False
        #: Whether a view or a warning has told the user of the turn's omissions.
        self._has_reported_omissions = False
        context = contextvars.copy_context()
        context.run(ENCLOSING_TURN_IDS.set, (*ENCLOSING_TURN_IDS.get(), turn.id))
        self._task = asyncio.get_running_loop().create_task(self._run_to_completion(), context=context)
        if on_created := ON_RUN_CREATED.get(None):
            on_created(self)

    def __repr__(self) -> str:
        return f"<Run of {self.turn!r}>"

    def __await__(self) -> Generator[Any, None, Turn]:
        return self._wait_for_turn().__await__()

    def stop(self) -> None:
        """Stop the run. Thread-safe. The task is cancelled at most once, so that its cleanup can finish."""
        if stop_gracefully := self._on_first_stop:
            self._on_first_stop = None
            stop_gracefully()
        elif not self._is_cancel_requested and not self._task.done():
            self._is_cancel_requested = True
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    @contextlib.contextmanager
    def handle_first_stop(self, handler: Callable[[], None] | None) -> Iterator[None]:
        """Make the first `stop` in this context call `handler` instead of cancelling the task. None restores that."""
        outer_handler = self._on_first_stop
        self._on_first_stop = handler
        try:
            yield
        finally:
            self._on_first_stop = outer_handler

    def raise_if_stopped(self) -> None:
        """Raise `CancelledError` if the run was cancelled, since user code may have suppressed the first one."""
        if self._is_cancel_requested and self._task.cancelling():
            raise asyncio.CancelledError

    async def execute(self) -> None:
        """Do the turn's work. An exception is stored in `error`."""
        raise NotImplementedError

    def finalize(self) -> None:
        """Update the turn after `execute` succeeds, fails or is cancelled, before any listener is notified."""

    async def persist(self) -> None:
        """Store the turn. Called after `finalize`."""

    async def _run_to_completion(self) -> None:
        try:
            if self._is_cancel_requested:
                raise asyncio.CancelledError
            await self.execute()
        except (asyncio.CancelledError, KeyboardInterrupt):
            # A KeyboardInterrupt that escapes a task would terminate the kernel.
            self.error = StoppedError("Stopped. Run the cell again to retry.")
        except (Exception, SystemExit) as error:
            self.error = error if isinstance(error, Exception) else AgentError(f"The turn ended with {error!r}.")
        try:
            self._end_turn()
        except Exception as error:
            self.error = self.error or error
        finally:
            await self.persist()
            self._has_reported_omissions = bool(self.turn.callbacks)  # Each view subscribes to its turn.
            self.end_event.set()
            self.turn.notify_changed()
            self.on_end.notify()
            self.turn.callbacks.clear()
            self.on_end.clear()

    def _end_turn(self) -> None:
        """Set the turn's error, final status and duration, and close its steps."""
        turn = self.turn
        error = self.error
        if isinstance(error, AgentError):
            error.turn = turn
            turn.error = str(error)
        elif error:
            turn.error = self.workspace.credentials.redact(repr(error))
        status: TurnStatus = "done"
        if error is not None:
            status = "stopped" if isinstance(error, StoppedError) else "failed"
        turn.status = status
        turn.has_reached_limit = isinstance(error, BudgetError)
        turn.wait_reason = ""
        turn.duration_seconds = time.time() - turn.started_at
        self.finalize()
        self.steps.close(status, turn.error)

    async def _wait_for_turn(self) -> Turn:
        """Return the ended turn, or raise its error. Cancelling the caller stops the run and waits for its end."""
        try:
            await self.end_event.wait()
        except asyncio.CancelledError:
            self.stop()
            try:
                await self.end_event.wait()
            except asyncio.CancelledError:  # After a second interrupt, wait only briefly for a tool that hangs.
                self.stop()
                await asyncio.wait([self._task], timeout=1)
            raise
        if self.error:
            raise self.error
        if not self._has_reported_omissions:
            self._has_reported_omissions = True
            warn_of_omissions(self.turn)
        return self.turn


class MeteredRun(Run):
    """A run whose model calls are charged to a chat. The turn is saved after each call."""

    def __init__(self, turn: Turn, owner: RunOwner, confirmation: ConfirmationBudget | None) -> None:
        owner.workspace.store.check_usable()
        self.owner = owner
        self.confirmation = confirmation
        #: The budgets of this run alone.
        self.budgets: list[Budget] = [confirmation] if confirmation else []
        #: The table job to whose stored total this run's spending is added.
        self.job_key = ""
        self.has_started = False
        #: Whether the last reply was replayed.
        self.is_replaying = False
        turn.chat_name = owner.name or None
        super().__init__(turn, owner.workspace)
        owner.active_runs.append(self)

    def mark_started(self) -> None:
        """Set the turn's status to running and record it. Before this call, the turn is neither listed nor saved."""
        self.has_started = True
        self.turn.status = "running"
        self.turn.started_at = time.time()
        self.turn.wait_reason = ""
        self.owner.record_turn(self.turn)

    def stop_earlier_runs(self) -> list[Run]:
        """Stop and return the background runs that earlier executions of this turn's cell started."""
        cell_id = self.turn.cell_id
        earlier_runs = [
            run
            for run in self.owner.active_runs
            if cell_id and run.turn.cell_id == cell_id and run.turn.execution_id != self.turn.execution_id
        ]
        for run in earlier_runs:
            run.stop()
        return earlier_runs

    def get_budgets(self) -> list[Budget]:
        """Return every budget that this run's requests are checked against and charged to."""
        return [*self.owner.get_budgets(), *self.budgets]

    def add_note(self, note: str) -> None:
        self.turn.add_note(note)

    def mark_request_sent(self) -> None:
        self.has_sent_request = True

    def charge(self, usage: Usage, recorded_at: float | None = None) -> None:
        """Add `usage` to the turn, and save the turn."""
        self.add_usage(usage, recorded_at)
        self.save_turn()

    def add_usage(self, usage: Usage, recorded_at: float | None) -> None:
        """Add `usage` to the turn. `recorded_at` is the timestamp of a replayed reply, or None for a new reply."""
        self.turn.usage += usage
        if recorded_at is None:
            with BUDGET_LOCK:
                spending.add_spending(self.workspace.store, usage, self.job_key or None)
                for budget in self.get_budgets():
                    budget.charge(usage)
        self.is_replaying = recorded_at is not None
        self.turn.recorded_at = self.turn.recorded_at or recorded_at

    def save_turn(self) -> None:
        if self.has_started:
            self.workspace.history.save_turn(self.turn)

    async def persist(self) -> None:
        """Save the turn and flush the store. A `StoreError` becomes a note on the turn."""
        try:
            self.save_turn()
            # Cancellation ends only the wait for another writer's lock. One more flush is attempted afterwards.
            with contextlib.suppress(asyncio.CancelledError):
                await self.workspace.store.wait_until_flushed(0 if self._is_cancel_requested else _SAVE_TIMEOUT_SECONDS)
            await self.workspace.store.wait_until_flushed(0)
        except StoreError as error:
            self.turn.add_note(f"This turn is not saved yet. It will be saved when the store is writable. {error}")
        finally:
            self.owner.active_runs.remove(self)
            self.workspace.callbacks.notify()
