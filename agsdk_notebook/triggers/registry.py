"""The registry of a session's triggers: `session().triggers`, the Python API behind `%trigger` and `agsdk serve`."""

import builtins
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.arguments import check_arguments
from agsdk_notebook.chat.chat import Chat
from agsdk_notebook.errors import InputError, suggest_name
from agsdk_notebook.text import expand_user_path
from agsdk_notebook.triggers import config_file
from agsdk_notebook.triggers.definition import TriggerDefinition
from agsdk_notebook.triggers.sources import sdk
from agsdk_notebook.triggers.sources.base import EventSource
from agsdk_notebook.triggers.sources.cell import CellSource
from agsdk_notebook.triggers.sources.schedule import CronSource, IntervalSource
from agsdk_notebook.triggers.sources.slack_reaction import ReactionSource
from agsdk_notebook.triggers.sources.watch import WatchSource
from agsdk_notebook.triggers.sources.webhook import WebhookSource
from agsdk_notebook.triggers.supervisor import TriggerSupervisor, check_conflicts
from agsdk_notebook.triggers.timing import TriggerTiming
from agsdk_notebook.triggers.trigger import Trigger
from agsdk_notebook.turn import Turn

if TYPE_CHECKING:
    import pandas as pd

_LIST_COLUMN_TYPES = {
    "name": "string",
    "type": "category",
    "details": "string",
    "state": "category",
    "next_fire": "time",
    "runs": "Int64",
    "pending": "Int64",
    "last_error": "string",
}


class TriggerOptions(TypedDict, total=False):
    """The keyword arguments that every trigger type accepts.

    Attributes:
        chat: The name of the chat that runs are added to. By default the trigger has a dedicated chat.
        fresh: Use a new, empty chat for each run.
        model: The model to use instead of the chat's model.
        allow: The tools that runs may call without approval.
        on_reply: A function that is called with each successful run's `Turn`.
        while_busy: Run on a background thread, even while a cell blocks the kernel. Implies `fresh` and no tools.
        budget: The daily limit in tokens or dollars, such as 50000, "50k" or "$5".
        call: A function that is called once per event. Its return value fills `{{result}}`.
        schema: The type that each reply is parsed into.
        notify: The targets for replies and failures: "file:PATH", or the name of a variable with an Apprise URL.
        alert_if: A condition for the model to evaluate. A reply is delivered only when the result changes.
    """

    chat: str | None
    fresh: bool
    model: str | None
    allow: Sequence[str]
    on_reply: Callable[[Turn], Any] | None
    while_busy: bool
    budget: int | str
    call: Callable[..., object] | None
    schema: object
    notify: str | Sequence[str]
    alert_if: str | None


