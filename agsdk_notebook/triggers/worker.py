"""The worker that runs a trigger's queued events and records each result."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

from agsdk_notebook.agent.run import Run
from agsdk_notebook.callbacks import CallbackList
from agsdk_notebook.errors import (
    AgentError,
    InputError,
    StoppedError,
    StoreError,
    TriggerError,
)
from agsdk_notebook.output_buffer import OutputBuffer
from agsdk_notebook.text import to_single_line
from agsdk_notebook.triggers import background_loop, retry
from agsdk_notebook.triggers.alerts import AlertResult
from agsdk_notebook.triggers.definition import TriggerDefinition
from agsdk_notebook.triggers.health import TriggerHealth, run_logger
from agsdk_notebook.triggers.inbox import INTERRUPTED_RUN_MESSAGE, Inbox, RunAttempt
from agsdk_notebook.triggers.loop_detection import FeedbackLoopDetector
from agsdk_notebook.triggers.notifications import CALLBACK_FAILURE_KEY, Notifier
from agsdk_notebook.triggers.runner import EventRunner, ReplyCallback
from agsdk_notebook.turn import Turn

_BUDGET_POLL_INTERVAL_SECONDS = 60


@dataclass(frozen=True)
class RunResult:
    #: A successful run's reply or, with `--alert-if`, its alert state and reason.
    text: str
    data_read_at: float


class TriggerWorker:
    """Runs the events of one inbox in order, one at a time."""

    def __init__(self, definition: TriggerDefinition, inbox: Inbox, runtime_semaphore: asyncio.Semaphore) -> None:
        self.definition = definition
        self.inbox = inbox
        self.name = definition.name
        self.source = definition.source
        self.workspace = definition.chat.workspace
        self.timing = definition.timing
        self.latest_turn: Turn | None = None
        self.last_result: RunResult | None = None
        #: The printed output of the trigger's SDK function, `--call` function or `--on-reply` function.
        self.output = OutputBuffer()
        self.on_change = CallbackList()
        self.kernel_loop = asyncio.get_running_loop()
        self.notifier = Notifier(definition, inbox, self.notify_change)
        self._health = TriggerHealth(definition, inbox, self.notifier, self.notify_change)
        self._worker_event_loop = background_loop.get_background_loop() if definition.while_busy else self.kernel_loop
        self.loop_detector = FeedbackLoopDetector()
        self._runner = EventRunner(definition, inbox, runtime_semaphore, self.output, self.loop_detector)
        self._reply_callback = ReplyCallback(definition.on_reply, self.workspace, self.loop_detector)
        self._manual_run: concurrent.futures.Future[None] | None = None
        self._wake_event = asyncio.Event()
        self._is_wake_scheduled = False
        self._run_lock = asyncio.Lock()

    @property
    def last_error(self) -> str | None:
        """The current errors, one per line, with at most three delivery errors. None if there is no error."""
        return self._health.last_error

    @property
    def is_paused(self) -> bool:
        return self._health.is_paused

    @property
    def is_blocked(self) -> bool:
        """True while events stay queued because the daily budget is spent or the circuit breaker is open."""
        return self._health.is_out_of_budget or self._health.circuit_breaker.is_open

    @property
    def is_manual_run_pending(self) -> bool:
        return self._manual_run is not None and not self._manual_run.done()

    def notify_change(self) -> None:
        self.on_change.notify()
        self.workspace.callbacks.notify()

    def report_error(self, error: str) -> None:
        """Show `error`, redacted, in `last_error`."""
        self._health.report_error(error)

    def pause(self) -> None:
        """Start no more runs until `resume`. Events are queued, and scheduled ticks are skipped."""
        self._health.is_paused = True
        self.notify_change()

    def resume(self) -> None:
        """Resume a paused trigger. If the circuit breaker is open, retry at once."""
        self._health.resume()
        self.loop_detector.reset()
        self._wake_worker()

    async def test(self, data: object = None, *, on_run_start: Callable[[Run], object] = lambda run: None) -> Turn:
        """Run one test event ahead of the queue, even if the trigger is paused or blocked, and return its turn.

        Args:
            data: The event's content, in the form that the source expects.
            on_run_start: Called with the run when it starts.

        Raises:
            InputError: `data` is invalid, or a variable or tool is missing.
            TriggerError: `--call` raised, or a notification was not delivered.
            AgentError: The run failed.
        """
        attempt = RunAttempt(0, self.source.create_test_event(data), attempt_number=1, event_bytes=0, is_test=True)
        # Validate first, so that invalid input is not recorded as a run.
        try:
            self._runner.check_ready()
        except retry.NotReadyError as not_ready_error:
            raise InputError(str(not_ready_error)) from None
        self.definition.resolve_event_placeholders(attempt.event, str)
        await background_loop.run_on_loop(self._worker_event_loop, self._run_lock.acquire())
        try:
            turn, error = await self._run_attempt(attempt, on_run_start)
        finally:
            self._worker_event_loop.call_soon_threadsafe(self._run_lock.release)
        if error:
            raise error
        if delivery_errors := await self.notifier.outbox.deliver_test_notifications(attempt.run_id):
            raise TriggerError(f"The run succeeded, but its reply was not delivered. {' '.join(delivery_errors)}")
        return turn

    def run_now(self) -> None:
        """Schedule a test run without waiting for it, unless one is already pending. Thread-safe."""

        async def run_test() -> None:
            try:
                await asyncio.sleep(0)  # Receives a cancellation that was requested while the loop was blocked.
                await self.test()
            except AgentError as error:
                self.report_error(str(error))

        if not self.is_manual_run_pending:
            self._manual_run = background_loop.submit_to_loop(self._worker_event_loop, run_test())
            self._manual_run.add_done_callback(lambda _: self.notify_change())
            self.notify_change()

    def _wake_worker(self) -> None:
        # One scheduled callback is enough, however many events arrive while a cell blocks the loop.
        if not self._is_wake_scheduled:
            self._is_wake_scheduled = True
            self._worker_event_loop.call_soon_threadsafe(self._wake_event.set)
        self.notify_change()

    async def _run_worker_loop(self) -> None:
        while not retry.is_interpreter_exiting():
            self._wake_event.clear()
            self._is_wake_scheduled = False
            try:
                self._report_interrupted_runs()
                timeout = await self._run_next_event()
            except Exception as error:  # Usually a StoreError, but no exception may end the worker.
                self.report_error(self._health.format_error(error))
                await asyncio.sleep(self.timing.store_retry_seconds)
                with contextlib.suppress(StoreError):
                    self.inbox.requeue_running()
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._wake_event.wait()

    async def _run_next_event(self) -> float | None:
        """Run the oldest event if possible. Return the seconds until the next call, or None to wait for a wake-up."""
        self._health.check_budget()
        async with self._run_lock:
            if self._health.is_out_of_budget:
                return _BUDGET_POLL_INTERVAL_SECONDS
            if self.is_paused or not self.inbox.pending_count:
                return None
            suspension_seconds = self.loop_detector.attribute_writes()
            if self.loop_detector.is_looping:
                self._health.pause_automatically(
                    "because its runs appear to modify the files that it watches",
                    "Make --call, --on-reply and the tools write to another directory, "
                    "or exclude those files with --glob.",
                )
                return None
            if suspension_seconds:
                return suspension_seconds
            breaker = self._health.circuit_breaker
            if (remaining_seconds := breaker.retry_at - time.monotonic()) > 0:
                return remaining_seconds
            needs_health_check = breaker.failure_count >= 2 and retry.is_possibly_event_specific(breaker.error)
            try:
                self._runner.check_ready()
                if needs_health_check:
                    await self._runner.send_health_check()
            except AgentError as error:
                self._health.open_circuit_breaker(error, self.inbox.pending_count)
                return 0
            await self.workspace.store.wait_until_writable()
            if (attempt := self.inbox.dequeue()) is None:
                return None
            if not attempt.is_signed and self.definition.requires_signed_events:
                self._reject_unsigned_event(attempt)
                return 0
            attempt.follows_health_check = needs_health_check
            await self._run_attempt(attempt, lambda run: None)
        return 0

    def _reject_unsigned_event(self, attempt: RunAttempt) -> None:
        message = (
            f"Run {attempt.run_id} did not start: its event was queued by another user, on another machine or by an "
            f"earlier version. If you trust this store, run `%trigger retry {self.name}`."
        )
        self.inbox.reject_event(attempt, message)
        self._health.report_failure("unsigned event", f"run {attempt.run_id} did not start", message)

    def _report_interrupted_runs(self) -> None:
        while self.inbox.interrupted_run_ids:
            run_id = self.inbox.interrupted_run_ids.pop()
            self._health.report_failure(
                f"lost {run_id}",
                f"run {run_id} failed",
                f"Run {run_id} failed. {INTERRUPTED_RUN_MESSAGE} `%trigger retry {self.name} {run_id}` runs it again.",
            )

    async def _run_attempt(
        self, attempt: RunAttempt, on_run_start: Callable[[Run], object]
    ) -> tuple[Turn, Exception | None]:
        """Run `attempt` and record its result. Return its turn, and its exception if it failed."""
        turn = Turn("", origin=self.name, duration_seconds=0)
        error = None
        try:
            prompt = await self._runner.build_prompt(attempt)
            async with self._runner.start_run(prompt, attempt) as run:
                turn = run.turn
                turn.callbacks.append(self.notify_change)
                self.latest_turn = turn
                on_run_start(run)
                await run
        except asyncio.CancelledError:  # The trigger is stopping, which is not a failure of the event.
            is_done = turn.status == "done"
            attempt.should_retry = not (attempt.is_test or attempt.has_run_tool or is_done)
            stop_error = (
                TriggerError(INTERRUPTED_RUN_MESSAGE)
                if attempt.has_run_tool
                else StoppedError("The run was cancelled because the trigger stopped.")
            )
            # If this write fails, the trigger's next definition requeues the run that is still marked as running.
            with contextlib.suppress(StoreError):
                self._record_result(attempt, turn, None if is_done else stop_error)
            raise
        except Exception as run_error:
            error = run_error
            self._health.classify_failure(attempt, error)
        try:
            await self.workspace.store.wait_until_writable()
        finally:
            self._record_result(attempt, turn, error)
        return turn, error

    def _record_result(self, attempt: RunAttempt, turn: Turn, error: Exception | None) -> None:
        """Store the result with its notifications, log it, and schedule `--on-reply` or count the failure."""
        if error is None:
            status = "done"
        elif isinstance(error, StoppedError):
            status = "stopped"
        else:
            status = "failed"
        message = self._health.format_error(error) if error else None
        alert_result = turn.value if isinstance(turn.value, AlertResult) else None
        result_text = turn.text
        if alert_result:
            turn.value = alert_result.value if self.definition.schema is not None else alert_result
            result_text = f"**{'Alert' if alert_result.alert else 'No alert'}.** {alert_result.reason}"

        with self.workspace.store.transaction():
            self.inbox.record_result(
                attempt, turn, "pending" if attempt.should_retry else status, message, alert_result
            )
            if error is None:
                self.notifier.notify_reply(attempt, turn, alert_result)
            elif status == "failed" and not (attempt.should_retry or attempt.is_test):
                self.notifier.notify_failure(
                    f"failed {retry.get_error_key(error)}", f"run {attempt.run_id} failed", message or "", attempt.event
                )

        outcome = "to be retried" if attempt.should_retry else status
        summary = to_single_line(message or turn.text, 200)
        run_logger.info(
            "%s #%s %s in %.1f s: %s", self.name, attempt.run_id, outcome, turn.duration_seconds or 0, summary
        )
        self.loop_detector.record_tool_calls(turn)
        if error is None:
            self.last_result = RunResult(result_text, attempt.data_read_at)
            self._health.record_success()
            if attempt.is_test:  # The worker may still be waiting for the circuit breaker's `retry_at`.
                self._wake_worker()
            else:
                self.source.record_success()
            on_end = functools.partial(self._handle_callback_result, attempt.run_id)
            self.kernel_loop.call_soon_threadsafe(
                self._reply_callback.schedule_call, turn, on_end, context=contextvars.Context()
            )
        elif status == "failed" and not attempt.should_retry:
            self._health.record_failure(message or "", is_test=attempt.is_test)
        self.notify_change()

    def _handle_callback_result(self, run_id: int, output_text: str, error: str | None) -> None:
        """Record the printed output and the error of the `--on-reply` call for run `run_id`."""
        if error:
            self.inbox.record_callback_error(run_id, error)
            self._health.report_failure(CALLBACK_FAILURE_KEY, f"--on-reply failed for run {run_id}", error)
        else:
            with contextlib.suppress(StoreError):
                self.notifier.notify_recovery(after_callback=True)
        if output_text:
            self.output.clear()
            self.output.write(output_text)
            run_logger.info("%s printed: %s", self.name, to_single_line(output_text, 1000))
        self.notify_change()
