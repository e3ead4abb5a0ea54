"""The `agsdk` command: its argument parser, and a handler for each subcommand.

The handlers import their dependencies lazily, so that `--help` is fast.
"""

import argparse
import asyncio
import contextlib
import importlib
import io
import signal
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agsdk_notebook import model_options, usage_options
from agsdk_notebook.errors import AgentError, InputError, suggest_name
from agsdk_notebook.text import expand_user_path, pluralize

if TYPE_CHECKING:
    from agsdk_notebook.sessions import Session


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "agsdk",
        description="Run or freeze a notebook, check a model, report spending, or run triggers without a browser.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    trigger = commands.add_parser("trigger", help="list or test the triggers of a file")
    actions = trigger.add_subparsers(required=True, metavar="ACTION")
    trigger_list = actions.add_parser("list", help="show each trigger's next run time, secret, or emoji and channels")
    trigger_list.set_defaults(handler=_list_triggers)
    trigger_test = actions.add_parser("test", help="fire one trigger now, with no secret, and stream the answer")
    trigger_test.set_defaults(handler=_test_trigger)
    trigger_test.add_argument("name", help="the trigger's name")
    trigger_test.add_argument("--data", metavar="JSON", help="a webhook's body or a reaction's message")
    for command in (trigger_list, trigger_test):
        command.add_argument(
            "--config",
            dest="file",
            type=Path,
            default=Path("sandstorm.json"),
            help="the trigger file; %(default)s by default",
        )

    serve = commands.add_parser("serve", help="run a trigger file, or execute a notebook and keep its kernel alive")
    serve.set_defaults(handler=_serve_triggers)
    serve.add_argument("file", type=Path, metavar="FILE")
    serve.add_argument("--port", type=int, help="the port to listen on; 8765 by default")
    serve.add_argument("--host", help="the address to listen on; 127.0.0.1 by default")
    for command in (trigger_test, serve):
        command.add_argument("-m", "--model", help="the model; for a notebook, its default model")
        command.add_argument(
            "--allow", action="append", default=[], metavar="TOOL", help="a built-in tool, or module:function"
        )
        command.add_argument(
            "--notify",
            action="append",
            default=[],
            metavar="TARGET",
            help="file:PATH, or an environment variable that holds an Apprise URL",
        )
        command.add_argument("--on-reply", metavar="MODULE:FUNCTION", help="call this function with each answered Turn")

    check = commands.add_parser("check", help="test a model and its API key with a few small requests")
    check.set_defaults(handler=_check_model)
    check.add_argument("model", metavar="MODEL")
    for option in model_options.MODEL_OPTIONS:
        check.add_argument(option.flag, metavar=option.metavar, help=option.help, **option.argparse_options)

    freeze = commands.add_parser("freeze", help="copy a notebook, converting its turns to plain cells")
    freeze.set_defaults(handler=_freeze_notebook)
    freeze.add_argument("notebook", type=Path, metavar="NOTEBOOK")
    freeze.add_argument("-o", "--out", type=Path, required=True, metavar="FILE", help="the output path")

    run = commands.add_parser("run", help="execute a notebook as JupyterLab would, and print its answers")
    run.set_defaults(handler=_run_notebook)
    run.add_argument("notebook", type=Path, metavar="NOTEBOOK")
    run.add_argument("-o", "--out", type=Path, metavar="FILE", help="write the executed notebook to this path")
    run.add_argument(
        "--allow", action="append", default=[], metavar="TOOL", help="a tool that may run without approval; repeatable"
    )
    run.add_argument(
        "--replay-only", action="store_true", help="send no requests; a prompt with no recorded answer is an error"
    )

    usage = commands.add_parser("usage", help="report the spending of every notebook, script and trigger")
    usage.set_defaults(handler=_report_usage)
    usage.add_argument("directory", nargs="?", metavar="DIRECTORY", help=usage_options.DIRECTORY_HELP)
    for flag, metavar, help_text in usage_options.VALUE_OPTIONS:
        usage.add_argument(flag, metavar=metavar, help=help_text)
    usage.add_argument("--csv", action="store_true", help=usage_options.CSV_HELP)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the subcommand in `arguments` (default: `sys.argv`), and return the exit code."""
    options = build_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # The encoding of stdout may lack some characters of an answer.
        sys.stdout.reconfigure(errors="replace")
    try:
        asyncio.run(_run_handler(options))
    except AgentError as error:
        print(f"agsdk: {error}", file=sys.stderr)
        return 1
    except (KeyboardInterrupt, asyncio.CancelledError):
        # A signal is the normal way to stop `agsdk serve`.
        return 0 if options.handler is _serve_triggers else 130
    return 0


async def _run_handler(options: argparse.Namespace) -> None:
    """Run the subcommand's handler. The first SIGINT or SIGTERM cancels it, and later ones are ignored."""
    task = asyncio.create_task(options.handler(options))
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        # Windows does not support signal handlers on the loop, but Ctrl-C cancels the task there anyway.
        with contextlib.suppress(NotImplementedError):
            asyncio.get_running_loop().add_signal_handler(signal_number, lambda: task.cancelling() or task.cancel())
    await task


