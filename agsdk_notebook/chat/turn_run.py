"""The execution of a chat's turn, from the queue to the transcript, and the engines and hooks that turns share."""

import asyncio
import contextlib
import functools
import importlib
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Protocol

from agsdk_notebook.agent import sdk
from agsdk_notebook.agent.approvals import find_declined_calls, has_user_text
from agsdk_notebook.agent.context_window import ConversationContext
from agsdk_notebook.agent.hooks import HookDispatcher
from agsdk_notebook.agent.loop import AgentLoop, ExternalTools
from agsdk_notebook.agent.run import MeteredRun, RunOwner
from agsdk_notebook.agent.sdk_config import SdkConfig
from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.budget import Budget
from agsdk_notebook.chat.transcript import Transcript
from agsdk_notebook.errors import CallCapError, ErrorScope, ModelError, TooLongError
from agsdk_notebook.providers import tokens
from agsdk_notebook.providers.budget_gate import BudgetGate
from agsdk_notebook.providers.client import Client
from agsdk_notebook.providers.replay.cache import ReplayCache
from agsdk_notebook.redaction import redact_request
from agsdk_notebook.turn import Turn
from agsdk_notebook.usage import Usage
from agsdk_notebook.values.omissions import report_omissions

_STEP_HOOK_TIMEOUT_SECONDS = 2


class _Engine(Protocol):
    """The interface of `RuntimeEngine`, whose package is imported only when a turn needs it."""

    async def generate_answer(self, loop: AgentLoop) -> None:
        """Add messages to `loop` until the last one is the model's answer. Raise `AgentError` on any failure."""

    async def close(self) -> None:
        """Stop the runtime process, if there is one."""


class EngineManager:
    """Owns a chat's hook dispatcher and SDK runtime engine, and creates each on first use."""

    def __init__(self, workspace: Workspace, conversation: sdk.Conversation) -> None:
        self._workspace = workspace
        self._conversation = conversation
        self._hooks: HookDispatcher | None = None
        self._runtime_engine: _Engine | None = None

    async def get_hooks(self, config: SdkConfig) -> HookDispatcher:
        """Return the dispatcher for `config`. If `config` has changed, end the previous hook session first."""
        if self._hooks and self._hooks.config is not config:
            await self.close()
        if self._hooks is None:
            hooks = HookDispatcher(config, self._workspace, self._conversation)
            await hooks.start_session()
            self._hooks = hooks
        return self._hooks

    async def generate_answer(self, loop: AgentLoop) -> None:
        """Run `loop` until the model answers: in the kernel alone, or with the SDK's runtime if the turn needs it."""
        if not loop.spec.needs_runtime:
            await loop.run_until_answer(ExternalTools())
            return
        if self._runtime_engine is None:
            self._runtime_engine = (await _import_runtime()).RuntimeEngine(self._workspace)
        assert self._runtime_engine
        await self._runtime_engine.generate_answer(loop)

    async def list_mcp_tools(self, config: SdkConfig) -> None:
        """Fill `config.mcp_tool_descriptions` from the MCP servers, unless it is filled already."""
        if config.mcp_server_names and not config.mcp_tool_descriptions:
            await (await _import_runtime()).list_mcp_tools(self._workspace, config)

    async def close(self) -> None:
        hooks = self._hooks
        self._hooks = None
        if self._runtime_engine:
            await self._runtime_engine.close()
        if hooks:
            await hooks.end_session()


async def _import_runtime() -> ModuleType:
    """Import the runtime engine in a thread, so that the import does not block the event loop."""
    return await asyncio.to_thread(importlib.import_module, "agsdk_notebook.runtime.engine")


