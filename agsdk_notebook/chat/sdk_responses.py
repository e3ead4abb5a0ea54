"""Adapters from the responses and conversations of the user's own SDK code to `Run` and `Turn`."""

import contextlib

from agsdk_notebook.agent import sdk
from agsdk_notebook.agent.run import Run
from agsdk_notebook.agent.sdk import check_stop_reason, map_runtime_error, types
from agsdk_notebook.agent.steps import ChatStep, from_sdk_step, from_usage_metadata
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.chat.sdk_conversation import ChatConversation, SingleTurnConversation
from agsdk_notebook.errors import ModelError
from agsdk_notebook.turn import Turn


def to_run(response: types.ChatResponse, workspace: Workspace) -> Run:
    """Return the chat's run that produces `response`, or else a new run that streams its chunks."""
    conversation = response._conversation
    if isinstance(conversation, SingleTurnConversation):
        return conversation.run
    return _SdkResponseRun(response, workspace)


class _SdkResponseRun(Run):
    """A run that streams `response.chunks`. The response buffers them, so the user's code can still read them."""

    def __init__(self, response: types.ChatResponse, workspace: Workspace) -> None:
        self._response = response
        super().__init__(Turn("", status="running"), workspace)

    async def execute(self) -> None:
        response = self._response
        try:
            async for chunk in response.chunks:
                if isinstance(chunk, types.ToolCall):
                    self.steps.update_step(self.steps.add_tool_call(chunk.name, chunk.args), "DONE")
                self.steps.write_sdk_chunk(chunk)
        except Exception as error:
            raise map_runtime_error(error, self.workspace.credentials.redact) from None
        except BaseException:
            await _cancel_and_drain(response._conversation)
            raise
        finally:
            self.turn.usage = from_usage_metadata(response.usage_metadata)
        check_stop_reason(response)
        if not self.turn.steps:
            raise ModelError("The response was empty: after an error, the SDK's Agent has to be started again.")


async def _cancel_and_drain(conversation: sdk.Conversation) -> None:
    """Cancel the turn and discard its remaining steps. Otherwise the next `chat()` would raise the cancellation."""
    with contextlib.suppress(Exception, types.AntigravityCancelledError):
        await conversation.cancel()
        async for _ in conversation.receive_steps():
            pass


def to_turns(conversation: sdk.Conversation) -> list[Turn]:
    """Convert the history of `conversation` to turns, keeping only the latest state of each step."""
    if isinstance(conversation, ChatConversation):
        return conversation.turns
    steps_by_id: dict[str, types.Step] = {}
    for step in conversation.history:
        # The SDK reports a call of a Python tool twice: once with empty `tool_calls`, and once with the call.
        if step.type != types.StepType.TOOL_CALL or step.tool_calls:
            steps_by_id[step.id] = step
    turns: list[Turn] = []
    for step in steps_by_id.values():
        if step.source == types.StepSource.USER or not turns:
            turns.append(Turn(step.content, number=len(turns) + 1, status="done"))
        fields = dict(step)
        if step.tool_calls and step.status == types.StepStatus.ACTIVE and conversation.is_idle:
            fields["status"] = types.StepStatus.DONE
        turns[-1].steps.append(from_sdk_step(ChatStep(**fields)))
    return turns
