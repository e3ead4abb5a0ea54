"""Parsing and validation of model names and settings, and selection of the default model."""

import importlib.util
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

from agsdk_notebook.arguments import check_types, convert_number
from agsdk_notebook.credentials import Credentials
from agsdk_notebook.errors import InputError, ModelError, suggest_name
from agsdk_notebook.providers import request_params, urls
from agsdk_notebook.providers.catalog import SERVICES, THINKING_BUDGET_TOKENS, THINKING_LEVELS, ModelTraits
from agsdk_notebook.providers.model import Model
from agsdk_notebook.text import expand_user_path

_HEADER_PATTERN = re.compile(r"[\w-]+ [A-Z_][A-Z0-9_]*", re.ASCII)
_VARIABLE_NAME_PATTERN = re.compile(r"[A-Za-z_]\w*")


def parse_model(name: object, **settings: Any) -> Model:
    """Return a validated `Model`.

    Args:
        name: A string such as "openai/gpt-6-luna", a `Model`, or a pydantic-ai model object.
        **settings: Values for the optional fields of `Model`.

    Raises:
        InputError: The name or a setting is invalid.
    """
    valid_settings = {field.name for field in fields(Model)} - {"provider_name", "name", "instance"}
    for setting in settings:
        if setting not in valid_settings:
            raise InputError(f"There is no setting {setting!r}.{suggest_name(setting, valid_settings)}")
    check_types(settings, Model.__annotations__)
    settings = {setting: convert_number(value) for setting, value in settings.items()}
    if "headers" in settings:
        settings["headers"] = _parse_headers(settings["headers"] or ())
    if "params" in settings:
        settings["params"] = request_params.parse_params(settings["params"] or {})
    model = replace(_parse_name(name), **settings)
    _validate_connection_settings(model)
    _validate_generation_settings(model)
    request_params.validate_params(model.params, model.protocol)
    return model


def resolve_model_override(model: Model, override: object) -> Model:
    """Return the model for one turn. A name of the same provider inherits the connection settings of `model`."""
    if override is None or override == str(model):
        return model
    model.require_builtin_client("-m")
    turn_model = override if isinstance(override, Model) else parse_model(override)
    if isinstance(override, str) and turn_model.credential_scope == model.credential_scope:
        # `params` can restrict where a gateway routes the request, so they count as connection settings.
        inherited_settings = ("base_url", "key_env", "api", "headers", "params", "rpm", "tpm")
        turn_model = replace(turn_model, **{setting: getattr(model, setting) for setting in inherited_settings})
        request_params.validate_params(turn_model.params, turn_model.protocol)
        if model.instance:  # The request is rejected unless pydantic-ai resolves `override` to the same server.
            return replace(turn_model, base_url=model.resolved_url or None)
    return turn_model


def override_settings(model: Model, **settings: Any) -> Model:
    """Return `model` with `settings` applied. A new `base_url` inherits no other connection setting."""
    if settings.get("base_url", model.base_url) != model.base_url:
        model = replace(model, key_env=None, headers=(), params={}, api=None, rpm=None, tpm=None)
    return parse_model(model, **settings)


def get_default_model(credentials: Credentials) -> Model:
    """Return the default Gemini model if a Gemini API key is set, else the local model."""
    gemini = SERVICES["gemini"]
    return parse_model(gemini.example_model if credentials.find_key(*gemini.key_variables) else "local")


def suggest_use_commands(credentials: Credentials) -> list[str]:
    """Return an `%agent use` command for each provider whose API key is set."""
    return [
        f"`%agent use {service.name}/{service.example_model}`"
        for service in SERVICES.values()
        if credentials.find_key(*service.key_variables)
    ]


def require_local_extra(credentials: Credentials) -> None:
    """Raise a `ModelError` that lists the alternatives if the `local` extra is not installed."""
    if not all(importlib.util.find_spec(name) for name in ("xllamacpp", "gguf", "huggingface_hub")):
        remedies = [f"run {command}, whose key is set" for command in suggest_use_commands(credentials)]
        remedies += [
            'install a small local model with `pip install ".[local]"` in the agsdk-notebook directory',
            "set GEMINI_API_KEY or run `%agent key gemini`",
            "run `%agent use PROVIDER/NAME` for openai, anthropic, azure, openrouter or ollama",
        ]
        raise ModelError(f"No model is available. To get one: {'; or '.join(remedies)}.", is_systemic=True)


def _parse_name(name: object) -> Model:
    if isinstance(name, Model):
        return name
    if not isinstance(name, str):
        # Compare module names, because importing pydantic-ai takes seconds.
        if not any(base_class.__module__.startswith("pydantic_ai.models") for base_class in type(name).__mro__):
            raise InputError(f"model must be a name or a pydantic-ai model object, got {type(name).__name__}.")
        instance: Any = name
        return Model("pydantic-ai", f"{instance.system}:{instance.model_name}", instance=instance)
    qualified_name = "gemini/" + name if name.startswith("gemini-") else name
    provider_name, _, model_name = qualified_name.strip().partition("/")
    if provider_name not in SERVICES or not (model_name or provider_name == "local"):
        valid_forms = ", ".join(f"{service_name}/NAME" for service_name in SERVICES if service_name != "local")
        hint = "" if provider_name in SERVICES else suggest_name(provider_name, SERVICES)
        raise InputError(f"Unknown model {name!r}.{hint} Use {valid_forms}, local or local/FILE.gguf.")
    if provider_name == "pydantic-ai" and not re.fullmatch(r"[^:]+:.+", model_name):
        raise InputError(f"{name!r} lacks its provider. Write it as in pydantic-ai/mistral:mistral-large-latest.")
    if provider_name == "local" and model_name:
        path = expand_user_path(model_name).absolute()
        if not path.is_file():
            raise InputError(f"There is no file {path}. Give the path of a GGUF file, or use plain `local`.")
        model_name = str(path)
    return Model(provider_name, model_name)


