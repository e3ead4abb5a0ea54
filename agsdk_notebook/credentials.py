"""Lookup of API keys and settings in memory, the environment and `.env`, and the registry of secrets to redact."""

import copy
import functools
import io
import os
import time
from collections import ChainMap
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import dotenv

from agsdk_notebook.errors import InputError
from agsdk_notebook.redaction import Redactor
from agsdk_notebook.secret_detection import find_in_variable, is_distinctive
from agsdk_notebook.text import decode_bytes

_REDACTOR_TTL_SECONDS = 1


@dataclass
class _SecretRegistry:
    """The registered secrets and the cached redactor, which every `with_keys` copy shares."""

    names_by_secret: dict[str, str] = field(default_factory=dict)
    variable_names: set[str] = field(default_factory=set)
    #: The variables and secrets from which `redactor` was built.
    redactor_inputs: object = None
    redactor: Redactor = field(default_factory=Redactor)
    #: The `time.monotonic()` value after which `Credentials.redact` rereads the environment.
    expires_at: float = 0


class Credentials:
    """Reads keys and settings, and redacts the secrets among them."""

    def __init__(self, directory: Path, in_memory_keys: MutableMapping[str, str] | None = None) -> None:
        """Use the nearest `.env` in `directory` or its parents. `in_memory_keys` maps variable names to keys."""
        self.directory = directory
        self._env_file_candidates = [parent / ".env" for parent in (directory, *directory.parents)]
        self._in_memory_keys = {} if in_memory_keys is None else in_memory_keys
        self._registry = _SecretRegistry()

    def with_keys(self, keys: dict[str, str]) -> Self:
        """Return a copy in which one chat's `keys` take precedence."""
        credentials = copy.copy(self)
        credentials._in_memory_keys = ChainMap(keys, self._in_memory_keys)
        return credentials

    def set_key(self, variable: str, key: str) -> None:
        """Keep `key` in memory as the value of `variable`, and register it as a secret."""
        self._in_memory_keys[variable] = self.register_secret(key.strip(), variable)

    def get_in_memory_key(self, variable: str) -> str | None:
        return self._in_memory_keys.get(variable)

    def register_secret(self, secret: str, name: str = "a key in use") -> str:
        """Redact `secret` from now on, report it as `name`, and return it."""
        if secret not in self._registry.names_by_secret:
            self._registry.names_by_secret[secret] = name
            self._registry.expires_at = 0
        return secret

    def register_secret_variables(self, names: Iterable[str]) -> None:
        """Redact the current and future values of the variables in `names`."""
        self._registry.variable_names = self._registry.variable_names.union(names)
        self._registry.expires_at = 0

    def get_variable(self, variable: str) -> str | None:
        """Return the value of `variable` from memory, the environment or `.env`, in that order, or None."""
        value = self._in_memory_keys.get(variable) or os.environ.get(variable) or self._read_env_file().get(variable)
        return (value or "").strip() or None

    def find_env_file(self, variable: str) -> Path | None:
        """Return the path of `.env` if it holds the effective value of `variable`, or else None."""
        file_value = (self._read_env_file().get(variable) or "").strip()
        return self._find_env_path() if file_value == self.get_variable(variable) else None

    def find_key(self, *variables: str) -> str | None:
        """Return the value of the first of `variables` that is set, and register it as a secret."""
        for variable in variables:
            if key := self.get_variable(variable):
                return self.register_secret(key, variable)
        return None

    def get_redactor(self) -> Redactor:
        """Return a redactor for every secret that is known now, with an empty report."""
        try:
            file_variables = self._read_env_file()
        except InputError:  # No key can have come from an unreadable file.
            file_variables = {}
        registry = self._registry
        variables = [*file_variables.items(), *os.environ.items()]
        registered_secrets = [(value, name) for name, value in self._in_memory_keys.items()]
        for name, value in [*variables, *self._in_memory_keys.items()]:
            if value and name in registry.variable_names:
                # The token of a header value such as "Bearer TOKEN" may also appear alone.
                registered_secrets += [(value.strip(), name), (value.strip().rpartition(" ")[2], name)]
        registered_secrets += registry.names_by_secret.items()
        if (variables, registered_secrets) != registry.redactor_inputs:
            secrets = [secret for name, value in variables for secret in find_in_variable(name, (value or "").strip())]
            secrets += [(value, name) for value, name in registered_secrets if is_distinctive(value)]
            registry.redactor = Redactor(secrets)
            registry.redactor_inputs = (variables, registered_secrets)
        registry.expires_at = time.monotonic() + _REDACTOR_TTL_SECONDS
        return registry.redactor.with_empty_report()

    def redact(self, text: str) -> str:
        """Return `text` without the known secrets, on a hot path.

        The environment and `.env` are cached for _REDACTOR_TTL_SECONDS. A registered secret applies immediately.
        """
        redactor = self._registry.redactor if time.monotonic() < self._registry.expires_at else self.get_redactor()
        return redactor(text)

    def redact_partial(self, text: str, *, max_visible_prefix: int = 3) -> str:
        """Redact streaming `text`, and drop a trailing prefix of a secret that is longer than `max_visible_prefix`."""
        text = self.redact(text)
        prefix_starts = (
            start
            for secret in self._registry.redactor.secrets
            for start in range(max(len(text) - len(secret), 0), len(text) - max_visible_prefix)
            if text[start] == secret[0] and secret.startswith(text[start:])
        )
        return text[: min(prefix_starts, default=len(text))]

    def _read_env_file(self) -> dict[str, str | None]:
        path = self._find_env_path()
        return _parse_env_file(path, path.stat().st_mtime_ns) if path else {}

    def _find_env_path(self) -> Path | None:
        # Path.is_file raises PermissionError in a directory without search permission.
        return next(filter(os.path.isfile, self._env_file_candidates), None)


@functools.lru_cache(maxsize=8)
def _parse_env_file(path: Path, _modified_ns: int) -> dict[str, str | None]:
    """Return the variables in `path`, or raise `InputError`. `_modified_ns` is only part of the cache key."""
    try:
        text, _ = decode_bytes(path.read_bytes())
        return dotenv.dotenv_values(stream=io.StringIO(text, newline=None), interpolate=False)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Save it as UTF-8 and make it readable.") from None
