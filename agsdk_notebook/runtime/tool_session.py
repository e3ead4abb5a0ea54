"""A turn in which `AgentLoop` calls the model, and the runtime only executes tools.

The runtime sends a model request to the gateway, which leaves it pending. When the real model calls one of the
runtime's tools, the gateway responds with that one call. The runtime executes it and sends the result in its next
request. The runtime never holds the conversation.
"""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import replace

from agsdk_notebook.agent import sdk
from agsdk_notebook.agent.loop import AgentLoop, ExternalTools
from agsdk_notebook.agent.sdk import check_stop_reason, map_runtime_error, types
from agsdk_notebook.agent.tool import FormattedResult
from agsdk_notebook.agent.tool_executor import ToolCallState
from agsdk_notebook.errors import AgentError, ModelError
from agsdk_notebook.messages import (
    Json,
    Message,
    Part,
    Reply,
    Request,
    ToolCall,
    ToolResult,
    ToolSpec,
    make_text_message,
)
from agsdk_notebook.providers.base import StreamListener, generate_call_id
from agsdk_notebook.providers.client import Client
from agsdk_notebook.runtime import gemini_codec
from agsdk_notebook.runtime.launch_config import LaunchConfig
from agsdk_notebook.runtime.turn_session import RuntimeTurnSession
from agsdk_notebook.text import replace_surrogates


