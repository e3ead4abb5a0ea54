"""A trigger's lifecycle: opening and starting its event source, queueing its events, and stopping."""

import asyncio
import concurrent.futures
from collections.abc import Coroutine
from typing import Any

from agsdk_notebook.agent.workspace import create_detached_task
from agsdk_notebook.errors import AgentError, InboxFullError, StoreError
from agsdk_notebook.messages import Json
from agsdk_notebook.tracebacks import format_traceback
from agsdk_notebook.triggers import background_loop, notify_targets
from agsdk_notebook.triggers.definition import TriggerDefinition
from agsdk_notebook.triggers.inbox import Inbox
from agsdk_notebook.triggers.notifications import SOURCE_FAILURE_KEY
from agsdk_notebook.triggers.sources.base import SharedResources
from agsdk_notebook.triggers.worker import TriggerWorker


class Trigger(TriggerWorker):
    """A worker and the event source that fills its inbox. Implements `EventSink`."""

    def __init__(
        self,
        definition: TriggerDefinition,
        inbox: Inbox,
        runtime_semaphore: asyncio.Semaphore,
        shared_resources: SharedResources,
    ) -> None:
        super().__init__(definition, inbox, runtime_semaphore)
        self.shared_resources = shared_resources
        self.setup_warnings: list[str] = []
        shared_resources.notify_file_paths |= {
            str(path.resolve()) for path in map(notify_targets.get_target_path, definition.notify) if path
        }
        self._definition_warnings = definition.collect_warnings()
        self.placeholders = definition.template.placeholders
        #: "failed" or "finished" once the source has exited.
        self.source_exit_status: str | None = None
        #: True if the user removed the trigger, and False if it was replaced or its session was closed.
        self.was_removed = False
        self._stop_future: concurrent.futures.Future[None] | None = None
        self.uses_background_loop = definition.while_busy or self.source.is_untrusted
        self._source_loop = background_loop.get_background_loop() if self.uses_background_loop else self.kernel_loop
        self._tasks: list[asyncio.Task[None]] = []

    def __repr__(self) -> str:
        return f"<Trigger {self.name!r}: {self.source.kind} {self.source.description}, {self.state}>"

    @property
    def state(self) -> str:
        """One of "active", "paused", "finished", "failed" and "removed"."""
        if self._stop_future:
            return "removed"
        if self.is_paused:
            return "paused"
        return self.source_exit_status or "active"

    @property
    def warnings(self) -> list[str]:
        """The warnings that currently apply, including the notes of the latest turn."""
        if self._definition_warnings:  # A missing variable may have been defined since the last check.
            self._definition_warnings = self.definition.collect_warnings()
        warnings = self._definition_warnings + self.source.warnings + self.setup_warnings
        if self.latest_turn:
            warnings += self.latest_turn.notes
        return warnings

    @property
    def next_fire_at(self) -> float | None:
        """The Unix time of the next tick. None if the trigger has no schedule or is not active."""
        return self.source.next_fire_at if self.state == "active" else None

    async def open(self) -> None:
        """Acquire the source's resources, such as a port or a connection."""
        await background_loop.run_on_loop(self._source_loop, self.source.open(self))

    async def start(self) -> None:
        """Start the tasks of the source, the worker and the outbox."""

        async def spawn_task(coroutine: Coroutine[Any, Any, None]) -> None:
            self._tasks.append(create_detached_task(coroutine, f"agsdk-trigger-{self.name}"))

        self.inbox.on_enqueue = self._wake_worker
        await background_loop.run_on_loop(self._source_loop, self.source.start(self))
        await background_loop.run_on_loop(self._source_loop, spawn_task(self._run_source()))
        await background_loop.run_on_loop(self._worker_event_loop, spawn_task(self._run_worker_loop()))
        await background_loop.run_on_loop(self._worker_event_loop, spawn_task(self.notifier.outbox.run_delivery_loop()))

    def request_stop(self) -> concurrent.futures.Future[None]:
        """Stop accepting events and starting runs. Thread-safe, and does not wait for a running cell.

        Return a future that completes when the source is closed and the tasks' cancellation is requested.
        """

        async def close_source() -> None:
            await self.source.close()
            for task in self._tasks:
                task.get_loop().call_soon_threadsafe(task.cancel)

        if self._stop_future is None:
            self._stop_future = background_loop.submit_to_loop(self._source_loop, close_source())
            self._health.is_paused = True
            if self._manual_run:
                self._manual_run.cancel()
            self.notify_change()
        return self._stop_future

    async def stop(self) -> None:
        """Stop the trigger and wait for its tasks. A run in progress is requeued, unless it has called a tool."""
        await asyncio.shield(asyncio.wrap_future(self.request_stop()))
        for task in self._tasks:
            await background_loop.run_on_loop(task.get_loop(), asyncio.wait([task]))
        await self._reply_callback.wait_for_pending_calls()
        self.notify_change()

    def enqueue_tick(self) -> None:
        """Queue a schedule's empty event, unless the trigger is paused or an event is already pending."""
        try:
            if not self.is_paused and not self.inbox.pending_count:
                self.inbox.enqueue({})
        except StoreError as error:
            self.report_error(str(error))

    async def enqueue_event(self, event: Json) -> None:
        """Queue an event from an SDK trigger, waiting while the inbox is full."""
        while True:
            try:
                await self.workspace.store.wait_until_writable()
                self.inbox.enqueue(event, coalesce=self.is_blocked or self.is_paused)
                break
            except InboxFullError:
                await asyncio.sleep(1)
        await asyncio.sleep(0)  # Yield, so that a trigger that sends in a tight loop cannot starve the kernel's loop.

    def check_event_size(self, event: Json) -> None:
        self.definition.resolve_event_placeholders(event, str)

    async def _run_source(self) -> None:
        try:
            await self.source.run(self)
            self.source_exit_status = "finished"
        except Exception as error:
            self.source_exit_status = "failed"
            message = str(error) if isinstance(error, AgentError) else format_traceback(error)
            self._health.source_error = self.workspace.credentials.redact(message)
            self._health.notify_failure(
                SOURCE_FAILURE_KEY, "has failed and will not fire again", self._health.source_error
            )
        self.notify_change()
