"""`HttpProvider`, which posts JSON and reads server-sent events, and the interface of its wire formats."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import aiohttp

from agsdk_notebook.compact_json import to_compact_json
from agsdk_notebook.credentials import Credentials
from agsdk_notebook.errors import ModelError
from agsdk_notebook.messages import Json, Request
from agsdk_notebook.providers import error_mapping, http, request_params, sse, tls, urls
from agsdk_notebook.providers.base import ModelCapabilities, ResponseBuilder, StreamError
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.model_parser import require_local_extra
from agsdk_notebook.providers.resources import ProviderResources
from agsdk_notebook.redaction import RedactFunction

_MAX_CONTINUATIONS = 20
#: The URL, the headers and the proxy.
_Endpoint = tuple[str, dict[str, str], str | None]


class EventReader(Protocol):
    """Decodes the stream events of one reply into a `ResponseBuilder`."""

    def read_event(self, event: Json) -> None:
        """Apply `event` to the builder.

        Raises:
            StreamError: The event reports an error.
        """

    def finish_stream(self) -> Json | None:
        """Add any buffered parts to the builder at the end of a response.

        Returns:
            The body fields for a continuation request, or None if the reply needs no further request.
        """


class WireFormat(Protocol):
    """The interface that a module in `providers.protocols` implements for `HttpProvider`."""

    #: For each feature that is requested by default, a pattern that matches the error bodies that reject it.
    #: A rejected request is resent with the feature in `ModelCapabilities.rejected_features`.
    OPTIONAL_FEATURE_ERROR_PATTERNS: dict[str, str]

    def get_path(self, model: Model) -> str:
        """Return the path of the streaming endpoint, relative to the base URL."""

    def build_headers(self, model: Model, api_key: str | None) -> dict[str, str]:
        """Return the protocol's headers, with authentication unless `api_key` is None."""

    def build_body(self, model: Model, capabilities: ModelCapabilities, request: Request) -> Json:
        """Return the JSON body for `request`, without the features in `capabilities.rejected_features`."""

    @property
    def StreamReader(self) -> Callable[[Model, ResponseBuilder], EventReader]:
        """The protocol's `EventReader` class, which is instantiated once per attempt."""


