"""The exception hierarchy. Every error message names the cause and the remedy.

Class names and this module's path are stored and appear in tool results, so renaming one changes replay keys.

AgentError
├── InputError
├── ModelError
│   ├── TooLongError
│   └── NotRecordedError
├── BudgetError
│   ├── ChatBudgetError
│   └── CallCapError
├── StoreError
├── PageError
├── TriggerError
│   └── InboxFullError
└── StoppedError
"""

import asyncio
import difflib
import enum
from collections.abc import Iterable

from agsdk_notebook.turn import Turn


class ErrorScope(enum.Enum):
    """Which requests an error affects. Turns, table jobs and triggers decide from this whether to continue."""

    #: This request fails whenever it is sent, and others may succeed.
    REQUEST = "request"
    #: The same request may succeed later.
    TRANSIENT = "transient"
    #: Every request fails until the user resolves the cause.
    SYSTEMIC = "systemic"


class AgentError(Exception):
    """The base class of this package's errors.

    Attributes:
        retryable: True if the same request may succeed later.
        is_systemic: True if any other prompt would fail in the same way.
        turn: The `Turn` that this error ended, with its partial text, or None.
        stop_reason: The name of the SDK's `StopReason` for that turn.
    """

    retryable = False
    is_systemic = False
    turn: Turn | None = None
    stop_reason = "UNSPECIFIED"

    @property
    def scope(self) -> ErrorScope:
        if self.retryable:
            return ErrorScope.TRANSIENT
        return ErrorScope.SYSTEMIC if self.is_systemic else ErrorScope.REQUEST

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython displays instead of a traceback through this package."""
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class InputError(AgentError, ValueError):
    """An argument, a prompt or a setting is invalid. No request was sent."""


class ModelError(AgentError):
    """The provider or the SDK's runtime failed.

    Attributes:
        status: The HTTP status code, or None.
        retry_after: The delay in seconds that the provider requested, or None.
        response_body: The provider's whole response, if it rejected this particular request.
        suspected_error: A systemic error that the response suggests, and that only a health check can confirm.
    """

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
        is_systemic: bool = False,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after
        self.is_systemic = is_systemic
        self.response_body = ""
        self.stop_reason = "QUOTA_EXHAUSTED" if status in (402, 429) else "UNSPECIFIED"
        self.suspected_error: ModelError | None = None


class TooLongError(ModelError):
    """The request exceeds the model's context window."""


class NotRecordedError(ModelError):
    """The request has no stored answer, and sending it is not allowed."""


class BudgetError(AgentError):
    """A spending limit was reached."""

    stop_reason = "MAX_TOTAL_TOKENS_EXCEEDED"  # The SDK has no reason for a limit in dollars.


class ChatBudgetError(BudgetError):
    """A chat's budget or a calendar budget is exhausted."""

    is_systemic = True


class TriggerBudgetError(BudgetError):
    """A trigger's daily budget is exhausted."""


class CallCapError(BudgetError):
    """One turn reached its limit of model calls."""

    stop_reason = "MAX_MODEL_CALLS_EXCEEDED"


class StoreError(AgentError):
    """The store in the `.agsdk` directory cannot be read or written."""

    is_systemic = True


class PageError(AgentError):
    """The JupyterLab frontend did not complete a request, such as inserting a cell."""


class TriggerError(AgentError):
    """A trigger's event source failed."""

    def __init__(self, message: str, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.retryable = retryable


class InboxFullError(TriggerError):
    """A trigger's event queue is full. `limit` describes its capacity, such as "10 events or 1 MB"."""

    def __init__(self, limit: str) -> None:
        super().__init__(f"The inbox is full: its limit is {limit}. Check whether the trigger is paused or blocked.")
        self.limit = limit


class StoppedError(AgentError):
    """The user stopped the turn."""


class Interrupted(asyncio.CancelledError):
    """Replaces a KeyboardInterrupt in the user's code, which would end the kernel if it propagated out of a task."""


def suggest_name(name: object, candidates: Iterable[object]) -> str:
    """Return " Did you mean 'x'?" for the candidate closest to `name`, or an empty string if none is close."""
    matches = difflib.get_close_matches(str(name), [str(candidate) for candidate in candidates], n=1)
    # Tool results contain this text, so rewording it changes replay keys.
    return f" Did you mean {matches[0]!r}?" if matches else ""
