"""Type checks and number conversion for the arguments of the Python API."""

import functools
import inspect
import numbers
import os
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar

from agsdk_notebook.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")

#: For each annotation that is checked, the type that it accepts and its description.
_TYPES_BY_ANNOTATION: dict[object, tuple[Any, str]] = {
    str: (str, "a string"),
    int: (numbers.Real, "a number"),
    float: (numbers.Real, "a number"),
    Path: (os.PathLike, "a path"),
    Sequence[str]: (Iterable, "a list of strings"),
    NoneType: (NoneType, "None"),
}


def convert_number(value: Any) -> Any:
    """Return a number of any library, such as NumPy, as an `int` or a `float`. Return other values unchanged."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def convert_whole_number(value: Any) -> Any:
    """Return what `convert_number` does, but an `int` for a float with no fractional part."""
    number = convert_number(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


def check_types(arguments: Mapping[str, object], annotations: Mapping[str, object]) -> None:
    """Raise `InputError` for an argument that contradicts its annotation, if that consists of basic types.

    The message omits the value, which may be a secret.
    """
    for name, value in arguments.items():
        annotation = annotations.get(name)
        members = typing.get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
        if all(member in _TYPES_BY_ANNOTATION for member in members):
            descriptions = dict(_TYPES_BY_ANNOTATION[member] for member in members)
            if not isinstance(value, tuple(descriptions)):
                raise InputError(f"{name} must be {' or '.join(descriptions.values())}, got {type(value).__name__}.")


def check_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """Return `function` with `check_types` applied to the arguments of each call."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call_with_check(*args: P.args, **kwargs: P.kwargs) -> T:
        check_types(signature.bind(*args, **kwargs).arguments, function.__annotations__)
        return function(*args, **kwargs)

    return call_with_check