def _parse_headers(headers: Mapping[str, str] | Iterable[str | Iterable[str]]) -> tuple[tuple[str, str], ...]:
    """Return (header name, variable) pairs from a mapping, from pairs, or from `NAME=VARIABLE` strings.

    Raises:
        InputError: A header has none of these forms.
    """
    items = headers.items() if isinstance(headers, Mapping) else headers
    pairs = []
    for header in items if isinstance(items, Iterable) and not isinstance(items, str) else [items]:
        match header.split("=", 1) if isinstance(header, str) else header:
            # Require an uppercase `variable`, because a secret typed there by mistake would be stored and displayed.
            case [str(name), str(variable)] if _HEADER_PATTERN.fullmatch(f"{name} {variable}"):
                pairs.append((name, variable))
            case _:
                raise InputError(
                    "--header (headers= in Python) must be NAME=VARIABLE, as in X-Team=TEAM_ID. "
                    "Give an uppercase variable name, not its value."
                )
    return tuple(pairs)


def _validate_connection_settings(model: Model) -> None:
    """Raise `InputError` for an invalid setting. Messages omit any value that may be a secret."""
    if model.protocol == "pydantic-ai":
        if importlib.util.find_spec("pydantic_ai") is None:
            raise InputError(
                f'{model} needs pydantic-ai: run `pip install ".[providers]"` in the agsdk-notebook directory.'
            )
        if model.base_url or model.key_env:
            raise InputError(
                "pydantic-ai models do not accept --base-url or --key-env (base_url= or key_env= in Python). "
                "Set them on a pydantic-ai model object, and pass that to `chat.use`."
            )
    if model.base_url is not None:
        urls.validate_url(model.base_url, urls.BASE_URL_SETTING)
    if model.key_env is not None and not _VARIABLE_NAME_PATTERN.fullmatch(model.key_env):
        raise InputError(
            "--key-env (key_env= in Python) must be the name of a variable, such as MY_API_KEY, not the key itself."
        )
    if model.api not in (None, *model.service.apis):
        raise InputError(
            f"{model.provider_name} does not support --api {model.api} (api= in Python). "
            f"Choose from {', '.join(model.service.apis)}."
        )


def _validate_generation_settings(model: Model) -> None:
    """Raise `InputError` for a thinking level, temperature or limit that `model` does not support."""
    # OpenRouter and pydantic-ai map a thinking level to the nearest supported one. The catalog describes the
    # vendors' APIs, so it does not apply to Ollama or to Gemma on another server.
    is_third_party_gemma = "gemma" in model.name and model.provider_name != "gemini"
    ignore_catalog = model.provider_name in ("openrouter", "pydantic-ai", "ollama") or is_third_party_gemma
    traits = ModelTraits() if ignore_catalog else model.traits
    levels = [level for level in traits.thinking_levels if level in model.service.thinking_levels]
    if model.thinking not in (None, *levels):
        problem = "is unknown" if model.thinking not in THINKING_LEVELS else f"is not supported by {model}"
        remedy = f"Choose from {', '.join(levels)}" if levels else "This model has no thinking levels, so omit it"
        raise InputError(f"--thinking {model.thinking} {problem}. {remedy} (thinking= in Python).")
    if model.thinking and model.provider_name == "anthropic" and model.protocol == "chat":
        raise InputError(
            "Anthropic's compatible endpoint ignores --thinking. "
            "Omit --thinking or --api chat (thinking= or api= in Python)."
        )
    if model.temperature is not None and not traits.supports_temperature:
        raise InputError(f"{model} does not support --temperature (temperature= in Python). Omit it.")
    if model.protocol == "messages" and model.thinking not in (None, "none"):
        if model.temperature not in (None, 1):
            raise InputError(
                f"{model} does not support --temperature {model.temperature} with --thinking. "
                "Omit one of them (temperature= or thinking= in Python)."
            )
        if traits.uses_thinking_budget and model.max_tokens and model.max_tokens <= THINKING_BUDGET_TOKENS["low"]:
            raise InputError(
                f"{model} needs --max-tokens above 1,024 with --thinking, got {model.max_tokens}. "
                "Raise it, or omit --thinking (max_tokens= and thinking= in Python)."
            )
    max_temperature = 1 if model.provider_name == "anthropic" and model.protocol == "messages" else 2
    if model.temperature is not None and not 0 <= model.temperature <= max_temperature:
        raise InputError(
            f"--temperature (temperature= in Python) must be from 0 to {max_temperature}, got {model.temperature}."
        )
    for setting in ("max_tokens", "context_window", "rpm", "tpm"):
        value = getattr(model, setting)
        if value is not None and value < 1:
            flag = setting.replace("_", "-")
            raise InputError(f"--{flag} ({setting}= in Python) must be a positive integer, got {value}.")
