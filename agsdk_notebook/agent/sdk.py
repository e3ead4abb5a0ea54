"""Imports from the Antigravity SDK, isolation of its logging, and mapping of its failures to `ModelError`."""

import logging
import sys

from agsdk_notebook.errors import ModelError
from agsdk_notebook.lazy_imports import defer_import
from agsdk_notebook.redaction import RedactFunction
from agsdk_notebook.text import to_single_line

# Importing google.genai.types takes twice as long as the rest of the SDK. The SDK needs it only to read
# function signatures, which `Tool` does instead.
with defer_import("google.genai", "types"):
    from google.antigravity import models, types
    from google.antigravity.connections.connection import AgentConfig, Connection, DebugConfig
    from google.antigravity.conversation.conversation import Conversation
    from google.antigravity.hooks import hooks, policy
    from google.antigravity.hooks.hook_runner import HookRunner
    from google.antigravity.tools.tool_context import ToolContext
    from google.antigravity.triggers.trigger_runner import TriggerRunner

__all__ = [
    "AgentConfig",
    "Connection",
    "Conversation",
    "DebugConfig",
    "HookRunner",
    "ToolContext",
    "TriggerRunner",
    "hooks",
    "models",
    "policy",
    "types",
]


class _LoggingProxy:
    """A proxy for the `logging` module in the SDK, whose calls to `logging.info` would configure the root logger."""

    logger = logging.getLogger("google.antigravity")

    def __getattr__(self, name: str) -> object:
        return getattr(self.logger if name in ("debug", "info", "warning", "error", "exception") else logging, name)


_LoggingProxy.logger.addHandler(logging.NullHandler())
for _name, _module in list(sys.modules.items()):
    if _name.startswith("google.antigravity") and getattr(_module, "logging", None) is logging:
        vars(_module)["logging"] = _LoggingProxy()


def check_stop_reason(response: types.ChatResponse) -> None:
    """Raise `ModelError` if the runtime ended `response` early."""
    if response.stop_reason != types.StopReason.UNSPECIFIED:
        reason = response.stop_reason.name
        remedy = "Check the account's quota" if reason == "QUOTA_EXHAUSTED" else "Increase the limit in budget_config"
        error = ModelError(f"The runtime ended the turn: {reason}. {remedy}.")
        error.stop_reason = reason
        raise error


def map_runtime_error(error: BaseException, redact: RedactFunction) -> ModelError:
    """Return a retryable `ModelError` for `error`, without secrets or the runtime's stderr."""
    cause = to_single_line(redact(str(error).partition("Harness stderr")[0]), 300).rstrip(".")
    return ModelError(
        f"The agent's runtime stopped: {cause or type(error).__name__}. Run the cell again.", retryable=True
    )
