"""An SDK config's hooks, policies, budget and `ToolContext`, run in the kernel with the SDK's classes."""

import copy
import functools
import itertools
import json
import traceback
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import Self, TypeVar

from agsdk_notebook.agent import sdk
from agsdk_notebook.agent.sdk import types
from agsdk_notebook.agent.sdk_config import SdkConfig
from agsdk_notebook.agent.steps import ChatStep
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.budget import Budget, SpendingLimit, Unit
from agsdk_notebook.errors import AgentError, BudgetError, ModelError
from agsdk_notebook.messages import Media
from agsdk_notebook.text import to_single_line
from agsdk_notebook.tracebacks import format_traceback
from agsdk_notebook.values.prompt import Prompt

T = TypeVar("T")

#: The runtime's wording. It is hashed into replay keys, so it must not change.
_NO_MATCHING_POLICY_MESSAGE = (
    'No policy rule matched tool "{}"; denied (fail-closed). '
    "Add a catch-all allow('*') rule if you want to allow unmatched tools."
)


class HookDispatcher:
    """Runs the hooks and policies of one config. A hook's exception is raised as `ModelError`.

    An instance lives from a chat's first turn with the config until the config changes or the chat is reset.
    """

    def __init__(self, config: SdkConfig, workspace: Workspace, conversation: sdk.Conversation) -> None:
        self.config = config
        self._workspace = workspace
        self.tool_context = sdk.ToolContext(conversation)
        limits = config.explicit_fields.get("budget_config")
        self.budgets = _create_budgets(limits)
        self._max_tool_calls: int | None = getattr(limits, "max_tool_calls", None)
        self._tool_call_counter = itertools.count()
        if limits and "scope" in limits.model_fields_set and limits.scope == types.BudgetScope.LIFETIME:
            self._charge_history(conversation.history)
        self._runner = sdk.HookRunner(config.explicit_fields.get("hooks"))
        enforce = functools.partial(sdk.policy.enforce, mcp_servers=config.explicit_fields.get("mcp_servers", []))
        # Only the runtime can apply an `auto` policy.
        policies = [policy for policy in config.policies if not policy.auto]
        self._policy_hook = enforce(policies)
        #: Denies exactly the calls that some policy matches, so a call that it allows is unmatched.
        self._match_detector = enforce([replace(policy, decision=sdk.policy.Decision.DENY) for policy in policies])
        self._turn_context = sdk.hooks.TurnContext(self._runner.session_context)

    def _charge_history(self, steps: list[types.Step]) -> None:
        """Count the usage and the tool calls of `steps` against the config's limits."""
        self._tool_call_counter = itertools.count(sum(len(step.tool_calls) for step in steps))
        usages = [step.usage for step in steps if isinstance(step, ChatStep) and step.usage]
        for budget in self.budgets:
            budget.spent = budget.limit.sum_spent(usages)

    def count_tool_call(self) -> None:
        """Count one tool call. Raise `BudgetError` if the config's `max_tool_calls` is already reached."""
        if self._max_tool_calls is not None and next(self._tool_call_counter) >= self._max_tool_calls:
            raise _create_limit_error("max_tool_calls", self._max_tool_calls)

    def copy_for_turn(self) -> Self:
        """Return a dispatcher for a concurrent turn. It shares the session and the limits, but not the turn context."""
        return copy.copy(self)

    async def start_session(self) -> None:
        await self._run_hook("on_session_start", self._runner.dispatch_session_start())

    async def end_session(self) -> None:
        """Run the `on_session_end` hooks. A failure is a warning, so that the chat is still reset or closed."""
        try:
            await self._run_hook("on_session_end", self._runner.dispatch_session_end())
        except AgentError as error:
            warnings.warn(str(error), stacklevel=2)

    async def dispatch_pre_turn(self, prompt: Prompt) -> None:
        """Run the `pre_turn` hooks. Raises `ModelError` if one denies the turn."""
        media = list(filter(None, map(to_sdk_media, prompt.attachments)))
        content: types.Content = [prompt.text, *media] if media else prompt.text
        result, self._turn_context = await self._run_hook("pre_turn", self._runner.dispatch_pre_turn(content))
        if not result.allow:
            raise ModelError(f"The pre_turn hook denied this turn: {result.message or 'no reason given'}")

    async def dispatch_stop(self, text: str, continuation_count: int) -> str | None:
        """Run the `stop` hooks. Return the reason if one tells the agent to continue, otherwise None."""
        arguments = types.StopArgs(response_text=text, continuation_count=continuation_count)
        result = await self._run_hook("stop", self._runner.dispatch_stop(self._turn_context, arguments))
        return result.reason.strip() if result.decision == types.StopDecision.CONTINUE else None

    async def dispatch_post_turn(self, text: str) -> None:
        await self._run_hook("post_turn", self._runner.dispatch_post_turn(self._turn_context, text))

    async def dispatch_pre_tool_call(
        self, call: types.ToolCall, *, apply_policies: bool
    ) -> tuple[types.HookResult, types.ToolCall, sdk.hooks.OperationContext]:
        """Return the decision on `call`, the call as the hooks modified it, and the context for its later hooks."""
        result, call, context = await self._run_hook(
            "pre_tool_call_decide", self._runner.dispatch_pre_tool_call(self._turn_context, call)
        )
        if result.allow and apply_policies:
            result = await self._run_hook("policy", self._apply_policies(context, call))
        return result, call, context

    async def dispatch_post_tool_call(
        self, context: sdk.hooks.OperationContext | None, result: types.ToolResult
    ) -> None:
        await self._run_hook(
            "post_tool_call", self._runner.dispatch_post_tool_call(self._ensure_context(context), result)
        )

    async def dispatch_post_function_call(
        self, context: sdk.hooks.OperationContext | None, call: types.ToolCall, text: str
    ) -> None:
        """Run the `post_tool_call` hooks with `text` in the format in which the runtime reports a function's result."""
        result = json.dumps({"result": text})
        await self.dispatch_post_tool_call(context, types.ToolResult(name=call.name, id=call.id, result=result))

    async def dispatch_tool_error(self, context: sdk.hooks.OperationContext | None, error: Exception) -> str | None:
        """Run the `on_tool_error` hooks. Return any text that the model should receive instead of `error`."""
        _, recovery_text = await self._run_hook(
            "on_tool_error", self._runner.dispatch_on_tool_error(self._ensure_context(context), error)
        )
        return recovery_text.strip() if isinstance(recovery_text, str) else None

    async def dispatch_questions(self, spec: types.AskQuestionInteractionSpec) -> types.QuestionHookResult | None:
        """Run the `on_interaction` hooks. Return their answers to the questions in `spec`, if any."""
        _, answers, _ = await self._run_hook(
            "on_interaction", self._runner.dispatch_interaction(self._turn_context, spec)
        )
        return answers if isinstance(answers, types.QuestionHookResult) else None

    async def dispatch_compaction(self, summary: str) -> None:
        step = types.Step(
            type=types.StepType.COMPACTION,
            source=types.StepSource.SYSTEM,
            status=types.StepStatus.DONE,
            content=summary,
        )
        await self._run_hook("on_compaction", self._runner.dispatch_compaction(self._turn_context, step))

    @property
    def has_step_hooks(self) -> bool:
        """True if there are hooks for the start or end of a step, which the SDK's tracing registers."""
        return bool(self._runner._pre_step_hooks or self._runner._post_step_hooks)

    async def dispatch_steps(self, steps: AsyncIterator[types.Step], add_note: Callable[[str], None]) -> None:
        """Run the step hooks as each step starts and ends. Once a hook fails, call `add_note` and return."""
        started_ids = set()
        try:
            async for step in steps:
                if step.id not in started_ids:
                    started_ids.add(step.id)
                    await self._run_hook("pre_step", self._runner.dispatch_pre_step(self._turn_context, step))
                if step.status.name in ("DONE", "ERROR", "CANCELED"):
                    await self._run_hook("post_step", self._runner.dispatch_post_step(self._turn_context, step))
        except AgentError as error:
            add_note(f"{str(error).splitlines()[0]} The step hooks were skipped for the rest of this turn.")

    async def _apply_policies(self, context: sdk.hooks.OperationContext, call: types.ToolCall) -> types.HookResult:
        """Return the policies' decision on `call`.

        A call that no policy matches is denied, as in the runtime. The SDK's Python hook alone would allow it.
        """
        denies_unmatched = self.config.policies and not self.config.has_auto_policy
        if denies_unmatched and (await self._match_detector.run(context, call)).allow:
            return types.HookResult(allow=False, message=_NO_MATCHING_POLICY_MESSAGE.format(call.name))
        return await self._policy_hook.run(context, call)

    def _ensure_context(self, context: sdk.hooks.OperationContext | None) -> sdk.hooks.OperationContext:
        return context or sdk.hooks.OperationContext(self._turn_context)

    async def _run_hook(self, hook_name: str, dispatch: Awaitable[T]) -> T:
        """Await `dispatch`. If it fails, raise a `ModelError` with `hook_name`, the exception and its traceback."""
        if not self.config.explicit_fields:
            return await dispatch
        try:
            return await self._workspace.run_interruptible(dispatch)
        except Exception as error:
            redact = self._workspace.credentials.redact
            summary = to_single_line(redact("".join(traceback.format_exception_only(error))), 200).rstrip(".")
            raise ModelError(f"The {hook_name} hook raised {summary}.\n{redact(format_traceback(error))}") from None


def _create_budgets(limits: types.BudgetConfig | None) -> list[Budget]:
    """Return a budget for each limit on model calls or tokens in a config's `budget_config`."""
    units: dict[str, Unit] = {
        "max_model_calls": "model_calls",
        "max_input_tokens": "input_tokens",
        "max_output_tokens": "output_tokens",
        "max_total_tokens": "tokens",
    }
    return [
        Budget(SpendingLimit(amount, unit), functools.partial(_create_limit_error, field_name, amount))
        for field_name, unit in units.items()
        if (amount := getattr(limits, field_name, None)) is not None
    ]


def _create_limit_error(field_name: str, amount: int, _budget: Budget | None = None) -> BudgetError:
    error = BudgetError(
        f"The config's {field_name} of {amount:,} is reached. Increase it in budget_config, and apply the config again."
    )
    error.stop_reason = f"{field_name.upper()}_EXCEEDED"
    return error


def to_sdk_media(media: Media) -> types.Image | types.Document | types.Audio | types.Video | None:
    """Convert `media` to the SDK's type. Return None if the SDK does not support its MIME type."""
    try:
        return types.from_bytes(media.data, media.mime_type)
    except ValueError:
        return None
