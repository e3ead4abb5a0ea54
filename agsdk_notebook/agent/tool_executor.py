"""Execution of one turn's tool calls: hooks, approval, the call itself, and recording its result."""

import asyncio
import logging
from dataclasses import dataclass, replace

from agsdk_notebook.agent import sdk
from agsdk_notebook.agent.approvals import ApprovalManager, format_arguments
from agsdk_notebook.agent.decisions import Denial, append_approval_note
from agsdk_notebook.agent.hooks import HookDispatcher
from agsdk_notebook.agent.run import LoopRun
from agsdk_notebook.agent.sdk import types
from agsdk_notebook.agent.steps import get_tool_name
from agsdk_notebook.agent.tool import FormattedResult, Tool, ToolFailure
from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.codegen import wrap_failed_code
from agsdk_notebook.errors import Interrupted
from agsdk_notebook.messages import DECLINED_TAG, Json, ToolCall, ToolResult
from agsdk_notebook.output_buffer import OutputBuffer
from agsdk_notebook.redaction import Redactor
from agsdk_notebook.text import format_code_block, truncate
from agsdk_notebook.tracebacks import format_traceback, to_legacy_traceback
from agsdk_notebook.values.describe import describe_reference, is_table_or_file
from agsdk_notebook.values.key_normalization import normalize_output
from agsdk_notebook.values.omissions import format_notice, report_omissions
from agsdk_notebook.values.render_context import RenderContext

#: Results are truncated to this length before they are hashed into replay keys, so the value must not change.
MAX_RESULT_CHARACTERS = 20_000
_LONG_RESULT_REASON = f"a tool result is cut to {MAX_RESULT_CHARACTERS:,}"
#: Logs each call just before it runs, for `agsdk run` to print.
_call_logger = logging.getLogger("agsdk_notebook.tool_calls")


@dataclass
class ToolCallState:
    """The mutable state of one tool call, from the model's request to the result."""

    #: The call as the model made it.
    model_call: ToolCall
    #: The call that hooks and policies receive, including any changes to its arguments.
    sdk_call: types.ToolCall
    step_index: int | None = None
    hook_context: sdk.hooks.OperationContext | None = None
    result: ToolResult | None = None
    #: Whether the user edited the arguments.
    is_edited: bool = False
    #: The note that the user typed when approving the call.
    note: str = ""

    @classmethod
    def from_model_call(cls, model_call: ToolCall) -> "ToolCallState":
        return cls(model_call, types.ToolCall(name=model_call.name, args=model_call.arguments, id=model_call.id))

    @property
    def was_declined(self) -> bool:
        """True if the call comes from a record file whose author denied or edited it."""
        return DECLINED_TAG in self.model_call.provider_data

    @property
    def name(self) -> str:
        """The tool's name in approvals and policies, which is `server/tool` for an MCP tool."""
        name = get_tool_name(self.sdk_call.name)
        return f"{self.sdk_call.server_name}/{name}" if self.sdk_call.server_name else name


