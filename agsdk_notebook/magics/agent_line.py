"""The `%agent` line magic, whose subcommands show or change a chat.

In a cell that also has Python code, the text that a subcommand prints is an ordinary output. `read_notebook` and
`--cells` send that output to the model, so it is part of replay keys: do not reword the text of a setup subcommand.
"""

import argparse
import getpass
import inspect
import re
from pathlib import Path

from agsdk_notebook import model_options
from agsdk_notebook.agent.api_keys import get_key_variable, set_key
from agsdk_notebook.budget import SpendingLimit
from agsdk_notebook.chat.chat import Chat
from agsdk_notebook.errors import InputError
from agsdk_notebook.magics.variables import resolve_schema, resolve_variable
from agsdk_notebook.notebook.display_handle import create_display_data
from agsdk_notebook.notebook.event_loop import run_blocking
from agsdk_notebook.notebook.output_variables import validate_variable_name
from agsdk_notebook.providers.model import SDK_ENDPOINT_LIMITATIONS
from agsdk_notebook.sessions import Session
from agsdk_notebook.text import pluralize, to_single_line

#: The subcommands that create the chat named by `--chat` if it does not exist.
_CHAT_CREATING_COMMANDS = ("use", "system", "tools", "allow", "config", "budget", "fix", "resume")


def run_magic(session: Session, options: argparse.Namespace, body: None) -> object:
    """Run an `%agent` subcommand. Print its result if that is a string, and otherwise return it for display."""
    chat = session.get_chat(getattr(options, "chat", None), create=options.command in _CHAT_CREATING_COMMANDS)
    handler = getattr(_CommandHandlers(session, chat, options), f"run_{options.command or 'status'}")
    result = handler()
    if inspect.iscoroutine(result):
        result = run_blocking(result)
    if isinstance(result, str):
        print(result)
        return None
    return result


