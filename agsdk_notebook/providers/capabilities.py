"""Detection of a model's capabilities from the catalog, the price list and, for Ollama and llama.cpp, the server."""

import asyncio
import time
from dataclasses import replace

import aiohttp

from agsdk_notebook.messages import Json
from agsdk_notebook.providers import http, prices, tls, urls
from agsdk_notebook.providers.base import ModelCapabilities
from agsdk_notebook.providers.local import manager
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.resources import ProviderResources

_OLLAMA_MIN_CONTEXT_WINDOW = 4096
_LOCAL_MAX_TOKENS = 1024
_PROBE_TIMEOUT_SECONDS = 3
#: Short, because a server may be restarted with another model.
_SERVER_INFO_TTL_SECONDS = 60
_MIME_PREFIX_BY_MODALITY = {"vision": "image/", "audio": "audio/"}


def get_default_capabilities(model: Model) -> ModelCapabilities:
    """Return the capabilities that are known without a request to the server."""
    # A self-hosted server enforces a schema with a grammar, which prevents tool calls.
    is_hosted_api = model.service.is_hosted and (model.uses_official_endpoint or model.protocol != "chat")
    return ModelCapabilities(
        context_window=model.context_window,
        mime_prefixes=model.mime_prefixes,
        temperature=model.temperature,
        max_tokens=model.max_tokens,
        max_image_bytes=model.service.max_image_bytes,
        supports_schema_with_tools=is_hosted_api and model.traits.supports_schema_with_tools,
    )


async def detect_capabilities(model: Model, resources: ProviderResources) -> ModelCapabilities:
    """Return the capabilities of `model`, probing its server if that may be Ollama or llama.cpp."""
    capabilities = get_default_capabilities(model)
    if model.is_local:
        capabilities = replace(capabilities, context_window=manager.get_context_window(model), is_llama_cpp=True)
        if model.name:
            return capabilities
        # The built-in model is reliable only at temperature 0, and only `max_tokens` ends a repetition loop.
        return replace(
            capabilities, temperature=model.temperature or 0, max_tokens=model.max_tokens or _LOCAL_MAX_TOKENS
        )
    if model.provider_name == "ollama":
        return await _detect_ollama_capabilities(model, resources, capabilities)
    capabilities = replace(capabilities, context_window=capabilities.context_window or prices.get_context_window(model))
    if model.uses_official_endpoint or model.protocol == "gemini":
        return capabilities
    properties = await _get_cached_server_info(model, resources, "/props")
    if "default_generation_settings" not in properties:  # Only llama.cpp returns this field.
        return capabilities
    capabilities = replace(capabilities, is_llama_cpp=True, supports_schema_with_tools=False)
    modalities = properties.get("modalities") or {}
    server_prefixes = tuple(prefix for modality, prefix in _MIME_PREFIX_BY_MODALITY.items() if modalities.get(modality))
    context_window = model.context_window or properties["default_generation_settings"].get("n_ctx")
    if not context_window:  # In router mode, llama.cpp reports no per-model properties.
        return capabilities
    mime_prefixes = tuple(prefix for prefix in capabilities.mime_prefixes if prefix.startswith(server_prefixes))
    return replace(capabilities, context_window=context_window, mime_prefixes=mime_prefixes)


async def _detect_ollama_capabilities(
    model: Model, resources: ProviderResources, defaults: ModelCapabilities
) -> ModelCapabilities:
    async def fetch_loaded_window() -> int | None:
        loaded_models = (await _fetch_server_info(model, resources, "/api/ps")).get("models") or []
        names = (model.name, f"{model.name}:latest")
        return next((entry.get("context_length") for entry in loaded_models if entry.get("name") in names), None)

    if not (loaded_window := await fetch_loaded_window()):
        async with http.IdleTimeout(model):  # Without a prompt, /api/generate only loads the model.
            await _fetch_server_info(model, resources, "/api/generate", {"model": model.name}, timeout_seconds=None)
        loaded_window = await fetch_loaded_window()
    # Ollama truncates a prompt to `loaded_window`, even if `model.context_window` is larger.
    fallback_window = None if model.name.endswith("cloud") else _OLLAMA_MIN_CONTEXT_WINDOW
    context_window = min(filter(None, (loaded_window, model.context_window)), default=fallback_window)
    features = (await _get_cached_server_info(model, resources, "/api/show", {"model": model.name})).get("capabilities")
    mime_prefixes = defaults.mime_prefixes if features is None or "vision" in features else ()
    return replace(defaults, context_window=context_window, mime_prefixes=mime_prefixes, truncates_prompts=True)


async def _get_cached_server_info(
    model: Model, resources: ProviderResources, path: str, body: Json | None = None
) -> Json:
    server_info, expires_at = resources.server_info_cache.get((model, path), ({}, 0.0))
    if time.monotonic() >= expires_at:
        server_info = await _fetch_server_info(model, resources, path, body)
        resources.server_info_cache[model, path] = (server_info, time.monotonic() + _SERVER_INFO_TTL_SECONDS)
    return server_info


async def _fetch_server_info(
    model: Model,
    resources: ProviderResources,
    path: str,
    body: Json | None = None,
    timeout_seconds: float | None = _PROBE_TIMEOUT_SECONDS,
) -> Json:
    """Return the server's JSON object at `path`, or {} on failure. The model request then reports the error."""
    url = urls.get_server_url(model.resolved_url, path)
    api_key = model.get_api_key(resources.credentials)
    proxy = http.get_proxy(url)
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    headers |= model.resolve_headers(resources.credentials)
    method = "POST" if body else "GET"
    session = await resources.http_sessions.get_session()
    try:
        async with (
            asyncio.timeout(timeout_seconds),
            session.request(
                method, url, json=body, proxy=proxy, headers=headers, ssl=tls.get_ssl_option(url), allow_redirects=False
            ) as response,
        ):
            server_info = await response.json() if response.status == 200 else {}
    except (aiohttp.ClientError, TimeoutError, ValueError, RecursionError):
        return {}
    return server_info if isinstance(server_info, dict) else {}