class ToolTurnSession(RuntimeTurnSession, ExternalTools):
    """A session that provides the runtime's tools to `AgentLoop` as `ExternalTools`."""

    def __init__(self, loop: AgentLoop, launch_config: LaunchConfig, conversation: sdk.Conversation) -> None:
        super().__init__(loop, launch_config, conversation)
        self._main_session_id: str | None = None
        #: The main agent's requests, each with the future for its reply. None means that the runtime is idle.
        self._requests: asyncio.Queue[tuple[Request, asyncio.Future[Reply]] | None] = asyncio.Queue()
        self._pending_reply: asyncio.Future[Reply] | None = None
        #: The ids of the calls whose complete output was recorded from a request.
        self._recorded_call_ids: set[str] = set()

    async def generate_answer(self) -> None:
        self.reader_task = asyncio.create_task(self._read_response())
        first_request = await self._wait_for_request()
        if first_request is None:
            raise ModelError("The runtime ended the turn before its first model request. Check the config.")
        record_mcp_tools(self.launch_config, first_request)
        tools = self._filter_tools(first_request, self.loop.spec.permissions.builtin_names)
        self.specs = tuple(tool for tool in tools if tool.name not in self.functions)
        self.appendix = gemini_codec.extract_system_appendix(first_request)
        await self.loop.run_until_answer(self)

    def can_handle(self, call: ToolCall) -> bool:
        if call.name in self.loop.spec.permissions.functions:
            return self.launch_config.sdk_config.has_auto_policy  # Only the runtime can apply an `auto` policy.
        return any(tool.name == call.name for tool in self.specs)

    async def run_call(self, call: ToolCall) -> Sequence[Part]:
        call_id = generate_call_id()  # Some servers use the same id for every call.
        self.calls_by_id[call_id] = ToolCallState.from_model_call(call)
        parts = await self._send_reply(Message("model", (ToolCall(call_id, call.name, call.arguments),)))
        if not any(isinstance(part, ToolResult) for part in parts):
            raise ModelError(f"The runtime ended the turn during a call of {call.name}. Run the cell again.")
        return parts

    async def wait_for_background_work(self, answer: Message) -> Sequence[Part]:
        return await self._send_reply(make_text_message("model", answer.text or "Done."))

    async def handle_request(self, model_name: str, body: Json) -> Reply:
        """Queue a request of the main agent for the loop. Forward one of a subagent or built-in tool to the model."""
        session_id = gemini_codec.get_session_id(body)
        request = gemini_codec.decode_request(body)
        self._main_session_id = self._main_session_id or session_id
        if session_id and session_id == self._main_session_id:
            reply_future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
            self._requests.put_nowait((request, reply_future))
            return await reply_future
        if session_id:
            return await self.run_in_turn(self._forward_subagent_request(model_name, request))
        outcome = await self.run_in_turn(self._forward_tool_request(model_name, request))
        if isinstance(outcome, ModelError):
            raise outcome
        return outcome

    async def _read_response(self) -> None:
        """Send the prompt to the runtime and wait for its response to end. An error fails the session."""
        try:
            response = await self.conversation.chat(replace_surrogates(self.loop.run.turn.prompt))
            await response.resolve()
            check_stop_reason(response)
            self._requests.put_nowait(None)
        except types.AntigravityCancelledError:
            pass
        except AgentError as error:
            self.set_failure(error)
            raise
        except Exception as error:
            self.set_failure(map_runtime_error(error, self.loop.run.workspace.credentials.redact))
            raise

    async def _wait_for_request(self) -> Request | None:
        """Return the main agent's next request, or None if the runtime has become idle."""
        async with self.create_idle_timeout():
            entry = await self._requests.get()
        request, self._pending_reply = entry or (None, None)
        return request

    async def _send_reply(self, message: Message) -> list[Part]:
        """Reply to the pending request with `message`, and return the new parts of the runtime's next request."""
        assert self._pending_reply
        self._pending_reply.set_result(Reply(message))
        request = await self._wait_for_request()
        return list(map(self._restore_part, gemini_codec.get_new_parts(request))) if request else []

    def _filter_tools(self, request: Request, builtin_names: set[str] | frozenset[str]) -> list[ToolSpec]:
        """Return the tools of `request`, except blocked tools and those that the runtime has only for other turns."""
        excluded_names = (
            (self.launch_config.builtin_tool_names - builtin_names)
            | (self.launch_config.functions.keys() - self.functions.keys())
            | gemini_codec.BLOCKED_TOOL_NAMES
        )
        sdk_names = gemini_codec.SDK_TOOL_NAMES | gemini_codec.COMPANION_TOOL_NAMES
        return [tool for tool in request.tools if sdk_names.get(tool.name, tool.name) not in excluded_names]

    def _restore_part(self, part: Part) -> Part:
        """Map a call from the runtime to the model's original call, and a result to the recorded result."""
        if isinstance(part, ToolCall) and part.id in self.calls_by_id:
            return self.calls_by_id[part.id].model_call
        if not isinstance(part, ToolResult) or part.call_id not in self.calls_by_id:
            return part
        call = self.calls_by_id[part.call_id]
        result = call.result
        if result and (part.call_id in self._recorded_call_ids or result.key_parts or call.name in self.functions):
            return result
        # Hooks report whether a built-in tool succeeded, but only the request contains its complete output.
        self._recorded_call_ids.add(part.call_id)
        is_error = result.is_error if result else part.is_error
        return self.loop.tool_executor.record_result(call, FormattedResult(part.text, part.media, is_error=is_error))

    def _get_client(self, model_name: str) -> Client:
        """Return a client for `model_name` if the turn's provider is Gemini, otherwise the turn's client."""
        client = self.loop.client
        if model_name == gemini_codec.GATEWAY_MODEL_NAME or client.model.provider_name != "gemini":
            return client
        return client.with_model(replace(client.model, name=model_name))

    async def _forward_tool_request(self, model_name: str, request: Request) -> Reply | ModelError:
        """Send a built-in tool's internal request. A `ModelError` is returned, so that it fails only that tool."""
        await self.loop.count_model_call()
        try:
            return await self._get_client(model_name).get_reply(request, StreamListener(), allow_truncated=True)
        except ModelError as error:
            return error

    async def _forward_subagent_request(self, model_name: str, request: Request) -> Reply:
        """Send a subagent's request with the permitted tools, and deny each call of another tool in the reply."""
        await self.loop.count_model_call()
        builtin_names = self.launch_config.subagent_builtin_names | self.loop.spec.permissions.builtin_names
        tools = {
            tool.name: self.functions[tool.name].spec if tool.name in self.functions else tool
            for tool in self._filter_tools(request, builtin_names)
        }
        messages = tuple(
            Message(message.role, tuple(map(self._restore_part, message.parts))) for message in request.messages
        )
        request = replace(request, messages=messages, tools=tuple(tools[name] for name in sorted(tools)))
        reply = await self._get_client(model_name).get_reply(request, StreamListener(), allow_truncated=True)
        parts = [
            self._register_call(part, is_offered=part.name in tools) if isinstance(part, ToolCall) else part
            for part in reply.message.parts
        ]
        # The runtime skips everything after the first denied call, so denied calls go last.
        parts.sort(key=lambda part: isinstance(part, ToolCall) and part.name == gemini_codec.DENIED_TOOL_NAME)
        return replace(reply, message=Message("model", tuple(parts)))

    def _register_call(self, model_call: ToolCall, *, is_offered: bool) -> ToolCall:
        """Return a subagent's call with a unique id. Unless `is_offered`, deny it and rename it `DENIED_TOOL_NAME`."""
        call_id = generate_call_id()
        self.calls_by_id[call_id] = ToolCallState.from_model_call(model_call)
        if not is_offered:
            self.loop.tool_executor.deny_unknown_tool(self.calls_by_id[call_id])
        return ToolCall(call_id, model_call.name if is_offered else gemini_codec.DENIED_TOOL_NAME, model_call.arguments)


def record_mcp_tools(launch_config: LaunchConfig, request: Request) -> None:
    """Add the MCP tools in `request` to the config's `mcp_tool_descriptions`, without the runtime's prefix."""
    for tool in request.tools:
        if server_and_tool := gemini_codec.parse_mcp_tool_name(tool.name, launch_config.sdk_config.mcp_server_names):
            description = re.sub(r"^This is a tool from .*? server\.\s*", "", tool.description)
            launch_config.sdk_config.mcp_tool_descriptions["/".join(server_and_tool)] = description