class _CommandHandlers:
    """The subcommands of `%agent`. `run_magic` dispatches `%agent NAME` to the method `run_NAME`."""

    def __init__(self, session: Session, chat: Chat, options: argparse.Namespace) -> None:
        self._session = session
        self._chat = chat
        self._options = options

    def run_status(self) -> str:
        chat = self._chat
        builder = chat.create_turn_builder()
        limit = builder.budget_limit
        model = chat.model
        settings = chat.settings.resolve()
        fields = {
            "chat": chat.name,
            "model": str(model),
            "tools": self._format_tools(),
            "turns": f"{len(chat.transcript.context_turns):,}",
            "tokens": f"{chat.spent_tokens:,}",
        }
        if other_chats := [name for name in self._session.chats if name != chat.name]:
            fields["chat"] += f" (others: {', '.join(other_chats)})"
        if chat.active_runs:
            fields["turns"] += f", and {len(chat.active_runs)} in progress"
        if limit and limit.is_dollars:
            fields["cost"] = f"{self._format_spent(limit)} of a budget of {limit}"
        elif limit:
            fields["tokens"] += f" of a budget of {limit.amount:,}"
        if calendar_budgets := chat.workspace.calendar_budgets.active:
            fields["store"] = ", ".join(str(budget.limit) for budget in calendar_budgets)
        if rpm := model.rpm or settings.project.rpm:
            fields["rpm"] = f"{rpm:,}"
        if tpm := model.tpm or settings.project.tpm:
            fields["tpm"] = f"{tpm:,}"
        if record_file := self._session.workspace.record_file:
            recorded_model = builder.recorded_model
            fields["record"] = record_file.path.name + (f", from {recorded_model}" if recorded_model else "")
        lines = [f"{label:<7} {value}" for label, value in fields.items()]
        if any(isinstance(origin, Path) for origin in settings.origins.values()):
            for source in dict.fromkeys(settings.origins.values()):
                setting_names = (name for name, origin in settings.origins.items() if origin == source)
                lines.append(f"From {source}: {', '.join(setting_names)}.")
        return "\n".join(lines)

    def run_use(self) -> str:
        self._chat.use(self._options.model, **model_options.get_model_settings(self._options))
        return f"Chat {self._chat.name} uses {self._chat.model}."

    def run_key(self) -> str:
        variable = get_key_variable(self._options.provider)
        try:
            set_key(self._options.provider, getpass.getpass(f"{variable}: "))
        except (NotImplementedError, EOFError):
            raise InputError(
                f"Cannot prompt for a key in an unattended run. Set {variable} in the environment or in .env."
            ) from None
        return f"{variable} is held until the kernel ends. Chat {self._chat.name} uses {self._chat.model}."

    def run_system(self) -> str | None:
        if self._options.text is None:
            return self._chat.system_prompt
        self._chat.system = self._options.text
        return None

    def run_history(self) -> object:
        return self._chat.history_frame(all=self._options.all)

    def run_usage(self) -> object:
        names = ("total", "all", "project", "directory", "since", "until", "by", "csv")
        return self._chat.usage_frame(**{name: getattr(self._options, name) for name in names})

    async def run_panel(self) -> None:
        self._session.panel(chat=self._options.chat)

    async def run_tools(self) -> object:
        action = self._options.action
        if not action:
            await self._chat.list_mcp_tools()
            return self._chat.tools_frame()
        if not self._options.names:
            raise InputError(f"At least one tool name is required: `%agent tools {action} NAME`.")
        getattr(self._chat.tools, action)(*self._options.names)
        return f"Tools: {self._format_tools()}"

    def run_allow(self) -> str:
        chat = self._chat
        names = self._options.names
        chat.tools.allow(*names)
        permissions = chat.create_turn_builder().get_permissions()
        available_names = {*permissions.functions, *permissions.builtin_names, *filter(chat.tools.is_mcp_tool, names)}
        missing_names = " ".join(name for name in names if name not in available_names)
        message = f"Cells in chat {chat.name} may call {', '.join(names)} without asking"
        return f"{message}, after `%agent tools add {missing_names}`." if missing_names else f"{message}."

    async def run_config(self) -> str:
        config = resolve_variable(self._session, self._options.variable, "%agent config")
        for trigger in await self._session.configure(config, chat=self._chat.name):
            self._session.card(trigger)
        status = self.run_status()
        return status if self._chat.model.uses_builtin_client else f"{status}\n{SDK_ENDPOINT_LIMITATIONS}"

    async def run_fix(self) -> None:
        await self._session.fix(chat=self._chat.name, model=self._options.model, again=self._options.again)

    async def run_keep(self) -> None:
        await self._session.keep(chat=self._chat.name)

    def run_budget(self) -> str:
        chat = self._chat
        amount = self._options.amount
        if amount is not None:
            chat.budget = None if amount == "off" else amount
        limit = chat.create_turn_builder().budget_limit
        calendar_budgets = chat.workspace.calendar_budgets.active
        if limit:
            lines = [f"Chat {chat.name} has spent {self._format_spent(limit)} and may spend {limit}."]
        else:
            suffix = " of its own" if calendar_budgets else ""
            lines = [f"Chat {chat.name} has spent {pluralize(chat.spent_tokens, 'token')} and has no budget{suffix}."]
        for budget in calendar_budgets:
            # Printed output can enter replay keys, so the changing total appears only if no amount is given.
            budget.refresh()
            spent = f" It has spent {budget.format_spent()} of that." if amount is None else ""
            lines.append(f"Everything that uses this store may spend {budget.limit}.{spent}")
        return "\n".join(lines)

    async def run_stop(self) -> str:
        run_count = len(self._chat.active_runs)
        await self._chat.stop()
        return f"Stopped {pluralize(run_count, 'turn')}." if run_count else "Nothing is running."

    async def run_undo(self) -> str:
        turn = await self._chat.undo()
        return f"Turn {turn.number} is out of the context: {to_single_line(turn.prompt, 60)}"

    async def run_reset(self) -> str:
        await self._chat.reset()
        return f"Chat {self._chat.name} is empty."

    async def run_fork(self) -> str:
        fork = await self._session.fork(self._options.name, chat=self._chat.name)
        return f"Copied {self._chat.name} to {fork.name}. Ask it with -c {fork.name}, or `%agent switch {fork.name}`."

    def run_switch(self) -> str:
        chat = self._session.switch(self._options.name)
        return f"The current chat is {chat.name}, with {pluralize(len(chat.transcript.context_turns), 'turn')}."

    async def run_resume(self) -> object:
        if self._options.list:
            return self._session.conversations(self._options.chat)
        chat = await self._session.resume(self._options.chat, id=self._options.id)
        message = f"Resumed {chat.name}: {pluralize(len(chat.transcript.context_turns), 'turn')}, on {chat.model}."
        other_count = len(self._session.list_earlier_conversations(chat.name)) - 1
        if other_count > 0:
            message += f"\n`%agent resume --list` shows {pluralize(other_count, 'other conversation')}."
        return message

    def run_record(self) -> None:
        summary = self._session.record(self._options.file, prune=self._options.prune)
        # The summary changes as the file grows, so it must stay out of replay keys. An output that is tagged "remark"
        # is never sent to the model, whereas printed text would be.
        self._session.notebook.create_display_handle().update([create_display_data({"text/plain": summary}, "remark")])

    def run_export(self) -> str:
        turn_count = self._session.export(self._options.file, chat=self._chat.name)
        return f"Wrote {pluralize(turn_count, 'turn')} to {self._options.file}."

    def run_label(self) -> None:
        options = self._options
        variables = self._session.notebook.shell.user_ns
        validate_variable_name(options.out)
        if options.out == re.split(r"[.\[]", options.frame)[0]:
            raise InputError(f"-o {options.out} would replace the table that is being labelled. Choose another name.")
        variables[options.out] = self._session.label(
            resolve_variable(self._session, options.frame, "%agent label"),
            schema=resolve_schema(variables, options.schema),
            sample=options.sample,
            file=options.file,
        )

    async def run_batches(self) -> object:
        if not self._options.action:
            return await self._session.batches()
        if not self._options.batch_id:
            raise InputError("The id of a batch is required: `%agent batches cancel ID`. `%agent batches` lists them.")
        return await self._session.cancel_batch(self._options.batch_id)

    def run_store(self) -> object:
        if self._options.action:
            self._session.clear_store(*self._options.cache_names)
        return self._session.store()

    def _format_tools(self) -> str:
        """Return the chat's tool names, comma-separated, marking those that require approval."""
        permissions = self._chat.create_turn_builder().get_permissions()
        mcp_patterns = [f"{server}/*" for server in self._chat.config.mcp_server_names]
        names = [*permissions.functions, *sorted(permissions.builtin_names), *mcp_patterns]
        labels = [f"{name} (asks first)" if permissions.requires_approval(name) else name for name in names]
        return ", ".join(labels) or "none"

    def _format_spent(self, limit: SpendingLimit) -> str:
        """Return the chat's spending in the unit of `limit`."""
        return limit.format_amount(limit.sum_spent(self._chat.budget_tracker.usages))
