"""One runtime process and its scratch directory: startup, routing of callbacks to the current turn, and shutdown."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import uuid
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

import filelock
from google.antigravity import Agent
from google.antigravity.tools.tool_runner import ToolWithSchema

from agsdk_notebook.agent import sdk
from agsdk_notebook.agent.hooks import to_sdk_media
from agsdk_notebook.agent.sdk import map_runtime_error, types
from agsdk_notebook.agent.tool import Tool, ToolFunction
from agsdk_notebook.agent.workspace import Workspace, create_detached_task
from agsdk_notebook.errors import AgentError
from agsdk_notebook.messages import Json, Reply
from agsdk_notebook.runtime import gemini_codec
from agsdk_notebook.runtime.gateway import Gateway, PartialReplySender
from agsdk_notebook.runtime.launch_config import LaunchConfig
from agsdk_notebook.runtime.tool_session import record_mcp_tools
from agsdk_notebook.runtime.turn_session import RuntimeTurnSession

T = TypeVar("T")
_SHUTDOWN_TIMEOUT_SECONDS = 5
#: Matches only names that `ScratchDirectory` creates. A copied store may contain `...lock`, whose stem is `..`.
_LOCK_FILE_PATTERN = "[0-9a-f]" * 32 + ".lock"


class ScratchDirectory:
    """A temporary directory, locked while in use. Creating one deletes the unlocked ones in `parent_directory`."""

    def __init__(self, parent_directory: Path) -> None:
        for lock_path in parent_directory.glob(_LOCK_FILE_PATTERN):
            with contextlib.suppress(filelock.Timeout), filelock.FileLock(lock_path, blocking=False):
                shutil.rmtree(lock_path.with_suffix(""), ignore_errors=True)
                with contextlib.suppress(OSError):
                    lock_path.unlink()
        self.path = parent_directory / uuid.uuid4().hex
        self._lock = filelock.FileLock(self.path.with_suffix(".lock"), thread_local=False)
        self._lock.acquire()
        self.path.mkdir()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._lock.release()
        self.path.with_suffix(".lock").unlink(missing_ok=True)


class RuntimeProcess:
    """A runtime child process and its gateway. Construction starts both in the background."""

    def __init__(self, workspace: Workspace, launch_config: LaunchConfig) -> None:
        self.launch_config = launch_config
        #: The session that receives the runtime's callbacks and requests, or None between turns.
        self.turn_session: RuntimeTurnSession | None = None
        self.gateway = Gateway(self._handle_gateway_request)
        self._workspace = workspace
        self._agent: Agent | None = None
        self._is_broken = False
        with workspace.store.translate_errors():
            self._scratch_directory = ScratchDirectory(workspace.store.ensure_directory("runtimes"))
        self._start_task = create_detached_task(self._start(), "agsdk-runtime")

    @property
    def is_usable(self) -> bool:
        """True if the process is starting or running, and has not failed."""
        return not self._is_broken and (self._agent is None or get_subprocess(self._agent).poll() is None)

    async def get_conversation(self) -> sdk.Conversation:
        """Wait for startup and return the runtime's conversation. Raises `ModelError` if startup failed."""
        await asyncio.shield(self._start_task)  # Cancelling the startup would leak the child process.
        assert self._agent
        return self._agent.conversation

    def kill(self) -> None:
        """Kill the runtime, and the MCP servers and commands that it started."""
        self._is_broken = True
        if self._agent:
            child = get_subprocess(self._agent)
            if sys.platform != "win32":
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
            child.kill()

    async def close(self) -> None:
        """Terminate the process, close the gateway and delete the scratch directory."""
        with contextlib.suppress(AgentError):
            await self._start_task
        if self._agent:
            # Only a healthy runtime with MCP servers gets a graceful shutdown.
            if self._is_broken or not self.launch_config.sdk_config.mcp_server_names:
                self.kill()
            with contextlib.suppress(Exception):  # The SDK raises an error for a killed process.
                async with asyncio.timeout(_SHUTDOWN_TIMEOUT_SECONDS):
                    await self._agent.__aexit__(None, None, None)
            self.kill()
            close_pipes(self._agent)
        await self.gateway.close()
        self._scratch_directory.remove()

    async def _start(self) -> None:
        functions = {**self.launch_config.subagent_functions, **self.launch_config.functions}
        tool_proxies = {name: self._create_tool_proxy(tool) for name, tool in functions.items()}
        try:
            await self.gateway.start()
            agent_config = self.launch_config.build_agent_config(
                tool_proxies,
                self._create_hook_proxies(),
                self.gateway.build_model_targets(self.launch_config.sdk_config.image_model_name),
                self._workspace.directory,
                self._scratch_directory.path,
            )
            self._agent = await Agent(agent_config).__aenter__()
        except Exception as error:
            self._is_broken = True
            raise map_runtime_error(error, self._workspace.credentials.redact) from None

    def _create_hook_proxies(self) -> list[sdk.hooks.Hook]:
        """Return SDK hooks that forward the runtime's callbacks to `turn_session`."""
        forward = self._run_in_session

        async def decide_tool_call(call: types.ToolCall) -> types.HookResult:
            result = await forward(lambda session: session.decide_tool_call(call))
            return result or types.HookResult(allow=False, message="The turn has ended.")

        async def handle_questions(spec: types.AskQuestionInteractionSpec) -> types.QuestionHookResult:
            result = await forward(lambda session: session.handle_questions(spec))
            return result or types.QuestionHookResult(responses=[], cancelled=True)

        return [
            sdk.hooks.pre_tool_call_decide(decide_tool_call),
            sdk.hooks.on_interaction(handle_questions),
            sdk.hooks.post_tool_call(lambda result: forward(lambda session: session.handle_tool_result(result))),
            sdk.hooks.on_tool_error(lambda error: forward(lambda session: session.handle_tool_error(error))),
            sdk.hooks.on_compaction(lambda step: forward(lambda session: session.handle_compaction(step))),
        ]

    def _create_tool_proxy(self, tool: Tool) -> ToolFunction:
        """Return an SDK tool that forwards calls of `tool` to `turn_session`."""
        uses_gateway = self.launch_config.endpoint_system_prompt is None

        async def run_tool(**arguments: object) -> object:
            result = await self._run_in_session(lambda session: session.run_function(tool.name, arguments))
            if result is None or result.is_error:
                raise RuntimeError(result.text if result else "The turn has ended.")
            media = [] if uses_gateway else list(filter(None, map(to_sdk_media, result.media)))
            return [result.text, *media] if media else result.text

        run_tool.__name__ = tool.name
        run_tool.__doc__ = tool.spec.description
        # With the gateway, each turn declares the real schema, so a changed signature needs no new process.
        return ToolWithSchema(run_tool, {"type": "object"} if uses_gateway else tool.spec.parameters)

    async def _run_in_session(self, callback: Callable[[RuntimeTurnSession], Coroutine[Any, Any, T]]) -> T | None:
        """Run `callback` as part of the current turn. Return None if there is no turn, or the callback ended it."""
        session = self.turn_session
        if session is None:
            return None
        try:
            return await session.run_in_turn(callback(session))
        except (Exception, asyncio.CancelledError):
            if not session.failure.done():
                raise
        # The runtime continues the turn on any result, so the cancellation must reach it first.
        await session.cancel_response()
        return None

    async def _handle_gateway_request(self, model_name: str, body: Json, send_partial: PartialReplySender) -> Reply:
        """Return the current session's complete reply to a request from the runtime.

        `send_partial` is unused, because the runtime resends all the accumulated text with each delta.
        """
        session = self.turn_session
        if session is None:
            record_mcp_tools(self.launch_config, gemini_codec.decode_request(body))
            self._is_broken = True  # The runtime is unusable after it receives an error response.
            raise AgentError("No turn is running.")
        try:
            return await session.handle_request(model_name, body)
        except (Exception, asyncio.CancelledError):
            task = asyncio.current_task()
            if not session.failure.done() or (task and task.cancelling()):
                raise
        # An error response would break the runtime, so the request stays pending. The runtime disconnects when the
        # engine cancels the turn.
        return await asyncio.Future()


def get_subprocess(agent: Agent) -> "subprocess.Popen[bytes]":
    """Return the runtime process of `agent`, which the SDK keeps in a private attribute."""
    child: subprocess.Popen[bytes] = vars(agent.conversation.connection)["_process"]
    return child


def close_pipes(agent: Agent) -> None:
    """Wait for the runtime process of `agent` to exit, then close its standard streams."""
    child = get_subprocess(agent)
    child.wait()
    for pipe in filter(None, (child.stdin, child.stdout, child.stderr)):
        with contextlib.suppress(OSError):
            pipe.close()
