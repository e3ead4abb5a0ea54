"""A trigger's current errors, and the rules that block or pause it after failures.

The failure keys passed to `notify_failure` are stored in the `told` column: do not reword them.
"""

import contextlib
import logging
from collections.abc import Callable
from datetime import date

from agsdk_notebook.errors import AgentError, ErrorScope, StoreError, TriggerBudgetError
from agsdk_notebook.retry import CircuitBreaker
from agsdk_notebook.triggers import retry
from agsdk_notebook.triggers.definition import TriggerDefinition
from agsdk_notebook.triggers.inbox import Inbox, RunAttempt
from agsdk_notebook.triggers.notifications import Notifier

MAX_CONSECUTIVE_FAILURES = 5

#: Logs one line per run for `agsdk serve`. Propagation is off, since the root logger would write to a cell's output.
run_logger = logging.getLogger("agsdk_notebook.runs")
run_logger.propagate = False
run_logger.addHandler(logging.NullHandler())  # With no handler at all, warnings would go to stderr.


class TriggerHealth:
    """Tracks a trigger's failures, and reports them to the log, the `--notify` targets and `on_change`."""

    def __init__(
        self, definition: TriggerDefinition, inbox: Inbox, notifier: Notifier, on_change: Callable[[], None]
    ) -> None:
        self._definition = definition
        self._inbox = inbox
        self._notifier = notifier
        self._on_change = on_change
        self._redact = definition.chat.workspace.credentials.redact
        self.is_paused = False
        self.is_out_of_budget = False
        self.circuit_breaker = CircuitBreaker(definition.timing.probe_backoff)
        #: The redacted error of an event source that has exited. No successful run clears it.
        self.source_error: str | None = None
        self._error_message: str | None = None
        self._pause_message: str | None = None
        self._consecutive_failure_count = 0

    @property
    def last_error(self) -> str | None:
        """The current errors, one per line, with at most three delivery errors. None if there is no error."""
        messages: list[str | None] = []
        if self.is_out_of_budget:
            messages.append(
                f"Blocked: the daily budget of {self._definition.daily_limit} is spent, so events are queued until "
                "tomorrow. To continue now, redefine the trigger with a larger --budget (budget=)."
            )
        if blocking_error := self.circuit_breaker.error:
            messages.append(
                f"Blocked: events are queued and retried automatically. {self.format_error(blocking_error)}"
            )
        messages += [self._pause_message, self.source_error, self._error_message]
        for error in list(self._notifier.outbox.errors_by_target.values())[:3]:
            messages.append(f"Not delivered yet. {error}")
        return "\n".join(filter(None, messages)) or None

    def format_error(self, error: Exception) -> str:
        return self._redact(str(error) if isinstance(error, AgentError) else repr(error))

    def report_error(self, message: str) -> None:
        """Show `message`, redacted, in `last_error` until the next successful run."""
        self._error_message = self._redact(message)
        self._on_change()

    def report_failure(self, failure_key: str, title: str, message: str) -> None:
        """Call `report_error` and `notify_failure`."""
        self.report_error(message)
        self.notify_failure(failure_key, title, self._error_message)

    def notify_failure(self, failure_key: str, title: str, message: str | None) -> None:
        """Log the redacted `message`, and send it to the targets that have not received `failure_key`."""
        run_logger.warning("%s: %s", self._definition.name, message)
        with contextlib.suppress(StoreError):
            self._notifier.notify_failure(failure_key, title, message or "")

    def check_budget(self) -> None:
        """Update `is_out_of_budget` from today's usage, and notify the targets when it becomes true."""
        limit = self._definition.daily_limit
        is_out_of_budget = limit.sum_spent([self._inbox.state.get_usage_today()]) >= limit.amount
        if is_out_of_budget != self.is_out_of_budget:
            self.is_out_of_budget = is_out_of_budget
            if is_out_of_budget:
                self.notify_failure(f"budget {date.today()}", "is out of budget", self.last_error)
            self._on_change()

    def classify_failure(self, attempt: RunAttempt, error: Exception) -> None:
        """Set `attempt.should_retry`, and open or close the circuit breaker to match."""
        if attempt.is_test:
            return
        if isinstance(error, TriggerBudgetError):  # `check_budget` blocks the queue until tomorrow.
            attempt.should_retry = not attempt.has_run_tool
            return
        is_event_specific = attempt.follows_health_check and retry.is_possibly_event_specific(error)
        if retry.is_interpreter_exiting() or not (is_event_specific or retry.get_scope(error) is ErrorScope.REQUEST):
            attempt.should_retry = not attempt.has_run_tool
        if attempt.should_retry:
            # `pending_count` excludes this event until the worker requeues it.
            self.open_circuit_breaker(error, self._inbox.pending_count + 1)
        else:
            self.circuit_breaker.close()

    def open_circuit_breaker(self, error: Exception, queued_count: int) -> None:
        """Block the queue until the breaker's next retry, and report `error` to the targets and the log."""
        breaker = self.circuit_breaker
        is_new_error = not breaker.is_open or str(error) != str(breaker.error)
        breaker.record_failure(error, is_free=isinstance(error, retry.NotReadyError))
        if retry.should_notify(breaker, self._definition.timing.notify_delay_seconds):
            subject = "1 event is" if queued_count == 1 else f"{queued_count:,} events are"
            condition = "the API key works" if getattr(error, "status", None) == 401 else "the error is resolved"
            title = f"is blocked: {subject} queued until {condition}"
            with contextlib.suppress(StoreError):
                self._notifier.notify_failure(retry.get_error_key(error), title, self.format_error(error))
        if is_new_error:
            run_logger.warning("%s: %s", self._definition.name, self.last_error)
            self._on_change()

    def record_success(self) -> None:
        self._consecutive_failure_count = 0
        self.circuit_breaker.close()
        self._error_message = None

    def record_failure(self, message: str, *, is_test: bool) -> None:
        """Show the `message` of a failed run, and pause after MAX_CONSECUTIVE_FAILURES runs that are not tests."""
        self._error_message = message
        if not is_test:
            self._consecutive_failure_count += 1
        if self._consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES and not self.is_paused:
            self.pause_automatically(f"after {MAX_CONSECUTIVE_FAILURES} failed runs in a row", message)

    def pause_automatically(self, reason: str, details: str) -> None:
        self.is_paused = True
        self._error_message = None
        self._pause_message = f"Paused {reason}. Run `%trigger resume {self._definition.name}` to continue. {details}"
        self.notify_failure(f"paused after run {self._inbox.state.run_count}", "is paused", self._pause_message)
        self._on_change()

    def resume(self) -> None:
        """End a pause, and make the circuit breaker's next retry due."""
        self.is_paused = False
        self._pause_message = None
        self._consecutive_failure_count = 0
        self.circuit_breaker.retry_at = 0
