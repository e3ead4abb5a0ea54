"""The stable import path of `secret_of`, used by the `curl` commands that we print and that users have saved."""

from agsdk_notebook.triggers.config_file import secret_of

__all__ = ["secret_of"]
