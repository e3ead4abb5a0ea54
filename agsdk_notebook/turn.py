"""`Turn`, `Step` and `Omission`, the plain data from which widgets, DataFrames and stored history are derived."""

import functools
import hashlib
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from agsdk_notebook.callbacks import CallbackList
from agsdk_notebook.messages import Json, Message
from agsdk_notebook.output_buffer import OutputBuffer
from agsdk_notebook.text import pluralize, to_single_line
from agsdk_notebook.usage import Usage

TurnStatus = Literal["pending", "running", "done", "failed", "stopped"]


@dataclass(frozen=True)
class Omission:
    """A part of a value, file, cell or tool result that the model did not get.

    Attributes:
        source: The name of the variable, file, cell or tool.
        count: How many of `unit` were omitted, or None if that is unknown.
        unit: A singular noun, such as "row" or "character".
        reason: Why they were omitted, as a clause.
        total: How many of `unit` the source has, if that is known.
        remedy: A sentence that tells the user how to send all of it, or "". The model does not get it.
        is_minor: Whether only detail is lacking, such as an image's resolution. A table job accepts such a value.
    """

    source: str
    count: int | None
    unit: str
    reason: str
    total: int | None = None
    remedy: str = ""
    is_minor: bool = False

    def to_json(self) -> Json:
        """Return the keyword arguments that recreate this omission's report. Queued events store them."""
        return {
            "source": self.source,
            "count": self.count,
            "unit": self.unit,
            "reason": self.reason,
            "total": self.total,
            "remedy": self.remedy,
        }

    def __str__(self) -> str:
        if self.count is None:
            amount = f"{self.unit}s"
        elif self.total is None:
            amount = pluralize(self.count, self.unit)
        else:
            amount = f"{self.count:,} of {pluralize(self.total, self.unit)}"
        return f"{self.source}: {amount} omitted ({self.reason})."


@dataclass(slots=True, eq=False)
class Step:
    """One row of history, such as a prompt, a reply or a tool call.

    `source`, `type` and `status` hold the member names of the SDK's enums. A tool call also has `tool` (its name),
    `arguments`, and either `result` or `error`.
    """

    source: str
    type: str
    status: str = "ACTIVE"
    content: str = ""
    thinking: str = ""
    tool: str | None = None
    arguments: Json | None = None
    result: str | None = None
    error: str | None = None
    created_at: float = field(default_factory=time.time)
    #: A reply that failed schema validation, or that another run's stored answer superseded.
    is_rejected: bool = False
    #: A tool call that was not allowed to run.
    is_denied: bool = False
    #: A tool call whose `arguments` the user edited.
    is_edited: bool = False
    #: The usage of the model call that this step ended.
    usage: Usage | None = None
    #: The tool's printed and displayed output. It is not stored.
    output: OutputBuffer | None = None

    @property
    def has_ended(self) -> bool:
        return self.status not in ("ACTIVE", "WAITING_FOR_USER")