class HttpProvider:
    """A `Provider` for one model and one `WireFormat`."""

    def __init__(
        self, model: Model, capabilities: ModelCapabilities, wire_format: WireFormat, resources: ProviderResources
    ) -> None:
        self.capabilities = capabilities
        self._model = model
        self._wire_format = wire_format
        self._resources = resources
        self._redact = resources.credentials.redact
        self._remote_endpoint: _Endpoint | None = None

    async def stream(self, request: Request, builder: ResponseBuilder) -> None:
        model = self._model
        resources = self._resources
        if model.is_local:
            require_local_extra(resources.credentials)
            async with resources.local_models.acquire_server(model, builder.listener.set_wait_status) as (url, token):
                await self._send_with_fallback(self._build_endpoint(url, token), request, builder)
        else:
            if self._remote_endpoint is None:
                self._remote_endpoint = self._build_endpoint(
                    model.resolved_url, model.get_api_key(resources.credentials)
                )
            await self._send_with_fallback(self._remote_endpoint, request, builder)

    def _build_endpoint(self, base_url: str, api_key: str | None) -> _Endpoint:
        headers = build_headers(self._model, self._wire_format, api_key, self._resources.credentials)
        return urls.join_url(base_url, self._wire_format.get_path(self._model)), headers, http.get_proxy(base_url)

    async def _send_with_fallback(self, endpoint: _Endpoint, request: Request, builder: ResponseBuilder) -> None:
        """Send `request`, and resend it without each optional feature that an error mentions.

        Later requests omit a feature only if this one then succeeds, since the error may have quoted the prompt.
        """
        builder.max_output_tokens = request.max_output_tokens or self.capabilities.max_tokens
        dropped_features: frozenset[str] = frozenset()
        body = self._build_body(request, dropped_features)
        while True:
            try:
                await self._send_with_continuations(endpoint, body, builder)
                break
            except ModelError as error:
                for feature, pattern in self._wire_format.OPTIONAL_FEATURE_ERROR_PATTERNS.items():
                    if feature in dropped_features or not re.search(pattern, error.response_body):
                        continue
                    if (fallback_body := self._build_body(request, dropped_features | {feature})) != body:
                        break
                else:
                    raise
                dropped_features |= {feature}
                body = fallback_body
        if dropped_features:
            self.capabilities = self._reject_features(dropped_features)

    def _reject_features(self, features: frozenset[str]) -> ModelCapabilities:
        return replace(self.capabilities, rejected_features=self.capabilities.rejected_features | features)

    def _build_body(self, request: Request, dropped_features: frozenset[str]) -> Json:
        """Return the protocol's body with the user's `params`. The request of a built-in tool gets no `params`."""
        capabilities = self._reject_features(dropped_features) if dropped_features else self.capabilities
        request = capabilities.ensure_schema_visible(self._model, request)
        body = self._wire_format.build_body(self._model, capabilities, request)
        return body if request.provider_data else request_params.merge_fields(self._model.params, body)

    async def _send_with_continuations(self, endpoint: _Endpoint, body: Json, builder: ResponseBuilder) -> None:
        """Post `body`, then post a continuation request for as long as the event reader returns one."""
        url, headers, proxy = endpoint
        reader = self._wire_format.StreamReader(self._model, builder)
        continuation_fields: Json = {}
        for _ in range(_MAX_CONTINUATIONS):
            data = to_compact_json(body | continuation_fields).encode()
            try:
                async with (
                    http.IdleTimeout(self._model, is_flex_tier=self._model.service_tier == "flex") as idle_timeout,
                    await self._resources.http_sessions.post(url, data, headers, proxy) as response,
                ):
                    builder.on_response(response.headers, response.status == 200)
                    if response.status != 200:
                        raise await read_http_error(self._model, response, self._redact)
                    await self._read_events(response, reader, builder, idle_timeout)
            except (aiohttp.ClientError, OSError) as error:
                raise map_connection_error(self._model, url, error, self._redact) from None
            continuation_fields = reader.finish_stream() or {}
            builder.flush_deltas()
            if not continuation_fields:
                return
        builder.finish_reason = "length"  # The reply is still incomplete after `_MAX_CONTINUATIONS` requests.

    async def _read_events(
        self,
        response: aiohttp.ClientResponse,
        reader: EventReader,
        builder: ResponseBuilder,
        idle_timeout: http.IdleTimeout,
    ) -> None:
        model = self._model
        event: Any = None
        try:
            async for batch in sse.iter_event_batches(response):
                for event in batch:
                    if error := event.get("error"):
                        raise StreamError(error)
                    reader.read_event(event)
                builder.flush_deltas()
                idle_timeout.record_output(builder.output_character_count, builder.is_streaming_text)
        except StreamError as stream_error:
            raise error_mapping.map_stream_error(
                model, stream_error.error, response.headers, self._redact, has_output=not builder.is_empty
            ) from None
        except sse.StreamTooLargeError:
            raise ModelError(
                f"{model} sent over 64 MB without ending. Set --max-tokens in `%agent use` (max_tokens= in Python)."
            ) from None
        except RecursionError:
            raise ModelError(f"{model} sent JSON that is nested too deeply. Check the base URL.") from None
        except (sse.InvalidJsonError, ValueError, TypeError, AttributeError, KeyError) as parse_error:
            sample = parse_error.sample if isinstance(parse_error, sse.InvalidJsonError) else str(event)
            detail = error_mapping.extract_error_detail(sample, self._redact)
            raise ModelError(f"{model} sent an invalid response: {detail} Check the base URL.") from None
        finally:
            builder.flush_deltas()


def build_headers(
    model: Model, wire_format: WireFormat, api_key: str | None, credentials: Credentials
) -> dict[str, str]:
    """Return the headers of a JSON request. The user's headers override the protocol's, ignoring case."""
    custom_headers = model.resolve_headers(credentials)
    headers = {"Content-Type": "application/json"} | wire_format.build_headers(model, api_key)
    headers = {name: value for name, value in headers.items() if name.lower() not in map(str.lower, custom_headers)}
    return headers | custom_headers


async def read_http_error(model: Model, response: aiohttp.ClientResponse, redact: RedactFunction) -> ModelError:
    data = b""
    while len(data) < 50_000 and (chunk := await response.content.readany()):
        data += chunk
    body = data.decode(errors="replace")
    return error_mapping.map_http_error(model, response.status, response.headers, body, redact)


def map_connection_error(model: Model, url: str, error: Exception, redact: RedactFunction) -> ModelError:
    cause = redact(str(error) or type(error).__name__)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = getattr(error.certificate_error, "verify_message", None) or str(error.certificate_error)
        return ModelError(
            f"Cannot verify the TLS certificate of {error.host}: {cause.rstrip('.')}. {tls.get_remedy()}",
            is_systemic=True,
        )
    if isinstance(error, aiohttp.ClientConnectorError):
        if isinstance(error.os_error, ConnectionRefusedError):
            cause = "connection refused"
        remedy = "Check that the server is running, and check the base URL and the proxy."
        return ModelError(f"Cannot connect to {url}: {cause}. {remedy}", retryable=True, is_systemic=True)
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return ModelError(f"The proxy returned HTTP {error.status}. Check https_proxy.", is_systemic=True)
    return ModelError(f"The stream from {model} ended before the answer was complete. Ask again.", retryable=True)
