"""The lifecycle of a session's triggers: starting, replacing and removing them, with their inboxes and chats."""

import asyncio
import itertools
from collections.abc import Sequence

from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.chat.chat import Chat
from agsdk_notebook.errors import InputError
from agsdk_notebook.providers import prices
from agsdk_notebook.store import key_value
from agsdk_notebook.triggers import background_loop, state
from agsdk_notebook.triggers.definition import TriggerDefinition
from agsdk_notebook.triggers.inbox import Inbox
from agsdk_notebook.triggers.sources.base import SharedResources
from agsdk_notebook.triggers.trigger import Trigger

#: The maximum number of concurrent fresh runs that use an SDK runtime.
MAX_FRESH_RUNTIMES = 2


class TriggerSupervisor:
    """Owns the running triggers. Their dedicated chats are added to `chats`."""

    def __init__(self, workspace: Workspace, chats: dict[str, Chat]) -> None:
        self._workspace = workspace
        self._chats = chats
        self._dedicated_chats: dict[str, Chat] = {}
        self.triggers: dict[str, Trigger] = {}
        #: By owner and trigger name. Includes the inboxes of removed triggers.
        self.inboxes: dict[tuple[str, str], Inbox] = {}
        self._runtime_semaphore = asyncio.Semaphore(MAX_FRESH_RUNTIMES)
        self._shared_resources = SharedResources()
        self._update_lock = asyncio.Lock()

    def create_trigger(self, definition: TriggerDefinition) -> Trigger:
        """Create a trigger without opening its source or locking its inbox. It can already run a test."""
        workspace = self._workspace
        key = (definition.file or self._get_notebook_owner(definition), definition.name)
        if not definition.file and workspace.history.notebook_key:
            state.migrate_orphaned_trigger(workspace.store, *key, workspace.get_current_cell().id, definition.prompt)
        if key not in self.inboxes:
            self.inboxes[key] = Inbox(workspace.store, *key)
        return Trigger(definition, self.inboxes[key], self._runtime_semaphore, self._shared_resources)

    def schedule_removal(self, trigger: Trigger) -> None:
        """Stop `trigger` at once, and remove it when the kernel's loop is free. Thread-safe."""

        async def remove_trigger() -> None:
            async with self._update_lock:
                if self.triggers.get(trigger.name) is trigger:
                    await self._replace_triggers([], [trigger.name])

        trigger.was_removed = True
        trigger.request_stop()
        background_loop.submit_to_loop(trigger.kernel_loop, remove_trigger())

    async def close(self) -> None:
        """Stop all triggers. Queued events stay in the store, and run when their trigger is defined again."""
        async with self._update_lock:
            triggers = list(self.triggers.values())
            self.triggers = {}
            await asyncio.gather(*(trigger.stop() for trigger in triggers))
            self._release_unused_resources()
            await background_loop.close_background_sessions(self._workspace.resources.http_sessions)

    async def apply_changes(self, definitions: Sequence[TriggerDefinition], removed_names: Sequence[str]) -> None:
        """Start `definitions` and remove `removed_names`. If any source fails to open, change nothing."""
        async with self._update_lock:
            affected_names = {*removed_names, *(definition.name for definition in definitions)}
            check_conflicts(
                definitions, [old.definition for old in self.triggers.values() if old.name not in affected_names]
            )
            opened_triggers: list[Trigger] = []
            try:
                for definition in definitions:
                    if definition.while_busy:  # Loading prices later would compete with a busy cell for the GIL.
                        await asyncio.to_thread(prices.load_price_data)
                    trigger = self.create_trigger(definition)
                    trigger.inbox.acquire_ownership()
                    await trigger.open()
                    opened_triggers.append(trigger)
            except BaseException:
                await asyncio.gather(*(trigger.stop() for trigger in opened_triggers))
                self._release_unused_resources()
                raise
            # An interrupt must not leave the old trigger stopped and its replacement not started.
            await asyncio.shield(self._replace_triggers(opened_triggers, removed_names))

    async def _replace_triggers(self, new_triggers: Sequence[Trigger], removed_names: Sequence[str]) -> None:
        """Remove `removed_names`, then start each new trigger after stopping the trigger of the same name."""
        for name in removed_names:
            removed_trigger = self.triggers.pop(name)
            removed_trigger.was_removed = True
            await removed_trigger.stop()
            removed_trigger.inbox.clear()
            removed_trigger.notifier.outbox.discard_pending()
        for trigger in new_triggers:
            if old_trigger := self.triggers.get(trigger.name):
                if old_trigger.state == "paused":
                    trigger.pause()
                await old_trigger.stop()
                if old_trigger.definition.file != trigger.definition.file:
                    trigger.setup_warnings.append(
                        f"Replaced the trigger of the same name from {old_trigger.definition.file or 'a cell'}."
                    )
            self._assign_dedicated_chat(trigger)
            self.triggers[trigger.name] = trigger
            await trigger.start()
        self._release_unused_resources()

    def _assign_dedicated_chat(self, trigger: Trigger) -> None:
        """Set `dedicated_chat` if the trigger needs one. A redefined trigger keeps its chat."""
        definition = trigger.definition
        name = trigger.name
        if definition.fresh or definition.uses_shared_chat:
            return
        if name not in self._dedicated_chats:
            candidates = itertools.chain([name], (f"{name[:50]}-trigger{index or ''}" for index in itertools.count()))
            chat_name = next(candidate for candidate in candidates if candidate not in self._chats)
            chat = definition.chat.create_empty_copy(chat_name)
            self._dedicated_chats[name] = chat
            chat.transcript.history = None  # Not saved, so `%agent resume` lists only the user's conversations.
            self._chats[chat.name] = chat
        definition.dedicated_chat = self._dedicated_chats[name]
        if definition.dedicated_chat.name != name:
            trigger.setup_warnings.append(
                f"A chat named {name} already exists, so this trigger's chat is `-c {definition.dedicated_chat.name}`."
            )

    def _release_unused_resources(self) -> None:
        """Unlock the unused inboxes, update the thread switch interval, and notify the views."""
        for inbox in set(self.inboxes.values()) - {trigger.inbox for trigger in self.triggers.values()}:
            inbox.release_ownership()
        background_loop.set_fast_thread_switching(
            any(trigger.uses_background_loop for trigger in self.triggers.values())
        )
        self._workspace.callbacks.notify()

    def _get_notebook_owner(self, definition: TriggerDefinition) -> str:
        """Return the notebook's key, or a hash of `definition` if the frontend does not identify the notebook."""
        if (old_trigger := self.triggers.get(definition.name)) and not old_trigger.definition.file:
            return old_trigger.inbox.owner
        source = definition.source
        identity = source.description if source.kind == "sdk" else definition.prompt
        # The owner is stored: do not change the prefix or the hashed values.
        return self._workspace.history.notebook_key or f"unnamed-{key_value.make_key(source.kind, identity)[:12]}"


def check_conflicts(added: Sequence[TriggerDefinition], existing: Sequence[TriggerDefinition]) -> None:
    """Raise InputError if an added trigger shares a webhook path or a Slack reaction with any other trigger."""
    for first, second in itertools.chain(itertools.combinations(added, 2), itertools.product(added, existing)):
        if conflict := first.source.find_conflict(second.source):
            raise InputError(f"Triggers {first.name!r} and {second.name!r} both use {conflict}. Change or remove one.")
