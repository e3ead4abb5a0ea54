"""The `%trigger` and `%%trigger` magics, which define and manage triggers."""

import argparse
from typing import Any

from agsdk_notebook.errors import InputError
from agsdk_notebook.magics.variables import resolve_schema, resolve_variable
from agsdk_notebook.notebook.event_loop import run_blocking
from agsdk_notebook.sessions import Session
from agsdk_notebook.text import pluralize
from agsdk_notebook.triggers.sources.base import parse_test_data

#: The subcommands that define a trigger with a prompt. Each is also the name of a method of `session.triggers`.
_PROMPT_COMMANDS = ("cron", "every", "watch", "webhook", "reaction", "cell")
#: `%trigger load` shows one panel instead of a card per trigger if the file has more triggers than this.
_MAX_CARD_COUNT = 10


def run_magic(session: Session, options: argparse.Namespace, body: str | None) -> Any:
    """Run a `%trigger` subcommand, and return the DataFrame to display, or None."""
    return run_blocking(_run_command(session, dict(vars(options)), (body or "").strip("\n")))


async def _run_command(session: Session, options: dict[str, Any], body: str) -> Any:
    triggers = session.triggers
    command = options.pop("command") or "list"
    if body and (command not in _PROMPT_COMMANDS or options["prompt"]):
        raise InputError(
            f"`%%trigger {command}` would ignore this cell's body. Pass only one prompt, or use %trigger with one %."
        )
    if options.get("schema"):
        options["schema"] = resolve_schema(session.notebook.shell.user_ns, options["schema"])
    for name in ("on_reply", "call"):
        if variable_name := options.get(name):
            flag = f"--{name.replace('_', '-')}"
            options[name] = resolve_variable(session, variable_name, flag)
            if options[name] is None:
                raise InputError(f"{flag} {variable_name} is None. Define it first.")
    if command in _PROMPT_COMMANDS:
        positionals = [options.pop(name) for name in ("name", "source") if name in options]
        prompt = options.pop("prompt") or body
        session.card(await getattr(triggers, command)(*positionals, prompt, **options))
    elif command == "add":
        function = resolve_variable(session, options["name"], "%trigger add")
        session.card(await triggers.add(function=function, **options))
    elif command == "load":
        loaded_triggers = await triggers.load(options.pop("file"), **options)
        if len(loaded_triggers) > _MAX_CARD_COUNT and session.has_widgets:
            session.panel(tab="Triggers")
        else:
            for trigger in loaded_triggers:
                session.card(trigger)
        if not loaded_triggers:
            print("The file has no triggers.")
    elif command == "test":
        await triggers[options["name"]].test(parse_test_data(options["data"]), on_run_start=session.show_run)
    elif command == "retry":
        event_count = triggers.retry(options["name"], *options["runs"])
        trigger = triggers[options["name"]]
        print(f"Trigger {trigger.name} is {trigger.state}, with {pluralize(event_count, 'event')} queued for retry.")
    elif command == "panel":
        session.panel(tab="Triggers")
    elif command in ("list", "runs"):
        return getattr(triggers, command)(**options)
    else:
        trigger = triggers[options["name"]]
        if command == "remove":
            await triggers.remove(trigger.name)
        else:  # "pause" or "resume"
            getattr(trigger, command)()
        print(f"Trigger {trigger.name} is {trigger.state}.")
    return None
