"""Validation and normalization of base URLs, which users paste in many forms."""

import functools
import re
from urllib.parse import parse_qsl, urlsplit

from agsdk_notebook.errors import InputError

#: The name of the `base_url` setting in error messages.
BASE_URL_SETTING = "--base-url (base_url= in Python)"
_SECRET_PARAMETER_PATTERN = re.compile(r"key|token|secret|password|^sig|^code$", re.IGNORECASE)


@functools.lru_cache(maxsize=64)
def validate_url(base_url: str, setting_name: str) -> str:
    """Return `base_url`, or raise `InputError` if it is malformed or holds a secret. The error omits the URL."""
    try:
        url = urlsplit(base_url)
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and not url.fragment
    except ValueError:
        is_valid = False
    if not is_valid or url.username or url.password or re.search(r"\s", base_url):
        raise InputError(f"{setting_name} must be a URL such as http://localhost:8000/v1, with no password.")
    if any(_SECRET_PARAMETER_PATTERN.search(name) for name, _ in parse_qsl(url.query)):
        raise InputError(
            f"{setting_name} has a secret in its query, and base URLs are stored. Use --key-env or --header."
        )
    return base_url


@functools.lru_cache(maxsize=64)
def normalize_base_url(url: str, service_name: str, api: str) -> str:
    """Return the URL to which the path of the protocol `api` is appended. The query is preserved."""
    base_url, _, query = url.partition("?")
    base_url = re.sub(r"/(chat/completions|responses|messages)$", "", base_url.rstrip("/"))
    if service_name == "ollama":
        base_url = _normalize_ollama_url(base_url)
    elif service_name == "gemini":
        base_url = base_url.removesuffix("/v1beta")
    elif service_name == "azure":
        base_url = _normalize_azure_url(base_url, api, has_dated_version="api-version=20" in query)
    elif api == "messages":
        base_url = base_url.removesuffix("/v1") + "/v1"
    return f"{base_url}?{query}" if query else base_url


def join_url(base_url: str, path: str) -> str:
    """Insert `path`, which may have a query of its own, before the query of `base_url`."""
    prefix, _, query = base_url.partition("?")
    if not query:
        return prefix + path
    separator = "&" if "?" in path else "?"
    return prefix + path + separator + query


def get_server_url(base_url: str, path: str) -> str:
    """Return the URL of `path` relative to `base_url` without its `/v1` suffix and its query."""
    return re.sub(r"/v1$", "", base_url.partition("?")[0]) + path


def _normalize_ollama_url(url: str) -> str:
    """Complete a value of OLLAMA_HOST. It is also the server's bind address, so often just `0.0.0.0` or `name:port`."""
    if "://" not in url:
        url = f"http://{url}" if re.search(r":\d+(/|$)", url) else f"http://{url}:11434"
    return re.sub(r"//(0\.0\.0\.0)?:", "//127.0.0.1:", url).removesuffix("/v1") + "/v1"


def _normalize_azure_url(url: str, api: str, *, has_dated_version: bool) -> str:
    """Normalize a URL from the Azure portal: a resource, its v1 API, or a deployment with a dated `api-version`."""
    if api == "chat" and "/deployments/" in url:
        return url
    resource_url = re.sub(r"/openai(/v1|/deployments/[^/]+)?$", "", url)
    return f"{resource_url}/openai" if has_dated_version else f"{resource_url}/openai/v1"
