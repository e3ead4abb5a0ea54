"""Creation and deduplication of a trigger's notifications: replies, alert changes, failures and recoveries."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Final

from agsdk_notebook.messages import Json
from agsdk_notebook.text import format_code_block, format_reply_markdown
from agsdk_notebook.triggers.alerts import AlertResult
from agsdk_notebook.triggers.definition import TriggerDefinition
from agsdk_notebook.triggers.inbox import Inbox, RunAttempt
from agsdk_notebook.triggers.notify_targets import format_timestamp, send_notification
from agsdk_notebook.triggers.outbox import Notification, Outbox
from agsdk_notebook.turn import Turn

# These three values are stored: do not change them.
#: The column that lists the failure keys that were sent to each target.
_SENT_KEYS_COLUMN: Final = "told"
#: The `--on-reply` function raised.
CALLBACK_FAILURE_KEY = "on-reply"
#: The event source exited with an error.
SOURCE_FAILURE_KEY = "source"


class Notifier:
    """Decides which targets get each notification, and queues it in `outbox`."""

    def __init__(self, definition: TriggerDefinition, inbox: Inbox, on_delivery_attempt: Callable[[], None]) -> None:
        self._definition = definition
        self._store = inbox.store
        self._state = inbox.state
        self.outbox = Outbox(
            inbox.store,
            inbox.key,
            self._send_notification,
            definition.notify,
            definition.timing.delivery_backoff,
            on_delivery_attempt,
        )
        #: The failure keys that a successful run does not clear.
        self._persistent_failure_keys = {CALLBACK_FAILURE_KEY} if definition.on_reply else set[str]()

    def notify_reply(self, attempt: RunAttempt, turn: Turn, alert_result: AlertResult | None) -> None:
        """Queue the notifications of a successful run. Call this inside the transaction that records the run."""
        is_test = attempt.is_test
        if not is_test:
            self.notify_recovery(after_callback=False)
        text = alert_result.reason if alert_result else format_reply_markdown(turn.text)
        notifications = self._definition.source.build_replies(attempt.event, text)
        targets = self._definition.notify
        subject = ""
        if alert_result:
            if alert_result.alert:
                label = "alert"
            elif is_test:
                label = "no alert"
            else:
                label = "RESOLVED"
            subject = f"{label}: {self._definition.alert_if}"
            if not is_test:
                targets = self._update_alert_state(attempt.run_id, alert_result)
        paragraphs = [self._definition.source.summarize_event(attempt.event), text]
        if alert_result:  # After an outage, an alert and its resolution can be delivered together.
            paragraphs.insert(0, f"Data read at {format_timestamp(attempt.data_read_at)}.")
        notifications += self._build_notifications(targets, subject, "\n\n".join(filter(None, paragraphs)), is_test)
        self.outbox.enqueue(notifications, attempt.run_id, is_test=is_test)

    def notify_failure(self, failure_key: str, title: str, message: str, event: Json | None = None) -> None:
        """Notify each target of a failure, once per `failure_key` until `notify_recovery` clears the key.

        The summary of the failed run's `event` follows `message`.
        """
        if failure_key == SOURCE_FAILURE_KEY:
            self._persistent_failure_keys.add(failure_key)
        sent_keys = self._state.get_json(_SENT_KEYS_COLUMN, {})
        targets = [target for target in self._definition.notify if failure_key not in sent_keys.get(target, ())]
        if targets:
            updated_keys = {target: [*sent_keys.get(target, ()), failure_key] for target in targets}
            body = format_code_block(message) if "\n" in message else message
            if event and (summary := self._definition.source.summarize_event(event)):
                body += f"\n\n{summary}"
            with self._store.transaction():
                self._state.set_json(_SENT_KEYS_COLUMN, sent_keys | updated_keys)
                self.outbox.enqueue(self._build_notifications(targets, title, body))

    def notify_recovery(self, *, after_callback: bool) -> None:
        """Clear the failure keys that a success resolves, and notify each target whose last key was cleared.

        `after_callback` is True for a successful `--on-reply` call, and False for a successful run.
        """
        sent_keys = self._state.get_json(_SENT_KEYS_COLUMN, {}) if self._definition.notify else {}
        remaining_keys = {}
        for target, keys in sent_keys.items():
            if after_callback:
                remaining_keys[target] = [key for key in keys if key != CALLBACK_FAILURE_KEY]
            else:
                remaining_keys[target] = [key for key in keys if key in self._persistent_failure_keys]
        if remaining_keys != sent_keys:
            targets = [
                target for target in self._definition.notify if sent_keys.get(target) and not remaining_keys[target]
            ]
            with self._store.transaction():
                self._state.set_json(_SENT_KEYS_COLUMN, remaining_keys)
                self.outbox.enqueue(self._build_notifications(targets, "has recovered", "The last run succeeded."))

    def _update_alert_state(self, run_id: int, alert_result: AlertResult) -> list[str]:
        """Store `alert_result`, and return the targets whose alert state changed. Ignore a retry of an older run."""
        alert_state = self._state.get_json("alert", {})
        if run_id < alert_state.get("run", 0):
            return []
        condition = self._definition.alert_if
        targets = self._definition.notify
        previous_alerts = alert_state.get("raised", {})
        current_alerts = dict.fromkeys(targets, condition) if alert_result.alert else {}
        self._state.set_json("alert", {"run": run_id, "raised": current_alerts})
        return [target for target in targets if alert_result.alert != (previous_alerts.get(target) == condition)]

    def _build_notifications(
        self, targets: Sequence[str], subject: str, body: str, is_test: bool = False
    ) -> list[Notification]:
        title = " · ".join(filter(None, ["test" if is_test else "", self._definition.name, subject]))
        return [Notification(target, title, body) for target in targets]

    async def _send_notification(self, notification: Notification) -> None:
        definition = self._definition
        if not await definition.source.deliver_reply(notification):
            await asyncio.to_thread(
                send_notification,
                notification.target,
                notification.title,
                notification.body,
                definition.chat.workspace.credentials,
                definition.variables,
            )
