"""The `run_python` tool, which executes the model's code in the user's namespace and displays it like a cell.

The text of the tool's result is part of cache keys: do not reword it.
"""

import ast
import contextlib
import contextvars
import dis
import hashlib
import inspect
import linecache
import os
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from agsdk_notebook.agent.tool import FormattedResult, ToolCallContext
from agsdk_notebook.agent.tool_registry import RUN_PYTHON
from agsdk_notebook.codegen import wrap_failed_code
from agsdk_notebook.credentials import Credentials
from agsdk_notebook.notebook import output_capture
from agsdk_notebook.notebook.execution_tracker import get_execution_tracker
from agsdk_notebook.notebook.executor import KernelExecutor, flush_figures
from agsdk_notebook.notebook.output_capture import FileDescriptorCapture
from agsdk_notebook.output_buffer import EndlessOutput, OutputBuffer, remove_overwritten_text
from agsdk_notebook.redaction import Redactor
from agsdk_notebook.text import strip_memory_addresses
from agsdk_notebook.tracebacks import format_traceback, to_legacy_traceback
from agsdk_notebook.values import cell_outputs
from agsdk_notebook.values.describe import describe_value
from agsdk_notebook.values.key_normalization import normalize_output
from agsdk_notebook.values.media import is_library_instance
from agsdk_notebook.values.print_options import use_default_print_options
from agsdk_notebook.values.render_context import RenderContext


class PythonRunner:
    def __init__(
        self, shell: InteractiveShell, credentials: Credentials, executor: KernelExecutor, directory: Path
    ) -> None:
        self._directory = directory
        self._shell = shell
        self._credentials = credentials
        self._executor = executor

    # The docstring and the parameter name `code` are sent to the model.
    async def run_python(self, caller: ToolCallContext, code: str) -> FormattedResult:
        """Run Python in the user's live notebook kernel, with their variables. You get what it prints and
        displays, its plots and the value of its last line. The user may be asked to approve each call."""
        output = output_capture.get_capture_buffer() or OutputBuffer()
        try:
            value = await self._execute_with_capture(code, output)
        except (Exception, SystemExit, EndlessOutput) as error:
            redactor = self._build_redactor(code)
            context = RenderContext(RUN_PYTHON, redactor)
            output_text = _format_buffer(output, context)
            traceback = redactor(format_traceback(error, context.add_omission))
            redactor.report(caller.turn.add_note)
            return FormattedResult(
                output_text + traceback,
                omissions=context.omissions,
                key_text=normalize_output(output_text + traceback, self._directory),
                legacy_text=strip_memory_addresses(output_text) + to_legacy_traceback(traceback),
                is_error=True,
            )
        output.equivalent_code = code.strip("\n")
        flush_figures()
        redactor = self._build_redactor(code)
        context = RenderContext(RUN_PYTHON, redactor)
        output_text = _format_buffer(output, context)
        value_text = ""
        plots = cell_outputs.extract_images(output.outputs, "plot")
        if value is not None and not (plots and _is_plot_object(value)):
            description = describe_value("result", value, redactor.with_secrets_in({"result": value}))
            context.merge_omissions(description.omissions)
            value_text = description.text if description.is_inline else f"{description.title}:\n{description.text}"
            plots += description.attachments
            images = {
                attachment.mime_type: attachment.base64_data
                for attachment in description.attachments
                if attachment.mime_type in cell_outputs.IMAGE_MIME_TYPES
            }
            if not code.rstrip().endswith(";"):
                self._display_result(value, images, output)
        redactor.report(caller.turn.add_note)
        media, omission_marker = cell_outputs.limit_images(plots, context)

        def complete_text(text: str) -> str:
            return (text.strip("\n") or ("(a plot)" if plots else "(no output)")) + omission_marker

        return FormattedResult(
            complete_text(output_text + value_text),
            media,
            omissions=context.omissions,
            key_text=complete_text(normalize_output(output_text + value_text, self._directory)),
            legacy_text=complete_text(strip_memory_addresses(output_text) + value_text),
        )

    def _build_redactor(self, code: str) -> Redactor:
        """Return a redactor for the output of `code`. Call it after `code` has run, which may load a secret."""
        redactor = self._credentials.get_redactor()
        return redactor.with_secrets_in(self._shell.user_ns, sources=[code]).with_output_search()

    async def _execute_with_capture(self, code: str, output: OutputBuffer) -> object:
        """Execute `code` with the default print options and, on POSIX, with file descriptors 1 and 2 captured."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._use_default_print_options())
            # An interrupt may precede the coroutine's first step. Closing it avoids the "never awaited" warning.
            coroutine = stack.enter_context(contextlib.closing(_execute_code(self._shell, code, output)))
            if os.name != "posix":
                return await coroutine
            fd_capture = stack.enter_context(contextlib.closing(FileDescriptorCapture(output)))
            with output_capture.capture_output(output, fd_capture.drain):
                return await self._executor.await_interruptible(coroutine, fd_capture.redirect_descriptors)

    @contextlib.contextmanager
    def _use_default_print_options(self) -> Iterator[None]:
        """Apply the default print options, and pass on to later cells each context variable that the block sets.

        NumPy and `decimal` keep their settings in context variables, and a turn's task has its own context.
        """
        changed_variables = []
        try:
            with use_default_print_options():
                initial_values = contextvars.copy_context()
                try:
                    yield
                finally:
                    changed_variables = [
                        variable
                        for variable, value in contextvars.copy_context().items()
                        if variable not in initial_values or initial_values[variable] is not value
                    ]
        finally:
            pending_values = get_execution_tracker(self._shell).pending_context_values
            pending_values.update((variable, variable.get()) for variable in changed_variables)

    def _display_result(self, value: object, images: dict[str, str], output: OutputBuffer) -> None:
        assert self._shell.display_formatter
        data, metadata = self._shell.display_formatter.format(value)
        if data:  # `data` is empty if `value` displayed itself through `_ipython_display_`.
            output.display(images | data, metadata, is_result=True)


def _format_buffer(buffer: OutputBuffer, context: RenderContext) -> str:
    """Return the text of the outputs in `buffer`. They stay in order, unless a progress bar is spread over them."""
    cell_outputs.add_buffer_omissions(buffer, context)
    outputs = buffer.outputs
    stderr_text = "".join(output["text"] for output in outputs if output.get("name") == "stderr")
    has_progress_bar = remove_overwritten_text(stderr_text) != stderr_text
    return cell_outputs.format_outputs(cell_outputs.merge_streams(outputs) if has_progress_bar else outputs, context)


def _is_plot_object(value: object) -> bool:
    """Return whether `value` is a plotting call's return value, such as the array of axes from `df.hist()`."""
    if is_library_instance(value, "numpy", "ndarray"):
        return any(map(_is_plot_object, value.flat[:1]))  # type: ignore[attr-defined]
    type_name = str(type(value))
    if isinstance(value, list | tuple | dict) and "matplotlib" not in type_name:
        items = list(value.values() if isinstance(value, dict) else value)
        return any(map(_is_plot_object, items[:3]))
    return "matplotlib" in type_name or "seaborn" in type_name