def _create_session(options: argparse.Namespace) -> "Session":
    """Return a session whose workspace is the directory of the trigger file."""
    from agsdk_notebook.agent.workspace import Workspace
    from agsdk_notebook.sessions import Session

    path = expand_user_path(options.file).absolute()
    return Session(Workspace(path.parent, path))


def _load_trigger_options(session: "Session", options: argparse.Namespace) -> dict[str, Any]:
    """Return the trigger keywords for `options`. Import the functions of `--allow`, and add them to the chat."""
    tools = [_import_function(name) if ":" in name else name for name in options.allow]
    session.current_chat.tools.add(*filter(callable, tools))
    tool_names = [getattr(tool, "__name__", tool) for tool in tools]
    on_reply = options.on_reply and _import_function(options.on_reply)
    return {"model": options.model, "allow": tool_names, "on_reply": on_reply, "notify": options.notify}


def _import_function(reference: str) -> Any:
    """Import `reference`, of the form `module:function`, searching the current directory first."""
    module_name, _, function_name = reference.partition(":")
    sys.path.insert(0, str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module_name), function_name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import {reference} ({error}). Use module:function, with the module in the current directory."
        ) from None


async def _check_model(options: argparse.Namespace) -> None:
    from agsdk_notebook.commands import check
    from agsdk_notebook.providers import model_parser
    from agsdk_notebook.usage import Usage

    model = model_parser.parse_model(options.model, **model_options.get_model_settings(options))
    print(check.format_row("CHECK", "RESULT", "TOKENS", "COST", f"{model}, on the {model.protocol} protocol"))
    results = []
    async for result in check.check_model(model):
        results.append(result)
        print(result, flush=True)
    failed_checks = [result.name for result in results if result.status == "failed"]
    total_usage = Usage.aggregate(result.usage for result in results)
    print(check.CheckResult("all", "failed" if failed_checks else "ok", "", total_usage))
    if failed_checks:
        raise AgentError(f"{model} failed these checks: {', '.join(failed_checks)}. See the table for the errors.")


async def _run_notebook(options: argparse.Namespace) -> None:
    from agsdk_notebook.commands.run import run_notebook

    await run_notebook(options.notebook, options.out, allow=options.allow, replay_only=options.replay_only)


async def _freeze_notebook(options: argparse.Namespace) -> None:
    from agsdk_notebook.commands.freeze import freeze

    turn_count = freeze(options.notebook, options.out)
    print(f"Wrote {options.out}, with plain cells for {pluralize(turn_count, 'turn')}.")


async def _report_usage(options: argparse.Namespace) -> None:
    from agsdk_notebook.store.database import get_store_directory
    from agsdk_notebook.store.usage_report import build_usage_report

    report = build_usage_report(
        Path.cwd(),
        get_store_directory(Path.cwd()),
        directory=options.directory,
        since=options.since,
        until=options.until,
        by=options.by,
    )
    print(report.format_csv() if options.csv else report.format_text())
    if report.read_errors:
        raise AgentError("\n".join(["The usage is incomplete.", *report.read_errors]))


async def _list_triggers(options: argparse.Namespace) -> None:
    rows = [("NAME", "TYPE", "DETAILS")]
    for definition in _create_session(options).triggers.read_definitions(options.file):
        source = definition.source
        for warning in definition.collect_warnings():
            print(f"{definition.name}: {warning}", file=sys.stderr)
        details = source.description
        if source.next_fire_at:
            details += f", next {datetime.fromtimestamp(source.next_fire_at, UTC):%Y-%m-%d %H:%M %Z}"
        rows.append((definition.name, source.kind, details))
    name_width = max(len(row[0]) for row in rows)
    for name, source_type, details in rows:
        print(f"{name:<{name_width}}  {source_type:<8}  {details}")


async def _test_trigger(options: argparse.Namespace) -> None:
    from agsdk_notebook.triggers.sources.base import parse_test_data

    async with contextlib.AsyncExitStack() as stack:
        session = _create_session(options)
        stack.push_async_callback(session.close)
        definitions = {
            definition.name: definition
            for definition in session.triggers.read_definitions(options.file, **_load_trigger_options(session, options))
        }
        if options.name not in definitions:
            raise InputError(
                f"There is no trigger {options.name!r}.{suggest_name(options.name, definitions)} "
                f"Defined triggers: {', '.join(definitions) or 'none'}."
            )
        trigger = session.triggers.supervisor.create_trigger(definitions[options.name])
        stack.push_async_callback(trigger.stop)
        await trigger.test(parse_test_data(options.data), on_run_start=session.show_run)


async def _serve_triggers(options: argparse.Namespace) -> None:
    """Run the triggers of a notebook or a trigger file until cancelled."""
    from agsdk_notebook.commands import serve

    if options.file.suffix == ".ipynb":
        if options.port or options.host or options.allow or options.on_reply or options.notify:
            raise InputError(
                "--port, --host, --allow, --notify and --on-reply do not apply to a notebook. "
                "Set them on its %trigger lines."
            )
        await serve.serve_notebook(options.file, options.model)
        return
    session = _create_session(options)
    try:
        serve.enable_run_logging()
        await session.triggers.load(
            options.file, host=options.host, port=options.port, **_load_trigger_options(session, options)
        )
        serve.log_triggers(session)
        await asyncio.Future()
    finally:
        await session.close()
