"""Authentication of a webhook request, and parsing of its body and headers into an event.

The InputError messages are response bodies, which senders may depend on: do not reword them.
"""

import contextlib
import hashlib
import hmac
import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl

import standardwebhooks

from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json

SECRET_HEADER = "X-Sandstorm-Trigger-Secret"
MAX_JSON_DEPTH = 64
_GITHUB_SIGNATURE_HEADER = "X-Hub-Signature-256"
_DELIVERY_ID_HEADERS = ("X-GitHub-Delivery", "webhook-id", "Idempotency-Key")
_CREDENTIAL_HEADER_PATTERN = re.compile(
    r"secret|signature|auth|cookie|token|key|password|credential|jwt|hmac", re.IGNORECASE
)


def is_credential_header(header: str) -> bool:
    return bool(_CREDENTIAL_HEADER_PATTERN.search(header))


def has_signature_header(headers: Mapping[str, str]) -> bool:
    return _GITHUB_SIGNATURE_HEADER in headers or "webhook-signature" in headers


def has_valid_secret(headers: Mapping[str, str], secret: str) -> bool:
    return _compare_constant_time(headers.get(SECRET_HEADER, ""), secret)


def has_valid_signature(headers: Mapping[str, str], body: bytes, secret: str) -> bool:
    """Verify GitHub's signature if the request has one, and otherwise the Standard Webhooks signature."""
    if _GITHUB_SIGNATURE_HEADER in headers:
        expected = "sha256=" + hmac.new(secret.encode(), body, hashlib.sha256).hexdigest()
        return _compare_constant_time(headers[_GITHUB_SIGNATURE_HEADER], expected)
    try:
        _create_verifier(secret).verify(body, dict(headers), json_parse=False)
    except (standardwebhooks.WebhookVerificationError, ValueError, OverflowError):
        return False
    return True


def build_challenge_headers(challenge: str, secret: str | None) -> dict[str, str]:
    """Return the response headers for a Standard Webhooks handshake. They are empty without a usable `secret`."""
    with contextlib.suppress(ValueError):
        if secret:
            return {"webhook-challenge-response": _create_verifier(secret).endpoint_verification_response(challenge)}
    return {}


def build_event(body: Any, headers: Mapping[str, str]) -> Json:
    """Return the event for a request, without credential headers. A body that is not an object becomes `body.raw`."""
    safe_headers = {name.lower(): value for name, value in headers.items() if not is_credential_header(name)}
    return {"body": body if isinstance(body, dict) else {"raw": body}, "headers": safe_headers}


def get_delivery_id(headers: Mapping[str, str]) -> str | None:
    """Return the sender's id for deduplicating this delivery, or None."""
    return next((ascii(headers[name]) for name in _DELIVERY_ID_HEADERS if headers.get(name)), None)


def parse_body(body: bytes, content_type: str) -> Any:
    """Parse a JSON or URL-encoded body. Raise InputError for any other."""
    if not body.strip():
        return {}
    if content_type.startswith("multipart/"):
        raise InputError("multipart bodies are not read: send JSON, or a URL-encoded form")
    # `curl -d` sends the form content type by default, even for JSON.
    if content_type != "application/x-www-form-urlencoded" or body.lstrip().startswith((b"{", b"[")):
        return _parse_json(body)
    try:
        pairs = parse_qsl(
            body.decode(), keep_blank_values=True, strict_parsing=True, errors="strict", max_num_fields=10_000
        )
    except ValueError:
        raise InputError("invalid body: send JSON, or a UTF-8 form of at most 10,000 fields") from None
    fields: dict[str, list[str]] = {}
    for name, value in pairs:
        fields.setdefault(name, []).append(value)
    if fields.keys() == {"payload"}:  # GitHub's form encoding puts the JSON in one `payload` field.
        return _parse_json(fields["payload"][0].encode())
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


def _create_verifier(secret: str) -> standardwebhooks.Webhook:
    return standardwebhooks.Webhook(secret if secret.startswith("whsec_") else secret.encode())


def _compare_constant_time(actual: str, expected: str) -> bool:
    return hmac.compare_digest(actual.encode(errors="surrogateescape"), expected.encode())


def _parse_json(body: bytes) -> Any:
    """Parse `body`. Raise InputError if it is invalid or nested deeper than MAX_JSON_DEPTH."""
    depth_error = InputError(f"the JSON is nested deeper than {MAX_JSON_DEPTH} levels")
    try:
        value = json.loads(body)
    except RecursionError:
        raise depth_error from None
    except ValueError as error:
        raise InputError(f"invalid JSON body: {error}") from None
    if body.count(b"{") + body.count(b"[") <= MAX_JSON_DEPTH:  # The depth cannot exceed the bracket count.
        return value
    containers: list[Any] = [[value]]
    for _ in range(MAX_JSON_DEPTH + 1):
        child_groups = (container.values() if isinstance(container, dict) else container for container in containers)
        containers = [child for children in child_groups for child in children if isinstance(child, dict | list)]
        if not containers:
            return value
    raise depth_error
