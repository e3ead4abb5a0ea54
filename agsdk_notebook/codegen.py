"""Helpers that generate the plain Python which replaces a turn's tool calls in a notebook."""

import ast


def wrap_failed_code(code: str) -> str:
    """Wrap `code`, which raised partway, so that a rerun repeats its side effects and suppresses the exception.

    The wrapped code raises `RuntimeError` if `code` succeeds, because a later cell may repeat the same work.
    """
    handler = ast.ExceptHandler(ast.Name("Exception"), None, [ast.Pass()])
    # The generated code is stored in notebook metadata, so its wording must not change.
    on_success = ast.parse(
        "raise RuntimeError('This used to fail, so a cell below may do its work again. Delete one.')"
    )
    try_statement = ast.unparse(ast.Try(ast.parse(code).body, [handler], on_success.body, []))
    return f"# This failed part of the way. What it had done by then is needed below.\n{try_statement}"


def is_literal(value: object) -> bool:
    """Return whether `repr(value)` is a Python literal that evaluates to `value`."""
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError):
        return False