class ToolExecutor:
    """Runs the tool calls of one turn, and records each as a step."""

    def __init__(self, spec: TurnSpec, run: LoopRun, hooks: HookDispatcher) -> None:
        self.approvals = ApprovalManager(spec, run)
        self._spec = spec
        self._run = run
        self._hooks = hooks

    async def run_call(self, model_call: ToolCall) -> ToolResult:
        """Run a call of a Python function, with its hooks, policies and approval. Return its result or denial."""
        call = ToolCallState.from_model_call(model_call)
        tool = self._spec.permissions.functions.get(model_call.name)
        if tool is None:
            return self.deny_unknown_tool(call)
        denial = await self.run_pre_tool_hooks(call, apply_policies=True)
        denial = denial or await self.request_approval(
            call, requires_approval=self._spec.permissions.requires_approval(call.name)
        )
        if denial:
            return denial
        result = await self.execute_tool(call, tool)
        if not result.is_error:
            await self._hooks.dispatch_post_function_call(call.hook_context, call.sdk_call, result.text)
            return result
        error = types.ToolExecutionError(result.text, model_call.name, call_id=model_call.id)
        recovery_text = await self._hooks.dispatch_tool_error(call.hook_context, error)
        return self.record_result(call, FormattedResult(recovery_text, is_error=True)) if recovery_text else result

    async def run_pre_tool_hooks(self, call: ToolCallState, *, apply_policies: bool) -> ToolResult | None:
        """Return the denial if the config's hooks or policies deny `call`, otherwise None."""
        self._hooks.count_tool_call()
        hook_result, call.sdk_call, call.hook_context = await self._hooks.dispatch_pre_tool_call(
            call.sdk_call, apply_policies=apply_policies
        )
        if hook_result.allow:
            return None
        return self._deny(call, Denial(f"Denied: {hook_result.message}", ("denied by a hook", hook_result.message)))

    async def request_approval(self, call: ToolCallState, *, requires_approval: bool) -> ToolResult | None:
        """Return the denial if `call` is not approved. Otherwise apply any edit, save the turn and return None."""
        self._run.raise_if_stopped()
        step_index = self._ensure_step(call)
        outcome = await self.approvals.decide_call(
            call.name,
            call.sdk_call.args,
            step_index,
            requires_approval=requires_approval,
            was_declined=call.was_declined,
        )
        if isinstance(outcome, Denial):
            return self._deny(call, outcome)
        call.note = outcome.note
        if (edited_arguments := outcome.edited_arguments) not in (None, call.sdk_call.args):
            call.sdk_call = call.sdk_call.model_copy(update={"args": edited_arguments})
            call.is_edited = True
            self._run.steps.update_step(step_index, "ACTIVE", arguments=edited_arguments, is_edited=True)
        if self._spec.on_before_tool:
            await self._spec.on_before_tool()
        if _call_logger.handlers:  # Without a handler, the root logger would print the call in a cell.
            code, _ = format_arguments(call.name, call.sdk_call.args)
            _call_logger.info("Running %s:\n%s", call.name, self._run.workspace.credentials.redact(code))
        self._run.save_turn()
        self._run.workspace.store.flush()  # The tool may block the event loop or terminate the process.
        return None

    def deny_unknown_tool(self, call: ToolCallState) -> ToolResult:
        name = call.model_call.name
        return self._deny(call, Denial(f"Denied: there is no tool {name} in this turn.", ("no such tool", name)))

    async def execute_tool(self, call: ToolCallState, tool: Tool) -> ToolResult:
        """Run an approved call and record its result. An exception from the tool becomes an error result."""
        workspace = self._run.workspace
        arguments = dict(call.sdk_call.args)
        output = OutputBuffer(raise_on_overflow=True)
        step_index = self._ensure_step(call)
        self._run.steps.update_step(step_index, "ACTIVE", output=output)
        call_context = self.approvals.create_call_context(
            tool.name, arguments, step_index, was_declined=call.was_declined
        )
        is_user_function = tool.name not in self._spec.permissions.notebook_tool_names
        has_started = False
        try:
            bound_call = tool.bind(arguments, ToolContext=self._hooks.tool_context, ToolCallContext=call_context)
            has_started = True
            value = await workspace.call_function(bound_call, output)
            result = value if isinstance(value, FormattedResult) else self._describe_result(tool.name, value, output)
        except BaseException as error:
            if _should_end_turn(error):
                raise
            if has_started and is_user_function:
                code = self._format_equivalent_code(tool, arguments)
                output.equivalent_code = wrap_failed_code(code) if code else None
            result = self._describe_error(tool.name, error)
        else:
            if is_user_function:
                output.equivalent_code = self._format_equivalent_code(tool, arguments)
        return self.record_result(call, self._truncate_result(tool.name, result))

    def record_result(self, call: ToolCallState, result: FormattedResult, **step_fields: object) -> ToolResult:
        """Set and return the redacted result of `call`, end its step with `step_fields`, and report omissions."""
        report_omissions(self._run.turn, result.omissions)
        redactor = self._run.workspace.credentials.get_redactor()
        text = self._redact(result.text, redactor)
        result = replace(result, key_parts=tuple(map(redactor, result.key_parts)))
        model_text = self._build_part(call, result, text).text + format_notice(result.omissions)
        key_part = self._build_part(call, result, text if result.key_text is None else result.key_text)
        legacy_part = None
        if result.legacy_text is not None and result.legacy_text != result.key_text:
            legacy_part = self._build_part(call, result, result.legacy_text)
        key_text = None if key_part.text == model_text else key_part.text
        call.result = replace(key_part, text=model_text, key_text=key_text, legacy_part=legacy_part)
        step_text = text if len(text) < 2 * MAX_RESULT_CHARACTERS else truncate(text, MAX_RESULT_CHARACTERS)
        if result.is_error:
            self._run.steps.update_step(
                self._ensure_step(call), "ERROR", error=step_text or None, result=None, **step_fields
            )
        else:
            self._run.steps.update_step(self._ensure_step(call), "DONE", error=None, result=step_text)
        return call.result

    def _build_part(self, call: ToolCallState, result: FormattedResult, text: str) -> ToolResult:
        """Return `result` as a message part with the redacted `text`, which follows any edit by the user."""
        key_parts = result.key_parts
        if call.is_edited:
            code, language = format_arguments(call.name, call.sdk_call.args)
            code = self._redact(code, self._get_notebook_redactor().with_secrets_in(sources=[code]))
            key_parts = ("edited", code, text)
            text = f"The user edited your call. This ran in its place:\n{format_code_block(code, language)}\n{text}"
        text, key_parts = append_approval_note(text, key_parts, call.note)
        return ToolResult(call.model_call.id, call.model_call.name, text, result.is_error, result.media, key_parts)

    def _truncate_result(self, name: str, result: FormattedResult) -> FormattedResult:
        """Redact each text of `result`, and truncate it to `MAX_RESULT_CHARACTERS`."""
        redactor = self._run.workspace.credentials.get_redactor()
        context = RenderContext(name, redactor, omissions=list(result.omissions))
        return replace(
            result,
            text=context.truncate(self._redact(result.text, redactor), MAX_RESULT_CHARACTERS, _LONG_RESULT_REASON),
            key_text=result.key_text and truncate(redactor(result.key_text), MAX_RESULT_CHARACTERS),
            legacy_text=result.legacy_text and truncate(redactor(result.legacy_text), MAX_RESULT_CHARACTERS),
            omissions=context.omissions,
        )

    def _describe_error(self, name: str, error: BaseException) -> FormattedResult:
        """Return the message of a `ToolFailure`, or the traceback of any other `error`."""
        redactor = self._get_notebook_redactor().with_output_search()
        if isinstance(error, ToolFailure):
            return FormattedResult(self._redact(str(error), redactor), is_error=True)
        context = RenderContext(name, redactor)
        text = self._redact(format_traceback(error, context.add_omission), redactor)
        return FormattedResult(
            text,
            omissions=context.omissions,
            key_text=normalize_output(text, self._run.workspace.directory),
            legacy_text=to_legacy_traceback(text),
            is_error=True,
        )

    def _get_notebook_redactor(self) -> Redactor:
        """Return a redactor for the known secrets and those in the notebook's variables, which any tool can read."""
        workspace = self._run.workspace
        return workspace.credentials.get_redactor().with_secrets_in(dict(workspace.variables or {}))

    def _redact(self, text: str, redactor: Redactor) -> str:
        """Return `text` without secrets, and add the redactor's report to the turn's notes."""
        redacted = redactor(text)
        redactor.report(self._run.turn.add_note)
        return redacted

    def _describe_result(self, name: str, value: object, output: OutputBuffer) -> FormattedResult:
        """Describe a function's return value for the model, and display its images in `output`."""
        redactor = (
            self._run.workspace.credentials.get_redactor() if is_table_or_file(value) else self._get_notebook_redactor()
        )
        description = describe_reference(name, value, redactor)
        redactor.report(self._run.turn.add_note)
        if not output.is_rich:
            for image in description.attachments:
                if image.mime_type in ("image/png", "image/jpeg"):
                    output.display({image.mime_type: image.base64_data})
        # These literals are hashed into replay keys, so they must not change.
        text = description.text if description.is_inline else f"{description.title}:\n{description.text or 'attached'}"
        return FormattedResult(text or "(empty)", description.attachments, omissions=description.omissions)

    def _format_equivalent_code(self, tool: Tool, arguments: Json) -> str | None:
        """Return the call as code for a plain cell, or None unless the variable `tool.name` holds the function."""
        variables = self._run.workspace.variables or {}
        return tool.format_call_code(arguments) if variables.get(tool.name) is tool.function else None

    def _deny(self, call: ToolCallState, denial: Denial) -> ToolResult:
        return self.record_result(
            call, FormattedResult(denial.text, key_parts=denial.key_parts, is_error=True), is_denied=True
        )

    def _ensure_step(self, call: ToolCallState) -> int:
        """Return the index of the step for `call`, adding the step on first use."""
        if call.step_index is None:
            call.step_index = self._run.steps.add_tool_call(call.name.rpartition("/")[2], call.sdk_call.args)
        return call.step_index


def _should_end_turn(error: BaseException) -> bool:
    """Return True for an interrupt or a cancellation of the current task.

    A `CancelledError` that originates inside the tool fails only that call.
    """
    task = asyncio.current_task()
    is_task_cancelled = isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling() > 0
    return is_task_cancelled or isinstance(error, Interrupted | KeyboardInterrupt)
