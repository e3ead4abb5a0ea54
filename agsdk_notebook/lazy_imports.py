"""Deferral of a slow import that a dependency makes for a feature that this package does not use."""

import contextlib
import importlib
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def defer_import(package: str, module: str = "") -> Iterator[None]:
    """Make `import package` and `from package import module` return proxies, in this thread and `with` block.

    A proxy imports the real module on first attribute access. Any other use of `package` imports it as usual.
    """
    thread = threading.current_thread()

    def remove_proxy() -> None:
        if sys.modules.get(package) is proxy:
            del sys.modules[package]

    class ModuleProxy(ModuleType):
        def __getattr__(self, name: str) -> Any:
            if sys.modules.get(package) is self and threading.current_thread() is thread:
                if name == module:
                    return ModuleProxy(f"{package}.{module}")
                if name.startswith("__"):  # The import system probes attributes such as __path__.
                    raise AttributeError(name)
            remove_proxy()
            return getattr(importlib.import_module(self.__name__), name)

    proxy = ModuleProxy(package)
    sys.modules.setdefault(package, proxy)
    try:
        yield
    finally:
        remove_proxy()