class Triggers:
    """The running triggers of a session. Iterate over it, or index it by trigger name.

    Each method that defines a trigger takes its `name`, a `prompt` with `{{placeholders}}` and `TriggerOptions`,
    and returns the started trigger, which replaces any trigger of that name. It raises InputError for an invalid
    argument, and TriggerError if the trigger cannot start. In both cases the old trigger keeps running.
    """

    def __init__(
        self,
        workspace: Workspace,
        get_chat: Callable[[str | None], Chat],
        chats: dict[str, Chat],
        timing: TriggerTiming,
    ) -> None:
        self._workspace = workspace
        self._get_chat = get_chat
        self._timing = timing
        self.supervisor = TriggerSupervisor(workspace, chats)

    def __iter__(self) -> Iterator[Trigger]:
        return iter(list(self.supervisor.triggers.values()))

    def __getitem__(self, name: str) -> Trigger:
        if name not in self.supervisor.triggers:
            names = list(self.supervisor.triggers)
            hint = f"Defined triggers: {', '.join(names)}." if names else "No trigger is defined."
            raise InputError(f"There is no trigger {name!r}.{suggest_name(name, names)} {hint}")
        return self.supervisor.triggers[name]

    def __repr__(self) -> str:
        return f"<Triggers: {', '.join(self.supervisor.triggers) or 'none'}>"

    # Definition

    async def cron(
        self,
        name: str,
        schedule: str,
        prompt: str,
        *,
        tz: str | None = None,
        catch_up: bool = False,
        **options: Unpack[TriggerOptions],
    ) -> Trigger:
        """Define a trigger that fires on a cron schedule.

        Args:
            schedule: Five cron fields, such as "0 9 * * MON-FRI", or an alias such as "@daily".
            tz: An IANA time zone name. The default is the local time zone.
            catch_up: Fire once at the start if a tick was missed while no kernel was running.
        """
        return await self._define_trigger(name, CronSource(schedule, tz, catch_up=catch_up), prompt, options)

    async def every(self, name: str, interval: str | float, prompt: str, **options: Unpack[TriggerOptions]) -> Trigger:
        """Define a trigger that fires at a fixed interval.

        Args:
            interval: A number of seconds, or a duration such as "5m" or "1h30m".
        """
        return await self._define_trigger(name, IntervalSource(interval), prompt, options)

    async def watch(
        self,
        name: str,
        path: str | Path,
        prompt: str,
        *,
        glob: str | Sequence[str] | None = None,
        **options: Unpack[TriggerOptions],
    ) -> Trigger:
        """Define a trigger that fires when files change. The prompt can use `{{changes}}` and `{{files}}`.

        Args:
            path: A file, or a directory to watch recursively. It need not exist yet.
            glob: The patterns of the files to watch, such as "*.csv".
        """
        return await self._define_trigger(name, WatchSource(path, glob), prompt, options)

    async def webhook(
        self,
        name: str,
        path: str,
        prompt: str,
        *,
        secret_env: str | None = None,
        open: bool = False,
        host: str | None = None,
        port: int | None = None,
        **options: Unpack[TriggerOptions],
    ) -> Trigger:
        """Define a trigger that fires on an HTTP POST. The prompt can use `{{body}}` and `{{headers}}`.

        Args:
            path: The URL path, such as "/triggers/issue".
            secret_env: The environment variable that holds the secret. By default a secret is generated.
            open: Accept requests without authentication.
            host: The address to listen on. The default is 127.0.0.1.
            port: The port, or 0 for any free port. The default is that of a server already on `host`, or 8765.
        """
        source = WebhookSource(
            path, self._workspace.credentials, secret_env=secret_env, open=open, host=host, port=port
        )
        return await self._define_trigger(name, source, prompt, options)

    async def reaction(
        self,
        name: str,
        emoji: str,
        prompt: str,
        *,
        channel: str | Sequence[str] | None = None,
        **options: Unpack[TriggerOptions],
    ) -> Trigger:
        """Define a trigger that fires on a Slack reaction and replies in the message's thread.

        The prompt can use `{{message}}`, `{{channel.id}}` and `{{reaction}}`.

        Args:
            emoji: Slack's short code, such as "robot_face".
            channel: One or more channel ids. The default is any channel.
        """
        return await self._define_trigger(name, ReactionSource(emoji, channel), prompt, options)

    async def cell(
        self,
        name: str,
        prompt: str,
        *,
        longer_than: str | float | None = None,
        failed: bool = False,
        **options: Unpack[TriggerOptions],
    ) -> Trigger:
        """Define a trigger that fires when a slow or failed cell ends. The prompt can use `{{cell}}`.

        Args:
            longer_than: The cell's minimum duration. The default is one minute, or no minimum with `failed`.
            failed: Fire only if the cell raised an exception.
        """
        return await self._define_trigger(name, CellSource(longer_than, failed=failed), prompt, options)

    async def add(self, name: str, function: Callable[[Any], Any], **options: Unpack[TriggerOptions]) -> Trigger:
        """Define a trigger from an SDK trigger.

        Args:
            function: An async function that takes the SDK's trigger context. Each `ctx.send(text)` queues a run.
        """
        return await self._define_trigger(name, sdk.SdkSource(function), sdk.SDK_PROMPT_TEMPLATE, options)

    async def load(
        self, path: str | Path, *, host: str | None = None, port: int | None = None, **options: Unpack[TriggerOptions]
    ) -> builtins.list[Trigger]:
        """Start the triggers of a JSON trigger file, and return them in the file's order.

        Loading the file again replaces the changed triggers, removes the deleted ones, and keeps the rest running.

        Args:
            path: The trigger file.
            host: The address that the file's webhooks listen on.
            port: The port that the file's webhooks listen on.

        Raises:
            InputError: The file or an entry is invalid. No trigger is changed.
        """
        definitions = self.read_definitions(path, host=host, port=port, require_secrets=True, **options)
        owner = self._get_file_owner(path)
        names = [definition.name for definition in definitions]
        old_entries = {trigger.name: trigger.definition.entry for trigger in self if trigger.definition.file == owner}
        changed = [definition for definition in definitions if old_entries.get(definition.name) != definition.entry]
        await self.supervisor.apply_changes(changed, [name for name in old_entries if name not in names])
        return [self[name] for name in names]

    @check_arguments
    def read_definitions(
        self,
        path: str | Path,
        *,
        host: str | None = None,
        port: int | None = None,
        require_secrets: bool = False,
        **options: Unpack[TriggerOptions],
    ) -> builtins.list[TriggerDefinition]:
        """Validate a trigger file and return its definitions, without starting any trigger."""

        def create_definition(name: str, source: EventSource, prompt: str, entry: object) -> TriggerDefinition:
            entry = (entry, options, self._get_chat(None))
            return self._create_definition(name, source, prompt, options, file=self._get_file_owner(path), entry=entry)

        definitions = config_file.read_trigger_file(
            expand_user_path(path),
            create_definition,
            self._workspace.credentials,
            host,
            port,
            require_secrets=require_secrets,
        )
        check_conflicts(definitions, [])
        return definitions

    # Control

    async def test(self, name: str, data: Any = None) -> Turn:
        """Run the trigger `name` once with `data` as its event, even if it is paused, and return the turn.

        Raises:
            AgentError: `data` is invalid, the run failed, or a notification was not delivered.
        """
        return await self[name].test(data)

    def pause(self, name: str) -> None:
        """Pause the trigger `name`. Its events are queued, and its scheduled ticks are skipped."""
        self[name].pause()

    def resume(self, name: str) -> None:
        """Resume the trigger `name`. If an error has blocked it, retry at once."""
        self[name].resume()

    def retry(self, name: str, *runs: int) -> int:
        """Requeue the runs with the ids `runs` (default: all failed or stopped runs), and return their count.

        Raises:
            InputError: An id is not that of a failed or stopped run of the trigger `name`.
        """
        return self[name].inbox.requeue_failed(runs)

    async def remove(self, name: str) -> None:
        """Stop and remove the trigger `name`. Its queued events are marked stopped, and its deliveries failed."""
        await self.supervisor.apply_changes([], [self[name].name])

    async def close(self) -> None:
        """Stop all triggers. Queued events stay in the store, and run when their trigger is defined again."""
        await self.supervisor.close()

    # Inspection

    def list(self) -> "pd.DataFrame":
        """Return a DataFrame with one row per trigger: its type, state, next tick, counts and last error."""
        from agsdk_notebook.chat.dataframes import build_frame  # pandas is slow to import.

        rows = [
            (
                trigger.name,
                trigger.source.kind,
                trigger.source.description,
                trigger.state,
                trigger.next_fire_at,
                trigger.inbox.state.run_count,
                trigger.inbox.pending_count,
                trigger.last_error,
            )
            for trigger in self
        ]
        return build_frame(rows, _LIST_COLUMN_TYPES)

    def runs(self, name: str | None = None) -> "pd.DataFrame":
        """Return a DataFrame with one row per run of the trigger `name` (default: all triggers), oldest first.

        Raises:
            InputError: `name` is not defined and has no stored runs.
        """
        from agsdk_notebook.triggers import dataframes

        owners = [self._workspace.history.notebook_key] + [owner for owner, _ in self.supervisor.inboxes]
        schemas = {trigger.name: trigger.definition.value_schema for trigger in self if trigger.definition.value_schema}
        frame = dataframes.build_runs_frame(self._workspace.store, owners, name, schemas)
        if name and frame.empty:
            self[name]  # Raises InputError for a misspelt name.
        return frame

    def _create_definition(
        self, name: str, source: EventSource, prompt: str, options: TriggerOptions, **file_fields: Any
    ) -> TriggerDefinition:
        known_names = TriggerOptions.__annotations__
        if unknown_name := next((key for key in options if key not in known_names), None):
            raise InputError(f"A trigger has no option {unknown_name!r}.{suggest_name(unknown_name, known_names)}")
        fields: dict[str, Any] = {key: value for key, value in options.items() if key != "chat" and value is not None}
        chat_name = options.get("chat")
        if chat_name and (source.is_untrusted or file_fields or options.get("fresh") or options.get("while_busy")):
            reason = "receives untrusted input" if source.is_untrusted else "uses a new chat for each run"
            raise InputError(
                f"This trigger {reason}, so it cannot add its runs to the chat {chat_name!r}. "
                "Remove -c (chat=), and use --on-reply (on_reply=) to receive the replies."
            )
        uses_shared_chat = bool(chat_name) or source.kind == "sdk"
        chat = self._get_chat(chat_name)
        return TriggerDefinition(
            name, source, prompt, chat, self._timing, uses_shared_chat=uses_shared_chat, **fields, **file_fields
        )

    async def _define_trigger(self, name: str, source: EventSource, prompt: str, options: TriggerOptions) -> Trigger:
        await self.supervisor.apply_changes([self._create_definition(name, source, prompt, options)], [])
        return self[name]

    def _get_file_owner(self, path: str | Path) -> str:
        return self._workspace.get_stored_path(expand_user_path(path).resolve())