@dataclass(eq=False)
class Turn:
    """One prompt and the model's answer to it, with every tool call in between. `str(turn)` is its `text`.

    Attributes:
        text: The answer, or the part of it that has arrived.
        thoughts: The model's reasoning, if the provider returns it.
        tool_calls: The tool calls, each with `tool`, `arguments`, `result` and `error`.
        value: The validated answer, if the prompt had a schema.
        usage: The token counts and the cost.
        status: "pending", "running", "done", "failed" or "stopped".
        error: The error message, or None.
        omissions: The parts of the input and of tool results that the model did not get.
    """

    prompt: str
    model: str = ""
    origin: str = "cell"
    chat_name: str | None = None
    number: int | None = None
    #: False for work that is charged to a chat but stays out of its context, such as `--each`.
    is_in_conversation: bool = True
    status: TurnStatus = "pending"
    error: str | None = None
    steps: list[Step] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    started_at: float = field(default_factory=time.time)
    duration_seconds: float | None = None
    #: The timestamp of the original reply, if this turn was replayed.
    recorded_at: float | None = None
    #: The cell that started this turn, and the execution of that cell.
    cell_id: str | None = None
    execution_id: str | None = None
    #: A hash of the context that preceded this turn.
    prior_context_hash: str | None = None
    #: A summary that replaces a prefix of the context, and the hash of that prefix.
    #: Store format 1 has the id of the last summarized turn instead of the hash.
    summary: str | None = None
    summarized_context_hash: str | None = None
    #: The size of the conversation after this turn, in tokens.
    context_tokens: int = 0
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    #: The messages that this turn adds to the context.
    messages: list[Message] = field(default_factory=list)

    # The remaining fields are not stored.
    value: Any = None
    omissions: list[Omission] = field(default_factory=list)
    #: Whether a limit on spending or on calls ended this turn. Its `status` is then "failed".
    has_reached_limit: bool = False
    #: Whether the cell finished without waiting for this turn.
    is_background: bool = False
    #: The variable that receives this turn or its value, and plain Python for that assignment, if any.
    output_variable: str | None = None
    assignment_code: str | None = None
    #: The reason why this turn is waiting, or an empty string.
    wait_reason: str = ""
    #: The remaining duration of that wait, or 0 if it is unknown.
    wait_seconds: float = 0
    #: For a table job: the completed and total row counts, other counts, and estimates while it runs.
    row_progress: tuple[int, int] | None = None
    progress_details: Sequence[str] = ()
    progress_estimates: Sequence[str] = ()
    #: From the SDK's runtime, if this turn used it: each subagent's usage so far, and the `SandboxStatus`.
    subagent_usages: dict[str, Usage] = field(default_factory=dict)
    sandbox_status: Any = None
    #: Messages for the user, which are displayed under the answer.
    notes: list[str] = field(default_factory=list)
    callbacks: CallbackList = field(default_factory=CallbackList)

    @property
    def text(self) -> str:
        """The text of the model's replies, without rejected ones."""
        return "\n\n".join(step.content for step in self.reply_steps if step.content and not step.is_rejected)

    @property
    def thoughts(self) -> str:
        return "\n\n".join(step.thinking for step in self.reply_steps if step.thinking)

    @property
    def reply_steps(self) -> list[Step]:
        return [step for step in self.steps if step.source == "MODEL" and step.tool is None]

    @property
    def tool_calls(self) -> list[Step]:
        return [step for step in self.steps if step.tool is not None]

    @property
    def has_ended(self) -> bool:
        return self.status not in ("pending", "running")

    @property
    def was_stopped(self) -> bool:
        """Whether the user, or a limit that the user can raise, ended this turn."""
        return self.status == "stopped" or self.has_reached_limit

    @functools.cached_property
    def fingerprint(self) -> bytes:
        """A hash of `prompt` and `text`, equal for a replay. It is cached, so read it only after the turn has ended."""
        return hashlib.sha256(f"{self.prompt}\0{self.text}".encode(errors="replace")).digest()

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<Turn {self.status}: {to_single_line(self.error or self.text, 60)!r}>"

    def notify_changed(self) -> None:
        """Call `callbacks`, and add a note for each one that raises."""
        for error in self.callbacks.notify():
            self.add_note(f"Displaying this turn raised {type(error).__name__}. The turn continued.")

    def add_note(self, note: str) -> None:
        """Append `note` to `notes`, unless it is empty or a duplicate."""
        if note and note not in self.notes:
            self.notes.append(note)

    @property
    def wait_status(self) -> str:
        """The reason for the current wait with its countdown, or an empty string."""
        if self.wait_reason and self.wait_seconds:
            return f"{self.wait_reason}: waiting {self.wait_seconds:.0f} s"
        return self.wait_reason

    def set_wait_status(self, status: str, seconds: float = 0) -> None:
        """Set `wait_reason` and `wait_seconds`, and call `callbacks` if either changed."""
        if (status, round(seconds)) != (self.wait_reason, self.wait_seconds):
            self.wait_reason = status
            self.wait_seconds = round(seconds)
            self.notify_changed()
