"""Streaming of a turn as SDK steps, and conversion between SDK steps and the steps of a `Turn`."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any

import pydantic

from agsdk_notebook.agent.sdk import types
from agsdk_notebook.messages import Json
from agsdk_notebook.providers.base import StreamListener
from agsdk_notebook.turn import Step, Turn, TurnStatus
from agsdk_notebook.usage import Usage

#: The `UsageMetadata` field for each `Usage` field.
_SDK_USAGE_FIELDS = {
    "prompt_tokens": "prompt_token_count",
    "cached_tokens": "cached_content_token_count",
    "output_tokens": "candidates_token_count",
    "thought_tokens": "thoughts_token_count",
    "total_tokens": "total_token_count",
}
#: The step status for each final turn status.
_FINAL_STEP_STATUSES = {"done": "DONE", "failed": "ERROR", "stopped": "CANCELED"}


class ChatStep(types.Step):
    """An SDK step with additional fields for its time, tool result and usage."""

    time: float = float("nan")
    result: str | None = None
    rejected: bool = False
    denied: bool = False
    edited: bool = False
    usage: pydantic.InstanceOf[Usage] | None = pydantic.Field(default=None, exclude=True)


class StepEmitter(StreamListener):
    """Adds and updates the steps of one turn, and streams each change as an SDK step."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._steps = turn.steps
        #: Each is called with every emitted step, and with None when the turn ends.
        self._subscribers: list[Callable[[ChatStep | None], None]] = []
        self._pending_usage: Usage | None = None
        self._is_closed = False

    @property
    def partial_reply_text(self) -> str:
        """The text of the reply that is streaming, or an empty string."""
        reply = self._get_active_reply()
        return reply.content if reply else ""

    def add_step(self, source: str, type: str, status: str = "DONE", **fields: Any) -> int:
        """End any streaming reply, emit a new step and return its index."""
        self.end_reply()
        self._emit(len(self._steps), Step(source, type, status, **fields))
        return len(self._steps) - 1

    def add_tool_call(self, name: str, arguments: Json) -> int:
        """Emit an active step for a tool call and return its index."""
        return self.add_step("MODEL", "TOOL_CALL", "ACTIVE", tool=get_tool_name(name), arguments=dict(arguments))

    def update_step(self, index: int, status: str, **changes: Any) -> None:
        """Emit the step at `index` again, with `status` and the `Step` fields in `changes`."""
        self._emit(index, replace(self._steps[index], status=status, **changes))

    def write_delta(self, text: str, thoughts: str) -> None:
        """Append `text` and `thoughts` to the streaming reply, starting one if necessary."""
        if not (text or thoughts):
            return
        index = len(self._steps)
        if reply := self._get_active_reply():
            index -= 1
        else:
            reply = Step("MODEL", "THINKING")
        step_type = "TEXT_RESPONSE" if text else reply.type
        reply = replace(reply, type=step_type, content=reply.content + text, thinking=reply.thinking + thoughts)
        self._emit(index, reply, text, thoughts)

    def write_sdk_chunk(self, chunk: object) -> None:
        """Append a text or thought chunk of an SDK response to the reply. Other chunk types are ignored."""
        if isinstance(chunk, types.Text):
            self.write_delta(chunk.text, "")
        elif isinstance(chunk, types.Thought):
            self.write_delta("", chunk.text)

    def end_reply(self) -> None:
        if self._get_active_reply():
            self.update_step(len(self._steps) - 1, "DONE")

    def reject_reply(self, reason: str) -> None:
        if self._get_active_reply():
            self.update_step(len(self._steps) - 1, "ERROR", is_rejected=True, error=reason)

    def set_wait_status(self, status: str, seconds: float = 0) -> None:
        self._turn.set_wait_status(status, seconds)

    def report_usage(self, usage: Usage) -> None:
        """Attach a finished model call's `usage` to the step that the call ends, or else to the next step."""
        self._pending_usage = self._pending_usage + usage if self._pending_usage else usage

    def close(self, status: TurnStatus, error: str | None) -> None:
        """End all unfinished steps according to the turn's `status`, and end the subscribers' streams."""
        unfinished_indexes = [index for index, step in enumerate(self._steps) if not step.has_ended]
        for index in unfinished_indexes:
            self.update_step(index, _FINAL_STEP_STATUSES[status], error=error)
        if status != "done" and not unfinished_indexes:
            self.add_step("SYSTEM", "SYSTEM_MESSAGE", _FINAL_STEP_STATUSES[status], error=error)
        if self._pending_usage and self._steps:
            self.update_step(len(self._steps) - 1, self._steps[-1].status)
        self._is_closed = True
        for subscriber in self._subscribers:
            subscriber(None)

    async def stream_steps(self) -> AsyncIterator[ChatStep]:
        """Yield the existing steps, then every update until the turn ends."""
        queue: asyncio.Queue[ChatStep | None] = asyncio.Queue()
        for index, step in enumerate(self._steps):
            queue.put_nowait(_to_sdk_step(self._turn.id, index, step, step.content, step.thinking))
        if self._is_closed:
            queue.put_nowait(None)
        self._subscribers.append(queue.put_nowait)
        try:
            while queued_step := await queue.get():
                yield queued_step
        finally:
            self._subscribers.remove(queue.put_nowait)

    def _get_active_reply(self) -> Step | None:
        last_step = self._steps[-1] if self._steps else None
        return last_step if last_step and last_step.status == "ACTIVE" and last_step.tool is None else None

    def _emit(self, index: int, step: Step, content_delta: str = "", thinking_delta: str = "") -> None:
        if self._is_closed:
            return
        if self._pending_usage and not (content_delta or thinking_delta):
            step.usage = step.usage + self._pending_usage if step.usage else self._pending_usage
            self._pending_usage = None
        # Slice assignment replaces an existing step or appends a new one.
        self._steps[index : index + 1] = [step]
        self._turn.notify_changed()
        for subscriber in self._subscribers:
            subscriber(_to_sdk_step(self._turn.id, index, step, content_delta, thinking_delta))


