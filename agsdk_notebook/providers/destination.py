"""Checks that reject a request which would bypass a base URL that the user configured.

A `.env` file may come from a cloned repository, so a base URL in it is never used. The URL is not ignored either:
the file's API key and the user's data would then go to the provider's public endpoint.
"""

import os
import re
from urllib.parse import urlsplit

from agsdk_notebook.credentials import Credentials
from agsdk_notebook.errors import ModelError
from agsdk_notebook.providers import urls
from agsdk_notebook.providers.catalog import SERVICES
from agsdk_notebook.providers.model import Model

#: By provider, the base URL variables other than PROVIDER_BASE_URL, PROVIDER_API_BASE and the like.
#: The first is the one that the provider's client reads from the environment.
_SPECIFIC_VARIABLES = {
    "azure": ("AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_BASE_URL", "AZURE_OPENAI_API_BASE"),
    "bedrock": ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME",),
    "cohere": ("CO_BASE_URL", "CO_API_URL"),
    "gateway": ("PYDANTIC_AI_GATEWAY_BASE_URL", "PAIG_BASE_URL"),
    "gemini": ("GOOGLE_GEMINI_BASE_URL",),
    "ollama": ("OLLAMA_HOST", "OLLAMA_BASE_URL", "OLLAMA_URL"),
    "vertex": ("GOOGLE_VERTEX_BASE_URL",),
}
_VARIABLE_SUFFIXES = ("BASE_URL", "API_BASE", "API_BASE_URL", "API_URL")
_PYDANTIC_AI_PROVIDERS = {
    "azure-responses": "azure",
    "google": "gemini",
    "google-cloud": "vertex",
    "openai-chat": "openai",
    "openai-responses": "openai",
}
_DEFAULT_PORTS = {"http": 80, "https": 443}


def check_model_destination(model: Model, credentials: Credentials) -> None:
    """Raise `ModelError` if a variable names another server than the built-in client would use for `model`."""
    if model.base_url or model.is_local or not model.uses_builtin_client or model.protocol == "pydantic-ai":
        return
    exported_variable = model.service.url_variable
    if exported_variable and os.environ.get(exported_variable, "").strip():
        return
    remedy = "Pass it with --base-url (base_url= in Python), and name its key with --key-env."
    if exported_variable:
        remedy = f"If you trust it, export it as {exported_variable}, or use --base-url (base_url= in Python)."
    _check_url(model, model.service.default_url, _list_variables(model.provider_name), credentials, remedy)


def check_pydantic_ai_destination(model: Model, request_url: str, credentials: Credentials) -> None:
    """Raise `ModelError` if `request_url`, which pydantic-ai resolved for `model`, is not the configured server."""
    if model.base_url:  # `-m` named another model of the provider of the chat's model object.
        if _parse_origin(model.base_url) != _parse_origin(request_url):
            raise ModelError(
                f"{model} would not use the base URL of this chat's model object, so nothing was sent. "
                "Give `chat.use` a model object for it.",
                is_systemic=True,
            )
        return
    public_origins = {_parse_origin(service.default_url) for service in SERVICES.values() if service.default_url}
    if model.instance and _parse_origin(request_url) not in public_origins:
        return
    prefix = re.split("[:/]", model.name)[0]
    variables = _list_variables(_PYDANTIC_AI_PROVIDERS.get(prefix, prefix))
    if prefix == "ollama":  # pydantic-ai does not read OLLAMA_HOST.
        variables.remove("OLLAMA_HOST")
    remedy = (
        "If you trust it, give `chat.use` a model object with that base_url, "
        "or export the variable that pydantic-ai reads for this provider."
    )
    _check_url(model, request_url, variables, credentials, remedy)


def check_runtime_destination(
    model: Model, provider: str, runtime_env: dict[str, str], credentials: Credentials
) -> None:
    """Raise `ModelError` if a variable names a server for `provider` that the SDK's runtime would not use.

    `runtime_env` is the `env` field of the SDK config.
    """
    variables = _list_variables(provider)
    exported_variable = variables[0]
    if runtime_env.get(exported_variable, os.environ.get(exported_variable, "")).strip():
        return
    default_url = SERVICES[provider].default_url if provider in SERVICES else ""
    remedy = f"If you trust it, export it as {exported_variable}, or set base_url on the config's endpoint."
    _check_url(model, default_url, variables, credentials, remedy)


def _list_variables(provider: str) -> list[str]:
    """Return the names under which a base URL for `provider` is commonly set, by descending precedence."""
    prefix = provider.upper().replace("-", "_")
    conventional_names = [f"{prefix}_{suffix}" for suffix in _VARIABLE_SUFFIXES]
    return [*_SPECIFIC_VARIABLES.get(provider, ()), *conventional_names]


def _check_url(model: Model, request_url: str, variables: list[str], credentials: Credentials, remedy: str) -> None:
    """Raise `ModelError` unless the first of `variables` that is set has the origin of `request_url`."""
    variable = next(filter(credentials.get_variable, variables), None)
    if variable is None:
        return
    configured_url = credentials.get_variable(variable) or ""
    if model.provider_name == "ollama":
        configured_url = urls.normalize_base_url(configured_url, "ollama", model.protocol)
    origin = _parse_origin(configured_url)
    if origin and origin == _parse_origin(request_url):
        return
    source = credentials.find_env_file(variable) or "the environment"
    raise ModelError(
        f"{variable} in {source} names {origin or 'a base URL'}, but {model} does not read its base URL from there. "
        f"Nothing was sent. {remedy} To use the default endpoint, remove {variable}.",
        is_systemic=True,
    )


def _parse_origin(url: str) -> str | None:
    """Return the normalized scheme, host and port of `url`, without credentials, or None if it is malformed."""
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        return None
    if not parts.hostname:
        return None
    hostname = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname
    if port in (None, _DEFAULT_PORTS.get(parts.scheme)):
        return f"{parts.scheme}://{hostname}"
    return f"{parts.scheme}://{hostname}:{port}"
