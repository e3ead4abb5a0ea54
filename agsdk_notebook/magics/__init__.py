"""The IPython magics, which parse their arguments, call the session and display the result.

Importing this package loads no slow dependency: each handler module is imported on first use.
"""

import functools
import importlib
from collections.abc import Callable

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import no_var_expand

from agsdk_notebook.magics import completion, input_transformer, parsers, preload
from agsdk_notebook.notebook import execution_tracker


def register_magics(shell: InteractiveShell) -> None:
    """Register the magics, their input transformer and their completer with `shell`. Safe to call repeatedly."""
    execution_tracker.get_execution_tracker(shell)  # Starts recording cell executions.
    for name, magic_kind, module_name, get_parser in [
        ("agent", "cell", "agent_cell", parsers.get_agent_cell_parser),
        ("agent", "line", "agent_line", parsers.get_agent_line_parser),
        ("trigger", "line_cell", "trigger", parsers.get_trigger_parser),
    ]:
        shell.register_magic_function(_create_magic(module_name, get_parser), magic_kind, name)
    if input_transformer.transform_magic_input not in shell.input_transformers_cleanup:
        shell.input_transformers_cleanup.insert(0, input_transformer.transform_magic_input)
        shell.Completer.custom_matchers.append(completion.complete_magic)
    preload.start_preload()


def _create_magic(module_name: str, get_parser: Callable[[], parsers.MagicParser]) -> Callable[..., object]:
    """Return a magic function that calls `run_magic` in `module_name`, and has the docstring of `get_parser`."""

    @no_var_expand
    @functools.wraps(get_parser, assigned=("__doc__",))
    def run_magic(line: str, cell: str | None = None) -> object:
        session = preload.get_session()
        handler = importlib.import_module(f"{__name__}.{module_name}")
        options = get_parser().parse_line(line)
        return None if options is None else handler.run_magic(session, options, cell)

    return run_magic
