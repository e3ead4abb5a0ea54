"""Execution of one trigger run: building the prompt from an event, submitting the turn, and calling `--on-reply`."""

import asyncio
import base64
import contextlib
import functools
import inspect
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace
from typing import Any

from agsdk_notebook.agent.run import Run
from agsdk_notebook.agent.tool_registry import ToolPermissions
from agsdk_notebook.agent.workspace import Workspace, create_detached_task
from agsdk_notebook.budget import Budget
from agsdk_notebook.errors import ErrorScope, InputError, Interrupted, ModelError, TriggerBudgetError, TriggerError
from agsdk_notebook.messages import Json, Media, Text
from agsdk_notebook.output_buffer import OutputBuffer
from agsdk_notebook.providers import model_parser, prices
from agsdk_notebook.providers.sender import HEALTH_CHECK_PROMPT
from agsdk_notebook.template import Placeholder
from agsdk_notebook.tracebacks import format_traceback
from agsdk_notebook.triggers.definition import RESULT_PLACEHOLDER_NAME, TriggerDefinition
from agsdk_notebook.triggers.inbox import Inbox, RunAttempt
from agsdk_notebook.triggers.loop_detection import FeedbackLoopDetector
from agsdk_notebook.triggers.retry import NotReadyError
from agsdk_notebook.triggers.sources.base import REDACTION_NOTES
from agsdk_notebook.turn import Omission, Turn
from agsdk_notebook.usage import Usage
from agsdk_notebook.values.describe import ValueDescription
from agsdk_notebook.values.omissions import OMISSIONS_KEY
from agsdk_notebook.values.prompt import Prompt, compose_prompt, describe_references

PlaceholderValues = dict[Placeholder, ValueDescription]
#: The key of a stored event that holds the Unix time at which `--call` returned.
_CALL_TIME_KEY = "called_at"


