"""The base class of event sources, and the interface through which a source calls its trigger."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol, TypeVar

from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.output_buffer import OutputBuffer
from agsdk_notebook.redaction import Redactor
from agsdk_notebook.template import Placeholder
from agsdk_notebook.triggers.inbox import Inbox
from agsdk_notebook.triggers.loop_detection import FeedbackLoopDetector
from agsdk_notebook.triggers.outbox import Notification
from agsdk_notebook.triggers.timing import TriggerTiming
from agsdk_notebook.values.describe import ValueDescription

T = TypeVar("T")

#: The key of a stored event that lists what was redacted from it before it was stored.
REDACTION_NOTES = "redaction_notes"


class SharedResources:
    """The servers and connections that all sources of one session share."""

    def __init__(self) -> None:
        self._instances_by_type: dict[type, list[Any]] = {}
        #: The files that `--notify` writes, which every watch ignores.
        self.notify_file_paths: set[str] = set()

    def get_instances(self, resource_type: type[T]) -> list[T]:
        """Return the mutable list of open instances of `resource_type`. Callers add and remove instances."""
        return self._instances_by_type.setdefault(resource_type, [])


class EventSink(Protocol):
    """The part of a trigger that its event source uses to queue events and report errors."""

    name: str
    workspace: Workspace
    inbox: Inbox
    timing: TriggerTiming
    shared_resources: SharedResources
    setup_warnings: list[str]
    #: The placeholders of the trigger's prompt.
    placeholders: list[Placeholder]
    #: Receives the printed output of user code that the source runs.
    output: OutputBuffer
    loop_detector: FeedbackLoopDetector

    def enqueue_tick(self) -> None:
        """Queue an empty event, unless the trigger is paused or an event is pending. Report a StoreError."""

    async def enqueue_event(self, event: Json) -> None:
        """Queue `event`, waiting while the inbox is full. Raise StoreError if the write fails."""

    def check_event_size(self, event: Json) -> None:
        """Raise TooLongError if the prompt for `event` would exceed MAX_PROMPT_CHARACTERS."""

    def report_error(self, error: str) -> None:
        """Redact the message `error`, and show it as the trigger's last error."""

    def notify_change(self) -> None:
        """Notify the views that the trigger's state has changed."""


class EventSource:
    """A producer of events. Its trigger calls `open`, `start`, `run` and `close`, in that order."""

    #: The trigger type. It is hashed into the stored owner of an unnamed notebook: do not change the values.
    kind: ClassVar[str]
    #: The top-level placeholder names that this source provides.
    placeholder_names: ClassVar[tuple[str, ...]] = ()
    #: The subset of `placeholder_names` that is not stored in the event, but loaded when a run starts.
    attachment_names: ClassVar[tuple[str, ...]] = ()
    #: True if events come from third parties. They are accepted on the background loop, and each run is fresh.
    is_untrusted: ClassVar[bool] = False
    #: True if its events name files or messages that a run reads with the user's permissions.
    has_resource_references: ClassVar[bool] = False

    #: The Unix time of the next tick, for a source with a schedule.
    next_fire_at: float | None = None

    @property
    def description(self) -> str:
        """A one-line summary of the source's settings, which is the `details` column of `%trigger list`."""
        raise NotImplementedError

    @property
    def warnings(self) -> list[str]:
        return []

    async def open(self, trigger: EventSink) -> None:
        """Perform all setup that can fail. The trigger that `trigger` replaces is still running."""

    async def start(self, trigger: EventSink) -> None:
        """Finish the setup, after the replaced trigger has stopped and before the defining cell continues."""

    async def run(self, trigger: EventSink) -> None:
        """Produce events until cancelled. Returning marks the trigger as finished, and raising marks it as failed."""
        await asyncio.Future()

    async def close(self) -> None:
        """Release what `open` and `start` acquired."""

    def find_conflict(self, other: "EventSource") -> str | None:
        """Describe the exclusive resource that this source and `other` both use, or return None."""
        return None

    def supports_placeholder(self, placeholder: Placeholder) -> bool:
        """Return True if an event of this source can have a value for `placeholder`."""
        return placeholder.name in self.placeholder_names

    def create_test_event(self, data: Any) -> Json:
        """Build the event for `%trigger test` or the "Run now" button. `data` is the parsed `--data`, or None."""
        return {}

    async def fetch_event_details(self, event: Json) -> Json:
        """Return `event` with the fields that are fetched only when a run starts."""
        return event

    async def load_attachments(
        self, event: Json, placeholders: Sequence[Placeholder], redactor: Redactor
    ) -> dict[Placeholder, ValueDescription]:
        """Return the values of the `placeholders` whose names are in `attachment_names`."""
        return {}

    def record_success(self) -> None:
        """Record that the run of the last `load_attachments` call has succeeded and was not a test."""

    def summarize_event(self, event: Json) -> str:
        """Return the facts of `event` that precede the model's reply in a notification, as Markdown."""
        return ""

    def build_replies(self, event: Json, text: str) -> list[Notification]:
        """Return the notifications that send the reply `text` to the origin of `event`."""
        return []

    async def deliver_reply(self, notification: Notification) -> bool:
        """Send `notification` and return True if it came from `build_replies`. Otherwise return False."""
        return False


def parse_test_data(text: str | None) -> Any:
    """Parse the value of `--data` as JSON. Raise InputError if it is invalid."""
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--data is not JSON ({error}). Put it in single quotes: --data '{{\"a\": 1}}'.") from None
