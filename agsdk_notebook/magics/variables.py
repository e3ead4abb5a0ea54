"""Resolution of the magic options whose value is the name of a notebook variable, or a type expression."""

import ast
import builtins
import re
import typing
from collections import ChainMap
from pathlib import Path
from typing import Any

from agsdk_notebook.errors import InputError
from agsdk_notebook.providers.quotes import Quote
from agsdk_notebook.sessions import Session
from agsdk_notebook.template import Template

#: The names that a type expression may use without an import.
_DEFAULT_TYPE_NAMES = {"Literal": typing.Literal, "Optional": typing.Optional, "Union": typing.Union, "Quote": Quote}


def resolve_variable(session: Session, name: str, option: str) -> Any:
    """Return the value of `name` in the notebook. Raise as `_resolve_name` does."""
    return _resolve_name(session.notebook.shell.user_ns, name, option)


def _resolve_name(variables: dict[str, Any], name: str, option: str) -> Any:
    """Return the value of `name`, which has the syntax of a `{{…}}` placeholder without the braces.

    Raises:
        InputError: If `name` is invalid or undefined. The message starts with `option`.
    """
    try:
        template = Template("{{" + name + "}}")
        if len(template.placeholders) != 1 or template.render(lambda _: ""):
            raise InputError(f"{name!r} is not a variable name. Assign the value to a variable, and pass its name.")
        return template.placeholders[0].resolve(ChainMap(variables, vars(builtins)))
    except InputError as error:
        # The user typed no braces, so the message must not show any.
        message = str(error).replace("{{", "").replace("}}", "")
        raise InputError(f"{option} {message}") from None


def is_path_argument(argument: str) -> bool:
    """Return whether `argument` has a `/` or a `*` outside a quoted subscript, as opposed to naming a variable."""
    return bool(re.search(r"[/*]", re.sub(r"""\[\s*(["']).*?\1\s*\]""", "", argument)))


def resolve_each_table(variables: dict[str, Any], argument: str) -> Any:
    """Return the value of `--each`: a `Path` for a directory or a glob, and otherwise a variable's value."""
    if is_path_argument(argument):
        return Path(argument)
    if argument not in variables and Path(argument).is_dir():
        raise InputError(f"--each {argument}: there is no such variable. For the directory, write --each {argument}/.")
    return _resolve_name(variables, argument, "--each")


def resolve_schema(variables: dict[str, Any], expression: str) -> Any:
    """Return the value of `--schema`: a variable, or a type expression of names, subscripts, literals and unions.

    Raises:
        InputError: If `expression` has any other syntax, such as a call, or is undefined, invalid or None.
    """
    names = _DEFAULT_TYPE_NAMES | variables

    def evaluate_node(node: ast.expr, in_literal: bool = False) -> Any:
        match node:
            case ast.Constant(value=str()) if not in_literal:  # pydantic would evaluate it as a forward reference.
                raise TypeError("a string is valid only in Literal[…]")
            case ast.Constant() | ast.UnaryOp():
                return ast.literal_eval(node)
            case ast.Tuple(elts=items):
                return tuple(evaluate_node(item, in_literal) for item in items)
            case ast.BinOp(op=ast.BitOr()):
                return typing.Union[evaluate_node(node.left), evaluate_node(node.right)]  # noqa: UP007
            case ast.Subscript() if _is_type(generic_type := evaluate_node(node.value)):
                return generic_type[evaluate_node(node.slice, generic_type is typing.Literal)]
        return _resolve_name(names, ast.get_source_segment(expression, node) or "", "--schema")

    try:
        schema = evaluate_node(ast.parse(expression, mode="eval").body)
    except SyntaxError:  # A placeholder's path, such as `schemas.0`, need not be valid Python.
        schema = _resolve_name(names, expression, "--schema")
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"--schema {expression} is not a valid type ({error}). Write one like list[Item].") from None
    if schema is None:
        raise InputError(f"--schema {expression} is None. Pass a pydantic model, a dataclass or a JSON-schema dict.")
    return schema


def _is_type(value: object) -> bool:
    return isinstance(value, type) or type(value).__module__ in ("typing", "typing_extensions", "types")