class EventRunner:
    """Builds the prompt for an event and submits it to the trigger's chat.

    `runtime_semaphore` limits the concurrent fresh runs that need the SDK's runtime. `call_output` receives what
    the `--call` function prints.
    """

    def __init__(
        self,
        definition: TriggerDefinition,
        inbox: Inbox,
        runtime_semaphore: asyncio.Semaphore,
        call_output: OutputBuffer,
        loop_detector: FeedbackLoopDetector,
    ) -> None:
        self._definition = definition
        self._inbox = inbox
        self._runtime_semaphore = runtime_semaphore
        self._call_output = call_output
        self._workspace = definition.chat.workspace
        self._loop_detector = loop_detector

    def check_ready(self) -> None:
        """Raise NotReadyError if a variable, tool or price that every run needs is missing. Sends no request."""
        definition = self._definition
        chat = definition.chat
        try:
            for placeholder in definition.variable_placeholders:
                placeholder.resolve(definition.variables or {})
            chat.tools.get_trigger_permissions(definition.allow, is_fresh=definition.fresh)
            if definition.daily_limit.is_dollars:  # The chat's model may have changed since the definition.
                prices.require_price(model_parser.resolve_model_override(chat.model, definition.model))
        except InputError as error:
            raise NotReadyError(str(error)) from None

    async def build_prompt(self, attempt: RunAttempt) -> Prompt:
        """Fill the template from the event, the result of `--call`, the attachments and the notebook's variables."""
        definition = self._definition
        redactor = self._workspace.credentials.get_redactor()
        event = await definition.source.fetch_event_details(attempt.event)
        attempt.event = event
        values = definition.resolve_event_placeholders(event, redactor) | await self._resolve_call_result(attempt)
        attachments = await definition.source.load_attachments(event, definition.template.placeholders, redactor)
        values |= attachments
        if definition.call:
            attempt.data_read_at = attempt.event.get(_CALL_TIME_KEY, attempt.data_read_at)
        elif attachments or not values:  # Files and variables are read now, however long the event was queued.
            attempt.data_read_at = time.time()
        values |= describe_references(definition.variable_placeholders, definition.variables or {}, redactor)
        prompt = compose_prompt(
            definition.template,
            values,
            empty_error_message="The prompt is empty for this event. Add text besides the placeholders.",
        )
        prompt.notes = [
            f"{placeholder} is not in this event, so it was left empty."
            for placeholder in definition.find_missing_placeholders(event)
        ]
        # An omission from "cell.output" applies to {{cell.output}} and to {{cell}}.
        event_omissions = (Omission(**fields) for fields in event.get(OMISSIONS_KEY, ()))
        sent_names = tuple(".".join(map(str, (placeholder.name, *placeholder.path))) for placeholder in values)
        prompt.omissions += [omission for omission in event_omissions if omission.source.startswith(sent_names)]
        prompt.notes += [note for value in attachments.values() for note in value.notes]
        prompt.notes += attempt.event.get(REDACTION_NOTES, ())
        prompt.notes += redactor.notes
        if definition.response_schema:
            prompt.texts.append(definition.response_schema.instruction)
        return prompt

    @contextlib.asynccontextmanager
    async def start_run(self, prompt: Prompt, attempt: RunAttempt) -> AsyncIterator[Run]:
        """Submit `prompt` and yield its run. On exit, close the chat of a fresh run."""
        definition = self._definition
        if definition.fresh:
            chat = definition.create_fresh_chat()
            turn_builder = chat.create_turn_builder()
        else:
            chat = definition.dedicated_chat or definition.chat
            turn_builder = definition.chat.create_turn_builder()
        permissions = definition.chat.tools.get_trigger_permissions(definition.allow, is_fresh=definition.fresh)
        spec = turn_builder.build_base_spec(prompt, definition.model, permissions)
        spec = replace(
            spec,
            origin=definition.name,
            schema=definition.response_schema,
            on_before_tool=lambda: self._inbox.record_tool_call(attempt),
            on_charge=self._record_usage,
            get_budgets=self._create_budget_getter(attempt),
            enable_prompt_cache=False,  # The context is the last few runs, so its prefix changes with each run.
        )
        async with contextlib.AsyncExitStack() as stack:
            if definition.fresh:
                if spec.needs_runtime:
                    await stack.enter_async_context(self._runtime_semaphore)
                await stack.enter_async_context(chat)
            yield chat.submit(spec)

    async def send_health_check(self) -> None:
        """Send a minimal request, to distinguish an outage from an event's failure. Raise a systemic ModelError."""
        async with self._definition.create_fresh_chat() as chat:
            spec = chat.create_turn_builder().build_base_spec(
                Prompt([Text(HEALTH_CHECK_PROMPT)]), self._definition.model, ToolPermissions()
            )
            try:
                await chat.submit(replace(spec, origin=self._definition.name, on_charge=self._record_usage))
            except ModelError as error:
                if error.scope is not ErrorScope.REQUEST:
                    raise

    def _create_budget_getter(self, attempt: RunAttempt) -> Callable[[], list[Budget]]:
        """Return a function that gives the budgets of one run, apart from those of the chat that it runs in."""
        definition = self._definition
        limit = definition.daily_limit
        # A test runs even if the trigger is out of budget, and may itself spend up to the daily limit.
        spent = 0 if attempt.is_test else limit.measure(self._inbox.state.get_usage_today())
        daily_budget = Budget(limit, _create_budget_error, spent)
        return lambda: [daily_budget, *(definition.chat.get_budgets() if definition.dedicated_chat else ())]

    def _record_usage(self, usage: Usage) -> None:
        self._inbox.state.record_usage(usage)
        if self._definition.dedicated_chat:
            self._definition.chat.budget_tracker.trigger_usage += usage

    async def _resolve_call_result(self, attempt: RunAttempt) -> PlaceholderValues:
        """Return the `{{result}}` values. They are stored with the event, so a retry does not repeat `--call`."""
        placeholders = self._definition.result_placeholders
        stored_values = attempt.event.get(RESULT_PLACEHOLDER_NAME, {})
        if any(placeholder.source not in stored_values for placeholder in placeholders):
            with self._loop_detector.track_user_code():
                result = await self._invoke_call_function(attempt.event)
            redactor = self._workspace.credentials.get_redactor()
            values = describe_references(placeholders, {RESULT_PLACEHOLDER_NAME: result}, redactor)
            stored_values = {placeholder.source: _serialize_description(value) for placeholder, value in values.items()}
            attempt.event = attempt.event | {RESULT_PLACEHOLDER_NAME: stored_values, _CALL_TIME_KEY: time.time()}
            if redactor.notes:
                attempt.event[REDACTION_NOTES] = [*attempt.event.get(REDACTION_NOTES, ()), *redactor.notes]
            await self._inbox.update_event(attempt)
        return {
            placeholder: _deserialize_description(stored_values[placeholder.source]) for placeholder in placeholders
        }

    async def _invoke_call_function(self, event: Json) -> object:
        """Return the result of the `--call` function. Raise TriggerError with its traceback if it raises."""
        function = self._definition.call
        assert function
        event_fields = {name: event[name] for name in self._definition.source.placeholder_names if name in event}
        call = functools.partial(function, event_fields) if self._definition.call_takes_event else function
        try:
            if not self._definition.while_busy:
                self._call_output.clear()
                return await self._workspace.call_function(call, self._call_output, is_long_running=True)
            result = await asyncio.to_thread(call)
            return await result if inspect.isawaitable(result) else result
        except (Exception, SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():  # The trigger is stopping.
                raise
            raise TriggerError(f"--call raised:\n{format_traceback(error)}") from None


class ReplyCallback:
    """Calls the `--on-reply` function in background tasks, one call at a time."""

    def __init__(
        self, function: Callable[[Turn], object] | None, workspace: Workspace, loop_detector: FeedbackLoopDetector
    ) -> None:
        self._function = function
        self._workspace = workspace
        self._loop_detector = loop_detector
        self._tasks: set[asyncio.Task[None]] = set()
        self._lock = asyncio.Lock()

    def schedule_call(self, turn: Turn, on_end: Callable[[str, str | None], None]) -> None:
        """Call the function, if any, with `turn`. Then pass its printed output and error message to `on_end`."""

        async def invoke_callback(function: Callable[[Turn], object]) -> None:
            output = OutputBuffer()
            error_message = None
            async with self._lock:
                try:
                    with self._loop_detector.track_user_code():
                        await self._workspace.call_function(
                            functools.partial(function, turn), output, is_long_running=True
                        )
                except (Exception, SystemExit, KeyboardInterrupt, Interrupted) as error:
                    error_message = f"--on-reply raised:\n{format_traceback(error)}"
            on_end(output.text, error_message)

        if self._function:
            task = create_detached_task(invoke_callback(self._function), "agsdk-on-reply")
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def wait_for_pending_calls(self) -> None:
        """Wait up to 2 s for the scheduled calls, except the one that runs in the current task."""
        if tasks := self._tasks - {asyncio.current_task()}:
            await asyncio.wait(tasks, timeout=2)


def _serialize_description(description: ValueDescription) -> Json:
    # These keys are stored in events: do not rename them.
    attachments = [[media.name, media.mime_type, media.base64_data] for media in description.attachments]
    return {
        "title": description.title,
        "text": description.text,
        "inline": description.is_inline,
        "media": attachments,
        OMISSIONS_KEY: [omission.to_json() for omission in description.omissions],
    }


def _deserialize_description(stored: Mapping[str, Any]) -> ValueDescription:
    attachments = tuple(Media(name, mime_type, base64.b64decode(data)) for name, mime_type, data in stored["media"])
    omissions = tuple(Omission(**fields) for fields in stored.get(OMISSIONS_KEY, ()))
    return ValueDescription(stored["title"], stored["text"], attachments, stored["inline"], omissions=omissions)


def _create_budget_error(budget: Budget) -> TriggerBudgetError:
    return TriggerBudgetError(
        f"This run stopped at the trigger's daily budget of {budget.limit}. "
        "Simplify the prompt, or raise --budget (budget=)."
    )
