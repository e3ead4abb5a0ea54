"""The functions that `--tool` offers to each row: their selection, and the threads in which they run."""

import asyncio
import concurrent.futures
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from agsdk_notebook.agent.sdk_config import SdkConfig
from agsdk_notebook.agent.tool import Tool
from agsdk_notebook.agent.tool_registry import ToolPermissions, ToolRegistry
from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.table_options import MapOptions


class _RowTool(Tool):
    """A tool whose synchronous function runs in a new thread for each call."""

    def bind(self, arguments: Json, **injected_by_type: object) -> Callable[[], Any]:
        call = super().bind(arguments, **injected_by_type)
        return call if inspect.iscoroutinefunction(self.function) else functools.partial(_run_in_new_thread, call)


def get_row_permissions(registry: ToolRegistry, config: SdkConfig, options: MapOptions) -> ToolPermissions:
    """Return the permissions of each row. Raise `InputError` if `options["tools"]` cannot be offered to rows."""
    tools: Any = options.get("tools") or []  # A single name or function is accepted too.
    functions: dict[str, Tool] = {}
    for item in [tools] if isinstance(tools, str) or callable(tools) else tools:
        tool = registry.find_user_function(item)
        if tool is None:
            raise InputError(
                f"--tool (tools=) takes only your own functions, got {item!r}. Notebook, built-in and MCP tools need "
                "approval or the SDK's runtime, and a row has neither. Write a function for this task, and pass that."
            )
        if functions.setdefault(tool.name, _RowTool(tool.function, tool.name)).function != tool.function:
            raise InputError(f"--tool (tools=) has two different functions named {tool.name}. Rename one of them.")
    for name in ("batch", "pack"):
        if functions and options.get(name):
            raise InputError(
                f"--tool (tools=) cannot be combined with --{name} ({name}=), because each row needs its own "
                "sequence of requests. Remove one of them."
            )
    if functions and config.has_auto_policy:
        raise InputError(
            "--tool (tools=) cannot apply the config's policy.auto, which needs the SDK's runtime. "
            "Replace it with policy.allow and policy.deny, or use another chat."
        )
    return ToolPermissions(functions=functions, can_ask_user=False)


async def _run_in_new_thread(call: Callable[[], Any]) -> Any:
    """Return the result of `call`, or raise its exception.

    `asyncio.to_thread` has a small pool that also resolves host names, so slow calls would time out requests.
    """
    # The exception is passed as a result, because an asyncio future cannot hold a `StopIteration`.
    outcome = concurrent.futures.Future[tuple[Any, BaseException | None]]()
    outcome.set_running_or_notify_cancel()

    def run_call() -> None:
        try:
            outcome.set_result((call(), None))
        except BaseException as error:
            outcome.set_result((None, error))

    threading.Thread(target=contextvars.copy_context().run, args=[run_call], name="agsdk-tool", daemon=True).start()
    result, error = await asyncio.wrap_future(outcome)
    if error is not None:
        raise error
    return await result if inspect.isawaitable(result) else result
