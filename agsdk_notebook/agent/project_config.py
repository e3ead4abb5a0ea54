"""The project config: defaults from `agsdk.toml`, and the `AGSDK_MODEL` variable.

The file may come from a cloned repository, so it cannot set a URL, an API key, a command or a permission.
"""

import functools
import os
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

from agsdk_notebook.budget import PERIODS, SpendingLimit, parse_token_count
from agsdk_notebook.credentials import Credentials
from agsdk_notebook.errors import InputError, suggest_name
from agsdk_notebook.providers import model_parser
from agsdk_notebook.providers.model import Model

PROJECT_CONFIG_FILE_NAME = "agsdk.toml"
MODEL_VARIABLE = "AGSDK_MODEL"
_VALID_KEYS = ("model", "instructions", "instructions_file", "budget", "rpm", "tpm")
_MAX_FILE_BYTES = 200_000
#: The other pydantic-ai providers start programs, or accept a URL in the model name.
_SAFE_PYDANTIC_AI_PROVIDERS = (
    "anthropic",
    "azure",
    "bedrock",
    "cerebras",
    "cohere",
    "deepseek",
    "fireworks",
    "google",
    "google-cloud",
    "groq",
    "mistral",
    "openai",
    "openai-chat",
    "openrouter",
    "together",
    "xai",
)


@dataclass(frozen=True)
class ProjectConfig:
    """The validated contents of an `agsdk.toml`. `path` is None if there is no such file."""

    path: Path | None = None
    model: Model | None = None
    instructions: str = ""
    instructions_file: str | None = None
    #: The limit of each chat, and the limits per calendar period.
    budget: int | str | None = None
    calendar_limits: tuple[SpendingLimit, ...] = ()
    rpm: int | None = None
    tpm: int | None = None


def load_project_config(directory: Path) -> ProjectConfig:
    """Load the nearest `agsdk.toml` in `directory` or its parents. Raises `InputError` if any of it is invalid."""
    paths = (parent / PROJECT_CONFIG_FILE_NAME for parent in (directory, *directory.parents))
    path = next(filter(os.path.isfile, paths), None)
    if path is None:
        return ProjectConfig()
    try:
        config = _parse_config(path, _read_text(path))
        if config.instructions_file is None:
            return config
        instructions_path = _resolve_instructions_path(path, config.instructions_file)
        return replace(config, instructions=_read_text(instructions_path).strip())
    except InputError as error:
        raise InputError(f"{path}: {error} Nothing was sent.") from None


def read_model_variable(credentials: Credentials) -> tuple[Model | None, Path | None]:
    """Return the model that `AGSDK_MODEL` names, if any, and the path of the `.env` file if it is set there.

    Raises `InputError` if `.env` names a model that `agsdk.toml` could not name.
    """
    if name := os.environ.get(MODEL_VARIABLE, "").strip():
        return model_parser.parse_model(name), None
    env_path = credentials.find_env_file(MODEL_VARIABLE)
    if env_path is None:
        return None, None
    try:
        return _parse_untrusted_model(credentials.get_variable(MODEL_VARIABLE) or ""), env_path
    except InputError as error:
        raise InputError(f"{env_path}: {MODEL_VARIABLE}: {error} Nothing was sent.") from None


def is_safe_model_name(provider: str, name: str) -> bool:
    """Return False if the model's name could refer to a file, a program or a URL."""
    if provider == "pydantic-ai":
        return name.partition(":")[0] in _SAFE_PYDANTIC_AI_PROVIDERS
    return not (provider == "local" and name)


def _read_text(path: Path) -> str:
    """Return the text of `path`. Raises `InputError` if the file is too large, unreadable or not UTF-8."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path.name} is over {_MAX_FILE_BYTES // 1000} KB. Shorten it.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path.name} ({error.strerror}). Check its name and permissions.") from None
    except UnicodeError:
        raise InputError(f"{path.name} is not UTF-8. Save it as UTF-8.") from None


@functools.lru_cache(maxsize=8)
def _parse_config(path: Path, text: str) -> ProjectConfig:
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f'{error}. Use TOML syntax, such as model = "local".') from None
    except (RecursionError, ValueError):
        raise InputError("a value is nested too deeply or has too many digits. Remove it.") from None
    for key in table:
        if key not in _VALID_KEYS:
            suggestion = suggest_name(key.lower(), _VALID_KEYS)
            raise InputError(f"unknown key {key!r}.{suggestion} The valid keys are {', '.join(_VALID_KEYS)}.")
    if "instructions" in table and "instructions_file" in table:
        raise InputError("both instructions and instructions_file are set. Remove one of them.")
    values: dict[str, object] = {}
    for key, value in table.items():
        try:
            values |= _parse_budgets(value) if key == "budget" else {key: _parse_value(key, value)}
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
    return ProjectConfig(path, **values)  # type: ignore[arg-type]


def _parse_budgets(value: object) -> dict[str, object]:
    """Return the `ProjectConfig` fields for `budget`, which is one limit or a list with at most one per period."""
    amounts = value if isinstance(value, list) else [value]
    limits = [SpendingLimit.parse(amount, periods=PERIODS) for amount in amounts]
    amounts_by_period = {limit.period: amount for limit, amount in zip(limits, amounts, strict=True)}
    if len(amounts_by_period) < len(amounts):
        raise InputError(f"may have one limit per chat, one per day and one per month, got {value!r}.")
    return {"budget": amounts_by_period.get(None), "calendar_limits": tuple(limit for limit in limits if limit.period)}


def _parse_value(key: str, value: object) -> object:
    """Return `value` as the `ProjectConfig` field `key` holds it. Raises `InputError` if it is invalid."""
    if key in ("rpm", "tpm"):
        rate_limit = parse_token_count(str(value))
        if not rate_limit:
            raise InputError(f"must be a positive integer such as 500, got {value!r}.")
        return rate_limit
    if not isinstance(value, str):
        raise InputError(f"must be a string, got {type(value).__name__}. Put the value in quotes.")
    if key != "model":
        return value.strip()
    return _parse_untrusted_model(value)


def _parse_untrusted_model(value: str) -> Model:
    """Parse a model name from a project file. Raises `InputError` if it could name a file, program or URL."""
    provider, _, name = value.strip().partition("/")
    if not is_safe_model_name(provider, name):
        # The text after a colon is omitted, because a URL may contain credentials.
        raise InputError(
            f"a project file cannot select {value.partition(':')[0]!r}, because that name could refer to a file, "
            "a program or a URL. Select the model with `%agent use` or model=."
        )
    return model_parser.parse_model(value)


def _resolve_instructions_path(config_path: Path, name: str) -> Path:
    """Resolve `name` relative to `config_path`. Raises `InputError` unless it is a visible text file of the project."""
    directory = config_path.parent.resolve()
    path = (directory / name.replace("\\", "/").replace("\0", "")).resolve()
    if (
        not path.is_relative_to(directory)
        or any(part.startswith(".") for part in path.relative_to(directory).parts)
        or path.suffix.lower() not in (".md", ".txt")
    ):
        raise InputError(
            f"instructions_file: must be a .md or .txt file inside {directory} that is not hidden, got {name!r}."
        )
    if not path.is_file():
        raise InputError(f"instructions_file: there is no file {path}. Check its name.")
    return path
