"""An AI agent in your notebook: `%load_ext agsdk_notebook`, then `%%agent`."""

import importlib
import logging
import sys
from typing import TYPE_CHECKING, Any

from agsdk_notebook.errors import (
    AgentError,
    BudgetError,
    InputError,
    ModelError,
    NotRecordedError,
    PageError,
    StoppedError,
    StoreError,
    TriggerError,
)

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from agsdk_notebook.agent.api_keys import set_key
    from agsdk_notebook.chat.chat import Chat
    from agsdk_notebook.chat.dataframes import history_frame, usage_frame
    from agsdk_notebook.commands.freeze import freeze
    from agsdk_notebook.commands.run import run_notebook
    from agsdk_notebook.providers.quotes import Quote
    from agsdk_notebook.runtime.sdk_models import sdk_models
    from agsdk_notebook.sessions import current, session, show
    from agsdk_notebook.synchronous import run_sync
    from agsdk_notebook.tables.evaluation.comparison import compare
    from agsdk_notebook.tables.evaluation.score import evaluate
    from agsdk_notebook.tables.evaluation.shares import estimate_shares
    from agsdk_notebook.turn import Turn
    from agsdk_notebook.values.omissions import OmissionWarning

__all__ = [
    "AgentError",
    "BudgetError",
    "Chat",
    "InputError",
    "ModelError",
    "NotRecordedError",
    "OmissionWarning",
    "PageError",
    "Quote",
    "StoppedError",
    "StoreError",
    "TriggerError",
    "Turn",
    "compare",
    "current",
    "estimate_shares",
    "evaluate",
    "freeze",
    "history_frame",
    "run_notebook",
    "run_sync",
    "sdk_models",
    "session",
    "set_key",
    "show",
    "usage_frame",
]

#: The module of each public name that is not in `sessions`. Importing on first use keeps `%load_ext` fast.
_MODULE_BY_NAME = {
    "set_key": "agent.api_keys",
    "sdk_models": "runtime.sdk_models",
    "Chat": "chat.chat",
    "Quote": "providers.quotes",
    "Turn": "turn",
    "OmissionWarning": "values.omissions",
    "freeze": "commands.freeze",
    "run_notebook": "commands.run",
    "run_sync": "synchronous",
    "compare": "tables.evaluation.comparison",
    "estimate_shares": "tables.evaluation.shares",
    "evaluate": "tables.evaluation.score",
    "history_frame": "chat.dataframes",
    "usage_frame": "chat.dataframes",
}

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    """Import and return the public object `name`."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if "IPython" in sys.modules and sys.modules["IPython"].get_ipython():
        # Create the notebook's session first, so that a Chat() uses its workspace.
        importlib.import_module(f"{__name__}.magics.preload").get_session()
    module_name = _MODULE_BY_NAME.get(name, "sessions")
    return getattr(importlib.import_module(f"{__name__}.{module_name}"), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Register the magics in `shell`. IPython calls this for `%load_ext agsdk_notebook`."""
    importlib.import_module(f"{__name__}.magics").register_magics(shell)
