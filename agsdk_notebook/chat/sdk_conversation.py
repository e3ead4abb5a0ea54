"""Implementations of the SDK's `Connection` and `Conversation` that are backed by a chat.

The SDK's own `Conversation` accumulates every step, and cannot undo, replace or resume a turn.
`ChatConversation` reads its history from the chat's transcript instead, so it is complete and stores no copy.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any, Protocol, Unpack

import pydantic_core

from agsdk_notebook.agent import sdk
from agsdk_notebook.agent.run import ENCLOSING_TURN_IDS, Run, RunOwner
from agsdk_notebook.agent.sdk import types
from agsdk_notebook.agent.sdk_config import SdkConfig
from agsdk_notebook.agent.steps import to_sdk_steps, to_usage_metadata
from agsdk_notebook.chat.transcript import Transcript
from agsdk_notebook.chat.turn_builder import AskOptions
from agsdk_notebook.errors import AgentError, InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.turn import Turn
from agsdk_notebook.usage import Usage


class ConnectionOwner(RunOwner, Protocol):
    """The part of `Chat` that `ChatConnection` depends on.

    Attributes:
        id: The id that the SDK sees as `conversation_id`, unless `config` has one.
        config: The chat's SDK config.
        transcript: The source of the conversation's history and usage.
    """

    id: str
    config: SdkConfig
    transcript: Transcript

    def start(self, prompt: str, **options: Unpack[AskOptions]) -> Run:
        """Queue a turn and return its run without waiting. Raise `InputError` for an invalid prompt or option."""

    async def stop(self) -> None:
        """Stop the running turn and all queued turns, and wait until they have ended."""

    async def close(self) -> None:
        """Stop all turns, shut down the SDK runtime and run the session-end hooks."""


class ChatConnection(sdk.Connection):
    """An SDK `Connection` that sends each prompt as a turn of `chat`."""

    def __init__(self, chat: ConnectionOwner) -> None:
        self.chat = chat
        #: The run that `send` last started, until `receive_steps` takes it.
        self.last_sent_run: Run | None = None

    @property
    def is_idle(self) -> bool:
        return not self._get_queued_runs()

    @property
    def conversation_id(self) -> str:
        return str(self.chat.config.explicit_fields.get("conversation_id") or self.chat.id)

    @property
    def debug_config(self) -> sdk.DebugConfig | None:
        return self.chat.config.explicit_fields.get("debug_config")

    @property
    def sandbox_status(self) -> types.SandboxStatus | None:
        """The status that the runtime reported in the latest turn that used it."""
        return next((turn.sandbox_status for turn in self.chat.transcript.turns[::-1] if turn.sandbox_status), None)

    @property
    def cumulative_usage(self) -> types.UsageMetadata:
        return to_usage_metadata(Usage.aggregate(turn.usage for turn in self.chat.transcript.billed_turns))

    @property
    def trajectory_usages(self) -> dict[str, types.UsageMetadata]:
        """The usage of each subagent by its id, and the rest of `cumulative_usage` under `conversation_id`."""
        usages = {
            trajectory_id: to_usage_metadata(usage)
            for turn in self.chat.transcript.billed_turns
            for trajectory_id, usage in turn.subagent_usages.items()
        }
        return {self.conversation_id: self.cumulative_usage - sum(usages.values(), types.UsageMetadata())} | usages

    async def send(self, prompt: types.Content | None, **options: Any) -> None:
        """Append `prompt` as a turn, without expanding `{{name}}`. `options` are those of `Chat.ask`."""
        parts = [prompt] if isinstance(prompt, str) or not isinstance(prompt, Sequence) else list(prompt)
        if any(part is None or isinstance(part, types.SlashCommand) for part in parts):
            raise InputError("prompt must be text, images, documents, audio or video, got None or a SlashCommand.")
        text = "\n".join(part for part in parts if isinstance(part, str))
        media = [part for part in parts if not isinstance(part, str)]
        if media and not text.strip():
            text = "See the attachment."  # Part of replay keys: do not reword.
        defaults: Json = {"raw": True, "append": True, "attach": media}
        self.last_sent_run = self.chat.start(text, **(defaults | options))

    async def send_trigger_notification(self, content: str) -> None:
        await self.send(content)

    async def receive_steps(self) -> AsyncIterator[types.Step]:
        """Yield the steps of the turn that was last sent, or else of the running turn. Raise its error, if any."""
        run = self.last_sent_run or next(iter(self._get_queued_runs()), None)
        self.last_sent_run = None
        if run is None:
            return
        async for step in run.steps.stream_steps():
            yield step
        await run

    async def cancel(self) -> None:
        await self.chat.stop()

    async def wait_for_idle(self) -> None:
        """Wait only for the turns that are queued now, because triggers may keep the queue from ever being empty."""
        self.reject_reentrant_call()
        for run in self._get_queued_runs():
            await run.end_event.wait()

    async def wait_for_wakeup(self, timeout: float = 300.0) -> bool:
        """Wait for up to `timeout` seconds until a turn is running, such as a trigger's. Return True if one is."""
        wakeup_event = asyncio.Event()
        loop = asyncio.get_running_loop()

        def check_for_turn() -> None:
            if not self.is_idle:
                loop.call_soon_threadsafe(wakeup_event.set)

        if not self.is_idle:
            return True
        self.chat.workspace.callbacks.append(check_for_turn)
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(wakeup_event.wait(), timeout)
        finally:
            self.chat.workspace.callbacks.discard(check_for_turn)
        return wakeup_event.is_set()

    async def disconnect(self) -> None:
        await self.chat.close()

    def reject_reentrant_call(self) -> None:
        """Raise `InputError` in a tool or hook of this chat's own turn, where waiting for the chat would deadlock."""
        if any(run.turn.id in ENCLOSING_TURN_IDS.get() for run in self.chat.active_runs):
            # This message becomes a tool result, which is part of replay keys. Do not reword it.
            raise InputError(
                f"Chat {self.chat.name!r} was asked from inside its own turn. Ask another chat, or a Chat()."
            )

    def _get_queued_runs(self) -> list[Run]:
        """Return the runs of the conversation's running and waiting turns, oldest first."""
        return [run for run in self.chat.active_runs if run.turn.is_in_conversation]


