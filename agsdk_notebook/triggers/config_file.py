"""The parser for trigger files: the `triggers` array of a JSON file in Sandstorm's format."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agsdk_notebook.credentials import Credentials
from agsdk_notebook.errors import InputError, suggest_name
from agsdk_notebook.messages import Json
from agsdk_notebook.triggers.definition import TriggerDefinition
from agsdk_notebook.triggers.sources.base import EventSource
from agsdk_notebook.triggers.sources.schedule import CronSource
from agsdk_notebook.triggers.sources.slack_reaction import ReactionSource
from agsdk_notebook.triggers.sources.webhook import WebhookSource, build_shell_substitution

_VARIABLE_PATTERN = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_MAX_FILE_BYTES = 10 * 10**6
_TYPE_NAMES = {str: "a string", bool: "true or false", list: "a list"}


class _UnsetVariableError(InputError):
    def __init__(self, variable_name: str) -> None:
        super().__init__(f"{variable_name} is unset or empty. Set it, or write ${{{variable_name}:-default}}.")
        self.variable_name = variable_name


class _EntryReader:
    """Validates the fields of one entry, and expands their variables."""

    def __init__(self, entry: Json, credentials: Credentials) -> None:
        self._entry = entry
        self.credentials = credentials
        #: The expanded value of each field that has been read.
        self.values: Json = {}
        #: The field that an error message should name.
        self.current_field: str | None = None

    def read_field(self, field: str, expected_type: type = str, *, optional: bool = False) -> Any:
        """Return the expanded value of `field`. Raise InputError if it is missing or not of `expected_type`."""
        self.current_field = field
        value = self._entry.get(field)
        if value is None and not optional:
            raise InputError("it is missing. Add it.")
        if value is not None and not isinstance(value, expected_type):
            raise InputError(f"it must be {_TYPE_NAMES[expected_type]}, got {type(value).__name__}.")
        self.values[field] = _expand_variables(value, self.credentials, is_name=field == "name")
        return self.values[field]


def read_trigger_file(
    path: Path,
    create_definition: Callable[..., TriggerDefinition],
    credentials: Credentials,
    host: str | None,
    port: int | None,
    *,
    require_secrets: bool,
) -> list[TriggerDefinition]:
    """Return a definition for each entry, or raise an InputError that names the first invalid entry.

    A webhook secret whose variable is unset is an error only with `require_secrets`.
    """
    definitions: list[TriggerDefinition] = []
    for entry_number, entry in enumerate(_read_entries(path), 1):
        reader = _EntryReader(entry if isinstance(entry, dict) else {}, credentials)
        redactor = credentials.get_redactor()
        try:
            if not isinstance(entry, dict):
                raise InputError(f"it must be a JSON object, got {type(entry).__name__}.")
            name = reader.read_field("name")
            prompt = redactor(reader.read_field("prompt"))
            source = _create_source(reader, host, port, require_secrets)
            if isinstance(source, WebhookSource):
                # Users save the `curl` command, so it imports the stable path and not this module.
                source.secret_shell_expression = build_shell_substitution(
                    "agsdk_notebook.triggers.file", "secret_of", path.absolute(), name, credentials.directory
                )
            reader.current_field = None
            definitions.append(create_definition(name, source, prompt, entry=(reader.values, host, port)))
            if sum(definition.name == name for definition in definitions) > 1:
                raise InputError("an earlier entry has this name. Rename one.")
        except InputError as error:
            name_label = f" ({reader.values['name']})" if "name" in reader.values else ""
            field_label = f', field "{reader.current_field}"' if reader.current_field else ""
            message = f"{path.name}, trigger {entry_number}{name_label}{field_label}: {error} Nothing was changed."
            raise InputError(redactor(message)) from None
        definitions[-1].config_warnings += redactor.notes
        if ignored_fields := sorted(entry.keys() - reader.values.keys()):
            definitions[-1].config_warnings.append(f"Ignored fields in the trigger file: {', '.join(ignored_fields)}.")
    return definitions


def secret_of(path: str, name: str, directory: str) -> object:
    """Return the secret of the webhook `name` in the trigger file `path`. The search for `.env` starts in `directory`.

    Saved `curl` commands call this function: do not change its name or parameters.
    """
    readers = (_EntryReader(entry, Credentials(Path(directory), {})) for entry in _read_entries(Path(path)))
    return next(reader.read_field("secret").strip() for reader in readers if reader.read_field("name") == name)


def _read_entries(path: Path) -> list[Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise InputError(f"{path.name} is over {_MAX_FILE_BYTES // 10**6} MB. Check that it is a trigger file.")
    try:
        document = json.loads(data)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path.name}, line {error.lineno}, column {error.colno}: {error.msg}. Fix the JSON syntax."
        ) from None
    except UnicodeError as error:
        raise InputError(f"{path.name} is not readable JSON ({error}). Save it as UTF-8.") from None
    except (RecursionError, ValueError):
        raise InputError(
            f"{path.name} has a value that is nested too deeply or has too many digits. Remove it."
        ) from None
    entries = document.get("triggers") if isinstance(document, dict) else None
    if not isinstance(entries, list):
        raise InputError(f'{path.name} has no "triggers" array. Write {{"triggers": [ … ]}}.')
    return entries


def _create_source(reader: _EntryReader, host: str | None, port: int | None, require_secrets: bool) -> EventSource:
    trigger_type = reader.read_field("type")
    if trigger_type == "cron":
        return CronSource(reader.read_field("schedule"), "UTC")
    if trigger_type == "webhook":
        try:
            secret = reader.read_field("secret", optional=True)
            is_open = reader.read_field("open", bool, optional=True)
        except _UnsetVariableError as error:
            if require_secrets:
                raise
            source = WebhookSource(reader.read_field("path"), reader.credentials)
            source.secret_status = f"secret missing: {error.variable_name} is not set"
            reader.values["secret"] = None  # Otherwise the field would be reported as ignored.
            return source
        if secret is not None and (is_open or not secret.strip()):
            reader.current_field = "secret"
            raise InputError('it must not be empty or combined with "open": true. Remove "secret" or "open".')
        return WebhookSource(
            reader.read_field("path"), reader.credentials, secret=secret, open=bool(is_open), host=host, port=port
        )
    if trigger_type == "reaction":
        # Validate the emoji first, so that its error names the "emoji" field and not "channels".
        emoji = ReactionSource(reader.read_field("emoji")).emoji
        return ReactionSource(emoji, reader.read_field("channels", list, optional=True))
    suggestion = suggest_name(trigger_type, ["cron", "webhook", "reaction"])
    raise InputError(f"{trigger_type!r} is unknown.{suggestion} Use cron, webhook or reaction.")


def _expand_variables(value: object, credentials: Credentials, *, is_name: bool = False) -> object:
    """Expand `${VAR}` and `${VAR:-default}` in a string, or in the strings of a list.

    A trigger's name is stored and displayed, so with `is_name` a secret expands to its variable's name.
    """
    if isinstance(value, list):
        return [_expand_variables(item, credentials) if isinstance(item, str) else item for item in value]

    def expand_match(match: re.Match[str]) -> str:
        variable_name, default = match.groups()
        replacement = credentials.get_variable(variable_name) or default
        if replacement is None:
            raise _UnsetVariableError(variable_name)
        if is_name and credentials.get_redactor()(replacement) != replacement:
            return variable_name
        return replacement

    return _VARIABLE_PATTERN.sub(expand_match, value) if isinstance(value, str) else value
