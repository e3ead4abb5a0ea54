"""The `%%agent` cell magic, which runs one turn or one table job."""

import argparse
import re
from typing import TYPE_CHECKING, Any

from agsdk_notebook import table_options
from agsdk_notebook.chat.turn_builder import AskOptions
from agsdk_notebook.errors import InputError
from agsdk_notebook.magics.variables import is_path_argument, resolve_each_table, resolve_schema, resolve_variable
from agsdk_notebook.notebook.event_loop import run_blocking
from agsdk_notebook.notebook.output_variables import OutputVariable
from agsdk_notebook.sessions import Session
from agsdk_notebook.text import strip_control_codes

if TYPE_CHECKING:  # pandas is slow to import.
    from agsdk_notebook.tables.frame_job import FrameJob

#: The operators whose result is a DataFrame.
_FRAME_OPERATORS = ("each", "match", "dedupe", "rank")
_TURN_OPTIONS = ("code", "cells", "raw", "keep", "over")
_CONFLICTING_OPTIONS = {
    "each": (*_TURN_OPTIONS, "match", "dedupe", "rank"),
    "match": (*_TURN_OPTIONS, "schema", "attach", "dedupe", "rank"),
    "dedupe": (*_TURN_OPTIONS, "schema", "attach", "rank"),
    "rank": (*_TURN_OPTIONS, "schema", "attach"),
    "code": ("schema", "background"),
    "keep": ("background",),
}


def run_magic(session: Session, options: argparse.Namespace, body: str | None) -> object:
    """Run a `%%agent` cell, and return the value to display, or None."""
    output_variable = None
    if options.out is not None and not options.preview:
        # An operator's table is an input of the cell, like a {{…}} placeholder in the body.
        references = " {{".join([body or "", *_get_table_variables(options)])
        output_variable = OutputVariable(session.notebook.output_variables, options.out, references)
    return run_blocking(_run_prompt(session, options, (body or "").removesuffix("\n"), output_variable))


async def _run_prompt(
    session: Session, options: argparse.Namespace, prompt: str, output_variable: OutputVariable | None
) -> object:
    _validate_options(options)
    chat = session.get_chat(options.chat)
    variables = session.notebook.shell.user_ns
    schema = options.schema and resolve_schema(variables, options.schema)
    table = options.over and resolve_variable(session, options.over, "--over")
    if options.over and table is None:
        raise InputError(f"--over {options.over} is None. Pass a DataFrame, a Series or a list.")
    common_options: Any = {
        "model": options.model,
        "attach": options.attach,
        "schema": schema,
        "again": options.again,
        **{name: value for name in table_options.FLAGS if (value := getattr(options, name)) is not None},
    }
    ask_options: AskOptions = common_options | {
        "over": table,
        "cells": options.cells,
        "raw": options.raw,
        "append": options.append,
        "code": options.code,
    }
    job = _create_frame_job(session, options, prompt, common_options)
    if options.preview:
        print(strip_control_codes(await job.build_preview() if job else chat.preview(prompt, **ask_options)))
        return None

    run = job.start(chat) if job else chat.start(prompt, **ask_options)
    if output_variable:
        output_variable.bind_run(run, typed=bool(job or options.schema), schema_name=options.schema, schema=schema)
    if options.background and session.has_widgets:
        run.turn.is_background = True
        session.show_run(run)
        return None
    if options.background:
        print("--background is not supported in a terminal, so this turn runs in the foreground.")
    turn = await session.show_run(run)
    if options.code:
        session.insert_code(turn, again=options.again)
    if options.keep:
        await session.keep(chat=options.chat)
    return turn.value if job and not options.out else None


def _create_frame_job(session: Session, options: argparse.Namespace, prompt: str, keywords: Any) -> "FrameJob | None":
    """Return the job of the cell's operator, or None if the cell is a turn."""
    operator = next((name for name in _FRAME_OPERATORS if getattr(options, name)), None)
    if operator is None:
        return None
    if options.each:
        tables = [resolve_each_table(session.notebook.shell.user_ns, options.each)]
    else:
        keywords = {name: value for name, value in keywords.items() if name not in ("attach", "schema")}
        if options.embed:
            keywords["embed"] = resolve_variable(session, options.embed, "--embed")
        tables = [resolve_variable(session, name, f"--{operator}") for name in _get_table_arguments(options)]
    return session.get_chat(options.chat).create_table_job(operator, tables, prompt, **keywords)


def _get_table_arguments(options: argparse.Namespace) -> list[str]:
    return list(filter(None, options.match or [options.each, options.over, options.dedupe, options.rank]))


def _get_table_variables(options: argparse.Namespace) -> list[str]:
    """Return the names of the variables that hold the operator's tables and its ground truth."""
    arguments = _get_table_arguments(options)
    _, truth_source = table_options.split_truth(options.truth or "")
    if "." in truth_source or "[" in truth_source:  # A bare name may be a column.
        arguments.append(truth_source)
    return [re.split(r"\W", argument)[0] for argument in arguments if not is_path_argument(argument)]


def _validate_options(options: argparse.Namespace) -> None:
    """Raise `InputError` if `options` holds an invalid combination."""
    for name, value in vars(options).items():
        if value == "":  # An empty `--each` would otherwise run the cell as a turn.
            raise InputError(f"{table_options.format_flag(name)} is empty. Give it a value, or remove the option.")
    for name, conflicts in _CONFLICTING_OPTIONS.items():
        for conflict in conflicts:
            if getattr(options, name) and getattr(options, conflict):
                raise InputError(f"--{name} cannot be combined with --{conflict}. Remove one of them.")
    if options.out and options.out in _get_table_variables(options):
        raise InputError(f"-o {options.out} would overwrite the input data with the answers. Choose another name.")
    for name in _FRAME_OPERATORS:
        if getattr(options, name) and options.background and not options.out:
            raise InputError(f"--{name} with --background requires -o VAR to store the result.")
