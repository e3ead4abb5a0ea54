"""`set_key` and `%agent key`: API keys that the process keeps in memory."""

import re

from agsdk_notebook.agent.workspace import process_state
from agsdk_notebook.errors import InputError
from agsdk_notebook.providers.catalog import SERVICES


def get_key_variable(provider: str) -> str:
    """Return the name of the API key variable of `provider`, which may itself be such a name."""
    key_variables = {name: service.key_variables[0] for name, service in SERVICES.items() if service.key_variables}
    if provider not in key_variables and not re.fullmatch(r"[A-Z][A-Z0-9]*(_[A-Z0-9]+)+|[A-Z]+", provider):
        # The message omits the value of `provider`, because the user may have passed the key there.
        raise InputError(
            f"provider must be one of {', '.join(key_variables)}, or an upper-case variable name. "
            "The key itself is entered separately."
        )
    return key_variables.get(provider, provider)


def set_key(provider: str, key: str) -> None:
    """Set an API key for this process. It is kept in memory and never written to disk.

    Args:
        provider: A provider such as "openai", or the name of a key variable.
        key: The API key.

    Raises:
        InputError: `key` is blank, or `provider` is neither a known provider nor an upper-case name.
    """
    if not key.strip():
        raise InputError("The key is empty, so nothing changed. Try again and paste it.")
    process_state.get_workspace().credentials.set_key(get_key_variable(provider), key)
