"""The event source for `%trigger add`, which runs an SDK trigger function under the SDK's `TriggerRunner`."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

from agsdk_notebook.agent import sdk
from agsdk_notebook.errors import InputError, TriggerError
from agsdk_notebook.messages import Json
from agsdk_notebook.tracebacks import format_traceback
from agsdk_notebook.triggers.sources.base import EventSink, EventSource

#: The text that the function passes to `ctx.send` is the whole prompt.
SDK_PROMPT_TEMPLATE = "{{content}}"


class SdkSource(EventSource):
    """Fires for each `ctx.send` call of `function`. It acts as the `TriggerRunner`'s connection."""

    kind = "sdk"
    placeholder_names = ("content",)

    def __init__(self, function: Callable[[Any], Any]) -> None:
        try:
            inspect.signature(function).bind(None)
            is_valid = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise InputError("An SDK trigger must be an async function of one argument, such as every(…) returns.")
        self.function = function

    @property
    def description(self) -> str:
        # Hashed into the stored owner of an unnamed notebook: do not change it.
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    def create_test_event(self, data: Any) -> Json:
        if not isinstance(data, str):
            raise InputError(
                'Testing an SDK trigger requires a prompt string. Pass --data \'"some text"\' (data="some text").'
            )
        return {"content": data}

    async def open(self, trigger: EventSink) -> None:
        self._trigger = trigger

    async def send_trigger_notification(self, content: str) -> None:
        """Queue `content` as a separate run. The SDK's `ctx.send` calls this method by name.

        The SDK's implementation would append the reply to whichever turn is running.
        """
        if not isinstance(content, str) or not content.strip():
            raise InputError(f"ctx.send() requires a non-blank string, got {content!r:.40}.")
        await self._trigger.enqueue_event({"content": content})

    async def run(self, trigger: EventSink) -> None:
        exit_future: asyncio.Future[BaseException | None] = asyncio.Future()

        async def run_function(context: Any) -> None:
            try:
                await trigger.workspace.call_function(
                    functools.partial(self.function, context), trigger.output, is_long_running=True
                )
                exit_error = None
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                exit_error = error
            if not exit_future.done():
                exit_future.set_result(exit_error)

        async with sdk.TriggerRunner([run_function], cast(sdk.Connection, self)):
            if error := await exit_future:
                raise TriggerError(format_traceback(error))
