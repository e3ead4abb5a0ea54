"""The lifecycle of a chat's runtime process: started on demand, and closed when idle unless it has MCP servers."""

import asyncio
import contextvars
from typing import Any

from agsdk_notebook.agent.loop import AgentLoop
from agsdk_notebook.agent.sdk import map_runtime_error
from agsdk_notebook.agent.sdk_config import SdkConfig
from agsdk_notebook.agent.workspace import Workspace, create_detached_task
from agsdk_notebook.runtime.endpoint_session import EndpointTurnSession
from agsdk_notebook.runtime.launch_config import LaunchConfig
from agsdk_notebook.runtime.process import RuntimeProcess
from agsdk_notebook.runtime.tool_session import ToolTurnSession
from agsdk_notebook.runtime.turn_session import RuntimeTurnSession

IDLE_TIMEOUT_SECONDS = 180.0
#: A runtime slows down as its history grows. With the gateway that history is unused, so the process is replaced.
MAX_TURNS_PER_PROCESS = 25
_CANCEL_TIMEOUT_SECONDS = 0.5


class RuntimeEngine:
    """Runs the turns that need the SDK's runtime. Consecutive turns reuse one process where possible."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.process: RuntimeProcess | None = None
        self._session_count = 0
        #: The ids of the turns in the runtime's context, which it holds when it calls a config's endpoint.
        self._context_turn_ids: list[str] = []
        self._idle_timer: asyncio.TimerHandle | None = None
        self._close_tasks: set[asyncio.Task[None]] = set()

    async def generate_answer(self, loop: AgentLoop) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        try:
            process = await self._ensure_process(loop)
            session_class = ToolTurnSession if loop.spec.model.uses_builtin_client else EndpointTurnSession
            session = session_class(loop, process.launch_config, await process.get_conversation())
            await self._run_session(process, session)
        finally:
            if not loop.spec.config.mcp_server_names:  # MCP servers would lose their state in a restart.
                self._idle_timer = asyncio.get_running_loop().call_later(
                    IDLE_TIMEOUT_SECONDS, self._close_in_background, context=contextvars.Context()
                )

    async def close(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._close_in_background()
        if self._close_tasks:
            await asyncio.wait(self._close_tasks)

    async def _ensure_process(self, loop: AgentLoop) -> RuntimeProcess:
        """Return the current process if it can serve the turn of `loop`, otherwise replace it with a new one."""
        launch_config = LaunchConfig.from_spec(loop.spec)
        process = self.process
        earlier_turn_ids = [turn.id for turn in loop.context.turns]
        turn_ids = [*earlier_turn_ids, loop.run.turn.id]
        has_mcp_servers = bool(launch_config.sdk_config.mcp_server_names)
        if loop.spec.model.uses_builtin_client:
            is_reusable = self._session_count < MAX_TURNS_PER_PROCESS or has_mcp_servers
        else:
            is_reusable = self._context_turn_ids in (earlier_turn_ids, turn_ids)
        if not (process and process.is_usable and process.launch_config.can_serve(launch_config) and is_reusable):
            if process and has_mcp_servers:
                loop.run.turn.add_note("The MCP servers were restarted after a change of tools or a runtime failure.")
            await self.close()
            if process:
                launch_config = launch_config.merge_builtins(process.launch_config)
            self.process = RuntimeProcess(self._workspace, launch_config)
            self._session_count = 0
        self._session_count += 1
        self._context_turn_ids = turn_ids
        assert self.process
        return self.process

    async def _run_session(self, process: RuntimeProcess, session: RuntimeTurnSession) -> None:
        """Route the callbacks of `process` to `session` until the session has an answer or fails."""
        process.turn_session = session
        answer_task = asyncio.create_task(session.generate_answer())
        try:
            futures: list[asyncio.Future[Any]] = [answer_task, session.failure]
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            if session.failure.done():
                raise session.failure.result()
            answer_task.result()
        finally:
            answer_task.cancel()
            session.close()
            await _stop_session(process, session, answer_task)
            process.turn_session = None

    def _close_in_background(self) -> None:
        if self.process:
            task = create_detached_task(self.process.close(), "agsdk-runtime")
            self._close_tasks.add(task)
            task.add_done_callback(self._close_tasks.discard)
        self.process = None


async def _stop_session(
    process: RuntimeProcess, session: RuntimeTurnSession, answer_task: "asyncio.Task[None]"
) -> None:
    """Cancel the runtime's response, and kill `process` unless the response ends cleanly.

    After an error the runtime appears idle but is unusable.
    """
    reader_task = session.reader_task
    await session.cancel_response()
    tasks = [answer_task, *session.tasks]
    if reader_task:
        tasks.append(reader_task)
    await asyncio.wait(tasks, timeout=_CANCEL_TIMEOUT_SECONDS)
    if reader_task and (not reader_task.done() or reader_task.cancelled() or reader_task.exception()):
        reader_task.cancel()
        process.kill()
    if answer_task.done() and not answer_task.cancelled():
        # Mark the exception as retrieved: it was already raised, or `session.failure` preceded it.
        answer_task.exception()


async def list_mcp_tools(workspace: Workspace, config: SdkConfig) -> None:
    """Fill `config.mcp_tool_descriptions` from the first request of a temporary runtime."""
    process = RuntimeProcess(workspace, LaunchConfig(config))
    try:
        conversation = await process.get_conversation()
        response = await conversation.chat("List the tools.")
        await response.resolve()
    except Exception as error:
        # The gateway rejects the request after it records the tools, so an error is expected.
        if not config.mcp_tool_descriptions:
            raise map_runtime_error(error, workspace.credentials.redact) from None
    finally:
        await process.close()
