"""Default print options for NumPy and pandas, so that the user's display settings do not change what a model reads."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

_NUMPY_DEFAULTS: dict[str, Any] = {
    "precision": 8,
    "threshold": 1000,
    "edgeitems": 3,
    "linewidth": 75,
    "suppress": False,
    "nanstr": "nan",
    "infstr": "inf",
    "sign": "-",
    "formatter": None,
    "floatmode": "maxprec",
    "legacy": False,
}
_PANDAS_DEFAULTS: dict[str, Any] = {
    "precision": 6,
    "float_format": None,
    "chop_threshold": None,
    "max_rows": 60,
    "min_rows": 10,
    "max_columns": 20,
    "max_colwidth": 50,
    "max_seq_items": 100,
    "width": 80,
    "expand_frame_repr": True,
    "show_dimensions": "truncate",
    "large_repr": "truncate",
    "max_info_columns": 100,
    "multi_sparse": True,
}


@contextlib.contextmanager
def use_default_print_options() -> Iterator[None]:
    """Apply the default options within the block. An option that the block itself changes is not restored."""
    with contextlib.ExitStack() as stack:
        # Test for an attribute, because another thread may still be importing the module.
        if hasattr(sys.modules.get("numpy"), "get_printoptions"):
            stack.enter_context(_use_defaults(_NUMPY_DEFAULTS, _get_numpy_options, _set_numpy_options))
        if hasattr(sys.modules.get("pandas"), "DataFrame"):
            stack.enter_context(_use_defaults(_PANDAS_DEFAULTS, _get_pandas_options, _set_pandas_options))
        yield


@contextlib.contextmanager
def _use_defaults(defaults: dict[str, Any], get_options: Any, set_options: Any) -> Iterator[None]:
    user_options = {name: value for name, value in get_options().items() if value != defaults[name]}
    if user_options:
        set_options({name: defaults[name] for name in user_options})
    try:
        yield
    finally:
        if user_options:
            current = get_options()
            set_options({name: value for name, value in user_options.items() if current[name] == defaults[name]})


def _get_numpy_options() -> dict[str, Any]:
    options = sys.modules["numpy"].get_printoptions()
    return {name: options[name] for name in _NUMPY_DEFAULTS}


def _set_numpy_options(options: dict[str, Any]) -> None:
    # Pass every option, because `set_printoptions` resets `formatter` if it is omitted.
    sys.modules["numpy"].set_printoptions(**_get_numpy_options() | options)


def _get_pandas_options() -> dict[str, Any]:
    return {name: sys.modules["pandas"].get_option(f"display.{name}") for name in _PANDAS_DEFAULTS}


def _set_pandas_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        sys.modules["pandas"].set_option(f"display.{name}", value)
