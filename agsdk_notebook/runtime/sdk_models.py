"""`sdk_models`, which makes any supported model available to a user's own SDK `Agent` or `Conversation`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from agsdk_notebook.agent import project_config
from agsdk_notebook.agent.run import MeteredRun, Run
from agsdk_notebook.agent.sdk import types
from agsdk_notebook.agent.workspace import Workspace, process_state
from agsdk_notebook.budget import Budget
from agsdk_notebook.errors import AgentError
from agsdk_notebook.messages import Json, Message, Part, Reasoning, Reply, Request, Text, make_text_message
from agsdk_notebook.providers import model_parser
from agsdk_notebook.providers.base import StreamListener
from agsdk_notebook.providers.budget_gate import BudgetGate
from agsdk_notebook.providers.client import Client
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.resources import ProviderResources
from agsdk_notebook.runtime import gemini_codec
from agsdk_notebook.runtime.gateway import Gateway, PartialReplySender
from agsdk_notebook.turn import Turn

#: The runtime resends all the accumulated text with each delta, so deltas are batched for this long.
_FLUSH_INTERVAL_SECONDS = 0.1


@contextlib.asynccontextmanager
async def sdk_models(model: str | None = None, **settings: Any) -> AsyncIterator[list[types.ModelTarget]]:
    """Serve a model to the SDK through a loopback gateway, for the duration of an `async with` block.

    The requests are not cached. They count against the calendar budgets, and their usage is stored under the chat
    name "sdk_models".

    Args:
        model: A model name, as for `%agent use`. Defaults to the current chat's model.
        settings: Model settings, such as `base_url` or `max_tokens`.

    Yields:
        The value for the `models=` argument of an SDK config.

    Raises:
        InputError: If `model` or a setting is invalid.
    """
    workspace = process_state.get_workspace()
    if model:
        served_model = model_parser.parse_model(model, **settings)
        resources = workspace.resources
    else:
        default_model, resources = _resolve_default_model(workspace)
        default_model.require_builtin_client("sdk_models() without a model")
        served_model = model_parser.override_settings(default_model, **settings)
    owner = _GatewayOwner(workspace)

    async def handle_request(model_name: str, body: Json, send_partial: PartialReplySender) -> Reply:
        run = _RequestRun(owner, served_model, resources, gemini_codec.decode_request(body))
        deltas = run.deltas
        run_task = asyncio.ensure_future(run)
        has_streamed = False
        try:
            while not (await asyncio.wait([run_task], timeout=_FLUSH_INTERVAL_SECONDS))[0]:
                if gemini_codec.get_session_id(body) and (parts := deltas.drain()):
                    has_streamed = True
                    await send_partial(Reply(Message("model", parts)))
            run_task.result()
        except AgentError as error:
            if not has_streamed:
                raise
            # The runtime treats an aborted stream as a success, so the error is reported in the text.
            return Reply(make_text_message("model", f"\n\n[The answer is incomplete. {error}]"))
        finally:
            run_task.cancel()
        non_text_parts = (part for part in run.reply.message.parts if not isinstance(part, Text | Reasoning))
        return replace(run.reply, message=Message("model", (*deltas.drain(), *non_text_parts)))

    gateway = Gateway(handle_request)
    await gateway.start()
    try:
        yield gateway.build_model_targets()
    finally:
        await gateway.close()
        for unfinished_run in list(owner.active_runs):
            unfinished_run.stop()
            await unfinished_run.end_event.wait()


def _resolve_default_model(workspace: Workspace) -> tuple[Model, ProviderResources]:
    """Return the model that a `Chat()` in `workspace` would start with, and the resources that hold its keys."""
    if workspace.current_chat:
        return workspace.current_chat.model, workspace.current_chat.get_provider_resources()
    model, _ = project_config.read_model_variable(workspace.credentials)
    model = (
        model
        or project_config.load_project_config(workspace.directory).model
        or model_parser.get_default_model(workspace.credentials)
    )
    return model, workspace.resources


@dataclass
class _GatewayOwner:
    """The `RunOwner` of a gateway's requests, which belong to no chat."""

    workspace: Workspace
    name: str = "sdk_models"
    active_runs: list[Run] = field(default_factory=list)

    def get_budgets(self) -> Sequence[Budget]:
        return self.workspace.calendar_budgets.active

    def record_turn(self, turn: Turn) -> None:
        pass


class _RequestRun(MeteredRun):
    """One request of the user's agent. It is stored as a turn that has usage but no text."""

    reply: Reply

    def __init__(self, owner: _GatewayOwner, model: Model, resources: ProviderResources, request: Request) -> None:
        workspace = owner.workspace
        workspace.calendar_budgets.update(project_config.load_project_config(workspace.directory).calendar_limits)
        self.deltas = _DeltaBuffer()
        self._client = Client(model, resources, self, budget_gate=BudgetGate(model, self.get_budgets))
        self._request = request
        super().__init__(Turn("", str(model), is_in_conversation=False), owner, None)

    async def execute(self) -> None:
        self.mark_started()
        self.reply = await self._client.get_reply(self._request, self.deltas)

    def finalize(self) -> None:
        self.turn.error = None  # A provider's error can quote the request.


class _DeltaBuffer(StreamListener):
    """Accumulates streamed text and thoughts between flushes."""

    def __init__(self) -> None:
        self._text = self._thoughts = ""

    def write_delta(self, text: str, thoughts: str) -> None:
        self._text += text
        self._thoughts += thoughts

    def drain(self) -> tuple[Part, ...]:
        """Return the buffered thoughts and text as parts, and clear the buffer."""
        parts = (Reasoning(self._thoughts), Text(self._text))
        self._text = self._thoughts = ""
        return tuple(part for part in parts if part.text)