def get_tool_name(name: str) -> str:
    """Return `name` as a plain string. The SDK's names for built-in tools are members of a string enum."""
    return str(getattr(name, "value", name))


def from_sdk_step(step: ChatStep) -> Step:
    call = step.tool_calls[0] if step.tool_calls else None
    return Step(
        source=step.source.name,
        type=step.type.name,
        status=step.status.name,
        content=step.content,
        thinking=step.thinking,
        tool=get_tool_name(call.name) if call else None,
        arguments=call.args if call else None,
        result=step.result,
        error=step.error or None,
        created_at=step.time,
        is_rejected=step.rejected,
        is_denied=step.denied,
        is_edited=step.edited,
        usage=step.usage,
    )


def to_sdk_steps(turn: Turn) -> list[ChatStep]:
    """Convert the latest state of each of `turn.steps` to an SDK step."""
    return [_to_sdk_step(turn.id, index, step) for index, step in enumerate(turn.steps)]


def to_usage_metadata(usage: Usage) -> types.UsageMetadata:
    return types.UsageMetadata(**{sdk_name: getattr(usage, name) for name, sdk_name in _SDK_USAGE_FIELDS.items()})


def from_usage_metadata(metadata: types.UsageMetadata | None) -> Usage:
    if metadata is None or not metadata.total_token_count:
        return Usage()
    return Usage(**{name: getattr(metadata, sdk_name) for name, sdk_name in _SDK_USAGE_FIELDS.items()})


def _to_sdk_step(turn_id: str, index: int, step: Step, content_delta: str = "", thinking_delta: str = "") -> ChatStep:
    step_id = f"{turn_id}:{index}"
    if step.type == "TOOL_CALL":
        target = types.StepTarget.ENVIRONMENT
    elif step.source == "USER":
        target = types.StepTarget.UNSPECIFIED
    else:
        target = types.StepTarget.USER
    return ChatStep(
        id=step_id,
        step_index=index,
        source=types.StepSource[step.source],
        type=types.StepType[step.type],
        status=types.StepStatus[step.status],
        target=target,
        content=step.content,
        content_delta=content_delta,
        thinking=step.thinking,
        thinking_delta=thinking_delta,
        time=step.created_at,
        result=step.result,
        rejected=step.is_rejected,
        denied=step.is_denied,
        edited=step.is_edited,
        tool_calls=[types.ToolCall(name=step.tool, args=step.arguments or {}, id=step_id)] if step.tool else [],
        error=step.error or "",
        is_complete_response=(step.source, step.type, step.status) == ("MODEL", "TEXT_RESPONSE", "DONE"),
        usage=step.usage,
        usage_metadata=to_usage_metadata(step.usage) if step.usage else None,
    )
