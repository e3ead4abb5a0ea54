"""A turn at an SDK config's endpoint, such as Vertex AI. Only the runtime can reach it, so it runs the agent loop."""

import asyncio
import contextlib
from dataclasses import replace

from agsdk_notebook.agent import sdk
from agsdk_notebook.agent.hooks import to_sdk_media
from agsdk_notebook.agent.loop import AgentLoop
from agsdk_notebook.agent.sdk import check_stop_reason, map_runtime_error, types
from agsdk_notebook.agent.steps import from_usage_metadata
from agsdk_notebook.agent.tool_executor import ToolCallState
from agsdk_notebook.errors import AgentError, ModelError
from agsdk_notebook.messages import Message, make_text_message
from agsdk_notebook.providers import prices
from agsdk_notebook.providers.budget_gate import extend_exhausted
from agsdk_notebook.runtime.launch_config import LaunchConfig
from agsdk_notebook.runtime.turn_session import RuntimeTurnSession
from agsdk_notebook.text import replace_surrogates

_MAX_HISTORY_CHARACTERS = 200_000
_USAGE_POLL_INTERVAL_SECONDS = 0.02
#: How long a finished tool call waits for the usage of its reply. A server may report none.
_USAGE_TIMEOUT_SECONDS = 2


class EndpointTurnSession(RuntimeTurnSession):
    """A session in which the runtime calls the model directly, without the gateway."""

    def __init__(self, loop: AgentLoop, launch_config: LaunchConfig, conversation: sdk.Conversation) -> None:
        super().__init__(loop, launch_config, conversation)
        self._charged_usage = conversation.total_usage
        #: The total usage when the latest tool call was announced, which is before its reply's usage is reported.
        self._usage_before_reply = conversation.total_usage

    async def generate_answer(self) -> None:
        loop = self.loop
        run = loop.run
        await self._check_budgets()
        self.reader_task = asyncio.create_task(self._read_response(self._build_content()))
        try:
            while not (await asyncio.wait([self.reader_task], timeout=_USAGE_POLL_INTERVAL_SECONDS))[0]:
                await self._charge_model_call()
            self.reader_task.result()
        finally:
            self._charge_new_usage()
        text = run.steps.partial_reply_text
        if not text:
            raise ModelError("The runtime ended the turn with no answer. Check the config's hooks and model.")
        if loop.spec.schema:
            try:
                run.turn.value = loop.spec.schema.parse_reply(text)
            except ValueError as error:
                run.steps.reject_reply(str(error))
                raise ModelError(f"The answer does not match the schema ({error}). Run the cell again.") from None
        loop.add_message(make_text_message("model", text))

    async def decide_tool_call(self, sdk_call: types.ToolCall) -> types.HookResult:
        """Check the budgets first, because a denied call has no later callback before the next model call."""
        self._usage_before_reply = self.conversation.total_usage
        await self._charge_model_call()
        await self._check_budgets()
        return await super().decide_tool_call(sdk_call)

    async def handle_tool_result(self, result: types.ToolResult) -> None:
        await super().handle_tool_result(result)
        await self._admit_next_model_call()

    async def handle_tool_error(self, error: types.ToolExecutionError) -> str | None:
        recovery_text = await super().handle_tool_error(error)
        await self._admit_next_model_call()
        return recovery_text

    def requires_approval(self, call: ToolCallState) -> bool:
        """Require approval for `invoke_subagent` too, since only the gateway can limit a subagent's tools."""
        if call.name == "invoke_subagent" and call.name not in self.loop.spec.permissions.policy_targets:
            return True
        return super().requires_approval(call)

    def record_finished_call(self, call: ToolCallState) -> None:
        assert call.result
        if self.is_subagent_call(call):
            return
        self.loop.add_message(Message("model", (replace(call.model_call, arguments=call.sdk_call.args),)))
        self.loop.add_message(Message("user", (call.result,)))

    async def _read_response(self, content: types.Content) -> None:
        """Send `content` to the runtime, and stream the response into the turn's steps."""
        try:
            async with self.create_idle_timeout() as idle_timeout:
                response = await self.conversation.chat(content)
                async for chunk in response.chunks:
                    idle_timeout.reset()
                    self.loop.run.steps.write_sdk_chunk(chunk)
            check_stop_reason(response)
        except types.AntigravityCancelledError:
            pass
        except AgentError:
            raise
        except Exception as error:
            raise map_runtime_error(error, self.loop.run.workspace.credentials.redact) from None

    async def _admit_next_model_call(self) -> None:
        """Wait for the usage of the reply that called a tool, and raise if it exhausts a budget."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_USAGE_TIMEOUT_SECONDS):
                while self.loop.run.get_budgets() and self.conversation.total_usage == self._usage_before_reply:
                    await asyncio.sleep(_USAGE_POLL_INTERVAL_SECONDS)
        await self._charge_model_call()
        await self._check_budgets()

    async def _check_budgets(self) -> None:
        """Raise if a budget is exhausted. The runtime sends the requests itself, so nothing can be reserved."""
        run = self.loop.run
        run.raise_if_stopped()
        budgets = run.get_budgets()
        if any(budget.limit.is_dollars for budget in budgets):
            prices.require_price(self.loop.spec.model)
        await extend_exhausted(budgets)

    async def _charge_model_call(self) -> None:
        """Charge any new usage, which without the gateway is the only evidence of a model call, and count the call."""
        if self._charge_new_usage():
            await self.loop.count_model_call()

    def _charge_new_usage(self) -> bool:
        """Charge the run for the usage since the previous call. Return True if any tokens were spent."""
        total_usage = self.conversation.total_usage
        usage = from_usage_metadata(total_usage - self._charged_usage)
        self._charged_usage = total_usage
        if usage.spent_tokens:
            self.loop.run.charge(usage)
        return usage.spent_tokens > 0

    def _build_content(self) -> types.Content:
        """Return the last message as SDK content. A new runtime also gets a transcript of the earlier turns."""
        message = self.loop.messages[-1]
        text = message.text
        if not self.conversation.turn_count and (history := self.loop.context.to_text(_MAX_HISTORY_CHARACTERS)):
            text = f"Our conversation so far:\n{history}\n\nNow:\n{text}"
        content: list[types.ContentPrimitive] = [replace_surrogates(self.loop.run.workspace.credentials.redact(text))]
        for attachment in message.media:
            media = to_sdk_media(attachment)
            if media is None:
                raise ModelError(
                    f"The SDK does not support {attachment.name} ({attachment.mime_type}). "
                    "Convert it to another format."
                )
            content.append(media)
        return content