async def _execute_code(shell: InteractiveShell, code: str, output: OutputBuffer) -> object:
    """Execute `code` statement by statement, and return the value of a final expression.

    `output.equivalent_code` tracks the statements that have taken effect. `shell.run_cell` is unsuitable: it would
    increment the execution count, fill `Out`, and publish an error into the user's cell.
    """
    source = shell.transform_cell(code)
    file_name = f"<agent-{hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[file_name] = (len(source), None, source.splitlines(keepends=True), file_name)
    statements = ast.parse(source, file_name).body
    trees_and_modes: list[tuple[Any, str]] = [(ast.Module([statement], []), "exec") for statement in statements]
    if statements and isinstance(last_statement := statements[-1], ast.Expr):
        trees_and_modes[-1] = (ast.Expression(last_statement.value), "eval")
    code_objects = [compile(tree, file_name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT) for tree, mode in trees_and_modes]
    value = None
    for statement, code_object in zip(statements, code_objects, strict=True):
        try:
            value = eval(code_object, shell.user_global_ns, shell.user_ns)
            if code_object.co_flags & inspect.CO_COROUTINE:
                value = await value
        except Exception as error:
            if has_possible_side_effects(statement, code_object, error):
                wrapped_statement = wrap_failed_code(ast.unparse(statement))
                output.equivalent_code = f"{output.equivalent_code}\n{wrapped_statement}".lstrip("\n")
            raise
        # `end_col_offset` counts UTF-8 bytes.
        *earlier_lines, last_line = source.encode().split(b"\n")[: statement.end_lineno]
        output.equivalent_code = b"\n".join([*earlier_lines, last_line[: statement.end_col_offset]]).decode()
    return value


def has_possible_side_effects(statement: ast.stmt, code: CodeType, error: Exception) -> bool:
    """Return whether `statement`, compiled as `code`, may have changed state before it raised `error`.

    That is assumed once it has entered its own body or a function that the notebook defines.
    """
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_code is not code:
        traceback = traceback.tb_next
    if traceback is None:
        return False
    namespace = traceback.tb_frame.f_globals
    if _has_entered_body(statement, code, traceback.tb_lasti):
        return True
    while traceback := traceback.tb_next:
        frame = traceback.tb_frame
        # The names of lambdas and comprehensions start with "<".
        if frame.f_globals is namespace and not frame.f_code.co_name.startswith("<"):
            return True
    return False


def _has_entered_body(statement: ast.stmt, code: CodeType, error_offset: int) -> bool:
    """Return whether a compound `statement` got past its header before the bytecode at `error_offset` raised.

    The error's line number cannot tell, because a loop and a `with` both return to their first line.
    """
    nested_statements = (node for node in ast.walk(statement) if isinstance(node, ast.stmt) and node is not statement)
    body_start = next(nested_statements, None)
    if body_start is None or isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return False
    for instruction in dis.get_instructions(code):
        positions = instruction.positions
        start = (positions.lineno or 0, positions.col_offset or 0) if positions else (0, 0)
        if instruction.is_jump_target or start >= (body_start.lineno, body_start.col_offset):
            return instruction.offset <= error_offset
    return True
