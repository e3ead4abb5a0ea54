"""The agent loop: call the model, run the tools that it requests, and repeat until it answers."""

import abc
import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from agsdk_notebook.agent.context_window import (
    DEFAULT_WINDOW_TOKENS,
    ConversationContext,
    get_compaction_window,
    withhold_tool_results,
)
from agsdk_notebook.agent.hooks import HookDispatcher
from agsdk_notebook.agent.run import LoopRun, MeteredRun
from agsdk_notebook.agent.tool_executor import ToolExecutor
from agsdk_notebook.agent.tool_registry import READ_TOOL_NAMES
from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.agent.workspace import Question
from agsdk_notebook.errors import CallCapError, TooLongError
from agsdk_notebook.messages import Message, Part, Reply, Request, ToolCall, ToolResult, ToolSpec, make_text_message
from agsdk_notebook.providers import request_pruning, tokens
from agsdk_notebook.providers.capabilities import get_default_capabilities
from agsdk_notebook.providers.client import Client
from agsdk_notebook.values.omissions import report_omissions

MAX_MODEL_CALLS = 25
_CONTINUE = "Continue"
_END_TURN = "End the turn"
#: The text and the replay key part of the result for a call that did not finish. The key parts must not change.
_INTERRUPTED_RESULT = ("The turn ended before this call returned. It may have run, in part or whole.", "may have run")
_NOT_RUN_RESULT = ("The turn ended before this call was made.", "not run")


class ExternalTools:
    """The interface to tools that run outside the kernel. This base class provides no tools."""

    specs: tuple[ToolSpec, ...] = ()
    #: Text about these tools to append to the system prompt.
    appendix = ""

    def can_handle(self, call: ToolCall) -> bool:
        """Return True if `call` must be passed to `run_call` instead of running in the kernel."""
        return False

    async def run_call(self, call: ToolCall) -> Sequence[Part]:
        """Run `call`. Return its result and any notifications from background tasks."""
        raise NotImplementedError

    async def wait_for_background_work(self, answer: Message) -> Sequence[Part]:
        """Wait for background tasks after the model's `answer`. Return their notifications, which continue the turn."""
        return ()


class ToolLoop(abc.ABC):
    """The alternation of model calls and tool calls, with its hooks, that turns and table rows share."""

    def __init__(self, spec: TurnSpec, run: LoopRun, hooks: HookDispatcher) -> None:
        self.spec = spec
        self.run = run
        self.hooks = hooks
        self.tool_executor = ToolExecutor(spec, run, hooks)
        #: The messages that this turn has added to the context.
        self.messages = [spec.prompt.to_message()]

    async def run_with_hooks(self, generate_answer: Callable[[], Awaitable[None]]) -> None:
        """Await `generate_answer` between the `pre_turn` and `post_turn` hooks, until no `stop` hook continues."""
        await self.hooks.dispatch_pre_turn(self.spec.prompt)
        for continuation_count in itertools.count():
            await generate_answer()
            reason = await self.hooks.dispatch_stop(self.messages[-1].text, continuation_count)
            if reason is None:
                break
            redactor = self.run.workspace.credentials.get_redactor()
            reason = redactor(reason)
            redactor.report(self.run.turn.add_note)
            self.add_message(
                make_text_message("user", f"[A hook, not the user, asks you to go on:]\n{reason}", ("go on", reason))
            )
        await self.hooks.dispatch_post_turn(self.messages[-1].text)

    async def run_until_answer(self, external_tools: ExternalTools) -> None:
        """Alternate model calls and tool calls until a reply has no tool call and no background task reports."""
        while True:
            message = await self._call_model(external_tools)
            self.add_message(message)
            for call in message.tool_calls:
                if external_tools.can_handle(call):
                    parts = await external_tools.run_call(call)
                else:
                    parts = [await self._run_function(call)]
                self.add_message(Message("user", tuple(parts)))
            if not message.tool_calls:
                notifications = await external_tools.wait_for_background_work(message)
                if not notifications:
                    return
                self.add_message(Message("user", tuple(notifications)))

    def add_message(self, message: Message) -> None:
        """Append `message`, end the streaming reply and save the turn."""
        self.messages = _append_message(self.messages, message)
        self.run.steps.end_reply()
        self.run.save_turn()

    async def _run_function(self, call: ToolCall) -> ToolResult:
        return await self.tool_executor.run_call(call)

    @abc.abstractmethod
    async def _call_model(self, external_tools: ExternalTools) -> Message:
        """Return the model's next message."""


