"""The import of scikit-learn and SciPy, which only the `tables` extra installs."""

import importlib
from types import ModuleType

from agsdk_notebook.errors import InputError

INSTALL_INSTRUCTION = 'run `pip install ".[tables]"` in the agsdk-notebook directory.'


def import_extra(module_name: str, feature: str) -> ModuleType:
    """Return the module `module_name`. Raise an `InputError` that names `feature` if it is not installed."""
    try:
        return importlib.import_module(module_name)
    except ImportError:
        raise InputError(f"{feature} needs scikit-learn and SciPy: {INSTALL_INSTRUCTION}") from None
