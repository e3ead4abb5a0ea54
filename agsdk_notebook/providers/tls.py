"""The root certificates for HTTPS requests: the system's, plus the bundles that environment variables name."""

import contextlib
import functools
import os
import ssl
import sys
from pathlib import Path

import truststore

from agsdk_notebook.text import expand_user_path

#: These are never read from `.env`, so that a cloned project cannot add a root certificate.
_BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")


def get_ssl_option(url: str) -> ssl.SSLContext | bool:
    """Return aiohttp's `ssl` argument for `url`. It reflects the current variables and the current bundle files."""
    if not url.lower().startswith("https:"):
        return True
    bundle_versions = []
    for path in _get_bundle_paths().values():
        with contextlib.suppress(OSError):
            bundle_versions.append((path, path.stat().st_mtime_ns))
    return _create_context(tuple(bundle_versions))


def get_remedy() -> str:
    """Return the remedy for a certificate error, which names a bundle that could not be loaded."""
    for variable, path in _get_bundle_paths().items():
        if not _load_bundle(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), path):
            return f"{variable} is {path}, which is not a readable PEM file. Correct it, and run the cell again."
    return (
        "Check the base URL. If the server or a proxy uses a private certificate authority, set SSL_CERT_FILE or "
        "REQUESTS_CA_BUNDLE to its PEM file, as in `%env SSL_CERT_FILE=ca.pem`, and run the cell again."
    )


def _get_bundle_paths() -> dict[str, Path]:
    return {name: expand_user_path(value) for name in _BUNDLE_VARIABLES if (value := os.environ.get(name))}


@functools.lru_cache(maxsize=1)
def _create_context(bundle_versions: tuple[tuple[Path, int], ...]) -> ssl.SSLContext:
    """Return a context that trusts the system's roots and each bundle, given as its path and modification time."""
    context: ssl.SSLContext
    if sys.platform == "linux" and ssl.get_default_verify_paths().cafile:
        # truststore would load the same file again for each connection, which blocks the event loop for about 60 ms.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_default_certs()
    else:
        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    for path, _ in bundle_versions:
        _load_bundle(context, path)
    return context


def _load_bundle(context: ssl.SSLContext, path: Path) -> bool:
    """Add the certificates at `path` to `context`. Return False if they cannot be read."""
    try:
        if path.is_dir():
            context.load_verify_locations(capath=path)
        else:
            context.load_verify_locations(cafile=path)
    except OSError:
        return False
    return True
