"""The base class that handles the runtime's hook callbacks and function calls during one turn."""

import asyncio
import contextlib
import contextvars
import json
from collections.abc import Coroutine
from typing import Any, TypeVar

from agsdk_notebook.agent import sdk
from agsdk_notebook.agent.loop import AgentLoop
from agsdk_notebook.agent.sdk import types
from agsdk_notebook.agent.steps import from_usage_metadata
from agsdk_notebook.agent.tool import FormattedResult
from agsdk_notebook.agent.tool_executor import ToolCallState
from agsdk_notebook.agent.workspace import Question
from agsdk_notebook.errors import AgentError
from agsdk_notebook.messages import Json, Reply, ToolCall, ToolResult
from agsdk_notebook.providers import http
from agsdk_notebook.providers.base import generate_call_id
from agsdk_notebook.runtime import gemini_codec
from agsdk_notebook.runtime.launch_config import LaunchConfig

T = TypeVar("T")
#: The SDK does not pass a call's id to the tool, so the id is added as an argument with this name.
CALL_ID_ARGUMENT = "agsdk_call_id"


class RuntimeTurnSession:
    """One turn's use of a runtime process. Subclasses implement `generate_answer`."""

    def __init__(self, loop: AgentLoop, launch_config: LaunchConfig, conversation: sdk.Conversation) -> None:
        self.loop = loop
        self.launch_config = launch_config
        self.conversation = conversation
        self.functions = {**launch_config.subagent_functions, **loop.spec.permissions.functions}
        #: The turn's tool calls, by their ids in the runtime.
        self.calls_by_id: dict[str, ToolCallState] = {}
        #: Resolves to the first error that must end the turn.
        self.failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        #: The unfinished tasks of `run_in_turn`.
        self.tasks: set[asyncio.Task[Any]] = set()
        #: The task that reads the runtime's response. It ends when the runtime is idle again.
        self.reader_task: asyncio.Task[None] | None = None
        self._cell_context = contextvars.copy_context()
        self._is_closed = False
        self._cancel_task: asyncio.Task[None] | None = None
        sandbox_status = loop.run.turn.sandbox_status = conversation.sandbox_status
        if launch_config.requests_sandbox and sandbox_status and not sandbox_status.available:
            loop.run.turn.add_note(f"run_command is not sandboxed: {sandbox_status.unavailable_reason}")

    async def generate_answer(self) -> None:
        """Add messages to `loop` until the last one is the model's answer."""
        raise NotImplementedError

    async def handle_request(self, model_name: str, body: Json) -> Reply:
        """Return the reply to a request that the runtime sent to the gateway."""
        raise AgentError("This turn does not use the gateway.")

    async def run_in_turn(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` in the cell's context, as a task that `close` cancels. Its exception fails the session."""
        task = asyncio.get_running_loop().create_task(coroutine, context=self._cell_context.copy())
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        if self._is_closed:
            task.cancel()
        try:
            return await task
        except BaseException as error:
            calling_task = asyncio.current_task()
            if not (calling_task and calling_task.cancelling()):
                self.set_failure(error)
            raise

    def set_failure(self, error: BaseException) -> None:
        """Resolve `failure` with `error`, unless an earlier error resolved it."""
        if not self.failure.done():
            self.failure.set_result(error)

    async def cancel_response(self) -> None:
        """Cancel the runtime's unfinished response. Every caller waits until the one cancellation is sent."""
        if self._cancel_task is None and self.reader_task and not self.reader_task.done():
            self._cancel_task = asyncio.create_task(self.conversation.cancel())
        if self._cancel_task:
            with contextlib.suppress(Exception):  # The process may have exited.
                await asyncio.shield(self._cancel_task)

    def close(self) -> None:
        """Copy the subagents' usage to the turn. Cancel the session's current tasks, and any that start later."""
        self.loop.run.turn.subagent_usages = {
            trajectory_id: from_usage_metadata(usage)
            for trajectory_id, usage in self.conversation.trajectory_usages.items()
            if trajectory_id != self.conversation.conversation_id
        }
        self._is_closed = True
        for task in self.tasks:
            task.cancel()

    def create_idle_timeout(self) -> http.IdleTimeout:
        """Return a timeout for an unresponsive runtime, which does not expire while a task or tool call is running."""

        def is_busy() -> bool:
            return bool(self.tasks) or any(not step.has_ended for step in self.loop.run.turn.tool_calls)

        return http.IdleTimeout("The agent's runtime", is_busy)

    async def decide_tool_call(self, sdk_call: types.ToolCall) -> types.HookResult:
        """Run the hooks and the approval for a call, and return the decision. The runtime then applies policies."""
        executor = self.loop.tool_executor
        call_id = sdk_call.id or generate_call_id()
        call = self.calls_by_id.setdefault(
            call_id, ToolCallState.from_model_call(ToolCall(call_id, str(sdk_call.name), sdk_call.args))
        )
        # The runtime rounds large integers, so the model's arguments are restored if they differ only by rounding.
        exact_arguments = call.model_call.arguments
        if _convert_integers_to_floats(exact_arguments) == _convert_integers_to_floats(sdk_call.args):
            call.sdk_call = sdk_call.model_copy(update={"args": exact_arguments})
        else:
            call.sdk_call = sdk_call
        original_arguments = call.sdk_call.args
        if call.name in gemini_codec.BLOCKED_TOOL_NAMES:
            denial: ToolResult | None = executor.deny_unknown_tool(call)
        else:
            denial = await executor.run_pre_tool_hooks(call, apply_policies=False)
            denial = denial or await executor.request_approval(call, requires_approval=self.requires_approval(call))
        if denial:
            self.record_finished_call(call)
            return types.HookResult(allow=False, message=denial.text)
        if call.name in self.functions:
            return types.HookResult(modified_args=sdk_call.args | {CALL_ID_ARGUMENT: call_id})
        return types.HookResult(modified_args=None if call.sdk_call.args == original_arguments else call.sdk_call.args)

    def is_subagent_call(self, call: ToolCallState) -> bool:
        """Return True unless the step of `call` is in the main agent's trajectory."""
        return (call.sdk_call.step_id or "").rpartition(":")[0] != self.conversation.conversation_id

    def requires_approval(self, call: ToolCallState) -> bool:
        """Return True if `call` needs approval. A policy does not replace the approval of a subagent's call."""
        return self.loop.spec.permissions.requires_approval(call.name, ignore_policies=self.is_subagent_call(call))

    async def run_function(self, name: str, arguments: Json) -> ToolResult:
        """Run the Python function `name` for the runtime. A call that `decide_tool_call` did not allow is denied."""
        call = self.calls_by_id.get(arguments.get(CALL_ID_ARGUMENT, ""))
        if call is None:
            unknown_call = ToolCallState.from_model_call(ToolCall(generate_call_id(), name, arguments))
            return self.loop.tool_executor.deny_unknown_tool(unknown_call)
        return await self.loop.tool_executor.execute_tool(call, self.functions[name])

    async def handle_tool_result(self, result: types.ToolResult) -> None:
        """Run the `post_tool_call` hooks, and record `result` unless the call already has one."""
        call = self.calls_by_id.get(result.id or "")
        await self.loop.hooks.dispatch_post_tool_call(call.hook_context if call else None, result)
        if call and call.result is None:
            self.loop.tool_executor.record_result(call, FormattedResult(str(result.result)))
        if call:
            self.record_finished_call(call)

    async def handle_tool_error(self, error: types.ToolExecutionError) -> str | None:
        """Run the `on_tool_error` hooks and record the failure. Return any text that a hook substitutes for it."""
        call = self.calls_by_id.get(error.call_id or "")
        recovery_text = await self.loop.hooks.dispatch_tool_error(call.hook_context if call else None, error)
        if call and (recovery_text or call.result is None):
            self.loop.tool_executor.record_result(call, FormattedResult(recovery_text or str(error), is_error=True))
        if call:
            self.record_finished_call(call)
        return recovery_text

    def record_finished_call(self, call: ToolCallState) -> None:
        """Handle a call once it has a result. Does nothing unless overridden."""

    async def handle_compaction(self, step: types.Step) -> None:
        self.loop.run.steps.add_step("SYSTEM", "COMPACTION", content=step.content)
        await self.loop.hooks.dispatch_compaction(step.content)

    async def handle_questions(self, spec: types.AskQuestionInteractionSpec) -> types.QuestionHookResult:
        """Return the answers to an `ask_question` call, from a hook or else from the user."""
        if hook_result := await self.loop.hooks.dispatch_questions(spec):
            return hook_result
        responses = []
        for entry in spec.questions:
            option_ids = {option.text: option.id for option in entry.options}
            question = Question(
                entry.question, list(option_ids), is_multi_select=entry.is_multi_select, allows_free_text=True
            )
            answers = await self.loop.tool_executor.approvals.ask_user(question) or []
            responses.append(
                types.QuestionResponse(
                    selected_option_ids=[option_ids[answer] for answer in answers if answer in option_ids],
                    freeform_response=" ".join(answer for answer in answers if answer not in option_ids),
                    skipped=not answers,
                )
            )
        return types.QuestionHookResult(responses=responses)


def _convert_integers_to_floats(arguments: Json) -> object:
    return json.loads(json.dumps(arguments), parse_int=float)