class AgentLoop(ToolLoop):
    """The messages of one turn, and the model calls, tool calls and compactions that produce them."""

    run: MeteredRun

    def __init__(
        self, spec: TurnSpec, run: MeteredRun, client: Client, context: ConversationContext, hooks: HookDispatcher
    ) -> None:
        super().__init__(spec, run, hooks)
        self.client = client
        #: The read tools, except those that a user's function of the same name shadows.
        self._read_tool_names = {
            name
            for name in READ_TOOL_NAMES
            if name in spec.permissions.notebook_tool_names or name not in spec.permissions.functions
        }
        self.context = context.withhold_notebook_reads(
            self._read_tool_names, str(spec.model), lambda: self.tool_executor.approvals.can_always_read
        )
        self._model_call_count = 0
        self._model_call_limit = MAX_MODEL_CALLS
        self._call_limit_lock = asyncio.Lock()

    async def count_model_call(self, *, is_cached: bool = False) -> None:
        """Count one model call. Above the limit, raise `CallCapError` unless the user chooses to continue.

        A cached call above the limit needs no confirmation: the user chose to continue when it was recorded.
        """
        self.run.raise_if_stopped()
        self._model_call_count += 1
        async with self._call_limit_lock:  # Subagents call the model concurrently.
            limit = self._model_call_limit
            if self._model_call_count <= limit:
                return
            question = Question(
                f"This turn has made {limit} model calls. Allow {MAX_MODEL_CALLS} more?", [_CONTINUE, _END_TURN]
            )
            if not is_cached and await self.tool_executor.approvals.ask_user(question) != [_CONTINUE]:
                raise CallCapError(
                    f"The turn reached its limit of {limit} model calls. Split the task into smaller prompts."
                )
            self._model_call_limit += MAX_MODEL_CALLS

    def snapshot_messages(self) -> list[Message]:
        """Return the messages that stay in the context if the turn ends now.

        Each pending tool call gets an error result, and an unfinished turn gets a final model message.
        """
        messages = self.messages
        partial_text = self.run.workspace.credentials.redact(self.run.steps.partial_reply_text.strip())
        if self.tool_executor.approvals.has_unconfirmed_read:
            messages = self._replace_last_read("[Left out: the turn ended before the user let this be sent.]")
        if messages[-1].role == "model" and not messages[-1].tool_calls:
            return messages
        if len(messages) == 1 and not partial_text:
            return []
        calls = next((message.tool_calls for message in reversed(messages) if message.role == "model"), [])
        pending_calls = calls[len(messages[-1].get_parts(ToolResult)) :]
        for index, call in enumerate(pending_calls):
            text, key_part = _NOT_RUN_RESULT if index else _INTERRUPTED_RESULT
            result = ToolResult(call.id, call.name, text, is_error=True, key_parts=(key_part,))
            messages = _append_message(messages, Message("user", (result,)))
        if self.run.turn.status == "stopped":
            return [*messages, make_text_message("model", partial_text or "(stopped)", ("stopped", partial_text))]
        text = f"{partial_text}\n\n(cut short)".strip()
        return [*messages, make_text_message("model", text, ("cut short", partial_text))]

    async def _call_model(self, external_tools: ExternalTools) -> Message:
        """Return the model's next message, after compacting the context if the request does not fit."""

        def build_request() -> Request:
            messages = self.context.to_messages() + self.messages
            return self.spec.build_request(messages, external_tools.specs, external_tools.appendix)

        self.run.workspace.store.flush()  # The scheduled flush could commit the tool results after the request.
        if self.tool_executor.approvals.has_unconfirmed_read:
            await self._confirm_read(build_request())
        turn = self.run.turn
        request = full_request = build_request()
        is_cached = self.client.has_cached_reply(full_request)
        await self.count_model_call(is_cached=is_cached)
        if not is_cached and await self._compact_if_needed(full_request):
            request = build_request()
        try:
            reply = await self.client.get_reply(request, self.run.steps, self.spec.schema)
        except TooLongError:  # The context window is smaller than the model's capabilities state.
            if not self.context.turns or turn.summary:
                raise
            window_tokens = max(self.context.token_count, 1000)
            await self._compact(full_request, self._estimate_required_tokens(full_request), window_tokens)
            request = build_request()
            reply = await self.client.get_reply(request, self.run.steps, self.spec.schema)
        capabilities = get_default_capabilities(self.spec.model)
        if not self.run.is_replaying:  # A replay must not query the server.
            capabilities = await self.client.get_capabilities()
        report_omissions(turn, request_pruning.list_omitted_media(request.messages, capabilities))
        estimated_tokens = (
            self.context.token_count
            + self._estimate_turn_tokens(request)
            + tokens.estimate_message_tokens([reply.message])
        )
        turn.context_tokens = max(estimated_tokens, reply.context_tokens)
        turn.value = reply.value
        return reply.message

    async def _confirm_read(self, request: Request) -> None:
        """Get consent for a replayed read unless `request` is cached. Without consent, withhold the read's result."""
        approvals = self.tool_executor.approvals
        if not self.client.has_cached_reply(request):
            self.client.check_can_send()
            if denial := await approvals.confirm_read():
                self.messages = self._replace_last_read(denial.text)
        approvals.has_unconfirmed_read = False

    def _replace_last_read(self, replacement: str) -> list[Message]:
        """Return a copy of `messages` with `replacement` for the read tools' results in the last message."""
        return [*self.messages[:-1], withhold_tool_results(self.messages[-1], self._read_tool_names, replacement)]

    def _estimate_turn_tokens(self, request: Request) -> int:
        """Estimate the tokens of this turn's messages in `request`, excluding content that earlier turns contain."""
        if all(message.is_plain_text for message in self.messages):  # Pruning cannot change these.
            return tokens.estimate_message_tokens(self.messages)
        return tokens.estimate_message_tokens(request_pruning.prune_messages(request.messages)[-len(self.messages) :])

    def _estimate_required_tokens(self, request: Request) -> int:
        """Estimate the tokens of `request` if all earlier turns were removed."""
        return tokens.estimate_request_tokens(replace(request, messages=request_pruning.prune_messages(self.messages)))

    async def _compact_if_needed(self, request: Request) -> bool:
        """Compact the context if `request` has a cached summary or exceeds the window. Return True if compacted."""
        if self.context.turns and (cached_summary := self.client.lookup_summary(request)):
            reply, kept_message_count = cached_summary
            kept_turn_count = self.context.count_trailing_turns(kept_message_count - len(self.messages))
            await self._apply_summary(reply, kept_turn_count)
            return True
        await self.client.check_media_supported(self.messages[0])
        required_tokens = self._estimate_required_tokens(request)
        await self.client.check_context_window(required_tokens)
        full_window_tokens = (await self.client.get_capabilities()).context_window or DEFAULT_WINDOW_TOKENS
        threshold_tokens = self.spec.config.compaction_threshold_tokens
        window_tokens = full_window_tokens
        if not threshold_tokens:
            window_tokens = get_compaction_window(self.spec.model, full_window_tokens, required_tokens)
        overhead_tokens = tokens.estimate_request_tokens(replace(request, messages=()))
        added_tokens = overhead_tokens + self._estimate_turn_tokens(request)
        if not self.context.exceeds_window(added_tokens, window_tokens, threshold_tokens):
            return False
        await self._compact(request, required_tokens, window_tokens)
        if window_tokens < full_window_tokens:
            self.run.turn.add_note(
                f"{self.spec.model} costs more above {window_tokens:,} tokens, so the context is kept below that. "
                "To use more, set --context-window in `%agent use` (context_window= in Python)."
            )
        return True

    async def _compact(self, request: Request, required_tokens: int, window_tokens: int) -> None:
        """Replace the older turns with a summary, so that `required_tokens` more fit in `window_tokens`."""
        summary_request, max_characters, kept_turn_count = self.context.prepare_compaction(
            required_tokens, window_tokens
        )
        kept_message_count = len(self.context.with_summary("", kept_turn_count).to_messages()) + len(self.messages)
        self.run.turn.set_wait_status("Summarising the earlier turns")
        reply, stored_message_count = await self.client.fetch_summary(
            request, summary_request, max_characters, kept_message_count
        )
        if stored_message_count != kept_message_count:  # Another run stored its summary first.
            kept_turn_count = self.context.count_trailing_turns(stored_message_count - len(self.messages))
        self.run.turn.set_wait_status("")
        await self._apply_summary(reply, kept_turn_count)

    async def _apply_summary(self, reply: Reply, kept_turn_count: int) -> None:
        turn = self.run.turn
        summary = reply.message.text
        last_summarized_turn = self.context.turns[-kept_turn_count - 1]
        self.context = self.context.with_summary(summary, kept_turn_count)
        turn.summary = summary
        turn.summarized_context_hash = self.context.prefix_hashes[0]
        turn.add_note(f"Turns up to {last_summarized_turn.number} were summarised to fit the model's context window.")
        self.run.steps.add_step("SYSTEM", "COMPACTION", content=summary)
        await self.hooks.dispatch_compaction(summary)


def _append_message(messages: list[Message], message: Message) -> list[Message]:
    """Return `messages` followed by `message`, which is merged into the last one if their roles are equal.

    Providers require all results of a reply's tool calls in one message, before any text.
    """
    if message.role != messages[-1].role:
        return [*messages, message]
    parts = sorted((*messages[-1].parts, *message.parts), key=lambda part: not isinstance(part, ToolResult))
    return [*messages[:-1], Message(message.role, tuple(parts))]