class TurnRun(MeteredRun):
    """The run of one conversation turn. It waits for the chat's earlier turns before it starts."""

    def __init__(self, spec: TurnSpec, owner: RunOwner, transcript: Transcript, engines: EngineManager) -> None:
        self._spec = spec
        self._transcript = transcript
        self._engines = engines
        self._preceding_runs = [run for run in owner.active_runs if run.turn.is_in_conversation]
        self._replay_cache = spec.create_replay_cache(owner.workspace)
        self._agent_loop: AgentLoop | None = None
        self._step_hooks_task: asyncio.Task[None] | None = None
        redactor = owner.workspace.credentials.get_redactor()
        turn = Turn(redactor(spec.prompt.text), str(spec.model), spec.origin)
        turn.cell_id = spec.cell.id
        turn.execution_id = spec.cell.execution_id
        # The client redacts each request that it sends. This call only fills `redactor.notes`, also for a replay.
        redact_request(spec.build_request([]), redactor)
        for note in (*spec.notes, *spec.prompt.notes, *redactor.notes):
            turn.add_note(note)
        report_omissions(turn, spec.prompt.omissions)
        if spec.prompt.value_labels and spec.origin == "cell":
            turn.add_note(f"Sent: {'; '.join(spec.prompt.value_labels)}")
        super().__init__(turn, owner, spec.create_confirmation_budget(turn))
        if spec.replaces_cell_turns:
            self.stop_earlier_runs()

    async def execute(self) -> None:
        spec = self._spec
        while self._preceding_runs:
            self.turn.set_wait_status("Waiting for the chat's earlier turn")
            await self._preceding_runs.pop().end_event.wait()
        context = await self._add_to_transcript()
        if spec.reduce_table:
            texts = [*spec.prompt.texts, await spec.reduce_table(self)]
            spec = replace(spec, prompt=replace(spec.prompt, texts=texts))
        hooks = await self._engines.get_hooks(spec.config)
        self.budgets += hooks.budgets
        if hooks.has_step_hooks:
            self._step_hooks_task = asyncio.create_task(hooks.dispatch_steps(self.steps.stream_steps(), self.add_note))
        budget_gate = BudgetGate(spec.model, self.get_budgets, self._check_not_stopped)
        retry_limits = spec.config.override_retry_limits(spec.resources.retry_limits)
        resources = replace(spec.resources, retry_limits=retry_limits)
        client = Client(spec.model, resources, self, self._replay_cache, budget_gate=budget_gate)
        if not spec.model.uses_builtin_client:  # This model's requests bypass `client`, so run its checks here.
            client.check_can_send()
            spec.config.check_destination(spec.resources.credentials)
            self.mark_request_sent()
        self._agent_loop = AgentLoop(spec, self, client, context, hooks)
        await self._agent_loop.run_with_hooks(functools.partial(self._engines.generate_answer, self._agent_loop))
        if notice := spec.resources.local_models.take_first_use_notice(spec.model, spec.resources.credentials):
            self.turn.add_note(notice)

    async def _add_to_transcript(self) -> ConversationContext:
        """Add the turn after those of the cells above, mark it as started, and return its context."""
        spec = self._spec
        turn = self.turn
        cell_order = await self.workspace.fetch_cell_order(spec.cell)
        context = ConversationContext.from_turns(
            self._transcript.add_cell_turn(turn, spec.cell, cell_order, replaces_cell_turns=spec.replaces_cell_turns)
        )
        turn.prior_context_hash = context.prefix_hashes[-1]
        self.mark_started()
        self.steps.add_step("USER", "TEXT_RESPONSE", content=turn.prompt)
        self.save_turn()
        return context

    async def _check_not_stopped(self) -> None:
        self.raise_if_stopped()

    def get_budgets(self) -> list[Budget]:
        # A trigger's budgets may include the calendar budgets too, and each must be charged once.
        return list(dict.fromkeys([*super().get_budgets(), *self._spec.get_budgets()]))

    def add_usage(self, usage: Usage, recorded_at: float | None) -> None:
        self.steps.report_usage(usage)
        self._spec.on_charge(usage)
        super().add_usage(usage, recorded_at)

    def save_turn(self) -> None:
        if self._agent_loop and not self.turn.has_ended:
            self.turn.messages = self._agent_loop.snapshot_messages()
        super().save_turn()

    async def persist(self) -> None:
        """Wait for the last step hooks, so that the footer can report their failure, and then save the turn."""
        if self._step_hooks_task:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([self._step_hooks_task], timeout=_STEP_HOOK_TIMEOUT_SECONDS)
        await super().persist()

    def finalize(self) -> None:
        """Set the turn's final messages, finalize or release its cached drafts, and prune old trigger turns."""
        turn = self.turn
        agent_loop = self._agent_loop
        if agent_loop:
            turn.messages = agent_loop.snapshot_messages()
            if self.error or not turn.context_tokens:
                estimated_tokens = agent_loop.context.token_count + tokens.estimate_message_tokens(turn.messages)
                turn.context_tokens = max(turn.context_tokens, estimated_tokens)
        if self.error:
            turn.value = None
        if self._replay_cache and self.error:
            self._replay_cache.release_keys(discard_drafts=_is_deterministic_failure(self.error))
        elif self._replay_cache:
            self._replay_cache.finalize_drafts()
            self._save_to_record_file(self._replay_cache, agent_loop.context.turns if agent_loop else ())
        self._agent_loop = None
        if turn.origin != "cell":
            self._transcript.prune_trigger_turns(turn.origin)

    def _save_to_record_file(self, replay_cache: ReplayCache, context_turns: Sequence[Turn]) -> None:
        """Write the turn's replies to the record file, and add a note if they cannot be replayed from it."""
        turn = self.turn
        turn.add_note(replay_cache.save_to_record_file(find_declined_calls(turn.messages)))
        if not replay_cache.has_writable_record_file:
            return
        if has_user_text(turn.messages):
            turn.add_note(
                "This turn will not replay from the record file, which does not store your edits or notes on "
                "tool calls. Use `%agent keep` to convert the turn to ordinary cells."
            )
        elif any(earlier.status != "done" or earlier.origin != "cell" for earlier in context_turns):
            turn.add_note(
                "This turn will not replay from the record file, because its context has an unfinished turn or "
                "a trigger's turn. Restart the kernel and Run All."
            )


def _is_deterministic_failure(error: BaseException) -> bool:
    """Return True if replaying the turn's model calls would lead to `error` again."""
    if isinstance(error, CallCapError | TooLongError):
        return True
    return isinstance(error, ModelError) and bool(error.status) and error.scope is ErrorScope.REQUEST