class ChatConversation(sdk.Conversation):
    """The SDK `Conversation` that `Chat.conversation` exposes."""

    _connection: ChatConnection

    def __init__(self, connection: ChatConnection) -> None:
        super().__init__(connection)
        self.transcript = connection.chat.transcript

    async def send(self, prompt: types.Content | None, **options: Any) -> None:
        await self._connection.send(prompt, **options)

    async def receive_steps(self) -> AsyncIterator[types.Step]:
        async for step in self._connection.receive_steps():
            yield step

    async def chat(self, prompt: types.Content | None = None, **options: Any) -> types.ChatResponse:
        """Queue a turn and return its response. Each response has its own connection, so several can be pending."""
        connection = ChatConnection(self._connection.chat)
        await connection.send(prompt, **options)
        conversation = SingleTurnConversation(connection)
        await asyncio.sleep(0)  # Let the turn's task start.
        return types.ChatResponse(conversation.receive_chunks(), conversation=conversation)

    @property
    def history(self) -> list[types.Step]:
        return [step for turn in self.turns for step in to_sdk_steps(turn)]

    @property
    def turns(self) -> list[Turn]:
        return list(self.transcript.current_turns)

    @property
    def turn_count(self) -> int:
        return len(self.turns)

    @property
    def last_response(self) -> str:
        reply_steps = (step for turn in reversed(self.turns) for step in reversed(turn.reply_steps))
        return next((step.content for step in reply_steps if step.content and step.status == "DONE"), "")

    @property
    def compaction_indices(self) -> list[int]:
        steps = (step for turn in self.turns for step in turn.steps)
        return [index for index, step in enumerate(steps) if step.type == "COMPACTION"]

    @property
    def last_turn_usage(self) -> types.UsageMetadata | None:
        return to_usage_metadata(self.turns[-1].usage) if self.turns else None

    def get_last_structured_output(self) -> object:
        return pydantic_core.to_jsonable_python(self.turns[-1].value) if self.turns else None

    def clear_history(self) -> None:
        raise InputError("clear_history() is not supported on a chat's conversation. Use `await chat.reset()`.")


class SingleTurnConversation(ChatConversation):
    """A view of one turn, through which a `ChatResponse` reads usage and structured output, and cancels."""

    def __init__(self, connection: ChatConnection) -> None:
        super().__init__(connection)
        assert connection.last_sent_run
        self.run: Run = connection.last_sent_run

    @property
    def turns(self) -> list[Turn]:
        return [self.run.turn]

    @property
    def _last_turn_stop_reason(self) -> types.StopReason:
        """The value of `ChatResponse.stop_reason`."""
        error = self.run.error
        return types.StopReason[error.stop_reason] if isinstance(error, AgentError) else types.StopReason.UNSPECIFIED

    async def cancel(self) -> None:
        self.run.stop()
        await self.run.end_event.wait()
